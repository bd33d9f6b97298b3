"""Named arrays, as a source of classifier outputs."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.roles import Names, find_one
from adats_jax.files.source import EXTRA_ROLES, TRACKING_ROLES, Arrays, OutputsFile, kept_columns
from adats_jax.inputs.classes import check_class_names
from adats_jax.inputs.names import listing

_CHUNK_VALUES = 2**22  # 16 MiB of float32 at a time.


def from_arrays(name: str, arrays: dict[str, stored.StoredArray], names: Names, class_names: Any) -> OutputsFile:
    names = names.recalling(list(arrays))
    found = {
        role: find_one(list(arrays), role, names)
        for role in (*names.score_roles, *EXTRA_ROLES, *TRACKING_ROLES, "class_names")
    }
    chosen = {role: list(arrays.values())[index] for role, index in found.items() if index is not None}
    if "class_names" in chosen:
        class_names = check_class_names(chosen.pop("class_names").read())

    def read(roles: Collection[str]) -> Arrays:
        for role in roles:
            chosen[role].check(stored.MAX_LOADED_BYTES)
        return {role: chosen[role].read() for role in roles}

    def chunks(roles: Collection[str], keep: Sequence[str], aligned: bool) -> Iterator[Arrays]:
        kept = list(kept_columns(list(arrays), keep))
        sources = [*(chosen[role] for role in roles), *(arrays[key] for key in kept)]
        if len({source.shape[:1] for source in sources}) > 1 or not all(source.shape for source in sources):
            shapes = {key: source.shape for key, source in zip([*roles, *kept], sources, strict=True)}
            raise InputError(f"these must have one entry for each row, but their shapes are {shapes}")
        rows = max(1, _CHUNK_VALUES // max(1, sum(math.prod(source.shape[1:]) for source in sources)))
        for pieces in zip(*(source.chunks(min(rows, 2**16)) for source in sources), strict=True):
            yield dict(zip(roles, pieces, strict=False), kept=dict(zip(kept, pieces[len(roles) :], strict=True)))

    holds = f"it holds: {listing([f'{key} {array.shape}' for key, array in arrays.items()])}"
    return OutputsFile(name, frozenset(chosen), holds, chunks, read, class_names)
