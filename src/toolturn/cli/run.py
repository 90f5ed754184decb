"""`run` and `chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from ..errors import UsageError
from .journals import JournalOption
from .report import EXIT_CODES
from .session import Session, interactive
from .target import BaseUrlOption, McpOption, ModelOption, Setup, TargetArgument, ToolChoiceOption, ready
from .terminal import JsonOption, argument, say


def run(
    target: TargetArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask, or - to read it from stdin.")],
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    tool_choice: ToolChoiceOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """Give an agent one prompt, and show its work as it goes.

    Only the answer goes to stdout. The exit code is 0 if the run is done, 3 if it waits for a decision, 4 at a limit,
    130 after Ctrl-C, 2 for a mistake in the command, and 1 for any other failure.

    Examples:
      toolturn run shop.py "Where is order A17?"
      toolturn run shop.agents:support - --json < question.txt
    """
    setup, text = (
        Setup(target, model, base_url, tool_choice, mcp),
        "".join(_piped()) if prompt == "-" else argument(prompt),
    )
    with ready(setup, journal) as (agent, deps), Session(agent, deps, setup, json=json) as session:
        session.finish(prompt=text)


def chat(
    target: TargetArgument,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    tool_choice: ToolChoiceOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
) -> None:
    """Talk with an agent. Each line is a run that continues the one before.

    Ctrl-C stops an answer, and Ctrl-D leaves.

    Example:
      toolturn chat shop.py --mcp servers.json
    """
    setup, history, code = Setup(target, model, base_url, tool_choice, mcp), None, 0
    with ready(setup, journal) as (agent, deps), Session(agent, deps, setup) as session:
        for prompt in filter(str.strip, _typed(agent.model) if interactive() else _piped()):
            last = session.drive(prompt=prompt.strip(), history=history)
            code = EXIT_CODES[last.status]
            if last.status == "waiting" or (code and not interactive()):
                break
            if last.calls or last.status not in ("failed", "refused"):  # Or the prompt at fault would be sent for ever.
                history = last
    raise typer.Exit(code)


def _piped() -> Iterator[str]:
    try:
        yield from (line.decode("utf-8-sig") for line in sys.stdin.buffer)
    except UnicodeDecodeError:
        raise UsageError("The text on stdin is not UTF-8; save it as UTF-8.") from None


def _typed(model: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing and history.
    say(f"Talking with {model}. Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            print("\n" if sys.stdout.isatty() else "\n> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    say("")
