"""The runner of a run's calls: what happens to each becomes a fact, and no tool starts before its facts are saved."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, Any

from ..errors import ToolError, UsageError
from ..tools.call import Call, Result, not_run
from ..tools.context import Context
from ..tools.executing import after
from ..tools.job import Job
from ..tools.results.media import Media
from ..tools.runner import Runner
from ..tools.tool import Tool, Tools
from ..tools.vetting import Hold
from ..wire.json import JSON
from .background import declares_wait, wait_tool
from .decisions import inner_plan, inner_tools, repeatable
from .events import ProgressEvent, ResultEvent
from .facts import CallFinished, CallHeld, CallStarted, Decided, Fact, Progressed
from .state import State, in_background
from .toolchanges import definitions

if TYPE_CHECKING:
    from .driver import Driver


class Calls(Runner):
    def __init__(self, driver: "Driver", deps: Any) -> None:
        plan, state = driver.plan, driver.state
        self.driver, self.state = driver, state
        super().__init__(plan.tools, plan.hooks, driver.limits, deps, self.count_media(), state.start.key)
        if not driver.parent:
            self.memory.stuck = driver.log.stuck
        added = driver.log.added.get(state.start.key, {})
        if state.tools is not plan.prefix.tools or state.withdrawn or added:
            # The agent that resumes a run may have tools that the run has not been given.
            given = definitions(state)
            self.tools = {
                name: tool
                for name, tool in (plan.tools | added).items()
                if (name in given or tool.toolset) and name not in state.withdrawn
            }
            if declares_wait(state.tools):
                self.tools.setdefault("wait", wait_tool())
        self._live: dict[str, Job] = {}
        """Submitted and not settled."""
        self._early: dict[str, tuple[Job, Hold | None, float]] = {}
        """Started before their reply was whole. What becomes of them is kept here until it is."""
        self._progress: dict[str, Any] = {}
        if driver.parent:  # Asking an agent again must not repeat what it may have done.
            self.memory.unknown = driver.parent[0].calls.memory.unknown
        self._recall(state)

    def _recall(self, state: State) -> None:
        for call in state.calls.values():
            self.memory.learn(call, self.tools.get(call.tool_name), call.status, f"{state.start.key}-{call.id}")
        for child in state.children.values():
            self._recall(child)

    def count_media(self) -> Media:
        plan, state = self.driver.plan, self.state
        unsent = [{"content": state.calls[id].content or state.news.get(id)} for id in (*state.turn, *state.news)]
        self.media = Media(state.messages + unsent, plan.prefix.model, citations=plan.output is None)
        return self.media

    def is_background(self, call: Call) -> bool:
        tool = self.tools.get(call.tool_name)
        if not (tool and tool.background and call.caller == "direct" and declares_wait(self.state.tools)):
            return False
        # The API takes a running result only for a custom tool that it has been told of.
        return "input_schema" in definitions(self.state, self.state.changes_sent).get(call.tool_name, {})

    def any_in_background(self) -> bool:
        return any(self.is_background(job.call) for job in self._live.values())

    async def run_open(self) -> bool:
        """Take the open calls as far as they go. False if some now wait."""
        state = self.state
        turn = dict.fromkeys(state.turn)
        for id in [*(id for id in state.open if id not in turn), *turn]:
            if id not in self._live:
                job = self.submit(state.calls[id])
                if not job.settled:
                    self._live[id] = job
        while any(not in_background(state, id) for id in self._live):
            await self.driver.changed()
        self.new_round()
        return all(id in self._live for id in state.open)

    async def drain(self) -> None:
        """Let the background calls end."""
        while self._live:
            await self.driver.changed()

    def submit_early(self, call: Call) -> None:
        self._early[call.id] = self.submit(call), None, 0

    def void_early(self) -> None:
        for job, _, _ in self._early.values():
            job.void = True
            self.interrupt(job)
        self._early.clear()

    def adopt_early(self) -> None:
        """Their reply is in the history."""
        if any(id not in self.state.open for id in self._early):
            self.void_early()
        early, self._early = self._early, {}
        for id, (job, hold, ended) in early.items():
            self._live[id] = job
            if job.settled:
                self._record(job, hold, ended)

    async def starting(self, job: Job) -> None:
        call, tool = job.call, job.tool
        assert tool
        try:
            self._check_deps(tool)
        except UsageError as error:
            self.driver.failure = error
            raise
        background = tool.background and self.is_background(call)
        if background or not tool.read_only or inner_plan(tool):
            self.driver.record(CallStarted(call.id, repeatable(tool), background, self._changed_input(call)))
        await self.driver.log.save()
        self.stopping |= self.driver.cancelled_above()
        if background:
            self.driver.wake()

    def check_open(self, tools: Tools, state: State) -> None:
        """Before a decision is stored, so that it is not used up on a call that cannot start."""
        for call in map(state.calls.__getitem__, state.open):
            if call.status == "new" and (tool := tools.get(call.tool_name)):
                self._check_deps(tool)
                if child := state.children.get(call.id):
                    self.check_open(inner_tools(inner_plan(tool), child, self.driver.log.added), child)

    def _check_deps(self, tool: Tool[..., Any]) -> None:
        """`deps` are not stored, so a resume can lack them. The runtime's own tools only pass them on."""
        log, ours = self.driver.log, (tool.__module__ or "").startswith("toolturn.")
        if self.deps is None and tool.takes_context and log.start.has_deps and not ours:
            raise UsageError(f"Run {log.id} began with deps, which {tool.name} gets. Resume it with deps= again.")

    def _changed_input(self, call: Call) -> JSON | None:
        recorded = self.state.calls[call.id].input
        return None if call.input is recorded or call.input == recorded else call.input

    def settled(self, job: Job, hold: Hold | None) -> None:
        if job.call.id in self._early:
            self._early[job.call.id] = job, hold, time.time()
        else:
            self._record(job, hold, None)

    def _record(self, job: Job, hold: Hold | None, ended: float | None) -> None:
        call = job.call
        del self._live[call.id]
        if job.result:
            self.finish(call, job.result, job.started, ended)
        elif hold:
            if call.shown:
                self.driver.notice(f"The schema of {call.name} has changed, so its call needs a new approval.")
            self.driver.record(CallHeld(call.id, "approval", hold.input, hold.shown))
        elif call.id in self.state.children:
            self.driver.record(CallHeld(call.id, "agent"))
        self.driver.wake()

    def finish(self, call: Call, result: Result, started: float | None = None, ended: float | None = None) -> None:
        outcome, content, whole, _ = result
        self.driver.record(CallFinished(call.id, outcome, content, whole, started, ended, self._changed_input(call)))
        self.announce(call.id, result.error)

    def announce(self, id: str, error: BaseException | None = None) -> None:
        if emit := self.driver.emit:
            call = self.state.calls[id]
            emit(ResultEvent(id, call.name, call.status, call.content, error))  # type: ignore[arg-type]

    def decided(self, fact: Fact) -> None:
        """Follows a decision, which may have given its call a result."""
        if isinstance(fact, Decided) and fact.result:
            self.announce(fact.id)
            self.memory.learn(self.state.calls[fact.id], None, fact.result.outcome, f"{self.key}-{fact.id}")

    def close_open(self) -> None:
        """Give a result to the calls that will not be run, as the run was cancelled."""
        for call in [self.state.calls[id] for id in self.state.open]:
            self.finish(call, not_run(call, "the run was cancelled."))

    async def report_progress(self) -> None:
        """Record the latest word from each background call, for the request that is about to go."""
        progress, self._progress = self._progress, {}
        for id, value in progress.items():
            if id in self.state.turn:  # Its first result is not sent yet.
                self._progress[id] = value
                continue
            if self.hooks.after_call and id in self.state.open:  # The model reads it as it does a result.
                value = await self._vetted_progress(self.state.calls[id], value)
            if id in self.state.open and not isinstance(value, ToolError):
                self.driver.record(Progressed(id, self.encode(self.state.calls[id], value).content))

    async def _vetted_progress(self, call: Call, value: Any) -> Any:
        try:
            return (await asyncio.wait_for(after(self.hooks.after_call, call, value), self.limits.tool_seconds))[0]
        except TimeoutError:
            return ToolError()

    def context(self, job: Job) -> Context[Any]:
        def progressed(value: Any) -> None:
            if job.settled or job.void:
                return
            if emit := self.driver.emit:
                emit(ProgressEvent(job.call.id, job.call.name, value))
            if job.call.id in self._live and in_background(self.state, job.call.id):
                self._progress[job.call.id] = value

        def report(value: Any) -> None:
            if asyncio._get_running_loop() is self.loop:
                progressed(value)
            else:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self.loop.call_soon_threadsafe(progressed, value)

        context = super().context(job)
        context._report, context._whole_result, context._driver = report, self._whole_result, self.driver
        return context

    def _whole_result(self, id: str) -> str | None:
        call = self.state.calls.get(id)
        return (call and call.whole) or self.state.start.wholes.get(id)
