"""The API's async tools: the `wait` tool that goes with them, and how they show in a history."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..tools.context import Context
from ..tools.tool import Tool
from ..wire.content import blocks_of, track_server_calls
from ..wire.json import JSON
from .state import has_results, in_background, pending

if TYPE_CHECKING:
    from .driver import Driver

WAIT_TYPE = "wait_20261101"
MAX_WAIT_SECONDS = 600


def declares_wait(definitions: list[JSON]) -> bool:
    return any(definition.get("type") == WAIT_TYPE for definition in definitions)


def wait_tool(definition: JSON | None = None) -> Tool[..., Any]:
    definition = definition or {"type": WAIT_TYPE, "name": "wait", "max_wait_seconds": MAX_WAIT_SECONDS}
    longest = definition.get("max_wait_seconds", MAX_WAIT_SECONDS)

    async def wait(input: JSON, ctx: Context[Any]) -> str:
        driver, seconds = ctx._driver, input.get("timeout_seconds")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, longest) if isinstance(seconds, int | float) else longest):
                while not (news := _news(driver)):
                    await driver.changed()
                return news
        return "The wait timed out. The background calls are still running."

    # Marked as background so that it is not started before the calls after it are known.
    return Tool.from_definition(definition, wait, read_only=True, exclusive=False, background=True, timeout=math.inf)


def _news(driver: "Driver") -> str | None:
    state, calls = driver.state, driver.calls
    ended = (id for id in state.turn if id not in state.open and calls.is_background(state.calls[id]))
    if has_results(state) or any(ended):
        return "A result is ready."
    if state.queued:
        return "The wait ended early: there is a new message."
    if calls.any_in_background() or any(in_background(state, id) for id in state.open):  # Its tool may be withdrawn.
        return None
    return "A call is waiting for a person's decision." if pending(state) else "No call is running."


def with_server_calls(messages: list[JSON]) -> Iterator[tuple[JSON, bool]]:
    """Each message, and whether a server call is unresolved where it starts."""
    unresolved: set[str] = set()
    for message in messages:
        yield message, bool(unresolved)
        track_server_calls(unresolved, blocks_of(message))
