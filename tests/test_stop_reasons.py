"""Replies that arrive whole and are still not what they should be. FakeAPI refuses any history that is not legal."""

import pytest

from toolturn import Context, RunIncomplete, check_history, tool
from toolturn.testing import FakeAPI, call, pause, raw_call, reply, thinking

pytestmark = pytest.mark.both_transports

PAY = call("pay", cents=1)
CUT = reply("Paying.", PAY, raw_call("pay", '{"cents": 12'), stop_reason="max_tokens")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
FALLBACK = {"type": "fallback", "from": {"model": "claude-sonnet-5-6"}, "to": {"model": "claude-opus-4-8"}}
WEB = {"type": "web_search_20250305", "name": "web_search"}
CODE = {"type": "code_execution_20260120", "name": "code_execution"}


async def pay(cents: int, ctx: Context[list]) -> str:
    ctx.deps.append(cents)
    return "paid"


@tool(read_only=True)
async def look() -> str:
    return "seen"


@pytest.fixture
def play(make_agent):
    """Runs a script to its end, then checks that the conversation can go on. Notes what happened on the run."""

    async def play(*script, tools=(), **settings):
        paid = []
        with FakeAPI([*script, "Next."]) as api:
            agent = make_agent(api, tools=[pay, look, *tools], **settings)
            async with agent.stream("Go", deps=paid) as stream:
                events = [event async for event in stream]
            run = stream.run
            run.requests, run.paid, run.events = list(api.requests), paid, events
            assert (len(run.requests), api.refused) == (len(script), [])
            assert (await agent.run("And now?", history=run, deps=paid)).output == "Next."
            assert api.refused == []
        if run.status != "done":
            with pytest.raises(RunIncomplete, match=run.status):
                run.output  # noqa: B018
        return run

    return play


def kinds(message):
    return [block["type"] for block in message["content"]]


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({}, [16_384, 32_768, 65_536, 65_536]),
        ({"model": "claude-haiku-4-5"}, [16_384, 32_768, 64_000, 64_000]),
        ({"model": "claude-opus-4-1"}, [16_384, 32_000, 32_000]),
        ({"max_tokens": 500}, [500, 500]),
    ],
)
async def test_a_cut_call_gets_more_tokens_and_then_the_model_is_told(play, settings, asked):
    run = await play(*[CUT] * (len(asked) - 1), "Too long.", **settings)
    assert [request["max_tokens"] for request in run.requests] == asked
    assert [len(request["messages"]) for request in run.requests] == [1] * (len(asked) - 1) + [3]
    assert [(each.status, "cut off" in each.content) for each in run.calls] == [("not_run", True)] * 2
    assert (run.output, run.paid) == ("Too long.", [])


async def test_a_cut_call_runs_once_when_it_comes_whole(play):
    run = await play(CUT, call("pay", cents=123), "Paid.")
    assert (run.paid, len(run.calls)) == ([123], 1)
    assert [event.text for event in run.events if event.type == "retract"] == ["Paying."]


async def test_no_result_comes_from_an_early_call_of_a_cut_reply(play):
    cut = reply(call("look"), pause(0.02), raw_call("pay", "{"), stop_reason="max_tokens")
    run = await play(cut, "Sorry.", max_tokens=500)
    assert [event.status for event in run.events if event.type == "result"] == ["not_run"] * 2


@pytest.mark.parametrize(
    ("step", "times", "status", "reason"),
    [
        (CUT, 5, "limit", "max_tokens"),
        (reply(SEARCH, stop_reason="max_tokens"), 5, "limit", "max_tokens"),
        (reply("It is", stop_reason="max_tokens"), 1, "limit", "max_tokens"),
        (reply(thinking("Hm"), stop_reason="max_tokens"), 1, "limit", "max_tokens"),
        (reply("It is", stop_reason="model_context_window_exceeded"), 1, "limit", "model_context_window_exceeded"),
        (reply(PAY, stop_reason="model_context_window_exceeded"), 1, "limit", "model_context_window_exceeded"),
        (reply(SEARCH, FOUND, stop_reason="pause_turn"), 21, "limit", "pause_turn"),
        (reply(stop_reason="pause_turn"), 21, "limit", "pause_turn"),
        (reply(PAY, stop_reason="end_turn"), 3, "failed", "stop_reason"),
        (reply(), 3, "failed", "empty_reply"),
        (reply(""), 3, "failed", "empty_reply"),
        (reply(" \n"), 3, "failed", "empty_reply"),
        (reply(thinking("Hm")), 3, "failed", "empty_reply"),
        (reply("One moment.", stop_reason="tool_use"), 3, "failed", "empty_reply"),
    ],
)
async def test_recovery_is_bounded_and_runs_nothing(play, step, times, status, reason):
    run = await play(*[step] * times)
    assert (run.status, run.reason, run.paid) == (status, reason, [])


