"""Awkward moments for the loop: finalizers, second cancels, eager tasks, and what outlives a run."""

import asyncio
import itertools
import json
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
from decimal import Decimal

import pytest

from toolturn import Agent, APIError, Approve, Context, DefinitionError, Limits, Toolbox, UsageError, tool
from toolturn.testing import FakeAPI, broken, call, error, raw, reply, thinking

MODEL = "claude-sonnet-5-6"

WORDS = """
from toolturn import Agent
from toolturn.testing import FakeAPI, call, pause

def words(agent):
    with agent.stream_sync("Go") as stream:
        yield from stream
"""


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=8, check=True)
    return done.stdout + done.stderr


def test_a_half_read_sync_stream_does_not_hold_up_the_exit():
    program = """
api = FakeAPI([["Once", pause(60)]]).__enter__()
reader = words(Agent("claude-sonnet-5-6", base_url=api.url))
print(next(reader).type)
"""
    assert python(WORDS + program) == "text\n"


def test_a_sync_stream_that_is_collected_on_the_loops_thread_does_not_deadlock_it():
    program = """
import gc

async def collect() -> int:
    return gc.collect()

gc.disable()
with FakeAPI([["Once", pause(60)], call("collect"), "Done."]) as api:
    agent = Agent("claude-sonnet-5-6", tools=[collect], base_url=api.url)
    cycle = [words(agent)]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    print(agent.run_sync("Go").output)
"""
    assert python(WORDS + program) == "Done.\n"


@pytest.mark.parametrize("running", ["agent.run_sync('Go')", "with agent.stream_sync('Go') as stream: list(stream)"])
def test_a_second_ctrl_c_still_hands_over_the_run(running):
    program = f"""
import os, signal, time

def deploy() -> None:
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
with FakeAPI([call("deploy")]) as api:
    agent = Agent("claude-sonnet-5-6", tools=[deploy], base_url=api.url)
    try:
        {running}
    except KeyboardInterrupt as interrupt:
        run = getattr(interrupt, "run", None)
        print(run and (run.status, run.calls[0].status))
"""
    assert python(WORDS + program) == "('cancelled', 'unknown')\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in 3.12")
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_loop_with_eager_tasks_runs_each_call_once(make_agent, read_only):
    paid = []

    @tool(read_only=read_only)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    with FakeAPI([[call("pay", cents=1), call("pay", cents=2)], "Done."]) as api:
        run = await asyncio.wait_for(make_agent(api, tools=[pay]).run("Go"), 3)
    assert (run.status, paid, [each.status for each in run.calls]) == ("done", [1, 2], ["ok", "ok"])


async def test_a_hook_that_stamps_the_input_does_not_let_an_unknown_effect_repeat(make_agent):
    paid, stamps = [], itertools.count()

    @tool(timeout=0.05)
    async def pay(cents: int, trace: int = 0) -> None:
        paid.append(cents)
        await asyncio.sleep(60)

    async def stamp(call):
        return call.input | {"trace": next(stamps)}

    with FakeAPI([call("pay", cents=5)] * 3 + ["Unsure."]) as api:
        agent = make_agent(api, tools=[pay], before_call=stamp, limits=Limits(turns=2))
        run = await agent.resume(await agent.run("Go"), limits=Limits())
    assert (paid, [each.status for each in run.calls]) == ([5], ["unknown", "not_run", "not_run"])


@pytest.mark.parametrize("how", ["resume", "history"])
async def test_a_stuck_exclusive_call_still_excludes_once_the_run_is_continued(make_agent, how):
    release, entered = threading.Event(), []

    @tool(exclusive=True, timeout=0.05)
    def migrate(step: int) -> None:
        entered.append(step)
        release.wait(5)

    with FakeAPI([call("migrate", step=1), call("migrate", step=2), "Stuck."]) as api:
        agent = make_agent(api, tools=[migrate], limits=Limits(turns=1))
        first = await agent.run("Go")
        if how == "resume":
            await agent.resume(first, limits=Limits())
        else:
            await make_agent(api, tools=[migrate]).run("Go on", history=first)
    release.set()
    assert entered == [1]


@pytest.mark.parametrize("slow", ["after_call", "encoding"])
async def test_a_cancel_keeps_the_result_of_a_tool_that_has_returned(make_agent, slow):
    def lines():
        time.sleep(0.1)
        yield "paid"

    async def pay(ctx: Context):
        ctx.progress("returning")
        return "paid" if slow == "after_call" else lines()

    async def audit(call, value):
        await asyncio.sleep(0.1)

    with FakeAPI([call("pay")]) as api:
        agent = make_agent(api, tools=[pay], after_call=audit if slow == "after_call" else None)
        async with agent.stream("Go") as stream:
            async for event in stream:
                if event.type == "progress":
                    stream.cancel()
    assert stream.run.calls[0].status == "ok"


