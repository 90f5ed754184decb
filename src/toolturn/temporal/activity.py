"""The worker: it takes a run, applies its orders, and drives it until it ends or waits.

Only a cancel in the journal cancels a run. A worker that stops, or that Temporal gave up on, leaves the run at its next
request or call and records no ending, so the next worker goes on from there.
"""

import asyncio
from datetime import timedelta
from itertools import takewhile
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from ..agent import Agent
from ..errors import DefinitionError, JournalError, RunBusy, UsageError
from ..journal.store import Store
from ..logger import logger
from ..loop import opening
from ..loop.decisions import decide, resumed
from ..loop.driver import Driver
from ..loop.facts import CallFinished, CallStarted, Fact, Nested, Replied, Resumed, Stopped
from ..loop.log import Log
from ..loop.orders import Orders
from ..loop.plan import Plan
from ..loop.stored import replayed
from . import workflow

CANCEL_POLL_SECONDS = 1.0
MAX_RESTARTS = 5  # With no progress. Or a tool that kills its worker would go on to kill every other.


def worker(
    agent: Agent[Any], client: Client, *, queue: str, deps: Any = None, concurrency: int = 100, grace: float = 25
) -> Worker:
    """A Temporal worker for the agent's runs on `queue`: `await worker(...).run()`, or `async with worker(...)`.

    Args:
        concurrency: How many runs it drives at once. Those that wait do not count.
        grace: The seconds that running calls and replies get to finish once it is shut down.
    """
    shared_store(agent._plan, client, queue)
    if type(concurrency) is not int or concurrency < 1 or not 0 <= grace <= 86_400:
        raise UsageError("A worker needs a concurrency of 1 or more, and a grace of 0 to 86,400 seconds.")

    @activity.defn(name=workflow.ADVANCE)
    async def advance(run_id: str, cancel: bool) -> str:
        heart = asyncio.create_task(_beat())
        try:
            return await _visit(agent._plan, run_id, cancel, deps, grace)
        except (Exception, asyncio.CancelledError) as error:
            if not isinstance(error, RunBusy | asyncio.CancelledError):
                logger.warning("Run %s could not be advanced", run_id, exc_info=True)
            kind, unknown_run = type(error).__name__, isinstance(error, UsageError)
        finally:
            heart.cancel()
        # Raised out here, since Temporal would store the text of the error that is being handled.
        raise ApplicationError(kind, type=kind, non_retryable=unknown_run, category=ApplicationErrorCategory.BENIGN)

    return Worker(
        client,
        task_queue=queue,
        workflows=[workflow.RunWorkflow],
        activities=[advance],
        max_concurrent_activities=concurrency,
        max_cached_workflows=0,  # Or a waiting run would be tied to a worker, which may be gone by its decision.
        max_heartbeat_throttle_interval=timedelta(seconds=workflow.SILENCE_SECONDS / 3),
        # `_drive` keeps the time. If Temporal's cancel came just as an activity ends, its shutdown could hang.
        graceful_shutdown_timeout=timedelta(seconds=grace + workflow.SILENCE_SECONDS),
    )


def shared_store(plan: Plan, client: Client, queue: str) -> Store:
    """Refuses what, if found at its first use, would leave a run that nobody drives."""
    if plan.store is None:
        raise UsageError("Temporal needs an agent with a journal that clients and workers share; pass journal=.")
    if not isinstance(client, Client):
        raise UsageError(f"client must be `await Client.connect(address)`, not a {type(client).__name__}.")
    if not (isinstance(queue, str) and queue) or "/" in queue:  # A slash ends it in a workflow's id.
        raise UsageError(f'queue must be a name for the agent, such as "shop", with no slash; not {queue!r}.')
    return plan.store


class _Visit(Log):
    """The log of a run that this worker may have to leave. What leaving does to the driver is not stored."""

    leaving = False
    tenure: asyncio.Task[None] | None = None
    """Once this has ended or is cancelled, as when the event loop closes, the run is left as a crash would leave it."""

    def append(self, fact: Fact) -> None:
        inner = _innermost(fact)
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


async def _visit(plan: Plan, run_id: str, cancel: bool, deps: Any, grace: float) -> str:
    if cancel:  # Another worker may hold the run.
        await (await Orders.load(plan, run_id)).cancel()
    log = await opening.claim(_Visit(run_id, plan.store, []), create=False)
    try:
        orders = Orders(plan, log, replayed(run_id, log.facts))
        if await _open(driver := Driver(plan, log, orders.state, deps, plan.limits), orders):
            await _drive(driver, log, orders, grace)
    finally:
        await log.release()
    assert driver.state.stopped
    return driver.state.stopped.status


async def _open(driver: Driver, orders: Orders) -> bool:
    """Apply the run's orders, and say whether there is anything to drive. A mere look writes nothing."""
    state, tools, log = driver.state, driver.calls.tools, driver.log
    cancelled = driver.calls.stopping = await orders.cancelled()
    decisions = {} if cancelled else await orders.decisions()
    if state.stopped and not (cancelled or decisions):
        return False
    if not cancelled:
        opening.check_agent(driver, "Give each agent its own queue.")
    driver.record(resumed(tools, state))
    for id, decision in decisions.items():
        try:
            driver.decided(decide(tools, state, id, decision, driver.calls.encode, log.added))
        except (DefinitionError, UsageError) as error:  # This worker's tools are not those that the client checked.
            logger.warning("A decision for run %s was dropped: %s", log.id, error)
            await orders.withdraw(id)
    idle = takewhile(lambda fact: not isinstance(_innermost(fact), Replied | CallFinished | Stopped), log.facts[::-1])
    if sum(isinstance(fact, Resumed) for fact in idle) > MAX_RESTARTS and not cancelled:
        driver.record(Stopped("failed", "crashed"))
    return not state.stopped


async def _drive(driver: Driver, log: _Visit, orders: Orders, grace: float) -> None:
    def stop() -> None:
        if not (driver.closing or driver.calls.stopping):
            driver.calls.stopping = True
            driving.cancel()

    async def until_shutdown() -> None:
        await activity.wait_for_worker_shutdown()
        log.leaving = True
        await asyncio.sleep(grace)
        stop()

    driving, log.tenure = asyncio.create_task(driver.drive()), asyncio.create_task(until_shutdown())
    while not driving.done():
        try:
            await asyncio.wait([driving], timeout=CANCEL_POLL_SECONDS)
            if not driving.done() and await orders.cancelled():
                stop()
        except JournalError:  # The driver meets it too, if it lasts.
            pass
        except asyncio.CancelledError:  # Temporal has given up on this attempt. The calls under way may finish.
            log.leaving = True
    cut_off, error = not log.tenure.cancel(), None if driving.cancelled() else driving.exception()
    if isinstance(error, RunBusy | JournalError):
        raise error
    if cut_off:
        raise RunBusy(f"Run {log.id} is left for another worker.")
    if error:  # It is in the journal as the run's ending, after the driver's own retries.
        logger.warning("Run %s failed", log.id, exc_info=error)


def _innermost(fact: Fact) -> Fact:
    return _innermost(fact.fact) if isinstance(fact, Nested) else fact


async def _beat() -> None:
    while True:
        await asyncio.sleep(workflow.SILENCE_SECONDS / 6)
        activity.heartbeat()
