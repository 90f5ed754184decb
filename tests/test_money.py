"""Usage, cost, and the limits on tokens, dollars and time."""

import asyncio
import json
from decimal import Decimal

import pytest

from toolturn import APIError, Approve, DefinitionError, Limits, UsageError, tool
from toolturn.testing import FakeAPI, broken, call, error, raw, raw_call, reply

pytestmark = pytest.mark.usefixtures("quick_retries")
both = pytest.mark.both_transports

# Dollars for a million tokens: 1 in, 5 out, 1.25 and 2 written to the cache, 0.10 read. A search is a cent.
HAIKU = "claude-haiku-4-5"
PLAIN = {"input_tokens": 1000, "output_tokens": 100}
CACHED = PLAIN | {"cache_creation_input_tokens": 3000, "cache_read_input_tokens": 10_000}
LIFETIMES = {"cache_creation": {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000}}
OPUS = {"type": "advisor_message", "model": "claude-opus-4-5"}  # 5 in, 25 out.


async def look() -> str:
    return "seen " * 200


@both
@pytest.mark.parametrize(
    ("usage", "tokens", "dollars"),
    [
        (PLAIN, 1100, "0.0015"),
        (CACHED, 14_100, "0.00625"),
        (CACHED | LIFETIMES, 14_100, "0.00775"),
        (PLAIN | {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 2}}, 1100, "0.0315"),
        (PLAIN | {"iterations": [PLAIN | {"type": "compaction"}, PLAIN | {"type": "message"}]}, 2200, "0.003"),
        (PLAIN | {"iterations": [PLAIN | {"type": "message"}, PLAIN | OPUS]}, 2200, "0.009"),
        (PLAIN | {"cache_read_input_tokens": None, "cache_creation": None, "iterations": None}, 1100, "0.0015"),
    ],
)
async def test_usage_and_cost_add_up_over_turns(make_agent, usage, tokens, dollars):
    with FakeAPI([reply(call("look"), usage=usage), reply("Seen.", usage=usage)]) as api:
        run = await make_agent(api, HAIKU, tools=[look]).run("Go")
    assert (run.usage.total_tokens, run.usage.requests, run.cost) == (2 * tokens, 2, 2 * Decimal(dollars))


@both
async def test_attempts_that_came_to_nothing_count_and_an_earlier_run_does_not(make_agent):
    cut = reply(raw_call("look", "{"), stop_reason="max_tokens", usage=PLAIN)
    with FakeAPI([error(529), broken("It", usage=PLAIN), cut, error(400), *[reply("Fine.", usage=PLAIN)] * 2]) as api:
        agent = make_agent(api, HAIKU, tools=[look])
        with pytest.raises(APIError) as raised:
            await agent.run("Go")
        run = await agent.resume(raised.value.run)
        later = await agent.run("More", history=run)
    assert [each.usage.input_tokens for each in (raised.value.run, run, later)] == [2000, 3000, 1000]
    assert (run.usage.output_tokens, run.cost) == (201, Decimal("0.004005"))  # The broken stream reported one token.


@both
async def test_the_model_that_answered_sets_the_price(make_agent):
    with FakeAPI([reply("Hi.", usage=PLAIN, model="claude-opus-4-5")]) as api:
        assert (await make_agent(api, HAIKU).run("Go")).cost == Decimal("0.0075")


@pytest.mark.parametrize(
    ("make_agent", "model"),
    [
        ("direct", "claude-sonnet-5-6"),
        ("async-bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0"),
        ("async-vertex", "claude-haiku-4-5@20251001"),
    ],
    indirect=["make_agent"],
)
async def test_prices_are_known_under_each_platforms_names(make_agent, model):
    with FakeAPI([reply("Hi.", usage=CACHED | LIFETIMES)]) as api:
        assert (await make_agent(api, model, limits=Limits(cost=1)).run("Go")).cost > 0


async def test_an_unknown_price_is_never_a_free_run(make_agent):
    with FakeAPI(["Hi.", reply(call("look"), model="homemade")]) as api:
        assert (await make_agent(api, "homemade").run("Go")).cost is None
        with pytest.raises(UsageError, match="no price is known for homemade"):
            make_agent(api, "homemade", limits=Limits(cost=1))
        with pytest.raises(UsageError, match="no price is known for homemade") as raised:
            await make_agent(api, HAIKU, tools=[look], limits=Limits(cost=1)).run("Go")
    assert raised.value.run.status == "failed"


