"""A connection to the tracker's SQLite database. Writers take turns, and readers wait for nobody."""

import contextlib
import logging
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from adats_jax.errors import InputError, RunError

_logger = logging.getLogger(__name__)
_OLDEST_SQLITE = (3, 25)  # For ON CONFLICT and RENAME COLUMN.
_WAIT_SECONDS = 3600  # For another job to finish. The lock of a job that was killed dies with it.
_ATTEMPT_SECONDS = 0.5  # Ctrl-C is seen only between attempts.


class Database:
    """An SQLite connection whose errors are explained in plain words. Without a path, the database is in memory."""

    def __init__(self, path: Path | None) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise RunError(f"a tracker needs SQLite 3.25 or newer, and this Python has {sqlite3.sqlite_version}")
        self.name = "the tracker" if path is None else str(path)
        self._lock = threading.Lock()
        with self._explaining_errors():
            self.connection = sqlite3.connect(
                path or ":memory:", _ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False
            )
        weakref.finalize(self, self.connection.close)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, safetensors.SafetensorError) as error:
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise RunError(f"{self.name}: {error}. Nothing was changed, so the same job can run again") from error
            raise InputError(f"{self.name} is damaged, or is not a tracker's store ({error})") from error

    def _run_when_free(self, query: str) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        has_said = False
        while True:
            try:
                self.run(query)
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
            if not has_said:
                _logger.warning("Waiting for another job that is writing to %s.", self.name)
                has_said = True
            time.sleep(_ATTEMPT_SECONDS / 10)  # Some kinds of busy return at once.

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock, self._explaining_errors(), self.connection:
            self.run("BEGIN")
            self._run_when_free("PRAGMA user_version")  # Only a store of an earlier release can be busy here.
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A writer takes the lock before it reads, so jobs that run at once take turns."""
        with self._lock, self._explaining_errors():
            self._run_when_free("PRAGMA journal_mode = WAL")
            with self.connection:
                self._run_when_free("BEGIN IMMEDIATE")
                yield
            # The commit is safe in the log. This moves it to the main file, for those who copy only that.
            with contextlib.suppress(sqlite3.OperationalError):
                self.run("PRAGMA wal_checkpoint(PASSIVE)")

    def run(self, query: str, *values: Any) -> list[Any]:
        return self.connection.execute(query, values).fetchall()

    def column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.run(query, *values)]

    def value(self, query: str, *values: Any) -> Any:
        return next(iter(self.column(query, *values)), None)
