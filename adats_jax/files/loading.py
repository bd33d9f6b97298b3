"""From a file, a DataFrame or a mapping of arrays, to checked rows in a known class order."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from adats_jax.errors import InputError, TooFewRows
from adats_jax.files.class_order import with_classes_in_order
from adats_jax.files.lone_column import with_lone_column
from adats_jax.files.opening import describe, lone_score_table, open_outputs
from adats_jax.files.roles import Names, find_one
from adats_jax.files.source import EXTRA_ROLES, Arrays, OutputsFile, naming
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import Targets, check_calibration_set, check_targets, read_outputs
from adats_jax.inputs.names import listing
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows, arrange_like
from adats_jax.inputs.schema import PREDICTED, SCORE_ROLES, Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.runtime.progress import with_progress


class Frame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Data = str | os.PathLike[str] | Frame | Sequence[Mapping[str, Any]] | Mapping[str, Values]
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a command's files are read. Once there is a `schema`, all rows are brought into its form."""

    names: Names = Names()
    class_names: tuple[str, ...] | None = None
    ignore_label: Any = IGNORE_LABEL
    multilabel: bool = False
    schema: Schema | None = None
    tell: Callable[[str], None] = _logger.info  # It gets the account of how each column of a table is read.

    def open(self, data: Data, may_lack_labels: bool = False, needs_scores: bool = True) -> OutputsFile:
        """No more of a file is read than it takes to tell what its columns are."""
        names = self.names
        if self.schema is not None:
            names = dataclasses.replace(names, remembered=self.schema.source_names)
        file = open_outputs(data, names, self.schema, self.multilabel, self.class_names)
        # Rows that come after the calibration rows need not have groups or weights. Only scored rows need segments.
        needed = [*SCORE_ROLES, "features", "predicted", "ids", "periods", "propensity"]
        if not may_lack_labels:
            needed.append("labels")
        if self.schema is None:
            needed += ["groups", "sample_weight"]
        for role in filter(names.given, needed):
            # Top log-probabilities become logits, whichever flag names them.
            if (file.score_role if role in SCORE_ROLES else role) not in file.roles:
                raise InputError(f"{file.name} has no {names.given(role)!r} for the {role}; {file.holds}")
        with naming(file.name):
            if needs_scores and file.has_one_score and not self.multilabel:
                ignored = {str(self.ignore_label), str(names.missing_label), str(IGNORE_LABEL)}
                return with_lone_column(file, self.schema, self.class_names or file.class_names, ignored)
            if names.probability_of is not None and file.score_role in file.roles:
                raise InputError("--probability-of is for one score a row, and not for one for each class or label")
        return file

    def knowing(self, schema: Schema) -> "Reader":
        known = schema.class_names
        if known is not None and self.class_names not in (None, known):
            raise InputError(
                f"the classes are {listing(known)}, in that order, and not {listing(self.class_names or ())}"
            )
        names = known or self.class_names
        schema = dataclasses.replace(schema, class_names=names)
        return dataclasses.replace(self, class_names=names, multilabel=schema.multilabel, schema=schema)

    def _roles_to_read(self, file: OutputsFile, roles: Sequence[str]) -> list[str]:
        """The scores, and those of the others that the file has."""
        file.require(file.score_role)
        if file.lone is not None and file.lone.is_top_class_only:
            raise InputError(
                f"{file.name} has only the confidence of each row's predicted class, in "
                f"{file.columns(file.score_role)[0]}; that allows evaluate alone, with no calibrator and no --by. "
                "Save a probability for every class, as raw_score=True does in PyCaret"
            )
        held = file.held(file.score_role, *roles)
        tell = self.tell if file.is_table else _logger.info
        tell(file.account(held))
        needs_predicted = file.lone is not None and file.lone.reading == PREDICTED
        return [*held, "predicted"] if needs_predicted else held

    def _ordered(self, arrays: Arrays, file: OutputsFile) -> Arrays:
        arrays.update(with_classes_in_order(arrays, file, self.class_names, self.ignore_label))
        arrays.pop("predicted", None)
        return arrays

    def arrays(self, data: Data, labelled: bool = True) -> Arrays:
        """Keyword arguments for `check_calibration_set`."""
        return self._arrays_and_file(data, labelled)[0]

    def _arrays_and_file(self, data: Data, labelled: bool = True) -> tuple[Arrays, OutputsFile | None]:
        if not isinstance(data, Mapping):
            file = self.open(data, may_lack_labels=not labelled)
            return self.file_arrays(file, labelled), file
        table = None if self.multilabel else lone_score_table(data, self.names)
        if table is None:
            return self._mapped_arrays(data), None
        # The score may be a confidence, so it is weighed against the predicted classes as in any table.
        file = dataclasses.replace(self, names=Names()).open(table)
        return self._mapped_arrays(data) | self.file_arrays(file, labelled=False), file

    def _mapped_arrays(self, data: Mapping[str, Values]) -> Arrays:
        keys = list(data)
        arrays = {role: data[role] for role in ("groups", "sample_weight") if role in data}
        for role in (*self.names.score_roles, *EXTRA_ROLES):
            if found := find_one(keys, role, self.names):
                arrays[role] = data[keys[found[0].place]]
            elif self.names.given(role) and role in ("groups", "sample_weight") and self.schema is None:
                raise InputError(f"there is no {self.names.given(role)!r} for the {role}, among {listing(keys)}")
        if "logits" in arrays:
            arrays.pop("probabilities", None)
        return arrays | {"class_names": self.class_names}

    def file_arrays(self, file: OutputsFile, labelled: bool = True, roles: Sequence[str] = EXTRA_ROLES) -> Arrays:
        file.require(file.score_role)
        if labelled:
            file.require("labels")
        return self._ordered(file.read(self._roles_to_read(file, roles)), file)

    def calibration_set(self, data: Data, augmented: Data | None = None, **overrides: Any) -> CalibrationSet:
        options = {"ignore_label": self.ignore_label, "multilabel": self.multilabel}
        with naming(describe(data)):
            arrays, file = self._arrays_and_file(data)
            arrays |= overrides
            rows = self._remembering(check_calibration_set(**arrays, **options), file)
        if augmented is None:
            return rows
        reader = dataclasses.replace(self, names=dataclasses.replace(self.names, labels=None)).knowing(rows.schema)
        with naming(describe(augmented)):
            copies = reader.arrays(augmented, labelled=False)
            same_rows = np.shape(copies.get("labels", ())) == np.shape(arrays["labels"])
            if same_rows and not np.array_equal(copies["labels"], arrays["labels"]):
                raise InputError("its labels differ from the calibration rows'; augmented rows must match row for row")
            extra = {f"augmented_{role}": copies[role] for role in (*SCORE_ROLES, "features") if role in copies}
            return self._remembering(check_calibration_set(**arrays, **extra, **options), file)

    def _remembering(self, rows: CalibrationSet, file: OutputsFile | None) -> CalibrationSet:
        """A table's features are in the schema already, each by its own name."""
        flags = self.names if rows.schema.feature_names is None else dataclasses.replace(self.names, features=None)
        of_scores = file.lone.to_remember if file and file.lone else ()
        names = tuple(dict([*rows.schema.source_names, *flags.to_remember, *of_scores]).items())
        return dataclasses.replace(rows, schema=dataclasses.replace(rows.schema, source_names=names))

    def rows(self, arrays: Arrays) -> UncheckedRows:
        assert self.schema is not None
        return arrange_like(self.schema, arrays.get("logits"), arrays.get("probabilities"), arrays.get("features"))

    def labelled(self, arrays: Arrays) -> ClassifierOutputs:
        """Rows in the form of the schema."""
        assert self.schema is not None
        schema = dataclasses.replace(self.schema, class_names=self.class_names or arrays["class_names"])
        rows = self.rows(arrays)
        extras = map(arrays.get, ("groups", "sample_weight", "by"))
        targets = check_targets(rows, schema, arrays.get("labels"), self.ignore_label, *extras)
        return read_outputs(rows, targets, schema)

    def unlabelled(self, data: Data) -> ClassifierOutputs:
        """Rows in the form of the schema. Any labels, groups and weights that they have are not read."""
        assert self.schema is not None
        with naming(describe(data)):
            if isinstance(data, Mapping):
                arrays = self.arrays(data)
            else:
                arrays = self.file_arrays(self.open(data, may_lack_labels=True), labelled=False, roles=["features"])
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
        with naming(file.name):
            pieces = file.pieces(self._roles_to_read(file, roles), keep, aligned)
            for piece in with_progress(pieces, f"Reading {file.name}"):
                arrays = self._ordered(piece, file)
                rows = dataclasses.replace(self.rows(arrays), first_row=done)
                yield rows, arrays
                done += rows.leading[0]
        if not done:
            raise TooFewRows("there are no rows")
