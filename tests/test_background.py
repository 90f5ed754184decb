import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

from toolturn import (
    Agent,
    Answer,
    Approve,
    Context,
    DefinitionError,
    Limits,
    Retry,
    ToolError,
    UsageError,
    check_history,
    tool,
)
from toolturn.testing import FakeAPI, call, error

pytestmark = pytest.mark.timeout(20)


def results(messages):
    """The tool's name, the status and the content of each result."""
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    names = {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}
    return [(names[b["tool_use_id"]], b.get("status"), b["content"]) for b in blocks if b["type"] == "tool_result"]


def statuses(run, name="build"):
    return [status for called, status, _ in results(run.messages) if called == name]


class Build:
    """A background tool that ends when it is told to."""

    def __init__(self, outcome="built", **options):
        self.go, self.ended, self.starts = threading.Event(), threading.Event(), 0

        async def build(ctx: Context):
            self.starts += 1
            ctx.progress("10%")
            ctx.progress("50%")
            try:
                while not self.go.is_set():
                    await asyncio.sleep(0.002)
            finally:
                self.ended.set()
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        self.tool = tool(build, background=True, **options)

    def then(self, step):
        """A step that lets the call end before it is sent."""

        async def release(body):
            self.go.set()
            await asyncio.to_thread(self.ended.wait, 5)
            await asyncio.sleep(0.02)
            return step

        return release

    def soon(self, step):
        """A step that lets the call end a little after it is sent."""
        return lambda body: asyncio.get_running_loop().call_later(0.05, self.go.set) and step


def note():
    return "noted"


@pytest.mark.both_transports
async def test_other_work_is_done_while_a_slow_call_runs(make_agent):
    build, running = Build(), []

    def work():
        running.append(build.starts == 1 and not build.ended.is_set())

    with FakeAPI([call("build"), *[call("work")] * 3, build.soon(call("wait")), "Built."]) as api:
        run = await make_agent(api, tools=[build.tool, work]).run("Go")
    assert (run.output, running, api.refused) == ("Built.", [True] * 3, [])
    assert results(run.messages)[-2:] == [("wait", None, "A result is ready."), ("build", "completed", "built")]
    assert [text for *_, text in results(run.messages) if "%" in text] == ["50%"]
    assert all(body["tools"] == api.requests[0]["tools"] for body in api.requests)
    assert api.requests[0]["tools"][-1]["type"] == "wait_20261101"


@pytest.mark.parametrize("early", ["Started.", []])
async def test_a_run_is_not_done_while_a_call_is_open(make_agent, early):
    build = Build(ToolError("It broke."))
    with FakeAPI([call("build"), build.soon(early), '{"value": 3}']) as api:
        run = await make_agent(api, tools=[build.tool], output=dict[str, int] if early else None).run("Go")
    assert (run.status, results(run.messages)[-1]) == ("done", ("build", "failed", "It broke."))


async def test_an_answer_that_crosses_a_result_is_not_judged_as_the_output(make_agent):
    from pydantic import BaseModel

    class Report(BaseModel):
        ok: bool

    build = Build()
    with FakeAPI([call("build"), build.then("Still running."), '{"ok": true}']) as api:
        run = await make_agent(api, tools=[build.tool], output=Report).run("Go")
    assert run.output.ok
    assert [block["type"] for block in run.messages[-2]["content"]] == ["tool_result"]


@pytest.mark.parametrize("unanswered", [error(529), []], ids=["retry", "empty reply"])
async def test_a_result_may_come_after_a_message_that_got_no_reply(make_agent, quick_retries, unanswered):
    build = Build()
    with FakeAPI([call("build"), build.then(unanswered), "Built."]) as api:
        async with make_agent(api, tools=[build.tool]).stream("Go") as stream:
            async for event in stream:
                if event.type == "call":
                    stream.say("Hurry.")
    assert (stream.run.output, api.refused) == ("Built.", [])
    assert statuses(stream.run) == ["completed"]  # One turn has one result for a call.
    assert "Hurry." in str(api.requests[-1])


@pytest.mark.parametrize("exclusive", [False, True])
async def test_wait_ends_at_its_timeout_at_new_input_and_with_nothing_to_wait_for(make_agent, exclusive):
    build = Build(exclusive=exclusive)
    script = [call("wait"), call("build"), call("wait", timeout_seconds=0.01), call("wait"), build.then("Soon."), "Ok."]
    with FakeAPI(script) as api:
        async with make_agent(api, tools=[build.tool]).stream("Go") as stream:
            async for event in stream:
                if event.type == "call" and len(api.requests) == 4:
                    asyncio.get_running_loop().call_later(0.02, stream.say, "News?")
    idle, late, spoken = [each.content for each in stream.run.calls if each.name == "wait"]
    assert "No call" in idle and "timed out" in late and "new message" in spoken


