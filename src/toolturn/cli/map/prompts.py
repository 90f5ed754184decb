"""A file of prompts, a row at a time. What could be read in two ways is refused by its line, never guessed at."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ... import jsonfile
from ...errors import UsageError
from ...loop.past import content_of
from ...wire.json import JSON
from ..terminal import line, say

HEADER_WITHIN = 30
MAX_CELL = 128 << 20  # What the API takes in one request.
_NO_SEPARATOR = "\udc00"  # No line that is UTF-8 holds it.
_UNDECODED = re.compile("[\udc80-\udcff]")

Row = tuple[Any, JSON]
"""A prompt and the other columns."""


def read_prompts(path: Path, column: str | None) -> Iterator[Row]:
    readers = {".csv": _table, ".tsv": _table, ".jsonl": _objects, ".ndjson": _objects, ".txt": _plain}
    try:
        if (reader := readers.get(path.suffix.lower())) is None:
            raise UsageError("prompts are read from .csv, .tsv, .jsonl or .txt; save it as one of these.")
        if column is not None and (reader is _plain or not column.strip()):
            raise UsageError("--column takes the name of a column, and a .txt file has none.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from reader(_decoded(file), column or "prompt")
    except OSError as error:
        raise UsageError(f"{path}: it cannot be read ({error.strerror}); check the path.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _decoded(lines: Iterable[str]) -> Iterator[str]:
    for number, text in enumerate(lines, 1):
        if "\0" in text or (not text.isascii() and _UNDECODED.search(text)):  # The former is in UTF-16.
            raise UsageError(f'line {number} is not UTF-8; save the file as UTF-8 (in Excel, "CSV UTF-8").')
        yield text


def _plain(lines: Iterator[str], column: str) -> Iterator[Row]:
    for number, text in enumerate(map(str.strip, lines), 1):
        # A spreadsheet saves "Text (Tab delimited)" as .txt.
        if number <= HEADER_WITHIN and any(_same(cell, column) for cell in text.split("\t")):
            raise UsageError(f"line {number} looks like a table's header; name the file .tsv, or remove that line.")
        if text:
            yield text, {}


def _objects(lines: Iterator[str], column: str) -> Iterator[Row]:
    for number, text in enumerate(map(str.rstrip, lines), 1):
        if not text:
            continue
        try:
            if text.startswith("["):
                raise UsageError("it starts a JSON array; write one object a line, as `jq -c '.[]'` does.")
            value = jsonfile.parse(text, number)
            yield _row(value if isinstance(value, dict) else {column: value}, column)
        except UsageError as error:
            raise UsageError(str(error) if str(error).startswith("line") else f"line {number}: {error}") from None


def _row(cells: JSON, column: str) -> Row:
    names = [column] if column in cells else [name for name in cells if _same(name, column)]
    if len(names) != 1:
        raise UsageError(f"it needs one {column!r}, and has {line(list(cells))}; name the prompt's with --column.")
    prompt = cells.pop(names[0])
    prompt = prompt.strip() if isinstance(prompt, str) else prompt
    if prompt in (None, ""):
        raise UsageError(f"its {names[0]!r} is empty; fill it in, or remove the row.")
    return content_of(prompt), cells


def _same(name: str, column: str) -> bool:
    return len({unicodedata.normalize("NFKC", text).strip().casefold() for text in (name, column)}) == 1


def _table(lines: Iterator[str], column: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL)
    head = list(islice(lines, HEADER_WITHIN))
    start, separator, header = _header(head, column)
    while not header[-1]:
        header.pop()
    names = [
        name if name and name not in header[:n] else f"{name or 'column'} {n + 1}" for n, name in enumerate(header)
    ]
    reader = csv.reader(chain(head[start:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if "".join(cells).strip(",;\t "):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    remedy = "Give it a cell for each" if len(cells) < len(names) else "Name every column in use"
                    raise UsageError(
                        f"the header names {len(names)} columns, and this row has {len(cells)}. {remedy}, "
                        f"and put double quotes around a cell that holds {separator!r} or a line break."
                    )
                row = _row(dict(zip(names, cells, strict=False)), column)
                if _same(row[0], column):
                    raise UsageError("it looks like a second header; leave only one.")
                yield row
            number = start + reader.line_num + 1
    except csv.Error as error:
        cause = "a cell is over 128 MiB" if "limit" in str(error) else "a quoted cell does not end where its quote does"
        raise UsageError(
            f'line {number}: {cause}. Put the whole cell in quotes, and write "" for a " inside.'
        ) from None
    except UsageError as error:
        raise UsageError(str(error) if str(error).startswith("line") else f"line {number}: {error}") from None


def _header(head: list[str], column: str) -> tuple[int, str, list[str]]:
    """The lines up to the header's end, the separator and the names.

    The header alone decides the separator, since prompts are full of commas and semicolons. With one column, none is.
    """
    found = []
    for separator in ",;\t|":
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        above: list[list[str]] = []
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(_same(cell, column) for cell in cells):
                found.append((reader.line_num, separator, cells, above))
                break
            above.append([cell for cell in cells if cell])
    if not found:
        first = next((f"It starts with {line(text, 100)!r}" for text in head if text.strip()), "It is empty")
        raise UsageError(f"no header names a column {column!r}. {first}; add a header, or give --column.")
    end, separator, names, above = min(found, key=lambda each: (each[0], -len(each[2])))
    if sum(_same(name, column) for name in names) > 1:
        raise UsageError(f"line {end}: two columns are named {column!r}; rename one.")
    below = next(((n, text) for n, text in enumerate(head[end:], end + 1) if text.strip(",;\t \n")), (0, ""))
    if sum(map(bool, names)) == 1 and any(_same(cell, column) for cell in re.split("[,;\t|]", below[1])):
        raise UsageError(f"lines {end} and {below[0]} could each be the header; remove a title, or quote a prompt.")
    for number, cells in enumerate(above, 1):
        if cells and (cells[0].startswith("```") or len(cells) >= sum(map(bool, names)) > 1):
            raise UsageError(
                f"{column!r} is named on line {end}, but line {number} is no title. "
                "Remove the lines above the header, or give --column."
            )
    if any(above):
        say(f"The header is on line {end}; what stands above it is left out.")
    return end, separator if len(names) > 1 else _NO_SEPARATOR, names
