"""Gives a driver that holds its run: a new one, or a stored one with decisions. Misuse is refused before any write."""

import os
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from ..limits import Limits
from ..threads import in_thread
from ..tools.call import Decision
from ..wire.json import JSON, plain
from ..wire.request import MAX_MARKERS, markers
from . import choice
from .decisions import check_fit, decide, resumed
from .driver import Driver
from .facts import Fact, Said, Started
from .log import Log, decode_facts, wholes
from .plan import Plan
from .run import Run
from .state import State, apply, conversation, replay


async def begin(plan: Plan, prompt: Any, history: Any, deps: Any, run_id: str | None, tool_choice: Any) -> Driver:
    facts = first_facts(plan, prompt, history, tool_choice)
    if run_id is not None and not (isinstance(run_id, str) and run_id):
        raise UsageError(f"run_id must be text that is not empty, not {run_id!r}.")
    if plan.store and run_id:
        log = await _claim(plan.store, run_id, create=True)
    else:
        id = run_id or f"run_{os.urandom(12).hex()}"
        log = Log(id, plan.store, []).hold(plan.store.begin(id) if plan.store else None)
    if not log.facts:
        for fact in facts:
            log.append(fact)
        return Driver(plan, log, replay(facts), deps, plan.limits)
    if log.facts[0].prompt != facts[0].prompt:  # type: ignore[union-attr]
        await log.release()
        raise UsageError(f"Run {run_id} was started with another prompt. Use a new run_id, or resume it.")
    return await _reopen(plan, log, {}, deps, plan.limits)


async def resume(
    plan: Plan, run: "Run[Any] | str", decisions: Mapping[str, Decision] | None, deps: Any, limits: Limits | None
) -> Driver:
    if not isinstance(run, Run | str) or not isinstance(decisions or {}, Mapping):
        raise UsageError("resume takes a Run or its id, and decisions as a dict from call id to decision.")
    store = run._log.store if isinstance(run, Run) else plan.store
    if store:
        log = await _claim(store, run.id if isinstance(run, Run) else run, create=False)
    elif isinstance(run, Run):
        log = run._log.hold()
    else:
        raise UsageError(f"Run {run} cannot be found without a journal. Pass journal= to Agent, or the Run itself.")
    return await _reopen(plan, log, decisions or {}, deps, limits or plan.limits)


def first_facts(plan: Plan, prompt: Any, history: Any, tool_choice: Any) -> list[Fact]:
    prefix, prompt = plan.prefix, _content(prompt)
    chosen = plan.tool_choice if tool_choice is None else choice.parse(tool_choice, plan.tools, prefix.tools)
    past = _past(plan, history, prompt)
    facts: list[Fact] = [
        Started(os.urandom(16).hex(), prefix.model, prompt, prefix.system, prefix.tools, chosen, **past)
    ]
    if plan.output and plan.output.instruction:
        facts.append(Said(plan.output.instruction))
    return facts


def _content(prompt: Any) -> str | list[JSON]:
    try:
        content = plain([prompt] if isinstance(prompt, Mapping) else prompt)
    except TypeError as error:
        raise UsageError(f"The prompt must be text or a list of content blocks: {error}.") from None
    if isinstance(content, list):
        if any(isinstance(block, dict) and "role" in block for block in content):
            raise UsageError("The prompt is a list of messages. Pass those as history=, and the new content as prompt.")
        content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
        if not all(isinstance(block, dict) and "type" in block for block in content):
            raise UsageError("Each block of the prompt must be text, or a dict with a type.")
        if any(block["type"] != "text" or str(block.get("text") or "").strip() for block in content):
            return content
    elif not isinstance(content, str) or isinstance(prompt, bytes):
        raise UsageError(f"The prompt must be text or a list of content blocks, not a {type(prompt).__name__}.")
    elif content.strip():
        return content
    raise UsageError("The prompt is empty; give it some text.")


def _past(plan: Plan, history: Any, prompt: str | list[JSON]) -> JSON:
    """The fields of `Started` that say what came before the prompt."""
    past: JSON = {}
    messages, trusted = history or [], not history
    if isinstance(history, Run):
        if history.status in ("waiting", "running") or history._state.open:
            raise UsageError(
                f"Run {history.id} is {history.status} with calls to finish, so it is no history yet. Resume it."
            )
        messages, trusted = conversation(history._state), not history._state.server_calls
        past = {"history": messages, "wholes": wholes(history._state)}
        if plan.store and history._log.store == plan.store:
            past["parent"] = history.id, history._count
    elif isinstance(messages, str | Mapping):
        raise UsageError(f"history must be an earlier Run or a list of messages, not a {type(history).__name__}.")
    if trusted and isinstance(prompt, str):
        return past
    from ..wire.repair import repair_history

    whole = [*messages, {"role": "user", "content": prompt}]
    mended = repair_history(whole)
    _drop_oldest_markers(mended, MAX_MARKERS - len(plan.prefix.markers))
    if trusted and mended == whole:
        return past
    return {"history": mended, "holds_prompt": True, "wholes": past.get("wholes", {})}


def _drop_oldest_markers(messages: list[JSON], room: int) -> None:
    extra = len(list(markers(messages))) - room
    for item in messages if extra > 0 else ():
        if isinstance(item.get("content"), list):
            inner = len(list(markers(item["content"])))
            _drop_oldest_markers(item["content"], max(0, inner - extra))
            extra -= inner
        if extra > 0 and item.pop("cache_control", None):
            extra -= 1


async def _claim(store: Any, id: str, *, create: bool) -> Log:
    claim = await store.claim(id, create=create)
    try:
        facts = await in_thread(decode_facts, store, id, claim.facts) if claim.facts else []
    except BaseException:
        await claim.release()
        raise
    claim.facts = []
    return Log(id, store, facts).hold(claim)


async def _reopen(plan: Plan, log: Log, decisions: Mapping[str, Decision], deps: Any, limits: Limits) -> Driver:
    try:
        state = replay(log.facts)
        driver = Driver(plan, log, state, deps, limits)
        if not (state.stopped and state.stopped.status in ("done", "refused")):
            for fact in _reopening_facts(driver, state, decisions):
                log.append(fact)
                driver.after_decision(fact)
    except BaseException:
        await log.release()
        raise
    return driver


def _reopening_facts(driver: Driver, state: State, decisions: Mapping[str, Decision]) -> list[Fact]:
    tools = driver.plan.tools
    facts: list[Fact] = [resumed(tools, state)]
    apply(state, facts[0])
    for id, decision in decisions.items():
        if fact := decide(tools, state, id, decision, driver.calls.encode):
            apply(state, fact)
            facts.append(fact)
    for call in () if decisions else [state.calls[id] for id in state.open]:
        if call.status == "waiting":
            check_fit(tools, call)
    return facts
