"""Decisions and cancels, kept beside a run in the journal, since only its holder may add to the run itself.

An order's key names the one moment that it is for: a wait of a call, or a stretch of the run up to an ending. So the
first decision stands, and an order that is old or sent twice does nothing.
"""

import sys
from collections.abc import Iterator, Mapping

from ..errors import ToolError
from ..journal.tables import run_key
from ..threads import in_thread
from ..tools.call import Answer, Approve, Decision, Deny, Result, Retry
from ..tools.results import Blocks, to_content
from ..tools.results.media import Media
from ..wire.json import decode, encode
from .decisions import decide
from .facts import Stopped
from .log import Log
from .plan import Plan
from .state import State
from .stored import load


class Orders:
    def __init__(self, plan: Plan, log: Log, state: State) -> None:
        assert log.store
        self._store, self._plan, self.log, self.state = log.store, plan, log, state
        self._ended = state.stopped is not None and state.stopped.status != "waiting"
        endings = sum(isinstance(fact, Stopped) and fact.status != "waiting" for fact in log.facts)
        self._cancel_key = self._key("cancel", endings)

    @classmethod
    async def load(cls, plan: Plan, run_id: str) -> "Orders":
        """For the run as it is stored, whoever holds it."""
        return cls(plan, *await in_thread(load, plan.store, run_id))

    async def outstanding(self) -> bool:
        """Whether a run that has stopped is yet to be taken up again."""
        return await self.cancelled() or bool(await self.decisions())

    async def cancel(self) -> None:
        if not self._ended:  # Or it would be for the stretch after a resume.
            await self._store.put(self._cancel_key, b"1")

    async def cancelled(self) -> bool:
        return bool(await self._store.get(self._cancel_key))

    async def decide(self, decisions: Mapping[str, Decision]) -> None:
        """Stores none of them if one is refused."""
        keys = dict(self._waits(self.state))
        packed = [
            (keys[id.partition("~")[0]], self._pack(id, decision))
            for id, decision in decisions.items()
            if decide(self._plan.tools, self.state, id, decision, lambda *_: Result("ok", ""))
        ]
        for key, value in packed:
            await self._store.put(key, value, replace=False)  # It does replace one that was withdrawn.

    async def decisions(self) -> dict[str, Decision]:
        """Those that the run has not taken yet."""
        return dict([_unpack(value) for _, key in self._waits(self.state) if (value := await self._store.get(key))])

    async def withdraw(self, id: str) -> None:
        await self._store.put(dict(self._waits(self.state))[id.partition("~")[0]], b"")

    def _waits(self, state: State, path: str = "") -> Iterator[tuple[str, str]]:
        """Each waiting call's path and key. Unlike `pending`, this looks into agents that are being run."""
        for call in map(state.calls.__getitem__, state.open):
            if call.id in state.children:
                yield from self._waits(state.children[call.id], f"{path}{call.id}/")
            if call.reason in ("approval", "unknown_outcome"):
                yield path + call.id, self._key(path + call.id, call.reason, call.asked, call.attempt)

    def _key(self, *moment: object) -> str:
        return run_key(self.log.id, repr((self.log.start.key, *moment)))

    def _pack(self, id: str, decision: Decision) -> bytes:
        match decision:
            case Approve(input):
                return encode([id, "approve", input])
            case Deny(reason):
                return encode([id, "deny", str(reason or "")])
            case Retry(attempt):
                return encode([id, "retry", attempt])
            case Answer(ToolError() as error):
                return encode([id, "error", str(error)])
            case Answer(value):  # Any object becomes content here. The worker cuts that to size.
                media = Media(model=self._plan.prefix.model)
                content, _ = to_content(value, chars=sys.maxsize, media=media, call_id=id, readable=False)
                return encode([id, "answer", content])


def _unpack(value: bytes) -> tuple[str, Decision]:
    id, kind, given = decode(value)
    if kind == "error":
        return id, Answer(ToolError(given))
    if kind == "answer":
        return id, Answer(Blocks(given) if isinstance(given, list) else given)
    return id, {"approve": Approve, "deny": Deny, "retry": Retry}[kind](given)
