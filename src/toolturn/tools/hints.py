"""A type hint as a JSON Schema, with the function that turns a value valid under it into the Python type.

Hints made of JSON's own types are read here, because importing pydantic would cost a short process a third of its
time. All others go to `models`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ..wire.json import JSON

Convert = Callable[[Any], Any] | None

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


@dataclass(slots=True)
class Shape:
    schema: JSON
    convert: Convert = None
    defs: JSON = field(default_factory=dict)
    is_model: bool = False
    """`convert` is pydantic's: it has checks of its own, and takes any value."""


def shape_of(hint: Any, names: Callable[[], dict[str, Any]] = dict) -> Shape:
    """`names` gives the local names that forward references inside the hint may use."""
    if found := _plain(hint):
        return found
    from .models import model_shape

    return model_shape(hint, names)


def _plain(hint: Any) -> Shape | None:
    if hint is Any or hint is object:
        return Shape({})
    if isinstance(hint, type) and hint in JSON_TYPES:
        # JSON has one kind of number: 2.0 is a valid integer, and 2 a valid float.
        return Shape({"type": JSON_TYPES[hint]}, hint if hint in (int, float) else None)
    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin is Literal and all(type(value) is str for value in args):
        return Shape({"type": "string", "enum": list(args)})
    if origin is Annotated and all(isinstance(note, str) for note in args[1:]) and (inner := _plain(args[0])):
        return Shape(inner.schema | {"description": args[-1]}, inner.convert)
    if origin is list and (inner := _plain(args[0] if args else Any)):
        item = inner.convert
        schema = {"type": "array", "items": inner.schema} if inner.schema else {"type": "array"}
        return Shape(schema, item and (lambda values: [item(value) for value in values]))
    if origin is dict and (not args or args[0] is str) and (inner := _plain(args[-1] if args else Any)):
        item = inner.convert
        schema = {"type": "object", "additionalProperties": inner.schema or True}
        return Shape(schema, item and (lambda values: {key: item(value) for key, value in values.items()}))
    if origin in (Union, UnionType) and len(args) == 2 and NoneType in args:
        inner = _plain(args[args[0] is NoneType])
        return inner and or_null(inner)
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
    rest = {key: value for key, value in schema.items() if key != "anyOf"}
    if len(members) == 2 and members[1] == {"type": "null"} and "description" in members[0]:
        members = [dict(members[0]), members[1]]
        rest = {"description": members[0].pop("description")} | rest
    if all(member.keys() == {"type"} and isinstance(member["type"], str) for member in members):
        return {"type": list(dict.fromkeys(member["type"] for member in members))} | rest
    return {"anyOf": members} | rest
