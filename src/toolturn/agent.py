"""The public front: an agent's settings, checked once, and the ways to run it."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, Generic, Literal, TypedDict, Unpack

from typing_extensions import TypeForm

from .blocking import wait
from .errors import DefinitionError, UsageError
from .limits import DEFAULT_LIMITS, Limits, checked
from .loop import choice, opening
from .loop.background import WAIT_TYPE, wait_tool
from .loop.budget import check_price
from .loop.choice import ToolChoice
from .loop.driver import Driver
from .loop.journal import Journal
from .loop.plan import Plan
from .loop.run import OutputT, Run
from .loop.stream import Stream, SyncStream
from .params import Params, split
from .tools.call import Call, Decision, Hooks
from .tools.tool import Tool
from .tools.toolbox import ToolLike, collect, refuse_any
from .transport.choose import choose
from .wire.definitions import check_caps
from .wire.json import JSON, plain
from .wire.models import traits
from .wire.request import Prefix

Prompt = str | Sequence[Any]
History = Run[Any] | Sequence[Any]
Decisions = Mapping[str, Decision]

MAX_LOADED = 100


class Agent(Generic[OutputT]):
    """A model with tools. It never changes, so tasks and threads can share it."""

    __slots__ = ("_plan", "_settings")

    def __init__(
        self,
        model: str,
        *,
        tools: Iterable[ToolLike] = (),
        system: str | Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice | None = None,
        output: TypeForm[OutputT] = None,  # type: ignore[assignment]  # noqa: RUF013 (a union hides the type)
        limits: Limits = DEFAULT_LIMITS,
        cache: bool = True,
        search: str | os.PathLike[str] | Literal[False] = "lexical",
        journal: Journal | str | os.PathLike[str] | None = None,
        before_call: Callable[[Call], Any] | None = None,
        after_call: Callable[[Call, Any], Any] | None = None,
        approver: Callable[[Call], Any] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        **params: Unpack[Params],
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise DefinitionError(f'model must be a name such as "claude-sonnet-5-6", not {model!r}.')
        checked(limits)
        tools = list(tools) if isinstance(tools, Iterator) else tools
        journal = journal if isinstance(journal, Journal | None) else Journal(journal)
        given = {name: value for name, value in locals().items() if name not in ("self", "params")}
        self._settings: JSON = {**given, **params}
        body, headers = split(params)
        typed = _typed(output, body)
        by_name, definitions = collect(tools)
        self._settings["tools"] = list(tools or ())
        chosen = choice.parse(tool_choice, by_name, definitions)
        transport = choose(base_url, api_key, client)
        able = traits(model, transport.platform)
        by_name, definitions = _with_runtime_tools(by_name, definitions, model, search, chosen, able.async_tools)
        refuse_any(
            check_caps(definitions, model, typed and typed.format and typed.format["schema"], transport.platform)
        )
        check_price(limits, model)
        self._plan = Plan(
            Prefix(model, _system(system), definitions, body, headers, cache=cache, platform=transport.platform),
            by_name,
            chosen,
            typed,
            Hooks(before_call, after_call, approver),
            limits,
            transport,
            journal._store if journal else None,
        )

    @property
    def model(self) -> str:
        return self._plan.prefix.model

    @property
    def tools(self) -> list[ToolLike]:
        """As they were given."""
        return list(self._settings["tools"])

    @property
    def journal(self) -> Journal | None:
        return self._settings["journal"]  # type: ignore[no-any-return]

    def with_options(self, **settings: Any) -> "Agent[OutputT]":
        """A copy with these arguments changed. Credentials do not follow it to another address."""
        kept = self._settings
        if "client" in settings or settings.get("base_url", kept["base_url"]) != kept["base_url"]:
            kept = kept | {"base_url": None, "api_key": None, "client": None, "extra_headers": None}
        return Agent(**kept | settings)

    async def run(
        self,
        prompt: Prompt,
        *,
        history: History | None = None,
        deps: Any = None,
        run_id: str | None = None,
        tool_choice: ToolChoice | None = None,
    ) -> Run[OutputT]:
        """Ask, run the calls, and repeat until the run is done, waits or reaches a limit."""
        return await (await opening.begin(self._plan, prompt, history, deps, run_id, tool_choice)).run()

    async def resume(
        self,
        run_or_id: Run[Any] | str,
        *,
        decisions: Decisions | None = None,
        deps: Any = None,
        limits: Limits | None = None,
    ) -> Run[OutputT]:
        """Continue a run from where it stopped. One that is done or refused is returned as it is."""
        return await (await opening.resume(self._plan, run_or_id, decisions, deps, limits)).run()

    def run_sync(
        self,
        prompt: Prompt,
        *,
        history: History | None = None,
        deps: Any = None,
        run_id: str | None = None,
        tool_choice: ToolChoice | None = None,
    ) -> Run[OutputT]:
        return wait(self.run(prompt, history=history, deps=deps, run_id=run_id, tool_choice=tool_choice))

    def resume_sync(
        self,
        run_or_id: Run[Any] | str,
        *,
        decisions: Decisions | None = None,
        deps: Any = None,
        limits: Limits | None = None,
    ) -> Run[OutputT]:
        return wait(self.resume(run_or_id, decisions=decisions, deps=deps, limits=limits))

    def stream(self, prompt: Prompt | None = None, **arguments: Unpack["StreamArguments"]) -> Stream[OutputT]:
        """`run` or, with `resume=`, `resume`, as a stream of events."""
        return Stream(self._opener(prompt, arguments))

    def stream_sync(self, prompt: Prompt | None = None, **arguments: Unpack["StreamArguments"]) -> SyncStream[OutputT]:
        return SyncStream(self._opener(prompt, arguments))

    def map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        deps: Any = None,
        concurrency: int = 16,
        job: str | None = None,
        max_cost: Decimal | float | None = None,
        batch: bool = False,
    ) -> AsyncIterator[Run[OutputT]]:
        """A run for each prompt, as they end, each with its `index`. An `APIError` becomes a failed run."""
        from .fleet.fleet import Fleet

        return Fleet(self._plan, prompts, deps, concurrency, job, max_cost, batch).runs()

    def map_sync(
        self,
        prompts: Iterable[Prompt],
        *,
        deps: Any = None,
        concurrency: int = 16,
        job: str | None = None,
        max_cost: Decimal | float | None = None,
        batch: bool = False,
    ) -> Iterator[Run[OutputT]]:
        from .fleet.fleet import Fleet

        return Fleet(self._plan, prompts, deps, concurrency, job, max_cost, batch).runs_sync()

    def as_tool(self, name: str, description: str) -> Tool[..., Any]:
        """This agent as a tool of another. Its cost, approvals and journal are those of the run that calls it."""
        from .loop.subagent import agent_tool

        return agent_tool(self._plan, name, description)

    def _opener(self, prompt: Any, arguments: Mapping[str, Any]) -> Callable[[], Coroutine[Any, Any, Driver]]:
        given = {name: value for name, value in {"prompt": prompt, **arguments}.items() if value is not None}
        opener, names = (
            (opening.resume, ("resume", "decisions", "deps", "limits"))
            if "resume" in given
            else (opening.begin, ("prompt", "history", "deps", "run_id", "tool_choice"))
        )
        for name in given.keys() - names:
            if name != "prompt" and name not in StreamArguments.__annotations__:
                raise TypeError(f"stream() got an unexpected keyword argument {name!r}")
            raise UsageError(f"stream() takes {name} only {'without' if 'resume' in given else 'with'} resume=.")
        return partial(opener, self._plan, *map(given.get, names))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<Agent {self.model} with {len(self._plan.prefix.tools)} tools>"


class StreamArguments(TypedDict, total=False):
    history: History | None
    deps: Any
    run_id: str | None
    tool_choice: ToolChoice | None
    resume: Run[Any] | str | None
    decisions: Decisions | None
    limits: Limits | None


def _with_runtime_tools(
    tools: dict[str, Tool[..., Any]], definitions: list[JSON], model: str, search: Any, chosen: JSON | None, waits: bool
) -> tuple[dict[str, Tool[..., Any]], list[JSON]]:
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
    if declared or (waits and any(tool.background for tool in tools.values())):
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
