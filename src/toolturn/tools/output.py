"""The type of a run's answer: what to ask the API for, and how to read the reply."""

import re
from typing import Any, Generic, TypeVar

from typing_extensions import TypeForm

from ..errors import DefinitionError, ToolError
from ..wire.json import JSON, decode, plain
from ..wire.schemas import resolve
from .arguments import MAX_BYTES, Checker
from .arguments.phrases import compact, cut
from .schemas.strict import Inexpressible, strict_schema
from .signatures.hints import lean, shape_of, shown_and_checked

T = TypeVar("T")

_FENCED = re.compile(r"^```(?:json)?[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_AGAIN = "Answer again, with only the corrected JSON."


class Output(Generic[T]):
    """Exactly one of `format` and `instruction` is set."""

    format: JSON | None = None
    """The value for `output_config.format`."""
    instruction: str | None = None
    """Asks in words for a type that the API could enforce only by narrowing it."""

    def __init__(self, type: TypeForm[T]) -> None:
        if isinstance(type, dict | str):
            raise DefinitionError("output= takes a type, such as a pydantic model, a dataclass or list[str]")
        try:
            self._shape = shape = shape_of(type, {})
        except DefinitionError as error:
            raise DefinitionError(f"output=: {error}") from error.__cause__
        root = shape.schema
        if "$ref" in root:
            root = resolve({"$defs": shape.defs}, root["$ref"])
        self._wrapped = root.get("type") != "object"
        if self._wrapped:
            root = {"type": "object", "properties": {"value": shape.schema}, "required": ["value"]}
            root["additionalProperties"] = False
        shown, checked = shown_and_checked(lean(root, shape.defs))
        self._checker = Checker(checked, {})
        try:
            self.format = plain({"type": "json_schema", "schema": strict_schema(shown)})
        except Inexpressible:
            self.instruction = f"Give your final answer as JSON and nothing else. Its JSON Schema: {compact(shown)}"

    def parse(self, text: str) -> T:
        """The value, or a `ToolError` that tells the model what to correct."""
        value, problems = self._checker.check(_json_in(text))
        if not self._wrapped:
            value = self._shape.converted(value, problems)
        elif isinstance(value, dict) and "value" in value:
            value = self._shape.converted(value["value"], problems, "value")
        if problems:
            raise self._checker.refusal(problems, f"Your answer does not fit its schema. {_AGAIN}")
        return value  # type: ignore[no-any-return]


def _json_in(text: str) -> Any:
    """The text as JSON, or else its only fenced block."""
    if len(text) > MAX_BYTES:
        raise ToolError(f"Your answer is longer than {MAX_BYTES:,} characters. Answer again, more briefly.")
    blocks = _FENCED.findall(text) if text.count("\n```") in (1, 2) else []  # No line of JSON starts with a fence.
    try:
        return decode(blocks[0] if len(blocks) == 1 else text)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"Your answer is not JSON ({cut(str(error), 200)}). {_AGAIN}") from None
