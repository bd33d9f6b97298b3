"""Which of a classifier's tensors are the features: its own inputs, or the input of its last layer."""

import numpy as np
from onnx import TensorProto

from adats_jax.calibrators.formats.joining.classifier import COPIES, LINEAR_LAYERS, WHOLE_MODELS, Classifier, as_rows
from adats_jax.calibrators.formats.joining.scores import AFTER_THE_LAST_LAYER
from adats_jax.calibrators.formats.onnx_graph import Graph
from adats_jax.calibrators.formats.onnx_inputs import Inputs, table_columns
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError, warn
from adats_jax.inputs.schema import Schema
from adats_jax.names import listing, plain

_OWN_INPUTS = "inputs"  # As `features_from`, it stands for the classifier's inputs, however many they are.
_PREPROCESSING = ("Binarizer", "Imputer", "Scaler")
_ASK = "say which the fit had with features_from= (--features-from)"


def _is_raw(classifier: Classifier, name: str) -> bool:
    """Whether the tensor holds only the classifier's inputs, as they came."""
    name = classifier.original(name)
    if classifier.is_made_by(name, "Concat"):
        return all(_is_raw(classifier, part) for part in classifier.makers[name].input)
    return name in classifier.inputs


def _last_layers_input(classifier: Classifier, scores: str, state: State) -> str | None:
    """It is None if it cannot be the features."""
    makers = classifier.lineage(scores, AFTER_THE_LAST_LAYER)
    if not makers or makers[-1].op_type not in (*LINEAR_LAYERS, *WHOLE_MODELS):
        return None
    name, *weights = makers[-1].input
    width = state.schema.feature_width or 0
    weight_shape = classifier.weight_shapes.get(weights[0], (width,)) if weights else (width,)
    if classifier.width(name) not in (0, width) or width not in weight_shape:
        return None
    projection = None if state.reference is None else state.reference.projection
    is_embedding = projection is not None and projection.is_embedding
    if weights and is_embedding and state.head is not None and not state.head.is_linear:
        return None  # The fit's logits were no linear function of its features, so it had some other layer's.
    return name


def _transformed(classifier: Classifier, scores: str, state: State) -> list[str]:
    """The tensors that are made from the inputs and may be as wide as the features, such as a scaler's output."""
    width = state.schema.feature_width
    ending = {name for node in classifier.lineage(scores, AFTER_THE_LAST_LAYER) for name in node.output}
    found = [
        name
        for name, node in classifier.makers.items()
        if node.op_type in _PREPROCESSING or (classifier.width(name) == width and node.op_type not in COPIES)
    ]
    last = _last_layers_input(classifier, scores, state)
    names = dict.fromkeys(found if last is None else [classifier.original(last), *found])
    return [name for name in names if name not in ending and not _is_raw(classifier, name)]


def _columns_by_name(classifier: Classifier, graph: Graph, schema: Schema) -> dict[str, str]:
    """For each of the table's columns that the classifier has an input for, that input."""
    spelt = {plain(name): name for name in classifier.inputs}  # Converters replace spaces and punctuation in a name.
    shared = {}
    for column, width, categories in table_columns(schema):
        name = column if column in classifier.inputs else spelt.get(plain(column))
        if name is None:
            continue
        is_text = classifier.types[name].elem_type == TensorProto.STRING
        if is_text != (categories is not None):
            raise InputError(
                f"the classifier takes {name} as {'text' if is_text else 'numbers'}, and the calibrator does not; "
                "fit it on the columns as the classifier takes them"
            )
        shared[column] = graph.node("Reshape", name, [-1, 1]) if is_text else as_rows(graph, name, width)
    return shared


def _columns_of_numbers(graph: Graph, matrix: str, schema: Schema) -> dict[str, str]:
    """A matrix's columns of numbers, by name. Nothing says which category the classifier's own codes stand for."""
    columns = table_columns(schema)
    ends = np.cumsum([column.width for column in columns]).tolist()
    return {
        name: graph.node("Slice", matrix, [end - width], [end], [1])
        for (name, width, categories), end in zip(columns, ends, strict=True)
        if categories is None
    }


def _from_columns(inputs: Inputs, schema: Schema, known: dict[str, str]) -> str:
    features = inputs.table(schema, known)
    if inputs.declared:
        added = listing([one.name for one in inputs.declared])
        warn(f"the classifier does not take these columns as the calibrator does, so each is a new input: {added}")
    return features


def _from_matrix(inputs: Inputs, schema: Schema, name: str) -> str:
    matrix = as_rows(inputs.graph, name, schema.feature_width or 0)
    if not any(schema.categories):
        return matrix
    return _from_columns(inputs, schema, _columns_of_numbers(inputs.graph, matrix, schema))


def read_features(classifier: Classifier, inputs: Inputs, scores: str, state: State, named: str | None) -> str:
    """The features for a calibrator whose scores are the tensor `scores`."""
    schema = state.schema
    width = schema.feature_width or 0
    if named is None and "features" in classifier.outputs:
        named = "features"
    if named is not None and named != _OWN_INPUTS:
        return _from_matrix(inputs, schema, classifier.checked(named, "features", width))

    by_name = _columns_by_name(classifier, inputs.graph, schema)
    takes_a_matrix = len(classifier.inputs) == 1 and classifier.width(classifier.inputs[0]) == width
    # A transformed table has no text, so features with categories can only be the inputs.
    others = [] if named or any(schema.categories) else _transformed(classifier, scores, state)
    if others and (by_name or takes_a_matrix):
        raise InputError(
            f"the features may be the classifier's own {_OWN_INPUTS!r}, or a tensor that it makes of them "
            f"({listing(others[:5])}); {_ASK}"
        )
    if takes_a_matrix and not by_name:
        return _from_matrix(inputs, schema, classifier.inputs[0])
    if by_name or any(schema.categories):
        return _from_columns(inputs, schema, by_name)
    last = None if named else _last_layers_input(classifier, scores, state)
    if last is None:
        hint = f", perhaps {listing(others[-5:])}" if others else ""
        raise InputError(
            f"neither the classifier's input nor that of its last layer can be the fit's {width} features; {_ASK}{hint}"
        )
    return _from_matrix(inputs, schema, last)
