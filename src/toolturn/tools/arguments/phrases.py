"""Schemas and values in a few words, for error results and for the constraints that a description has to carry."""

from typing import Any

from ...wire.json import JSON, encode
from ...wire.schemas import resolve, types_of

DATE = "^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_PHRASES = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minProperties": "at least {} keys",
    "maxProperties": "at most {} keys",
    "uniqueItems": "no repeated items",
    "format": "the format {}",
    "const": "exactly {}",
    "enum": "one of {}",
    "not": "a value that does not fit {}",
    "contains": "items that fit {}",
    "propertyNames": "keys that fit {}",
    "prefixItems": "in this order: {}",
    "anyOf": "a value that fits one of {}",
    "oneOf": "a value that fits exactly one of {}",
}


def compact(value: Any) -> str:
    return encode(value).decode()


def cut(text: str, size: int) -> str:
    return text if len(text) <= size else text[:size] + "…"


def describe(value: Any) -> str:
    """A value of any size, briefly."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return f"an array of {len(value)}"
    if isinstance(value, str) and len(value) > 40:
        return f"{compact(value[:40] + '…')} ({len(value)} characters)"
    return cut(compact(value), 50)


def constraint(keyword: str, value: Any) -> str:
    if keyword == "pattern":
        return "ISO 8601, starting YYYY-MM-DD" if value == DATE else f"text matching {value}"
    if keyword == "type":
        return " or ".join(types_of({"type": value}))
    phrase = _PHRASES.get(keyword, keyword + " {}").format(compact(value))
    return phrase.removesuffix("s") if value == 1 else phrase


def expectation(schema: Any, root: JSON) -> str:
    """What kind of value a schema wants."""
    if not isinstance(schema, dict):
        return "any value" if schema else "nothing"
    for keyword in ("const", "enum"):
        if keyword in schema:
            return constraint(keyword, schema[keyword])
    if "$ref" in schema:
        return expectation(resolve(root, schema["$ref"]), root)
    if keys := schema.get("required"):
        tags = {
            key: p["const"] for key, p in schema.get("properties", {}).items() if p is not True and p and "const" in p
        }
        return "object with " + ", ".join(f"{key}={compact(tags[key])}" if key in tags else key for key in keys)
    if "type" in schema:
        return constraint("type", schema["type"]) + (f" ({schema['format']})" if "format" in schema else "")
    members = schema.get("anyOf") or schema.get("oneOf") or [True]
    return " or ".join(dict.fromkeys(expectation(member, root) for member in members))


def with_notes(schema: JSON, notes: list[str]) -> JSON:
    """The schema with constraints added to its description."""
    if not notes:
        return schema
    return schema | {"description": f"{schema.get('description', '')} (Expected: {'; '.join(notes)}.)".lstrip()}
