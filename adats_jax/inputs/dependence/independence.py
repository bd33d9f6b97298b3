"""Which rows are independent. A unit is a group or a single row, together with its duplicates."""

import numpy as np

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.runtime.chunks import chunk_slices

_SCREENING_COLUMNS = 64  # Enough to tell nearly all different rows apart, without reading a wide row whole.
_SAMPLE_ROWS = 1024  # Enough to estimate, within a few percent, how often two rows agree in a column.
# An input in more rows than both of these is common, such as an empty record. Five yes/no features give 3% each.
_COMMON_SHARE = 0.02
_COMMON_ROWS = 20
_TIMES_THE_MEDIAN = 10  # Duplication repeats all rows about alike, so an input that recurs this much more is real.


def dense_codes(values: np.ndarray) -> np.ndarray:
    """A code for each distinct value: 0, 1, 2, ... in order of first appearance."""
    _, first_rows, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows)).astype(np.int32)[inverse]


def _random_words(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) * 2 + 1


def row_hashes(values: np.ndarray, dropped_bits: int = 0, rows: np.ndarray | None = None) -> np.ndarray:
    """A 64-bit hash of each row of float32 values, or of those in `rows`."""
    values = values.reshape(len(values), -1)
    count = len(values if rows is None else rows)
    factors = _random_words(values.shape[1])
    hashes = np.empty(count, np.uint64)
    for part in chunk_slices(count, values.shape[1]):
        chunk = values[part if rows is None else rows[part]] + np.float32(0)  # Adding 0 makes -0.0 into 0.0.
        hashes[part] = (chunk.view(np.uint32) >> dropped_bits).astype(np.uint64) @ factors
    return hashes


def input_codes(outputs: ClassifierOutputs) -> np.ndarray:
    """A code for each row, shared by rows with equal logits and features."""
    logits = outputs.logits.reshape(len(outputs), -1)
    screen = row_hashes(logits[:, :: max(1, logits.shape[1] // _SCREENING_COLUMNS)])
    ordered = np.sort(screen)
    suspects = np.flatnonzero(np.isin(screen, ordered[1:][ordered[1:] == ordered[:-1]]))
    if not len(suspects):
        return np.arange(len(outputs), dtype=np.int32)
    screen[suspects] = row_hashes(logits, rows=suspects)
    if outputs.features is not None:
        screen[suspects] += 3 * row_hashes(outputs.features, rows=suspects)
    return dense_codes(screen)


def is_coarse(outputs: ClassifierOutputs, inputs: np.ndarray) -> bool:
    """Whether the features, or else the logits, take so few values that some rows would be equal by chance.

    Two rows are equal by chance if they happen to agree in every column. Yes/no features and rounded scores do.
    """
    values = outputs.logits.reshape(len(outputs), -1) if outputs.features is None else outputs.features
    distinct = np.random.default_rng(0).permutation(np.unique(inputs, return_index=True)[1])
    sample = values[distinct[:_SAMPLE_ROWS]]
    agreement = (sample == np.roll(sample, 1, axis=0)).mean(axis=0)
    agreement += (1 - agreement) / len(distinct)  # Both rows may have drawn the same one of the distinct inputs.
    return bool(len(outputs) ** 2 / 2 * np.prod(agreement) >= 1)


def is_common(codes: np.ndarray) -> np.ndarray:
    """For each row, whether its code fills so many rows that it will be frequent in new ones too."""
    return np.bincount(codes)[codes] > max(_COMMON_ROWS, _COMMON_SHARE * len(codes))


def _group_codes(row_codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A code for each group, shared by groups that hold the same rows in any order."""
    hashes = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(hashes, groups, _random_words(row_codes.max() + 1)[row_codes])
    return dense_codes(hashes)


def _duplicates_by_labels(
    outputs: ClassifierOutputs, inputs: np.ndarray, groups: np.ndarray, group_inputs: np.ndarray
) -> np.ndarray:
    """For each group, whether it and its equals are duplicates of one observation.

    Duplication repeats mistakes as often as right answers, with the same label each time. Chance seldom does: equal
    rows that are independent get their labels afresh. So the most that a mistake recurs bounds their number.
    """
    labels = dense_codes(row_hashes(outputs.labels.astype(np.float32))).astype(np.int64)
    labelled = _group_codes(dense_codes(labels * len(outputs) + inputs), groups)
    repeats = np.bincount(group_inputs)[group_inputs]
    labels_agree = np.bincount(labelled)[labelled] == repeats
    is_wrong = (outputs.logits.argmax(axis=-1) != outputs.labels) & (outputs.labels >= 0)
    has_mistake = np.bincount(groups, is_wrong.reshape(len(outputs), -1).any(axis=1)) > 0
    return labels_agree & (repeats <= repeats[labels_agree & has_mistake].max(initial=1))


def _duplicates_by_values(outputs: ClassifierOutputs, inputs: np.ndarray, group_inputs: np.ndarray) -> np.ndarray:
    """For each group, whether it is a duplicate, judged without labels.

    Equal groups are duplicates, unless the values are coarse or one input recurs far more often than the rest.
    """
    repeats = np.bincount(group_inputs)
    stands_out = is_common(group_inputs) & (repeats[group_inputs] > _TIMES_THE_MEDIAN * np.median(repeats))
    return ~stands_out & (not is_coarse(outputs, inputs))


def independent_units(outputs: ClassifierOutputs) -> np.ndarray:
    """A code from 0 for each row, shared by the rows of one group and by duplicates.

    Without groups, each row is a group of its own. Two groups are duplicates only if they are equal throughout.
    """
    groups = np.arange(len(outputs), dtype=np.int32) if outputs.groups is None else dense_codes(outputs.groups)
    inputs = input_codes(outputs)
    if inputs.max() + 1 == len(outputs):
        return groups
    group_inputs = _group_codes(inputs, groups)
    if outputs.labels.max() < 0:
        is_duplicate = _duplicates_by_values(outputs, inputs, group_inputs)
    else:
        is_duplicate = _duplicates_by_labels(outputs, inputs, groups, group_inputs)
    own_codes = len(group_inputs) + np.arange(len(group_inputs))  # Past every code in `group_inputs`.
    group_units = np.where(is_duplicate, group_inputs, own_codes)
    return dense_codes(group_units[groups])
