"""What the API refuses in `messages`, on any model and with any tools.

As in the API, adjacent messages of one role count as one turn. A problem's path still names the place as it was given.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .blocks import MESSAGE_FIELDS, SERVER_CALLS, Problem, check_block, check_envelope, check_form, is_setting
from .content import THINKING, TOOL_CHANGES, blocks_of, declined, holder_of, is_blank, is_direct, is_server_result
from .json import JSON, plain
from .markers import check_markers

MAX_MESSAGES = 100_000

Placed = tuple[str, JSON]
"""A block and its path."""


@dataclass(slots=True)
class Turn:
    """The readable blocks of adjacent messages of one role."""

    role: str
    path: str
    blocks: list[Placed] = field(default_factory=list)


def check_history(messages: Iterable[Any]) -> list[Problem]:
    """Every reason for which the API would refuse these messages, which may be dicts or SDK objects."""
    copy, problems = to_plain(messages)
    return problems or check_plain(copy)


def check_plain(messages: list[Any]) -> list[Problem]:
    turns, problems = read_turns(messages)
    return sorted([*problems, *check_turns(turns), *check_markers(all_blocks(turns))], key=_position)


def to_plain(messages: Any) -> tuple[list[Any], list[Problem]]:
    """A deep copy in JSON types, and the problems of the messages that have none."""
    if isinstance(messages, str | bytes | dict) or hasattr(messages, "role") or not isinstance(messages, Iterable):
        return [], [Problem("messages", "Input should be a valid list")]
    copy, problems = [], []
    for index, message in enumerate(messages):
        if hasattr(message, "role") and hasattr(message, "stop_reason"):  # A whole reply, as the SDK returns it.
            message = {"role": message.role, "content": message.content}
        try:
            copy.append(plain(message))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            problems.append(Problem(f"messages.{index}", f"Input is not JSON: {error}"))
    return copy, problems


def read_turns(messages: list[Any]) -> tuple[list[Turn], list[Problem]]:
    """Plain messages as turns, and the problems that each message has by itself."""
    if len(messages) > MAX_MESSAGES:
        return [], [Problem("messages", f"List should have at most {MAX_MESSAGES} items, not {len(messages)}")]
    turns: list[Turn] = []
    problems: list[Problem] = []
    for index, message in enumerate(messages):
        path = f"messages.{index}"
        if unreadable := check_envelope(message, path):
            problems += unreadable
            continue
        role = message["role"]
        for name in message:
            if name not in MESSAGE_FIELDS[role]:
                problems.append(Problem(f"{path}.{name}", "Extra inputs are not permitted"))
        if not is_setting(message):
            if not turns or turns[-1].role != role:
                turns.append(Turn(role, path))
            turns[-1].blocks += _read_blocks(message, path, problems)
    return turns, problems


def _read_blocks(message: JSON, path: str, problems: list[Problem]) -> list[Placed]:
    role, blocks, known = message["role"], blocks_of(message), len(problems)
    readable = []
    for index, block in enumerate(blocks):
        place = f"{path}.content.{index}"
        if unreadable := check_form(block, place, role):
            problems += unreadable
        else:
            problems += check_block(block, place, role)
            readable.append((place, block))
    if not blocks:
        problems.append(Problem(path, f"{role} messages must have non-empty content"))
    elif len(problems) == known and is_blank(blocks):
        problems.append(Problem(path, "text content blocks must contain non-whitespace text"))
    if role == "assistant" and (void := declined([block for _, block in readable])):
        problems += [Problem(readable[index][0], _DECLINED.format(readable[index][1]["type"])) for index in void]
        return [placed for index, placed in enumerate(readable) if index not in void]
    return readable


def all_blocks(turns: list[Turn]) -> list[Placed]:
    """Every block in prefix order, with those inside results and documents."""
    return [placed for turn in turns for path, block in turn.blocks for placed in _unfolded(path, block)]


def _unfolded(path: str, block: JSON) -> Iterator[Placed]:
    if block.get("type") in ("tool_result", "search_result", "document"):
        holder = holder_of(block)
        for index, inner in enumerate(content if isinstance(content := holder.get("content"), list) else ()):
            if isinstance(inner, dict):
                yield from _unfolded(f"{path}{'' if holder is block else '.source'}.content.{index}", inner)
    yield path, block


def check_turns(turns: list[Turn]) -> Iterator[Problem]:
    """The problems that lie between blocks and between turns."""
    yield from _check_calls(turns)
    yield from _check_server_calls(turns)
    for index, turn in enumerate(turns):
        if turn.role == "system":
            yield from _check_system(turns, index)
        elif turn.blocks and (kind := turn.blocks[-1][1]["type"]) in THINKING:
            yield Problem(turn.blocks[-1][0], f"The final block in an assistant message cannot be `{kind}`.")


def _check_calls(turns: list[Turn]) -> Iterator[Problem]:
    due: dict[str, Placed] = {}
    running: dict[str, Placed] = {}
    for turn in turns:
        if turn.role == "user":
            yield from _check_results(turn, due, running)
        yield from _unanswered(due)
        due = {}
        for path, block in turn.blocks:
            if block["type"] == "tool_use":
                if block["id"] in due:
                    yield Problem(path, "`tool_use` ids must be unique")
                due.setdefault(block["id"], (path, block))
    yield from _unanswered(due)


def _check_results(turn: Turn, due: dict[str, Placed], running: dict[str, Placed]) -> Iterator[Problem]:
    """Takes the calls that the turn answers out of `due`, and keeps `running` up to date."""
    answered = set()
    leading = True
    for path, block in turn.blocks:
        if block["type"] != "tool_result":
            leading = False
            continue
        id = block["tool_use_id"]
        earlier = running.pop(id, None)
        call = due.pop(id, earlier)
        if call is None:
            yield Problem(path, (_DUPLICATE if id in answered else _ORPHAN).format(id))
            continue
        answered.add(id)
        if not leading:
            yield Problem(path, _UNANSWERED.format(id) + " `tool_result` blocks must come before other content.")
        if (toolset := call[1].get("toolset_name")) != block.get("toolset_name"):
            yield Problem(f"{path}.toolset_name", f"must match the `toolset_name` of the `tool_use` block: {toolset}")
        if block.get("status") == "running":
            running[id] = call
            if toolset or not is_direct(call[1]):
                yield Problem(f"{path}.status", "`running` works only for a direct call to a custom tool")


def _unanswered(due: dict[str, Placed]) -> Iterator[Problem]:
    by_message: dict[str, list[str]] = {}
    for id, (path, _) in due.items():
        by_message.setdefault(path.partition(".content")[0], []).append(id)
    for path, ids in by_message.items():
        yield Problem(path, _UNANSWERED.format(", ".join(ids)))


def _check_server_calls(turns: list[Turn]) -> Iterator[Problem]:
    """A server call may stay open across turns, as long as the user sends nothing but results."""
    unresolved: dict[str, Placed] = {}
    for turn in turns:
        for path, block in turn.blocks:
            if block["type"] in SERVER_CALLS:
                unresolved[block["id"]] = path, block
            elif is_server_result(block):
                if not unresolved.pop(block["tool_use_id"], None):
                    yield Problem(path, _SERVER_ORPHAN.format(block["type"], block["tool_use_id"]))
            elif unresolved and turn.role == "user" and block["type"] != "tool_result":
                for id, (place, call) in unresolved.items():
                    yield Problem(place, _UNRESOLVED.format(call["name"], id, server_result_type(call)))
                unresolved = {}


def server_result_type(call: JSON) -> str:
    """The type of the block that answers a server call."""
    if call["type"] == "mcp_tool_use":
        return "mcp_tool_result"
    return "tool_search_tool_result" if call["name"].startswith("tool_search_tool") else f"{call['name']}_tool_result"


def _check_system(turns: list[Turn], index: int) -> Iterator[Problem]:
    turn, before = turns[index], turns[index - 1]
    if index == 0:
        yield Problem(turn.path, "a `system` message cannot come first; use the top-level `system` parameter")
    elif before.role == "assistant" and not (before.blocks and is_server_result(before.blocks[-1][1])):
        message = "a `system` message must follow a `user` turn, or an `assistant` turn that ends in a server result"
        yield Problem(turn.path, message)
    elif index + 1 < len(turns) and turns[index + 1].role != "assistant":
        yield Problem(turn.path, "a `system` message must be last or precede an `assistant` turn")
    elif before.role == "assistant":
        for path, block in turn.blocks:
            if block["type"] in TOOL_CHANGES:
                yield Problem(path, f"`{block['type']}` cannot follow a paused `assistant` turn")


def _position(problem: Problem) -> list[int]:
    return [int(part) for part in problem.path.split(".")[:4] if part.isdecimal()]


_UNANSWERED = (
    "`tool_use` ids were found without `tool_result` blocks immediately after: {}. "
    "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
)
_ORPHAN = (
    "unexpected `tool_use_id` found in `tool_result` blocks: {}. "
    "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
)
_DECLINED = "a `{}` block before a `fallback` block belongs to the declined attempt and must be removed"
_DUPLICATE = "each tool_use must have a single result. Found multiple `tool_result` blocks with id: {}"
_SERVER_ORPHAN = "unexpected `tool_use_id` found in `{}` blocks: {}. Each must follow its server call."
_UNRESOLVED = "`{}` tool use with id `{}` was found without a corresponding `{}` block"
