"""How much each of a period's labels counts, given how the rows came to be labelled."""

from typing import NamedTuple

import numpy as np

from adats_jax.drift.experts import ANCHOR_WEIGHT
from adats_jax.drift.tracking.learning.priority_sampling import (
    chances,
    cutoff_for,
    review_sizes,
    surprise_sizes,
    uniforms,
)
from adats_jax.drift.tracking.storage.period_rows import PeriodRows
from adats_jax.errors import warn
from adats_jax.inputs.periods import Period
from adats_jax.statistics.selection_bias import LabelRates, LabelSample, ServedScores, label_rates

# Experts learn from a period's labels thinned to these. More would cost time, and tell little more about its drift.
_MAX_EXAMPLES = 2048
_MIN_EXAMPLES = 128
_MAX_EXAMPLE_VALUES = 2**19


class LabelWeights(NamedTuple):
    sample: LabelSample  # Inverse-probability weights, for means over the period's rows.
    likelihood: np.ndarray  # Weights for learning. They differ from 1 only where a chance may depend on the label.
    left_out: np.ndarray  # The rows whose scores are unlike those of any labelled row.


def _with_propensity(rows: PeriodRows) -> LabelSample:
    """The labels whose chances were given, taken at their word."""
    is_given = ~np.isnan(rows.propensity)
    return LabelSample(1 / rows.propensity[is_given], len(rows.labels), rows.units[is_given])


def _are_complaints(rows: PeriodRows) -> np.ndarray:
    """Which labels look like complaints: they stand for too few rows, and are all mistakes or all of one class.

    Only labels with a propensity under 1 are judged. With complaints, other outcomes have no chance of a label, and no
    weights can make up for that.
    """
    by_chance = rows.propensity < 1
    stand_for_few = _with_propensity(rows).represented < 1
    are_all_mistakes = not rows.correct[by_chance].any()
    are_alike = are_all_mistakes or not np.ptp(rows.labels[rows.is_labelled][by_chance])
    return by_chance & (stand_for_few and are_alike)


