"""Plain values that fit a JSON Schema. Nothing is random: guesses come in a fixed order, and a validator picks."""

import contextlib
import math
import re
import string
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, cycle, islice
from typing import Any

from ..tools.arguments import compile_schema
from ..tools.schemas.drafts import read
from ..tools.schemas.root import merged
from ..wire.json import JSON, without
from ..wire.schemas import MAX_DEPTH, item_schema, resolve, types_of

FULL_DEPTH = 4
"""Below this, optional parts are left out, so that a recursive schema ends."""
MAX_STEPS = 5_000
MAX_SIZE = 100_000

# Addresses are from the ranges that are kept for documentation, since real tools get them.
_FORMATS = {
    **dict.fromkeys(("uri", "url", "iri", "uri-reference"), "https://example.invalid/"),
    **dict.fromkeys(("uuid", "uuid4"), "00000000-0000-4000-8000-000000000001"),
    "date-time": "2025-01-15T12:00:00Z",
    "date": "2025-01-15",
    "time": "12:00:00Z",
    "duration": "PT1S",
    "email": "someone@example.com",
    "hostname": "example.invalid",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "ipvanyaddress": "192.0.2.1",
    "json-pointer": "/example",
    "json-string": "{}",
}
_ANY = ["string", "number", "object", "array", "boolean", "null"]
_regex: Any = import_module("re._parser")


def examples(schema: Any) -> Iterator[Any]:
    """Values that fit, the fullest first. There may be none even though some exist."""
    root, original = read(schema)
    return (value for value in _Search(root).fitting(root, 0) if original is None or original.is_valid(value))


class _Search:
    def __init__(self, root: JSON) -> None:
        self.root, self.steps = root, 0

    def fitting(self, node: Any, depth: int) -> Iterator[Any]:
        node = node if isinstance(node, dict) else {} if node else {"not": {}}
        validator = compile_schema(node | {"$defs": self.root.get("$defs", {})})
        return filter(validator.is_valid, self._guesses(node, depth))

    def _guesses(self, node: Any, depth: int) -> Iterator[Any]:
        self.steps += 1
        if self.steps > MAX_STEPS or depth >= MAX_DEPTH:
            return
        for keyword in ("$ref", "allOf", "anyOf", "oneOf", "if"):
            if keyword in node:
                used = ("if", "then", "else") if keyword == "if" else (keyword,)
                rest = without(node, *used)
                for parts in self._ways(keyword, node, depth):
                    yield from self._guesses(_joined(rest, parts), depth)
                return
        yield from [node["const"]] if "const" in node else ()
        if not node.get("format") and node.get("default") is not None and not isinstance(node["default"], dict | list):
            yield node["default"]
        yield from chain(node.get("enum", ()), node.get("examples", ()))
        kinds = types_of(node) or (["object"] if "properties" in node else []) + _ANY
        for kind in sorted(kinds, key=lambda kind: (kind == "null") == (depth < FULL_DEPTH)):
            if kind == "object":
                yield from self._objects(node, depth)
            elif kind == "array":
                yield from self._arrays(node, depth)
            elif kind in ("number", "integer"):
                yield from _numbers(node)
            else:
                yield from _strings(node) if kind == "string" else (False, True, None)

    def _ways(self, keyword: str, node: JSON, depth: int) -> list[list[Any]]:
        """The sets of schemas of which one must hold."""
        value = node[keyword]
        if keyword == "$ref":
            return [[resolve(self.root, value)]]
        if keyword == "if":
            return [[value, node.get("then", True)], [node.get("else", True)]]
        if keyword == "allOf":
            return [value]
        return [[one] for one in sorted(value, key=lambda one: depth >= FULL_DEPTH and "$ref" in str(one))]

    def _objects(self, node: JSON, depth: int) -> Iterator[JSON]:
        properties, required = node.get("properties", {}), node.get("required", [])
        keys = [*required, *(properties if depth < FULL_DEPTH or "minProperties" in node else ())]
        keys += [f"key{number}" for number in range(min(node.get("minProperties", 0), MAX_STEPS) - len(set(keys)))]
        full: JSON = {}
        for key in dict.fromkeys(keys):
            patterned = [part for pattern, part in node.get("patternProperties", {}).items() if _matches(pattern, key)]
            part = properties.get(key, patterned[0] if patterned else node.get("additionalProperties", True))
            full.update(zip([key], self.fitting(part, depth + 1), strict=False))
        least = {key: value for key, value in full.items() if key in required}
        yield from (full, least, *(least | {key: full[key]} for key in islice(full, 50)))
        yield from ({other: full[other] for other in full if other != key} for key in islice(full, 50))

    def _arrays(self, node: JSON, depth: int) -> Iterator[list[Any]]:
        first = len(node.get("prefixItems", ()))
        count = min(max(int(node.get("minItems", 0)), first, depth < FULL_DEPTH), MAX_SIZE)
        items = [
            item for index in range(first) for item in islice(self.fitting(item_schema(node, index), depth + 1), 1)
        ]
        if count > first:
            rest = self.fitting({"allOf": [item_schema(node, first), node.get("contains", True)]}, depth + 1)
            distinct = (item for item in rest if item not in items)
            for item in islice(distinct if node.get("uniqueItems") else cycle(islice(rest, 1)), count - first):
                items.append(item)
        yield from (items, [])


