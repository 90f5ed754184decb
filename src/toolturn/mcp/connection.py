"""MCP servers as lists of tools.

Connections live on an event loop of their own, which runs none of the user's code. So a tool can be called from any
loop or thread, even one that is blocking another, and a connection can be closed from anywhere.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from ..blocking import wait
from ..errors import DefinitionError, UsageError
from ..tools.context import Context
from ..tools.tool import Tool
from ..wire.json import JSON
from .config import read_config
from .content import from_mcp
from .link import Server
from .transports import Endpoint, Process, log, printable, transport_for

T = TypeVar("T")
Approval = bool | Callable[[dict[str, Any]], Any]

_NO_CONTEXT: Context[Any] = Context(None)
_open: set["Connection"] = set()
_lock = threading.Lock()


@dataclass(frozen=True, repr=False)
class _Source:
    """A server, and which of its tools to take under what names."""

    transport: Process | Endpoint
    prefix: str | None = None
    allow: Collection[str] | None = None
    deny: Collection[str] = ()


class Connection:
    """Gives a list of tools to `with` or `async with`. Make one with `connect` or `connect_all`."""

    set_aside: dict[str, str]
    """The tools that cannot be used, by name, each with the reason."""

    def __init__(self, sources: list[_Source], trust: bool, approval: Approval, connect_seconds: float) -> None:
        if not isinstance(trust, bool) or not (isinstance(approval, bool) or callable(approval)):
            raise UsageError("trust must be True or False, and approval one of these or a function of the input.")
        if type(connect_seconds) not in (int, float) or not connect_seconds > 0:
            raise UsageError(f"connect_seconds must be a positive number, not {connect_seconds!r}.")
        self._sources, self._trust, self._approval, self._seconds = sources, trust, approval, connect_seconds
        self._servers: list[Server] = []
        self.set_aside = {}

    def __enter__(self) -> list[Tool[..., Any]]:
        self._claim()
        try:
            return wait(self._connect(), _loop())
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> list[Tool[..., Any]]:
        self._claim()
        try:
            return await _on_loop(self._connect())
        except BaseException:
            await self.aclose()
            raise

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __iter__(self) -> NoReturn:
        raise UsageError("An MCP connection gives its tools when it is opened: `with connect(...) as tools:`.")

    def close(self) -> None:
        """Disconnect, and wait for the servers' processes to end. Closing twice does nothing."""
        wait(self._close(), _loop())

    async def aclose(self) -> None:
        """As `close`. If this is cancelled, the closing goes on."""
        await asyncio.shield(_on_loop(self._close()))

    def _claim(self) -> None:
        with _lock:
            if self in _open:
                raise UsageError("This MCP connection is open already; share its tools, or call connect again.")
            self._servers = [Server(source.transport, self._seconds) for source in self._sources]
            _open.add(self)

    async def _close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers))
        _open.discard(self)

    async def _connect(self) -> list[Tool[..., Any]]:
        listings = await asyncio.gather(*(server.list_tools() for server in self._servers))
        tools: dict[str, Tool[..., Any]] = {}
        self.set_aside = {}
        for source, server, listed in zip(self._sources, self._servers, listings, strict=True):
            for own_name, definition in _chosen(source, listed):
                name = _prefixed(source.prefix, own_name)
                try:
                    tool = self._tool(server, name, definition)
                    if tools.setdefault(tool.name, tool) is not tool:
                        raise DefinitionError("an earlier tool has the same name")
                except DefinitionError as error:
                    self.set_aside[name] = why = printable(error)
                    log.warning("The tool %r of the MCP server %r is set aside: %s", name, server.label, why)
        return list(tools.values())

    def _tool(self, server: Server, name: str, listed: Any) -> Tool[..., Any]:
        match listed:
            case {"execution": {"taskSupport": "required"}}:
                raise DefinitionError("it runs only as an MCP task")
            case {"name": str(own_name)} if own_name:
                pass
            case _:
                raise DefinitionError("it has no name")

        async def handler(input: JSON, ctx: Context[Any] = _NO_CONTEXT) -> Any:
            return from_mcp(await _on_loop(server.call(own_name, input, ctx._report)))

        hints = listed["annotations"] if self._trust and isinstance(listed.get("annotations"), dict) else {}
        # Only these fields are taken: the API's others, such as `cache_control`, are not a server's to set.
        description = listed.get("description") or listed.get("title")
        return Tool.from_definition(
            {"name": name, "description": description, "input_schema": listed.get("inputSchema")},
            handler,
            read_only=hints.get("readOnlyHint") is True,
            idempotent=hints.get("idempotentHint") is True,
            approval=self._approval,
        )


def connect(
    command_list_or_url: Sequence[str | os.PathLike[str]] | str,
    *,
    prefix: str | None = None,
    allow: Collection[str] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    trust: bool = False,
    approval: Approval = False,
    cwd: str | os.PathLike[str] | None = None,
    connect_seconds: float = 30,
) -> Connection:
    """The tools of one server, for `with` or `async with`.

    Args:
        command_list_or_url: A program and its arguments, or the URL of a streamable HTTP server.
        prefix: Goes before each name, with an underscore between.
        allow: The server's own names for the only tools to take.
        env: The program's variables, beyond a few such as PATH and HOME.
        headers: Sent with each HTTP request.
        trust: Whether to believe the server that a tool is read-only or idempotent.
        approval: For every tool, as for `@tool`.
        cwd: The program's working folder.
        connect_seconds: How long the server has to start, and again to list its tools.
    """
    if isinstance(allow, str) or not isinstance(allow, Collection | None) or not isinstance(prefix, str | None):
        raise UsageError("allow must be a list of names, and prefix a string.")
    source = _Source(transport_for(command_list_or_url, env, headers, cwd), prefix, allow)
    return Connection([source], trust, approval, connect_seconds)


def connect_all(
    path: str | os.PathLike[str], *, trust: bool = False, approval: Approval = False, connect_seconds: float = 30
) -> Connection:
    """The tools of every server in an `mcpServers` file, each with its server's name as prefix."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"connect_all takes a file's path, not a {type(path).__name__}; for one server, use connect.")
    sources = [_Source(transport, transport.label, allow, deny) for transport, allow, deny in read_config(path)]
    return Connection(sources, trust, approval, connect_seconds)


def _chosen(source: _Source, listed: list[Any]) -> list[tuple[str, Any]]:
    """Sorted by name: a server's order can change from start to start, which would lose the prompt cache."""
    named = [(str((isinstance(tool, dict) and tool.get("name")) or "(unnamed)"), tool) for tool in listed]
    names = {name for name, _ in named}
    if missing := [name for name in source.allow or () if name not in names]:
        raise UsageError(
            f"The MCP server {source.transport.label!r} has no tool named {missing[0]!r}. "
            f"Allow only names that it has: {printable(', '.join(sorted(names)))}."
        )
    wanted = (names if source.allow is None else set(source.allow)).difference(source.deny)
    return sorted((pair for pair in named if pair[0] in wanted), key=lambda pair: pair[0])


def _prefixed(prefix: str | None, name: str) -> str:
    return f"{prefix}_{name}" if prefix and not prefix.endswith(("_", "-")) else (prefix or "") + name


def _on_loop(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _loop()))


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        return _loop_of(os.getpid())


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolturn-mcp", daemon=True).start()
    return loop


@atexit.register
def _close_all() -> None:
    for closing in [asyncio.run_coroutine_threadsafe(connection._close(), _loop()) for connection in list(_open)]:
        with contextlib.suppress(TimeoutError):
            closing.result(10)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
