"""The part of a calibrator that a tracker keeps up to date. Its shapes never change, so `jit` compiles it once.

Sets and flags come from what the probabilities of recent rows promise, and `accept` from labels.
"""

import dataclasses
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.decisions.flags import Flags, candidate_count
from adats_jax.calibrators.decisions.thresholds import (
    ALWAYS_IN,
    CONFIDENCE_LEVEL,
    Thresholds,
    accept_table,
    cuts_between,
    lower_bound,
)
from adats_jax.calibrators.serving.corrections import Mixture
from adats_jax.limits import LABELS_TO_CERTIFY, MIN_ROWS_IN_A_MEAN
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_Table = TypeVar("_Table", Thresholds, Flags)
_MIN_LABELS_TO_CERTIFY = 200  # With no mistake, they certify an accuracy of 98.5%.
_ENTRIES = LABELS_TO_CERTIFY // 2  # Room for the means of twice that many rows.
_STARTS = (0.15, 0.5)  # One more than a fit has, since rows that were served before a drift was learnt look the surest.
_MAX_CANDIDATES = 256


@weights_record
class Tracked:
    """What a tracker has learnt. A column of its tables is all 0 until there are enough labels to fill it."""

    mixture: Mixture
    thresholds: Thresholds
    coverage: Float[Stored, ""]  # This and `recall` are the targets that feedback from labels steers towards.
    recall: Float[Stored, ""] | None = None
    flags: Flags | None = None


def in_force(fitted: _Table, tracked: _Table, column: str) -> _Table:
    """The tracker's table if it has this column yet, and otherwise the fit's. The choice may be traced."""

    def choose(name: str) -> NumpyOrJax:
        both = getattr(tracked, name), getattr(fitted, name)
        length = max(one.shape[-1] for one in both)
        # A repeated entry changes no look-up.
        own, other = (one[..., np.arange(length).clip(max=one.shape[-1] - 1)] for one in both)
        return namespace(own).where(getattr(tracked, column).any(), own, other)

    names = [field.name for field in dataclasses.fields(tracked) if getattr(tracked, field.name) is not None]
    return type(tracked)(**{name: choose(name) for name in names})


def _candidates(falling: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` falling thresholds, and the last score that reaches each. They are densest where the probability is."""
    thresholds, ends = cuts_between(falling, np.arange(len(falling)), MIN_ROWS_IN_A_MEAN)
    mass = np.cumsum(falling, dtype=np.float64)[ends] + 1e-30
    progress = (mass / mass[-1] + (ends + 1) / len(falling)) / 2
    chosen = np.searchsorted(progress, np.linspace(0, 1, count)).clip(max=len(ends) - 1)
    return thresholds[chosen], ends[chosen]


def _targets_met(promised: np.ndarray, offset: float, held: float) -> np.ndarray:
    """The coverage or recall that each threshold really gives, from what the probabilities `promised`.

    `offset` is the feedback from labels. It scales the miss rate of every threshold by the same factor, which is such
    that a small offset moves the `held` target by about the offset itself.
    """
    factor = np.exp(min(offset / (1 - held), 30))
    return (1 - (1 - promised) * factor).clip(0, 1)


def _set_columns(probabilities: np.ndarray, offset: float, coverage: float) -> list[np.ndarray]:
    """The `score` and `coverage` of `Thresholds`, taking the probabilities of recent rows at their word."""
    ordered = np.sort(probabilities, axis=1)
    falling = np.sort(ordered[:, :-1], axis=None)[::-1]  # The predicted class is always in.
    thresholds, ends = _candidates(falling, _ENTRIES - 1)
    mass = ordered[:, -1].sum(dtype=np.float64) + np.append(0, np.cumsum(falling, dtype=np.float64)[ends])
    return [np.append(ALWAYS_IN, thresholds), _targets_met(mass / mass[-1], offset, coverage)]


def tracked_thresholds(
    probabilities: np.ndarray | None, offset: float, coverage: float, answers: dict[str, np.ndarray] | None
) -> Thresholds:
    """A tracker's tables for sets, from recent rows' `probabilities`, and for `accept`, from `answers`.

    `answers` are the newest labelled rows, as they were served. A table stays 0 while it lacks the rows for it.
    """
    zeros = np.zeros(_ENTRIES, np.float32)
    table = Thresholds(score=zeros, label=zeros, coverage=zeros, class_coverage=zeros, confidence=zeros, accuracy=zeros)
    if probabilities is not None:
        score, promised = _set_columns(probabilities, offset, coverage)
        table = dataclasses.replace(table, score=float32(score), coverage=float32(promised))
    if answers is not None and len(answers["correct"]) >= _MIN_LABELS_TO_CERTIFY:
        confidence, accuracy = accept_table(
            answers["confidence"], answers["correct"], answers["weights"], answers["units"], MIN_ROWS_IN_A_MEAN, _STARTS
        )
        table = dataclasses.replace(
            table, confidence=pad_rows(float32(confidence), _ENTRIES), accuracy=pad_rows(float32(accuracy), _ENTRIES)
        )
    return table


def tracked_flags(recent: np.ndarray | None, offsets: np.ndarray, recall: float) -> Flags:
    """A tracker's table for `flag`, from the probabilities of `recent` rows. It is all 0 if those are None.

    `recent` is shaped (versions, rows, classes). The first version is the tracked probabilities, and a recall must hold
    under any others too. `offsets` has the feedback from labels for each class.
    """
    count = min(candidate_count(len(offsets)), _MAX_CANDIDATES)
    table = np.zeros((4, len(offsets), count), np.float32)
    if recent is None:
        return Flags(*table)
    for label, scores in enumerate(recent.transpose(2, 0, 1)):
        scores = scores[:, np.argsort(-scores[0])]
        rows = scores.shape[1]
        thresholds, ends = _candidates(scores[0], count)
        hits = np.cumsum(scores, axis=1, dtype=np.float64)[:, ends] + 1e-30
        flagged = ends + 1
        recalled = _targets_met((hits / hits[:, -1:]).min(axis=0), offsets[label], recall)
        share = 1 - lower_bound(1 - flagged / rows, rows, 1 - CONFIDENCE_LEVEL)
        precision = hits[0] / flagged
        table[:, label] = thresholds, precision, recalled, share
    return Flags(*table)
