"""A table, as a source of classifier outputs: the columns of each role, as an array."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from adats_jax.errors import InputError
from adats_jax.files.column_names import Match, natural_order
from adats_jax.files.numbers import plainest
from adats_jax.files.roles import Names, find_scores, table_roles
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.files.tables.arrow_table import PieceRequest, SourceTable
from adats_jax.files.tables.cells import Cells, Conventions
from adats_jax.files.tables.delimited import Delimited
from adats_jax.files.tables.literals import parse_literal
from adats_jax.files.tables.named_scores import NamedScores, find_named_scores, holds_named_scores
from adats_jax.inputs.arrays import LISTS_OF_LABELS, refuse_many_bytes, refuse_many_columns
from adats_jax.inputs.columns import Columns, is_vector, join_columns
from adats_jax.inputs.per_row import MISSING_SEGMENT
from adats_jax.inputs.schema import Schema
from adats_jax.limits import IGNORE_LABEL, MAX_LOADED_BYTES, MAX_STORED_BYTES
from adats_jax.names import listing
from adats_jax.runtime.progress import with_progress

_PIECE_BYTES = 2**23  # Large enough that Arrow's work outweighs Python's for each piece.
_GLANCE_BYTES = 2**18
_NUMERIC_ROLES = ("logits", "probabilities", "features", "sample_weight", "counts")
_MAX_OPTIONS = 1000  # More different labels are free text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSource(OutputsFile):
    table: SourceTable
    named: NamedScores | None
    is_category: dict[str, bool]  # What a calibrator knows of its features.

    def _labels(self, cells: Cells, places: list[int]) -> np.ndarray:
        """Text, unless they are one-hot or multi-label."""
        first = cells[places[0]]
        cell = parse_literal(first[0].as_py())
        # A class may be called [0, 5].
        is_list_as_text = isinstance(cell, list) and (self.multilabel or all(one in (0, 1) for one in cell))
        is_list = is_vector(first) or is_list_as_text
        if not (self.multilabel or is_list):
            return cells.names(places[0], self.names.missing_label, plainest)
        try:
            return cells.numbers(places)
        except InputError as error:
            raise InputError(f"{error}. {LISTS_OF_LABELS}" if is_list else str(error)) from error

    def _convert(self, cells: Cells, role: str) -> Any:
        places = [match.place for match in self.roles[role]]
        match role:
            case "logits" | "probabilities" if self.named is not None:
                return self.named.read(cells, self.class_names or ())
            case "features":
                return cells.features(places)
            case "labels":
                return self._labels(cells, places)
            case "predicted":
                return cells.names(places[0], str(IGNORE_LABEL), plainest)
            case "ids" if "binary" in str(cells[places[0]].type):
                return np.array(cells[places[0]].to_pylist(), object)
            case "ids" | "groups" | "periods":
                return cells.names(places[0])
            case "by":
                return cells.names(places[0], MISSING_SEGMENT)
            case "propensity":
                return cells.column(places[0])
        return cells.numbers(places)

    def _numbers(self, roles: Collection[str], kept: dict[str, int]) -> set[int]:
        """The columns that are wanted as numbers, and never as text."""
        numbers: set[int] = set()
        text = set(kept.values())
        for role in roles:
            for match in self.roles[role]:
                if role in _NUMERIC_ROLES and not self.is_category.get(self.header[match.place]):
                    numbers.add(match.place)
                else:
                    text.add(match.place)
        return numbers - text

    def check_size(self, roles: Collection[str], limit: int = MAX_LOADED_BYTES) -> None:
        names = [name for role in roles for name in self.columns(role)]
        refuse_many_bytes(self.table.declared_bytes(names), "the table", limit)

    def pieces(
        self, roles: Collection[str], keep: Sequence[str] = (), aligned: bool = False, is_glance: bool = False
    ) -> Iterator[Arrays]:
        if not is_glance:
            self.check_size(roles, MAX_STORED_BYTES)
        kept = self.kept(keep)
        places = list(dict.fromkeys([*(match.place for role in roles for match in self.roles[role]), *kept.values()]))
        positions = {place: position for position, place in enumerate(places)}
        conventions = Conventions(is_category=dict(self.is_category))
        first_row = 0
        size = _GLANCE_BYTES if is_glance else _PIECE_BYTES
        for piece in self.table.pieces(PieceRequest(places, size, self._numbers(roles, kept), aligned)):
            cells = Cells(self.table, piece, positions, conventions, first_row)
            carried = {name: cells[place] for name, place in kept.items()}
            yield {role: self._convert(cells, role) for role in roles} | {"kept": carried}
            first_row += len(piece.table)

    def read(self, roles: Collection[str]) -> Arrays:
        self.check_size(roles)
        pieces = []
        size = 0
        for piece in with_progress(self.pieces(roles), f"Reading {self.name}"):
            pieces.append(piece)
            size += sum(piece[role].nbytes for role in roles)
            refuse_many_bytes(size, "the table")
        return join_pieces(pieces, roles)


def join_pieces(pieces: list[Arrays], roles: Collection[str]) -> Arrays:
    """The pieces are emptied on the way, to save memory."""
    if not pieces:
        raise InputError("there are no rows below the header")
    pa.default_memory_pool().release_unused()  # Arrow would keep what it parsed into.
    return {role: _join([piece.pop(role) for piece in pieces], role) for role in roles}


def _join(pieces: list[Any], role: str) -> Any:
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise InputError(f"the vectors of the {role} differ in length")
    return join_columns(pieces) if isinstance(pieces[0], Columns) else np.concatenate(pieces)


def _first_cell(table: SourceTable, place: int) -> Any:
    piece = next(table.pieces(PieceRequest([place], _GLANCE_BYTES)), None)
    cell = piece and parse_literal(piece.table[0][0].as_py())
    return cell[0] if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], float) else cell


def _options(file: TableSource) -> tuple[str, ...]:
    """A language model lists any tokens, so only the labels can say which are answers."""
    labels = file.read(["labels"])["labels"] if "labels" in file.roles and not file.multilabel else np.empty(0)
    options = set(map(str, np.unique(labels).tolist())) - {str(file.names.missing_label), str(IGNORE_LABEL)}
    if not 2 <= len(options) <= _MAX_OPTIONS:
        raise InputError("it has top log-probabilities; give the options as --class-names A,B,C,D")
    return tuple(sorted(options, key=natural_order))


def from_table(
    name: str,
    table: SourceTable,
    names: Names,
    schema: Schema | None,
    multilabel: bool,
    classes: tuple[str, ...] | None,
) -> OutputsFile:
    refuse_many_columns(len(table.header))
    flags = names.recalling(table.header)
    first_cell = functools.cache(functools.partial(_first_cell, table))
    scores = find_scores(table.header, flags, functools.partial(holds_named_scores, table.header, first_cell))
    places = [match.place for found in scores.values() for match in found]
    named = find_named_scores(table.header, first_cell, places[0]) if len(places) == 1 else None
    if named is not None:
        role = "logits" if named.is_top_few else next(iter(scores))
        scores = {role: [Match(place, "") for place in named.places]}
    known = zip(schema.feature_names or (), schema.categories, strict=True) if schema else ()
    file = TableSource(
        name=name,
        header=table.header,
        roles=table_roles(table.header, scores, flags, schema, multilabel),
        names=names,
        holds=f"its columns are: {listing(table.header)}",
        is_table=True,
        is_delimited=isinstance(table, Delimited),
        has_one_score=len(places) == 1 and not isinstance(first_cell(places[0]), list | dict),
        table=table,
        named=named,
        is_category={feature: categories is not None for feature, categories in known},
        multilabel=multilabel,
    )
    if named is None:
        return file
    if classes is None and schema is not None:  # A calibrator without names has the classes 0, 1, ...
        classes = tuple(map(str, range(schema.num_classes)))
    are_sorted = classes is None and not named.is_top_few
    are_guessed = classes is None and named.is_top_few
    classes = classes or named.first_classes or _options(file)
    kind = "as top log-probabilities of the options" if named.is_top_few else "by the classes that each row names:"
    return dataclasses.replace(
        file,
        named=named._replace(are_options_guessed=are_guessed),
        class_names=classes,
        has_class_order=not are_sorted,
        how=f"{kind} {listing(classes)}",
    )
