"""docs/api.md lists every public name, parameter and default, and nothing that does not exist."""

import ast
import dataclasses
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import pytest

from toolturn import Event, Limits, Tool, tool
from toolturn.journal.tables import Entry
from toolturn.loop.stream import Stream, SyncStream
from toolturn.wire.blocks import Problem
from toolturn.wire.usage import Usage

ROOT = Path(__file__).parent.parent
MODULES = ["toolturn", "toolturn.mcp", "toolturn.search", "toolturn.testing", "toolturn.temporal"]
RETURNED = {kind.__name__: kind for kind in (Stream, Usage, Entry, Problem)}
NOT_MADE_BY_USERS = {"Run", "Call", "Connection", *RETURNED}
INTERNAL = {
    *(f"Call.{name}" for name in ("tool_name", "shown", "asked", "approved", "written")),
    *(f"Tool.{name}" for name in ("invoke", "toolset", "is_async", "takes_context")),
}


def rows(page, heading):
    """The code spans in each cell of each row of a section's tables."""
    section = (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split(" | ")] for line in lines]


def members(kind):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("toolturn"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            names |= set(re.findall(r"\bself\.(\w+)", inspect.getsource(base))) - set(dir(kind))
    return {name for name in names if not name.startswith("_")}


def public(module):
    """Each name, `Class.member` too, with what it stands for."""
    imported = import_module(module)
    names = {name: getattr(imported, name) for name in imported.__all__} | (RETURNED if module == "toolturn" else {})
    for name, thing in list(names.items()):
        if inspect.isclass(thing):
            own = members(thing)
            if dataclasses.is_dataclass(thing) and name not in RETURNED:  # Its signature lists its fields.
                own -= {field.name for field in dataclasses.fields(thing)}
            names |= {f"{name}.{member}": getattr(thing, member, None) for member in own}
    return {name: thing for name, thing in names.items() if name not in INTERNAL and name not in RETURNED}


def has_signature(name, thing):
    if inspect.isclass(thing):
        return name not in NOT_MADE_BY_USERS and not issubclass(thing, Exception)
    return inspect.isfunction(thing)


def parameters(thing):
    return [
        (each.name, each.kind, each.empty if type(each.default) is object else each.default)
        for each in inspect.signature(thing).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]


def documented(module):
    """Each name, with whether it is awaited and its parameters, if any are written."""
    spans = [span for row in rows("api.md", module) for span in row[0] if not span.startswith("**")]
    found = [re.fullmatch(r"(await )?([\w.]+)(?:\((.*)\))?", span).groups() for span in spans]
    assert len({name for _, name, _ in found}) == len(found), "A name is listed twice."
    return {
        name: (bool(awaited), None if text is None else parameters(eval(f"lambda {text}: 0", {"Limits": Limits})))
        for awaited, name, text in found
    }


@pytest.mark.parametrize("module", MODULES)
def test_the_names_are_those_that_exist(module):
    assert set(documented(module)) == set(public(module))


@pytest.mark.parametrize("module", MODULES)
def test_the_signatures_are_those_of_the_code(module):
    listed = documented(module)
    for name, thing in public(module).items():
        if name.endswith("_sync"):
            assert parameters(thing) == listed[name.removesuffix("_sync")][1], name
        elif has_signature(name, thing):
            assert listed[name] == (inspect.iscoroutinefunction(thing), parameters(thing)), name
        else:
            assert listed[name] == (False, None), name


def keywords(module):
    """The rows that spell out a `**name`."""
    return {row[0][0]: row[1] for row in rows("api.md", module) if row[0][0].startswith("**")}


@pytest.mark.parametrize("module", MODULES)
def test_typed_keywords_are_spelt_out(module):
    expected = {}
    for name, thing in public(module).items():
        for each in inspect.signature(thing).parameters.values() if has_signature(name, thing) else ():
            if typing.get_origin(each.annotation) is typing.Unpack:
                (options,) = typing.get_args(each.annotation)
                options = eval(options.__forward_arg__, thing.__globals__) if not inspect.isclass(options) else options
                expected[f"**{each.name}"] = set(options.__annotations__)
    assert {name: {span.split("=")[0] for span in spans} for name, spans in keywords(module).items()} == expected


def test_the_defaults_of_a_tool_change_nothing():
    def ping():
        """Ping."""

    defaults = {span.split("=")[0]: ast.literal_eval(span.split("=")[1]) for span in keywords("toolturn")["**options"]}
    bare, spelt_out = tool(ping), tool(ping, **defaults)
    for name in members(Tool) & {"definition", *defaults}:
        assert getattr(bare, name) == getattr(spelt_out, name), name


def test_both_streams_have_the_same_members():
    assert members(Stream) == members(SyncStream)


def test_the_events_are_listed_with_their_fields():
    listed = {row[0][0]: set(row[1]) for row in rows("streaming.md", "Events")[1:]}
    kinds = {typing.get_args(kind.__annotations__["type"])[0]: kind for kind in typing.get_args(Event)}
    assert listed == {name: members(kind) - {"type"} for name, kind in kinds.items()}


def test_the_topic_page_explains_each_field_of_a_run_and_a_call():
    for owner, heading in (("Run", "The run"), ("Call", "The calls")):
        expected = {name.split(".")[1] for name in public("toolturn") if name.startswith(f"{owner}.")}
        assert {span for row in rows("running.md", heading) for span in row[0]} == expected


def test_the_readme_links_every_page():
    links = re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert {page.name for page in (ROOT / "docs").glob("*.md")} <= set(links)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target
