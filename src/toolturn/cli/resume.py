"""`approve`, `deny`, `retry` and `resume`. The agent is made again as it was made for the run, in the same folder."""

import asyncio
import contextlib
import dataclasses
import json as jsonlib
import os
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from ..errors import UsageError
from ..loop.journal import Journal
from ..loop.run import Run
from ..tools.call import Approve, Call, Decision, Deny, Retry
from .journals import JournalOption, RunArgument, find_run, open_journal
from .session import Session
from .target import BaseUrlOption, McpOption, Setup, ready
from .terminal import JsonOption, argument, exact, line, say

CallArgument = Annotated[str | None, typer.Argument(metavar="CALL", help="A call's id, if more than one waits.")]
TargetOption = Annotated[
    str | None, typer.Option("--target", metavar="TARGET", help="Load this, not the target that the run remembers.")
]


def approve(
    run: RunArgument,
    call: CallArgument = None,
    input: Annotated[str | None, typer.Option(metavar="JSON", help="Run it with this input instead.")] = None,
    target: TargetOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Let a call that waits for approval run, and continue the run.

    Examples:
      toolturn approve 3f9c
      toolturn approve 3f9c toolu_01 --input '{"order_id": "A17", "cents": 500}'
    """
    stored, decision = open_journal(journal), Approve(None if input is None else _object(argument(input)))
    found = find_run(stored, run)
    chosen = _pending(found, call, "approval")
    say(f"Approving {line(chosen.name)} {exact(chosen.input if decision.input is None else decision.input)}")
    _continue(stored, found, json, (chosen, decision), target=target, base_url=base_url, mcp=mcp)


def deny(
    run: RunArgument,
    call: CallArgument = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What the model is told.")] = "",
    target: TargetOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Refuse a call that waits, and continue the run.

    Example:
      toolturn deny 3f9c --reason "Outside the 30 days."
    """
    found = find_run(stored := open_journal(journal), run)
    _continue(
        stored, found, json, (_pending(found, call), Deny(argument(reason))), target=target, base_url=base_url, mcp=mcp
    )


def retry(
    run: RunArgument,
    call: CallArgument = None,
    target: TargetOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Run a call again that a crash cut off, and continue the run. Check first that it did not have its effect.

    Example:
      toolturn retry 3f9c
    """
    found = find_run(stored := open_journal(journal), run)
    chosen = _pending(found, call, "unknown_outcome")
    _continue(stored, found, json, (chosen, Retry(chosen.attempt)), target=target, base_url=base_url, mcp=mcp)


def resume(
    run: RunArgument,
    turns: Annotated[int | None, typer.Option(metavar="N", min=1, help="Allow the run N turns in all.")] = None,
    target: TargetOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Continue a run that was cancelled, crashed, failed, reached a limit or waits.

    Examples:
      toolturn resume 3f9c
      toolturn resume order-17 --journal runs.db --target shop.py
    """
    found = find_run(stored := open_journal(journal), run)
    _continue(stored, found, json, None, turns, target=target, base_url=base_url, mcp=mcp)


def _continue(
    journal: Journal,
    run: Run[Any],
    json: bool,
    answer: tuple[Call, Decision] | None,
    turns: int | None = None,
    **overrides: Any,
) -> None:
    setup = _setup(journal, run, **overrides)
    servers = f", with the MCP servers of {', '.join(setup.mcp)}" if setup.mcp else ""
    say(f"Loading {setup.target} in {setup.folder}{servers}" + (f", for {setup.base_url}" if setup.base_url else ""))
    if not os.path.isdir(setup.folder):
        raise UsageError(f"The run was started in {setup.folder}, which is gone. Give --target.")
    os.chdir(setup.folder)
    with ready(setup, journal) as (agent, deps), Session(agent, deps, setup, json=json) as session:
        session.finish(
            waiting=[answer[0]] if answer else [],
            resume=run,
            decisions=answer and {answer[0].id: answer[1]},
            limits=turns and dataclasses.replace(agent._plan.limits, turns=turns),
        )


def _setup(journal: Journal, run: Run[Any], target: str | None, base_url: str | None, mcp: list[str] | None) -> Setup:
    setup = asyncio.run(Setup.recall(journal, run.id))
    if setup is None:
        if target is None:
            raise UsageError(f"Run {run.id} does not remember its agent; name that with --target.")
        setup = Setup(target, run._log.start.model)
    files = [os.path.abspath(path) for path in mcp] if mcp else [os.path.join(setup.folder, p) for p in setup.mcp or ()]
    setup = replace(setup, mcp=files, base_url=setup.base_url if base_url is None else base_url)
    return setup if target is None else replace(setup, target=target, folder=os.getcwd())


def _pending(run: Run[Any], id: str | None, reason: str | None = None) -> Call:
    calls = [call for call in run.pending if id in (None, call.id)]
    fitting = [call for call in calls if reason in (None, call.reason)]
    if len(fitting) == 1:
        return fitting[0]
    names = ", ".join(f"{line(call.id)} ({line(call.name)})" for call in fitting or run.pending)
    if fitting:
        raise UsageError(f"Several calls wait, so name one: {names}.")
    if calls:
        what, verb = ("was cut off", "retry") if reason == "approval" else ("has not run yet", "approve")
        raise UsageError(f"The call {what}; use `toolturn {verb}` or `toolturn deny`.")
    if run.pending:
        raise UsageError(f"No call {id!r} waits. These do: {names}.")
    remedy = "" if run.status in ("done", "refused") else " Use `toolturn resume` first."
    raise UsageError(f"No call of run {run.id} waits: its status is {run.status}.{remedy}")


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := jsonlib.loads(text), dict):
            return value
    raise UsageError("""--input takes a JSON object, such as '{"cents": 500}'. Check the shell's quotes.""")
