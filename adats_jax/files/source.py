"""An open source of classifier outputs, whose columns or arrays have their roles."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from adats_jax.errors import InputError, warn
from adats_jax.files.column_names import named, only
from adats_jax.files.roles import Names, Places
from adats_jax.inputs.schema import SCORE_ROLES
from adats_jax.limits import MAX_LOADED_BYTES
from adats_jax.names import listing

EXTRA_ROLES = ("labels", "features", "groups", "sample_weight", "counts", "by")
_TITLES = {"sample_weight": "weights", "by": "segments", "predicted": "predicted classes"}
_SHOWN_COLUMNS = 6
Arrays = dict[str, Any]  # By role. The columns that are carried over are under "kept", by name.


@contextlib.contextmanager
def naming(where: object) -> Iterator[None]:
    """Make sure that an error says which file it is about."""
    try:
        yield
    except InputError as error:
        if str(where) in str(error):
            raise
        error.args = (f"{where}: {error}",)
        raise


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputsFile:
    """Tables and arrays each give `pieces` and `read`."""

    name: str
    header: Sequence[str]
    roles: Places
    names: Names
    holds: str  # For messages.
    class_names: tuple[str, ...] | None = None  # If the file lists them.
    multilabel: bool = False
    has_class_order: bool = True  # Not if they were only sorted by name.
    has_one_score: bool = False  # For each row.
    is_confidence: bool = False  # Whether that one is of each row's predicted class.
    has_stated_reading: bool = False  # Whether a flag or a calibrator says what it is of.
    labels_are_indices: bool = False
    is_table: bool = False
    is_delimited: bool = False
    how: str = ""  # How the scores are read, where their columns' names do not say.

    def pieces(
        self, roles: Collection[str], keep: Sequence[str] = (), aligned: bool = False, is_glance: bool = False
    ) -> Iterator[Arrays]:
        """Of bounded size, and small for a glance. `aligned` refuses to skip an empty row."""
        raise NotImplementedError

    def read(self, roles: Collection[str]) -> Arrays:
        raise NotImplementedError

    def check_size(self, roles: Collection[str], limit: int = MAX_LOADED_BYTES) -> None:
        """Refuse from the file's header alone, before anything is allocated."""
        raise NotImplementedError

    @property
    def score_role(self) -> str:
        return "logits" if "logits" in self.roles else "probabilities"

    @property
    def are_scores_listed(self) -> bool:
        """Whether a flag lists the columns of scores one by one, which it does in the order of the classes."""
        given = self.names.recalling(self.header).given(self.score_role)
        return self.are_scores_in_class_order or ("," in (given or "") and given not in self.header)

    @property
    def are_scores_in_class_order(self) -> bool:
        """Whether they are the columns of the DataFrame that a calibrator was fitted on, which it lists in order."""
        return isinstance(self.names.recalling(self.header).given(self.score_role), tuple)

    @property
    def has_remembered_scores(self) -> bool:
        """Whether the scores are in the very columns that a calibrator was fitted on."""
        remembered = Names(remembered=self.names.remembered).recalling(self.columns(self.score_role))
        return remembered.given(self.score_role) is not None

    def columns(self, role: str) -> list[str]:
        return [self.header[match.place] for match in self.roles.get(role, ())]

    def suffixes(self, role: str) -> tuple[str, ...] | None:
        """The classes that the columns' names give, as cat and dog in prob_cat and prob_dog."""
        suffixes = tuple(match.suffix for match in self.roles.get(role, ()))
        return suffixes if any(suffixes) else None

    def held(self, *roles: str) -> list[str]:
        return [role for role in roles if role in self.roles]

    def kept(self, keep: Sequence[str]) -> dict[str, int]:
        places = {name: only(self.header, named(self.header, name), f"{name!r} to keep") for name in keep}
        if missing := [name for name, found in places.items() if not found]:
            raise InputError(f"there is no {missing[0]!r} to keep, among {listing(self.header)}")
        return {self.header[place]: place for (place,) in places.values()}

    def require(self, role: str) -> None:
        if role not in self.roles:
            wanted = SCORE_ROLES if role in SCORE_ROLES else (role,)
            flags = " or ".join(f"--{one}" for one in wanted)
            raise InputError(
                f"{self.name} has no {' or '.join(wanted)} under a usual name; {self.holds}. Name them with {flags}"
            )

    def warn_of_stand_ins(self, roles: Sequence[str]) -> None:
        """Warn of columns that are read in place of a calibrator's own."""
        for remembered, name in self.names.unflagged:
            role = self.score_role if remembered in SCORE_ROLES else remembered
            if role in roles and not self.names.recalling(self.header).given(remembered):
                missing = listing([name] if isinstance(name, str) else name)
                found = listing(self.columns(role))
                warn(f"{self.name} lacks the calibrator's {missing}, so the {role} are read from {found}")

    def account(self, roles: Sequence[str], how: str = "") -> str:
        """How each column is read. `how` adds to what the file itself knows of its scores."""
        how = how or self.how
        parts = []
        for role in roles:
            columns = self.columns(role)
            shown = listing(columns)
            if len(columns) > _SHOWN_COLUMNS:
                shown = f"{len(columns):,} columns, {listing(columns[:1])} to {listing(columns[-1:])}"
            detail = f", {how}" if how and role == self.score_role else ""
            parts.append(f"{_TITLES.get(role, role)} from {shown}{detail}")
        return f"Read {self.name}: {'; '.join(parts)}."
