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
from adats_jax.calibrators.contents import Contents, calibrate, row_novelty
from adats_jax.calibrators.formats.onnx_graph import BATCH, Graph
from adats_jax.deployment.decisions import as_sets
from adats_jax.files.atomic import write_atomically

_OPSET, _IR_VERSION = 18, 8
_ORDER = ("probabilities", "temperature", "novelty", "prediction_set", "accepted")


def export(
    contents: Contents,
    path: str | os.PathLike[str],
    novelty_reads_features: bool,
    novelty: bool,
    in_set: Any,
    accepted: Any,
) -> None:
    """`in_set` and `accepted` are the thresholds of those outputs, or None to leave them out."""
    schema = contents.schema

    def outputs(logits: Any, features: Any = None) -> dict[str, Any]:
        if schema.multilabel:
            logits = jnp.stack([jnp.minimum(-logits, 0), jnp.minimum(logits, 0)], axis=-1)
        results = dict(zip(_ORDER, calibrate(contents.model, logits, features), strict=False))
        if novelty and contents.reference is not None:
            read = features if novelty_reads_features else None
            results["novelty"] = row_novelty(contents.preparation, contents.reference, logits, read, True)
        deciding = results["probabilities"]
        if contents.deciding_model.scaler is not contents.scaler and (in_set is not None or accepted is not None):
            deciding, _ = calibrate(contents.deciding_model, logits, features)
        if in_set is not None:
            results["prediction_set"] = as_sets(deciding, in_set)
        if accepted is not None:
            results["accepted"] = deciding.max(axis=-1) >= accepted
        return results

    widths = {"logits": schema.num_classes} | ({"features": schema.feature_width} if schema.feature_width else {})
    needs_features = contents.model.scaler.uses_features or novelty_reads_features
    used = ["logits", "features"] if needs_features else ["logits"]
    graph = Graph()
    with jax.enable_x64(False):
        arguments = (jax.ShapeDtypeStruct((BATCH, widths[name]), np.float32) for name in used)
        traced, shapes = jax.make_jaxpr(outputs, return_shape=True)(*arguments)
        for name, result in zip(sorted(shapes), graph.run(traced, used), strict=True):
            graph.node("Identity", result, output=name)
    if len(used) < len(widths):  # An input with a default is optional, so a fallback breaks no caller.
        graph.constants.append(numpy_helper.from_array(np.zeros((1, widths["features"]), np.float32), "features"))
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch" if name in used else None, width])
        for name, width in widths.items()
    ]
    results = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(shapes[name].dtype), ["batch", *shapes[name].shape[1:]]
        )
        for name in _ORDER
        if name in shapes
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, contents.method, inputs, results, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="adats-jax",
        producer_version=__version__,
    )
    names = {key: json.dumps(getattr(schema, key)) for key in ("class_names", "feature_names", "categories")}
    helper.set_model_props(model, {"method": contents.method, **names})
    onnx.checker.check_model(model)
    write_atomically(path, model.SerializeToString())
