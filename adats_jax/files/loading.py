"""From a file, a DataFrame or a mapping of arrays, to checked rows in a known class order."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from adats_jax.errors import InputError, TooFewRows
from adats_jax.files.opening import describe, open_outputs
from adats_jax.files.roles import Names, find_one
from adats_jax.files.source import EXTRA_ROLES, Arrays, OutputsFile, naming
from adats_jax.inputs.arrays import Values, is_text_array, text_array
from adats_jax.inputs.checks import Targets, check_calibration_set, check_targets, read_outputs
from adats_jax.inputs.classes import class_order, is_first_class, settle_names
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.groups import check_weights
from adats_jax.inputs.labels import distinct_labels, numbers_from_text
from adats_jax.inputs.names import folded, listing, mismatch, positions
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows, arrange_like
from adats_jax.inputs.schema import Schema
from adats_jax.limits import IGNORE_LABEL


class Frame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Data = str | os.PathLike[str] | Frame | Mapping[str, Values]
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a command's files are read. Once there is a `schema`, all rows are brought into its form."""

    names: Names = Names()
    class_names: tuple[str, ...] | None = None
    ignore_label: Any = IGNORE_LABEL
    multilabel: bool = False
    schema: Schema | None = None

    def open(self, data: Data, may_lack_labels: bool = False) -> OutputsFile:
        if not isinstance(data, str | os.PathLike) and not is_frame(data):
            kind = type(data).__name__
            raise InputError(f"give a path, a DataFrame, or a mapping with logits, labels and features, not {kind}")
        return open_outputs(data, self.names, self.schema, self.multilabel, self.class_names, may_lack_labels)

    def knowing(self, schema: Schema) -> "Reader":
        known = schema.class_names
        if known is not None and self.class_names not in (None, known):
            raise InputError(
                f"the classes are {listing(known)}, in that order, and not {listing(self.class_names or ())}"
            )
        names = known or self.class_names
        schema = dataclasses.replace(schema, class_names=names)
        return dataclasses.replace(self, class_names=names, multilabel=schema.multilabel, schema=schema)

    def _in_class_order(self, arrays: Arrays, file: OutputsFile) -> tuple[Arrays, tuple[str, ...] | None]:
        """Also gives the class names, if there are any."""
        arrays, role, names = dict(arrays), file.score_role, self.class_names
        found, labels = file.class_names or file.score_columns, arrays.get("labels")
        if file.labels_are_indices and labels is not None:  # Its classes may be named by other numbers.
            labels = text_array(file.class_names)[labels]
        if found is not None and len(found) == 1 and not self.multilabel:
            if is_first_class(found[0], names) and arrays[role].shape[1] == 1:
                other = 1 - arrays[role] if role == "probabilities" else np.zeros_like(arrays[role])
                arrays[role] = np.concatenate([arrays[role], other], axis=1)
        elif found is not None and names is None:
            is_plain = self.multilabel or found == tuple(map(str, range(len(found))))
            seen = set() if is_plain else distinct_labels(labels, len(arrays[role]), self.ignore_label)
            names = file.class_names or settle_names(found, seen)
        elif found is not None and names is not None:
            if len(found) != len(names) or (file.class_names and positions(found, names) is None):
                raise mismatch("classes", found, names)
            if (order := class_order(found, names)) is not None:
                arrays[role] = arrays[role][..., order]
                labels = self._follow_columns(labels, order, names, file)
        if labels is not None and file.label_columns is not None and (names or found):
            labels = labels[:, class_order(file.label_columns, names or found) or slice(None)]
        if labels is not None:
            arrays["labels"] = numbers_from_text(labels, names) if is_text_array(labels) else labels
        return arrays, names

    def _follow_columns(self, labels: Any, order: list[int], names: tuple[str, ...], file: OutputsFile) -> Any:
        """The labels of a file whose columns were reordered."""
        if labels is None or file.label_columns is not None:
            return labels
        if labels.shape[1:] == (len(order),):
            return labels[:, order]
        seen = distinct_labels(labels, labels.size, self.ignore_label)
        if seen and not any(positions(names, [label]) for label in seen):
            raise InputError("its classes are in another order than expected, so its numbered labels are ambiguous")
        return labels

    def arrays(self, data: Data, labelled: bool = True, features: bool = True) -> Arrays:
        """Keyword arguments for `check_calibration_set`."""
        if isinstance(data, Mapping):
            keys = list(data)
            found = {role: find_one(keys, role, self.names) for role in (*self.names.score_roles, *EXTRA_ROLES)}
            arrays = {role: data[keys[index]] for role, index in found.items() if index is not None}
            arrays = {role: data[role] for role in ("groups", "sample_weight") if role in data} | arrays
            for role in ("groups", "sample_weight") if self.schema is None else ():
                if self.names.given(role) is not None and found[role] is None:
                    raise InputError(f"there is no {self.names.given(role)!r} for the {role}, among {listing(keys)}")
            if "logits" in arrays:
                arrays.pop("probabilities", None)
            return arrays | {"class_names": self.class_names}
        return self.file_arrays(self.open(data, not labelled), labelled, features)

    def file_arrays(self, file: OutputsFile, labelled: bool = True, features: bool = True) -> Arrays:
        file.require(file.score_role, *["labels"] * labelled)
        arrays = file.read(file.score_role, *(role for role in EXTRA_ROLES if features or role != "features"))
        _logger.info("Read %s: %s.", file.name, ", ".join(f"{role} {array.shape}" for role, array in arrays.items()))
        arrays, names = self._in_class_order(arrays, file)
        return arrays | {"class_names": names}

    def calibration_set(self, data: Data, augmented: Data | None = None, **overrides: Any) -> CalibrationSet:
        with naming(describe(data)):
            arrays = self.arrays(data) | overrides
            options = {"ignore_label": self.ignore_label, "multilabel": self.multilabel}
            rows = self._remembering(check_calibration_set(**arrays, **options))
        if augmented is None:
            return rows
        reader = dataclasses.replace(self, names=dataclasses.replace(self.names, labels=None)).knowing(rows.schema)
        with naming(describe(augmented)):
            copies = reader.arrays(augmented, labelled=False)
            same_rows = np.shape(copies.get("labels", ())) == np.shape(arrays["labels"])
            if same_rows and not np.array_equal(copies["labels"], arrays["labels"]):
                raise InputError("its labels differ from the calibration rows'; augmented rows must match row for row")
            extra = {
                f"augmented_{role}": copies[role] for role in ("logits", "probabilities", "features") if role in copies
            }
            return self._remembering(check_calibration_set(**arrays, **extra, **options))

    def _remembering(self, rows: CalibrationSet) -> CalibrationSet:
        """A table's features are in the schema already, each by its own name."""
        flags = self.names if rows.schema.feature_names is None else dataclasses.replace(self.names, features=None)
        names = tuple((dict(rows.schema.source_names) | dict(flags.to_remember)).items())
        return dataclasses.replace(rows, schema=dataclasses.replace(rows.schema, source_names=names))

    def rows(self, arrays: Arrays) -> UncheckedRows:
        assert self.schema is not None
        return arrange_like(self.schema, arrays.get("logits"), arrays.get("probabilities"), arrays.get("features"))

    def labelled(self, arrays: Arrays) -> ClassifierOutputs:
        """Rows in the form of the schema."""
        assert self.schema is not None
        schema = dataclasses.replace(self.schema, class_names=self.class_names or arrays["class_names"])
        rows, extras = self.rows(arrays), map(arrays.get, ("groups", "sample_weight", "by"))
        targets = check_targets(rows, schema, arrays.get("labels"), self.ignore_label, *extras)
        return read_outputs(rows, targets, schema)

    def unlabelled(self, data: Data) -> ClassifierOutputs:
        """Rows in the form of the schema. Any labels, groups and weights that they have are not read."""
        assert self.schema is not None
        with naming(describe(data)):
            if isinstance(data, Mapping):
                arrays = self.arrays(data)
            else:
                (file := self.open(data, may_lack_labels=True)).require(file.score_role)
                arrays, _ = self._in_class_order(file.read(file.score_role, "features"), file)
            if not len(rows := self.rows(arrays)):
                raise TooFewRows("there are no rows")
            return read_outputs(rows, Targets(None, np.full(len(rows), -1), None, None), self.schema)

    def outputs(self, data: Data) -> ClassifierOutputs:
        if self.schema is None:
            return self.calibration_set(data).clean
        with naming(describe(data)):
            return self.labelled(self.arrays(data))

    def stream(
        self, file: OutputsFile, *roles: str, keep: Sequence[str] = (), aligned: bool = False
    ) -> Iterator[tuple[UncheckedRows, Arrays]]:
        """A chunk at a time: its rows in the form of the schema, and all that was read of it."""
        done = 0
        file.require(file.score_role)
        for chunk in file.chunks(file.score_role, *roles, keep=keep, aligned=aligned):
            arrays, names = self._in_class_order(chunk, file)
            rows = dataclasses.replace(self.rows(arrays), first_row=done)
            yield rows, arrays | {"class_names": names}
            done += rows.leading[0]
        if not done:
            raise TooFewRows("there are no rows")


