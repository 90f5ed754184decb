"""Sees through partials, decorators, methods and callable objects to the function that was written."""

import functools
import inspect
import re
import sys
import typing
from inspect import Parameter
from types import FrameType, FunctionType, MethodType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ...errors import DefinitionError
from ..context import Context
from .hints import plain_shape, unaliased


def layers(function: Any) -> list[Any]:
    """The callable and all that it wraps, outermost first."""
    found = [function]
    for layer in found:
        if isinstance(layer, functools.partial):
            found.append(layer.func)
        elif isinstance(layer, MethodType):
            found.append(layer.__func__)
        elif type(layer) is FunctionType and not vars(layer):  # The usual case, and far quicker to tell.
            continue
        elif inspect.getattr_static(layer, "__wrapped__", None):
            found.append(layer.__wrapped__)
        elif callable(layer) and isinstance(call := type(layer).__call__, FunctionType):
            found.append(call)
    return found


def is_async(function: Any) -> bool:
    """Whether calling it is known to give a coroutine. A sync wrapper may do anything, so it counts as sync."""
    for layer in layers(function):
        if inspect.iscoroutinefunction(layer) or inspect.iscoroutinefunction(type(layer).__call__):
            return True
        forwards = isinstance(layer, functools.partial | MethodType | staticmethod | classmethod)
        if not forwards and not hasattr(type(layer), "with_options"):  # A Tool only forwards, too.
            return False
    return False


class Function:
    """What a callable says about itself. `parameters` are those that a caller is still to give."""

    def __init__(self, function: Any) -> None:
        if not callable(function) and not isinstance(function, classmethod):
            raise DefinitionError(
                f"A tool needs a function, not a {type(function).__name__}. For a name, write @tool(name=...); "
                "for a JSON definition, use Tool.from_definition(definition, handler)"
            )
        self._layers = found = layers(function)
        self._written = found[-1]
        named = next(layer for layer in found if not isinstance(layer, functools.partial) or hasattr(layer, "__name__"))
        self.name: str = getattr(named, "__name__", type(named).__name__)
        docs = (
            vars(layer).get("__doc__") if isinstance(layer, functools.partial) else layer.__doc__ for layer in found
        )
        self.docstrings = [doc for doc in docs if isinstance(doc, str)] or [_inherited_doc(found)]
        self.is_generator = _yields(function) or (len(found) > 1 and _yields(type(function).__call__))
        try:
            signature = inspect.signature(function.__func__ if isinstance(function, classmethod) else function)
        except (TypeError, ValueError):  # Some built-ins do not say.
            signature = inspect.signature(lambda *args: None)
        bound = {key for layer in found if isinstance(layer, functools.partial) for key in layer.keywords}
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name not in bound]
        scope = getattr(self._written, "__qualname__", "").rpartition(".")[0]
        in_class = (
            scope != "" and not scope.endswith("<locals>") and not isinstance(function, MethodType | staticmethod)
        )
        self.is_method = in_class and bool(parameters) and parameters[0].name in ("self", "cls")
        self.parameters = parameters[self.is_method :]

    def positional(self) -> list[str]:
        """The parameters to pass by position: those that must be, or all if a decorator takes no keywords."""
        wrappers = (layer for layer in self._layers[:-1] if type(layer) is FunctionType)
        last = Parameter.POSITIONAL_OR_KEYWORD if any(map(_needs_positions, wrappers)) else Parameter.POSITIONAL_ONLY
        return [parameter.name for parameter in self.parameters if parameter.kind <= last]

    @functools.cached_property
    def names(self) -> dict[str, Any]:
        """The names around the definition, as far as they still exist, for postponed annotations."""
        names: dict[str, Any] = {param.__name__: param for param in getattr(self._written, "__type_params__", ())}
        qualname = getattr(self._written, "__qualname__", "")
        frame: FrameType | None = sys._getframe() if "." in qualname else None
        while frame:
            if qualname.startswith(frame.f_code.co_qualname + ".") and frame.f_globals is self._globals:
                names = _types_in(frame.f_locals) | names
            frame = frame.f_back
        for layer in self._layers:
            for cls in type(getattr(layer, "__self__", layer)).__mro__[:-1]:
                if f"{cls.__qualname__}.{getattr(self._written, '__name__', '')}" == qualname:
                    names |= _types_in(vars(cls))
        return names

    @property
    def _globals(self) -> dict[str, Any]:
        return getattr(self._written, "__globals__", {})

    def hint(self, annotation: Any) -> Any:
        """The annotation with its strings evaluated. `Context`, in any spelling, comes back as itself."""
        if annotation is Parameter.empty:
            return Any
        if plain_shape(annotation):  # It holds no string to evaluate.
            return annotation
        if _is_context(annotation):
            return Context
        if isinstance(annotation, type):
            return annotation
        try:
            hint = self._evaluate(annotation)
        except Exception as error:  # An annotation is any expression.
            if isinstance(annotation, str) and self._spells_context(annotation):
                return Context
            raise DefinitionError(
                f"its annotation cannot be evaluated ({error}); define or import that name at module level, "
                "above the tool and not under TYPE_CHECKING"
            ) from error
        return Context if _is_context(hint) else hint

    def _evaluate(self, annotation: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        return typing.get_type_hints(holder, self._globals, self.names, include_extras=True)["hint"]

    def _spells_context(self, annotation: str) -> bool:
        """The type of `deps`, and `Context` itself, may exist only for the type checker."""
        head = re.split(r"[\[|]", re.sub(r"[\s'\"]|(\w+\.)?(Optional|Annotated)\[", "", annotation))[0].rstrip("]")
        try:
            return _is_context(self._evaluate(head))
        except Exception:
            return head in ("Context", "toolturn.Context")


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _needs_positions(wrapper: FunctionType) -> bool:
    stars = wrapper.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return stars == inspect.CO_VARARGS or hasattr(wrapper, "dispatch")  # The latter is `singledispatch`.


def _types_in(names: Any) -> dict[str, Any]:
    """Without the methods: one called `list` or `date` would hide the type from those defined after it."""
    return {
        name: value for name, value in names.items() if isinstance(value, type) or not hasattr(type(value), "__get__")
    }


def _inherited_doc(found: list[Any]) -> str:
    return next((inspect.getdoc(layer) for layer in found if isinstance(layer, MethodType)), None) or ""


def _is_context(hint: Any) -> bool:
    hint = unaliased(hint)
    origin = get_origin(hint) or hint
    if origin is Annotated:
        return _is_context(get_args(hint)[0])
    if origin is Union or origin is UnionType:
        return any(map(_is_context, get_args(hint)))
    return isinstance(origin, type) and Context in origin.__mro__
