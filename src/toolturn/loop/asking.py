"""One request: within the limits, streamed, judged and recorded. A failure is recorded too, and the loop asks again.

This is the only retry policy. It is not in the transports because a reply can fail after half of it was shown.
"""

import asyncio
import random
import re
import time
from typing import TYPE_CHECKING

from ..errors import APIError
from ..wire.json import JSON, encode
from ..wire.request import Prefix, markers
from ..wire.usage import context_tokens, estimate
from . import choice
from .facts import Asked, Ending, Replied, Said, ThinkingDropped
from .listener import Listener
from .verdict import billed_model, judge

if TYPE_CHECKING:
    from .driver import Driver

FIRST_DELAY, LONGEST_DELAY = 0.5, 8
MAX_DOUBLINGS = 2

_BOUND_THINKING = re.compile(r"bound to a different conversation|Invalid `signature` in `thinking`")
_PLACE = re.compile(r"messages\.(\d+)\.content\.(\d+)")


class Asker:
    def __init__(self, driver: "Driver") -> None:
        self.driver, self.state, self.plan = driver, driver.state, driver.plan
        start, prefix = self.state.start, self.plan.prefix
        # A resumed run keeps what it began with: thinking and the cache are bound to it.
        same = start.tools == prefix.tools and start.system == prefix.system
        self.prefix: Prefix = prefix if same else prefix.replace(system=start.system, tools=start.tools)
        self._messages: list[JSON] | None = None
        self._encoded: list[bytes] = []
        self._marked: list[str] = []
        self._tokens = 0

    async def ask(self) -> Ending | None:
        """An ending if a limit forbids the request."""
        driver, state = self.driver, self.state
        if state.turns >= driver.limits.turns:
            return Ending("limit", "turns")
        forcing = state.forcing and self._can_force()
        if state.forcing and not forcing and not state.in_words:
            driver.record(Said(choice.in_words(state.start.tool_choice or {}), "tool_choice"))
        driver.calls.report_progress()
        driver.record(Asked())
        self._catch_up()
        wanted = state.max_tokens or self.prefix.max_tokens
        max_tokens, binding = driver.allows(self._tokens, wanted)
        if binding and max_tokens <= self.prefix.thinking_budget:
            return binding
        await driver.log.save()
        listener = Listener(driver)
        request = self.prefix.request(self._encoded, self._fields(max_tokens, forcing), self._marked)
        try:
            await self.plan.transport.send(request, listener.reply, driver.limits.idle_seconds)
        except BaseException as error:
            self._record_failure(listener, error)
            if not isinstance(error, APIError):
                raise
            return await self._recover(error, forcing)
        self._record_reply(listener, None if binding else self._more_tokens(wanted))
        return binding if state.ending == ("limit", "max_tokens") else None

    def _can_force(self) -> bool:
        return self.prefix.traits.forcing and not self.prefix.thinking_budget and "forcing" not in self.plan.refused

    def _more_tokens(self, wanted: int) -> int | None:
        more = min(2 * wanted, self.prefix.max_tokens << MAX_DOUBLINGS, self.prefix.traits.max_tokens or 2 * wanted)
        return more if more > wanted and "max_tokens" not in self.prefix.params else None

    def _catch_up(self) -> None:
        """Encode the messages that are new, and keep count of the tokens that the request will read."""
        messages = self.state.messages
        if messages is not self._messages:
            self._messages, self._encoded, self._marked = messages, [], []
            self._tokens = self.prefix.tokens
        for message in messages[len(self._encoded) :]:
            self._encoded.append(encoded := encode(message))
            last = self.state.last
            if last and message["content"] is last.content and (measured := context_tokens(last.usage)):
                self._tokens = measured
            else:
                self._tokens += estimate(encoded)
                if b'"cache_control"' in encoded:
                    self._marked += markers([message])

    def _fields(self, max_tokens: int, forcing: bool) -> JSON:
        state, params = self.state, self.prefix.params
        fields: JSON = {"max_tokens": max_tokens}
        if (asked := state.start.tool_choice) and self.prefix.tools:
            fields["tool_choice"] = asked if forcing else choice.relaxed(asked)
        container = params.get("container")
        if state.container and (state.server_calls or self.prefix.runs_code):
            container = container | {"id": state.container} if isinstance(container, dict) else state.container
        if container:
            fields["container"] = container
        if "resumption" in params:
            token = state.last.token if state.paused and state.last else None
            fields["resumption"] = params["resumption"] | ({"token": token} if token else {})
        return fields

    def _record_reply(self, listener: Listener, more_tokens: int | None) -> None:
        driver = self.driver
        fact = judge(self.state, listener.reply, self.prefix.model, self.plan.output, more_tokens)
        driver.record(fact)
        if fact.content:
            listener.retract_missing(fact.calls)
        else:
            listener.retract(fact.fault or fact.stop_reason or "")
        driver.calls.adopt_early()
        for id in fact.barred:
            driver.calls.announce(id)
        if fact.fault and not fact.paused and not fact.ending:
            driver.notice(f"The reply could not be used ({fact.fault.replace('_', ' ')}); asking again.")

    def _record_failure(self, listener: Listener, error: BaseException) -> None:
        message = listener.reply.message
        kind = error.type if isinstance(error, APIError) else "cancelled"
        counts = isinstance(error, APIError) and error.retryable
        listener.retract(kind)
        model = billed_model(self.prefix.model, message)
        self.driver.record(Replied(model, message.get("usage", {}), fault="api" if counts else kind, error=str(error)))

    async def _recover(self, error: APIError, forcing: bool) -> Ending | None:
        driver, state = self.driver, self.state
        if error.type == "invalid_request_error" or error.status == 400:
            if forcing and "tool_choice" in str(error):
                self.plan.refused.add("forcing")
                return None
            if _BOUND_THINKING.search(str(error)) and self._drop_thinking(str(error)):
                return None
        failures = state.faults.get("api", 0)
        if not error.retryable or failures > driver.limits.retries:
            raise error
        backoff = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(failures - 1, 10)) * random.uniform(0.5, 1)
        delay = backoff if error.retry_after is None else error.retry_after + min(backoff, error.retry_after) / 4
        if delay >= driver.seconds_left(time.time()):
            return Ending("limit", "seconds")
        if (error.retry_after or 0) > driver.limits.idle_seconds:
            error.args = (f"{error} It asks for a wait of {error.retry_after:.0f} s; resume the run after that.",)
            raise error
        driver.notice(f"{error} Retry {failures} of {driver.limits.retries} in {delay:.1f} s.")
        await asyncio.sleep(delay)
        return None

    def _drop_thinking(self, refusal: str) -> bool:
        from ..wire.repair import strip_thinking

        named = _PLACE.search(refusal)
        for place in [(int(named[1]), int(named[2])), (0, 0)] if named else [(0, 0)]:
            if strip_thinking(self.state.messages, place) != self.state.messages:
                self.driver.record(ThinkingDropped(place))
                self.driver.notice(
                    "Earlier thinking was bound to other tools or another system prompt, and is dropped."
                )
                return True
        return False
