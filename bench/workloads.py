"""What is measured. Server and workers derive every reply, input and result from here, so each checks the other."""

from dataclasses import dataclass, replace

MODEL = "claude-sonnet-5-6"
KEY = "dummy"

PEERS = ("anthropic", "pydantic_ai", "langchain")
EVERYONE = ("toolturn", *PEERS, "floor")
NO_FLOOR = ("toolturn", *PEERS)
BEST_PEER = ("toolturn", "anthropic", "floor")  # The others add a minute; `--only` brings them in.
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


@dataclass(frozen=True)
class Workload:
    """A run is `turns` replies of `calls` calls each, then an answer. A figure "a turn" counts the answer too."""

    name: str
    about: str
    figure: str = "cpu"
    contestants: tuple[str, ...] = EVERYONE
    runs: int = 1
    at_once: bool = False
    tools: int = 10
    turns: int = 3
    calls: int = 2
    text_chars: int = 200
    thinking_chars: int = 0
    input_chars: int = 0
    result_chars: int = 0
    images: int = 0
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
        return replace(self, name=f"{self.name}-warm", event_pause=0, call_pause=0, call_seconds=(), **small)

    def text(self, turn):
        return f"Reply {turn}. {prose(self.text_chars)}"[: self.text_chars - 1] + "."

    def tool_use(self, turn, index):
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
        return f"{name} found {record_id}, with a note of {len(note)} characters.".ljust(self.result_chars, ".")

    def expected(self, turn, index):
        call = self.tool_use(turn, index)
        return self.result(call["name"], call["input"]["record_id"], call["input"].get("note", ""))


_ADDRESS = {"street": "1 Quay Road", "city": "Oslo", "position": {"latitude": 59.9, "longitude": 10.7}}
_PRODUCT = {"sku": "A-17", "tags": ["boxed", "fragile"], "supplier": {"name": "North depot", "address": _ADDRESS}}
ORDER = {"due": "2027-03-01", "speed": "express", "lines": [{"quantity": n + 1, "product": _PRODUCT} for n in range(5)]}

_SHORT = Workload("short", "10 tools, 3 turns of 2 calls", runs=40)
_CROWD = Workload("crowd", "200 short runs at once", runs=200, at_once=True)

TABLES = {
    "Runs": [
        _SHORT,
        Workload("long", "100 tools, 150 turns, 2 KB results", tools=100, turns=150, calls=1, result_chars=2000),
        Workload("big-input", "one call of 200 KB", turns=1, calls=1, input_chars=200_000),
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
        Workload("cold", "new process, one call, one answer", "cold", tools=1, turns=1, calls=1),
        Workload("memory", "1,000 runs in flight", "memory", BEST_PEER, runs=1000, at_once=True, turns=1, calls=1),
    ],
    "Tools alone": [
        Workload("define", "1,000 distinct tools, up to their definitions", "define", NO_FLOOR, tools=1000),
        Workload("calls", "10,000 calls, 2 a reply: validate, call, make the result", "calls", NO_FLOOR, turns=5000),
    ],
    "With a SQLite journal (anthropic keeps none)": [
        replace(_SHORT, name="journal-short", contestants=JOURNALS, journal=True),
        replace(_CROWD, name="journal-crowd", contestants=JOURNALS, journal=True),
    ],
    "Interfaces (toolturn is `stream`; toolturn-sdk is `stream` with `client=AsyncAnthropic`)": [
        replace(_SHORT, name="interfaces", contestants=INTERFACES),
    ],
    "Other shapes": [
        Workload("sync-tools", "short, with tools that are plain functions", runs=40, sync=True),
        Workload("trickle", "short, in 3-character deltas that arrive alone", runs=2, delta_chars=3, event_pause=0.001),
        Workload("images", "4 images of 300 KB in the history, 10 turns", runs=3, turns=10, images=4),
        Workload("deep", "short, with models nested 6 deep as input", contestants=NO_FLOOR, runs=10, deep=True),
        Workload("many-calls", "3 turns of 64 calls", runs=3, calls=64),
        Workload("thinking", "short, with 4 KB of thinking a reply", runs=10, thinking_chars=4000),
        Workload("huge-input", "one call of 2 MB", turns=1, calls=1, input_chars=2_000_000),
    ],
}
WORKLOADS = {workload.name: workload for table in TABLES.values() for workload in table}
WIDE = [workload.name for workload in TABLES["Other shapes"]]
