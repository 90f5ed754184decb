"""The test kit: the pytest fixture, invented calls, replayed runs and `toolturn fake`."""

import asyncio
import contextlib
import datetime
import json
import socket
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from typing import Annotated, Literal

import pytest
from conftest import sdk_client
from pydantic import BaseModel, Field
from test_cli import cli  # noqa: F401

from toolturn import (
    Agent,
    Answer,
    APIError,
    Approve,
    Context,
    DefinitionError,
    Deny,
    Journal,
    Limits,
    Retry,
    Tool,
    ToolError,
    UsageError,
    read_result,
    tool,
)
from toolturn.testing import (
    Divergence,
    FakeAPI,
    broken,
    call,
    error,
    invent,
    raw_call,
    replay,
    replay_sync,
    reply,
    thinking,
)

MODEL = "claude-sonnet-5-6"


class Shop:
    def __init__(self, state="sent"):
        self.state, self.ran = state, []


@tool(read_only=True)
def look(order: str, ctx: Context[Shop]) -> str:
    """Look an order up."""
    ctx.deps.ran.append("look")
    if order == "crash":
        raise KeyError(order)
    if order == "lost":
        raise ToolError("No such order.")
    return f"{order} is {ctx.deps.state}"


@tool
def email(text: str, ctx: Context[Shop]) -> str:
    """Write to the customer."""
    ctx.deps.ran.append("email")
    if text == "fail":
        raise ToolError("The mailbox is full.")
    return f"Sent as {uuid.uuid4()}."


@tool(approval=True)
def refund(cents: int, ctx: Context[Shop]) -> str:
    """Pay back."""
    ctx.deps.ran.append("refund")
    return f"Refund {uuid.uuid4()} of {cents}."


@tool(timeout=0.01)
async def hang(ctx: Context[Shop]) -> str:
    """Never ends."""
    ctx.deps.ran.append("hang")
    await asyncio.sleep(60)


@tool(background=True)
async def build(ctx: Context[Shop]) -> str:
    """Takes a while."""
    ctx.deps.ran.append("build")
    ctx.progress("half")
    await asyncio.sleep(0.05)
    return "Built."


TOOLS = [look, email, refund]
LOOK, EMAIL, REFUND = call("look", order="A1"), call("email", text="Hi"), call("refund", cents=5)
SEARCH = {"type": "server_tool_use", "name": "web_search", "input": {"query": "A1"}}


def agent_for(api, **settings):
    return Agent(MODEL, **{"tools": TOOLS, "system": "Be brief.", "base_url": api.url, "api_key": "dummy"} | settings)


async def record(script, *decisions, window=None, **settings):
    """The agent, whose fake is closed by then, and its run."""
    with FakeAPI(script, context_window=window) as api:
        agent = agent_for(api, **settings)
        try:
            run = await agent.run("Help.", deps=Shop())
        except APIError as failure:
            run = failure.run
        for decision in decisions:
            run = await agent.resume(run, decisions=decision and {run.pending[0].id: decision}, deps=Shop())
    return agent, run


async def divergence(agent, run, deps=None, **options):
    with pytest.raises(Divergence) as raised:
        await replay(agent, run, deps=deps or Shop(), **options)
    return raised.value.request, raised.value.place, raised.value.recorded, raised.value.current


def stop_email(call):
    return Deny("Not today.") if call.name == "email" else None


