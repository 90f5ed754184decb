"""Request bodies. What an agent sends with every request is encoded once; a request joins bytes.

Two cache markers are added, as far as the user's own leave room among the four: one that follows the conversation's
end, and one after the tools and system prompt, which other runs share. Neither changes a message in the history.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import DefinitionError
from .betas import missing
from .content import as_blocks, blocks_of
from .json import JSON, decode, encode, without
from .markers import MARKER, MAX_MARKERS, lifetimes, with_marker
from .models import traits
from .usage import estimate

VERSION = "2026-10-21"
SAMPLING_VERSION = "2023-06-01"
DEFAULT_MAX_TOKENS = 16_384

_SAMPLING = ("temperature", "top_p", "top_k")
# These are sent with each request, since the loop may change them.
_VARYING = ("max_tokens", "container", "resumption")


class Request(NamedTuple):
    body: bytes
    headers: dict[str, str]
    model: str
    path: str = "/v1/messages"
    """With no body, it is a GET."""
    tag: str = ""
    """The same whenever the same run makes the same request, in any process."""


class Prefix:
    """The model, parameters, system prompt and tools of a conversation."""

    def __init__(
        self,
        model: str,
        system: str | list[JSON] | None,
        tools: list[JSON],
        params: JSON,
        headers: dict[str, str],
        *,
        cache: bool,
        platform: str,
    ) -> None:
        self.model, self.system, self.tools, self.params = model, system, tools, params
        self.traits = traits(model, platform)
        self.cache, self.platform = cache, platform
        self.headers = {"anthropic-version": self._version()} | headers
        if betas := missing(headers.get("anthropic-beta", "").split(","), params, tools, self.traits):
            self.headers = with_betas(self.headers, betas)
        thinking = params.get("thinking") or {}
        self.thinking_budget: int = thinking.get("budget_tokens", 0) if thinking.get("type") == "enabled" else 0
        room = DEFAULT_MAX_TOKENS + (self.thinking_budget if self.thinking_budget >= DEFAULT_MAX_TOKENS else 0)
        self.max_tokens: int = params.get("max_tokens", min(room, self.traits.max_tokens or room))
        self.markers = [*lifetimes(tools), *lifetimes(system), *lifetimes([params])]
        if len(self.markers) > MAX_MARKERS:
            raise DefinitionError(f"The API takes {MAX_MARKERS} cache_control markers, not {len(self.markers)}.")
        self.runs_code = any("code_execution" in f"{tool.get('type')} {tool.get('allowed_callers')}" for tool in tools)
        self.tokens = estimate(encode([system, [tool for tool in tools if not tool.get("defer_loading")]]))
        self._heads: dict[str | None, bytes] = {}

    def replace(self, **changes: Any) -> "Prefix":
        kept = {key: getattr(self, key) for key in ("system", "tools", "params", "headers", "cache", "platform")}
        return Prefix(self.model, **kept | changes)

    def request(self, messages: Sequence[bytes], fields: JSON, marked: Sequence[str] = ()) -> Request:
        """`marked`: the lifetimes of the user's markers in `messages`."""
        free = MAX_MARKERS - len(self.markers) - len(marked) if self.cache else 0
        if free > 0 and "cache_control" not in self.params and not (marked and _ends_marked(messages[-1])):
            free -= 1
            if self.traits.automatic_cache:
                fields = fields | {"cache_control": MARKER}
            else:
                messages = [*messages[:-1], _mark_end(messages[-1])]
        # A long-lived marker may not come after a short-lived one.
        ttl = None if free <= 0 else "1h" if "1h" in marked or "1h" in lifetimes([self.params]) else "5m"
        parts = [b","] * (2 * len(messages) + 1)  # One join, since a history with images is megabytes to copy.
        parts[1::2] = messages
        parts[0], parts[-1] = b'%b,%b,"messages":[' % (self.head(ttl), encode(fields)[1:-1]), b"]}"
        return Request(b"".join(parts), self.headers, self.model)

    def head(self, ttl: str | None = "5m") -> bytes:
        if ttl not in self._heads:
            system, tools = self.system, self.tools
            marker = MARKER if ttl == "5m" else {**MARKER, "ttl": ttl}
            if ttl and system:
                system = with_marker(as_blocks(system), marker)
            elif ttl:
                tools = with_marker(tools, marker)
            fixed = without(self.params, *_VARYING)
            prompt = {key: value for key, value in (("tools", tools), ("system", system)) if value}
            self._heads[ttl] = encode({"model": self.model, "stream": True} | fixed | prompt)[:-1]
        return self._heads[ttl]

    def _version(self) -> str:
        sampling = [name for name in _SAMPLING if name in self.params]
        if sampling and not self.traits.sampling:
            raise DefinitionError(
                f"{self.model} does not accept {sampling[0]}; leave it out. "
                "For reliable tool arguments, use @tool(strict=True)."
            )
        return SAMPLING_VERSION if sampling else VERSION


def with_betas(headers: dict[str, str], betas: Sequence[str]) -> dict[str, str]:
    given = headers.get("anthropic-beta", "")
    return headers | {"anthropic-beta": ",".join(dict.fromkeys(filter(None, [*given.split(","), *betas])))}


def _ends_marked(message: bytes) -> bool:
    return b'"cache_control"' in message and any(lifetimes(blocks_of(decode(message))[-1:]))


def _mark_end(encoded: bytes) -> bytes:
    message = decode(encoded)
    return encode(message | {"content": with_marker(blocks_of(message))})
