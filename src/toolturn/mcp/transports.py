"""The two ways to reach a server. Arguments, variables, headers and URL paths may hold secrets, so none is shown."""

import asyncio
import logging
import os
import shutil
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree
from yarl import URL

from ..errors import DefinitionError
from ..logger import spelt_out
from ..threads import in_thread
from ..transport.network import proxy_for

if sys.platform == "win32":
    from asyncio import ProactorEventLoop as _EventLoop
else:
    from asyncio import SelectorEventLoop as _EventLoop

MAX_EVENT_BYTES = 256 * 1024 * 1024  # The package's own limit, 1 MiB, is less than a screenshot.
KILL_SECONDS = 0.5
UNREACHED = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError

log = logging.getLogger("toolturn.mcp")
statuses: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the HTTP statuses that this task's requests get, which the package's errors leave out. Set it to [0]."""
_starter: ContextVar["Process"] = ContextVar("starter")

logging.getLogger("httpx2").addFilter(lambda _: not statuses.get(None))  # It would log each of our URLs in full.


def printable(text: object) -> str:
    """A server's words, made safe for a terminal."""
    return spelt_out(str(text)[:1000].strip())


class Loop(_EventLoop):
    """Gives a `Process` its child, which the package starts and does not hand out."""

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        transport, protocol = await super().subprocess_exec(*args, **options)
        process = _starter.get()
        process.child, process.output = transport.get_extra_info("subprocess"), transport.get_pipe_transport(1)
        return transport, protocol


@dataclass(repr=False)
class Process:
    """A program that speaks MCP on its standard input and output."""

    parameters: StdioServerParameters
    label: str
    child: Any = None
    output: Any = None
    # Older servers crash on the newer opening, or ignore it for ten seconds, while newer ones refuse the older at once.
    modes = ("legacy", "auto")

    @property
    def ended(self) -> bool:
        """Either sign can come alone: a child of the server may keep its output open."""
        return bool(self.child and (self.child.returncode or self.output.is_closing()))

    @asynccontextmanager
    async def open(self, is_hung: Callable[[], bool]) -> AsyncIterator[Any]:
        reading, writing = os.pipe()
        self._said: deque[str] = deque(maxlen=10)
        self._listener = in_thread(self._listen, reading)
        _starter.set(self)
        try:
            with open(writing, "w") as errlog:
                async with stdio_client(self.parameters, errlog) as streams:
                    try:
                        yield streams
                    finally:
                        if is_hung():  # The package would give it four seconds.
                            await self._kill()
        finally:
            await self._kill()  # The package leaves the children of a server that ends by itself.

    async def _kill(self) -> None:
        if self.child and sys.platform != "win32":  # There, the package's job object does it.
            with anyio.CancelScope(shield=True):
                await terminate_posix_process_tree(self.child, KILL_SECONDS)

    def _listen(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(10_000):
                if line := printable(line):
                    self._said.append(line)
                    log.info("%s: %s", self.label, line)

    async def explain(self, error: BaseException, why: str) -> str:
        command, cwd = self.parameters.command, self.parameters.cwd
        if isinstance(error, OSError) and error.errno and not self.child:
            if cwd and not os.path.isdir(cwd):
                return f"its cwd {cwd!r} is not a folder. Correct the path."
            if " " in command.strip() and shutil.which(command.split()[0]):
                return "its program and arguments are in one string. Give each argument separately."
            return f"its program cannot be run ({error.strerror}). Install it, or give its full path."
        await asyncio.wait([self._listener], timeout=0.5)
        if self.child and (status := self.child.returncode or 0) > 0:
            why = f"it exited with status {status}"
        said = "".join(f"\n  {line}" for line in list(self._said))
        return f"{why}. Check that the command starts an MCP server on stdio." + (said and f" It last wrote:{said}")


@dataclass(repr=False)
class Endpoint:
    """A URL that speaks streamable HTTP."""

    url: str
    headers: dict[str, str]
    label: str
    modes = ("auto",)
    ended = False

    @asynccontextmanager
    async def open(self, is_hung: Callable[[], bool]) -> AsyncIterator[Any]:
        limits, direct = httpx2.Limits(max_connections=None), None
        with suppress(DefinitionError):  # Such as a SOCKS proxy, which httpx2 can use.
            if not proxy_for(URL(self.url)):  # httpx2 would send even a loopback request to a proxy elsewhere.
                direct = httpx2.AsyncHTTPTransport(limits=limits)
        async with (
            httpx2.AsyncClient(
                headers=self.headers,
                timeout=httpx2.Timeout(None, connect=10),  # A call takes as long as its tool's timeout lets it.
                limits=limits,
                transport=direct,
                event_hooks={"response": [_note_status]},
            ) as http,
            streamable_http_client(
                self.url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def explain(self, error: BaseException, why: str) -> str:
        status = statuses.get()[-1]
        if isinstance(cause := error.__cause__, UNREACHED):
            why = f"it cannot be reached ({printable(cause) or type(cause).__name__})"
            if "CERTIFICATE_VERIFY_FAILED" in why:
                return f"{why}. To trust a private authority, name its certificate in SSL_CERT_FILE."
        elif status in (401, 403):
            return f"it answered HTTP {status}. Check the credentials in its headers."
        elif status >= 300 and isinstance(error, MCPError):
            why = f"it answered HTTP {status}" + (", a redirect that is not followed" if status < 400 else "")
        return f"{why}. Check that the URL is that of a running streamable HTTP server; most end in /mcp."


async def _note_status(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        statuses.get([]).append(response.status_code)
