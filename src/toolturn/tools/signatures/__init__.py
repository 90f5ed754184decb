"""A function's signature as a schema, and validated input as a call to it.

The model can set exactly the parameters that the schema shows: never a `Context`, `self` or what a partial bound.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any, get_origin

from ...errors import DefinitionError
from ...wire.json import JSON
from ...wire.schemas import DEFS, rewrite, types_of
from ..arguments import Checker
from ..context import Context
from . import docstrings
from .functions import Function
from .hints import Shape, jsonable, lean, note_in, or_null, plain_shape, shape_of, shown_and_checked


class Signature:
    toolset = False
    builtin = None

    def __init__(self, callable: Any, name: str | None) -> None:
        function = Function(callable)
        self.name, self.is_method = function.name, function.is_method
        self.extra: JSON = {}
        label = f"Tool {name or self.name!r}"
        if isinstance(callable, type):
            raise DefinitionError(f"{label} is a class; pass an instance, or a function that takes it")
        if function.is_generator:
            raise DefinitionError(f"{label} is a generator; return its result, and report steps with Context.progress")
        parsed = [docstrings.parse(text, of_class=False) for text in dict.fromkeys(function.docstrings)]
        self.description = parsed[0][0]
        described = {key: text for _, texts in reversed(parsed) for key, text in texts.items()}
        self._contexts: list[str] = []
        self._positional = function.positional()
        self._defaults: dict[str, Callable[[], Any]] = {}
        self._renamed: dict[str, str] = {}
        self._shapes: dict[str, Shape] = {}
        self._properties: JSON = {}
        self._defs: JSON = {}
        for parameter in function.parameters:
            try:
                self._add(parameter, function, described.get(parameter.name))
            except DefinitionError as error:
                raise DefinitionError(f"{label}, parameter {parameter.name!r}: {error}") from error.__cause__
        self.takes_context = bool(self._contexts)
        self.schema, self._checked = self._schemas()

    def checker(self, strict: bool) -> Checker:
        return Checker(self._checked, self.schema)

    def validate(self, input: Any, checker: Checker) -> dict[str, Any]:
        arguments: dict[str, Any]
        arguments, problems = checker.check(input)
        if problems and not isinstance(arguments, dict):
            raise checker.refusal(problems)
        for key, shape in self._shapes.items():
            if key in arguments:
                arguments[key] = shape.converted(arguments[key], problems, key)
        if problems:
            raise checker.refusal(problems)
        for key, default in self._defaults.items():
            if key not in arguments:
                arguments[key] = default()
        return {self._renamed.get(key, key): value for key, value in arguments.items()} if self._renamed else arguments

    def invoke(self, function: Any, arguments: dict[str, Any], ctx: Context[Any] | None) -> Any:
        keywords = arguments | dict.fromkeys(self._contexts, ctx)
        return function(*[keywords.pop(name) for name in self._positional], **keywords)

    def _add(self, parameter: Parameter, function: Function, description: str | None) -> None:
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise DefinitionError(
                "*args and **kwargs have no schema; name each parameter, or take a list or a dict "
                "(a decorator needs functools.wraps)"
            )
        key, default, hint = parameter.name, parameter.default, function.hint(parameter.annotation)
        if hint is Context:
            self._contexts.append(key)
            return
        keywords: JSON = {}
        note, info = note_in(hint), None
        if _uses_field(hint, default):
            from .models import split_field

            hint, keywords, info = split_field(hint, default)
            default = Parameter.empty if info.is_required() or info.default_factory else info.default
            if info.alias:
                key, self._renamed[info.alias] = info.alias, key
            if info.default_factory:
                self._defaults[key] = info.default_factory  # type: ignore[assignment]
        if key in self._properties:
            raise DefinitionError(f"another parameter is also called {key!r}; change the alias")
        shape = shape_of(hint, function.names)
        if default is None and not _takes_null(shape.schema):  # As in `limit: int = None`.
            shape = or_null(shape)
        schema = self._adopt(shape) | keywords
        if description := note or description:
            schema.setdefault("description", description)
        if default is not Parameter.empty:
            self._defaults[key] = _fresh(default)
            if default is not None:
                with suppress(ValueError):  # A sentinel, say: the model need not see it.
                    schema["default"] = jsonable(default)
        if info and info.validate_default and (convert := shape.convert) and (make := self._defaults.get(key)):
            self._defaults[key] = lambda: convert(jsonable(make()))
        self._properties[key] = schema
        if shape.convert:
            self._shapes[key] = shape

    def _adopt(self, shape: Shape) -> JSON:
        """The shape's schema, its definitions now ours. Two classes may have one name."""
        schema, defs = shape.schema, shape.defs
        if any(self._defs.get(name, value) != value for name, value in defs.items()):
            prefix = f"{len(self._properties)}."

            def move(node: JSON) -> JSON:
                return node | {"$ref": node["$ref"].replace(DEFS, DEFS + prefix)} if "$ref" in node else node

            schema, defs = rewrite(schema, move), {prefix + name: rewrite(d, move) for name, d in defs.items()}
        self._defs |= defs
        return schema

    def _schemas(self) -> tuple[JSON, JSON]:
        schema: JSON = {"type": "object", "properties": self._properties}
        if required := [key for key in self._properties if key not in self._defaults]:
            schema["required"] = required
        schema["additionalProperties"] = False
        if any(shape.is_model for shape in self._shapes.values()):
            return shown_and_checked(lean(schema, self._defs))
        return schema, schema


def _uses_field(hint: Any, default: Any) -> bool:
    if get_origin(hint) is Annotated and not plain_shape(hint):
        return True
    fields = sys.modules.get("pydantic.fields")  # No `Field` can exist before that is imported.
    return fields is not None and isinstance(default, fields.FieldInfo)


def _takes_null(schema: JSON) -> bool:
    return (
        "null" in types_of(schema) or None in schema.get("enum", ()) or any(map(_takes_null, schema.get("anyOf", ())))
    )


def _fresh(default: Any) -> Callable[[], Any]:
    """Data is copied for each call, so that none sees what another did to it. A sentinel keeps its identity."""
    is_data = isinstance(default, MutableSequence | MutableMapping | MutableSet | tuple)
    if is_data or dataclasses.is_dataclass(default) or hasattr(default, "model_dump"):
        return lambda: copy.deepcopy(default)
    return lambda: default
