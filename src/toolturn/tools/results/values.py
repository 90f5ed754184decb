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
from functools import lru_cache
from itertools import count, islice
from types import SimpleNamespace
from typing import Any, get_args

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
    declared: frozenset[type] = frozenset()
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
            value = self.draw(value) if _is_lazy(value) else value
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
        if _is_model(value):
            return self._model(value)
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
            return _sorted(self._list(value))
        if isinstance(value, range) or _is_lazy(value):
            return self._list(self.draw(iter(value)))
        if isinstance(value, Sized) and isinstance(value, Iterable) and not isinstance(value, UserString):
            return self._dict(dict(value)) if hasattr(value, "keys") else self._list(value)  # Database rows have keys.
        return value.getvalue() if isinstance(value, io.StringIO) else _describe(value)

    def _model(self, model: Any) -> Any:
        """A pydantic model as its own serializers write it; if they fail, a field at a time."""
        kind = type(model)
        # Pydantic shows only the fields of the class that was declared, not those that a subclass adds.
        base: Any = next((base for base in kind.__mro__ if base in self.declared), kind) if self.declared else kind
        shown = None if base is kind else {*base.__pydantic_fields__, *base.__pydantic_computed_fields__}
        with suppress(Exception):
            return self.data(self._dump(model, shown))
        if kind.__pydantic_decorators__.model_serializers:
            return f"[{kind.__name__} could not be shown: its serializer failed]"
        fields: JSON = {}
        for name, info in _model_fields(model).items():
            if getattr(info, "repr", True) and not getattr(info, "exclude", False) and (not shown or name in shown):
                fields |= self._field(model, name, info)
        return self.data(fields.get("root") if model.__pydantic_root_model__ else fields)

    def _field(self, model: Any, name: str, info: Any) -> Any:
        if not model.__pydantic_root_model__:
            with suppress(Exception):
                return self._dump(model, {name})
        held = vars(model) | (model.model_extra or {})
        serializers = type(model).__pydantic_decorators__.field_serializers.values()
        # A serializer may be there to mask the value, so its failure must not reveal it.
        masked = any({name, "*"} & set(each.info.fields) for each in serializers) or "Serializer" in repr(info)
        if masked or name not in held or getattr(info, "exclude_if", None):
            return {name: "[could not be shown: its serializer failed]"}
        self.declared |= _models_in(getattr(info, "annotation", None))
        return {name: held[name]}

    def _dump(self, model: Any, include: set[str] | None) -> Any:
        if any(_is_lazy(item) for name, item in vars(model).items() if not include or name in include):
            raise TypeError("pydantic would draw from an iterator without end, or use it up and then fail")
        return _mend(model, model.model_dump(mode="json", include=include, warnings=False, fallback=self.data))


def as_bytes(value: Any) -> bytes | None:
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None


def _is_lazy(value: Any) -> bool:
    """Whether it is an iterator to draw from. An open file is not: reading it may block for ever."""
    return hasattr(type(value), "__next__") and not issubclass(type(value), io.IOBase)


def _is_model(value: Any) -> bool:
    return "pydantic.main" in sys.modules and isinstance(value, sys.modules["pydantic.main"].BaseModel)


def _models_in(annotation: Any) -> frozenset[type]:
    own = [annotation] if isinstance(annotation, type) and hasattr(annotation, "__pydantic_root_model__") else []
    return frozenset(own).union(*map(_models_in, get_args(annotation)))


def _model_fields(model: Any) -> JSON:
    kind = type(model)
    return {**kind.__pydantic_fields__, **dict.fromkeys(model.model_extra or ()), **kind.__pydantic_computed_fields__}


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


def _mend(value: Any, dumped: Any) -> Any:
    """Pydantic's dump of a value, less the fields kept out of a `repr`, with sets in order and NaN kept."""
    if type(dumped) is list:
        if isinstance(value, Sized) and isinstance(value, Iterable) and len(value) == len(dumped):
            dumped = [_mend(*pair) for pair in zip(value, dumped, strict=True)]
            return _sorted(dumped) if isinstance(value, Set) else dumped
    elif type(dumped) is not dict:
        return value if dumped is None and type(value) is float and not math.isfinite(value) else dumped
    elif isinstance(value, Explicit):
        return value
    elif isinstance(value, Mapping):
        # The keys may have been turned into text, or some dropped, as a TypedDict drops extra ones.
        items = value.values() if len(value) == len(dumped) else [value.get(key) for key in dumped]
        return {key: _mend(item, dumped[key]) for key, item in zip(dumped, items, strict=True)}
    if _is_model(value) and value.__pydantic_root_model__:
        return _mend(value.root, dumped)
    if type(dumped) is dict and (_is_model(value) or dataclasses.is_dataclass(value)):
        infos = _model_fields(value) if _is_model(value) else value.__dataclass_fields__
        held = getattr(value, "__dict__", None)
        for name, info in infos.items():
            key = name if name in dumped else getattr(info, "serialization_alias", None)
            if key in dumped and not getattr(info, "repr", True):
                del dumped[key]
            elif key in dumped and type(dumped[key]) not in (str, int):
                dumped[key] = _mend(held[name] if held and name in held else getattr(value, name, None), dumped[key])
    return dumped


def _sorted(items: list[Any]) -> list[Any]:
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
