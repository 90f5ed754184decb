"""What is said of a run that has stopped: its figures, the command that continues it, and the exit code."""

import os
import shlex
from dataclasses import asdict
from typing import Any

from ..loop.journal import Journal
from ..loop.run import Run
from ..tools.call import Call
from .journals import default_path
from .terminal import exact, line

EXIT_CODES = {"done": 0, "failed": 1, "refused": 1, "running": 1, "waiting": 3, "limit": 4, "cancelled": 130}


def summary(run: Run[Any]) -> str:
    usage = run.usage
    parts = [
        f"{run.status} ({line(run.reason)})" if run.reason else run.status,
        f"{usage.requests} request{'s' * (usage.requests != 1)}",
        f"{usage.total_tokens - usage.output_tokens:,} tokens in ({usage.cache_read_input_tokens:,} from cache)",
        f"{usage.output_tokens:,} out",
        "cost unknown" if run.cost is None else f"${run.cost:.4f}",
    ]
    return " · ".join(parts)


def question(call: Call) -> str:
    """A pending call with the whole of its input."""
    why = "needs approval" if call.reason == "approval" else "was cut off, and may or may not have had its effect"
    return f"{line(call.name)} {why} (call {line(call.id)}):\n{exact(call.input)}"


def next_steps(run: Run[Any], journal: Journal) -> list[str]:
    usual = Journal(os.environ.get("TOOLTURN_JOURNAL") or default_path())
    where = [] if journal._store == usual._store else ["--journal", journal._store.name]

    def command(name: str, *words: str) -> str:
        return "  " + shlex.join(["toolturn", name, run.id, *words, *where])

    steps = []
    for call in run.pending:
        yes = "approve" if call.reason == "approval" else "retry"
        steps += [question(call), command(yes, call.id), command("deny", call.id)]
    if not steps and run.status not in ("done", "refused"):
        more = ["--turns", str(2 * run.usage.requests)] if run.reason == "turns" else []
        steps = ["To continue" + " once the limit is raised" * (run.status == "limit" and not more) + ":"]
        steps.append(command("resume", *more))
    return steps


def as_json(run: Run[Any]) -> dict[str, Any]:
    def call_json(call: Call) -> dict[str, Any]:
        return {key: getattr(call, key) for key in ("id", "name", "input", "status", "reason", "attempt", "content")}

    return {
        "id": run.id,
        "status": run.status,
        "reason": run.reason,
        "output": output(run) if run.status == "done" else None,
        "calls": [call_json(call) for call in run.calls],
        "pending": [call_json(call) for call in run.pending],
        "usage": asdict(run.usage),
        "cost": None if run.cost is None else float(run.cost),
    }


def output(run: Run[Any]) -> Any:
    """The answer as text or plain JSON."""
    if isinstance(run.output, str):
        return run.output
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(run.output, fallback=str)
