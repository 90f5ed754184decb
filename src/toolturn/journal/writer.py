"""One thread for each journal in a process: it commits what all runs have queued, and renews their leases.

Being a thread, it keeps leases alive while an event loop is blocked. A claim's facts leave its queue in order, and
after one failure none follows, so what is stored is always a prefix of what was appended.
"""

import asyncio
import atexit
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from toolturn.errors import JournalError, RunBusy, ToolturnError
from toolturn.journal import database, tables
from toolturn.journal.database import Address, Database, Link

LEASE_SECONDS = 10.0
_LINGER_SECONDS = 0.002  # After a commit, facts that nobody waits for gather this long.
_IDLE_SECONDS = 10.0  # Then the thread ends and the connections close.

Job = Callable[[Database, float], Any]  # Runs in the commit, given its time. Returns a result or an exception.
Waiter = asyncio.Future[Any]


class Claim:
    """The sole right to add to a run. `facts` are those it had when it was claimed."""

    def __init__(self, writer: "Writer", run_id: str, holder: str) -> None:
        self.run_id = run_id
        self.facts: list[bytes] = []
        self._writer = writer
        self._holder = holder
        self._queue: list[str] = []
        self._status: str | None = None
        self._parent: str | None = None
        self._waiters: list[Waiter] = []
        self._stored = self._appended = 0
        self._safe_until: tuple[float, float] | None = None  # By two clocks. None until the run has a row.
        self._error: ToolturnError | None = None
        self._released = False

    def append(self, fact: bytes, *, status: str | None = None, parent: str | None = None) -> None:
        """Queue a fact. It is written within milliseconds, flushed or not."""
        text = fact.decode()
        with self._writer.lock:
            self._raise_if_over()
            self._queue.append(text)
            self._appended += 1
            self._status = status or self._status
            self._parent = parent or self._parent
            self._writer.enqueue(self, urgent=False)

    async def flush(self) -> None:
        """Wait until every appended fact is durable. A lease that lapsed is renewed, if nobody took the run."""
        self._raise_if_over()
        if self._stored < self._appended:
            await self._commit()
        if self._lapsed():
            await self._commit()

    async def release(self) -> None:
        """Flush and free the run. Once this has started, cancelling it stops neither."""
        if not self._released:
            self._released = True
            await self._commit()

    def check(self) -> None:
        """Raise unless the run is certainly still held. After a lapse, `flush` settles whether it is."""
        self._raise_if_over()
        if self._lapsed():
            raise RunBusy(f"The lease on run {self.run_id!r} was not renewed in time. Resume the run.")

    def _lapsed(self) -> bool:
        until = self._safe_until  # The monotonic clock stands still in a machine's sleep; the other can be set back.
        return until is not None and (time.monotonic() > until[0] or time.time() > until[1])

    def _raise_if_over(self) -> None:
        if self._error:
            raise _copy(self._error)
        if self._released:
            raise RunBusy(f"Run {self.run_id!r} was released. Claim it again to add to it.")

    async def _commit(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        if not self._writer.inherited:
            with self._writer.lock:
                self._waiters.append(waiter)
                self._writer.enqueue(self, urgent=True)
            await waiter
        if self._error:
            raise _copy(self._error)


def _copy(error: ToolturnError) -> ToolturnError:
    return type(error)(*error.args)  # Tasks that shared one would share its traceback.


class _Batch:
    """What one commit carries. Made under the writer's lock."""

    def __init__(self, claims: list[Claim], jobs: list[tuple[Claim | None, Job, Waiter]]) -> None:
        self.claims, self.jobs = claims, jobs
        self.writes: list[tables.Write] = []
        self.waiters: list[list[Waiter]] = []
        self.safe_until = (0.0, 0.0)
        taking = {claim for claim, _, _ in jobs}
        for c in claims:
            has_row = c._safe_until is not None or c in taking
            added = ([], None, None) if c._error else (c._queue, c._status, c._parent)
            self.writes.append(tables.Write(c.run_id, c._holder, has_row, c._stored, *added, c._released))
            self.waiters.append(c._waiters)
            c._queue, c._waiters, c._status, c._parent = [], [], None, None

    def commit(self, db: Database) -> tuple[list[Any], list[ToolturnError | None]]:
        safe = LEASE_SECONDS * 0.9  # Counted from before the database reads its clock, so it ends first.
        self.safe_until = time.monotonic() + safe, time.time() + safe
        now = db.begin()
        results = [job(db, now + place * 1e-6) for place, (_, job, _) in enumerate(self.jobs)]
        refusals = tables.write(db, now, LEASE_SECONDS, self.writes)
        db.execute("COMMIT")
        return results, refusals


class Writer:
    def __init__(self, address: Address) -> None:
        self.lock = threading.Lock()  # Guards the queues, here and in claims. Never held over I/O.
        self.held: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()  # A dropped one lapses.
        self.inherited = False
        self.links = Link(address), Link(address)  # One for the thread; one for reads, which commits need not wait for.
        self.me = tables.writer_name(address.remote)
        self._serial = itertools.count()
        self._dirty: dict[Claim, None] = {}
        self._jobs: list[tuple[Claim | None, Job, Waiter]] = []
        self._drains: list[threading.Event] = []
        self._bell = threading.Lock()  # Rung by releasing it: the cheapest signal between threads.
        self._running = False
        self._idle = True
        self._used = self._renewed = time.monotonic()

    def hold(self, run_id: str) -> Claim:
        """A claim that is exclusive within this process, and not yet known to the database."""
        with self.lock:
            if run_id in self.held:
                raise tables.busy(run_id)
            claim = self.held[run_id] = Claim(self, run_id, f"{self.me}{next(self._serial)}")
        return claim

    async def take(self, run_id: str, create: bool) -> tuple[Claim, int]:
        """A claim that is exclusive everywhere, and the number of facts stored."""
        if (leaving := self.held.get(run_id)) and leaving._released:
            with contextlib.suppress(ToolturnError):
                await leaving._commit()
        claim = self.hold(run_id)
        try:
            return claim, await self.submit(
                lambda db, now: tables.take(db, now, LEASE_SECONDS, run_id, self.me, claim._holder, create), claim
            )
        except asyncio.CancelledError:
            self.abandon(claim)
            raise

    def abandon(self, claim: Claim) -> None:
        """Release without waiting."""
        with self.lock:
            claim._released = True
            self.enqueue(claim, urgent=True)

    def enqueue(self, claim: Claim, *, urgent: bool) -> None:
        """Called with the lock held."""
        self._dirty[claim] = None
        if urgent or self._idle:
            self._ring()

    def submit(self, job: Job, taking: Claim | None = None) -> Waiter:
        waiter = asyncio.get_running_loop().create_future()
        with self.lock:
            self._jobs.append((taking, job, waiter))
            self._ring()
        return waiter

    def aside(self, work: Callable[[Database], database.T]) -> database.T | None:
        """Do `work` in the calling thread. None if there is no journal."""
        try:
            return self.links[1].run(work, create=False)
        finally:
            with self.lock:
                self._used = time.monotonic()
                if not self._running:
                    self._ring()  # The thread closes the connection once it is idle.

    def close(self) -> None:
        """Write what is queued and disconnect. Any later use connects again."""
        drained = threading.Event()
        with self.lock:
            if not self._running:
                return
            self._drains.append(drained)
            self._ring()
        drained.wait(database.PATIENCE_SECONDS + 5)

    def _ring(self) -> None:
        if not self._running:
            threading.Thread(target=self._run, name="toolturn-journal", daemon=True).start()
            self._running = True
        if self._bell.locked():
            self._bell.release()

    def _run(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        renewal = self._renewed + LEASE_SECONDS / 4
        self._bell.acquire(timeout=max(0, renewal - time.monotonic()) if self._idle else _LINGER_SECONDS)
        now = time.monotonic()
        with self.lock:
            self._bell.acquire(blocking=False)
            if now >= renewal:
                self._renewed = now
                self._dirty.update((claim, None) for claim in self.held.values() if claim._safe_until)
            batch = _Batch(list(self._dirty), self._jobs) if self._dirty or self._jobs else None
            drains, self._dirty, self._jobs, self._drains = self._drains, {}, [], []
            self._idle = batch is None
        if batch:
            self._commit(batch)
            self._used = now
        if not drains and now - self._used < _IDLE_SECONDS:
            return True
        used = self._used
        for link in self.links:
            link.close()
        with self.lock:
            leased = any(claim._safe_until for claim in self.held.values())
            running = self._running = bool(leased or self._dirty or self._jobs or self._drains or self._used != used)
            self._idle = self._idle or not running
        for drained in drains:
            drained.set()
        return running

    def _commit(self, batch: _Batch) -> None:
        failure: JournalError | None = None
        results: list[Any] = [None] * len(batch.jobs)
        refusals: list[ToolturnError | None] = [None] * len(batch.writes)
        if batch.jobs or any(write.has_row or write.facts for write in batch.writes):
            try:
                results, refusals = self.links[0].run(batch.commit, create=True) or (results, refusals)
            except Exception as error:
                failure = JournalError(str(error))
        outcomes: dict[asyncio.AbstractEventLoop, list[tuple[Waiter, Any]]] = {}
        with self.lock:
            for (claim, _, waiter), result in zip(batch.jobs, results, strict=True):
                outcome = _copy(failure) if failure else result
                if claim and isinstance(outcome, Exception):
                    self.forget(claim)
                elif claim:
                    claim._stored = claim._appended = outcome
                    claim._safe_until = batch.safe_until
                outcomes.setdefault(waiter.get_loop(), []).append((waiter, outcome))
            for claim, write, waiters, refusal in zip(batch.claims, batch.writes, batch.waiters, refusals, strict=True):
                # A renewal that fails loses nothing, and the next may work.
                outcome = refusal or failure
                if refusal or (failure and write.facts):
                    claim._error = claim._error or outcome
                elif not failure and (write.has_row or write.facts):
                    claim._stored += len(write.facts)
                    claim._safe_until = batch.safe_until
                if write.release or isinstance(refusal, RunBusy):
                    self.forget(claim)
                for waiter in waiters:
                    error = claim._error or outcome
                    outcomes.setdefault(waiter.get_loop(), []).append((waiter, error and _copy(error)))
        for loop, settled in outcomes.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_settle, settled)

    def forget(self, claim: Claim) -> None:
        """Called with the lock held."""
        claim._safe_until = None
        if self.held.get(claim.run_id) is claim:
            del self.held[claim.run_id]


def _settle(outcomes: list[tuple[Waiter, Any]]) -> None:
    for waiter, outcome in outcomes:
        if not waiter.done():
            (waiter.set_exception if isinstance(outcome, Exception) else waiter.set_result)(outcome)


_writers: weakref.WeakValueDictionary[Address, Writer] = weakref.WeakValueDictionary()  # Kept by threads and claims.
_writers_lock = threading.RLock()
_forking: list[Writer] = []


def writer_for(address: Address) -> Writer:
    with _writers_lock:
        writer = _writers.get(address)
        if writer is None:
            writer = _writers[address] = Writer(address)
        return writer


@atexit.register
def _close_all() -> None:
    with _writers_lock:
        writers = list(_writers.values())
    for writer in writers:
        writer.close()


def _before_fork() -> None:
    """No connection may cross a fork: the child's SQLite would count on file locks that only the parent has."""
    _writers_lock.acquire()
    _forking.extend(_writers.values())
    for writer in _forking:
        for link in writer.links:
            link.lock.acquire()
            link.close()


def _after_fork() -> None:
    while _forking:
        for link in _forking.pop().links:
            link.lock.release()
    _writers_lock.release()


def _in_child() -> None:
    for writer in _forking:
        writer.inherited, writer.lock = True, threading.Lock()
        for claim in writer.held.values():
            claim._error = RunBusy(f"Run {claim.run_id!r} is held by the process that this one was forked from.")
    _writers.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
