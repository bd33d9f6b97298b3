"""Holding a period back while its labels may not stand for it, as when one class is labelled sooner than another.

Taken at their word, such labels look like drift. Three things tell them apart. Earlier periods show how long it takes
for the mix of classes to settle. Labels that favour a class also favour the rows that score high for it, where drift
would leave the labelled rows like any others. And rare classes seldom vanish, but their labels often come last.
"""

import numpy as np

from adats_jax.monitoring.bias import class_phrase
from adats_jax.monitoring.label_shift import balancing_weights
from adats_jax.monitoring.ordinary import FALSE_ALARMS
from adats_jax.numerics.effective_size import effective_weights
from adats_jax.numerics.tally import errors_by_chance
from adats_jax.tracking.label_weights import LabelWeights, rates_by_score
from adats_jax.tracking.period_rows import PeriodRows, frozen_probabilities
from adats_jax.tracking.store import Store, Suspicion

_LEAST_BIAS = 0.1  # In log-odds. Learning a smaller one costs under 0.3% of NLL.
_USUAL_SHARE = 0.75  # A class with more of the calibration rows may be given as a label by default.
# The rest are in nats, and were set on the development streams of docs/results.md.
_COST_OF_A_RARE_LABEL = 9.0  # So the rare classes count as absent below about a ninth of their expected labels.
_NO_LABEL_EVIDENCE = 3.0  # Added if a class has none of the labels that it was expected to have.
_STRATA_COST = 10.0  # The penalty on explaining the labels by the rows' scores: one for each rate that is fitted.
# The penalty on a switch between fair and unfair labels, from one period to the next. It grows with the periods.
_LEAST_SWITCH_COST = 2.0
_MOST_SWITCH_COST = 4.0
_PERIOD_COST = 0.1  # The penalty on calling a period unfair.
_SETTLED_COST = 0.5  # The same, for a period whose late labels should have come by now.


def _choice_evidence(lift: np.ndarray, is_chosen: np.ndarray, weights: np.ndarray) -> float:
    """The log-likelihood ratio of two accounts of which rows were chosen for a label.

    In the first each row has `lift` times the average chance, and in the second all have the same chance.
    """
    share = is_chosen.mean()
    passed_over = (1 - share * lift[~is_chosen]).clip(1e-3 * (1 - share)) / max(1 - share, 1e-12)
    return float(weights @ np.log(lift[is_chosen].clip(1e-12)) + np.log(passed_over).sum())


