"""Tools added or withdrawn in mid-run. The model hears of it in a system message, so the cached prefix stands."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..tools.tool import Tool, as_tool
from ..wire.json import JSON
from .facts import Said, ToolsChanged
from .state import State

if TYPE_CHECKING:
    from .driver import Driver

BY_REFERENCE = ("bedrock", "mantle", "vertex")
"""The platforms where an added tool must be declared in `tools`. Deferred, it stays out of the prefix."""


def add(driver: "Driver", functions: Iterable[Any]) -> dict[str, Tool[..., Any]]:
    state, tools = driver.state, [as_tool(function) for function in functions]
    known = _definitions(state)
    for tool in tools:
        if tool.toolset:
            raise UsageError(f"A toolset cannot be added in mid-run; give {tool.name!r} to the agent from the start.")
        if _bare(known.setdefault(tool.name, tool.definition)) != _bare(tool.definition):
            raise UsageError(f"The run already has another tool named {tool.name!r}; give this one a new name.")
    for tool in tools:
        driver.calls.tools = {**driver.calls.tools, tool.name: tool}
        _announce(driver, tool.name, _bare(tool.definition))
    return {tool.name: tool for tool in tools}


def _announce(driver: "Driver", name: str, definition: JSON) -> None:
    state = driver.state
    known, reference = _definitions(state).get(name), _block("tool_addition", name)
    if known and name not in state.withdrawn and (not known.get("defer_loading") or reference in state.changes):
        return
    if not driver.plan.prefix.traits.system_role:  # Such a model binds no thinking, so this costs a cache miss at most.
        driver.record(ToolsChanged(name, True, declare=None if known else definition))
        driver.record(Said(f"The tool {name} is now available."))
    elif any(each.get("name") == name for each in state.tools):
        driver.record(ToolsChanged(name, True, reference))
    elif driver.plan.transport.platform in BY_REFERENCE:
        deferred = {"defer_loading": True} if state.tools else {}  # The API wants one tool that is not.
        driver.record(ToolsChanged(name, True, reference, definition | deferred))
    else:
        inline = {"type": "tool_definition", "definition": definition}
        driver.record(ToolsChanged(name, True, {"type": "tool_addition", "tool": inline}))


def remove(driver: "Driver", tools: Iterable[Any]) -> None:
    state, known = driver.state, _definitions(driver.state)
    names = [
        tool if isinstance(tool, str) else tool.name if isinstance(tool, Tool) else as_tool(tool).name for tool in tools
    ]
    for name in names:
        if name not in driver.calls.tools and name not in state.withdrawn:
            raise UsageError(f"The run has no tool named {name!r} to remove.")
    for name in names:
        if name in state.withdrawn:
            continue
        driver.calls.tools = {key: each for key, each in driver.calls.tools.items() if key != name}
        if driver.plan.prefix.traits.system_role and name in known:  # A toolset has no name to refer to.
            driver.record(ToolsChanged(name, False, _block("tool_removal", name)))
        else:
            driver.record(ToolsChanged(name, False))
            driver.record(Said(f"The tool {name} is no longer available. Do not call it."))


def _definitions(state: State) -> dict[str, JSON]:
    """By name, those in `tools` and those given in a message."""
    inline = [change["tool"]["definition"] for change in state.changes if "definition" in change["tool"]]
    return {each["name"]: each for each in (*state.tools, *inline) if "name" in each}


def _bare(definition: JSON) -> JSON:
    return {key: value for key, value in definition.items() if key not in ("defer_loading", "cache_control")}


def _block(kind: str, name: str) -> JSON:
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}
