"""Follows an invalid value down its schema, to repair what has one meaning and to name what is left.

Every verdict on a part is jsonschema-rs's, and a valid part is never entered. The library's own error list is not
used: it is built whole, and doubles with each level of a recursive union.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...wire.json import JSON, decode, nests_deeper
from ...wire.schemas import LIMITS, MAX_DEPTH, in_place, item_schema, resolve
from .aliases import Aliases
from .phrases import compact, constraint, cut, describe, expectation

MAX_PROBLEMS = 20
MAX_REPAIRS = 50_000
OWN_CHECK = "x-own-check"
"""Marks a field whose validator in the user's code has the last word."""


class Problem(NamedTuple):
    path: tuple[str | int, ...]
    text: str
    wrong_kind: bool = False
    """A wrong type or tag: in a union, the sign that another member was meant."""

    def under(self, step: str | int) -> "Problem":
        return Problem((step, *self.path), self.text, self.wrong_kind)


Mended = tuple[Any, list[Problem]]


class Repair:
    """One attempt on one value. `fits(value, schema, *keywords)` judges by a part of `root`, or some keywords."""

    def __init__(self, root: JSON, fits: Callable[..., bool], aliases: Aliases) -> None:
        self._aliases = aliases
        self._root = root
        self._fits = fits
        self._attempts = 0
        self._done: dict[tuple[int, int], tuple[Any, Mended]] = {}

    def mend(self, value: Any, schema: Any, depth: int = 0) -> Mended:
        """The value, copied where it was repaired, and its remaining problems."""
        if schema is False:
            return value, [Problem((), "not allowed")]
        if schema is True or self._fits(value, schema):
            return value, []
        self._attempts += 1
        if self._attempts > MAX_REPAIRS:
            return value, [Problem((), f"over {MAX_REPAIRS:,} values do not fit; expected the schema's exact types")]
        key = id(value), id(schema)
        if key not in self._done:  # The members of a union share their parts; so does the work.
            mended = self._reread(value, schema, depth) if isinstance(value, str) else None
            mended = mended or self._apply(value, schema, depth)
            self._done[key] = value, (value, []) if mended[1] and OWN_CHECK in schema else mended
        return self._done[key][1]

    def _reread(self, text: str, schema: JSON, depth: int) -> Mended | None:
        """What a refused string can only have meant."""
        options = (o for node in in_place(self._root, [schema]) for o in node.get("enum", [node.get("const")]))
        readings: list[Any] = [*{o for o in options if isinstance(o, str) and o.lower() == text.lower()}]
        parsed = _parsed(text, depth)
        if isinstance(parsed, dict | list) and not readings:
            mended = self.mend(self._aliases.back(parsed, schema), schema, depth)
            return None if any(p.wrong_kind and not p.path for p in mended[1]) else mended
        readings += [] if parsed is None else [parsed]
        readings = [reading for reading in readings if self._fits(reading, schema)]
        return (readings[0], []) if len(readings) == 1 else None

    def _apply(self, value: Any, schema: JSON, depth: int) -> Mended:
        if "type" in schema and not self._fits(value, schema, "type"):
            return value, [self._wrong_kind(value, schema)]
        problems: list[Problem] = []
        if isinstance(value, dict):
            value, problems = self._object(value, schema, depth)
        elif isinstance(value, list):
            value, problems = self._parts(value, ((i, item_schema(schema, i)) for i in range(len(value))), depth)
        for other in self._also(value, schema):
            value, more = self.mend(value, other, depth)
            problems += more
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema and not self._fits(value, schema, keyword):
                value, more = self._union(value, schema, keyword, depth)
                problems += more
        problems += self._limits(value, schema)
        return value, problems or self._unevaluated(value, schema)

    def _also(self, value: Any, schema: JSON) -> list[Any]:
        """The other schemas that this value must fit."""
        others = list(schema.get("allOf", ()))
        if "$ref" in schema:
            others.append(resolve(self._root, schema["$ref"]))
        if "if" in schema:
            others.append(schema.get("then" if self._fits(value, schema["if"]) else "else", True))
        if isinstance(value, dict):
            others += [other for key, other in schema.get("dependentSchemas", {}).items() if key in value]
        return others

    def _object(self, value: JSON, schema: JSON, depth: int) -> Mended:
        properties = schema.get("properties", {})
        problems = [
            Problem((key,), f"required, but missing; expected {expectation(properties.get(key, True), self._root)}")
            for key in schema.get("required", ())
            if key not in value
        ]
        parts, unknown = [], []
        for key in value:
            found = [s for pattern, s in schema.get("patternProperties", {}).items() if self._fits(key, pattern)]
            found += [properties[key]] if key in properties else []
            if not found and schema.get("additionalProperties") is False:
                unknown.append(key)
            else:
                parts += [(key, part) for part in found or [schema.get("additionalProperties", True)]]
        value, inside = self._parts(value, parts, depth)
        return value, problems + self._unknown(unknown, [*properties, *schema.get("patternProperties", ())]) + inside

    def _parts(self, value: Any, parts: Iterable[tuple[Any, Any]], depth: int) -> Mended:
        out, problems = value, []
        for step, schema in parts:
            part, found = self.mend(out[step], schema, depth + 1)
            if part is not out[step]:
                out = value.copy() if out is value else out
                out[step] = part
            problems += [problem.under(step) for problem in found]
            if len(problems) > MAX_PROBLEMS:
                break
        return out, problems

    def _union(self, value: Any, schema: JSON, keyword: str, depth: int) -> Mended:
        tries = [self.mend(value, member, depth) for member in schema[keyword]]
        if passed := [mended for mended, problems in tries if not problems]:
            agree = len(passed) == 1 or (keyword == "anyOf" and len({*map(compact, passed)}) == 1)
            if agree:
                return passed[0], []
            choices = expectation({keyword: schema[keyword]}, self._root)
            return value, [Problem((), f"could be more than one of these, so give exactly one, as typed: {choices}")]
        near = [mended for mended in tries if not any(p.wrong_kind and not p.path for p in mended[1])]
        if not near:
            return value, [self._wrong_kind(value, {keyword: schema[keyword]})]
        near = [mended for mended in near if not any(p.wrong_kind and len(p.path) == 1 for p in mended[1])] or near
        problems = min((problems for _, problems in near), key=len)
        if len(near) > 1 and all(len(problem.path) == 1 for problem in problems):  # Too early to tell which was meant.
            choices = expectation({keyword: schema[keyword]}, self._root)
            problems = [*problems, Problem((), f"expected {choices}")]
        return value, problems

    def _wrong_kind(self, value: Any, schema: JSON) -> Problem:
        return Problem((), f"expected {cut(expectation(schema, self._root), 400)}, got {describe(value)}", True)

    def _limits(self, value: Any, schema: JSON) -> list[Problem]:
        groups: list[tuple[str, ...]] = [(keyword,) for keyword in schema if keyword in LIMITS]
        groups += [tuple(k for k in ("contains", "minContains", "maxContains") if k in schema)] * ("contains" in schema)
        return [
            Problem(
                (),
                f"expected {cut(', '.join(constraint(k, schema[k]) for k in group), 400)}, got {describe(value)}",
                group[0] in ("const", "enum"),
            )
            for group in groups
            if not self._fits(value, schema, *group)
        ]

    def _unevaluated(self, value: Any, schema: JSON) -> list[Problem]:
        if schema.keys().isdisjoint(("unevaluatedProperties", "unevaluatedItems")) or self._fits(value, schema):
            return []
        known = [key for node in in_place(self._root, [schema]) for key in node.get("properties", ())]
        unknown = [key for key in value if key not in known] if isinstance(value, dict) else []
        return self._unknown(unknown, known) or [Problem((), "has keys or items that are not allowed together")]

    def _unknown(self, keys: list[str], known: list[str]) -> list[Problem]:
        hint = (
            f"; expected only {cut(', '.join(map(self._aliases.known, known)), 400)}" if known else "; expected no keys"
        )
        return [Problem((key,), "unknown key" + hint * (at == 0)) for at, key in enumerate(keys[: MAX_PROBLEMS + 1])]


def _parsed(text: str, depth: int) -> Any:
    """The list, object, number or boolean that a string spells, or None."""
    try:
        value = decode(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return None
    return None if isinstance(value, str) or nests_deeper(value, MAX_DEPTH - depth) else value
