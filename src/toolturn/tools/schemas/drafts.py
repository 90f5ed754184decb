"""Any draft of JSON Schema as 2020-12 that accepts the same values, with every reference pointing into `$defs`.

A schema that is valid under its draft (2020-12 if it names none) is read by that draft's rules. Any other is read
keyword by keyword, each by the draft that its form gives away. No reference leaves the document.
"""

import math
import re
from typing import Any
from urllib.parse import urldefrag, urljoin

import jsonschema_rs

from ...errors import DefinitionError
from ...wire.json import JSON, without
from ...wire.schemas import BY_NAME, DEFS, DIRECT, LIMITS, beside, map_children, nodes, resolve
from ..arguments import compile_schema

_DRAFTS = {
    "draft-04": (4, jsonschema_rs.Draft4Validator),
    "draft-06": (6, jsonschema_rs.Draft6Validator),
    "draft-07": (7, jsonschema_rs.Draft7Validator),
    "2019-09": (2019, jsonschema_rs.Draft201909Validator),
    "2020-12": (2020, jsonschema_rs.Draft202012Validator),
}
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "$recursiveRef"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}
"""A keyword means nothing in a draft older than this, and must not come alive in the upgrade."""
_SPENT = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"),
    *("$defs", "definitions"),
}
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_NOTES = ("title", "description", "default", "examples")
_MAX_UNFOLDED = 10_000
_REGEX_PART = re.compile(r"\\[pPux]\{\w*=?\w*\}|\\.|\[(?:\\.|[^\]\\])*\]?|\{[\d,]+\}|[{}]", re.DOTALL)
_CLASS_PART = re.compile(r"(\\[wdsWDS])-|-(?=\\[wdsWDS])|(\\.)", re.DOTALL)
_BASE = "https://schema.invalid/root"


def read(schema: Any, formats: bool = False) -> tuple[JSON, Any]:
    """The upgraded schema, and the original's validator, or None if the original is valid under no one draft."""
    declared = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    draft, validator = next((found for name, found in _DRAFTS.items() if name in declared), _evident(schema))
    try:
        original = compile_schema(schema, formats, validator)
    except DefinitionError:
        return _Upgrade(schema, None).result(), None
    return _Upgrade(schema, draft).result(), original


def _evident(schema: Any) -> tuple[int, Any]:
    """The marks of the other old drafts make a schema invalid as 2020-12; this one would just be ignored."""
    recursive = isinstance(schema, dict) and any("$recursiveRef" in node for node in nodes(schema))
    return _DRAFTS["2019-09" if recursive else "2020-12"]


