"""Which journal a command uses, and which run the user means."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from platformdirs import user_data_path

from ..errors import UsageError
from ..loop.journal import Journal
from ..loop.run import Run

JournalOption = Annotated[
    str | None,
    typer.Option(
        "--journal",
        metavar="PATH",
        envvar="TOOLTURN_JOURNAL",
        help="A SQLite file or a postgresql:// URL. By default, a file in your data folder.",
    ),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or enough of its start to be unique.")]

_MADE_UP = re.compile(r"run_[0-9a-f]{24}|job_[0-9a-f]{16}_\d+_[0-9a-f]{16}")


def default_path() -> Path:
    return user_data_path("toolturn", appauthor=False) / "runs.db"


def open_journal(where: str | None, *, create: bool = False) -> Journal:
    """The journal that `--journal` names, or the default one. Without `create`, a named file must exist."""
    if where is None:
        default_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Journal(default_path())
    journal = Journal(where)
    if not (create or "://" in where or os.path.exists(journal._store.name)):
        raise UsageError(f"There is no journal at {journal._store.name}; check the path.")
    return journal


def find_id(journal: Journal, given: str) -> str:
    """The id that is `given`, or the only made-up one that starts so: `order-1` is not short for `order-10`."""
    if not given:
        raise UsageError("The run's id is empty; `toolturn runs` lists the ids.")
    ids = [entry.id for prefix in (given, f"run_{given}") for entry in journal._store.list(prefix=prefix)]
    if given in ids:
        return given
    if not (ids := [id for id in ids if _MADE_UP.fullmatch(id)]):
        raise UsageError(f"{journal._store.name} has no run {given!r}. See `toolturn runs`, or give its --journal.")
    if len(set(ids)) > 1:
        raise UsageError(f"{given!r} starts several ids, such as {ids[0]} and {ids[-1]}; give more of it.")
    return ids[0]


def find_run(journal: Journal, given: str) -> Run[Any]:
    return journal.load(find_id(journal, given))
