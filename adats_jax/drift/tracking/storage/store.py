"""The tracker's tables, which docs/formats.md describes.

A model is a classifier's fitted calibrator. A serving is one calibrator that the tracker published for a model, and a
batch is some rows of one period that one serving answered. A checkpoint is what the newest model had learnt after a
period. A finding is a JSON value about a period.
"""

import contextlib
import datetime
import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from adats_jax.drift.tracking.storage.database import Database
from adats_jax.errors import InputError, check_version
from adats_jax.inputs.ids import IdKind, Ids
from adats_jax.inputs.periods import Period

VERSION = 4
_APPLICATION_ID = int.from_bytes(b"AdaT")
_TABLES = {
    "settings": """(coverage REAL NOT NULL, recall REAL NOT NULL, expire_after INTEGER, settles_after INTEGER,
        has_dates INTEGER)""",
    "models": """(model INTEGER PRIMARY KEY, first_serving INTEGER NOT NULL, digest TEXT NOT NULL,
        calibrator BLOB NOT NULL)""",
    "servings": "(serving INTEGER PRIMARY KEY, account TEXT NOT NULL, arrays BLOB NOT NULL)",
    "thresholds": "(serving INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "periods": """(period INTEGER PRIMARY KEY, is_expired INTEGER NOT NULL DEFAULT 0, cutoff TEXT, summary TEXT,
        drift TEXT, recorded TEXT, model INTEGER NOT NULL DEFAULT 0)""",
    "samples": "(period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "checkpoints": "(period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "answers": "(period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "batches": """(batch INTEGER PRIMARY KEY AUTOINCREMENT, period INTEGER NOT NULL, serving INTEGER NOT NULL,
        rows INTEGER NOT NULL, id_kind INTEGER NOT NULL, ids TEXT NOT NULL, arrays BLOB NOT NULL, segments TEXT)""",
    "rows": "(id TEXT PRIMARY KEY, batch INTEGER NOT NULL, position INTEGER NOT NULL) WITHOUT ROWID",
    "labels": """(batch INTEGER, position INTEGER, label INTEGER NOT NULL, propensity REAL, serving INTEGER,
        PRIMARY KEY (batch, position)) WITHOUT ROWID""",
    "arrivals": """(period INTEGER, moment INTEGER, label INTEGER, count INTEGER NOT NULL,
        PRIMARY KEY (period, moment, label)) WITHOUT ROWID""",
    "mistakes": """(period INTEGER, moment INTEGER, is_mistake INTEGER, count INTEGER NOT NULL,
        PRIMARY KEY (period, moment, is_mistake)) WITHOUT ROWID""",
    "settling": """(period INTEGER PRIMARY KEY, by_scores REAL NOT NULL, lacking INTEGER NOT NULL,
        by_default REAL NOT NULL, default_label INTEGER NOT NULL, design_effect REAL NOT NULL, waiting TEXT,
        trusts_asked INTEGER)""",
}
_INDEXES = (
    "kept_periods ON periods (period) WHERE NOT is_expired",
    "batches_by_period ON batches (period)",
    "batches_by_serving ON batches (serving)",
)
_COUNTED = {"arrivals": "label", "mistakes": "is_mistake"}  # The tables that count labels as they come, and by what.
_REWRITTEN_BYTES = 2**25  # For each period that expires, on average. So its cost does not grow with the store.
_JOIN_BELOW_ROWS = 256  # A smaller batch takes in the next, so that rows observed one by one are not read one by one.

Arrays = dict[str, np.ndarray]


def pack(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


unpack = safetensors.numpy.load


def optional(rows: Arrays, name: str) -> np.ndarray:
    """Each row's code in `segments` or `groups`; -1 for rows that were observed without one."""
    return rows.get(name, np.full(len(next(iter(rows.values()))), -1, np.int32))


def joined(first: Arrays, second: Arrays) -> Arrays:
    """The rows of both, with the arrays that both have. Segments and groups are kept even if only one has them."""
    shared = first.keys() & second.keys()
    optional_names = {"segments", "groups"} & (first.keys() | second.keys())
    names = shared | optional_names
    return {name: np.concatenate([optional(first, name), optional(second, name)]) for name in names}


class Targets(NamedTuple):
    coverage: float
    recall: float


class Timing(NamedTuple):
    """After how many newer periods a period's rows are deleted, and its labels are final. None if nobody said."""

    expire_after: int | None = None
    settles_after: int | None = None


def check_timing(timing: Timing) -> Timing:
    expire_after, settles_after = timing
    if expire_after is not None and settles_after is not None and expire_after <= settles_after:
        raise InputError(
            f"rows would expire after {expire_after} periods, before their labels are final after {settles_after}; "
            "make expire_after larger than settles_after"
        )
    return timing


class StoredBatch(NamedTuple):
    """Rows of one period that one calibrator served."""

    number: int
    serving: int
    arrays: Arrays
    segment_names: list[str]  # A row's segment is its place in this list, which may repeat a name.
    labels: np.ndarray  # -1 where there is none.
    propensity: np.ndarray  # NaN where none was given.


class Suspicion(NamedTuple):
    """The evidence that a period's labels cannot be trusted yet. The two kinds are log-likelihood ratios."""

    by_scores: float  # For a row's chance of a label depending on its class.
    lacking: int  # The class that is then labelled least.
    by_default: float  # For the labels being a default, given to rows until they prove otherwise.
    default_label: int  # That default: a class, or -1 for each row's prediction.
    design_effect: float


class Waiting(NamedTuple):
    reason: str  # What the period waits for, in words.
    trusts_asked: bool  # Whether the labels that `to_label` asked for count meanwhile.


class Store(Database):
    """The queries on a tracker's database. Call all of them inside `reading` or `writing`.

    Periods are whole numbers here; a date is its ordinal. Servings tell the time: a batch has the one that answered it,
    and a label the one that was current when it came.
    """

    _horizon = math.inf

    @contextlib.contextmanager
    def as_before(self, serving: int) -> Iterator[None]:
        """Meanwhile, hide the rows and the labels that came after this serving was published."""
        self._horizon = serving
        try:
            yield
        finally:
            self._horizon = math.inf

    def create_missing_tables(self) -> None:
        for name, columns in _TABLES.items():
            self.run(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
        for index in _INDEXES:
            self.run(f"CREATE INDEX IF NOT EXISTS {index}")
        self.run(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.run(f"PRAGMA user_version = {VERSION}")

    def create(self, calibrator: bytes, targets: Targets) -> None:
        self.create_missing_tables()
        self.run("INSERT INTO settings (coverage, recall) VALUES (?, ?)", *targets)
        self.add_model(calibrator, first_serving=0)

    def version(self) -> int | None:
        """The version of the store's layout. None if the database is empty, as after a start that was killed."""
        if not self.value("SELECT count(*) FROM sqlite_master"):
            return None
        if self.value("PRAGMA application_id") != _APPLICATION_ID:
            raise InputError(f"{self.name} is a database, but not a tracker's store")
        version = self.value("PRAGMA user_version")
        check_version(version, VERSION, self.name)
        return version

    def targets(self) -> Targets:
        return Targets(*self.run("SELECT coverage, recall FROM settings")[0])

    def timing(self) -> Timing:
        return Timing(*self.run("SELECT expire_after, settles_after FROM settings")[0])

    def set_timing(self, timing: Timing) -> None:
        self.run("UPDATE settings SET expire_after = ?, settles_after = ?", *timing)

    def add_model(self, calibrator: bytes, first_serving: int) -> None:
        digest = hashlib.sha256(calibrator).hexdigest()
        query = "INSERT INTO models SELECT coalesce(max(model) + 1, 0), ?, ?, ? FROM models"
        self.run(query, first_serving, digest, calibrator)

    def forget_learning(self) -> None:
        """Delete what was learnt for the newest model, all of which would be false for another."""
        self.run("DELETE FROM checkpoints")
        self.run("DELETE FROM answers")

    def newest_model(self) -> int:
        return self.value("SELECT max(model) FROM models")

    def first_serving(self) -> int:
        """Of the newest model. Rows with an earlier serving are of an earlier model."""
        return self.value("SELECT first_serving FROM models ORDER BY model DESC LIMIT 1")

    def digest(self, model: int) -> str:
        return self.value("SELECT digest FROM models WHERE model = ?", model)

    def calibrator(self, model: int) -> bytes:
        return self.value("SELECT calibrator FROM models WHERE model = ?", model)

    def model_of(self, period: int) -> int:
        """The last model that served any of the period's rows."""
        return self.value("SELECT model FROM periods WHERE period = ?", period)

    def period(self, number: int) -> Period:
        return datetime.date.fromordinal(number) if self.value("SELECT has_dates FROM settings") else number

    def number(self, period: Period) -> int:
        """The number under which a period is stored. The first period settles whether all are dates."""
        is_date = isinstance(period, datetime.date)
        self.run("UPDATE settings SET has_dates = ? WHERE NOT EXISTS (SELECT 1 FROM periods)", is_date)
        if self.value("SELECT has_dates FROM settings") != is_date:
            kind = "whole numbers" if is_date else "dates such as 2026-03-01"
            raise InputError(f"the period is {period}, but this tracker's periods are {kind}")
        return period.toordinal() if isinstance(period, datetime.date) else period

    def newest_serving(self) -> int:
        return self.value("SELECT max(serving) FROM servings")

    def serving(self, number: int) -> Arrays:
        return unpack(self.value("SELECT arrays FROM servings WHERE serving = ?", number))

    def newest_thresholds(self) -> tuple[str, Arrays]:
        """The newest serving's description in words, and its tables of thresholds."""
        account, arrays = self.run("SELECT account, thresholds.arrays FROM thresholds JOIN servings USING (serving)")[0]
        return account, unpack(arrays)

    def add_serving(self, account: str, arrays: Arrays, thresholds: Arrays) -> None:
        """Store a new serving. Earlier ones lose their thresholds, and go once no kept row can teach this model."""
        self.run("INSERT INTO servings VALUES (NULL, ?, ?)", account, pack(arrays))
        self.run("DELETE FROM thresholds")
        newest = self.newest_serving()
        self.run("INSERT INTO thresholds VALUES (?, ?)", newest, pack(thresholds))
        self.run("DELETE FROM servings WHERE serving < ? AND serving NOT IN (SELECT serving FROM batches)", newest)
        self.run("DELETE FROM servings WHERE serving < ?", self.first_serving())

    def replace_serving(self, number: int, arrays: Arrays) -> None:
        self.run("UPDATE servings SET arrays = ? WHERE serving = ?", pack(arrays), number)

    def servings_with_rows(self) -> list[int]:
        """Those of the newest model, in order."""
        query = "SELECT DISTINCT serving FROM batches WHERE serving >= ? ORDER BY serving"
        return self.column(query, self.first_serving())

    def batches_served_by(self, serving: int) -> list[int]:
        return self.column("SELECT batch FROM batches WHERE serving = ?", serving)

    def replace_arrays(self, batch: int, arrays: Arrays) -> None:
        self.run("UPDATE batches SET arrays = ? WHERE batch = ?", pack(arrays), batch)

    def kept_periods(self) -> list[int]:
        return self.column("SELECT period FROM periods WHERE NOT is_expired ORDER BY period")

    def last_expired(self) -> int | None:
        """The newest period that has expired. They expire in order, so it is the one before the first that is kept."""
        first_kept = "SELECT min(period) FROM periods WHERE NOT is_expired"
        return self.value(f"SELECT max(period) FROM periods WHERE period < coalesce(({first_kept}), period + 1)")

    def is_expired(self, period: int) -> bool | None:
        """None if there is no such period."""
        return self.value("SELECT is_expired FROM periods WHERE period = ?", period)

    def periods_between(self, earlier: int, later: int) -> int:
        """Time is counted in the periods that were observed, whatever their numbers."""
        return self.value("SELECT count(*) FROM periods WHERE period > ? AND period <= ?", earlier, later)

    def beginnings(self) -> dict[int, int]:
        """The moment when each kept period began. A moment is the number of a batch, since those only ever rise."""
        return dict(
            self.run("SELECT period, min(batch) FROM batches WHERE +serving < ? GROUP BY period", self._horizon)
        )

    def moment(self) -> int:
        """The moment that is recorded for labels which arrive now: the beginning of the period that began last."""
        return max(self.beginnings().values(), default=0)

    def findings(self) -> list[tuple[int, Any, Any]]:
        """Each period, with its summary and its drift. Either may be None."""
        found = self.run("SELECT period, summary, drift FROM periods ORDER BY period")
        return [
            (period, json.loads(summary or "null"), json.loads(drift or "null")) for period, summary, drift in found
        ]

    def finding(self, period: int, column: str) -> Any:
        """One stored fact about a period, or None. `column` is `summary`, `drift`, `cutoff` or `recorded`."""
        return json.loads(self.value(f"SELECT {column} FROM periods WHERE period = ?", period) or "null")

    def set_finding(self, period: int, column: str, value: Any) -> None:
        self.run(f"UPDATE periods SET {column} = ? WHERE period = ?", json.dumps(value), period)

    def periods_in(self, table: str) -> list[int]:
        """`table` is `samples`, `checkpoints` or `answers`, here and below. Each has arrays for some periods."""
        return self.column(f"SELECT period FROM {table} ORDER BY period")

    def get(self, table: str, period: int) -> Arrays | None:
        content = self.value(f"SELECT arrays FROM {table} WHERE period = ?", period)
        return None if content is None else unpack(content)

    def put(self, table: str, period: int, arrays: Arrays) -> None:
        self.run(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", period, pack(arrays))

    def remove(self, period: int, *tables: str) -> None:
        for table in tables:
            self.run(f"DELETE FROM {table} WHERE period = ?", period)

    def find(self, ids: list[str]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each batch that holds some of these ids, with their places in `ids` and their positions there."""
        query = "SELECT key, batch, position FROM json_each(?) CROSS JOIN rows ON rows.id = value"
        places, batches, positions = np.array(self.run(query, json.dumps(ids)), np.int64).reshape(-1, 3).T
        for batch in np.unique(batches).tolist():
            is_own = batches == batch
            yield batch, places[is_own], positions[is_own]

    def segments_in(self, period: int) -> set[str]:
        lists = self.column("SELECT segments FROM batches WHERE period = ?", period)
        return {name for names in lists for name in json.loads(names)}

    def add_rows(self, period: int, serving: int, ids: Ids, arrays: Arrays, segment_names: Sequence[str]) -> None:
        self.run("INSERT OR IGNORE INTO periods (period) VALUES (?)", period)
        query = "UPDATE periods SET summary = NULL, recorded = ?, model = ? WHERE period = ?"
        self.run(query, time.time(), self.newest_model(), period)
        alike = f"period = ? AND serving = ? AND id_kind = ? AND rows < {_JOIN_BELOW_ROWS}"
        number = self.value(f"SELECT batch FROM batches WHERE {alike}", period, serving, ids.kind)
        earlier: list[str] = []
        if number is not None:
            before = self.batch(number)
            earlier = self.ids(number).texts
            if segment_names:
                arrays = arrays | {"segments": arrays["segments"] + len(before.segment_names)}
            arrays = joined(before.arrays, arrays)
            segment_names = [*before.segment_names, *segment_names]
        texts = earlier + ids.texts
        values = period, serving, len(texts), ids.kind, json.dumps(texts), pack(arrays), json.dumps(segment_names)
        self.run("INSERT OR REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?)", number, *values)
        number = self.value("SELECT last_insert_rowid()")
        self.run(
            "INSERT INTO rows SELECT value, ?, ? + key FROM json_each(?)", number, len(earlier), json.dumps(ids.texts)
        )

    def batches_of(self, period: int, since_model: int = 0) -> list[int]:
        """The period's batches, without those of any model before this one."""
        since = "SELECT first_serving FROM models WHERE model = ?"
        query = f"SELECT batch FROM batches WHERE period = ? AND serving >= ({since}) AND serving < ? ORDER BY batch"
        return self.column(query, period, since_model, self._horizon)

    def rows_in(self, period: int, since_model: int = 0) -> int:
        """The number of rows in those batches."""
        query = "SELECT coalesce(sum(rows), 0) FROM batches WHERE batch IN (SELECT value FROM json_each(?))"
        return self.value(query, json.dumps(self.batches_of(period, since_model)))

    def period_of(self, batch: int) -> int:
        return self.value("SELECT period FROM batches WHERE batch = ?", batch)

    def ids(self, batch: int) -> Ids:
        texts, kind = self.run("SELECT ids, id_kind FROM batches WHERE batch = ?", batch)[0]
        return Ids(json.loads(texts), IdKind(kind))

    def batch(self, number: int) -> StoredBatch:
        query = "SELECT serving, rows, arrays, segments FROM batches WHERE batch = ?"
        serving, rows, arrays, segments = self.run(query, number)[0]
        query = "SELECT position, label, propensity FROM labels WHERE batch = ? AND serving < ?"
        given = self.run(query, number, self._horizon)
        positions, given_labels, given_propensity = np.array(given, np.float64).reshape(-1, 3).T
        labels = np.full(rows, -1)
        labels[positions.astype(int)] = given_labels
        propensity = np.full(rows, np.nan)
        propensity[positions.astype(int)] = given_propensity
        return StoredBatch(
            number=number,
            serving=serving,
            arrays=unpack(arrays),
            segment_names=json.loads(segments),
            labels=labels,
            propensity=propensity,
        )

    def count_arrivals(self, batch: int, moment: int, sign: int = 1, tables: Iterable[str] = _COUNTED) -> None:
        """Add the batch's labels to those that came at this moment, or take them away."""
        stored = self.batch(batch)
        is_labelled = stored.labels >= 0
        kinds = {"arrivals": stored.labels, "mistakes": stored.labels != stored.arrays["predicted"]}
        period = self.period_of(batch)
        for table in tables:
            query = f"""INSERT INTO {table} VALUES (?, ?, ?, ?)
                ON CONFLICT (period, moment, {_COUNTED[table]}) DO UPDATE SET count = count + excluded.count"""
            for label, count in zip(*np.unique(kinds[table][is_labelled], return_counts=True), strict=True):
                self.run(query, period, moment, int(label), sign * int(count))
            self.run(f"DELETE FROM {table} WHERE period = ? AND count = 0", period)

    def set_labels(
        self, batch: int, moment: int, positions: np.ndarray, labels: np.ndarray, propensity: np.ndarray
    ) -> int:
        """Store labels, and count those that changed. One that comes again without a propensity keeps its old one."""
        query = """INSERT INTO labels VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (batch, position) DO UPDATE SET label = ?3, propensity = coalesce(?4, propensity), serving = ?5
            WHERE label != ?3 OR propensity IS NOT coalesce(?4, propensity)"""
        serving = self.newest_serving()
        given = zip(positions.tolist(), labels.tolist(), propensity.tolist(), strict=True)
        values = ((batch, *label, serving) for label in given)
        # The difference is what arrived: a correction takes one from a class, and gives one to another.
        self.count_arrivals(batch, moment, -1)
        changed = self.connection.executemany(query, values).rowcount  # SQLite stores NaN as NULL.
        self.count_arrivals(batch, moment)
        return changed

    def arrivals(self, table: str) -> np.ndarray:
        """`arrivals` or `mistakes`, as rows of a period, a moment, a label, and the number of those that came then."""
        query = f"SELECT period, moment, {_COUNTED[table]}, count FROM {table} WHERE moment <= ?"
        return np.array(self.run(query, self.moment() if self._horizon < math.inf else math.inf), int).reshape(-1, 4)

    def labelled_periods(self, since_serving: int = 0) -> set[int]:
        """The kept periods that have a label which came while this serving, or a later one, was current."""
        query = """SELECT period FROM batches WHERE EXISTS
            (SELECT 1 FROM labels WHERE labels.batch = batches.batch AND labels.serving >= ? AND labels.serving < ?)"""
        return set(self.column(query, since_serving, self._horizon))

    def set_suspicion(self, period: int, suspicion: Suspicion) -> None:
        earlier = self.run("SELECT waiting, trusts_asked FROM settling WHERE period = ?", period) or [(None, None)]
        self.run("REPLACE INTO settling VALUES (?, ?, ?, ?, ?, ?, ?, ?)", period, *suspicion, *earlier[0])

    def suspicions(self) -> dict[int, Suspicion]:
        """The suspicion of each kept period that has labels, earliest first."""
        query = f"SELECT period, {', '.join(Suspicion._fields)} FROM settling ORDER BY period"
        return {period: Suspicion(*fields) for period, *fields in self.run(query)}

    def set_waiting(self, period: int, waiting: Waiting | None) -> None:
        query = "UPDATE settling SET waiting = ?, trusts_asked = ? WHERE period = ?"
        self.run(query, *(waiting or (None, None)), period)

    def waiting(self) -> dict[int, Waiting]:
        """The periods that are held back."""
        found = self.run("SELECT period, waiting, trusts_asked FROM settling WHERE waiting IS NOT NULL")
        return {period: Waiting(reason, bool(trusts_asked)) for period, reason, trusts_asked in found}

    def remove_rows(self, period: int) -> None:
        for batch in self.batches_of(period):
            ids = "SELECT value FROM json_each((SELECT ids FROM batches WHERE batch = ?))"
            self.run(f"DELETE FROM rows WHERE id IN ({ids})", batch)
            self.run("DELETE FROM labels WHERE batch = ?", batch)
        self.remove(period, "batches", "samples", "answers", "arrivals", "mistakes", "settling")

    def expire(self, period: int) -> None:
        """Delete a period's rows. Its summary and drift stay, as does the newest checkpoint of any expired period."""
        self.remove_rows(period)
        newest = "SELECT max(period) FROM checkpoints WHERE period <= ?"
        self.run(f"DELETE FROM checkpoints WHERE period < ({newest})", period)
        self.run("UPDATE periods SET is_expired = 1 WHERE period = ?", period)
        expiries_between_rewrites = 1 + self.size() // _REWRITTEN_BYTES
        if self.value("SELECT count(*) FROM periods WHERE is_expired") % expiries_between_rewrites == 0:
            self.rewrite_after_commit()
