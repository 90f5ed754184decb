"""The subset of JSON Schema that the API can compile, for `strict` tools and `output_config.format`."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .json import JSON

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")

_MAPS = ("properties", "patternProperties", "dependentSchemas")
_LIBRARIES = ("$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains", "unevaluatedItems"),
    *("unevaluatedProperties", "anyOf", "allOf", "oneOf", "not", "if", "then", "else"),
)
_UNSUPPORTED = (
    *("oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
)
_REGEX_TOKEN = re.compile(r"(\\[1-9bBk]|\(\?<?[=!]|\(\?P=)|\\.|\[(?:\\.|[^\]\\])*\]?", re.DOTALL)


def _children(schema: JSON, maps: tuple[str, ...]) -> Iterator[tuple[str, JSON]]:
    for key, value in schema.items():
        named: Any = ()
        if key in maps and isinstance(value, dict):
            named = value.items()
        elif key in _NESTED and isinstance(value, list):
            named = enumerate(value)
        elif key in _NESTED and isinstance(value, dict):
            yield key, value
        yield from ((f"{key}.{name}", child) for name, child in named if isinstance(child, dict))


def walk(schema: JSON) -> Iterator[tuple[str, JSON]]:
    """The schema and each schema in it, with its path from the root, such as `.properties.city`."""
    stack = [("", schema)]
    while stack:
        path, node = stack.pop()
        yield path, node
        stack += reversed([(f"{path}.{step}", child) for step, child in _children(node, _MAPS + _LIBRARIES)])


def _resolve(root: JSON, ref: Any) -> Any:
    """What a local JSON pointer names, or None."""
    if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(ref).split("/")[1:]:
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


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
            stack += [(node, False), *((child, True) for _, child in _children(node, _MAPS))]
            if isinstance(target := _resolve(root, node.get("$ref")), dict):
                stack.append((target, True))
    return False


def count_parameters(schema: JSON) -> tuple[int, int]:
    """How many properties, at any depth, are optional, and how many have a union type."""
    optional = unions = 0
    for _, node in walk(schema):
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
    for path, node in walk(schema):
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
    if not node.get("$ref", "#").startswith("#"):
        yield "External '$ref' is not supported"
    if any(_REGEX_TOKEN.findall(node.get("pattern", ""))):
        yield "Backreferences, lookaround and word boundaries in 'pattern' are not supported"
    members = [member for member in node.get("allOf", ()) if isinstance(member, dict)]
    if len(members) > 1 and any(member.keys() & {"$ref", "anyOf", "allOf"} for member in members):
        yield "'allOf' with several members cannot hold '$ref', 'anyOf' or 'allOf'"
    if len({member["type"] for member in members if isinstance(member.get("type"), str)}) > 1:
        yield "'allOf' members have conflicting types"
