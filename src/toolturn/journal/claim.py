"""The right to add to a run. No write follows a failed one, so what is stored is a prefix of what was appended."""

import time
from copy import copy  # Tasks that shared an error would share its traceback.
from typing import TYPE_CHECKING

from ..errors import RunBusy, ToolturnError
from .tables import Write

if TYPE_CHECKING:
    from .writer import Commit, Writer

Deadline = tuple[float, float]  # By both clocks: the monotonic one stops while a machine sleeps, the other can be set.


class Claim:
    """Held by one task. `facts` are those the run had when it was claimed."""

    def __init__(self, writer: "Writer", run_id: str, holder: str) -> None:
        self._writer, self.run_id, self.holder = writer, run_id, holder
        self.facts: list[bytes] = []
        self.stored = 0
        self.error: ToolturnError | None = None
        self.released = False
        self.safe_until: Deadline | None = None  # None until the run has a row.
        self._queue: list[str] = []
        self._status: str | None = None
        self._parent: str | None = None
        self._commit: Commit | None = None  # The one that carries the latest fact, or the release.

    def append(self, fact: bytes, *, status: str | None = None, parent: str | None = None) -> None:
        """Queue a fact. It is written within milliseconds, flushed or not."""
        text = fact.decode()
        with self._writer.lock:
            self._raise_if_over()
            self._queue.append(text)
            self._status, self._parent = status or self._status, parent or self._parent
            self._commit = self._writer.enqueue(self)

    async def flush(self) -> None:
        """Wait until every appended fact is durable. A lease that lapsed is renewed, if nobody took the run."""
        self._raise_if_over()
        if self._commit:
            await self._writer.outcome(self._commit, self.holder)
        if self._lapsed():
            await self._writer.outcome(self._writer.enqueue(self), self.holder)

    async def release(self) -> None:
        """Flush and free the run. Cancelling this stops neither. A second call only waits for the first."""
        if commit := self.abandon():
            await self._writer.outcome(commit, self.holder)
        if self.error:
            raise copy(self.error)

    def abandon(self) -> "Commit | None":
        """Release without waiting. Gives the commit that does it, unless the run is freed already, or lost."""
        with self._writer.lock:
            again, self.released = self.released, True
            if self._writer.held.get(self.run_id) is not self:
                return None
            if not again:
                self._commit = self._writer.enqueue(self)
            return self._commit

    def check(self) -> None:
        """Raise unless the run is certainly still held. After a lapse, `flush` settles whether it is."""
        self._raise_if_over()
        if self._lapsed():
            raise RunBusy(f"The lease on run {self.run_id!r} was not renewed in time. Resume the run.")

    def _lapsed(self) -> bool:
        until = self.safe_until
        return until is not None and (time.monotonic() > until[0] or time.time() > until[1])

    def _raise_if_over(self) -> None:
        if self.error:
            raise copy(self.error)
        if self.released:
            raise RunBusy(f"Run {self.run_id!r} was released. Claim it again to add to it.")

    # The writer calls the rest, with its lock held.

    def depart(self) -> Write:
        """Hand what is queued to a commit."""
        added = ([], None, None) if self.error else (self._queue, self._status, self._parent)
        self._queue, self._status, self._parent = [], None, None
        return Write(self.run_id, self.holder, bool(self.safe_until), self.stored, *added, self.released)

    def arrive(self, write: Write, error: ToolturnError | None, safe_until: Deadline) -> None:
        """Take in how that commit went."""
        if error is None and (write.has_row or write.facts):
            self.stored += len(write.facts)
            self.safe_until = safe_until
        elif write.facts or isinstance(error, RunBusy):  # A mere renewal that fails loses nothing: the next may work.
            self.error = self.error or error
        if write.release or isinstance(error, RunBusy):
            self._writer.forget(self)
