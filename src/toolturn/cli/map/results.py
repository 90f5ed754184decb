"""The output of `map`: a line for each input. It is only appended to, or replaced whole, so a crash loses no result.

The rows are checked and copied to a temporary database first, so memory stays flat and the input may change while the
job runs. A row is known by its prompt and by how many rows above have the same one, so rows may move between goes.
"""

import contextlib
import os
import re
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import ToolturnError, UsageError
from ...fleet.job import Known
from ...loop.stored import job_key
from ...wire.json import JSON, decode, digest, encode
from ..files import replacing
from ..terminal import say
from .prompts import Row

SETTLED = ("done", "refused")
_START = b'{"index":'
_FIELDS: JSON = {
    "index": int,
    "prompt": str | list | dict,
    "repeat": int,
    "columns": dict,
    "id": str,
    "status": str,
    "cost": float | int | None,
}
_BREAKS = re.compile("[\x7f-\x9f\u2028\u2029]")  # Legal in JSON, but some readers end a line there.
_TABLES = """
CREATE TABLE rows (n INTEGER PRIMARY KEY, key, repeat, row, status DEFAULT 'not_started', cost, line);
CREATE INDEX places ON rows (key, repeat);
CREATE TABLE gone (line);
"""


class Results:
    def __init__(self, path: Path, rows: Iterable[Row], held: contextlib.ExitStack) -> None:
        self.path, self._held = Path(os.path.realpath(path)), held
        self.cost, self.unpriced = 0.0, False
        self._job_key: str | None = None
        db = held.enter_context(contextlib.closing(sqlite3.connect("")))  # On disk, and deleted when closed.
        self._sql = db.executescript(_TABLES).connection.execute
        for index, (prompt, columns) in enumerate(rows):
            [[last]] = self._sql("SELECT max(repeat) FROM rows WHERE key = ?", [key := digest(prompt, 32)])
            row = {"index": index, "prompt": prompt, "repeat": 0 if last is None else last + 1, "columns": columns}
            self._sql(
                "INSERT INTO rows (n, key, repeat, row) VALUES (?,?,?,?)", [index, key, row["repeat"], encode(row)]
            )

    def statuses(self) -> dict[str, int]:
        """How many rows have each, the commonest first."""
        return dict(self._sql("SELECT status, count(*) FROM rows GROUP BY 1 ORDER BY 2 DESC"))

    def job(self) -> str:
        """Its name. What is left of an earlier go is done under that go's job, though the file may have been moved."""
        left = self.statuses().keys() - SETTLED
        return Known(str(self.path), self._job_key) if left and self._job_key else str(self.path)

    def due(self) -> Iterator[JSON]:
        return (
            decode(row) for [row] in self._sql("SELECT row FROM rows WHERE status NOT IN (?,?) ORDER BY n", SETTLED)
        )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Take over what an earlier go left. Afterwards, however this one ends, put the lines in order."""
        if not self.path.parent.is_dir():
            raise UsageError(f"{self.path} is no file in a folder that exists; give -o one, such as results.jsonl.")
        self._lock(self.path)
        self._take_over()
        self._rewrite()
        try:
            with self.path.open("ab") as self._out:
                yield
        finally:
            self._rewrite()

    def add(self, index: int, result: JSON) -> None:
        self._out.write(self._note(index, result))
        self._out.flush()

    def _note(self, index: int, result: JSON) -> bytes:
        [[stored, cost]] = self._sql("SELECT row, cost FROM rows WHERE n = ?", [index])
        text = encode((row := decode(stored)) | result | row).decode()
        line = _BREAKS.sub(lambda m: f"\\u{ord(m[0]):04x}", text).encode() + b"\n"
        self._sql("UPDATE rows SET status=?, cost=?, line=? WHERE n=?", [result["status"], result["cost"], line, index])
        self.cost += (result["cost"] or 0) - (cost or 0)
        self.unpriced |= result["cost"] is None
        return line

    def _take_over(self) -> None:
        """Give each row its line, and move the answers that are left over to another file."""
        gone, find = 0, "SELECT n FROM rows WHERE key = ? AND repeat = ? AND status NOT IN (?,?)"
        for result in self._scan():
            self._job_key = self._job_key or job_key(result["id"])
            if found := self._sql(find, [digest(result["prompt"], 32), result["repeat"], *SETTLED]).fetchone():
                self._note(found[0], result)
            elif result["status"] in (*SETTLED, "waiting"):
                gone += self._sql("INSERT INTO gone VALUES (?)", [encode(result) + b"\n"]).rowcount
        if gone and [*self.statuses()] == ["not_started"]:
            raise UsageError(f"{self.path} holds the results of other prompts, and is left as it is; give another -o.")
        if gone:
            aside = self.path.with_suffix(f".old-{os.urandom(4).hex()}.jsonl")
            with replacing(aside, self.path.stat().st_mode) as old:
                old.writelines(line for [line] in self._sql("SELECT line FROM gone"))
            say(f"Results whose prompts are no longer in the input ({gone:,}) were moved to {aside}.")

    def _scan(self) -> Iterator[JSON]:
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    result = decode(text.removeprefix(b"\xef\xbb\xbf"))  # An editor may have saved it.
                except (ValueError, RecursionError):
                    result = None
                torn = result is None and not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
                if isinstance(result, dict) and all(isinstance(result.get(k, ...), t) for k, t in _FIELDS.items()):
                    yield result
                elif text.strip() and not (torn and (number > 1 or text.startswith(_START))):
                    raise UsageError(
                        f"{self.path} is left as it is, since line {number} is no result of `toolturn map`; "
                        "give another -o, or remove that line."
                    )

    def _rewrite(self) -> None:
        with replacing(self.path) as new:
            self._lock(new.name)
            new.writelines(line for [line] in self._sql("SELECT line FROM rows WHERE line NOT NULL ORDER BY n"))

    def _lock(self, path: str | Path) -> None:
        if sys.platform == "win32":  # There, a file that another process has open cannot be replaced.
            return Path(path).touch()
        import fcntl

        file = self._held.enter_context(open(path, "ab"))  # noqa: SIM115
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return None
        raise ToolturnError(f"Another `toolturn map` is writing {self.path}; wait for it, or give another -o.")
