"""Tools for people who keep their own loop: definitions to send, and a reply's calls turned into the next message."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from ..blocking import wait
from ..errors import UsageError
from ..limits import DEFAULT_LIMITS, Limits, checked
from ..wire.definitions import check_caps
from ..wire.json import JSON, plain
from .call import Approve, Call, Hooks, Result, approved, call_of, not_run, result_block
from .collecting import ToolLike, collect, refuse_any
from .job import Job, Memory
from .results.media import Media
from .runner import Runner
from .vetting import Hold, ask, decided, edited


class Toolbox:
    """Runs calls as an agent does. It remembers those whose effect is unknown, and will not repeat them."""

    def __init__(
        self,
        tools: Iterable[ToolLike],
        *,
        limits: Limits = DEFAULT_LIMITS,
        before_call: Callable[[Call], Any] | None = None,
        after_call: Callable[[Call, Any], Any] | None = None,
        approver: Callable[[Call], Any] | None = None,
    ) -> None:
        self.tools, self._definitions = collect(tools)
        refuse_any(check_caps(self._definitions, None))
        self._hooks = Hooks(before_call, after_call, approver)
        self._limits = checked(limits)
        self._memory = Memory()
        self._wholes: dict[str, str] = {}

    @property
    def definitions(self) -> list[Any]:
        """For `tools=`."""
        return plain(self._definitions)  # type: ignore[no-any-return]

    async def results(self, response: Any, *, deps: Any = None, messages: Iterable[Any] = ()) -> Any:
        """The user message that answers the calls in `response`, or None if it has none.

        With the `messages` so far, images are kept within the API's limits for the whole conversation.
        """
        calls, stop_reason = _calls_in(response)
        if not calls:
            return None
        if stop_reason != "tool_use":
            why = f"the reply ended with stop reason {stop_reason}, so its input may be incomplete."
            return {"role": "user", "content": [result_block(_with(call, not_run(call, why))) for call in calls]}
        media = Media(plain(list(messages)) if messages else ())
        runner = _Runner(self.tools, self._hooks, self._limits, deps, media, _key(response, calls))
        runner.memory, runner.wholes = self._memory, self._wholes
        try:
            return {"role": "user", "content": await runner.answers(calls)}
        finally:
            await runner.stop()

    def results_sync(self, response: Any, *, deps: Any = None, messages: Iterable[Any] = ()) -> Any:
        return wait(self.results(response, deps=deps, messages=messages))


class _Runner(Runner):
    """With no run to leave waiting, approval is asked for on the spot or not given."""

    KEPT_WHOLES = 32
    wholes: dict[str, str]

    async def answers(self, calls: list[Call]) -> list[JSON]:
        self.calls = {call.id: call for call in calls}
        while True:
            for job in [self.submit(call) for call in self.calls.values()]:
                await job.wait()
            if all(call.finished for call in self.calls.values()):
                return list(map(result_block, self.calls.values()))
            for call in list(self.calls.values()):
                if call.status == "waiting":
                    await self._decide(call)
            self.new_round()

    def context(self, job: Job) -> Any:
        context = super().context(job)
        context._whole_result = self.wholes.get
        return context

    def settled(self, job: Job, hold: Hold | None) -> None:
        if hold:
            waiting = replace(job.call, status="waiting", reason="approval", input=hold.input, shown=hold.shown)
            self.calls[job.call.id] = waiting
        elif job.result:
            self._finish(job.call, job.result)

    async def _decide(self, call: Call) -> None:
        decision = await ask(self.hooks.approver, call) if self.hooks.approver else None
        if decision is None:
            self._finish(call, not_run(call, "it needs a person's approval, which was not given."))
        elif not isinstance(decision, Approve):
            self._finish(call, decided(call, decision, self.encode))
        else:
            try:
                self.calls[call.id] = approved(call, edited(call, self.tools[call.tool_name], decision))
            except UsageError:
                self._finish(call, not_run(call, "the approver changed its input to one that is not valid."))

    def _finish(self, call: Call, result: Result) -> None:
        self.calls[call.id] = _with(call, result)
        if result.whole and "read_result" in self.tools:
            self.wholes[call.id] = result.whole
            for old in list(self.wholes)[: -self.KEPT_WHOLES]:
                self.wholes.pop(old, None)


def _with(call: Call, result: Result) -> Call:
    return replace(call, status=result.outcome, content=result.content)


def _key(response: Any, calls: list[Call]) -> str:
    """The same if this reply is given again, as after a crash. Not every server makes its ids unique."""
    if not (id := _fields(response).get("id")):
        return os.urandom(16).hex()
    return hashlib.sha256(ascii([id, *((call.id, call.name, call.input) for call in calls)]).encode()).hexdigest()[:32]


def _fields(thing: Any) -> Any:
    return thing if type(thing) is dict or isinstance(thing, Mapping) else getattr(thing, "__dict__", {})


def _calls_in(response: Any) -> tuple[list[Call], str | None]:
    fields = _fields(response)
    if not isinstance(fields.get("content"), list | tuple | str):
        raise UsageError(f"Pass the API's reply, as an SDK message or a dict, not a {type(response).__name__}.")
    calls: dict[str, Call] = {}
    for item in fields["content"]:
        block = _fields(item)
        if block.get("type") == "fallback":  # The calls before it were made by a model that then declined.
            calls.clear()
        elif block.get("type") == "tool_use":
            if not (isinstance(block.get("id"), str) and isinstance(block.get("name"), str)):
                raise UsageError("A tool_use block has no id or no name; pass the reply as the API gave it.")
            if caller := block.get("caller"):
                block = {**block, "caller": plain(caller)}
            calls.setdefault(block["id"], call_of(block, block["id"]))
    # A message from a history has no stop reason; an SDK message whose stream broke off has None.
    return list(calls.values()), fields.get("stop_reason", "tool_use")
