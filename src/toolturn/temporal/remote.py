"""The client. Each method writes to the journal and then wakes the run's workflow, and is safe to repeat."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Generic

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from ..agent import Agent, Decisions, History, Prompt
from ..errors import RunBusy, ToolturnError, UsageError
from ..journal.tables import unknown
from ..logger import logger
from ..loop import opening
from ..loop.choice import ToolChoice
from ..loop.orders import Orders
from ..loop.run import OutputT, Run
from ..threads import in_thread
from . import workflow
from .activity import shared_store

SLOWEST_POLL_SECONDS = 0.5
_BUSY_SECONDS = 20  # Longer than the lease of a client that died.
_ID_BYTES = 1000  # Temporal's limit.
_UNREACHED = (RPCError, RuntimeError)  # The second is a lazy client's failure to connect.


class Remote(Generic[OutputT]):
    """An agent whose runs are driven by the workers of `queue`. Its `system` and tool definitions go into new runs."""

    def __init__(self, agent: Agent[OutputT], client: Client, *, queue: str) -> None:
        self._plan, self._store = agent._plan, shared_store(agent._plan, client, queue)
        self._client, self._queue, self._warned = client, queue, False

    async def submit(
        self,
        prompt: Prompt,
        *,
        history: History | None = None,
        run_id: str | None = None,
        tool_choice: ToolChoice | None = None,
    ) -> str:
        """Queue a run, and give its id. Submitting the same `run_id` again changes nothing."""
        if len(f"{self._queue}/{run_id}".encode(errors="replace")) > _ID_BYTES:
            raise UsageError(f"Temporal takes {_ID_BYTES} bytes for the queue's name and run_id; use a shorter id.")

        async def write() -> str:
            head = None if run_id is None else await in_thread(self._store.head, run_id)
            if run_id and head:  # `begin` would resume it, even if it was cancelled.
                old = (await Orders.load(self._plan, run_id)).log.start
                new = opening.started(self._plan, prompt, history, tool_choice)
                if (old.prompt, old.history) != (new.prompt, new.history):
                    raise UsageError(f"Run {run_id} was started with another prompt or history. Use a new run_id.")
                return run_id
            log = (await opening.begin(self._plan, prompt, history, None, run_id, tool_choice)).log
            await log.release()
            return log.id

        return await self._wake(await _once_free(write))

    async def decide(self, run_id: str, decisions: Decisions) -> None:
        """Deliver decisions, as `Agent.resume` takes them, whether or not a worker holds the run."""
        if not isinstance(decisions, Mapping):
            raise UsageError("decide takes a dict from call id to decision.")
        await (await Orders.load(self._plan, run_id)).decide(decisions)
        await self._wake(run_id)

    async def cancel(self, run_id: str) -> None:
        """Have a run that is queued, running or waiting end as `cancelled`."""
        await (await Orders.load(self._plan, run_id)).cancel()
        await self._wake(run_id)

    async def resume(self, run_id: str) -> None:
        """Continue a run that failed, reached a limit or was cancelled, or that has lost its workflow."""

        async def write() -> str:
            if (await self._head(run_id))[0] in ("failed", "limit", "cancelled"):
                workers_deps = object()  # Nothing runs here.
                await (await opening.resume(self._plan, run_id, None, workers_deps, None)).log.release()
            return run_id

        await self._wake(await _once_free(write))

    async def wait(self, run_id: str) -> Run[OutputT]:
        """The run, once it has ended or waits for a decision that has not been given."""
        return [run async for run in self._follow(run_id, running=False)][-1]

    def watch(self, run_id: str) -> AsyncIterator[Run[OutputT]]:
        """The run as it is, then each time that it is found changed. The last is what `wait` gives."""
        return self._follow(run_id, running=True)

    async def _follow(self, run_id: str, *, running: bool) -> AsyncIterator[Run[OutputT]]:
        seen, pause, checked, closed = None, 0.01, time.monotonic(), False
        while True:
            head = await self._head(run_id)
            if head != seen and (running or head[0] != "running"):
                orders = await Orders.load(self._plan, run_id)
                run: Run[OutputT] = Run(orders.log, orders.state, self._plan.output)
                head = run.status, len(orders.log.facts)
                yield run
            if head[0] != "running" and not await orders.outstanding():
                return
            if closed and head == seen:
                raise ToolturnError(
                    f"Run {run_id} has no open workflow on queue {self._queue!r}. "
                    "Check that its workers use this journal, then call resume."
                )
            seen, closed = head, False
            if time.monotonic() - checked > workflow.SILENCE_SECONDS:
                checked, closed = time.monotonic(), not await self._has_workflow(run_id)
                await self._warn_if_unserved()
            await asyncio.sleep(pause := min(pause * 1.5, SLOWEST_POLL_SECONDS))

    async def _head(self, run_id: str) -> tuple[str, int]:
        if head := await in_thread(self._store.head, run_id):
            return head
        raise unknown(run_id)

    async def _has_workflow(self, run_id: str) -> bool:
        try:
            found = await self._client.get_workflow_handle(f"{self._queue}/{run_id}").describe()
        except _UNREACHED as error:
            return getattr(error, "status", None) != RPCStatusCode.NOT_FOUND  # An outage is waited out.
        return found.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

    async def _warn_if_unserved(self) -> None:
        request = DescribeTaskQueueRequest(namespace=self._client.namespace, task_queue=TaskQueue(name=self._queue))
        with contextlib.suppress(*_UNREACHED):
            served = self._warned or (await self._client.workflow_service.describe_task_queue(request)).pollers
            if not (served or self._warned):  # Another wait may have warned meanwhile.
                self._warned = True
                logger.warning("No worker serves queue %s. Start one, or check the name on both sides.", self._queue)

    async def _wake(self, run_id: str) -> str:
        try:
            await self._client.start_workflow(
                workflow.RunWorkflow.run,
                args=[run_id, 0],
                id=f"{self._queue}/{run_id}",
                task_queue=self._queue,
                task_timeout=timedelta(seconds=workflow.SILENCE_SECONDS),
                start_signal="wake",
            )
        except _UNREACHED as error:
            raise ToolturnError(
                f"The journal has the request, but Temporal was not told ({error}). Call resume({run_id!r}) to tell it."
            ) from error
        return run_id


async def _once_free(write: Callable[[], Awaitable[str]]) -> str:
    """Another client that makes the same write, or a worker that only looks, holds the run for a moment."""
    give_up = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < give_up:
        try:
            return await write()
        except RunBusy:
            await asyncio.sleep(0.05)
    return await write()
