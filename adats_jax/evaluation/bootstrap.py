"""How much of a difference between methods is noise."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from adats_jax.evaluation.predictions import Evidence
from adats_jax.metrics import PROBABILITY_FLOOR
from adats_jax.metrics.calibration import equal_width_index
from adats_jax.outputs.record import ClassifierOutputs

_RESAMPLES = 1000
_RESAMPLES_OF_LARGE_SETS = 200
_LARGE_ROWS = 100_000
_NEGLIGIBLE = 1e-4  # Rounding alone can make two copies of one method differ this little, in every resample.


class Difference(NamedTuple):
    """A method less the baseline, with a 95% interval. Negative is better."""

    value: float
    low: float
    high: float

    @property
    def is_better(self) -> bool:
        return self.high < 0 and self.value < -_NEGLIGIBLE

    @property
    def is_worse(self) -> bool:
        return self.low > 0 and self.value > _NEGLIGIBLE


class Differences(NamedTuple):
    nll: Difference  # As a share of the baseline's NLL.
    ece: Difference


class RowScores(NamedTuple):
    nll: np.ndarray
    bin: np.ndarray
    gap: np.ndarray

    def weighted(self, weight: np.ndarray) -> tuple[float, float]:
        return float((weight * self.nll).mean()), float(
            np.abs(np.bincount(self.bin, weight * self.gap)).sum() / len(weight)
        )


def row_scores(evidence: Evidence, bins: int) -> dict[str, RowScores]:
    scores = {}
    for method, prediction in evidence.predictions.items():
        chosen = np.take_along_axis(prediction.probabilities, evidence.outputs.labels[:, None], axis=1)[:, 0]
        confidence = evidence.confidence(method)
        nll = -np.log(np.maximum(chosen.astype(np.float64), PROBABILITY_FLOOR))
        bin_index = np.asarray(equal_width_index(jnp.asarray(confidence), bins))
        scores[method] = RowScores(nll, bin_index, confidence - evidence.correct(method))
    return scores


def paired_bootstrap(runs: Sequence[Mapping[str, RowScores]], baseline: str, seed: int) -> dict[str, Differences]:
    """Every method is scored on the same resampled rows. Several runs on those rows, such as seeds, are averaged."""
    methods, count = list(runs[0]), len(runs[0][baseline].nll)
    rng = np.random.default_rng(seed)

    def differences(weight: np.ndarray) -> np.ndarray:
        nll, ece = np.mean([[run[method].weighted(weight) for method in methods] for run in runs], axis=0).T
        base = methods.index(baseline)
        return np.stack([(nll - nll[base]) / max(nll[base], 1e-12), ece - ece[base]], axis=1)

    resamples = _RESAMPLES if count < _LARGE_ROWS else _RESAMPLES_OF_LARGE_SETS
    drawn = [differences(np.bincount(rng.integers(count, size=count), minlength=count)) for _ in range(resamples)]
    table = np.stack([differences(np.ones(count)), *np.quantile(drawn, [0.025, 0.975], axis=0)], axis=-1).tolist()
    return {
        method: Differences(Difference(*nll), Difference(*ece))
        for method, (nll, ece) in zip(methods, table, strict=True)
    }


def ece_if_calibrated(confidence: np.ndarray, bin_index: np.ndarray, seed: int) -> float:
    """The mean ECE of a model whose rows really are right with these probabilities."""
    rng = np.random.default_rng(seed)
    gaps = (confidence - (rng.random(len(confidence)) < confidence) for _ in range(_RESAMPLES_OF_LARGE_SETS))
    return float(np.mean([np.abs(np.bincount(bin_index, gap)).sum() for gap in gaps]) / len(confidence))


def threshold_for(confidence: np.ndarray, target: float) -> float | None:
    """The lowest threshold whose kept rows promise the target accuracy. It uses no labels, so cannot overfit."""
    ordered = np.sort(confidence)[::-1].astype(np.float64)
    promised = np.cumsum(ordered) / np.arange(1, len(ordered) + 1)
    ends_a_tie = np.append(ordered[1:] < ordered[:-1], True)
    enough = np.flatnonzero((promised >= target) & ends_a_tie)
    return float(ordered[enough[-1]]) if len(enough) else None


def shared_rows(calibration: ClassifierOutputs, test: ClassifierOutputs) -> int:
    """Test rows that are also calibration rows, or 0 if coarse outputs could explain the matches."""
    with_features = calibration.features is not None and test.features is not None

    def fingerprints(outputs: ClassifierOutputs) -> list[int]:
        # Dropping the last bits lets a row match its copy from a file of another type.
        parts = [outputs.logits - outputs.logits.max(axis=1, keepdims=True), outputs.labels[:, None]]
        parts += [outputs.features[:, :64]] if with_features and outputs.features is not None else []
        values = np.concatenate(parts, axis=1, dtype=np.float32) + np.float32(0)
        return [hash(row.tobytes()) for row in values.view(np.uint32) >> (12 if values.shape[1] > 8 else 2)]

    known = set(fingerprints(calibration))
    matches = sum(row in known for row in fingerprints(test))
    # Rows that repeat within the calibration set show how often rows match by chance.
    repeats = 1 - len(known) / len(calibration)
    return matches if matches / len(test) > 4 * repeats else 0
