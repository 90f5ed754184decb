"""Failures of the network, the API and tools, and histories from elsewhere."""

import asyncio
import copy
import itertools
import json
import pickle
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import pytest
from conftest import shown

from toolturn import APIError, Context, Limits, ToolError, UsageError, check_history, tool
from toolturn.testing import FakeAPI, broken, call, error, pause, raw, reply, thinking

pytestmark = pytest.mark.usefixtures("quick_retries")
both = pytest.mark.both_transports
streams = pytest.mark.parametrize(
    "make_agent", ["direct", "async-anthropic", "sync-anthropic", "async-bedrock", "sync-bedrock"], indirect=True
)


def pay(cents: int, ctx: Context[list]) -> str:
    ctx.deps.append(cents)
    return "paid"


async def watch(agent, **arguments):
    async with agent.stream("Go", **arguments) as stream:
        events = [event async for event in stream]
    return stream.run, events


@pytest.fixture
def waits(monkeypatch):
    """The delays before retries, which are noted and not waited out."""
    delays, sleep, here = [], asyncio.sleep, threading.current_thread()

    async def note(seconds):
        if seconds and threading.current_thread() is here:
            delays.append(seconds)
            seconds = 0
        await sleep(seconds)

    monkeypatch.setattr("toolturn.loop.asking.FIRST_DELAY", 0.5)
    monkeypatch.setattr(asyncio, "sleep", note)
    return delays


# Before the reply


@both
async def test_passing_failures_are_retried_with_the_same_request(make_agent):
    failures = [
        *map(error, (408, 409, 429, 500, 502, 503, 504, 529)),
        *(error(429, code=code) for code in ("ramp_limit_exceeded", "schema_compilation_rate_limit_exceeded")),
        *(error(529, headers={"retry-after": junk}) for junk in ("soon", -1, "nan", "1 Jan 99999999999 00:00 GMT")),
        error(400, headers={"x-should-retry": "true"}),
        raw("<h1>Bad Gateway</h1>", 502, "text/html"),
        raw(b"\xff\xfe", 503),
        raw("[]", 500, "application/json"),
        raw("", 200),
        broken(how="drop"),
        broken(how="html"),
    ]
    with FakeAPI([step for failure in failures for step in (failure, "Fine.")]) as api:
        agent = make_agent(api)
        for failure in failures:
            assert (await agent.run("Go")).output == "Fine.", failure
    assert api.requests == [api.requests[0]] * 2 * len(failures)


@both
async def test_lasting_failures_raise_at_once_with_a_run_that_resumes(make_agent):
    failures = [
        *map(error, (400, 401, 402, 403, 404, 413, 422)),
        error(429, code="enforced_spend_limit_reached"),
        error(529, headers={"x-should-retry": "false"}),
        error(429, headers={"retry-after": 3600}),
        error(307, headers={"location": "/v1/messages"}),
    ]
    with FakeAPI([step for failure in failures for step in (call("pay", cents=1), failure, "Paid.")]) as api:
        agent = make_agent(api, tools=[pay])
        for failure in failures:
            paid = []
            with pytest.raises(APIError, match=failure.message) as raised:
                await agent.run("Go", deps=paid)
            got = raised.value
            assert (got.status, got.type, got.code) == (failure.status, failure.type, failure.code)
            assert got.request_id == f"req_{len(api.requests):08}"
            assert (got.run.status, got.run.reason) == ("failed", failure.type)
            assert (await agent.resume(got.run, deps=paid)).output == "Paid."
            assert paid == [1]


@both
@pytest.mark.parametrize(("limits", "attempts"), [(Limits(), 5), (Limits(retries=0), 1)])
async def test_retries_are_bounded_and_a_resumed_run_gets_new_ones(make_agent, limits, attempts):
    with FakeAPI([error(529)] * (2 * attempts - 1) + ["Fine."]) as api:
        agent = make_agent(api, limits=limits)
        with pytest.raises(APIError, match="529") as raised:
            await agent.run("Go")
        assert len(api.requests) == attempts
        assert (await agent.resume(raised.value.run)).output == "Fine."


