"""The answer in plain words. It rests on NLL, whose intervals are far tighter than those of ECE."""

from collections.abc import Collection, Mapping

from adats_jax.calibrators.methods import BASELINE_METHOD, DEFAULT_METHOD
from adats_jax.evaluation.bootstrap import Difference, Differences
from adats_jax.evaluation.predictions import UNCALIBRATED


def _by(change: Difference) -> str:
    low, high = sorted((abs(change.low), abs(change.high)))
    return f"{abs(change.value):.1%} (95% interval {low:.1%} to {high:.1%})"


def _best(methods: Collection[str], results: Mapping[str, Differences]) -> str | None:
    """The default wins if it beats the baseline at all: picking the best of several close scores would fit noise."""
    winners = [method for method in methods if results[method].nll.is_better]
    preferred = [method for method in winners if method.split("+")[0] == DEFAULT_METHOD]
    return min(preferred or winners, key=lambda method: results[method].nll.value, default=None)


def decide(results: Mapping[str, Mapping[str, Differences]], changing: Collection[str]) -> tuple[str, list[str]]:
    """The method to use, and why. The first set decides; `changing` are the methods that may change a class."""
    (name, first), *others = results.items()
    candidates = [method for method in first if method not in (UNCALIBRATED, BASELINE_METHOD)]
    keeping = [method for method in candidates if method not in changing]
    chosen, bold = _best(keeping, first), _best([method for method in candidates if method in changing], first)
    uncalibrated = first[UNCALIBRATED].nll
    if chosen is not None and first[chosen].nll.value < uncalibrated.value:
        sentences = [f"Use {chosen}: on {name} its NLL is {_by(first[chosen].nll)} below that of one temperature."]
    elif chosen is not None or uncalibrated.is_better:
        chosen, sentences = (
            UNCALIBRATED,
            [f"Leave the classifier as it is: on {name} no method clearly improves on it."],
        )
    else:
        reason = "the methods that keep the predicted class are no better than one temperature, beyond noise"
        chosen, sentences = BASELINE_METHOD, [f"Use temperature: on {name} {reason}."]
    if uncalibrated.is_worse:
        sentences.append(f"Uncalibrated, the NLL is {_by(uncalibrated)} above that of one temperature.")
    elif uncalibrated.is_better:
        sentences.append("One temperature makes things worse here, so these rows may differ from the calibration rows.")
    else:
        sentences.append("One temperature makes no measurable difference to the uncalibrated classifier.")
    if bold is not None and first[bold].nll.value < first[chosen].nll.value:
        sentences.append(f"If predicted classes may change, {bold} is {_by(first[bold].nll)} below one temperature.")
    for other, differences in others:
        change = differences[chosen].nll
        if chosen != BASELINE_METHOD:
            relation = "no better than one temperature"
            if change.is_better or change.is_worse:
                relation = f"{_by(change)} {'better' if change.is_better else 'worse'} than one temperature in NLL"
            subject = "the uncalibrated classifier" if chosen == UNCALIBRATED else chosen
            sentences.append(f"On {other}, {subject} is {relation}.")
        best = min(keeping, key=lambda method: differences[method].nll.value, default=chosen)
        if differences[best].nll.is_better and differences[best].nll.high < change.low:
            sentences.append(f"On {other} the best is {best}, {_by(differences[best].nll)} below one temperature.")
    return chosen, sentences
