"""Reads runs back from a journal. A run that continues another is stored as a pointer, which is followed here."""

import re
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from ..errors import JournalError, UsageError
from .conversation import as_history, conversation, wholes
from .facts import Fact, Started
from .log import Log
from .state import State, replay

if TYPE_CHECKING:
    from ..journal.store import Store


def load(store: "Store", id: str) -> tuple[Log, State]:
    """The run as it is stored, whoever holds it."""
    facts = decode_facts(store, id, store.read(id))
    return Log(id, store, facts), replayed(id, facts)


def is_stored(log: Log, count: int) -> bool:
    """Whether the journal still has this many facts of this run: it may have been deleted, and its id used again."""
    try:
        rows = log.store.read(log.id) if log.store else []
    except UsageError:
        return False
    return len(rows) >= count and log.start.key.encode() in rows[0]


def job_key(run_id: str) -> str | None:
    """That of the job that the run belongs to, if any."""
    return (found := re.match("job_([0-9a-f]{16})_", run_id)) and found[1]


def ledger_key(job_key: str) -> str:
    """Where a job notes which batch holds each request."""
    return f"job/{job_key}/batches"


def replayed(id: str, facts: list[Fact]) -> State:
    try:
        return replay(facts)
    except (LookupError, StopIteration, TypeError, AttributeError) as error:
        raise _unreadable(id, repr(error)) from None


def decode_facts(store: "Store", id: str, rows: list[bytes]) -> list[Fact]:
    """A stored run's facts, with the history that it took from earlier runs put back."""
    chain = [_decode(id, rows)]
    seen = {id}
    while parent := chain[-1][0].parent:  # type: ignore[union-attr]
        earlier = store.read(parent[0], hidden=True)[: parent[1]]
        if parent[0] in seen or len(earlier) < parent[1]:
            raise JournalError(f"Run {id} continues run {parent[0]}, whose facts are damaged; restore a backup.")
        seen.add(parent[0])
        chain.append(_decode(parent[0], earlier))
    facts = chain.pop()
    while chain:
        state, facts = replayed(id, facts), chain.pop()
        facts[0] = replace(facts[0], history=as_history(conversation(state)), wholes=wholes(state))
    return facts


def _decode(id: str, rows: list[bytes]) -> list[Fact]:
    try:
        facts = msgspec.json.decode(b"[" + b",".join(rows) + b"]", type=list[Fact])
        if not (facts and isinstance(facts[0], Started)):
            raise ValueError("it has no start")
    except ValueError as error:
        raise _unreadable(id, str(error)) from None
    return facts


def _unreadable(id: str, why: str) -> JournalError:
    return JournalError(
        f"Run {id} cannot be read ({why}). If a newer toolturn wrote it, upgrade; else restore a backup."
    )