@both
async def test_each_request_has_its_own_retries_and_they_are_not_turns(make_agent):
    with FakeAPI([error(500), call("pay", cents=1), broken("It"), "Paid."]) as api:
        run = await make_agent(api, tools=[pay], limits=Limits(retries=1, turns=2)).run("Go", deps=[])
    assert run.output == "Paid."


@both
async def test_backoff_doubles_to_a_cap_with_jitter(make_agent, waits):
    with FakeAPI([error(529)] * 7 + ["Fine."]) as api:
        await make_agent(api, limits=Limits(retries=7)).run("Go")
    shares = [delay / most for delay, most in zip(waits, (0.5, 1, 2, 4, 8, 8, 8), strict=True)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len(set(shares)) == 7


@both
async def test_retry_after_is_obeyed_in_every_form(make_agent, waits):
    date = formatdate(time.time() + 100, usegmt=True)
    headers = [{"retry-after": 30}, {"retry-after-ms": 20, "retry-after": 1}, {"retry-after": date}]
    with FakeAPI([*(error(503, headers=each) for each in headers), "Fine."]) as api:
        await make_agent(api).run("Go")
    assert all(least <= delay <= least * 1.3 for delay, least in zip(waits, (30, 0.02, 80), strict=True))


@both
async def test_no_request_is_sent_before_a_rate_limit_has_passed(make_agent):
    times = []

    def model(body):
        times.append(time.monotonic())
        return "Fine." if times[1:] else error(429, headers={"retry-after-ms": 100})

    with FakeAPI(model) as api:
        await make_agent(api).run("Go")
    assert times[1] - times[0] >= 0.1


@both
async def test_a_wait_past_the_time_limit_is_not_begun(make_agent, waits):
    with FakeAPI([error(429, headers={"retry-after": 60})]) as api:
        run = await make_agent(api, limits=Limits(seconds=30)).run("Go")
    assert (run.status, run.reason, waits) == ("limit", "seconds", [])


@both
async def test_another_runs_rate_limit_does_not_hold_a_run_past_its_time_limit(make_agent):
    with FakeAPI([error(429, headers={"retry-after": 3})]) as api:
        agent = make_agent(api, limits=Limits(seconds=0.2))
        assert [(await agent.run("Go")).reason for _ in range(2)] == ["seconds"] * 2


@both
async def test_a_refused_connection_is_retried_and_can_be_resumed(make_agent, waits):
    with FakeAPI([]) as gone:
        agent = make_agent(gone)
    with pytest.raises(APIError, match="connection") as raised:
        await agent.run("Go")
    assert len(waits) == 4
    with FakeAPI(["Back."], port=int(gone.url.rpartition(":")[2])):
        assert (await agent.resume(raised.value.run)).output == "Back."


# In mid-stream


@streams
@pytest.mark.parametrize("how", ["error", "drop", "eof", "stall", "malformed", "html"])
async def test_a_broken_reply_is_discarded_retracted_billed_and_asked_again(make_agent, how):
    paid, cancelled = [], threading.Event()

    @tool(read_only=True)
    async def look() -> str:
        try:
            await asyncio.sleep(3)
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return "seen"

    def again(body):
        assert cancelled.wait(2)
        return reply("Right.", usage={"input_tokens": 7})

    blocks = ["Wrong.", call("look"), call("pay", cents=1), pause(0.02), "More"]
    with FakeAPI([broken(*blocks, how=how, usage={"input_tokens": 100}), again]) as api:
        limits = Limits(idle_seconds=0.25) if how == "stall" else Limits()
        run, events = await watch(make_agent(api, tools=[look, pay], limits=limits), deps=paid)
    assert run.output == shown(events) == "Right."
    assert api.requests[0] == api.requests[1]
    assert (paid, run.calls, len(run.messages)) == ([], [], 2)
    assert (run.usage.input_tokens, run.usage.requests) == (107, 2)
    told = [event for event in events if event.type in ("retract", "notice", "result")]
    assert [event.type for event in told] == ["retract", "notice"]
    assert told[0].calls == [event.id for event in events if event.type == "call"]


@streams
async def test_an_error_event_that_will_not_pass_is_not_retried(make_agent):
    with FakeAPI([broken("It", type="invalid_request_error")]) as api, pytest.raises(APIError) as raised:
        await make_agent(api).run("Go")
    assert raised.value.run.messages == [{"role": "user", "content": "Go"}]


@both
async def test_silence_is_a_stall_and_a_slow_reply_is_not(make_agent):
    slow = [block for _ in range(4) for block in (pause(0.07), "a")]
    with FakeAPI([broken(how="stall"), slow]) as api:
        assert (await make_agent(api, limits=Limits(idle_seconds=0.2)).run("Go")).output == "aaaa"


@both
async def test_the_finished_result_of_a_discarded_early_call_is_not_reused(make_agent):
    numbers = itertools.count(1)

    @tool(read_only=True)
    async def look() -> str:
        return f"look {next(numbers)}"

    same = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    with FakeAPI([broken(same, pause(0.05), "And"), same, "Seen."]) as api:
        run = await make_agent(api, tools=[look]).run("Go")
    assert [each.content for each in run.calls] == ["look 2"]


@both
async def test_events_unknown_or_after_the_end_are_skipped(make_agent):
    events = [
        {"type": "message_start", "message": {"content": [], "usage": {}}},
        {"type": "novelty", "index": 9},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Fine."}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "novel_delta"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
        {"type": "error", "error": {"type": "overloaded_error"}},
    ]
    lines = [": a comment\r\n\r\n", "event: proxy\ndata: not json\n\n", *(f"data:{json.dumps(e)}\n\n" for e in events)]
    with FakeAPI([raw([*lines, pause(60)])]) as api:
        assert (await make_agent(api).run("Go")).output == "Fine."


# Tools that hang


@pytest.fixture
def stuck():
    release = threading.Event()
    yield release.wait
    release.set()


@both
@pytest.mark.parametrize("flavour", ["sync", "async"])
@pytest.mark.parametrize(
    ("options", "statuses", "words"),
    [
        ({}, ["unknown", "not_run", "ok"], "effect is unknown"),
        ({"idempotent": True}, ["unknown", "ok", "ok"], "safe to call again"),
        ({"read_only": True}, ["error", "ok", "ok"], "gave no result"),
    ],
)
async def test_a_hung_tool_times_out_and_is_repeated_only_if_safe(make_agent, stuck, flavour, options, statuses, words):
    contexts = []

    def send_sync(cents: int, ctx: Context, memo: str = "") -> str:
        contexts.append(ctx)
        return stuck() if len(contexts) == 1 else "sent"

    async def send_async(cents: int, ctx: Context, memo: str = "") -> str:
        contexts.append(ctx)
        return await asyncio.Event().wait() if len(contexts) == 1 else "sent"

    send = tool(name="send", timeout=0.08, **options)(send_sync if flavour == "sync" else send_async)
    with FakeAPI([call("send", cents=5), call("send", memo="", cents=5.0), call("send", cents=6), "Unsure."]) as api:
        run = await make_agent(api, tools=[send], limits=Limits(parallel=1)).run("Go")
    assert [each.status for each in run.calls] == statuses
    assert [ctx.cancelled for ctx in contexts] == [True] + [False] * statuses.count("ok")
    first = run.messages[2]["content"][0]
    assert first["is_error"] and "timed out" in first["content"] and words in first["content"]


@pytest.mark.parametrize("flavour", ["sync", "async"])
async def test_a_result_that_came_in_time_outlives_a_blocked_loop(make_agent, flavour):
    blocked = threading.Event()

    def send_sync() -> str:
        blocked.wait(5)
        return "sent"

    async def send_async() -> str:
        return await asyncio.sleep(0.01, "sent")

    async def hog() -> None:
        blocked.set()
        time.sleep(0.25)

    send = tool(name="send", timeout=0.1)(send_sync if flavour == "sync" else send_async)
    with FakeAPI([[call("send"), call("hog")], "Sent."]) as api:
        run = await make_agent(api, tools=[send, hog]).run("Go")
    assert (run.calls[0].status, run.calls[0].content) == ("ok", "sent")


async def test_a_tool_that_starts_late_has_its_full_time(make_agent):
    @tool(timeout=0.2)
    async def send() -> str:
        return await asyncio.sleep(0.01, "sent")

    async def slow_check(call):
        time.sleep(0.25)

    with FakeAPI([call("send"), "Sent."]) as api:
        run = await make_agent(api, tools=[send], before_call=slow_check).run("Go")
    assert (run.calls[0].status, run.calls[0].content) == ("ok", "sent")


@both
async def test_an_unknown_effect_is_not_repeated_after_a_resume(make_agent, stuck):
    hang = tool(name="hang")(lambda: stuck())
    with FakeAPI([call("hang"), error(400), call("hang"), "Unsure."]) as api:
        agent = make_agent(api, tools=[hang], limits=Limits(tool_seconds=0.02))
        with pytest.raises(APIError) as raised:
            await agent.run("Go")
        run = await agent.resume(raised.value.run)
    assert [each.status for each in run.calls] == ["unknown", "not_run"]


@both
async def test_stuck_threads_do_not_hold_up_later_calls(make_agent, stuck):
    @tool(timeout=0.05)
    def hang(number: int) -> None:
        stuck()

    with FakeAPI([[call("hang", number=n) for n in range(40)], call("pay", cents=1), "Paid."]) as api:
        run = await make_agent(api, tools=[hang, pay]).run("Go", deps=[])
    assert [each.status for each in run.calls] == ["unknown"] * 40 + ["ok"]


@both
async def test_calls_are_refused_while_an_exclusive_one_is_stuck(make_agent):
    paid, release = [], threading.Event()
    hang = tool(name="hang", exclusive=True, timeout=0.02)(lambda: release.wait(10))

    def unstick(body):
        release.set()
        return [pause(0.1), call("pay", cents=3)]

    with FakeAPI([[call("hang"), call("pay", cents=1)], call("pay", cents=2), unstick, "Paid."]) as api:
        run = await make_agent(api, tools=[hang, pay]).run("Go", deps=paid)
    assert [each.status for each in run.calls] == ["unknown", "not_run", "not_run", "ok"]
    assert "hang" in run.calls[1].content
    assert paid == [3]


def test_a_stuck_thread_does_not_hold_up_the_exit_of_the_process():
    program = """if True:
        import sys, threading, toolturn
        hang = toolturn.tool(name="hang", timeout=0.01)(lambda: threading.Event().wait())
        agent = toolturn.Agent("claude-sonnet-5-6", tools=[hang], base_url=sys.argv[1], api_key="dummy")
        print(agent.run_sync("Go").output)
    """
    with FakeAPI([call("hang"), "Unsure."]) as api:
        ended = subprocess.run([sys.executable, "-c", program, api.url], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "Unsure.\n", "")


@both
@pytest.mark.parametrize("flavour", ["sync", "async"])
async def test_whatever_a_tool_raises_is_a_result_without_its_text(make_agent, flavour):
    kinds = [RuntimeError, SystemExit, StopIteration, TimeoutError, asyncio.CancelledError, GeneratorExit, UsageError]

    def fail_sync(number: int) -> None:
        raise kinds[number]("hunter2")

    async def fail_async(number: int) -> None:
        fail_sync(number)

    fail = tool(name="fail")(fail_sync if flavour == "sync" else fail_async)
    with FakeAPI([[call("fail", number=n) for n in range(len(kinds))], "Sorry."]) as api:
        run = await asyncio.wait_for(make_agent(api, tools=[fail]).run("Go"), 10)
    assert [each.is_error for each in run.calls] == [True] * len(kinds)
    assert "hunter2" not in str(api.requests)


# Models that go round in circles


@both
async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped(make_agent):
    def fail() -> None:
        raise ToolError("No such order.")

    with FakeAPI(lambda body: call("fail")) as api:
        run = await make_agent(api, tools=[fail]).run("Go")
    assert (run.status, run.reason, len(api.requests)) == ("limit", "turns", 50)
    assert ["repeated" in each.content for each in run.calls] == [False] * 2 + [True] * 48
    assert check_history(run.messages) == []


@both
@pytest.mark.parametrize("fails", [False, True])
async def test_polling_a_tool_whose_answers_change_is_not_a_loop(make_agent, fails):
    answers = [f"{percent}% done" for percent in range(6)]
    left = iter(answers)

    def poll() -> str:
        if fails:
            raise ToolError(next(left))
        return next(left)

    with FakeAPI([call("poll")] * 6 + ["Ready."]) as api:
        run = await make_agent(api, tools=[poll]).run("Go")
    assert [each.content for each in run.calls] == answers


@both
async def test_a_run_at_its_turn_limit_goes_on_with_a_higher_one(make_agent):
    paid = []
    with FakeAPI([call("pay", cents=1), call("pay", cents=2), "Paid."]) as api:
        agent = make_agent(api, tools=[pay], limits=Limits(turns=2))
        run = await agent.resume(await agent.run("Go", deps=paid), deps=paid)
        assert (run.status, run.reason, len(api.requests)) == ("limit", "turns", 2)
        assert (await agent.resume(run, limits=Limits(turns=3), deps=paid)).output == "Paid."
    assert paid == [1, 2]


# Histories from elsewhere

HI = {"role": "user", "content": "Hi"}
USE = {"type": "tool_use", "id": "toolu_a", "name": "pay", "input": {"cents": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_a", "content": "paid"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_a", "name": "web_search", "input": {"query": "x"}}


def turns(*contents):
    return [HI, *({"role": ("assistant", "user")[n % 2], "content": each} for n, each in enumerate(contents))]


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


@both
async def test_a_history_of_sdk_objects_with_an_open_call_is_closed_truthfully(make_agent):
    import anthropic

    paid = []
    with FakeAPI([["Paying.", call("pay", cents=1)], "Unsure.", "Unsure."]) as api:
        async with anthropic.AsyncAnthropic(base_url=api.url, api_key="dummy") as client:
            message = await client.messages.create(model="claude-sonnet-5-6", max_tokens=99, messages=[HI])
        for last in (message, {"role": "assistant", "content": message.content}):
            await make_agent(api, tools=[pay]).run("Well?", history=[HI, last], deps=paid)
    assert api.requests[1] == api.requests[2]
    result = api.requests[1]["messages"][2]["content"][0]
    assert (result["tool_use_id"], result["is_error"], paid) == (message.content[1].id, True, [])
    assert "unknown whether it ran" in result["content"]


@both
async def test_histories_are_mended_without_loss_and_the_callers_copy_is_kept(make_agent):
    marked = [text(f"keep {n}", cache_control={"type": "ephemeral"}) for n in range(6)]
    histories = [
        turns([USE], [text("keep"), RESULT]),
        turns([USE], "keep"),
        turns([text(""), text("keep")]),
        turns([], "keep"),
        turns([USE], [RESULT | {"content": "", "is_error": True}], "keep"),
        turns([text("keep"), SEARCH]),
        turns([USE | {"id": "call:1"}], [RESULT | {"tool_use_id": "call:1"}], "keep"),
        turns([USE], [RESULT | {"content": "keep 1"}, RESULT | {"content": "keep 2"}]),
        turns("Hello", marked),
    ]
    with FakeAPI(lambda body: "Fine.") as api:
        agent = make_agent(api, tools=[pay])
        for history in histories:
            before = copy.deepcopy(history)
            assert (await agent.run("Well?", history=history)).output == "Fine."
            sent = str(api.requests[-1]["messages"])
            assert (sent.count("keep"), sent.count("Well?"), history) == (str(history).count("keep"), 1, before)


@both
async def test_a_prompt_can_answer_the_open_calls_of_a_history(make_agent):
    with FakeAPI(["Paid."]) as api:
        await make_agent(api, tools=[pay]).run([RESULT], history=turns([USE]))
    assert api.requests[0]["messages"] == turns([USE], [RESULT])


@pytest.mark.parametrize(
    "history",
    [
        "Hi",
        HI,
        ["Hi"],
        7,
        [{"role": "tool", "content": "paid"}],
        [{"role": "user"}],
        turns([{"type": "tool_use", "name": "pay", "input": {}}]),
    ],
)
async def test_a_history_that_needs_a_guess_is_refused_before_any_request(make_agent, history):
    with FakeAPI([]) as api, pytest.raises(UsageError, match=r"history|messages"):
        await make_agent(api, tools=[pay]).run("Well?", history=history)


@both
@pytest.mark.parametrize("change", [{"system": "Be brief."}, {"tools": []}])
async def test_thinking_bound_to_another_prefix_is_dropped_for_good(make_agent, change):
    script = [[thinking("old"), "One."], [thinking("new"), "Two."], "Three."]
    with FakeAPI(script) as api:
        first = await make_agent(api, tools=[pay]).run("Go")
        agent = make_agent(api, **{"tools": [pay], "limits": Limits(retries=0)} | change)
        second = await agent.run("Again", history=first)
        third = await agent.run("Once more", history=second)
    assert len(api.refused) <= 1
    assert [b["thinking"] for m in third.messages[1::2] for b in m["content"] if "thinking" in b] == ["new"]
    assert "old" in str(first.messages)


@both
async def test_thinking_before_an_edit_is_kept(make_agent):
    with FakeAPI([[thinking("early"), "One."], [thinking("late"), "Two."], "Three."]) as api:
        agent = make_agent(api)
        history = (await agent.run("Again", history=await agent.run("Go"))).messages
        history[2]["content"] = "Edited"
        await agent.run("Once more", history=history)
    assert "early" in str(api.requests[-1]) and "late" not in str(api.requests[-1])


@both
async def test_a_refusal_of_thinking_that_is_not_there_is_raised(make_agent):
    refusal = error(400, message="messages.7.content.3: The block is bound to a different conversation")
    with FakeAPI([refusal]) as api, pytest.raises(APIError, match="bound"):
        await make_agent(api).run("Go")


async def test_an_api_error_can_cross_to_another_process(make_agent):
    with FakeAPI([error(402)]) as api, pytest.raises(APIError) as caught:
        await make_agent(api).run("Go")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.status, copy.type) == (str(caught.value), 402, "billing_error")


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


@pytest.mark.parametrize(
    "block",
    [
        call(""),
        {"type": "tool_result", "tool_use_id": "toolu_9", "content": "Paid."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "compaction", "content": ""},
    ],
)
async def test_a_block_that_the_api_would_not_take_back_does_not_break_the_history(make_agent, block):
    with FakeAPI([[block, call("look")], "Done."]) as api:
        run = await make_agent(api, tools=[tool(lambda: "Seen.", name="look")]).run("Go")
    assert (run.output, run.calls[-1].content, api.refused) == ("Done.", "Seen.", [])
