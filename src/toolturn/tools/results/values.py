"""Any Python value as JSON text. Nothing here raises: what cannot be shown becomes a note in its own place.

Private data stays private: a field kept out of a `repr` is left out, an exception shows its type, and an object that
does not describe itself shows its class, never its attributes.
"""

import base64
import dataclasses
import io
import math
import re
import sys
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from contextlib import suppress
from datetime import date, time
from enum import Enum
from functools import cached_property, lru_cache
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import msgspec

from ...errors import ToolError
from ...wire.json import JSON, encode

MAX_DEPTH = 100
MAX_DRAWN = 100_000  # Items taken from iterators, which may never end.
MAX_REPEATED = 1_000_000  # Values shown again because they are shared: a small graph can unfold into a vast tree.
MAX_BINARY = 1024  # A digest or an id is worth its base64; a file is not.

_AS_IS = frozenset({str, bool, type(None)})
_HUGE = 10**600  # Python can be set to refuse the decimal form of any int beyond 640 digits.
_HEAVY = 200
_EXPORTS = ("_asdict", "to_csv", "to_dicts", "to_pylist", "tolist")  # The `str` of a table or array drops rows.


class Explicit:
    """The base of the wrappers that mark a value as content rather than data."""

    __slots__ = ()


class Renderer:
    """Renders one result, and sets aside what `is_content` picks out."""

    drawn = repeated = place = 0
    placed = False
    """Whether the result is content, or a list with content among its items. Such content is left as it was."""

    def __init__(self, is_content: Callable[[Any], bool] = lambda value: False) -> None:
        self.is_content = is_content
        self.attached: dict[int, tuple[str, Any]] = {}
        """Content found deeper in the data, with the label that stands in its place."""
        self.path: set[int] = set()
        self.heavy: dict[tuple[int, int], tuple[Any, int, Any]] = {}
        self.size = 0

    def result(self, value: Any) -> Any:
        if type(value) is not dict:
            value = self.draw(value) if is_lazy(value) else value
            self.place = 2 if type(value) in (list, tuple) else 1
        return self.data(value)

    def text(self, value: Any) -> str:
        data = self.data(value)
        return data if type(data) is str else encode(data).decode()

    def data(self, value: Any) -> Any:
        """The value in JSON types."""
        kind = type(value)
        if kind is int:
            return value if -_HUGE < value < _HUGE else _huge(value)
        if kind is float:
            return value if math.isfinite(value) else str(value).replace("nan", "NaN").replace("inf", "Infinity")
        if kind is str or kind is bool or value is None:
            return value
        path, key, before = self.path, id(value), self.size
        if key in path:
            return "[circular reference]"
        if len(path) >= MAX_DEPTH:
            return f"[nested deeper than {MAX_DEPTH} levels]"
        if self.heavy and (known := self.heavy.get((key, len(path)))):
            return self._again(*known[:2])
        path.add(key)
        try:
            data = self._dict(value) if kind is dict else self._list(value) if kind is list else self._other(value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            data = f"[{kind.__name__} could not be shown: {type(error).__name__}]"
        path.remove(key)
        if self.size - before > _HEAVY:
            self.heavy[key, len(path)] = data, self.size - before, value  # Holding the value keeps its id taken.
        return data

    def draw(self, iterator: Iterator[Any]) -> list[Any]:
        """The iterator's items, and a note if they are not all of them."""
        items: list[Any] = []
        try:
            items.extend(islice(iterator, max(MAX_DRAWN - self.drawn, 0) + 1))
        except (Exception, SystemExit) as error:
            items.append(f"[incomplete: stopped by {self.text(error)}]")
        self.drawn += len(items)
        if items and self.drawn > MAX_DRAWN:
            items[-1] = f"[incomplete: only {MAX_DRAWN:,} items are taken from iterators]"
        return items

    @cached_property
    def _models(self) -> Any:
        from .models import Models

        return Models(self.data)

    def _again(self, data: Any, size: int) -> Any:
        if self.repeated + size > MAX_REPEATED:
            return "[repeats a value shown above]"
        self.repeated += size
        self.size += size
        return data

    def _list(self, value: Iterable[Any]) -> list[Any]:
        items = [item if type(item) in _AS_IS else self.data(item) for item in value]
        self.size += len(items)
        return items

    def _dict(self, value: Any) -> JSON:
        fields: JSON = {}
        for key, item in value.items():
            if type(key) is not str:
                key = self._key(key, value, fields)
            fields[key] = item if type(item) in _AS_IS else self.data(item)
        self.size += len(fields)
        return fields

    def _key(self, key: Any, source: Any, fields: JSON) -> str:
        name = self.text(key)
        # 1 and "1" are different keys, and both must be shown.
        if name in fields or (not isinstance(key, str) and name in source):
            return next(free for n in count(len(fields) + 1) if (free := f"{name} ({n})") not in fields)
        return name

    def _other(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is tuple:
            return self._list(value)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, Enum):
            return self.data(value.value)
        if self.is_content(value):
            return self._content(value)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.data(int(value) if isinstance(value, int) else float(value))
        if (raw := as_bytes(value)) is not None:
            return _binary(raw)
        if isinstance(value, BaseException):
            return str(value) if isinstance(value, ToolError) else kind.__name__
        if is_model(value):
            return self._models.render(value)
        if (fields := _fields(kind)) is not None:
            return self._dict({name: getattr(value, name, None) for name in fields})
        if hasattr(kind, "tolist") and getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
            value = value.astype(str)  # NumPy would list fine-grained times as bare integers.
        for export in _EXPORTS:
            if hasattr(kind, export) and type(exported := getattr(value, export)()) is not kind:
                return self.data(exported)
        return self._collection(value)

    def _content(self, value: Any) -> Any:
        if len(self.path) == self.place:
            self.placed = True
            return value
        return self.attached.setdefault(id(value), (f"[attachment {len(self.attached) + 1}]", value))[0]

    def _collection(self, value: Any) -> Any:
        if isinstance(value, SimpleNamespace):
            return self._dict(vars(value))
        if isinstance(value, Mapping):
            return self._dict(value)
        if isinstance(value, Set) and not hasattr(value, "mapping"):  # A dict's views have an order of their own.
            return in_order(self._list(value))
        if isinstance(value, range) or is_lazy(value):
            return self._list(self.draw(iter(value)))
        if isinstance(value, Sized) and isinstance(value, Iterable) and not isinstance(value, UserString):
            return self._dict(dict(value)) if hasattr(value, "keys") else self._list(value)  # Database rows have keys.
        return value.getvalue() if isinstance(value, io.StringIO) else _describe(value)


def as_bytes(value: Any) -> bytes | None:
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None


def is_lazy(value: Any) -> bool:
    """Whether it is an iterator to draw from. An open file is not: reading it may block for ever."""
    return hasattr(type(value), "__next__") and not issubclass(type(value), io.IOBase)


def is_model(value: Any) -> bool:
    return "pydantic.main" in sys.modules and isinstance(value, sys.modules["pydantic.main"].BaseModel)


@lru_cache(maxsize=256)
def _fields(kind: Any) -> list[str] | None:
    """The public fields of a record class, or None for any other."""
    if dataclasses.is_dataclass(kind):
        extras = getattr(kind, "__pydantic_fields__", {})
        excluded = {name for name, info in extras.items() if info.exclude or not info.repr}
        return [field.name for field in dataclasses.fields(kind) if field.repr and field.name not in excluded]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__ if field.repr is True]
    return list(kind.__struct_fields__) if issubclass(kind, msgspec.Struct) else None


def _describe(value: Any) -> str:
    kind: Any = type(value)
    if kind.__repr__ is object.__repr__:
        if kind.__str__ is object.__str__:
            return f"<{kind.__name__} object>"
    elif kind.__str__ is not object.__str__:
        with suppress(Exception):  # Some secrets and URLs mask a password in their `repr` only.
            if "***" in (masked := repr(value)) or "[secure]" in masked:
                return masked
    text = str.__str__(str(value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text) if text.startswith("<") else text


def in_order(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=encode)


def _huge(number: int) -> str:
    try:
        return str(number) if number.bit_length() < 14_000 else hex(number)
    except ValueError:
        return hex(number)


def _binary(data: bytes) -> str:
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    shown = f", base64: {base64.b64encode(data).decode()}" if len(data) <= MAX_BINARY else ""
    return f"[{len(data):,} bytes of binary data{shown}]"
