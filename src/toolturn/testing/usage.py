"""Token counts, at four bytes a token, and the prompt cache. The same requests always get the same counts."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..wire.content import blocks_of
from ..wire.json import JSON, encode
from ..wire.models import traits
from .prompt import bare, conversation, loaded_tools

_IMAGE_TOKENS = 1_600  # An image is billed by its area, which the API caps, and not by its bytes.
_LOOKBACK = 20


def tokens(block: JSON, deferred: Mapping[str, JSON] | None = None) -> int:
    match block.get("type"):
        case "tool_reference" if deferred and block.get("tool_name") in deferred:  # The model reads the definition.
            return tokens(deferred[block["tool_name"]])
        case "image":
            return _IMAGE_TOKENS
        case "tool_result":
            return 10 + sum(tokens(part, deferred) for part in blocks_of(block))
        case "text" | "thinking" as kind:
            return len(encode(block.get(kind))) // 4 + 1
    return len(encode(block)) // 4 + 1


@dataclass(slots=True)
class Position:
    """A place where a cached prefix can end."""

    key: int
    tokens: int
    """Of the whole prefix."""
    steps: int
    """How far along it lies for the lookback, in which a run of calls or results is one step."""
    marker: JSON | None


def positions(body: JSON) -> list[Position]:
    """The start of the prompt, then the end of each block."""
    row = [("", tool) for tool in loaded_tools(body)] + [(role, block) for _, role, block in conversation(body)]
    # A change of these loses the cached messages, but not the tools and the system prompt.
    settings = encode([body.get("tool_choice") or {"type": "auto"}, body.get("thinking"), body.get("output_config")])
    found = [Position(hash(body["model"]), 0, 0, None)]
    deferred = {tool.get("name"): tool for tool in body.get("tools") or () if tool.get("defer_loading")}
    previous = None
    for role, block in row:
        last, seen, kind = found[-1], bare(block), block.get("type")
        key = hash((last.key, role, role and settings, encode(seen)))
        in_run = kind == previous and kind in ("tool_use", "tool_result")
        found.append(
            Position(key, last.tokens + tokens(seen, deferred), last.steps + (not in_run), block.get("cache_control"))
        )
        previous = kind
    found[-1].marker = found[-1].marker or body.get("cache_control")
    return found


class Cache:
    """The prefixes written so far. None expires."""

    def __init__(self) -> None:
        self._keys: set[int] = set()

    def bill(self, model: str, prompt: list[Position]) -> JSON:
        """Reads the longest prefix in reach of a marker, writes at each marker, and gives the input side of usage."""
        shortest = 512 if traits(model).binds_prefix else 1_024
        marked = [position for position in prompt if position.marker and position.tokens >= shortest]
        hits = [position for position in prompt if position.key in self._keys]
        read = max((hit.tokens for hit in hits for mark in marked if _reaches(mark, hit)), default=0)
        for_an_hour = max([read] + [mark.tokens for mark in marked if (mark.marker or {}).get("ttl") == "1h"])
        cached = max([read] + [mark.tokens for mark in marked])
        self._keys.update(mark.key for mark in marked)
        return {
            "input_tokens": prompt[-1].tokens - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
            "cache_creation": {
                "ephemeral_5m_input_tokens": cached - for_an_hour,
                "ephemeral_1h_input_tokens": for_an_hour - read,
            },
        }


def _reaches(mark: Position, entry: Position) -> bool:
    return entry.tokens <= mark.tokens and mark.steps - entry.steps < _LOOKBACK
