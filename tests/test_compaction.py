import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading

import anthropic
import pytest
from pydantic import BaseModel

from toolturn import APIError, Context, Journal, Limits, check_history, tool
from toolturn.testing import FakeAPI, call, error, raw_call, reply, thinking

NEW, OLD = "claude-sonnet-5-6", "claude-sonnet-4-5"  # With the API's compaction, and without.
BETA = "compact-2026-09-04"
LONG = Limits(turns=2000)


async def read(page: int, size: int = 800, letter: str = "x"):
    return f"page {page} " + letter * size


def wants_summary(body):
    return "your summary" in str(body["messages"][-1])


def model(steps, summary="Pages were read."):
    """Takes these steps, and writes a summary whenever it is asked for one."""
    steps = iter(steps)
    return lambda body: summary if wants_summary(body) else next(steps)


def pages(count):
    return [[thinking(f"Page {page}."), call("read", page=page)] for page in range(count)]


def summaries(api):
    return {"api" if "compaction" in b else "text" for b in api.requests if "compaction" in b or wants_summary(b)}


def unexpected(api):
    return [refusal for refusal in api.refused if "prompt is too long" not in refusal]


@pytest.mark.every_transport
async def test_a_run_compacts_and_goes_on(make_agent):
    with FakeAPI(model([*pages(30), "Read."]), context_window=2000) as api:
        async with make_agent(api, tools=[read], system="Be brief.").stream("Read the book.") as stream:
            events = [event async for event in stream]
    run = stream.run
    assert (run.output, len(run.calls), len(api.refused), unexpected(api)) == ("Read.", 30, 1, [])
    assert summaries(api) == {"text" if "bedrock" in make_agent.kind else "api"}
    assert "Read the book." in str(run.messages[0]) and check_history(run.messages) == []
    assert "".join(event.text for event in events if event.type == "text") == "Read."
    assert any(event.type == "notice" and "summarised" in event.text for event in events)
    assert run.usage.requests == len(api.requests) - 1


async def test_a_known_window_is_never_overrun_and_kept_thinking_stays(make_agent):
    full = reply(thinking("Last."), call("read", page=9), usage={"input_tokens": 850_000})
    with FakeAPI([*pages(3), full, "Read."]) as api:
        run = await make_agent(api, tools=[read]).run("Read the book.")
    block, kept = run.messages[0]["content"], run.messages[1]["content"]
    assert (block[0]["type"], kept[0]["thinking"], len(run.messages), api.refused) == ("compaction", "Last.", 4, [])
    assert [BETA in headers.get("anthropic-beta", "") for headers in api.headers] == [False] * 4 + [True] * 2


async def test_parameters_that_shape_an_answer_stay_out_of_the_summary_request(make_agent):
    class Book(BaseModel):
        pages: int

    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    with FakeAPI([*pages(12), '{"pages": 12}'], context_window=2000) as api:
        agent = make_agent(api, tools=[read], output=Book, stop_sequences=["END"], context_management=edits)
        run = await agent.run("Read.")
    assert (run.output.pages, summaries(api), unexpected(api)) == (12, {"api"}, [])


