"""The type hints that need pydantic: its schemas made lean and exact, and its errors as problems."""

import dataclasses
import functools
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from ..errors import DefinitionError
from ..wire.json import JSON, encode
from . import docstrings
from .arguments import OWN_CHECK, Invalid, Problem, describe
from .hints import Shape, merge_union
from .walk import rewrite


def model_shape(hint: Any, names: Callable[[], dict[str, Any]]) -> Shape:
    try:
        adapter = _class_adapter(hint) if isinstance(hint, type) else _adapter(hint)
        if not adapter.pydantic_complete:
            adapter.rebuild(_types_namespace=names())
        return _class_shape(adapter) if isinstance(hint, type) else _shape(adapter)
    except Exception as error:  # A class's own schema hooks may raise anything.
        reason = str(error).split("\n")[0].split(". Set `arbitrary")[0]
        raise DefinitionError(
            f"{getattr(hint, '__name__', hint) if isinstance(hint, type) else hint} cannot be given as JSON ({reason}). "
            "Use JSON types, a dataclass or a pydantic model, and pass live objects through a Context parameter"
        ) from error


def _adapter(hint: Any) -> TypeAdapter[Any]:
    if get_origin(hint) is Annotated:
        inner, *notes = get_args(hint)
        hint = Annotated[inner, *[Field(description=note) if isinstance(note, str) else note for note in notes]]
    return TypeAdapter(hint)


def _shape(adapter: TypeAdapter[Any]) -> Shape:
    schema = rewrite(adapter.json_schema(schema_generator=_Generator), _tidy)
    defs = schema.pop("$defs", {})
    return Shape(schema, functools.partial(_convert, adapter.validator.validate_json), defs, is_model=True)


# Only classes are remembered: `A | B` equals `B | A`, so other hints would take the order of whichever came first.
_class_adapter = functools.lru_cache(512)(_adapter)
_class_shape = functools.lru_cache(512)(_shape)


def _tidy(node: JSON) -> JSON:
    for keyword in ("title", "discriminator"):
        node.pop(keyword, None)
    if node.get("default", ...) is None:
        del node["default"]
    if node.get("items") == {}:
        del node["items"]
    return merge_union(node)


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        return jsonable(dft)

    def model_schema(self, schema: Any) -> JSON:
        return _class_schema(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> JSON:
        return _class_schema(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: Any) -> JSON:
        return _class_schema(super().typed_dict_schema(schema), schema)

    def enum_schema(self, schema: Any) -> JSON:
        return super().enum_schema(schema)

    def tagged_union_schema(self, schema: Any) -> JSON:
        # The tags already exclude each other, and strict mode has no oneOf.
        return {"anyOf" if key == "oneOf" else key: v for key, v in super().tagged_union_schema(schema).items()}

    def function_before_schema(self, schema: Any) -> JSON:
        return _own_check(super().function_before_schema(schema), schema)

    def function_wrap_schema(self, schema: Any) -> JSON:
        return _own_check(super().function_wrap_schema(schema), schema)


def _own_check(out: JSON, schema: Any) -> JSON:
    """Marks a field that the user's validator sees first: it may take more than the schema says."""
    module = getattr(schema["function"]["function"], "__module__", None) or ""
    whole_class = schema["schema"]["type"] in ("model", "model-fields", "dataclass", "dataclass-args")
    return out if whole_class or module.startswith("pydantic.") else out | {OWN_CHECK: True}


def _class_schema(out: JSON, schema: Any) -> JSON:
    """Describes fields from the class's docstring, and closes the object so that no key is silently dropped."""
    if "properties" not in out:
        return out
    if schema.get("config", {}).get("extra_fields_behavior") != "ignore":
        out.setdefault("additionalProperties", False)
    cls = schema.get("cls")
    description, fields = docstrings.parse(out.pop("description", None) or _dataclass_doc(cls))
    if description:
        out["description"] = description
    for name, text in fields.items():
        info = cls.model_fields.get(name) if isinstance(cls, type) and issubclass(cls, BaseModel) else None
        if (key := (info and info.alias) or name) in out["properties"] and text:
            out["properties"][key].setdefault("description", text)
    return out


def _dataclass_doc(cls: Any) -> str | None:
    doc = cls.__doc__ if dataclasses.is_dataclass(cls) else None
    return None if not doc or doc.startswith(f"{cls.__name__}(") else doc  # The latter is made up by @dataclass.


def jsonable(value: Any) -> Any:
    """A default as JSON, with sets in an order that no hash seed changes."""
    if isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=encode)
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, dict):
        return to_jsonable_python({key: jsonable(item) for key, item in value.items()})
    if isinstance(value, BaseModel):
        return jsonable(value.model_dump(by_alias=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Enum):
        return jsonable(dataclasses.asdict(value))
    return to_jsonable_python(value)


def _convert(validate: Callable[[bytes], Any], value: Any) -> Any:
    try:
        return validate(encode(value))  # As JSON, so that a strict model takes a date as a string.
    except ValidationError as error:
        raise Invalid([_problem(item, value) for item in error.errors(include_url=False)]) from None


def _problem(error: Any, value: Any) -> Problem:
    path = []
    for step in error["loc"]:  # Steps that lead nowhere in the value name a union's member.
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
            path.append(step)
            value = value[step]
    if error["type"] == "missing":
        return Problem((*path, error["loc"][-1]), "required, but missing")
    text = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return Problem(tuple(path), f"{text}, got {describe(value)}")
