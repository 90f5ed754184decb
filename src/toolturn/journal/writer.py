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
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

from ..errors import JournalError, RunBusy, ToolturnError
from . import tables
from .claim import Claim, Deadline
from .database import Address, Database, T

LEASE_SECONDS = 10.0
_LINGER_SECONDS = 0.002  # After a commit, facts that nobody waits for gather this long.
_IDLE_SECONDS = 10.0  # Then the thread ends and the connections close.
_EXIT_SECONDS = 5.0  # How long an exit waits for facts that nobody flushed.

Job = Callable[[Database, float], Any]  # Runs in a commit, given its time. Returns a result or an exception.


class Commit:
    """What one transaction carries, who waits for it, and at last how it went: for each job, and for each holder."""

    def __init__(self) -> None:
        self.claims: dict[Claim, None] = {}
        self.jobs: list[Job] = []
        self.waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        self.closers: list[threading.Event] = []
        self.outcomes: dict[Job | str, Any] = {}


class Writer:
    def __init__(self, address: Address) -> None:
        self.lock = threading.RLock()  # Guards the queues, here and in claims. Never held over I/O.
        self.held: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()  # A dropped one lapses.
        self.links = _link(address), _link(address)  # For the thread; for reads, which commits need not wait for.
        self.me = tables.writer_name(remote=bool(address.url))
        self._serial = itertools.count()
        self._next = Commit()
        self._bell = threading.Lock()  # Rung by releasing it: the cheapest signal between threads.
        self._running, self._idle = False, True
        self._used = self._renewed = time.monotonic()

    def hold(self, run_id: str) -> Claim:
        """A claim that is exclusive within this process, and not yet known to the database."""
        with self.lock:
            if run_id in self.held:
                raise tables.busy(run_id)
            claim = self.held[run_id] = Claim(self, run_id, f"{self.me}{next(self._serial)}")
        return claim

    async def take(self, run_id: str, create: bool) -> Claim:
        """A claim that is exclusive everywhere."""
        if (leaving := self.held.get(run_id)) and leaving.released:
            with contextlib.suppress(ToolturnError):
                await leaving.release()
        claim = self.hold(run_id)

        def job(db: Database, now: float) -> int | Exception:
            return tables.take(db, now, LEASE_SECONDS, run_id, self.me, claim.holder, create)

        with self.lock:  # In one step, or a renewal could come before the lease.
            claim.safe_until, taking = _deadline(), self.submit(job)
        try:
            stored = await taking
        except ToolturnError:
            self.forget(claim)
            raise
        except asyncio.CancelledError:
            claim.abandon()
            raise
        with self.lock:
            claim.stored = stored
        return claim

    def submit(self, job: Job) -> Awaitable[Any]:
        with self.lock:
            self._next.jobs.append(job)
            return self.outcome(self._next, job)

    def enqueue(self, claim: Claim) -> Commit:
        with self.lock:
            self._next.claims[claim] = None
            if self._idle:
                self._ring()
            return self._next

    def forget(self, claim: Claim) -> None:
        with self.lock:
            if self.held.get(claim.run_id) is claim:
                del self.held[claim.run_id]

    async def outcome(self, commit: Commit, of: Job | str) -> Any:
        """Have the commit made now, and give or raise what came of one part of it."""
        waiter = None
        with self.lock:
            if not commit.outcomes:
                loop = asyncio.get_running_loop()
                commit.waiters.setdefault(loop, []).append(waiter := loop.create_future())
                if commit is self._next:
                    self._ring()
        if waiter:
            await waiter
        if isinstance(outcome := commit.outcomes[of], Exception):
            raise copy(outcome)
        return outcome

    def aside(self, work: Callable[..., T], *args: Any) -> T | None:
        """Do `work(db, *args)` in the calling thread. None if there is no journal."""
        try:
            return self.links[1].run(lambda db: work(db, *args), create=False)
        finally:
            with self.lock:
                self._used = time.monotonic()
                if not self._running:
                    self._ring()  # The thread closes the connection once it is idle.

    def close(self, seconds: float) -> None:
        """Write what is queued and disconnect. Any later use connects again."""
        with self.lock:
            if not self._running:
                return
            self._next.closers.append(closed := threading.Event())
            self._ring()
        closed.wait(seconds)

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
            commit, self._next = self._next, Commit()
            if now >= renewal:
                self._renewed = now
                commit.claims.update((claim, None) for claim in self.held.values() if claim.safe_until)
            writes = [claim.depart() for claim in commit.claims]
            self._idle = not (writes or commit.jobs)
        if not self._idle:
            self._make(commit, writes)
            self._used = now
        return self._rest(commit.closers) if commit.closers or now - self._used > _IDLE_SECONDS else True

    def _make(self, commit: Commit, writes: list[tables.Write]) -> None:
        def transact(db: Database) -> tuple[Deadline, list[Any], list[Any]]:
            safe_until, now = _deadline(), db.begin()
            results = [job(db, now + place * 1e-6) for place, job in enumerate(commit.jobs)]
            errors = tables.write(db, now, LEASE_SECONDS, writes)
            db.execute("COMMIT")
            return safe_until, results, errors

        made = failure = None
        try:
            if commit.jobs or any(write.has_row or write.facts for write in writes):
                made = self.links[0].run(transact, create=True)
        except Exception as error:
            failure = JournalError(str(error))  # With no traceback, which would keep the claims alive.
        safe_until, results, errors = made or ((0, 0), [failure] * len(commit.jobs), [failure] * len(writes))
        with self.lock:
            commit.outcomes = dict(zip(commit.jobs, results, strict=True))
            for claim, write, refusal in zip(commit.claims, writes, errors, strict=True):
                claim.arrive(write, refusal, safe_until)
                commit.outcomes[claim.holder] = claim.error or refusal
            commit.claims.clear()  # Or a claim, through its last commit, would keep the others alive.
        for loop, waiters in commit.waiters.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_wake, waiters)

    def _rest(self, closers: list[threading.Event]) -> bool:
        """Disconnect, and say whether the thread is still needed."""
        used = self._used
        for link in self.links:
            link.close()
        with self.lock:
            leased = any(claim.safe_until for claim in self.held.values())
            queued = self._next.claims or self._next.jobs or self._next.closers
            running = self._running = bool(leased or queued or self._used != used)
            self._idle = self._idle or not running
        for closed in closers:
            closed.set()
        return running


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def _deadline() -> Deadline:
    """Counted from before the database reads its clock, so it comes before the end of the lease."""
    return time.monotonic() + LEASE_SECONDS * 0.9, time.time() + LEASE_SECONDS * 0.9


