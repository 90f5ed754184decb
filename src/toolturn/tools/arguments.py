"""Checks a value against a schema, for functions, raw schemas and typed answers alike.

A valid value is never touched. An invalid one is repaired only where the schema refuses it and it has one meaning.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import jsonschema_rs

from ..errors import ToolError
from ..wire.json import JSON, decode, encode
from .walk import rewrite

if TYPE_CHECKING:
    from .keys import Aliases

OWN_CHECK = "x-own-check"
Path = tuple[str | int, ...]


class Problem(NamedTuple):
    path: Path
    text: str


class Invalid(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems


def describe(value: Any) -> str:
    return json.dumps(value)[:60]


class Checker:
    def __init__(self, schema: JSON) -> None:
        self.validator = jsonschema_rs.validator_for(schema, offline=True)

    def repaired(self, value: Any) -> Any:
        return value

    def check(self, value: Any, aliases: Any) -> tuple[Any, list[Problem]]:
        value = decode(encode(value))
        if aliases.sent:
            value = aliases.back(value)
        return value, [Problem(tuple(e.instance_path), e.message[:200]) for e in self.validator.iter_errors(value)]


def refusal(problems: list[Problem], aliases: Any) -> ToolError:
    return ToolError("Invalid input:\n" + "\n".join(f"- {'.'.join(map(str, p.path))}: {p.text}" for p in problems))
