"""What a calibrator holds, and the pure functions that give its answers. They run under `jit` and in ONNX."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.preparation import Preparation
from adats_jax.calibrators.scaling import OneTemperature, Scaler
from adats_jax.calibrators.summary import Summary, as_tuples
from adats_jax.deployment.adaptation import Adjustment
from adats_jax.deployment.decisions import Decisions
from adats_jax.deployment.reference import Reference
from adats_jax.outputs.schema import Schema
from adats_jax.outputs.softmax import Logits, PerRow, Probabilities, centre, largest, scale
from adats_jax.runtime.records import Numbers

_JUST_BELOW_ONE = 1 - 2.0**-22
_SHORTEST_SUMMARY = 4096


class Model(NamedTuple):
    """The parts that probabilities need."""

    scaler: Scaler
    preparation: Preparation = Preparation()
    adjustment: Adjustment | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """Only the schema and the method are static, so a refit is the same kind of pytree and needs no compiling."""

    scaler: Scaler
    encoded_summary: Float[Numbers, " bytes"]
    schema: Schema = dataclasses.field(metadata={"static": True})
    method: str = dataclasses.field(metadata={"static": True})
    preparation: Preparation = Preparation()
    reference: Reference | None = None
    decisions: Decisions | None = None
    adjustment: Adjustment | None = None

    @property
    def summary(self) -> Summary:
        return Summary(**as_tuples(json.loads(np.asarray(self.encoded_summary).astype(np.uint8).tobytes())))

    @property
    def model(self) -> Model:
        fallback = None if self.adjustment is None else self.adjustment.temperature_without_features
        return Model(self.scaler if fallback is None else OneTemperature(fallback), self.preparation, self.adjustment)

    @property
    def deciding_model(self) -> Model:
        """The model that the stored out-of-fold results are of."""
        stand_in = None if self.decisions is None else self.decisions.temperature
        return self.model if stand_in is None else self.model._replace(scaler=OneTemperature(stand_in))


def encode_summary(summary: Summary) -> Any:
    """As an array of a usual length, a summary follows its calibrator through `jit`, stacking and unstacking."""
    text = json.dumps(dataclasses.asdict(summary)).encode()
    return np.frombuffer(text.ljust(max(_SHORTEST_SUMMARY, 2 ** len(text).bit_length())), np.uint8).astype(np.float32)


def _softmax(logits: Logits) -> Probabilities:
    """The small terms are summed apart from the top one, whose rounding would make the total depend on their order."""
    weights = jnp.exp(logits - largest(logits))
    small = jnp.where(weights < 1, weights, 0)
    return weights / (small.sum(axis=-1, keepdims=True) + (weights - small).sum(axis=-1, keepdims=True))


def _widened(features: Any) -> Any:
    return None if features is None else features.astype(jnp.float32)


def calibrate(model: Model, logits: Logits, features: Any, keys: Any = None) -> tuple[Probabilities, PerRow]:
    """Calibrated probabilities, and the temperatures behind them."""
    is_rival = logits < logits.max(axis=-1, keepdims=True)
    with jax.default_matmul_precision("highest"):  # Accelerators would multiply in bfloat16 or TF32.
        logits, features = model.preparation(logits, _widened(features))
        logits = centre(logits)
        temperature, correction = model.scaler(logits, features, keys)
        if model.adjustment is not None:
            temperature, correction = model.adjustment(logits, temperature, correction)
    probabilities = _softmax(scale(logits, temperature, correction))
    if correction is None:
        # Rounding can tie a runner-up with the predicted class, and argmax might then pick the wrong one.
        ceiling = largest(probabilities) * _JUST_BELOW_ONE
        probabilities = jnp.where(is_rival, jnp.minimum(probabilities, ceiling), probabilities)
    return probabilities[..., 1] if logits.ndim == 3 else probabilities, temperature


def row_novelty(preparation: Preparation, reference: Reference, logits: Logits, features: Any, have_size: bool) -> Any:
    """`have_size` says whether the logits came as logits, and so have a meaningful size."""
    with jax.default_matmul_precision("highest"):
        return reference.row_novelty(*preparation(logits, _widened(features)), have_size)
