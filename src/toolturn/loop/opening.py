"""Gives a driver that holds its run: a new one, or a stored one with decisions. Misuse is refused before any write."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from ..errors import DefinitionError, RunBusy, UsageError
from ..limits import Limits, checked
from ..threads import in_thread
from ..tools.call import Answer, Approve, Decision, Deny
from ..wire.content import has_background_calls
from ..wire.json import decode, without
from . import choice
from .background import declares_wait, wait_tool
from .budget import check_price
from .decisions import check_fit, decide, resumed
from .driver import Driver
from .facts import Fact, Started
from .log import Log
from .past import content_of, past
from .plan import Plan
from .run import Run
from .state import State, apply, next_tag, replay
from .stored import decode_facts, is_stored, job_key, ledger_key, replayed

LogT = TypeVar("LogT", bound=Log)


async def begin(plan: Plan, prompt: Any, history: Any, deps: Any, run_id: str | None, tool_choice: Any) -> Driver:
    start = replace(started(plan, prompt, history, tool_choice), has_deps=deps is not None)
    if run_id is not None and not (isinstance(run_id, str) and run_id):
        raise UsageError(f"run_id must be text that is not empty, not {run_id!r}.")
    if plan.store and start.parent and not await in_thread(is_stored, history._log, history._count):
        start = replace(start, parent=None)
    if plan.store and run_id:
        log = await claim(Log(run_id, plan.store, []), create=True)
    else:
        id = run_id or f"run_{os.urandom(12).hex()}"
        log = Log(id, plan.store, []).hold(plan.store.begin(id) if plan.store else None)
    if isinstance(history, Run):
        log.stuck = list(history._log.stuck)
    if not log.facts:
        log.append(start)
        return Driver(plan, log, replay([start]), deps, plan.limits)
    if (log.start.prompt, log.start.history) != (start.prompt, start.history):
        await log.release()
        raise UsageError(f"Run {run_id} was started with another prompt or history. Use a new run_id, or resume it.")
    return await _reopen(plan, log, {}, deps, plan.limits)


async def resume(
    plan: Plan, run: "Run[Any] | str", decisions: Mapping[str, Decision] | None, deps: Any, limits: Limits | None
) -> Driver:
    if not isinstance(run, Run | str) or not isinstance(decisions or {}, Mapping):
        raise UsageError("resume takes a Run or its id, and decisions as a dict from call id to decision.")
    if limits is not None:
        check_price(checked(limits, UsageError), plan.prefix.model)
    store = run._log.store if isinstance(run, Run) else plan.store
    if store:
        log = await claim(Log(run.id if isinstance(run, Run) else run, store, []), create=False)
        if isinstance(run, Run):
            log.added, log.stuck = run._log.added, run._log.stuck
    elif isinstance(run, Run):
        log = run._log.hold()
    else:
        raise UsageError(f"Run {run} cannot be found without a journal. Pass journal= to Agent, or the Run itself.")
    return await _reopen(plan, log, decisions or {}, deps, limits or plan.limits, alone=True)


def started(plan: Plan, prompt: Any, history: Any, tool_choice: Any) -> Started:
    prefix, tools = plan.prefix, plan.prefix.tools
    chosen = plan.tool_choice if tool_choice is None else choice.parse(tool_choice, plan.tools, tools)
    before = past(plan, history, content_of(prompt))
    if "history" in before and not declares_wait(tools) and has_background_calls(before["history"]):
        tools = [*tools, wait_tool().definition]  # The API wants it for as long as such calls are in the history.
    if chosen and chosen["type"] == "tool":  # The model cannot be made to call a tool that it has not been shown.
        tools = [without(tool, "defer_loading") if tool.get("name") == chosen["name"] else tool for tool in tools]
    instruction = plan.output.instruction if plan.output else None
    key = os.urandom(16).hex()
    before |= {"system": prefix.system, "tools": tools, "tool_choice": chosen, "instruction": instruction}
    return Started(key, prefix.model, **before)


async def claim(log: LogT, *, create: bool) -> LogT:
    """Take hold of a stored run, and fill its log."""
    assert log.store
    held = await log.store.claim(log.id, create=create)
    try:
        log.facts = await in_thread(decode_facts, log.store, log.id, held.facts) if held.facts else []
    except BaseException:
        await held.release()
        raise
    held.facts = []
    return log.hold(held)


def check_agent(driver: Driver, remedy: str) -> None:
    declared = [each["name"] for each in driver.state.start.tools if "input_schema" in each]
    if declared and driver.plan.tools.keys().isdisjoint(declared):
        raise DefinitionError(
            f"This agent has none of the tools of run {driver.log.id}, such as {declared[0]}. {remedy}"
        )


async def _reopen(
    plan: Plan, log: Log, decisions: Mapping[str, Decision], deps: Any, limits: Limits, *, alone: bool = False
) -> Driver:
    """`alone`: apart from its job, if it has one."""
    try:
        driver = Driver(plan, log, state := replayed(log.id, log.facts), deps, limits)
        if state.stopped and state.stopped.status in ("done", "refused"):
            return driver
        if alone:
            await _refuse_if_ordered(log, state)
        earlier = await _earlier_orders(driver)
        for fact in _reopening_facts(driver, *(({}, {}) if driver.calls.stopping else (earlier, decisions))):
            log.append(fact)
            driver.calls.decided(fact)
    except BaseException:
        await log.release()
        raise
    return driver


async def _refuse_if_ordered(log: Log, state: State) -> None:
    """Only its job can collect a reply that waits in a batch. Asking again would pay twice."""
    ledger = await log.store.get(ledger_key(key)) if log.store and (key := job_key(log.id)) else None
    if ledger and next_tag(state) in decode(ledger):
        raise RunBusy(f"The next reply of run {log.id} is ordered in a batch. Run its job again to collect it.")


async def _earlier_orders(driver: Driver) -> dict[str, Decision]:
    """What a client left for a worker that has not come yet."""
    if not driver.log.store:
        return {}
    from .orders import Orders

    orders = Orders(driver.plan, driver.log, driver.state)
    driver.calls.stopping = await orders.cancelled()
    return await orders.decisions()


def _reopening_facts(driver: Driver, earlier: Mapping[str, Decision], decisions: Mapping[str, Decision]) -> list[Fact]:
    """They are applied here, and stored only if none is refused."""
    state, tools = driver.state, driver.calls.tools
    facts: list[Fact] = [resumed(tools, state)]
    apply(state, facts[0])

    def take(id: str, decision: Decision) -> None:
        if fact := decide(tools, state, id, decision, driver.calls.encode, driver.log.added):
            apply(state, fact)
            facts.append(fact)

    for id, order in earlier.items():
        rivals = [each for other, each in decisions.items() if str(other).partition("~")[0] == id.partition("~")[0]]
        if any(isinstance(each, Deny) for each in rivals):  # Nothing has run yet, so the safe one can win.
            continue
        try:
            take(id, order)
        except (DefinitionError, UsageError):  # This agent's tools are not those that it was given for.
            edits = isinstance(order, Approve) and order.input is not None
            if edits and not any(isinstance(each, Answer) for each in rivals):
                raise  # Or another approval could run the input that it replaced.
    for id, decision in decisions.items():
        take(id, decision)
    driver.calls.check_open(tools, state)
    if not decisions:
        for call in map(state.calls.__getitem__, state.open):
            if call.status == "waiting":
                check_fit(tools, call)
        check_agent(driver, "Resume it with its own.")
    return facts
