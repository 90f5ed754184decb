"""Which definitions stay out of the prompt, and the tool that finds them. The result depends on the arguments alone."""

import os
from collections import Counter
from collections.abc import Collection
from typing import Any

from ..errors import DefinitionError
from ..logger import logger
from ..tools.context import Context
from ..tools.results.blocks import Blocks
from ..tools.tool import Tool, Tools
from ..wire.definitions import is_custom
from ..wire.json import JSON, without
from ..wire.models import traits
from .index import ToolIndex
from .text import spaced

HITS = 5
TOPICS = 40
_NO_TOPIC = {"add", "all", "and", "create", "delete", "find", "for", "from", "get", "list", "set", "the", "update"}

Embedder = bool | str | os.PathLike[str]


def defer(
    tools: Tools, definitions: list[JSON], model: str, crowded: bool, semantic: Embedder, keep: Collection[str]
) -> tuple[Tools, list[JSON]]:
    """The tools and definitions to use. Those named in `keep`, or that end a cached prefix, are always loaded."""
    possible = traits(model).tool_search
    served = any(str(definition.get("type")).startswith("tool_search_tool_") for definition in definitions)
    sent, hidden = [], []
    for definition in definitions:
        name = definition.get("name", "")
        tool = tools.get(name)
        wanted = definition.get("defer_loading") or (tool and (tool.defer or (crowded and is_custom(definition))))
        findable = possible and (tool or served)  # Only the API's search finds a server tool.
        if wanted and findable and name not in keep and not definition.get("cache_control"):
            sent.append(definition | {"defer_loading": True})
            hidden.append(name)
        else:
            sent.append(without(definition, "defer_loading"))
    if served or not hidden:
        return tools, sent
    name, taken = "search_tools", {definition.get("name") for definition in definitions}
    while name in taken:
        name += "_"
    search = _search_tool(name, tools, _topics(hidden), semantic)
    return tools | {name: search}, [*sent, search.definition]


class _Forgiving(ToolIndex):
    """In a run the search is the only way to a deferred tool, so it must outlive its embedding model."""

    def _embed(self, model: str) -> Any:
        try:
            return super()._embed(model)
        except DefinitionError as error:
            logger.warning("Tools are searched by their words alone. %s", error)
            return None


def _search_tool(name: str, tools: Tools, topics: str, semantic: Embedder) -> Tool[..., Any]:
    # Loaded tools are searched too: a model that asks for one must not be told that there is none.
    index = _Forgiving([tool for tool in tools.values() if not tool.toolset], semantic=semantic)

    def search(input: JSON, ctx: Context[Any]) -> Blocks | str:
        gone = tools.keys() - ctx._driver.calls.tools.keys() if ctx._driver else ()
        found = [hit.name for hit in index.search(input["query"], HITS + len(gone)) if hit.name not in gone]
        if not found:
            return f"No tool matches. Try other words for the action and what it acts on. {topics}"
        return Blocks([{"type": "tool_reference", "tool_name": name} for name in found[:HITS]])

    description = (
        f"Find and load more tools: you have others besides those shown. The {HITS} best matches become callable. "
        f"Search once for each thing you need to do, and before you say that you cannot do it. {topics}"
    )
    query = {"type": "string", "description": "What the tool should do, in a few words, or its exact name."}
    schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    definition = {"name": name, "description": description, "input_schema": schema}
    return Tool.from_definition(definition, search, read_only=True)


def _topics(names: list[str]) -> str:
    """A few tools by name, and many by the commonest words in their names."""
    if len(names) <= TOPICS:
        return f"The tools to load are: {', '.join(names)}."
    words = Counter(spaced(" ".join(names)).replace("-", " ").lower().split())
    common = [word for word, _ in words.most_common() if len(word) > 1 and word[0].isalpha() and word not in _NO_TOPIC]
    return f"There are {len(names)} tools to load. Common words in their names: {', '.join(common[:TOPICS])}."
