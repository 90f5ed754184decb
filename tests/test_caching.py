"""The prompt cache: on by default, within four markers, over a prefix that does not change."""

import os
import subprocess
import sys

import pytest

from toolturn import Blocks, DefinitionError, check_history, tool
from toolturn.testing import FakeAPI, call
from toolturn.testing.platforms import Platform

LONG = "Follow the house rules. " * 400
SHORT_LIVED, LONG_LIVED = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def read() -> str:
    return LONG


def marked(count, marker=SHORT_LIVED):
    return [{"type": "text", "text": f"Part {n}. {LONG}", "cache_control": marker} for n in range(count)]


def count(request):
    return str(request).count("'cache_control'")


@pytest.mark.every_transport
async def test_each_turn_reads_what_the_last_one_wrote(make_agent):
    with FakeAPI([call("read"), call("read"), "Done."]) as api:
        run = await make_agent(api, tools=[read], system=LONG).run("Go")
    # Three lengths are written once each; the second turn reads one of them and the third reads two.
    assert (
        run.usage.cache_read_input_tokens > 0.9 * run.usage.cache_creation_input_tokens > 100 * run.usage.input_tokens
    )
    assert [count(request) for request in api.requests] == [2, 2, 2] and count(run.messages) == 0
    assert ("cache_control" in api.requests[0]) == ("bedrock" not in make_agent.kind)


@pytest.mark.parametrize(
    "settings",
    [
        {"system": LONG},
        {"system": [{"type": "text", "text": LONG}], "tools": [read]},
        {"tools": [tool(read, description=LONG)]},
        {"tools": [tool(read, description=LONG), {"type": "web_search_20250305", "name": "web_search"}]},
    ],
)
async def test_other_runs_reuse_the_tools_and_system_prompt(make_agent, settings):
    with FakeAPI(["One.", "Two."]) as api:
        runs = [await make_agent(api, **settings).run(prompt) for prompt in ("First", "Second")]
    assert runs[0].usage.cache_read_input_tokens == 0 and runs[1].usage.cache_read_input_tokens >= len(LONG) // 4


async def test_with_the_cache_off_only_the_users_markers_are_sent(make_agent):
    with FakeAPI(["One."]) as api:
        await make_agent(api, tools=[read], system=marked(1), cache=False).run("Go")
    assert count(api.requests[0]) == 1


@pytest.mark.parametrize("make_agent", ["direct", "async-bedrock"], indirect=True)
@pytest.mark.parametrize("marker", [SHORT_LIVED, LONG_LIVED], ids=["5m", "1h"])
@pytest.mark.parametrize(("in_system", "in_prompt"), [(0, 1), (1, 0), (0, 3), (3, 0), (1, 2), (2, 2), (4, 0), (0, 4)])
async def test_the_users_markers_are_kept_and_counted(make_agent, in_system, in_prompt, marker):
    system, prompt = marked(in_system, marker), marked(in_prompt, marker)
    with FakeAPI([call("read"), "Done."]) as api:
        await make_agent(api, tools=[read], system=system or None).run(prompt or "Go")
    for request in api.requests:
        assert in_system + in_prompt <= count(request) <= 4
        assert request.get("system", []) == system
        assert not prompt or request["messages"][0]["content"] == prompt


@pytest.mark.parametrize("marker", [SHORT_LIVED, LONG_LIVED], ids=["5m", "1h"])
async def test_markers_that_pile_up_never_break_a_conversation(make_agent, marker):
    def fetch():
        return Blocks(marked(1, marker))

    with FakeAPI([call("fetch"), "Done."] * 6) as api:
        agent, run = make_agent(api, tools=[fetch], system=LONG), None
        for _ in range(6):
            run = await agent.run(marked(1, marker), history=run)
    assert api.refused == []


async def test_the_users_markers_are_counted_when_a_text_prompt_follows_them(make_agent):
    with FakeAPI(["One.", "Two."]) as api:
        first = await make_agent(api).run(marked(4))
        await make_agent(api, system=marked(2)).run("Go on", history=first)
    assert api.refused == []


async def test_a_long_lived_cache(make_agent):
    with FakeAPI(["One."]) as api:
        await make_agent(api, system=LONG, cache_control=LONG_LIVED).run("Go")
    assert api.requests[0]["cache_control"] == api.requests[0]["system"][0]["cache_control"] == LONG_LIVED


async def test_five_markers_are_refused_at_construction(make_agent):
    with FakeAPI([]) as api, pytest.raises(DefinitionError, match="4 cache_control"):
        make_agent(api, system=marked(5))


PROGRAM = """
import enum, sys
from typing import Literal
from pydantic import BaseModel
from toolturn import Agent, Tool, tool

class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"

class Filter(BaseModel):
    colours: set[Colour] = {Colour.RED, Colour.GREEN}
    tags: frozenset[str] = frozenset("abcdef")
    size: Literal["s", "m", "l"] | int | None = None

def find(filter: Filter, fields: set[str] = {"name", "price", "stock", "id"}):
    return {"fields": fields, "tags": filter.tags}

odd = {"type": "object", "anyOf": [{"properties": {key: {}}, "required": [key]} for key in ("a b", "a/b", "c", "d")]}
tools = [find, tool(find, name="exact", strict=True), Tool.from_definition({"name": "x y", "input_schema": odd}, print)]

settings = {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}, "stop_sequences": ["END"]}
Agent("claude-sonnet-5-6", tools=tools, system="Hi", output=Filter, base_url=sys.argv[1], **settings).run_sync("Go")
"""


def test_the_bytes_are_the_same_from_turn_to_turn_and_process_to_process(monkeypatch):
    received, parse = [], Platform.request  # `api.requests` has only what the bytes mean.
    monkeypatch.setattr(Platform, "request", lambda self, data, head: received.append(data) or parse(self, data, head))
    use = {"type": "tool_use", "name": "find", "input": {"filter": {}}}

    def bodies(seed):
        with FakeAPI([use | {"id": "toolu_1"}, use | {"id": "toolu_2"}, "{}"]) as api:
            command, env = [sys.executable, "-c", PROGRAM, api.url], os.environ | {"PYTHONHASHSEED": seed}
            subprocess.run(command, env=env, check=True)
        return received[-3:]

    first, second, third = bodies("1")
    assert second.startswith(first.removesuffix(b"]}")) and third.startswith(second.removesuffix(b"]}"))
    assert bodies("2") == bodies("3") == [first, second, third]


@pytest.mark.parametrize("count", [3, 6])
async def test_markers_inside_documents_and_search_results_count(make_agent, count):
    parts = [{"type": "text", "text": "A passage.", "cache_control": SHORT_LIVED}] * count
    document = {"type": "document", "source": {"type": "content", "content": parts}}
    found = {"type": "search_result", "source": "wiki", "title": "Leave", "content": parts}
    with FakeAPI(["Read.", "Read."]) as api:
        for block in (document, found):
            assert bool(check_history([{"role": "user", "content": [block]}])) == (count > 4)
            await make_agent(api, system=LONG).run([block])
    assert [str(body).count("cache_control") for body in api.requests] == [4, 4]
