"""From a store of an earlier version to one of today's. No other code knows of the earlier versions."""

import json
import time
from typing import Any

import numpy as np

from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.storage.period_rows import flagged
from adats_jax.drift.tracking.storage.store import Store, optional, pack, unpack
from adats_jax.limits import DEFAULT_RECALL

_FORMER_DEFAULT_EXPIRY = 48  # It was stored as if it had been given.
# Labels were said to contradict the fit beyond this many standard errors, plus this allowance for the fit's own error.
_FORMER_STANDARD_ERRORS = 3.3
_FORMER_FIT_ERROR = 0.02


def _summary(old: dict[str, Any]) -> dict[str, Any]:
    """An old period's summary in today's form. Its rows may be gone, so its labels are taken for a random sample."""
    new = dict(old)
    variance = new.pop("residual_variance")
    if variance is not None:
        error = (variance + old["outcome_variance"] / old["represented"]) ** 0.5
        new["is_contradicted"] = abs(old["residual"]) > _FORMER_STANDARD_ERRORS * error + _FORMER_FIT_ERROR
        plain = 1 / old["labelled"] - 1 / old["rows"]
        new["noise"] = max(plain, 4 * variance)
        new["coverage_noise"] = new["noise"]
    for segment in new.get("segments", {}).values():
        segment["summary"] = _summary(segment["summary"])
    return new


def _migrate_batches(store: Store, names: list[str]) -> None:
    """Give each batch the names of its own segments. Before, one table held the `names` for all batches."""
    for batch in store.column("SELECT batch FROM batches"):
        arrays = unpack(store.value("SELECT arrays FROM batches WHERE batch = ?", batch))
        codes = optional(arrays, "segments")
        used = np.unique(codes[codes >= 0])
        if len(used):
            arrays["segments"] = np.where(codes < 0, -1, np.searchsorted(used, codes)).astype(np.int32)
        own = json.dumps([names[code] for code in used])
        store.run("UPDATE batches SET arrays = ?, segments = ? WHERE batch = ?", pack(arrays), own, batch)


def _migrate_learning(store: Store) -> None:
    """Add what flags need. They were not tracked, so their offsets are 0 and their past thresholds are unknown."""
    classes = store.serving(store.newest_serving())["coefficients"].shape[-1]
    for number in store.column("SELECT serving FROM servings"):
        arrays = store.serving(number)
        del arrays["set_thresholds"], arrays["accept_thresholds"]
        arrays["offsets"] = np.append(arrays.pop("offset"), np.zeros(classes))
        arrays["flag_thresholds"] = np.full(classes, np.nan, np.float32)
        store.run("UPDATE servings SET arrays = ? WHERE serving = ?", pack(arrays), number)
    for period in store.periods_in("checkpoints"):
        arrays = store.get("checkpoints", period) or {}
        arrays["offsets"] = np.append(arrays.pop("offset"), np.zeros(classes))
        store.put("checkpoints", period, arrays)
    for period in store.periods_in("answers"):
        arrays = store.get("answers", period) or {}
        store.put("answers", period, arrays | {"groups": optional(arrays, "groups")})


def _to_version_3(store: Store, version: int) -> None:
    names = [] if version == 1 else store.column("SELECT name FROM segments ORDER BY segment")
    for change in (
        "DROP TABLE IF EXISTS segments",
        "ALTER TABLE settings ADD COLUMN recall REAL",
        "ALTER TABLE periods ADD COLUMN recorded TEXT",
        "ALTER TABLE batches ADD COLUMN segments TEXT",
        "ALTER TABLE batches RENAME COLUMN ids_are_numbers TO id_kind",
        """CREATE TABLE arrivals (period INTEGER, moment INTEGER, label INTEGER, count INTEGER NOT NULL,
            PRIMARY KEY (period, moment, label)) WITHOUT ROWID""",
        "CREATE TABLE settling (period, by_scores, by_absence, lacking, design_effect, waiting)",
        f"UPDATE settings SET recall = {DEFAULT_RECALL}",
        f"UPDATE settings SET expire_after = 0 WHERE expire_after = {_FORMER_DEFAULT_EXPIRY}",
        f"UPDATE periods SET recorded = {time.time()}",
    ):
        store.run(change)
    for period, summary, _ in store.findings():
        store.set_finding(period, "summary", summary and _summary(summary))
    _migrate_batches(store, names)
    _migrate_learning(store)
    store.run(
        """INSERT INTO arrivals SELECT period, ?, label, count(*) FROM labels JOIN batches USING (batch)
        GROUP BY period, label""",
        store.moment(),
    )


