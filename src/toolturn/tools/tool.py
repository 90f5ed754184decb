"""A tool is a definition that the API accepts, a check of its input, and a function.

Whatever is wrong with a tool is raised when it is made, so a `Tool` that exists can be sent. It never changes.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from ..errors import DefinitionError, ToolError
from ..wire.definitions import check_definition
from ..wire.json import JSON, plain
from .arguments import Checker
from .arguments.aliases import tool_name
from .context import Context
from .options import FLAGS, SENT, Options, check_options
from .signatures import Signature
from .signatures.functions import is_async, layers
from .signatures.hints import jsonable

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_NOTHING: Any = object()


class Tool(Generic[P, R]):
    """A function that the model can call. Make one with `@tool` or `Tool.from_definition`."""

    name: str
    """The name as sent. For a toolset, the `toolset_name` of its calls."""
    definition: JSON
    """What is sent in `tools`."""
    source_name: str
    """The name before it was made legal."""
    source_schema: JSON
    """The schema before any rewriting."""
    read_only: bool
    idempotent: bool
    approval: bool | Callable[[dict[str, Any]], Any]
    exclusive: bool
    timeout: float | None
    strict: bool
    background: bool
    defer: bool
    toolset: bool
    is_async: bool
    takes_context: bool
    _function: Any
    _source: Any
    """A `Signature` or a `RawTool`: what knows the schema, checks the input and passes it to the function."""
    _options: dict[str, Any]
    _checker: Checker

    def __init__(self, function: Callable[P, R], /, **options: Unpack[Options]) -> None:
        # A partial or a decorator over a tool must not shed its approval.
        inner = next((layer._options for layer in layers(function) if isinstance(layer, Tool)), {})
        self._define(function, Signature(function, options.get("name")), inner | {"input_examples": None} | options)

    @staticmethod
    def from_definition(
        definition: Mapping[str, Any], handler: Callable[..., R], **options: Unpack[Options]
    ) -> "Tool[..., R]":
        """A tool from an Anthropic, OpenAI or MCP definition. The handler gets the validated input as one dict."""
        from .schemas.raw import RawTool

        source = RawTool(definition, handler, options.get("name"))
        return Tool.__new__(Tool)._define(handler, source, source.options | options)

    def with_options(self, **options: Unpack[Options]) -> Self:
        """A copy with these options changed."""
        return type(self).__new__(type(self))._define(self._function, self._source, self._options | options)

    def validate(self, input: Any) -> dict[str, Any]:
        """The arguments that `input` stands for, or a `ToolError` that lists its problems."""
        return self._source.validate(input, self._checker)  # type: ignore[no-any-return]

    def invoke(self, arguments: dict[str, Any], ctx: Context[Any] | None = None) -> Any:
        """Call the function with validated arguments. An async one gives its coroutine."""
        return self._source.invoke(self._function, arguments, ctx)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not self._unbound or (instance is None and not isinstance(self._function, classmethod)):
            return self
        bound = copy.copy(self)
        function = self._function.__get__(instance, owner)
        vars(bound).update(_function=function, __wrapped__=function)
        return bound

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("__"):
            raise AttributeError(f"a Tool cannot be changed; use with_options({name}=...) for a changed copy")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def _unbound(self) -> bool:
        return self._source.is_method and not isinstance(self._function, MethodType)

    def _define(self, function: Any, source: Any, options: Mapping[str, Any]) -> Self:
        name = options.get("name") or source.name
        check_options(name, options)
        functools.update_wrapper(self, function, updated=())
        vars(self).update(
            {flag: options.get(flag, False) for flag in FLAGS},
            timeout=options.get("timeout"),
            source_name=name,
            source_schema=source.schema,
            toolset=source.toolset,
            is_async=is_async(function),
            takes_context=source.takes_context,
            _function=function,
            _source=source,
            _options={key: value if callable(value) else copy.deepcopy(value) for key, value in options.items()},
        )
        try:
            vars(self).update(name=self._legal_name(), _checker=source.checker(self.strict))
            vars(self).update(definition=self._make_definition())
        except (DefinitionError, ToolError) as error:  # The latter from a value in the schema, such as a default.
            raise DefinitionError(f"Tool {name!r}: {error}") from None
        return self

    def _legal_name(self) -> str:
        name = self.source_name
        if name == "<lambda>":
            raise DefinitionError('a lambda has no name; give it one with tool(function, name="...")')
        legal = tool_name(name)
        if legal != name and name != self._source.name and isinstance(self._source, Signature):
            raise DefinitionError("a name has 1 to 128 letters, digits, '_' or '-'; choose another")
        return legal

    def _make_definition(self) -> JSON:
        source, options = self._source, self._options
        definition: JSON = {"name": self.name}
        if source.builtin:
            if self.name != source.name or options.get("description"):
                raise DefinitionError("the API fixes the name and description of its own tools; leave them out")
            definition = dict(source.builtin)
        else:
            if description := source.description if options.get("description") is None else options["description"]:
                definition["description"] = description
            definition |= {"input_schema": self._sent_schema(), **source.extra}
        if self.strict:
            definition["strict"] = True
        if options.get("input_examples"):
            definition["input_examples"] = [self._example(*pair) for pair in enumerate(options["input_examples"])]
        definition.update((key, options[key]) for key in SENT if options.get(key) is not None)
        sent: JSON = plain(definition)
        if "input_examples" in sent or "allowed_callers" in sent:  # The rest is legal by construction.
            for problem in check_definition(sent, "definition"):
                raise DefinitionError(f"the API would refuse it ({problem}); change that option")
        return sent

    def _sent_schema(self) -> JSON:
        if not self.strict:
            return self._checker.aliases.schema
        if set(self._options.get("allowed_callers") or ()) - {"direct"}:
            raise DefinitionError("the API cannot call a strict tool from code; drop strict or allowed_callers")
        from .schemas.strict import Inexpressible, strict_schema

        try:
            return strict_schema(self._checker.aliases.schema)
        except Inexpressible as error:
            raise DefinitionError(f"{error}, or drop strict=True (input is validated here either way)") from None

    def _example(self, index: int, example: JSON) -> Any:
        try:
            sent = self._checker.aliases.forth(jsonable(example))
            self.validate(sent)
        except (ToolError, ValueError) as error:
            raise DefinitionError(f"input_examples[{index}] is not a valid input; correct it. {error}") from None
        return sent


Tools = dict[str, Tool[..., Any]]


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = _NOTHING, /, **options: Unpack[Options]) -> Any:
    """Make a `Tool` of a function: its signature gives the schema and its docstring the descriptions."""
    if function is _NOTHING:
        check_options(options.get("name") or "@tool", options)
        return functools.partial(tool, **options)
    if isinstance(function, MethodType) and isinstance(function.__func__, Tool):  # Under @classmethod.
        function = function.__func__.__get__(function.__self__)
    return function.with_options(**options) if isinstance(function, Tool) else Tool(function, **options)


def as_tool(function: Callable[..., Any]) -> Tool[..., Any]:
    """The `Tool` for an entry of `tools=`."""
    made: Tool[..., Any] = function if isinstance(function, Tool) else tool(function)
    if made._unbound:
        raise DefinitionError(f"Tool {made.name!r} is a method; take it from an instance, not from the class")
    return made
