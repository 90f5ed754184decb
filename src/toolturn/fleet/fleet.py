"""Many prompts through the one driver: a bounded number at once, under one cost cap, each result tied to its place.

A prompt is read, and a batch is made, only while the caller is asking for a run, so a slow caller holds the job back.
"""

import asyncio
import contextlib
import dataclasses
import sys
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ..blocking import background_loop, wait, wind_up
from ..errors import APIError, UsageError
from ..loop.background import WAIT_TYPE
from ..loop.budget import JOB_OUT_OF_MONEY
from ..loop.facts import Fact, Started, Stopped
from ..loop.log import Log
from ..loop.opening import begin
from ..loop.past import content_of
from ..loop.plan import Plan
from ..loop.purse import Purse
from ..loop.run import Run
from ..tools.signatures.functions import is_async
from ..tools.vetting import callback
from ..transport.base import Sender, Transport
from ..wire.request import Request
from .job import Job, Placed
from .warming import SHORTEST_PREFIX, Warming

if TYPE_CHECKING:
    from ..transport.batches import Batches
    from .backlog import Backlog
    from .rounds import Rounds

BATCH_RUNS = 10_000
"""In flight at once with `batch=True`, where `concurrency` bounds only those that are running tools."""
QUIET_SECONDS, INPUT_SECONDS = 0.02, 1
"""A round goes once nothing has moved for the first of these, or the second if async input may bring more."""


