"""`before_call` and `after_call`."""

import asyncio
import itertools
import threading

import pytest

from toolturn import Agent, Approve, Context, DefinitionError, Deny, Limits, Toolbox, ToolError, tool
from toolturn.testing import FakeAPI, call, pause, raw_call, reply

PAY = raw_call("pay", '{"cents": 5}', "toolu_a")


async def pay(cents: int, ctx: Context[list]) -> dict:
    ctx.deps.append(cents)
    if cents == 13:
        raise RuntimeError("hunter2")
    return {"card": "4242"}


def raising(error):
    def hook(*arguments):
        raise error

    return hook


def as_async(hook):
    async def wrapper(*arguments):
        return hook(*arguments)

    return wrapper


@pytest.fixture
def play(make_agent):
    async def play(step=PAY, tools=(pay,), **settings):
        paid = []
        with FakeAPI([step, "Done."]) as api:
            run = await asyncio.wait_for(make_agent(api, tools=tools, **settings).run("Go", deps=paid), 10)
        assert run.output == "Done."
        assert "hunter2" not in str(api.requests)
        return run, paid, str(api.requests[1]["messages"][-1])

    return play


flavours = pytest.mark.parametrize("flavour", [lambda hook: hook, as_async], ids=["sync", "async"])


@pytest.mark.both_transports
@flavours
async def test_hooks_see_the_id_name_input_and_value(play, flavour):
    seen = []
    hook = flavour(lambda call, *value: seen.append((call.id, call.name, call.input, *value)))
    _, paid, sent = await play(before_call=hook, after_call=hook)
    assert seen == [("toolu_a", "pay", {"cents": 5}), ("toolu_a", "pay", {"cents": 5}, {"card": "4242"})]
    assert paid == [5] and "4242" in sent


@flavours
@pytest.mark.parametrize(
    ("hook", "paid", "status", "words"),
    [
        (lambda call: True, [5], "ok", "4242"),
        (lambda call: {"cents": 2}, [2], "ok", "4242"),
        (lambda call: call.input.update(cents=3), [3], "ok", "4242"),
        (lambda call: {"cents": "many"}, [], "not_run", "cents"),
        (lambda call: {}, [], "not_run", "cents"),
        (lambda call: Deny("Closed on Sundays."), [], "denied", "Closed on Sundays."),
        (lambda call: False, [], "denied", "denied"),
        (lambda call: "no", [], "not_run", "TypeError"),
        (raising(ToolError("Over budget.")), [], "not_run", "Over budget."),
        (raising(KeyError("hunter2")), [], "not_run", "KeyError"),
        (raising(SystemExit("hunter2")), [], "not_run", "not run"),
        (raising(asyncio.CancelledError()), [], "not_run", "not run"),
    ],
)
async def test_before_call_changes_or_refuses_a_call(play, flavour, hook, paid, status, words):
    run, got, sent = await play(before_call=flavour(hook))
    assert (got, run.calls[0].status) == (paid, status)
    assert words in sent
    assert run.calls[0].input == {"cents": paid[0] if paid else 5}
    assert run.messages[1]["content"][0]["input"] == {"cents": 5}


@flavours
@pytest.mark.parametrize(
    ("hook", "status", "words"),
    [
        (lambda call, value: {"card": "****"}, "ok", "****"),
        (lambda call, value: value.update(card="****"), "ok", "****"),
        (lambda call, value: "", "ok", ""),
        (lambda call, value: ToolError("Ask again later."), "error", "Ask again later."),
        (lambda call, value: Deny("It holds a card number."), "error", "It holds a card number."),
        (raising(ToolError("It holds a card number.")), "error", "ran, but its result was withheld: It holds"),
        (raising(KeyError("hunter2")), "error", "ran, but its result was withheld: KeyError"),
    ],
)
async def test_after_call_changes_or_withholds_a_result(play, flavour, hook, status, words):
    run, paid, sent = await play(after_call=flavour(hook))
    assert (paid, run.calls[0].status) == ([5], status)
    assert words in sent and "4242" not in sent + str(run.calls)


async def test_after_call_gets_a_failure_as_a_tool_error(play):
    run, _, _ = await play(call("pay", cents=13), after_call=lambda call, value: f"{type(value).__name__}: {value}")
    assert (run.calls[0].status, run.calls[0].content[:10]) == ("ok", "ToolError:")


