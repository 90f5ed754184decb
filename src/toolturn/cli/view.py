"""`view`: a run as one web page. The file holds all that the journal does, so only its owner may read it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from .files import replacing
from .journals import JournalOption, RunArgument, find_run, open_journal
from .terminal import say


def command(
    run: RunArgument,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to write the page; - for stdout.")
    ] = "run.html",
    journal: JournalOption = None,
) -> None:
    """Write a run as one web page: its conversation, calls, timeline, tokens and cost.

    The page has no script and loads nothing from outside. Only you can read the file.

    Example:
      toolturn view 3f9c -o run.html
    """
    from .viewer import render

    page = render(find_run(open_journal(journal), run)).encode()
    if output == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(output).expanduser()
    is_page = path.resolve().suffix.lower() in (".html", ".htm")
    if path.exists() and not (path.is_file() and (is_page or not path.stat().st_size)):
        raise UsageError(f"{output} exists and is no web page; give a name such as run.html, or - for stdout.")
    with replacing(path, mode=0o600) as file:
        file.write(page)
    say(f"Wrote {path.resolve().as_uri()}")
