import asyncio

import pytest

from toolturn import Approve, Context, DefinitionError, Tool, Toolbox, UsageError, tool
from toolturn.testing import FakeAPI, call, error, reply, thinking


def refund(cents: int = 1):
    return "refunded"


def changing(add=(), remove=()):
    def change(ctx: Context):
        ctx.add_tools(*add)
        ctx.remove_tools(*remove)

    return tool(change, exclusive=True)


def changes(body):
    return [block["type"] for each in body["messages"] if each["role"] == "system" for block in each["content"]]


def outcomes(run):
    return [each.status for each in run.calls]


@pytest.mark.every_transport
async def test_tools_come_and_go_while_the_prefix_stands(make_agent):
    steps = [call("refund"), call("change"), call("refund"), call("change")]
    with FakeAPI([*([thinking("Hm."), step] for step in steps), "Done.", "Hi."]) as api:
        agent = make_agent(api, tools=[changing(add=[refund], remove=["change"])], system="Be kind. " * 400)
        run = await agent.run("Go")
        await agent.run("Another run")
    assert (outcomes(run), api.refused) == (["not_run", "ok", "ok", "not_run"], [])
    assert changes(api.requests[4]) == ["tool_addition", "tool_removal"]
    loaded = [[each for each in body["tools"] if not each.get("defer_loading")] for body in api.requests]
    assert loaded == [api.requests[0]["tools"]] * 6 and "refund" not in str(api.requests[5])


@pytest.mark.every_transport
async def test_a_stream_gives_tools_to_an_agent_with_none(make_agent):
    with FakeAPI([call("refund"), "Done."]) as api:
        async with make_agent(api).stream("Go") as stream:
            stream.add_tools(tool(refund, cache_control={"type": "ephemeral"}))
            assert [event.type async for event in stream][-1] == "end"
    assert (outcomes(stream.run), api.refused) == (["ok"], [])
    with pytest.raises(UsageError, match="has ended"):
        stream.remove_tools(refund)


async def test_a_sync_stream_changes_tools_from_its_own_thread(make_agent):
    with FakeAPI(["Hello.", call("refund"), "Done."]) as api, make_agent(api, tools=[refund]).stream_sync("Hi") as s:
        next(s)
        s.remove_tools(refund)
        s.say("Refund me.")
        list(s)
    assert (outcomes(s.run), changes(api.requests[-1])) == (["not_run"], ["tool_removal"])


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-sonnet-5", "local"])
async def test_a_model_without_system_messages_is_told_in_words(make_agent, model):
    with FakeAPI([call("change"), call("refund"), call("change"), "Done."]) as api:
        run = await make_agent(api, model, tools=[changing(add=[refund], remove=["change"])]).run("Go")
    assert (outcomes(run), changes(api.requests[-1])) == (["ok", "ok", "not_run"], [])
    assert api.requests[1]["tools"][1]["name"] == "refund" and "no longer available" in str(api.requests[1])


async def test_a_withdrawn_tool_does_not_start_and_can_come_back(make_agent):
    tools = [refund, changing(remove=[refund, refund]), changing(add=[refund]).with_options(name="restore")]
    with FakeAPI([[call("change"), call("refund")], call("restore"), call("refund"), "Done."]) as api:
        run = await make_agent(api, tools=tools).run("Go")
    assert (outcomes(run), changes(api.requests[-1])) == (
        ["ok", "not_run", "ok", "ok"],
        ["tool_removal", "tool_addition"],
    )


@pytest.mark.parametrize("given", [[], [tool(refund, defer=True)]], ids=["new", "deferred"])
async def test_a_tool_added_twice_is_announced_once(make_agent, given):
    with FakeAPI([call("change"), call("change"), call("refund"), "Done."]) as api:
        run = await make_agent(api, tools=[changing(add=[refund]), *given]).run("Go")
    assert (outcomes(run), changes(api.requests[-1])) == (["ok"] * 3, ["tool_addition"])


async def test_misuse_changes_nothing(make_agent):
    browser = Tool.from_definition({"type": "browser_toolset_20260801"}, lambda input: "")
    with FakeAPI(["Done."]) as api:
        async with make_agent(api, tools=[changing()]).stream("Go") as stream:
            stream.add_tools(refund)
            for misuse, tools, message in [
                (stream.add_tools, [tool(refund, name="pay"), tool(refund, name="change")], "another tool named"),
                (stream.add_tools, [tool(refund, description="Another.")], "another tool named"),
                (stream.add_tools, [browser], "from the start"),
                (stream.remove_tools, ["change", "nothing"], "no tool named"),
            ]:
                with pytest.raises(UsageError, match=message):
                    misuse(*tools)
            [event async for event in stream]
    assert changes(api.requests[0]) == ["tool_addition"]
    use = {"type": "tool_use", "id": "a", "name": "change", "input": {}}
    assert (await Toolbox([changing()]).results({"content": [use]}))["content"][0]["is_error"]


