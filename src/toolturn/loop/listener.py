"""Follows one reply as it streams: tells listeners, and starts the read-only calls that are already complete."""

from typing import TYPE_CHECKING

from ..tools.call import call_of
from ..wire.json import JSON, clean
from ..wire.stream import Reply
from . import choice
from .decisions import inner_plan
from .events import CallEvent, InputEvent, RetractEvent, TextEvent, ThinkingEvent
from .verdict import call_id

if TYPE_CHECKING:
    from .driver import Driver


class Listener:
    def __init__(self, driver: "Driver", *, aside: bool = False) -> None:
        """`aside`: the reply is not part of the conversation."""
        self.reply = Reply(self)
        self._driver, self._emit = driver, None if aside else driver.emit
        self._ids: dict[int, str] = {}
        self._taken: set[str] = set()
        self._written: int | None = None
        """The index of the call that is being written."""
        self._eager = not aside
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._last_start = 0
        """Where in `_text` the latest block begins."""

    def opened(self, index: int, block: JSON) -> None:
        if block["type"] == "fallback":
            self.retract("fallback", text=False)
        elif self._written is not None:
            self._eager = self._eager and self._start_early(self._written)
        if block["type"] == "web_fetch_tool_result":  # It may hold a PDF, which leaves less room for later results.
            self._eager = False
        self._written, self._last_start = None, len(self._text)
        if block["type"] == "tool_use":
            id = self._ids[index] = call_id(block["id"], self._driver.state.calls, self._taken)
            self._eager = self._eager and id == block["id"]
            self._taken.add(id)
            self._written = index
            if self._emit:
                self._emit(CallEvent(id, block["name"]))

    def grew(self, index: int, block: JSON, parts: list[str], start: int) -> None:
        emit = self._emit
        if emit is None:
            return
        if index in self._ids:
            # Deltas that came together are thinned out as the input grows: a reader may parse it at every event.
            while start < len(parts):
                end = min(len(parts), start + 1 + start // 16)
                emit(InputEvent(self._ids[index], block["name"], parts, start, end))
                start = end
        elif block["type"] == "text":
            for text in parts[start:]:
                self._text.append(text := clean(text))
                emit(TextEvent(text))
        elif block["type"] == "thinking":
            for text in parts[start:]:
                self._thinking.append(text := clean(text))
                emit(ThinkingEvent(text))

    def retract(self, reason: str, *, text: bool = True) -> None:
        self._driver.calls.void_early()
        if self._emit and self.reply.message:
            said, thought = "".join(self._text) if text else "", "".join(self._thinking)
            self._emit(RetractEvent(reason, said, list(self._ids.values()), thought))
        self._ids, self._taken, self._thinking = {}, set(), []

    def retract_missing(self, kept: list[str]) -> None:
        if self._emit and (gone := self._taken.difference(kept)):
            self._emit(RetractEvent("duplicate", "", sorted(gone)))
        if self._emit and (cut := self._text[self._last_start :]) and not self.reply.content[-1].get("text"):
            self._emit(RetractEvent("incomplete", "".join(cut), []))  # The resumed reply repeats it.

    def _start_early(self, index: int) -> bool:
        driver, block = self._driver, self.reply.content[index]
        call = call_of(block, self._ids[index])
        tool = driver.calls.tools.get(call.tool_name)
        if not (tool and tool.read_only and not (tool.background or inner_plan(tool)) and self.reply.complete(index)):
            return False
        if choice.bars(driver.state.start.tool_choice, driver.state.forcing, call.name, len(self._taken) - 1):
            return False
        driver.calls.submit_early(call)
        return True
