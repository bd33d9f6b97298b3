"""What a calibrator remembers of its calibration rows, to compare later rows with. It is the same for any method."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.privacy.anonymity import quantiles_of_means, storable_weights, without_rare_classes
from adats_jax.calibrators.reference.novelty import Novelty, fit_novelty
from adats_jax.calibrators.reference.periods import Periods
from adats_jax.calibrators.task import Task
from adats_jax.numerics.projection import Features, Projection
from adats_jax.numerics.softmax import Logits, PerRow, tempered_softmax
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, float64, weights_record
from adats_jax.statistics import covariate_shift
from adats_jax.statistics.covariate_shift import ResidualTest, fit_residual_test, probabilities_and_entropy
from adats_jax.statistics.effective_size import effective_weights
from adats_jax.statistics.label_shift import balancing_weights, reweighted

MAX_ROWS = 16_384  # More than a monitored sample, so that the reference is the less noisy of the two.
_MAX_VALUES = 2**24  # The probabilities of a sample are held whole, in 64 MiB at most.
PRIOR_ROWS = 1.0  # Laplace's rule, so that a class with no rows gets a finite weight.


def sample_size(classes: int, most: int) -> int:
    return max(256, min(most, _MAX_VALUES // classes))


def variance_of_gap(variances: NumpyOrJax, size: float, reference_size: float) -> np.ndarray:
    """The sampling variance of the gap between the mean probabilities of two sets of rows, of these effective sizes.

    Half a row is added to each of the `variances`, since a rare class's mean is far from Gaussian.
    """
    return np.asarray((variances + 0.5 / min(size, reference_size)) * (1 / size + 1 / reference_size))


class Measured(NamedTuple):
    """What a reference makes of some rows' logits."""

    plain: np.ndarray  # The probabilities after temperature scaling.
    corrected: np.ndarray  # The same, reweighted to fit the class counts of the calibration rows.
    measurements: np.ndarray  # What `logit_test` reads.


@weights_record
class Reference:
    """What a calibrator remembers of its calibration rows, in a task with one label a row.

    The corrected probabilities are those of temperature scaling, reweighted by `class_weights` to fit the class counts.
    """

    temperature: Float[Stored, ""]
    class_weights: Float[Stored, " classes"]
    class_shares: Float[Stored, " classes"]  # The mean of the corrected probabilities.
    variances: Float[Stored, " classes"]  # The variance of the corrected probabilities.
    effective_size: Float[Stored, ""]
    accuracy: Float[Stored, ""]
    accuracy_offset: Float[Stored, ""]  # The accuracy, less the mean corrected probability of the predicted class.
    entropy_threshold: Float[Stored, ""]  # The share of rows with a lower entropy is about the accuracy.
    share_below_threshold: Float[Stored, ""]
    columns: Float[Stored, " _"]  # The classes whose log-probabilities `logit_test` reads.
    logit_test: ResidualTest
    novelty: Novelty
    has_raw_logits: Float[Stored, ""] | None = None  # 1 or absent, so that it is known when `jit` traces.
    projection: Projection | None = None
    feature_test: ResidualTest | None = None
    periods: Periods = Periods()

    @property
    def labelled_size(self) -> float:
        """The effective number of rows that had a label."""
        return float(self.effective_size)

    @property
    def prior(self) -> np.ndarray:
        return float64(self.class_shares)

    def corrected(self, logits: np.ndarray) -> np.ndarray:
        return reweighted(np.asarray(tempered_softmax(self.temperature, logits)), np.asarray(self.class_weights))

    def measure(self, logits: np.ndarray) -> Measured:
        plain, entropy = map_rows(functools.partial(probabilities_and_entropy, self.temperature), logits)
        measurements = covariate_shift.logit_measurements(plain, entropy, self.columns)
        return Measured(plain, reweighted(plain, np.asarray(self.class_weights)), measurements)

    def class_drift(self, probabilities: np.ndarray, shares: np.ndarray, weights: np.ndarray, rows: int) -> float:
        """How far the mean probabilities of a period of so many `rows` are from `shares`. Above 1 is not ordinary."""
        gaps = np.average(probabilities, axis=0, weights=weights) - shares
        noise = variance_of_gap(self.variances, weights.sum(), float(self.effective_size))
        variation = self.periods.classes.in_units_of(noise)
        return variation.drift_of_all(gaps / np.sqrt(noise), len(gaps), len(gaps) - 1, rows)

    def row_novelty(self, logits: Logits, features: Features | None, are_raw: bool) -> PerRow:
        components = None if features is None or self.projection is None else self.projection(features)[0]
        return self.novelty(logits, components, self.temperature, are_raw and self.has_raw_logits is not None)


