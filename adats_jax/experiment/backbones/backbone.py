"""A network as pure functions of its variables, from uint8 images to features and logits."""

import dataclasses
import functools
import math
import pkgutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Shaped

from adats_jax.experiment.backbones.families import FAMILIES
from adats_jax.experiment.settings import ModelSettings


class Variables(NamedTuple):
    """Arrays by their dotted paths."""

    parameters: dict[str, Array]
    batch_statistics: dict[str, Array]


def _by_path(state: Any) -> dict[str, Array]:
    return {".".join(map(str, path)): variable.get_value() for path, variable in nnx.to_flat_state(state)}


def _variables(model: nnx.Module) -> Variables:
    return Variables(_by_path(nnx.state(model, nnx.Param)), _by_path(nnx.state(model, nnx.BatchStat)))


def resolved_precision(model: ModelSettings) -> str:
    if model.precision != "auto":
        return model.precision
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


@dataclasses.dataclass(frozen=True)
class Backbone:
    model: ModelSettings
    image_shape: tuple[int, ...]
    num_classes: int
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)

    @property
    def dtype(self) -> Any:
        return jnp.dtype(resolved_precision(self.model))

    def _build(self, key: Array) -> Any:
        family, depth, width = self.model.shape
        # Off-the-shelf weights expect colour; grey images are repeated to fit.
        channels = 3 if self.model.weights else self.image_shape[-1]
        network = pkgutil.resolve_name(FAMILIES[family].network)
        return network(self.num_classes, channels, depth, width, self.model.stem, self.dtype, nnx.Rngs(key))

    @functools.cached_property
    def _abstract(self) -> Any:
        return nnx.eval_shape(lambda: self._build(jax.random.key(0)))

    def shapes(self) -> Variables:
        return _variables(self._abstract)

    def initialise(self, seed: Array) -> Variables:
        # XLA's own bit generator compiles several times faster than the default one.
        return _variables(self._build(jax.random.key(seed, impl="rbg")))

    def apply(
        self, variables: Variables, images: Shaped[Array, "batch height width channels"], training: bool
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Features, logits and the new batch statistics, for pixels from 0 to 255."""
        graph, state = nnx.split(self._abstract)
        values = variables.parameters | variables.batch_statistics
        filled = nnx.map_state(lambda path, variable: variable.replace(values[".".join(map(str, path))]), state)
        model = nnx.merge(graph, filled, copy=True)
        model.set_attributes(use_running_average=not training, raise_if_not_found=False)
        if self.model.weights:
            images = jnp.broadcast_to(images, (*images.shape[:-1], 3))
        pixels = (images / 255 - jnp.asarray(self.mean)) / jnp.asarray(self.std)
        features, logits = model(pixels.astype(self.dtype))
        return features, logits, _variables(model).batch_statistics

    @functools.cached_property
    def forward_flops(self) -> int:
        """Twice the multiply-adds of the convolutions and the classifier, for one image."""
        image = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.uint8)
        traced = jax.make_jaxpr(functools.partial(self.apply, training=False))(self.shapes(), image)
        total = 0
        for equation in traced.eqns:
            if equation.primitive.name in ("conv_general_dilated", "dot_general"):
                kernel, output = (variable.aval.shape for variable in (equation.invars[1], equation.outvars[0]))  # type: ignore[union-attr,attr-defined]
                total += 2 * math.prod(kernel[:-1]) * math.prod(output)
        return total

    @property
    def training_flops(self) -> int:
        """The backward pass costs two forward passes: one for the weights' gradients, one for the inputs'."""
        return 3 * self.forward_flops