async def test_a_cancel_keeps_the_result_of_a_thread_that_returns_at_that_moment(make_agent):
    go = threading.Event()

    def pay(ctx: Context) -> str:
        ctx.progress("started")
        go.wait(5)
        return "paid"

    def let_it_return():
        go.set()
        time.sleep(0.05)

    statuses = []
    for ticks in range(4):
        go.clear()
        with FakeAPI([call("pay")]) as api:
            async with make_agent(api, tools=[pay]).stream("Go") as stream:
                async for event in stream:
                    if event.type == "progress":
                        stream.cancel()
                        for _ in range(ticks):
                            await asyncio.sleep(0)
                        let_it_return()
        statuses.append(stream.run.calls[0].status)
    assert statuses == ["ok"] * 4


async def test_a_second_cancel_of_a_streams_reader_leaves_a_run_that_can_be_continued(make_agent):
    release, started = threading.Event(), asyncio.Event()

    def deploy(ctx: Context) -> None:
        ctx.progress("started")
        release.wait(5)

    async def read():
        async with stream:
            async for event in stream:
                if event.type == "progress":
                    started.set()

    with FakeAPI([call("deploy")]) as api:
        stream = make_agent(api, tools=[deploy]).stream("Go")
        task = asyncio.create_task(read())
        await started.wait()
        task.cancel()
        await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        status = stream.run.status
        release.set()
        await asyncio.sleep(0.05)
    assert (status, caught.value.run.status) == ("cancelled", "cancelled")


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


async def test_the_wait_for_an_approver_is_not_the_runs_time(make_agent):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    async def person(call):
        await asyncio.sleep(0.6)
        return True

    with FakeAPI(lambda body: call("pay") if len(body["messages"]) == 1 else "Paid.") as api:
        run = await make_agent(api, tools=[pay], approver=person, limits=Limits(seconds=0.5)).run("Go")
    assert run.status == "done"


async def test_a_key_in_extra_headers_is_blanked_when_a_gateway_repeats_it(make_agent):
    key = "gw-0123456789abcdef"
    with FakeAPI([error(401, message=f"Unknown key {key}")]) as api, pytest.raises(APIError) as caught:
        await make_agent(api, extra_headers={"x-api-key": key}).run("Go")
    assert key not in str(caught.value)


async def test_an_api_error_can_cross_to_another_process(make_agent):
    with FakeAPI([error(402)]) as api, pytest.raises(APIError) as caught:
        await make_agent(api).run("Go")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.status, copy.type) == (str(caught.value), 402, "billing_error")


@pytest.mark.parametrize("name", ["before_call", "after_call", "approver"])
def test_a_hook_that_cannot_be_called_is_refused_at_once(name):
    with pytest.raises(DefinitionError, match=name):
        Agent(MODEL, base_url="http://127.0.0.1:1", **{name: [print]})
    with pytest.raises(DefinitionError, match=name):
        Toolbox([], **{name: [print]})


async def test_limits_that_are_no_limits_are_refused_by_resume(make_agent):
    with FakeAPI([reply("It is", stop_reason="max_tokens")]) as api:
        agent = make_agent(api)
        run = await agent.run("Go")
        with pytest.raises(UsageError, match="Limits"):
            await agent.resume(run, limits={"turns": 3})


@pytest.mark.parametrize("kind", ["async tool", "after_call"])
async def test_a_cursor_gives_its_rows_whichever_thread_encodes_it(make_agent, kind):
    def query():
        database = sqlite3.connect(":memory:", factory=Closing)
        time.sleep(0.02)
        return database.execute("SELECT 1")

    class Closing(sqlite3.Connection):
        def __del__(self):
            pass  # Only its own thread could close it.

    async def async_query():
        return query()

    async def audit(call, value):
        await asyncio.sleep(0.02)

    tools = [tool(name="query")(async_query if kind == "async tool" else query)]
    with FakeAPI([[call("query")] * 8, "Done."]) as api:
        run = await make_agent(api, tools=tools, after_call=audit if kind == "after_call" else None).run("Go")
    assert [each.content for each in run.calls] == ["[[1]]"] * 8


async def test_a_server_that_reports_no_usage_is_no_free_run_under_a_cost_limit(make_agent):
    use = {"type": "tool_use", "id": "toolu_1", "name": "save", "input": {}}
    body = json.dumps({"type": "message", "content": [use], "stop_reason": "tool_use"})
    with FakeAPI(lambda _: raw(body, 200, "application/json")) as api, pytest.raises(UsageError, match="usage"):
        await make_agent(api, tools=[tool(name="save")(lambda: "saved")], limits=Limits(cost=0.01, turns=5)).run("Go")


async def test_inference_in_the_us_costs_a_tenth_more(make_agent):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    with FakeAPI([reply("Hi.", usage=usage | {"inference_geo": geo}) for geo in ("global", "us")]) as api:
        anywhere, at_home = [await make_agent(api, "claude-opus-4-8").run("Go") for _ in range(2)]
    assert at_home.cost == anywhere.cost * Decimal("1.1")


