"""How much of a difference between methods is noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from adats_jax.evaluation.confidence import Confidences
from adats_jax.evaluation.predictions import Evidence
from adats_jax.evaluation.scores import row_nll

_RESAMPLES = 1000
_DRAWS_OF_LABELS = 200
_MAX_UNITS = 4096  # More groups are merged at random into this many, which leaves the intervals as they are.
_NEGLIGIBLE = 1e-4  # Rounding alone can make two copies of one method differ this little, in every resample.


class Difference(NamedTuple):
    """A method less the baseline, with a 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_lower(self) -> bool:
        return self.high < 0 and self.value < -_NEGLIGIBLE

    @property
    def is_higher(self) -> bool:
        return self.low > 0 and self.value > _NEGLIGIBLE


class Differences(NamedTuple):
    nll: Difference  # As a share of the baseline's NLL.
    ece: Difference
    accuracy: Difference


def _resampled_scores(evidence: Evidence, method: str, bins: int, units: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """NLL, ECE and accuracy, for each row of `draws`, which says how often each unit is drawn."""
    top, count = evidence.top(method), draws.shape[1]
    nll = row_nll(evidence.predictions[method].probabilities, evidence.outputs.labels)
    weight, nll, correct = (draws @ np.bincount(units, top.weights * values, count) for values in (1, nll, top.correct))
    used, index = np.unique(top.bin_index(bins), return_inverse=True)
    gaps = np.bincount(units * len(used) + index, top.weights * (top.confidence - top.correct), count * len(used))
    return np.stack([nll, np.abs(draws @ gaps.reshape(count, -1)).sum(axis=1), correct]) / weight


def paired_bootstrap(runs: Sequence[Evidence], baseline: str, bins: int, seed: int) -> dict[str, Differences]:
    """Every method is scored on the same resampled groups of rows. `runs` come from `Evidence.as_rows`.

    Several runs on those rows, such as seeds, are averaged, and their spread widens the intervals.
    """
    rng, groups = np.random.default_rng(seed), runs[0].outputs.groups
    assert groups is not None
    units = (rng.permutation(groups.max() + 1) % _MAX_UNITS)[groups]
    count = units.max() + 1
    draws = np.vstack([np.ones(count), rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES)])

    def scores(method: str) -> np.ndarray:
        return np.array([_resampled_scores(run, method, bins, units, draws) for run in runs])

    base, results = scores(baseline), {}
    for method in runs[0].predictions:
        changes = scores(method) - base
        changes[:, 0] /= np.maximum(base[:, 0].mean(axis=0), 1e-12)
        value, ends = changes[..., 0].mean(axis=0), np.quantile(changes[..., 1:].mean(axis=0), [0.025, 0.975], axis=1)
        if len(runs) > 1:
            of_seeds = stdtrit(len(runs) - 1, 0.975) * changes[..., 0].std(axis=0, ddof=1) / np.sqrt(len(runs))
            ends = value + np.array([[-1], [1]]) * np.hypot(ends - value, of_seeds)
        results[method] = Differences(*map(Difference, value.tolist(), *ends.tolist()))
    return results


def ece_if_calibrated(top: Confidences, bins: int, seed: int) -> float:
    """The mean ECE of a model whose rows really are right with these probabilities."""
    rng, index, draws = (
        np.random.default_rng(seed),
        top.bin_index(bins),
        max(10, min(_DRAWS_OF_LABELS, 10**7 // len(top.weights))),
    )
    gaps = (top.confidence - (rng.random(len(index)) < top.confidence) for _ in range(draws))
    return float(np.mean([np.abs(np.bincount(index, top.weights * gap)).sum() for gap in gaps]) / top.weights.sum())
