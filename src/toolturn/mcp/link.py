"""A server, and the one connection to it that takes new calls. Everything here runs on one event loop.

A call is sent at most once. `ToolError` says that it was answered with a failure or never arrived; whenever neither is
certain, it is `Interrupted`.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, types
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ..errors import ToolError, ToolturnError
from ..tools.job import Interrupted
from ..wire.json import JSON
from .transports import Endpoint, Process, log, printable, statuses

ANSWER_SECONDS = 1
"""How long a server has to show that it lives, after a call to it was given up."""
GOODBYE_SECONDS = 2
MAX_TOOLS = 10_000  # What the API takes.

_raw: ContextVar[JSON] = ContextVar("raw")


class ServerError(ToolturnError):
    """An MCP server could not be started or reached, or did not list its tools."""


class Server:
    """Connects when first used, and again when the connection has been lost."""

    def __init__(self, transport: Process | Endpoint, seconds: float) -> None:
        self.label = transport.label
        self._transport, self._seconds = transport, seconds
        self._link: Link | None = None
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

    async def call(self, name: str, arguments: JSON, progress: Callable[[JSON], None] | None) -> JSON:
        try:
            link = await self._connected()
        except ServerError as error:
            log.warning("%s", error)
            state = "has been closed" if self._closed else "is down and could not be reconnected"
            raise ToolError(f"This call was not run: its MCP server {state}.") from None
        return await link.call(name, arguments, progress)

    async def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()
        if self._links:
            await asyncio.wait([link.task for link in self._links])

    async def _connected(self) -> "Link":
        if (old := self._link) and not await old.usable():
            old.retire()
            if not old.busy:  # It may hold a lock or a port that its successor needs.
                await asyncio.wait([old.task])
        if self._link is old and not (old and old.takes_calls) and not self._closed:
            self._link = new = Link(replace(self._transport), self._seconds)
            self._links.add(new)
            new.task.add_done_callback(lambda _: self._links.discard(new))
        if link := self._link:
            await link.settled.wait()
            if link.takes_calls:
                return link
        why = "it has been closed. Use its tools inside the with block." if self._closed or not link else link.failure
        raise ServerError(f"Cannot connect to the MCP server {self.label!r}: {why}")


class Link:
    """One connection. A task of its own holds it, since the package must be left by the task that entered it."""

    client: Client

    def __init__(self, transport: Process | Endpoint, seconds: float) -> None:
        self.takes_calls = True
        self.settled = asyncio.Event()
        """It has opened, or failed to."""
        self.failure = "it stopped as soon as it had started. See its log."
        self._transport, self._seconds = transport, seconds
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._probe: asyncio.Task[None] | None = None
        """A ping that has not been answered."""
        self._answer_by = math.inf
        self._hung = False
        self.task = asyncio.create_task(self._hold())

    @property
    def busy(self) -> bool:
        return not all(task.cancelling() for task in self._calls)

    async def usable(self) -> bool:
        if any(task.cancelling() for task in self._calls):  # It may not have heard yet, or be stuck telling the server.
            self._doubt()
        if self.takes_calls and self._probe:
            done, _ = await asyncio.wait([self._probe], timeout=max(self._answer_by - anyio.current_time(), 0))
            self._hung |= not done
        return self.takes_calls and not self._hung and not self._transport.crashed

    def retire(self) -> None:
        """Take no more calls, and close after the last: a server that is busy with one can look hung."""
        self.takes_calls = False
        if not self.busy:
            self.close()

    def close(self) -> None:
        self._ended()
        if not self.settled.is_set():
            self._scope.cancel()

    async def list_tools(self) -> list[Any]:
        tools: list[Any] = []
        cursors: set[str] = set()
        cursor = None
        while True:
            try:
                cursor = (await self.client.list_tools(cursor=cursor)).next_cursor
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and self.client.server_capabilities.tools is None:
                    break  # It has only prompts or resources.
                raise
            tools += _raw.get()["tools"]
            if len(tools) > MAX_TOOLS or cursor in cursors:
                raise ValueError(f"its pages repeat, or hold more than {MAX_TOOLS:,} tools")
            if not cursor:
                break
            cursors.add(cursor)
        return tools

    async def call(self, name: str, arguments: JSON, report: Callable[[JSON], None] | None) -> JSON:
        async def progressed(progress: float, total: float | None, message: str | None) -> None:
            if report:
                report({"progress": progress, "total": total, "message": message})

        statuses.set([])
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            await self.client.call_tool(name, arguments, progress_callback=progressed if report else None)
            return _raw.get()
        except asyncio.CancelledError:  # The package has told the server.
            self._doubt()
            raise
        except Exception as error:
            log.info("The call to %r of %s failed: %s", name, self._transport.label, printable(error))
            raise self._verdict(error) from None
        finally:
            self._calls.remove(task)
            if not self.takes_calls:
                self.retire()

    def _verdict(self, error: Exception) -> Exception:
        status = (statuses.get() or [0])[-1]
        if not isinstance(error, MCPError):
            return Interrupted("the MCP server's answer could not be used")
        if status in (400, 404) or status >= 500 or isinstance(error, ConnectionClosedError):
            self.takes_calls = False  # Its session may be gone.
        if not status and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return ToolError("This call was not run: its MCP server cannot be reached.")
        if 300 <= status < 500 and status != 408:
            again = " The next call makes a new connection." if not self.takes_calls else ""
            return ToolError(f"The MCP server refused the call with HTTP {status} ({error.message}).{again}")
        # The package reports a lost or unreadable answer as it does a server's own error.
        if (
            status >= 400
            or error.code in (types.PARSE_ERROR, types.REQUEST_TIMEOUT)
            or (status and error.code == types.INVALID_REQUEST)
            or error.message.startswith("SSE stream")
        ):
            return Interrupted("the MCP server's answer was lost")
        if isinstance(error, ConnectionClosedError) or error.message == "Connection closed":
            return Interrupted("the MCP server stopped")
        return ToolError(f"The MCP server answered with an error: {error.message}")

    def _doubt(self) -> None:
        if self.takes_calls and not self._probe:
            self._answer_by = anyio.current_time() + ANSWER_SECONDS
            self._probe = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        statuses.set([])
        try:
            session, version = self.client.session, self.client.protocol_version
            await (session.send_discover(version) if version in MODERN_PROTOCOL_VERSIONS else session.send_ping())
        except Exception as error:  # A server that does not know the request has still answered.
            if not (isinstance(error, MCPError) and error.code in (types.METHOD_NOT_FOUND, types.INVALID_PARAMS)):
                self.retire()
        self._probe, self._answer_by = None, math.inf

    def _ended(self) -> None:
        self.takes_calls = False
        self._closing.set()

    async def _hold(self) -> None:
        statuses.set([])
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + self._seconds
                await self._connect()
            if self._scope.cancelled_caught:
                raise TimeoutError
        except Exception as raised:
            error = _first(raised)
            why = f"it did not answer in {self._seconds:g} s" if isinstance(error, TimeoutError) else printable(error)
            self.failure = await self._transport.explain(error, why)
        finally:
            self._ended()
            self.settled.set()
            if self._probe:
                self._probe.cancel()

    async def _connect(self) -> None:
        for mode in self._transport.modes:
            try:
                async with Client(
                    self._streams(), mode=mode, middleware=[_keep_raw], cache=None, validate_tool_results=False
                ) as self.client:
                    self._scope.deadline = math.inf
                    self.settled.set()
                    # A child of the server can keep its output open, so the end of that is not the only sign.
                    while not (self._closing.is_set() or self._transport.crashed):
                        with anyio.move_on_after(0.5):
                            await self._closing.wait()
                    self._ended()
                    self._hung |= anyio.current_time() >= self._answer_by
                    self._scope.deadline = anyio.current_time() + GOODBYE_SECONDS
                return
            except Exception as error:
                if type(_first(error)) is not MCPError or mode == self._transport.modes[-1]:
                    raise

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        async with self._transport.open(lambda: self._hung or self._scope.cancel_called) as (read, write):
            yield _Watched(read, self._ended), write


class _Watched:
    """A stream of messages that tells when it ends. Without it, a server that died while idle would cost a call."""

    def __init__(self, stream: Any, ended: Callable[[], None]) -> None:
        self._stream, self._ended = stream, ended

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except (StopAsyncIteration, anyio.ClosedResourceError):
            self._ended()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stream.aclose()


async def _keep_raw(message: Any, call_next: Any) -> Any:
    """Keeps a result as it came. The package would refuse all of it for one odd tool or block."""
    result = await call_next(message)
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        _raw.set(result)
        return {"resultType": "complete", "content": []}
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        _raw.set(result)
        version = message.context.protocol_version
        # It still needs the schemas, which say what goes into HTTP headers.
        return result | {"tools": [tool for tool in result["tools"] if _conforms(result | {"tools": [tool]}, version)]}
    return result


def _conforms(listing: JSON, version: str) -> bool:
    try:
        validate_server_result("tools/list", version, listing)
    except ValueError:
        return False
    return True


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
