"""The worker: it takes a run, applies its orders, and drives it until it ends or waits.

Only a cancel in the journal cancels a run. A worker that stops, or that Temporal gave up on, leaves the run at its next
request or call and records no ending, so the next worker goes on from there.
"""

import asyncio
import contextlib
import logging
import math
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from ..agent import Agent
from ..errors import DefinitionError, JournalError, RunBusy, UsageError
from ..loop import opening
from ..loop.decisions import decide, resumed
from ..loop.driver import Driver
from ..loop.facts import CallStarted, Fact, Nested, Stopped
from ..loop.log import Log, replayed
from ..loop.plan import Plan
from . import workflow
from .orders import Orders, store_of
from .queue import queue_of

CANCEL_POLL_SECONDS = 1.0

logger = logging.getLogger("toolturn")


def worker(
    agent: Agent[Any],
    client: Client,
    *,
    queue: str | None = None,
    deps: Any = None,
    concurrency: int = 100,
    grace: float = 25,
) -> Worker:
    """A Temporal worker for the agent's runs on `queue`: `await worker(...).run()`, or `async with worker(...)`.

    Args:
        queue: By default, one that only this agent has.
        concurrency: How many runs it drives at once. Those that wait do not count.
        grace: The seconds that running calls and replies get to finish once it is shut down.
    """
    if type(concurrency) is not int or concurrency < 1 or not 0 <= grace < math.inf:
        raise UsageError("A worker needs a concurrency of 1 or more, and a grace of 0 seconds or more.")
    return Worker(
        client,
        task_queue=queue_of(agent._plan, queue),
        workflows=[workflow.RunWorkflow],
        activities=[_Advancer(agent._plan, deps, grace).advance],
        max_concurrent_activities=concurrency,
        max_cached_workflows=0,  # Or a waiting run would be tied to a worker, which may be gone by its decision.
        max_heartbeat_throttle_interval=timedelta(seconds=workflow.SILENCE_SECONDS / 3),
        graceful_shutdown_timeout=timedelta(seconds=grace),
    )


class _Visit(Log):
    """The log of a run that this worker may have to leave. What leaving does to the driver is not stored."""

    leaving = False
    tenure: asyncio.Task[None] | None = None
    """Once this has ended or is cancelled, as when the event loop closes, the run is left as a crash would leave it."""

    def append(self, fact: Fact) -> None:
        inner = fact
        while isinstance(inner, Nested):
            inner = inner.fact
        if not (
            (self.tenure and (self.tenure.done() or self.tenure.cancelling()))
            or (isinstance(inner, CallStarted) and self.leaving)  # The `save` that follows it will refuse.
            or (isinstance(inner, Stopped) and inner.reason in (RunBusy.__name__, JournalError.__name__))
        ):
            super().append(fact)

    async def save(self) -> None:
        if self.leaving:
            raise RunBusy(f"Run {self.id} is left for another worker.")
        await super().save()


class _Advancer:
    def __init__(self, plan: Plan, deps: Any, grace: float) -> None:
        self._store, self._plan, self._deps, self._grace = store_of(plan), plan, deps, grace

    @activity.defn(name=workflow.ADVANCE)
    async def advance(self, run_id: str, cancel: bool) -> str:
        heart = asyncio.create_task(_beat())
        try:
            return await self._visit(run_id, cancel)
        except (Exception, asyncio.CancelledError) as error:
            if not isinstance(error, RunBusy | asyncio.CancelledError):
                logger.warning("Run %s could not be advanced", run_id, exc_info=True)
            kind, unknown_run = type(error).__name__, isinstance(error, UsageError)
        finally:
            heart.cancel()
        # Raised out here, since Temporal would store the text of the error that is being handled.
        raise ApplicationError(kind, type=kind, non_retryable=unknown_run, category=ApplicationErrorCategory.BENIGN)

    async def _visit(self, run_id: str, cancel: bool) -> str:
        if cancel:  # Another worker may hold the run.
            await (await Orders.load(self._plan, run_id)).cancel()
        held = await opening._claim(self._store, run_id, create=False)
        log = _Visit(run_id, self._store, held.facts)
        log.hold(held._claim)
        try:
            state = replayed(run_id, log.facts)
            driver = Driver(self._plan, log, state, self._deps, self._plan.limits)
            orders = Orders(self._plan, log, state)
            if await _open(driver, orders):
                await self._drive(driver, log, orders)
        finally:
            await log.release()
        assert state.stopped
        return state.stopped.status

    async def _drive(self, driver: Driver, log: _Visit, orders: Orders) -> None:
        driving = asyncio.create_task(driver.drive())

        def stop() -> None:
            if not driver.closing:
                driver.calls.stopping = True
                driving.cancel()

        async def until_cancelled() -> None:
            while not driver.calls.stopping:
                await asyncio.sleep(CANCEL_POLL_SECONDS)
                with contextlib.suppress(JournalError):
                    if await orders.cancelled():
                        stop()

        async def until_shutdown() -> None:
            await activity.wait_for_worker_shutdown()
            log.leaving = True
            await asyncio.sleep(self._grace)
            stop()

        listening, log.tenure = asyncio.create_task(until_cancelled()), asyncio.create_task(until_shutdown())
        while not driving.done():
            try:
                await asyncio.wait([driving])
            except asyncio.CancelledError:  # Temporal has given up on this attempt. The calls under way may finish.
                log.leaving = True
        cut_off, error = log.tenure.done(), None if driving.cancelled() else driving.exception()
        listening.cancel()
        log.tenure.cancel()
        if isinstance(error, RunBusy | JournalError):
            raise error
        if cut_off:
            raise RunBusy(f"Run {log.id} is left for another worker.")
        if error:  # It is in the journal as the run's ending, after the driver's own retries.
            logger.warning("Run %s failed", log.id, exc_info=error)


async def _open(driver: Driver, orders: Orders) -> bool:
    """Apply the run's orders, and say whether there is anything to drive. If not, nothing is written."""
    state, tools = driver.state, driver.calls.tools
    cancelled = driver.calls.stopping = await orders.cancelled()
    decisions = {} if cancelled else await orders.decisions()
    if state.stopped and not (cancelled or decisions):
        return False
    driver.record(resumed(tools, state))
    for id, decision in decisions.items():
        try:
            driver.decided(decide(tools, state, id, decision, driver.calls.encode, driver.log.added))
        except (DefinitionError, UsageError) as error:  # This worker's tools are not those that the client checked.
            logger.warning("A decision for run %s was dropped: %s", driver.log.id, error)
            await orders.withdraw(id)
    return True


async def _beat() -> None:
    while True:
        await asyncio.sleep(workflow.SILENCE_SECONDS / 6)
        activity.heartbeat()
