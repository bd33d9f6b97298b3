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
_PAIRS = 512  # Of rows, compared to tell whether a file is sorted by score.
_MIN_PAIRS = 20  # This many all rise, or all fall, in two shuffled files in a million.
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
    most_recurrences = recurrences.max()
    largest_block = max(len(units) / MIN_BLOCKS, np.bincount(units).max())
    while True:
        is_link = ~is_memorised & (recurrences <= most_recurrences)
        joined = _joined_units(units, inputs, is_link)
        if np.bincount(joined).max() <= largest_block:
            break
        most_recurrences //= 2
    return Blocks(dense_codes(np.where(is_link | is_memorised, joined, joined.max() + 1 + inputs)), is_memorised)


def _sort_keys(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What people sort rows by: the confidence, the predicted class, the label's score, or one class's."""
    logs = np.maximum(log_softmax(logits.astype(np.float64)), -1e30)
    keys = [logs.max(axis=-1), logs.argmax(axis=-1), at_labels(logs, labels.clip(0)), logits.max(axis=-1)]
    each_class = [scores.reshape(len(logs), -1)[:, :_SORTED_COLUMNS] for scores in (logs, logits)]
    return np.column_stack([*keys, *each_class])


def _is_sorted_by_score(outputs: ClassifierOutputs, rows: np.ndarray, strata: np.ndarray) -> bool:
    """Whether some score nearly always rises, or falls, from one of `rows` to the row of its stratum a fold later."""
    order = np.argsort(strata, kind="stable")
    later = np.arange(len(order)) + np.ceil(np.bincount(strata) / FOLDS).astype(int)[strata[order]]
    earlier = np.flatnonzero(later < np.cumsum(np.bincount(strata))[strata[order]])
    if len(earlier) < _MIN_PAIRS:
        return False
    pairs = max(4 * _MIN_PAIRS, min(_PAIRS, 2**20 // outputs.logits[0].size))
    earlier = earlier[:: max(1, len(earlier) // pairs)]
    before, after = (
        _sort_keys(outputs.logits[side], outputs.labels[side])
        for side in (rows[order[earlier]], rows[order[later[earlier]]])
    )
    rises = (after > before).sum(axis=0)
    falls = (after < before).sum(axis=0)
    is_steady = np.maximum(rises, falls) > _SORTED_SHARE * (rises + falls)
    return bool((is_steady & (rises + falls >= _MIN_PAIRS)).any())


def _strata(labels: np.ndarray) -> np.ndarray:
    """The class, or in a multi-label task the first label. Classes too small to reach every fold go together."""
    classes = labels.reshape(len(labels), -1)[:, 0] + 1
    return dense_codes(np.where(np.bincount(classes)[classes] < FOLDS, -1, classes))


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
