"""The loop, written once: do what is due, record what happened, repeat. Every way to run an agent is a view of it.

However `drive` ends, nothing is left running, every started call has a result, and the run has a status.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from .. import tracing
from ..blocking import wait
from ..errors import APIError, ToolturnError, UsageError
from ..limits import Limits
from ..logger import logger
from ..tools.vetting import ask
from . import toolchanges
from .asking import Asker
from .budget import Allowance
from .calls import Calls
from .decisions import decide
from .events import Event, NoticeEvent
from .facts import Ending, Fact, Nested, Stopped
from .log import Log
from .plan import Plan
from .run import Run
from .state import State, apply, due, held_up, pending, replay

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
        """What a call could not get past, such as the `APIError` of an agent that is used as a tool."""
        self.closing = False
        self.allowance: Allowance = Allowance(
            limits, state, plan.prefix, plan.purse, parent[0].allowance if parent else None
        )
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
            error.run = Run(self.log, self.state, self.plan.output)  # type: ignore[attr-defined]
            raise
        return Run(self.log, self.state, self.plan.output)

    async def drive(self) -> None:
        ending, billed = CANCELLED, len(self.state.bills)
        with tracing.span("invoke_agent", of=self.plan.prefix) as self.calls.span:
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
                    self._stop(ending, billed)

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
                    return held_up(state)
            elif step == "wait_for_news":
                await self.changed()
            else:
                if self.caught_up and step.status == "done":
                    await self.caught_up()
                if due(state) == step:
                    return step
        return CANCELLED

    def _stop(self, ending: Ending, billed: int) -> None:
        if ending is CANCELLED:
            step = due(self.state)
            ending = step if isinstance(step, Ending) else CANCELLED  # Too late to cancel.
            self.calls.close_open()
        self.record(Stopped(*ending))
        if span := self.calls.span:
            span.run(self.log.id, *ending, self.state.bills[billed:])

    async def _ask_approver(self) -> bool:
        """Whether any call was decided."""
        await self.log.save()
        if self.failure:
            raise self.failure
        approver, decided = self.plan.hooks.approver, False
        for call in pending(self.state):
            if approver and call.reason == "approval" and (decision := await ask(approver, call)):
                try:
                    fact = decide(self.calls.tools, self.state, call.id, decision, self.calls.encode, self.log.added)
                except ToolturnError as error:
                    self.notice(str(error))
                else:
                    if fact and self.calls.deps is None and self.log.start.has_deps:
                        self.calls.check_open(self.calls.tools, replay([fact], self.state))
                    decided |= self.decided(fact)
        return decided

    def decided(self, fact: Fact | None) -> bool:
        if fact:
            self.record(fact)
            self.calls.decided(fact)
        return fact is not None

    def record(self, fact: Fact) -> None:
        self.allowance.settle(fact)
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

    def changed(self) -> asyncio.Future[None]:
        """Done at the next `wake`."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
