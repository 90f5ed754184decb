"""A journal in a SQLite file. Nothing is written to a file until it is known to be a journal, or empty."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .database import Database, Unusable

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


class SQLite(Database):
    blob = "BLOB"
    for_update = ""  # A write transaction locks the whole file.
    joined = "group_concat(fact, char(30))"
    stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {{version}}"

    _inode: int | None = None  # Of the open file.
    _vacuum_owed = False
    _vacuum_after = float("-inf")

    def _connected(self) -> bool:
        return super()._connected() and self._inode == self._find()  # What goes to a removed file is lost.

    def _find(self) -> int | None:
        try:
            return os.stat(self.address.name).st_ino
        except FileNotFoundError:
            return None

    def _connect(self, create: bool) -> int:
        path = Path(self.address.name)
        if not path.parent.is_dir():
            raise Unusable("its folder does not exist. Create the folder, or correct the path.")
        with _creating:
            if create and not path.exists():
                path.touch(0o600)
            self._inode = self._find()
        if self._inode is None:
            return 0
        if not path.is_file():
            raise Unusable("it is a folder or a device. Name a file, such as runs.db.")
        # A short wait, which the caller repeats: some conflicts, such as two switches to WAL, are refused at once.
        uri = path.as_uri() + "?mode=rw"
        self._connection = sqlite3.connect(uri, timeout=0.25, isolation_level=None, check_same_thread=False, uri=True)
        version = self._version()
        self._connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
        if create and not version:
            path.chmod(0o600)  # It may have been made empty by someone else. -wal and -shm copy this mode.
        if create:  # Not only once: a copy made with VACUUM INTO has lost the mode.
            self.execute("PRAGMA journal_mode = WAL")
        return version

    def _version(self) -> int:
        [(application, version, tables)] = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if application != APPLICATION_ID and (application or version or tables):
            raise Unusable(_NO_JOURNAL)
        return int(version)

    def begin(self) -> float:
        self.execute("BEGIN IMMEDIATE")
        return time.time()

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return list(self._connection.execute(sql, values))

    def scrub(self, closing: bool = False) -> None:
        """Deleted rows are zeroed, but copies stay in the log, and where rows once stood before they were moved."""
        start, self._vacuum_owed = time.monotonic(), True
        with contextlib.suppress(sqlite3.Error, OSError):  # The delete stands, and closing tries again.
            if (closing or start >= self._vacuum_after) and os.path.getsize(self.address.name) <= _VACUUM_BYTES:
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
        with self.lock:
            if self._connection and self._vacuum_owed and not self._connection.in_transaction:
                self.scrub(closing=True)
            self._vacuum_owed = False
            super().close()

    def _passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return f"{error.strerror}. Check its folder's permissions and free space."
        return _REASONS.get(_code(error)) or f"{error}. If the file was edited or damaged, restore a backup."


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
