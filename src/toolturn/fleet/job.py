"""A job's progress is its runs in the journal: each one's id is made of the job's name, an index and the prompt."""

import asyncio
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from yarl import URL

from ..errors import RunBusy, UsageError
from ..loop.decisions import inner_plan
from ..loop.plan import Plan
from ..loop.purse import Purse
from ..loop.run import Run
from ..loop.state import next_tag
from ..loop.stored import ledger_key, load
from ..threads import in_thread
from ..transport.network import is_local
from ..wire.json import decode, digest

if TYPE_CHECKING:
    from ..journal.claim import Claim

HANDOVER_SECONDS = 2
"""How long to wait for another go. One that was left with `break` closes in the background."""


class Placed(NamedTuple):
    """A prompt that its job knows by `place` instead of its index, so that the prompts around it may change."""

    place: int
    prompt: Any


class Known(str):
    """A job's name, with the key that its runs' ids show that it has. It may have been begun under another name."""

    key: str

    def __new__(cls, name: str, key: str) -> "Known":
        known = super().__new__(cls, name)
        known.key = key
        return known


class Job:
    def __init__(self, plan: Plan, name: str) -> None:
        if not (isinstance(name, str) and name):
            raise UsageError(f"job must be a name, not {name!r}.")
        if not plan.store:
            raise UsageError("A job keeps its progress in the journal. Pass journal= to Agent, or leave out job.")
        self._plan, self._store, self._name = plan, plan.store, name
        self._key = name.key if isinstance(name, Known) else digest(name)
        self._again = False
        self._claim: Claim | None = None
        self.ledger: dict[str, str] = {}
        self.reached = 0
        """With a cost cap, how many prompts earlier goes got to."""
        self.begun: set[str] = set()
        """With a cost cap, the ids of their runs."""

    async def open(self, url: str, purse: Purse | None, batch: bool) -> None:
        key = f"job/{self._key}"
        agent = digest([_settings(self._plan), is_local(URL(url))]).encode()  # A dry run's answers are not Claude's.
        stored = await self._store.get(key)
        self._again = stored is not None
        if isinstance(self._name, Known) and not stored:
            raise UsageError(
                f"Job {self._name!r} was begun with another journal, which alone knows what its unfinished runs have "
                "done. Use that journal, or give the job a new name."
            )
        if (stored or await self._store.put(key, agent, replace=False)) != agent:
            raise UsageError(
                f"Job {self._name!r} was begun with another model, server, system prompt, tools or parameters, so its "
                "answers would be mixed. Give the job a new name, or restore the agent."
            )
        if purse or batch or await self._ledger():
            await self._hold()
            self.ledger = await self._ledger()
        if purse:
            await in_thread(self._charge, purse)

    async def _hold(self) -> None:
        """Two goes at once would each spend the whole cap, and overwrite each other's ledger."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        while not self._claim:
            try:
                self._claim = await self._store.claim(f"job_{self._key}", create=True)
            except RunBusy:
                if time.monotonic() > deadline:
                    text = f"Job {self._name!r} is being run already. Wait for that to end, or close its iterator."
                    raise RunBusy(text) from None
                self._again = True
                await asyncio.sleep(0.05)

    async def close(self) -> None:
        if self._claim:
            await self._claim.release()

    def _charge(self, purse: Purse) -> None:
        """All of it first: an early prompt must not spend what later ones already have."""
        for entry in self._store.list(prefix=f"job_{self._key}_"):
            if run := self._load(entry.id):
                purse.charge(run._state.bills)
                purse.unanswered.add(next_tag(run._state))
                self.begun.add(entry.id)
                self.reached = max(self.reached, int(entry.id.split("_")[2]) + 1)

    def run_id(self, index: int, prompt: Any) -> str:
        return f"job_{self._key}_{index}_{digest(prompt)}"

    async def stored(self, run_id: str) -> Run[Any] | None:
        """It is only read, so leaving early cannot cancel its wait."""
        return await in_thread(self._load, run_id) if self._again else None

    def settled(self, run: Run[Any]) -> bool:
        """Whether this go has nothing to add to it."""
        if run.status == "waiting":
            return not (self._plan.hooks.approver and any(call.reason == "approval" for call in run.pending))
        return run.status in ("done", "refused")

    def _load(self, run_id: str) -> Run[Any] | None:
        try:
            return Run(*load(self._store, run_id), self._plan.output)
        except UsageError:
            return None

    async def _ledger(self) -> dict[str, str]:
        ledger: dict[str, str] = decode(await self._store.get(ledger_key(self._key)) or b"{}")
        return ledger

    async def save_ledger(self, encoded: bytes) -> None:
        await self._store.put(ledger_key(self._key), encoded)


def _settings(plan: Plan) -> list[Any]:
    """All that shapes an agent's answers, with that of the agents that it uses as tools."""
    prefix, inner = plan.prefix, filter(None, map(inner_plan, plan.tools.values()))
    asked = [prefix.model, prefix.system, prefix.tools, prefix.params, plan.tool_choice]
    return [*asked, plan.output and plan.output.instruction, *map(_settings, inner)]