def component_deviations(reference: Reference) -> np.ndarray:
    """About the standard deviation of each leading component of the features: within classes and between them."""
    assert reference.feature_test is not None
    unwhitening = np.linalg.inv(np.asarray(reference.feature_test.whitening, np.float64))
    means = reference.feature_test.class_means @ unwhitening
    shares = np.asarray(reference.class_shares)
    within = np.square(unwhitening).sum(axis=0)
    between = shares @ np.square(means - shares @ means)
    deviations = np.sqrt(within + between)[:-1]  # The last measurement is the length, and no component.
    return np.maximum(deviations, 0.02 * deviations[0])  # A component that hardly varied must not become all noise.


def _accuracy_offset(accuracy: float, confidence: np.ndarray, weights: np.ndarray) -> float:
    """Accuracy less mean confidence, shrunk to 0 unless it is over two standard errors."""
    offset = accuracy - np.average(confidence, weights=weights)
    variance = np.average(confidence * (1 - confidence), weights=weights) / weights.sum()
    return float(offset * max(0, 1 - 4 * variance / (offset**2 + 1e-12)))


def fit_reference(task: Task, rng: np.random.Generator) -> Reference:
    """Summarise the calibration rows, for `monitor` and `adapt` to compare later rows with."""
    outputs = task.sample.clean
    temperature = task.temperature
    projection = task.projection
    projected = task.projected
    assert outputs.groups is not None
    rows = rng.permutation(len(outputs))[:MAX_ROWS]
    classes = outputs.num_classes
    novelty = fit_novelty(
        scores=(task.baseline.log_odds[rows], outputs.logits.max(axis=1)[rows] / temperature),
        components=None if projected is None else projected.components[rows],
        is_embedding=projection is not None and projection.is_embedding,
        weights=outputs.row_weights[rows],
        owners=task.owners.take(rows),
    )

    rows = rows[: sample_size(classes, MAX_ROWS)]
    labels = outputs.labels[rows]
    weights = effective_weights(outputs.row_weights[rows], outputs.groups[rows])
    plain, entropies = map_rows(functools.partial(probabilities_and_entropy, temperature), outputs.logits, rows=rows)
    counts = np.bincount(labels, weights, classes)
    predicted = plain.argmax(axis=1)
    columns = np.argsort(-counts, kind="stable")[: covariate_shift.MEASURED_COLUMNS]
    of_logits = covariate_shift.logit_measurements(plain, entropies, columns)
    class_weights = balancing_weights(plain, weights, counts, PRIOR_ROWS)
    corrected = reweighted(plain, class_weights, out=plain)
    shares = weights @ corrected / weights.sum() + 1e-12
    accuracy = np.average(predicted == labels, weights=weights)
    owners = task.owners.take(rows)
    threshold = quantiles_of_means(entropies, weights, owners.units, np.array([accuracy]), owners.size)[0] * (1 + 1e-4)
    shown = without_rare_classes(labels, classes, owners)
    capped = storable_weights(weights, shown, owners)
    mean_squares = np.einsum("r,rc,rc->c", weights, corrected, corrected) / weights.sum()
    confidence = corrected[np.arange(len(rows)), predicted]
    # One binary logit z comes as [0, z], whose largest entry is 0 however sure of class 0 the row is.
    is_one_logit = classes == 2 and not np.ptp(outputs.logits, axis=0).all()
    has_raw_logits = task.preprocessing.floor is None and not is_one_logit
    reference = Reference(
        temperature=temperature,
        class_weights=float32(class_weights),
        class_shares=float32(shares),
        variances=float32((mean_squares - shares**2).clip(0)),
        effective_size=float32(weights.sum()),
        accuracy=float32(accuracy),
        accuracy_offset=float32(_accuracy_offset(accuracy, confidence, weights)),
        entropy_threshold=float32(threshold),
        share_below_threshold=float32(np.average(entropies <= threshold, weights=weights)),
        columns=float32(columns),
        logit_test=fit_residual_test(of_logits, corrected, shown, capped),
        novelty=novelty,
        has_raw_logits=float32(1) if has_raw_logits else None,
    )
    if projection is None or projected is None:
        return reference
    of_features = covariate_shift.feature_measurements(*projected.take(rows))
    return dataclasses.replace(
        reference,
        projection=projection,
        feature_test=fit_residual_test(of_features, corrected, shown, capped),
    )