async def test_compaction_that_is_refused_gives_way_to_a_summary(make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.testing.compaction.COMPACTION", "another")
    with FakeAPI(model([*pages(30), "Read."]), context_window=2000) as api:
        run = await make_agent(api, tools=[read]).run("Read.")
    assert (run.output, summaries(api), len(unexpected(api))) == ("Read.", {"api", "text"}, 1)


async def test_calls_in_place_of_a_summary_never_run_and_the_run_can_be_resumed(make_agent):
    steps = iter([*pages(12), "Read."])
    with FakeAPI(model(steps, summary=call("read", page=99)), context_window=2000) as api:
        run = await make_agent(api, OLD, tools=[read]).run("Read.")
    assert (run.status, run.reason) == ("limit", "model_context_window_exceeded")
    assert api.requests[-1]["tool_choice"] == {"type": "none"}
    with FakeAPI(model(steps), context_window=2000) as api:
        run = await make_agent(api, OLD, tools=[read]).resume(run)
    assert [each.input["page"] for each in run.calls] == list(range(12))


@pytest.mark.parametrize("name", [NEW, OLD, "local"])
@pytest.mark.parametrize("letter", ["x", "語", '"'])
async def test_one_result_that_is_too_long_is_shortened(make_agent, name, letter):
    steps = [*pages(4), call("read", page=4, size=40_000, letter=letter), "Read."]
    with FakeAPI(model(steps, summary="Pages. " * 400), context_window=4000) as api:
        run = await make_agent(api, name, tools=[read]).run("Read.")
    assert (run.output, unexpected(api)) == ("Read.", [])
    assert "page 4 " in str(run.messages[-2]) and len(run.calls[-1].result) > 40_000


async def test_a_prompt_that_cannot_fit_is_an_error(make_agent):
    with FakeAPI([], context_window=1000) as api, pytest.raises(APIError, match="prompt is too long"):
        await make_agent(api).run("word " * 2000)
    assert len(api.requests) == 1


@pytest.mark.parametrize("name", [NEW, OLD])
async def test_a_history_of_many_windows_is_summarised_in_parts(make_agent, name):
    history = [{"role": role, "content": "word " * 100} for role in ("user", "assistant") * 100]
    with FakeAPI(model(["Yes.", "No."]), context_window=2000) as api:
        agent = make_agent(api, name)
        run = await agent.run("Remember?", history=history)
        assert (run.output, len(api.refused)) == ("Yes.", 1)
        assert str(run.messages).count("Remember?") == 1
        assert (await agent.run("Sure?", history=run)).output == "No."
    assert unexpected(api) == []


async def test_a_summary_counts_towards_the_limits(make_agent):
    full = reply(call("read", page=9), usage={"input_tokens": 850_000})
    with FakeAPI([*pages(3), full]) as api:
        run = await make_agent(api, tools=[read], limits=Limits(tokens=900_000)).run("Read.")
    assert (run.status, run.reason, summaries(api)) == ("limit", "tokens", set())


async def test_a_background_call_outlives_the_summary_of_its_start(make_agent):
    go = threading.Event()

    @tool(background=True)
    def build():
        return go.wait(5) and "built"

    steps = [call("build"), *pages(20), lambda body: go.set() or call("wait"), *pages(12), "Built."]
    with FakeAPI(model(steps), context_window=2000) as api:
        run = await make_agent(api, tools=[read, build]).run("Go.")
    assert (run.output, unexpected(api)) == ("Built.", [])
    assert any("(completed)" in str(b["messages"]) and "'built'" in str(b["messages"]) for b in api.requests)


@pytest.mark.parametrize("seed", range(12))
async def test_any_mix_of_features_stays_sendable_through_summaries(make_agent, quick_retries, seed):
    dice, turns = random.Random(seed), itertools.count()

    async def build(ctx: Context):
        ctx.progress("Half.")
        await asyncio.sleep(dice.random() / 50)
        return "y" * dice.choice([5, 900, 900, 20_000])

    async def change(ctx: Context):
        ctx.add_tools(tool(build, name="extra", background=True))

    def turn(body):
        blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
        unresolved = {b["id"] for b in blocks if b["type"] == "server_tool_use"} - {
            b.get("tool_use_id") for b in blocks
        }
        found = [{"type": "web_search_tool_result", "tool_use_id": id, "content": []} for id in unresolved]
        if (number := next(turns)) > 25:
            return [*found, "Done."]
        search = [{"type": "server_tool_use", "id": f"s{number}", "name": "web_search", "input": {}}] * (number % 2)
        extra = "extra" if "tool_addition" in str(blocks) else "build"
        calls = dice.choices([call("read", page=0), *map(call, ("build", extra, "change", "wait"))], k=2)
        return error(529) if number % 7 == 3 else [*found, thinking("Hm."), *search, *calls]

    tools = [read, tool(build, background=True), change, {"type": "web_search_20250305", "name": "web_search"}]
    with FakeAPI(model(itertools.repeat(turn)), context_window=2500) as api:
        run = await make_agent(api, tools=tools, limits=LONG).run("Go.")
    assert (run.output, unexpected(api)) == ("Done.", [])


@pytest.mark.parametrize("at", range(4, 8))
async def test_changes_to_the_tools_outlive_a_summary(make_agent, at):
    def swap(ctx: Context):
        ctx.add_tools(tool(read, name="skim"))
        ctx.remove_tools("swap")

    steps = [*pages(at), call("swap"), *pages(15), call("skim", page=0), "Read."]
    with FakeAPI(model(steps), context_window=2000) as api:
        run = await make_agent(api, tools=[read, swap]).run("Read.")
    assert (run.calls[-1].status, unexpected(api)) == ("ok", [])
    assert all(kind in str(api.requests[-1]) for kind in ("tool_addition", "tool_removal"))


async def test_no_cut_falls_inside_a_server_call(make_agent):
    def search(n):
        yield reply({"type": "server_tool_use", "id": f"s{n}", "name": "web_search", "input": {}}, call("read", page=n))
        yield [{"type": "web_search_tool_result", "tool_use_id": f"s{n}", "content": []}, call("read", page=n)]

    with FakeAPI([*itertools.chain(*map(search, range(12))), "Read."], context_window=2000) as api:
        run = await make_agent(api, tools=[read, {"type": "web_search_20250305", "name": "web_search"}]).run("Go.")
    assert (run.output, unexpected(api)) == ("Read.", [])


VICTIM = """
import os, sys, toolturn
url, path, model = sys.argv[1:]

@toolturn.tool(read_only=True)
async def read(page: int):
    if page == 500:
        os.kill(os.getpid(), 9)
    return f"page {page} " + "x" * 800

limits = toolturn.Limits(turns=2000)
toolturn.Agent(model, tools=[read], journal=path, base_url=url, limits=limits).run_sync("Read.", run_id="r")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
async def test_a_thousand_turns_finish_through_a_kill(make_agent, path):
    def reader(body):
        last = body["messages"][-1]["content"]
        page = 0 if isinstance(last, str) else int(last[0]["content"].split()[1]) + 1
        return [thinking("On."), call("read", page=page)] if page < 1000 else "Read."

    with FakeAPI(reader, context_window=1500) as api:
        killed = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", VICTIM, api.url, path, NEW])
        assert killed.returncode == -signal.SIGKILL
        run = await make_agent(api, tools=[tool(read, read_only=True)], journal=path, limits=LONG).resume("r")
    assert (run.output, len(api.refused), unexpected(api)) == ("Read.", 1, [])
    stored = Journal(path).load("r")
    assert [int(each.result.split()[1]) for each in stored.calls] == list(range(1000))
    assert stored.messages == run.messages and len(json.dumps(run.messages)) < 20_000


HELLO = [{"role": "user", "content": "Hello"}]


def create(api, messages, **params):
    with anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        params = {"model": NEW, "max_tokens": 4096, "betas": [BETA]} | params
        return client.beta.messages.create(messages=messages, **params)


def test_the_fake_compacts_for_the_sdk_and_checks_what_comes_back():
    with FakeAPI([[thinking("Hm."), "Hi."], "Yes."]) as api:
        kept = [{"role": "assistant", "content": create(api, HELLO).content}, *HELLO]
        summary = create(api, HELLO, compaction={"type": "summarize"})
        assert (summary.stop_reason, summary.usage.iterations[0].type) == ("compaction", "compaction")
        block = summary.content[0].model_dump(exclude_none=True)
        first, changed = ({"role": "assistant", "content": [each]} for each in (block, block | {"content": "Other."}))
        assert create(api, [first, *kept]).content[0].text == "Yes."
        for messages, params, refusal in [
            ([first, *HELLO], {"betas": []}, "needs the beta"),
            ([*HELLO, first, *HELLO], {}, "compaction_block_misplaced"),
            ([changed, *HELLO], {}, "compaction_content_mismatch"),
            ([first, *HELLO, *kept], {}, "different conversation"),
            ([first, *kept], {"system": "New."}, "different conversation"),
            ([first, *HELLO], {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compaction edit"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=refusal):
                create(api, messages, **params)


def test_the_fake_refuses_compaction_where_the_api_does():
    used = {"type": "tool_use", "id": "a", "name": "build", "input": {}}
    running = {"type": "tool_result", "tool_use_id": "a", "content": "On it.", "status": "running"}
    started = [*HELLO, {"role": "assistant", "content": [used]}, {"role": "user", "content": [running]}]
    paused = [*HELLO, {"role": "assistant", "content": [used | {"type": "server_tool_use", "name": "web_search"}]}]
    tools = [{"name": "build", "input_schema": {"type": "object"}}, {"type": "wait_20261101", "name": "wait"}]
    with FakeAPI([]) as api:
        for messages, params, refusal in [
            (HELLO, {"betas": []}, "needs the beta"),
            (HELLO, {"model": "claude-haiku-4-5"}, "not supported"),
            (HELLO, {"stop_sequences": ["END"]}, "stop_sequences"),
            (HELLO, {"context_management": {"edits": []}}, "context_management"),
            (HELLO, {"model": "claude-opus-5", "tools": tools, "tool_choice": {"type": "any"}}, "forced"),
            (started, {"tools": tools}, "running"),
            (started[:2], {"tools": tools}, "without `tool_result`"),
            (paused, {}, "compaction_incomplete_turn"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=refusal):
                create(api, messages, compaction={"type": "summarize"}, **params)


async def test_the_summed_usage_of_a_server_tools_passes_is_not_taken_for_the_size_of_the_context(make_agent):
    def save() -> str:
        return "saved"

    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    usage = {"input_tokens": 20_000, "cache_read_input_tokens": 170_000, "output_tokens": 500}
    steps = iter([call("save"), reply(search, found, call("save"), usage=usage)])
    with FakeAPI(lambda body: next(steps, "Done.")) as api:
        tools = [save, {"type": "web_search_20250305", "name": "web_search"}]
        run = await make_agent(api, "claude-haiku-4-5", tools=tools).run("Go")
    assert (len(api.requests), len(run.messages)) == (3, 6)


async def test_a_history_with_a_summary_from_the_compaction_edit_gets_its_beta(make_agent):
    summary = [{"type": "compaction", "content": "Pages were read."}, {"type": "text", "text": "So far so good."}]
    with FakeAPI(["Yes."]) as api:
        await make_agent(api).run(
            "Sure?", history=[{"role": "user", "content": "Go"}, {"role": "assistant", "content": summary}]
        )
    assert api.headers[0]["anthropic-beta"] == "compact-2026-01-12"


@pytest.mark.parametrize("before", range(5, 9))
async def test_a_late_result_is_not_taken_for_that_of_a_later_call_with_its_id(make_agent, before):
    go = threading.Event()
    build = tool(lambda: go.wait(5) and "built", name="build", background=True)
    reuse = raw_call("read", '{"page": 0, "size": 2500}', "call_0")
    steps = [raw_call("build", "", "call_0"), *pages(before), lambda body: go.set() or call("wait"), reuse, "Built."]
    with FakeAPI(model(steps), context_window=2000) as api:
        run = await make_agent(api, tools=[read, build]).run("Go.")
    assert (run.output, unexpected(api)) == ("Built.", [])


async def test_a_prompt_that_was_too_long_does_not_end_the_conversation(make_agent):
    with FakeAPI(model(["Here."]), context_window=2000) as api:
        with pytest.raises(APIError, match="too long") as failure:
            await make_agent(api).run("word " * 5000)
        run = await make_agent(api).run("Are you there?", history=failure.value.run)
    assert (run.output, unexpected(api)) == ("Here.", [])
    assert "Are you there?" in str(api.requests[-1])


async def test_a_page_that_fills_the_window_does_not_end_the_conversation(make_agent):
    fetch = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}
    page = {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": {"text": "word " * 2000}}
    with FakeAPI(model([[fetch, page, "It is long."], "Here."]), context_window=2000) as api:
        first = await make_agent(api).run("Fetch it.")
        run = await make_agent(api).run("Are you there?", history=first)
    assert (run.output, unexpected(api)) == ("Here.", [])
    assert "It is long." in str(api.requests[-1])


@pytest.mark.parametrize("name", [NEW, OLD])
async def test_an_output_type_that_is_asked_for_in_words_outlives_a_summary(make_agent, name):
    with FakeAPI(model([*pages(12), '{"pages": 12}']), context_window=2000) as api:
        run = await make_agent(api, name, tools=[read], output=dict[str, int]).run("Go.")
    assert summaries(api) and run.output == {"pages": 12}
    assert str(api.requests[-1]).count("Its JSON Schema") == 1


async def test_a_signed_summary_becomes_text_for_a_model_without_compaction(make_agent):
    with FakeAPI(model([*pages(12), "Read.", "Yes."]), context_window=2500) as api:
        first = await make_agent(api, tools=[read]).run("Go.")
        run = await make_agent(api, OLD, tools=[read]).run("All?", history=first)
    assert first.messages[0]["content"][0]["content"] in api.requests[-1]["messages"][0]["content"][0]["text"]
    assert (run.output, unexpected(api), api.headers[-1].get("anthropic-beta")) == ("Yes.", [], None)


async def test_the_runs_own_prompt_is_never_cut_though_it_lost_a_marker(make_agent):
    marked = {"type": "text", "cache_control": {"type": "ephemeral"}}
    prompt = [marked | {"text": text} for text in ("word " * 5000, "b", "c", "d")]
    with FakeAPI(model([]), context_window=2000) as api, pytest.raises(APIError, match="too long"):
        await make_agent(api, system=[marked | {"text": "Read."}]).run(prompt)


@pytest.mark.parametrize("found", [False, True])
async def test_the_runs_own_prompt_is_never_cut_though_part_of_it_is_said_again(make_agent, found):
    long = {"type": "text", "text": "word " * 5000}
    result = {"type": "search_result", "source": "Be brief.", "title": "Words", "content": [long]}
    with FakeAPI(model([]), context_window=2000) as api, pytest.raises(APIError, match="too long"):
        async with make_agent(api).stream([result] if found else ["Be brief.", long]) as stream:
            stream.say("Be brief.")
            async for _ in stream:
                pass
