"""`tool_choice` and sampling hold on every model, whether it takes them, refuses them or ignores them."""

import pytest

from toolturn import Context, DefinitionError, tool
from toolturn.testing import FakeAPI, call, error, reply, thinking

FORCES, REFUSES, OTHER = "claude-haiku-5-5", "claude-sonnet-5-6", "some-local-model"
AUTO, SERIAL = {"type": "auto"}, {"disable_parallel_tool_use": True}
every_kind_of_model = pytest.mark.parametrize("model", [FORCES, REFUSES, OTHER])


async def look(ctx: Context[list]) -> None:
    ctx.deps.append("look")


@tool
async def wipe(ctx: Context[list]) -> None:
    ctx.deps.append("wipe")


@pytest.fixture
def play(make_agent):
    """The run, the names of the tools that ran, and the requests."""

    async def play(model, choice, script, **settings):
        with FakeAPI(script) as api:
            agent = make_agent(api, model, tools=[look, wipe], tool_choice=choice, **settings)
            run = await agent.run("Go", deps=(ran := []))
        assert api.refused == []
        return run, ran, api.requests

    return play


def choices(requests):
    return [request.get("tool_choice") for request in requests]


@pytest.mark.parametrize(
    ("choice", "first", "then"),
    [
        (None, None, None),
        ("auto", AUTO, AUTO),
        ("any", {"type": "any"}, AUTO),
        (wipe, {"type": "tool", "name": "wipe"}, AUTO),
        ({"type": "tool", "name": "wipe"} | SERIAL, {"type": "tool", "name": "wipe"} | SERIAL, AUTO | SERIAL),
    ],
)
async def test_forcing_lasts_one_turn(play, choice, first, then):
    run, ran, requests = await play(FORCES, choice, [call("wipe"), call("look"), "Done."])
    assert (choices(requests), ran, run.output) == ([first, then, then], ["wipe", "look"], "Done.")
    assert requests[0]["messages"] == [{"role": "user", "content": "Go"}]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *((f"claude-{name}", {}) for name in ("opus-5-6", "sonnet-5-6", "fable-5-2", "mythos-5-1", "sonnet-5-5")),
        ("us.anthropic.claude-opus-5-5-v1:0", {}),
        ("claude-sonnet-4-5", {"thinking": {"type": "enabled", "budget_tokens": 2000}}),
    ],
)
async def test_a_model_that_refuses_forcing_is_asked_in_words(play, model, settings):
    run, ran, requests = await play(model, look, [[thinking("Yes."), call("look")], "Done."], **settings)
    assert (choices(requests), ran, run.output) == ([AUTO, AUTO], ["look"], "Done.")
    assert "look" in str(requests[0]["messages"]) and "look" not in str(requests[1]["messages"][-1])


async def test_a_model_that_is_not_in_the_table_is_learnt_from_its_400(make_agent):
    def model(body):
        if body["tool_choice"] != AUTO:
            return error(400, message='tool_choice: type "tool" and "any" are not supported for this model.')
        return "Done." if "tool_result" in str(body["messages"]) else call("look")

    with FakeAPI(model) as api:
        agent = make_agent(api, "claude-opus-9", tools=[look], tool_choice="any")
        assert [(await agent.run("Go", deps=[])).output for _ in range(2)] == ["Done."] * 2
    assert choices(api.requests) == [{"type": "any"}, *[AUTO] * 4]