def _link(address: Address) -> Database:
    if address.url:
        from .postgres import Postgres

        return Postgres(address)
    from .sqlite import SQLite

    return SQLite(address)


_writers: weakref.WeakValueDictionary[Address, Writer] = weakref.WeakValueDictionary()  # Kept by threads and claims.
_writers_lock = threading.RLock()
_forking = contextlib.ExitStack()


def writer_for(address: Address) -> Writer:
    with _writers_lock:
        return _writers.get(address) or _writers.setdefault(address, Writer(address))


@atexit.register
def _close_all() -> None:
    with _writers_lock:
        writers = list(_writers.values())
    for writer in writers:
        writer.close(_EXIT_SECONDS)


def _before_fork() -> None:
    """No connection may cross a fork: the child's SQLite would count on file locks that only the parent has."""
    _forking.enter_context(_writers_lock)
    for writer in _writers.values():
        for link in writer.links:
            _forking.enter_context(link.lock)
            link.close()


def _after_fork() -> None:
    _forking.pop_all().close()


def _in_child() -> None:
    for writer in _writers.values():
        writer.lock = threading.RLock()
        for claim in writer.held.values():
            claim.error = RunBusy(f"Run {claim.run_id!r} is held by the process that this one was forked from.")
        writer.held.clear()
    _writers.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