def _to_version_4(store: Store) -> None:
    """Its one calibrator becomes model 0."""
    store.run("ALTER TABLE settings RENAME TO old_settings")
    store.run("ALTER TABLE settling RENAME TO old_settling")
    store.run("ALTER TABLE periods ADD COLUMN model INTEGER NOT NULL DEFAULT 0")
    store.run("ALTER TABLE labels ADD COLUMN serving INTEGER")
    store.create_missing_tables()
    store.add_model(store.value("SELECT calibrator FROM old_settings"), first_serving=0)
    commonest_label = """SELECT label FROM arrivals WHERE arrivals.period = old_settling.period
        GROUP BY label ORDER BY sum(count) DESC LIMIT 1"""
    for change in (
        "INSERT INTO settings SELECT coverage, recall, nullif(expire_after, 0), NULL, has_dates FROM old_settings",
        f"""INSERT INTO settling SELECT period, by_scores, lacking, by_absence, ({commonest_label}), design_effect,
            waiting, 1 FROM old_settling""",
        "DROP TABLE old_settings",
        "DROP TABLE old_settling",
    ):
        store.run(change)
    # When each label came is not known, so all count as having come with their period's first.
    for period, moment in store.run("SELECT period, min(moment) FROM arrivals GROUP BY period"):
        next_serving = store.value("SELECT min(serving) FROM batches WHERE batch > ?", moment) or store.newest_serving()
        for batch in store.batches_of(period):
            serving = max(next_serving - 1, store.value("SELECT serving FROM batches WHERE batch = ?", batch))
            store.run("UPDATE labels SET serving = ? WHERE batch = ?", serving, batch)
            store.count_arrivals(batch, moment, tables=["mistakes"])


def migrate(store: Store, version: int) -> None:
    """Upgrade the tables in place. Call it inside `writing`, then `add_binary_figures`, and publish a calibrator."""
    if version < 3:
        _to_version_3(store, version)
    _to_version_4(store)


def add_binary_figures(store: Store, replay: Replay) -> None:
    """Work out which kept rows were flagged, and their periods' figures for two classes. Expired ones have none."""
    frozen = replay.model.frozen
    if frozen.schema.num_classes != 2:
        return
    for serving in store.servings_with_rows():
        threshold = frozen.flag_threshold(store.serving(serving)["flag_thresholds"], replay.targets.recall)
        if threshold is not None:  # Rounded as the stored probabilities are, so that a tie stays one.
            threshold = float(np.exp(np.float16(np.log(max(threshold, 1e-30))), dtype=np.float32))
        for batch in store.batches_served_by(serving):
            arrays = store.batch(batch).arrays
            probabilities = np.exp(arrays["served_logs"], dtype=np.float32)
            store.replace_arrays(batch, arrays | flagged(probabilities, frozen.schema.positive_column, threshold))
    for period in store.kept_periods():
        if summary := store.finding(period, "summary"):
            fresh = replay.summary(period)
            for name in summary.get("segments", {}).keys() & fresh.get("segments", {}).keys():
                summary["segments"][name]["summary"]["binary"] = fresh["segments"][name]["summary"]["binary"]
            store.set_finding(period, "summary", summary | {"binary": fresh["binary"]})
