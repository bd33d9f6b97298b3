"""Which segments are miscalibrated beyond chance, allowing for how many were looked at."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.inputs.names import as_text, listing
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.monitoring.bias import class_outcomes, class_phrase
from adats_jax.numerics.tally import Tally, errors_by_chance

CONFIDENCE = -1  # In a list of classes, it stands for the test of being right against the confidence.
_FALSE_ALARMS = 0.05  # For all segments together. The tests of confidence get half, and those of classes the rest.
_NAMED = 5  # More would bury the worst; the table has them all.


def segment_outcomes(
    probabilities: np.ndarray, labels: np.ndarray, positive: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `class_outcomes`, with a last column for the confidence if there is one label a row."""
    classes, said, outcomes = class_outcomes(probabilities, labels, positive)
    if labels.ndim == 2:
        return classes, said, outcomes
    confidence = probabilities.max(axis=1)
    correct = probabilities.argmax(axis=1) == labels
    return np.append(classes, CONFIDENCE), np.column_stack([said, confidence]), np.column_stack([outcomes, correct])


def _is_shared(totals: Tally) -> np.ndarray:
    """For each segment and test: whether the other rows are clearly off the same way, by half as much in log-odds."""
    rest = Tally(*(values.sum(axis=0) - values for values in totals))
    own, others = ((one.observed - one.expected) / one.variance.clip(1e-12) for one in (totals, rest))
    is_clear = np.sign(own) * rest.standard_errors() > errors_by_chance(_FALSE_ALARMS, 1)
    return is_clear & (np.abs(others) > np.abs(own) / 2)


def judge_segments(classes: np.ndarray, totals: Tally, class_names: tuple[str, ...] | None) -> list[dict[str, Any]]:
    """For each segment: its worst test as a multiple of what chance allows, and a `finding` if that is over 1."""
    looked_at = int((totals.rows > 0).any(axis=1).sum())
    is_class = classes != CONFIDENCE
    of_classes, of_confidence = (
        errors_by_chance(_FALSE_ALARMS / 2, looked_at * int(one)) for one in (is_class.sum(), 1)
    )
    sizes = np.abs(totals.standard_errors()) / np.where(is_class, of_classes, of_confidence)
    judged = []
    for own, rates, means, is_shared in zip(
        sizes, totals.rate, totals.mean_probability, _is_shared(totals), strict=True
    ):
        # With rare positives both tests find the same thing, and the class's rate is the plainer way to say it.
        place = int(np.argmax(own * is_class if (own * is_class).max() > 1 else own))
        finding = (
            f"{class_phrase(classes[place], class_names)} has a rate of {100 * rates[place]:.3g}%, against a mean "
            f"probability of {100 * means[place]:.3g}%"
            if is_class[place]
            else f"it is right {rates[place]:.1%} of the time, against a mean confidence of {means[place]:.1%}"
        )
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
    """For a report, which gets passed around. The name and the scores of a tiny segment may be one person's."""
    return {name: one for name, one in segments.items() if one["rows"] >= MIN_ROWS_IN_A_MEAN}


def worst_first(segments: Mapping[Any, Mapping[str, Any]]) -> list[Any]:
    return sorted(segments, key=lambda name: -segments[name]["miscalibration"])


def segments_verdict(segments: Mapping[Any, Mapping[str, Any]]) -> str:
    """`segments` have the fields of `judge_segments`, by name."""
    off = [name for name in worst_first(segments) if segments[name]["is_off"]]
    count = f"{len(segments):,} segment{'s' * (len(segments) != 1)}"
    if not off:
        return f"Of {count}, none is off beyond chance."
    named = " ".join(f"In {listing([as_text(name)])}, {segments[name]['finding']}." for name in off[:_NAMED])
    more = f" Also off: {listing([as_text(name) for name in off[_NAMED:]])}." if off[_NAMED:] else ""
    advice = "Passing that column as a feature can mend this."
    if all(segments[name]["is_like_the_rest"] for name in off):
        advice = "The other rows are off in the same way, so first calibrate them all, with the default method."
    return f"Of {count}, {len(off):,} {'is' if len(off) == 1 else 'are'} off beyond chance. {named}{more} {advice}"
