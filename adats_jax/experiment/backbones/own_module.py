"""A user's own Flax module, and the check of its contract, which docs/extending.md states."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from adats_jax.errors import InputError
from adats_jax.experiment.backbones.flax_modules import LinenNetwork, NnxNetwork, Variables
from adats_jax.experiment.settings import ModelSettings
from adats_jax.runtime.importing import describe_error, resolve


def module_class(name: str) -> Any:
    found = resolve(name)
    if not (isinstance(found, type) and issubclass(found, nnx.Module | linen.Module)):
        kind = f"a subclass of {found.__base__}" if isinstance(found, type) else f"of the type {type(found).__name__}"
        raise InputError(f"{name} must be a subclass of flax.nnx.Module or flax.linen.Module, but is {kind}")
    return found


@contextlib.contextmanager
def _explaining(name: str, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is the user's code.
        raise InputError(f"{name} could not be {step} ({describe_error(error)})") from error


def _arguments(model: ModelSettings, module: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a module's constructor: those of `offered` that it names, and the sizes that the config sets.

    It must name those sizes.
    """
    taken = inspect.signature(module.__init__).parameters
    sizes = {name: getattr(model, name) for name in ("depth", "width") if getattr(model, name)}
    required = ["num_classes", "rngs"] if issubclass(module, nnx.Module) else ["num_classes"]
    for name in (*required, *sizes):
        if name not in taken:
            reason = f", which config.model.{name} sets" if name in sizes else ""
            raise InputError(f"the constructor of {model.name} must take an argument `{name}`{reason}")
    return {name: value for name, value in (offered | sizes).items() if name in taken}


def _check_outputs(name: str, outputs: Any, rows: int, classes: int) -> None:
    shapes = jax.tree.map(lambda array: list(array.shape), outputs)
    if isinstance(outputs, tuple | list) and len(outputs) == 2 and all(hasattr(one, "shape") for one in outputs):
        logits, features = shapes
        if logits == [rows, classes] and len(features) == 2 and features[0] == rows and features[1] > 0:
            return
        if features == [rows, classes] and len(logits) == 2:
            raise InputError(f"{name} seems to return (features, logits), but must return (logits, features)")
    raise InputError(
        f"{name} must return (logits, features), of shapes [{rows}, {classes}] and [{rows}, width] for {rows} images, "
        f"but what it returns has the shape {shapes}"
    )


def _check_predictions(name: str, network: NnxNetwork | LinenNetwork, pixels: jax.ShapeDtypeStruct) -> None:
    """Check for a softmax, or a module that stays in training mode. Shapes show neither, so this predicts twice."""
    variables = jax.jit(network.initialise)(jax.random.key(0, impl="rbg"))

    @jax.jit
    def predict(variables: Variables, images: Any, key: jax.Array) -> jax.Array:
        (logits, _), _ = network.apply(variables, images, training=False, key=key)
        return logits

    # The two batches share their first image, and differ in the other images and in the key.
    batches = np.random.default_rng(0).normal(size=(2, *pixels.shape)).astype(pixels.dtype)
    batches[1, 0] = batches[0, 0]
    first = np.asarray(predict(variables, batches[0], jax.random.key(0)), np.float32)
    second = np.asarray(predict(variables, batches[1], jax.random.key(1)), np.float32)
    if not np.isfinite(first).all():
        raise InputError(f"{name} gives NaN or infinite logits before any training")
    if not np.allclose(first[0], second[0], rtol=1e-3, atol=1e-5):
        raise InputError(
            f"outside training, the logits that {name} gives an image depend on chance or on the rest of the batch. "
            "Let its call take `train`, and switch dropout and batch statistics off when that is False"
        )
    if (first >= 0).all() and np.allclose(first.sum(axis=1), 1, atol=0.01):
        raise InputError(f"{name} returns probabilities, but must return logits; leave out the softmax")


def own_network(model: ModelSettings, pixels: jax.ShapeDtypeStruct, classes: int) -> NnxNetwork | LinenNetwork:
    """Build and check a user's module: trace it for training and for prediction, and try it on a few random images."""
    module = module_class(model.name)
    key = jax.random.key(0)
    offered = {"num_classes": classes, "image_shape": pixels.shape[1:], "dtype": pixels.dtype}
    build = functools.partial(module, **_arguments(model, module, offered))
    with _explaining(model.name, f"built for images of shape {pixels.shape[1:]}"):
        network = NnxNetwork(build) if issubclass(module, nnx.Module) else LinenNetwork(build(), pixels)
        variables = jax.eval_shape(network.initialise, key)
    if not variables.parameters:
        raise InputError(f"{model.name} has no parameters to train")
    for training in (True, False):
        with _explaining(model.name, f"called on images of shape {pixels.shape}"):
            outputs, _ = jax.eval_shape(functools.partial(network.apply, training=training, key=key), variables, pixels)
        _check_outputs(model.name, outputs, pixels.shape[0], classes)
    _check_predictions(model.name, network, pixels)
    return network
