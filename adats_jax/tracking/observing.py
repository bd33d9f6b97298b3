"""Taking in rows as they are served: each once, with a sample of its period for the tests of drift."""

from typing import Any

import numpy as np

from adats_jax.calibrators.tracking import Frozen
from adats_jax.errors import InputError
from adats_jax.inputs.ids import Ids
from adats_jax.monitoring.batch import MIN_ROWS
from adats_jax.tracking.store import Arrays, Store

_SAME_ROW = 0.02  # Running a classifier again, or saving its scores as text, moves a probability by less than this.
_SAMPLE_ROWS, _SAMPLE_VALUES = 1000, 2**22  # As many rows as `monitor` advises, in 16 MiB at most.


def _refuse_other_rows(ids: Ids, rows: np.ndarray, logs: np.ndarray, earlier_logs: np.ndarray) -> None:
    gaps = np.abs(np.exp(logs, dtype=np.float32) - np.exp(earlier_logs, dtype=np.float32)).max(axis=1)
    if (differs := gaps > _SAME_ROW).any():
        raise InputError(
            f"the id {ids.texts[rows[np.argmax(differs)]]!r} already belongs to a row with other scores. Each row "
            "needs an id of its own, in all periods; nothing was recorded"
        )


def unseen_rows(store: Store, ids: Ids, frozen_logs: np.ndarray) -> np.ndarray:
    """For each row, whether it is new. A row that comes again under its id is passed over, and another is refused."""
    is_new, found = np.ones(len(frozen_logs), bool), store.find(ids.texts)
    for batch in np.unique(found[:, 1]).tolist():
        rows, _, positions = found[found[:, 1] == batch].T
        _refuse_other_rows(ids, rows, frozen_logs[rows], store.batch(batch).arrays["frozen_logs"][positions])
        is_new[rows] = False
    if len(set(ids.texts)) < len(ids.texts):
        seen: dict[str, int] = {}
        first = np.array([seen.setdefault(text, row) for row, text in enumerate(ids.texts)])
        repeats = np.flatnonzero(first != np.arange(len(first)))
        _refuse_other_rows(ids, repeats, frozen_logs[repeats], frozen_logs[first[repeats]])
        is_new[repeats] = False
    return is_new


def sample_size(values_in_a_row: int) -> int:
    return max(MIN_ROWS, min(_SAMPLE_ROWS, _SAMPLE_VALUES // values_in_a_row))


def add_to_sample(store: Store, period: int, rows: Arrays, size: int) -> None:
    """The sample is the `size` rows of the period with the lowest random `keys`."""
    if (earlier := store.get("samples", period)) is not None:
        if len(earlier["keys"]) >= size and rows["keys"].min() > earlier["keys"].max():
            return
        rows = {name: np.concatenate([earlier[name], rows[name]]) for name in rows.keys() & earlier.keys()}
    chosen = np.argsort(rows["keys"])[:size]
    store.put("samples", period, {name: values[chosen] for name, values in rows.items()})


def drift_of(store: Store, frozen: Frozen, period: int) -> dict[str, Any] | None:
    """From the period's sample, unless an earlier one was larger. None if there were too few rows."""
    earlier, sample = store.finding(period, "drift"), store.get("samples", period)
    if sample is None or len(sample["keys"]) < max(MIN_ROWS, earlier["rows"] + 1 if earlier else 0):
        return earlier
    found = frozen.detect(sample["logits"], sample.get("features"))
    kind = "inputs" if found.features_broken else found.kind
    return {"rows": len(sample["keys"]), "kind": kind, "inputs": found.input_drift, "classes": found.class_drift}
