"""A job's progress is its runs in the journal: each one's id is made of the job's name, an index and the prompt."""

import hashlib
from typing import Any, NamedTuple

import msgspec

from ..errors import UsageError
from ..loop.budget import Purse
from ..loop.log import Log, decode_facts, replayed
from ..loop.plan import Plan
from ..loop.run import Run
from ..threads import in_thread
from ..wire.json import decode, plain


class Placed(NamedTuple):
    """A prompt that its job knows by `place` instead of its index, so that the prompts around it may change."""

    place: int
    prompt: Any


class Job:
    def __init__(self, plan: Plan, name: str) -> None:
        if not (isinstance(name, str) and name):
            raise UsageError(f"job must be a name, not {name!r}.")
        if not plan.store:
            raise UsageError("A job keeps its progress in the journal. Pass journal= to Agent, or leave out job.")
        self._plan, self._store, self._name, self._key = plan, plan.store, name, _digest(name)
        self._again = False
        self.reached = 0
        """With a cost cap, how many prompts earlier goes got to."""

    async def open(self, purse: Purse | None) -> None:
        plan, prefix, key = self._plan, self._plan.prefix, f"job/{self._key}"
        output = plan.output and plan.output.instruction
        agent = _digest([prefix.model, prefix.system, prefix.tools, prefix.params, plan.tool_choice, output]).encode()
        stored = await self._store.get(key)
        self._again = stored is not None
        if (stored or await self._store.put(key, agent, replace=False)) != agent:
            raise UsageError(
                f"Job {self._name!r} was begun with another model, system prompt, tools or parameters, so its answers "
                "would be mixed. Give the job a new name, or restore the agent."
            )
        if purse and self._again:
            await in_thread(self._charge, purse)

    def _charge(self, purse: Purse) -> None:
        """All of it first: an early prompt must not spend what later ones already have."""
        for entry in self._store.list(prefix=f"job_{self._key}_"):
            if run := self._load(entry.id):
                purse.charge(run._state.bills)
                self.reached = max(self.reached, int(entry.id.split("_")[2]) + 1)

    def run_id(self, index: int, prompt: Any) -> str:
        return f"job_{self._key}_{index}_{_digest(prompt)}"

    async def settled(self, run_id: str) -> Run[Any] | None:
        """The stored run, if this go has nothing to add. It is only read, so leaving early cannot cancel its wait."""
        run = await in_thread(self._load, run_id) if self._again else None
        if run and run.status == "waiting":
            return None if self._plan.hooks.approver and any(c.reason == "approval" for c in run.pending) else run
        return run if run and run.status in ("done", "refused") else None

    def _load(self, run_id: str) -> Run[Any] | None:
        try:
            facts = decode_facts(self._store, run_id, self._store.read(run_id))
        except UsageError:
            return None
        return Run(Log(run_id, self._store, facts), self._plan.output, replayed(run_id, facts))

    async def ledger(self) -> dict[str, str]:
        ledger: dict[str, str] = decode(await self._store.get(f"job/{self._key}/batches") or b"{}")
        return ledger

    async def save_ledger(self, encoded: bytes) -> None:
        await self._store.put(f"job/{self._key}/batches", encoded)


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(plain(value), order="sorted")).hexdigest()[:16]
