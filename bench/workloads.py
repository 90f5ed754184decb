"""What is measured. Server and workers derive every reply, input and result from here, so each checks the other."""

from dataclasses import dataclass, replace
from functools import cache, partial

MODEL = "claude-sonnet-5-6"
KEY = "dummy"

PEERS = ("anthropic", "pydantic_ai", "langchain")
EVERYONE = ("toolturn", *PEERS, "floor")
NO_FLOOR = ("toolturn", *PEERS)
CALLERS = (*NO_FLOOR, "anthropic-bare")
COMMANDS = ("toolturn", "toolturn-cli", *PEERS)
JOURNALS = ("toolturn", "anthropic", "langchain-sqlite")  # The best peer on short and crowd keeps nothing on disk.
INTERFACES = ("toolturn", "toolturn-run", "toolturn-run_sync", "toolturn-stream_sync", "toolturn-sdk", "anthropic")

UNITS = {
    "cpu": "CPU ms a turn",
    "wall": "wall ms a turn",
    "cold": "CPU ms",
    "memory": "peak MB",
    "define": "CPU µs a tool",
    "calls": "CPU µs a call",
}


def prose(chars):
    """Text that needs some escaping, as code and documents do."""
    line = 'The "north" depot shipped the order on time, and the invoice went out that day.\n'
    return (line * (chars // len(line) + 1))[:chars]


@cache
def bulk(chars, records):
    """A result of about this size. It is made once, so that making it is not timed."""
    return [{"id": n, "note": prose(76)} for n in range(chars // 100)] if records else "é" + prose(chars)


@dataclass(frozen=True)
class Workload:
    """A run is `turns` replies of `calls` calls each, then an answer. A figure "a turn" counts the answer too."""

    name: str
    about: str
    figure: str = "cpu"
    contestants: tuple[str, ...] = EVERYONE
    wide: bool = False
    cap: int = 120  # Wall seconds for one measurement.
    runs: int = 1
    at_once: bool = False
    concurrency: int = 0  # The prompts are given together, to be run this many at a time.
    tools: int = 10
    turns: int = 3
    calls: int = 2
    text_chars: int = 200
    thinking_chars: int = 0
    input_chars: int = 0
    result_chars: int = 0
    bulk_chars: int = 0  # A result that a client may cut.
    records: bool = False
    images: int = 0
    mcp: bool = False
    deep: bool = False
    sync: bool = False
    read_only: bool = False
    journal: bool = False
    delta_chars: int = 20
    event_pause: float = 0  # Before each event, so that it arrives alone.
    call_pause: float = 0  # Between the start of a call's block and its input.
    call_seconds: tuple[float, ...] = ()

    def warm_up(self):
        """The same code paths with the same tools, in little time."""
        small = {"runs": min(self.runs, 5), "turns": min(self.turns, 3), "input_chars": min(self.input_chars, 1000)}
        small["calls"] = min(self.calls, 64)
        return replace(self, name=f"{self.name}-warm", event_pause=0, call_pause=0, call_seconds=(), **small)

    def text(self, turn):
        return f"Reply {turn}. {prose(self.text_chars)}"[: self.text_chars - 1] + "."

    def tool_uses(self, turn):
        return [self._tool_use(turn, index) for index in range(self.calls if turn < self.turns else 0)]

    def _tool_use(self, turn, index):
        record_id = f"R-{turn}-{index}"
        arguments = {"record_id": record_id, "limit": 5}
        if self.input_chars:
            arguments["note"] = prose(self.input_chars)
        if self.call_seconds:
            arguments["seconds"] = self.call_seconds[index]
        if self.deep:
            arguments["order"] = ORDER
        name = f"look_up_{(turn * self.calls + index) % self.tools}"
        return {"type": "tool_use", "id": f"toolu_{self.name}_{turn}_{index}", "name": name, "input": arguments}

    def result(self, name, record_id, note):
        if self.bulk_chars:
            return bulk(self.bulk_chars, self.records)
        return f"{name} found {record_id}, with a note of {len(note)} characters.".ljust(self.result_chars, ".")

    def expected(self, call):
        return self.result(call["name"], call["input"]["record_id"], call["input"].get("note", ""))


_ADDRESS = {"street": "1 Quay Road", "city": "Oslo", "position": {"latitude": 59.9, "longitude": 10.7}}
_PRODUCT = {"sku": "A-17", "tags": ["boxed", "fragile"], "supplier": {"name": "North depot", "address": _ADDRESS}}
ORDER = {"due": "2027-03-01", "speed": "express", "lines": [{"quantity": n + 1, "product": _PRODUCT} for n in range(5)]}

_SHORT = Workload("short", "10 tools, 3 turns of 2 calls", runs=40)
_CROWD = Workload("crowd", "200 short runs at once", runs=200, at_once=True)
_LONG = Workload("long", "100 tools, 150 turns, 2 KB results", tools=100, turns=150, calls=1, result_chars=2000)
_ONE_CALL = {"turns": 1, "calls": 1}
_MAP = {"runs": 1000, "concurrency": 16, **_ONE_CALL}
_wide = partial(Workload, wide=True, cap=20)

TABLES = {
    "Runs": [
        _SHORT,
        _LONG,
        Workload("big-input", "one call of 200 KB", input_chars=200_000, **_ONE_CALL),
        _CROWD,
        Workload(
            "paced",
            "3 turns of 4 read-only calls, each 0.15 s to write, taking 0.6 to 0.15 s",
            "wall",
            calls=4,
            read_only=True,
            call_pause=0.15,
            call_seconds=(0.6, 0.45, 0.3, 0.15),
        ),
        Workload("cold", "new process, one call, one answer", "cold", tools=1, **_ONE_CALL),
        Workload("memory", "1,000 runs in flight", "memory", runs=1000, at_once=True, **_ONE_CALL),
    ],
    "Tools alone (anthropic-bare is a loop over `tool.call`; like the floor, it is left out of the brackets)": [
        Workload("define", "1,000 distinct tools, up to their definitions", "define", NO_FLOOR, tools=1000),
        Workload("calls", "10,000 calls, 2 a reply: validate, call, make the result", "calls", CALLERS, turns=5000),
        _wide(
            "calls-sync", "2,000 calls of plain functions", "calls", (*CALLERS, "toolturn-sync"), turns=1000, sync=True
        ),
        _wide("calls-64", "6,400 calls, 64 a reply", "calls", CALLERS, turns=100, calls=64),
    ],
    "With a SQLite journal (anthropic keeps none)": [
        replace(_SHORT, name="journal-short", contestants=JOURNALS, journal=True),
        replace(_CROWD, name="journal-crowd", contestants=JOURNALS, journal=True),
    ],
    "Interfaces (toolturn is `stream`; toolturn-sdk is `stream` with `client=AsyncAnthropic`)": [
        replace(_SHORT, name="interfaces", contestants=INTERFACES),
    ],
    "Other shapes": [
        _wide("sync-tools", "short, with tools that are plain functions", runs=40, sync=True),
        _wide("trickle", "short, in 3-character deltas that arrive alone", runs=2, delta_chars=3, event_pause=0.001),
        _wide("images", "4 images of 300 KB in the history, 10 turns", runs=3, turns=10, images=4),
        _wide("deep", "short, with models nested 6 deep as input", contestants=NO_FLOOR, runs=10, deep=True),
        _wide("many-calls", "3 turns of 64 calls", runs=3, calls=64),
        _wide("thinking", "short, with 4 KB of thinking a reply", runs=10, thinking_chars=4000),
        _wide(
            "mcp",
            "short, with the tools of a stdio MCP server, whose CPU is left out",
            "cpu",
            NO_FLOOR,
            runs=20,
            mcp=True,
        ),
        _wide("map", "1,000 prompts of one call, 16 at a time; the peers need not stream", cap=40, **_MAP),
    ],
    "Whole processes (toolturn-cli is the command, which keeps a journal; the rest are scripts, which keep none)": [
        _wide("process-run", "`toolturn run`: one call, one answer", "cold", COMMANDS, tools=1, **_ONE_CALL),
        _wide(
            "process-map", "`toolturn map`: 1,000 prompts of one call, 16 at a time", "cold", COMMANDS, cap=40, **_MAP
        ),
    ],
    "Big results (the peers send a result whole; toolturn cuts it to 100,000 characters, so it does less)": [
        _wide(
            f"{kind}-{size}mb",
            f"one result of {size} MB of {kind}",
            contestants=NO_FLOOR,
            bulk_chars=size * 10**6,
            records=kind == "records",
            **_ONE_CALL,
        )
        for kind in ("text", "records")
        for size in (5, 50)
    ],
    "Ten times the size": [
        _wide("huge-input", "one call of 2 MB", input_chars=2_000_000, **_ONE_CALL),
        _wide("huge-crowd", "2,000 runs of one call at once", runs=2000, at_once=True, cap=30, **_ONE_CALL),
        _wide("huge-toolset", "short, with 1,000 tools and toolturn's search off", runs=3, tools=1000),
        _wide("huge-turn", "3 turns of 640 calls", calls=640),
        replace(_LONG, name="huge-run", about="long, for 1,500 turns", turns=1500, wide=True, cap=20),
    ],
}
WORKLOADS = {workload.name: workload for table in TABLES.values() for workload in table}
