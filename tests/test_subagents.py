import asyncio
import os
import signal
import subprocess
import sys

import pytest
from pydantic import BaseModel

from toolturn import (
    Answer,
    APIError,
    Approve,
    Context,
    Deny,
    Journal,
    Limits,
    Retry,
    Toolbox,
    UsageError,
    check_history,
    tool,
)
from toolturn.testing import FakeAPI, call, error, reply

pytestmark = pytest.mark.timeout(20)

ASK = call("clerk", prompt="Refund A17.")


def refund(ctx: Context):
    ctx.deps.append("refund")
    return "refunded"


@pytest.fixture
def team(make_agent):
    """An agent whose one tool is an agent with the settings in `inner`."""

    def make(api, inner=None, options=None, **outer):
        clerk = make_agent(api, **{"tools": [refund]} | (inner or {})).as_tool("clerk", "Handles refunds.")
        return make_agent(api, tools=[clerk.with_options(**options or {})], **outer)

    return make


async def test_the_answer_and_the_cost_are_carried_up(team, path):
    class Receipt(BaseModel):
        cents: int

    steps = [ASK, call("refund"), '{"cents": 5}', "Done."]
    with FakeAPI([reply(step, usage={"input_tokens": 1000, "output_tokens": 10}) for step in steps * 2]) as api:
        inner = {"model": "claude-haiku-4-5", "system": "Clerk.", "output": Receipt}
        run = await team(api, inner, journal=path).run("Help", deps=(done := []))
        dearer = await team(api, {"output": Receipt}).run("Help", deps=[])
    assert (run.output, done, [each.result for each in run.calls]) == ("Done.", ["refund"], ['{"cents":5}'])
    assert api.requests[1]["messages"] == [{"role": "user", "content": "Refund A17."}]
    assert (run.usage.input_tokens, run.usage.requests) == (4000, 4)
    assert dearer.cost / 2 < run.cost == Journal(path).load(run.id).cost < dearer.cost


@pytest.mark.parametrize(("decision", "effects"), [(Approve(), 1), (Deny("No."), 0), (Answer("By hand."), 0)])
async def test_an_approval_is_carried_up_through_two_agents(make_agent, team, path, decision, effects):
    with FakeAPI([call("boss", prompt="Go."), ASK, call("refund"), "Clerk.", "Boss.", "Done."]) as api:
        boss = team(api, {"tools": [tool(refund, approval=True)]}).as_tool("boss", "Delegates.")
        agent = make_agent(api, tools=[boss], journal=path)
        run = await agent.run("Help", deps=(done := []))
        assert (run.status, [each.name for each in run.pending]) == ("waiting", ["refund"])
        assert (await agent.resume(run.id, deps=done)).pending[0].id == run.pending[0].id
        for _ in range(2):
            ended = await agent.resume(run.id, decisions={run.pending[0].id: decision}, deps=done)
    assert (ended.output, ended.calls[0].result, len(done)) == ("Done.", "Boss.", effects)


async def test_the_callers_approver_decides_for_the_agent_and_its_calls(team):
    asked = []
    with FakeAPI([ASK, call("refund"), "Refunded.", "Done."]) as api:
        inner = {"tools": [tool(refund, approval=True)]}
        agent = team(api, inner, {"approval": True}, approver=lambda call: asked.append(call.name) or True)
        run = await agent.run("Help", deps=(done := []))
    assert (run.output, asked, done) == ("Done.", ["clerk", "refund"], ["refund"])


async def test_agents_side_by_side_wait_and_are_decided_apart(team):
    def model(body):
        if len(body["messages"]) > 1:
            return "Done."
        return [ASK, ASK] if body["tools"][0]["name"] == "clerk" else call("refund")

    with FakeAPI(model) as api:
        agent, done = team(api, {"tools": [tool(refund, approval=True)]}), []
        run = await agent.run("Help", deps=done)
        for waiting in (2, 1):
            assert (len(run.pending), len(done)) == (waiting, 2 - waiting)
            run = await agent.resume(run, decisions={run.pending[-1].id: Approve()}, deps=done)
    assert (run.output, len(done), len(api.requests)) == ("Done.", 2, 6)


async def test_the_wait_for_a_person_is_not_the_agents_time(team):
    with FakeAPI([ASK, call("refund"), "Refunded.", "Done."]) as api:
        agent = team(api, {"tools": [tool(refund, approval=True)], "limits": Limits(seconds=0.5)})
        run = await agent.run("Help", deps=[])
        await asyncio.sleep(0.5)
        run = await agent.resume(run, decisions={run.pending[0].id: Approve()}, deps=[])
    assert run.calls[0].result == "Refunded."


