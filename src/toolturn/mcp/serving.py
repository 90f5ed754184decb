"""A `Toolbox` as an MCP server. Every call goes through `Toolbox.results`, so its checks, limits and hooks hold."""

import asyncio
import contextlib
import secrets
import sys
from typing import Any

from mcp import ServerSession, stdio_server, types
from mcp.server import Server

from ..blocking import wait
from ..errors import DefinitionError, UsageError
from ..tools.context import listener
from ..tools.toolbox import Toolbox
from ..wire.json import JSON
from .content import to_mcp

_ENDED = object()


def serve(toolbox: Toolbox, *, name: str = "toolturn", deps: Any = None) -> None:
    """Serve on standard input and output, until the client disconnects."""
    server = as_server(toolbox, name=name, deps=deps)

    async def run() -> None:
        async with stdio_server() as (read, write):
            with contextlib.redirect_stdout(sys.stderr):  # What a tool prints is not a message.
                await server.run(read, write, server.create_initialization_options())

    wait(run())


def as_server(toolbox: Toolbox, *, name: str = "toolturn", deps: Any = None) -> Server[Any]:
    """The `mcp` package's server object. Its `streamable_http_app()` is an ASGI app."""
    if not isinstance(toolbox, Toolbox):
        raise UsageError(f"Only a Toolbox can be served, not a {type(toolbox).__name__}; pass Toolbox(tools).")
    listed = {tool.name: tool for tool in (_listed(toolbox, definition) for definition in toolbox.definitions)}
    calls = _Calls(toolbox, deps)

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(listed.values()))

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        result = await calls.answer(params.name, params.arguments or {}, context.session)
        return types.CallToolResult.model_validate(to_mcp(result))

    return Server(
        name,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda name: listed[name].input_schema if name in listed else None,
    )


def _listed(toolbox: Toolbox, definition: JSON) -> types.Tool:
    if "input_schema" not in definition:
        raise DefinitionError(f"{definition['type']} is defined by Claude's API and cannot be served; leave it out.")
    tool = toolbox.tools[definition["name"]]
    return types.Tool(
        name=tool.name,
        description=definition.get("description"),
        input_schema=definition["input_schema"],
        annotations=types.ToolAnnotations(read_only_hint=tool.read_only, idempotent_hint=tool.idempotent),
    )


class _Calls:
    """A toolbox orders only the calls of one reply. Here each comes by itself, so order and number are kept here."""

    def __init__(self, toolbox: Toolbox, deps: Any) -> None:
        self._toolbox, self._deps = toolbox, deps
        self._open: dict[asyncio.Task[JSON], bool] = {}
        """The calls that have not ended, and whether each is exclusive."""
        self._slots = asyncio.Semaphore(toolbox._limits.parallel)

    async def answer(self, name: str, input: JSON, session: ServerSession) -> JSON:
        exclusive = name in self._toolbox.tools and self._toolbox.tools[name].exclusive
        after = [task for task, alone in self._open.items() if alone or exclusive]
        news: asyncio.Queue[Any] = asyncio.Queue()
        # In a task of its own: the package cancels again at every await, which would leave a tool no time to clean up.
        task = asyncio.create_task(self._run(name, input, after, news))
        self._open[task] = exclusive
        task.add_done_callback(self._open.pop)
        task.add_done_callback(lambda _: news.put_nowait(_ENDED))
        try:
            last = -1.0
            while (value := await news.get()) is not _ENDED:
                last, total, message = _progress(value, last)
                await session.report_progress(last, total, message)
            return task.result()
        finally:
            task.cancel()

    async def _run(self, name: str, input: JSON, after: list[asyncio.Task[JSON]], news: asyncio.Queue[Any]) -> JSON:
        def report(value: Any) -> None:
            loop.call_soon_threadsafe(news.put_nowait, value)

        loop = asyncio.get_running_loop()
        listener.set(report)
        if after:
            await asyncio.wait(after)
        call = {"type": "tool_use", "id": f"mcp_{secrets.token_hex(12)}", "name": name, "input": input}
        async with self._slots:
            message = await self._toolbox.results({"content": [call]}, deps=self._deps)
        result: JSON = message["content"][0]
        return result


def _progress(value: Any, last: float) -> tuple[float, float | None, str | None]:
    """MCP wants a number that rises. A value without one is counted, and shown as the message."""
    given: JSON = value if isinstance(value, dict) else {"progress": value}
    done, total, message = given.get("progress", last), given.get("total"), given.get("message")
    if type(done) in (int, float) and done > last:
        return done, total if type(total) in (int, float) else None, None if message is None else str(message)
    return max(last, 0) + 1, None, str(value)
