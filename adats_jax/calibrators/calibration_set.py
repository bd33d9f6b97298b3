"""The rows that a calibrator is fitted on. A fit asks more of them than an evaluation does."""

import dataclasses
from typing import Any

import numpy as np

from adats_jax.calibrators.privacy.anonymity import merge_rare_categories
from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_numbers
from adats_jax.inputs.checks import Labelled, check_labelled
from adats_jax.inputs.columns import Columns, is_frame
from adats_jax.inputs.dependence.independence import dense_codes, input_codes, row_hashes
from adats_jax.inputs.dependence.row_order import with_harmless_order
from adats_jax.inputs.per_row import given_weights, refuse_stacked_batches
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.rows import arrange_like

_LEAST_COUNT = 2  # If the mean weight is under this, it matters little whether the weights are counts.
_SHARED_INPUTS = 0.25  # With so many of its rows beside one of another label, a table has been grouped.


def _augmented_sets(array: Any, name: str, like: Any) -> list[Any]:
    if isinstance(array, list | tuple) and array and is_frame(array[0]):
        return list(array)
    if is_frame(array) or isinstance(array, Columns):
        return [array]
    array = as_numbers(array, name)
    shape = like.shape if hasattr(like, "shape") else as_numbers(like, name).shape
    if array.shape == tuple(shape):
        return [array]
    if array.shape[1:] == tuple(shape) and len(array):
        return list(array)
    raise InputError(f"{name} have shape {array.shape}, but must be {shape} or (copies, *{shape})")


def _check_augmented(
    labelled: Labelled, like: Any, like_features: Any, logits: Any, probabilities: Any, features: Any
) -> tuple[ClassifierOutputs, ...]:
    """The augmented rows. `like` and `like_features` are the clean rows' scores and features, as they were given."""
    if logits is None and probabilities is None:
        if features is not None:
            raise InputError("augmented_features need augmented_logits")
        return ()
    if logits is not None and probabilities is not None:
        raise InputError("give either augmented_logits or augmented_probabilities, and not both")
    if (features is None) != (like_features is None):
        raise InputError("give augmented_features exactly when features are given")
    as_logits = logits is not None
    name = "augmented_logits" if as_logits else "augmented_probabilities"
    scores = _augmented_sets(logits if as_logits else probabilities, name, like)
    extra = [None] * len(scores) if features is None else _augmented_sets(features, "augmented_features", like_features)
    if len(extra) != len(scores):
        raise InputError(f"there are {len(scores)} copies of the logits, but {len(extra)} of the features")
    copies = []
    for copy, copy_features in zip(scores, extra, strict=True):
        own_logits, own_probabilities = (copy, None) if as_logits else (None, copy)
        rows = arrange_like(labelled.schema, own_logits, own_probabilities, copy_features, "augmented_")
        if len(rows) != len(labelled.rows):
            raise InputError(f"{name} have {len(rows):,} rows, but must match the {len(labelled.rows):,} clean rows")
        copies.append(labelled._replace(rows=rows).read())
    return tuple(copies)


def _refuse_counts_as_weights(labelled: Labelled, outputs: ClassifierOutputs, sample_weight: Any) -> None:
    """Refuse whole weights on a table that has one row for each input and label, as GROUP BY leaves it.

    Only the ratios of weights matter, so 20,000 rows in 22 groups would be worth under 22.
    """
    weights = given_weights(labelled.rows.aligned(sample_weight, "sample_weight"), labelled.rows.leading)
    if weights is None or (weights % 1).any() or weights.mean() < _LEAST_COUNT or not np.ptp(weights):
        return
    inputs = input_codes(outputs)
    labels = dense_codes(row_hashes(outputs.labels.astype(np.float32))).astype(np.int64)
    is_grouped = len(np.unique(labels * len(outputs) + inputs)) == len(outputs)
    if is_grouped and np.mean(np.bincount(inputs)[inputs] > 1) > _SHARED_INPUTS:
        raise InputError(
            f"sample_weight seems to count rows: there is one row for each score and label, and their weights add up "
            f"to {weights.sum():,.0f}. As weights they would be worth {len(outputs):,} rows at most. Give them as "
            "counts= (--counts), or repeat each row so many times. If they are no counts, divide them by their sum"
        )


def check_calibration_set(
    logits: Any = None,
    labels: Any = None,
    features: Any = None,
    *,
    augmented_logits: Any = None,
    augmented_probabilities: Any = None,
    augmented_features: Any = None,
    sampling_weights: Any = None,
    **arguments: Any,
) -> CalibrationSet:
    """Check labelled rows and their augmented sets, and drop those that are ignored or have no weight.

    A sample of a table has `sampling_weights`, as in `ClassifierOutputs`. The other `arguments` are those of
    `check_labelled`.
    """
    sample_weight = arguments.get("sample_weight")
    if sampling_weights is not None:
        given = given_weights(sample_weight, sampling_weights.shape)
        arguments["sample_weight"] = sampling_weights if given is None else sampling_weights * given
    labelled = check_labelled(logits, labels, features, **arguments)
    if arguments.get("groups") is None:
        refuse_stacked_batches(labelled.rows.leading, labelled.rows.class_axis)
    clean = labelled.read()
    if sampling_weights is not None:
        clean = dataclasses.replace(clean, sampling_weights=sampling_weights[labelled.source(slice(None))])
    _refuse_counts_as_weights(labelled, clean, sample_weight)
    scores = arguments["probabilities"] if logits is None else logits
    augmented = _check_augmented(
        labelled, scores, features, augmented_logits, augmented_probabilities, augmented_features
    )
    return merge_rare_categories(with_harmless_order(CalibrationSet(clean, augmented, labelled.schema)))