@every_kind_of_model
@pytest.mark.parametrize(
    ("choice", "script", "expected"),
    [
        ("any", ["No.", call("wipe")], ["wipe"]),
        (look, [[thinking("Hm."), "No."], [thinking("Well."), call("wipe")], call("look")], ["look"]),
        (look, [[call("wipe"), call("look"), call("look")]], ["look", "look"]),
        (look, [reply(call("look"), stop_reason="end_turn"), call("wipe"), call("look")], ["look"]),
        ("none", [call("wipe")], []),
        (AUTO | SERIAL, [[call("look"), call("wipe")], [call("wipe"), call("look")]], ["look", "wipe"]),
        ({"type": "tool", "name": "look"} | SERIAL, [[call("wipe"), call("look"), call("look")]], ["look"]),
    ],
)
async def test_nothing_runs_that_the_choice_excludes(play, model, choice, script, expected):
    run, ran, _ = await play(model, choice, [*script, "Done."])
    assert (ran, run.output) == (expected, "Done.")
    assert [c.name for c in run.calls if not c.is_error] == expected


@every_kind_of_model
@pytest.mark.parametrize(("choice", "step"), [("any", "No."), (look, call("wipe")), ("none", call("wipe"))])
async def test_a_model_that_will_not_comply_fails_clearly(play, model, choice, step):
    run, ran, _ = await play(model, choice, [step] * 3)
    assert (run.status, run.reason, ran) == ("failed", "tool_choice", [])


@every_kind_of_model
async def test_a_reply_with_only_excluded_calls_is_voided_and_the_tool_named(play, model):
    """Left in the history, the wrong call is what a small model repeats."""
    _, _, requests = await play(model, look, [call("wipe"), call("look"), "Done."])
    assert "wipe" not in str(requests[1]["messages"]) and "look" in str(requests[1]["messages"][-1])


@every_kind_of_model
async def test_a_call_that_could_not_run_does_not_meet_any(play, model):
    run, ran, _ = await play(model, "any", [call("invented"), "No.", call("look"), "Done."])
    assert (ran, run.output) == (["look"], "Done.")


@every_kind_of_model
async def test_a_server_tool_can_be_forced(make_agent, model):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
    with FakeAPI([[use, {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": []}, "Cold."]]) as api:
        agent = make_agent(api, model, tools=[{"type": "web_search_20250305", "name": "web_search"}])
        assert (await agent.run("Go", tool_choice={"type": "tool", "name": "web_search"})).output == "Cold."


async def test_a_runs_choice_outranks_the_agents_and_each_run_is_forced_anew(make_agent):
    with FakeAPI(["Hello.", call("look"), "Done."]) as api:
        agent = make_agent(api, FORCES, tools=[look], tool_choice="any")
        await agent.run("Go", history=await agent.run("Hi", tool_choice="none"), deps=[])
    assert choices(api.requests) == [{"type": "none"}, {"type": "any"}, AUTO]


@pytest.mark.parametrize(
    ("tools", "choice"),
    [([look], "look"), ([look], "required"), ([look], wipe), ([look], {"type": "tool"}), ([], "any")],
)
async def test_a_choice_that_cannot_be_met_is_refused(make_agent, tools, choice):
    with FakeAPI([]) as api:
        with pytest.raises(DefinitionError, match="tool_choice"):
            make_agent(api, tools=tools, tool_choice=choice)
        with pytest.raises(DefinitionError, match="tool_choice"):
            await make_agent(api, tools=tools).run("Go", tool_choice=choice)


@pytest.mark.both_transports
@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-haiku-4-5-20251001", OTHER])
async def test_temperature_zero_is_sent_where_it_is_accepted(make_agent, model):
    with FakeAPI(["Hello."]) as api:
        await make_agent(api, model, temperature=0).run("Go")
    assert (api.requests[0]["temperature"], api.headers[0]["anthropic-version"]) == (0, "2023-06-01")


@pytest.mark.parametrize("model", ["claude-opus-4-7", "claude-sonnet-5", REFUSES, "claude-opus-9"])
async def test_sampling_is_refused_at_construction_on_newer_models(make_agent, model):
    with FakeAPI([]) as api:
        for setting in ({"temperature": 0}, {"top_p": 0.5}, {"extra_body": {"top_k": 1}}):
            with pytest.raises(DefinitionError, match="strict"):
                make_agent(api, model, **setting)
