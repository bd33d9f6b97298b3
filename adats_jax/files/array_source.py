"""Named arrays, as a source of classifier outputs."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files.roles import Names, array_roles
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.files.stored import StoredArray
from adats_jax.inputs.meaning.classes import check_class_names
from adats_jax.limits import MAX_LOADED_BYTES
from adats_jax.names import listing

_CHUNK_VALUES = 2**22  # 16 MiB of float32 at a time.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArraySource(OutputsFile):
    arrays: dict[str, StoredArray]

    def check_size(self, roles: Collection[str], limit: int = MAX_LOADED_BYTES) -> None:
        for role in roles:
            self.arrays[self.columns(role)[0]].check(limit)

    def read(self, roles: Collection[str]) -> Arrays:
        self.check_size(roles)
        return {role: self.arrays[self.columns(role)[0]].read() for role in roles}

    def pieces(
        self, roles: Collection[str], keep: Sequence[str] = (), aligned: bool = False, is_glance: bool = False
    ) -> Iterator[Arrays]:
        kept = list(self.kept(keep))
        keys = [*(self.columns(role)[0] for role in roles), *kept]
        shapes = {key: self.arrays[key].shape for key in keys}
        if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
            raise InputError(f"these must have one entry for each row, but their shapes are {shapes}")
        values_in_a_row = sum(math.prod(shape[1:]) for shape in shapes.values())
        rows = min(2**16, max(1, _CHUNK_VALUES // max(1, values_in_a_row)))
        for pieces in zip(*(self.arrays[key].chunks(rows) for key in keys), strict=True):
            yield dict(zip(roles, pieces, strict=False), kept=dict(zip(kept, pieces[len(roles) :], strict=True)))


def from_arrays(name: str, arrays: dict[str, StoredArray], names: Names, **known: Any) -> OutputsFile:
    header = list(arrays)
    roles = array_roles(header, names.recalling(header))
    for match in roles.pop("class_names", ()):
        known["class_names"] = check_class_names(arrays[header[match.place]].read())
    holds = f"it holds: {listing([f'{key} {array.shape}' for key, array in arrays.items()])}"
    file = ArraySource(name=name, header=header, roles=roles, names=names, holds=holds, arrays=arrays, **known)
    shapes = [arrays[key].shape for key in file.columns(file.score_role)]
    return dataclasses.replace(file, has_one_score=any(shape and shape[1:] in ((), (1,)) for shape in shapes))
