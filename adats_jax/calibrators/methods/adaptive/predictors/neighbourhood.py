"""A nearest-neighbour predictor: stored points, the prototypes, vote for the classes of the rows near them.

A prototype is the mean of a few calibration rows of one class, or with `store_features` a single row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.calibrators.privacy.anonymity import blurred_means, crowded_cells
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.inputs.dependence.independence import dense_codes, row_hashes
from adats_jax.numerics.kernels import Landmarks, as_landmarks, kernel, typical_distance
from adats_jax.numerics.projection import Components
from adats_jax.numerics.small_cells import cell_sums
from adats_jax.runtime.chunks import chunk_slices, pad_rows
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_MAX_MEANS = 1024  # Past this many, each takes more rows.
_MAX_ROWS = 8192  # Their components take 4 MiB.
_MULTIPLICATIONS = 1_000_000  # For the votes of single rows on one row: some 40,000 rows a second on two cores.
# These two were chosen on the development data of docs/results.md.
_VOTE_WIDTH = 0.08  # As a share of the median squared distance to the tenth nearest prototype.
_VOTE_FLOOR = 0.0003


@weights_record
class Neighbourhood:
    landmarks: Landmarks
    labels: Float[Stored, "landmarks columns"]  # The weighted count of each class among a prototype's rows.
    inverse_vote_width: Float[Stored, ""]

    def votes(self, squared_distances: NumpyOrJax, classes: int) -> NumpyOrJax:
        """votes_k = log(floor + sum_c v_c n_ck / sum_c v_c n_c), where v_c = exp(-|x - x_c|^2 / width).

        A prototype c lies at x_c, and has the weighted count n_ck of class k.
        """
        columns = self.labels.shape[1]
        beyond_nearest = squared_distances - squared_distances.min(axis=-1, keepdims=True)
        votes = (kernel(beyond_nearest, self.inverse_vote_width) @ self.labels).reshape(-1, columns // classes, classes)
        shares = votes / (votes.sum(axis=-1, keepdims=True) + 1e-30)
        return namespace(shares).log(shares + _VOTE_FLOOR).reshape(-1, columns)

    def predictors(self, components: Components, classes: int) -> Predictors:
        return {"votes": self.landmarks.from_distances(lambda distances: self.votes(distances, classes), components)}

    def without_padding(self) -> "Neighbourhood":
        landmarks = self.landmarks.without_padding()
        return Neighbourhood(landmarks, self.labels[: len(landmarks.squared_lengths)], self.inverse_vote_width)


class _Prototypes(NamedTuple):
    points: np.ndarray
    counts: np.ndarray

    def neighbourhood(self, inverse_width: np.ndarray) -> Neighbourhood:
        landmarks = as_landmarks(self.points)
        return Neighbourhood(landmarks, pad_rows(self.counts, len(landmarks.squared_lengths)), inverse_width)


def _single_rows(components: np.ndarray, counts: np.ndarray) -> _Prototypes:
    """The first rows as prototypes, as many as prediction has time for."""
    most = np.clip(_MULTIPLICATIONS // (components.shape[1] + counts.shape[1]), 2 * _MAX_MEANS, _MAX_ROWS)
    return _Prototypes(components[:most], counts[:most])


def _means(components: np.ndarray, counts: np.ndarray, parts: np.ndarray, owners: Owners) -> _Prototypes:
    """Means of several units' rows, all from one of the `parts`."""
    if not len(components):
        return _Prototypes(components, counts)
    duplicates = dense_codes(row_hashes(np.column_stack([components, float32(parts)])))
    distinct = np.unique(duplicates, return_index=True)[1]
    rows_in_a_cell = max(owners.size, math.ceil(len(distinct) / _MAX_MEANS))
    owners = owners.take(distinct)
    cells, may_store = crowded_cells(components[distinct], rows_in_a_cell, owners, parts[distinct])
    means = blurred_means(components[distinct], cells, owners.units)
    class_counts = cell_sums(counts, cells[duplicates])
    return _Prototypes(means[may_store], class_counts[may_store])


def fit_neighbourhood(
    sets: Sequence[np.ndarray], hot: np.ndarray, weights: np.ndarray, folds: np.ndarray, owners: Owners
) -> tuple[Neighbourhood | None, list[Predictors]]:
    """The prototypes of all rows, and each set's out-of-fold votes. There are none if the rows are too few.

    `sets` are the components of the clean rows, in random order, and then of each augmented copy of them. `hot` are the
    one-hot labels.
    """
    _, tasks, classes = hot.shape
    counts = (hot * weights[:, None, None]).reshape(len(hot), -1)
    # With several labels a row, few rows would share them all, so a mean then takes rows whatever their labels.
    parts = hot[:, 0].argmax(axis=-1) if tasks == 1 else np.zeros(len(hot), int)

    def prototypes(rows: np.ndarray) -> _Prototypes:
        rows = rows & counts.any(axis=1)
        if owners.size == 1:
            return _single_rows(sets[0][rows], counts[rows])
        return _means(sets[0][rows], counts[rows], parts[rows], owners.take(rows))

    # The means are made afresh for each fold: a row that had helped to shape them would find its own class too near.
    by_fold = [prototypes(folds != fold) for fold in range(folds.max() + 1)]
    if not all(len(one.points) for one in by_fold):
        return None, [{} for _ in sets]
    some_held_out = sets[0][folds == 0][:512]
    distances = np.sort(as_landmarks(by_fold[0].points).squared_distances(some_held_out), axis=1)
    tenth_nearest = typical_distance(distances[:, min(10, len(by_fold[0].points)) - 1])
    inverse_width = float32(1 / (_VOTE_WIDTH * tenth_nearest))

    votes = np.empty((len(sets), *counts.shape), np.float32)
    for fold, others in enumerate(by_fold):
        neighbourhood = others.neighbourhood(inverse_width)
        own = np.flatnonzero(folds == fold)
        for part in chunk_slices(len(own), len(others.points)):
            for index, components in enumerate(sets):
                votes[index, own[part]] = neighbourhood.predictors(components[own[part]], classes)["votes"]
    of_all_rows = prototypes(np.ones(len(folds), bool))
    return of_all_rows.neighbourhood(inverse_width), [{"votes": one} for one in votes]
