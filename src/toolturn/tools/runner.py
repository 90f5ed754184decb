"""Runs calls: side by side, except that an exclusive one runs alone and in its place.

Every call that is submitted is settled exactly once, whatever its tool does: with a result, or as waiting. A tool that
outlives its result (a thread cannot be stopped) is not waited for, and what it returns later is dropped.
"""

import asyncio
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from .. import tracing
from ..errors import ToolError, ToolturnError
from ..limits import Limits
from ..logger import logger
from ..wire.json import JSON
from .call import Call, Hooks, Outcome, Result, failure_text, not_run
from .context import Context
from .executing import execute
from .job import Job, Memory, Suspended
from .results import to_content
from .results.media import Media
from .tool import Tools
from .vetting import Cleared, Hold, unknown_tool, vet

GRACE_SECONDS = 2
REPEATS = 3
CODE_CHARS = 2_000_000
"""For a result that goes to Claude's code. It takes no room in the prompt, but every later request carries it."""


class Runner:
    """The calls of one conversation. The driver's subclass makes them durable."""

    def __init__(self, tools: Tools, hooks: Hooks, limits: Limits, deps: Any, media: Media, key: str) -> None:
        self.tools, self.hooks, self.limits, self.deps, self.media, self.key = tools, hooks, limits, deps, media, key
        self.memory = Memory()
        self.jobs: set[Job] = set()
        """Those whose task has not ended."""
        self.stopping = False
        self.span: tracing.Span | None = None
        self.loop = asyncio.get_running_loop()
        self._slots = asyncio.Semaphore(limits.parallel)
        self._barrier: list[Job] = []
        self._since: list[Job] = []
        self._failed_toolsets: set[str] = set()
        self._failures: dict[str, list[tuple[JSON, Any]]] = {}

    async def starting(self, job: Job) -> None:
        """The tool runs once this has returned."""

    def settled(self, job: Job, hold: Hold | None) -> None:
        """The job has its result, or waits."""

    def context(self, job: Job) -> Context[Any]:
        call = job.call
        return Context(self.deps, call.id, job.key, call.name, _result_chars=self.limits.result_chars)

    def new_round(self) -> None:
        """Forget the order among settled jobs: the calls that come next do not depend on them."""
        self._barrier = [job for job in self._barrier if not job.settled]
        self._since = [job for job in self._since if not job.settled]
        self._failed_toolsets.clear()

    def submit(self, call: Call) -> Job:
        """Submit every call of a reply, in order. One that waits or has finished only keeps its place."""
        job = Job(call, self.tools.get(call.tool_name), f"{self.key}-{call.id}")
        after = self._barrier
        if job.tool and job.tool.exclusive:
            after, self._barrier, self._since = after + self._since, [job], []
        elif not _waits(job):
            self._since.append(job)
        if call.status == "new":
            self.jobs.add(job)
            job.task = self.loop.create_task(self._run(job, after))
        else:
            job.settled = True
            if call.content is not None:
                job.result = Result(call.status, call.content)  # type: ignore[arg-type]
                self._note_toolset(call, job.result)
        return job

    def encode(self, call: Call, value: Any, outcome: Outcome = "ok", error: BaseException | None = None) -> Result:
        if isinstance(value, ToolError):  # As an `Answer` can be.
            value, outcome = failure_text(value), "error"
        content, whole = to_content(
            value,
            chars=max(self.limits.result_chars, 0 if call.caller == "direct" else CODE_CHARS),
            media=self.media,
            call_id=call.id,
            readable="read_result" in self.tools,
            tools=self.tools,
            browser=call.toolset_name == "browser",
        )
        return Result(outcome, content, whole, error)

    def interrupt(self, job: Job) -> None:
        """Ask a job to stop. It is settled when it does."""
        if job.context:
            job.context.cancelled = True
        if job.started is None:
            self._give_up(job, "cancelled")
        elif job.task and (job.awaited or (job.void and not job.in_thread)):
            job.task.cancel()

    async def stop(self) -> None:
        """Settle every job: with its own result if that comes soon, or else with the truth."""
        self.stopping = True
        if not self.jobs:
            return
        jobs = list(self.jobs)
        try:
            for job in jobs:
                if job.void and job.in_thread:
                    self._give_up(job, "cancelled")
                elif not job.settled:
                    self.interrupt(job)
            await _ended(jobs, GRACE_SECONDS)
        finally:
            for job in jobs:
                self._give_up(job, "cancelled")
        await _ended(jobs, 0.1)

    async def _run(self, job: Job, after: list[Job]) -> None:
        outcome: Result | Hold | None = None
        try:
            if job.task is None:  # An eager task: whoever submitted the job has not got it yet.
                await asyncio.sleep(0)
            for earlier in after:
                # Once a background call has started, `wait` has its own ways to stop waiting for it.
                await earlier.wait(or_started=_waits(job) and bool(earlier.tool and earlier.tool.background))
                if earlier.settled and earlier.result is None and not earlier.void:
                    return
            if not _waits(job):
                await self._slots.acquire()
                job.has_slot = True
            with tracing.span("execute_tool", job.call.name if job.tool else "", self.span) as span:
                try:
                    outcome = await self._attempt(job)
                finally:
                    if span:
                        _describe(span, job.call, job.result or outcome)
        except (Suspended, ToolturnError):  # The latter is from `starting`, whose owner will meet it again.
            pass
        except KeyboardInterrupt:
            outcome = job.stopped("cancelled")
            raise
        except BaseException as error:
            if not isinstance(error, asyncio.CancelledError):
                logger.exception("The call to %s was cut short", job.call.name)
            outcome = job.stopped("cancelled")
        finally:
            self._settle(job, outcome)
            self.jobs.discard(job)
            job.task = None

    async def _attempt(self, job: Job) -> Result | Hold:
        call, tool = job.call, job.tool
        if tool is None:
            return unknown_tool(call, self.tools)
        if call.toolset_name in self._failed_toolsets:
            action = "computer action" if call.toolset_name == "computer" else "action"  # The API's own words.
            return Result("not_run", f"Not executed: an earlier {action} in this turn failed.")
        if self.memory.stuck and (name := await self._still_stuck()):
            return not_run(call, f"an earlier call to {name}, which must run alone, has not ended.")
        seconds = tool.timeout or self.limits.tool_seconds
        if seconds < math.inf:
            job.timer = self.loop.call_later(seconds, self._time_out, job, seconds)
        vetted = await vet(call, tool, self.hooks)
        if not isinstance(vetted, Cleared):
            return vetted
        input, arguments = vetted
        if not tool.read_only and (key := self.memory.repeated(tool, arguments, call)):
            if not tool.idempotent:
                return not_run(call, "the same call was stopped earlier and may have had its effect. Do not repeat it.")
            job.key = key  # It is another attempt at that call, so whatever honours the key must see the same one.
        if input is not call.input:
            job.call = replace(call, input=input)
        await self.starting(job)
        if job.settled or job.void or self.stopping:
            return job.stopped("cancelled")
        if call.tool_name not in self.tools:
            return not_run(call, f"{call.tool_name} is no longer available.")
        return await execute(self, job, tool, arguments)

    async def _still_stuck(self) -> str | None:
        stuck = self.memory.stuck
        await _ended([job for job in stuck if job in self.jobs], GRACE_SECONDS)  # A cancelled task may be cleaning up.
        stuck[:] = [job for job in stuck if job.in_thread or job.task]
        return stuck[0].call.name if stuck else None

    def _time_out(self, job: Job, seconds: float) -> None:
        """A delay that is not the tool's own, such as a blocked loop, must not make its effect unknown."""
        why = f"timed out after {seconds:g} s"
        if job.started is None:
            self._give_up(job, why)
        else:  # The tool has its full time, and `call_soon` lets a result that is already there go first.
            left = seconds - max(time.time() - job.started, 0)
            job.timer = self.loop.call_later(left, self.loop.call_soon, self._give_up, job, why)

    def _give_up(self, job: Job, why: str) -> None:
        if job.settled:
            return
        if job.context:
            job.context.cancelled = True
        if job.started is not None and job.tool and job.tool.exclusive:
            self.memory.stuck.append(job)
        self._settle(job, job.stopped(why))
        if job.task:
            job.task.cancel()
            job.task.add_done_callback(lambda _: self.jobs.discard(job))  # In case it never began.

    def _settle(self, job: Job, outcome: Result | Hold | None) -> None:
        if job.settled:
            return
        job.settled = True
        if job.timer:
            job.timer.cancel()
        if job.has_slot:
            self._slots.release()
        job.wake()
        if job.void:
            return
        if isinstance(outcome, Result):
            self.memory.learn(job.call, job.tool, outcome.outcome, job.key)
            job.result = self._reckon(job.call, outcome)
        self.settled(job, outcome if isinstance(outcome, Hold) else None)

    def _reckon(self, call: Call, result: Result) -> Result:
        """Cut an error to size, and tell the model if it is going round in circles."""
        if result.outcome == "ok":
            self._failures.pop(call.name, None)
            return result
        self._note_toolset(call, result)
        failures = self._failures.setdefault(call.name, [])
        failures[:] = [*failures[-20:], (call.input, result.content)]
        text = str(result.content)
        if (count := failures.count(failures[-1])) >= REPEATS:
            text += f"\nYou have repeated this same call {count} times with the same error. Try another way, or stop."
        return self.encode(call, text, result.outcome, result.error)

    def _note_toolset(self, call: Call, result: Result) -> None:
        if call.toolset_name and result.outcome != "ok":
            self._failed_toolsets.add(call.toolset_name)


def _waits(job: Job) -> bool:
    """The API's `wait` waits for the other calls, so it must hold none of them up."""
    return job.tool is not None and job.call.name == "wait" and job.tool.definition.get("type", "").startswith("wait_")


def _describe(span: tracing.Span, call: Call, outcome: Result | Hold | None) -> None:
    if isinstance(outcome, Result):
        span.call(call.tool_use_id, call.name, call.input, outcome.outcome, outcome.content)
        if outcome.outcome != "ok":
            span.fail(type(outcome.error).__name__ if outcome.error else outcome.outcome)
    else:
        waits = outcome or isinstance(sys.exception(), Suspended)
        span.call(call.tool_use_id, call.name, call.input, "waiting" if waits else "cancelled")


async def _ended(jobs: Iterable[Job], seconds: float) -> None:
    if tasks := [job.task for job in jobs if job.task and not job.task.done()]:
        await asyncio.wait(tasks, timeout=seconds)
