"""A run's events on the screen. Text is printed for good only once its reply is whole.

Until then it stands, with the calls in flight, in a region that is redrawn, so text that is taken back leaves no trace.
Where there is no terminal there is no such region.
"""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from ..loop.events import Event, InputEvent
from ..tools.call import Call
from .terminal import line, safe

_MARKS = {
    "ok": ("✓", "green"),
    "error": ("✗", "red"),
    "not_run": ("✗", "red"),
    "waiting": ("?", "yellow"),
    "unknown": ("?", "yellow"),
}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


@dataclass(eq=False)
class _Flight:
    id: str
    name: str
    input: InputEvent | dict[str, Any] = field(default_factory=dict)
    progress: str = ""


def text_of(content: Any) -> str:
    """The text of a message or result, with other blocks named."""
    if isinstance(content, list):
        return "\n".join(block.get("text") or f"[{block.get('type')}]" for block in content)
    return content or ""


def signature(name: str, input: dict[str, Any]) -> Text:
    arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in input.items())
    return Text.assemble((line(name), "bold"), f"({line(arguments, 160)})")


def call_lines(call: Call, width: int) -> Text:
    """A call and the start of its result."""
    mark, colour = _MARKS.get(call.status, ("-", "yellow"))
    notes = [] if call.status == "ok" else [call.status.replace("_", " ")]
    if call.started and call.ended:
        notes.append(f"{call.ended - call.started:.1f} s")
    text = Text.assemble((f"{mark} ", colour), signature(call.name, call.input), (f"  {', '.join(notes)}", "dim"))
    result = line(text_of(call.content), max(20, width - 4) * (3 if call.is_error else 1))
    return text.append(f"\n    {result}", colour if call.is_error else "dim") if result else text


class Display:
    def __init__(self, console: Console, resumed: list[Call]) -> None:
        self._console = console
        self._items: list[_Flight | list[str]] = [_Flight(call.id, call.name, call.input) for call in resumed]
        self._flights = {item.id: item for item in self._items if isinstance(item, _Flight)}
        self._activity = ""

    def add(self, event: Event, calls: dict[str, Call]) -> None:
        self._activity = "thinking" if event.type == "thinking" else ""
        if event.type == "text":
            if self._items and isinstance(self._items[-1], list):
                self._items[-1].append(event.text)
            else:
                self._items.append([event.text])
        elif event.type == "call":
            self._items.append(self._flights.setdefault(event.id, _Flight(event.id, event.name)))
        elif event.type == "input" and event.id in self._flights:
            self._flights[event.id].input = event
        elif event.type == "progress" and event.id in self._flights:
            self._flights[event.id].progress = line(event.value)
        elif event.type == "result":
            if flight := self._flights.pop(event.id, None):
                self._print_text(self._items[: self._items.index(flight)])  # A result shows that its reply was whole.
                self._items.remove(flight)
            self._console.print(call_lines(calls[event.id], self._console.width))
            self._items.append([])
        elif event.type == "retract":
            self._retract(len(event.text), event.calls)
            if event.text:
                self._console.print(Text(f"! A reply was discarded ({line(event.reason)}).", "yellow"))
        elif event.type == "notice":
            self._console.print(Text(f"! {line(event.text, 500)}", "yellow"))
            self._items.append([])

    def close(self, answer: str) -> None:
        """Print the text that is left, but for the answer at its end, which belongs on stdout."""
        self._retract(len(answer), [])
        self._print_text(list(self._items))

    def _print_text(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, list):
                self._items.remove(item)
                if text := "".join(item).strip("\n"):
                    self._console.print(Text(safe(text)))

    def _retract(self, length: int, calls: list[str]) -> None:
        gone = [self._flights.pop(id, None) for id in calls]
        self._items = [item for item in self._items if item not in gone]
        for item in reversed(self._items):
            if isinstance(item, list) and length > 0:
                text = "".join(item)
                item[:] = [text[:-length]] if len(text) > length else []
                length -= len(text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """As much of the end as fits on the screen. This runs in rich's thread."""
        height, spinner = max(1, console.height - 2), (_SPINNER[int(time.monotonic() * 10) % 10] + " ", "cyan")
        rows = []
        for item in self._items[-2 * height :]:
            if isinstance(item, _Flight):
                input = item.input.input if isinstance(item.input, InputEvent) else item.input
                rows.append(Text.assemble(spinner, signature(item.name, input), (f"  {item.progress}", "dim")))
                rows[-1].truncate(console.width, overflow="ellipsis")
            elif item:
                rows.append(Text(safe("".join(item)[-height * console.width :].strip("\n"))))
        if self._activity or not rows:
            rows.append(Text.assemble(spinner, (self._activity, "dim")))
        wrapped = options.update(no_wrap=False, overflow="fold", height=None)
        for row in console.render_lines(Text("\n").join(rows), wrapped, pad=False)[-height:]:
            yield from (*row, Segment.line())
