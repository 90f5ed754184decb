"""The output of `map`: a line for each input. It is only appended to, or replaced whole, so a crash loses no result.

The rows are checked and copied to a temporary file first. Memory then holds a few numbers for each, and the input may
change while the job runs. A row is known by its prompt and how many rows above have the same, so rows may move.
"""

import contextlib
import os
import re
import sys
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from ..errors import ToolturnError, UsageError
from ..loop.past import content_of
from ..wire.json import JSON, decode, encode
from .files import replacing
from .prompts import Row
from .terminal import say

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


class Results:
    def __init__(self, path: Path, rows: Iterable[Row], held: contextlib.ExitStack) -> None:
        self.path, self._held = Path(os.path.realpath(path)), held
        self._rows = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._row_at, self._keys = array("q"), array("q")
        seen: Counter[int] = Counter()
        for index, (prompt, columns) in enumerate(rows):
            same = hash(msgspec.json.encode(content_of(prompt), order="sorted"))  # As the job tells prompts apart.
            row = {"index": index, "prompt": prompt, "repeat": seen[same], "columns": columns}
            seen[same] += 1
            self._row_at.append(self._rows.tell())
            self._keys.append(_key(row))
            self._rows.write(encode(row) + b"\n")
        self.statuses = ["not_started"] * len(self._keys)
        self.cost = 0.0
        self.unpriced = False
        self._line_at, self._costs = array("q", [-1]) * len(self._keys), array("d", [0]) * len(self._keys)

    def row(self, index: int) -> Any:
        return _read(self._rows, self._row_at[index])

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Take over what an earlier go left. Afterwards, however this one ends, put the lines in order."""
        if not (self.path.is_file() if self.path.exists() else self.path.parent.is_dir()):
            raise UsageError(f"{self.path} is no file in a folder that exists; give -o one, such as results.jsonl.")
        self._lock(self.path)
        self._set_aside(self._take_over())
        self._rewrite()
        try:
            with self.path.open("ab") as self._out:
                yield
        finally:
            self._rewrite()

    def add(self, index: int, result: JSON) -> None:
        at = self._out.tell()
        self._out.write(self._line(index, result))
        self._out.flush()
        self._note(index, result, at)

    def _line(self, index: int, result: JSON) -> bytes:
        row = self.row(index)
        return _BREAKS.sub(lambda m: f"\\u{ord(m[0]):04x}", encode(row | result | row).decode()).encode() + b"\n"

    def _note(self, index: int, result: JSON, at: int) -> None:
        self.cost += (result["cost"] or 0) - self._costs[index]
        self.unpriced |= result["cost"] is None
        self.statuses[index] = sys.intern(result["status"])
        self._line_at[index], self._costs[index] = at, result["cost"] or 0

    def _take_over(self) -> list[int]:
        """Give each row its line. Returns the answers left over."""
        indexes, left = {key: index for index, key in enumerate(self._keys)}, []
        with self.path.open("rb") as file:
            for at, result in self._scan(file):
                index = indexes.get(_key(result))
                if index is not None and self.statuses[index] not in SETTLED:
                    self._note(index, result, at)
                elif result["status"] in SETTLED:
                    left.append(at)
        if left and max(self._line_at) < 0:
            raise UsageError(f"{self.path} holds the results of other prompts, and is left as it is; give another -o.")
        return left

    def _scan(self, file: IO[bytes]) -> Iterator[tuple[int, JSON]]:
        at = 3 if file.read(3) == b"\xef\xbb\xbf" else 0  # An editor may have saved it.
        file.seek(at)
        for number, text in enumerate(file, 1):
            try:
                result = decode(text)
            except (ValueError, RecursionError):
                result = None
            torn = result is None and not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
            torn = torn and (number > 1 or text.startswith(_START))
            if isinstance(result, dict) and all(isinstance(result.get(k, ...), kind) for k, kind in _FIELDS.items()):
                yield at, result
            elif text.strip() and not torn:
                raise UsageError(
                    f"{self.path} is left as it is, since line {number} is no result of `toolturn map`; "
                    "give another -o, or remove that line."
                )
            at += len(text)

    def _set_aside(self, places: list[int]) -> None:
        if places:
            aside = self.path.with_suffix(f".old-{os.urandom(4).hex()}.jsonl")
            with self.path.open("rb") as file, replacing(aside, self.path.stat().st_mode) as old:
                old.writelines(encode(_read(file, at)) + b"\n" for at in places)
            say(f"Results whose prompts are no longer in the input ({len(places):,}) were moved to {aside}.")

    def _rewrite(self) -> None:
        with replacing(self.path) as new, self.path.open("rb") as old:
            self._lock(new.name)
            for index, at in enumerate(self._line_at):
                if at >= 0:
                    self._line_at[index] = new.tell()
                    new.write(self._line(index, _read(old, at)))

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


def _key(row: JSON) -> int:
    return hash(encode([row["prompt"], row["repeat"]]))


def _read(file: IO[bytes], at: int) -> Any:
    file.seek(at)
    return decode(file.readline())
