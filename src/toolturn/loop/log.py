"""A run's facts, in memory and, with a journal, on disk. Whoever holds the log is the only one to add to it."""

import asyncio
import threading
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from ..errors import RunBusy, ToolturnError
from ..wire.json import encode
from .facts import Fact, Resumed, Started, Stopped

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

    def hold(self, claim: "Claim | None" = None) -> Self:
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
