"""Holding a period back while its labels may not stand for it, as when one class is labelled sooner than another.

Taken at their word, such labels look like drift. `suspicion.py` weighs each period's own labels. Here that evidence is
pooled over time, and earlier periods show how long labels take to settle, unless the user has said.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.drift.tracking.learning.suspicion import PREDICTIONS
from adats_jax.drift.tracking.storage.store import Store, Suspicion, Waiting
from adats_jax.inputs.periods import periods_in_words
from adats_jax.statistics.bias import class_phrase
from adats_jax.statistics.ordinary_periods import FALSE_ALARMS
from adats_jax.statistics.tally import errors_by_chance

_LEAST_BIAS = 0.1  # In log-odds. Learning a smaller one costs under 0.3% of NLL.
# The rest are in nats, and were set on the development streams of docs/results.md.
# The penalty on a switch between fair and unfair labels, from one period to the next. It grows with the periods.
_LEAST_SWITCH_COST = 2.0
_MOST_SWITCH_COST = 4.0
_PERIOD_COST = 0.1  # The penalty on calling a period unfair.
_SETTLED_COST = 0.5  # The same, for a period whose late labels should have come by now.

ClassNames = tuple[str, ...] | None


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


class _Settling(NamedTuple):
    """The age at which labels are final, and what younger periods wait for."""

    age: int
    waiting: Waiting


def _learn_settling(store: Store, ages: dict[int, int], design_effects: np.ndarray, names: ClassNames) -> _Settling:
    """How long the mix of classes has taken to settle, or else the share of mistakes. `ages` are of judged periods."""
    periods = list(ages)
    own_ages = np.array(list(ages.values()))
    moments = np.sort(list(store.beginnings().values()))

    def settling_age(table: str) -> tuple[int, int]:
        arrivals = store.arrivals(table)
        arrivals = arrivals[np.isin(arrivals[:, 0], periods)]  # A migrated period is not judged until it changes.
        if not len(arrivals):
            return 0, 0
        # Each period becomes its index in `periods`, and each moment becomes that period's age at the time.
        arrivals[:, 0] = np.searchsorted(periods, arrivals[:, 0])
        periods_since = len(moments) - np.searchsorted(moments, arrivals[:, 1], "right")
        arrivals[:, 1] = own_ages[arrivals[:, 0]] - periods_since
        return _settling_age(arrivals, own_ages, design_effects)

    of_classes, late = settling_age("arrivals")
    of_mistakes, _ = settling_age("mistakes")
    age = max(of_classes, of_mistakes)
    if age and age >= own_ages.max():  # They were still coming for the oldest period, so they may not be done.
        age += 1
    what = f"labels of {class_phrase(late, names)}" if of_classes == age else "late labels and corrections"
    return _Settling(age, Waiting(f"{what}, which take about {periods_in_words(age)} to come", trusts_asked=True))


def _reason(suspicion: Suspicion, is_default: bool, names: ClassNames) -> str:
    if not is_default:
        return f"labels of {class_phrase(suspicion.lacking, names)}, of which too few have come"
    if suspicion.default_label == PREDICTIONS:
        return "corrections, as its labels are nearly all the predictions, even where those were unsure"
    return f"corrections, as its labels are nearly all {class_phrase(suspicion.default_label, names)}"


def _labels_that_count(waiting: Waiting | None) -> str:
    if waiting is None:
        return "all"
    return "those that were asked for" if waiting.trusts_asked else "none"


def settle(store: Store, class_names: ClassNames) -> set[int]:
    """Decide anew which periods wait. Gives those for which that changed."""
    suspicions = store.suspicions()
    if not suspicions:
        return set()
    by_scores, _, by_default, _, design_effects = map(np.array, zip(*suspicions.values(), strict=True))
    beginnings = store.beginnings()
    moments = np.sort(list(beginnings.values()))
    # How many periods have begun since each.
    ages = len(moments) - np.searchsorted(moments, [beginnings[period] for period in suspicions], "right")

    stated = store.timing().settles_after
    if stated is None:
        settling = _learn_settling(store, dict(zip(suspicions, ages, strict=True)), design_effects, class_names)
    else:
        settling = _Settling(
            stated, Waiting(f"its labels to be final, after {periods_in_words(stated)}", trusts_asked=False)
        )
        by_scores = np.where(ages < stated, 0, by_scores)  # Labels that are not final say nothing of earlier ones.
    costs = np.where((settling.age > 0) & (ages >= settling.age), _SETTLED_COST, _PERIOD_COST)
    is_default = _suspect_runs(by_default - costs) & (stated is None)  # Final labels are no default.
    is_unfair = is_default | _suspect_runs(by_scores - costs)

    before = store.waiting()
    changed = set()
    for place, (period, suspicion) in enumerate(suspicions.items()):
        waiting = None
        if ages[place] < settling.age:
            waiting = settling.waiting
        elif is_unfair[place]:
            waiting = Waiting(_reason(suspicion, is_default[place], class_names), trusts_asked=True)
        earlier = before.get(period)
        if waiting != earlier:
            store.set_waiting(period, waiting)
        if _labels_that_count(waiting) != _labels_that_count(earlier):
            changed.add(period)
    return changed
