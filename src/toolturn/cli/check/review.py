"""What there is to say about tools. Only what the API refuses is an error; advice is given where it is surely due."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...errors import DefinitionError
from ...search.index import ToolIndex
from ...search.text import spaced
from ...tools.tool import Tool
from ...wire.definitions import is_custom
from ...wire.json import JSON, encode
from ...wire.usage import estimate

CROWDED = 50
MAX_COMPARED = 2500  # The time grows with the square of this.
_MEANINGLESS = {"$schema", "$id", "$comment", "$defs", "definitions"}  # What a reference means shows at the reference.
_FILLER = set("a an the of for in with and given specified specific provided this that tool function".split())  # noqa: SIM905
_VAGUE = {"get", "current", "info", "information", "details", "data"}
_ALIKE = {
    **dict.fromkeys(("get", "fetch", "retrieve", "lookup", "obtain", "return"), "get"),
    **dict.fromkeys(("search", "searches", "find", "query"), "search"),
    "remove": "delete",
    "edit": "update",
    "modify": "update",
    "compute": "calculate",
    "calc": "calculate",
}


class Finding(NamedTuple):
    level: Literal["error", "warning", "note"]
    path: str
    message: str


@dataclass
class Entry:
    """One of a list of tools."""

    path: str
    given: Any
    """The definition under the API's field names, and otherwise as it was."""
    tool: Tool[..., Any] | None = None
    """None if toolturn cannot run it; `failure` says why."""
    failure: str = ""
    renamed: bool = False
    facts: JSON = field(default_factory=dict)

    @property
    def sent(self) -> Any:
        return self.tool.definition if self.tool else self.given


def read_entry(index: int, item: Any) -> Entry:
    entry = Entry(f"tools.{index}", _renamed(item) if isinstance(item, dict) else item)
    entry.renamed = entry.given is not item
    if isinstance(item, Tool):
        entry.tool, entry.given = item, item.definition
    elif isinstance(entry.given, dict) and is_custom(entry.given):
        try:
            entry.tool = Tool.from_definition(item, lambda input: None)
        except DefinitionError as error:
            entry.failure = re.sub(r"^Tool .*?: ", "", str(error))
    sent = entry.sent if isinstance(entry.sent, dict) else {}
    named = entry.given if isinstance(entry.given, dict) else {}
    custom = bool(sent) and is_custom(sent)
    entry.facts = {
        "name": str(named.get("name") or named.get("type") or entry.path),
        "tokens": estimate(encode(sent)) if custom else None,  # The API writes the text of its own tools.
        "deferred": bool(sent.get("defer_loading")),
        **(_fitness(entry.tool) if entry.tool and custom else {"strict": None, "strict_reason": None}),
        "undescribed": _undescribed(sent["input_schema"]) if entry.tool and custom else [],
    }
    return entry


def _renamed(item: JSON) -> JSON:
    inner = item["function"] if isinstance(item.get("function"), dict) else item
    key = next((key for key in ("inputSchema", "parameters") if key in inner), None)
    if "input_schema" in item or not (key or inner is not item or item.get("type") == "function"):
        return item
    schema = inner.get(key or "") or {"type": "object", "properties": {}}
    kept = {name: inner[name] for name in ("name", "description", "strict") if inner.get(name) is not None}
    return kept | {"input_schema": schema}


def _fitness(tool: Tool[..., Any]) -> JSON:
    try:
        tool.strict or tool.with_options(strict=True)
    except DefinitionError as error:
        return {"strict": "unfit", "strict_reason": re.sub(r"^Tool .*?: |, which strict mode.*", "", str(error))}
    return {"strict": "on" if tool.strict else "fit", "strict_reason": None}


def _undescribed(schema: JSON) -> list[str]:
    telling = {"description", "enum", "const", "$ref"}
    return [key for key, p in schema.get("properties", {}).items() if not (isinstance(p, dict) and telling & p.keys())]


def advise(entries: list[Entry]) -> Iterator[Finding]:
    usable = {entry.tool: entry.path for entry in entries if entry.tool and is_custom(entry.sent)}
    for tool, path in usable.items():
        if not tool.definition.get("description", "").strip():
            yield Finding("warning", path, "it has no description. Say what it does, and when to use it.")
        if tool.name != tool.source_name:
            yield Finding("note", f"{path}.name", f"toolturn rewrites the name to {tool.name}.")
        if changes := list(_changes(tool.source_schema, tool.definition["input_schema"], "")):
            listed = "; ".join(changes[:4]) + f"; and {len(changes) - 4} more" * (len(changes) > 4)
            yield Finding("note", f"{path}.input_schema", f"toolturn rewrites the schema: {listed}.")
    if len(usable) > MAX_COMPARED:
        yield Finding("note", "tools", f"only the first {MAX_COMPARED:,} tools were compared for likeness.")
    for tool, other, why in _confusable(list(usable)[:MAX_COMPARED]):
        message = f"it is easy to confuse with {other.source_name}: {why}. Say when to use which, or merge them."
        yield Finding("warning", usable[tool], message)
    if any(entry.renamed for entry in entries):
        yield Finding("note", "tools", "this is OpenAI's or MCP's form; it must be sent with `input_schema`.")
    if (loaded := sum(not entry.facts["deferred"] for entry in entries)) > CROWDED:
        yield Finding(
            "note", "tools", f"{loaded} tools are loaded. Claude chooses less well past 30 to 50; defer some."
        )


def _changes(before: Any, after: Any, path: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after) and "required" not in path:
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        yield from [f"changes {path[1:] or 'all'}"] if before != after else []
        return
    for key in before | after:
        if key in before and key in after:
            yield from _changes(before[key], after[key], f"{path}.{key}")
        elif key not in _MEANINGLESS and before.get(key, ...) is not None:
            yield f"{'drops' if key in before else 'adds'} {f'{path}.{key}'[1:]}"


def _confusable(tools: list[Tool[..., Any]]) -> Iterator[tuple[Tool[..., Any], Tool[..., Any], str]]:
    """Each tool with at most one earlier tool, of those that a search for it finds."""
    index, place = ToolIndex(tools), {tool: n for n, tool in enumerate(tools)}
    words = {tool: (_words(tool.source_name), _words(tool.definition.get("description", ""))) for tool in tools}
    for tool in tools[1:]:
        for other in index.search(f"{spaced(tool.source_name)} {tool.definition.get('description', ''):.200}", 5):
            earlier = place[other] < place[tool] and other.name != tool.name
            if earlier and (why := _likeness(*words[tool], *words[other])):
                yield tool, other, why
                break


def _likeness(name: list[str], text: list[str], other_name: list[str], other_text: list[str]) -> str | None:
    """Sibling tools share most of their words, so likeness counts only where no word tells the two apart."""
    if text and text == other_text:
        return "their descriptions say the same"
    if {"to", "from"} & {*name} and name != other_name:  # Such names differ by their order.
        return None
    shared = len({*text} & {*other_text}) / max(1, len({*text, *other_text}))
    own, others = {*name} - {*other_name} - _VAGUE, {*other_name} - {*name} - _VAGUE
    if not (own or others) and (shared >= 0.4 or not (text and other_text)):
        return "their names and descriptions nearly say the same"
    if shared >= 0.7 and not (own and others) and not (own | others) & ({*text} ^ {*other_text}):
        return "their descriptions nearly say the same"
    return None


def _words(text: str) -> list[str]:
    words = (word for word in re.findall(r"\w+", spaced(text).casefold()) if word not in _FILLER)
    return [_ALIKE.get(word) or _ALIKE.get(word.removesuffix("s"), word) for word in words]
