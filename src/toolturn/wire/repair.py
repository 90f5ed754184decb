"""Makes a history sendable.

What is legal stays as it is, because thinking signatures and the cache bind it. Nothing is made up: a call without a
result is closed as unknown, and whatever could only be mended by guessing is refused with its place.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn
from zlib import crc32

from ..errors import UsageError
from .blocks import (
    CALL_ID,
    MESSAGE_FIELDS,
    SERVER_CALLS,
    SOLITARY,
    THINKING,
    Problem,
    check_block,
    check_envelope,
    check_form,
    declined,
    is_blank,
    is_error,
    is_marker,
    is_server_result,
    is_setting,
)
from .history import all_blocks, blocks_of, check_turns, read_turns, server_result_type, to_plain
from .json import JSON, encode

UNKNOWN = "No result was recorded for this call. It is unknown whether it ran or had any effect."
UNFINISHED = "This call was still running when the conversation was interrupted. Its outcome is unknown."

_SERVER_TOOLS = ("web_search", "web_fetch", "advisor", "tool_search")
_CODE_TOOLS = ("code_execution", "bash_code_execution", "text_editor_code_execution")
_CLOSABLE = {f"{name}_tool_result" for name in _SERVER_TOOLS + _CODE_TOOLS}


@dataclass(slots=True)
class _Draft:
    """A message being mended."""

    role: str
    blocks: list[JSON]
    path: str
    source: JSON = field(default_factory=dict)

    def finish(self) -> JSON:
        if self.source and self.blocks == blocks_of(self.source):
            return self.source
        return self.source | {"role": self.role, "content": self.blocks}


@dataclass(slots=True)
class _Call:
    block: JSON
    answers: list[JSON]
    """The results that open the user turn after the call; all calls of a turn share the list."""
    result: JSON | None = None


def repair_history(messages: Iterable[Any]) -> list[JSON]:
    """A copy of the messages, as plain dicts, that the API accepts and in which no client call is left open.

    Raises:
        UsageError: If a place cannot be mended without guessing.
    """
    copy, problems = to_plain(messages)
    _refuse_any(problems)
    drafts = [draft for index, message in enumerate(copy) for draft in _mend_message(message, f"messages.{index}")]
    drafts = _close_server_calls(_pair_calls(_place_system(_drop_trailing_thinking(drafts))))
    mended = [draft.finish() for draft in drafts]
    turns, problems = read_turns(mended)
    for problem in [*problems, *check_turns(turns)]:
        index = problem.path.split(".")[1:2]
        _refuse(Problem(drafts[int(index[0])].path if index else problem.path, problem.message))
    _mend_markers([block for _, block in all_blocks(turns)])
    return mended


def strip_thinking(messages: list[JSON], start: tuple[int, int] = (0, 0)) -> list[JSON]:
    """A legal history without the thinking at `start` (message, block) and after. Other messages are shared."""
    stripped = list(messages[: start[0]])
    for index, message in enumerate(messages[start[0] :], start[0]):
        blocks = blocks_of(message)
        kept = [block for n, block in enumerate(blocks) if (index, n) < start or block["type"] not in THINKING]
        if len(kept) == len(blocks):
            stripped.append(message)
        elif not is_blank(kept):
            stripped.append(message | {"content": kept})
    return stripped


def _refuse(problem: Problem) -> NoReturn:
    raise UsageError(f"The history cannot be mended without guessing; correct or remove this part. {problem}")


def _refuse_any(problems: Iterable[Problem]) -> None:
    for problem in problems:
        _refuse(problem)


def _text(text: str) -> JSON:
    return {"type": "text", "text": text}


def _mend_message(message: Any, path: str) -> Iterator[_Draft]:
    """The message with each block mended. Results inside an assistant message split it."""
    if isinstance(message, dict):
        if message.get("tool_calls") or message.get("function_call") or message.get("role") == "tool":
            _refuse(Problem(path, "this is another API's format; use `tool_use` and `tool_result` blocks"))
        if isinstance(message.get("content"), dict):
            message["content"] = [message["content"]]
        elif message.get("content", "") is None:
            message["content"] = []
    _refuse_any(check_envelope(message, path))
    role = message["role"]
    source = {name: value for name, value in message.items() if name in MESSAGE_FIELDS[role]}
    placed = []
    for index, block in enumerate(blocks_of(source)):
        misplaced = role == "assistant" and isinstance(block, dict) and block.get("type") == "tool_result"
        place = "user" if misplaced else role
        placed += [(place, mended) for mended in _mend_block(block, f"{path}.content.{index}", place)]
    void = declined([block for _, block in placed])
    placed = [pair for index, pair in enumerate(placed) if index not in void]
    if is_blank([block for _, block in placed]):
        if role == "user" or is_setting(source):  # An empty user message still marks where results belong.
            yield _Draft(role, [], path, source)
        return
    for place, group in groupby(placed, key=lambda pair: pair[0]):
        if not is_blank(blocks := [block for _, block in group]):
            yield _Draft(place, blocks, path, source if place == role else {})


def _mend_block(block: Any, path: str, place: str) -> list[JSON]:
    block = _text(block) if isinstance(block, str) else block
    if isinstance(block, dict) and block.get("type") == "thinking" and block.get("signature") is None:
        block = _text(block.get("thinking") or "")  # Only Claude's own thinking can be sent as thinking.
    _refuse_any(check_form(block, path, place))
    kind, spilled = block["type"], []
    if (kind == "text" and not block["text"]) or (kind == "compaction" and block.get("content") == ""):
        return []
    if kind == "text":
        block.pop("parsed_output", None)  # The SDK's own addition, left in by `model_dump()`.
    if kind == "text" and place == "user" and block.get("citations"):
        del block["citations"]
    elif kind in THINKING and block.get("cache_control") is not None:
        del block["cache_control"]
    elif kind == "tool_use":
        block["id"] = _legal_id(block["id"])
    elif kind == "tool_result":
        spilled = _mend_result(block, path)
    _refuse_any(check_block(block, path, place))
    return [block, *spilled]


def _legal_id(id: str) -> str:
    return id if CALL_ID.fullmatch(id) else f"{re.sub('[^a-zA-Z0-9_-]', '_', id)}_{crc32(id.encode()):08x}"


def _mend_result(result: JSON, path: str) -> list[JSON]:
    """Mends a result in place, and returns the content that it may not hold, to be sent after it."""
    result["tool_use_id"] = _legal_id(result["tool_use_id"])
    if (result.get("status"), result.get("is_error")) in (("running", False), ("completed", False), ("failed", True)):
        del result["is_error"]
    content = result.get("content")
    spilled: list[JSON] = []
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        blocks = [b for n, old in enumerate(content) for b in _mend_block(old, f"{path}.content.{n}", "tool_result")]
        kinds = {block["type"] for block in blocks}
        only = "text" if is_error(result) else next((kind for kind in SOLITARY if kind in kinds), None)
        result["content"] = [block for block in blocks if only in (None, block["type"])]
        spilled = [block for block in blocks if only not in (None, block["type"])]
    elif not isinstance(content, str | None):  # A tool's return value that nobody turned into text.
        result["content"] = encode(content).decode()
    if is_error(result) and not result.get("content"):
        result["content"] = "The call failed."
    return _quote(f"More of the result of call {result['tool_use_id']}:", spilled) if spilled else []


def _quote(heading: str, blocks: list[JSON]) -> list[JSON]:
    """A tool's output as user content, marked off so that it is not taken for the user's own words."""
    body = [_text(encode(block).decode()) if check_form(block, "", "user") else block for block in blocks]
    return [_text(f"[{heading}"), *body, _text("End of tool output.]")]


def _turns(drafts: list[_Draft]) -> list[list[_Draft]]:
    """Adjacent messages of one role. A setting joins the turn before it."""
    turns: list[list[_Draft]] = []
    for draft in drafts:
        if turns and (draft.role == turns[-1][0].role or (draft.role == "system" and not draft.blocks)):
            turns[-1].append(draft)
        else:
            turns.append([draft])
    return turns


def _drop_trailing_thinking(drafts: list[_Draft]) -> list[_Draft]:
    for turn in _turns(drafts):
        for draft in reversed(turn):
            while draft.blocks and draft.blocks[-1]["type"] in THINKING:
                draft.blocks.pop()
            if not is_blank(draft.blocks):
                break
            draft.blocks = []
    return [draft for draft in drafts if draft.blocks or draft.role != "assistant"]


def _place_system(drafts: list[_Draft]) -> list[_Draft]:
    """Moves system messages behind the user messages that follow them: the model reads both at the same moment."""
    placed: list[_Draft] = []
    held: list[_Draft] = []
    begun = False
    for draft in drafts:
        if draft.role == "system" and (held or (draft.blocks and begun)):
            held.append(draft)
            continue
        if draft.role == "assistant":
            placed += held
            held = []
        placed.append(draft)
        begun = begun or draft.role != "system"
    return placed + held


def _pair_calls(drafts: list[_Draft]) -> list[_Draft]:
    """Gives each call a result at the head of the next user turn, and ends the calls left running."""
    turns = _with_answer_turns(_turns(drafts))
    calls: dict[str, _Call] = {}
    asked: list[_Call] = []
    heads: list[list[JSON]] = [[] for _ in range(len(turns) + 1)]
    for index, turn in enumerate(turns):
        if turn[0].role == "assistant":
            new = _read_calls(turn, heads[index + 1])
            calls |= new
            asked += new.values()
        elif turn[0].role == "user":
            _take_results(turn, calls, heads[index])
    for call in asked:
        if call.result is None:
            call.answers.append(_closing(call.block, UNKNOWN))
    running = [call for call in calls.values() if call.result and call.result.get("status") == "running"]
    if running:
        last = len(turns) - 1 - (turns[-1][0].role == "system")
        if turns[last][0].role != "user":
            last += 1
            turns.insert(last, [_Draft("user", [], turns[-1][0].path)])
        heads[last] += [_closing(call.block, UNFINISHED) for call in running]
    for turn, head in zip(turns, heads, strict=False):
        if turn[0].role == "user":
            _lead_with(turn, head)
    return [draft for turn in turns for draft in turn if draft.role != "user" or not is_blank(draft.blocks)]


def _with_answer_turns(turns: list[list[_Draft]]) -> list[list[_Draft]]:
    spaced = []
    for index, turn in enumerate(turns):
        spaced.append(turn)
        answered = index + 1 < len(turns) and turns[index + 1][0].role == "user"
        if not answered and any(block["type"] == "tool_use" for draft in turn for block in draft.blocks):
            spaced.append([_Draft("user", [], turn[-1].path)])
    return spaced


def _read_calls(turn: list[_Draft], answers: list[JSON]) -> dict[str, _Call]:
    """The calls of an assistant turn. A call that was stored twice loses its copy."""
    calls: dict[str, _Call] = {}
    for draft in turn:
        kept = []
        for block in draft.blocks:
            if block["type"] == "tool_use":
                first = calls.setdefault(block["id"], _Call(block, answers)).block
                if first != block:
                    _refuse(Problem(draft.path, f"`tool_use` ids must be unique, but two calls share {block['id']}"))
                if first is not block:
                    continue
            kept.append(block)
        draft.blocks = kept
    turn[1:] = [draft for draft in turn[1:] if draft.role == "system" or not is_blank(draft.blocks)]
    return calls


def _take_results(turn: list[_Draft], calls: dict[str, _Call], head: list[JSON]) -> None:
    """Files each result of a user turn where it belongs. One that belongs nowhere stays, as text."""
    for draft in turn:
        kept = []
        for block in draft.blocks:
            if block["type"] != "tool_result":
                kept.append(block)
                continue
            call = calls.get(block["tool_use_id"])
            if call and (call.result is None or call.result.get("status") == "running"):
                (head if call.result else call.answers).append(block)
                call.result = block
                if block.get("toolset_name") != call.block.get("toolset_name"):
                    block["toolset_name"] = call.block.get("toolset_name")
                kept.append(block)
            elif not call or call.result != block:
                kind = "An error" if is_error(block) else "A result"
                kept += _quote(f"{kind} for call {block['tool_use_id']}, which awaits none here:", blocks_of(block))
        draft.blocks = kept


def _closing(call: JSON, text: str) -> JSON:
    toolset = {"toolset_name": call["toolset_name"]} if call.get("toolset_name") is not None else {}
    return {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": True} | toolset


def _lead_with(turn: list[_Draft], results: list[JSON]) -> None:
    """Makes these the turn's only results, ahead of all else."""
    blocks = [block for draft in turn for block in draft.blocks]
    if blocks != results + [block for block in blocks if block["type"] != "tool_result"]:
        for draft in turn:
            draft.blocks = [block for block in draft.blocks if block["type"] != "tool_result"]
        turn[0].blocks[:0] = results