RUNS = {
    "thinking": ([[thinking("Hm."), "Wait.", LOOK, EMAIL], [thinking(), LOOK], "Done."], [], {}),
    "approved": ([[REFUND, LOOK], "Done."], [Approve()], {}),
    "edited": ([REFUND, "Done."], [Approve({"cents": 4})], {}),
    "denied and answered": ([REFUND, REFUND, "Done."], [Deny("No."), Answer("Paid in cash.")], {}),
    "approver": ([REFUND, "Done."], [], {"approver": lambda call: True}),
    "still waiting": ([[LOOK, REFUND]], [], {}),
    "retries": ([error(529), LOOK, broken("It", EMAIL, how="drop"), broken("It"), "Done."], [], {}),
    "failed": ([EMAIL, error(401)], [], {}),
    "failed and resumed": ([EMAIL, error(401), "Done."], [None], {}),
    "tool errors": ([[call("look", order="crash"), call("email", text="fail")], "Done."], [], {}),
    "the same error": ([[call("look", order="lost"), call("email", text="fail")]] * 4 + ["Done."], [], {}),
    "bad calls": ([[call("look"), call("nothing"), raw_call("email", "{oops")], [], "Done."], [], {}),
    "cut off": ([reply(raw_call("email", '{"te'), stop_reason="max_tokens"), EMAIL, "Done."], [], {}),
    "refused": ([LOOK, reply(EMAIL, stop_reason="refusal")], [], {}),
    "paused": ([reply("One", stop_reason="pause_turn"), "Two."], [], {}),
    "forced": (["No.", LOOK, "Done."], [], {"tool_choice": look}),
    "limit": ([LOOK, EMAIL], [], {"limits": Limits(turns=2)}),
    "timeout": ([call("hang"), call("hang"), "Done."], [], {"tools": [look, hang]}),
    "background": ([call("build"), LOOK, call("wait"), "Done."], [], {"tools": [look, build]}),
    "hooks": ([[LOOK, EMAIL], "Done."], [], {"before_call": stop_email, "after_call": lambda _, value: value + "!"}),
    "rewritten": ([EMAIL, "Done."], [], {"before_call": lambda call: {"text": call.input["text"] + "!"}}),
    "typed": (["Three.", '{"value": 3}'], [], {"output": int}),
}


@pytest.mark.parametrize("name", RUNS)
async def test_a_run_replays_from_its_export_with_no_server_and_no_effect(name, path, tmp_path, quick_retries):
    script, decisions, settings = RUNS[name]
    agent, run = await record(script, *decisions, journal=path, **settings)
    file = tmp_path / "run.json"
    file.write_text(json.dumps(Journal(path).export(run.id)), encoding="utf-8")
    again = await replay(agent, file, deps=(shop := Shop()))
    assert (again.status, again.messages, again.usage) == (run.status, run.messages, run.usage)
    assert [(c.status, c.input) for c in again.calls] == [(c.status, c.input) for c in run.calls]
    assert shop.ran == [c.name for c in run.calls if c.name == "look" and c.status in ("ok", "error")]
    assert len(Journal(path).list()) == 1


async def test_history_and_paged_results_replay(path):
    order = "x" * 5000
    page = call("read_result", call_id="toolu_00000001", offset=900)
    with FakeAPI([[thinking(), call("look", order=order)], "Long.", page, LOOK, "Done."]) as api:
        agent = agent_for(api, tools=[look, read_result], journal=path, limits=Limits(result_chars=1000))
        first = await agent.run("Help.", deps=Shop())
        run = await agent.run("More.", history=first, deps=Shop())
    assert run.calls[0].status == "ok"
    export = Journal(path).export(run.id)
    assert (await replay(agent, export, deps=Shop())).messages == run.messages
    assert (await divergence(agent, export, Shop("lost")))[:2] == (3, "messages.8.content.0.content")


async def test_a_compacted_run_replays():
    agent, run = await record([call("look", order=f"{n} " * 400) for n in range(9)] + ["Done."], window=3000)
    assert run.messages[0]["content"][0]["type"] == "compaction"
    assert (await replay(agent, run, deps=Shop())).messages == run.messages


async def test_a_steered_and_cancelled_run_replays():
    with FakeAPI([LOOK, [call("hang"), REFUND]]) as api:
        agent = agent_for(api, tools=[look, refund])
        async with agent.stream("Help.", deps=(shop := Shop())) as stream:
            stream.say("Hurry.")
            stream.add_tools(hang.with_options(timeout=60))
            while "hang" not in shop.ran:
                await asyncio.sleep(0.005)
    assert stream.run.status == "cancelled"
    again = await replay(agent, stream.run, deps=(shop := Shop()))
    assert (again.messages, shop.ran) == (stream.run.messages, ["look"])


