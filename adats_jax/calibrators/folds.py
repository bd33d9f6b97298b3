"""Folds for cross-validation. They keep together the rows that would give each other's labels away."""

import numpy as np

from adats_jax.inputs.independence import dense_codes, input_codes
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


def fold_blocks(outputs: ClassifierOutputs, units: np.ndarray) -> np.ndarray:
    """A code for each row, shared by rows that must be held out together: those of one unit, and equal rows.

    Units that share an input are joined. If that makes a block of over a tenth of the rows, the inputs that recur in
    the most units become blocks of their own. Without features no model can recognise a row, so only units matter.
    """
    if outputs.features is None or (inputs := input_codes(outputs)).max() + 1 == len(outputs):
        return units
    largest_block = max(len(units) / MIN_BLOCKS, np.bincount(units).max())
    # An input that is too large for a block, such as an empty record, is as common in new rows. Holding it out whole
    # would score a model that had never seen it, which understated one real gain by half. So it stays in its units.
    fits = np.bincount(inputs)[inputs] <= largest_block
    first_in_unit = np.unique(units.astype(np.int64) * len(units) + inputs, return_index=True)[1]
    recurrences = np.bincount(inputs[first_in_unit])[inputs]
    most = recurrences.max()
    while np.bincount(joined := _joined_units(units, inputs, fits & (recurrences <= most))).max() > largest_block:
        most //= 2
    return dense_codes(np.where(fits & (recurrences > most), joined.max() + 1 + inputs, joined))


def assign_folds(blocks: np.ndarray, labels: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row. Blocks are dealt out by size and class, so that both are spread evenly.

    scikit-learn's StratifiedGroupKFold takes 2.3 s for 5,000 rows of 100 classes, longer than the fit.
    """
    _, first_rows, inverse, sizes = np.unique(blocks, return_index=True, return_inverse=True, return_counts=True)
    classes = labels.reshape(len(labels), -1)[first_rows, 0]
    order = np.lexsort((rng.random(len(sizes)), classes, -np.log2(sizes).astype(int)))
    return (np.argsort(order) % folds)[inverse]
