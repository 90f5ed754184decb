"""MCP servers as lists of tools.

Connections live on an event loop of their own, which runs none of the user's code. So a tool can be called from any
loop or thread, even one that is blocking another, and a connection can be closed from anywhere.
"""

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from mcp.shared.inbound import find_invalid_x_mcp_header

from ..blocking import wait
from ..errors import DefinitionError, UsageError
from ..threads import disown_after_fork
from ..tools.context import Context
from ..tools.tool import Tool
from ..wire.json import JSON
from .config import Source, read_config, transport_for
from .content import from_mcp
from .link import Server
from .transports import Loop, log, printable

T = TypeVar("T")
Approval = bool | Callable[[dict[str, Any]], Any]

_NO_CONTEXT: Context[Any] = Context(None, _report=None)
_open: dict["Connection", list[Server]] = {}
_loops: dict[None, Loop] = {}
disown_after_fork(_open)
disown_after_fork(_loops)


class Connection:
    """Gives a list of tools to `with` or `async with`. Make one with `connect` or `connect_all`."""

    set_aside: dict[str, str]
    """The tools that cannot be used, by name, each with the reason."""

    def __init__(self, sources: list[Source], trust: bool, approval: Approval, connect_seconds: float) -> None:
        if not isinstance(trust, bool) or not (isinstance(approval, bool) or callable(approval)):
            raise UsageError("trust must be True or False, and approval one of these or a function of the input.")
        if type(connect_seconds) not in (int, float) or not connect_seconds > 0:
            raise UsageError(f"connect_seconds must be a positive number, not {connect_seconds!r}.")
        self._sources, self._trust, self._approval, self._seconds = sources, trust, approval, connect_seconds
        self.set_aside = {}

    def __enter__(self) -> list[Tool[..., Any]]:
        return wait(self.__aenter__(), _loop())

    async def __aenter__(self) -> list[Tool[..., Any]]:
        servers = [Server(source.transport, self._seconds) for source in self._sources]
        if _open.setdefault(self, servers) is not servers:
            raise UsageError("This MCP connection is open already; share its tools, or call connect again.")
        try:
            return await _on_loop(self._connect(servers))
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

    async def _close(self) -> None:
        await asyncio.gather(*(server.close() for server in _open.get(self, ())))
        _open.pop(self, None)

    async def _connect(self, servers: list[Server]) -> list[Tool[..., Any]]:
        listings = await asyncio.gather(*(server.list_tools() for server in servers))
        tools: dict[str, Tool[..., Any]] = {}
        self.set_aside = {}
        for source, server, listed in zip(self._sources, servers, listings, strict=True):
            for name, definition in _chosen(source, listed):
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
                schema = listed.get("inputSchema")
            case _:
                raise DefinitionError("it has no name")
        if server.link and server.link.is_modern and (problem := find_invalid_x_mcp_header(schema)):
            raise DefinitionError(problem)

        async def handler(input: JSON, ctx: Context[Any] = _NO_CONTEXT) -> Any:
            async def progressed(progress: float, total: float | None, message: str | None) -> None:
                ctx.progress({"progress": progress, "total": total, "message": message})

            return from_mcp(await _on_loop(server.call(own_name, input, progressed if ctx._report else None)))

        hints = listed["annotations"] if self._trust and isinstance(listed.get("annotations"), dict) else {}
        # Only these fields are taken: the API's others, such as `cache_control`, are not a server's to set.
        return Tool.from_definition(
            {"name": name, "description": listed.get("description") or listed.get("title"), "input_schema": schema},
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

    `allow` takes the server's own names, and `trust` believes it that a tool is read-only or idempotent.
    """
    if isinstance(allow, str) or not isinstance(allow, Collection | None) or not isinstance(prefix, str | None):
        raise UsageError("allow must be a list of names, and prefix a string.")
    source = Source(transport_for(command_list_or_url, env, headers, cwd), prefix, allow)
    return Connection([source], trust, approval, connect_seconds)


def connect_all(
    path: str | os.PathLike[str], *, trust: bool = False, approval: Approval = False, connect_seconds: float = 30
) -> Connection:
    """The tools of every server in an `mcpServers` file, each with its server's name as prefix."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"connect_all takes a file's path, not a {type(path).__name__}; for one server, use connect.")
    return Connection(read_config(path), trust, approval, connect_seconds)


def _chosen(source: Source, listed: list[Any]) -> list[tuple[str, Any]]:
    """Sorted by name: a server's order can change from start to start, which would lose the prompt cache."""
    named = [(str((isinstance(tool, dict) and tool.get("name")) or "(unnamed)"), tool) for tool in listed]
    names = {name for name, _ in named}
    if missing := [name for name in source.allow or () if name not in names]:
        raise UsageError(
            f"The MCP server {source.transport.label!r} has no tool named {missing[0]!r}. "
            f"Allow only names that it has: {printable(', '.join(sorted(names)))}."
        )
    wanted = (names if source.allow is None else set(source.allow)).difference(source.deny)
    prefix = source.prefix or ""
    if prefix and not prefix.endswith(("_", "-")):
        prefix += "_"
    return sorted(((prefix + name, tool) for name, tool in named if name in wanted), key=lambda pair: pair[0])


def _on_loop(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _loop()))


def _loop() -> Loop:
    if not _loops:
        if _loops.setdefault(None, new := Loop()) is new:
            threading.Thread(target=new.run_forever, name="toolturn-mcp", daemon=True).start()
        else:  # Another thread was first.
            new.close()
    return _loops[None]


@atexit.register
def _close_all() -> None:
    concurrent.futures.wait([asyncio.run_coroutine_threadsafe(each._close(), _loop()) for each in list(_open)], 10)
