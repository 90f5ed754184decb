"""Runs as lists of opaque facts. Anyone may read a run; only the holder of its claim may add to it."""

import builtins
import os

from toolturn.errors import ToolturnError, UsageError
from toolturn.journal import tables
from toolturn.journal.claim import Claim
from toolturn.journal.database import PATIENCE_SECONDS, Database, locate
from toolturn.journal.tables import Entry
from toolturn.journal.writer import writer_for
from toolturn.threads import in_thread

__all__ = ["Claim", "Entry", "Store"]

_NAME_CHARS = 500  # PostgreSQL indexes up to about 2,700 bytes.


def _checked(name: str, what: str = "A run id") -> str:
    """Refuses what a database would, before it fails a commit that other runs share."""
    if not (isinstance(name, str) and 0 < len(name) <= _NAME_CHARS and name.isprintable()):
        raise UsageError(f"{what} must be text of 1 to {_NAME_CHARS} printable characters, not {name!r:.80}.")
    return name


class Store:
    """A SQLite file or a PostgreSQL database, opened on first use. Safe to share among threads, loops and forks."""

    def __init__(self, path_or_url: str | os.PathLike[str]) -> None:
        self._address = locate(path_or_url)

    def __repr__(self) -> str:
        return f"Store({self._address.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    @property
    def name(self) -> str:
        """The absolute path, or the URL without its user, password and options."""
        return self._address.name

    def begin(self, run_id: str) -> Claim:
        """Claim a run whose id was just generated. Nothing is written until its first fact."""
        return writer_for(self._address).hold(_checked(run_id))

    async def claim(self, run_id: str, *, create: bool) -> Claim:
        """Take a run, or raise `RunBusy`."""
        writer = writer_for(self._address)
        _checked(run_id)
        if not create and run_id not in writer.held and not await in_thread(writer.aside, lambda db: True):
            raise tables.unknown(run_id)  # Without making a journal.
        claim, count = await writer.take(run_id, create)
        try:
            if count:
                claim.facts = await in_thread(self.read, run_id)
        except BaseException:
            writer.abandon(claim)
            raise
        return claim

    def read(self, run_id: str, *, hidden: bool = False) -> builtins.list[bytes]:
        """The run's facts. With `hidden`, also those of a deleted run that others continue."""
        _checked(run_id)
        facts = writer_for(self._address).aside(lambda db: tables.read(db, run_id, hidden))
        if facts is None:
            raise tables.unknown(run_id)
        return facts

    def head(self, run_id: str) -> tuple[str, int] | None:
        """The run's status and how many facts it has, without reading them. None if there is no such run."""
        _checked(run_id)
        return writer_for(self._address).aside(lambda db: tables.head(db, run_id))

    def list(
        self, status: str | None = None, limit: int | None = None, prefix: str | None = None
    ) -> builtins.list[Entry]:
        """Runs, newest first. `prefix` is the start of their ids."""
        if limit is not None and limit < 0:
            raise UsageError(f"limit must be 0 or more, or None for all runs, not {limit}.")
        if prefix:
            _checked(prefix, "A prefix")
        return writer_for(self._address).aside(lambda db: tables.entries(db, status, limit, prefix)) or []

    def delete(self, run_id: str) -> None:
        """Remove a run that nobody holds. While other runs continue it, it is only hidden."""
        writer = writer_for(self._address)

        def work(db: Database) -> ToolturnError | bool:
            outcome = tables.delete(db, db.begin(), run_id, writer.me)
            db.execute("COMMIT")
            if outcome is True:
                db.scrub()
            return outcome

        claim = writer.hold(_checked(run_id))  # Keeps this process's own tasks away.
        try:
            outcome = writer.aside(work) or tables.unknown(run_id)
        finally:
            with writer.lock:
                writer.forget(claim)
        if isinstance(outcome, Exception):
            raise outcome

    async def put(self, key: str, value: bytes, *, replace: bool = True) -> bytes:
        """Store a value durably, and give the one now stored: without `replace`, an earlier one stays."""
        _checked(key, "A key")
        stored: bytes = await writer_for(self._address).submit(lambda db, _: tables.put(db, key, value, replace))
        return stored

    async def get(self, key: str) -> bytes | None:
        _checked(key, "A key")
        return await in_thread(writer_for(self._address).aside, lambda db: tables.get(db, key))

    def close(self) -> None:
        """Write what is queued and disconnect. Optional: this also happens when idle and at exit. Claims stay held."""
        writer_for(self._address).close(PATIENCE_SECONDS)
