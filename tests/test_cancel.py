"""Stopping a run in each way there is, and talking to one that is under way."""

import asyncio
import signal
import sqlite3
import threading
import time

import pytest

from toolturn import Agent, Context, UsageError, check_history, tool
from toolturn.testing import FakeAPI, broken, call, error, pause, reply

both = pytest.mark.both_transports


async def quick() -> str:
    return "finished"


async def by_task(agent, ready):
    task = asyncio.create_task(agent.run("Go"))
    await ready()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    return raised.value.run


async def by_method(agent, ready):
    async with agent.stream("Go") as stream:
        await ready()
        stream.cancel()
        events = [event async for event in stream]
    assert events[-1].run is stream.run
    return stream.run


async def by_leaving(agent, ready):
    async with agent.stream("Go") as stream:
        await ready()
    return stream.run


async def by_raising(agent, ready):
    with pytest.raises(LookupError):
        async with agent.stream("Go") as stream:
            await ready()
            raise LookupError
    return stream.run


every_way = pytest.mark.parametrize("cancel", [by_task, by_method, by_leaving, by_raising])


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


@both
@every_way
async def test_each_open_call_gets_a_truthful_result_and_the_run_continues(make_agent, cancel):
    log = []

    async def slow() -> None:
        log.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            log.append("cleaned up")

    def polite(ctx: Context) -> str:
        log.append("started")
        while not ctx.cancelled:
            time.sleep(0.001)
        return "stopped at row 7"

    tools = [
        quick,
        slow,
        tool(name="read", read_only=True)(slow),
        polite,
        tool(name="gated", approval=True)(quick),
        tool(name="alone", exclusive=True)(quick),
    ]
    with FakeAPI([[call(name) for name in ("quick", "slow", "read", "polite", "gated", "alone")], "Stopped."]) as api:
        agent = make_agent(api, tools=tools)
        run = await cancel(agent, lambda: until(lambda: len(log) == 3))
        assert (run.status, log[3:], len(api.requests)) == ("cancelled", ["cleaned up"] * 2, 1)
        assert [each.status for each in run.calls] == ["ok", "unknown", "error", "ok", "not_run", "not_run"]
        assert (run.calls[0].content, run.calls[3].content) == ("finished", "stopped at row 7")
        assert (await agent.run("What happened?", history=run)).output == "Stopped."
    assert api.requests[1]["messages"][:3] == run.messages


@pytest.mark.parametrize("make_agent", ["direct", "async-anthropic", "sync-anthropic"], indirect=True)
@every_way
async def test_a_reply_that_is_cancelled_leaves_only_its_bill(make_agent, cancel):
    log = []

    @tool(read_only=True)
    async def look() -> None:
        log.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            log.append("cancelled")

    with FakeAPI([broken(call("look"), call("quick"), "And", how="stall"), "Fine."]) as api:
        agent = make_agent(api, tools=[look, quick])
        run = await cancel(agent, lambda: until(lambda: log))
        assert (run.status, run.calls, run.usage.requests, log) == ("cancelled", [], 1, ["started", "cancelled"])
        assert (await agent.resume(run)).output == "Fine."
    assert api.requests[0] == api.requests[1]


@both
@every_way
async def test_the_wait_for_a_retry_can_be_cancelled(make_agent, cancel, caplog):
    caplog.set_level("INFO", "toolturn")
    with FakeAPI([error(429, headers={"retry-after": 200})]) as api:
        run = await cancel(make_agent(api), lambda: until(lambda: "Retry 1" in caplog.text))
    assert run.status == "cancelled"


@both
@pytest.mark.parametrize("twice", [False, True])
async def test_tools_that_will_not_stop_are_left_as_unknown(make_agent, monkeypatch, twice):
    monkeypatch.setattr("toolturn.tools.runner.GRACE_SECONDS", 100 if twice else 0.02)
    contexts, release = [], threading.Event()

    def deaf(ctx: Context) -> str:
        contexts.append(ctx)
        release.wait(10)
        return "late"

    with FakeAPI([call("deaf"), call("deaf"), "Unsure."]) as api:
        agent = make_agent(api, tools=[deaf])
        task = asyncio.create_task(agent.run("Go"))
        await until(lambda: contexts)
        task.cancel()
        await until(lambda: contexts[0].cancelled)
        if twice:
            task.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
        release.set()
        run = await agent.resume(raised.value.run)
    assert [each.status for each in run.calls] == ["unknown", "not_run"]


