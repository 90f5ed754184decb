"""The type hints that need pydantic: its schemas made lean and exact, and its errors as problems."""

import dataclasses
import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, to_jsonable_python

from ...errors import DefinitionError
from ...wire.json import JSON, encode
from ...wire.schemas import DEFS, rewrite
from ..arguments.phrases import compact, cut, describe, with_notes
from ..arguments.repair import MAX_PROBLEMS, OWN_CHECK, Problem
from . import docstrings
from .hints import Invalid, Shape, jsonable, merge_union, note_in

_SHAPE_ERRORS = ("_type", "missing", "literal_error", "enum", "extra_forbidden")
_NUMBER = {"Ge": "minimum", "Gt": "exclusiveMinimum", "Le": "maximum", "Lt": "exclusiveMaximum"}
_BOUNDS: dict[type, dict[str, str]] = {
    int: _NUMBER,
    float: _NUMBER,
    str: {"MinLen": "minLength", "MaxLen": "maxLength"},
}
_NO_FIELD = FieldInfo()
_lock = threading.RLock()


def model_shape(hint: Any, names: Mapping[str, Any]) -> Shape:
    try:
        try:
            # `A | B` equals `B | A`, and `Literal[1]` equals `Literal[True]`; their spellings differ.
            return _remembered(hint, repr(hint))
        except (TypeError, NameError, PydanticUserError):  # Not hashable, or not complete without the names.
            return _shape(hint, names)
    except Exception as error:  # A class's own schema hooks may raise anything.
        if "regex parse error" in str(error):
            reason = str(error).rpartition("error: ")[2]
            raise DefinitionError(f"pydantic refuses its pattern ({reason}); give it as re.compile(...)") from error
        reason = str(error).split("\n")[0].split(". Set `arbitrary")[0]
        raise DefinitionError(
            f"{hint.__name__ if isinstance(hint, type) else hint} cannot be given as JSON ({reason}). "
            "Use JSON types, a dataclass or a pydantic model, and pass live objects through a Context parameter"
        ) from error


@contextmanager
def _any_typed_dict() -> Iterator[None]:
    """On Python 3.11 pydantic refuses `typing.TypedDict`, which only lacks the bases to inherit its settings from."""
    generator = vars(sys.modules["pydantic._internal._generate_schema"])
    decorators = vars(sys.modules["pydantic._internal._decorators"])
    with _lock:
        supported, bases = generator.get("_SUPPORTS_TYPEDDICT"), decorators["get_bases"]
        generator["_SUPPORTS_TYPEDDICT"] = True
        decorators["get_bases"] = lambda cls: getattr(cls, "__orig_bases__", ()) if is_typeddict(cls) else bases(cls)
        try:
            yield
        finally:
            generator["_SUPPORTS_TYPEDDICT"], decorators["get_bases"] = supported, bases


def split_field(hint: Any, default: Any) -> tuple[Any, JSON, FieldInfo]:
    """A parameter that uses `Annotated` or `Field`, as a hint, the keywords that need no pydantic, and the rest."""
    if get_origin(hint) is Annotated:
        inner, *notes = get_args(hint)
        hint = Annotated[inner, *[Field(description=note) if isinstance(note, str) else note for note in notes]]
    try:
        given = default is not Parameter.empty
        info = FieldInfo.from_annotated_attribute(hint, default) if given else FieldInfo.from_annotation(hint)
    except TypeError as error:
        raise DefinitionError(f"its Field is not valid ({error}); correct it") from error
    if info.default_factory_takes_validated_data:
        raise DefinitionError("a default_factory gets no other arguments here; default to None and compute it inside")
    checks = list(info.metadata)
    bounds = _bounds(info.annotation, checks)
    if bounds:
        checks = []
    if info.discriminator or info.json_schema_extra:
        extra = info.json_schema_extra
        extra = extra if callable(extra) else jsonable(extra)
        checks.append(Field(discriminator=info.discriminator, json_schema_extra=extra))
    keywords = {"description": info.description, "examples": jsonable(info.examples)}
    hint = Annotated[info.annotation, *checks] if checks else info.annotation
    return hint, bounds | {key: value for key, value in keywords.items() if value}, info


def _bounds(hint: Any, checks: list[Any]) -> JSON:
    """The keywords for these checks, if all are bounds on a JSON type, which the schema enforces by itself."""
    known = _BOUNDS.get(hint, {}) if isinstance(hint, type) else {}
    if not all(type(check).__module__ == "annotated_types" and type(check).__name__ in known for check in checks):
        return {}
    found = {known[type(check).__name__]: dataclasses.astuple(check)[0] for check in checks}
    return found if all(type(limit) in (int, float) and math.isfinite(limit) for limit in found.values()) else {}


