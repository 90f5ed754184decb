"""A tool's options, and the values that each takes."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ..errors import DefinitionError
from ..wire.json import JSON


class Options(TypedDict, total=False):
    name: str | None
    description: str | None
    read_only: bool
    idempotent: bool
    approval: bool | Callable[[dict[str, Any]], Any]
    exclusive: bool
    timeout: float | None
    strict: bool
    background: bool
    defer: bool
    input_examples: list[JSON] | None
    allowed_callers: list[str] | None
    eager_input_streaming: bool | None
    cache_control: JSON | None


FLAGS = ("read_only", "idempotent", "approval", "exclusive", "strict", "background", "defer")
SENT = ("allowed_callers", "eager_input_streaming", "cache_control")


def _list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(FLAGS, (lambda v: isinstance(v, bool), "True or False")),
    "approval": (lambda v: isinstance(v, bool) or callable(v), "True, False or a function of the input"),
    "name": (lambda v: v is None or (isinstance(v, str) and v != ""), "a non-empty string"),
    "description": (lambda v: v is None or isinstance(v, str), "a string"),
    "timeout": (lambda v: v is None or (type(v) in (int, float) and v > 0), "a positive number of seconds"),
    "input_examples": (lambda v: v is None or _list_of(dict, v), "a list of inputs, each a dict"),
    "allowed_callers": (lambda v: v is None or _list_of(str, v), 'a list such as ["direct"]'),
    "eager_input_streaming": (lambda v: v is None or isinstance(v, bool), "True or False"),
    "cache_control": (lambda v: v is None or (isinstance(v, dict) and "type" in v), '{"type": "ephemeral"}'),
}


def check_options(name: str, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key not in _RULES:
            raise TypeError(f"Tool {name!r}: unknown option {key!r}; the options are {', '.join(_RULES)}")
        holds, expected = _RULES[key]
        if not holds(value):
            raise DefinitionError(f"Tool {name!r}: {key} must be {expected}, not {value!r}")
