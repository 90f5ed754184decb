"""A tool that came as JSON."""

from typing import Any

from ..wire.json import JSON, plain
from .arguments import Checker, refusal
from .signature import is_context, parameters_of


class RawTool:
    is_method = False
    extra = None

    def __init__(self, definition: Any, handler: Any) -> None:
        self._given = given = plain(definition)
        self.builtin = given.get("type") not in (None, "custom", "function")
        self.toolset = self.builtin and "name" not in given
        self.name = given["type"].split("_toolset")[0] if self.toolset else given["name"]
        self.description = given.get("description")
        self.schema = self.legal_schema = given.get("input_schema") or given.get("inputSchema") or {"type": "object"}
        self.options: dict[str, Any] = {"exclusive": True} if self.builtin else {}
        self.checker = Checker(self.schema)
        self.takes_context = any(is_context(p.annotation, handler) for p in parameters_of(handler, self.name)[1:2])

    def builtin_definition(self, options: Any) -> JSON:
        return dict(self._given)

    def validate(self, input: Any, aliases: Any) -> Any:
        value, problems = self.checker.check(input, aliases)
        if problems:
            raise refusal(problems, aliases)
        return value

    def invoke(self, handler: Any, arguments: Any, ctx: Any) -> Any:
        return handler(arguments, ctx) if self.takes_context else handler(arguments)