async def test_a_recording_may_end_at_any_fact(path):
    agent, run = await record([[LOOK, EMAIL, REFUND], "Done."], Approve(), journal=path)
    facts, shop = Journal(path).export(run.id)["facts"], Shop()
    statuses = {(await replay(agent, {"facts": facts[: n + 1]}, deps=shop)).status for n in range(len(facts))}
    assert (statuses, set(shop.ran)) == ({"running", "waiting", "done"}, {"look"})


CRASHING = """
import os, sys
from toolturn import Agent

def pay() -> str:
    os._exit(9)

Agent("claude-sonnet-5-6", tools=[pay], base_url=sys.argv[1], journal=sys.argv[2]).run_sync("Pay.", run_id="a")
"""


@pytest.mark.parametrize("decision", [Retry(1), Deny("Leave it.")])
def test_a_run_that_crashed_and_was_resumed_replays(path, decision):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "Paid."

    with FakeAPI([call("pay"), call("pay"), "Done."]) as api:
        assert subprocess.run([sys.executable, "-c", CRASHING, api.url, path]).returncode == 9
        agent = agent_for(api, tools=[pay], system=None, journal=path)
        run = agent.resume_sync("a", decisions={agent.resume_sync("a").pending[0].id: decision})
    paid.clear()
    assert (replay_sync(agent, Journal(path).load("a")).messages, paid) == (run.messages, [])


async def test_an_agent_used_as_a_tool_is_replayed_too():
    with FakeAPI([call("clerk", prompt="Refund."), [LOOK, REFUND], "Paid.", "Done."]) as api:
        clerk = agent_for(api).as_tool("clerk", "Handles orders.").with_options(read_only=True)
        agent = agent_for(api, tools=[clerk], approver=lambda call: True)
        run = await agent.run("Help.", deps=Shop())
    again = await replay(agent, run, deps=(shop := Shop()))
    assert (again.usage, shop.ran) == (run.usage, ["look"])
    expected = (2, "clerk.messages.2.content.0.content", "A1 is sent", "A1 is lost")
    assert await divergence(agent, run, Shop("lost")) == expected


async def test_a_changed_result_is_reported_with_its_request_place_and_values():
    agent, run = await record([EMAIL, ["Wait.", EMAIL, LOOK], LOOK, "Done."])
    with pytest.raises(AssertionError) as raised:
        replay_sync(agent, run, deps=(shop := Shop("lost")))
    assert str(raised.value).splitlines() == [
        "Request 3 differs from the recording at messages.4.content.1.content",
        '  recorded: "A1 is sent"',
        '  current:  "A1 is lost"',
        "That is the result of 'look' with {'order': 'A1'}. If the change is meant, record the run again.",
    ]
    assert shop.ran == ["look"]


async def test_long_values_are_shown_where_they_differ_and_as_text():
    agent, run = await record(["Done."], system="x" * 9000 + "old" + "y" * 9000)
    with pytest.raises(Divergence) as raised:
        await replay(agent.with_options(system="x" * 9000 + "new\x1b\x9b" + "y" * 9000), run)
    assert "xoldy" in str(raised.value) and r"xnew\u001b\x9by" in str(raised.value) and len(str(raised.value)) < 1000


CHANGES = {
    "model": ({"model": "claude-opus-5-6"}, 1),
    "system": ({"system": "Be kind."}, 1),
    "tool_choice": ({"tool_choice": "any"}, 1),
    "tools.look.description": ({"tools": [look.with_options(description="Find."), email, refund]}, 1),
    "tools.email": ({"tools": [look, refund]}, 1),
    "tools.(order)": ({"tools": [email, look, refund]}, 1),
    "calls.refund.approval": ({"tools": [look, email, refund.with_options(approval=False)]}, 3),
    "calls.email.approval": ({"tools": [look, email.with_options(approval=True), refund]}, 2),
    "calls.email.input.text": ({"before_call": lambda c: {"text": "Bye"} if c.name == "email" else None}, 2),
    "messages.2.content.1.content": ({"before_call": stop_email}, 2),
    "messages.2.content.0.content": ({"after_call": lambda call, value: "Hidden."}, 2),
    "limits.turns": ({"limits": Limits(turns=1)}, 2),
    "output": ({"output": int}, 3),
}


