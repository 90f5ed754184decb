"""Makes a history sendable.

What is legal stays as it is, because thinking signatures and the cache bind it. Nothing is made up: a call without a
result is closed as unknown, and whatever could only be mended by guessing is refused with its place.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .blocks import SERVER_CALLS, Problem
from .content import (
    THINKING,
    blocks_of,
    has_background_calls,
    is_blank,
    is_error,
    is_running,
    is_server_result,
    text_block,
)
from .history import all_blocks, check_plain, check_turns, read_turns, server_result_type, to_plain
from .json import JSON, encode
from .markers import mend_markers
from .mending import Draft, mend_message, quote, refuse, refuse_any

UNKNOWN = "No result was recorded for this call. It is unknown whether it ran or had any effect."
UNFINISHED = "This call was still running when the conversation was interrupted. Its outcome is unknown."

_SERVER_TOOLS = ("web_search", "web_fetch", "advisor", "tool_search")
_CODE_TOOLS = ("code_execution", "bash_code_execution", "text_editor_code_execution")
_CLOSABLE = {f"{name}_tool_result" for name in _SERVER_TOOLS + _CODE_TOOLS}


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
    refuse_any(problems)
    if not check_plain(copy) and not has_background_calls(copy):
        return copy
    drafts = [draft for index, message in enumerate(copy) for draft in mend_message(message, f"messages.{index}")]
    drafts = _close_server_calls(_pair_calls(_place_system(_drop_trailing_thinking(drafts))))
    mended = [draft.finish() for draft in drafts]
    turns, problems = read_turns(mended)
    for problem in [*problems, *check_turns(turns)]:
        index = problem.path.split(".")[1:2]
        refuse(Problem(drafts[int(index[0])].path if index else problem.path, problem.message))
    mend_markers([block for _, block in all_blocks(turns)])
    return mended


def _turns(drafts: list[Draft]) -> list[list[Draft]]:
    """Adjacent messages of one role. A setting joins the turn before it."""
    turns: list[list[Draft]] = []
    for draft in drafts:
        if turns and (draft.role == turns[-1][0].role or (draft.role == "system" and not draft.blocks)):
            turns[-1].append(draft)
        else:
            turns.append([draft])
    return turns


def _drop_trailing_thinking(drafts: list[Draft]) -> list[Draft]:
    for turn in _turns(drafts):
        for draft in reversed(turn):
            while draft.blocks and draft.blocks[-1]["type"] in THINKING:
                draft.blocks.pop()
            if not is_blank(draft.blocks):
                break
            draft.blocks = []
    return [draft for draft in drafts if draft.blocks or draft.role != "assistant"]


def _place_system(drafts: list[Draft]) -> list[Draft]:
    """Moves system messages behind the user messages that follow them: the model reads both at the same moment."""
    placed: list[Draft] = []
    held: list[Draft] = []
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


def _pair_calls(drafts: list[Draft]) -> list[Draft]:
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
    running = [call for call in calls.values() if call.result and is_running(call.result)]
    if running:
        last = len(turns) - 1 - (turns[-1][0].role == "system")
        if turns[last][0].role != "user":
            last += 1
            turns.insert(last, [Draft("user", [], turns[-1][0].path)])
        heads[last] += [_closing(call.block, UNFINISHED) for call in running]
    for turn, head in zip(turns, heads, strict=False):
        if turn[0].role == "user":
            _lead_with(turn, head)
    return [draft for turn in turns for draft in turn if draft.role != "user" or not is_blank(draft.blocks)]


def _with_answer_turns(turns: list[list[Draft]]) -> list[list[Draft]]:
    spaced = []
    for index, turn in enumerate(turns):
        spaced.append(turn)
        answered = index + 1 < len(turns) and turns[index + 1][0].role == "user"
        if not answered and any(block["type"] == "tool_use" for draft in turn for block in draft.blocks):
            spaced.append([Draft("user", [], turn[-1].path)])
    return spaced


def _read_calls(turn: list[Draft], answers: list[JSON]) -> dict[str, _Call]:
    """The calls of an assistant turn. A call that was stored twice loses its copy."""
    calls: dict[str, _Call] = {}
    for draft in turn:
        kept = []
        for block in draft.blocks:
            if block["type"] == "tool_use":
                first = calls.setdefault(block["id"], _Call(block, answers)).block
                if first != block:
                    refuse(Problem(draft.path, f"`tool_use` ids must be unique, but two calls share {block['id']}"))
                if first is not block:
                    continue
            kept.append(block)
        draft.blocks = kept
    turn[1:] = [draft for draft in turn[1:] if draft.role == "system" or not is_blank(draft.blocks)]
    return calls


def _take_results(turn: list[Draft], calls: dict[str, _Call], head: list[JSON]) -> None:
    """Files each result of a user turn where it belongs. One that belongs nowhere stays, as text."""
    for draft in turn:
        kept = []
        for block in draft.blocks:
            if block["type"] != "tool_result":
                kept.append(block)
                continue
            call = calls.get(block["tool_use_id"])
            if call and (call.result is None or is_running(call.result)):
                (head if call.result else call.answers).append(block)
                call.result = block
                if block.get("toolset_name") != call.block.get("toolset_name"):
                    block["toolset_name"] = call.block.get("toolset_name")
                kept.append(block)
            elif not call or call.result != block:
                kind = "An error" if is_error(block) else "A result"
                kept += quote(f"{kind} for call {block['tool_use_id']}, which awaits none here:", blocks_of(block))
        draft.blocks = kept


def _closing(call: JSON, text: str) -> JSON:
    toolset = {"toolset_name": call["toolset_name"]} if call.get("toolset_name") is not None else {}
    return {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": True} | toolset


def _lead_with(turn: list[Draft], results: list[JSON]) -> None:
    """Makes these the turn's only results, ahead of all else."""
    blocks = [block for draft in turn for block in draft.blocks]
    if blocks != results + [block for block in blocks if block["type"] != "tool_result"]:
        for draft in turn:
            draft.blocks = [block for block in draft.blocks if block["type"] != "tool_result"]
        turn[0].blocks[:0] = results


