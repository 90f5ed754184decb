"""A message as the stream events that carry it. Put together again, they give the same message."""

from collections.abc import Iterator, Sequence

from ..wire.json import JSON, encode, without
from .script import Call, Pause

_DELTA_CHARS = 20
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
_LATE_USAGE = ("iterations", "server_tool_use", "output_tokens_details")
_EARLY_USAGE = ("cache_creation", "service_tier", "inference_geo")


def opening(message: JSON) -> JSON:
    usage = without(message["usage"], *_LATE_USAGE)
    usage["output_tokens"] = min(1, usage["output_tokens"])
    unknown_yet = {name: None for name in _STOP_FIELDS if name in message}
    return {"type": "message_start", "message": message | unknown_yet | {"content": [], "usage": usage}}


def content(message: JSON, scripted: Sequence[JSON | Call | Pause]) -> Iterator[JSON | Pause]:
    """The events of the blocks. `scripted` is what they were made from, which adds the pauses and the inputs' text."""
    blocks = enumerate(message["content"])
    held: list[Pause] = []
    after_call = False
    for source in scripted:
        if not isinstance(source, Pause):
            index, block = next(blocks)
            start, deltas = _split(block, source)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from held
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
            held, after_call = [], block["type"] == "tool_use"
        elif after_call:  # Only the next block's start shows that the call is whole, and a model sends that at once.
            held.append(source)
        else:
            yield source
    yield from held


def closing(message: JSON) -> list[JSON]:
    delta = {name: message[name] for name in _STOP_FIELDS if name in message}
    usage = without(message["usage"], *_EARLY_USAGE)
    edits = {name: message[name] for name in ("context_management",) if name in message}
    return [{"type": "message_delta", "delta": delta, "usage": usage, **edits}, {"type": "message_stop"}]


def _split(block: JSON, source: JSON | Call) -> tuple[JSON, list[JSON]]:
    """The block as it opens, and the deltas that fill it."""
    match block["type"]:
        case "text":
            cited = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations") or ()]
            empty: JSON = {"text": "", "citations": []} if cited else {"text": ""}
            return block | empty, cited + _deltas("text_delta", "text", block["text"])
        case "thinking":
            signature = {"type": "signature_delta", "signature": block["signature"]}
            thought = _deltas("thinking_delta", "thinking", block["thinking"])
            return block | {"thinking": "", "signature": ""}, [*thought, signature]
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            text = source.json_text if isinstance(source, Call) else encode(block["input"]).decode()
            first = {"type": "input_json_delta", "partial_json": ""}
            return block | {"input": {}}, [first, *_deltas("input_json_delta", "partial_json", text)]
        case "compaction":
            summary: JSON = {name: block[name] for name in ("content", "encrypted_content") if name in block}
            return block | dict.fromkeys(summary), [{"type": "compaction_delta", **summary}]
    return block, []


def _deltas(kind: str, field: str, text: str) -> list[JSON]:
    size = min(_DELTA_CHARS, len(text) // 3 + 1)
    return [{"type": kind, field: text[i : i + size]} for i in range(0, len(text), size)]
