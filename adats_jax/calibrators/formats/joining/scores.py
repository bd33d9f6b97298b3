"""Which of a classifier's tensors has the scores, what kind they are, and in what order the classes come."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from adats_jax.calibrators.formats.joining.classifier import (
    COPIES,
    LINEAR_LAYERS,
    WHOLE_MODELS,
    Classifier,
    as_rows,
    attributes,
)
from adats_jax.calibrators.formats.onnx_graph import Graph
from adats_jax.calibrators.formats.onnx_inputs import Scores, fitted_lone_class
from adats_jax.errors import InputError
from adats_jax.inputs.meaning.lone_score import refuse_unstated
from adats_jax.inputs.schema import Schema
from adats_jax.names import as_text, listing, positions

_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
# What may follow the node that makes the scores: a bias, a change of scale, or a column more or less.
_FINISHES = (*COPIES, "Add", "Sub", "Mul", "Div", "Concat", "Slice", "ArrayFeatureExtractor", "Normalizer")
_ROUNDING_OF_VOTES = np.array(3e-5, np.float32)  # About the most in a sum over 500 trees.
_TO_PROBABILITIES = ("Softmax", "Sigmoid", "Exp")
_TO_LOGITS = ("LogSoftmax", "Log")
AFTER_THE_LAST_LAYER = (*_FINISHES, *_TO_PROBABILITIES, *_TO_LOGITS)


def _unzipped(classifier: Classifier, name: str) -> str:
    """Converters of scikit-learn and LightGBM models end by making a dictionary of each row's probabilities."""
    original = classifier.original(name)
    return classifier.makers[original].input[0] if classifier.is_made_by(original, "ZipMap") else name


def score_tensor(classifier: Classifier, schema: Schema, named: str | None) -> str:
    widths = (2, 1) if schema.num_classes == 2 and not schema.multilabel else (schema.num_classes,)
    if named is not None:
        return classifier.checked(_unzipped(classifier, named), "scores", *widths)
    found = []
    for output in classifier.outputs:
        name = _unzipped(classifier, output)
        has_numbers = name != output or classifier.types[name].elem_type in _FLOATS
        if has_numbers and name != "features" and classifier.width(name) in (0, *widths):
            found.append(name)
    if len(found) > 1:  # Such as logits and their softmax.
        found = [name for name in found if ("prob" if schema.from_probabilities else "logit") in name.lower()]
    if len(found) != 1:
        raise InputError(
            f"the classifier's outputs are {listing(classifier.outputs)}, and it is not clear that any one has the "
            f"scores of {schema.num_classes} classes, a row for each input; name it with scores_from= (--scores-from)"
        )
    return found[0]


def _gives_probabilities(node: NodeProto) -> bool | None:
    """Whether this node makes probabilities, or logits. None if it does not say."""
    if node.op_type not in WHOLE_MODELS:
        says = node.op_type in (*_TO_PROBABILITIES, *_TO_LOGITS, *LINEAR_LAYERS)
        return node.op_type in _TO_PROBABILITIES if says else None
    settings = attributes(node)
    if settings.get("post_transform", b"NONE") != b"NONE" or settings.get("prob_a"):
        return True
    # A forest's leaves hold shares of its votes. Those of boosted trees hold margins, of either sign.
    return min(settings.get("class_weights") or [-1]) >= 0


def _is_a_forest(node: NodeProto) -> bool:
    return node.op_type == "TreeEnsembleClassifier" and attributes(node).get("post_transform", b"NONE") == b"NONE"


def _either_kind_will_do(classifier: Classifier, name: str, schema: Schema) -> bool:
    """Whether the classifier's probabilities are just the softmax of its logits, so that each gives the other."""
    is_yes_or_no = schema.num_classes == 2 or schema.multilabel
    links = ("Softmax", "Sigmoid") if is_yes_or_no else ("Softmax",)
    makers = classifier.lineage(name, AFTER_THE_LAST_LAYER)
    if makers and makers[-1].op_type in WHOLE_MODELS:
        link = attributes(makers[-1]).get("post_transform")
        return link == b"SOFTMAX" or (link == b"LOGISTIC" and is_yes_or_no)
    plain = (*COPIES, "Add", "Sub", "Concat", *links, *_TO_LOGITS)
    return bool(makers) and makers[-1].op_type in LINEAR_LAYERS and all(one.op_type in plain for one in makers[:-1])


