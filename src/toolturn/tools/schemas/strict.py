"""A schema in the subset that the API can enforce while the model writes.

A constraint outside the subset moves into the description; input is validated against the whole schema anyway. A type
that the subset could only express by narrowing it is refused. The one exception: an object that lists its properties
and is silent about others is closed.
"""

import re
from typing import Any

from ...wire.json import JSON, without
from ...wire.schemas import BY_NAME, DEFS, DIRECT, LIMITS, SCALARS, in_place, resolve, types_of, used_defs
from ...wire.strict import FORMATS
from ..arguments.phrases import constraint, with_notes
from .root import joined, merged

_KEPT = {"type", "description", "title", "default", "required"}
_MOVED = LIMITS | {
    *("contains", "minContains", "maxContains", "dependentSchemas", "prefixItems", "if", "then", "else"),
    *("examples", "contentEncoding", "contentMediaType"),
}
_MAX_NODES = 50_000
_CHECKS = {"type", "required"} | _MOVED | DIRECT | BY_NAME
_NOTES = ("description", "title", "default")
_TYPE_OF = SCALARS | {list: "array", dict: "object"}
# Backreferences, word boundaries and other unusual escapes; lookaround and flags; counts of 100 or more.
_COMPLEX = re.compile(r"\\[1-9A-CE-RT-VX-Zbkpz]|\(\?[^:]|\{\d*,?\d{3}|\{\d{3}")


class Inexpressible(Exception):
    """The text names the place, the cause and a remedy."""


def strict_schema(schema: JSON) -> JSON:
    """`schema` is 2020-12 with an object root, and every reference points into `$defs`."""
    rewriter = _Strict(schema)
    out = rewriter.convert(schema, "")
    return out | {"$defs": rewriter.defs} if rewriter.defs else out