async def test_a_declared_wait_tool_sets_the_longest_wait(make_agent):
    build, wait = Build(), {"type": "wait_20261101", "name": "wait", "max_wait_seconds": 1}
    with FakeAPI([call("build"), call("wait", timeout_seconds=500), build.then("Soon."), "Ok."]) as api:
        run = await make_agent(api, tools=[wait, build.tool]).run("Go")
    assert "timed out" in run.calls[1].content and api.requests[0]["tools"][0] == wait


async def test_wait_does_not_keep_a_call_from_starting(make_agent):
    build = Build()
    with FakeAPI([build.soon([call("wait"), call("build")]), "Built."]) as api:
        running = make_agent(api, tools=[build.tool], limits=Limits(parallel=1)).run("Go")
        assert (await asyncio.wait_for(running, 2)).output == "Built."


async def test_a_call_goes_on_when_its_tool_is_withdrawn(make_agent):
    build = Build()

    def withdraw(ctx: Context):
        ctx.remove_tools("build")

    with FakeAPI([call("build"), call("withdraw"), build.soon(call("wait")), "Built."]) as api:
        run = await make_agent(api, tools=[build.tool, withdraw]).run("Go")
    assert results(run.messages)[-1] == ("build", "completed", "built")


@pytest.mark.parametrize(
    ("make_agent", "model"),
    [("direct", "claude-sonnet-4-6"), ("direct", "local"), ("async-bedrock", "anthropic.claude-sonnet-5-6")],
    indirect=["make_agent"],
)
async def test_without_the_feature_it_is_an_ordinary_call(make_agent, model):
    build = Build()
    with FakeAPI([build.soon(call("build")), "Built."]) as api:
        run = await make_agent(api, model, tools=[build.tool]).run("Go")
    assert (results(run.messages), len(api.requests[0]["tools"])) == ([("build", None, "built")], 1)


async def test_wait_cannot_be_withdrawn(make_agent):
    with FakeAPI(["Done."]) as api:
        async with make_agent(api, tools=[Build().tool]).stream("Go") as stream:
            with pytest.raises(UsageError, match="needs the wait tool"):
                stream.remove_tools("wait")
            [event async for event in stream]


def test_the_name_wait_is_taken():
    with pytest.raises(DefinitionError, match="rename"):
        Agent("claude-sonnet-5-6", tools=[Build().tool, tool(note, name="wait")], api_key="dummy")


async def test_approval_comes_before_the_start(make_agent):
    build = Build(approval=True)
    with FakeAPI([call("build"), build.soon(call("wait")), "Built."]) as api:
        agent = make_agent(api, tools=[build.tool])
        run = await agent.run("Go")
        assert (run.status, build.starts) == ("waiting", 0)
        run = await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert (statuses(run)[-1], build.starts) == ("completed", 1)


@pytest.mark.parametrize("status", ["waiting", "limit"])
async def test_a_run_that_stops_first_lets_its_calls_end(make_agent, path, status):
    build = Build()
    with FakeAPI([call("build"), build.soon(call("note")), "Built."]) as api:
        tools = [build.tool, tool(note, approval=status == "waiting")]
        agent = make_agent(api, tools=tools, limits=Limits(turns=2), journal=path)
        run = await agent.run("Go")
        assert (run.status, run.calls[0].status) == (status, "ok")
        run = await agent.resume(run.id, decisions={each.id: Approve() for each in run.pending}, limits=Limits())
    assert (run.output, statuses(run)[-1], build.starts) == ("Built.", "completed", 1)


async def test_a_timeout_fails_the_call_and_bars_its_repeat(make_agent):
    build = Build(timeout=0.1)
    with FakeAPI([call("build"), call("wait"), call("build"), "No."]) as api:
        run = await make_agent(api, tools=[build.tool]).run("Go")
    assert ([each.status for each in run.calls], build.starts) == (["unknown", "ok", "not_run"], 1)


