"""A pydantic model as data. Its own serializers write it, and whatever they would hide stays hidden if they fail."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from contextlib import suppress
from typing import Any, get_args

from ...wire.json import JSON
from .values import Explicit, in_order, is_lazy, is_model


class Models:
    """The models in one result. `data` renders any other value."""

    def __init__(self, data: Callable[[Any], Any]) -> None:
        self.data = data
        self.declared: frozenset[type] = frozenset()

    def render(self, model: Any) -> Any:
        """The whole model at once or, if that fails, a field at a time."""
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
        if any(is_lazy(item) for name, item in vars(model).items() if not include or name in include):
            raise TypeError("pydantic would draw from an iterator without end, or use it up and then fail")
        return _mend(model, model.model_dump(mode="json", include=include, warnings=False, fallback=self.data))


def _models_in(annotation: Any) -> frozenset[type]:
    own = [annotation] if isinstance(annotation, type) and hasattr(annotation, "__pydantic_root_model__") else []
    return frozenset(own).union(*map(_models_in, get_args(annotation)))


def _model_fields(model: Any) -> JSON:
    kind = type(model)
    return {**kind.__pydantic_fields__, **dict.fromkeys(model.model_extra or ()), **kind.__pydantic_computed_fields__}


def _mend(value: Any, dumped: Any) -> Any:
    """Pydantic's dump of a value, less the fields kept out of a `repr`, with sets in order and NaN kept."""
    if type(dumped) is list:
        if isinstance(value, Sized) and isinstance(value, Iterable) and len(value) == len(dumped):
            dumped = [_mend(*pair) for pair in zip(value, dumped, strict=True)]
            return in_order(dumped) if isinstance(value, Set) else dumped
    elif type(dumped) is not dict:
        return value if dumped is None and type(value) is float and not math.isfinite(value) else dumped
    elif isinstance(value, Explicit):
        return value
    elif isinstance(value, Mapping):
        # The keys may have been turned into text, or some dropped, as a TypedDict drops extra ones.
        items = value.values() if len(value) == len(dumped) else [value.get(key) for key in dumped]
        return {key: _mend(item, dumped[key]) for key, item in zip(dumped, items, strict=True)}
    if is_model(value) and value.__pydantic_root_model__:
        return _mend(value.root, dumped)
    if type(dumped) is dict and (is_model(value) or dataclasses.is_dataclass(value)):
        infos = _model_fields(value) if is_model(value) else value.__dataclass_fields__
        held = getattr(value, "__dict__", None)
        for name, info in infos.items():
            key = name if name in dumped else getattr(info, "serialization_alias", None)
            if key in dumped and not getattr(info, "repr", True):
                del dumped[key]
            elif key in dumped and type(dumped[key]) not in (str, int):
                dumped[key] = _mend(held[name] if held and name in held else getattr(value, name, None), dumped[key])
    return dumped
