"""Where to cut a history that outgrows the context window, and the history that starts from its summary. No I/O.

The latest exchange is never summarised: the model has yet to act on it.
"""

from collections.abc import Iterator

from ..tools.results.cutting import cut_text
from ..wire.content import as_blocks, blocks_of, is_server_result, strip_thinking, text_block
from ..wire.json import JSON, digest, encode, without
from ..wire.repair import unavailable
from ..wire.usage import estimate
from .background import with_server_calls
from .outbox import QUOTED, quoted, summary_block, without_tool_changes
from .state import State

INSTRUCTION = (
    "The context window is nearly full, so the conversation so far will be replaced by your summary of it. Write that "
    "now, as plain text, and call no tool. Give the user's requests and rules, what was done and with what result "
    "(above all, each action with effects, so that none is repeated), the facts and ids that are still needed, and "
    "what is left to do, with the id of each background call that is still running."
)
_SHORTEST = 500
_BULKY = ("text", "document", "search_result")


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
    for index, (message, in_server_call) in enumerate(with_server_calls(messages)):
        before = messages[index - 1]["role"] if index else message["role"]
        answers = any(block["type"] == "tool_result" for block in blocks_of(message))
        if message["role"] not in (before, "system") and not answers and not in_server_call:
            yield index


def summarised(state: State, count: int, summary: str | JSON, room: float) -> list[JSON]:
    """The new history. `summary` is the API's compaction block, or text."""
    kept = without_tool_changes(state.messages[count:])
    if isinstance(summary, dict):
        # Thinking outlives the API's summary only if no message is left out between the two.
        whole = kept == state.messages[count:] and state.messages[count - 1]["role"] != "system"
        return [{"role": "assistant", "content": [summary]}, *(kept if whole else strip_thinking(kept))]
    opening = [summary_block(summary)]
    prompt = state.start.prompt
    if estimate(encode(prompt)) < room / 10 and not any(message.get("content") == prompt for message in kept):
        opening += [text_block("The request that you are working on:"), *as_blocks(prompt)]
    moved, kept = _without_late_results(strip_thinking(kept))
    roles = [message["role"] for message in kept]
    if state.changes_sent and "assistant" in roles and "system" not in roles[: roles.index("assistant")]:
        # A running result needs its tool's definition, and the next chance to announce that may be far off.
        kept.insert(roles.index("assistant"), {"role": "system", "content": state.changes[: state.changes_sent]})
    return [{"role": "user", "content": opening + moved}, *kept]


def _without_late_results(messages: list[JSON]) -> tuple[list[JSON], list[JSON]]:
    """A result whose call is summarised away is legal only as text. Gives the text that has no place, and the rest."""
    calls: set[str] = set()  # Those so far: a later call may have the same id.
    moved, mended = [], []
    for message, in_server_call in with_server_calls(messages):
        blocks = blocks_of(message)
        calls.update(block["id"] for block in blocks if block["type"] == "tool_use")
        late = [b for b in blocks if b["type"] == "tool_result" and b["tool_use_id"] not in calls]
        rest, text = [block for block in blocks if block not in late], [b for result in late for b in quoted(result)]
        moved += text if in_server_call else []
        mended.append(message | {"content": rest if in_server_call else rest + text} if late else message)
    return moved, mended


def shortened(state: State, sizes: list[float], room: float) -> list[JSON] | None:
    """The last resort, when one exchange alone is too long: the longest blocks are cut until the history fits.

    Those are results, and the bulk of a message that is too long by itself, but never what the user said in this run.
    """
    messages = [message | {"content": blocks_of(message)} for message in state.messages]
    blocks, asked = [block for message in messages for block in _results(message)], _asked_at(state)
    for index, (message, size) in enumerate(zip(messages, sizes, strict=True)):
        if size > room / 2 and (message["role"] == "assistant" or (message["role"] == "user" and index < asked)):
            blocks += [block for block in message["content"] if block["type"] in _BULKY or is_server_result(block)]
    lengths = {id(block): len(encode(block)) for block in blocks}
    excess = (sum(sizes) - room) * sum(len(encode(message)) for message in messages) / max(1, sum(sizes))
    size = longest = max(lengths.values(), default=0)
    while size > _SHORTEST and sum(max(0, length - size) for length in lengths.values()) < excess:
        size = size * 3 // 4
    if longest <= 2 * _SHORTEST or size == longest:
        return None

    def short(block: JSON) -> JSON:
        if lengths.get(id(block), 0) <= size:
            return without(block, "citations") if block["type"] == "text" else block  # Their source may be gone.
        if is_server_result(block):
            return unavailable(block["type"], block["tool_use_id"]) or block
        parts = blocks_of(block) if block["type"] == "tool_result" else [block]
        text = "\n".join(part.get("text") or f"[{part['type']} removed]" for part in parts)
        chars = size * len(text) // len(encode(text)) if len(encode(text)) > size else size
        content = cut_text(text.strip() or "[cut]", chars, None).content
        return block | {"content": content} if block["type"] == "tool_result" else as_blocks(content)[0]

    return strip_thinking([m | {"content": list(map(short, m["content"]))} for m in messages])


def _asked_at(state: State) -> int:
    """Where this run's prompt stands, whose other fields may have been mended. 0 if it has been summarised."""

    def gist(blocks: list[JSON]) -> set[str]:
        return {digest(said) for b in blocks if (said := b.get("text") or b.get("content") or b.get("source"))}

    prompt = gist(as_blocks(state.start.prompt))
    shared = [len(prompt & gist(blocks_of(each))) if each["role"] == "user" else 0 for each in state.messages]
    return max(((count, place) for place, count in enumerate(shared) if count), default=(0, 0))[1]


def _results(message: JSON) -> Iterator[JSON]:
    """The blocks that hold a tool's output: its result, or a late one in plain blocks."""
    quoting = False
    for block in blocks_of(message) if message["role"] == "user" else ():
        if quoting or (block["type"] == "tool_result" and block.get("content")):
            yield block
        quoting = quoting or block.get("text", "").startswith(QUOTED)
