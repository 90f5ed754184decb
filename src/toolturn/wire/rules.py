"""What the API refuses in a whole request: the history and tool rules, and those that join them to the parameters.

A model that is not Claude is held only to the rules that do not depend on the model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .blocks import SERVER_CALLS, Problem, check_block, check_fields, check_form
from .content import TOOL_CHANGES, is_direct, is_running, is_server_result
from .definitions import check_caps, check_definition, check_each, check_output_schema, from_code, is_custom
from .history import Placed, Turn, all_blocks, check_turns, read_turns
from .json import JSON
from .markers import check_markers
from .models import Traits, traits
from .request import VERSION

MAX_IMAGE_BYTES = 10 * 2**20

_REQUIRED: dict[str, type] = {"model": str, "max_tokens": int, "messages": list}
_OPTIONAL: dict[str, type] = {"tools": list, "tool_choice": dict, "thinking": dict, "output_config": dict}
_OPENAIS = (
    *("frequency_penalty", "functions", "logprobs", "max_completion_tokens", "n", "parallel_tool_calls"),
    *("presence_penalty", "reasoning_effort", "response_format", "seed", "stop", "stream_options", "user"),
)
_CHANGE_BETAS = ("inline-tools-", "mid-conversation-tool-changes-")
_SINCE_VERSION = (
    "text with citations is not permitted in `user`",
    "`document` blocks are not permitted in `assistant`",
)


def check_request(body: JSON, *, version: str = VERSION, betas: Sequence[str] = ()) -> list[Problem]:
    """Every reason for which the API would answer this decoded `POST /v1/messages` body with a 400."""
    given = {name: kind for name, kind in _OPTIONAL.items() if isinstance(body, dict) and body.get(name) is not None}
    if problems := check_fields(body, "", _REQUIRED | given):
        return problems
    model, tools = traits(body["model"]), body.get("tools") or []
    turns, problems = read_turns(body["messages"])
    if version < VERSION:
        problems = [problem for problem in problems if not problem.message.startswith(_SINCE_VERSION)]
    if not body["messages"]:
        problems.append(Problem("messages", "at least one message is required"))
    blocks = all_blocks(turns)
    declared = [(f"tools.{index}", tool) for index, tool in enumerate(tools) if isinstance(tool, dict)]
    named = {tool["name"]: tool for _, tool in declared if isinstance(tool.get("name"), str)}
    system = _read_system(body.get("system"), problems)
    schema = _read_format(body, problems)
    problems += check_each(tools)
    problems += check_caps(tools, body["model"], schema)
    resumes = isinstance(body.get("resumption"), dict) and body["resumption"].get("token")
    problems += [problem for problem in check_turns(turns) if not (resumes and "final block" in problem.message)]
    problems += check_markers([*declared, *system, *blocks, *_automatic_marker(body, blocks)])
    problems += _check_references(body, blocks, named, betas)  # Adds the tools defined inline to `named`.
    problems += _check_tool_choice(body, named, model)
    problems += _check_async(blocks, named, model)
    problems += _check_container(body, turns, named)
    problems += _check_parameters(body, model, version, betas)
    if model.claude:
        problems += _check_roles(turns, model, resumed=bool(body.get("resumption")))
        problems += _check_images(blocks, model)
    return problems


def _read_system(system: Any, problems: list[Problem]) -> list[Placed]:
    if not isinstance(system, list):
        if not isinstance(system, str | None):
            problems.append(Problem("system", "Input should be a valid string or list"))
        return []
    readable = []
    for index, block in enumerate(system):
        path = f"system.{index}"
        if unreadable := check_form(block, path, "system"):
            problems += unreadable
        elif block["type"] != "text":
            problems.append(Problem(f"{path}.type", "Input should be 'text'"))
        else:
            problems += check_block(block, path, "system")
            readable.append((path, block))
    return readable


def _read_format(body: JSON, problems: list[Problem]) -> JSON | None:
    format = (body.get("output_config") or {}).get("format")
    if format is None:
        return None
    if unreadable := check_fields(format, "output_config.format", {"type": str, "schema": dict}):
        problems += unreadable
        return None
    if format["type"] != "json_schema":
        problems.append(Problem("output_config.format.type", "Input should be 'json_schema'"))
    schema: JSON = format["schema"]
    problems += check_output_schema(schema)
    return schema


def _automatic_marker(body: JSON, blocks: list[Placed]) -> list[Placed]:
    """The top-level marker takes a slot of its own, unless the last block already has the same one."""
    marker, last = body.get("cache_control"), blocks[-1][1].get("cache_control") if blocks else None
    same = isinstance(marker, dict) and isinstance(last, dict) and {"ttl": "5m"} | marker == {"ttl": "5m"} | last
    return [] if same else [("", body)]


def _check_references(
    body: JSON, blocks: list[Placed], named: dict[str, JSON], betas: Sequence[str]
) -> Iterator[Problem]:
    open_ended = bool(body.get("mcp_servers"))  # The API learns the names of their tools from the servers.
    for path, block in blocks:
        kind = block.get("type")
        if kind == "tool_reference" and not open_ended and str(name := block.get("tool_name")) not in named:
            yield Problem(path, f"Tool reference '{name}' not found in available tools")
        elif kind in TOOL_CHANGES and isinstance(block.get("tool"), dict):
            inline = block["tool"].get("type") == "tool_definition"
            if not any(beta.startswith(_CHANGE_BETAS[0] if inline else _CHANGE_BETAS) for beta in betas):
                yield Problem(path, f"`{kind}` blocks need the beta `inline-tools-2026-09-15`")
            yield from _check_change(block, f"{path}.tool", named)
        elif kind == "compaction" and isinstance(changes := block.get("tool_changes"), list):
            for index, change in enumerate(changes):
                if isinstance(change, dict) and isinstance(change.get("tool"), dict):
                    yield from _check_change(change, f"{path}.tool_changes.{index}.tool", named)


def _check_change(change: JSON, path: str, named: dict[str, JSON]) -> Iterator[Problem]:
    tool = change["tool"]
    if tool.get("type") == "tool_reference" and str(name := tool.get("name")) not in named:
        yield Problem(path, f"Tool reference '{name}' not found in available tools", "tool_reference_unresolved")
    elif tool.get("type") == "tool_definition":
        definition = tool.get("definition")
        if change.get("type") == "tool_removal":
            yield Problem(path, "`tool_removal` takes a reference, not a definition")
        elif malformed := check_definition(definition, f"{path}.definition"):
            yield from malformed
        elif isinstance(name := definition.get("name"), str):
            if is_custom(named.get(name, definition)) != is_custom(definition):
                yield Problem(path, f"A tool of another type is already named '{name}'", "tool_name_conflict")
            named[name] = definition


def _check_tool_choice(body: JSON, named: dict[str, JSON], model: Traits) -> Iterator[Problem]:
    if (choice := body.get("tool_choice")) is None:
        return
    kind = choice.get("type")
    if kind not in ("auto", "any", "tool", "none"):
        yield Problem("tool_choice.type", "Input should be 'auto', 'any', 'tool' or 'none'")
        return
    fields = ("type", "name" if kind == "tool" else "", "" if kind == "none" else "disable_parallel_tool_use")
    yield from (
        Problem(f"tool_choice.{name}", "Extra inputs are not permitted") for name in choice if name not in fields
    )
    if choice.get("disable_parallel_tool_use") and any(is_custom(tool) and from_code(tool) for tool in named.values()):
        yield Problem("tool_choice", "`disable_parallel_tool_use` is not supported with programmatic tool calling")
    if kind in ("auto", "none"):
        return
    if not model.forcing:
        yield Problem("tool_choice", 'type "tool" and "any" are not supported for this model.')
    elif model.claude and (body.get("thinking") or {}).get("type") == "enabled":
        yield Problem("tool_choice", "Thinking may not be enabled when tool_choice forces tool use.")
    if kind == "any":
        if not body.get("tools") and not named:
            yield Problem("tool_choice", "`any` may only be specified while providing tools")
    elif malformed := check_fields(choice, "tool_choice", {"name": str}):
        yield from malformed
    elif (tool := named.get(choice["name"])) is None:
        if not body.get("mcp_servers"):
            yield Problem("tool_choice.name", f"Tool '{choice['name']}' not found in provided tools")
    elif from_code(tool) and "direct" not in tool["allowed_callers"]:
        yield Problem("tool_choice.name", f"Tool '{choice['name']}' cannot be forced: it does not allow direct calls")


def _check_async(blocks: list[Placed], named: dict[str, JSON], model: Traits) -> Iterator[Problem]:
    waits = str(named.get("wait", {}).get("type")).startswith("wait_")
    if waits and model.claude and not model.async_tools:
        yield Problem("tools", "the wait tool is not supported on this model")
    names = {}
    for path, block in blocks:
        if block.get("type") == "tool_use":
            names[str(block.get("id"))] = str(block.get("name"))
        elif is_running(block):
            name = names.get(str(block.get("tool_use_id")))
            if not waits:
                yield Problem(path, "a request with a running or late result needs an entry for the wait tool")
            elif name is not None and not (name in named and is_custom(named[name])):
                yield Problem(f"{path}.status", "`running` works only for a custom tool that the request defines")


def _check_container(body: JSON, turns: list[Turn], named: dict[str, JSON]) -> Iterator[Problem]:
    container = body.get("container")
    if isinstance(container, dict) and container.keys() == {"id"}:
        yield Problem("container", "Input should be a valid string")
    # Tools that code may call, and the newer web tools, bring code execution with them.
    runs_code = named.keys() & {"code_execution", "web_search", "web_fetch"} or any(map(from_code, named.values()))
    if container and not runs_code:
        yield Problem("container", "Container identifier can only be provided when using the code execution tool")
    last = next((turn.blocks for turn in reversed(turns) if turn.role == "assistant"), [])
    if not container and any(block["type"] == "tool_use" and not is_direct(block) for _, block in last):
        message = "container_id is required when there are pending tool uses generated by code execution with tools."
        yield Problem("container", message)


def _check_parameters(body: JSON, model: Traits, version: str, betas: Sequence[str]) -> Iterator[Problem]:
    limit = body["max_tokens"]
    if limit < 0:
        yield Problem("max_tokens", "Input should be greater than or equal to 0")
    if not model.claude:
        return
    yield from (Problem(name, "Extra inputs are not permitted") for name in _OPENAIS if name in body)
    if model.max_tokens and limit > model.max_tokens and not any(beta.startswith("output-") for beta in betas):
        message = f"which is the maximum allowed number of output tokens for {body['model']}"
        yield Problem("max_tokens", f"{limit} > {model.max_tokens}, {message}")
    for name in ("temperature", "top_p", "top_k"):
        if body.get(name) is not None and (version >= VERSION or not model.sampling):
            where = f"in API version {version}" if version >= VERSION else "for this model"
            yield Problem(name, f"`{name}` is not supported {where}.")
    thinking = body.get("thinking") or {}
    if thinking.get("type") != "enabled":
        return
    if not model.budget_thinking:
        yield Problem("thinking.type", '"enabled" is not supported for this model. Use "output_config.effort".')
    elif malformed := check_fields(thinking, "thinking", {"budget_tokens": int}):
        yield from malformed
    elif thinking["budget_tokens"] < 1024:
        yield Problem("thinking.budget_tokens", "Input should be greater than or equal to 1024")
    elif thinking["budget_tokens"] >= limit and not any(beta.startswith("interleaved-thinking-") for beta in betas):
        yield Problem("max_tokens", "`max_tokens` must be greater than `thinking.budget_tokens`.")


def _check_roles(turns: list[Turn], model: Traits, *, resumed: bool) -> Iterator[Problem]:
    # Sonnet 5 is new enough to accept system messages, although it ignores them.
    if model.max_tokens and not model.system_role and not model.async_tools:
        message = "role 'system' is not supported on this model"
        yield from (Problem(turn.path, message) for turn in turns if turn.role == "system")
    if turns and turns[-1].role == "assistant" and not (model.prefill or resumed or _is_paused(turns[-1])):
        message = (
            "This model does not support assistant message prefill. The conversation must end with a user message."
        )
        yield Problem(turns[-1].path, message)


def _is_paused(turn: Turn) -> bool:
    """Whether the server may have stopped this turn in the middle of its own work."""
    return any(block["type"] in (*SERVER_CALLS, "compaction") or is_server_result(block) for _, block in turn.blocks)


def _check_images(blocks: list[Placed], model: Traits) -> Iterator[Problem]:
    images = [(path, block.get("source")) for path, block in blocks if block.get("type") == "image"]
    if len(images) > (cap := 100 if model.context_window == 200_000 else 600):
        yield Problem(images[cap][0], f"too many images: {len(images)} > {cap} maximum")
    for path, source in images:
        if isinstance(source, dict) and isinstance(data := source.get("data"), str) and len(data) > MAX_IMAGE_BYTES:
            yield Problem(f"{path}.source", f"image exceeds 10 MB maximum: {len(data)} bytes > {MAX_IMAGE_BYTES} bytes")
