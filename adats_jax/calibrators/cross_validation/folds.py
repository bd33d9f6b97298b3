"""Folds for cross-validation. They keep together the rows that would give each other's labels away.

Rows that are near each other in a file are often related, by time, source or paraphrase. Random folds would reward a
model for remembering that, which is of no use on the rows that come next. So a fold is a stretch of the file.
Rows that came sorted have been mixed by now (`inputs/dependence/row_order.py`).
"""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.dependence.bookkeeping import could_be_a_date
from adats_jax.inputs.dependence.independence import dense_codes, input_codes, is_coarse, is_common
from adats_jax.inputs.dependence.row_pairs import class_strata
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import FOLDS

MIN_BLOCKS = 2 * FOLDS  # With fewer, a fold would be a single block.


def _joined_units(units: np.ndarray, inputs: np.ndarray, links: np.ndarray) -> np.ndarray:
    """A code for each row, shared by units that are connected through equal inputs among the rows in `links`."""
    from scipy.sparse import coo_array, csgraph

    first_input = units.max() + 1
    size = first_input + inputs.max() + 1
    graph = coo_array((np.ones(links.sum(), bool), (units[links], first_input + inputs[links])), (size, size))
    return csgraph.connected_components(graph, directed=False)[1][units]


class Blocks(NamedTuple):
    """The sets of rows that no fold may split."""

    codes: np.ndarray  # Rows with the same code are held out together.
    is_memorised: np.ndarray  # Rows of a common input. It is in every fold, so a model can simply remember it.


def fold_blocks(outputs: ClassifierOutputs, units: np.ndarray) -> Blocks:
    """Group the rows into blocks. A unit's rows are one block, and units that share an input are joined.

    Their labels play no part. The exception is an input that new rows will have too, because it is common or the
    features are coarse. Holding it out whole would set the thresholds by a model that had never seen it: on four
    yes/no features, 95% sets then covered 88%.

    Without features, a model can recognise a row only by its logits, and a single logit is too little for that.
    """
    as_given = Blocks(units, is_memorised=np.zeros(len(units), bool))
    if outputs.features is None and outputs.logits.shape[-1] == 2:
        return as_given
    inputs = input_codes(outputs)
    are_all_distinct = inputs.max() + 1 == len(units)
    if are_all_distinct or is_coarse(outputs, inputs):
        return as_given
    first_in_unit = np.unique(units.astype(np.int64) * len(units) + inputs, return_index=True)[1]
    recurrences = np.bincount(inputs[first_in_unit])[inputs]  # The number of units that have each row's input.
    is_memorised = is_common(inputs) & (recurrences > 1)
    # Overlapping windows would chain into one block. So stop joining through the most widespread inputs until no block
    # is over a tenth of the rows. Each of those inputs becomes a block of its own.
    most_recurrences = recurrences.max()
    largest_block = max(len(units) / MIN_BLOCKS, np.bincount(units).max())
    while True:
        is_link = ~is_memorised & (recurrences <= most_recurrences)
        joined = _joined_units(units, inputs, is_link)
        if np.bincount(joined).max() <= largest_block:
            break
        most_recurrences //= 2
    block_of_input = joined.max() + 1 + inputs
    codes = np.where(is_link | is_memorised, joined, block_of_input)
    # To learn how often a common row of logits is right is simply to calibrate it.
    return Blocks(dense_codes(codes), is_memorised & (outputs.features is not None))


def unsort_folds(folds: np.ndarray) -> np.ndarray:
    """The indices that put results back in the order of the rows, after they were joined one fold after another."""
    return np.argsort(np.argsort(folds, kind="stable"))


def assign_folds(outputs: ClassifierOutputs, blocks: np.ndarray, folds: int) -> np.ndarray:
    """A fold for each row. Each class's blocks are cut into stretches of about equal length, in the order given."""
    blocks = dense_codes(blocks)
    first_rows = np.unique(blocks, return_index=True)[1]
    strata = class_strata(outputs.labels[first_rows])
    # Dealing blocks out in turn gives each fold its share of each stratum. Sorted, the shares are stretches.
    order = np.argsort(strata, kind="stable")
    dealt = np.arange(len(order)) % folds
    fold_of_block = np.empty(len(order), int)
    fold_of_block[order] = dealt[np.lexsort((dealt, strata[order]))]
    return fold_of_block[blocks]


def folds_along_possible_date(rows: CalibrationSet, blocks: np.ndarray) -> np.ndarray:
    """As `assign_folds`, but in the order that the rows came in, if they were sorted by what could be a date.

    Such rows were mixed, as the column may be a real feature. That would reward trees for learning what held for a few
    days, which smooth models cannot. If it is a real feature, these folds only make the trees more cautious.
    """
    clean = rows.clean
    assert clean.features is not None
    dates = [column for column in rows.sort_columns if could_be_a_date(clean.features[:, column])]
    if not dates:
        return assign_folds(clean, blocks, FOLDS)
    order = np.argsort(clean.features[:, dates[0]], kind="stable")
    return assign_folds(clean.take(order), blocks[order], FOLDS)[np.argsort(order)]