@pytest.mark.parametrize("place", CHANGES)
async def test_each_change_to_the_agent_is_found_and_can_be_ignored(place):
    agent, run = await record([[LOOK, EMAIL], REFUND, "Done."], approver=lambda call: True)
    changed, shop = agent.with_options(**CHANGES[place][0]), Shop()
    assert (await divergence(changed, run, shop))[:2] == (CHANGES[place][1], place)
    assert (await replay(changed, run, deps=shop, ignore=place.split(".")[0])).status == "done"
    assert set(shop.ran) == {"look"}


async def test_a_call_that_was_stopped_before_never_runs_even_if_its_guard_is_gone():
    agent, run = await record([EMAIL, "Done."], before_call=stop_email)
    found = await divergence(agent.with_options(before_call=None), run, shop := Shop(), live=[email])
    assert (found[3], shop.ran) == ("(The call would now run.)", [])


async def test_results_that_were_never_sent_are_compared():
    agent, run = await record([[LOOK, REFUND]])
    assert await divergence(agent, run, Shop("lost")) == (2, "calls.look.result", "A1 is sent", "A1 is lost")


async def test_live_chooses_the_tools_that_run():
    agent, run = await record([[LOOK, EMAIL], "Done."])
    assert (await replay(agent, run, live=[])).output == "Done."
    found = await divergence(agent, run, shop := Shop(), live=["email"])
    assert (found[1], shop.ran) == ("messages.2.content.1.content", ["email"])
    with pytest.raises(UsageError, match="'emial'"):
        await replay(agent, run, live=["emial"])


@pytest.mark.parametrize("wrong", [{}, [], {"facts": []}, {"facts": [{"type": "asked"}]}, None])
async def test_what_is_no_recording_is_refused(wrong):
    with pytest.raises(UsageError, match=r"Journal\.export"):
        await replay(Agent(MODEL, base_url="http://127.0.0.1:1", api_key="dummy"), wrong)


async def test_a_paused_text_may_be_sent_back_but_only_to_the_fake_that_paused():
    script = [reply(thinking(), "One ", stop_reason="pause_turn"), reply("two ", stop_reason="pause_turn"), "three."]
    _, run = await record(script)
    assert run.status == "done"
    with FakeAPI([]) as api:
        status, body = post(api.url, run.messages[:-1])
    assert status == 400 and "prefill" in body["error"]["message"]


def smoke(*targets, **settings):
    agent = Agent(MODEL, base_url="http://127.0.0.1:1", api_key="dummy", **settings)
    with FakeAPI(invent(agent, *targets)) as api:
        return agent.with_options(base_url=api.url).run_sync("Go.", deps=(shop := Shop())), shop.ran


def test_invent_runs_only_read_only_tools_unless_others_are_named():
    run, ran = smoke(tools=TOOLS)
    assert (run.output, ran, run.calls[0].input) == ("Done.", ["look"], {"order": "example"})
    assert sorted(smoke("e*", tools=TOOLS)[1]) == ["email", "look"]
    run, ran = smoke(refund, tools=TOOLS)
    assert (run.status, ran) == ("waiting", ["look"])


def test_invent_will_not_pass_by_calling_nothing():
    with pytest.raises(UsageError, match="would test nothing"):
        smoke(tools=[email])
    with pytest.raises(APIError, match="The request has: email"):
        smoke("emial", tools=[email])


def test_invent_fails_on_a_crash_but_not_on_a_tool_error():
    def divide(by: Annotated[int, Field(le=0)]) -> float:
        return 1 / by

    def refuse() -> str:
        raise ToolError("No.")

    assert smoke(refuse, tools=[refuse])[0].status == "done"
    with pytest.raises(APIError, match=r"divide raised ZeroDivisionError on \{'by': 0\}"):
        smoke(divide, tools=[divide])


