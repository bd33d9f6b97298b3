"""Each period's accuracy, from its own labels and from those of the periods around it.

The log-odds of accuracy are those of the frozen mean confidence, plus a shift. The shift has a lasting part, which
wanders and now and then jumps, and a part of each period's own, which now and then is large. That is a hidden Markov
model on a grid of shifts. How restless the parts are is not known, so a few models are averaged by their likelihood.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit, softmax

from adats_jax.drift.tracking.history.period_summary import PeriodSummary
from adats_jax.statistics.rates import STANDARD_ERRORS_FOR_95_PERCENT, UNREPRESENTED_ERROR, interval

_STEP = 0.125
_SHIFTS = np.arange(-6, 3, _STEP)
_MANY_LABELS = 300  # They place a shift more finely than the grid, and need no help from other periods.
# These were set on the development streams of docs/results.md. Deviations are standard deviations, in log-odds.
_WANDERING = 0.1  # The deviation of the lasting part's usual step.
_JUMP_CHANCES = (0.005, 0.08)  # One for each model: the chance that the lasting part jumps in a period.
_OWN_DEVIATIONS = (0.1, 0.4, 0.8)  # One for each model: the usual deviation of a period's own part.
_LARGE_DEVIATION = 1.5  # That of a large own part, and of the shift after a jump.
_LARGE_CHANCE = 0.04  # The chance that a period's own part is large.


def _spread(deviation: float) -> np.ndarray:
    """The transition matrix of a Gaussian step on the grid of shifts."""
    chances = np.exp(-np.square(_SHIFTS - _SHIFTS[:, None]) / (2 * deviation**2))
    return chances / chances.sum(axis=1, keepdims=True)


_LARGE = _spread(_LARGE_DEVIATION)
_AFRESH = _LARGE[np.searchsorted(_SHIFTS, 0)]
_TRANSITIONS = np.array([(1 - jump) * _spread(_WANDERING) + jump * _AFRESH for jump in _JUMP_CHANCES])


def _own_parts(summary: PeriodSummary) -> np.ndarray:
    """For each of `_OWN_DEVIATIONS`, the transition matrix from the lasting shift to the period's shift.

    A period of few rows can stray by luck alone, so its sampling variance is added.
    """
    luck = summary.outcome_variance / (summary.confidence_before * (1 - summary.confidence_before) + 0.01) ** 2
    usual = np.array([_spread((deviation**2 + luck) ** 0.5) for deviation in _OWN_DEVIATIONS])
    return (1 - _LARGE_CHANCE) * usual + _LARGE_CHANCE * _LARGE


def _likelihoods(summary: PeriodSummary, rates: np.ndarray) -> np.ndarray:
    """The binomial likelihood of each accuracy in `rates`, for as many independent labels as the period's are worth."""
    if summary.residual is None:
        return np.ones(len(rates))
    seen = np.clip(summary.confidence_before + summary.residual, 0, 1)
    of_one_label = seen * np.log(rates) + (1 - seen) * np.log1p(-rates)
    return softmax(of_one_label / max(summary.noise, 1 / _MANY_LABELS))


def _posteriors(summaries: Sequence[PeriodSummary], rates: np.ndarray) -> np.ndarray:
    """Each period's posterior over the shifts, by the forward-backward algorithm.

    A belief has the axes (jump chances, own deviations, shifts).
    """
    likelihoods = list(map(_likelihoods, summaries, rates))
    belief = np.tile(_AFRESH, (len(_TRANSITIONS), len(_OWN_DEVIATIONS), 1))
    forecasts = []
    log_evidence = np.zeros(belief.shape[:2])
    for summary, likelihood in zip(summaries, likelihoods, strict=True):
        forecasts.append(belief)
        belief = belief * (_own_parts(summary) @ likelihood + 1e-30)
        total = belief.sum(axis=-1)
        log_evidence += np.log(total)
        belief = belief / total[..., None] @ _TRANSITIONS
    weights = softmax(log_evidence.ravel()).reshape(log_evidence.shape)

    later = np.ones(belief.shape)  # The likelihood of the later periods' labels, given each lasting shift.
    posteriors = []
    for summary, likelihood, forecast in reversed(list(zip(summaries, likelihoods, forecasts, strict=True))):
        own_parts = _own_parts(summary)
        joint = ((forecast * later)[:, :, None] @ own_parts)[:, :, 0] * likelihood
        posteriors.append(np.einsum("to,tos->s", weights / joint.sum(axis=-1), joint))
        later = later * (own_parts @ likelihood + 1e-30) @ _TRANSITIONS.transpose(0, 2, 1)
        later /= later.sum(axis=-1, keepdims=True)
    return np.array(posteriors[::-1])


