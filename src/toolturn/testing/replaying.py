"""A recorded run, lived again by today's agent, fact by fact and with no request sent.

What came from outside (replies, failures, decisions, crashes) is copied. What the agent contributes (its prompt, its
tools, the fate of each call) is worked out afresh. A tool runs at one place only, and only if its call ran before.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack, runtime_checkable

import msgspec
from msgspec.structs import replace

from .. import jsonfile
from ..blocking import wait
from ..errors import ToolError, UsageError
from ..loop import facts as f
from ..loop.background import WAIT_TYPE
from ..loop.conversation import conversation, final_text
from ..loop.decisions import inner_plan
from ..loop.driver import Driver
from ..loop.log import Log
from ..loop.opening import started
from ..loop.plan import Plan
from ..loop.run import Run
from ..loop.state import State, apply, with_resumed
from ..loop.stored import replayed
from ..tools.call import Call, Result
from ..tools.executing import execute
from ..tools.job import Job
from ..tools.tool import as_tool
from ..tools.vetting import Cleared, Hold, vet
from ..wire.json import JSON, plain
from .difference import Divergence, differences

Recording = Run[Any] | JSON | str | os.PathLike[str]

# Results that came of timing or of the calls around them, and say nothing about the tool or its guards.
_CIRCUMSTANCE = re.compile(
    r"The call was stopped \(|Not executed:|This call was interrupted|This call was not run: (it was stopped|"
    r"the run was cancelled|an earlier call|the same call|there is no tool|\S+ is no longer available)"
)
_SETTINGS = ("model", "system", "tools", "tool_choice", "instruction")
_NEEDS = {True: "waits for approval", False: "needs no approval"}
_WOULD_RUN = Result("ok", "(The call would now run.)")


@runtime_checkable
class Agent(Protocol):
    _plan: Plan


class Options(TypedDict, total=False):
    deps: Any
    live: Iterable[str | Callable[..., Any]] | None
    ignore: Iterable[str]
    tool_choice: Any


class _Setup(NamedTuple):
    log: Log
    deps: Any
    live: set[str] | None
    ignore: tuple[str, ...]


async def replay(agent: Agent, recording: Recording, **options: Unpack[Options]) -> Run[Any]:
    """Check that `agent` would make the requests of a recorded run, or raise `Divergence` at the first that differs.

    Args:
        recording: A `Run`, what `Journal.export` gives, or a JSON file of that.
        deps: As for `run`. So is `tool_choice`.
        live: The tools that really run; by default the read-only ones. The others give their recorded results.
        ignore: Places that may differ, such as "system" or "tools.refund.description".
    """
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"replay() got an unexpected keyword argument {name!r}")
    if not isinstance(agent, Agent):
        raise UsageError(f"replay takes an Agent and then the recording, not {agent!r:.100} first.")
    given = options.get("live")
    live = None if given is None else {t if isinstance(t, str) else as_tool(t).name for t in _several(given)}
    for name in sorted((live or set()).difference(_names(agent._plan))):
        raise UsageError(f"live names {name!r}, which is not among the agent's tools; correct it.")
    facts, log = _facts(recording), Log("replay", None, [])
    setup = _Setup(log, options.get("deps"), live, tuple(f"{place}." for place in _several(options.get("ignore", ()))))
    player = _Player(agent._plan, setup, facts[0], options.get("tool_choice"))
    for fact in facts[1:]:
        await player.play(fact)
    player.finish()
    return Run(log, output=agent._plan.output)


def replay_sync(agent: Agent, recording: Recording, **options: Unpack[Options]) -> Run[Any]:
    return wait(replay(agent, recording, **options))


def _several(given: Any) -> Any:
    return [given] if isinstance(given, str) or callable(given) else given


def _names(plan: Plan) -> Iterator[str]:
    for name, tool in plan.tools.items():
        yield from _names(inner_plan(tool)) if inner_plan(tool) else [name]


def _facts(recording: Any) -> list[Any]:
    if isinstance(recording, Run):
        recording = {"facts": plain(recording._facts)}
    elif isinstance(recording, str | os.PathLike):
        recording = plain(jsonfile.document(recording))
    try:
        facts = msgspec.convert(recording["facts"], list[f.Fact])
        if not isinstance(facts[0], f.Started):
            raise ValueError("it has no start")
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"That is no recorded run ({error!r}); pass a Run, or what Journal.export gives.") from None
    replayed("in the recording", facts)
    return facts


class _Player:
    """One run, or the run of an agent that is a tool: the recorded state beside the current one."""

    def __init__(
        self, plan: Plan, setup: _Setup, start: f.Started, choice: Any = None, parent: tuple[Driver, str] | None = None
    ) -> None:
        self.plan, self.setup, self.recorded, self.state = plan, setup, State(), State()
        self.children: dict[str, _Player] = {}
        self.prefix = ""
        """What its places start with."""
        self.request, self.same, self.max_turns = 1, 0, plan.limits.turns
        apply(self.recorded, start)
        now = started(plan, start.prompt, start.history, choice)
        own = replace(start, **{key: getattr(now, key) for key in _SETTINGS})
        if parent:
            parent[0].record(f.Nested(parent[1], own))
            self.state = parent[0].state.children[parent[1]]
        else:
            setup.log.append(own)
            apply(self.state, own)
        self.driver = Driver(plan, setup.log, self.state, setup.deps, plan.limits, parent)

    async def play(self, fact: f.Fact) -> None:
        if isinstance(fact, f.Replied):
            self.compare()
        apply(self.recorded, fact)
        if own := await self._afresh(fact):
            self.driver.record(own)

    def compare(self) -> None:
        old, new = self.recorded, self.state
        if self.request == 1:
            for key in ("model", "system", "tool_choice", "instruction"):
                self._expect(key, getattr(old.start, key), getattr(new.start, key))
            before, after = ({tool.get("name") or tool["type"]: tool for tool in s.start.tools} for s in (old, new))
            self._expect("tools", before, after)
            self._expect(
                "tools.(order)", *(" ".join(n for n in a if n in b) for a, b in ((before, after), (after, before)))
            )
        sent, would_send = conversation(old), conversation(new)
        for index, pair in enumerate(zip_longest(sent[self.same :], would_send[self.same :]), self.same):
            self._expect(f"messages.{index}", *pair)
        self.same = len(sent) - 1  # Late results may yet join the last one.

    def finish(self) -> None:
        """The last results may never have been sent."""
        self.compare()
        for old, new in ((self.recorded.calls[id], self.state.calls[id]) for id in self.state.turn):
            if self.state.open:  # Some wait, so there is no message to compare.
                self._expect(f"calls.{old.name}.result", old.content, new.content)

    def _expect(self, place: str, recorded: Any, current: Any) -> None:
        for at, old, new in differences(self.prefix + place, recorded, current):
            if not f"{at}.".startswith(self.setup.ignore):
                raise Divergence(self.request, at, old, new, self._hint(at, recorded))

    def _hint(self, place: str, message: Any) -> str:
        block = re.search(r"messages\.\d+\.content\.(\d+)", place)
        ids = [each.get("tool_use_id") for each in message["content"][int(block[1]) :][:1]] if block and message else []
        calls = [call for call in self.recorded.calls.values() if call.tool_use_id in ids]
        return f"That is the result of {calls[-1].name!r:.130} with {calls[-1].input!r:.200}. " if calls else ""

    def _replied(self, fact: f.Replied) -> f.Replied:
        if self.state.turns >= self.max_turns:
            self._expect("limits.turns", f"more than {self.state.turns}", self.max_turns)
        self.request += 1
        if fact.fault == "output":
            return replace(fact, note=self._correction(with_resumed(self.state, fact.content)))
        return fact

    def _correction(self, answer: list[JSON]) -> str | None:
        try:
            if self.plan.output:
                self.plan.output.parse(final_text(answer))
        except ToolError as correction:
            return str(correction)
        return None

    async def _afresh(self, fact: f.Fact) -> f.Fact | None:
        match fact:
            case f.Replied():
                return self._replied(fact)
            case f.CallHeld(id, "approval"):
                vetted = await self._vet(replace(self.state.calls[id], approved=None), held=True)
                return replace(fact, input=vetted.input, shown=vetted.shown) if isinstance(vetted, Hold) else fact
            case f.CallStarted():
                return replace(fact, input=None)
            case f.CallFinished(id):
                return await self._finished(fact, replace(self.state.calls[id], attempt=0))
            case f.Nested(id, inner):
                return await self._nested(id, inner)
            case f.Compacted() | f.ThinkingDropped():
                self.same = 0
            case f.Resumed():  # It may have been given higher limits, and has forgotten which calls failed.
                self.max_turns, self.driver.calls._failures = sys.maxsize, {}
            case f.Stopped("done") if correction := self._correction(self.state.answer):
                self.request -= 1
                self._expect("output", final_text(self.state.answer), correction)
        return fact

    async def _nested(self, id: str, fact: f.Fact) -> f.Nested | None:
        tool = self.plan.tools.get(name := self.state.calls[id].name)
        if not (plan := tool and inner_plan(tool)):
            return f.Nested(id, fact)
        if isinstance(fact, f.Started):
            self.children[id] = child = _Player(plan, self.setup, fact, None, (self.driver, id))
            child.prefix = f"{self.prefix}{name}."
        else:
            await self.children[id].play(fact)
        return None

    async def _vet(self, call: Call, *, held: bool) -> Cleared | Result | Hold | None:
        """None for a tool that was added in mid-run by something that is not replayed."""
        if not (tool := self.driver.calls.tools.get(call.tool_name)):
            return None
        vetted = await vet(call, tool, self.plan.hooks)
        if held != isinstance(vetted, Hold):
            now = vetted.content if isinstance(vetted, Result) else _NEEDS[not held]
            self._expect(f"calls.{call.name}.approval", _NEEDS[held], now)
        return vetted

    async def _finished(self, fact: f.CallFinished, call: Call) -> f.CallFinished:
        if fact.outcome != "ok" and _CIRCUMSTANCE.match(str(fact.content)):
            return fact
        result, input = await self._vet(call, held=False), call.input
        recorded = Result(fact.outcome, fact.content, fact.whole)
        if isinstance(result, Cleared):
            if fact.outcome in ("ok", "error"):
                self._expect(f"calls.{call.name}.input", self.recorded.calls[call.id].input, input := result.input)
                result = await self._run(replace(call, input=input), result.arguments)
            else:
                result = _WOULD_RUN
        now = self.driver.calls._reckon(call, result if isinstance(result, Result) else recorded)
        outcome, content, whole, _ = now if isinstance(result, Result) else recorded
        return replace(fact, outcome=outcome, content=content, whole=whole, input=input)

    async def _run(self, call: Call, arguments: dict[str, Any]) -> Result | None:
        """None if the tool is not to run."""
        calls, live = self.driver.calls, self.setup.live
        tool = calls.tools[call.tool_name]
        chosen = tool.read_only if live is None else tool.name in live
        if not chosen or inner_plan(tool) or tool.definition.get("type") == WAIT_TYPE:
            return None
        job, seconds = Job(call, tool), tool.timeout or self.plan.limits.tool_seconds
        try:
            async with asyncio.timeout(seconds):
                return await execute(calls, job, tool, arguments)
        except TimeoutError:
            return job.stopped(f"timed out after {seconds:g} s")
