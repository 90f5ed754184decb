import asyncio
import json

import pytest

from toolturn import Approve, Context, Deny, Limits, Tool, Toolbox, ToolError, tool
from toolturn.testing import FakeAPI, call, error, reply

CODE = {"type": "code_execution_20260120", "name": "code_execution"}
SCRIPT = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {"code": "await query()"}}
OUTPUT = {"type": "code_execution_result", "stdout": "3", "stderr": "", "return_code": 0, "content": []}
RAN = {"type": "code_execution_tool_result", "tool_use_id": "s", "content": OUTPUT}
FROM_CODE = {"type": "tool_use", "name": "query", "input": {}, "caller": {"type": CODE["type"], "tool_id": "s"}}
STARTED = reply(SCRIPT, FROM_CODE, container={"id": "box", "expires_at": "2030-01-01T00:00:00Z"})
EXPIRED = error(404, message="Container not found: box")


@tool(allowed_callers=[CODE["type"]])
def query():
    return [1, 2]


def action(toolset, name):
    return {"type": "tool_use", "name": name, "toolset_name": toolset, "input": {}}


def outcomes(run):
    return [each.status for each in run.calls]


@pytest.mark.both_transports
async def test_calls_from_code_get_results_alone_and_the_container(make_agent):
    with FakeAPI([STARTED, FROM_CODE, [RAN, "Three."], "Bye."]) as api:
        async with make_agent(api, tools=[CODE, query.with_options(background=True)]).stream("Sum") as stream:
            async for event in stream:
                if event.type == "call" and len(api.requests) == 1:
                    stream.say("Thanks.")
    assert [(each.caller, each.result) for each in stream.run.calls] == [(CODE["type"], "[1,2]")] * 2
    assert [body.get("container") for body in api.requests] == [None, "box", "box", "box"]
    assert (["Thanks." in str(body) for body in api.requests], api.refused) == ([False] * 3 + [True], [])


@pytest.mark.parametrize(("callers", "step"), [([CODE["type"]], call("query")), (None, STARTED)])
async def test_allowed_callers_is_enforced(make_agent, callers, step):
    with FakeAPI([step, "No." if callers else [RAN, "No."]]) as api:
        run = await make_agent(api, tools=[CODE, query.with_options(allowed_callers=callers)]).run("Sum")
    assert outcomes(run) == ["not_run"] and "only by" in run.calls[0].result


async def test_the_container_is_kept_through_an_approval(make_agent, path):
    with FakeAPI([STARTED, [RAN, "Three."]]) as api:
        agent = make_agent(api, tools=[CODE, query.with_options(approval=True)], journal=path)
        run = await agent.run("Sum")
        run = await agent.resume(run.id, decisions={run.pending[0].id: Approve()})
    assert (run.output, api.requests[1]["container"]) == ("Three.", "box")


async def test_a_container_that_has_expired_is_given_up(make_agent):
    with FakeAPI([STARTED, [RAN, call("query")], EXPIRED, "Three."]) as api:
        run = await make_agent(api, tools=[CODE, query]).run("Sum")
    assert (run.output, api.requests[-1].get("container")) == ("Three.", None)


async def test_a_run_that_stopped_inside_code_is_a_history(make_agent):
    with FakeAPI([STARTED, "Hello."]) as api:
        agent = make_agent(api, tools=[CODE, query], limits=Limits(turns=1))
        run = await agent.run("Never mind.", history=await agent.run("Sum"))
    assert (run.output, api.refused) == ("Hello.", [])


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 9000},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20251124", "name": "computer", "display_width_px": 800, "display_height_px": 600},
    ],
    ids=lambda definition: definition["name"],
)
async def test_a_client_tool_is_sent_as_given_and_runs_in_order(make_agent, definition):
    order = []

    async def handler(input):
        await asyncio.sleep(input["seconds"])
        order.append(input["seconds"])

    with FakeAPI([[call(definition["name"], seconds=seconds) for seconds in (0.02, 0)], "Done."]) as api:
        await make_agent(api, tools=[Tool.from_definition(definition, handler)], cache=False).run("Go")
    assert (api.requests[0]["tools"], order) == ([definition], [0.02, 0])


def screen(toolset, done, **options):
    def handler(input, ctx: Context):
        done.append(ctx.tool_name)
        if ctx.tool_name == "scroll":
            raise ToolError("Nothing to scroll.")
        return "OK"

    return Tool.from_definition({"type": f"{toolset}_toolset_20260801"}, handler, **options)


@pytest.mark.parametrize("toolset", ["computer", "browser"])
async def test_a_toolset_stops_at_its_first_failure(make_agent, toolset):
    batch, done = [action(toolset, name) for name in ("left_click", "scroll", "type")], []
    with FakeAPI([[*batch, call("type")], action(toolset, "key"), "Done."]) as api:
        run = await make_agent(api, tools=[screen(toolset, done), tool(lambda: "mine", name="type")]).run("Go")
    assert (done, outcomes(run)) == (["left_click", "scroll", "key"], ["ok", "error", "not_run", "ok", "ok"])
    assert [block.get("toolset_name") for block in run.messages[2]["content"]] == [toolset] * 3 + [None]
    which = "computer action" if toolset == "computer" else "action"
    assert run.calls[2].result == f"Not executed: an earlier {which} in this turn failed."  # The API's own words.
    uses = [use | {"id": f"t{index}"} for index, use in enumerate(batch)]
    assert (await Toolbox([screen(toolset, [])]).results({"content": uses}))["content"][2]["is_error"]


@pytest.mark.parametrize(("decision", "expected"), [(Approve(), ["key", "type", "key"]), (Deny(), ["key"])])
async def test_actions_wait_behind_one_that_needs_approval(make_agent, path, decision, expected):
    key, done = action("computer", "key"), []
    with FakeAPI([[key, action("computer", "type") | {"input": {"text": "rm"}}, key], "Done."]) as api:
        agent = make_agent(api, tools=[screen("computer", done, approval=lambda input: "text" in input)], journal=path)
        run = await agent.run("Go")
        assert (done, [each.name for each in run.pending]) == (["key"], ["type"])
        run = await agent.resume(run.id, decisions={run.pending[0].id: decision})
    assert (run.output, done) == ("Done.", expected)


async def test_a_result_for_code_is_whole_and_takes_no_room_in_the_prompt(make_agent):
    rows = list(range(200_000))
    big = tool(lambda: rows, name="query", allowed_callers=[CODE["type"]])
    with FakeAPI([STARTED, FROM_CODE, [RAN, "Done."]], context_window=5000) as api:
        run = await make_agent(api, tools=[CODE, big], limits=Limits(tokens=50_000)).run("Sum")
    assert (run.output, api.refused) == ("Done.", [])
    assert json.loads(api.requests[2]["messages"][-1]["content"][0]["content"]) == rows