async def test_a_toolset_can_be_withdrawn(make_agent):
    screen = Tool.from_definition({"type": "computer_toolset_20260801"}, lambda input: "")
    click = {"type": "tool_use", "name": "left_click", "toolset_name": "computer", "input": {}}
    with FakeAPI([call("change"), click, "Done."]) as api:
        assert outcomes(await make_agent(api, tools=[screen, changing(remove=[screen])]).run("Go")) == ["ok", "not_run"]


async def test_a_change_waits_out_a_retry_and_a_server_call(make_agent, quick_retries):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    script = [[search, call("change")], reply(found, stop_reason="pause_turn"), call("change"), error(529), "Done."]
    with FakeAPI(script) as api:
        await make_agent(
            api, tools=[changing(add=[refund]), {"type": "web_search_20250305", "name": "web_search"}]
        ).run("Go")
    assert [len(changes(body)) for body in api.requests] == [0, 0, 0, 1, 1]


async def test_an_added_tool_can_be_approved(make_agent):
    with FakeAPI([call("change"), call("refund"), call("refund"), "Done."]) as api:
        agent = make_agent(api, tools=[changing(add=[tool(refund, approval=True)])])
        run = await agent.run("Go")
        while run.pending:
            run = await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert outcomes(run) == ["ok"] * 3


async def test_a_stored_run_keeps_its_changes_and_needs_the_added_function(make_agent, path):
    careful, change = tool(refund, approval=True), changing(add=[tool(refund, approval=True)], remove=["change"])
    with FakeAPI([call("change"), [thinking("Hm."), call("refund")], call("change"), "Done."]) as api:
        run = await make_agent(api, tools=[change], journal=path).run("Go")
        approval = {run.pending[0].id: Approve()}
        with pytest.raises(DefinitionError, match="Bring the tool back"):
            await make_agent(api, tools=[change], journal=path).resume(run.id, decisions=approval)
        run = await make_agent(api, tools=[change, careful], journal=path).resume(run.id, decisions=approval)
    assert (outcomes(run), api.refused) == (["ok", "ok", "not_run"], [])


async def test_a_later_run_starts_with_the_agents_own_tools(make_agent):
    with FakeAPI([call("change"), [thinking("Hm."), call("refund")], "Done.", call("refund"), "No."]) as api:
        agent = make_agent(api, tools=[changing(add=[refund])])
        run = await agent.run("Again", history=await agent.run("Go"))
    assert (outcomes(run), changes(api.requests[-1]), api.refused) == (["not_run"], [], [])


async def test_a_background_tool_called_before_it_is_announced_is_an_ordinary_call(make_agent):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}

    async def build():
        await asyncio.sleep(0.02)

    tools = [changing(add=[tool(build, background=True)]), tool(refund, background=True)]
    steps = [[search, call("change")], call("build"), [found, call("change")], call("build"), call("wait"), "Done."]
    with FakeAPI(steps) as api:
        run = await make_agent(api, tools=[*tools, {"type": "web_search_20250305", "name": "web_search"}]).run("Go")
    assert [run.messages[n]["content"][0].get("status") for n in (4, 9)] == [None, "running"]


async def test_a_resumed_run_has_only_the_tools_that_it_declared_or_added(make_agent, path):
    before = [tool(lambda: 1, name="ask", approval=True), tool(lambda: 1, name="old", defer=True, background=True)]
    with FakeAPI([call("ask"), call("search_tools", query="refund"), call("refund"), "Done."]) as api:
        run = await make_agent(api, tools=before, journal=path).run("Go")
        agent = make_agent(api, tools=[*before, tool(refund, defer=True, background=True)], journal=path)
        run = await agent.resume(run.id, decisions={run.pending[0].id: Approve()})
    assert outcomes(run) == ["ok", "ok", "not_run"] and "No tool matches" in run.calls[1].result


async def test_a_history_keeps_the_instruction_that_stood_beside_a_change(make_agent):
    rule = {"type": "text", "text": "Never refund more than 100."}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}}
    turns = [("user", "Hi"), ("system", [rule, removal]), ("assistant", "Hello.")]
    with FakeAPI(["No."]) as api:
        await make_agent(api).run("Refund 500", history=[{"role": role, "content": said} for role, said in turns])
    assert api.requests[0]["messages"][1] == {"role": "system", "content": [rule]}
