"""A connection that opens when needed, and whose every failure is a `JournalError` that holds no password."""

import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from toolturn.errors import JournalError, ToolturnError, UsageError

T = TypeVar("T")

PATIENCE_SECONDS = 20.0  # How long to wait for a lock, or for a server to come back.


class Address(NamedTuple):
    target: str  # May hold a password.
    name: str  # Safe to show.
    remote: bool

    def __repr__(self) -> str:
        return repr(self.name)


def locate(where: str | os.PathLike[str]) -> Address:
    text = os.fspath(where)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        # With a stray @ or /, libpq would take part of the password for the host, and quote it in its errors.
        parts = re.fullmatch(r"(?:(?![^@]*[?&]password=)[^@/]*@)?([^@?]*)(?:\?[^@]*)?", rest)
        if not parts:
            raise UsageError("The journal's URL is ambiguous. In a user name or password, write @ as %40 and / as %2F.")
        return Address(text, f"{scheme}://{parts[1]}", remote=True)
    if is_url or text in ("", ":memory:") or "\0" in text or "password=" in text:
        raise UsageError("A journal is the path of a file, such as runs.db, or a URL that starts with postgresql://.")
    path = os.path.realpath(os.path.expanduser(text))
    return Address(path, path, remote=False)


class Database(Protocol):
    """What differs between SQLite and PostgreSQL."""

    for_update: str  # Makes a SELECT lock its rows until the commit.
    joined: str  # The facts of an ordered subquery as one text, set apart by U+001E, which JSON cannot hold.

    def open(self, create: bool) -> bool:
        """Connect and migrate, unless that is done. False if there is no journal yet and none is to be made."""

    def begin(self) -> float:
        """Start a write transaction, and give the database's time."""

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]: ...

    def scrub(self) -> None:
        """Drop what copies of deleted rows can be dropped."""

    def close(self) -> None: ...

    def passing(self, error: Exception) -> bool:
        """Whether trying again may help."""

    def explain(self, error: Exception) -> str: ...


class Unusable(Exception):
    """Why this database cannot serve as a journal, and the remedy."""


def missing_migrations(version: int, migrations: Sequence[str]) -> Sequence[str]:
    if version > len(migrations):
        raise Unusable(
            f"a newer toolturn wrote it (format {version}; this one reads up to {len(migrations)}). Upgrade toolturn."
        )
    return migrations[version:]


class Link:
    """One connection, used by one thread at a time."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.lock = threading.RLock()
        self._db: Database | None = None

    def run(self, work: Callable[[Database], T], *, create: bool) -> T | None:
        """The result of `work`, or None if there is no journal. `work` is repeated after a passing failure."""
        give_up, pause = None, 0.005
        while True:
            with self.lock:
                db = self._db = self._db or self._load()
                try:
                    return work(db) if db.open(create) else None
                except BaseException as error:
                    db.close()  # Which rolls back.
                    if isinstance(error, ToolturnError) or not isinstance(error, Exception):
                        raise
                    give_up = give_up or time.monotonic() + PATIENCE_SECONDS
                    if not db.passing(error) or time.monotonic() > give_up:
                        reason = str(error) if isinstance(error, Unusable) else db.explain(error)
                        break
            time.sleep(pause)
            pause = min(pause * 2, 0.25)
        raise JournalError(f"The journal {self.address.name} cannot be used: {reason}")  # With no driver error chained.

    def close(self) -> None:
        with self.lock:
            if self._db:
                self._db.close()

    def _load(self) -> Database:
        if not self.address.remote:
            from toolturn.journal.sqlite import SQLite

            return SQLite(self.address.target)
        try:
            from toolturn.journal.postgres import Postgres
        except ImportError as error:
            raise JournalError("A PostgreSQL journal needs psycopg: pip install 'toolturn[postgres]'") from error
        return Postgres(self.address.target)
