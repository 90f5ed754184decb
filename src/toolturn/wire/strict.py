"""The subset of JSON Schema that the API can compile, for `strict` tools and `output_config.format`."""

import re
from collections.abc import Iterator
from contextlib import suppress

from .json import JSON
from .schemas import children, nodes, resolve

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")

_UNSUPPORTED = (
    *("oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
)
_REGEX_TOKEN = re.compile(r"(\\[1-9bBk]|\(\?<?[=!]|\(\?P=)|\\.|\[(?:\\.|[^\]\\])*\]?", re.DOTALL)


def is_recursive(root: JSON) -> bool:
    """Whether following `$ref`s from the root can lead in a circle."""
    on_path: dict[int, bool] = {}
    stack = [(root, True)]
    while stack:
        node, entering = stack.pop()
        if entering and on_path.get(id(node)):
            return True
        if not entering:
            on_path[id(node)] = False
        elif id(node) not in on_path:
            on_path[id(node)] = True
            inner = [child for step, child in children(node) if not step.startswith(("$defs.", "definitions."))]
            if isinstance(ref := node.get("$ref"), str) and ref.partition("/")[0] == "#":
                with suppress(LookupError):
                    inner.append(resolve(root, ref))
            stack += [(node, False), *((child, True) for child in inner if isinstance(child, dict))]
    return False


def count_parameters(schema: JSON) -> tuple[int, int]:
    """How many properties, at any depth, are optional, and how many have a union type."""
    optional = unions = 0
    for node in nodes(schema):
        properties, required = node.get("properties"), node.get("required")
        if isinstance(properties, dict):
            optional += len(properties.keys() - (map(str, required) if isinstance(required, list) else ()))
            unions += sum(
                isinstance(child, dict) and ("anyOf" in child or isinstance(child.get("type"), list))
                for child in properties.values()
            )
    return optional, unions


def outside_subset(schema: JSON) -> Iterator[tuple[str, str]]:
    """Each path at which a valid schema leaves the subset, and how."""
    if is_recursive(schema):
        yield "", "Recursive schemas are not supported"
    placed = [("", schema)]
    for path, node in placed:
        placed += [(f"{path}.{step}", child) for step, child in children(node)]
        yield from ((path, reason) for reason in _reasons(node))


def _reasons(node: JSON) -> Iterator[str]:
    kind = node.get("type")
    yield from (f"property '{key}' is not supported" for key in _UNSUPPORTED if key in node)
    is_object = kind == "object" or (isinstance(kind, list) and "object" in kind)
    if is_object and node.get("additionalProperties") is not False:
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if node.get("minItems", 0) not in (0, 1):
        yield "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if "format" in node and node["format"] not in FORMATS:
        yield f"format '{node['format']}' is not supported"
    if "anyOf" in node and ("type" in node or "properties" in node):
        yield "'anyOf' is not supported beside 'type' or 'properties'"
    if any(isinstance(value, dict | list) for value in [*node.get("enum", ()), node.get("const")]):
        yield "'enum' and 'const' support only strings, numbers, booleans and null"
    if isinstance(kind, list) and node.get("enum"):
        yield f"Enum value {node['enum'][0]!r} does not match declared type '{kind}'"
    if not node.get("$ref", "#").startswith("#"):
        yield "External '$ref' is not supported"
    if any(_REGEX_TOKEN.findall(node.get("pattern", ""))):
        yield "Backreferences, lookaround and word boundaries in 'pattern' are not supported"
    members = [member for member in node.get("allOf", ()) if isinstance(member, dict)]
    if len(members) > 1 and any(member.keys() & {"$ref", "anyOf", "allOf"} for member in members):
        yield "'allOf' with several members cannot hold '$ref', 'anyOf' or 'allOf'"
    if len({member["type"] for member in members if isinstance(member.get("type"), str)}) > 1:
        yield "'allOf' members have conflicting types"
