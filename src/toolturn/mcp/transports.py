"""The two ways to reach a server. Arguments, variables, headers and URL paths may hold secrets, so none is shown."""

import logging
import os
import re
import shutil
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree

from ..errors import UsageError

MAX_EVENT_BYTES = 256 * 1024 * 1024  # The package's own limit, 1 MiB, is less than a screenshot.
KILL_SECONDS = 0.5

log = logging.getLogger("toolturn.mcp")
statuses: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the HTTP statuses that this task's requests get, which the package's errors leave out."""


def printable(text: object) -> str:
    """A server's words, made safe for a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:1000]).strip()


@dataclass(repr=False)
class Process:
    """A program that speaks MCP on its standard input and output."""

    parameters: StdioServerParameters
    label: str
    # Older servers crash on the newer opening, or ignore it for ten seconds, while newer ones refuse the older at once.
    modes = ("legacy", "auto")

    def __post_init__(self) -> None:
        self._process: Any = None
        self._said: deque[str] = deque(maxlen=10)
        self._listener: threading.Thread | None = None

    @property
    def crashed(self) -> bool:
        return bool(self._process and self._process.returncode)

    @asynccontextmanager
    async def open(self, is_hung: Callable[[], bool]) -> AsyncIterator[Any]:
        reading, writing = os.pipe()
        self._listener = threading.Thread(target=self._listen, args=(reading,), name="toolturn-mcp-log", daemon=True)
        self._listener.start()
        try:
            with open(writing, "w") as errlog:
                transport = stdio_client(self.parameters, errlog)
                async with transport as streams:
                    # The package does not hand out its process, and leaves its children running if it ends by itself.
                    self._process = getattr(transport.gen, "ag_frame").f_locals.get("process")  # noqa: B009
                    try:
                        yield streams
                    finally:
                        if is_hung():
                            await self._kill()
        finally:
            await self._kill()

    async def _kill(self) -> None:
        if self._process and sys.platform != "win32":  # There, the package's job object does it.
            with anyio.CancelScope(shield=True):
                await terminate_posix_process_tree(self._process, KILL_SECONDS)

    def _listen(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(10_000):
                if line := printable(line):
                    self._said.append(line)
                    log.info("%s: %s", self.label, line)

    async def explain(self, error: BaseException, why: str) -> str:
        command, cwd = self.parameters.command, self.parameters.cwd
        if isinstance(error, OSError) and not self._process and not isinstance(error, TimeoutError):
            if cwd and not os.path.isdir(cwd):
                return f"its cwd {cwd!r} is not a folder. Correct the path."
            if " " in command.strip() and shutil.which(command.split()[0]):
                return "its program and arguments are in one string. Give each argument separately."
            return f"its program cannot be run ({error.strerror}). Install it, or give its full path."
        if self._listener:
            await anyio.to_thread.run_sync(self._listener.join, 0.5)
        if self.crashed and self._process.returncode > 0:
            why = f"it exited with status {self._process.returncode}"
        said = "".join(f"\n  {line}" for line in list(self._said))
        return f"{why}. Check that the command starts an MCP server on stdio." + (said and f" It last wrote:{said}")


@dataclass(repr=False)
class Endpoint:
    """A URL that speaks streamable HTTP."""

    url: str
    headers: dict[str, str]
    label: str
    modes = ("auto",)
    crashed = False

    @asynccontextmanager
    async def open(self, is_hung: Callable[[], bool]) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=self.headers,
                timeout=httpx2.Timeout(None, connect=10),  # A call takes as long as its tool's timeout lets it.
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [_note_status]},
            ) as http,
            streamable_http_client(
                self.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def explain(self, error: BaseException, why: str) -> str:
        status = (statuses.get() or [0])[-1]
        if status in (401, 403):
            return f"it answered HTTP {status}. Check the credentials in its headers."
        if status >= 400:
            why = f"it answered HTTP {status}"
        elif isinstance(error.__cause__, httpx2.ConnectError):
            why = f"it cannot be reached ({printable(error.__cause__)})"
        return f"{why}. Check that the URL is that of a running streamable HTTP server; most end in /mcp."


async def _note_status(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        statuses.get([]).append(response.status_code)


def transport_for(
    target: Any, env: Any = None, headers: Any = None, cwd: Any = None, label: str | None = None
) -> Process | Endpoint:
    if isinstance(target, str) and target.lower().startswith(("http://", "https://")):
        if env or cwd:
            raise UsageError("env and cwd are for a command, and this server has a URL; use headers.")
        return _endpoint(target, _texts("headers", headers), label)
    if isinstance(target, str | bytes) or not isinstance(target, Sequence) or not target:
        raise UsageError(
            'An MCP server is an http(s) URL or a command as a list, such as ["uvx", "mcp-server-time"]. '
            "For an mcpServers file, use connect_all."
        )
    if headers:
        raise UsageError("headers are for a URL, and this server has a command; use env.")
    if not all(isinstance(word, str | os.PathLike) for word in target):
        raise UsageError("Each part of an MCP server's command must be a string or a path; put numbers in quotes.")
    command, *args = map(os.fspath, target)
    parameters = StdioServerParameters(command=command, args=args, env=_texts("env", env), cwd=cwd and os.fspath(cwd))
    return Process(parameters, label or os.path.basename(command).partition(" ")[0])


def _endpoint(url: str, headers: dict[str, str], label: str | None) -> Endpoint:
    try:
        host = httpx2.URL(url).netloc.decode()
    except httpx2.InvalidURL:
        host = ""
    if not host:
        raise UsageError("The URL of an MCP server has no valid host and port; write it as https://host/mcp.")
    for name, value in headers.items():
        if not re.fullmatch(r"[!#-'*+.^-`|~0-9A-Za-z-]+", name) or not re.fullmatch(r"[\t -~]*", value.strip()):
            raise UsageError(f"The header {name!r} has a line break or another character that HTTP forbids; remove it.")
    return Endpoint(url, {name: value.strip() for name, value in headers.items()}, label or host)


def _texts(what: str, given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{what} must map names to strings, not be a {type(given).__name__}.")
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and isinstance(value, str | os.PathLike)):
            raise UsageError(f"{what}[{name!r}] must be a string, not {type(value).__name__}.")
    return {name: os.fspath(value) for name, value in (given or {}).items()}
