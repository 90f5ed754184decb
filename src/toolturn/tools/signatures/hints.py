"""A type hint as a JSON Schema, with the function that turns a value valid under it into the Python type.

Hints made of JSON's own types are read here, because importing pydantic would cost a short process a third of its
time. All others go to `models`.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, LiteralString, Union, get_args, get_origin

from ...wire.json import JSON, encode, without
from ...wire.schemas import DEFS, SCALARS, nodes, rewrite, types_of
from ..arguments.phrases import DATE
from ..arguments.repair import OWN_CHECK, Problem

Convert = Callable[[Any], Any] | None


@dataclass(slots=True)
class Shape:
    schema: JSON
    convert: Convert = None
    defs: JSON = field(default_factory=dict)
    is_model: bool = False
    """`convert` is pydantic's: it has checks of its own, and takes any value."""

    def converted(self, value: Any, problems: list[Problem], *path: str) -> Any:
        """The Python value for the part at `path`. Adds to `problems` what the schema could not find."""
        known = [p.path[len(path) :] for p in problems if p.path[: len(path)] == path] if problems else ()
        if not self.convert or (known and not self.is_model):
            return value
        try:
            return self.convert(value)
        except OverflowError:
            found = [Problem((), "a number is too large")]
        except Invalid as error:
            found = [p for p in error.problems if not p.wrong_kind and not any(_overlap(p.path, k) for k in known)]
            found = found if found or known else error.problems
        except Exception:
            if not known:
                raise
            return value  # The user's validator tripped over what is already reported.
        problems += [Problem((*path, *problem.path), problem.text) for problem in found]
        return value


class Invalid(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems


def _overlap(one: Any, other: Any) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))


def shape_of(hint: Any, names: Mapping[str, Any]) -> Shape:
    """`names` holds the local names that forward references inside the hint may use."""
    if found := plain_shape(hint):
        return found
    from .models import model_shape

    return model_shape(hint, names)


def plain_shape(hint: Any) -> Shape | None:
    if hint is Any or hint is object:
        return Shape({})
    schema: JSON
    hint = str if hint is LiteralString else hint
    if isinstance(hint, type) and hint in SCALARS:
        # JSON has one kind of number: 2.0 is a valid integer, and 2 a valid float.
        return Shape({"type": SCALARS[hint]}, hint if hint in (int, float) else None)
    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin is Literal and all(type(value) is str for value in args):
        return Shape({"type": "string", "enum": list(args)})
    if origin is Annotated and all(isinstance(note, str) for note in args[1:]) and (inner := plain_shape(args[0])):
        return Shape(inner.schema | {"description": args[-1]}, inner.convert)
    if origin is list and (inner := plain_shape(args[0] if args else Any)):
        schema, each = {"type": "array"} | ({"items": inner.schema} if inner.schema else {}), inner.convert
        return Shape(schema, each and (lambda values: [each(value) for value in values]))
    if origin is dict and (not args or args[0] is str) and (inner := plain_shape(args[-1] if args else Any)):
        schema, item = {"type": "object", "additionalProperties": inner.schema or True}, inner.convert
        return Shape(schema, item and (lambda values: {key: item(value) for key, value in values.items()}))
    if origin in (Union, UnionType) and len(args) == 2 and NoneType in args:
        inner = plain_shape(args[args[0] is NoneType])
        return inner and or_null(inner)
    return None


def unaliased(hint: Any) -> Any:
    """What `type Name = ...` stands for. Any other hint, or one that names what does not exist, stays."""
    try:
        return hint.__value__ if type(getattr(hint, "__origin__", hint)).__name__ == "TypeAliasType" else hint
    except NameError:
        return hint


def note_in(hint: Any) -> str | None:
    """The description that `Annotated` gives a parameter or field, as text or as `Doc`."""
    if type(hint := unaliased(hint)) is type:
        return None
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        notes = (getattr(note, "documentation", note) for note in reversed(args[1:]))
        return next((note for note in notes if isinstance(note, str)), note_in(args[0]))
    is_optional = origin in (Union, UnionType) and len(args) == 2 and NoneType in args
    if is_optional or getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        return note_in(args[args[0] is NoneType])
    return None


def or_null(shape: Shape) -> Shape:
    convert = shape.convert
    schema = merge_union({"anyOf": [shape.schema, {"type": "null"}]}) if shape.schema else {}
    return Shape(schema, convert and (lambda v: None if v is None else convert(v)), shape.defs, shape.is_model)


def merge_union(schema: JSON) -> JSON:
    """Says a union in fewer tokens where that is possible: a list of types."""
    members = schema.get("anyOf")
    if not members or "type" in schema or not all(isinstance(member, dict) for member in members):
        return schema
    rest = without(schema, "anyOf")
    if len(members) == 2 and members[1] == {"type": "null"} and "description" in members[0]:
        members = [dict(members[0]), members[1]]
        rest = {"description": members[0].pop("description")} | rest
    if all(member.keys() == {"type"} for member in members):
        return {"type": list(dict.fromkeys(name for member in members for name in types_of(member)))} | rest
    return {"anyOf": members} | rest


def lean(schema: JSON, defs: JSON) -> JSON:
    """The schema with its definitions. One that is used once is inlined, unless a description would be lost."""
    uses = Counter(node.get("$ref") for node in nodes(schema | {"$defs": defs}))
    kept: JSON = {}

    def inline(node: JSON) -> JSON:
        if "$ref" not in node:
            return node
        name = node["$ref"].removeprefix(DEFS)
        if uses[node["$ref"]] == 1 and not ("description" in node and "description" in defs[name]):
            return rewrite(defs[name], inline) | without(node, "$ref")  # type: ignore[no-any-return]
        if name not in kept:
            kept[name] = {}
            kept[name] = rewrite(defs[name], inline)
        return node

    out: JSON = rewrite(schema, inline)
    return out | {"$defs": kept} if kept else out


def shown_and_checked(schema: JSON) -> tuple[JSON, JSON]:
    """A schema that pydantic had a part in, as the model sees it and as it is checked before pydantic runs."""

    def checked(node: JSON) -> JSON:
        node.pop("pattern", None)  # Pydantic applies it, in its own dialect and with its flags.
        if node.get("format") in ("date", "date-time"):
            node["pattern"] = DATE  # Pydantic would read "2024" as seconds since 1970.
        return node

    shown = rewrite(schema, lambda node: without(node, OWN_CHECK))
    return shown, rewrite(schema, checked)


def jsonable(value: Any) -> Any:
    """A copy made of JSON's types, with sets in an order that no hash seed changes. Raises `ValueError` if none."""
    if value is None or type(value) in SCALARS:
        if type(value) is float and not math.isfinite(value):
            raise ValueError(f"JSON has no {value}")
        return value
    if isinstance(value, Mapping):
        return {key if type(key) is str else str(jsonable(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=encode)
    from .models import dumped

    return jsonable(dumped(value))
