"""Where two requests first differ. Places are spelt as the API spells them, but a tool goes by its name."""

from collections.abc import Iterator
from typing import Any

from ..logger import spelt_out
from ..wire.json import encode

_SHOWN = 300


class Divergence(AssertionError):
    """A replayed run left its recording. `request` counts from 1; a value that is absent is None."""

    def __init__(self, request: int, place: str, recorded: Any, current: Any, hint: str = "") -> None:
        self.request, self.place, self.recorded, self.current = request, place, recorded, current
        texts = [spelt_out(encode(value).decode()) for value in (recorded, current)]
        same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
        start = max(0, same - _SHOWN // 3) if max(map(len, texts)) > _SHOWN else 0
        old, new = ("…" * bool(start) + t[start : start + _SHOWN] + "…" * (len(t) > start + _SHOWN) for t in texts)
        super().__init__(
            f"Request {request} differs from the recording at {spelt_out(place)}\n"
            f"  recorded: {old}\n  current:  {new}\n{hint}If the change is meant, record the run again."
        )


def differences(place: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(f"{place}.{key}", old.get(key), new.get(key))
    else:
        yield place, old, new
