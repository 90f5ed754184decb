"""Tools added or withdrawn in mid-run. The model hears of it in a system message, so the cached prefix stands."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..tools.tool import Tools, as_tool
from ..wire.json import JSON, without
from .background import WAIT_TYPE
from .facts import Said, ToolsChanged
from .state import State

if TYPE_CHECKING:
    from .driver import Driver


def add(driver: "Driver", functions: Iterable[Any]) -> Tools:
    state, known = driver.state, definitions(driver.state)
    added: Tools = {}
    for tool in map(as_tool, functions):
        if tool.toolset:
            raise UsageError(f"A toolset cannot be added in mid-run; give {tool.name!r} to the agent from the start.")
        if _bare(known.get(tool.name) or added.get(tool.name, tool).definition) != _bare(tool.definition):
            raise UsageError(f"The run already has another tool named {tool.name!r}; give this one a new name.")
        added[tool.name] = tool
    driver.calls.tools = {**driver.calls.tools, **added}
    declared = {each.get("name") for each in state.tools}
    loaded = {name for name, each in known.items() if not each.get("defer_loading")}
    loaded |= {change["tool"].get("name") for change in state.changes}
    for name, tool in added.items():
        if name not in loaded or name in state.withdrawn:
            _announce(driver, name, None if name in declared else _bare(tool.definition))
    return added


def _announce(driver: "Driver", name: str, definition: JSON | None) -> None:
    """`definition`: None if `tools` has it."""
    reference = _block("tool_addition", name)
    if not driver.plan.prefix.traits.system_role:  # Such a model binds no thinking, so this costs a cache miss at most.
        driver.record(ToolsChanged(name, True, declare=definition))
        driver.record(Said(f"The tool {name} is now available."))
    elif definition is None:
        driver.record(ToolsChanged(name, True, reference))
    elif not driver.plan.prefix.traits.inline_tools:  # Deferred, it stays out of the prefix.
        deferred = {"defer_loading": True} if driver.state.tools else {}  # The API wants one tool that is not.
        driver.record(ToolsChanged(name, True, reference, definition | deferred))
    else:
        inline = {"type": "tool_definition", "definition": definition}
        driver.record(ToolsChanged(name, True, {"type": "tool_addition", "tool": inline}))


def remove(driver: "Driver", tools: Iterable[Any]) -> None:
    state, known = driver.state, definitions(driver.state)
    names = dict.fromkeys(tool if isinstance(tool, str) else as_tool(tool).name for tool in tools)
    for name in names:
        if name not in driver.calls.tools and name not in state.withdrawn:
            raise UsageError(f"The run has no tool named {name!r} to remove.")
        if known.get(name, {}).get("type") == WAIT_TYPE:
            raise UsageError("The API needs the wait tool for the whole run; remove the background tools instead.")
    driver.calls.tools = {name: tool for name, tool in driver.calls.tools.items() if name not in names}
    for name in [name for name in names if name not in state.withdrawn]:
        if driver.plan.prefix.traits.system_role and name in known:  # A toolset has no name to refer to.
            driver.record(ToolsChanged(name, False, _block("tool_removal", name)))
        else:
            driver.record(ToolsChanged(name, False))
            driver.record(Said(f"The tool {name} is no longer available. Do not call it."))


def definitions(state: State, changes: int | None = None) -> dict[str, JSON]:
    """By name, those in `tools` and those given in a message: in any, or in the first so many changes."""
    inline = [change["tool"]["definition"] for change in state.changes[:changes] if "definition" in change["tool"]]
    return {each["name"]: each for each in (*state.tools, *inline) if "name" in each}


def _bare(definition: JSON) -> JSON:
    return without(definition, "defer_loading", "cache_control")


def _block(kind: str, name: str) -> JSON:
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}
