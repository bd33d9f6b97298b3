"""What every method shares: logits divided by a temperature, and the contract of a fitted model."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Float[Array, "rows classes"]
Features = Float[Array, "rows width"]

_MASKED_BELOW = -1e8  # Frameworks mask a class with -1e9 or the smallest float as often as with -inf.
_JUST_BELOW_ONE = 1 - 2.0**-22
_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def weights_record(cls: _Class) -> _Class:
    """Make a class a frozen dataclass whose fields are all parts of a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[return-value]


class Scaling(NamedTuple):
    """Calibrated logits are `logits / temperature + correction`."""

    temperature: Float[Array, " rows"]
    correction: Logits | None = None


class Scaler:
    """A fitted model. Subclasses are `weights_record`s of arrays, dictionaries and other such records."""

    kinds: ClassVar[dict[str, type["Scaler"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        """`kind` names the class in saved files, so it must never change."""
        cls.kind = kind
        Scaler.kinds[kind] = cls

    @property
    def uses_features(self) -> bool:
        return False

    @property
    def keeps_class(self) -> bool:
        return True

    def __call__(self, logits: Logits, features: Any, key: Array | None = None) -> Scaling:
        """Scale centred logits. Deterministic models ignore `key`."""
        raise NotImplementedError

    def latents(self, features: Features) -> Float[Array, "rows latent"] | None:
        """Posterior means, for a model that has a VAE."""
        return None


def matmul(left: Array, right: Array) -> Array:
    """A float32 product in full precision, which accelerators do not give by default."""
    return jnp.matmul(left, right, precision="highest")


def centre(logits: Logits) -> Logits:
    """Logits whose largest is 0, and whose masked classes are -inf."""
    centred = logits - logits.max(axis=-1, keepdims=True)
    return jnp.where(centred < _MASKED_BELOW, -jnp.inf, centred)


def unmasked(logits: Logits) -> Logits:
    return jnp.where(logits == -jnp.inf, 0.0, logits)


def scale(logits: Logits, temperature: Array, correction: Logits | None = None) -> Logits:
    """Divide by the temperature. Masked classes stay -inf, and keep NaN out of the gradient."""
    scaled = unmasked(logits) / temperature[..., None]
    return jnp.where(logits == -jnp.inf, -jnp.inf, scaled if correction is None else scaled + correction)


def cross_entropy(logits: Logits, labels: Int[Array, " rows"]) -> Float[Array, " rows"]:
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)


def _softmax(logits: Logits) -> Logits:
    """The small terms are summed apart from the top one, whose rounding would make the total depend on their order."""
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    small = jnp.where(weights < 1, weights, 0)
    return weights / (small.sum(axis=-1, keepdims=True) + (weights - small).sum(axis=-1, keepdims=True))


def calibrate(scaler: Scaler, logits: Logits, features: Any, key: Array | None = None) -> tuple[Logits, Array]:
    """Calibrated probabilities, and the temperatures behind them."""
    logits = centre(logits)
    scaling = scaler(logits, features, key)
    probabilities = _softmax(scale(logits, *scaling))
    if scaling.correction is None:
        # Rounding can tie a runner-up with the predicted class, and argmax might then pick the wrong one.
        ceiling = probabilities.max(axis=-1, keepdims=True) * _JUST_BELOW_ONE
        probabilities = jnp.where(logits < 0, jnp.minimum(probabilities, ceiling), probabilities)
    return probabilities, scaling.temperature


def member(stacked: Any, index: int | slice) -> Any:
    """One model out of several that were fitted under `vmap`."""
    return jax.tree.map(lambda leaf: leaf[index], stacked)