def _absence_evidence(probabilities: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> float:
    """The Poisson log-likelihood ratio that rare classes get almost no labels; halved, as drift can do that too."""
    if shares.max() < _USUAL_SHARE:
        return 0.0
    expected = (1 - probabilities[:, shares.argmax()]).sum()
    seen = (labels != shares.argmax()).sum()
    return float(expected - _COST_OF_A_RARE_LABEL * seen) / 2


def suspect(store: Store, period: int, rows: PeriodRows, weights: LabelWeights, shares: np.ndarray) -> Suspicion:
    """Weigh the evidence that a period's labels favour some classes.

    It looks at the labels that came unasked and with no propensity; or, if there are none, at those with one.
    """
    labelled = rows.is_labelled
    sample = weights.sample
    is_open = rows.review_priority >= (store.finding(period, "cutoff") or 0)
    counted = is_open[labelled] & (sample.stands_for > 0)
    without_propensity = counted & np.isnan(rows.propensity)
    if without_propensity.any():
        counted = without_propensity
        chances = np.ones(len(counted))
    else:
        chances = rows.propensity
    if not counted.any():
        return Suspicion(by_scores=0.0, by_absence=0.0, lacking=0, design_effect=1.0)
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
    by_absence = 0.0
    if without_propensity.any():
        by_absence = _absence_evidence(probabilities, labels, shares) / design_effect
    return Suspicion(by_scores, by_absence, lacking=int(odds.argmin()), design_effect=design_effect)


def _suspect_runs(evidence: np.ndarray) -> np.ndarray:
    """For each period, whether its labels are unfair on the likeliest path through all periods (Viterbi).

    So weak evidence, as from a few labels, counts only if it runs through several periods.
    """
    switch = min(_LEAST_SWITCH_COST + np.log(len(evidence)) / 2, _MOST_SWITCH_COST)
    leads = []
    lead = -switch  # The score of the best path that ends unfair, less that of the best that ends fair.
    for own in evidence.tolist():
        leads.append(lead + own)
        lead = max(-switch, min(leads[-1], switch))
    is_unfair = []
    needed = 0.0
    for lead in reversed(leads):
        is_unfair.append(lead > needed)
        needed = -switch if is_unfair[-1] else switch
    return np.array(is_unfair[::-1], bool)


def _settling_age(arrivals: np.ndarray, ages: np.ndarray, design_effects: np.ndarray) -> tuple[int, int]:
    """The age from which periods' labels have had their final mix of classes, and the class that comes late.

    `arrivals` has rows of a period's place, its age then, a class and a count. Each period is compared with itself
    (Mantel and Haenszel), so drift plays no part.
    """
    places, when, labels, counts = arrivals.T
    shape = len(ages), labels.max() + 1
    first = np.full(len(ages), when.max())
    np.minimum.at(first, places, when)

    def counts_by(age: int) -> np.ndarray:
        return np.bincount(places * shape[1] + labels, counts * (when <= age), np.prod(shape)).reshape(shape)

    final = counts_by(when.max())
    totals = final.sum(axis=1, keepdims=True).clip(1)
    shares = final / totals
    for age in reversed(range(when[when > first[places]].max(initial=0))):
        early = counts_by(age) * (ages > age)[:, None]
        sizes = early.sum(axis=1, keepdims=True)
        surplus = (early - sizes * shares).sum(axis=0)
        information = sizes * shares * (1 - shares)
        variance = design_effects @ (information * (totals - sizes) / (totals - 1).clip(1)) + 1
        is_off = np.abs(surplus) > errors_by_chance(FALSE_ALARMS, shape[1] - 1) * np.sqrt(variance)
        if (is_off & (np.abs(surplus) > _LEAST_BIAS * information.sum(axis=0))).any():
            return age + 1, int(np.argmin(surplus / np.sqrt(variance)))
    return 0, 0


def settle(store: Store, class_names: tuple[str, ...] | None) -> set[int]:
    """Decide anew which periods wait. Gives those for which that changed."""
    suspicions = store.suspicions()
    before = store.waiting()
    if not suspicions:
        return set()
    periods = list(suspicions)
    by_scores, by_absence, lacking, design_effects = map(np.array, zip(*suspicions.values(), strict=True))
    beginnings = store.beginnings()
    moments = np.sort(list(beginnings.values()))
    born = np.searchsorted(moments, [beginnings[period] for period in periods], "right")
    ages = len(moments) - born  # How many periods have begun since each.

    arrivals = store.arrivals()
    arrivals = arrivals[np.isin(arrivals[:, 0], periods)]  # A migrated period is not judged until its labels change.
    # Each period becomes its index in `periods`, and each moment becomes that period's age at the time.
    arrivals[:, 0] = np.searchsorted(periods, arrivals[:, 0])
    arrivals[:, 1] = np.searchsorted(moments, arrivals[:, 1], "right") - born[arrivals[:, 0]]
    settled, late = _settling_age(arrivals, ages, design_effects)

    costs = np.where((settled > 0) & (ages >= settled), _SETTLED_COST, _PERIOD_COST)
    is_unfair = _suspect_runs(by_scores - costs) | _suspect_runs(by_absence - costs)
    changed = set()
    for place, period in enumerate(periods):
        waiting = None
        if ages[place] < settled:
            delay = "1 period" if settled == 1 else f"{settled} periods"
            waiting = f"labels of {class_phrase(late, class_names)}, which take {delay} to come"
        elif is_unfair[place]:
            waiting = f"labels of {class_phrase(lacking[place], class_names)}, of which too few have come"
        if waiting != before.get(period):
            store.set_waiting(period, waiting)
        if (waiting is not None) != (period in before):
            changed.add(period)
    return changed
