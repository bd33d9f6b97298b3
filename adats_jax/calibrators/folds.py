"""Folds for cross-validation. They keep together the rows that would give each other's labels away."""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.independence import dense_codes, input_codes, is_coarse, is_common
from adats_jax.inputs.record import ClassifierOutputs

FOLDS = 5  # As in scikit-learn.
MIN_BLOCKS = 2 * FOLDS  # With fewer, a fold would be a single block.


def _joined_units(units: np.ndarray, inputs: np.ndarray, links: np.ndarray) -> np.ndarray:
    """A code for each row, shared by units that are connected through equal inputs among the rows in `links`."""
    from scipy.sparse import coo_array, csgraph

    first_input = units.max() + 1
    size = first_input + inputs.max() + 1
    graph = coo_array((np.ones(links.sum(), bool), (units[links], first_input + inputs[links])), (size, size))
    return csgraph.connected_components(graph, directed=False)[1][units]


class Blocks(NamedTuple):
    codes: np.ndarray  # Rows with the same code are held out together.
    is_memorised: np.ndarray  # Rows of a common input. It is in every fold, so a model can simply remember it.


def fold_blocks(outputs: ClassifierOutputs, units: np.ndarray) -> Blocks:
    """The rows of one unit are a block, and units that share an input are joined, whatever their labels.

    The exception is an input that new rows will have too, because it is common or the features are coarse. Holding it
    out whole would set the thresholds by a model that had never seen it: on four yes/no features, 95% sets then
    covered 88%. Without features, no model can recognise a row.
    """
    nowhere = np.zeros(len(units), bool)
    if (
        outputs.features is None
        or (inputs := input_codes(outputs)).max() + 1 == len(units)
        or is_coarse(outputs, inputs)
    ):
        return Blocks(units, nowhere)
    first_in_unit = np.unique(units.astype(np.int64) * len(units) + inputs, return_index=True)[1]
    recurrences = np.bincount(inputs[first_in_unit])[inputs]
    is_memorised = is_common(inputs) & (recurrences > 1)
    # Overlapping windows would chain into one block. So stop joining through the most widespread inputs until no block
    # is over a tenth of the rows. Each of those inputs becomes a block of its own.
    most_recurrences, largest_block = recurrences.max(), max(len(units) / MIN_BLOCKS, np.bincount(units).max())
    while True:
        is_link = ~is_memorised & (recurrences <= most_recurrences)
        joined = _joined_units(units, inputs, is_link)
        if np.bincount(joined).max() <= largest_block:
            break
        most_recurrences //= 2
    return Blocks(dense_codes(np.where(is_link | is_memorised, joined, joined.max() + 1 + inputs)), is_memorised)


def assign_folds(blocks: np.ndarray, labels: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row. Blocks are dealt out by size and class, so that both are spread evenly.

    scikit-learn's StratifiedGroupKFold takes 2.3 s for 5,000 rows of 100 classes, longer than the fit.
    """
    _, first_rows, inverse, sizes = np.unique(blocks, return_index=True, return_inverse=True, return_counts=True)
    classes = labels.reshape(len(labels), -1)[first_rows, 0]
    order = np.lexsort((rng.random(len(sizes)), classes, -np.log2(sizes).astype(int)))
    return (np.argsort(order) % folds)[inverse]