def _joined(schema: JSON, parts: list[Any]) -> JSON:
    for part in parts:
        schema = merged(schema, part) if isinstance(part, dict) else schema
    return schema


def _matches(pattern: str, text: str) -> bool:
    return bool(compile_schema({"pattern": pattern}).is_valid(text))


def _numbers(node: JSON) -> Iterator[int | float]:
    bounds = [node[key] for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum") if key in node]
    step = node.get("multipleOf", 1)
    for offset in range(100):
        for near in (1, *bounds):
            with contextlib.suppress(OverflowError):
                yield from (round((math.ceil(near / step) + sign * offset) * step, 12) for sign in (1, -1))
    yield from (*bounds, sum(bounds) / 2)


def _strings(node: JSON) -> Iterator[str]:
    shortest = min(int(node.get("minLength", 0)), MAX_SIZE)
    if node.get("format") in _FORMATS:
        yield _FORMATS[node["format"]]
    for repeats in dict.fromkeys([1, 0, 2, 3, shortest // 2, shortest - 1, shortest]) if "pattern" in node else ():
        with contextlib.suppress(re.error, OverflowError, RecursionError):  # JSON Schema's dialect is not Python's.
            text = _matching(_regex.parse(node["pattern"].replace(r"\p{L}", r"\w")), repeats)
            yield from (text, text.ljust(shortest, "x"))
    for text in ("example", *(f"{number}example" for number in range(100))):
        yield text.ljust(shortest, "x")[: int(node.get("maxLength", MAX_SIZE))]


def _matching(pattern: Any, repeats: int) -> str:
    """Text for a parsed pattern, with each repeat taken as nearly `repeats` times as it allows."""
    text = ""
    for operator, value in pattern:
        if operator.name == "LITERAL":
            text += chr(value)
        elif operator.name in ("IN", "ANY", "NOT_LITERAL"):
            one = import_module("re._compiler").compile(_regex.SubPattern(pattern.state, [(operator, value)]))
            text += next(filter(one.match, chain("a1", string.printable, map(chr, range(0xA1, 0xD800)))), "")
        elif operator.name in ("BRANCH", "SUBPATTERN"):
            text += _matching(value[1][0] if operator.name == "BRANCH" else value[3], repeats)
        elif operator.name.endswith("_REPEAT"):
            part = _matching(value[2], repeats)
            text += part * min(max(value[0], min(repeats, value[1])), MAX_SIZE // (len(part) or 1))
    return text