async def test_its_own_limit_is_an_error_that_names_its_effects(team):
    with FakeAPI([ASK, call("refund"), "Sorry."]) as api:
        run = await team(api, {"limits": Limits(turns=1)}).run("Help", deps=[])
    assert run.calls[0].is_error and "turns" in run.calls[0].result and "refund" in run.calls[0].result


@pytest.mark.parametrize(("reason", "limits"), [("tokens", Limits(tokens=50_000)), ("cost", Limits(cost=0.05))])
async def test_the_callers_budget_binds_it(team, reason, limits):
    with FakeAPI([ASK, reply(call("refund"), usage={"input_tokens": 60_000})]) as api:
        run = await team(api, limits=limits).run("Help", deps=[])
    assert (run.status, run.reason) == ("limit", reason)


async def test_an_api_error_fails_the_run_and_resuming_repeats_nothing(team):
    with FakeAPI([ASK, call("refund"), error(401), "Refunded.", "Done."]) as api:
        agent, done = team(api), []
        with pytest.raises(APIError) as failure:
            await agent.run("Help", deps=done)
        assert failure.value.run.status == "failed"
        run = await agent.resume(failure.value.run, deps=done)
    assert (run.calls[0].result, done) == ("Refunded.", ["refund"])


async def test_a_cost_limit_that_it_cannot_keep_is_an_error(team):
    with FakeAPI([ASK]) as api, pytest.raises(UsageError, match="no price"):
        await team(api, {"model": "local"}, limits=Limits(cost=1)).run("Help")


async def test_cancelling_stops_its_tools(team, path):
    stopped = []

    async def slow():
        stream.cancel()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    with FakeAPI([ASK, call("slow"), "Stopped."]) as api:
        agent = team(api, {"tools": [slow]}, journal=path)
        async with agent.stream("Help") as stream:
            [event async for event in stream]
        assert (stream.run.status, stream.run.calls[0].status, stopped) == ("cancelled", "unknown", [True])
        assert (await agent.resume(stream.run.id)).output == "Stopped."


async def test_an_agent_in_the_background_can_wait_for_approval(team):
    def model(body):
        last = str(body["messages"][-1])
        if body["tools"][0]["name"] == "refund":
            return "Refunded." if "refunded" in last else call("refund")
        return "Done." if "Refunded." in last else ASK if len(body["messages"]) == 1 else call("wait")

    with FakeAPI(model) as api:
        agent = team(api, {"tools": [tool(refund, approval=True)]}, {"background": True})
        run = await agent.run("Help", deps=(done := []))
        run = await agent.resume(run, decisions={run.pending[0].id: Approve()}, deps=done)
    assert (run.output, done, api.refused) == ("Done.", ["refund"], [])


async def test_in_a_toolbox_it_is_a_run_of_its_own(team):
    uses = [{"type": "tool_use", "id": f"t{len(p)}", "name": "clerk", "input": {"prompt": p}} for p in ("Go.", " ")]
    with FakeAPI([call("refund"), "Refunded."]) as api:
        answered, blank = (await Toolbox(team(api).tools).results({"content": uses}, deps=[]))["content"]
    assert answered["content"] == "Refunded." and blank["is_error"]