def _label_chances(rows: PeriodRows, eligible: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """For each labelled row, an estimate of the chance that an `eligible` row of a like score has a `counted` label."""
    if not counted.any():
        return np.zeros(len(counted))
    mean_chance = counted.sum() / eligible.sum()
    return (mean_chance * rates_by_score(rows, eligible, counted).of_labelled).clip(max=1)


def rates_by_score(rows: PeriodRows, eligible: np.ndarray, counted: np.ndarray) -> LabelRates:
    """`label_rates` among the rows that are `eligible`, for the labelled rows that are `counted`."""
    labelled = rows.is_labelled
    of_rows = ServedScores(rows.predicted, rows.frozen_confidence, weights=eligible.astype(float))
    of_labelled = ServedScores(
        rows.predicted[labelled], rows.frozen_confidence[labelled], weights=counted.astype(float)
    )
    return label_rates(of_rows, of_labelled)


def _estimated_chances(rows: PeriodRows, cutoff: float) -> np.ndarray:
    """Each labelled row's estimated chance of getting its label, for use where no propensity was given.

    A label comes either because `to_label` asked for it or for some other reason, and the two chances are combined.
    """
    labelled = rows.is_labelled
    lacks_propensity = np.isnan(rows.propensity)
    is_open = np.ones(len(labelled), bool)
    was_asked = rows.review_priority < cutoff
    is_open[labelled] = lacks_propensity
    unasked = _label_chances(rows, is_open & ~was_asked, lacks_propensity & ~was_asked[labelled])
    if not (is_open & was_asked).any():
        return unasked

    def labelled_share(among: np.ndarray) -> float:
        return labelled[among].sum() / max(1, among.sum())

    # A reviewer may not get through all the rows. The share that was answered leaves out rows that would have had a
    # label anyway.
    with_asking = labelled_share(is_open & was_asked)
    without = labelled_share(is_open & ~was_asked)
    answered = max(0, 1 - (1 - with_asking) / max(1 - without, 1e-9))
    asked = answered * chances(review_sizes(rows.review_confidence[labelled]), cutoff)
    return 1 - (1 - asked) * (1 - unasked)


def asked_alone(rows: PeriodRows, cutoff: float) -> tuple[PeriodRows, float]:
    """The rows with only the labels that `to_label` asked for, up to the first that is missing; and their cut-off.

    Those labels are a fair sample, whichever way the others came.
    """
    cutoff = rows.review_priority[~rows.is_labelled].min(initial=cutoff)
    asked = rows.with_labels_of(rows.review_priority < cutoff)
    return asked._replace(propensity=np.full(len(asked.propensity), np.nan)), cutoff


def weigh_labels(rows: PeriodRows, cutoff: float) -> LabelWeights:
    """Weigh a period's labels by their chances. `cutoff` is that of `to_label` in this period, or 0."""
    count = len(rows.labels)
    is_given = ~np.isnan(rows.propensity)
    is_complaint = _are_complaints(rows)
    chance = np.where(is_given, rows.propensity, _estimated_chances(rows, cutoff)).clip(1 / count)
    # Complaints stand only for themselves. They count once other labels stand for all the rows that did not complain.
    others = LabelSample(1 / chance[~is_complaint], count - int(is_complaint.sum()), rows.units[~is_complaint])
    is_used = ~is_complaint | (others.represented == 1)
    chance = np.where(is_complaint, 1, chance)
    sample = LabelSample(is_used / chance, count, rows.units)
    likelihood = is_used.astype(float)
    everyone = np.ones(count, bool)
    if (is_given & is_used).any() and np.ptp(chance[is_used]):
        # Stabilised weights: any function of the score may go over the chance, and this one keeps them near 1.
        likelihood *= _label_chances(rows, everyone, is_used) / chance
    left_out = np.arange(0)
    if 0 < sample.represented < 1:
        left_out = np.flatnonzero(rates_by_score(rows, everyone, is_used).of_rows == 0)
    return LabelWeights(sample, likelihood, left_out)


def warn_of_propensities(period: Period, rows: PeriodRows, weights: LabelWeights) -> None:
    """Warn if the propensities that the user gave cannot be taken at their word."""
    if not weights.sample.sampling_weights.all():
        warn(
            f"in period {period}, the labels with a propensity under 1 are all mistakes or all of one class, as "
            "complaints are. They are left out until random rows have labels too; to_label picks such rows"
        )
        return
    given = _with_propensity(rows)
    if given.overcounts:
        warn(
            f"in period {period}, the propensities are too small: they make the labels stand for "
            f"{given.sampling_weights.sum():,.0f} of {given.rows:,} rows. Each must be the whole probability that "
            "such a row, with that true class, gets a label"
        )


def learning_weights(rows: PeriodRows, weights: LabelWeights) -> np.ndarray:
    """The weight of each of the period's rows as an example for the experts. Many labels are thinned to a sample.

    An expert that has seen only the highest scores could do anything with the rest. So the rows that are left out
    become anchors: examples whose targets are the frozen probabilities.
    """
    most = int(np.clip(_MAX_EXAMPLE_VALUES // rows.class_totals.shape[1], _MIN_EXAMPLES, _MAX_EXAMPLES))
    sizes = surprise_sizes(np.exp(-rows.served.nll))
    priorities = uniforms(0, len(sizes)) / sizes
    cutoff = cutoff_for(priorities, most)
    result = np.zeros(len(rows.labels))
    result[rows.is_labelled] = weights.likelihood * (priorities < cutoff) / chances(sizes, cutoff)
    anchors = weights.left_out[~rows.is_labelled[weights.left_out]]
    if len(anchors):
        anchors = anchors[:: len(anchors) // most + 1]
        result[anchors] = ANCHOR_WEIGHT * weights.likelihood.sum() / len(anchors)
    return result
