"""The `mcpServers` file that MCP clients share. An error names its place, and shows no value: many are secrets."""

import json
import os
import re
from typing import Any

from .. import jsonfile
from ..errors import UsageError
from ..wire.json import JSON
from .transports import Endpoint, Process, transport_for

MAX_MIB = 16

Entry = tuple[Process | Endpoint, list[str] | None, list[str]]
"""A server, the only tools to take, and the tools to leave."""

_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]*)\}")
_URLS = ("url", "serverUrl", "httpUrl")
_KINDS = {"stdio": False, "http": True, "streamablehttp": True}


def read_config(path: str | os.PathLike[str]) -> list[Entry]:
    """The servers that are not disabled, sorted by name."""
    where = os.fspath(path)
    try:
        config = jsonfile.read(path, MAX_MIB, parse_int=str, parse_float=str)
        key = next((key for key in ("mcpServers", "servers") if isinstance(config, dict) and key in config), None)
        if key is None or not isinstance(config[key], dict):
            raise UsageError('it lists no servers; write {"mcpServers": {"name": {"command": "...", "args": []}}}.')
        entries = []
        for name, server in sorted(config[key].items()):
            where = f"{os.fspath(path)}, server {name!r}"
            if not isinstance(server, dict):
                raise UsageError('it must be an object with "command" or "url".')
            if not _field(server, "disabled", bool) and _field(server, "enabled", bool) is not False:
                entries.append(_entry(name, server))
        return entries
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _entry(name: str, server: JSON) -> Entry:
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
    return transport_for(target, env, headers, cwd, name), _field(server, "includeTools", list), deny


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
        return json.dumps(value)
    if not isinstance(value, str):  # Numbers were read as they are spelt.
        raise UsageError(f"{place} must be a string.")
    if re.match(r"[A-Za-z]:(\\.*)?[\b\f\n\r\t]", value):  # As in "C:\new".
        raise UsageError(f"{place} is a Windows path with a single backslash; double each one.")
    return _VARIABLE.sub(expand, value)