class Fleet:
    def __init__(
        self, plan: Plan, prompts: Any, deps: Any, concurrency: int, job: str | None, max_cost: Any, batch: bool
    ) -> None:
        _check(plan, prompts, concurrency, max_cost, batch)
        self._plan, self._deps, self._concurrency, self._batch = plan, deps, concurrency, batch
        self._job = None if job is None else Job(plan, job)
        self._purse = None if max_cost is None else Purse(Decimal(str(max_cost)), plan.prefix.model, batch=batch)
        self._prompts = aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)
        self._room = max(concurrency, BATCH_RUNS) if batch else concurrency
        self._started = 0
        self._last = sys.maxsize
        """How many prompts are started in all, once the input or the money has ended."""
        self._out_of_money = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._reader: asyncio.Task[None] | None = None
        self._round: asyncio.Task[None] | None = None
        self._rounds: Rounds | None = None
        self._batches: Batches | None = None
        self._backlog: Backlog | None = None
        self._collecting: asyncio.Task[None] | None = None
        self._ended: list[Run[Any]] = []
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        """Raised once the runs that are under way have been handed over."""

    async def runs(self) -> AsyncIterator[Run[Any]]:
        try:
            await self._open()
            while True:
                self._take(self._start)
                if not (runs := await self._step()) and not self._wanted():
                    return
                for run in runs:
                    yield run
        finally:
            await self._close()

    def runs_sync(self) -> Iterator[Run[Any]]:
        loop = background_loop()
        try:
            wait(self._open(), loop)
            while True:
                # Read here, as a cursor belongs to its thread.
                self._take(lambda prompt: loop.call_soon_threadsafe(self._start, prompt))
                if not (runs := wait(self._step(), loop)) and not self._wanted():
                    return
                yield from runs
        finally:
            wind_up(self._close, loop)

    async def _open(self) -> None:
        plan, job, prefix = self._plan, self._job, self._plan.prefix
        assert isinstance(plan.transport, Transport)
        sender: Sender = plan.transport
        if job:
            await job.open(plan.transport.url, self._purse, self._batch)
        if not self._batch and (prefix.cache or prefix.markers) and prefix.tokens >= SHORTEST_PREFIX:
            sender = Warming(plan.transport)
        if self._batch or (job and job.ledger):
            from ..transport.batches import Batches
            from .backlog import Backlog
            from .rounds import Rounds

            self._batches = Batches(plan.transport, job.ledger if job else {}, job.save_ledger if job else None)
            if self._batch:
                sender = self._rounds = Rounds(self._batches, self._concurrency, self._changed.set)
                # A batch takes no background calls, so such tools are called like any other.
                prefix = prefix.replace(tools=[tool for tool in prefix.tools if tool.get("type") != WAIT_TYPE])
                if self._purse:
                    self._purse.waiting = self._rounds.parked
            if self._batches.ledger:
                sender = self._backlog = Backlog(self._batches, sender, self._purse)
        hooks = dataclasses.replace(plan.hooks, approver=_one_at_a_time(plan.hooks.approver))
        self._plan = dataclasses.replace(plan, prefix=prefix, transport=sender, purse=self._purse, hooks=hooks)

    def _wanted(self) -> int:
        return 0 if self._failure else max(0, min(self._room, self._last - self._started))

    def _take(self, start: Callable[[Any], Any]) -> None:
        """From input that is not async. If that is slow, each prompt starts as it comes, and no result waits long."""
        if isinstance(self._prompts, AsyncIterator):
            return
        slow_from = time.monotonic() + QUIET_SECONDS
        try:
            for _ in range(self._wanted()):
                start(next(self._prompts))
                if self._ended and time.monotonic() > slow_from:
                    break
        except StopIteration:
            self._last = 0
        except Exception as error:
            self._failure, self._last = error, 0

    async def _read(self, prompts: AsyncIterator[Any]) -> None:
        try:
            while self._wanted():
                self._start(await anext(prompts))
        except StopAsyncIteration:
            self._last = 0

    async def _step(self) -> list[Run[Any]]:
        """The runs that have ended, waiting for one if need be. Empty if none is under way."""
        if isinstance(self._prompts, AsyncIterator) and self._wanted() and not _live(self._reader):
            self._reader = self._spawn(self._read(self._prompts))
        while self._tasks and not self._ended:
            if self._reader and not self._wanted():
                self._reader.cancel()  # It may be waiting for a prompt that will not be run.
            await self._wait()
        ended, self._ended = self._ended, []
        self._room += len(ended)
        if self._failure and not ended:
            raise self._failure
        return ended

    async def _wait(self) -> None:
        """For anything to change. If nothing can before the next round of batches, that goes."""
        self._changed.clear()
        rounds = self._rounds if self._rounds and self._rounds.due and not _live(self._round) else None
        try:
            async with asyncio.timeout((INPUT_SECONDS if _live(self._reader) else QUIET_SECONDS) if rounds else None):
                await self._changed.wait()
        except TimeoutError:
            if rounds and not self._changed.is_set():
                self._round = self._spawn(rounds.batches.round())

    def _start(self, prompt: Any) -> None:
        """With no money left, a placed prompt is passed over unless an earlier go has a run for it."""
        job = self._job
        if not (self._out_of_money and job and isinstance(prompt, Placed) and job.run_id(*prompt) not in job.begun):
            self._spawn(self._serve(self._started, prompt))
            self._room -= 1
        self._started += 1

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        failure = None if task.cancelled() else task.exception()
        self._failure = self._failure or failure
        self._changed.set()

    async def _serve(self, index: int, prompt: Any) -> None:
        async with self._rounds.seated() if self._rounds else contextlib.nullcontext():
            run = await self._run(index, prompt)
        run.index = index
        if (run.status, run.reason) == JOB_OUT_OF_MONEY:  # The answers of earlier goes are still handed over.
            self._out_of_money = True
            anywhere = self._job and self._job.begun and isinstance(prompt, Placed)  # Their ids hold no index.
            if not anywhere:
                self._last = min(self._last, self._job.reached if self._job else 0)
        self._ended.append(run)

    async def _run(self, index: int, prompt: Any) -> Run[Any]:
        job = self._job
        place, prompt = prompt if isinstance(prompt, Placed) else (index, prompt)
        try:
            run_id = job.run_id(place, content_of(prompt)) if job else None
            stored = await job.stored(run_id) if job and run_id else None
            if job and stored and job.settled(stored):
                return stored
            if self._backlog and (stored or self._purse):
                await self._collected(self._backlog)
            driver = await begin(self._plan, prompt, None, self._deps, run_id, None)
        except UsageError as error:
            facts: list[Fact] = [
                Started("", self._plan.prefix.model, f"{prompt!r:.200}"),
                Stopped("failed", str(error)),
            ]
            return Run(Log(f"prompt_{index}", None, facts))
        try:
            return await driver.run()
        except (APIError, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # Otherwise an approver raised it.
                raise
            return error.run  # type: ignore[no-any-return, union-attr]

    async def _collected(self, backlog: "Backlog") -> None:
        if not self._collecting:
            prefix = self._plan.prefix
            self._collecting = self._spawn(backlog.collect(Request(b"", prefix.headers, prefix.model)))
        if _live(self._collecting):
            async with self._rounds.parked() if self._rounds else contextlib.nullcontext():
                await asyncio.wait([self._collecting])
        self._collecting.result()

    async def _close(self) -> None:
        for task in self._tasks - {self._round}:
            task.cancel()
        async with contextlib.AsyncExitStack() as afterwards:
            if self._job:
                afterwards.push_async_callback(self._job.close)
            try:
                if self._batches:
                    await self._batches.settle()
            finally:
                if self._round:
                    self._round.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._batches:
                await self._batches.close()


def _one_at_a_time(approver: Any) -> Any:
    """One that blocks may be asking at the keyboard, where an answer could be taken for another run's."""
    if approver is None or is_async(approver):
        return approver
    turn = asyncio.Lock()

    async def in_turn(call: Any) -> Any:
        async with turn:
            return await callback(approver, call)

    return in_turn


def _live(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


def _check(plan: Plan, prompts: Any, concurrency: Any, max_cost: Any, batch: bool) -> None:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable | AsyncIterable):
        raise UsageError(f"map takes an iterable of prompts, such as a list, not a {type(prompts).__name__}.")
    if type(concurrency) is not int or concurrency < 1:
        raise UsageError(f"concurrency must be a whole number above 0, not {concurrency!r}.")
    if max_cost is not None and not (type(max_cost) in (int, float, Decimal) and float(max_cost) >= 0):
        raise UsageError(f"max_cost must be a number of dollars from 0 up, not {max_cost!r}.")
    if batch and plan.prefix.platform != "anthropic":
        raise UsageError(f"Message Batches are not available on {plan.prefix.platform}; leave out batch=True.")
