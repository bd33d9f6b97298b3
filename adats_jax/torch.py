"""Collecting a PyTorch classifier's outputs. PyTorch is imported only when `collect` is called."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
from adats_jax.limits import IGNORE_LABEL
from adats_jax.runtime.progress import with_progress

if TYPE_CHECKING:
    import torch

__all__ = ["collect"]
_LABEL_KEYS = ("labels", "label")


def _split(batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """The model's positional and named arguments, and the labels or None."""
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return [], {key: value for key, value in batch.items() if key not in _LABEL_KEYS}, labels
    inputs = list(batch) if isinstance(batch, list | tuple) else [batch]
    labels = inputs.pop() if len(inputs) > 1 else None
    return (
        ([], dict(inputs[0]), labels) if len(inputs) == 1 and isinstance(inputs[0], Mapping) else (inputs, {}, labels)
    )


def _watched_layers(model: Any, layer: Any) -> list[Any]:
    import torch

    if layer is None:
        layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        if not layers:
            raise InputError("the model has no linear layer; name the layer whose input is the features, as layer=")
        return layers
    if isinstance(layer, str) and layer not in dict(model.named_modules()):
        last = ", ".join([name for name, _ in model.named_modules()][-8:])
        raise InputError(f"the model has no layer {layer!r}; its last layers are {last}")
    return [model.get_submodule(layer) if isinstance(layer, str) else layer]


def _joined(parts: list[np.ndarray], filler: int) -> np.ndarray:
    """Batches of token outputs may be padded to different lengths."""
    shape = np.max([part.shape for part in parts], axis=0)
    widths = ([(0, 0), *((0, int(more)) for more in (shape - part.shape)[1:])] for part in parts)
    return np.concatenate(
        [np.pad(part, width, constant_values=filler) for part, width in zip(parts, widths, strict=True)]
    )


def collect(
    model: "torch.nn.Module", batches: Iterable[object], layer: "str | torch.nn.Module | None" = None
) -> dict[str, np.ndarray]:
    """Run a classifier over batches, in evaluation mode and without gradients, and leave it as it was.

    Args:
        model: it returns logits, an object or mapping that has `logits`, or a tuple that starts with them.
        batches: each is `(inputs, labels)`, a mapping of the model's arguments with `labels`, or inputs alone.
            Tensors are moved to the model's device.
        layer: the module, or its name, whose input is the features; by default the last linear layer to run.

    Returns:
        `logits`, `features` and, if the batches have them, `labels`: ready for `adats_jax.fit(**outputs)`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
        >>> outputs = collect(model, [(torch.ones(4, 5), torch.zeros(4))] * 2)
        >>> {name: array.shape for name, array in outputs.items()}
        {'logits': (8, 3), 'features': (8, 8), 'labels': (8,)}
    """
    import torch

    device, seen = next((weight.device for weight in model.parameters()), "cpu"), {}

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    def remember(_: Any, arguments: tuple, named: dict[str, Any]) -> None:
        seen["features"] = (*arguments, *named.values())[0].clone()  # A later layer may work in place.

    modes = {module: module.training for module in model.modules()}
    hooks = [one.register_forward_pre_hook(remember, with_kwargs=True) for one in _watched_layers(model, layer)]
    parts: dict[str, list[np.ndarray]] = {"logits": [], "features": [], "labels": []}
    try:
        model.eval()
        for batch in with_progress(batches, "Collecting outputs"):
            arguments, named, labels = _split(batch)
            with torch.no_grad():
                output = model(*map(moved, arguments), **{key: moved(value) for key, value in named.items()})
            logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
            logits, features = logits[0] if isinstance(logits, list | tuple) else logits, seen.pop("features", None)
            if features is None or len(features) != len(logits):
                raise InputError("the layer did not get one input for each row of the batch; choose another as layer=")
            for name, value in {"logits": logits, "features": features, "labels": labels}.items():
                parts[name] += [] if value is None else [as_array(value, name).copy()]
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if not parts["logits"] or len(parts["labels"]) not in (0, len(parts["logits"])):
        raise InputError("there must be at least one batch, and all or none must have labels")
    is_ragged = len({part.shape[1:] for part in parts["logits"]}) > 1
    fillers = {"logits": 0, "features": 0, "labels": IGNORE_LABEL}
    return {
        name: _joined(each, fillers[name]) if is_ragged else np.concatenate(each)
        for name, each in parts.items()
        if each
    }
