"""The one pure function behind every answer of a calibrator: in NumPy, under `jit`, in the command and in ONNX."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.scaling import OneTemperature, Scaler, scaling_of
from adats_jax.calibrators.serving.corrections import Adjustment, Mixture
from adats_jax.calibrators.serving.linear_head import LinearHead
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.projection import Features
from adats_jax.numerics.softmax import MASKED, Logits, PerRow, Probabilities, centre, is_tied_last, largest, scale
from adats_jax.runtime.records import NumpyOrJax, namespace

THRESHOLDED = frozenset(("prediction_set", "accepted", "flagged"))  # The answers that rest on the fit's thresholds.
_JUST_BELOW_ONE = 1 - 2.0**-22  # Four steps of float32 below 1.


class Model(NamedTuple):
    """The arrays that `answer` reads. All but the first five are None unless an answer that needs them is wanted."""

    scaler: Scaler
    preprocessing: Preprocessing
    adjustment: Adjustment | None
    mixture: Mixture | None
    head: LinearHead | None = None
    reference: AnyReference | None = None
    set_threshold: NumpyOrJax | None = None
    tie_order: NumpyOrJax | None = None
    accept_threshold: NumpyOrJax | None = None
    flag_threshold: NumpyOrJax | None = None
    flag_class: NumpyOrJax | None = None  # One-hot. A multi-label task has a threshold for each label instead.
    costs: NumpyOrJax | None = None
    threshold_temperature: NumpyOrJax | None = None  # Set if the thresholds are on one temperature's probabilities.

    @property
    def uses_features(self) -> bool:
        return self.scaler.uses_features or (self.mixture is not None and self.mixture.projection is not None)

    @property
    def keeps_class(self) -> bool:
        return self.scaler.keeps_class and (self.mixture is None or self.mixture.keeps_class is not None)

    @property
    def softmaxes(self) -> int:
        """How many softmaxes are worked out for each row, which sets the size of a chunk."""
        return 1 if self.mixture is None else self.mixture.weights.shape[0]

    def calibrates_for(self, wanted: Collection[str]) -> bool:
        """Whether these answers need the scaler to run."""
        is_thresholded = self.threshold_temperature is None and not THRESHOLDED.isdisjoint(wanted)
        return is_thresholded or not {"probabilities", "temperature", "action"}.isdisjoint(wanted)


def _softmax(logits: Logits) -> Probabilities:
    """A softmax whose total does not depend on the order of the classes, as rounding would otherwise make it.

    For that, the small terms are summed apart from the top one.
    """
    xp = namespace(logits)
    weights = xp.exp(logits - largest(logits))
    small = xp.where(weights < 1, weights, 0)
    return weights / (small.sum(axis=-1, keepdims=True) + (weights - small).sum(axis=-1, keepdims=True))


def _in_rows(is_chosen: NumpyOrJax, chosen: NumpyOrJax | float, others: NumpyOrJax) -> NumpyOrJax:
    """`others`, with `chosen` in the rows that are."""
    return namespace(others).where(is_chosen.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)


def _cheapest_action(probabilities: Probabilities, costs: NumpyOrJax) -> NumpyOrJax:
    """The action of least expected cost. In a multi-label task, `costs` has a matrix for each label."""
    if costs.ndim == 2:
        expected_costs = probabilities @ costs
    else:
        yes = probabilities[..., None]
        expected_costs = (1 - yes) * costs[:, 0] + yes * costs[:, 1]
    return (-expected_costs).argmax(axis=-1).astype("int32")  # The ONNX translation has argmax, and no argmin.


def _prediction_set(model: Model, logits: Logits, probabilities: Probabilities) -> NumpyOrJax:
    """Which classes reach the threshold. With one label a row the predicted class is always in, so no set is empty."""
    assert model.set_threshold is not None
    if logits.ndim == 3:  # A multi-label task.
        return probabilities >= model.set_threshold
    xp = namespace(probabilities)
    is_predicted = np.arange(probabilities.shape[-1], dtype=np.int32) == probabilities.argmax(axis=-1)[:, None]
    if model.tie_order is not None:
        doubt = xp.where(is_predicted, 0, probabilities).sum(axis=-1, keepdims=True)
        probabilities = xp.where(is_tied_last(logits), probabilities * doubt * model.tie_order, probabilities)
    return is_predicted | (probabilities >= model.set_threshold)


def answer(
    model: Model,
    logits: Logits,
    features: Features | None,
    keys: NumpyOrJax | None,
    *,
    wanted: tuple[str, ...],
    are_raw_logits: bool = True,
) -> dict[str, NumpyOrJax]:
    """The `wanted` answers for each row, by name.

    The names are `probabilities`, `temperature`, `action`, `novelty` and those in `THRESHOLDED`. A tracker also asks
    for its experts' inputs, `frozen` and `covariates`. A model with a head can say which rows are `mismatched`.
    They are worked out in the library of `logits`. Under `jit`, the last two arguments are static.
    """
    xp = namespace(logits)
    is_runner_up = logits < logits.max(axis=-1, keepdims=True)
    given_logits = model.preprocessing.masked(logits)
    logits, features = model.preprocessing(logits, features)
    centred = centre(logits)
    answers = dict[str, NumpyOrJax]()

    def calibrate(scaler: Scaler) -> tuple[Probabilities, PerRow]:
        base, temperature, correction = scaling_of(scaler, logits, features, keys)
        falls_back = answers.get("falls_back")
        if model.head is not None and falls_back is not None:  # Such a row gets what its logits alone support.
            base = _in_rows(falls_back, centred, base)
            temperature = _in_rows(falls_back, model.head.temperature, temperature)
            correction = None if correction is None else _in_rows(falls_back, 0, correction)
        if model.adjustment is not None:
            temperature, correction = model.adjustment(base, temperature, correction)
        scaled = scale(base, temperature, correction)
        probabilities = _softmax(scaled)
        if model.mixture is not None:
            answers["frozen"] = probabilities
            answers["covariates"] = model.mixture.covariates(centred, features, falls_back)
            probabilities = model.mixture(probabilities, answers["covariates"], centred == MASKED)
            if model.keeps_class:  # It takes the temperature that comes nearest to the mixture.
                temperature = temperature / matching_factor(scaled, probabilities)
                probabilities = _softmax(scale(base, temperature))
        if correction is None and (model.mixture is None or model.keeps_class):
            # Rounding can tie a runner-up with the predicted class, and argmax might then pick the wrong one.
            ceiling = largest(probabilities) * _JUST_BELOW_ONE
            probabilities = xp.where(is_runner_up, xp.minimum(probabilities, ceiling), probabilities)
        if logits.ndim == 3:  # A multi-label task gives only the probability of "yes".
            probabilities = probabilities[..., 1]
        return probabilities, temperature

    if model.head is not None and features is not None:
        answers["falls_back"], answers["mismatched"] = model.head.check(given_logits, features)
    if model.calibrates_for(wanted):
        probabilities, temperature = calibrate(model.scaler)
        answers["probabilities"] = probabilities
        answers["temperature"] = temperature
    if model.costs is not None:
        answers["action"] = _cheapest_action(probabilities, model.costs)
    if model.threshold_temperature is not None:
        probabilities, _ = calibrate(OneTemperature(model.threshold_temperature))
    if model.reference is not None:
        answers["novelty"] = model.reference.row_novelty(logits, features, are_raw_logits)
    if model.set_threshold is not None:
        answers["prediction_set"] = _prediction_set(model, logits, probabilities)
    if model.flag_threshold is not None:
        score = probabilities if model.flag_class is None else (probabilities * model.flag_class).sum(axis=-1)
        answers["flagged"] = score >= model.flag_threshold
    if model.accept_threshold is not None:
        answers["accepted"] = probabilities.max(axis=-1) >= model.accept_threshold
    return {name: answers[name] for name in wanted}
