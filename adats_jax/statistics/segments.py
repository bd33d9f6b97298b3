"""Which segments are miscalibrated beyond chance, allowing for how many were looked at."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.limits import MIN_ROWS_IN_A_MEAN, NAMED_FINDINGS
from adats_jax.names import as_text, listing
from adats_jax.statistics.bias import class_outcomes, class_phrase
from adats_jax.statistics.tally import FAMILY_WISE_ERROR, Tally, errors_by_chance

CONFIDENCE = -1  # In a list of classes, it stands for the test of being right against the confidence.
# By whether the segments' column is already a feature.
_ADVICE = {
    False: "Passing that column as a feature can mend this.",
    True: "That column is a feature already, so the calibration rows hold too few rows like these.",
    None: "If that column is not yet a feature, passing it as one can mend this.",
}


def segment_outcomes(
    probabilities: np.ndarray, labels: np.ndarray, positive: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `class_outcomes`, with a last column for the confidence if there is one label a row."""
    classes, forecasts, outcomes = class_outcomes(probabilities, labels, positive)
    if labels.ndim == 2:
        return classes, forecasts, outcomes
    confidence = probabilities.max(axis=1)
    correct = probabilities.argmax(axis=1) == labels
    return (
        np.append(classes, CONFIDENCE),
        np.column_stack([forecasts, confidence]),
        np.column_stack([outcomes, correct]),
    )


def _is_shared(totals: Tally) -> np.ndarray:
    """For each segment and test: whether the other rows are clearly off the same way, by half as much in log-odds."""
    rest = Tally(*(values.sum(axis=0) - values for values in totals))
    # Each is one Newton step towards the shift in log-odds that would explain the counts.
    own = (totals.observed - totals.expected) / totals.variance.clip(1e-12)
    others = (rest.observed - rest.expected) / rest.variance.clip(1e-12)
    is_clear = np.sign(own) * rest.standard_errors() > errors_by_chance(FAMILY_WISE_ERROR, 1)
    return is_clear & (np.abs(others) > np.abs(own) / 2)


def _finding(label: int, rate: float, mean_probability: float, class_names: tuple[str, ...] | None) -> str:
    if label == CONFIDENCE:
        return f"it is right {rate:.1%} of the time, against a mean confidence of {mean_probability:.1%}"
    return (
        f"{class_phrase(label, class_names)} has a rate of {100 * rate:.3g}%, against a mean "
        f"probability of {100 * mean_probability:.3g}%"
    )


def judge_segments(classes: np.ndarray, totals: Tally, class_names: tuple[str, ...] | None) -> list[dict[str, Any]]:
    """Test each segment. Its `miscalibration` is its largest z-score over the critical value for that test.

    Above 1 the segment `is_off`, and has a `finding` in words.
    """
    looked_at = int((totals.rows > 0).any(axis=1).sum())
    is_class = classes != CONFIDENCE
    # The tests of confidence get half of the allowed error, and those of classes the rest.
    class_limit = errors_by_chance(FAMILY_WISE_ERROR / 2, looked_at * int(is_class.sum()))
    confidence_limit = errors_by_chance(FAMILY_WISE_ERROR / 2, looked_at)
    sizes = np.abs(totals.standard_errors()) / np.where(is_class, class_limit, confidence_limit)
    judged = []
    for own, rates, means, is_shared in zip(
        sizes, totals.rate, totals.mean_probability, _is_shared(totals), strict=True
    ):
        # With rare positives both tests find the same thing, and the class's rate is the plainer way to say it.
        of_classes = own * is_class
        place = int(np.argmax(of_classes if of_classes.max() > 1 else own))
        finding = _finding(classes[place], rates[place], means[place], class_names)
        is_off = bool(own.max() > 1)
        judged.append(
            {
                "miscalibration": float(own.max()),
                "is_off": is_off,
                "finding": finding if is_off else None,
                "is_like_the_rest": bool(is_off and is_shared[place]),
            }
        )
    return judged


def large_enough_to_show(segments: Mapping[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """The segments that a report may show. Reports get passed around, and a tiny segment may be one person."""
    return {name: one for name, one in segments.items() if one["rows"] >= MIN_ROWS_IN_A_MEAN}


def worst_first(segments: Mapping[Any, Mapping[str, Any]]) -> list[Any]:
    return sorted(segments, key=lambda name: -segments[name]["miscalibration"])


def segments_verdict(segments: Mapping[Any, Mapping[str, Any]], is_feature: bool | None = None) -> str:
    """Which segments are miscalibrated, and what to do. `segments` maps names to the records of `judge_segments`.

    `is_feature` says whether the column that they come from is already a feature, if that is known.
    """
    off = [name for name in worst_first(segments) if segments[name]["is_off"]]
    count = "1 segment" if len(segments) == 1 else f"{len(segments):,} segments"
    if not off:
        return f"Of {count}, none is off beyond chance."
    named = " ".join(f"In {listing([as_text(name)])}, {segments[name]['finding']}." for name in off[:NAMED_FINDINGS])
    more = f" Also off: {listing([as_text(name) for name in off[NAMED_FINDINGS:]])}." if off[NAMED_FINDINGS:] else ""
    advice = _ADVICE[is_feature]
    if all(segments[name]["is_like_the_rest"] for name in off):
        advice = "The other rows are off in the same way, so the cause is not the segment."
    verb = "is" if len(off) == 1 else "are"
    return f"Of {count}, {len(off):,} {verb} off beyond chance. {named}{more} {advice}"
