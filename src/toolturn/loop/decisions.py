"""A decision as a fact. One that does not answer what its call waits for is no fact at all, so repeats do nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import DefinitionError, ToolError, UsageError
from ..tools.call import Answer, Approve, Call, Deny, Result, Retry
from ..tools.tool import Tool, Tools
from ..tools.vetting import decided, edited
from .facts import CallFinished, Decided, Fact, Nested, Resumed
from .state import State


def inner_plan(tool: Tool[..., Any]) -> Any:
    """The plan of the agent that this tool stands for, if it does."""
    return getattr(tool._function, "_toolturn_plan", None)


def inner_tools(plan: Any, child: State, added: Mapping[str, Tools] | None) -> Tools:
    return {**(plan.tools if plan else {}), **(added or {}).get(child.start.key, {})}


def repeatable(tool: Tool[..., Any]) -> bool:
    # Calling an agent again resumes its run, which knows for each of its own calls whether that is safe.
    return tool.read_only or tool.idempotent or inner_plan(tool) is not None


def resumed(tools: Tools, state: State) -> Resumed:
    """A call that was cut off runs again only if that was safe when it started and still is."""
    rerun = []
    for id, start in state.open.items():
        call = state.calls[id]
        tool = tools.get(call.tool_name)
        if call.status == "running" and start and start.repeatable and tool and repeatable(tool):
            rerun.append(id)
    return Resumed(rerun)


def decide(
    tools: Tools,
    state: State,
    id: str,
    decision: Any,
    encode: Callable[[Call, Any], Result],
    added: Mapping[str, Tools] | None = None,
) -> Fact | None:
    """`added`: the tools added in mid-run, by the key of the run that added them."""
    if not isinstance(decision, Approve | Deny | Answer | Retry):
        raise UsageError(f"A decision is Approve(), Deny(reason), Answer(value) or Retry(attempt), not {decision!r}.")
    head, _, inner = str(id).partition("/")
    own, _, asked = head.partition("~")
    call = state.calls.get(own)
    if call is None or (inner and own not in state.children):
        raise UsageError(f"The run has no call {id!r}; decisions are keyed by the ids in run.pending.")
    if inner:
        if call.finished:
            return None
        plan, child = inner_plan(_tool_for(tools, call)), state.children[own]
        fact = decide(inner_tools(plan, child, added), child, inner, decision, encode, added)
        return fact and Nested(own, fact)
    match decision:
        case Approve() if call.reason == "approval" and (asked or "1") == str(call.asked):
            input = edited(call, _tool_for(tools, call), decision)
            if input is None:
                check_fit(tools, call)
            return Decided(own, "approve", input)
        case Retry(attempt) if call.reason == "unknown_outcome" and attempt == call.attempt:
            check_fit(tools, call)
            return Decided(own, "retry")
        case Deny() | Answer() if call.reason in ("approval", "unknown_outcome"):
            finished = CallFinished(own, *decided(call, decision, encode)[:3])
            return Decided(own, "deny" if isinstance(decision, Deny) else "answer", result=finished)
    return None


def check_fit(tools: Tools, call: Call) -> None:
    try:
        _tool_for(tools, call).validate(call.input)
    except ToolError as error:
        raise DefinitionError(
            f"The schema of {call.name} no longer fits call {call.id}, which still waits. "
            f"Approve it with a new input, deny it or answer it. {error}"
        ) from None


def _tool_for(tools: Tools, call: Call) -> Tool[..., Any]:
    if call.tool_name not in tools:
        raise DefinitionError(
            f"The agent no longer has the tool {call.tool_name}, so call {call.id} still waits. "
            "Bring the tool back, or deny or answer the call."
        )
    return tools[call.tool_name]
