"""The right to add to a run. No write follows a failed one, so what is stored is a prefix of what was appended."""

import asyncio
import time
from typing import TYPE_CHECKING, Any

from toolturn.errors import RunBusy, ToolturnError
from toolturn.journal.tables import Write

if TYPE_CHECKING:
    from toolturn.journal.writer import Writer

Waiter = asyncio.Future[Any]
Deadline = tuple[float, float]  # By both clocks: the monotonic one stops while a machine sleeps, the other can be set.


class Claim:
    """Held by one task. `facts` are those the run had when it was claimed."""

    def __init__(self, writer: "Writer", run_id: str, holder: str) -> None:
        self.run_id = run_id
        self.facts: list[bytes] = []
        self.holder = holder
        self.error: ToolturnError | None = None
        self.released = False
        self.safe_until: Deadline | None = None  # None until the run has a row.
        self._writer = writer
        self._queue: list[str] = []
        self._status: str | None = None
        self._parent: str | None = None
        self._stored = 0
        self._waiters: list[Waiter] = []  # For the next commit.
        self._riders: list[Waiter] | None = None  # For the commit under way, if there is one.
        self._writing = False  # Whether that commit carries facts.

    def append(self, fact: bytes, *, status: str | None = None, parent: str | None = None) -> None:
        """Queue a fact. It is written within milliseconds, flushed or not."""
        text = fact.decode()
        with self._writer.lock:
            self._raise_if_over()
            self._queue.append(text)
            self._status = status or self._status
            self._parent = parent or self._parent
            self._writer.enqueue(self, urgent=False)

    async def flush(self) -> None:
        """Wait until every appended fact is durable. A lease that lapsed is renewed, if nobody took the run."""
        with self._writer.lock:
            self._raise_if_over()
            waiter = self._waiter(ride=not self._queue) if self._queue or self._writing else None
        if waiter:
            await waiter
        if self._lapsed():
            with self._writer.lock:
                waiter = self._waiter()
            await waiter

    async def release(self) -> None:
        """Flush and free the run. Cancelling this stops neither. A second call only waits for the first."""
        with self._writer.lock:
            if self._writer.held.get(self.run_id) is not self:  # Freed already, or lost.
                self.released = True
                if self.error:
                    raise copy(self.error)
                return
            again, self.released = self.released, True
            waiter = self._waiter(ride=again and not self._writer.has_queued(self))
        await waiter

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

    def _waiter(self, ride: bool = False) -> Waiter:
        waiter = asyncio.get_running_loop().create_future()
        if ride and self._riders is not None:
            self._riders.append(waiter)
        else:
            self._waiters.append(waiter)
            self._writer.enqueue(self, urgent=True)
        return waiter

    # The writer calls the rest, with its lock held.

    def taken(self, stored: int, safe_until: Deadline) -> None:
        self._stored, self.safe_until = stored, safe_until

    def depart(self, taking: bool) -> Write:
        """Hand what is queued to a commit. `taking` says that the same commit makes the claim."""
        added = ([], None, None) if self.error else (self._queue, self._status, self._parent)
        write = Write(self.run_id, self.holder, taking or bool(self.safe_until), self._stored, *added, self.released)
        self._riders, self._writing = self._waiters, bool(write.facts)
        self._queue, self._waiters, self._status, self._parent = [], [], None, None
        return write

    def arrive(self, write: Write, error: ToolturnError | None, safe_until: Deadline) -> list[tuple[Waiter, Any]]:
        """Take in how that commit went, and give what each waiter is to hear."""
        if error is None and (write.has_row or write.facts):
            self._stored += len(write.facts)
            self.safe_until = safe_until
        elif write.facts or isinstance(error, RunBusy):  # A mere renewal that fails loses nothing: the next may work.
            self.error = self.error or error
        waiters, self._riders, self._writing = self._riders or [], None, False
        error = self.error or error
        return [(waiter, error and copy(error)) for waiter in waiters]


def copy(error: ToolturnError) -> ToolturnError:
    return type(error)(*error.args)  # Tasks that shared one would share its traceback.