def test_invent_follows_tool_choice():
    serial = {"type": "auto", "disable_parallel_tool_use": True}
    assert [call.status for call in smoke(email, tools=TOOLS, tool_choice=serial)[0].calls] == ["ok", "ok"]
    assert smoke(tools=TOOLS, tool_choice="none")[1] == []


class Node(BaseModel):
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3,}(x|y)?$")]
    size: Annotated[float, Field(gt=0.2, lt=0.3)]
    children: "list[Node]"
    parent: "Node | None"


def plant(
    tree: Node,
    day: datetime.date,
    key: uuid.UUID,
    pair: tuple[int, Literal["a", "b"]],
    tags: Annotated[set[str], Field(min_length=3)],
    step: Annotated[int, Field(ge=100, multiple_of=7)],
    text: Annotated[str, Field(min_length=30)],
    counts: dict[str, int],
) -> str:
    return "Planted."


def test_invented_values_fit_demanding_types_and_never_vary():
    class Verdict(BaseModel):
        score: Annotated[int, Field(ge=50)]

    def bounded(count: Annotated[int, Field(ge=50)]) -> int:
        return count

    tools = [plant, tool(bounded, strict=True)]
    first, second = (smoke("*", tools=tools, output=Verdict)[0] for _ in range(2))
    assert [call.content for call in first.calls] == ["Planted.", "50"]
    assert (first.output, first.messages) == (Verdict(score=50), second.messages)


def test_invent_says_so_when_no_value_fits():
    schema = {"type": "object", "properties": {"a": {"$ref": "#"}, "b": {"$ref": "#"}}, "required": ["a", "b"]}
    endless = Tool.from_definition({"name": "endless", "input_schema": schema}, str)
    with pytest.raises(APIError, match="no valid value for endless"):
        smoke(endless, tools=[endless])


def test_invented_calls_are_valid_for_real_tools(corpus):
    tools, invalid = [], []
    for row in corpus("tools"):
        with contextlib.suppress(DefinitionError):
            tools.append(Tool.from_definition({"name": "t", "input_schema": row["input_schema"]}, str))
    for each in tools:
        [made] = invent("*")({"tools": [each.definition], "messages": []})
        try:
            each.validate(json.loads(made.json_text or "{}"))
        except ToolError:  # Its rule is at the root, where a request can give it only in words.
            invalid.append(each)
            [made] = invent(each)({"tools": [each.definition], "messages": []})
            each.validate(json.loads(made.json_text))
    assert len(tools) > 2000 and len(invalid) <= 1


USER_TESTS = """
import os, sys, pytest

def test_unused():
    assert [name for name in sys.modules if name.startswith(("toolturn.", "aiohttp"))] == [
        "toolturn.lazy", "toolturn.testing", "toolturn.testing.plugin"]

def test_passes(fake_api):
    from toolturn import Agent
    assert "ANTHROPIC_CUSTOM_HEADERS" not in os.environ
    api = fake_api(["Hello."])
    assert Agent("claude-sonnet-5-6").run_sync("Hi").output == "Hello." and len(api.requests) == 1

def test_leftover(fake_api):
    fake_api(["Hello."])

def test_own_failure(fake_api):
    fake_api(["Hello."])
    raise KeyError("mine")

def test_skipped(fake_api):
    fake_api(["Hello."])
    pytest.skip()

def test_restored():
    assert "ANTHROPIC_BASE_URL" not in os.environ and "ANTHROPIC_CUSTOM_HEADERS" in os.environ
"""


def test_the_fixture_in_a_project_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "test_mine.py").write_text(USER_TESTS)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-team: a")
    monkeypatch.setenv("COLUMNS", "200")
    command = [sys.executable, "-m", "pytest", "-p", "toolturn.testing.plugin", "-q", "--tb=no", "-Werror"]
    with socket.socket() as proxy:  # It refuses connections, as a company's proxy cannot reach this machine.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.invalid")
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "test_leftover - AssertionError: FakeAPI's script has unused steps" in output
    assert "test_own_failure - KeyError" in output
    assert "2 failed, 3 passed, 1 skipped in" in output


