"""Legal stand-ins for the tool names and property keys that the API refuses.

A stand-in depends only on the name and its schema, so it is the same in every process.
"""

import re
from typing import Any

from ...errors import ToolError
from ...wire.definitions import NAME, PROPERTY_KEY
from ...wire.json import JSON
from ...wire.schemas import in_place, item_schema, map_children, nodes


def tool_name(name: str) -> str:
    # A tool cannot know its neighbours, so only the digest keeps `a.b` from `a_b`.
    return name if NAME.fullmatch(name) else _with_digest(_readable(name, NAME), name)


def _readable(name: str, legal: re.Pattern[str]) -> str:
    import unicodedata

    letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return "_".join(legal.findall(letters))


def _with_digest(stem: str, name: str) -> str:
    import hashlib

    return f"{stem[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


class Aliases:
    """`schema` is `shown` with legal property keys. `whole` is what `shown` was folded from, with all its `$defs`."""

    def __init__(self, shown: JSON, whole: JSON) -> None:
        self._original = whole
        self.sent: dict[str, str] = {}
        objects = nodes(shown)
        illegal = {key for node in objects for key in node.get("properties", ()) if not PROPERTY_KEY.fullmatch(key)}
        names = {name for node in objects for name in _keys(node)} if illegal else set()
        for key in sorted(illegal):
            alias = _readable(key, PROPERTY_KEY)
            while alias in names or not PROPERTY_KEY.fullmatch(alias):
                alias = _with_digest(alias, key + alias)
            names.add(alias)
            self.sent[key] = alias
        self.schema: JSON = self._rename_schema(shown) if self.sent else shown

    def known(self, key: str) -> str:
        """The key as the model knows it."""
        return self.sent.get(key, key)

    def back(self, value: Any, schema: JSON) -> Any:
        """The value of that part of the schema, with the original keys."""
        return self._rename(value, [schema], {alias: key for key, alias in self.sent.items()}) if self.sent else value

    def forth(self, value: Any) -> Any:
        """The value with the keys that the model knows."""
        return self._rename(value, [self._original], self.sent) if self.sent else value

    def _rename_schema(self, before: JSON) -> JSON:
        sent = self.known
        node = map_children(before, self._rename_schema)
        for keyword in ("default", "const"):
            if keyword in node:
                node[keyword] = self._rename(node[keyword], [before], self.sent)
        for keyword in ("enum", "examples"):
            if keyword in node:
                node[keyword] = [self._rename(value, [before], self.sent) for value in node[keyword]]
        for keyword in ("properties", "dependentSchemas", "dependentRequired"):
            if keyword in node:
                node[keyword] = {sent(key): value for key, value in node[keyword].items()}
        for key in before.get("properties", {}).keys() & self.sent.keys():
            inner = node["properties"][sent(key)]
            if isinstance(inner, dict) and "description" not in inner and not key.isascii():
                inner["description"] = key  # The stand-in may have lost all that the name said.
        if "dependentRequired" in node:
            node["dependentRequired"] = {key: [*map(sent, keys)] for key, keys in node["dependentRequired"].items()}
        if "required" in node:
            node["required"] = [*map(sent, node["required"])]
        return node

    def _rename(self, value: Any, schemas: list[Any], names: dict[str, str]) -> Any:
        """Renames only where a schema names the key: the keys of a free-form map are data."""
        if not isinstance(value, dict | list) or not (found := list(in_place(self._original, schemas))):
            return value
        if isinstance(value, list):
            contained = [node.get("contains") for node in found]
            return [
                self._rename(item, [item_schema(node, index) for node in found] + contained, names)
                for index, item in enumerate(value)
            ]
        declared = {key for node in found for key in _keys(node)}
        out = {}
        for key, item in value.items():
            new = names[key] if key in names and not declared.isdisjoint((key, names[key])) else key
            if new in out:
                raise ToolError(f"Invalid input: {self.known(new)} was given twice, under two spellings.")
            original = key if names is self.sent else new
            out[new] = self._rename(item, [s for node in found for s in _member(node, original)], names)
        return out


def _keys(node: JSON) -> list[str]:
    return [*node.get("properties", ()), *node.get("required", ())]


def _member(node: JSON, key: str) -> list[Any]:
    if key in node.get("properties", ()):
        return [node["properties"][key]]
    return [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
