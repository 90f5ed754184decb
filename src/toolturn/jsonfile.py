"""JSON as people save it. An error names the place and shows no value, which may be a secret."""

import json
import math
import os
from typing import Any

from .errors import UsageError


def document(path: str | os.PathLike[str], max_mib: int = 256) -> Any:
    """The value of a file that will be sent on as JSON. An error starts with the path."""
    try:
        return read(path, max_mib, parse_constant=_finite, parse_float=_finite)
    except UsageError as error:
        raise UsageError(f"{os.fspath(path)}: {error}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise UsageError(f"{text:.30} is not JSON that can be sent; write null or a finite number.")
    return number


def read(path: str | os.PathLike[str], max_mib: int, **options: Any) -> Any:
    """The file's value. `options` are those of `json.loads`, which also knows the byte-order marks."""
    try:
        with open(path, "rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise UsageError(f"it cannot be read ({error.strerror}); check the path.") from None
    if len(data) > max_mib << 20:
        raise UsageError(f"it is over {max_mib} MiB; check that it is the right file.")
    return parse(data, **options)


def parse(data: bytes | str, first_line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_unique, **options)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + first_line
        raise UsageError(f"line {line} is not UTF-8; save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        fenced = error.doc.startswith("```", error.pos)
        cause = "remove the Markdown fence" if fenced else error.msg if error.doc.strip() else "it is empty"
        raise UsageError(
            f"line {error.lineno + first_line - 1}, column {error.colno} is not JSON ({cause}). "
            "JSON has straight double quotes, doubled backslashes, no comments and no trailing commas."
        ) from None
    except RecursionError:
        raise UsageError("it nests too deeply; check that it is the right file.") from None
    except UsageError:
        raise
    except ValueError:
        raise UsageError("it has a number of thousands of digits; put that in quotes.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise UsageError(f"{key!r} is given twice in one object; rename or remove one.")
    return found
