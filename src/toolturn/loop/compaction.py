"""Where to cut a history that outgrows the context window, and the history that starts from its summary. No I/O.

The latest exchange is never summarised: the model has yet to act on it.
"""

from collections.abc import Iterator

from ..tools.media import Media
from ..tools.results import to_content
from ..wire.json import JSON, encode
from ..wire.repair import strip_thinking
from ..wire.request import as_blocks
from ..wire.usage import estimate
from .state import State, quoted, without_tool_changes

INSTRUCTION = (
    "The context window is nearly full, so the conversation so far will be replaced by your summary of it. Write that "
    "now, as plain text, and call no tool. Give the user's requests and rules, what was done and with what result "
    "(above all, each action with effects, so that none is repeated), the facts and ids that are still needed, and "
    "what is left to do, with the id of each background call that is still running."
)


def cut(messages: list[JSON], sizes: list[float], room: float) -> int | None:
    """The most messages that fit in `room` and end at a whole exchange, unless summarising them would free little."""
    best, size, done = None, 0.0, 0
    for index in _boundaries(messages):
        size, done = size + sum(sizes[done:index]), index
        if size > room:
            break
        if size > room / 8:
            best = index
    return best


def _boundaries(messages: list[JSON]) -> Iterator[int]:
    open_server_calls: set[str] = set()
    for index, message in enumerate(messages):
        blocks = as_blocks(message["content"])
        before = messages[index - 1]["role"] if index else message["role"]
        answers = any(block["type"] == "tool_result" for block in blocks)
        if message["role"] not in (before, "system") and not answers and not open_server_calls:
            yield index
        for block in blocks:
            if block["type"].endswith("_tool_use"):
                open_server_calls.add(block["id"])
            open_server_calls.discard(block.get("tool_use_id", ""))


def summarised(state: State, count: int, summary: str | JSON, room: float) -> list[JSON]:
    """The new history. `summary` is the API's compaction block, or text."""
    kept = _without_late_results(without_tool_changes(state.messages[count:]))
    if isinstance(summary, dict):
        # Thinking outlives the API's summary only if no message is left out between the two.
        whole = kept == state.messages[count:] and state.messages[count - 1]["role"] != "system"
        return [{"role": "assistant", "content": [summary]}, *(kept if whole else strip_thinking(kept))]
    opening = [{"type": "text", "text": f"The conversation so far is replaced by this summary of it:\n\n{summary}"}]
    prompt = state.start.prompt
    if estimate(encode(prompt)) < room / 10 and not any(message["content"] == prompt for message in kept):
        opening += [{"type": "text", "text": "The request that you are working on:"}, *as_blocks(prompt)]
    return strip_thinking([{"role": "user", "content": opening}, *kept])


def _without_late_results(messages: list[JSON]) -> list[JSON]:
    """A result whose call has been summarised away is legal only as text."""
    calls = {b["id"] for m in messages for b in as_blocks(m["content"]) if b["type"] == "tool_use"}
    mended = []
    for message in messages:
        blocks = as_blocks(message["content"])
        late = [b for b in blocks if b["type"] == "tool_result" and b["tool_use_id"] not in calls]
        rest = [block for block in blocks if block not in late]
        mended.append(message | {"content": rest + [b for result in late for b in quoted(result)]} if late else message)
    return mended


def shortened(messages: list[JSON], sizes: list[float], room: float) -> list[JSON] | None:
    """The last resort, when one exchange alone is too long: its results are cut until the history fits."""
    results = [b for m in messages for b in as_blocks(m["content"]) if b["type"] == "tool_result" and b.get("content")]
    lengths = sorted((len(encode(result["content"])) for result in results), reverse=True)
    excess = (sum(sizes) - room) * sum(len(encode(message)) for message in messages) / max(1, sum(sizes))
    size = lengths[0] if lengths else 0
    while size > 500 and sum(max(0, length - size) for length in lengths) < excess:
        size = size * 3 // 4
    if size <= 500 or size == lengths[0]:
        return None

    def short(block: JSON) -> JSON:
        if block["type"] != "tool_result" or len(encode(block.get("content"))) <= size:
            return block
        text = "\n".join(part.get("text") or f"[{part['type']} removed]" for part in as_blocks(block["content"]))
        fitting = size * len(text) // len(encode(text))
        content, _ = to_content(text, chars=fitting, media=Media(), call_id=block["tool_use_id"], readable=False)
        return block | {"content": content}

    cut_down = [message | {"content": list(map(short, as_blocks(message["content"])))} for message in messages]
    return strip_thinking(without_tool_changes(cut_down))
