"""What the API refuses in `tools`. A schema is judged without fetching anything that it refers to."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from .blocks import Problem, check_fields
from .json import JSON, decode, encode, without
from .models import Traits, traits
from .strict import count_parameters, is_recursive, outside_subset

NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
MAX_DEFERRED = 10_000

_OPTIONAL: dict[str, type] = {
    "description": str,
    "strict": bool,
    "defer_loading": bool,
    "eager_input_streaming": bool,
    "input_examples": list,
    "allowed_callers": list,
}
_MCPS = ("title", "annotations", "outputSchema", "output_schema", "icons", "execution", "_meta", "meta")
_INVALID = "JSON schema is invalid. It must match JSON Schema draft 2020-12"


def is_custom(tool: JSON) -> bool:
    return tool.get("type") in (None, "custom")


def from_code(tool: JSON) -> bool:
    """Whether code execution may call the tool."""
    callers = tool.get("allowed_callers")
    return isinstance(callers, list) and any(caller != "direct" for caller in callers)


def check_tools(tools: list[JSON], model: str | None = None) -> list[Problem]:
    """Every reason for which the API would refuse these tools."""
    return check_each(tools) + check_caps(tools, model)


def check_each(tools: list[JSON]) -> list[Problem]:
    """The problems that each definition has by itself."""
    return [problem for index, tool in enumerate(tools) for problem in check_definition(tool, f"tools.{index}")]


def check_definition(tool: Any, path: str) -> list[Problem]:
    return [Problem(path + problem.path, problem.message) for problem in _verdict(encode(tool))]


def check_caps(
    tools: list[JSON], model: str | None, output_schema: JSON | None = None, platform: str = "anthropic"
) -> list[Problem]:
    """The rules that span tools or options. Cheap: no schema is compiled."""
    placed = [(f"tools.{index}", tool) for index, tool in enumerate(tools) if isinstance(tool, dict)]
    problems = []
    names = set()
    for path, tool in placed:
        if isinstance(name := tool.get("name"), str):
            if name in names:
                problems.append(Problem(f"{path}.name", f"Tool names must be unique. Found `{name}` twice."))
            names.add(name)
        if tool.get("defer_loading") and tool.get("cache_control"):
            problems.append(Problem(path, "Tools with defer_loading cannot have cache_control"))
        if tool.get("strict") and is_custom(tool) and from_code(tool):
            problems.append(Problem(path, "`strict` is not supported with code execution in `allowed_callers`"))
    deferred = sum(bool(tool.get("defer_loading")) for _, tool in placed)
    if tools and deferred == len(tools):
        problems.append(Problem("tools", "At least one tool must have defer_loading=false. All tools are deferred."))
    if deferred > MAX_DEFERRED:
        message = f"At most {MAX_DEFERRED} tools may be deferred. Found {deferred}."
        problems.append(Problem("tools", message, "available_tools_limit_exceeded"))
    strict = [tool for _, tool in placed if tool.get("strict")]
    return [*problems, *_check_strict_caps(strict, traits(model or "", platform), output_schema)]


def _check_strict_caps(strict: list[JSON], model: Traits, output_schema: JSON | None) -> Iterator[Problem]:
    # Without a Claude model to go by, only what every model refuses is a problem.
    wide = not model.claude or model.wide_strict
    if len(strict) > (cap := 256 if wide else 20):
        yield Problem("tools", f"Too many strict tools ({len(strict)}). The maximum supported is {cap}.")
    if wide:
        return
    schemas = [*(tool.get("input_schema") for tool in strict), output_schema]
    counts = [count_parameters(schema) for schema in schemas if isinstance(schema, dict)]
    for column, (what, cap) in enumerate([("optional parameters", 24), ("parameters with union types", 16)]):
        if (total := sum(count[column] for count in counts)) > cap:
            message = f"Schemas contain too many {what} ({total}). The maximum across strict schemas is {cap}."
            yield Problem("tools" if strict else "output_config.format.schema", message)


@lru_cache(maxsize=2 * MAX_DEFERRED)
def _verdict(definition: bytes) -> tuple[Problem, ...]:
    """Paths start at the definition. Cached, since every request of a conversation repeats its tools."""
    tool = decode(definition)
    if not isinstance(tool, dict):
        return tuple(check_fields(tool, "", {}))
    return tuple(_check_custom(tool) if is_custom(tool) else _check_built_in(tool))


def _check_built_in(tool: JSON) -> Iterator[Problem]:
    if not isinstance(tool["type"], str):
        yield Problem(".type", "Input should be a valid string")
    elif tool["type"] == "function":
        yield Problem(".type", "Input tag 'function' is not a tool type; a tool has `name` and `input_schema`")
    elif tool["type"].startswith("wait_") and tool.get("name") != "wait":
        yield Problem(".name", "Input should be 'wait'")
    elif "input_examples" in tool and not tool["type"].startswith(("bash_", "text_editor_", "memory_", "computer_2")):
        yield Problem(".input_examples", "Extra inputs are not permitted")


def _check_custom(tool: JSON) -> Iterator[Problem]:
    given = {name: kind for name, kind in _OPTIONAL.items() if tool.get(name) is not None}
    if malformed := check_fields(tool, "", {"name": str, "input_schema": dict} | given):
        yield from (Problem(f".{problem.path}", problem.message) for problem in malformed)
        return
    yield from (Problem(f".{name}", "Extra inputs are not permitted") for name in _MCPS if name in tool)
    if not NAME.fullmatch(tool["name"]):
        yield Problem(".name", f"String should match pattern '^{NAME.pattern}$'")
    for index, caller in enumerate(tool.get("allowed_callers") or ()):
        if caller != "direct" and not str(caller).startswith("code_execution_"):
            yield Problem(f".allowed_callers.{index}", "Input should be 'direct' or a code execution tool's type")
    schema = tool["input_schema"]
    if schema.get("type") != "object":
        yield Problem(".input_schema.type", "Input should be 'object'" if "type" in schema else "Field required")
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        yield Problem(".input_schema", "input_schema does not support oneOf, allOf, or anyOf at the top level")
    if isinstance(keys := schema.get("properties"), dict) and not all(map(PROPERTY_KEY.fullmatch, keys)):
        yield Problem(".input_schema.properties", f"Property keys should match pattern '^{PROPERTY_KEY.pattern}$'")
    if from_code(tool) and is_recursive(schema):
        yield Problem(".input_schema", "Recursive schemas are not supported with code execution in `allowed_callers`")
    yield from _check_schema(schema, ".input_schema", bool(tool.get("strict")), tool.get("input_examples") or [])


def check_output_schema(schema: JSON) -> list[Problem]:
    """The problems of `output_config.format.schema`, to which the strict rules apply."""
    return list(_output_verdict(encode(schema)))


@lru_cache(maxsize=256)
def _output_verdict(schema: bytes) -> tuple[Problem, ...]:
    return tuple(_check_schema(decode(schema), "output_config.format.schema", True, []))


def _check_schema(schema: JSON, path: str, strict: bool, examples: list[Any]) -> Iterator[Problem]:
    import jsonschema_rs

    # The API reads every schema as 2020-12, whichever draft it declares.
    try:
        validator = jsonschema_rs.Draft202012Validator(without(schema, "$schema"), offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        yield Problem(path, f"{_INVALID}: {_first_line(error)}")
        return
    if strict:
        yield from (Problem(path + place, reason) for place, reason in outside_subset(schema))
    for index, example in enumerate(examples):
        if mismatch := next(validator.iter_errors(example), None):
            yield Problem(f".input_examples.{index}", f"Example does not match input_schema: {_first_line(mismatch)}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
