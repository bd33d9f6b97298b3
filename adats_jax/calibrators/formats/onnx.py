"""A calibrator as an ONNX model."""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from adats_jax import __version__
from adats_jax.calibrators.formats.onnx_graph import BATCH, Graph
from adats_jax.calibrators.inference import Predictor
from adats_jax.calibrators.prediction import answer
from adats_jax.files.atomic import write_atomically

_OPSET = 18  # The oldest in which every reduction takes its axes as an input.
_IR_VERSION = 8
_OUTPUT_ORDER = ("probabilities", "temperature", "novelty", "prediction_set", "accepted", "action", "flagged")


def export(predictor: Predictor, path: str | os.PathLike[str]) -> None:
    """Trace `answer` for this predictor, translate the trace to ONNX, and write the model."""
    schema = predictor.state.schema
    method = predictor.state.summary.method

    def outputs(logits: Any, features: Any = None) -> dict[str, Any]:
        if schema.multilabel:
            logits = jnp.stack([jnp.minimum(-logits, 0), jnp.minimum(logits, 0)], axis=-1)
        return answer(predictor.model, logits, features, None, wanted=predictor.wanted)

    widths = {"logits": schema.num_classes}
    if schema.feature_width:
        widths["features"] = schema.feature_width
    used = ["logits", "features"] if predictor.reads_features else ["logits"]
    graph = Graph()
    with jax.enable_x64(False), jax.disable_jit():  # Without `jit`, a loop of fixed length is unrolled.
        arguments = (jax.ShapeDtypeStruct((BATCH, widths[name]), np.float32) for name in used)
        traced, shapes = jax.make_jaxpr(outputs, return_shape=True)(*arguments)
        for name, result in zip(sorted(shapes), graph.run(traced, used), strict=True):
            graph.node("Identity", result, output=name)
    graph.prune(shapes)
    if len(used) < len(widths):  # An input with a default is optional, so callers may give it or not.
        graph.constants.append(numpy_helper.from_array(np.zeros((1, widths["features"]), np.float32), "features"))
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch" if name in used else None, width])
        for name, width in widths.items()
    ]
    results = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(shapes[name].dtype), ["batch", *shapes[name].shape[1:]]
        )
        for name in _OUTPUT_ORDER
        if name in shapes
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, method, inputs, results, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="adats-jax",
        producer_version=__version__,
    )
    names = {key: json.dumps(getattr(schema, key)) for key in ("class_names", "feature_names", "categories")}
    if predictor.flagged_class is not None:
        names["flagged_class"] = json.dumps(predictor.flagged_class)
    helper.set_model_props(model, {"method": method, **names})
    onnx.checker.check_model(model)
    write_atomically(path, model.SerializeToString())
