"""A run's facts, grouped as they are read: each request with its calls, and notes in between. No markup."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from ...loop import facts as f
from ...loop.state import State
from ...tools.call import Call
from ...wire.usage import Bill, cost, total

_DECISIONS = {"approve": "approved", "deny": "denied", "answer": "answered", "retry": "retried"}


class Clock:
    """Seconds since the run began, without the times when it was stopped: a wait of days would dwarf all else."""

    def __init__(self, facts: list[f.Fact]) -> None:
        self._stretches = [(facts[0].at, 0.0, float("inf"))]  # Each has its start, the seconds by then, and its end.
        stopped = None
        for before, fact in pairwise(facts):
            stopped = stopped or (before.at if isinstance(before, f.Stopped) else None)
            if isinstance(fact, f.Resumed):
                start, seconds, _ = self._stretches[-1]
                end, stopped = max(start, stopped or before.at), None
                self._stretches[-1:] = [(start, seconds, end), (fact.at, seconds + end - start, float("inf"))]

    def __call__(self, at: float) -> float:
        start, seconds, end = self._stretches[max(0, bisect_right(self._stretches, (at, float("inf"))) - 1)]
        return seconds + max(0, min(at, end) - start)


@dataclass
class Bar:
    kind: str
    start: float
    end: float


@dataclass
class Note:
    label: str
    content: Any = None
    kind: str = "note"


@dataclass
class Step:
    call: Call
    bars: list[Bar] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    tags: dict[str, None] = field(default_factory=dict)
    agent: "Story | None" = None

    @property
    def seconds(self) -> float:
        return sum(bar.end - bar.start for bar in self.bars if bar.kind != "waiting")


@dataclass
class Turn:
    """One request. As for `Limits.turns`, only a whole reply uses up its number."""

    number: int
    bar: Bar
    reply: f.Replied | None = None
    steps: list[Step] = field(default_factory=list)
    kind = "turn"

    def close(self, reply: f.Replied, now: float) -> None:
        self.reply, bills = reply, [Bill(reply.model, reply.usage, reply.at)] if reply.usage else []
        self.usage, self.cost = total(bills), cost(bills)
        void = not reply.content and reply.fault != "compacted" and reply.ending != ("done", None)
        self.bar = Bar("void" if void else "model", self.bar.start, now)

    @property
    def title(self) -> str:
        if self.reply and self.reply.fault in ("compacted", "summary"):
            return f"Summary before turn {self.number}"
        return f"Turn {self.number}" + (", failed attempt" if self.reply and self.reply.error else "")

    @cached_property
    def end(self) -> float:
        return max([self.bar.end, *(bar.end for step in self.steps for bar in step.bars)])


class Story:
    def __init__(self, facts: list[f.Fact], state: State, clock: Clock) -> None:
        self.start, self.tools, self.end = state.start, state.tools, clock(facts[-1].at)
        self.entries: list[Turn | Note] = []
        self.steps = {id: Step(call) for id, call in state.calls.items()}
        self._clock, self._last = clock, Turn(1, Bar("model", 0, 0))
        self._stopped: f.Stopped | None = None
        self._asking: Turn | None = None
        self._open: dict[str, Bar] = {}
        inner = defaultdict(list)
        for before, fact in pairwise(facts):
            if isinstance(fact, f.Nested):
                inner[fact.id].append(fact.fact)
            elif isinstance(fact, f.CallStarted | f.CallHeld | f.CallFinished | f.Progressed | f.Decided):
                self._of_call(self.steps[fact.id], fact, clock(fact.at))
            else:
                self._of_run(fact, before, clock(fact.at))
        for id, child in inner.items():
            self.steps[id].agent = Story(child, state.children[id], clock)
        self.turns = [entry for entry in self.entries if isinstance(entry, Turn)]

    def _of_run(self, fact: f.Fact, before: f.Fact, now: float) -> None:
        add = self.entries.append
        if self._asking and isinstance(fact, f.Asked | f.Stopped):  # A limit or a full window kept it from being sent.
            self.entries[:] = [entry for entry in self.entries if entry is not self._asking]
            self._asking = None
        match fact:
            case f.Asked():
                self._ask(now)
            case f.Replied():
                turn = self._asking or self._ask(self._last.bar.end)  # After a useless summary, no `Asked` comes.
                self._asking, self._last = None, turn
                turn.close(fact, now)
                turn.steps = [self.steps[id] for id in fact.calls if id in self.steps]
                if fact.note:
                    add(Note("toolturn told the model", fact.note))
            case f.Said():
                add(
                    Note("User", fact.text, "user") if fact.by == "user" else Note("toolturn told the model", fact.text)
                )
            case f.Compacted():
                add(Note("The compacted history's first message", fact.messages[0]["content"]))
            case f.ThinkingDropped():
                add(Note("The API refused earlier thinking, so it left the history"))
            case f.ToolsChanged():
                add(Note(f"Tool {'added' if fact.available else 'removed'}: {fact.name}"))
            case f.Stopped():
                add(Note(fact.status, fact.reason, "stop"))
                self._stopped = fact
            case f.Resumed():
                gap = duration(fact.at - (self._stopped or before).at)
                add(Note(f"Resumed {gap} later" if self._stopped else f"The process died. Resumed {gap} later"))
                self._asking = self._stopped = None
                for id in [id for id, bar in self._open.items() if bar.kind == "running"]:
                    self._close(id, now, "unknown")
                    self.steps[id].tags["cut off"] = None

    def _ask(self, now: float) -> Turn:
        last = self._last
        self._asking = Turn(last.number + bool(last.reply and last.reply.stop_reason), Bar("void", now, now))
        self.entries.append(self._asking)
        return self._asking

    def _of_call(self, step: Step, fact: Any, now: float) -> None:
        if getattr(fact, "input", None) is not None and not isinstance(fact, f.CallHeld):
            step.tags["input changed"] = None
        match fact:
            case f.CallStarted():
                self._begin(step, "running", now)
                if fact.background:
                    step.tags["background"] = None
            case f.CallHeld():
                self._close(fact.id, now, "ok")
                if fact.reason == "approval":
                    self._begin(step, "waiting", now)
            case f.Progressed():
                step.notes.append(Note("Progress", fact.content))
            case f.Decided():
                self._close(fact.id, now, "ok")
                step.tags[_DECISIONS[fact.decision]] = None
            case f.CallFinished():
                if fact.id not in self._open and fact.started:
                    self._begin(step, "running", self._clock(fact.started))
                self._close(fact.id, self._clock(fact.ended or fact.at), fact.outcome)

    def _begin(self, step: Step, kind: str, now: float) -> None:
        step.bars.append(bar := Bar(kind, now, max(now, self.end)))
        self._open[step.call.id] = bar

    def _close(self, id: str, now: float, kind: str) -> None:
        if bar := self._open.pop(id, None):
            bar.end, bar.kind = max(bar.start, now), kind if bar.kind == "running" else bar.kind

    def lanes(self) -> list[list[tuple[int, Step, Bar]]]:
        """The calls' bars, each with the place of its request, in rows where none overlap."""
        lanes: list[list[tuple[int, Step, Bar]]] = []
        bars = [(n, step, bar) for n, turn in enumerate(self.turns, 1) for step in turn.steps for bar in step.bars]
        for item in sorted(bars, key=lambda item: item[2].start):
            lane = next((lane for lane in lanes if lane[-1][2].end <= item[2].start), None)
            if lane is None:
                lanes.append(lane := [])
            lane.append(item)
        return lanes


def duration(seconds: float) -> str:
    for unit, size, most in (("ms", 0.001, 999.5), ("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds / size < most:
            return f"{max(0, seconds) / size:.{int(unit != 'ms')}f} {unit}"
    return f"{seconds / 86400:.1f} days"