@pytest.fixture(scope="module")
def app():
    """Agents that were made before the test, as at import, for a server that stands in for the real one."""
    with FakeAPI(lambda body: "Real.") as real, contextlib.ExitStack() as held:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ANTHROPIC_BASE_URL", real.url)
            patch.setenv("ANTHROPIC_API_KEY", "real-key")
            agents = {
                "plain": Agent(MODEL),
                "gateway": Agent(MODEL, base_url=f"{real.url}/gateway", api_key="real-key"),
            }
            for kind, path in {"anthropic": "", "bedrock": "", "vertex": "/v1", "foundry": "/anthropic"}.items():
                agents[kind] = Agent(MODEL, client=held.enter_context(sdk_client(f"sync-{kind}", real.url + path)))
        yield real, agents
        assert [agent.run_sync("Hi").output for agent in agents.values()] == ["Real."] * 6  # The fixture has let go.
        assert (len(real.requests), real.batches) == (6, [])


@pytest.mark.parametrize("name", ["plain", "gateway", "anthropic", "bedrock", "vertex", "foundry"])
def test_an_agent_made_before_the_fixture_talks_to_the_fake(app, fake_api, name):
    agent = app[1][name]
    with pytest.raises(Exception, match=r"Call fake_api\(script\) before"):
        agent.run_sync("Hi")
    api = fake_api(["Fake."])
    assert agent.run_sync("Hi").output == "Fake." and "real-key" not in str(api.headers)


async def test_so_do_batches_and_clients_with_an_address_of_their_own(app, fake_api):
    import anthropic

    real, agents = app
    api = fake_api(lambda body: "Fake.")
    async with anthropic.AsyncAnthropic(base_url=real.url, api_key="real-key") as client:
        message = await client.messages.create(model=MODEL, max_tokens=9, messages=[{"role": "user", "content": "Hi"}])
    assert (message.content[0].text, "real-key" in str(api.headers)) == ("Fake.", False)
    assert [run.output async for run in agents["plain"].map(["Hi"], batch=True)] == ["Fake."]


def test_an_agent_keeps_the_address_of_any_fake_of_its_test(app, fake_api):
    first, _ = fake_api(["One.", "Two."]), fake_api(["Three."])
    with sdk_client("sync-anthropic", first.url) as client:
        agents = [Agent(MODEL, base_url=first.url), Agent(MODEL, client=client), app[1]["plain"]]
        assert [agent.run_sync("Hi").output for agent in agents] == ["One.", "Two.", "Three."]


