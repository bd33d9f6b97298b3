"""LightGBM's booster, for our loss and our folds. Only this file needs LightGBM, and only a fit needs this file."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.methods.adaptive.predictors.trees import LEVELS
from adats_jax.errors import RunError
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.runtime.records import float32

# These were chosen on the development data of docs/results.md.
_SETTINGS = {"learning_rate": 0.2, "num_leaves": 12, "max_depth": LEVELS, "min_data_in_leaf": 20, "lambda_l2": 1.0}
_LIBRARY_OPTIONS = {
    "objective": "none",  # `Booster` gives the derivatives.
    "min_data_in_bin": 1,  # The bins are ours.
    "feature_pre_filter": False,
    "num_threads": 1,  # Trees this small gain little from more, and the result cannot depend on the machine.
    "force_col_wise": True,
    "verbosity": -1,
}


def _lightgbm() -> Any:
    """The library. It is slow to import, so that waits until a table is fitted."""
    try:
        return importlib.import_module("lightgbm")
    except (ImportError, OSError) as error:
        raise RunError(
            f"a fit on a table's columns needs LightGBM, which did not load ({error}). LightGBM needs OpenMP: "
            "`brew install libomp` on macOS, or `apt-get install libgomp1` on Debian and Ubuntu"
        ) from error


def _classes_with_trees(classes: int) -> slice:
    """Of two classes, the second is enough: only the difference of their logits counts."""
    return slice(1, None) if classes == 2 else slice(None)


def outputs_with_trees(tasks: int, classes: int) -> np.ndarray:
    """For each class of each task in turn, whether it gets a tree in every round."""
    has_trees = np.zeros((tasks, classes), bool)
    has_trees[:, _classes_with_trees(classes)] = True
    return has_trees.ravel()


class Problem(NamedTuple):
    """What the boosters of all folds share. Arrays are (tasks, classes, rows), as LightGBM keeps its scores."""

    dataset: Any
    start: np.ndarray  # The logits before any tree.
    hot: np.ndarray
    weights: np.ndarray  # With an axis of length 1 for the classes. They are 0 where there is no label.

    @classmethod
    def of(cls, bins: np.ndarray, start: np.ndarray, hot: np.ndarray, weights: np.ndarray) -> "Problem":
        """From arrays that have their rows first."""
        dataset = _lightgbm().Dataset(bins, params=_SETTINGS | _LIBRARY_OPTIONS).construct()
        by_row = start, hot, weights[:, None, None] * hot.any(axis=-1, keepdims=True)
        return cls(dataset, *(np.ascontiguousarray(float32(one).transpose(1, 2, 0)) for one in by_row))


class Booster:
    """It lowers the log loss of the rows that are not held out.

    Held-out rows stay in the dataset with a weight of 0. So one dataset serves all folds, and they are scored for free.
    """

    def __init__(self, problem: Problem, is_held_out: np.ndarray) -> None:
        tasks, classes, _ = problem.hot.shape
        self._trees_a_round = int(outputs_with_trees(tasks, classes).sum())
        self._model = _lightgbm().Booster(
            _SETTINGS | _LIBRARY_OPTIONS | {"num_class": self._trees_a_round}, problem.dataset
        )
        self._problem = problem
        self._training_weights = problem.weights * ~is_held_out
        held_out_weights = problem.weights * is_held_out * problem.hot
        self._held_out_labels = np.nonzero(held_out_weights)
        self._held_out_weights = held_out_weights[self._held_out_labels]
        self._held_out_loss = np.inf

    def _derivatives(self, scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the curvature of the loss by each of the trees' `scores`. Also notes the held-out loss."""
        tasks, classes, rows = self._problem.hot.shape
        own = _classes_with_trees(classes)
        logits = self._problem.start.copy()
        logits[:, own] += scores.T.reshape(tasks, -1, rows)
        probabilities = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), LOWEST_LOG))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        self._held_out_loss = -float(self._held_out_weights @ np.log(probabilities[self._held_out_labels]))

        probabilities = probabilities[:, own]
        gradients = self._training_weights * (probabilities - self._problem.hot[:, own])
        curvatures = self._training_weights * probabilities * (1 - probabilities)
        return gradients.reshape(-1, rows).T.reshape(scores.shape), curvatures.reshape(-1, rows).T.reshape(scores.shape)

    def grow(self) -> float:
        """Add a round of trees. Returns the held-out rows' total loss before it, as its derivatives give that."""
        self._model.update(fobj=self._derivatives)
        return self._held_out_loss

    def scores(self, bins: np.ndarray, rounds: int) -> np.ndarray:
        """What the first `rounds` add to the logits of some rows, for the outputs that have trees."""
        scores = self._model.predict(bins, num_iteration=rounds, raw_score=True, num_threads=1)
        return np.reshape(scores, (len(bins), self._trees_a_round))

    def roots(self) -> list[dict[str, Any]]:
        """Each tree, as nested nodes."""
        return [tree["tree_structure"] for tree in self._model.dump_model()["tree_info"]]
