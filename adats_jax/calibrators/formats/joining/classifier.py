"""A classifier's ONNX model, and what its graph says of each tensor."""

import os
from collections.abc import Collection
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, version_converter

from adats_jax.calibrators.formats.onnx_graph import OPSET, Graph
from adats_jax.errors import InputError
from adats_jax.names import listing

COPIES = ("Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
LINEAR_LAYERS = ("Gemm", "MatMul")
WHOLE_MODELS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MAX_BYTES = 2**31 - 2**27  # One ONNX file holds 2 GiB, and the calibrator needs room.


def attributes(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def as_rows(graph: Graph, name: str, width: int) -> str:
    """As float32 of this width. A tensor of another width fails when it is run, as its rows are kept."""
    return graph.node("Reshape", graph.node("Cast", name, to=TensorProto.FLOAT), [0, width])


def _read(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model, in an opset that the calibrator's nodes are valid in."""
    too_large = InputError(f"{path} and the calibrator would be past the 2 GiB that one ONNX file can hold")
    if os.stat(path).st_size > _MAX_BYTES:
        raise too_large
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not an ONNX model, or a part of it is missing ({error})") from error
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX model, or has no outputs")
    if sum(len(weights.raw_data) for weights in model.graph.initializer) > _MAX_BYTES:
        raise too_large
    if all(one.version >= OPSET for one in model.opset_import if one.domain in ("", "ai.onnx")):
        return model
    try:
        return version_converter.convert_version(model, OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"{path} cannot be raised to opset {OPSET}; export it with that or later ({error})") from error


class Classifier:
    """A classifier's model, ready for a calibrator's nodes to follow its own."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.model = _read(path)
        graph = self.model.graph
        self.makers = {name: node for node in graph.node for name in node.output}
        self.weight_shapes = {weights.name: tuple(weights.dims) for weights in graph.initializer}
        self.inputs = [one.name for one in graph.input if one.name not in self.weight_shapes]
        self.outputs = [one.name for one in graph.output]
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        self.types = {one.name: one.type.tensor_type for one in (*inferred.value_info, *inferred.output, *graph.input)}

    def shape(self, name: str) -> list[int] | None:
        """None if not even the number of axes is known. A size that is not known is 0."""
        known = self.types.get(name)
        return [one.dim_value for one in known.shape.dim] if known is not None and known.HasField("shape") else None

    def width(self, name: str) -> int | None:
        """The tensor's values for each row: 0 if that is not known, and None if it is no matrix or vector."""
        match self.shape(name):
            case None:
                return 0
            case [_]:
                return 1
            case [_, width]:
                return width
        return None

    def checked(self, name: str, what: str, *widths: int) -> str:
        """A tensor that the user named, which must have one of these widths."""
        if name not in self.makers and name not in self.inputs:
            raise InputError(f"the classifier has no tensor {name!r}; its outputs are {listing(self.outputs)}")
        if self.width(name) not in (0, *widths):
            shape = tuple(size or "?" for size in self.shape(name) or ())
            raise InputError(f"the tensor {name!r} has shape {shape}, but the {what} must be (batch, {widths[0]})")
        return name

    def is_made_by(self, name: str, *kinds: str) -> bool:
        return name in self.makers and self.makers[name].op_type in kinds

    def original(self, name: str) -> str:
        """The tensor that this is only a copy of."""
        return self.original(self.makers[name].input[0]) if self.is_made_by(name, *COPIES) else name

    def lineage(self, name: str, through: Collection[str]) -> list[NodeProto]:
        """The node that makes a tensor, the one that feeds that, and so on while they are of the `through` kinds."""
        node = self.makers.get(name)
        if node is None:
            return []
        sources = [one for one in node.input if one not in self.weight_shapes and not self.is_made_by(one, "Constant")]
        combines_two = node.op_type in _ARITHMETIC and len(sources) > 1
        if node.op_type not in through or combines_two or not sources:
            return [node]
        # Two classes are often joined as 1 - p and p.
        return [node, *self.lineage(sources[-1] if node.op_type == "Concat" else sources[0], through)]

    def make_way(self, names: Collection[str], readers: list[NodeProto]) -> None:
        """Drop the model's outputs, and rename any tensor that has one of these names, in its `readers` too."""
        graph = self.model.graph
        del graph.output[:]
        del graph.value_info[:]
        for node in (*graph.node, *readers):
            for tensors in (node.input, node.output):
                tensors[:] = [f"classifier/{name}" if name in names else name for name in tensors]
