"""Folds for cross-validation. They keep together the rows that would give each other's labels away.

Rows that are near each other in a file are often related, by time, source or paraphrase. Random folds would reward a
model for remembering that, which is of no use on the rows that come next. So a fold is a stretch of the file.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.independence import dense_codes, input_codes, is_coarse, is_common
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import at_labels, log_softmax

FOLDS = 5  # As in scikit-learn.
MIN_BLOCKS = 2 * FOLDS  # With fewer, a fold would be a single block.
_PAIRS = 512  # This many pairs of rows are compared, to tell whether a file is sorted by score.
_MIN_PAIRS = 20  # The chance that this many pairs all rise, or all fall, in a shuffled file is two in a million.
_SORTED_SHARE = 0.95  # Drift moves scores too, but never so steadily.
_SORTED_COLUMNS = 32  # Nobody sorts by the score of one class among more.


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
    yes/no features, 95% sets then covered 88%. Without features, no model can recognise a row.
    """
    as_given = Blocks(units, is_memorised=np.zeros(len(units), bool))
    if outputs.features is None:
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
    return Blocks(dense_codes(codes), is_memorised)


def _sort_keys(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What people sort rows by: the confidence, the predicted class, the label's score, or one class's."""
    logs = np.maximum(log_softmax(logits.astype(np.float64)), -1e30)
    keys = [logs.max(axis=-1), logs.argmax(axis=-1), at_labels(logs, labels.clip(0)), logits.max(axis=-1)]
    each_class = [scores.reshape(len(logs), -1)[:, :_SORTED_COLUMNS] for scores in (logs, logits)]
    return np.column_stack([*keys, *each_class])


def _is_sorted_by_score(outputs: ClassifierOutputs, rows: np.ndarray, strata: np.ndarray) -> bool:
    """Whether the `rows` seem to be sorted by some score.

    Each row is paired with the row of its stratum that comes a fold's length later. In a sorted file, some score rises
    in nearly all of those pairs, or falls in nearly all.
    """
    order = np.argsort(strata, kind="stable")
    sizes = np.bincount(strata)
    fold_length = np.ceil(sizes / FOLDS).astype(int)[strata[order]]
    end_of_stratum = np.cumsum(sizes)[strata[order]]
    later = np.arange(len(order)) + fold_length
    earlier = np.flatnonzero(later < end_of_stratum)
    if len(earlier) < _MIN_PAIRS:
        return False
    pairs = max(4 * _MIN_PAIRS, min(_PAIRS, 2**20 // outputs.logits[0].size))
    earlier = earlier[:: max(1, len(earlier) // pairs)]
    first_rows = rows[order[earlier]]
    second_rows = rows[order[later[earlier]]]
    before = _sort_keys(outputs.logits[first_rows], outputs.labels[first_rows])
    after = _sort_keys(outputs.logits[second_rows], outputs.labels[second_rows])
    rises = (after > before).sum(axis=0)
    falls = (after < before).sum(axis=0)
    is_steady = np.maximum(rises, falls) > _SORTED_SHARE * (rises + falls)
    return bool((is_steady & (rises + falls >= _MIN_PAIRS)).any())


def _strata(labels: np.ndarray) -> np.ndarray:
    """Each row's stratum: its class, or in a multi-label task its first label.

    Classes that are too small to reach every fold share one stratum.
    """
    classes = labels.reshape(len(labels), -1)[:, 0] + 1
    return dense_codes(np.where(np.bincount(classes)[classes] < FOLDS, -1, classes))


def unsort_folds(folds: np.ndarray) -> np.ndarray:
    """The indices that put results back in the order of the rows, after they were joined one fold after another."""
    return np.argsort(np.argsort(folds, kind="stable"))


def assign_folds(outputs: ClassifierOutputs, blocks: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row. Each class's blocks are cut into stretches of about equal length, in the order given.

    A file that is sorted by score has lost the order in which its rows came, and a stretch of it would be a range of
    scores that the other folds never saw. Its blocks are shuffled first.
    """
    blocks = dense_codes(blocks)
    first_rows = np.unique(blocks, return_index=True)[1]
    strata = _strata(outputs.labels[first_rows])
    is_sorted = _is_sorted_by_score(outputs, first_rows, strata)
    places = rng.permutation(len(strata)) if is_sorted else np.arange(len(strata))
    # Dealing blocks out in turn gives each fold its share of each stratum. Sorted, the shares are stretches.
    order = np.lexsort((places, strata))
    dealt = np.arange(len(order)) % folds
    fold_of_block = np.empty(len(order), int)
    fold_of_block[order] = dealt[np.lexsort((dealt, strata[order]))]
    return fold_of_block[blocks]
