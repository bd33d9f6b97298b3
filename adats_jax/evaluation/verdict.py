"""Which method to use, in plain words. NLL decides, since its intervals are far tighter. A worse ECE can veto.

With rare positives neither score shows a class bias plainly. So among methods that do no harm, the bias decides.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.methods import ADATS_METHOD, BASELINE_METHOD, DEFAULT_METHOD, VECTOR_METHOD
from adats_jax.evaluation.bootstrap import Difference, Differences, Resampled, mean_of, paired_differences
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.statistics.bias import Bias

_CLOSE = 0.005  # As a share of the NLL. Another seed moves a method by about this much.
_Z_SCORE_OVER_FLOOR = 2  # The standard errors by which an ECE must be above its floor, to be worth saying.


class Verdict(NamedTuple):
    recommended: str
    sentences: list[str]  # Why. The first is the headline.


class Measured(NamedTuple):
    """More about each method, on the set that decides."""

    predicted: SetPredictions  # They show which methods are biased.
    runs: Mapping[str, Sequence[Resampled]]  # With these, any two methods can be compared.
    ece_floors: Mapping[str, float]


def _by(change: Difference) -> str:
    low, high = sorted((abs(change.low), abs(change.high)))
    return f"{abs(change.value):.1%} (95% interval {low:.1%} to {high:.1%})"


def _cost(change: Differences) -> float:
    """What methods are ranked by. Below 0 beats one temperature. A point of ECE that is clearly lost is 1% of NLL."""
    if change.ece.is_higher:
        return change.nll.value + change.ece.value
    return change.nll.value


def _best(methods: Collection[str], results: Mapping[str, Differences]) -> str | None:
    """The best of the methods that clearly beat one temperature, if any does.

    A close race goes to the default, and then to `adats`, since picking the best of close scores would fit noise.
    """
    costs = {method: _cost(results[method]) for method in methods if results[method].nll.is_lower}
    close = [method for method, cost in costs.items() if cost < min(0, min(costs.values()) + _CLOSE)]
    default, adats = ([one for one in close if one.split("+")[0] == name] for name in (DEFAULT_METHOD, ADATS_METHOD))
    return min(default or adats or close, key=costs.__getitem__, default=None)


def _side_effects(change: Differences) -> str:
    effects = ""
    if change.accuracy.is_higher or change.accuracy.is_lower:
        verb = "adds" if change.accuracy.is_higher else "loses"
        effects += f", and {verb} {100 * abs(change.accuracy.value):.1f} points of accuracy"
    if change.ece.is_higher:
        effects += f", though its ECE is {100 * change.ece.value:.1f} points higher"
    return effects


def _against_one_temperature(change: Difference) -> str:
    if change.is_lower or change.is_higher:
        return f"{_by(change)} {'better' if change.is_lower else 'worse'} than one temperature in NLL"
    return "no better than one temperature"


def _less_biased(chosen: str, results: Mapping[str, Differences], biases: Mapping[str, Bias]) -> str | None:
    """The best method that mends the chosen one's bias. Half of it must go, so that noise in the test cannot decide."""
    worst = biases[chosen].worst
    if worst is None:
        return None
    label = biases[chosen].classes[worst]
    half = biases[chosen].gaps[worst] / 2

    def mends(bias: Bias) -> bool:
        others = [] if bias.worst is None else [bias.gaps[bias.worst]]
        return max([0, *bias.gaps[bias.classes == label], *others]) < half

    # A method can get the class counts right, and yet rank the rows worse than the chosen one does.
    highest_nll = min(0, results[chosen].nll.value + _CLOSE)
    mending = [method for method in results if mends(biases[method]) and results[method].nll.value <= highest_nll]
    unbiased = [method for method in mending if biases[method].worst is None]
    return min(unbiased or mending, key=lambda method: _cost(results[method]), default=None)


def _with_bias(
    chosen: str, results: Mapping[str, Differences], predicted: SetPredictions, name: str
) -> tuple[str, list[str]]:
    """The method to use in place of a biased one, and why. If there is none, the sentences only warn."""
    biases = predicted.biases
    class_names = predicted.outputs.class_names
    if biases[chosen].worst is None:
        return chosen, []
    finding = f"{_subject(chosen)} {biases[chosen].finding(class_names)}"
    better = _less_biased(chosen, results, biases)
    if better is None:
        advice = f"Compare {DEFAULT_METHOD} too, which may change the predicted class."
        if DEFAULT_METHOD in results:
            advice = "If the calibration rows have other class shares than these, give class_shares (--class-shares)."
        return chosen, [f"On {name}, though, {finding}. No method here mends that without raising the NLL. {advice}"]
    use = "Leave the classifier as it is" if better == UNCALIBRATED else f"Use {better}"
    headline = f"{use}: on {name} it mends a class bias that {_subject(chosen)} leaves."
    if better != BASELINE_METHOD:
        headline += f" It is {_against_one_temperature(results[better].nll)}."
    return better, [headline, f"There, {finding}."]


def _subject(method: str) -> str:
    return "the uncalibrated classifier" if method == UNCALIBRATED else method


