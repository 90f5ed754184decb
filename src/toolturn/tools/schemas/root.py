"""The API wants a plain object at the root of a schema. This folds references and combinators into one.

The folded schema lists every key that the given one does, and its description says which go together.
"""

from typing import Any

from ...errors import DefinitionError
from ...wire.json import JSON, without
from ...wire.schemas import COMBINATORS, resolve, types_of, used_defs
from ..arguments.phrases import compact, expectation, with_notes

_FOLDED = {"$ref", *COMBINATORS}


def object_root(schema: JSON) -> JSON:
    """`schema` is 2020-12."""
    folded = _fold(schema, schema)
    if folded is None:
        raise DefinitionError(
            "a tool's input is always an object, which this schema does not allow; "
            'put it under {"type": "object", "properties": {"value": ...}}'
        )
    defs = folded.pop("$defs", {})
    used = used_defs(folded, defs)
    return folded | {"$defs": {name: defs[name] for name in defs if name in used}} if used else folded


def _fold(schema: Any, root: JSON) -> JSON | None:
    """One object schema without combinators, or None if `schema` allows no object."""
    if isinstance(schema, bool):
        return {"type": "object"} if schema else None
    if "object" not in (types_of(schema) or ["object"]) or schema.get("not") in ({}, True):
        return None
    out = without(schema, *_FOLDED) | {"type": "object"}
    if _FOLDED.isdisjoint(schema):
        return out
    out.pop("unevaluatedProperties", None)  # It counted on what the members evaluate.
    parts = [_fold(member, root) for member in schema.get("allOf", ())]
    parts += [_fold(resolve(root, schema["$ref"]), root)] if "$ref" in schema else []
    notes = []
    for keyword, count in (("anyOf", "at least"), ("oneOf", "exactly")):
        if keyword in schema:
            members = [member for member in (_fold(member, root) for member in schema[keyword]) if member]
            parts.append(_either(members) if members else None)
            if len(members) > 1:
                notes.append(f"{count} one of: " + " | ".join(_summary(member, root) for member in members))
    for part in parts:
        if part is None:
            return None
        out = _both(out, part)
    return with_notes(out, notes)


def _summary(member: JSON, root: JSON) -> str:
    optional = [key for key in member.get("properties", ()) if key not in member.get("required", ())]
    text = expectation(member, root) + (f", optionally {', '.join(optional)}" if optional else "")
    return f"{text} ({member['description']})" if "description" in member else text


def _both(one: JSON, other: JSON) -> JSON:
    out = merged(one, other)
    if "description" in one and "description" in other:
        out["description"] = f"{one['description']} {other['description']}"
    if "patternProperties" in one and "patternProperties" in other:
        out["patternProperties"] = other["patternProperties"] | one["patternProperties"]
    conditional = one if "if" in one else other  # A branch means something only beside its own condition.
    for branch in ("then", "else"):
        out.pop(branch, None)
        out |= {branch: conditional[branch]} if branch in conditional else {}
    return out


def _either(members: list[JSON]) -> JSON:
    if len(members) == 1:
        return members[0]
    out: JSON = {"type": "object"}
    declared = [member.get("properties", {}) for member in members]
    if keys := dict.fromkeys(key for properties in declared for key in properties):
        out["properties"] = {key: joined("anyOf", [p[key] for p in declared if key in p]) for key in keys}
    if required := [
        key for key in members[0].get("required", ()) if all(key in m.get("required", ()) for m in members)
    ]:
        out["required"] = required
    if any(member.get("additionalProperties") or "patternProperties" in member for member in members):
        out["additionalProperties"] = True
    return out


def merged(one: JSON, other: JSON) -> JSON:
    """The keywords of two schemas, with the properties of both. For any other keyword in both, the first wins."""
    out = other | one
    first, second = one.get("properties", {}), other.get("properties", {})
    if first or second:
        out["properties"] = {
            key: joined("allOf", [p[key] for p in (first, second) if key in p]) for key in first | second
        }
    if "required" in out:
        out["required"] = list(dict.fromkeys([*one.get("required", ()), *other.get("required", ())]))
    return out


def joined(keyword: str, schemas: list[Any]) -> Any:
    distinct = list({compact(schema): schema for schema in schemas}.values())
    return distinct[0] if len(distinct) == 1 else {keyword: distinct}
