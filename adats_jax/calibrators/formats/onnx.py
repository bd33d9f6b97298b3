"""A calibrator as an ONNX model: alone, or joined to the classifier's own."""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper

from adats_jax.calibrators.formats.joining.classifier import Classifier
from adats_jax.calibrators.formats.joining.features import read_features
from adats_jax.calibrators.formats.joining.scores import read_scores, score_tensor
from adats_jax.calibrators.formats.onnx_graph import BATCH, ML_DOMAIN, ML_OPSET, OPSET, Graph
from adats_jax.calibrators.formats.onnx_inputs import Inputs, Scores, free_name
from adats_jax.calibrators.serving.in_jax import traced_logits
from adats_jax.calibrators.serving.inference import Predictor
from adats_jax.calibrators.serving.prediction import answer
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.runtime.atomic import check_output, write_atomically
from adats_jax.version import __version__

_IR_VERSION = 8
_OUTPUT_ORDER = ("probabilities", "temperature", "novelty", "prediction_set", "accepted", "action", "flagged")
_Path = str | os.PathLike[str]


def _add_answers(
    graph: Graph, predictor: Predictor, scores: Scores, features: str | None, input_names: list[str]
) -> list[onnx.ValueInfoProto]:
    """Trace `answer` for this predictor, and add its translation to the graph. Returns the outputs."""
    schema = predictor.state.schema
    model = predictor.model_for_scores(scores.are_probabilities)
    form = UncheckedRows(
        None, None, scores.are_probabilities, (), multilabel=schema.multilabel, stated_class=scores.lone_class
    )

    def outputs(given: Any, features: Any = None) -> dict[str, Any]:
        if scores.are_probabilities:  # A sum in float32 can end just outside.
            given = jnp.clip(given, 0, 1)
        if schema.multilabel and not scores.are_probabilities:  # In this form, a logit may be infinite.
            logits = jnp.stack([jnp.minimum(-given, 0), jnp.minimum(given, 0)], axis=-1)
        else:
            logits = traced_logits(form, given)
        return answer(model, logits, features, None, wanted=predictor.wanted, are_raw_logits=not form.are_probabilities)

    widths = {scores.name: schema.num_classes if scores.lone_class is None else 1}
    if features is not None:
        widths[features] = schema.feature_width or 0
    graph.count_rows_of(scores.name)
    with jax.enable_x64(False), jax.disable_jit():  # Without `jit`, a loop of fixed length is unrolled.
        arguments = (jax.ShapeDtypeStruct((BATCH, width), np.float32) for width in widths.values())
        traced, shapes = jax.make_jaxpr(outputs, return_shape=True)(*arguments)
        results = dict(zip(sorted(shapes), graph.run(traced, list(widths)), strict=True))
    declared = []
    for name in filter(shapes.__contains__, _OUTPUT_ORDER):
        output = graph.node("Identity", results[name], output=free_name(name, input_names))
        kind = helper.np_dtype_to_tensor_dtype(shapes[name].dtype)
        declared.append(helper.make_tensor_value_info(output, kind, ["batch", *shapes[name].shape[1:]]))
    graph.prune(one.name for one in declared)
    return declared


def _write(model: onnx.ModelProto, predictor: Predictor, inputs: Inputs, outputs: list[Any], path: _Path) -> None:
    """Add the calibrator's graph to the model, after any nodes that it has, and save it."""
    graph = inputs.graph
    model.graph.input.extend(inputs.declared)
    model.graph.node.extend(graph.nodes)
    model.graph.initializer.extend([*graph.constants, *graph.defaults])
    model.graph.output.extend(outputs)
    versions = {one.domain: one.version for one in model.opset_import}
    versions[""] = max(OPSET, versions.pop("ai.onnx", 0), versions.get("", 0))
    if any(node.domain == ML_DOMAIN for node in graph.nodes):
        versions[ML_DOMAIN] = max(ML_OPSET, versions.get(ML_DOMAIN, 0))
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*one) for one in versions.items())
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.producer_name = "adats-jax"
    model.producer_version = __version__

    schema = predictor.state.schema
    properties = {one.key: one.value for one in model.metadata_props}
    properties["method"] = predictor.state.summary.method
    properties |= {key: json.dumps(getattr(schema, key)) for key in ("class_names", "feature_names", "categories")}
    if predictor.flagged_class is not None:
        properties["flagged_class"] = json.dumps(predictor.flagged_class)
    helper.set_model_props(model, properties)
    onnx.checker.check_model(model)
    write_atomically(path, model.SerializeToString())


def export(predictor: Predictor, path: _Path, as_fitted: bool) -> None:
    """Write the calibrator alone. It takes logits and one matrix of features, or its inputs `as_fitted`."""
    schema = predictor.state.schema
    is_read = predictor.reads_features
    inputs = Inputs(Graph())
    scores = inputs.scores_as_fitted(schema) if as_fitted else Scores(inputs.add("logits", schema.num_classes), False)
    features = None
    if as_fitted and schema.feature_names:
        features = inputs.table(schema, known={}, is_read=is_read)
    elif schema.feature_width:
        features = inputs.add("features", schema.feature_width, is_read=is_read)
    names = [one.name for one in inputs.declared]
    outputs = _add_answers(inputs.graph, predictor, scores, features if is_read else None, names)
    model = onnx.ModelProto(graph=onnx.GraphProto(name=predictor.state.summary.method))
    _write(model, predictor, inputs, outputs, path)


def export_joined(
    predictor: Predictor, path: _Path, classifier_path: _Path, scores_from: str | None, features_from: str | None
) -> None:
    """Write one model, from the classifier's inputs to the calibrator's answers."""
    check_output(path, [classifier_path])
    state = predictor.state
    classifier = Classifier(classifier_path)
    inputs = Inputs(Graph())
    tensor = score_tensor(classifier, state.schema, scores_from)
    scores = read_scores(classifier, inputs.graph, tensor, state.schema)
    is_read = predictor.needs_features or (predictor.reads_features and "novelty" in predictor.wanted)
    features = read_features(classifier, inputs, tensor, state, features_from) if is_read else None

    names = [*classifier.inputs, *(one.name for one in inputs.declared)]
    classifier.make_way([name for name in _OUTPUT_ORDER if name not in names], inputs.graph.nodes)
    outputs = _add_answers(inputs.graph, predictor, scores, features, names)
    _write(classifier.model, predictor, inputs, outputs, path)
