"""From a file, a DataFrame or a mapping of arrays, to checked rows in a known class order."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.errors import InputError, TooFewRows
from adats_jax.files.meaning.class_order import file_labels, with_classes_in_order
from adats_jax.files.meaning.one_score import read_one_score, with_one_score
from adats_jax.files.meaning.other_columns import refuse_prediction_as_label, refuse_ranked_scores
from adats_jax.files.opening import describe, lone_score_table, open_outputs
from adats_jax.files.roles import Names, find_one
from adats_jax.files.sampling import numbering_rows, read_sample
from adats_jax.files.source import EXTRA_ROLES, Arrays, OutputsFile, naming
from adats_jax.inputs.arrays import Values, is_text_array
from adats_jax.inputs.checks import Labelled, check_labelled, check_labelled_like
from adats_jax.inputs.labels import numbers_from_text
from adats_jax.inputs.meaning.positive import named_positive
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows, arrange_like
from adats_jax.inputs.schema import PREDICTED, SCORE_ROLES, Schema
from adats_jax.inputs.top_logprobs import with_columns
from adats_jax.limits import IGNORE_LABEL
from adats_jax.names import listing
from adats_jax.runtime.progress import with_progress


class Frame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Data = str | os.PathLike[str] | Frame | Sequence[Mapping[str, Any]] | Mapping[str, Values]
_WORTH_ROLES = "groups", "sample_weight", "counts"  # They say how much the rows are worth.
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a command's files are read. Once there is a `schema`, all rows are brought into its form."""

    names: Names = Names()
    class_names: tuple[str, ...] | None = None
    ignore_label: Any = IGNORE_LABEL
    multilabel: bool = False
    trust_labels: bool = False
    schema: Schema | None = None
    sampling_seed: int | None = None  # With one, only a sample is kept of a large table of calibration rows.
    tell: Callable[[str], None] = _logger.info  # It gets the account of how each column of a table is read.

    def open(self, data: Data, may_lack_labels: bool = False, needs_scores: bool = True) -> OutputsFile:
        """No more of a file is read than it takes to tell what its columns are."""
        names = self.names
        if self.schema is not None:
            names = dataclasses.replace(names, remembered=self.schema.source_names)
        file = open_outputs(data, names, self.schema, self.multilabel, self.classes)
        # Rows that come after the calibration rows need not have groups or weights. Only scored rows need segments.
        needed = [*SCORE_ROLES, "features", "predicted", "ids", "periods", "propensity"]
        if not may_lack_labels:
            needed.append("labels")
        if self.schema is None:
            needed += [*_WORTH_ROLES]
        for role in filter(names.given, needed):
            # Top log-probabilities become logits, whichever flag names them.
            if (file.score_role if role in SCORE_ROLES else role) not in file.roles:
                raise InputError(f"{file.name} has no {names.given(role)!r} for the {role}; {file.holds}")
        with naming(file.name):
            if needs_scores and file.has_one_score and not self.multilabel:
                return with_one_score(file, self.schema)
            if names.probability_of is not None and file.score_role in file.roles:
                raise InputError("--probability-of is for one score a row, and not for one for each class or label")
        return file

    def knowing(self, schema: Schema) -> "Reader":
        known = schema.class_names
        if known is not None and self.class_names not in (None, known):
            raise InputError(
                f"the classes are {listing(known)}, in that order, and not {listing(self.class_names or ())}"
            )
        schema = dataclasses.replace(schema, class_names=known or self.class_names)
        return dataclasses.replace(self, multilabel=schema.multilabel, schema=schema)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes, from a flag or from the schema."""
        return self.class_names if self.schema is None else self.schema.class_names

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `check_labelled` that are the same for every file."""
        return {"ignore_label": self.ignore_label, "multilabel": self.multilabel, "trust_labels": self.trust_labels}

    def _roles_to_read(self, file: OutputsFile, roles: Sequence[str]) -> list[str]:
        """The scores, and those of the others that the file has."""
        file.require(file.score_role)
        held = file.held(file.score_role, *roles)
        file.warn_of_stand_ins(held)
        needs_predicted = self._has_one_score(file) and (file.is_confidence or not file.has_stated_reading)
        return held + file.held("predicted") if needs_predicted else held

    def _has_one_score(self, file: OutputsFile) -> bool:
        return file.has_one_score and not self.multilabel

    def _tell_account(self, file: OutputsFile, roles: Sequence[str], arrays: Arrays) -> None:
        how = ""
        if file.is_confidence:
            how = f"of each row's predicted class in {file.columns('predicted')[0]}"
        elif self._has_one_score(file):
            how = f"of class {(arrays.get('probability_of') or (arrays['class_names'] or '01')[-1])[:40]}"
        tell = self.tell if file.is_table else _logger.info
        tell(file.account([role for role in roles if role != "predicted"], how))

    def _ordered(self, arrays: Arrays, file: OutputsFile) -> Arrays:
        """What was read of a file, with its scores and labels in the order of the classes."""
        if not self.trust_labels:
            refuse_ranked_scores(file, arrays)
            refuse_prediction_as_label(file, arrays)
        arrays["labels"] = file_labels(arrays.get("labels"), file, self.ignore_label)
        if self._has_one_score(file):
            ignored = {str(self.ignore_label), str(file.names.missing_label), str(IGNORE_LABEL)}
            arrays |= read_one_score(file, arrays, self.schema, self.classes or file.class_names, ignored)
        else:
            arrays |= with_classes_in_order(arrays, file, self.classes, self.class_names is not None, self.ignore_label)
        arrays.pop("predicted", None)
        labels = arrays.pop("labels")
        if labels is not None:
            arrays["labels"] = numbers_from_text(labels, arrays["class_names"]) if is_text_array(labels) else labels

        # Names that only the columns gave go on as a DataFrame's would, since nobody has said how labels count them.
        names = arrays["class_names"]
        are_from_columns = self.schema is None and self.class_names is None and file.class_names is None
        if are_from_columns and len(names or ()) == 2 and not (file.has_one_score or self.multilabel):
            arrays |= {file.score_role: with_columns(arrays[file.score_role], names), "class_names": None}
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
        # The score may be a confidence, so it is read beside the predicted classes as in any table.
        names = Names(probability_of=self.names.probability_of)
        file = dataclasses.replace(self, names=names).open(table)
        return self._mapped_arrays(data) | self.file_arrays(file, labelled=False), file

    def _mapped_arrays(self, data: Mapping[str, Values]) -> Arrays:
        keys = list(data)
        arrays = {role: data[role] for role in _WORTH_ROLES if role in data}
        for role in (*self.names.score_roles, *EXTRA_ROLES):
            if found := find_one(keys, role, self.names):
                arrays[role] = data[keys[found[0].place]]
            elif self.names.given(role) and role in _WORTH_ROLES and self.schema is None:
                raise InputError(f"there is no {self.names.given(role)!r} for the {role}, among {listing(keys)}")
        if "logits" in arrays:
            arrays.pop("probabilities", None)
        return arrays | {"class_names": self.classes}

    def file_arrays(self, file: OutputsFile, labelled: bool = True, roles: Sequence[str] = EXTRA_ROLES) -> Arrays:
        file.require(file.score_role)
        if labelled:
            file.require("labels")
        held = self._roles_to_read(file, roles)
        if self.sampling_seed is not None and file.is_table:
            arrays = read_sample(file, held, self.ignore_label, self.sampling_seed)
        else:
            arrays = file.read(held)
        arrays = self._ordered(arrays, file)
        self._tell_account(file, held, arrays)
        return arrays

    def calibration_set(self, data: Data, augmented: Data | None = None, **overrides: Any) -> CalibrationSet:
        with naming(describe(data)):
            arrays, file = self._arrays_and_file(data)
            arrays |= {name: value for name, value in overrides.items() if value is not None}
            with numbering_rows(arrays.pop("row_numbers", None)):
                rows = self._remembering(check_calibration_set(**arrays, **self.options), file)
        if len(rows.clean) < rows.clean.rows_before_sampling:
            self.tell(f"It is large, so a random sample of {len(rows.clean):,} rows was kept, favouring rare classes.")
        if augmented is None:
            return rows
        reader = dataclasses.replace(self, names=dataclasses.replace(self.names, labels=None)).knowing(rows.schema)
        with naming(describe(augmented)):
            perturbed = reader.arrays(augmented, labelled=False)
            same_rows = np.shape(perturbed.get("labels", ())) == np.shape(arrays["labels"])
            if same_rows and not np.array_equal(perturbed["labels"], arrays["labels"]):
                raise InputError("its labels differ from the calibration rows'; augmented rows must match row for row")
            extra = {f"augmented_{role}": perturbed[role] for role in (*SCORE_ROLES, "features") if role in perturbed}
            return self._remembering(check_calibration_set(**arrays, **extra, **self.options), file)

    def _remembering(self, rows: CalibrationSet, file: OutputsFile | None) -> CalibrationSet:
        """A table's features are in the schema already, each by its own name."""
        flags = self.names if rows.schema.feature_names is None else dataclasses.replace(self.names, features=None)
        names = dict([*rows.schema.source_names, *flags.to_remember])
        if file is not None and file.is_confidence:
            names["probability_of"] = PREDICTED
        if file is not None and self._has_one_score(file):
            may_mislead = file.has_stated_reading or "predicted" in file.roles or file.suffixes(file.score_role)
            if may_mislead:  # The name alone would not tell a later file's reader what the fit made of it.
                names[file.score_role] = file.columns(file.score_role)[0]
        return dataclasses.replace(rows, schema=dataclasses.replace(rows.schema, source_names=tuple(names.items())))

    def rows(self, arrays: Arrays) -> UncheckedRows:
        assert self.schema is not None
        logits, probabilities, features = map(arrays.get, ("logits", "probabilities", "features"))
        return arrange_like(self.schema, logits, probabilities, features, probability_of=arrays.get("probability_of"))

    def labelled(self, arrays: Arrays, positive: Any = None) -> Labelled:
        """Rows whose labels are checked. They are in the form of the schema, if there is one."""
        if self.schema is None:
            return check_labelled(**arrays, **self.options, positive=positive)
        schema = dataclasses.replace(self.schema, class_names=self.classes or arrays["class_names"])
        if positive is not None:
            schema = dataclasses.replace(schema, positive=named_positive(positive, schema))
        per_row = {role: arrays.get(role) for role in (*_WORTH_ROLES, "by")}
        rows = self.rows(arrays)
        return check_labelled_like(schema, rows, arrays.get("labels"), self.ignore_label, self.trust_labels, **per_row)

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
            return Labelled(rows, self.schema, labels=np.full(len(rows), -1)).read()

    def outputs(self, data: Data) -> ClassifierOutputs:
        with naming(describe(data)):
            return self.labelled(self.arrays(data)).read()

    def stream(
        self, file: OutputsFile, *roles: str, keep: Sequence[str] = (), aligned: bool = False
    ) -> Iterator[tuple[UncheckedRows, Arrays]]:
        """A chunk at a time: its rows in the form of the schema, and all that was read of it."""
        done = 0
        with naming(file.name):
            held = self._roles_to_read(file, roles)
            for piece in with_progress(file.pieces(held, keep, aligned), f"Reading {file.name}"):
                arrays = self._ordered(piece, file)
                if not done:
                    self._tell_account(file, held, arrays)
                rows = dataclasses.replace(self.rows(arrays), first_row=done)
                yield rows, arrays
                done += rows.leading[0]
        if not done:
            raise TooFewRows("there are no rows")
