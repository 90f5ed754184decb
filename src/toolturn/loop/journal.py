"""Stored runs, with no agent needed."""

import builtins
import os
from typing import TYPE_CHECKING, Any, get_args

from ..errors import UsageError
from ..wire.json import JSON, plain
from .facts import Status
from .run import Run
from .stored import load

if TYPE_CHECKING:
    from ..journal.store import Entry


class Journal:
    """A SQLite file, or a `postgresql://` URL."""

    def __init__(self, path_or_url: str | os.PathLike[str]) -> None:
        from ..journal.store import Store

        self._store = Store(path_or_url)

    def list(self, status: Status | None = None, *, limit: int | None = None) -> "builtins.list[Entry]":
        """The `id`, `status`, `created`, `updated` and `parent` of each run, newest first."""
        if status is not None and status not in get_args(Status):
            raise UsageError(f"There is no status {status!r}; the statuses are {', '.join(get_args(Status))}.")
        return self._store.list(status, limit)

    def load(self, run_id: str) -> Run[Any]:
        """The run as it is stored. Its `output` is text: only an agent knows the type."""
        return Run(*load(self._store, run_id))

    def export(self, run_id: str) -> JSON:
        """The whole run as plain JSON, with the history that it took from earlier runs."""
        run = self.load(run_id)
        facts = plain(run._facts)
        return {"id": run.id, "status": run.status, "reason": run.reason, "messages": run.messages, "facts": facts}

    def delete(self, run_id: str) -> None:
        """Runs that continue it keep their history. Raises `RunBusy` while it is being run."""
        self._store.delete(run_id)

    def close(self) -> None:
        """Disconnect now. This also happens when the journal is idle, and at exit."""
        self._store.close()

    def __repr__(self) -> str:
        return f"Journal({self._store.name!r})"
