"""Where a JSON Schema holds other schemas.

Every rewrite goes through here, so none can take a property, a default or an example for a keyword.
"""

from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any
from urllib.parse import unquote

from .json import JSON

COMBINATORS = ("allOf", "anyOf", "oneOf")
BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
DIRECT = {
    *COMBINATORS,
    *("not", "if", "then", "else", "propertyNames", "additionalProperties", "unevaluatedProperties"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
}
LIMITS = {
    *("const", "enum", "format", "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "multipleOf", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
    *("not", "propertyNames", "dependentRequired"),
}
"""The keywords that each, by itself, rule out some values of a type."""
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
DEFS = "#/$defs/"
MAX_DEPTH = 64
"""How deep a value may nest. A schema takes two levels to describe one, so it may go twice as deep."""


def map_children(schema: JSON, change: Callable[[JSON], Any]) -> JSON:
    """A shallow copy with `change` applied to each schema directly inside. Boolean schemas stay."""
    out = dict(schema)
    for key, value in schema.items():
        if key in DIRECT:
            if isinstance(value, dict):
                out[key] = change(value)
            elif isinstance(value, list):
                out[key] = [change(item) if isinstance(item, dict) else item for item in value]
        elif key in BY_NAME and isinstance(value, dict):
            out[key] = {name: change(item) if isinstance(item, dict) else item for name, item in value.items()}
    return out


def rewrite(schema: JSON, change: Callable[[JSON], Any]) -> Any:
    """Applies `change` to a copy of every schema in the tree, innermost first."""
    return change(map_children(schema, lambda child: rewrite(child, change)))


def children(schema: JSON) -> Iterator[tuple[str, JSON]]:
    """Each schema directly inside, with the way to it, such as `properties.city`."""
    for key, value in schema.items():
        if key in DIRECT and isinstance(value, dict):
            yield key, value
        elif (key in DIRECT and isinstance(value, list)) or (key in BY_NAME and isinstance(value, dict)):
            for name, child in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(child, dict):
                    yield f"{key}.{name}", child


def nodes(schema: JSON) -> list[JSON]:
    """Every schema in the tree, outermost first."""
    found = [schema]
    for node in found:
        map_children(node, found.append)
    return found


def resolve(root: Any, ref: str) -> Any:
    """What a reference such as `#/$defs/Order` points at. Raises `LookupError` if nothing."""
    for step in unquote(ref).split("/")[1:]:
        if isinstance(root, list) and step.isdecimal():
            root = root[int(step)]
        elif isinstance(root, dict):
            root = root[step.replace("~1", "/").replace("~0", "~")]
        else:
            raise KeyError(step)
    return root


def in_place(root: JSON, schemas: list[Any]) -> Iterator[JSON]:
    """These schemas and all that they may apply to the same value."""
    queue, seen = list(schemas), set()
    for node in queue:
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            queue += beside(node, root)


def used_defs(schema: Any, defs: JSON) -> set[str]:
    """The definitions that a schema reaches."""
    queue, used = [schema], set()
    for part in queue:
        for node in nodes(part) if isinstance(part, dict) else ():
            if "$ref" in node and (name := node["$ref"].removeprefix(DEFS)) not in used:
                used.add(name)
                queue.append(defs[name])
    return used


def beside(node: JSON, root: JSON) -> list[Any]:
    """The schemas that one schema may apply to its own value."""
    found = [member for key in COMBINATORS for member in node.get(key, ())]
    found += [node[key] for key in ("if", "then", "else", "not") if key in node]
    found += node.get("dependentSchemas", {}).values()
    return [*found, resolve(root, node["$ref"])] if "$ref" in node else found


def types_of(schema: JSON) -> list[str]:
    """The names under `type`, which is one name or a list."""
    names = schema.get("type", [])
    return [names] if isinstance(names, str) else list(names)


def item_schema(schema: JSON, index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items", True)
