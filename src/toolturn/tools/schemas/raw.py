"""A tool that came as JSON, in Anthropic's, OpenAI's or MCP's form. The caller's dict is copied and never changed."""

import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from ...errors import DefinitionError
from ...wire.json import JSON, decode, encode, nests_deeper, without
from ...wire.schemas import MAX_DEPTH
from ..arguments import Checker
from ..arguments.phrases import compact, cut, describe
from ..arguments.repair import Problem
from ..context import Context
from ..signatures.functions import Function
from ..signatures.hints import jsonable
from .drafts import read
from .root import object_root

MAX_BYTES = 4 * 1024 * 1024  # What the API takes for all tools together.
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters")
_OPTIONS = ("strict", "input_examples", "allowed_callers", "eager_input_streaming", "cache_control")


class Input(dict[str, Any]):
    """Holds just what the model sent, since a server may treat an absent key and its default differently.

    Reading an absent key gives the schema's default, so an approval predicate sees what will apply.
    """

    defaults: JSON

    def __missing__(self, key: str) -> Any:
        return jsonable(self.defaults[key])

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key in self.defaults else default


class RawTool:
    is_method = False

    def __init__(self, definition: Mapping[str, Any], handler: Any, name: str | None) -> None:
        given = _copy(definition)
        if isinstance(given.get("function"), dict):
            given = given["function"]
        key = next((key for key in _SCHEMA_KEYS if given.get(key) is not None), None)
        kind = given.get("type") or "custom"
        is_builtin = key is None and isinstance(kind, str) and re.fullmatch(r"\w+_\d{8}", kind)
        self.builtin = without(given, *_OPTIONS) if is_builtin else None
        self.toolset = bool(is_builtin) and "_toolset_" in kind and "name" not in given
        self.name = kind.split("_toolset_")[0] if self.toolset else given.get("name") or name
        if not isinstance(self.name, str) or (kind not in ("custom", "function") and not is_builtin):
            raise DefinitionError(
                f"{cut(compact(given), 80)} is not a tool definition; expected {{name, description, input_schema}}"
            )
        self.description = given.get("description")
        self.schema = given[key] if key else {"type": "object", "properties": {}}
        self.extra = {"defer_loading": True} if given.get("defer_loading") is True else {}
        self.options = {key: given[key] for key in _OPTIONS if given.get(key) is not None}
        if is_builtin:
            self.options["exclusive"] = True  # They all act on one shell, file tree or screen.
        elif key is None and (
            near := [k for k in given if "schema" in k.lower() and "output" not in k.lower() and given[k]]
        ):
            raise DefinitionError(f"Tool {self.name!r}: {near[0]!r} is not where a schema goes; call it input_schema")
        if not isinstance(self.description, str | None) or not isinstance(self.schema, dict | bool):
            raise DefinitionError(
                f"Tool {self.name!r}: description must be a string, and {key or 'input_schema'} a dict"
            )
        self.takes_context = self._takes_context(Function(handler))
        self._defaults: JSON = {}

    def checker(self, strict: bool) -> Checker:
        # Strict mode enforces formats, so those that it lacks are enforced here. Otherwise a format is only a hint.
        try:
            schema, original = read(self.schema, formats=strict)
            shown = object_root(schema)
        except RecursionError:
            raise DefinitionError("its references nest too deeply; flatten the schema") from None
        properties = shown.get("properties", {}).items()
        self._defaults = {key: p["default"] for key, p in properties if isinstance(p, dict) and "default" in p}
        return Checker(schema, shown, original, formats=strict)

    def validate(self, input: Any, checker: Checker) -> dict[str, Any]:
        value, problems = checker.check(input)
        if not isinstance(value, dict):
            problems = [Problem((), f"expected an object, got {describe(value)}")]
        if problems:
            raise checker.refusal(problems)
        if self._defaults and not value.keys() >= self._defaults.keys():
            value = Input(value)
            value.defaults = self._defaults
        return value  # type: ignore[no-any-return]

    def invoke(self, handler: Any, arguments: dict[str, Any], ctx: Context[Any] | None) -> Any:
        arguments = dict(arguments)  # A plain dict, whatever the handler does with it.
        if self._context is None:
            return handler(arguments)
        return handler(arguments, **{self._context: ctx}) if self._context else handler(arguments, ctx)

    def _takes_context(self, handler: Function) -> bool:
        parameters = [p for p in handler.parameters if p.kind is not Parameter.VAR_KEYWORD]
        self._context: str | None = None
        rest = parameters[1:]
        if rest and _is_context(handler, rest[0]):
            second = rest.pop(0)
            self._context = second.name if second.kind is Parameter.KEYWORD_ONLY else ""
        unfilled = [p for p in rest if p.default is Parameter.empty and p.kind is not Parameter.VAR_POSITIONAL]
        if not parameters or parameters[0].kind is Parameter.KEYWORD_ONLY or unfilled or handler.is_generator:
            raise DefinitionError(
                f"Tool {self.name!r}: a handler takes the input as one dict and returns the result; "
                "write handler(input) or handler(input, ctx: Context)"
            )
        return self._context is not None


def _is_context(handler: Function, parameter: Parameter) -> bool:
    try:
        return handler.hint(parameter.annotation) is Context
    except DefinitionError:  # Only a Context's annotation matters here.
        return False


def _copy(definition: Any) -> JSON:
    if hasattr(definition, "model_dump"):  # As the MCP package and the SDKs give them.
        definition = definition.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if not isinstance(definition, Mapping):
        raise DefinitionError(f"A tool definition is a dict, not a {type(definition).__name__}")
    label = f"Tool {definition.get('name', '(unnamed)')!r}"
    try:
        data = encode(jsonable(definition))
        if len(data) > MAX_BYTES:
            raise DefinitionError(f"{label}: the definition is over the API's 4 MiB; shorten it")
        given: JSON = decode(data)
        if nests_deeper(given, 2 * MAX_DEPTH):
            raise RecursionError
    except RecursionError:
        raise DefinitionError(f"{label}: the definition nests deeper than {2 * MAX_DEPTH} levels; use $ref") from None
    except DefinitionError:
        raise
    except ValueError as error:
        raise DefinitionError(f"{label}: the definition is not JSON ({error}); use dicts, lists and scalars") from None
    return given
