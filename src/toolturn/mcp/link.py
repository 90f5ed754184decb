"""A server, and the one connection to it that takes new calls. Everything here runs on one event loop.

A call is sent again only if it is known not to have run. `ToolError` says that it was answered with a failure or never
arrived; whenever neither is certain, it is `Interrupted`. A connection in doubt is kept if it answers a ping.
"""

import asyncio
import contextlib
import math
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import anyio
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ..errors import ToolError, ToolturnError
from ..tools.job import Interrupted
from ..wire.json import JSON
from .transports import UNREACHED, Endpoint, Process, log, printable, statuses

ANSWER_SECONDS = 1
"""How long a server in doubt has to show that it lives."""
GOODBYE_SECONDS = 2
MAX_TOOLS = 10_000  # What the API takes.

_raw: ContextVar[JSON] = ContextVar("raw")
"""The last result that this task got, as it came."""


class Expired(ToolError):
    """The server did not run the call, as it no longer knows the session."""


class ServerError(ToolturnError):
    """An MCP server could not be started or reached, or did not list its tools."""


class Server:
    """Connects when first used, and again when the connection has been lost."""

    def __init__(self, transport: Process | Endpoint, seconds: float) -> None:
        self.label = transport.label
        self.link: Link | None = None
        self._transport, self._seconds = transport, seconds
        self._links: set[Link] = set()
        self._closed = False

    async def list_tools(self) -> list[Any]:
        link = await self._connected()
        try:
            async with asyncio.timeout(self._seconds):
                return await link.list_tools()
        except (MCPError, TimeoutError, ValueError) as error:
            why = f"no full answer in {self._seconds:g} s" if isinstance(error, TimeoutError) else printable(error)
            raise ServerError(f"The MCP server {self.label!r} did not list its tools ({why}). See its log.") from None

    async def call(self, name: str, arguments: JSON, progress: ProgressFnT | None) -> JSON:
        try:
            with contextlib.suppress(Expired):
                return await (await self._connected()).call(name, arguments, progress)
            return await (await self._connected()).call(name, arguments, progress)
        except ServerError as error:
            log.warning("%s", error)
            state = "has been closed" if self._closed else "is down and could not be reconnected"
            raise ToolError(f"This call was not run: its MCP server {state}.") from None

    async def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()
        if self._links:
            await asyncio.wait([link.task for link in self._links])

    async def _connected(self) -> "Link":
        if (old := self.link) and not await old.usable():
            old.retire()
            if not old.busy:  # It may hold a lock or a port that its successor needs.
                await asyncio.wait([old.task])
        if self.link is old and not (old and old.takes_calls) and not self._closed:
            self.link = new = Link(replace(self._transport), self._seconds)
            self._links.add(new)
            new.task.add_done_callback(lambda _: self._links.discard(new))
        if link := self.link:
            await link.settled.wait()
            if link.takes_calls:
                return link
        why = "it has been closed. Use its tools inside the with block." if self._closed or not link else link.failure
        raise ServerError(f"Cannot connect to the MCP server {self.label!r}: {why}")


