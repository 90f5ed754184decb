"""`map`."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ...agent import Agent
from ...errors import UsageError
from ...fleet.job import Placed
from ...wire.json import without
from .. import report
from ..journals import JournalOption
from ..target import BaseUrlOption, McpOption, ModelOption, Setup, TargetArgument, ToolChoiceOption, ready
from ..terminal import JsonOption, line, out_json, say, stdout_to_stderr
from .prompts import read_prompts
from .results import SETTLED, Results

SHOWN = 5
"""Runs that are not done, and are told of. The output has them all."""


def command(
    target: TargetArgument,
    prompts: Annotated[Path, typer.Argument(metavar="PROMPTS", help="A .csv, .tsv, .jsonl or .txt file, in UTF-8.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The results, as JSON Lines.")],
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The column or key; else `prompt`.")] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs to drive at once.")] = 16,
    max_cost: Annotated[float | None, typer.Option(metavar="DOLLARS", min=0, help="For the whole job.")] = None,
    batch: Annotated[bool, typer.Option("--batch", help="Use Message Batches: half the price, up to a day.")] = False,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    tool_choice: ToolChoiceOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Run an agent on each prompt of a file, and write a line of JSON for each.

    The output file is the job: the same command again skips what is done and goes on with the rest. The exit code is 0
    if every run is done; else 1 if any failed, 4 if any reached a limit, and 3 if some wait for a decision.

    Examples:
      toolturn map shop.py questions.csv -o answers.jsonl
      toolturn map shop.py tickets.jsonl --column body -o triaged.jsonl --batch --max-cost 20
    """
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise UsageError(f"{output} is no file, and a job reads its results again; give -o one, such as results.jsonl.")
    if output.exists() and prompts.exists() and output.samefile(prompts):
        raise UsageError(f"{output} is the input; give -o another file.")
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise UsageError(f"The results are JSON Lines; give -o a name such as {output.with_suffix('.jsonl')}.")
    _allow_connections(concurrency)
    setup = Setup(target, model, base_url, tool_choice, mcp)
    with contextlib.ExitStack() as held:
        results = Results(output, read_prompts(prompts, column), held)
        if not results.statuses():
            raise UsageError(f"{prompts} holds no prompts; check that it is the right file.")
        agent, deps = held.enter_context(ready(setup, journal))
        if agent.journal and os.path.realpath(agent.journal._store.name) == str(results.path):
            raise UsageError(f"{output} is the journal; give -o another file.")
        options = {"deps": deps, "concurrency": concurrency, "max_cost": max_cost, "batch": batch}
        with results.writing(), stdout_to_stderr():
            earlier, stopped = sum(results.statuses().get(status, 0) for status in SETTLED), False
            try:
                asyncio.run(_drive(agent, setup, results, earlier, options))
            except KeyboardInterrupt:
                stopped = True
            except UsageError as error:
                hint = " A job's name is its output file (-o)." * (repr(str(results.path)) in str(error))
                raise UsageError(f"{error}{hint}") from None
        raise typer.Exit(_conclude(results, earlier, stopped, json))


def _allow_connections(count: int) -> None:
    """Each run has a connection. If those used up the process's files, its tools would fail and be paid for."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < (needed := 2 * count + 64):
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
            except (ValueError, OSError):
                raise UsageError(
                    f"--concurrency {count} needs `ulimit -n {needed}`; raise that, or lower this."
                ) from None


async def _drive(agent: Agent[Any], setup: Setup, results: Results, earlier: int, options: dict[str, Any]) -> None:
    assert agent.journal
    indexes: dict[int, int] = {}  # Of the runs under way: from the index among those that are due, to the row's.

    def prompts() -> Iterator[Any]:
        for number, row in enumerate(results.due()):
            indexes[number] = row["index"]
            yield Placed(row["repeat"], row["prompt"])

    runs: Any = agent.map(prompts(), job=results.job(), **options)
    console, troubled = Console(stderr=True, force_terminal=sys.stderr.isatty()), 0
    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(_cost(results), total=sum(results.statuses().values()), completed=earlier)
        async with contextlib.aclosing(runs):
            async for run in runs:
                if run.status not in SETTLED:
                    await setup.remember(agent.journal, run.id)  # For `approve` and `resume`.
                result = without(report.as_json(run), "calls")
                results.add(index := indexes.pop(run.index), result | {"error": run.error})
                if run.status != "done" and (troubled := troubled + 1) <= SHOWN:
                    steps = [] if run.reason == "max_cost" else report.next_steps(run, agent.journal)
                    say("\n".join([f"Index {index}: {run.status} ({line(run.error or run.reason, 300)})", *steps]))
                progress.update(
                    bar, advance=1, description=_cost(results) + f" · {troubled:,} not done" * (troubled > 0)
                )


def _cost(results: Results) -> str:
    return "cost unknown" if results.unpriced else f"${results.cost:,.4f}"


def _conclude(results: Results, earlier: int, stopped: bool, json: bool) -> int:
    """Say how the whole job stands, and return the exit code."""
    total = sum((counts := results.statuses()).values())
    if json:
        cost = None if results.unpriced else round(results.cost, 10)
        out_json({"output": str(results.path), "prompts": total, "skipped": earlier, "statuses": counts, "cost": cost})
    parts = [f"{count:,} {status.replace('_', ' ')}" for status, count in counts.items()]
    parts += [f"{earlier:,} from an earlier go"] if earlier else []
    say(" · ".join([f"{total:,} prompt{'s' * (total != 1)}", *parts, _cost(results), str(results.path)]))
    codes = {report.EXIT_CODES.get(status, report.EXIT_CODES["limit"]) for status in counts}
    code = 130 if stopped else next(code for code in (1, 130, 4, 3, 0) if code in codes)
    if counts.keys() - set(SETTLED):
        when = {4: " with a higher limit", 3: " once the calls are decided"}.get(code, "")
        say(f"To go on, run the same command again{when}.")
    return code