def post(url, messages=({"role": "user", "content": "Hi"},), **fields):
    body = json.dumps({"model": MODEL, "max_tokens": 100, "messages": messages, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/messages", body, {"anthropic-version": "2026-10-21"})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as failure:
        response = failure
    with response:
        return response.status, json.load(response)


@contextlib.contextmanager
def fake(*arguments):
    command = [sys.executable, "-m", "toolturn", "fake", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        server.url = server.stdout.readline().strip()
        try:
            yield server
        finally:
            server.terminate()
            server.said = server.communicate(timeout=10)[1]


posix = pytest.mark.skipif(sys.platform == "win32", reason="stops the server with SIGTERM")


@posix
def test_the_command_serves_every_kind_of_step(tmp_path):
    steps = [
        {"error": 429, "headers": {"retry-after-ms": 1}},
        {"broken": "It", "type": "api_error"},
        {"raw": "<h1>Bad Gateway</h1>", "status": 502, "content_type": "text/html"},
        [{"thinking": "Hm."}, {"pause": 0}, {"call": "look", "input": {"order": "Bodø"}}, {"raw_call": "look"}],
        {"type": "tool_use", "name": "look", "input": {"order": "A1"}},
        {"reply": ["Blåbær."], "stop_reason": "end_turn", "usage": {"output_tokens": 7}},
    ]
    script = tmp_path / "script.json"
    script.write_text(json.dumps(steps, indent=2, ensure_ascii=False), encoding="utf-16", newline="\r\n")
    with fake(script) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("toolturn.loop.asking.FIRST_DELAY", 0.001)
        run = agent_for(server).run_sync("Help.", deps=Shop())
    assert server.url.startswith("http://127.0.0.1:")
    assert (run.output, [call.status for call in run.calls]) == ("Blåbær.", ["ok", "not_run", "ok"])
    assert run.calls[0].content == "Bodø is sent"
    assert (server.returncode, server.said.count("Request")) == (0, 6)


@posix
def test_the_exit_code_tells_of_unused_steps_and_refusals(tmp_path):
    (script := tmp_path / "script.json").write_text('["One.", "Two."]', encoding="utf-8-sig")
    with fake(script) as server:
        assert post(server.url)[1]["content"][0]["text"] == "One."
    assert server.returncode == 1 and "unused steps: 1 of 2" in server.said and "Traceback" not in server.said
    with fake(script, "--loop") as server:
        assert [post(server.url)[1]["content"][0]["text"] for _ in range(3)] == ["One.", "Two.", "One."]
        assert post(server.url, [], model="\x1b[2J")[0] == 400
    assert server.returncode == 1 and "Refused: messages" in server.said and "\x1b" not in server.said


@posix
def test_the_command_invents_calls_only_to_the_tools_named():
    with fake("--invent", "lo*") as server:
        _, message = post(server.url, tools=[each.definition for each in TOOLS])
    assert [(block["name"], block["input"]) for block in message["content"]] == [("look", {"order": "example"})]
    assert server.returncode == 0


@pytest.fixture
def refusal(cli):  # noqa: F811
    def run(*arguments):
        ran = cli("fake", *map(str, arguments))
        assert ran.code == 2
        return ran.err

    return run


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "line 1, column 1 is not JSON"),
        (b'[\n"a",\n}', "line 3, column 1"),
        ('[\n"Bodø"]'.encode("cp1252"), "line 2 is not UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b'{"call": "a"}', "a list of steps"),
        (b'[{"call": "a", "call": "b"}]', "given twice"),
        (b'["a", {"call": "a", "arguments": {}}]', "step 2: \"call\" does not take 'arguments'; it takes input"),
        (b'[{"call": "a", "input": "{}"}]', '"input" is wrong'),
        (b'[{"call": "a", "input": {"x": NaN}}]', "NaN is not JSON"),
        (b'[{"call": "a", "input": {"x": 1e999}}]', "1e999"),
        (b'[{"name": "a"}]', "not understood"),
        (b'[["a", {"error": 500}]]', "not understood"),
        (b'[{"error": 5290}]', '"error" is wrong'),
        (b'[{"error": 500, "headers": {"a": "b\\r\\nc: d"}}]', '"headers" is wrong'),
        (b'[{"broken": [], "how": "melt"}]', '"how" is wrong'),
        (b'[{"type": "text"}]', '"text" is wrong'),
        (b'[{"reply": "a", "usage": {"output_tokens": "7"}}]', "output_tokens"),
        (b'[{"type": "message", "content": [], "usage": null}]', '"usage" is wrong'),
        (b'[{"raw": "", "content_type": "a\\nb"}]', '"content_type" is wrong'),
        (b'[{"pause": 1}]', "a pause is not a turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_script_is_refused_with_its_cause_before_serving(data, cause, tmp_path, refusal):
    (script := tmp_path / "script.json").write_bytes(data)
    said = refusal(script)
    assert cause in said and str(script) in said


def test_a_missing_script_or_a_busy_port_is_named(tmp_path, refusal):
    assert "either a SCRIPT" in refusal()
    assert "check the path" in refusal(tmp_path / "none.json")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "another --port" in refusal("--invent", "*", "--port", busy.getsockname()[1])


@pytest.mark.timeout(10)
def test_a_new_fake_is_not_held_to_the_rate_limit_of_the_last(fake_api):
    agent = Agent("claude-sonnet-5-6", base_url="http://127.0.0.1:1", limits=Limits(retries=0))
    fake_api([error(429, headers={"retry-after": 60})])
    with pytest.raises(APIError):
        agent.run_sync("Hi")
    fake_api(["Hello."])
    assert agent.run_sync("Hi").output == "Hello."
