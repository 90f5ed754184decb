"""From an agent's settings to its plan. Whatever is wrong with them is raised here, before any request."""

import os
from typing import TYPE_CHECKING, Any

from .errors import DefinitionError
from .limits import Limits, checked
from .loop import choice
from .loop.background import WAIT_TYPE, wait_tool
from .loop.budget import check_price
from .loop.plan import Plan
from .params import Params, split
from .tools.call import Hooks
from .tools.collecting import collect, refuse_any
from .tools.tool import Tools
from .transport.base import Transport
from .wire.definitions import check_caps
from .wire.json import JSON, plain
from .wire.models import traits
from .wire.request import Prefix

if TYPE_CHECKING:
    from .journal.store import Store

MAX_LOADED = 100


def make_plan(
    model: str,
    *,
    tools: Any,
    system: Any,
    tool_choice: Any,
    output: Any,
    limits: Limits,
    cache: bool,
    search: Any,
    params: Params,
    hooks: Hooks,
    transport: Transport,
    store: "Store | None",
) -> Plan:
    if not (isinstance(model, str) and model.strip()):
        raise DefinitionError(f'model must be a name such as "claude-sonnet-5-6", not {model!r}.')
    check_price(checked(limits), model)
    body, headers = split(params)
    typed = _typed(output, body)
    by_name, definitions = collect(tools)
    chosen = choice.parse(tool_choice, by_name, definitions)
    by_name, definitions = _with_runtime_tools(by_name, definitions, model, search, chosen, transport.platform)
    refuse_any(check_caps(definitions, model, typed and typed.format and typed.format["schema"], transport.platform))
    prefix = Prefix(model, _system(system), definitions, body, headers, cache=cache, platform=transport.platform)
    return Plan(prefix, by_name, chosen, typed, hooks, limits, transport, store)


def _with_runtime_tools(
    tools: Tools, definitions: list[JSON], model: str, search: Any, chosen: JSON | None, platform: str
) -> tuple[Tools, list[JSON]]:
    """Adds the search tool if definitions are deferred, and `wait` if calls can run in the background."""
    embedder = isinstance(search, os.PathLike) or (isinstance(search, str) and ("/" in search or os.sep in search))
    if not embedder and search not in ("lexical", "semantic", False):
        raise DefinitionError(f'search must be "lexical", "semantic", "owner/model", "./folder" or False: {search!r}.')
    crowded = len(definitions) > MAX_LOADED
    deferred = any(tool.defer for tool in tools.values()) or any(each.get("defer_loading") for each in definitions)
    if search and (deferred or crowded):
        from .search.deferring import defer

        keep = {"read_result", (chosen or {}).get("name", "")}
        semantic = search if embedder else search == "semantic"
        tools, definitions = defer(tools, definitions, model, crowded, semantic, keep)
    declared = next((each for each in definitions if each.get("type") == WAIT_TYPE), None)
    if declared or (traits(model, platform).async_tools and any(tool.background for tool in tools.values())):
        if "wait" in tools:
            raise DefinitionError("With background tools the name 'wait' is the API's; rename that tool.")
        tools = tools | {"wait": wait_tool(declared)}
        definitions = definitions if declared else [*definitions, tools["wait"].definition]
    return tools, definitions


def _system(system: Any) -> Any:
    system = plain(system) if isinstance(system, str | list | tuple) else system
    if isinstance(system, list) and all(isinstance(block, dict) for block in system):
        return [block for block in system if str(block.get("text")).strip()] or None
    if not isinstance(system, str | None):
        raise DefinitionError(f"system must be text or a list of text blocks, not {system!r:.100}.")
    return system if system and system.strip() else None


def _typed(output: Any, body: dict[str, Any]) -> Any:
    if output is None or output is str:
        return None
    from .tools.output import Output

    typed = Output(output)
    if typed.format:
        body["output_config"] = body.get("output_config", {}) | {"format": typed.format}
    return typed
