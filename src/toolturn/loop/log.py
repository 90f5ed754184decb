"""A run's facts, in memory and, with a journal, on disk. Whoever holds the log is the only one to add to it."""

import asyncio
import re
import threading
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ..errors import JournalError, RunBusy, ToolturnError, UsageError
from ..wire.json import encode
from .conversation import as_history, conversation
from .facts import Fact, Resumed, Started, Stopped
from .state import State, replay

if TYPE_CHECKING:
    from ..journal.store import Claim, Store


class Log:
    def __init__(self, id: str, store: "Store | None", facts: list[Fact]) -> None:
        self.id, self.store, self.facts = id, store, facts
        self.added: dict[str, dict[str, Any]] = {}
        """The tools added in mid-run, by the key of the run or inner run. Functions are not stored."""
        self.stuck: list[Any] = []
        """Exclusive calls that may still be running. They outlast a stop of the run."""
        self._claim: Claim | None = None
        self._held = threading.Lock()
        self._failure: ToolturnError | None = None

    @property
    def start(self) -> Started:
        assert isinstance(self.facts[0], Started)
        return self.facts[0]

    def hold(self, claim: "Claim | None" = None) -> "Log":
        if not self._held.acquire(blocking=False):
            raise RunBusy(f"Run {self.id} is being run by another task; wait for it to stop.")
        self._claim = claim
        return self

    def append(self, fact: Fact) -> None:
        """Never raises: a failure to store is raised by `save`, which comes before every request and call."""
        self.facts.append(fact)
        if self._claim is None or self._failure:
            return
        status = (
            fact.status if isinstance(fact, Stopped) else "running" if isinstance(fact, Started | Resumed) else None
        )
        parent = None
        if isinstance(fact, Started) and fact.parent:
            parent, fact = fact.parent[0], replace(fact, history=[], wholes={})
        try:
            self._claim.append(encode(fact), status=status, parent=parent)
        except ToolturnError as failure:
            self._failure = failure

    async def save(self) -> None:
        """Return once every fact so far is on disk and the run is still ours."""
        if self._claim is None:
            return
        if self._failure:
            raise self._failure
        await self._claim.flush()
        self._claim.check()

    async def release(self) -> None:
        claim, self._claim = self._claim, None
        self._held.release()
        if claim:
            try:
                await claim.release()
            except asyncio.CancelledError:
                await claim.release()  # Only waits: whoever cancelled may read or resume the run at once.
                raise
        if self._failure:
            raise self._failure


def wholes(state: State) -> dict[str, str]:
    return state.start.wholes | {call.id: call.whole for call in state.calls.values() if call.whole}


def is_stored(log: Log, count: int) -> bool:
    """Whether the journal still has this many facts of this run: it may have been deleted, and its id used again."""
    try:
        rows = log.store.read(log.id) if log.store else []
    except UsageError:
        return False
    return len(rows) >= count and log.start.key.encode() in rows[0]


def ledger_key(run_id: str) -> str | None:
    """Where the run's job, if it has one, notes which batch holds each request."""
    job = re.match(r"job_([0-9a-f]{16})", run_id)
    return f"job/{job[1]}/batches" if job else None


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
