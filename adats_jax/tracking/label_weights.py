"""How much each of a period's labels counts, given how the rows came to be labelled."""

from typing import NamedTuple

import numpy as np

from adats_jax.monitoring.selection import LabelSample, label_rates, selection_scores
from adats_jax.tracking import sampling
from adats_jax.tracking.period_rows import PeriodRows

# Experts learn from a period's labels thinned to these. More would cost time, and tell little more about its drift.
_MAX_EXAMPLES, _MIN_EXAMPLES, _MAX_EXAMPLE_VALUES = 2048, 128, 2**19
# Of all anchors, as a share of the labels'. With less, a rare class's mean probability strayed by half when only the
# top 2% of scores had labels. With more, little was learnt from such labels on the streams of docs/results.md.
_ANCHOR_WEIGHT = 0.5


class LabelWeights(NamedTuple):
    sample: LabelSample  # For means over the period's rows.
    likelihood: np.ndarray  # For learning. They differ from 1 only where a chance may depend on the label.
    left_out: np.ndarray  # The rows whose scores are unlike those of any label.


def _are_complaints(rows: PeriodRows) -> np.ndarray:
    """Labels that came by chance, if they stand for few rows, and are all mistakes or all of one class.

    Then other outcomes have no chance of a label, and no weights can make up for that.
    """
    by_chance = rows.propensity < 1
    stand_for_few = (1 / rows.propensity[by_chance] - 1).sum() < np.count_nonzero(~rows.is_labelled) / 2
    are_alike = not rows.correct[by_chance].any() or not np.ptp(rows.labels[rows.is_labelled][by_chance])
    return by_chance & (stand_for_few and are_alike)


def weigh_labels(rows: PeriodRows, cutoff: float) -> LabelWeights:
    """A row's chance of a label is given, or else it comes from `to_label` and from the rate of other labels.

    `cutoff` is that of `to_label` in this period, or 0. Complaints get no weight.
    """
    labelled, count, is_given = np.flatnonzero(rows.is_labelled), len(rows.labels), ~np.isnan(rows.propensity)
    scores = selection_scores(rows.predicted, rows.frozen_confidence, int(np.bincount(rows.predicted).argmax()))
    not_asked = rows.review_priority >= cutoff

    def rate_of(among: np.ndarray, of: np.ndarray) -> np.ndarray:
        """For each labelled row, the share of the rows `among` with a like score that are labelled ones `of` a kind."""
        if not of.any():
            return np.zeros(len(labelled))
        return of.sum() / among.sum() * label_rates(scores, among * 1.0, scores[labelled], of * 1.0).of_labelled

    if_asked = sampling.chances(sampling.review_sizes(rows.served_confidence[labelled]), cutoff)
    otherwise = rate_of(not_asked, not_asked[labelled] & ~is_given).clip(max=1)
    chance = np.where(is_given, rows.propensity, 1 - (1 - if_asked) * (1 - otherwise)).clip(1 / count)
    is_used = ~_are_complaints(rows)
    likelihood = np.ones(len(labelled))
    if is_given.any() and np.ptp(chance[is_given]):
        # Stabilised weights: any function of the score may go over the chance, and this one keeps them near 1.
        likelihood[is_given] = (rate_of(np.ones(count), is_given).clip(max=1) / chance)[is_given]
    sample, left_out = LabelSample(is_used / chance, count), np.arange(0)
    if 0 < sample.represented < 1:
        left_out = np.flatnonzero(label_rates(scores, np.ones(count), scores[labelled], is_used * 1.0).of_rows == 0)
    return LabelWeights(sample, is_used * likelihood, left_out)


def learning_weights(rows: PeriodRows, weights: LabelWeights) -> np.ndarray:
    """For each of the period's rows. Many labels are thinned.

    An expert that has seen only the highest scores could do anything with the rest. So the rows that are left out
    become anchors: examples whose targets are the frozen probabilities.
    """
    most = int(np.clip(_MAX_EXAMPLE_VALUES // rows.class_totals.shape[1], _MIN_EXAMPLES, _MAX_EXAMPLES))
    sizes = sampling.surprise_sizes(np.exp(-rows.served.nll))
    priorities = sampling.uniforms(0, len(sizes)) / sizes
    cutoff, result = sampling.cutoff_for(priorities, most), np.zeros(len(rows.labels))
    result[rows.is_labelled] = weights.likelihood * (priorities < cutoff) / sampling.chances(sizes, cutoff)
    if len(anchors := weights.left_out[~rows.is_labelled[weights.left_out]]):
        anchors = anchors[:: len(anchors) // most + 1]
        result[anchors] = _ANCHOR_WEIGHT * weights.likelihood.sum() / len(anchors)
    return result
