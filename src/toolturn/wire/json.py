"""JSON in and out. Whatever is encoded here is valid UTF-8, as the API demands."""

import hashlib
import json
from typing import Any

import msgspec

JSON = dict[str, Any]

_SLICE = 1 << 15

decode = msgspec.json.Decoder().decode


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # An SDK object: it is sent as the API gave it.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=_sdk_only(value))
    remedy = "pass dicts, lists, text and numbers, and a file as its bytes"
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON; {remedy}")


def _sdk_only(value: Any) -> Any:
    return getattr(value, "__api_exclude__", None)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def encode(value: Any) -> bytes:
    """Compact JSON. A lone surrogate, which UTF-8 cannot carry, becomes U+FFFD."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return clean(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_shallow)).encode()


def _shallow(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        return ({config.tag_field: config.tag} if config.tag_field else {}) | msgspec.structs.asdict(value)
    return msgspec.to_builtins(value, enc_hook=_plain)


def clean(text: str) -> str:
    """The text with each lone surrogate replaced by U+FFFD."""
    try:
        for start in () if text.isascii() else range(0, len(text), _SLICE):  # So that a long text is never copied.
            text[start : start + _SLICE].encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def plain(value: Any) -> Any:
    """A deep copy made of JSON types only, with SDK objects turned into dicts."""
    return decode(encode(value))


def without(fields: JSON, *keys: str) -> JSON:
    return {key: value for key, value in fields.items() if key not in keys}


def digest(value: Any, length: int = 16) -> str:
    """The same in every process, and whatever the order of keys. Journals hold these."""
    return hashlib.sha256(msgspec.json.encode(plain(value), order="sorted")).hexdigest()[:length]


def nests_deeper(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        if not (level := [child for each in children for child in each if type(child) in (dict, list)]):
            return False
    return any(level)