@pytest.mark.parametrize(
    ("fields", "times", "status", "reason"),
    [
        ({"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": "cyber"}}, 1, "refused", "cyber"),
        ({"stop_reason": "refusal"}, 1, "refused", "refusal"),
        ({"stop_reason": "schema_enforcement_failed"}, 3, "failed", "schema_enforcement_failed"),
        ({"stop_reason": "server_timeout"}, 3, "failed", "server_timeout"),
        ({"stop_reason": "novelty"}, 1, "failed", "unknown stop reason novelty"),
    ],
)
async def test_a_void_reply_leaves_nothing_but_its_bill(play, fields, times, status, reason):
    run = await play(*[reply("Sure.", call("look"), PAY, "Done.", **fields)] * times)
    assert (run.status, run.reason, run.paid, run.calls) == (status, reason, [], [])
    assert (len(run.messages), run.usage.requests) == (1, times)
    assert [event.text for event in run.events if event.type == "retract"] == ["Sure.Done."] * times


async def test_faults_with_good_replies_between_them_do_not_add_up(play):
    run = await play(*[[], [], reply(PAY, stop_reason="schema_enforcement_failed"), PAY] * 2, ["", "Paid.", ""])
    assert (run.output, run.paid, kinds(run.messages[-1])) == ("Paid.", [1, 1], ["text"])


async def test_a_cut_answer_stays_readable_and_a_resume_gives_a_whole_one(make_agent):
    with FakeAPI([reply("It is", stop_reason="max_tokens"), reply("It is cold.", stop_reason="stop_sequence")]) as api:
        agent = make_agent(api)
        cut = await agent.run("Go")
        assert cut.messages[-1]["content"] == [{"type": "text", "text": "It is"}]
        assert (await agent.resume(cut)).output == "It is cold."


async def test_invalid_input_is_an_error_result_and_its_neighbours_run(play):
    texts = [
        '{"cents": 1',
        "{cents: 1}",
        '{"cents": 1,}',
        '{"cents": 1}{}',
        '{"cents": NaN}',
        "[1]",
        "null",
        "[" * 9999,
    ]
    run = await play([*(raw_call("pay", text) for text in texts), call("pay", cents=2)], "Paid.")
    assert [(each.is_error, "JSON" in each.content) for each in run.calls[:-1]] == [(True, True)] * len(texts)
    assert run.paid == [2]


async def test_empty_input_is_an_empty_object(play):
    run = await play([raw_call("look", ""), raw_call("look", " "), raw_call("pay", "")], "Seen.")
    assert [(each.input, each.status) for each in run.calls] == [({}, "ok"), ({}, "ok"), ({}, "not_run")]


async def test_calls_and_thinking_before_a_fallback_are_neither_run_nor_echoed(play):
    declined = [thinking("Hm"), "Well.", call("look"), pause(0.02), PAY, SEARCH, FALLBACK]
    run = await play([*declined, call("pay", cents=2)], "Paid.")
    assert (run.paid, kinds(run.messages[1])) == ([2], ["text", "fallback", "tool_use"])
    assert [len(event.calls) for event in run.events if event.type == "retract"] == [2]
    assert [event.name for event in run.events if event.type == "result"] == ["pay"]


async def test_a_paused_turn_is_sent_back_unchanged(play):
    novel = {"type": "novelty", "kept": [1, None]}
    run = await play(reply(novel, SEARCH, stop_reason="pause_turn"), [FOUND, "Cold."], tools=[WEB])
    assert run.requests[1]["messages"][1:] == [{"role": "assistant", "content": [novel, SEARCH]}]
    assert run.output == "Cold."


async def test_an_open_server_call_gets_results_only_and_the_container_is_carried(play):
    code = SEARCH | {"name": "code_execution", "input": {"code": "pay(1)"}}
    ran = {
        "type": "code_execution_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": {"type": "code_execution_result"},
    }
    box = {"id": "container_1", "expires_at": "2099-01-01T00:00:00Z"}
    run = await play(reply(code, PAY, container=box), PAY, [ran, "Paid."], tools=[CODE])
    assert [request.get("container") for request in run.requests] == [None, "container_1", "container_1"]
    assert [kinds(request["messages"][-1]) for request in run.requests[1:]] == [["tool_result"]] * 2
    assert run.paid == [1, 1]


@pytest.mark.parametrize(
    ("replies", "paid"),
    [
        ([[("same", 1), ("same", 2)]], [1, 2]),
        ([[("same", 1), ("same", 1)]], [1]),
        ([[("same", 1)], [("same", 2)], [("same", 3), ("same_2", 4)]], [1, 2, 3, 4]),
        ([[("a:b", 1), ("a_b", 2), ("", 3), ("a b", 4)]], [1, 2, 3, 4]),
        ([[("a", 1), ("a", 2), ("a_2", 3)]], [1, 2, 3]),
    ],
)
async def test_each_distinct_call_runs_once_whatever_its_id(play, replies, paid):
    script = [[raw_call("pay", f'{{"cents": {cents}}}', id) for id, cents in calls] for calls in replies]
    run = await play(*script, "Paid.")
    assert run.paid == [each.input["cents"] for each in run.calls] == paid
    assert check_history(run.messages) == []