def _close_server_calls(drafts: list[_Draft]) -> list[_Draft]:
    """Ends open server calls before the user speaks, by adding to the history where the API would have."""
    unresolved: dict[str, tuple[str, JSON]] = {}
    closed: list[_Draft] = []
    for draft in drafts:
        for index, block in enumerate(draft.blocks):
            if block["type"] in SERVER_CALLS:
                unresolved[block["id"]] = draft.path, block
            elif is_server_result(block):
                if not unresolved.pop(block["tool_use_id"], None):
                    draft.blocks[index] = _text(f"[A server tool's result without its call: {encode(block).decode()}]")
            elif unresolved and draft.role == "user" and block["type"] != "tool_result":
                if index:
                    closed.append(_Draft("user", draft.blocks[:index], draft.path))
                closed.append(_Draft("assistant", [_server_error(*call) for call in unresolved.values()], draft.path))
                draft.blocks, unresolved = draft.blocks[index:], {}
                break
        if draft.role != "user" or not is_blank(draft.blocks):
            closed.append(draft)
    return closed


def _server_error(path: str, call: JSON) -> JSON:
    kind = server_result_type(call)
    if kind == "mcp_tool_result":
        return {"type": kind, "tool_use_id": call["id"], "content": UNKNOWN, "is_error": True}
    if kind not in _CLOSABLE:
        _refuse(Problem(path, f"the call {call['id']} to the unknown server tool `{call['name']}` has no result"))
    return {"type": kind, "tool_use_id": call["id"], "content": {"type": f"{kind}_error", "error_code": "unavailable"}}


def _mend_markers(blocks: list[JSON]) -> None:
    """Keeps the last four cache breakpoints that are in order: a later one covers all that an earlier one does."""
    kept, long_follows = 0, False
    for block in reversed(blocks):
        if (marker := block.get("cache_control")) is None:
            continue
        if kept == 4 or not is_marker(marker) or (long_follows and marker.get("ttl") != "1h"):
            del block["cache_control"]
        else:
            kept, long_follows = kept + 1, marker.get("ttl") == "1h"
