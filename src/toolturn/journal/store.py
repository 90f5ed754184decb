"""Runs as lists of opaque facts. Anyone may read a run; only the holder of its claim may add to it."""

import builtins
import os
from dataclasses import dataclass

from ..errors import JournalError, ToolturnError, UsageError
from ..threads import in_thread
from . import tables
from .claim import Claim
from .database import PATIENCE_SECONDS, Address, Database, locate
from .tables import Entry
from .writer import Writer, writer_for

__all__ = ["Claim", "Entry", "Store"]

_NAME_CHARS = 500  # PostgreSQL indexes up to about 2,700 bytes.


def _checked(name: str, what: str = "A run id") -> str:
    """Refuses what a database would, before it fails a commit that other runs share."""
    if not (isinstance(name, str) and 0 < len(name) <= _NAME_CHARS and name.isprintable()):
        raise UsageError(f"{what} must be text of 1 to {_NAME_CHARS} printable characters, not {name!r:.80}.")
    return name


@dataclass(unsafe_hash=True)
class Store:
    """A SQLite file or a PostgreSQL database, opened on first use. Safe to share among threads, loops and forks."""

    _address: Address

    def __init__(self, path_or_url: str | os.PathLike[str]) -> None:
        self._address = locate(path_or_url)

    @property
    def name(self) -> str:
        """The absolute path, or the URL without its user, password and options."""
        return self._address.name

    @property
    def _writer(self) -> Writer:
        return writer_for(self._address)

    def begin(self, run_id: str) -> Claim:
        """Claim a run whose id was just generated. Nothing is written until its first fact."""
        return self._writer.hold(_checked(run_id))

    async def claim(self, run_id: str, *, create: bool) -> Claim:
        """Take a run, or raise `RunBusy`."""
        writer, run_id = self._writer, _checked(run_id)
        if not create and run_id not in writer.held and not await in_thread(writer.aside, lambda db: True):
            raise tables.unknown(run_id)  # Without making a journal.
        claim = await writer.take(run_id, create)
        try:
            claim.facts = await in_thread(self.read, run_id) if claim.stored else []
            if len(claim.facts) < claim.stored:  # Going on from there would repeat effects.
                raise JournalError(f"The journal {self.name} was read from a standby that lags. Name the primary.")
        except BaseException:
            claim.abandon()
            raise
        return claim

    def read(self, run_id: str, *, hidden: bool = False) -> builtins.list[bytes]:
        """The run's facts. With `hidden`, also those of a deleted run that others continue."""
        if facts := self._writer.aside(tables.read, _checked(run_id), hidden):
            return facts
        raise tables.unknown(run_id)

    def head(self, run_id: str) -> tuple[str, int] | None:
        """The run's status and how many facts it has, without reading them. None if there is no such run."""
        return self._writer.aside(tables.head, _checked(run_id))

    def list(
        self, status: str | None = None, limit: int | None = None, prefix: str | None = None
    ) -> builtins.list[Entry]:
        """Runs, newest first. `prefix` is the start of their ids."""
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise UsageError(f"limit must be 0 or more, or None for all runs, not {limit!r}.")
        return self._writer.aside(tables.entries, status, limit, prefix and _checked(prefix, "A prefix")) or []

    def delete(self, run_id: str) -> None:
        """Remove a run that nobody holds. While other runs continue it, it is only hidden."""
        writer = self._writer
        found: ToolturnError | bool = False

        def work(db: Database) -> None:
            nonlocal found
            found = tables.delete(db, run_id, writer.me) or found  # A repeat, after a lost answer, finds nothing.
            db.execute("COMMIT")
            if found is True:
                db.scrub()

        claim = writer.hold(_checked(run_id))  # Keeps this process's own tasks away.
        try:
            writer.aside(work)
        finally:
            writer.forget(claim)
        if found is not True:
            raise found or tables.unknown(run_id)

    async def put(self, key: str, value: bytes, *, replace: bool = True) -> bytes:
        """Store a value durably, and give the one now stored: without `replace`, an earlier one stays, unless empty."""
        _checked(key, "A key")
        stored: bytes = await self._writer.submit(lambda db, _: tables.put(db, key, value, replace))
        return stored

    async def get(self, key: str) -> bytes | None:
        return await in_thread(self._writer.aside, tables.get, _checked(key, "A key"))

    def close(self) -> None:
        """Write what is queued and disconnect. Optional: this also happens when idle and at exit. Claims stay held."""
        self._writer.close(PATIENCE_SECONDS)
