"""From a file, or a mapping of arrays, to checked rows in a known class order."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.opening import Arrays, OutputsFile, naming, open_outputs
from adats_jax.files.roles import Names, find_one, folded, listing
from adats_jax.limits import IGNORE_LABEL
from adats_jax.outputs.checks import Rows, arrange, check_calibration_set
from adats_jax.outputs.labels import check_class_names
from adats_jax.outputs.record import CalibrationSet, ClassifierOutputs

Data = str | os.PathLike[str] | Mapping[str, Any]
_ROLES = ("logits", "probabilities", "labels", "features")
_logger = logging.getLogger(__name__)


def _text_labels(labels: np.ndarray, class_names: tuple[str, ...] | None) -> np.ndarray:
    """Text labels in the spelling of the class names, or as numbers when that is what they are."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    spellings = {folded(name): name for name in class_names or ()}
    if len(spellings) == len(class_names or ()) and any(folded(text) in spellings for text in distinct):
        return np.array([spellings.get(folded(text), text) for text in distinct])[inverse]
    if not set(distinct) & set(class_names or ()):
        with contextlib.suppress(ValueError):
            numbers = [{"false": "0", "true": "1"}.get(text.casefold(), text) for text in distinct]
            return np.array(numbers, np.float64)[inverse]
    return labels


def _column_order(found: tuple[str, ...] | None, wanted: tuple[str, ...] | None) -> list[int] | None:
    """How to reorder columns that name their classes, if they are not in the wanted order."""
    if found is None or wanted is None or found == wanted:
        return None
    fold = (lambda name: name) if set(found) == set(wanted) else folded
    positions = {fold(name): index for index, name in enumerate(found)}
    if len(found) != len(wanted) or set(positions) != set(map(fold, wanted)):
        raise InputError(f"its classes are {listing(found)}, but {listing(wanted)} were expected")
    return [positions[fold(name)] for name in wanted]


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a command's files are read. `class_names` is the order that all of them are brought into."""

    names: Names = Names()
    class_names: tuple[str, ...] | None = None
    ignore_label: Any = IGNORE_LABEL

    def open(self, path: str | os.PathLike[str]) -> OutputsFile:
        return open_outputs(path, self.names)

    def knowing(self, class_names: tuple[str, ...] | None) -> "Reader":
        if class_names is not None and self.class_names not in (None, class_names):
            raise InputError(
                f"the classes are {listing(class_names)}, in that order, and not {listing(self.class_names)}"
            )
        return dataclasses.replace(self, class_names=class_names or self.class_names)

    def rows(self, arrays: Arrays, file: OutputsFile, first_row: int = 0) -> Rows:
        rows = arrange(arrays.get("logits"), arrays.get("probabilities"), arrays.get("features"))
        order = _column_order(file.class_names, self.class_names)
        return dataclasses.replace(
            rows, scores=rows.scores if order is None else rows.scores[:, order], first_row=first_row
        )

    def arrays(self, data: Data, labelled: bool = True, features: bool = True) -> Arrays:
        """Keyword arguments for `check_calibration_set`."""
        if isinstance(data, Mapping):
            keys = list(data)
            found = {role: find_one(keys, role, self.names) for role in (*self.names.score_roles, *_ROLES[2:])}
            arrays = {role: data[keys[index]] for role, index in found.items() if index is not None}
            if "logits" in arrays:
                arrays.pop("probabilities", None)
            return arrays | {"class_names": self.class_names}
        if not isinstance(data, str | os.PathLike):
            raise InputError(f"give a path, or a mapping with logits, labels and features, not {type(data).__name__}")
        file = self.open(data)
        file.require(file.score_role, *["labels"] * labelled)
        arrays = file.read(file.score_role, "labels", *["features"] * features)
        _logger.info("Read %s: %s.", data, ", ".join(f"{role} {array.shape}" for role, array in arrays.items()))
        class_names, order = self.class_names or file.class_names, _column_order(file.class_names, self.class_names)
        if file.labels_are_indices:  # Its classes may be named by other numbers.
            arrays["labels"] = np.array(file.class_names)[arrays["labels"]]
        if "labels" in arrays and arrays["labels"].dtype.kind == "U":
            arrays["labels"] = _text_labels(arrays["labels"], class_names)
        if order is not None:
            if "labels" in arrays and arrays["labels"].dtype.kind not in "US":
                raise InputError("its classes are in another order than expected, so its numbered labels are ambiguous")
            arrays[file.score_role] = arrays[file.score_role][..., order]
        return arrays | {"class_names": class_names}

    def calibration_set(self, data: Data, augmented: Data | None = None, features: bool = True) -> CalibrationSet:
        with naming(describe(data)):
            arrays = self.arrays(data, features=features)
            if augmented is not None:
                reader = dataclasses.replace(self, names=dataclasses.replace(self.names, labels=None))
                with naming(describe(augmented)):
                    copies = reader.knowing(arrays["class_names"]).arrays(augmented, labelled=False)
                same_rows = np.shape(copies.get("labels", ())) == np.shape(arrays["labels"])
                if same_rows and not np.array_equal(copies["labels"], arrays["labels"]):
                    raise InputError(
                        f"the labels of {describe(augmented)} differ; augmented rows must match row for row"
                    )
                arrays |= {f"augmented_{role}": copies[role] for role in _ROLES if role in copies and role != "labels"}
            return check_calibration_set(**arrays, ignore_label=self.ignore_label)

    def outputs(self, data: Data, features: bool = True) -> ClassifierOutputs:
        return self.calibration_set(data, features=features).clean


def make_reader(names: Names, class_names: Any, ignore_label: Any) -> Reader:
    return Reader(
        names, None if class_names is None else check_class_names(class_names, len(class_names)), ignore_label
    )


def describe(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "arrays"


def _folded_labels(labels: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(labels, return_inverse=True)
    return np.array([folded(text) for text in distinct])[inverse]


def read_predictions(file: OutputsFile, ignore_label: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's confidence and whether it was right, from true_label, pred_label and confidence columns."""
    arrays = file.read("labels", "predicted", "confidence")
    kept = arrays["labels"] != str(ignore_label)
    confidence = arrays["confidence"][:, 0]
    outside = (confidence < 0) | (confidence > 1 + 1e-6)
    if outside.any():
        row = np.argmax(outside)
        raise InputError(
            f"{file.path}: row {row} has the confidence {confidence[row]}; it must be from 0 to 1, or end in %"
        )
    true, predicted = (_folded_labels(arrays[role][kept]) for role in ("labels", "predicted"))
    if not set(np.unique(true)) & set(np.unique(predicted)) and len(true) > 20 or not len(true):
        raise InputError(
            f"{file.path}: the true and the predicted labels have no value in common; write both the same way"
        )
    return confidence[kept], true == predicted
