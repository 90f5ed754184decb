"""The command line. Only the command that was asked for is imported, and no mistake of a user's shows a traceback.

A command is a typer-annotated function whose docstring is its help. It raises `UsageError` or another `ToolturnError`
for what the user must put right, and `typer.Exit` for any other exit code.
"""

import inspect
import io
import logging
import os
import sqlite3
import sys
from collections.abc import Callable
from importlib import import_module

import typer

from ..errors import DefinitionError, ToolturnError, UsageError
from ..logger import logger
from .terminal import DEBUG, LogHandler, say

COMMANDS = {  # Each is "module:function", or a module whose function is named `command`.
    "demo": ("demo", "Watch the tool loop answer a question. Needs no key."),
    "run": ("run:run", "Give an agent one prompt."),
    "chat": ("run:chat", "Talk with an agent."),
    "map": ("map", "Run an agent on many prompts."),
    "runs": ("runs:runs", "List the runs in the journal."),
    "show": ("runs:show", "Print a run."),
    "view": ("view", "Write a run as a web page."),
    "approve": ("resume:approve", "Let a waiting call run, and continue."),
    "deny": ("resume:deny", "Refuse a waiting call, and continue."),
    "retry": ("resume:retry", "Repeat a call whose outcome is unknown, and continue."),
    "resume": ("resume:resume", "Continue a run that was stopped."),
    "delete": ("runs:delete", "Remove runs from the journal."),
    "check": ("check", "Find what the API would refuse in tools or messages."),
    "fake": ("fake", "Serve a scripted Messages API on loopback."),
    "worker": ("worker", "Serve an agent's runs as a Temporal worker."),
}


def main() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Closed by the caller. The new file takes its descriptor, as the lowest free.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    logging.lastResort = LogHandler(logging.WARNING)  # Other libraries log tracebacks and servers' words too.
    logger.addHandler(logging.lastResort)
    logger.propagate = False
    try:
        _app(next((word for word in sys.argv[1:] if not word.startswith("-")), None))(prog_name="toolturn")
    except KeyboardInterrupt:
        sys.exit(130)
    except (ToolturnError, OSError, sqlite3.Error, ImportError) as error:  # The last names the extra to install.
        if DEBUG:
            raise
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError | DefinitionError) else 1)


def _app(chosen: str | None) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(help=_help(_root))(_root)
    for name, (home, summary) in COMMANDS.items():
        module, _, function = home.partition(":")
        command = getattr(import_module(f".{module}", __name__), function or "command") if name == chosen else _root
        app.command(name, help=_help(command), short_help=summary)(command)
    return app


def _help(command: Callable[..., None]) -> str:
    """The docstring, with the paragraphs that have indented lines marked to be left as they are."""
    paragraphs = (inspect.getdoc(command) or "").split("\n\n")
    return "\n\n".join(f"\b\n{text}" if "\n " in f"\n{text}" and text[0] != "\b" else text for text in paragraphs)


def _root() -> None:
    """Run, inspect and test agents that use Claude's tools.

    Example:
      toolturn run shop.py "Where is order A17?"
    """
