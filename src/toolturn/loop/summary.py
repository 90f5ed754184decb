"""Makes room in the context window: by the API's compaction where there is one, or else by asking for a summary."""

from typing import TYPE_CHECKING, Literal

from ..wire.content import all_text, blocks_in, has_background_calls, text_block
from ..wire.json import JSON, encode
from ..wire.usage import estimate
from . import compaction
from .facts import Compacted, Ending, Replied, Said
from .listener import Listener
from .verdict import billed_model

if TYPE_CHECKING:
    from .asking import Asker

ATTEMPTS = 5
_FULL = Ending("limit", "model_context_window_exceeded")

Step = Ending | Literal["send"] | None
"""The run ends; or the request is worth sending as it is; or, with None, something has changed and the loop goes on."""


async def make_room(asker: "Asker", window: int) -> Step:
    """One step towards a history that fits."""
    state, requests = asker.state, asker.requests
    error, tokens = asker.overflow or (None, requests.tokens)
    overflows = state.faults.get("too_long", 0)
    if overflows > ATTEMPTS or state.faults.get("summary", 0) >= ATTEMPTS:
        return _FULL
    scale = max(tokens, requests.tokens) / (requests.prefix.tokens + sum(requests.sizes))
    sizes = [guess * scale for guess in requests.sizes]
    # Each refusal beyond the first shows that the guesses are too low.
    room = (window * 0.9 - requests.prefix.tokens * scale) * 0.75 ** max(0, overflows - 1)
    if count := compaction.cut(state.messages, sizes, room):
        before = state.messages
        step = await _summarise(asker, count, int(sum(sizes[:count])), room)
        left = int(requests.prefix.tokens * scale + sum(sizes[count:]))
        if error and state.messages is not before and left > window:  # Sending it would only be refused again.
            asker.overflow = error, left
        if step != "send":
            return step
    if error is None:
        return "send"
    if (messages := compaction.shortened(state, sizes, room * 0.8)) is None:
        raise error
    _replace(asker, messages, "What was too long for the context window was shortened.")
    return None


async def _summarise(asker: "Asker", count: int, tokens: int, room: float) -> Step:
    driver, state, prefix = asker.driver, asker.state, asker.requests.prefix
    max_tokens, binding = await driver.allowance.output_tokens(tokens + prefix.tokens, max(prefix.max_tokens, 4096))
    if binding and max_tokens <= prefix.thinking_budget:
        return binding
    fields: JSON = {"max_tokens": max_tokens}
    if by_api := _api_compacts(asker):
        fields["compaction"] = {"type": "summarize"}
    elif prefix.tools and state.faults.get("summary"):  # Not at first: a new tool_choice misses the cache.
        fields["tool_choice"] = {"type": "none"}
    instruction = None if by_api else {"role": "user", "content": compaction.INSTRUCTION}
    listener = Listener(driver, aside=True)
    if error := await asker.send(asker.requests.summary(count, fields, instruction), listener):
        if by_api and error.status == 400 and "prompt is too long" not in str(error):
            asker.plan.refused.add("compaction")
            return None
        return await asker.recover(error)
    message = listener.reply.message
    summary = _summary_in(message, by_api)
    fault = "compacted" if summary else "summary"
    driver.record(Replied(billed_model(prefix.model, message), message["usage"], fault=fault))
    if summary:
        messages = compaction.summarised(state, count, summary, room)
        if estimate(encode(messages)) >= estimate(encode(state.messages)):
            return "send"  # The summary is no shorter than what it would replace.
        _replace(asker, messages, f"The context window was nearly full, so {count} messages were summarised.")
    return None


def _api_compacts(asker: "Asker") -> bool:
    prefix, plan = asker.requests.prefix, asker.plan
    edits = (prefix.params.get("context_management") or {}).get("edits", ())
    return (
        prefix.traits.compaction
        and "compaction" not in plan.refused
        and not asker.state.faults.get("summary")
        and not any(str(edit.get("type")).startswith("compact") for edit in edits)
        and not has_background_calls(asker.state.messages)
    )


def _summary_in(message: JSON, by_api: bool) -> str | JSON | None:
    if by_api:
        return next((b for b in message["content"] if b["type"] == "compaction" and b.get("content")), None)
    return all_text(message["content"]).strip() if message["stop_reason"] == "end_turn" else None


def _replace(asker: "Asker", messages: list[JSON], notice: str) -> None:
    asker.overflow = None
    asker.driver.record(Compacted(messages))
    if (instruction := asker.state.start.instruction) and text_block(instruction) not in blocks_in(messages):
        asker.driver.record(Said(instruction))
    asker.driver.calls.count_media()
    asker.driver.notice(notice)
