"""The loop: chains, errors that the model can correct, stop reasons, history and parameters."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from toolturn import (
    Agent,
    Context,
    DefinitionError,
    Limits,
    RunIncomplete,
    Tool,
    Toolbox,
    ToolError,
    UsageError,
    check_history,
    tool,
)
from toolturn.loop.verdict import STOP_REASONS
from toolturn.testing import FakeAPI, call, raw_call, reply, thinking

MODEL = "claude-sonnet-5-6"
NOWHERE = {"base_url": "http://127.0.0.1:1", "api_key": "dummy"}  # For agents that must send nothing.
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def save(text: str, ctx: Context[list]) -> str:
    """Keep a note."""
    ctx.deps.append(text)
    return "Saved."


def results(api, turn=-1):
    return [block for block in api.requests[turn]["messages"][-1]["content"] if block["type"] == "tool_result"]


@pytest.mark.both_transports
async def test_a_chain_through_every_kind_of_tool(make_agent):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    double = Tool.from_definition({"name": "double", "input_schema": schema}, lambda input: 2 * input["n"])
    script = [[thinking("Add first."), "Adding.", call("add", a=1, b=2)], call("double", n=3), call("save", text="6")]
    with FakeAPI([*script, "Six."]) as api:
        run = await make_agent(api, tools=[add, double, tool(save)], system="Be brief.").run("Go", deps=(notes := []))
    assert (run.status, run.reason, run.output, notes, api.refused) == ("done", None, "Six.", ["6"], [])
    assert [(c.name, c.status, c.content) for c in run.calls] == [
        ("add", "ok", "3"),
        ("double", "ok", "6"),
        ("save", "ok", "Saved."),
    ]
    assert [request["messages"] for request in api.requests] == [run.messages[:n] for n in (1, 3, 5, 7)]
    assert all(request["system"][0]["text"] == "Be brief." and request["stream"] for request in api.requests)
    assert list(api.requests[0]["tools"][2]["input_schema"]["properties"]) == ["text"]
    assert json.loads(json.dumps(run.messages)) == run.messages


def told(what: str):
    raise ToolError(what)


def crash():
    raise KeyError("hunter2")


async def cancel_itself():
    raise asyncio.CancelledError("hunter2")


def leave():
    raise SystemExit("hunter2")


def exhausted():
    raise StopIteration("hunter2")


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (call("ad", a=1), ["'ad'", "add"]),
        (call("add", a="one"), ["a", "integer", "b"]),
        (call("add", a=1, b=2, carry=3), ["carry"]),
        (raw_call("add", "{a: 1}"), ["JSON"]),
        (raw_call("add", '{"a": 1, "b": 2'), ["JSON"]),
        (raw_call("add", "[1, 2]"), ["object"]),
        (call("told", what="No such order."), ["No such order."]),
        (call("told", what=" "), ["failed"]),
        (call("crash"), ["KeyError"]),
        (call("leave"), ["SystemExit"]),
        (call("exhausted"), ["unexpected"]),
        (call("cancel_itself"), ["stopped"]),
    ],
)
async def test_a_failed_call_is_an_error_result_and_the_run_goes_on(make_agent, step, said):
    with FakeAPI([[step, call("add", a=1, b=1)], "Done."]) as api:
        run = await make_agent(api, tools=[add, told, crash, leave, exhausted, cancel_itself]).run("Go")
    failed, fine = results(api)
    assert failed["is_error"] is True and all(words in failed["content"] for words in said)
    assert (fine["content"], fine.get("is_error"), run.output) == ("2", None, "Done.")
    assert "hunter2" not in str([api.requests, run.messages])


async def test_an_unexpected_exception_is_logged_with_its_traceback(make_agent, caplog):
    with FakeAPI([call("crash"), "Sorry."]) as api:
        await make_agent(api, tools=[crash]).run("Go")
    assert "KeyError: 'hunter2'" in caplog.text


async def test_a_tool_that_changes_its_input_does_not_change_the_history(make_agent):
    def drain(items: list, options: dict):
        items.clear()
        options["inner"].clear()

    raw = Tool.from_definition({"name": "raw", "input_schema": {"type": "object"}}, lambda input: drain(**input))
    input = {"items": [1, 2], "options": {"inner": [3]}}
    with FakeAPI([[call("drain", **input), call("raw", **input)], "Done."]) as api:
        run = await make_agent(api, tools=[drain, raw]).run("Go")
    for message in (api.requests[1]["messages"][1], run.messages[1]):
        assert [block["input"] for block in message["content"]] == [input, input]


@pytest.mark.parametrize(
    ("stop_reason", "status", "reason"),
    [
        ("end_turn", "done", None),
        ("stop_sequence", "done", None),
        ("max_tokens", "limit", "max_tokens"),
        ("model_context_window_exceeded", "limit", "model_context_window_exceeded"),
        ("refusal", "refused", "refusal"),
        ("brand_new", "failed", "unknown stop reason brand_new"),
    ],
)
async def test_stop_reasons_that_end_a_run(make_agent, stop_reason, status, reason):
    with FakeAPI([reply("Some text", stop_reason=stop_reason)]) as api:
        run = await make_agent(api).run("Go")
    assert (run.status, run.reason) == (status, reason)
    if status == "done":
        assert run.output == "Some text"
    else:
        with pytest.raises(RunIncomplete, match=status):
            _ = run.output


@pytest.mark.parametrize("stop_reason", [*sorted(STOP_REASONS.keys() - {"tool_use"}), "brand_new"])
async def test_only_tool_use_runs_a_call_and_every_other_ending_can_be_continued(make_agent, stop_reason):
    def model(body):
        calls = [call("save", text="a"), call("save", text="b")]
        return "Hello." if "Start again" in str(body["messages"][-1]) else reply(*calls, stop_reason=stop_reason)

    with FakeAPI(model) as api:
        agent = make_agent(api, tools=[save])
        run = await agent.run("Go", deps=(notes := []))
        assert run.status != "done" and len(api.requests) < 25
        assert (await agent.run("Start again", history=run, deps=notes)).output == "Hello."
    assert notes == api.refused == []


@pytest.mark.parametrize(
    "first",
    [
        [],
        "",
        " \n",
        thinking("Hm."),
        reply("One moment.", stop_reason="tool_use"),
        reply("{", stop_reason="schema_enforcement_failed"),
        reply("Half", stop_reason="server_timeout"),
    ],
    ids=repr,
)
async def test_a_useless_reply_is_asked_for_again_but_not_for_ever(make_agent, first):
    with FakeAPI([first, "Done.", first, first, first]) as api:
        assert (await make_agent(api).run("Go")).output == "Done."
        assert (await make_agent(api).run("Go")).status == "failed"
    assert api.refused == []


async def test_a_paused_server_tool_is_resent_with_no_user_message(make_agent):
    with FakeAPI([reply(SEARCHING, stop_reason="pause_turn"), [FOUND, "Cold."]]) as api:
        run = await make_agent(api, tools=[WEB_SEARCH, add]).run("Go")
    assert WEB_SEARCH.items() <= api.requests[0]["tools"][0].items()
    assert api.requests[1]["messages"][-1] == {"role": "assistant", "content": [SEARCHING]}
    assert (run.output, run.calls) == ("Cold.", [])


async def test_unknown_blocks_and_fields_are_echoed(make_agent):
    novel = [{"type": "hologram", "depth": [1, None]}, {"type": "text", "text": "Look.", "mood": "calm"}]
    with FakeAPI([[*novel, call("add", a=1, b=2)], "Done."]) as api:
        await make_agent(api, tools=[add]).run("Go")
    assert api.requests[1]["messages"][1]["content"][:2] == novel


async def test_an_id_that_a_later_turn_reuses_is_another_call(make_agent):
    with FakeAPI([*(raw_call("save", f'{{"text": "{n}"}}', id="call_0") for n in "112"), "Done."]) as api:
        run = await make_agent(api, tools=[save]).run("Go", deps=(notes := []))
    assert notes == ["1", "1", "2"] and len({c.id for c in run.calls}) == 3


async def test_a_model_that_never_ends_meets_the_turn_limit(make_agent):
    with FakeAPI(lambda body: call("add", a=1, b=2)) as api:
        run = await make_agent(api, tools=[add], limits=Limits(turns=3)).run("Go")
    assert (run.status, run.reason, len(api.requests), check_history(run.messages)) == ("limit", "turns", 3, [])


@pytest.mark.parametrize("form", [lambda run: run, lambda run: run.messages, lambda run: tuple(run.messages)])
async def test_history_is_continued_and_left_as_it_was(make_agent, form):
    with FakeAPI([[thinking("Add."), call("add", a=1, b=2)], "Three.", "Yes.", "No."]) as api:
        agent = make_agent(api, tools=[add])
        first = await agent.run("Go")
        before = json.dumps(first.messages)
        for prompt in ("Sure?", "Four?"):
            run = await agent.run(prompt, history=form(first))
            assert api.requests[-1]["messages"] == [*json.loads(before), {"role": "user", "content": prompt}]
            assert (run.calls, run.usage.requests) == ([], 1)
    assert json.dumps(first.messages) == before and api.refused == []


async def test_history_may_hold_the_sdks_objects_and_an_unanswered_call(make_agent):
    from anthropic.types import TextBlock, ToolUseBlock

    blocks = [TextBlock(type="text", text="Hm."), ToolUseBlock(type="tool_use", id="a", name="save", input={})]
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": blocks}]
    with FakeAPI(["Fine."]) as api:
        await make_agent(api, tools=[save]).run("Go on", history=history, deps=(notes := []))
    assert results(api)[0]["is_error"] and notes == []


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        ("Blåbær 🫐\x00", "Blåbær 🫐\x00"),
        ("half \ud83e", "half \ufffd"),
        ({"type": "text", "text": "Hi"}, [{"type": "text", "text": "Hi"}]),
        (["Hi", "", {"type": "text", "text": "you"}], [{"type": "text", "text": t} for t in ("Hi", "you")]),
    ],
    ids=ascii,
)
async def test_prompts(make_agent, prompt, sent):
    with FakeAPI(["Hello."]) as api:
        await make_agent(api).run(prompt)
    assert api.requests[0]["messages"] == [{"role": "user", "content": sent}]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        *(({"prompt": empty}, "empty") for empty in ("", " \n", [], [""])),
        *(({"prompt": wrong}, "text") for wrong in (None, 7, b"Hi", object(), [7])),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "history="),
        *(({"prompt": "Hi", "history": wrong}, "history") for wrong in ("Earlier", 7, {"role": "user"})),
        ({"prompt": "Hi", "run_id": ""}, "run_id"),
    ],
)
async def test_a_wrong_argument_is_refused_before_any_request(make_agent, arguments, remedy):
    with FakeAPI([]) as api, pytest.raises(UsageError, match=remedy):
        await make_agent(api).run(**arguments)


@pytest.mark.both_transports
async def test_parameters_pass_through_under_their_api_names(make_agent):
    body = {"thinking": {"type": "adaptive"}, "stop_sequences": ["END"], "metadata": {"user_id": "u"}, "max_tokens": 99}
    extras = {"betas": ["a", "b"], "extra_body": {"newer": 1}, "extra_headers": {"X-Team": "blue"}}
    with FakeAPI(["One.", "Two."]) as api:
        await make_agent(api, **body, **extras).run("Go")
        await make_agent(api, cache=False, system="", thinking=None).run("Go")
    assert (body | {"newer": 1}).items() <= api.requests[0].items()
    headers = {"anthropic-beta": "a,b", "x-team": "blue", "anthropic-version": "2026-10-21"}
    assert headers.items() <= api.headers[0].items()
    assert api.requests[1].keys() == {"model", "max_tokens", "messages", "stream"}
    assert api.requests[1]["max_tokens"] == 16_384


@pytest.mark.parametrize(
    ("settings", "kind", "remedy"),
    [
        ({"max_token": 5}, TypeError, "max_tokens"),
        ({"flux": 5}, TypeError, "extra_body"),
        ({"max_tokens": 0}, DefinitionError, "max_tokens"),
        ({"model": ""}, DefinitionError, "model"),
        ({"tools": add}, DefinitionError, "list"),
        ({"tools": [add, add]}, DefinitionError, "add"),
        ({"tools": [WEB_SEARCH, WEB_SEARCH]}, DefinitionError, "unique"),
        ({"tools": [{"name": "add", "input_schema": {"type": "object"}}]}, DefinitionError, "from_definition"),
        ({"system": 7}, DefinitionError, "system"),
        ({"system": add}, DefinitionError, "system"),
        ({"limits": {"turns": 3}}, DefinitionError, "Limits"),
        ({"thinking": True}, DefinitionError, "thinking"),
        ({"thinking": "adaptive"}, DefinitionError, "thinking"),
        ({"cache_control": True}, DefinitionError, "cache_control"),
        ({"extra_body": {"stream": False}}, DefinitionError, "stream"),
        ({"extra_headers": {"x-a": "b\r\nx-c: d"}}, DefinitionError, "x-a"),
    ],
)
def test_a_wrong_setting_is_refused_at_construction(settings, kind, remedy):
    with pytest.raises(kind, match=remedy):
        Agent(**{"model": MODEL} | NOWHERE | settings)


async def test_an_agent_does_not_change(make_agent):
    tools, system, stops = [add], [{"type": "text", "text": "Be brief."}], ["END"]
    with FakeAPI(["Fine."]) as api:
        agent = make_agent(api, tools=tools, system=system, stop_sequences=stops)
        tools.clear(), system[0].clear(), stops.clear()
        await agent.run("Go")
    sent = api.requests[0]
    assert (sent["tools"][0]["name"], sent["system"][0]["text"], sent["stop_sequences"]) == (
        "add",
        "Be brief.",
        ["END"],
    )
    with pytest.raises(AttributeError):
        agent.model = "other"


async def test_one_agent_serves_tasks_threads_and_sync_calls_inside_a_loop(make_agent):
    def model(body):
        last = body["messages"][-1]["content"]
        return call("add", a=int(last), b=100) if isinstance(last, str) else last[0]["content"]

    with FakeAPI(model) as api, ThreadPoolExecutor(8) as pool:
        agent, prompts = make_agent(api, tools=[add]), [str(n) for n in range(16)]
        runs = [
            *await asyncio.gather(*map(agent.run, prompts)),
            *pool.map(agent.run_sync, prompts),
            agent.run_sync("0"),
        ]
    assert [int(run.output) - 100 for run in runs] == [*range(16), *range(16), 0]
    assert len({run.id for run in runs}) == 33


async def test_usage_and_cost_add_up_and_no_file_is_written(make_agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usage = {"input_tokens": 1000, "output_tokens": 100}
    with FakeAPI([reply(call("add", a=1, b=2), usage=usage), reply("3", usage=usage), "Hi."]) as api:
        run = await make_agent(api, "claude-sonnet-4-5", tools=[add]).run("Go")
        assert (await make_agent(api, "some-local-model").run("Go")).cost is None
    assert (run.usage.input_tokens, run.usage.output_tokens, run.cost) == (2000, 200, Decimal("0.009"))
    assert list(tmp_path.iterdir()) == []


def test_the_sdks_tools_and_a_dict_of_limits_are_refused_with_the_remedy():
    from anthropic import beta_tool

    def ping() -> str:
        return "pong"

    with pytest.raises(DefinitionError, match="plain function"):
        Toolbox([beta_tool(ping)])
    with pytest.raises(DefinitionError, match="must be a Limits"):
        Toolbox([ping], limits={"parallel": 1})
