"""Many prompts through the one driver: a bounded number at once, under one cost cap, each result tied to its place."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from ..blocking import wait
from ..errors import APIError, UsageError
from ..limits import Limits
from ..transport.base import Transport
from ..wire.json import decode, encode
from ..wire.request import Request
from ..wire.stream import Reply
from .background import WAIT_TYPE
from .budget import Purse
from .facts import Started, Stopped
from .log import Log
from .opening import begin
from .past import content_of
from .plan import Plan
from .run import Run

BATCH_RUNS = 10_000
"""In flight at once with `batch=True`, where `concurrency` bounds only those that are running tools."""


class Fleet:
    def __init__(
        self, plan: Plan, prompts: Any, deps: Any, concurrency: int, job: str | None, max_cost: Any, batch: bool
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable | AsyncIterable):
            raise UsageError(f"map takes an iterable of prompts, not a {type(prompts).__name__}.")
        if type(concurrency) is not int or concurrency < 1:
            raise UsageError(f"concurrency must be a whole number above 0, not {concurrency!r}.")
        if job is not None and not (plan.store and isinstance(job, str) and job):
            raise UsageError("job is a name under which the journal keeps progress; give a name, and Agent a journal.")
        if batch and plan.transport.platform != "anthropic":
            raise UsageError(f"Message Batches are not available on {plan.transport.platform}; leave out batch=True.")
        assert isinstance(plan.transport, Transport)
        self.platform, self._transport = plan.transport.platform, plan.transport
        self._plan, self._deps, self._job, self._batch = plan, deps, job and _digest(job), batch
        self._purse = None
        if max_cost is not None:
            self._purse = Purse(Decimal(str(Limits(cost=max_cost).cost)), plan.prefix.model, batch, self._parked)
        self._prompts = aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)
        self._indexes = itertools.count()
        self._room = max(concurrency, BATCH_RUNS) if batch else concurrency
        self._working = asyncio.Semaphore(concurrency)
        self._unparked = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: list[Run[Any]] = []
        self._changed, self._warm = asyncio.Event(), asyncio.Event()
        self._opened = self._warming = self._pulling = self._exhausted = False
        self._failure: BaseException | None = None
        self._batches: Any = None

    async def runs(self) -> AsyncIterator[Run[Any]]:
        try:
            while runs := await self._step(self._take()):
                for run in runs:
                    yield run
        finally:
            await self._close()

    def runs_sync(self) -> Iterator[Run[Any]]:
        try:
            while runs := wait(self._step(self._take())):  # Prompts are read here: a cursor belongs to its thread.
                yield from runs
        finally:
            wait(self._close())

    def _wants(self) -> int:
        return 0 if self._exhausted or self._failure else self._room

    def _take(self) -> list[Any]:
        taken: list[Any] = []
        if isinstance(self._prompts, Iterator):
            try:
                taken.extend(itertools.islice(self._prompts, self._wants()))
            except Exception as error:  # Raised once the runs that are under way have been handed over.
                self._failure = error
        return taken

    async def _step(self, prompts: list[Any]) -> list[Run[Any]]:
        """Start these, and return the runs that have ended, waiting for one if need be. Empty at the very end."""
        if not self._opened:
            await self._open()
        for prompt in prompts:
            self._start(prompt)
        if isinstance(self._prompts, AsyncIterator) and not self._pulling and self._wants():
            self._pulling = True
            self._spawn(self._pull(self._prompts))
        while self._tasks and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        ended, self._ended = self._ended, []
        self._room += len(ended)
        if self._failure and not ended:
            raise self._failure
        return ended

    async def _open(self) -> None:
        self._opened = True
        plan, store, prefix = self._plan, self._job and self._plan.store, self._plan.prefix
        if store:
            output = plan.output and plan.output.instruction
            agent = _digest(
                [prefix.model, prefix.system, prefix.tools, prefix.params, plan.tool_choice, output]
            ).encode()
            if await store.put(f"job/{self._job}", agent, replace=False) != agent:
                raise UsageError(
                    "This job was begun with another model, system prompt, tools or parameters, so its answers "
                    "would be mixed. Give the job a new name, or restore the agent."
                )
        if self._batch:
            from ..transport.batches import Batches

            ledger = decode((store and await store.get(f"job/{self._job}/batches")) or b"{}")
            self._batches = Batches(
                self._transport, ledger, partial(store.put, f"job/{self._job}/batches") if store else None
            )
            # A batch takes no background calls, so such tools are called like any other.
            prefix = prefix.replace(tools=[tool for tool in prefix.tools if tool.get("type") != WAIT_TYPE])
        if not (prefix.cache and (prefix.system or prefix.tools)):
            self._warm.set()
        self._plan = dataclasses.replace(plan, prefix=prefix, transport=self, purse=self._purse)

    async def _pull(self, prompts: AsyncIterator[Any]) -> None:
        try:
            while self._wants():
                self._start(await anext(prompts))
        except StopAsyncIteration:
            self._exhausted = True
        finally:
            self._pulling = False

    def _start(self, prompt: Any) -> None:
        self._room -= 1
        self._unparked += 1
        self._spawn(self._serve(next(self._indexes), prompt))

    def _spawn(self, work: Any) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._failure = self._failure or (None if task.cancelled() else task.exception())
            self._changed.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    async def _serve(self, index: int, prompt: Any) -> None:
        try:
            async with self._working:
                run = await self._run(index, prompt)
        finally:
            self._park()
        run.index = index
        self._exhausted |= run.reason == "max_cost"
        self._ended.append(run)

    async def _run(self, index: int, prompt: Any) -> Run[Any]:
        try:
            prompt = content_of(prompt)
        except UsageError as error:
            facts = [Started("", self._plan.prefix.model, f"{prompt!r:.200}"), Stopped("failed", str(error))]
            return Run(Log(f"prompt_{index}", None, facts))  # type: ignore[arg-type]
        run_id = self._job and f"job_{self._job}_{index}_{_digest(prompt)}"
        driver = await begin(self._plan, prompt, None, self._deps, run_id, None)
        if self._purse:
            self._purse.charge(driver.state.bills)  # From an earlier go at this job.
        try:
            run = await driver.run()
        except APIError as error:
            return error.run  # type: ignore[no-any-return]
        for turn in range(len(driver.state.bills)) if self._batches else ():
            self._batches.ledger.pop(f"{driver.state.start.key}-{turn}", None)
        return run

    async def send(self, request: Request, reply: Reply, idle: float) -> None:
        """The runs' transport."""
        if self._batches:
            async with self._parked():
                await self._batches.send(request, reply, idle)
        elif self._warming or self._warm.is_set():
            await self._warm.wait()
            await self._transport.send(request, reply, idle)
        else:
            # A cache entry exists only once its response has begun. Until then, every request would pay to write it.
            self._warming = True
            try:
                await self._transport.send(request, reply, idle, self._warm.set)
            finally:
                self._warm.set()

    @contextlib.asynccontextmanager
    async def _parked(self) -> AsyncIterator[None]:
        """The run can do nothing until a batch has ended."""
        self._park()
        self._working.release()
        try:
            yield
        finally:
            self._unparked += 1
            await asyncio.shield(self._working.acquire())

    def _park(self) -> None:
        self._unparked -= 1
        if self._batches and self._unparked <= 0:
            asyncio.get_running_loop().call_soon(self._batches.submit)

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._batches:
            await self._batches.close()


def _digest(value: Any) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:16]