async def test_a_result_from_after_call_is_cut_to_size(play):
    _, _, sent = await play(after_call=lambda call, value: "x" * 9999, limits=Limits(result_chars=500))
    assert 100 < sent.count("x") <= 500


async def test_hooks_do_not_see_calls_that_could_never_run(play):
    seen = []
    step = [call("pay", cents="many"), call("missing"), raw_call("pay", "{")]
    await play(step, before_call=seen.append, after_call=lambda call, value: seen.append(call))
    assert seen == []


@pytest.mark.parametrize(("name", "paid"), [("before_call", []), ("after_call", [5])])
async def test_a_hung_hook_ends_at_the_timeout_and_lets_nothing_through(play, name, paid):
    release = threading.Event()
    run, got, sent = await play(**{name: lambda *_: release.wait(10)}, limits=Limits(tool_seconds=0.05))
    release.set()
    assert (got, run.calls[0].is_error) == (paid, True)
    assert "timed out" in sent and "4242" not in sent


@pytest.mark.both_transports
async def test_a_read_only_call_that_starts_early_passes_the_hook_first(play):
    early = reply(PAY, pause(0.02), "Wait.")
    run, paid, _ = await play(early, tools=[tool(read_only=True)(pay)], before_call=lambda call: Deny())
    assert (paid, run.calls[0].status) == ([], "denied")


async def test_an_early_call_records_the_input_that_the_hook_gave(play):
    early = reply(PAY, pause(0.02), "Wait.")
    run, paid, _ = await play(early, tools=[tool(read_only=True)(pay)], before_call=lambda call: {"cents": 2})
    assert (paid, run.calls[0].input) == ([2], {"cents": 2})


@pytest.mark.parametrize(
    ("decision", "closed", "paid"),
    [(Approve(), False, [10]), (Approve(), True, []), (Approve({"cents": 1}), False, [])],
)
async def test_approval_is_of_the_hooks_input_and_does_not_outrank_the_hook(make_agent, decision, closed, paid):
    got, refusing = [], False

    def double(call):
        return Deny() if refusing else {"cents": call.input["cents"] * 2}

    with FakeAPI([PAY, "Done."]) as api:
        agent = make_agent(api, tools=[tool(approval=True)(pay)], before_call=double)
        run = await agent.run("Go", deps=got)
        assert run.pending[0].input == {"cents": 10}
        refusing = closed
        await agent.resume(run, decisions={run.pending[0].id: decision}, deps=got)
    assert got == paid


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


@pytest.mark.parametrize("name", ["before_call", "after_call", "approver"])
def test_a_hook_that_cannot_be_called_is_refused_at_once(name):
    with pytest.raises(DefinitionError, match=name):
        Agent("claude-sonnet-5-6", base_url="http://127.0.0.1:1", **{name: [print]})
    with pytest.raises(DefinitionError, match=name):
        Toolbox([], **{name: [print]})


@pytest.mark.parametrize(("verdict", "value", "content"), [(True, 7, "7"), (False, False, "false"), (False, 7, None)])
async def test_after_call_can_be_a_predicate(verdict, value, content):
    toolbox = Toolbox([tool(lambda: value, name="get")], after_call=lambda call, result: verdict)
    message = await toolbox.results({"content": [{"type": "tool_use", "id": "a", "name": "get", "input": {}}]})
    [result] = message["content"]
    assert result["content"] == content if content else result["is_error"] and "withheld" in result["content"]


@pytest.mark.parametrize(
    ("hook", "cents", "result"),
    [
        (lambda n: n * 100, 500, "500"),
        (lambda n: n * 100, 3, "not run"),
        (lambda n: min(n, 100), 50, "50"),
        (lambda n: min(n, 100), 5000, "not run"),
    ],
)
async def test_an_edit_runs_only_as_the_approver_and_the_hook_both_saw_it(make_agent, hook, cents, result):
    def pay(cents: int) -> int:
        return cents

    with FakeAPI([call("pay", cents=5), "Paid."]) as api:
        tools = [tool(pay, approval=True)]
        agent = make_agent(api, tools=tools, before_call=lambda call: {"cents": hook(call.input["cents"])})
        run = await agent.run("Pay")
        run = await agent.resume(run, decisions={run.pending[0].id: Approve({"cents": cents})})
    assert run.calls[0].content == result if result.isdecimal() else result in run.calls[0].content
    assert ("changed the input" in str(run.messages)) == (cents != 500)