@both
@pytest.mark.parametrize("reason", ["tokens", "cost", "seconds"])
async def test_a_spent_limit_sends_nothing_and_a_higher_one_resumes(make_agent, reason):
    with FakeAPI(["Fine."]) as api:
        agent = make_agent(api, HAIKU, limits=Limits(**{reason: 0}))
        run = await agent.run("Go")
        assert (run.status, run.reason, run.cost, api.requests) == ("limit", reason, 0, [])
        assert (await agent.resume(run, limits=Limits())).output == "Fine."


@both
@pytest.mark.parametrize("limits", [Limits(tokens=5000), Limits(cost=0.005)])
async def test_a_prompt_that_costs_more_than_the_limit_is_not_sent(make_agent, limits):
    with FakeAPI([]) as api:
        assert (await make_agent(api, HAIKU, limits=limits).run("word " * 5000)).status == "limit"


@both
@pytest.mark.parametrize("words", [1, 8000], ids=["short", "cached"])
@pytest.mark.parametrize(("reason", "limit"), [("tokens", 25_000), ("cost", Decimal("0.05"))])
async def test_a_model_that_writes_all_it_may_stays_within_the_limit(make_agent, reason, limit, words):
    def model(body):
        usage = {"output_tokens": body["max_tokens"]}
        if words > 1:  # The marker that is sent by default makes a new prompt a cache write.
            usage |= {"input_tokens": 0, "cache_creation_input_tokens": len(str(body["messages"])) * 2 // 7}
        return reply("It is", stop_reason="max_tokens", usage=usage)

    with FakeAPI(model) as api:
        run = await make_agent(api, HAIKU, max_tokens=60_000, limits=Limits(**{reason: limit})).run("word " * words)
    assert (run.status, run.reason) == ("limit", reason)
    assert limit * 9 / 10 < (run.cost if reason == "cost" else run.usage.total_tokens) <= limit


@both
@pytest.mark.parametrize("step", [call("look"), broken("It " * 500)], ids=["turns", "retries"])
@pytest.mark.parametrize(("reason", "limit"), [("tokens", 5000), ("cost", Decimal("0.005"))])
async def test_a_run_that_never_ends_stops_short_of_the_limit(make_agent, step, reason, limit):
    with FakeAPI(lambda body: step) as api:
        agent = make_agent(api, HAIKU, tools=[look], limits=Limits(retries=9, **{reason: limit}))
        run = await agent.resume(await agent.run("word " * 600))
    allowed = [request["max_tokens"] for request in api.requests]
    assert (run.status, run.reason) == ("limit", reason)
    assert len(allowed) > 2 and allowed == sorted(set(allowed), reverse=True)
    assert (run.cost if reason == "cost" else run.usage.total_tokens) <= limit


async def test_a_limit_below_the_thinking_budget_sends_nothing(make_agent):
    with FakeAPI([]) as api:
        thinking = {"type": "enabled", "budget_tokens": 2000}
        assert (
            await make_agent(api, HAIKU, thinking=thinking, limits=Limits(tokens=1500)).run("Go")
        ).reason == "tokens"


@both
async def test_seconds_count_work_and_not_the_wait_for_a_decision(make_agent):
    @tool(approval=True)
    async def nap(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "rested"

    with FakeAPI(["Warm.", call("nap", seconds=0), call("nap", seconds=0.3)]) as api:
        agent = make_agent(api, tools=[nap], limits=Limits(seconds=0.3))
        await agent.run("Open a connection")
        run = await agent.run("Go")
        await asyncio.sleep(0.3)
        for _ in range(2):
            run = await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert (run.status, run.reason, [each.status for each in run.calls]) == ("limit", "seconds", ["ok", "ok"])


@pytest.mark.parametrize(
    ("name", "value"),
    [("turns", 0), ("turns", 1.5), ("retries", -1), ("cost", "1"), ("cost", float("nan")), ("tokens", True)],
)
def test_a_limit_that_makes_no_sense_is_refused_by_name(name, value):
    with pytest.raises(DefinitionError, match=f"Limits.{name}"):
        Limits(**{name: value})


async def test_limits_that_are_no_limits_are_refused_by_resume(make_agent):
    with FakeAPI([reply("It is", stop_reason="max_tokens")]) as api:
        agent = make_agent(api)
        run = await agent.run("Go")
        with pytest.raises(UsageError, match="Limits"):
            await agent.resume(run, limits={"turns": 3})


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
