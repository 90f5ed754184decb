"""A connection that opens and migrates when needed. Its every failure is a `JournalError` that holds no password."""

import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import JournalError, UsageError

T = TypeVar("T")

PATIENCE_SECONDS = 20.0  # How long to wait for a lock, or for a server to come back.

# Forward only: add an entry, never change one. A journal's version is the number of entries it has had.
MIGRATIONS = [
    """
    CREATE TABLE toolturn_runs (
        id TEXT NOT NULL PRIMARY KEY,
        status TEXT NOT NULL,
        created DOUBLE PRECISION NOT NULL,
        updated DOUBLE PRECISION NOT NULL,
        parent TEXT,
        facts INTEGER NOT NULL,
        hidden INTEGER NOT NULL,
        holder TEXT,
        expires DOUBLE PRECISION
    );
    CREATE INDEX toolturn_runs_created ON toolturn_runs (created);
    CREATE INDEX toolturn_runs_parent ON toolturn_runs (parent) WHERE parent IS NOT NULL;
    CREATE TABLE toolturn_facts (run TEXT NOT NULL, seq INTEGER NOT NULL, fact TEXT NOT NULL, PRIMARY KEY (run, seq));
    CREATE TABLE toolturn_values (key TEXT NOT NULL PRIMARY KEY, value {bytes} NOT NULL)
    """,
]


@dataclass(frozen=True)
class Address:
    name: str  # Safe to show.
    url: str | None = field(default=None, repr=False)  # May hold a password.


def locate(where: str | os.PathLike[str]) -> Address:
    text = os.fspath(where)
    scheme, is_url, rest = text.strip().partition("://")  # A URL read from a file of secrets ends in a newline.
    if is_url and scheme in ("postgresql", "postgres"):
        # With a stray @ or /, libpq would take part of the password for the host, and quote it in its errors.
        parts = re.fullmatch(r"(?:(?![^@]*[?&]\w*password=)[^@/]*@)?([^@?]*)(?:\?[^@]*)?", rest)
        if not parts:
            raise UsageError("The journal's URL is ambiguous. In a user name or password, write @ as %40 and / as %2F.")
        return Address(f"{scheme}://{parts[1]}", text.strip())
    if is_url or text in ("", ":memory:") or "\0" in text or "password=" in text:
        raise UsageError("A journal is the path of a file, such as runs.db, or a URL that starts with postgresql://.")
    return Address(os.path.realpath(os.path.expanduser(text)))


class Unusable(Exception):
    """Why this database cannot serve as a journal, and the remedy."""


class Database(ABC):
    """One connection, used by one thread at a time. Subclasses hold what differs between SQLite and PostgreSQL."""

    blob: str  # The type of a column of bytes.
    for_update: str  # Makes a SELECT lock its rows until the commit.
    joined: str  # The facts of an ordered subquery as one text, set apart by U+001E, which JSON cannot hold.
    stamp: str  # Records that the journal is at `{version}`.

    def __init__(self, address: Address) -> None:
        self.address, self.lock = address, threading.RLock()
        self._connection: Any = None

    def run(self, work: "Callable[[Database], T]", *, create: bool) -> T | None:
        """The result of `work`, or None if there is no journal. `work` is repeated after a passing failure."""
        give_up, pause = None, 0.005
        while True:
            with self.lock:
                try:
                    return work(self) if self._connected() or self._open(create) else None
                except BaseException as error:
                    self.close()  # Which rolls back.
                    if not isinstance(error, Exception):
                        raise
                    give_up = give_up or time.monotonic() + PATIENCE_SECONDS
                    if not self._passing(error) or time.monotonic() > give_up:
                        reason = str(error) if isinstance(error, Unusable) else self._explain(error)
                        break
            time.sleep(pause := min(pause * 2, 0.25))
        raise JournalError(f"The journal {self.address.name} cannot be used: {reason}")  # With no driver error chained.

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    def _open(self, create: bool) -> bool:
        self.close()
        version, newest = self._connect(create), len(MIGRATIONS)
        if version > newest:
            raise Unusable(f"a newer toolturn wrote it (format {version}; this one reads {newest}). Upgrade toolturn.")
        if not (version or create):
            self.close()
            return False
        if version < newest:
            self._begin_migration()
            if missing := MIGRATIONS[self._version() :]:  # Another process may have been first.
                for statement in ";".join([*missing, self.stamp]).format(bytes=self.blob, version=newest).split(";"):
                    self.execute(statement)
            self.execute("COMMIT")
        return True

    def _connected(self) -> bool:
        return self._connection is not None

    def _begin_migration(self) -> None:
        self.begin()

    def scrub(self) -> None:  # noqa: B027 (a server leaves this to its own vacuum)
        """Drop what copies of deleted rows can be dropped."""

    @abstractmethod
    def begin(self) -> float:
        """Start a write transaction, and give the database's time."""

    @abstractmethod
    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _connect(self, create: bool) -> int:
        """Gives the journal's version, which is 0 if there is none yet."""

    @abstractmethod
    def _version(self) -> int: ...

    @abstractmethod
    def _passing(self, error: Exception) -> bool:
        """Whether trying again may help."""

    @abstractmethod
    def _explain(self, error: Exception) -> str: ...