async def test_an_idempotent_call_that_is_repeated_after_a_timeout_keeps_its_key(make_agent):
    keys = []

    @tool(idempotent=True, timeout=0.05)
    async def pay(cents: int, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(10 if len(keys) == 1 else 0)
        return "paid"

    with FakeAPI([call("pay", cents=5), call("pay", cents="5"), call("pay", cents=5), "Done."]) as api:
        run = await make_agent(api, tools=[pay]).run("Go")
    assert [each.status for each in run.calls] == ["unknown", "ok", "ok"]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(("verdict", "value", "content"), [(True, 7, "7"), (False, False, "false"), (False, 7, None)])
async def test_after_call_can_be_a_predicate(verdict, value, content):
    toolbox = Toolbox([tool(lambda: value, name="get")], after_call=lambda call, result: verdict)
    message = await toolbox.results({"content": [{"type": "tool_use", "id": "a", "name": "get", "input": {}}]})
    [result] = message["content"]
    assert result["content"] == content if content else result["is_error"] and "withheld" in result["content"]


async def test_voided_thinking_can_be_taken_back_exactly(make_agent, quick_retries):
    shown = ""
    with FakeAPI([broken(thinking("First try."), "Hm", how="eof"), [thinking("Second try."), "Done."]]) as api:
        async with make_agent(api).stream("Go") as stream:
            async for event in stream:
                if event.type == "thinking":
                    shown += event.text
                elif event.type == "retract":
                    shown = shown.removesuffix(event.thinking)
    assert shown == "Second try."


def test_the_sdks_tools_and_a_dict_of_limits_are_refused_with_the_remedy():
    from anthropic import beta_tool

    def ping() -> str:
        return "pong"

    with pytest.raises(DefinitionError, match="plain function"):
        Toolbox([beta_tool(ping)])
    with pytest.raises(DefinitionError, match="must be a Limits"):
        Toolbox([ping], limits={"parallel": 1})


def streamed_texts(texts, stop_reason, cut=False):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 1}}}]
    for index, text in enumerate(texts):
        events += [
            {"type": "content_block_start", "index": index, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}},
            {"type": "content_block_stop", "index": index, "incomplete": cut and text is texts[-1]},
        ]
    details = {"resumption": {"type": "available", "token": "token"}} if cut else None
    events += [{"type": "message_delta", "delta": {"stop_reason": stop_reason, "stop_details": details}}]
    return raw("".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"type": "message_stop"}]))


@pytest.mark.parametrize("whole", [[], ["Well. "]])
@pytest.mark.parametrize("stop_reason", ["max_tokens", "server_timeout"])
async def test_a_resumed_reply_sends_its_token_and_shows_its_text_once(make_agent, whole, stop_reason):
    script = [streamed_texts([*whole, "It is"], stop_reason, cut=True), streamed_texts(["It is cold."], "end_turn")]
    shown = ""
    with FakeAPI(script) as api:
        async with make_agent(api, resumption={"type": "enabled"}).stream("Go") as stream:
            async for event in stream:
                if event.type in ("text", "retract"):
                    shown = shown + event.text if event.type == "text" else shown.removesuffix(event.text)
    assert shown == stream.run.output == "".join([*whole, "It is cold."])
    assert api.requests[1]["resumption"] == {"type": "enabled", "token": "token"}


async def test_the_cost_limit_knows_the_price_of_fast_mode(make_agent):
    def model(body):
        return reply("All of it.", usage={"input_tokens": 1, "output_tokens": body["max_tokens"], "speed": "fast"})

    with FakeAPI(model) as api:
        run = await make_agent(api, "claude-opus-5-6", speed="fast", limits=Limits(cost=0.1)).run("Go")
    assert Decimal("0.09") < run.cost <= Decimal("0.1")


async def test_a_cost_limit_that_cannot_be_kept_is_refused_before_an_approved_call_runs(make_agent):
    paid = []
    with FakeAPI([call("pay")]) as api:
        agent = make_agent(api, "unpriced", tools=[tool(lambda: paid.append(1), name="pay", approval=True)])
        run = await agent.run("Go")
        with pytest.raises(UsageError, match="no price"):
            await agent.resume(run, decisions={run.pending[0].id: Approve()}, limits=Limits(cost=1))
    assert paid == []


async def test_a_cancel_while_the_ending_is_being_stored_waits_for_it(make_agent, path):
    def lock_and_answer(body):
        db.execute("BEGIN IMMEDIATE")
        return "Done."

    with FakeAPI([lock_and_answer]) as api:
        agent = make_agent(api, journal=path)
        await agent.journal._store.put("made", b"")
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        task = asyncio.create_task(agent.run("Go"))
        while not db.in_transaction:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        task.cancel()
        asyncio.get_running_loop().call_later(0.1, db.close)
        await asyncio.wait([task])
        assert agent.journal.list("running") == []
    assert task.cancelled()
