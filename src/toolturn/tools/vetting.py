"""What stands between a call and its tool: lookup, validation, hooks and approval. In doubt, nothing runs."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..errors import ToolError, UsageError
from ..logger import logger
from ..threads import in_thread
from ..wire import json
from ..wire.json import JSON, plain
from .call import Answer, Approve, Call, Deny, Hooks, Result, not_run
from .tool import Tool

_PROSE = ("description", "title")


class Cleared(NamedTuple):
    input: JSON
    arguments: dict[str, Any]


class Hold(NamedTuple):
    """The call must wait for approval of this input to the tool as it is now."""

    input: JSON
    shown: str


async def vet(call: Call, tool: Tool[..., Any], hooks: Hooks) -> Cleared | Result | Hold:
    callers = tool.definition.get("allowed_callers") or ["direct"]
    if "direct" not in callers if call.caller == "direct" else set(callers) == {"direct"}:
        return not_run(call, f"{tool.name} may be called only by: {', '.join(callers)}.")
    try:
        arguments = tool.validate(call.input)
        if not (hooks.before_call or tool.approval or call.approved):
            return Cleared(call.input, arguments)
        # People and hooks judge the input as the tool will get it, not as the model spelt it.
        input = tool._checker.repaired(call.input)
        if hooks.before_call:
            seen = replace(call, input=plain(input))
            verdict = await callback(hooks.before_call, seen)
            if isinstance(verdict, Deny) or verdict is False:
                return denied(call, verdict or Deny())
            if not (verdict is None or verdict is True or isinstance(verdict, dict)):
                raise TypeError(f"before_call returns None, a dict or Deny, not {verdict!r}")
            changed = plain(verdict if isinstance(verdict, dict) else seen.input)
            if not (call.approved or call.attempt):  # Otherwise it has been through the hook, which may only refuse it.
                input, arguments = changed, tool.validate(changed)
            elif call.approved == "edited" and not call.attempt and changed != input:
                # Neither may run: the hook has not let one through, and nobody has approved the other.
                return not_run(call, "the approver changed its input to one that a check would change again.")
    except ToolError as error:
        return not_run(call, str(error))
    except Exception as error:
        logger.exception("A check of a call to %s raised, so the call was not run", tool.name)
        return not_run(call, f"a check before it failed ({type(error).__name__}).")._replace(error=error)
    waits = call.shown != digest(tool) if call.approved else await _needs_approval(tool, input)
    return Hold(input, digest(tool)) if waits else Cleared(input, arguments)


async def _needs_approval(tool: Tool[..., Any], input: JSON) -> bool:
    if isinstance(tool.approval, bool):
        return tool.approval
    try:
        verdict = await callback(tool.approval, tool.validate(input))
    except Exception:
        logger.exception("The approval predicate of %s raised, so the call waits for approval", tool.name)
        return True
    return bool(verdict)


async def ask(approver: Callable[[Call], Any], call: Call) -> Approve | Deny | Answer | None:
    """The approver's decision. True and False approve and deny; anything unclear decides nothing."""
    try:
        verdict = await callback(approver, replace(call, input=plain(call.input)))
    except Exception:
        logger.exception("The approver raised, so the call to %s is not approved", call.name)
        return None
    if isinstance(verdict, bool):
        return Approve() if verdict else Deny()
    return verdict if isinstance(verdict, Approve | Deny | Answer) else None


def edited(call: Call, tool: Tool[..., Any], approval: Approve) -> JSON | None:
    """The input that an approval puts in place of the one shown, if any."""
    if approval.input is None:
        return None
    try:
        input: JSON = plain(approval.input)
        tool.validate(input)
    except (ToolError, TypeError) as error:
        raise UsageError(
            f"The edited input for {tool.name} is not valid, so call {call.id} still waits. {error}"
        ) from None
    return None if json.digest(input) == json.digest(call.input) else input


def denied(call: Call, denial: Deny) -> Result:
    return not_run(call, f"it was denied. {denial.reason or ''}".strip(), "denied")


def decided(call: Call, decision: Deny | Answer, encode: Callable[[Call, Any], Result]) -> Result:
    """The result of a waiting call that a person has settled."""
    if isinstance(decision, Answer):
        return encode(call, decision.value)
    outcome, text, _, _ = denied(call, decision)
    return encode(call, text)._replace(outcome=outcome)


def unknown_tool(call: Call, names: Iterable[str]) -> Result:
    name, names = call.tool_name[:128], list(names)
    near = names if len(names) <= 20 else difflib.get_close_matches(name, names, 10, 0.4)
    return not_run(
        call, f"there is no tool named {name!r}." + (f" Tools you can call: {', '.join(near)}." if near else "")
    )


def digest(tool: Tool[..., Any]) -> str:
    """What an approval is bound to. Rewording a tool leaves it as it is; changing a parameter or default does not."""
    return json.digest(_without_prose(tool.source_schema))


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            key: _keyword(key, value) for key, value in schema.items() if not (key in _PROSE and isinstance(value, str))
        }
    return [_without_prose(item) for item in schema] if isinstance(schema, list) else schema


def _keyword(key: str, value: Any) -> Any:
    # A list made from a set has another order in each process.
    if key in ("enum", "required") and isinstance(value, list):
        return sorted(value, key=repr)
    return value if key in ("default", "const") and not _is_schema(value) else _without_prose(value)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value


async def callback(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A sync one may block, so it gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    value = await in_thread(function, *arguments)
    return await value if inspect.isawaitable(value) else value
