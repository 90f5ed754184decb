"""A function's signature as a schema, and validated input as a call to it.

The model can set exactly the parameters that the schema shows: never a `Context`, `self` or what a partial bound.
"""

import copy
import functools
import inspect
import math
import sys
import typing
from collections import Counter
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter
from types import FrameType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ..errors import DefinitionError
from ..wire.json import JSON
from . import docstrings
from .arguments import OWN_CHECK, Checker, Invalid, Problem, refusal
from .context import Context
from .hints import JSON_TYPES, Convert, Shape, or_null, shape_of
from .keys import Aliases
from .walk import DEFS, rewrite


class Signature:
    toolset = builtin = False
    extra = None

    def __init__(self, function: Any) -> None:
        if not callable(function) and not isinstance(function, classmethod):
            raise DefinitionError(
                f"A tool must be a function, not a {type(function).__name__}. For a name, write @tool(name=...); "
                "for a JSON definition, use Tool.from_definition(definition, handler)"
            )
        inner, bound = _innermost(function)
        self.name: str = _name(function)
        self.description, described = docstrings.parse(_docstring(function, inner))
        self._contexts: list[str] = []
        self._positional: list[str] = []
        self._defaults: dict[str, Callable[[], Any]] = {}
        self._shapes: dict[str, Shape] = {}
        self._required: list[str] = []
        parameters = parameters_of(function, self.name)
        self.is_method = _is_method(function, parameters)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            self._refuse_generator(function, inner)
        for parameter in parameters[self.is_method :]:
            try:
                if parameter.name not in bound:
                    self._add(parameter, inner, described.get(parameter.name))
            except DefinitionError as error:
                raise DefinitionError(f"Tool {self.name!r}, parameter {parameter.name!r}: {error}") from error.__cause__
        self.takes_context = bool(self._contexts)
        self._checked = object_schema(self._shapes, self._required)
        self._converts = [(name, shape) for name, shape in self._shapes.items() if shape.convert]
        has_models = any(shape.is_model for shape in self._shapes.values())
        self.schema = self.legal_schema = rewrite(self._checked, _unmarked) if has_models else self._checked

    def _refuse_generator(self, function: Any, inner: Any) -> None:
        if function is inner:
            raise DefinitionError(
                f"Tool {self.name!r} is a generator; return its result, and report steps with Context.progress"
            )

    def _add(self, parameter: Parameter, inner: Any, description: str | None) -> None:
        name, default = parameter.name, parameter.default
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise DefinitionError(
                "*args and **kwargs have no schema; name each parameter, or take a list or a dict "
                "(a decorator needs functools.wraps)"
            )
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            self._positional.append(name)
        if is_context(parameter.annotation, inner):
            self._contexts.append(name)
            return
        shape = shape_of(_evaluate(parameter.annotation, inner), lambda: _local_names(inner))
        schema = dict(shape.schema)
        if description:
            schema["description"] = description
        if default is Parameter.empty:
            self._required.append(name)
        else:
            self._defaults[name] = lambda: default
        self._shapes[name] = Shape(schema, shape.convert, shape.defs, shape.is_model)

    @functools.cached_property
    def checker(self) -> Checker:
        return Checker(self._checked)

    def validate(self, input: Any, aliases: Aliases) -> dict[str, Any]:
        arguments, problems = self.checker.check(input, aliases)
        for name, shape in self._converts:
            if not problems and name in arguments:
                try:
                    arguments[name] = shape.convert(arguments[name])
                except Invalid as error:
                    problems += [Problem((name, *path), text) for path, text in error.problems]
        if problems:
            raise refusal(problems, aliases)
        for name, default in self._defaults.items():
            if name not in arguments:
                arguments[name] = default()
        return arguments

    def invoke(self, function: Any, arguments: dict[str, Any], ctx: Context[Any] | None) -> Any:
        keywords = arguments | dict.fromkeys(self._contexts, ctx)
        return function(*[keywords.pop(name) for name in self._positional], **keywords)


def object_schema(shapes: dict[str, Shape], required: list[str]) -> JSON:
    schema: JSON = {"type": "object", "properties": {name: shape.schema for name, shape in shapes.items()}}
    if required:
        schema["required"] = required
    schema["additionalProperties"] = False
    if defs := {name: value for shape in shapes.values() for name, value in shape.defs.items()}:
        schema["$defs"] = defs
    return schema


def _unmarked(node: JSON) -> JSON:
    node.pop(OWN_CHECK, None)
    return node


def parameters_of(function: Any, name: str) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _is_method(function: Any, parameters: list[Parameter]) -> bool:
    return bool(parameters) and parameters[0].name in ("self", "cls") and inspect.isfunction(function)


def _innermost(function: Any) -> tuple[Any, set[str]]:
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _name(function: Any) -> str:
    inner = _innermost(function)[0]
    return getattr(inner, "__name__", type(inner).__name__)


def _docstring(function: Any, inner: Any) -> str | None:
    return inner.__doc__


def _local_names(inner: Any) -> dict[str, Any]:
    return {}


def _evaluate(hint: Any, inner: Any) -> Any:
    if hint is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, getattr(inner, "__globals__", {}), include_extras=True)["hint"]


def is_context(hint: Any, inner: Any) -> bool:
    hint = _evaluate(hint, inner)
    return (get_origin(hint) or hint) is Context


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
