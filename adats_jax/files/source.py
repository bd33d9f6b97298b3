"""An open source of classifier outputs, whatever its kind."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from adats_jax.errors import InputError, warn
from adats_jax.files.roles import Names, find_one
from adats_jax.inputs.names import listing
from adats_jax.runtime.progress import with_progress

EXTRA_ROLES = ("labels", "features", "groups", "sample_weight", "by")
TRACKING_ROLES = ("ids", "periods", "propensity")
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


@dataclasses.dataclass(frozen=True)
class OutputsFile:
    name: str
    roles: frozenset[str]
    holds: str
    _chunks: Callable[[Collection[str], Sequence[str], bool], Iterator[Arrays]]
    _read: Callable[[Collection[str]], Arrays]
    class_names: tuple[str, ...] | None = None  # If the file lists them.
    score_columns: tuple[str, ...] | None = None  # In a table, what follows the prefix in each column's name.
    label_columns: tuple[str, ...] | None = None  # The same, for a multi-label task.
    labels_are_indices: bool = False
    is_delimited: bool = False
    cautions: dict[str, str] = dataclasses.field(default_factory=dict)  # By role, for when that is read.

    @property
    def score_role(self) -> str:
        return "logits" if "logits" in self.roles else "probabilities"

    @property
    def is_predictions(self) -> bool:
        """Whether it has only each row's label, predicted label and confidence."""
        return self.score_role not in self.roles and self.roles >= {"labels", "predicted", "confidence"}

    def require(self, *roles: str) -> None:
        for role in roles:
            if role not in self.roles:
                if role == self.score_role and "confidence" in self.roles and not self.is_predictions:
                    raise InputError(
                        f"{self.name} has neither a logit or probability for each class, nor all of true_label, "
                        f"pred_label and confidence; {self.holds}. Name them with --logits, --probabilities or --labels"
                    )
                wanted = "logits or probabilities" if role == self.score_role else role
                flags = "--logits or --probabilities" if role == self.score_role else f"--{role}"
                raise InputError(
                    f"{self.name} has no {wanted} under a usual name; {self.holds}. Name them with {flags}"
                )

    def _to_read(self, roles: Sequence[str]) -> list[str]:
        for caution in filter(None, map(self.cautions.get, roles)):
            warn(f"{self.name} {caution}")
        return [role for role in roles if role in self.roles]

    def chunks(self, *roles: str, keep: Sequence[str] = (), aligned: bool = False) -> Iterator[Arrays]:
        """Pieces of bounded size, without the roles that the file lacks. `aligned` refuses to skip an empty row."""
        with naming(self.name):
            pieces = self._chunks(self._to_read(roles), keep, aligned)
            yield from with_progress(pieces, f"Reading {self.name}")

    def read(self, *roles: str) -> Arrays:
        with naming(self.name):
            return self._read(self._to_read(roles))


def kept_columns(available: Sequence[str], keep: Sequence[str]) -> dict[str, int]:
    places = {name: find_one(available, "labels", Names(labels=name)) for name in keep}
    for name in (name for name, place in places.items() if place is None):
        raise InputError(f"there is no {name!r} to keep, among {listing(available)}")
    return {available[place]: place for place in places.values() if place is not None}
