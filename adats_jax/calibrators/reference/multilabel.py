"""The reference of a multi-label task. Each label is a binary task.

A row's expected measurements are a linear function of its labels, where a single-label task has a mean for each class.
`weights` are those of the rows, and add up to their effective size.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.privacy.anonymity import storable_weights, without_rare_classes
from adats_jax.calibrators.reference.novelty import Novelty, fit_novelty
from adats_jax.calibrators.reference.periods import Periods
from adats_jax.calibrators.reference.reference import MAX_ROWS, PRIOR_ROWS, Measured, sample_size, variance_of_gap
from adats_jax.calibrators.task import Task
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.projection import Features, Projection
from adats_jax.numerics.softmax import Logits, PerRow, centre, scale, softmax
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record
from adats_jax.statistics import covariate_shift
from adats_jax.statistics.column_views import moments
from adats_jax.statistics.covariate_shift import LOG_RANGE, ResidualTest, residual_test_about
from adats_jax.statistics.effective_size import effective_weights, standard_error
from adats_jax.statistics.label_shift import balancing_weights


def _log_odds(logits: Logits, temperature: NumpyOrJax) -> NumpyOrJax:
    xp = namespace(logits)
    tempered = scale(centre(logits), temperature)
    return xp.maximum(tempered[..., 1], -LOG_RANGE) - xp.maximum(tempered[..., 0], -LOG_RANGE)


def _pairs(log_odds: np.ndarray) -> np.ndarray:
    """The probabilities of no and yes, on a new last axis."""
    return np.asarray(softmax(np.stack([np.zeros_like(log_odds), log_odds], axis=-1)))


@weights_record
class LabelReference:
    """What a multi-label calibrator remembers of its calibration rows.

    A label's corrected probability is the one after its `temperature`, and a `bias` that fits its count of yeses.
    """

    temperature: Float[Stored, " classes"]
    bias: Float[Stored, " classes"]
    shares: Float[Stored, " classes"]  # The mean of the corrected probabilities.
    variances: Float[Stored, " classes"]
    known_sizes: Float[Stored, " classes"]  # The effective number of each label's known cells.
    effective_size: Float[Stored, ""]
    accuracy: Float[Stored, ""]  # Over cells.
    accuracy_offset: Float[Stored, ""]
    accuracy_error: Float[Stored, ""]  # The standard error of that offset.
    columns: Float[Stored, " _"]  # The labels whose log-odds `logit_test` reads.
    logit_test: ResidualTest
    novelty: Novelty
    projection: Projection | None = None
    feature_test: ResidualTest | None = None
    periods: Periods = Periods()

    @property
    def labelled_size(self) -> float:
        return max(1.0, float(np.median(self.known_sizes)))

    @property
    def prior(self) -> np.ndarray:
        return np.column_stack([1 - self.shares, self.shares])

    def corrected(self, logits: np.ndarray) -> np.ndarray:
        return _pairs(np.asarray(_log_odds(logits, self.temperature) + self.bias))

    def measure(self, logits: np.ndarray) -> Measured:
        log_odds = np.asarray(_log_odds(logits, self.temperature))
        return Measured(_pairs(log_odds), _pairs(log_odds + self.bias), log_odds[:, np.asarray(self.columns, int)])

    def class_drift(self, probabilities: np.ndarray, shares: np.ndarray, weights: np.ndarray, rows: int) -> float:
        """As for a `Reference`. Labels move one at a time, so each is tested alone, with its pooled variance."""
        size = weights.sum()
        reference_size = float(self.effective_size)
        means, deviations = moments(probabilities[..., 1], weights)
        pooled = (size * deviations**2 + reference_size * self.variances) / (size + reference_size)
        noise = variance_of_gap(pooled, size, reference_size)
        return float(self.periods.classes.drift_of_each(means - shares[:, 1], noise, rows).max())

    def row_novelty(self, logits: Logits, features: Features | None, are_raw: bool) -> PerRow:
        """Each row's novelty. Its largest log-odds take the place of the largest logit."""
        components = None if features is None or self.projection is None else self.projection(features)[0]
        return self.novelty(_log_odds(logits, self.temperature), components, float32(1), True)


