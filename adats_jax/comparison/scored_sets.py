"""The rows that a comparison scores: test sets, others' predictions, and rows of no known class."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adats_jax.comparison.options import Options
from adats_jax.drift.monitoring.batch import Batch, BatchSampler
from adats_jax.errors import InputError, warn
from adats_jax.evaluation.predictions import UNCALIBRATED, Prediction, predict_all
from adats_jax.files.loading import Data, Reader
from adats_jax.files.opening import describe
from adats_jax.files.source import Arrays, naming
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.dependence.independence import row_hashes
from adats_jax.inputs.per_row import refuse_stacked_batches
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs

_WORTH_SAYING = 0.01  # A smaller share of the test rows moves no score by as much as its own noise.
_LEAST_LOST_ACCURACY = 0.05  # With rare positives, a good classifier's accuracy is itself near chance.


def shared_rows(calibration: ClassifierOutputs, test: ClassifierOutputs) -> int:
    """How many test rows are also calibration rows; or 0 if they are too few to matter, or could be chance."""

    def fingerprints(outputs: ClassifierOutputs) -> np.ndarray:
        # Dropping the last bits lets a row match its duplicate in a file of another type.
        parts = [outputs.logits - outputs.logits.max(axis=-1, keepdims=True), outputs.labels]
        if outputs.features is not None and calibration.features is not None and test.features is not None:
            parts.append(outputs.features[:, :64])
        values = np.concatenate([part.reshape(len(outputs), -1) for part in parts], axis=1, dtype=np.float32)
        dropped_bits = 12 if values.shape[1] > 8 else 2
        return row_hashes(values, dropped_bits)

    known = fingerprints(calibration)
    tested = fingerprints(test)
    if np.array_equal(np.sort(known), np.sort(tested)):
        return len(test)
    matches = int(np.isin(tested, known).sum())
    counts = np.unique(known, return_counts=True)[1]
    # A new row matches by chance as often as a calibration row matches another.
    chance = counts[counts > 1].sum() / len(known)
    noise = np.sqrt(chance * (1 - chance) * (1 / len(known) + 1 / len(tested)))
    return matches if matches / len(test) > chance + max(_WORTH_SAYING, 4 * noise) else 0


class Tests(NamedTuple):
    labelled: dict[str, ClassifierOutputs]
    unlabelled: dict[str, Batch]
    given: dict[str, Prediction]  # The user's own `predictions`, for the first labelled set.
    unknown: ClassifierOutputs | None  # The rows of `ood`.
    cautions: list[str]


def _test_names(tests: Sequence[Data]) -> list[str]:
    """The shortest names that tell the sets apart."""
    if all(isinstance(test, str | os.PathLike) for test in tests):
        paths = [describe(test) for test in tests]
        for names in ([Path(path).name for path in paths], paths):
            if len(set(names)) == len(names) and all(names):
                return names
    return ["test"] if len(tests) == 1 else [f"test {number}" for number in range(1, len(tests) + 1)]


def _require_features(name: str, outputs: ClassifierOutputs, rows: CalibrationSet) -> ClassifierOutputs:
    if rows.clean.features is not None and outputs.features is None:
        raise InputError(f"{name} has no features, but the calibration rows have {rows.clean.feature_width}")
    return outputs


def _given(
    reader: Reader, test: Arrays, predictions: Mapping[str, Values], taken: Collection[str]
) -> dict[str, Prediction]:
    """Read the user's predictions, each in place of the test set's own scores, so that the same rows are left out."""
    given = {}
    for name, probabilities in predictions.items():
        if not isinstance(name, str) or not name or name in taken:
            raise InputError(f"each of predictions needs a name that no method has, and {name!r} is not one")
        with naming(f"predictions[{name!r}]"):
            theirs = {"logits": None, "probabilities": probabilities, "features": None, "probability_of": None}
            outputs = reader.labelled(test | theirs).read()
        given[name] = predict_all({}, outputs)[UNCALIBRATED]
    return given


def _misplaced(given: Mapping[str, Prediction], outputs: ClassifierOutputs) -> list[str]:
    """A caution for predictions that are nearer to chance than to the classifier, as rows out of order would be."""
    cautions = []
    known = outputs.labels >= 0
    labels = outputs.labels[known]
    accuracy = np.mean(outputs.logits.argmax(axis=-1)[known] == labels)
    chance = np.square(np.bincount(labels) / labels.size).sum()
    for name, prediction in given.items():
        theirs = np.mean(prediction.probabilities.argmax(axis=-1)[known] == labels)
        if theirs < min((accuracy + chance) / 2, accuracy - _LEAST_LOST_ACCURACY):
            cautions.append(
                f"The predictions {name!r} have an accuracy of {theirs:.0%}, and the classifier {accuracy:.0%}. "
                "Are their rows and classes in the same order?"
            )
    return cautions


def _unknown(reader: Reader, data: Data | None, rows: CalibrationSet) -> ClassifierOutputs | None:
    if data is None:
        return None
    if rows.schema.multilabel:
        raise InputError("ood is scored by a row's confidence, which a multi-label task does not have")
    return _require_features(describe(data), reader.unlabelled(data), rows)


def read_tests(
    reader: Reader,
    tests: Sequence[Data],
    rows: CalibrationSet,
    options: Options,
    methods: Collection[str],
    by: Values | None,
) -> Tests:
    """Read the test sets, and all that goes with them.

    `by` are the segments of the first labelled set, if they were given as values.
    """
    found = Tests(labelled={}, unlabelled={}, given={}, unknown=_unknown(reader, options.ood, rows), cautions=[])
    for name, test in zip(_test_names(tests), tests, strict=True):
        with naming(describe(test)):
            arrays = reader.arrays(test, labelled=rows.schema.multilabel)
            if arrays.get("labels") is None:
                sampler = BatchSampler(rows.schema)
                sampler.add(reader.rows(arrays), None, arrays.get("groups"), arrays.get("sample_weight"))
                found.unlabelled[name] = sampler.batch()
                continue
            has_segments = by is not None and not found.labelled
            labelled = reader.labelled(arrays | {"by": by} if has_segments else arrays)
            if arrays.get("groups") is None:
                refuse_stacked_batches(labelled.rows.leading, labelled.rows.class_axis)
            outputs = labelled.read()
        if not found.labelled:
            found.given.update(_given(reader, arrays, options.predictions or {}, [UNCALIBRATED, *methods]))
            found.cautions.extend(_misplaced(found.given, outputs))
        found.labelled[name] = _require_features(name, outputs, rows)
        shared = shared_rows(rows.clean, outputs)
        if shared:
            found.cautions.append(
                f"{shared:,} of the {len(outputs):,} rows of {name} are also calibration rows, so its scores are too "
                "good. Test on other rows, or give one file to cross-validate."
            )
            warn(found.cautions[-1])
    if options.predictions and not found.labelled:
        raise InputError("predictions are for the rows of the first labelled test set, and there is none")
    if by is not None and tests and not found.labelled:
        raise InputError("by is for the rows of the first labelled test set, and there is none")
    return found
