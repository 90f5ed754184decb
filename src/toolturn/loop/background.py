"""The API's `wait` tool, which the model calls when it has nothing to do until a background call ends."""

import asyncio
import contextlib
import math
from typing import Any

from ..tools.context import Context
from ..tools.tool import Tool
from ..wire.json import JSON
from .state import State, has_results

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
                while not (news := _news(driver.state, driver.calls)):
                    await driver.changed()
                return news
        return "The wait timed out. The background calls are still running."

    # Marked as background so that it is not started before the calls after it are known.
    return Tool.from_definition(definition, wait, read_only=True, exclusive=False, background=True, timeout=math.inf)


def _news(state: State, calls: Any) -> str | None:
    ended = (id for id in state.turn if id not in state.open and calls.is_background(state.calls[id]))
    if has_results(state) or any(ended):
        return "A result is ready."
    if state.queued:
        return "The wait ended early: there is a new message."
    return None if calls.any_in_background() else "No call is running."
