"""A script as a JSON file. An error names its place."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from .. import jsonfile
from ..errors import UsageError
from ..wire.json import JSON, encode, plain
from ..wire.shapes import check_block, check_whole, checked_usage
from . import script

_Status = Annotated[int, msgspec.Meta(ge=200, le=599)]
_Line = Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z")]
_Headers = dict[Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")], _Line | int | float]
_MESSAGE = {
    "stop_reason": str,
    "stop_sequence": str,
    "stop_details": dict,
    "usage": dict,
    "container": dict,
    "model": str,
}
# Each word of a script: what makes it, and the type of the word's own value and of the keys that may go with it.
_WORDS: dict[str, tuple[Callable[..., Any], JSON]] = {
    "call": (lambda name, input={}: script.call(name, **input), {"call": str, "input": dict}),
    "raw_call": (
        lambda name, json_text="", id=None: script.raw_call(name, json_text, id),
        {"raw_call": str, "json_text": str, "id": str},
    ),
    "thinking": (script.thinking, {"thinking": str}),
    "pause": (script.pause, {"pause": Annotated[float, msgspec.Meta(ge=0)]}),
    "reply": (script.reply, {"reply": list | str | dict, **_MESSAGE}),
    "broken": (script.broken, {"broken": list | str | dict, "how": script.How, "type": str, "usage": dict}),
    "error": (script.error, {"error": _Status, "type": str, "message": str, "headers": _Headers, "code": str}),
    "raw": (script.raw, {"raw": str, "status": _Status, "content_type": _Line}),
}
_TURNS = ("reply", "broken", "error", "raw")
_NEEDED: JSON = {"text": {"text": str}, "thinking": {"thinking": str}, "tool_use": {"name": str, "input": dict}}


def read_script(path: str | os.PathLike[str]) -> list[script.Step]:
    """Every step is checked now, so that none fails when it is served."""
    given, steps = plain(jsonfile.document(path)), list[script.Step]()
    if not isinstance(given, list) or not given:
        raise UsageError(f'{os.fspath(path)}: a script is a list of steps, such as [{{"call": "ping"}}, "Done."].')
    for number, value in enumerate(given, 1):
        try:
            steps.append(step := script.spelled_out(_read(value, whole=True)))
            if isinstance(step, script.Reply):
                check_whole({"stop_reason": "end_turn"} | step.fields)
                checked_usage(_typed({"usage": {}} | step.fields, "usage", dict))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{os.fspath(path)}, step {number}: {error}.") from None
    return steps


def _read(value: Any, whole: bool = False) -> Any:
    """`whole`: whether it may be a turn, and not only one block."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and whole:
        return list(map(_read, value))
    keys = value if isinstance(value, dict) else {}
    word = next((word for word in _WORDS if word in keys and (whole or word not in _TURNS)), None)
    if "type" in keys and "type" not in (_WORDS[word][1] if word else ()):
        return _api_block(value, whole)
    if word is None:
        words = ", ".join(f'"{word}"' for word in _WORDS if whole or word not in _TURNS)
        raise ValueError(
            f'{encode(value).decode():.100} is not understood; use text, or an object with {words} or "type"'
        )
    make, types = _WORDS[word]
    for key in keys.keys() - types:
        raise ValueError(f'"{word}" does not take {key!r}; it takes {", ".join(list(types)[1:]) or "nothing else"}')
    fields = {key: _typed(value, key, kind) for key, kind in types.items() if key in value}
    first = fields.pop(word)
    if word in ("reply", "broken"):
        return make(*map(_read, first if isinstance(first, list) else [first]), **fields)
    return make(first, **fields)


def _api_block(block: JSON, whole: bool) -> JSON:
    kind = _typed(block, "type", str)
    if kind == "message" and whole:
        return block | {"content": [_api_block(each, False) for each in _typed(block, "content", list[JSON])]}
    for key, expected in _NEEDED.get("tool_use" if kind.endswith("tool_use") else kind, {}).items():
        _typed(block, key, expected)
    check_block({"id": ""} | block)
    return block


def _typed(value: JSON, key: str, kind: Any) -> Any:
    try:
        return msgspec.convert(value.get(key), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f'"{key}" is wrong: {error}') from None
