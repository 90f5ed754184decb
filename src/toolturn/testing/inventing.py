"""A model with no script. The user's tools really run on what it makes up, so it calls none that it was not given."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Any

from ..errors import ToolError, UsageError
from ..loop.decisions import inner_plan
from ..tools.tool import Tool, as_tool
from ..wire.content import blocks_in
from ..wire.json import JSON, encode
from .examples import examples
from .replaying import Agent
from .script import Step, call

_CRASH = re.compile(r"The tool failed with an unexpected (\w+)\.")
_NONE = "invent has no tool to call, and would test nothing. Name those that may really run on made-up input"


def invent(*targets: Agent | str | Callable[..., Any]) -> Callable[[JSON], Step]:
    """A script that calls each of these tools once with valid input, then answers. It fails if a tool crashed.

    Args:
        targets: Tools, names, or patterns such as "get_*". An agent stands for its read-only tools.
    """
    plans = [target._plan for target in targets if isinstance(target, Agent)]
    known = {name: tool for plan in plans for name, tool in plan.tools.items()}
    given = {tool.name: tool for tool in map(as_tool, filter(callable, targets))}
    names = {name for name, tool in known.items() if tool.read_only and not inner_plan(tool)}.union(given)
    patterns = [target for target in targets if isinstance(target, str)]
    if not all(isinstance(target, Agent | str) or callable(target) for target in targets):
        raise UsageError("invent takes an agent, tools and names, one to an argument; unpack a list with *.")
    if not (names or patterns or (plans and not known)):
        raise UsageError(f"{_NONE}, or mark tools read_only=True.")
    known |= given
    # A strict schema has its bounds only in words, so the tool's or type's own is used where it is at hand.
    output = next((plan.output._checker._schema for plan in plans if plan.output), None)

    def model(body: JSON) -> Step:
        offered = [tool for tool in body.get("tools") or () if "direct" in (tool.get("allowed_callers") or ["direct"])]
        custom = {tool["name"]: tool for tool in offered if "input_schema" in tool}
        allowed = [name for name in custom if name in names or any(fnmatchcase(name, each) for each in patterns)]
        if custom and not allowed:
            raise AssertionError(f"{_NONE}. The request has: {', '.join(custom):.500}")
        choice, called = body.get("tool_choice") or {}, _called(body["messages"])
        due = [name for name in allowed if name not in called and choice.get("type") != "none"]
        if choice.get("type") in ("any", "tool"):
            due = [name for name in due or allowed if name == choice.get("name", name)]
            if not due:
                raise AssertionError(f"tool_choice is {choice}, but invent was not given that tool; name it.")
        if due := due[: 1 if choice.get("disable_parallel_tool_use") else None]:
            return [call(name, **_first(_inputs(custom[name], known.get(name)), name)) for name in due]
        schema = output or ((body.get("output_config") or {}).get("format") or {}).get("schema")
        return encode(_first(examples(schema), "the output")).decode() if schema else "Done."

    return model


def _called(messages: list[JSON]) -> set[str]:
    """The tools called so far. Raises if one crashed."""
    calls: dict[str, JSON] = {}
    crashes = []
    for block in blocks_in(messages):
        if block["type"] == "tool_use":
            calls[block["id"]] = block
        elif block.get("is_error") and (crash := _CRASH.search(str(block.get("content")))):
            made = calls[block["tool_use_id"]]
            crashes.append(f"{made['name']} raised {crash[1]} on {made['input']!r:.300}")
    if crashes:
        raise AssertionError(f"{'; '.join(crashes)}. To refuse an input, raise ToolError. The log has the traceback.")
    return {made["name"] for made in calls.values()}


def _inputs(definition: JSON, tool: Tool[..., Any] | None) -> Iterator[JSON]:
    schema = tool._checker.aliases.schema if tool else definition["input_schema"]
    for input in chain(definition.get("input_examples") or (), islice(examples(schema), 100)):
        with contextlib.suppress(ToolError):
            if tool:
                tool.validate(input)
            yield input


def _first(values: Iterable[Any], what: str) -> Any:
    for value in values:
        return value
    raise AssertionError(f"invent found no valid value for {what}; give it examples, or write that step in a script.")
