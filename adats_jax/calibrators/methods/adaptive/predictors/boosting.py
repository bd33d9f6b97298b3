"""Growing boosted trees on a table's columns. They find sharp effects, such as that of the hour of the day.

Each fold has a booster that learns from the other folds. They grow in step, until the rows that they left out stop
gaining. A last booster learns from all rows for that many rounds, and is stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.methods.adaptive.predictors.cuts import binned, drifts, private_cuts
from adats_jax.calibrators.methods.adaptive.predictors.lightgbm_booster import Booster, Problem, outputs_with_trees
from adats_jax.calibrators.methods.adaptive.predictors.trees import Trees, from_lightgbm, without_small_leaves
from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.numerics.softmax import log_softmax, unmasked
from adats_jax.runtime.progress import with_progress

# These bound the time of a fit, and of a prediction. A round has a tree for each class.
_MAX_TREES = 500
_ROWS_FOR_A_TREE = 8
_LEAST_ROUNDS = 10  # Fewer would learn little, so this many are allowed however few the rows are.
_MAX_TREES_A_ROUND = _MAX_TREES // _LEAST_ROUNDS
_MAX_COLUMNS = 1024
_PATIENCE = 6  # Rounds without a gain. The loss of five folds together is smooth, so a few are enough.
# The trees start from this share of the classifier's calibrated logits, and so must learn part of what it knows again.
# That makes them a second opinion with errors of its own, which gains more in the stack than a mere residual does.
_HEAD_START = 0.5
# Trees can read the date from a column that drifts, and learn what held only for a while. No fold shows that, and on
# later rows it has cost 11% of NLL. So they keep such columns only if the trees as a whole save over twice as much.
_WORTH_THE_RISK = 0.25


class _Grown(NamedTuple):
    """The boosters of the folds, and the number of rounds after which their held-out rows had the lowest loss."""

    cuts: list[np.ndarray]
    problem: Problem
    by_fold: list[Booster]
    rounds: int
    loss: float


def _grown(
    table: np.ndarray,
    cuts: list[np.ndarray],
    start: np.ndarray,
    hot: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> _Grown | None:
    """None if no column has a cut."""
    if not any(map(len, cuts)):
        return None
    problem = Problem.of(binned(table, cuts), start, hot, weights)
    by_fold = [Booster(problem, folds == fold) for fold in range(folds.max() + 1)]
    most_trees = min(_MAX_TREES, len(table) // _ROWS_FOR_A_TREE)
    most_rounds = max(_LEAST_ROUNDS, most_trees // outputs_with_trees(*hot.shape[1:]).sum())
    losses: list[float] = []
    for rounds in with_progress(range(most_rounds + 1), "Growing trees"):
        losses.append(sum(booster.grow() for booster in by_fold))
        if rounds - np.argmin(losses) >= _PATIENCE:
            break
    return _Grown(cuts, problem, by_fold, rounds=max(1, int(np.argmin(losses))), loss=min(losses))


def _out_of_fold(grown: _Grown, table: np.ndarray, folds: np.ndarray, has_trees: np.ndarray) -> Predictors:
    bins = binned(table, grown.cuts)
    scores = np.zeros((len(table), len(has_trees)), np.float32)
    for fold in np.unique(folds):
        own = np.flatnonzero(folds == fold)
        scores[np.ix_(own, has_trees)] = grown.by_fold[fold].scores(bins[own], grown.rounds)
    return {"trees": scores}


def _of_all_rows(grown: _Grown, table: np.ndarray, owners: Owners, has_trees: np.ndarray) -> Trees:
    booster = Booster(grown.problem, is_held_out=np.zeros(len(table), bool))
    for _ in range(grown.rounds):
        booster.grow()
    trees = from_lightgbm(booster.roots(), grown.cuts, has_trees)
    learnt_from = np.flatnonzero(grown.problem.weights.any(axis=(0, 1)))
    return without_small_leaves(trees, table[learnt_from], owners.take(learnt_from)).padded()


def is_too_large_for_trees(columns: int, tasks: int, classes: int) -> bool:
    return bool(columns > _MAX_COLUMNS or outputs_with_trees(tasks, classes).sum() > _MAX_TREES_A_ROUND)


def fit_trees(
    tables: Sequence[np.ndarray],
    logits: np.ndarray,
    hot: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    owners: Owners,
) -> tuple[Trees | None, list[Predictors]]:
    """The trees of all rows, and each table's out-of-fold predictor. There are none past the limits on size.

    `tables` are the features of the clean rows, and then of each augmented copy of them. `logits` are the calibrated
    logits of the clean rows, and `hot` their one-hot labels.
    """
    clean = tables[0]
    has_trees = outputs_with_trees(*hot.shape[1:])
    if is_too_large_for_trees(clean.shape[1], *hot.shape[1:]):
        return None, [{} for _ in tables]

    cuts = [private_cuts(column, owners) for column in clean.T]
    grown = _grown(clean, cuts, _HEAD_START * logits, hot, weights, folds)
    loss_without_trees = -weights @ np.einsum("rtc,rtc->r", hot, unmasked(log_softmax(logits)))
    if grown is not None and grown.loss > (1 - _WORTH_THE_RISK) * loss_without_trees:
        units = len(np.unique(owners.units))
        steady = [own[:0] if drifts(column, folds, units) else own for own, column in zip(cuts, clean.T, strict=True)]
        if sum(map(len, steady)) < sum(map(len, cuts)):
            grown = _grown(clean, steady, _HEAD_START * logits, hot, weights, folds)
    if grown is None:
        return None, [{} for _ in tables]
    return _of_all_rows(grown, clean, owners, has_trees), [_out_of_fold(grown, one, folds, has_trees) for one in tables]
