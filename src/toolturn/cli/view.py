"""`view`: a run as one web page. The file holds all that the journal does, so only its owner may read it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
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

    stored = open_journal(journal)
    page = render(find_run(stored, run)).encode()
    if output == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(os.path.realpath(os.path.expanduser(output)))
    if path.exists() and not path.is_file():
        raise UsageError(f"{output} is not a file; give a name such as run.html, or - for stdout.")
    own = [stored._store.name + suffix for suffix in ("", "-wal", "-shm")]
    if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in own):
        raise UsageError(f"{output} holds the journal; give another name, such as run.html.")
    try:
        _replace(path, page)
    except OSError as error:
        raise UsageError(f"{output} cannot be written ({error.strerror}); give another place with -o.") from None
    say(f"Wrote {path.as_uri()}")


def _replace(path: Path, content: bytes) -> None:
    """By a new file, since an old one would keep its mode and its readers."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".toolturn-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
