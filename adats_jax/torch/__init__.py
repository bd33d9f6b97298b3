"""Collecting a PyTorch classifier's outputs. PyTorch is imported only when `collect` is called."""

import collections
import contextlib
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
from adats_jax.limits import IGNORE_LABEL
from adats_jax.names import listing
from adats_jax.runtime.progress import with_progress

if TYPE_CHECKING:
    import torch

__all__ = ["collect"]
# How many of the last layers to run are searched for the head. Other heads may run after it, so one is too few; but
# the input of each is kept in memory.
_LAST_CALLS = 16
_LABEL_KEYS = ("labels", "label")
_OUTPUT_KEYS = ("logits", "out")  # The second is that of torchvision's segmentation models.


def _split(batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """Split a batch into the model's positional arguments, its named arguments, and the labels or None."""
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return [], {key: value for key, value in batch.items() if key not in _LABEL_KEYS}, labels
    inputs = list(batch) if isinstance(batch, list | tuple) else [batch]
    labels = inputs.pop() if len(inputs) > 1 else None
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return [], dict(inputs[0]), labels
    return inputs, {}, labels


def _fitted_to_model(model: Any, arguments: list[Any], named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The batch's inputs, if the model takes them. A mapping's lone input goes by position, whatever its key."""
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    try:
        signature.bind(*arguments, **named)
    except TypeError as error:
        if len(named) == 1:
            return _fitted_to_model(model, [*named.values()], {})
        given = listing(list(named)) if named else f"{len(arguments)} inputs, if its last part is the labels"
        raise InputError(
            f"a batch has {given}, which the model does not take ({error}); give each as (inputs, labels), as in "
            "((batch[0], batch[1]) for batch in loader)"
        ) from error
    return arguments, named


def _logits(output: Any) -> Any:
    if isinstance(output, Mapping):
        if not output.keys() & _OUTPUT_KEYS:
            raise InputError(f"the model returns {listing(list(map(str, output)))}, and none of these is logits")
        output = next(output[key] for key in _OUTPUT_KEYS if key in output)
    logits = getattr(output, "logits", output)
    return logits[0] if isinstance(logits, list | tuple) else logits


def _watched_layers(model: Any, layer: Any) -> list[Any]:
    import torch

    model = getattr(model, "_orig_mod", model)  # The model inside one from `torch.compile`.
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("a TorchScript model does not show its layers' inputs; give the model that it was made from")
    if layer is None:
        layers = [module for module in model.modules() if _may_be_head(module)]
        if not layers:
            raise InputError("the model has no linear layer; name the layer whose input is the features, as layer=")
        return layers
    if not isinstance(layer, str):
        return [layer]
    name = layer.removeprefix("_orig_mod.")
    names = list(dict(model.named_modules()))
    if name not in names:
        raise InputError(f"the model has no layer {name!r}; its last layers are {', '.join(names[-8:])}")
    return [model.get_submodule(name)]


def _may_be_head(module: Any) -> bool:
    import torch

    return isinstance(module, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """A context in which models run eagerly. Code that `torch.compile` has already made would skip the hooks."""
    import torch

    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _features(calls: Sequence[tuple[Any, Any]], logits: Any, is_trusted: bool) -> tuple[Any, Any]:
    """Find the head, and return it with its features. `calls` are the last layers to run, with their inputs.

    If none of them gives the logits, the last is taken all the same, provided that it `is_trusted`.
    """
    from adats_jax.torch.head import used_features

    for layer, given in reversed(calls):
        if _may_be_head(layer):
            features = used_features(layer, given, logits)
            if features is not None:
                return layer, features
    if not is_trusted:
        raise InputError(
            "no linear or convolutional layer gives the model's logits from its input, so the features are not known; "
            "name the layer whose input they are, as layer="
        )
    if not calls or len(calls[-1][1]) != len(logits):
        raise InputError("the layer did not get one input for each row of the batch; choose another as layer=")
    return calls[-1]


def _joined(parts: list[np.ndarray], filler: int) -> np.ndarray:
    """Concatenate batches of different shapes, such as token outputs, after padding each with `filler`."""
    largest = np.max([part.shape for part in parts], axis=0)
    padded = []
    for part in parts:
        if part.dtype.kind in "bu":  # Booleans and unsigned integers cannot hold a filler of -100.
            part = part.astype(np.int64)
        shortfall = largest - part.shape
        widths = [(0, 0)] + [(0, int(more)) for more in shortfall[1:]]
        padded.append(np.pad(part, widths, constant_values=filler))
    return np.concatenate(padded)


def collect(
    model: "torch.nn.Module", batches: Iterable[object], layer: "str | torch.nn.Module | None" = None
) -> dict[str, np.ndarray]:
    """Run a classifier over batches, in evaluation mode and without gradients, and leave it as it was.

    Args:
        model: it returns logits, an object or mapping that has `logits`, or a tuple that starts with them.
        batches: each is `(inputs, labels)`, a mapping of the model's arguments with `labels`, or inputs alone.
            Tensors are moved to the model's device.
        layer: the module, or its name, whose input is the features. By default it is the head: the linear or
            convolutional layer that gives the logits again from that input, or from the token or the mean that the
            model pools. If there is none, it refuses.

    Returns:
        `logits`, `features` and, if the batches have them, `labels`: ready for `adats_jax.fit(**outputs)`. For a
        map of logits with the channels first, add `class_axis=1`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
        >>> outputs = collect(model, [(torch.ones(4, 5), torch.zeros(4))] * 2)
        >>> {name: array.shape for name, array in outputs.items()}
        {'logits': (8, 3), 'features': (8, 8), 'labels': (8,)}
    """
    import torch

    device = next((weight.device for weight in model.parameters()), "cpu")
    calls = collections.deque[tuple[Any, Any]](maxlen=_LAST_CALLS)
    watched = _watched_layers(model, layer)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    def remember(module: Any, arguments: tuple, named: dict[str, Any]) -> None:
        given = next(iter((*arguments, *named.values())), None)
        if module in watched and isinstance(given, torch.Tensor):
            calls.append((module, given.clone()))  # A later layer may work in place.

    modes = {module: module.training for module in model.modules()}
    hooks = [one.register_forward_pre_hook(remember, with_kwargs=True) for one in watched]
    parts: dict[str, list[np.ndarray]] = {"logits": [], "features": [], "labels": []}
    try:
        model.eval()
        for batch in with_progress(batches, "Collecting outputs"):
            arguments, named, labels = _split(batch)
            arguments, named = _fitted_to_model(model, arguments, named)
            calls.clear()
            with torch.no_grad(), _uncompiled():
                output = model(*map(moved, arguments), **{key: moved(value) for key, value in named.items()})
                logits = _logits(output)
                # One row cannot show that an offset is constant, so it trusts the head of the batches before it.
                is_trusted = layer is not None or (len(logits) == 1 and bool(parts["logits"]))
                head, features = _features(calls, logits, is_trusted)
            watched = [head]
            for name, value in {"logits": logits, "features": features, "labels": labels}.items():
                if value is not None:
                    parts[name].append(as_array(value, name).copy())
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if not parts["logits"] or len(parts["labels"]) not in (0, len(parts["logits"])):
        raise InputError("there must be at least one batch, and all or none must have labels")
    is_ragged = len({part.shape[1:] for part in parts["logits"]}) > 1
    if not is_ragged and len({part.shape[1:] for part in parts["features"]}) > 1:
        raise InputError(
            "the layer's input has another shape in each batch, as a row of tokens does; choose a later layer"
        )
    fillers = {"logits": 0, "features": 0, "labels": IGNORE_LABEL}
    return {
        name: _joined(each, fillers[name]) if is_ragged else np.concatenate(each)
        for name, each in parts.items()
        if each
    }
