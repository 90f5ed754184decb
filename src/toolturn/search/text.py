"""What is searched in a tool, and how identifiers come apart into words."""

import re
from typing import Any

from ..tools.tool import Tool
from ..wire.schemas import nodes

_HUMP = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def spaced(text: str) -> str:
    """`list_files` and `listFiles` as two words."""
    return _HUMP.sub(" ", text).replace("_", " ")


def summary(tool: Tool[..., Any]) -> str:
    """The name, the description and the parameters' names."""
    names = [name for schema in nodes(tool.definition.get("input_schema", {})) for name in schema.get("properties", ())]
    return f"{tool.source_name}. {tool.definition.get('description', '')}. {' '.join(names)}"


def full_text(tool: Tool[..., Any]) -> str:
    """The summary, and the parameters' descriptions and choices."""
    schemas = nodes(tool.definition.get("input_schema", {}))
    parts = [part for each in schemas for part in (each.get("description"), each.get("const"), *each.get("enum", ()))]
    return " ".join([summary(tool), *(part for part in parts if isinstance(part, str))])
