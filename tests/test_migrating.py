"""Each comparison with the SDK's runner in docs/migrating.md, on both sides. If the SDK changes, change the page."""

import asyncio
import threading

import anthropic
import pytest
from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import ToolError as SDKToolError
from pydantic import StrictInt

from toolturn import Agent, Blocks, Limits, RunIncomplete, ToolError, tool
from toolturn.testing import FakeAPI, broken, call, raw_call, reply

pytestmark = pytest.mark.usefixtures("quick_retries")

MODEL = "claude-sonnet-5-6"
REQUEST = {"model": MODEL, "max_tokens": 1000, "messages": [{"role": "user", "content": "Go."}]}


def runner(api, *functions, **options):
    with anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        tools = [beta_tool(function) for function in functions]
        return client.beta.messages.tool_runner(**REQUEST, tools=tools, **options).until_done()


def agent(api, *functions, **options):
    return Agent(MODEL, tools=functions, base_url=api.url, api_key="dummy", **options).run_sync("Go.")


def result(side, function, step=None, **options):
    """The result block that the model gets for one call."""
    with FakeAPI([step or call(function.__name__), "Done."]) as api:
        side(api, function, **options)
    return api.requests[-1]["messages"][-1]["content"][0]


def giving(value):
    def act():
        """Act."""
        if isinstance(value, Exception):
            raise value
        return value

    return act


@pytest.fixture
def pay():
    def pay(cents: int, note: str = "") -> str:
        """Pay."""
        pay.made.append((cents, note))
        return "Paid."

    pay.made = []
    return pay


async def test_several_calls_in_one_reply():
    steps = []

    async def work() -> str:
        """Work."""
        steps.append("in")
        await asyncio.sleep(0.05)
        steps.append("out")
        return "Worked."

    script = [[call("work"), call("work")], "Done."]
    with FakeAPI(script) as api:
        async with anthropic.AsyncAnthropic(base_url=api.url, api_key="dummy") as client:
            await client.beta.messages.tool_runner(**REQUEST, tools=[beta_async_tool(work)]).until_done()
    assert steps == ["in", "out", "in", "out"]

    for options, expected in [({}, ["in", "in", "out", "out"]), ({"limits": Limits(parallel=1)}, steps.copy())]:
        steps.clear()
        with FakeAPI(script) as api:
            agent(api, work, **options)
        assert steps == expected


@pytest.mark.parametrize(("eagerly", "held", "runs"), [(False, False, 0), (True, False, 1), (True, True, 0)])
def test_the_runner_starts_a_call_early_as_an_option(pay, eagerly, held, runs):
    with (
        FakeAPI([broken(call("pay", cents=1), "And")]) as api,
        anthropic.Anthropic(base_url=api.url, api_key="dummy") as client,
        pytest.raises(anthropic.APIStatusError),
    ):
        loop = client.beta.messages.tool_runner(
            **REQUEST, tools=[beta_tool(pay)], stream=True, run_tools_eagerly=eagerly
        )
        for stream in loop:
            for event in stream:
                if held and event.type == "content_block_start" and event.content_block.type == "tool_use":
                    loop.defer_tool_call(event.content_block)
    assert len(pay.made) == runs


@pytest.mark.parametrize("read_only", [True, False])
async def test_toolturn_starts_a_call_early_if_it_is_read_only(read_only):
    started = asyncio.Event()

    @tool(read_only=read_only)
    async def look() -> None:
        """Look."""
        started.set()

    with FakeAPI([broken(call("look"), "And", how="stall")]) as api:
        async with Agent(MODEL, tools=[look], base_url=api.url).stream("Go.") as stream:
            while (await anext(stream)).type != "text":
                pass
            await asyncio.sleep(0.05)
            assert started.is_set() == read_only


def test_a_tool_raises():
    crash = giving(RuntimeError("secret"))
    assert result(runner, crash)["content"] == "RuntimeError('secret')"
    assert result(agent, crash)["content"] == "The tool failed with an unexpected RuntimeError."
    assert result(runner, giving(SDKToolError("Chosen.")))["content"] == "Chosen."
    assert result(agent, giving(ToolError("Chosen.")))["content"] == "Chosen."
    assert result(agent, giving(SDKToolError("Chosen.")))["content"] == "Chosen."


