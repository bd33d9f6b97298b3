"""Points divided into small cells, whose means can stand in for them without showing any one of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # It loads a submodule on first use, which spares programs that only predict.

from adats_jax.runtime.records import float32

_POWER_ITERATIONS = 1  # A cut needs only a wide direction, and not the widest.


def _membership(cells: np.ndarray, weights: np.ndarray) -> Any:
    """A sparse matrix with a column for each point, which has its weight in the row of its cell."""
    return scipy.sparse.csc_array((weights, cells, np.arange(len(cells) + 1)), (cells.max() + 1, len(cells)))


def cell_sums(values: Any, cells: np.ndarray) -> Any:
    """The sum of the rows of `values`, which may be sparse, in each cell. `cells` has a code from 0 for each row."""
    return _membership(cells, np.ones(len(cells), np.float32)) @ values


def _along_widest_direction(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each point's place on the first principal axis of its cell. All cells take their power iterations at once."""
    means = cell_sums(points, cells) / float32(np.bincount(cells))[:, None]
    centred = points - means.take(cells, axis=0)
    places = np.einsum("rw,rw->r", centred, centred)  # So the first direction leans towards the farthest points.
    for _ in range(1 + _POWER_ITERATIONS):
        directions = _membership(cells, places) @ centred
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-30
        places = np.einsum("rw,rw->r", centred, directions.take(cells, axis=0))
    return places


def _ranks_within(cells: np.ndarray, places: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many points of its own cell come before each point."""
    by_place = np.argsort(places)
    narrow_cells = cells.astype(np.min_scalar_type(len(counts)))  # NumPy sorts narrow integers in linear time.
    order = by_place[np.argsort(narrow_cells[by_place], kind="stable")]
    starts = np.cumsum(counts) - counts
    ranks = np.empty(len(cells), int)
    ranks[order] = np.arange(len(cells)) - starts.repeat(counts)
    return ranks


def cut_into_cells(
    points: np.ndarray,
    size: int,
    parts: np.ndarray | None = None,
    allows: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> np.ndarray:
    """A cell for each point. Cells are cut in two across their widest direction, while both sides keep `size` points.

    No cell spans two of the `parts`. A cell has fewer than `size` points only if its whole part does. `allows` takes
    each point's cell and the number of cells, and says which may stand. A cut is made only if both its sides may.
    """
    cells = np.unique(np.zeros(len(points)) if parts is None else parts, return_inverse=True)[1]
    counts = np.bincount(cells)
    may_cut = counts >= 2 * size
    while may_cut.any():
        ranks = _ranks_within(cells, _along_widest_direction(points, cells), counts)
        # Each side gets room for a whole number of final cells, so that those end up near `size`.
        final_cells = np.maximum(counts // size, 1)
        first_side = counts * (final_cells // 2) // final_cells
        is_second = ranks >= first_side[cells]
        if allows is not None:
            may_cut &= allows(2 * cells + is_second, 2 * len(counts)).reshape(-1, 2).all(axis=1)
        pieces = 1 + may_cut
        first_pieces = np.cumsum(pieces) - pieces
        cells = first_pieces[cells] + (is_second & may_cut[cells])
        counts = np.bincount(cells)
        may_cut = may_cut.repeat(pieces) & (counts >= 2 * size)
    return cells
