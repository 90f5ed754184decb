"""One request: within the limits, streamed, judged and recorded. A failure is recorded too, and the loop asks again.

This is the only retry policy. It is not in the transports because a reply can fail after half of it was shown.
"""

import asyncio
import random
import re
from typing import TYPE_CHECKING

from .. import tracing
from ..errors import APIError
from ..wire.content import strip_thinking
from ..wire.request import Request
from . import choice
from .facts import Asked, Ending, Replied, Said, ThinkingDropped
from .listener import Listener
from .requests import Requests
from .state import next_tag
from .verdict import billed_model, judge

if TYPE_CHECKING:
    from .driver import Driver

FIRST_DELAY, LONGEST_DELAY = 0.5, 8
MAX_DOUBLINGS = 2
NEARLY_FULL = 0.8

_BOUND_THINKING = re.compile(r"bound to a different conversation|Invalid `signature` in `thinking`")
_EXPIRED = "Container not found"
_PLACE = re.compile(r"messages\.(\d+)\.content\.(\d+)")
_TOO_LONG = re.compile(r"prompt is too long(?:: (\d+) tokens > (\d+))?")


class Asker:
    def __init__(self, driver: "Driver") -> None:
        self.driver, self.state, self.plan = driver, driver.state, driver.plan
        self.requests = Requests(self.plan.prefix, self.state)
        self.overflow: tuple[APIError, int] | None = None
        """The API's refusal of the history as too long, and its count of the tokens."""

    async def ask(self) -> Ending | None:
        """An ending if a limit forbids the request."""
        driver, state, requests = self.driver, self.state, self.requests
        if state.turns >= driver.limits.turns:
            return Ending("limit", "turns")
        forcing = state.forcing and self._can_force()
        if state.forcing and not forcing and not state.in_words:
            driver.record(Said(choice.in_words(state.start.tool_choice or {}), "tool_choice"))
        await driver.calls.report_progress()
        driver.record(Asked())
        requests.catch_up()
        window = state.window or requests.prefix.traits.context_window
        if window and (self.overflow or (requests.measured and requests.tokens > window * NEARLY_FULL)):
            from .summary import make_room

            if (step := await make_room(self, window)) != "send":
                return step
        wanted = state.max_tokens or requests.prefix.max_tokens
        max_tokens, binding = await driver.allowance.output_tokens(requests.tokens, wanted)
        if binding and max_tokens <= requests.prefix.thinking_budget:
            return binding
        listener = Listener(driver)
        if error := await self.send(requests.next(max_tokens, forcing), listener):
            if forcing and error.status == 400 and "tool_choice" in str(error):
                self.plan.refused.add("forcing")
                return None
            return await self.recover(error)
        self._record_reply(listener, None if binding else self._more_tokens(wanted))
        return binding if state.ending == ("limit", "max_tokens") else None

    async def send(self, request: Request, listener: Listener) -> APIError | None:
        """One attempt. If it fails, what it was billed is recorded and listeners are told."""
        await self.driver.log.save()
        idle = self.driver.limits.idle_seconds
        request = request._replace(tag=next_tag(self.state))
        try:
            with tracing.span("chat", request.model, of=self.plan.prefix) as span:
                try:
                    await self.plan.transport.send(request, listener.reply, idle, self.driver.allowance.seconds_left())
                finally:
                    if span:
                        span.request(self.driver.log.id, request, listener.reply.message)
        except APIError as error:
            self._record_failure(listener, "api" if error.retryable else error.type, error)
            return error
        except asyncio.CancelledError:
            self._record_failure(listener, "cancelled", None)
            raise
        return None

    async def recover(self, error: APIError) -> Ending | None:
        """Get ready to ask again, or raise."""
        driver = self.driver
        if not error.retryable:
            if _EXPIRED in str(error) and self.state.faults.get("container") == 1:
                driver.notice("The container has expired, so its files and variables are gone.")
                return None
            if _TOO_LONG.search(str(error)) or (_BOUND_THINKING.search(str(error)) and self._drop_thinking(str(error))):
                return None
            raise error
        failures = self.state.faults.get("api", 0)
        if failures > driver.limits.retries and driver.allowance.seconds_left() > 0:
            raise error
        backoff = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(failures - 1, 10)) * random.uniform(0.5, 1)
        delay = backoff if error.retry_after is None else error.retry_after + min(backoff, error.retry_after) / 4
        if delay >= driver.allowance.seconds_left():
            return Ending("limit", "seconds")
        if (error.retry_after or 0) > driver.limits.idle_seconds:
            error.args = (f"{error} It asks for a wait of {error.retry_after:.0f} s; resume the run after that.",)
            raise error
        driver.notice(f"{error} Retry {failures} of {driver.limits.retries} in {delay:.1f} s.")
        await asyncio.sleep(delay)
        return None

    def _can_force(self) -> bool:
        prefix = self.plan.prefix
        return prefix.traits.forcing and not prefix.thinking_budget and "forcing" not in self.plan.refused

    def _more_tokens(self, wanted: int) -> int | None:
        prefix = self.plan.prefix
        more = min(2 * wanted, prefix.max_tokens << MAX_DOUBLINGS, prefix.traits.max_tokens or 2 * wanted)
        return more if more > wanted and "max_tokens" not in prefix.params else None

    def _record_reply(self, listener: Listener, more_tokens: int | None) -> None:
        driver = self.driver
        fact = judge(self.state, listener.reply, self.plan.prefix.model, self.plan.output, more_tokens)
        driver.record(fact)
        if fact.content:
            driver.calls.media.replied(fact.content)
            listener.retract_missing(fact.calls)
        else:
            listener.retract(fact.fault or fact.stop_reason or "")
        driver.calls.adopt_early()
        for id in fact.barred:
            driver.calls.announce(id)
        if fact.fault and not fact.paused and not fact.ending:
            driver.notice(f"The reply could not be used ({fact.fault.replace('_', ' ')}); asking again.")

    def _record_failure(self, listener: Listener, fault: str, error: APIError | None) -> None:
        message, window = listener.reply.message, None
        if error and not error.retryable and (too_long := _TOO_LONG.search(str(error))):
            tokens = int(too_long[1] or self.requests.tokens)
            fault, window, self.overflow = "too_long", int(too_long[2] or tokens * 0.9), (error, tokens)
        elif error and _EXPIRED in str(error) and not self.state.server_calls:
            fault = "container"
        listener.retract(error.type if error else fault)
        model, usage = billed_model(self.plan.prefix.model, message), message.get("usage", {})
        self.driver.record(Replied(model, usage, fault=fault, error=str(error) if error else None, window=window))

    def _drop_thinking(self, refusal: str) -> bool:
        named = _PLACE.search(refusal)
        for place in [(int(named[1]), int(named[2])), (0, 0)] if named else [(0, 0)]:
            if strip_thinking(self.state.messages, place) != self.state.messages:
                self.driver.record(ThinkingDropped(place))
                self.driver.notice("The API refused earlier thinking as bound to another prefix, so it is dropped.")
                return True
        return False