def _among_represented(summaries: Sequence[PeriodSummary]) -> np.ndarray:
    """For each period: its accuracy, and the ends of a 95% interval, were all its rows like the labelled ones."""
    confidence = np.clip([one.confidence_before for one in summaries], 0.005, 0.995)
    rates = expit(logit(confidence)[:, None] + _SHIFTS)
    figures = []
    for summary, own, chances in zip(summaries, rates, _posteriors(summaries, rates), strict=True):
        low, high = np.interp([0.025, 0.975], np.cumsum(chances) - chances / 2, own)
        # Log-odds never reach an end, but a period's rows may all be right.
        found = [chances @ own, low - 1 / summary.rows, high + 1 / summary.rows]
        if summary.residual is not None:
            seen = summary.confidence_before + summary.residual
            ends = interval(seen, summary.noise, 1.0)
            if summary.noise < 1 / _MANY_LABELS:
                found = [seen, *ends]
            elif summary.is_contradicted:  # Calm neighbours must not explain a bad day away.
                found = np.clip(found, *ends).tolist()
        figures.append(found)
    return np.array(figures).T


def _lasting_errors(summaries: Sequence[PeriodSummary]) -> np.ndarray:
    """For each period, the standard error that pooling with other periods cannot remove.

    If the same groups are labelled period after period, their quirks do not average out.
    """
    labelled = {step: one for step, one in enumerate(summaries) if one.residual is not None}
    sketches = (set(one.group_sketch) for one in labelled.values())
    returning = [len(now & before) / len(now) for before, now in itertools.pairwise(sketches) if now]
    if not returning:
        return np.zeros(len(summaries))
    noise = np.interp(range(len(summaries)), list(labelled), [one.noise for one in labelled.values()])
    return np.sqrt(np.mean(returning) * noise / 4)


def estimate_accuracies(summaries: Sequence[PeriodSummary]) -> list[tuple[float, tuple[float, float]]]:
    """Each period's accuracy, and a 95% interval. Neither goes beyond what the rows without a label allow."""
    middles, lows, highs = _among_represented(summaries)
    rows = np.array([one.rows for one in summaries], float)
    labelled = np.array([one.labelled for one in summaries], float)
    correct = np.array([one.correct for one in summaries], float)
    served_confidence = np.array([one.confidence_after for one in summaries], float)
    represented = np.array([one.represented for one in summaries], float)
    # A period without labels is taken to be as well represented as its neighbours.
    steps = np.arange(len(rows))
    known = np.flatnonzero(represented)
    represented = np.interp(steps, known, represented[known]) if len(known) else np.ones(len(rows))
    # Rows that no label stands for are taken to be right as often as the served confidence says.
    estimates = represented * middles + (1 - represented) * served_confidence
    other_errors = np.hypot((1 - represented) * UNREPRESENTED_ERROR, _lasting_errors(summaries))
    other_margin = STANDARD_ERRORS_FOR_95_PERCENT * other_errors
    lows = estimates - np.hypot(represented * (middles - lows), other_margin)
    highs = estimates + np.hypot(represented * (highs - middles), other_margin)
    if not len(known):
        estimates = served_confidence
    least = correct / rows  # If every row without a label were wrong.
    most = (correct + rows - labelled) / rows
    estimates, lows, highs = np.clip([estimates, lows, highs], least, most).tolist()
    return list(zip(estimates, zip(lows, highs, strict=True), strict=True))
