"""Tools for people who keep their own loop: definitions to send, and a reply's calls turned into the next message."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from ..blocking import wait
from ..errors import DefinitionError, UsageError
from ..limits import DEFAULT_LIMITS, Limits, checked
from ..wire.definitions import check_caps
from ..wire.json import JSON, plain
from .call import Answer, Approve, Call, Deny, Hooks, Result, not_run
from .job import Job, Memory
from .results.media import Media
from .runner import Runner
from .tool import Tool, as_tool
from .vetting import Hold, ask, denied, edited

ToolLike = Callable[..., Any] | Mapping[str, Any]


def collect(entries: Iterable[ToolLike]) -> tuple[dict[str, Tool[..., Any]], list[JSON]]:
    """The tools that run here, by name, and the definitions of all, server tools too."""
    tools: dict[str, Tool[..., Any]] = {}
    definitions: list[JSON] = []
    entries = () if entries is None else entries
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        raise DefinitionError(f"tools must be a list, not a {type(entries).__name__}; put it in brackets.")
    for entry in entries:
        if isinstance(entry, Mapping):
            if entry.get("type") in (None, "custom", "function"):
                raise DefinitionError(
                    f"The definition of {entry.get('name', 'a tool')!r} has no function to run; "
                    "use Tool.from_definition(definition, handler). A plain dict is for the API's server tools."
                )
            definitions.append(plain(dict(entry)))
        elif isinstance(entry, list | tuple):
            raise DefinitionError("tools holds a list within the list; unpack it, as in tools=[*some, other].")
        elif type(entry).__module__.startswith("anthropic."):
            raise DefinitionError(
                "That is a tool of the SDK's runner. Pass the plain function, or use toolturn's @tool."
            )
        elif not callable(entry) and hasattr(entry, "as_tool"):
            raise DefinitionError("An agent needs a name to be a tool; pass agent.as_tool(name, description).")
        else:
            tool = as_tool(entry)
            if tool.name in tools:
                raise DefinitionError(f"Two tools are named {tool.name!r}; rename one with with_options(name=...).")
            tools[tool.name] = tool
            definitions.append(tool.definition)
    return tools, definitions


def refuse_any(problems: list[Any]) -> None:
    if problems:
        raise DefinitionError("The API would refuse these tools:\n" + "\n".join(f"- {p}" for p in problems[:10]))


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
            return {"role": "user", "content": [not_run(call, why).block(call) for call in calls]}
        media = Media(plain(list(messages)) if messages else ())
        runner = _Runner(self.tools, self._hooks, self._limits, deps, media, _key(response, calls))
        runner.memory, runner.wholes = self._memory, self._wholes
        try:
            results = await runner.run(calls)
        finally:
            await runner.stop()
        return {"role": "user", "content": [results[call.id].block(call) for call in calls]}

    def results_sync(self, response: Any, *, deps: Any = None, messages: Iterable[Any] = ()) -> Any:
        return wait(self.results(response, deps=deps, messages=messages))


class _Runner(Runner):
    """With no run to leave waiting, approval is asked for on the spot or not given."""

    KEPT_WHOLES = 32
    wholes: dict[str, str]

    async def run(self, calls: list[Call]) -> dict[str, Result]:
        self.results: dict[str, Result] = {}
        self.calls = {call.id: call for call in calls}
        while True:
            for job in [self.submit(call) for call in self.calls.values()]:
                await job.wait()
            if len(self.results) == len(calls):
                return self.results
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
        match decision:
            case Approve():
                try:
                    input = edited(call, self.tools[call.tool_name], decision)
                except UsageError:
                    self._finish(call, not_run(call, "the approver changed its input to one that is not valid."))
                    return
                approved = (
                    replace(call, approved="as_shown")
                    if input is None
                    else replace(call, approved="edited", input=input)
                )
                self.calls[call.id] = replace(approved, status="new")
            case Deny():
                outcome, text, _, _ = denied(call, decision)
                self._finish(call, self.encode(call, text, outcome))
            case Answer():
                self._finish(call, self.encode(call, decision.value))
            case _:
                self._finish(call, not_run(call, "it needs a person's approval, which was not given."))

    def _finish(self, call: Call, result: Result) -> None:
        self.results[call.id] = result
        self.calls[call.id] = replace(call, status=result.outcome, content=result.content)
        if result.whole and "read_result" in self.tools:
            self.wholes[call.id] = result.whole
            for old in list(self.wholes)[: -self.KEPT_WHOLES]:
                self.wholes.pop(old, None)


def _key(response: Any, calls: list[Call]) -> str:
    """The same if this reply is given again, as after a crash. Not every server makes its ids unique."""
    id = _fields(response).get("id")
    return (
        hashlib.sha256(ascii([id, *((call.id, call.name, call.input) for call in calls)]).encode()).hexdigest()[:32]
        if id
        else os.urandom(16).hex()
    )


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
            calls.setdefault(block["id"], Call.of(block, block["id"]))
    # A message from a history has no stop reason; an SDK message whose stream broke off has None.
    return list(calls.values()), fields.get("stop_reason", "tool_use")