@both
async def test_a_timeout_around_a_run_is_a_timeout_error_that_holds_the_run(make_agent):
    with FakeAPI(lambda body: broken(how="stall")) as api, pytest.raises(TimeoutError) as raised:
        await asyncio.wait_for(make_agent(api).run("Go"), 0.02)
    assert raised.value.__cause__.run.status == "cancelled"


@both
async def test_no_call_starts_after_cancel(make_agent):
    ran = []

    async def first() -> str:
        stream.cancel()
        return "finished"

    with FakeAPI([[call("first"), call("second")]]) as api:
        async with make_agent(api, tools=[first, tool(name="second")(lambda: ran.append(1))]).stream("Go") as stream:
            [event async for event in stream]
    assert (stream.run.status, [each.status for each in stream.run.calls], ran) == ("cancelled", ["ok", "not_run"], [])


@pytest.mark.parametrize("make_agent", ["direct", "sync-anthropic"], indirect=True)
@pytest.mark.parametrize("streamed", [False, True])
def test_ctrl_c_in_a_sync_run_carries_a_run_that_continues(make_agent, streamed):
    def work(ctx: Context) -> str:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while not ctx.cancelled:
            time.sleep(0.001)
        return "stopped at row 7"

    def go(agent):
        if not streamed:
            agent.run_sync("Go")
        with agent.stream_sync("Go") as stream:
            list(stream)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    with FakeAPI([[pause(0.02), call("work")], "Stopped."]) as api:
        agent = make_agent(api, tools=[work])
        with pytest.raises(KeyboardInterrupt) as raised:
            go(agent)
        signal.signal(signal.SIGINT, previous)
        run = raised.value.run
        assert (run.status, run.calls[0].content) == ("cancelled", "stopped at row 7")
        assert agent.run_sync("Well?", history=run).output == "Stopped."


def test_a_sync_stream_takes_words_and_can_be_left():
    with FakeAPI(["One.", broken("Tw", how="stall")]) as api:
        with Agent("claude-sonnet-5-6", base_url=api.url, api_key="dummy").stream_sync("Go") as stream:
            next(stream)
            stream.say("More")
            next(event for event in stream if event.type == "text" and event.text == "T")
        assert stream.run.status == "cancelled"
        assert stream.run.messages[-1]["content"] == [{"type": "text", "text": "More"}]


# say


@both
async def test_what_is_said_while_tools_run_follows_their_results(make_agent):
    async def work() -> str:
        stream.say("In euros.")
        await asyncio.to_thread(stream.say, "Rounded.")
        return "worked"

    with FakeAPI([[call("work"), call("quick")], "12 euros."]) as api:
        async with make_agent(api, tools=[work, quick]).stream("Go") as stream:
            [event async for event in stream]
    sent = [block.get("text") or block["content"] for block in api.requests[1]["messages"][-1]["content"]]
    assert (sent, stream.run.output) == (["worked", "finished", "In euros.", "Rounded."], "12 euros.")


@both
async def test_what_is_said_during_the_answer_gets_an_answer_and_later_words_are_refused(make_agent):
    with FakeAPI(["A", "B"]) as api:
        async with make_agent(api).stream("Go") as stream:
            async for event in stream:
                if event.type == "text" and event.text == "A":
                    await asyncio.sleep(0.01)
                    stream.say("And?")
            with pytest.raises(UsageError, match="has ended"):
                stream.say("Too late.")
    assert [message["content"][0]["text"] for message in stream.run.messages[1:]] == ["A", "And?", "B"]


@both
@pytest.mark.parametrize("cancel", [False, True])
async def test_what_is_said_during_a_server_call_waits_for_its_result(make_agent, cancel):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}

    async def work() -> str:
        stream.say("In euros.")
        if cancel:
            stream.cancel()
        return "worked"

    with FakeAPI([reply(search, call("work")), *([] if cancel else [[found, "$13."]]), "12 euros.", "Yes."]) as api:
        agent = make_agent(api, tools=[work, {"type": "web_search_20250305", "name": "web_search"}])
        async with agent.stream("Go") as stream:
            [event async for event in stream]
        run = await agent.run("Well?", history=stream.run) if cancel else stream.run
        await agent.run("Sure?", history=run)
    assert (run.output, str(run.messages).count("In euros.")) == ("12 euros.", 1)
    assert check_history(api.requests[-1]["messages"]) == []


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
