"""Scores of confidences against being right, with weights.

They run in float64 on the host. In float32, confidences within 1e-7 of 1 would tie; and compiling the functions of
`adats_jax.metrics`, which give the same figures under `jit`, takes longer than scoring.
"""

from typing import Any, NamedTuple

import numpy as np

from adats_jax.metrics.calibration import equal_width_index

_SMOOTHING_CELLS = 2000


class Bins(NamedTuple):
    weight: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        return np.abs(self.confidence - self.accuracy)

    @property
    def expected_error(self) -> float:
        return float(np.average(self.gaps, weights=self.weight))


class Confidences(NamedTuple):
    confidence: np.ndarray
    correct: np.ndarray
    weights: np.ndarray

    def bin_index(self, bins: int) -> Any:
        return equal_width_index(self.confidence.astype(np.float32, copy=False), bins)

    def fill(self, index: np.ndarray, bins: int) -> Bins:
        weight = np.bincount(index, self.weights, bins)
        sums = (np.bincount(index, self.weights * values, bins) for values in (self.confidence, self.correct))
        return Bins(weight, *(total / np.maximum(weight, 1e-300) for total in sums))

    def equal_width(self, bins: int) -> Bins:
        return self.fill(self.bin_index(bins), bins)

    def equal_count(self, bins: int) -> Bins:
        """Rows of equal confidence share a bin."""
        order = np.argsort(self.confidence)
        reached = np.cumsum(self.weights[order], dtype=np.float64)
        ends = np.searchsorted(reached, reached[-1] * (np.arange(1, bins + 1) / bins - 1e-12))
        return self.fill(np.searchsorted(self.confidence[order[ends]], self.confidence), bins)

    def smooth_ece(self) -> float:
        """Errors are smoothed by a reflected Gaussian, as wide as the score itself (Blasiok and Nakkiran)."""
        cells = self.equal_width(_SMOOTHING_CELLS)
        errors = cells.weight * (cells.confidence - cells.accuracy) / cells.weight.sum()
        spectrum, low, high = np.fft.rfft(np.concatenate([errors, errors[::-1]])), 1e-3, 1.0
        for _ in range(20):
            width = (low + high) / 2
            smoothed = np.fft.irfft(spectrum * np.exp(-0.5 * (np.pi * width * np.arange(len(spectrum))) ** 2))
            score = np.abs(smoothed).sum() / 2
            low, high = (width, high) if score > width else (low, width)
        return float(score)

    def kept_accuracy(self, certainty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the most certain row down: each row's weight, and the accuracy so far. Ties count at their mean."""
        order = np.argsort(certainty)[::-1]
        weights, ordered = self.weights[order], certainty[order]
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        hits = weights * self.correct[order]
        del order, ordered
        means = np.add.reduceat(hits, starts, dtype=np.float64) / np.add.reduceat(weights, starts, dtype=np.float64)
        accuracy = np.repeat(means, np.diff(starts, append=len(weights)))
        del means, starts, hits
        accuracy *= weights
        np.cumsum(accuracy, out=accuracy)
        accuracy /= np.cumsum(weights, dtype=np.float64)
        return weights, accuracy

    def aurra(self, certainty: np.ndarray) -> float:
        weights, accuracy = self.kept_accuracy(certainty)
        return float(np.average(accuracy, weights=weights))
