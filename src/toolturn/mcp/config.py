"""Servers as people give them, in arguments or an `mcpServers` file. An error shows no value: many are secrets."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import httpx2
from mcp import StdioServerParameters

from .. import jsonfile
from ..errors import UsageError
from ..wire.json import JSON
from .transports import Endpoint, Process

MAX_MIB = 16
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]*)\}")
_URLS = ("url", "serverUrl", "httpUrl")
_KINDS = {"stdio": False, "http": True, "streamablehttp": True}


class Source(NamedTuple):
    """A server, and which of its tools to take under what names."""

    transport: Process | Endpoint
    prefix: str | None
    allow: Collection[str] | None
    deny: Collection[str] = ()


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


def read_config(path: str | os.PathLike[str]) -> list[Source]:
    """The servers that are not disabled, sorted by name."""
    where = os.fspath(path)
    try:
        config = jsonfile.read(path, MAX_MIB, parse_int=str, parse_float=str)
        key = next((key for key in ("mcpServers", "servers") if isinstance(config, dict) and key in config), None)
        if key is None or not isinstance(config[key], dict):
            raise UsageError('it lists no servers; write {"mcpServers": {"name": {"command": "...", "args": []}}}.')
        sources = []
        for name, server in sorted(config[key].items()):
            where = f"{os.fspath(path)}, server {name!r}"
            if not isinstance(server, dict):
                raise UsageError('it must be an object with "command" or "url".')
            if not _field(server, "disabled", bool) and _field(server, "enabled", bool) is not False:
                sources.append(_source(name, server))
        return sources
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _source(name: str, server: JSON) -> Source:
    command = _field(server, "command", str)
    url = next((url.strip() for key in _URLS if (url := _field(server, key, str))), None)
    if bool(command) == bool(url):
        raise UsageError('give it either "command" or "url".')
    kind = _field(server, "type", str) or _field(server, "transport", str)
    if kind and _KINDS.get(re.sub("[-_]", "", kind.lower())) is not bool(url):
        raise UsageError(f'its type is {kind!r}; use "stdio" with a command, or "http" with a streamable HTTP URL.')
    if url and not url.lower().startswith(("http://", "https://")):
        raise UsageError("its URL must start with http:// or https://.")
    if server.get("envFile"):
        raise UsageError('"envFile" is not read; put the variables in "env", as "NAME": "${NAME}".')
    target = url or [command, *(_field(server, "args", list) or ())]
    env, headers, cwd = _field(server, "env", dict), _field(server, "headers", dict), _field(server, "cwd", str)
    deny = [tool for key in ("disabledTools", "excludeTools") for tool in _field(server, key, list) or ()]
    return Source(transport_for(target, env, headers, cwd, name), name, _field(server, "includeTools", list), deny)


def _field(server: JSON, key: str, kind: type) -> Any:
    """The value with its variables expanded, or None."""
    value = server.get(key)
    if value is not None and not isinstance(value, kind):
        expected = {bool: "true or false", str: "a string", list: "a list in [ ]", dict: "an object in { }"}[kind]
        raise UsageError(f'"{key}" must be {expected}.')
    if isinstance(value, list):
        return [_text(item, f"{key}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _text(item, f"{key}[{name!r}]") for name, item in value.items()}
    return _text(value, key) if isinstance(value, str) else value


def _text(value: Any, place: str) -> str:
    def expand(match: re.Match[str]) -> str:
        name, has_default, default = match[1].partition(":-")
        found = os.environ.get(name)
        if found is None and not has_default:
            raise UsageError(
                f"{place} uses the variable {name!r}, which is not set; set it, or write ${{NAME:-default}}."
            )
        return found or default

    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):  # Numbers were read as they are spelt.
        raise UsageError(f"{place} must be a string.")
    if re.match(r"[A-Za-z]:(\\.*)?[\b\f\n\r\t]", value):  # As in "C:\new".
        raise UsageError(f"{place} is a Windows path with a single backslash; double each one.")
    return _VARIABLE.sub(expand, value)