@pytest.mark.parametrize("step", [call("wait"), "Started."])
@pytest.mark.parametrize("heir", ["same", "without the tool", "older model"])
async def test_a_cancelled_run_ends_its_calls_and_is_a_history(make_agent, step, heir):
    build = Build()
    with FakeAPI([call("build"), step, "Stopped."]) as api:
        agent = make_agent(api, tools=[build.tool])
        async with agent.stream("Go") as stream:
            async for event in stream:
                if event.type in ("call", "text") and len(api.requests) == 2:
                    asyncio.get_running_loop().call_later(0.03, stream.cancel)
        run = stream.run
        assert (run.status, run.calls[0].status, statuses(run)[-1]) == ("cancelled", "unknown", "failed")
        assert build.ended.is_set() and check_history(run.messages) == []
        changes = {"same": {}, "without the tool": {"tools": []}, "older model": {"model": "claude-sonnet-4-6"}}
        assert (await agent.with_options(**changes[heir]).run("Well?", history=run)).output == "Stopped."
    assert api.refused == [] and "effect is unknown" in str(api.requests[-1])


async def test_a_result_sent_during_a_server_call_becomes_text_after_it(make_agent):
    build, web = Build(), {"type": "web_search_20250305", "name": "web_search"}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    with FakeAPI([call("build"), build.then([search, call("note")]), [found, "Built."], "Yes."]) as api:
        run = await make_agent(api, tools=[build.tool, note, web]).run("Go")
        run = await make_agent(api, tools=[web]).run("Sure?", history=run)
    assert (run.output, api.refused) == ("Yes.", []) and "'built'" in str(run.messages[-3])


VICTIM = """
import os, sys, threading, toolturn
url, path, idempotent = sys.argv[1:]

@toolturn.tool(background=True, idempotent=idempotent == "True")
def build():
    threading.Event().wait()

def note():
    os.kill(os.getpid(), 9)

tools = [build, toolturn.tool(note, idempotent=True)]
toolturn.Agent("claude-sonnet-5-6", tools=tools, journal=path, base_url=url).run_sync("Go", run_id="r")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("decision", [None, Retry(1), Answer("built")])
async def test_after_a_kill_the_journals_rules_hold(make_agent, path, decision):
    build, answered = Build(idempotent=decision is None), isinstance(decision, Answer)
    with FakeAPI([call("build"), call("note"), *([] if answered else [build.soon(call("wait"))]), "Built."]) as api:
        command = [sys.executable, "-c", VICTIM, api.url, path, str(decision is None)]
        assert (await asyncio.to_thread(subprocess.run, command)).returncode == -signal.SIGKILL
        agent = make_agent(api, tools=[build.tool, tool(note, idempotent=True)], journal=path)
        run = await agent.resume("r")
        if decision:
            assert ([each.reason for each in run.pending], build.starts) == (["unknown_outcome"], 0)
            run = await agent.resume("r", decisions={run.pending[0].id: decision})
    assert (run.output, build.starts, api.refused) == ("Built.", 0 if answered else 1, [])
    assert ("build", "completed", "built") in results(run.messages)


async def test_a_wait_does_not_hold_up_the_exclusive_call_that_it_depends_on(make_agent):
    build, alone = Build(), tool(lambda: build.go.set(), name="alone", exclusive=True)
    with FakeAPI([[call("wait"), call("alone"), call("build")], "Built."]) as api:
        run = await make_agent(api, tools=[build.tool, alone]).run("Go")
    assert (run.output, [each.status for each in run.calls]) == ("Built.", ["ok"] * 3)


@pytest.mark.parametrize("verdict", ["hidden", False])
async def test_after_call_sees_progress_before_the_model_does(make_agent, verdict):
    build = Build()
    script = [call("build"), call("look"), lambda body: build.go.set() or call("wait"), "Built."]
    with FakeAPI(script) as api:
        tools = [build.tool, tool(lambda: "seen", name="look")]
        redact = lambda call, value: verdict if (call.status, value) == ("running", "50%") else None  # noqa: E731
        run = await make_agent(api, tools=tools, after_call=redact).run("Go")
    assert [content for _, status, content in results(run.messages) if status == "running"][1:] == [verdict] * bool(
        verdict
    )


@pytest.mark.parametrize("options", [{}, {"exclusive": True}, {"exclusive": True, "approval": True}])
async def test_wait_stays_behind_a_call_that_holds_back_the_background_one(make_agent, options):
    build, pay = Build(**options), tool(lambda: "paid", name="pay", approval=True, exclusive=True)
    with FakeAPI([[call("pay"), call("build"), call("wait")], "Built."]) as api:
        agent = make_agent(api, tools=[pay, build.tool])
        run = await agent.run("Go")
        build.go.set()
        while run.pending:
            run = await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert [each.content for each in run.calls] == ["paid", "built", "A result is ready."]