class _Strict:
    def __init__(self, root: JSON) -> None:
        self._root = root
        self._finite: set[str] = set()
        self._budget = _MAX_NODES
        self.defs: JSON = {}

    def convert(self, node: Any, path: str) -> JSON:
        self._budget -= 1
        if self._budget < 0:
            raise _refusal(path, f"takes it past {_MAX_NODES:,} schemas", "simplify it")
        if not isinstance(node, dict):
            raise _refusal(path, "may be any value" if node else "allows no value", "give it a type")
        if "allOf" in node or ("$ref" in node and node.keys() - {"$ref", *_NOTES}):
            return self._intersection(node, path)
        if "$ref" in node:
            return self._reference(node, path)
        if "anyOf" in node or "oneOf" in node:
            return self._union(node, path)
        out = {key: value for key, value in node.items() if key in _KEPT or _is_enforced(key, value)}
        types = types_of(node) or _evident_types(node)
        if "enum" in out:  # The API wants one type beside an enum, and every value to be of it.
            groups = _by_type(out["enum"], types)
            if len(groups) != 1:
                rest = without(node, "type", "enum")
                return self._union(rest | {"anyOf": [{"type": t, "enum": enum} for t, enum in groups.items()]}, path)
            types, out["enum"] = list(groups), groups.popitem()[1]
        if not types:
            raise _refusal(path, "may be any value", "give it a type")
        out["type"] = types[0] if len(types) == 1 else types
        if "object" in types:
            out |= self._object(node, path)
        if "array" in types:
            out["items"] = self._items(node, path)
        moved = [key for key in node if key in _MOVED and key not in out and node[key] is not False]
        return with_notes(out, [constraint(key, node[key]) for key in moved])

    def _target(self, ref: str, path: str) -> Any:
        target = resolve(self._root, ref)
        if ref not in self._finite and ref.removeprefix(DEFS) in used_defs(target, self._root["$defs"]):
            raise _refusal(path, "is recursive", "flatten it")
        self._finite.add(ref)
        return target

    def _reference(self, node: JSON, path: str) -> JSON:
        if (name := node["$ref"].removeprefix(DEFS)) not in self.defs:
            self.defs[name] = self.convert(self._target(node["$ref"], path), path)
        return node

    def _intersection(self, node: JSON, path: str) -> JSON:
        """Closing each member of an allOf would leave no value that fits them all, so they are merged first."""
        out: JSON = {}
        members: list[Any] = [node]
        notes = []
        for member in members:
            if member is False:
                raise _refusal(path, "allows no value", "give it a type")
            own = dict(member) if isinstance(member, dict) else {}
            members += own.pop("allOf", [])
            members += [self._target(own.pop("$ref"), path)] if "$ref" in own else []
            clashes = [key for key in own if out.get(key, own[key]) != own[key]]
            if {"anyOf", "oneOf"} & own.keys() and {"anyOf", "oneOf"} & out.keys():
                raise _refusal(path, "is two unions at once", "make it one")
            notes += [constraint(key, own[key]) for key in clashes if key in _MOVED or key in ("type", "items")]
            out = merged(out, own)
        return self.convert(with_notes(out, notes), path)

    def _union(self, node: JSON, path: str) -> JSON:
        """The API takes nothing beside anyOf, so what the members share is copied into each."""
        keyword = "anyOf" if "anyOf" in node else "oneOf"
        shared = {key: value for key, value in node.items() if key in _CHECKS and key != keyword}
        members = [member for member in node[keyword] if member is not False] or [False]
        members = [{"allOf": [member, shared]} if shared else member for member in members]
        out = {"anyOf": [self.convert(member, path) for member in members]}
        out |= {key: node[key] for key in _NOTES if key in node}
        return with_notes(out, ["a value that fits exactly one alternative"] if keyword == "oneOf" else [])

    def _object(self, node: JSON, path: str) -> JSON:
        others = node.get("additionalProperties", node.get("unevaluatedProperties"))
        properties = {key: inner for key, inner in node.get("properties", {}).items() if inner is not False}
        is_listed = properties or (path == "" and "properties" in node)  # The latter is a tool without parameters.
        is_open = others is not False and (others is not None or not is_listed)
        branches = [node.get("then"), node.get("else"), *node.get("dependentSchemas", {}).values()]
        named = {
            *node.get("required", ()),
            *(k for n in in_place(self._root, branches) for k in n.get("properties", ())),
        }
        if is_open or node.get("patternProperties") or named - node.get("properties", {}).keys():
            raise _refusal(path, "is an object with free keys", "list its properties or use a list of key-value pairs")
        inner = {key: self.convert(value, f"{path}.{key}".lstrip(".")) for key, value in properties.items()}
        return {"properties": inner, "additionalProperties": False}

    def _items(self, node: JSON, path: str) -> JSON:
        members = list(node.get("prefixItems", ()))
        rest = node.get("items", node.get("unevaluatedItems", True))
        if not members or (rest is not False and node.get("maxItems", len(members) + 1) > len(members)):
            members.append(rest)
        return self.convert(joined("anyOf", members), f"{path}[]")


def _is_enforced(keyword: str, value: Any) -> bool:
    match keyword:
        case "format":
            return value in FORMATS
        case "minItems":
            return value in (0, 1)
        case "pattern":
            return not _COMPLEX.search(value.replace("\\\\", ""))
        case "enum" | "const":
            return not any(isinstance(item, dict | list) for item in (value if keyword == "enum" else [value]))
    return False


def _by_type(values: list[Any], types: list[str]) -> dict[str, list[Any]]:
    """The values that are of one of these types."""
    groups: dict[str, list[Any]] = {}
    for value in values:
        name = SCALARS[type(value)]
        if name in ("integer", "number"):
            name = "number" if "number" in types or value % 1 else "integer"
        if name in types:
            groups.setdefault(name, []).append(value)
    return groups


def _evident_types(node: JSON) -> list[str]:
    values = [node["const"]] if "const" in node else node.get("enum", ())
    types = list(dict.fromkeys(_TYPE_OF[type(value)] for value in values))
    return types or [name for name, keyword in (("object", "properties"), ("array", "items")) if keyword in node]


def _refusal(path: str, cause: str, remedy: str) -> Inexpressible:
    return Inexpressible(f"{repr(path) if path else 'the input'} {cause}, which strict mode cannot express; {remedy}")
