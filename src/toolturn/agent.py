"""The public front: an agent's settings, checked once, and the ways to run it."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, Generic, Literal, TypedDict, Unpack

from typing_extensions import TypeForm

from .blocking import wait
from .errors import UsageError
from .limits import DEFAULT_LIMITS, Limits
from .loop import opening
from .loop.choice import ToolChoice
from .loop.driver import Driver
from .loop.journal import Journal
from .loop.run import OutputT, Run
from .loop.stream import Stream, SyncStream
from .params import Params
from .planning import make_plan
from .tools.call import Call, Decision, Hooks
from .tools.collecting import ToolLike
from .tools.tool import Tool
from .transport.choose import choose
from .wire.json import JSON, without

Prompt = str | Sequence[Any]
History = Run[Any] | Sequence[Any]
Decisions = Mapping[str, Decision]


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
        tools = list(tools) if isinstance(tools, Iterator) else tools
        journal = journal if isinstance(journal, Journal | None) else Journal(journal)
        self._settings: JSON = without(locals(), "self", "params") | dict(params)
        self._plan = make_plan(
            model,
            tools=tools,
            system=system,
            tool_choice=tool_choice,
            output=output,
            limits=limits,
            cache=cache,
            search=search,
            params=params,
            hooks=Hooks(before_call, after_call, approver),
            transport=choose(base_url, api_key, client),
            store=journal._store if journal else None,
        )
        self._settings["tools"] = list(tools or ())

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

        return agent_tool(self, name, description)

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
