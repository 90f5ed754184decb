"""A journal in a SQLite file. Nothing is written to a file until it is known to be a journal, or empty."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolturn.journal.database import Unusable, missing_migrations
from toolturn.journal.tables import MIGRATIONS

APPLICATION_ID = int.from_bytes(b"turn")
_VACUUM_BYTES = 100_000_000  # Rewriting a larger file would keep live runs waiting too long.

_NO_JOURNAL = "it is not a toolturn journal. Give the journal a file of its own."
_READ_ONLY = "it cannot be opened for writing. Check the permissions on it and its folder."
_REASONS = {
    sqlite3.SQLITE_BUSY: "it stays locked. End the transaction, or the stopped process, that holds it.",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space, then resume the run.",
    sqlite3.SQLITE_IOERR: "the disk refused a read or write. Check its free space and quota, then resume the run.",
    sqlite3.SQLITE_CORRUPT: "the file is corrupt. Restore a backup, or salvage it with the sqlite3 shell's .recover.",
    sqlite3.SQLITE_NOTADB: _NO_JOURNAL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: _READ_ONLY,
}

# Closing any descriptor of a file drops every lock the process has on it, so none may connect while one creates.
_creating = threading.Lock()


class SQLite:
    for_update = ""  # A write transaction locks the whole file.
    joined = "group_concat(fact, char(30))"

    def __init__(self, path: str) -> None:
        self._path = path
        self._inode: int | None = None  # Of the open file.
        self._connection: sqlite3.Connection | None = None
        self._vacuum_owed = False
        self._vacuum_after = float("-inf")

    def open(self, create: bool) -> bool:
        if self._connection and self._inode == self._find():  # What goes to a removed file is lost.
            return True
        self.close()
        if not os.path.isdir(os.path.dirname(self._path)):
            raise Unusable("its folder does not exist. Create the folder, or correct the path.")
        with _creating:
            if create and not os.path.exists(self._path):
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._inode = self._find()
        if self._inode is None:
            return False
        if not os.path.isfile(self._path):
            raise Unusable("it is a folder or a device. Name a file, such as runs.db.")
        # A short wait, which the caller repeats: some conflicts, such as two switches to WAL, are refused at once.
        uri = Path(self._path).as_uri() + "?mode=rw"
        self._connection = sqlite3.connect(uri, timeout=0.25, isolation_level=None, check_same_thread=False, uri=True)
        version = self._version()
        if not version and not create:
            self.close()
            return False
        self._connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
        if missing_migrations(version, MIGRATIONS):
            self._migrate(version)
        return True

    def _find(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except FileNotFoundError:
            return None

    def _version(self) -> int:
        [(application, version, tables)] = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if application != APPLICATION_ID and (application or version or tables):
            raise Unusable(_NO_JOURNAL)
        return int(version)

    def _migrate(self, version: int) -> None:
        if not version:
            os.chmod(self._path, 0o600)  # It may have been made empty by someone else. -wal and -shm copy this mode.
            self.execute("PRAGMA journal_mode = WAL")
        self.begin()
        for migration in missing_migrations(self._version(), MIGRATIONS):  # Another process may have been first.
            for statement in migration.format(bytes="BLOB").split(";"):
                self.execute(statement)
        self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        self.execute("COMMIT")

    def begin(self) -> float:
        self.execute("BEGIN IMMEDIATE")
        return time.time()

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        assert self._connection
        return self._connection.execute(sql, values).fetchall()

    def scrub(self) -> None:
        """Deleted rows are zeroed, but copies stay in the log, and where rows once stood before they were moved."""
        self._vacuum_owed = True
        self._clean(vacuum=time.monotonic() >= self._vacuum_after)

    def _clean(self, vacuum: bool) -> None:
        with contextlib.suppress(sqlite3.Error, OSError):  # The delete stands, and closing tries again.
            if vacuum and os.path.getsize(self._path) <= _VACUUM_BYTES:
                start = time.monotonic()
                self.execute("VACUUM")
                self._vacuum_owed = False
                # Many deletes in a row may spend a second on this, then a tenth of their time.
                self._vacuum_after = max(self._vacuum_after, start - 10) + 10 * (time.monotonic() - start)
        with contextlib.suppress(sqlite3.Error):
            for _ in range(4):
                [(busy, _, _)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if not busy:
                    return
                time.sleep(0.02)

    def close(self) -> None:
        if self._connection:
            if self._vacuum_owed and not self._connection.in_transaction:
                self._clean(vacuum=True)
            self._connection.close()
            self._connection, self._vacuum_owed = None, False

    def passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def explain(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return f"{error.strerror}. Check its folder's permissions and free space."
        return _REASONS.get(_code(error)) or f"{error}. If the file was edited or damaged, restore a backup."


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