VICTIM = """
import os, sys, toolturn
url, path = sys.argv[1:]

def refund():
    os.kill(os.getpid(), 9)

clerk = toolturn.Agent("claude-sonnet-5-6", tools=[refund], base_url=url).as_tool("clerk", "Handles refunds.")
toolturn.Agent("claude-sonnet-5-6", tools=[clerk], journal=path, base_url=url).run_sync("Help", run_id="r")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
async def test_after_a_kill_its_started_call_waits(team, path):
    with FakeAPI([ASK, call("refund"), "Refunded.", "Done."]) as api:
        killed = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", VICTIM, api.url, path])
        assert killed.returncode == -signal.SIGKILL
        agent = team(api, journal=path)
        run = await agent.resume("r", deps=(done := []))
        assert (run.reason, run.pending[0].name, done) == ("unknown_outcome", "refund", [])
        run = await agent.resume("r", decisions={run.pending[0].id: Retry(1)}, deps=done)
    assert (run.output, done) == ("Done.", ["refund"])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("reason", "limit"), [("tokens", 50_000), ("cost", 0.05), ("seconds", 0.5)])
async def test_stopped_by_its_callers_limit_it_goes_on_under_a_higher_one(team, path, reason, limit, background):
    async def refund(ctx: Context):
        await asyncio.sleep(limit if reason == "seconds" else 0)
        ctx.deps.append("refund")

    def model(body):
        first = len(body["messages"]) == 1
        if body["tools"][0]["name"] == "refund":
            return reply(call("refund"), usage={"input_tokens": 60_000}) if first else "Refunded."
        return ASK if first else "Done."

    with FakeAPI(model) as api:
        inner = {"tools": [refund], "limits": Limits(**{reason: limit * 100})}
        agent = team(api, inner, {"background": background}, limits=Limits(**{reason: limit}), journal=path)
        run = await agent.run("Help", deps=(done := []))
        for stopped in (run, await agent.resume(run.id, deps=done)):
            assert (stopped.status, stopped.reason, stopped.pending) == ("limit", reason, [])
        assert check_history(run.messages) == [] and "unknown" in str(run.messages[-1])
        heir = await agent.with_options(limits=Limits()).run("Never mind.", history=run)
        run = await agent.resume(run.id, limits=Limits(), deps=done)
    assert (run.output, run.calls[0].result, done, api.refused) == ("Done.", "Refunded.", ["refund"], [])
    assert Journal(path).load(heir.id).messages == heir.messages


async def test_its_own_lower_budget_is_an_error(team):
    with FakeAPI([ASK, reply(call("refund"), usage={"input_tokens": 60_000}), "Sorry."]) as api:
        run = await team(api, {"limits": Limits(tokens=50_000)}, limits=Limits(tokens=500_000)).run("Help", deps=[])
    assert run.output == "Sorry." and "limit tokens" in run.calls[0].result


@pytest.mark.parametrize("pause", [False, True])
async def test_a_second_delegation_does_not_repeat_an_unknown_effect(team, pause):
    async def refund(ctx: Context):
        ctx.deps.append("refund")
        await asyncio.Event().wait()

    with FakeAPI([ASK, call("refund"), "Unsure."] * 2 + ["Done."]) as api:
        agent = team(api, {"tools": [tool(refund, timeout=0.05)]}, limits=Limits(turns=1 if pause else 9))
        run = await agent.run("Help", deps=(done := []))
        run = await agent.resume(run, limits=Limits(), deps=done)
    assert (run.output, done) == ("Done.", ["refund"])


async def test_a_tool_that_it_added_can_be_approved(team):
    def change(ctx: Context):
        ctx.add_tools(tool(refund, approval=True))

    with FakeAPI([ASK, call("change"), call("refund"), "Refunded.", "Done."]) as api:
        agent = team(api, {"tools": [change]})
        run = await agent.run("Help", deps=(done := []))
        run = await agent.resume(run, decisions={run.pending[0].id: Approve()}, deps=done)
    assert (run.output, done) == ("Done.", ["refund"])


async def test_a_run_that_failed_inside_an_agent_can_be_a_history(make_agent):
    with FakeAPI([ASK, error(402), "Never mind."]) as api:
        desk = make_agent(api, tools=[make_agent(api).as_tool("clerk", "Refunds.")])
        with pytest.raises(APIError) as failure:
            await desk.run("Go")
        assert check_history(failure.value.run.messages) == []
        run = await desk.run("Leave it.", history=failure.value.run)
    assert "interrupted" in run.messages[2]["content"][0]["content"]


async def test_an_exclusive_tool_runs_alone_though_its_agent_is_called_twice(make_agent):
    events = []

    async def shell():
        events.append("in")
        await asyncio.sleep(0.05)
        events.append("out")

    def model(body):
        return "Done." if len(body["messages"]) > 1 else call("shell") if "Refund" in str(body) else [ASK, ASK]

    with FakeAPI(model) as api:
        clerk = make_agent(api, tools=[tool(shell, exclusive=True)]).as_tool("clerk", "Helps.")
        await make_agent(api, tools=[clerk]).run("Go")
    assert events == ["in", "out"] * 2


async def test_forgetting_deps_does_not_use_up_an_inner_approval(team, path):
    with FakeAPI([ASK, call("refund"), "Not refunded.", "Done."]) as api:
        agent = team(api, {"tools": [tool(refund, approval=True)]}, journal=path)
        run = await agent.run("Help", deps=(done := []))
        with pytest.raises(UsageError, match="deps="):
            await agent.resume(run.id, decisions={run.pending[0].id: Approve()})
        with pytest.raises(UsageError, match="deps="):
            await agent.with_options(approver=lambda call: True).resume(run.id)
        assert Journal(path).load(run.id).pending == run.pending
        run = await agent.resume(run.id, decisions={run.pending[0].id: Deny("No.")}, deps=done)
    assert (run.status, done) == ("done", [])