class Link:
    """One connection. A task of its own holds it, since the package must be left by the task that entered it."""

    def __init__(self, transport: Process | Endpoint, seconds: float) -> None:
        self.takes_calls = True
        self.is_modern = False
        """It speaks protocol 2026-07-28 or later, which has no sessions."""
        self.settled = asyncio.Event()
        """It has opened, or failed to."""
        self.failure = "it stopped as soon as it had started. See its log."
        self._transport = transport
        self._calls: set[Any] = set()
        self._closing = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        self._probe: asyncio.Task[None] | None = None
        """A ping that has not been answered."""
        self._answer_by = math.inf
        self.task = asyncio.create_task(self._hold(seconds))

    @property
    def busy(self) -> bool:
        return not all(task.cancelling() for task in self._calls)

    async def usable(self) -> bool:
        if any(task.cancelling() for task in self._calls):  # It may not have heard yet, or be stuck telling the server.
            self._doubt()
        if self.takes_calls and (probe := self._probe):
            await asyncio.wait([probe], timeout=self._answer_by - anyio.current_time())
            if not probe.done():
                return False
        return self.takes_calls and not (self.settled.is_set() and self._transport.ended)

    def retire(self) -> None:
        """Take no more calls, and close after the last: a server that is busy with one can look hung."""
        self.takes_calls = False
        if not self.busy:
            self.close()

    def close(self) -> None:
        self.takes_calls = False
        self._closing.set()
        if not self.settled.is_set():
            self._scope.cancel()

    async def list_tools(self) -> list[Any]:
        statuses.set([0])
        tools: list[Any] = []
        cursors: set[str | None] = set()
        cursor, offered = None, self._client.server_capabilities.tools
        while cursor not in cursors:
            cursors.add(cursor)
            try:
                page = await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and offered is None:
                    return []  # It has only prompts or resources.
                raise
            tools += _raw.get().get("tools") or ()
            if len(tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):  # Some servers mark the last page with an empty one.
                return tools
        raise ValueError(f"its pages repeat, or hold more than {MAX_TOOLS:,} tools")

    async def call(self, name: str, arguments: JSON, progress: ProgressFnT | None) -> JSON:
        statuses.set([0])
        self._calls.add(task := asyncio.current_task())
        try:
            await self._client.call_tool(name, arguments, progress_callback=progress)
            return _raw.get()
        except asyncio.CancelledError:  # The package has told the server.
            self._doubt()
            raise
        except Exception as error:
            log.info("The call to %r of %s failed: %s", name, self._transport.label, printable(error))
            raise await self._verdict(error, statuses.get()[-1]) from None
        finally:
            self._calls.remove(task)
            if not self.takes_calls:
                self.retire()

    async def _verdict(self, error: Exception, status: int) -> Exception:
        if not isinstance(error, MCPError):
            return Interrupted("the MCP server's answer could not be used")
        if isinstance(error.__cause__, UNREACHED) and 200 not in statuses.get():
            return ToolError("This call was not run: its MCP server cannot be reached.")
        if isinstance(error, ConnectionClosedError):  # Its status, if any, is that of a redirect or an earlier request.
            self._doubt()
            return Interrupted("the MCP server stopped")
        if 300 <= status < 500 and status not in (303, 408):
            why = error.message if status >= 400 else "a redirect, which is not followed"
            kind = Expired if status in (400, 404) and await self._lost_session(error) else ToolError
            return kind(f"The MCP server refused the call with HTTP {status} ({why}).")
        # The package reports a lost or unreadable answer as it does a server's own error.
        if (
            status >= 300
            or error.code in (types.PARSE_ERROR, types.REQUEST_TIMEOUT)
            or (status and error.code == types.INVALID_REQUEST)
            or error.message.startswith(("SSE stream", "Connection closed"))
        ):
            self._doubt()
            return Interrupted("the MCP server's answer was lost")
        return ToolError(f"The MCP server answered with an error: {error.message}")

    async def _lost_session(self, error: MCPError) -> bool:
        """The protocol's sign is 404. Many servers say 400 instead, and then say it to a ping too."""
        if isinstance(error, SessionNotFoundError):
            self.takes_calls = False
        self._doubt()
        return not self.is_modern and not await self.usable() and not self.takes_calls  # A slow answer is no refusal.

    def _doubt(self) -> None:
        if self.takes_calls and not self._probe:
            self._answer_by = anyio.current_time() + ANSWER_SECONDS
            self._probe = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        statuses.set([0])
        try:
            session = self._client.session
            await (session.send_discover(self._client.protocol_version) if self.is_modern else session.send_ping())
        except Exception as error:
            if type(error) is not MCPError or statuses.get()[-1] >= 300:  # An error of its own is still an answer.
                self.retire()
                return
        self._probe, self._answer_by = None, math.inf

    async def _hold(self, seconds: float) -> None:
        statuses.set([0])
        try:
            with self._scope:
                await self._connect(*self._transport.modes)
            if self._scope.cancelled_caught:
                raise TimeoutError(f"it did not answer in {seconds:g} s")
        except Exception as error:
            self.failure = await self._transport.explain(_first(error), printable(_first(error)))
        finally:
            self.takes_calls = False
            self.settled.set()
            if self._probe:
                self._probe.cancel()

    async def _connect(self, mode: str, *others: str) -> None:
        streams = self._transport.open(lambda: self._scope.cancel_called or anyio.current_time() >= self._answer_by)
        self._client = Client(streams, mode=mode, middleware=[_keep_raw], validate_tool_results=False)
        try:
            async with self._client:
                self._scope.deadline = math.inf
                self.is_modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
                self.settled.set()
                while not (self._closing.is_set() or self._transport.ended):
                    with anyio.move_on_after(0.5):
                        await self._closing.wait()
                self.takes_calls = False
                self._scope.deadline = anyio.current_time() + GOODBYE_SECONDS
        except Exception as error:
            if type(_first(error)) is not MCPError or not others:
                raise
            await self._connect(*others)


async def _keep_raw(message: Any, call_next: Any) -> Any:
    """Shows the package only what it needs of a result. It would refuse all of it for one odd tool or block."""
    _raw.set(result := await call_next(message))
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return types.CallToolResult(content=[])
    if message.method == "tools/list" and isinstance(listed := result.get("tools") or [], list):
        tools = []
        for tool in listed if message.context.protocol_version in MODERN_PROTOCOL_VERSIONS else ():
            match tool:  # Its properties say which arguments are repeated in HTTP headers.
                case {"name": str(name), "inputSchema": {"properties": dict(properties)}}:
                    tools.append(types.Tool(name=name, input_schema={"type": "object", "properties": properties}))
        return types.ListToolsResult(tools=tools, next_cursor=result.get("nextCursor"))
    return result


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
