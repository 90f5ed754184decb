"""Drives an agent for a person: shows its runs, asks for decisions, and turns Ctrl-C into a run that resumes.

Only the answer goes to stdout. All runs share one event loop on the main thread, where the target's `deps` were made.
"""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Self

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..agent import Agent
from ..errors import APIError
from ..loop.run import Run
from ..tools.call import Approve, Call, Decision, Deny, Retry
from ..wire.content import all_text
from . import report
from .display import Display
from .target import Setup
from .terminal import exact, line, out, out_json, safe, say, stdout_to_stderr


def interactive() -> bool:
    """Whether someone can see a question and answer it."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


class Session:
    def __init__(self, agent: Agent[Any], deps: Any, setup: Setup | None = None, *, json: bool = False) -> None:
        self._agent, self._deps, self._setup, self._json = agent, deps, setup, json
        self._runner = asyncio.Runner()
        self.console = Console(file=sys.stderr, soft_wrap=True, markup=False, force_terminal=sys.stderr.isatty())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._runner.close()

    def finish(self, **task: Any) -> None:
        """Drive one run, and exit with its code."""
        raise typer.Exit(report.EXIT_CODES[self.drive(**task).status])

    def drive(self, waiting: Sequence[Call] = (), **task: Any) -> Run[Any]:
        """Take a run as far as it goes, and report it. `task` is for `Agent.stream`; `waiting` has decided calls."""
        run = self._runner.run(self._stream(waiting, task))
        while run.status == "waiting" and interactive() and (decision := self._ask(call := run.pending[0])):
            task = {"resume": run, "decisions": {call.id: decision}, "limits": task.get("limits")}
            run = self._runner.run(self._stream([call], task))
        if self._json:
            out_json(report.as_json(run))
        elif run.status == "done":
            answer = report.output(run)
            out(answer if isinstance(answer, str) else exact(answer))
        journal = self._agent.journal
        self.console.print(Text(safe(f"\n{report.summary(run)}" + (f"\n{run.id}" if journal else "")), "dim"))
        for step in report.next_steps(run, journal) if journal else ():
            say(step)
        return run

    async def _stream(self, waiting: Sequence[Call], task: dict[str, Any]) -> Run[Any]:
        display, stream = Display(self.console, list(waiting)), self._agent.stream(deps=self._deps, **task)
        live = Live(display, console=self.console, transient=True, refresh_per_second=15, redirect_stdout=False)
        shown = live if self.console.is_terminal else contextlib.nullcontext()
        try:
            with shown, stdout_to_stderr():
                async with stream:
                    await self._follow(stream, display)
        except APIError as error:
            say(f"Error: {error}")
        run = stream.run
        display.close(all_text(run._state.answer) if run.status == "done" else "")
        return run

    async def _follow(self, stream: Any, display: Display) -> None:
        if self._setup and self._agent.journal:
            await self._setup.remember(self._agent.journal, stream.run.id)
        while True:
            try:
                async for event in stream:
                    display.add(event, stream._driver.state.calls)
                return
            except asyncio.CancelledError:  # The first Ctrl-C. The events that remain say how each call ended.
                stream.cancel()
                if stream._ended:
                    return

    def _ask(self, call: Call) -> Decision | None:
        """None leaves the run waiting."""
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the call is shown is no answer to it.
        self.console.print(Text.assemble(("? ", "yellow"), report.question(call)))
        yes, again = (Approve(), "") if call.reason == "approval" else (Retry(call.attempt), " again")
        while True:
            self.console.print(Text(f"Run {line(call.name)}{again}? y(es), n(o) [reason], l(ater): ", "bold"), end="")
            try:
                typed = sys.stdin.readline()
            except KeyboardInterrupt:
                return None
            word, _, reason = typed.strip().partition(" ")
            word = word.lower().rstrip(",:.")
            if word in ("y", "yes") and not reason:  # "Yes, but only half" is not a yes.
                return yes
            if word in ("n", "no"):
                return Deny(reason.strip())
            if word in ("l", "later") or not typed:
                return None
