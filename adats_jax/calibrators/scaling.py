"""The contract of a fitted model: it gives each row a temperature, and perhaps a correction."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from adats_jax.errors import InputError
from adats_jax.numerics.projection import Features
from adats_jax.numerics.softmax import MASKED, Logits, PerRow, centre
from adats_jax.runtime.records import NumpyOrJax, Stored, weights_record

__all__ = ["Features", "Logits", "OneTemperature", "Scaler", "Scaling", "weights_record"]


class Scaling(NamedTuple):
    """What a `Scaler` gives for some rows. Calibrated logits are `logits / temperature + correction`.

    Attributes:
        temperature: one positive number for each row.
        correction: shaped like the logits. A scaler that gives one may change the predicted class.

    Examples:
        >>> Scaling(jnp.full(3, 2.0)).correction is None
        True
    """

    temperature: PerRow
    correction: Logits | None = None


class Scaler:
    """The base class of fitted models, which map rows to a `Scaling`.

    A subclass is a `weights_record`, and gives a unique `kind`. A saved file finds its class by that name.

    Examples:
        >>> OneTemperature(jnp.float32(2))(jnp.zeros((3, 4)), None).temperature.tolist()
        [2.0, 2.0, 2.0]
    """

    kinds: ClassVar[dict[str, type["Scaler"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        # A class may be defined again, as in a notebook. Any other class would change what saved files predict.
        known = Scaler.kinds.get(kind, cls)
        replaces_ours = known.__module__.startswith("adats_jax.") and known.__module__ != cls.__module__
        if known.__name__ != cls.__name__ or replaces_ours:
            raise InputError(f"the kind {kind!r} belongs to {known.__module__}.{known.__name__}; choose another")
        cls.kind = kind
        Scaler.kinds[kind] = cls

    @property
    def uses_features(self) -> bool:
        """Whether a call needs features."""
        return False

    @property
    def keeps_class(self) -> bool:
        """Whether the predicted class stays. A scaler that gives a correction must say False."""
        return True

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        """Scale rows.

        Args:
            logits: centred, so that each row's largest is 0. A masked class is -inf.
            features: None unless `uses_features`.
            key: one PRNG key for each row, or None. Deterministic models ignore it.

        Returns:
            The scaling of each row.
        """
        raise NotImplementedError

    def latents(self, features: Features) -> Float[NumpyOrJax, "rows latent"] | None:
        """The model's own view of the features, for the report's map; None if it has none."""
        return None


@weights_record
class OneTemperature(Scaler, kind="one-temperature"):
    """The scaler of plain temperature scaling, which gives every row the same temperature.

    Attributes:
        temperature: a positive scalar; in a multi-label task, one for each label.

    Examples:
        >>> OneTemperature(jnp.float32(2))(jnp.zeros((3, 4)), None).temperature.tolist()
        [2.0, 2.0, 2.0]
    """

    temperature: Float[Stored, "*labels"]

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        return Scaling(jnp.broadcast_to(self.temperature, logits.shape[:-1]))


@weights_record
class FreeTemperature(OneTemperature, kind="free-temperature"):
    """One temperature with a correction of 0, to which `adapt` can add a bias for each class."""

    @property
    def keeps_class(self) -> bool:
        return False

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        return Scaling(jnp.broadcast_to(self.temperature, logits.shape[:-1]), jnp.zeros_like(logits))


@weights_record
class LogitMap(Scaler, kind="logit-map"):
    """A model that gives new logits outright. Its `temperature` is the best single one, and is only reported."""

    temperature: Float[Stored, ""]

    @property
    def keeps_class(self) -> bool:
        return False

    @property
    def runs_on_host(self) -> bool:
        """Whether `mapped` should be called outside `jit`, and its results passed to `without_function()`."""
        return False

    def without_function(self) -> "LogitMap":
        """A copy that can be passed to `jit`, since it holds no Python function."""
        return self

    def mapped(self, logits: Logits, features: Features | None) -> Logits:
        """The calibrated logits. Unlike those that a `Scaler` is called with, the given `logits` are not centred."""
        raise NotImplementedError


def scaling_of(
    scaler: Scaler, logits: Logits, features: Features | None, keys: jax.Array | None, mapped: Logits | None = None
) -> tuple[Logits, PerRow, Logits | None]:
    """The logits, temperature and correction to pass to `scale`, for any scaler.

    `mapped` is the result of a `LogitMap`, if that was already worked out on the host.
    """
    centred = centre(logits)
    features = features if scaler.uses_features else None
    if not isinstance(scaler, LogitMap):
        temperature, correction = scaler(centred, features, keys)  # type: ignore[arg-type]
        if correction is not None and scaler.keeps_class:
            raise InputError(
                f"the scaler {type(scaler).__name__} gives a correction, which may change the class, so its "
                "keeps_class must be False"
            )
        return centred, temperature, correction
    if mapped is None:
        mapped = scaler.mapped(logits, features)
    mapped = centre(jnp.where(centred == MASKED, MASKED, mapped))
    temperature = jnp.broadcast_to(scaler.temperature, logits.shape[:-1])
    correction = None if scaler.keeps_class else jnp.zeros_like(mapped)
    return mapped * scaler.temperature, temperature, correction  # `scale` divides by the temperature again.
