"""Flax modules of either API as pure functions of flat dictionaries of arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util
from jaxtyping import Array


class Variables(NamedTuple):
    """Arrays by their dotted paths."""

    parameters: dict[str, Array]
    batch_statistics: dict[str, Array]  # And any other state that gets no gradient.


def _mode(module: Any, training: bool) -> dict[str, Any]:
    """The arguments that tell a module whether it is training: those of the usual names that its call takes."""
    flags = {"train": training, "training": training, "is_training": training, "deterministic": not training}
    taken = inspect.signature(module.__call__).parameters
    return {name: value for name, value in flags.items() if name in taken}


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _flat_arrays(state: Any) -> dict[str, Array]:
    return {_dotted(path): jax.tree.leaves(leaf)[0] for path, leaf in nnx.to_flat_state(state)}


def _nnx_variables(model: nnx.Module) -> Variables:
    parameters, _, others = nnx.state(model, nnx.Param, nnx.RngState, ...)
    return Variables(_flat_arrays(parameters), _flat_arrays(others))


@dataclasses.dataclass(frozen=True)
class NnxNetwork:
    build: Callable[..., nnx.Module]  # It takes `rngs`.

    @functools.cached_property
    def _abstract(self) -> Any:
        return nnx.eval_shape(lambda: self.build(rngs=nnx.Rngs(0)))

    def initialise(self, key: Array) -> Variables:
        return _nnx_variables(self.build(rngs=nnx.Rngs(key)))

    def apply(self, variables: Variables, pixels: Array, training: bool, key: Array) -> tuple[Any, dict[str, Array]]:
        """What the module returns, and its new batch statistics. Its random streams start afresh from `key`."""
        graph, state = nnx.split(self._abstract)
        values = variables.parameters | variables.batch_statistics
        filled = []
        for index, (path, leaf) in enumerate(nnx.to_flat_state(state)):
            if isinstance(leaf, nnx.RngKey):
                value = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            elif isinstance(leaf, nnx.RngCount):
                value = jnp.zeros(leaf.shape, leaf.dtype)
            else:
                value = values[_dotted(path)]
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        model = nnx.merge(graph, nnx.from_flat_state(filled), copy=True)
        model.set_attributes(use_running_average=not training, deterministic=not training, raise_if_not_found=False)
        outputs = model(pixels, **_mode(model, training))
        statistics = _nnx_variables(model).batch_statistics
        return outputs, {name: statistics[name] for name in variables.batch_statistics}


def _linen_variables(collections: Any) -> Variables:
    others = {name: arrays for name, arrays in collections.items() if name != "params"}
    return Variables(
        parameters=traverse_util.flatten_dict(collections.get("params", {}), sep="."),
        batch_statistics=traverse_util.flatten_dict(others, sep="."),
    )


@dataclasses.dataclass(frozen=True)
class LinenNetwork:
    module: linen.Module
    pixels: jax.ShapeDtypeStruct  # A batch of them, from which Linen works out its shapes.

    def initialise(self, key: Array) -> Variables:
        collections = self.module.init(key, jnp.zeros_like(self.pixels), **_mode(self.module, True))
        return _linen_variables(linen.unbox(collections))

    def apply(self, variables: Variables, pixels: Array, training: bool, key: Array) -> tuple[Any, dict[str, Array]]:
        parameters = traverse_util.unflatten_dict(variables.parameters, sep=".")
        others = traverse_util.unflatten_dict(variables.batch_statistics, sep=".")
        # Linen takes any stream that it is not given, such as `dropout`, from `params`.
        outputs, changed = self.module.apply(
            {"params": parameters, **others}, pixels, rngs=key, mutable=list(others), **_mode(self.module, training)
        )
        return outputs, _linen_variables(changed).batch_statistics
