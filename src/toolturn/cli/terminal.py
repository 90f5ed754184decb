"""Text for a terminal. Whatever a model, tool or file wrote passes through `safe` or `line`, and so stays text."""

import contextlib
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError

DEBUG = os.environ.get("TOOLTURN_DEBUG", "") not in ("", "0")

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for a script to read.")]

# Control characters but tab and newline, those that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Characters that Python takes for printable, but that leave no mark.
_BLANK = "\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef"


def safe(text: object) -> str:
    """The text, with each character that a terminal would obey spelt out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def line(text: object, width: int = 200) -> str:
    """Safe text on one line of at most `width` characters."""
    whole = str(text).strip()
    start = safe(" ".join(whole[: width * 8].split()))
    return start if len(start) <= width and len(whole) <= width * 8 else start[: width - 1] + "…"


def exact(value: Any) -> str:
    """The whole value as JSON in which every character can be seen."""
    blank = re.compile(f"[{_BLANK}]")
    return re.sub(
        "[^\n -~]",
        lambda match: match[0] if match[0].isprintable() and not blank.match(match[0]) else json.dumps(match[0])[1:-1],
        json.dumps(value, indent=2, ensure_ascii=False),
    )


def argument(text: str) -> str:
    """Text from the command line that will be sent on. Python lets bytes through that the locale cannot read."""
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"An argument is not in this terminal's encoding ({sys.getfilesystemencoding()}); retype it.")
    return text


def out(text: object) -> None:
    """Print what the command was asked for."""
    print(safe(text), flush=True)


def say(text: object) -> None:
    """Tell the person something, on stderr."""
    print(safe(text), file=sys.stderr, flush=True)


def out_json(value: Any) -> None:
    print(json.dumps(value, indent=2), flush=True)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """What the user's code prints, or a process that it starts, is no part of the answer."""
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def explain(error: BaseException) -> str:
    """An exception of the user's code, with the last place in that code. With TOOLTURN_DEBUG=1, its traceback."""
    if DEBUG:
        return "".join(traceback.format_exception(error)).rstrip()
    libraries = (str(Path(__file__).parents[1]), os.path.dirname(os.__file__), "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        try:
            if DEBUG and error:
                say(f"{record.getMessage()}\n{record.exc_text or explain(error)}")
            else:
                say(record.getMessage() + (f": {line(explain(error), 2000)}" if error else ""))
        except Exception:  # As in any handler: a faulty record must not fail the code that logged it.
            self.handleError(record)
