"""The evidence, in one period alone, that its labels are no fair sample or are not final.

Labels that favour a class also favour the rows that score high for it, where drift would leave the labelled rows like
any others. And labels that are provisional follow a default far more closely than the scores can explain.
"""

import numpy as np

from adats_jax.drift.tracking.learning.label_weights import LabelWeights, rates_by_score
from adats_jax.drift.tracking.storage.period_rows import PeriodRows, frozen_probabilities
from adats_jax.drift.tracking.storage.store import Store, Suspicion
from adats_jax.numerics.softmax import at_labels
from adats_jax.statistics.effective_size import effective_weights
from adats_jax.statistics.label_shift import balancing_weights

PREDICTIONS = -1  # In place of a class: each row's default label is its prediction.
_RARE_SHARE = 0.25  # If the other classes have less than this, few rows ever get a label but the usual one.
_STRAY_EXCEPTIONS = 0.01  # Otherwise labels count as a default only below this share of the expected exceptions.
# These are in nats, and were set on the development streams of docs/results.md.
_COST_OF_AN_EXCEPTION = 9.0  # So labels count as a default below about a ninth of the exceptions that are expected.
_NO_LABEL_EVIDENCE = 3.0  # Added if a class has none of the labels that it was expected to have.
_STRATA_COST = 10.0  # The penalty on explaining the labels by the rows' scores: one for each rate that is fitted.


def _choice_evidence(lift: np.ndarray, is_chosen: np.ndarray, weights: np.ndarray) -> float:
    """The log-likelihood ratio of two accounts of which rows were chosen for a label.

    In the first each row has `lift` times the average chance, and in the second all have the same chance.
    """
    share = is_chosen.mean()
    passed_over = (1 - share * lift[~is_chosen]).clip(1e-3 * (1 - share)) / max(1 - share, 1e-12)
    return float(weights @ np.log(lift[is_chosen].clip(1e-12)) + np.log(passed_over).sum())


def _likely_predictions(served: np.ndarray, predicted: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """What a form may have been filled in with: the classifier's class, or the served one, at any threshold."""
    if served.shape[1] > 2:
        return [predicted, served.argmax(axis=1)]
    scores = served[:, 1]
    ones = np.count_nonzero(labels)
    threshold = np.partition(scores, -ones)[-ones] if ones else np.inf
    return [predicted, (scores >= threshold).astype(int)]


def _few_exceptions(exceptions: int, expected: float) -> float:
    """The Poisson log-likelihood ratio for far fewer exceptions than are expected; halved, as drift can do that too."""
    return (expected - _COST_OF_AN_EXCEPTION * exceptions) / 2


def _one_class_evidence(exceptions: int, expected: float, labels: int) -> float:
    if expected < _RARE_SHARE * labels:
        return _few_exceptions(exceptions, expected)
    # Drift often shrinks a common class to a tenth, and to nothing about once in as many times as there are labels.
    return float(np.log1p(expected) * (1 - exceptions / (_STRAY_EXCEPTIONS * expected)))


def _default_evidence(
    frozen: np.ndarray, served: np.ndarray, predicted: np.ndarray, labels: np.ndarray
) -> tuple[float, int]:
    """The log-likelihood ratio that the labels are a default with few exceptions, and the likeliest default."""
    commonest = int(np.bincount(labels).argmax())
    of_other_classes = int((labels != commonest).sum())
    candidates = [(_one_class_evidence(of_other_classes, (1 - frozen[:, commonest]).sum(), len(labels)), commonest)]
    for predictions in _likely_predictions(served, predicted, labels):
        exceptions = int((labels != predictions).sum())
        # A tracker that has learnt some drift is rightly surer of its predictions than the original fit.
        expected = min(float((1 - at_labels(forecasts, predictions)).sum()) for forecasts in (frozen, served))
        if _COST_OF_AN_EXCEPTION * exceptions < of_other_classes:  # Or else they may just be nearly all one class.
            candidates.append((_few_exceptions(exceptions, expected), PREDICTIONS))
    evidence, default = max(candidates)
    return float(evidence), default


def suspect(store: Store, period: int, rows: PeriodRows, weights: LabelWeights) -> Suspicion:
    """Weigh the evidence against a period's labels.

    It looks at the labels that came unasked and with no propensity; or, if there are none, at those with one.
    """
    labelled = rows.is_labelled
    sample = weights.sample
    is_open = rows.review_priority >= (store.finding(period, "cutoff") or 0)
    counted = is_open[labelled] & (sample.sampling_weights > 0)
    without_propensity = counted & np.isnan(rows.propensity)
    if without_propensity.any():
        counted = without_propensity
        chances = np.ones(len(counted))
    else:
        chances = rows.propensity
    if not counted.any():
        return Suspicion(by_scores=0.0, lacking=0, by_default=0.0, default_label=0, design_effect=1.0)
    is_open[labelled] = counted
    own = effective_weights(1 / chances[counted])
    labels = rows.labels[is_open & labelled]
    probabilities = np.exp(rows.frozen_logs[counted], dtype=np.float32)
    # The odds that would explain the labels' counts, were they each class's chance of a label.
    counts = np.bincount(labels, own, probabilities.shape[1])
    odds = balancing_weights(probabilities, own, counts, 1.0)
    # Under those odds, how likely each row would be to get a label, up to a common factor.
    lift = np.concatenate([part @ odds for part in frozen_probabilities(store, period)])[is_open]
    if without_propensity.any():
        by_class = _choice_evidence(lift / lift.mean(), labelled[is_open], own)
        by_score = _choice_evidence(rates_by_score(rows, is_open, counted).of_rows[is_open], labelled[is_open], own)
    else:  # Weighted by their propensities, the labelled rows should be like all rows.
        by_class = float(own @ np.log(lift[labelled[is_open]] / lift.mean()))
        by_score = 0.0
    design_effect = sample.design_effect(rows.residuals)
    by_scores = (by_class - max(0, by_score - _STRATA_COST)) / design_effect
    # A class with no label at all, where chance gives that once in twenty times, is more often late than gone.
    if (own @ probabilities)[counts == 0].max(initial=0) / design_effect > np.log(20 * len(counts)):
        by_scores += _NO_LABEL_EVIDENCE

    predicted = rows.predicted[is_open & labelled]
    by_default, default_label = _default_evidence(probabilities, rows.probabilities[counted], predicted, labels)
    if not without_propensity.any() and default_label != PREDICTIONS:  # Their chances may explain that.
        by_default = 0.0
    return Suspicion(by_scores, int(odds.argmin()), by_default / design_effect, default_label, design_effect)
