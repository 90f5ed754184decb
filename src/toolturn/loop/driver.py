"""The loop, written once: do what is due, record what happened, repeat. Every way to run an agent is a view of it.

However `drive` ends, nothing is left running, every started call has a result, and the run has a status.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from .. import tracing
from ..blocking import wait
from ..errors import APIError, ToolturnError, UsageError
from ..limits import Limits
from ..tools.vetting import ask
from ..tools.vetting import log as logger
from ..wire.usage import Bill, total
from . import toolchanges
from .asking import Asker
from .budget import Budget, Purse
from .calls import Calls
from .decisions import decide
from .events import Event, NoticeEvent
from .facts import Ending, Fact, Nested, Replied, Stopped
from .log import Log
from .plan import Plan
from .run import Run
from .state import State, apply, due, limit_inside, pending

JOB_OUT_OF_MONEY = Ending("limit", "max_cost")
CANCELLED = Ending("cancelled")


class Driver:
    def __init__(
        self, plan: Plan, log: Log, state: State, deps: Any, limits: Limits, parent: "tuple[Driver, str] | None" = None
    ) -> None:
        """`parent`: the driver and the call that this run serves."""
        self.plan, self.log, self.state, self.limits, self.parent = plan, log, state, limits, parent
        self.emit: Callable[[Event], None] | None = None
        self.caught_up: Callable[[], Awaitable[None]] | None = None
        """Returns once the listener has seen every event, and so had its chance to say more."""
        self.failure: ToolturnError | None = None
        """What an agent that is used as a tool could not get past."""
        self.closing = False
        self.budgets: list[Budget] = list(parent[0].budgets) if parent else []
        if limits.tokens is not None or limits.cost is not None:
            self.budgets.append(Budget(limits, state.bills))
        self.purse: Purse | None = parent[0].purse if parent else plan.purse
        self.calls = Calls(self, deps)
        self._asker = Asker(self)
        self._waiters: list[asyncio.Future[None]] = []

    async def run(self) -> Run[Any]:
        """Drive the run, let go of it, and return it. An exception carries it as `run`."""
        try:
            try:
                if not self.state.stopped:
                    await self.drive()
            finally:
                self.closing = True
                await self.log.release()
        except BaseException as error:
            error.run = Run(self.log, self.plan.output, self.state)  # type: ignore[attr-defined]
            raise
        return Run(self.log, self.plan.output, self.state)

    async def drive(self) -> None:
        with tracing.span(
            "invoke_agent", "", platform=self.plan.transport.platform, model=self.plan.prefix.model
        ) as span:
            self.calls.span, billed = span, len(self.state.bills)
            try:
                await self._drive()
            finally:
                if span:
                    self._describe(span, billed)

    def _describe(self, span: tracing.Span, billed: int) -> None:
        ending = self.state.stopped or CANCELLED
        span.set({"conversation.id": self.log.id})
        span.usage(total(self.state.bills[billed:]))
        span.span.set_attribute("toolturn.run.status", ending.status)
        if ending.status == "failed":
            span.fail(ending.reason or "failed")

    async def _drive(self) -> None:
        ending = CANCELLED
        try:
            try:
                ending = await self._advance()
            except Exception as error:
                await self.calls.drain()
                ending = Ending("failed", error.type if isinstance(error, APIError) else type(error).__name__)
                raise
        finally:
            self.closing = True
            try:
                await self.calls.stop()
            finally:
                self._stop(ending)

    async def _advance(self) -> Ending:
        state = self.state
        while not self.calls.stopping:
            step = due(state)
            if step == "ask":
                if ending := await self._asker.ask():
                    await self.calls.drain()
                    return ending
            elif step == "run_calls":
                if not await self.calls.run_open() and not await self._ask_approver():
                    await self.calls.drain()
                    reasons = {call.reason for call in pending(state)}
                    if not reasons and (limit := limit_inside(state)):
                        return limit
                    return Ending("waiting", "unknown_outcome" if "unknown_outcome" in reasons else "approval")
            elif step == "wait_for_news":
                await self.changed()
            else:
                if self.caught_up and step.status == "done":
                    await self.caught_up()
                if due(state) == step:
                    return step
        return CANCELLED

    def _stop(self, ending: Ending) -> None:
        if ending is CANCELLED:
            step = due(self.state)
            ending = step if isinstance(step, Ending) else CANCELLED  # Too late to cancel.
            self.calls.close_open()
        self.record(Stopped(*ending))

    async def _ask_approver(self) -> bool:
        """Whether any call was decided."""
        await self.log.save()
        if self.failure:
            raise self.failure
        approver, decided = self.plan.hooks.approver, False
        for call in pending(self.state) if approver else ():
            if approver and call.reason == "approval" and (decision := await ask(approver, call)):
                try:
                    fact = decide(self.calls.tools, self.state, call.id, decision, self.calls.encode, self.log.added)
                except ToolturnError as error:
                    self.notice(str(error))
                else:
                    decided |= self.decided(fact)
        return decided

    def decided(self, fact: Fact | None) -> bool:
        if fact:
            self.record(fact)
            self.calls.decided(fact)
        return fact is not None

    def record(self, fact: Fact) -> None:
        if self.purse and isinstance(fact, Replied | Stopped):
            self.purse.release(self)
            if isinstance(fact, Replied) and fact.usage:
                self.purse.charge([Bill(fact.model, fact.usage, fact.at)])
        if self.parent:
            self.parent[0].record(Nested(self.parent[1], fact))
        else:
            apply(self.state, fact)
            self.log.append(fact)

    def on_loop(self, action: Callable[[], None]) -> None:
        """Do something to the live run, from any thread."""

        def act() -> None:
            if self.closing:
                raise UsageError("The run has ended, so it was not changed. Start another with it as history=.")
            action()
            self.wake()

        async def act_there() -> None:
            act()

        if self.closing or asyncio._get_running_loop() is self.calls.loop:
            act()
        else:
            wait(act_there(), self.calls.loop)

    def add_tools(self, tools: Iterable[Any]) -> None:
        def add() -> None:
            self.log.added.setdefault(self.state.start.key, {}).update(toolchanges.add(self, tools))

        self.on_loop(add)

    def remove_tools(self, tools: Iterable[Any]) -> None:
        self.on_loop(lambda: toolchanges.remove(self, tools))

    def notice(self, text: str) -> None:
        logger.info("Run %s: %s", self.log.id, text)
        if self.emit:
            self.emit(NoticeEvent(text))

    def cancelled_above(self) -> bool:
        return self.parent is not None and (self.parent[0].calls.stopping or self.parent[0].cancelled_above())

    def seconds_left(self, now: float) -> float:
        limit, state = self.limits.seconds, self.state
        left = math.inf if limit is None else limit - state.seconds - (now - state.at)
        return min(left, self.parent[0].seconds_left(now)) if self.parent else left

    async def allows(self, input_tokens: int, max_tokens: int) -> tuple[int, Ending | None]:
        """How much output the limits leave room for, and the one that holds it below `max_tokens`, if any."""
        now = time.time()
        if self.seconds_left(now) <= 0:
            return 0, Ending("limit", "seconds")
        if self.budgets and self.state.turns > len(self.state.bills):
            raise UsageError("The server reports no usage, so Limits.tokens and cost cannot be kept; use Limits.turns.")
        rooms = [room for budget in self.budgets for room in budget.allows(self.plan.prefix.model, input_tokens, now)]
        room, binding = min(rooms) if rooms and min(rooms)[0] < max_tokens else (max_tokens, None)
        if self.purse and room > 0:
            affordable = await self.purse.reserve(self, self.plan.prefix.model, input_tokens, room)
            return (affordable, JOB_OUT_OF_MONEY) if affordable < room else (room, binding)
        return room, binding

    def bound_from_above(self, ending: Ending) -> bool:
        """Whether this is the limit of a run that called this one, and not its own."""
        if self.parent is None:
            return False
        caller, now, model = self.parent[0], time.time(), self.plan.prefix.model
        if ending == ("limit", "seconds"):
            return self.seconds_left(now) == caller.seconds_left(now)
        rooms = [
            (room, budget in caller.budgets)
            for budget in self.budgets
            for room, limit in budget.allows(model, 0, now)
            if limit == ending
        ]
        return min(rooms)[1] if rooms else ending == JOB_OUT_OF_MONEY

    def changed(self) -> asyncio.Future[None]:
        """Done at the next `wake`."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