@functools.lru_cache(1024)
def _remembered(hint: Any, spelling: str) -> Shape:
    return _shape(hint, {})


def _shape(hint: Any, names: Mapping[str, Any]) -> Shape:
    with _any_typed_dict() if sys.version_info < (3, 12) else nullcontext():
        adapter = TypeAdapter(hint)
        if not adapter.pydantic_complete:
            adapter.rebuild(_types_namespace=dict(names))
    schema = rewrite(adapter.json_schema(schema_generator=_Generator), _tidy)
    defs = schema.pop("$defs", {})
    if isinstance(hint, type) and schema.keys() & {"properties", "enum"}:  # A reference, for parameters to share.
        name = re.sub(r"[^a-zA-Z0-9_]", "_", hint.__name__)
        if name not in defs:
            schema, defs[name] = {"$ref": DEFS + name}, schema
    return Shape(schema, functools.partial(_convert, adapter.validator.validate_json), defs, is_model=True)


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
        try:
            return jsonable(dft)
        except ValueError as error:
            raise PydanticSerializationError(str(error)) from None  # The default is then left out.

    def model_schema(self, schema: Any) -> JSON:
        return _class_schema(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> JSON:
        return _class_schema(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: Any) -> JSON:
        return _class_schema(super().typed_dict_schema(schema), schema)

    def enum_schema(self, schema: Any) -> JSON:
        # A number says nothing without its name.
        names = [f"{compact(m.value)} for {m.name}" for m in schema["members"] if isinstance(m.value, int | float)]
        return with_notes(super().enum_schema(schema), names)

    def named_tuple_schema(self, schema: Any) -> JSON:
        out = super().named_tuple_schema(schema)
        for name, item in zip(schema["cls"]._fields, out.get("prefixItems", ()), strict=False):
            item.setdefault("description", name)  # Else nothing says that latitude comes first.
        return out

    def dataclass_args_schema(self, schema: Any) -> JSON:
        # Pydantic would show a field with init=False, then ignore its value.
        return super().dataclass_args_schema(schema | {"fields": [f for f in schema["fields"] if f.get("init", True)]})

    def is_subclass_schema(self, schema: Any) -> JSON:
        return self.handle_invalid_for_json_schema(schema, "a class")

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
    infos: dict[str, FieldInfo] = getattr(cls, "__pydantic_fields__", {})
    hints = {name: info.rebuild_annotation() for name, info in infos.items()}
    with suppress(NameError, TypeError):  # It names a type that is local to a function.
        hints = hints or get_type_hints(cls, include_extras=True)
    for name in hints | fields:
        info = infos.get(name, _NO_FIELD)
        inner = out["properties"].get(info.alias or name, {})
        if text := note_in(hints.get(name)) or fields.get(name):
            inner.setdefault("description", text)
        # Pydantic has listed any set in these in the order of its hashes.
        if isinstance(info.json_schema_extra, dict):
            inner.update(jsonable(info.json_schema_extra))
        if info.examples:
            inner["examples"] = jsonable(info.examples)
    return out


def _dataclass_doc(cls: Any) -> str | None:
    doc = cls.__doc__ if dataclasses.is_dataclass(cls) else None
    return None if not doc or doc.startswith(f"{cls.__name__}(") else doc  # The latter is made up by @dataclass.


def dumped(value: Any) -> Any:
    """One step from an object toward JSON, which leaves the sets inside it for the caller to order."""
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Iterator):
        raise ValueError("reading an iterator would use it up")
    if hasattr(value, "get_secret_value"):
        raise ValueError("the model would take a secret's mask for its value")
    return to_jsonable_python(value)


def _convert(validate: Callable[[bytes], Any], value: Any) -> Any:
    try:
        result = validate(encode(value))  # As JSON, so that a strict model takes a date as a string.
        # For an Iterable, pydantic would check each item only as the tool reaches it, and give it only once.
        return list(result) if type(result).__name__ == "ValidatorIterator" else result
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False, include_context=False)
        problems = [_problem(item, value) for item in errors[: 50 * MAX_PROBLEMS]]
        raise Invalid(problems) from None


def _problem(error: Any, value: Any) -> Problem:
    missing = error["loc"][-1:] if error["type"].startswith("missing") else ()
    steps = error["loc"][: -1 if missing else None]
    path = []
    for step in steps:  # A step that leads nowhere in the value names a member of a union.
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
            path.append(step)
            value = value[step]
    other_member = len(path) < len(steps) and error["type"].endswith(_SHAPE_ERRORS)
    text = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    text = "required, but missing" if missing else f"{cut(text, 400)}, got {describe(value)}"
    return Problem((*path, *missing), text, other_member)