def _folded_labels(labels: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(labels, return_inverse=True)
    return text_array([folded(text) for text in distinct.tolist()])[inverse]


def read_predictions(file: OutputsFile, ignore_label: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each row's confidence, whether it was right, and its weight, from true_label, pred_label and confidence."""
    arrays = file.read("labels", "predicted", "confidence", "sample_weight")
    kept = arrays["labels"] != str(ignore_label)
    confidence, weights = arrays["confidence"][:, 0], check_weights(arrays.get("sample_weight"), kept.shape)
    kept &= weights is None or weights > 0
    outside = (confidence < 0) | (confidence > 1 + 1e-6)
    if outside.any():
        row = np.argmax(outside)
        raise InputError(
            f"{file.name}: row {row} has the confidence {confidence[row]}; it must be from 0 to 1, or end in %"
        )
    if (is_missing := kept & (arrays["predicted"] == str(ignore_label))).any():
        raise InputError(f"{file.name}: row {np.argmax(is_missing)} has a true label, but no predicted one")
    true, predicted = (_folded_labels(arrays[role][kept]) for role in ("labels", "predicted"))
    if not set(np.unique(true)) & set(np.unique(predicted)) and len(true) > 20 or not len(true):
        raise InputError(
            f"{file.name}: the true and the predicted labels have no value in common; write both the same way"
        )
    return confidence[kept], true == predicted, None if weights is None else weights[kept]
