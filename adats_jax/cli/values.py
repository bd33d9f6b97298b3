"""Flags whose values are lists or tables."""

import json
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError

_MAX_COSTS_BYTES = 2**24  # Room for a table of 1,000 classes and actions.


def parse_class_shares(text: str | None) -> Any:
    if text is None or text == "same":
        return text
    try:
        return [float(share) for share in text.split(",")]
    except ValueError:
        raise InputError(f"--class-shares is {text!r}, but must be 'same' or shares such as 0.7,0.3") from None


def _by_name(rows: list[tuple[str, Any]]) -> dict[str, Any]:
    names = {name for name, _ in rows if name != ""}
    if len(names) < len(rows):
        raise InputError("--costs must name each class once, or name none")
    return dict(rows)


def _cost_rows(text: str) -> Any:
    rows = [row.rpartition("=") for row in text.strip(" ;").split(";")]
    names = [name.strip() for name, _, _ in rows]
    costs = [list(map(float, cells.split(","))) for _, _, cells in rows]
    return _by_name(list(zip(names, costs, strict=True))) if any(names) else costs


def parse_costs(text: str | None) -> Any:
    """Parse a table of costs: rows such as 0,1;20,0 or ok=0,1;fraud=20,0, or JSON, or the name of a JSON file."""
    if text is None:
        return None
    try:
        if not text.lower().endswith(".json"):
            is_json = text.lstrip().startswith(("[", "{"))
            return json.loads(text, object_pairs_hook=_by_name) if is_json else _cost_rows(text)
        if Path(text).stat().st_size > _MAX_COSTS_BYTES:
            raise InputError(f"{text} is past the limit of {_MAX_COSTS_BYTES // 2**20} MiB for costs")
        return json.loads(Path(text).read_bytes(), object_pairs_hook=_by_name)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"--costs is {text[:80]!r}, which is not valid JSON: {error}") from None
    except (ValueError, RecursionError):
        raise InputError(
            f"--costs is {text[:80]!r}, but must have a row for each true class and a cost for each action, as "
            "'0,1;20,0', 'ok=0,1;fraud=20,0' or '[[0, 1], [20, 0]]' does, or name a .json file that holds them"
        ) from None
