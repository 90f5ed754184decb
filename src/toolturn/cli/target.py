"""From TARGET and the shared options to an agent that is ready to run."""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import typer

from ..errors import JournalError, UsageError
from ..loop.journal import Journal
from .journals import open_journal
from .terminal import explain, stdout_to_stderr

if TYPE_CHECKING:
    from ..agent import Agent

DEFAULT_MODEL = "claude-sonnet-5-6"

TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="An agent or tools: file.py, file.py:name, module or module:name.")
]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="NAME", help="Use this model.")]
BaseUrlOption = Annotated[
    str | None, typer.Option("--base-url", metavar="URL", help="Use this server. It does not get the target's key.")
]
ToolChoiceOption = Annotated[
    str | None, typer.Option("--tool-choice", metavar="CHOICE", help="auto, any, none, or the name of a tool.")
]
McpOption = Annotated[
    list[str] | None, typer.Option("--mcp", metavar="FILE", help="Add the servers of an mcpServers file. Repeatable.")
]


class Setup(msgspec.Struct, frozen=True):
    """How to make an agent. It is stored with a run, so it holds the names of files and never what is in them."""

    target: str
    model: str | None = None
    base_url: str | None = None
    tool_choice: str | None = None
    mcp: list[str] | None = None
    folder: str = msgspec.field(default_factory=os.getcwd)
    """The working directory, on which the paths here and in the tools' inputs depend."""

    async def remember(self, journal: Journal, run_id: str) -> None:
        """With `json`, which can carry a path that is not in the locale's encoding."""
        await journal._store.put(_key(run_id), json.dumps(msgspec.to_builtins(self)).encode())

    @staticmethod
    async def recall(journal: Journal, run_id: str) -> "Setup | None":
        stored = await journal._store.get(_key(run_id))
        try:
            return msgspec.convert(json.loads(stored), Setup) if stored else None
        except ValueError as error:
            raise JournalError(f"The target of run {run_id} cannot be read ({error}); upgrade toolturn.") from None


def _key(run_id: str) -> str:
    from ..journal.tables import run_key

    return run_key(run_id, "target")


class Target(NamedTuple):
    agent: "Agent[Any] | None"
    """None if it holds only tools."""
    tools: list[Any]
    deps: Any


@contextlib.contextmanager
def ready(setup: Setup, journal: Journal | str | None = None) -> Iterator[tuple["Agent[Any]", Any]]:
    """The agent, with its MCP servers connected, and `deps`. The journal is that given, its own, or the default."""
    from ..agent import Agent

    if setup.base_url is not None and (not setup.base_url or set("?#") & set(setup.base_url)):
        raise UsageError("--base-url takes an address with no query, such as http://127.0.0.1:8080.")
    # Paths are settled first: the target may change the directory as it is imported.
    journal = open_journal(journal, create=True) if isinstance(journal, str) else journal
    agent, tools, deps = load(setup.target)
    journal = journal or (agent and agent.journal) or open_journal(None, create=True)
    if setup.base_url:
        tools = _redirected(tools, setup.base_url)
    choice: Any = setup.tool_choice
    if choice not in (None, "auto", "any", "none"):
        choice = {"type": "tool", "name": choice}
    with contextlib.ExitStack() as servers:
        for path in setup.mcp or ():
            from ..mcp import connect_all

            tools = [*tools, *servers.enter_context(connect_all(os.path.join(setup.folder, path)))]
        given: dict[str, Any] = {"model": setup.model, "base_url": setup.base_url, "tool_choice": choice}
        settings = {name: value for name, value in given.items() if value is not None}
        yield (agent or Agent(DEFAULT_MODEL)).with_options(tools=tools, journal=journal, **settings), deps


def _redirected(tools: list[Any], base_url: str) -> list[Any]:
    """Whoever picks a local server expects nothing to go elsewhere, so the agents among the tools follow."""
    from ..loop.subagent import Delegate

    def redirect(tool: Any) -> Any:
        if not isinstance(delegate := getattr(tool, "_function", None), Delegate):
            return tool
        inner = delegate.agent.with_options(base_url=base_url, tools=_redirected(delegate.agent.tools, base_url))
        return inner.as_tool(tool.source_name, tool.definition.get("description")).with_options(**tool._options)

    return list(map(redirect, tools))


def load(target: str) -> Target:
    """Import TARGET. With no name given, take `agent`, the only agent, `tools`, or else every `@tool`."""
    from ..agent import Agent
    from ..tools.tool import Tool

    where, _, name = target.rpartition(":")
    if not (where and name.isidentifier()):  # The colon may be a Windows drive's.
        where, name = target, ""
    names = vars(_import(where))
    if name and name not in names:
        raise UsageError(f"{where} has nothing named {name!r}; check the name after the colon.")
    agents = {value: key for key, value in names.items() if isinstance(value, Agent)}
    if not name and isinstance(names.get("agent"), Agent):
        name = "agent"
    elif not name and len(agents) > 1:
        raise UsageError(f"{where} has several agents ({', '.join(agents.values())}); name one, as in {where}:NAME.")
    elif not name:
        name = next(iter(agents.values()), "tools" if isinstance(names.get("tools"), list | tuple) else "")
    found = names[name] if name else list({id(v): v for v in names.values() if isinstance(v, Tool)}.values()) or None
    if isinstance(found, Agent):
        return Target(found, found.tools, names.get("deps"))
    if not (callable(found) or isinstance(found, list | tuple)):
        raise UsageError(
            f"{target} holds no agent and no tools. Define `agent = Agent(...)`, `tools = [...]` or a @tool."
        )
    return Target(None, [found] if callable(found) else list(found), names.get("deps"))


def _import(where: str) -> ModuleType:
    is_file = where.lower().endswith(".py") or not all(part.isidentifier() for part in where.split("."))
    if is_file and not (os.path.isfile(where) and where.lower().endswith(".py")):
        raise UsageError(f"There is no Python file {os.path.abspath(where)}. TARGET is file.py or module:name.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd())
    try:
        with _no_requests(), stdout_to_stderr():
            return _import_file(os.path.abspath(where)) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}.")
        hint = ". Check the name: a target is file.py or module:name." * missing
        raise UsageError(f"{where} could not be loaded. {explain(error)}{hint}") from None


@contextlib.contextmanager
def _no_requests() -> Iterator[None]:
    """A script that ends with `agent.run_sync(...)` would be billed, and have its effects, at every command."""
    from ..transport.base import Transport

    def refuse(*_: Any) -> Any:
        raise UsageError('It runs an agent when imported; move that under `if __name__ == "__main__":`')

    usual, Transport._watched = Transport._watched, refuse  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Transport._watched = usual  # type: ignore[method-assign]


def _import_file(path: str) -> ModuleType:
    name = os.path.basename(path)[:-3]
    if "." in name or name in sys.modules or name in sys.stdlib_module_names:
        name = "_toolturn_target"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
