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

from adats_jax.errors import InputError, RunError, warn

_logger = logging.getLogger(__name__)
_OLDEST_SQLITE = (3, 25)  # For ON CONFLICT and RENAME COLUMN.
_WAIT_SECONDS = 3600  # For another job to finish. The lock of a job that was killed dies with it.
_ATTEMPT_SECONDS = 0.5  # Ctrl-C is seen only between attempts.
_TURNS_FILE = ".writer.lock"


def _connect(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False)


class Database:
    """An SQLite connection whose errors are explained in plain words. Without a path, the database is in memory."""

    def __init__(self, path: Path | None) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise RunError(f"a tracker needs SQLite 3.25 or newer, and this Python has {sqlite3.sqlite_version}")
        self.name = "the tracker" if path is None else str(path)
        self._lock = threading.Lock()
        self._must_rewrite = False
        self._turns = ":memory:" if path is None else path.with_name(_TURNS_FILE)
        with self._explaining_errors():
            self.connection = _connect(path or ":memory:")
        weakref.finalize(self, self.connection.close)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, safetensors.SafetensorError) as error:
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise RunError(f"{self.name}: {error}. Nothing was changed, so the same job can run again") from error
            raise InputError(f"{self.name} is damaged, or is not a tracker's store ({error})") from error

    def _run_when_free(self, query: str, connection: sqlite3.Connection | None = None) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        has_said = False
        while True:
            try:
                (connection or self.connection).execute(query).fetchall()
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
    def _writers_turn(self) -> Iterator[None]:
        """A lock that outlasts the transaction, held on an empty database beside the store.

        SQLite's own ends with the commit. Up to its release 3.51.2, emptying the log after that can lose the commit of
        the next writer.
        """
        with contextlib.closing(_connect(self._turns)) as turns:
            self._run_when_free("PRAGMA journal_mode = MEMORY", turns)
            self._run_when_free("BEGIN IMMEDIATE", turns)
            yield

    def _empty_log(self) -> bool:
        """Move the committed changes to the main file. Says whether it could, which a long read may prevent."""
        try:
            if self._must_rewrite:
                self.run("VACUUM")
            return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError:  # The commit is safe in the log.
            return False

    def rewrite_after_commit(self) -> None:
        """Deleted rows are overwritten, but SQLite leaves a stray copy of about one id in a thousand.

        Writing the file anew clears those.
        """
        self._must_rewrite = True

    def size(self) -> int:
        """In bytes."""
        return self.value("PRAGMA page_count") * self.value("PRAGMA page_size")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A writer takes the lock before it reads, so jobs that run at once take turns."""
        with self._lock, self._explaining_errors(), self._writers_turn():
            self._run_when_free("PRAGMA journal_mode = WAL")
            self.run("PRAGMA secure_delete = ON")  # Not every build of SQLite has it on.
            self._must_rewrite = False
            with self.connection:
                self._run_when_free("BEGIN IMMEDIATE")
                yield
            # An empty log holds no deleted row, and cannot be replayed over a backup that takes the store's place.
            if not self._empty_log() and self._must_rewrite:
                warn(
                    f"deleted rows may still be readable in the files of {self.name}, as it is being read or the disk "
                    "is full. The next remove, of any period, tries again"
                )

    def run(self, query: str, *values: Any) -> list[Any]:
        return self.connection.execute(query, values).fetchall()

    def column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.run(query, *values)]

    def value(self, query: str, *values: Any) -> Any:
        return next(iter(self.column(query, *values)), None)