class _Upgrade:
    def __init__(self, root: Any, draft: int | None) -> None:
        self._root = root
        self._draft = draft
        self._by_uri: dict[str, Any] = {_BASE: root}
        self._bases: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._targets: list[tuple[str, Any]] = []
        self._taken: set[str] = set()
        self._libraries: set[str] = set()

    def result(self) -> JSON:
        if not isinstance(self._root, dict):
            return {} if self._root else {"not": {}}
        self._index(self._root, _BASE)
        out = self._convert(self._root)
        # Converting a target may find more of them.
        defs = {name: self._convert(node) if isinstance(node, dict) else node for name, node in self._targets}
        out = without(out, *self._libraries)
        if defs:
            out["$defs"] = defs
        compile_schema(out)
        sizes: dict[int, float] = {}
        if any(_unfolded_size(node, out, sizes) > _MAX_UNFOLDED for node in nodes(out)):
            raise DefinitionError(
                f"its references apply more than {_MAX_UNFOLDED:,} schemas to one value, or go in a cycle "
                "that never reaches a part of the value; simplify them"
            )
        return out

    def _alone(self, node: JSON) -> bool:
        """Up to Draft 7, a `$ref` silences the keywords beside it."""
        return "$ref" in node and (self._draft or 2020) <= 7

    def _index(self, node: JSON, base: str) -> None:
        own = node.get("id") if self._draft == 4 else node.get("$id", None if self._draft else node.get("id"))
        if isinstance(own, str) and not self._alone(node):
            base, anchor = _join(base, own)
            self._by_uri.setdefault(f"{base}#{anchor}" if anchor else base, node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in node:
                self._by_uri.setdefault(f"{base}#{node[keyword]}", node)
        self._bases[id(node)] = base
        map_children(node, lambda child: self._index(child, base))

    def _convert(self, node: JSON) -> JSON:
        kept = {
            key: value
            for key, value in node.items()
            if key not in _SPENT
            and _SINCE.get(key, 0) <= (self._draft or 2020)
            and (value is not None or key in ("const", "default"))
            and (not self._alone(node) or key == "$ref" or key in _NOTES)
        }
        out = map_children(_modern(kept if self._draft else _with_exact_patterns(kept)), self._convert)
        for keyword in _REFS:
            if keyword in kept:
                del out[keyword]
                link = self._link(node, keyword)
                if link.keys().isdisjoint(out):
                    out = link | out
                elif isinstance(out.setdefault("allOf", []), list):
                    out["allOf"].append(link)
        return out

    def _link(self, node: JSON, keyword: str) -> JSON:
        ref = str(node[keyword])
        uri, fragment = _join(self._bases[id(node)], ref)
        if uri not in self._by_uri and re.fullmatch(r"https?://json-schema\.org/.*schema#?", ref):
            return {"type": ["object", "boolean"]}  # Any schema. The original's validator has the metaschemas built in.
        target = self._find(uri, fragment, ref)
        if keyword != "$ref" and isinstance(target, dict):  # A dynamic reference takes the outermost such anchor.
            if keyword == "$dynamicRef" and target.get("$dynamicAnchor") == fragment:
                target = self._by_uri.get(f"{self._bases[id(self._root)]}#{fragment}", target)
            elif target.get("$recursiveAnchor") and self._root.get("$recursiveAnchor"):
                target = self._root
        if id(target) not in self._names:
            name = stem = re.sub(r"[^\w.-]", "_", fragment.rpartition("/")[2], flags=re.ASCII) or "root"
            while name in self._taken:
                name = f"{stem}_{len(self._taken)}"
                stem = name
            self._taken.add(name)
            self._names[id(target)] = name
            self._targets.append((name, target))
        return {"$ref": DEFS + self._names[id(target)]}

    def _find(self, uri: str, fragment: str, ref: str) -> Any:
        if uri not in self._by_uri:
            raise DefinitionError(f"$ref {ref!r} is outside the schema, and is never fetched; copy it into $defs")
        try:
            if fragment and not fragment.startswith("/"):
                target = self._by_uri[f"{uri}#{fragment}"]
            else:
                target = resolve(self._by_uri[uri], fragment)
        except LookupError:
            target = None
        if not isinstance(target, dict | bool):
            raise DefinitionError(f"$ref {ref!r} points at no schema; define it, or correct the reference")
        if isinstance(target, dict) and id(target) not in self._bases:  # Under a key that is no keyword.
            self._index(target, uri)
            if self._by_uri[uri] is self._root:  # Such as OpenAPI's `components`: it would be sent twice.
                self._libraries |= {fragment.split("/")[1]} - DIRECT - BY_NAME - LIMITS
        return target


def _unfolded_size(node: Any, root: JSON, sizes: dict[int, float]) -> float:
    """How many schemas apply to one value, counting repeats. Everything that follows references relies on its bound."""
    if not isinstance(node, dict):
        return 1
    if id(node) not in sizes:
        sizes[id(node)] = math.inf
        sizes[id(node)] = 1 + sum(_unfolded_size(other, root, sizes) for other in beside(node, root))
    return sizes[id(node)]


def _join(base: str, ref: str) -> tuple[str, str]:
    if ref.startswith("#"):  # urljoin would drop a base such as urn:uuid:...
        return base, ref[1:]
    try:
        return urldefrag(urljoin(base, ref))
    except ValueError:
        return ref, ""


def _modern(node: JSON) -> JSON:
    """Respells the keywords of one schema that have changed."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        if first := node.pop("items"):
            node["prefixItems"] = first
        if rest is not None:
            node["items"] = rest
    if isinstance(node.get("dependencies"), dict):
        for key, value in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(value, list) else "dependentSchemas"
            if isinstance(node.setdefault(keyword, {}), dict):
                node[keyword] = node[keyword] | {key: value}
    if node.get("properties") == []:  # How PHP and Lua write an empty object.
        node["properties"] = {}
    if not isinstance(node.get("examples", []), list):
        node["examples"] = [node["examples"]]
    return _with_required(node)


def _with_exact_patterns(node: JSON) -> JSON:
    r"""Respells what JavaScript or Python lets pass in a pattern and JSON Schema does not: `[\w-.]`, `{id}`, `\Z`."""

    def exact(part: re.Match[str]) -> str:
        if part[0].startswith("["):
            return _CLASS_PART.sub(lambda found: found[2] or (found[1] or "") + r"\-", part[0])
        return {r"\Z": "$", "{": r"\{", "}": r"\}"}.get(part[0], part[0])

    if isinstance(node.get("pattern"), str):
        node["pattern"] = _REGEX_PART.sub(exact, node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {_REGEX_PART.sub(exact, key): inner for key, inner in patterns.items()}
    return node


def _with_required(node: JSON) -> JSON:
    """Draft 3 put `required: true` on the property, and many hand-written schemas still do."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, listed = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list) and all(isinstance(key, str) for key in listed):
        flagged = [
            key for key, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]
        if listed or flagged:
            node["required"] = list(dict.fromkeys(listed + flagged))
    return node
