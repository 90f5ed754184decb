"""Splits a Google, NumPy or Sphinx docstring into its prose and the descriptions of its parameters.

Only what is recognised is cut out, so a note or a warning reaches the model wherever it stands.
"""

import inspect
import re

_NAMES = r"(?:(?:keyword|other) )?(?:args|arguments|params|parameters)|attributes|fields"
_TITLE = re.compile(rf"(?:(?P<names>{_NAMES})|returns?|yields?|raises?)\s*(?P<colon>:)?", re.IGNORECASE)
_RULE = re.compile(r"\s*-{3,}\s*")
_FIELD = re.compile(
    r"[:@](?:(?:param(?:eter)?|arg(?:ument)?|key(?:word)?|[ic]?var) (?:[^:]* )?(?P<name>\w+)"
    r"|(?:r?type|vartype|returns?|yields?|raises?)\b[^:]*)\s*:(?P<text>.*)"
)
_ENTRY = re.compile(r"(?:[-*] )?[`*]*(?P<names>\w+(?:, *\w+)*)[`*]*\s*(?:\(.*?\)\s*)?(?::(?!//)|-+ |$)(?P<text>.*)")


def parse(docstring: str | None, *, of_class: bool = True) -> tuple[str, dict[str, str]]:
    """The description, and the text for each parameter or attribute."""
    if not docstring:
        return "", {}
    lines = inspect.cleandoc(docstring).splitlines()
    prose: list[str] = []
    described: dict[str, str] = {}
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        title, numpy = _TITLE.fullmatch(line), _is_underlined(lines, at)
        if field := _FIELD.match(line):
            end = _block_end(lines, at)
            if field["name"]:
                described[field["name"]] = _join([field["text"], *lines[at + 1 : end]])
        elif title and (numpy or title["colon"]) and (of_class or not line.lower().startswith("fields")):
            end = _section_end(lines, at, numpy)
            if title["names"]:
                prose += _read_entries(lines[at + 1 + numpy : end], numpy, described)
        else:
            end = at + 1
            prose.append(lines[at].rstrip())
        at = end
    return re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip(), described


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_RULE.fullmatch(lines[at + 1]))


def _block_end(lines: list[str], start: int) -> int:
    """Where the lines that are indented under `start` end."""
    end = start + 1
    for at in range(end, len(lines)):
        if lines[at].strip():
            if _indent(lines[at]) <= _indent(lines[start]):
                break
            end = at + 1
    return end


def _ends_numpy(lines: list[str], at: int) -> bool:
    """Whether a title stands here, or a paragraph: some words after a gap, with nothing indented under them."""
    words = lines[at].split()
    alone = not lines[at - 1].strip() and not _indent(lines[at]) and _block_end(lines, at) == at + 1
    return _is_underlined(lines, at) or (alone and len(words) > 2 and ":" not in words)


def _section_end(lines: list[str], start: int, numpy: bool) -> int:
    if numpy:
        return next((at for at in range(start + 2, len(lines)) if _ends_numpy(lines, at)), len(lines))
    end = _block_end(lines, start)
    if end == start + 1:  # The entries are not indented: they run to the next gap or title.
        while end < len(lines) and lines[end].strip() and not _TITLE.fullmatch(lines[end].strip()):
            end += 1
    return end


def _read_entries(lines: list[str], numpy: bool, described: dict[str, str]) -> list[str]:
    """Fills `described`, and returns the lines that are no entry."""
    rest = []
    at = 0
    while at < len(lines):
        entry = _ENTRY.match(lines[at].strip())
        end = _block_end(lines, at) if entry else at + 1
        if entry:
            text = _join(["" if numpy else entry["text"], *lines[at + 1 : end]])  # NumPy puts the type there.
            described.update((name.strip(), text) for name in entry["names"].split(","))
        else:
            rest.append(lines[at].strip())
        at = end
    return rest


def _join(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())
