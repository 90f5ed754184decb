"""Which transport serves an agent, and with which credentials. The environment's key goes to no other host."""

import os
from typing import Any
from urllib.parse import urlsplit

from ..errors import DefinitionError, UsageError
from ..wire.request import Request
from .base import Feed, Headers, Transport

DEFAULT_URL = "https://api.anthropic.com"
_PLACEHOLDER = "no-key"
_NO_CREDENTIALS = (
    "No credentials for the Claude API. Set ANTHROPIC_API_KEY, or pass api_key= or client= to Agent. "
    "To run with no key, use toolturn.testing.FakeAPI."
)


def choose(base_url: str | None, api_key: str | None, client: Any) -> Transport:
    if client is not None:
        if base_url or api_key:
            raise DefinitionError("client has its own address and credentials; leave out base_url and api_key.")
        from .sdk import SDK

        return SDK(client)
    if not isinstance(api_key, str | None):
        raise DefinitionError(f"The API key must be text, not a {type(api_key).__name__}; pass its value.")
    home = os.environ.get("ANTHROPIC_BASE_URL") or DEFAULT_URL
    url = str(base_url or home)
    trusted = _origin(url) == _origin(home)
    key = api_key or (_environment_key() if trusted else _PLACEHOLDER)
    return _direct(url, key, trusted) if key else _Discovered(base_url, url)


def check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(value, str) and (line := name + value).isascii() and line.isprintable()):
            raise DefinitionError(f"The value for the {name!r} header is not one line of plain ASCII text; correct it.")
    return {name.lower(): value for name, value in headers.items()}


def _environment_key() -> str | None:
    return os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")


def _direct(url: str, key: str, trusted: bool) -> Transport:
    from .direct import Direct

    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines() if trusted else []
    headers = {name.strip(): value.strip() for name, colon, value in (line.partition(":") for line in lines) if colon}
    key = key.strip()  # As read from a file.
    check_headers({"API key": key})
    return Direct(url, key, check_headers(headers))


def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.username is None:
            return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}[parts.scheme]
    except ValueError:
        pass
    raise DefinitionError(f"base_url must be an http or https address with no password in it, such as {DEFAULT_URL}.")


class _Discovered(Transport):
    """No key was there when the agent was made. It is looked for again, then the SDK's profiles and federation."""

    def __init__(self, base_url: str | None, url: str) -> None:
        super().__init__(base_url, url)
        self._base_url = base_url
        self._found: Transport | None = None

    def secrets(self) -> list[str]:
        return self._found.secrets() if self._found else []

    async def http(self, request: Request, on_headers: Headers, feed: Feed, idle: float) -> None:
        self._found = self._found or self._find()
        await self._found.http(request, on_headers, feed, idle)

    def _find(self) -> Transport:
        if _environment_key():
            return choose(self._base_url, None, None)
        import anthropic

        try:
            client = anthropic.Anthropic(base_url=self._base_url)  # The sync one serves any event loop.
        except anthropic.AnthropicError as error:
            raise UsageError(f"{_NO_CREDENTIALS} The SDK's own search failed: {error}") from None
        if client.credentials is None:
            client.close()
            raise UsageError(_NO_CREDENTIALS)
        return choose(None, None, client)