def _close_server_calls(drafts: list[Draft]) -> list[Draft]:
    """Ends open server calls before the user speaks, by adding to the history where the API would have."""
    unresolved: dict[str, tuple[str, JSON]] = {}
    closed: list[Draft] = []
    for draft in drafts:
        for index, block in enumerate(draft.blocks):
            if block["type"] in SERVER_CALLS:
                unresolved[block["id"]] = draft.path, block
            elif is_server_result(block):
                if not unresolved.pop(block["tool_use_id"], None):
                    draft.blocks[index] = text_block(
                        f"[A server tool's result without its call: {encode(block).decode()}]"
                    )
            elif unresolved and draft.role == "user" and block["type"] != "tool_result":
                if index:
                    closed.append(Draft("user", draft.blocks[:index], draft.path))
                closed.append(Draft("assistant", [_server_error(*call) for call in unresolved.values()], draft.path))
                draft.blocks, unresolved = draft.blocks[index:], {}
                break
        if draft.role != "user" or not is_blank(draft.blocks):
            closed.append(draft)
    return closed


def _server_error(path: str, call: JSON) -> JSON:
    unknown = Problem(path, f"the call {call['id']} to the unknown server tool `{call['name']}` has no result")
    return unavailable(server_result_type(call), call["id"]) or refuse(unknown)


def unavailable(kind: str, id: str) -> JSON | None:
    """A server tool's result of this type that holds only an error, if the form of that is known."""
    if kind == "mcp_tool_result":
        return {"type": kind, "tool_use_id": id, "content": UNKNOWN, "is_error": True}
    error = {"type": f"{kind}_error", "error_code": "unavailable"}
    return {"type": kind, "tool_use_id": id, "content": error} if kind in _CLOSABLE else None