def test_a_tool_returns_a_dict():
    with FakeAPI([call("act")]) as api, pytest.raises(anthropic.BadRequestError):
        runner(api, giving({"a": 1}))
    assert result(agent, giving({"a": 1}))["content"] == '{"a":1}'


def test_a_tool_returns_blocks():
    blocks = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    assert result(runner, giving(blocks))["content"] == result(agent, giving(Blocks(blocks)))["content"] == blocks
    assert result(agent, giving(blocks))["content"].startswith('[{"type":"text"')


def test_a_long_result():
    long = giving("x" * 300_000)
    assert len(result(runner, long)["content"]) == 300_000
    assert len(result(agent, long)["content"]) <= Limits().result_chars


def test_true_for_an_int(pay):
    def strict(cents: StrictInt) -> str:
        """Pay."""
        return "Paid."

    assert result(agent, pay, call("pay", cents=True))["is_error"]
    assert result(runner, strict, call("strict", cents=True))["is_error"]
    assert pay.made == []
    result(runner, pay, call("pay", cents=True))
    assert repr(pay.made) == "[(1, '')]"


def test_streamed_input_that_is_cut_short(pay):
    cut = raw_call("pay", '{"cents": 5, "note": "only i')
    assert result(agent, pay, cut)["is_error"]
    assert pay.made == []
    result(runner, pay, cut, stream=True)
    assert pay.made == [(5, "")]


def test_a_call_cut_off_by_max_tokens(pay):
    cut = reply(raw_call("pay", '{"cents": 5, "note": "only i'), stop_reason="max_tokens")
    with FakeAPI([cut]) as api:
        assert runner(api, pay).stop_reason == "max_tokens"
    with FakeAPI([cut, call("pay", cents=5, note="only if"), "Done."]) as api:
        agent(api, pay)
    assert pay.made == [(5, "only if")]


def test_an_answer_cut_off_by_max_tokens(pay):
    with FakeAPI([reply("It is", stop_reason="max_tokens")] * 2) as api:
        message, run = runner(api, pay), agent(api, pay)
    assert (message.content[0].text, message.stop_reason, run.status) == ("It is", "max_tokens", "limit")
    with pytest.raises(RunIncomplete):
        _ = run.output


def test_an_empty_reply(pay):
    with FakeAPI([[], [], "Done."]) as api:
        assert runner(api, pay).content == []
        assert agent(api, pay).output == "Done."


def test_an_overload_in_mid_stream(pay):
    with FakeAPI([broken("It is")]) as api, pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        runner(api, pay, stream=True)
    with FakeAPI([broken("It is"), "Done."] * 2) as api:
        assert runner(api, pay).content[0].text == agent(api, pay).output == "Done."


def test_a_stream_that_ends_early(pay):
    with FakeAPI([broken("It is", how="eof")] * 2 + ["Done."]) as api:
        message, run = runner(api, pay, stream=True), agent(api, pay)
    assert (message.content[0].text, message.stop_reason, run.output) == ("It is", None, "Done.")


def test_a_model_that_keeps_calling(pay):
    script = [call("pay", cents=1)] * 60 + ["Done."]
    with FakeAPI(script) as api:
        assert runner(api, pay).stop_reason == "end_turn"
    with FakeAPI(script[:3]) as api:
        assert runner(api, pay, max_iterations=3).stop_reason == "tool_use"
    with FakeAPI(script) as api:
        run = agent(api, pay)
        assert (run.status, len(api.requests)) == ("limit", 50)
        assert Agent(MODEL, tools=[pay], base_url=api.url).resume_sync(run, limits=Limits(turns=70)).output == "Done."


@pytest.mark.parametrize(
    ("side", "options", "cached"),
    [(runner, {}, False), (runner, {"cache_control": {"type": "ephemeral"}}, True), (agent, {}, True)],
)
def test_prompt_caching(pay, side, options, cached):
    with FakeAPI(["Done."]) as api:
        side(api, pay, **options)
    assert ("cache_control" in str(api.requests[-1])) == cached


def test_a_sync_tool_moves_to_another_thread():
    def where() -> str:
        """Say which thread this is."""
        return str(threading.get_ident())

    assert result(runner, where)["content"] == where() != result(agent, where)["content"]
