"""Checks a value against a schema: for functions, raw schemas and typed answers alike.

What comes out shares nothing with what went in. A valid value is equal to it; an invalid one goes to `repair`.
"""

import json
from typing import Any

import jsonschema_rs

from ...errors import DefinitionError, ToolError
from ...wire.json import JSON, clean, decode, encode, nests_deeper
from ...wire.schemas import MAX_DEPTH, used_defs
from .aliases import Aliases
from .phrases import compact, cut
from .repair import MAX_PROBLEMS, Mended, Problem, Repair

MAX_BYTES = 10_000_000


def compile_schema(schema: Any, formats: bool = False, draft: Any = jsonschema_rs.Draft202012Validator) -> Any:
    """A validator that never reads the network or a file."""
    try:
        return draft(schema, offline=True, validate_formats=formats)
    except ValueError as error:
        where = "/".join(map(str, getattr(error, "instance_path", ()))) or "its root"
        reason = cut(str(error).split("\n")[0], 200)
        raise DefinitionError(f"the schema is not JSON Schema at {where} ({reason}); correct it there") from None


class Checker:
    """`schema` is 2020-12 with every reference into `$defs`. An `original` that it was made from has the last word."""

    def __init__(self, schema: JSON, shown: JSON, original: Any = None, formats: bool = False) -> None:
        self._schema = schema
        self._formats = formats
        self._own = compile_schema(schema, formats)
        self._original = original
        self._is_valid = (original or self._own).is_valid
        self._parts: dict[Any, Any] = {(id(schema), ()): self._own}
        self.aliases = Aliases(shown, schema)

    def check(self, input: Any) -> Mended:
        """A repaired copy of the input under its original keys, and the problems that remain."""
        value = self.aliases.back(_copy(input), self._schema)
        if self._is_valid(value):
            return value, []
        try:
            value, problems = Repair(self._schema, self._fits, self.aliases).mend(value, self._schema)
        except RecursionError:
            return value, [Problem((), "does not fit the schema, and nests too deeply to say where")]
        if self._original and not problems:
            try:
                self._original.validate(value)
            except jsonschema_rs.ValidationError as error:  # What only its own draft forbids, such as 1.0 in Draft 4.
                problems = [Problem(tuple(error.instance_path), cut(error.message, 200))]
        return value, problems

    def repaired(self, input: Any) -> Any:
        """A valid input as it will be used, under the keys that the model knows."""
        return self.aliases.forth(self.check(input)[0])

    def refusal(self, problems: list[Problem], title: str = "Invalid input:") -> ToolError:
        lines = list(dict.fromkeys(f"- {self._place(p.path)}: {cut(p.text, 500)}" for p in problems))
        if len(lines) > MAX_PROBLEMS:
            lines[MAX_PROBLEMS:] = ["- and more"]
        return ToolError(clean("\n".join([title, *lines])))

    def _place(self, path: tuple[str | int, ...]) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else "." + _key(self.aliases.known(step)) for step in path)
        return cut("".join(steps).removeprefix("."), 300) or "(top level)"

    def _fits(self, value: Any, schema: Any, *keywords: str) -> bool:
        """The verdict of a part of the schema, of some keywords of that part, or of a pattern."""
        key = id(schema), keywords
        if key not in self._parts:
            part = {"pattern": schema} if isinstance(schema, str) else schema
            if isinstance(part, dict):
                part = {keyword: part[keyword] for keyword in keywords or part}
                defs = self._schema.get("$defs", {})
                part["$defs"] = {name: defs[name] for name in used_defs(part, defs)}
            self._parts[key] = compile_schema(part, self._formats)
        return self._parts[key].is_valid(value)  # type: ignore[no-any-return]


def _key(key: str) -> str:
    return cut(key, 64) if key.isprintable() and key else compact(cut(key, 64))


def _copy(input: Any) -> Any:
    try:
        data = encode(input)
        if len(data) > MAX_BYTES:
            raise ToolError(f"Invalid input: it is larger than {MAX_BYTES:,} bytes. Send less at a time.")
        value = decode(data)
        may_nest = len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH
        if may_nest and nests_deeper(value, MAX_DEPTH):
            raise RecursionError
        if value != input:  # Encoding turns NaN into null, which would pass for an omitted value.
            json.dumps(input, allow_nan=False, default=str, skipkeys=True)
    except RecursionError:
        raise ToolError(f"Invalid input: it nests deeper than {MAX_DEPTH} levels. Send something flatter.") from None
    except (TypeError, ValueError) as error:
        why = "it holds NaN or Infinity; expected finite numbers" if "Out of range float" in str(error) else None
        raise ToolError(f"Invalid input: {why or f'it is not JSON ({cut(str(error), 200)})'}.") from None
    return value