def _first_choice(results: Mapping[str, Differences], candidates: Collection[str], name: str) -> tuple[str, str]:
    """The best choice on the set called `name`, and the headline that says so."""
    best = _best(candidates, results)
    uncalibrated = results[UNCALIBRATED].nll
    if best is not None and results[best].nll.value < uncalibrated.value:
        gain = f"its NLL is {_by(results[best].nll)} below that of one temperature"
        return best, f"Use {best}: on {name} {gain}{_side_effects(results[best])}."
    if best is not None or not uncalibrated.is_higher:
        return UNCALIBRATED, f"Leave the classifier as it is: on {name} no method clearly improves on it."
    reason = "no other method is better than one temperature, beyond noise"
    return BASELINE_METHOD, f"Use temperature: on {name} {reason}."


def _against_simpler_choices(chosen: str, measured: Measured) -> list[str]:
    """A gain over one temperature can flatter: doing nothing, or Platt scaling, may get most of it."""
    is_binary = measured.predicted.outputs.logits.shape[-1] == 2
    names = {
        UNCALIBRATED: "the uncalibrated classifier",
        VECTOR_METHOD: "Platt scaling" if is_binary else "vector scaling",
    }
    subject = f"The NLL of {_subject(chosen)}"
    sentences = []
    for method, name in names.items():
        if method != chosen and method in measured.runs:
            change = paired_differences(measured.runs[chosen], measured.runs[method]).nll
            if change.is_lower or change.is_higher:
                sentences.append(
                    f"{subject} is {_by(change)} {'below' if change.is_lower else 'above'} that of {name}."
                )
            else:
                sentences.append(f"{subject} cannot be told from that of {name}.")
            subject = "It"
    return sentences


def _about_ece_floor(chosen: str, measured: Measured) -> list[str]:
    """A sentence if the ECE is clearly above what chance would give to perfect probabilities."""
    ece, *resampled = mean_of(measured.runs[chosen]).scores[1]
    floor = measured.ece_floors[chosen]
    if ece - _Z_SCORE_OVER_FLOOR * np.std(resampled) <= floor:
        return []
    return [f"Its ECE of {ece:.1%} is still above the floor of {floor:.1%}, so it is not fully calibrated there."]


def _passed_over_for_ece(results: Mapping[str, Differences], chosen: str, candidates: Collection[str]) -> list[str]:
    """The methods that would have been chosen by NLL alone."""
    return [
        method
        for method in candidates
        if results[method].ece.is_higher
        and results[method].nll.is_lower
        and results[method].nll.value < results[chosen].nll.value
    ]


def _about_changed_classes(results: Mapping[str, Differences], keeping: Collection[str]) -> str:
    best = _best(keeping, results)
    if best is None:
        return "It may change the predicted class."
    saving = f"{_by(results[best].nll)} of one temperature's NLL"
    return f"It may change the predicted class; {best}, which never does, saves {saving}."


def _on_another_set(
    results: Mapping[str, Differences], chosen: str, candidates: Collection[str], name: str
) -> list[str]:
    """How the chosen method does on a further set, and which is clearly better there, if any is."""
    sentences = []
    change = results[chosen].nll
    if chosen != BASELINE_METHOD:
        sentences.append(f"On {name}, {_subject(chosen)} is {_against_one_temperature(change)}.")
    best = min(candidates, key=lambda method: results[method].nll.value, default=chosen)
    if results[best].nll.is_lower and results[best].nll.high < change.low:
        sentences.append(f"On {name} the best is {best}, {_by(results[best].nll)} below one temperature.")
    return sentences


def recommend(
    results: Mapping[str, Mapping[str, Differences]],
    changing: Collection[str],
    given: Collection[str] = (),
    measured: Measured | None = None,
) -> Verdict:
    """The one method to use, and why.

    The first set decides; `changing` are the methods that may change a class. Those that were `given` as
    predictions have no calibrator, so they are described and never chosen.
    """
    (name, first), *others = results.items()
    candidates = [method for method in first if method not in (UNCALIBRATED, BASELINE_METHOD, *given)]
    chosen, headline = _first_choice(first, candidates, name)
    sentences = [headline]
    about_bias: list[str] = []
    if measured is not None:
        own = {method: change for method, change in first.items() if method not in given}
        better, about_bias = _with_bias(chosen, own, measured.predicted, name)
        if better != chosen:  # `about_bias` then opens with a headline of its own.
            chosen = better
            sentences = []
    sentences += about_bias
    if measured is not None:
        sentences += _against_simpler_choices(chosen, measured) + _about_ece_floor(chosen, measured)
    passed_over = _passed_over_for_ece(first, chosen, candidates)
    if chosen in changing:
        keeping = [method for method in candidates if method not in (*changing, *passed_over)]
        sentences.append(_about_changed_classes(first, keeping))
    sentences += [
        f"{method} has a lower NLL, but an ECE {100 * first[method].ece.value:.1f} points above one temperature's."
        for method in passed_over
    ]
    sentences += [f"Of the predictions given, {one} is {_against_one_temperature(first[one].nll)}." for one in given]
    if first[UNCALIBRATED].nll.is_lower:
        sentences.append("One temperature makes things worse here, so these rows may differ from the calibration rows.")
    for other, differences in others:
        sentences += _on_another_set(differences, chosen, candidates, other)
    return Verdict(chosen, sentences)