def _residual_test(
    measurements: np.ndarray, posterior: np.ndarray, filled: np.ndarray, weights: np.ndarray
) -> ResidualTest:
    """Fit the test, with a ridge regression of the measurements on the labels.

    `filled` holds the labels, and the posterior in place of any that is not known.
    """
    centred = (filled - np.average(filled, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
    precision = centred.T @ centred + PRIOR_ROWS * np.eye(filled.shape[1])
    effects = np.linalg.solve(precision, centred.T @ (measurements * np.sqrt(weights)[:, None]))
    return residual_test_about(float32(effects), measurements, posterior, weights)


def _cell_weights(rows: ClassifierOutputs) -> np.ndarray:
    """Weights for the known cells, with which each label counts alike, however few of its cells are known."""
    weights = rows.row_weights[:, None] * (rows.labels >= 0)
    return weights / weights.sum(axis=0).clip(1e-30)


def _surplus_accuracy(rows: ClassifierOutputs, log_odds: np.ndarray, posterior: np.ndarray) -> tuple[float, float]:
    """How much more often the known cells are right than their posterior says, and the standard error of that."""
    assert rows.groups is not None
    known = np.nonzero(rows.labels >= 0)
    row_of_cell = known[0]
    residuals = ((log_odds > 0) == rows.labels)[known] - np.where(log_odds > 0, posterior, 1 - posterior)[known]
    weights = _cell_weights(rows)[known]
    error = standard_error(residuals, weights, rows.groups[row_of_cell])
    # Allowing for one more cell that may be wrong keeps the interval open when all agree.
    error = np.hypot(error, 1 / len(row_of_cell))
    return float(np.average(residuals, weights=weights)), float(error)


def fit_label_reference(task: Task, rng: np.random.Generator) -> LabelReference:
    """Summarise the calibration rows of a multi-label task. A cell whose label is not known has the label -1."""
    outputs = task.unmasked_sample
    temperature = task.temperature
    projection = task.projection
    projected = task.projected
    chosen = rng.permutation(len(outputs))[: sample_size(2 * outputs.num_classes, MAX_ROWS)]
    rows = outputs.take(chosen)
    assert rows.groups is not None
    log_odds = np.asarray(_log_odds(rows.logits, temperature))
    weights = effective_weights(rows.row_weights, rows.groups)
    bias = np.zeros(rows.num_classes, np.float32)
    known = rows.labels >= 0
    for label, label_weights in enumerate(weights * known.T):
        counts = np.bincount(rows.labels[:, label].clip(0), label_weights, 2)
        no, yes = np.log(balancing_weights(_pairs(log_odds[:, label]), label_weights, counts, PRIOR_ROWS))
        bias[label] = yes - no
    posterior = _pairs(log_odds + bias)[..., 1]
    shares = np.average(posterior, axis=0, weights=weights)
    owners = task.owners.take(chosen)
    shown = without_rare_classes(rows.labels, 2, owners)
    filled = np.where(shown >= 0, shown, posterior)
    capped = storable_weights(weights, shown, owners)
    columns = np.argsort(-shares)[: covariate_shift.MEASURED_COLUMNS]
    offset, error = _surplus_accuracy(rows, log_odds, posterior)
    components = None if projected is None else projected.components[chosen]
    is_embedding = projection is not None and projection.is_embedding
    largest = log_odds.max(axis=1)  # It serves as both of novelty's logit scores.
    reference = LabelReference(
        temperature=temperature,
        bias=bias,
        shares=float32(shares.clip(1e-9, 1 - 1e-6)),
        variances=float32(np.average(np.square(posterior - shares), axis=0, weights=weights)),
        known_sizes=float32(weights @ known),
        effective_size=float32(weights.sum()),
        accuracy=float32(np.average((log_odds > 0) == rows.labels, weights=_cell_weights(rows))),
        accuracy_offset=float32(offset),
        accuracy_error=float32(error),
        columns=float32(columns),
        logit_test=_residual_test(log_odds[:, columns], posterior, filled, capped),
        novelty=fit_novelty((largest, largest), components, is_embedding, rows.row_weights, owners),
    )
    if projection is None or projected is None:
        return reference
    of_features = covariate_shift.feature_measurements(*projected.take(chosen))
    return dataclasses.replace(
        reference,
        projection=projection,
        feature_test=_residual_test(of_features, posterior, filled, capped),
    )