def _class_order(classifier: Classifier, schema: Schema) -> list[int] | None:
    """Where the calibrator's classes are among the classifier's, if both name them."""
    if not schema.class_names:
        return None
    for node in classifier.model.graph.node:
        # Only these are decoded. A forest's other attributes hold all its nodes.
        labels = [helper.get_attribute_value(one) for one in node.attribute if one.name.startswith("classlabels")]
        if labels and len(labels[0]) == schema.num_classes:
            return positions(list(map(as_text, labels[0])), schema.class_names)
    return None


def _are_probabilities(classifier: Classifier, name: str, makers: Sequence[NodeProto], schema: Schema) -> bool:
    are_probabilities = _gives_probabilities(makers[-1]) if makers else None
    if are_probabilities is None:
        are_probabilities = "logit" not in name.lower() and (schema.from_probabilities or "prob" in name.lower())
    if are_probabilities != schema.from_probabilities and not _either_kind_will_do(classifier, name, schema):
        given, fitted = ("probabilities", "logits") if are_probabilities else ("logits", "probabilities")
        raise InputError(
            f"the classifier's model gives {given}, the calibrator was fitted on {fitted}, and in this model one is "
            f"not the plain softmax of the other; fit it on the {given}"
        )
    return are_probabilities


def _margin_of_second_class(graph: Graph, rows: str, makers: Sequence[NodeProto], schema: Schema) -> str | None:
    """For two columns of logits: the one that is the margin z, if they are -z and z. Otherwise None."""
    kinds = [node.op_type for node in makers]
    if "SVMClassifier" in kinds:
        raise InputError(
            "converters disagree on the sign of a support vector machine's margin for two classes; export the "
            "calibrator alone, with as_fitted=True (--as-fitted), or fit both on probabilities"
        )
    if not {"Concat", *WHOLE_MODELS}.isdisjoint(kinds):
        return graph.node("Gather", rows, [1], axis=1)
    if fitted_lone_class(schema) is not None and not schema.from_probabilities:
        raise InputError("the calibrator was fitted on one logit a row, and the classifier gives two; fit it on both")
    return None


def _lone_class(order: list[int] | None, schema: Schema) -> int:
    """Which of the calibrator's classes a lone score is of. A classifier that names its classes scores its second."""
    if order is not None:
        return order.index(1)
    fitted = fitted_lone_class(schema)
    if fitted is None:
        refuse_unstated(schema)
    return 1 if fitted is None else fitted


def read_scores(classifier: Classifier, graph: Graph, name: str, schema: Schema) -> Scores:
    """The tensor `name` as a calibrator's scores."""
    makers = classifier.lineage(name, _FINISHES)
    are_probabilities = _are_probabilities(classifier, name, makers, schema)
    order = _class_order(classifier, schema)
    is_binary = schema.num_classes == 2 and not schema.multilabel
    # A converter that picks one column may still declare two.
    has_one_column = classifier.width(name) == 1 or any(node.op_type == "ArrayFeatureExtractor" for node in makers)
    if is_binary and has_one_column:
        return Scores(as_rows(graph, name, 1), are_probabilities, _lone_class(order, schema))
    rows = as_rows(graph, name, schema.num_classes)
    if are_probabilities and makers and _is_a_forest(makers[-1]):
        # A forest's sums round, and a share that should be 0 must get the calibrator's floor.
        rows = graph.node("Where", graph.node("Less", rows, _ROUNDING_OF_VOTES), np.zeros((), np.float32), rows)
    margin = _margin_of_second_class(graph, rows, makers, schema) if is_binary and not are_probabilities else None
    if margin is not None:
        return Scores(margin, False, _lone_class(order, schema))
    return Scores(rows if order is None else graph.node("Gather", rows, order, axis=1), are_probabilities)
