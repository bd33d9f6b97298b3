"""The tracker's store: one SQLite database, whose tables docs/formats.md describes."""

import contextlib
import datetime
import json
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from adats_jax.errors import InputError, RunError, check_version
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.periods import Period
from adats_jax.inputs.segments import refuse_many_segments

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"AdaT")
_WAIT_SECONDS = 3600  # For another job to finish. The lock of a job that was killed dies with it.
_SEGMENTS_TABLE = "segments (segment INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)"  # Version 1 lacks it.
_TABLES = (
    _SEGMENTS_TABLE,
    """settings (calibrator BLOB NOT NULL, coverage REAL NOT NULL, expire_after INTEGER NOT NULL,
        has_dates INTEGER)""",
    "servings (serving INTEGER PRIMARY KEY, account TEXT NOT NULL, arrays BLOB NOT NULL)",
    """periods (period INTEGER PRIMARY KEY, is_expired INTEGER NOT NULL DEFAULT 0, cutoff TEXT,
        summary TEXT, drift TEXT)""",
    "samples (period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "checkpoints (period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    "answers (period INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
    """batches (batch INTEGER PRIMARY KEY AUTOINCREMENT, period INTEGER NOT NULL, serving INTEGER NOT NULL,
        rows INTEGER NOT NULL, ids_are_numbers INTEGER NOT NULL, ids TEXT NOT NULL, arrays BLOB NOT NULL)""",
    "rows (id TEXT PRIMARY KEY, batch INTEGER NOT NULL, position INTEGER NOT NULL) WITHOUT ROWID",
    """labels (batch INTEGER, position INTEGER, label INTEGER NOT NULL, propensity REAL,
        PRIMARY KEY (batch, position)) WITHOUT ROWID""",
)
_JOIN_BELOW_ROWS = 256  # A smaller batch takes in the next, so that rows observed one by one are not read one by one.

Arrays = dict[str, np.ndarray]


def pack(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


unpack = safetensors.numpy.load


def segments_of(batch: Arrays) -> np.ndarray:
    """-1 for rows that were observed without one."""
    return batch.get("segments", np.full(len(batch["predicted"]), -1, np.int32))


class Settings(NamedTuple):
    calibrator: bytes
    coverage: float
    expire_after: int


class Batch(NamedTuple):
    """Rows of one period that one calibrator served."""

    number: int
    serving: int
    arrays: Arrays
    labels: np.ndarray  # -1 where there is none.
    propensity: np.ndarray  # NaN where none was given.


class Store:
    """Periods are whole numbers here; a date is its ordinal. All but `transaction` must be called inside one."""

    def __init__(self, path: Path | None) -> None:
        self.name, self._lock = "the tracker" if path is None else str(path), threading.Lock()
        with self._explaining_errors():
            self._database = sqlite3.connect(
                path or ":memory:", _WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        weakref.finalize(self, self._database.close)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, safetensors.SafetensorError) as error:
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise RunError(f"{self.name}: {error}. Nothing was changed, so the same job can run again") from error
            raise InputError(f"{self.name} is damaged, or is not a tracker's store ({error})") from error

    @contextlib.contextmanager
    def transaction(self, writes: bool = True) -> Iterator[None]:
        """A writer takes the lock before it reads, so jobs that run at once take turns."""
        with self._lock, self._explaining_errors(), self._database:
            self._database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield

    def _run(self, query: str, *values: Any) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self._run(query, *values)]

    def _value(self, query: str, *values: Any) -> Any:
        return next(iter(self._column(query, *values)), None)

    def create(self, settings: Settings) -> None:
        for table in _TABLES:
            self._run(f"CREATE TABLE {table}")
        self._run("CREATE INDEX kept_periods ON periods (period) WHERE NOT is_expired")
        self._run("CREATE INDEX batches_by_period ON batches (period)")
        self._run("INSERT INTO settings VALUES (?, ?, ?, NULL)", *settings)
        self._run(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._run(f"PRAGMA user_version = {VERSION}")

    def settings(self) -> Settings | None:
        """None if the database is empty, as after a start that was killed."""
        if not self._value("SELECT count(*) FROM sqlite_master"):
            return None
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise InputError(f"{self.name} is a database, but not a tracker's store")
        check_version(self._value("PRAGMA user_version"), VERSION, self.name)
        return Settings(*self._run("SELECT calibrator, coverage, expire_after FROM settings")[0])

    @property
    def expire_after(self) -> int:
        return self._value("SELECT expire_after FROM settings")

    @expire_after.setter
    def expire_after(self, periods: int) -> None:
        self._run("UPDATE settings SET expire_after = ?1 WHERE expire_after != ?1", periods)

    def period(self, number: int) -> Period:
        return datetime.date.fromordinal(number) if self._value("SELECT has_dates FROM settings") else number

    def number(self, period: Period) -> int:
        """The first period settles whether all are dates."""
        is_date = isinstance(period, datetime.date)
        self._run("UPDATE settings SET has_dates = ? WHERE has_dates IS NULL", is_date)
        if self._value("SELECT has_dates FROM settings") != is_date:
            kind = "whole numbers" if is_date else "dates such as 2026-03-01"
            raise InputError(f"the period is {period}, but this tracker's periods are {kind}")
        return period.toordinal() if isinstance(period, datetime.date) else period

    def newest_serving(self) -> int:
        return self._value("SELECT max(serving) FROM servings")

    def serving(self, number: int) -> tuple[str, Arrays]:
        account, arrays = self._run("SELECT account, arrays FROM servings WHERE serving = ?", number)[0]
        return account, unpack(arrays)

    def add_serving(self, account: str, arrays: Arrays) -> None:
        """Earlier ones stay for as long as rows that they served do."""
        self._run("INSERT INTO servings VALUES (NULL, ?, ?)", account, pack(arrays))
        unused = "serving < ? AND serving NOT IN (SELECT serving FROM batches)"
        self._run(f"DELETE FROM servings WHERE {unused}", self.newest_serving())

    def kept_periods(self) -> list[int]:
        return self._column("SELECT period FROM periods WHERE NOT is_expired ORDER BY period")

    def last_expired(self) -> int | None:
        return self._value("SELECT period FROM periods WHERE is_expired ORDER BY period DESC LIMIT 1")

    def periods_between(self, earlier: int, later: int) -> int:
        """Time is counted in the periods that were observed, whatever their numbers."""
        return self._value("SELECT count(*) FROM periods WHERE period > ? AND period <= ?", earlier, later)

    def findings(self) -> list[tuple[int, Any, Any]]:
        """Each period, with its summary and its drift. Either may be None."""
        found = self._run("SELECT period, summary, drift FROM periods ORDER BY period")
        return [(period, *(json.loads(text or "null") for text in texts)) for period, *texts in found]

    def finding(self, period: int, column: str) -> Any:
        """`column` is `summary`, `drift` or `cutoff`."""
        return json.loads(self._value(f"SELECT {column} FROM periods WHERE period = ?", period) or "null")

    def set_finding(self, period: int, column: str, value: Any) -> None:
        self._run(f"UPDATE periods SET {column} = ? WHERE period = ?", json.dumps(value), period)

    def periods_in(self, table: str) -> list[int]:
        """`table` is `samples`, `checkpoints` or `answers`, here and below. Each has arrays for some periods."""
        return self._column(f"SELECT period FROM {table} ORDER BY period")

    def get(self, table: str, period: int) -> Arrays | None:
        content = self._value(f"SELECT arrays FROM {table} WHERE period = ?", period)
        return None if content is None else unpack(content)

    def put(self, table: str, period: int, arrays: Arrays) -> None:
        self._run(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", period, pack(arrays))

    def remove(self, table: str, period: int) -> None:
        self._run(f"DELETE FROM {table} WHERE period = ?", period)

    def find(self, ids: list[str]) -> np.ndarray:
        """For each id that is known: its place in `ids`, its batch, and its position there."""
        query = "SELECT key, batch, position FROM json_each(?) CROSS JOIN rows ON rows.id = value"
        return np.array(self._run(query, json.dumps(ids)), np.int64).reshape(-1, 3)

    def segment_names(self) -> list[str]:
        """A segment's code is its place in this list."""
        is_older = self._value("PRAGMA user_version") == 1
        return [] if is_older else self._column("SELECT name FROM segments ORDER BY segment")

    def segment_codes(self, names: Sequence[str]) -> np.ndarray:
        """New names are added. A store of version 1 becomes one of version 2 here, and not before."""
        if self._value("PRAGMA user_version") == 1:
            self._run(f"CREATE TABLE {_SEGMENTS_TABLE}")
            self._run(f"PRAGMA user_version = {VERSION}")
        codes = {name: code for code, name in enumerate(self.segment_names())}
        for name in names:
            if name not in codes:
                self._run("INSERT INTO segments VALUES (?, ?)", codes.setdefault(name, len(codes)), name)
        refuse_many_segments(len(codes))
        return np.array([codes[name] for name in names], np.int32)

    def add_rows(self, period: int, serving: int, ids: Ids, arrays: Arrays) -> None:
        self._run("INSERT INTO periods (period) VALUES (?) ON CONFLICT DO UPDATE SET summary = NULL", period)
        alike = "period = ? AND serving = ? AND ids_are_numbers = ?"
        found = self._run(
            f"SELECT batch, ids, arrays FROM batches WHERE {alike} AND rows < {_JOIN_BELOW_ROWS}",
            *(period, serving, ids.are_numbers),
        )
        number, earlier = None, []
        if found:
            number, earlier, before = found[0][0], json.loads(found[0][1]), unpack(found[0][2])
            if "segments" in before.keys() | arrays.keys():
                before, arrays = (one | {"segments": segments_of(one)} for one in (before, arrays))
            arrays = {name: np.concatenate([before[name], array]) for name, array in arrays.items()}
        texts = earlier + ids.texts
        number = self._value(
            "INSERT OR REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING batch",
            *(number, period, serving, len(texts), ids.are_numbers, json.dumps(texts), pack(arrays)),
        )
        self._run(
            "INSERT INTO rows SELECT value, ?, ? + key FROM json_each(?)", number, len(earlier), json.dumps(ids.texts)
        )

    def batches_of(self, period: int) -> list[int]:
        return self._column("SELECT batch FROM batches WHERE period = ? ORDER BY batch", period)

    def rows_in(self, period: int) -> int:
        return self._value("SELECT sum(rows) FROM batches WHERE period = ?", period)

    def period_of(self, batch: int) -> int:
        return self._value("SELECT period FROM batches WHERE batch = ?", batch)

    def ids(self, batch: int) -> Ids:
        texts, are_numbers = self._run("SELECT ids, ids_are_numbers FROM batches WHERE batch = ?", batch)[0]
        return Ids(json.loads(texts), bool(are_numbers))

    def batch(self, number: int) -> Batch:
        serving, rows, arrays = self._run("SELECT serving, rows, arrays FROM batches WHERE batch = ?", number)[0]
        given = self._run("SELECT position, label, propensity FROM labels WHERE batch = ?", number)
        positions, *values = np.array(given, np.float64).reshape(-1, 3).T
        labels, propensity = np.full(rows, -1), np.full(rows, np.nan)
        labels[positions.astype(int)], propensity[positions.astype(int)] = values
        return Batch(number, serving, unpack(arrays), labels, propensity)

    def set_labels(self, batch: int, positions: np.ndarray, labels: np.ndarray, propensity: np.ndarray) -> int:
        """How many changed. A label that comes again without a propensity keeps the one that it had."""
        query = """INSERT INTO labels VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET label = ?3, propensity = coalesce(?4, propensity)
            WHERE label != ?3 OR propensity IS NOT coalesce(?4, propensity)"""
        values = zip([batch] * len(labels), positions.tolist(), labels.tolist(), propensity.tolist(), strict=True)
        return self._database.executemany(query, values).rowcount  # SQLite stores NaN as NULL.

    def expire(self, period: int) -> None:
        """Only its summary and drift stay, and the newest checkpoint of any expired period."""
        for batch in self.batches_of(period):
            ids = "SELECT value FROM json_each((SELECT ids FROM batches WHERE batch = ?))"
            self._run(f"DELETE FROM rows WHERE id IN ({ids})", batch)
            self._run("DELETE FROM labels WHERE batch = ?", batch)
        for table in ("batches", "samples", "answers"):
            self.remove(table, period)
        newest = "SELECT max(period) FROM checkpoints WHERE period <= ?"
        self._run(f"DELETE FROM checkpoints WHERE period < ({newest})", period)
        self._run("UPDATE periods SET is_expired = 1 WHERE period = ?", period)
