"""One thread for each journal in a process: it commits what all runs have queued, and renews their leases.

Being a thread, it keeps leases alive while an event loop is blocked. It wakes a loop once for each commit that the
loop waits for, and otherwise never.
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
from toolturn.journal import tables
from toolturn.journal.claim import Claim, Waiter
from toolturn.journal.database import Address, Database, Link, T

LEASE_SECONDS = 10.0
_LINGER_SECONDS = 0.002  # After a commit, facts that nobody waits for gather this long.
_IDLE_SECONDS = 10.0  # Then the thread ends and the connections close.
_EXIT_SECONDS = 5.0  # How long an exit waits for facts that nobody flushed.

Job = Callable[[Database, float], Any]  # Runs in the commit, given its time. Returns a result or an exception.


class _Batch:
    """What one commit carries. Made and settled under the writer's lock."""

    def __init__(self, claims: list[Claim], jobs: list[tuple[Claim | None, Job, Waiter]]) -> None:
        taking = {claim for claim, _, _ in jobs}
        self.claims, self.jobs = claims, jobs
        self.writes = [claim.depart(claim in taking) for claim in claims]
        self.results: list[Any] = []
        self.errors: list[ToolturnError | None] = [None] * len(claims)
        self.safe_until = (0.0, 0.0)

    def commit(self, link: Link) -> None:
        try:
            if self.jobs or any(write.has_row or write.facts for write in self.writes):
                link.run(self._transact, create=True)
        except Exception as error:
            self.results = [JournalError(str(error)) for _ in self.jobs]
            self.errors = [JournalError(str(error))] * len(self.writes)

    def _transact(self, db: Database) -> None:
        safe = LEASE_SECONDS * 0.9  # Counted from before the database reads its clock, so it ends before the lease.
        self.safe_until = time.monotonic() + safe, time.time() + safe
        now = db.begin()
        self.results = [job(db, now + place * 1e-6) for place, (_, job, _) in enumerate(self.jobs)]
        self.errors = tables.write(db, now, LEASE_SECONDS, self.writes)
        db.execute("COMMIT")

    def settle(self, forget: Callable[[Claim], None]) -> list[tuple[Waiter, Any]]:
        outcomes = []
        for (claim, _, waiter), result in zip(self.jobs, self.results, strict=True):
            if claim and isinstance(result, Exception):
                forget(claim)
            elif claim:
                claim.taken(result, self.safe_until)
            outcomes.append((waiter, result))
        for claim, write, error in zip(self.claims, self.writes, self.errors, strict=True):
            outcomes += claim.arrive(write, error, self.safe_until)
            if write.release or isinstance(error, RunBusy):
                forget(claim)
        return outcomes


class Writer:
    def __init__(self, address: Address) -> None:
        self.lock = threading.Lock()  # Guards the queues, here and in claims. Never held over I/O.
        self.held: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()  # A dropped one lapses.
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
        if (leaving := self.held.get(run_id)) and leaving.released:
            with contextlib.suppress(ToolturnError):
                await leaving.release()
        claim = self.hold(run_id)
        try:
            return claim, await self.submit(
                lambda db, now: tables.take(db, now, LEASE_SECONDS, run_id, self.me, claim.holder, create), claim
            )
        except asyncio.CancelledError:
            self.abandon(claim)
            raise

    def abandon(self, claim: Claim) -> None:
        """Release without waiting."""
        with self.lock:
            claim.released = True
            self.enqueue(claim, urgent=True)

    def enqueue(self, claim: Claim, *, urgent: bool) -> None:
        """Called with the lock held."""
        self._dirty[claim] = None
        if urgent or self._idle:
            self._ring()

    def has_queued(self, claim: Claim) -> bool:
        return claim in self._dirty

    def submit(self, job: Job, taking: Claim | None = None) -> Waiter:
        waiter = asyncio.get_running_loop().create_future()
        with self.lock:
            self._jobs.append((taking, job, waiter))
            self._ring()
        return waiter

    def aside(self, work: Callable[[Database], T]) -> T | None:
        """Do `work` in the calling thread. None if there is no journal."""
        try:
            return self.links[1].run(work, create=False)
        finally:
            with self.lock:
                self._used = time.monotonic()
                if not self._running:
                    self._ring()  # The thread closes the connection once it is idle.

    def close(self, seconds: float) -> None:
        """Write what is queued and disconnect. Any later use connects again."""
        drained = threading.Event()
        with self.lock:
            if not self._running:
                return
            self._drains.append(drained)
            self._ring()
        drained.wait(seconds)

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
        """One wait and at most one commit. Its own function, so that no claim stays referenced through the wait."""
        renewal = self._renewed + LEASE_SECONDS / 4
        self._bell.acquire(timeout=max(0, renewal - time.monotonic()) if self._idle else _LINGER_SECONDS)
        now = time.monotonic()
        with self.lock:
            self._bell.acquire(blocking=False)
            if now >= renewal:
                self._renewed = now
                self._dirty.update((claim, None) for claim in self.held.values() if claim.safe_until)
            batch = _Batch(list(self._dirty), self._jobs) if self._dirty or self._jobs else None
            drains, self._dirty, self._jobs, self._drains = self._drains, {}, [], []
            self._idle = batch is None
        if batch:
            self._commit(batch)
            self._used = now
        return self._rest(drains) if drains or now - self._used > _IDLE_SECONDS else True

    def _rest(self, drains: list[threading.Event]) -> bool:
        """Disconnect, and say whether the thread is still needed."""
        used = self._used
        for link in self.links:
            link.close()
        with self.lock:
            leased = any(claim.safe_until for claim in self.held.values())
            running = self._running = bool(leased or self._dirty or self._jobs or self._drains or self._used != used)
            self._idle = self._idle or not running
        for drained in drains:
            drained.set()
        return running

    def _commit(self, batch: _Batch) -> None:
        batch.commit(self.links[0])
        with self.lock:
            outcomes = batch.settle(self.forget)
        for loop in {waiter.get_loop() for waiter, _ in outcomes}:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_deliver, [pair for pair in outcomes if pair[0].get_loop() is loop])

    def forget(self, claim: Claim) -> None:
        """Called with the lock held."""
        if self.held.get(claim.run_id) is claim:
            del self.held[claim.run_id]


def _deliver(outcomes: list[tuple[Waiter, Any]]) -> None:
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
        writer.close(_EXIT_SECONDS)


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
        writer.lock = threading.Lock()
        for claim in writer.held.values():
            claim.error = RunBusy(f"Run {claim.run_id!r} is held by the process that this one was forked from.")
        writer.held.clear()
    _writers.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
