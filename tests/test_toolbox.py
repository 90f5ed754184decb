"""`Toolbox`, in a loop of the user's own."""

import asyncio
import threading

import anthropic
import pytest

from toolturn import Answer, Approve, Context, DefinitionError, Deny, Limits, Toolbox, ToolError, UsageError, tool
from toolturn.testing import FakeAPI, call, raw_call, reply

ASK = {"model": "claude-sonnet-5-6", "max_tokens": 1000}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    if a == 13:
        raise ToolError("Unlucky.")
    if a == 0:
        raise KeyError("hunter2")
    return a + b


async def save(text: str, ctx: Context[list], seconds: float = 0.0) -> str:
    ctx.deps.append(text)
    await asyncio.sleep(seconds)
    return "Saved."


def message(*calls, **fields):
    content = [
        {"type": "tool_use", "id": f"id{n}", "name": name, "input": input} for n, (name, input) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **fields}


def contents(answer):
    return [block["content"] for block in answer["content"]]


@pytest.mark.parametrize("beta", [False, True])
def test_a_loop_on_the_official_sdk(beta):
    box, messages = Toolbox([add]), [{"role": "user", "content": "Go"}]
    script = [["Adding.", call("add", a=1, b=2), call("add", a=3, b=4)], call("add", a=3, b=7), "Ten."]
    with FakeAPI(script) as api, anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        create = (client.beta if beta else client).messages.create
        while answer := box.results_sync(response := create(**ASK, tools=box.definitions, messages=messages)):
            messages += [{"role": "assistant", "content": response.content}, answer]
    assert (contents(messages[2]), contents(messages[4]), response.content[0].text) == (["3", "7"], ["10"], "Ten.")


async def test_it_answers_as_an_agent_does(make_agent):
    turn = [call("add", a=a, b=1) for a in (1, "2", "two", 13, 0)] + [call("missing")]
    with FakeAPI([turn, "Done."]) as api:
        run = await make_agent(api, tools=[add], cache=False).run("Go")
    box = Toolbox([add])
    assert box.definitions == api.requests[0]["tools"]
    assert await box.results(run.messages[1]) == box.results_sync(run.messages[1]) == run.messages[2]
    assert [block.get("is_error", False) for block in run.messages[2]["content"]] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("stop_reason", ["max_tokens", "refusal", "end_turn", "brand_new", None])
async def test_calls_run_only_on_tool_use(stop_reason):
    answer = await Toolbox([save]).results(
        message(("save", {"text": "a"}), stop_reason=stop_reason), deps=(notes := [])
    )
    assert notes == [] and answer["content"][0]["is_error"] and "not run" in contents(answer)[0]


def test_a_cut_call_that_the_sdk_parsed_leniently_is_not_run():
    cut = reply(raw_call("save", '{"text": "a", "seconds": 1'), stop_reason="max_tokens")
    with (
        FakeAPI([cut]) as api,
        anthropic.Anthropic(base_url=api.url, api_key="dummy") as client,
        client.messages.stream(**ASK, messages=[{"role": "user", "content": "Go"}]) as stream,
    ):
        answer = Toolbox([save]).results_sync(stream.get_final_message(), deps=(notes := []))
    assert notes == [] and answer["content"][0]["is_error"]


def test_calls_run_side_by_side():
    barrier = threading.Barrier(8, timeout=10)

    def meet(n: int) -> int:
        barrier.wait()
        return n

    assert contents(Toolbox([meet]).results_sync(message(*(("meet", {"n": n}) for n in range(8))))) == list("01234567")


async def test_server_calls_declined_calls_and_repeated_blocks_are_not_answered():
    declined, kept = message(("save", {"text": "declined"}), ("save", {"text": "kept"}))["content"]
    server = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "save", "input": {"text": "server"}}
    box = Toolbox([save, {"type": "web_search_20250305", "name": "web_search"}])
    answer = await box.results({"content": [declined, {"type": "fallback"}, server, kept, kept]}, deps=(notes := []))
    assert (notes, [block["tool_use_id"] for block in answer["content"]]) == (["kept"], ["id1"])
    assert await box.results({"content": [server]}) is await box.results({"content": "Hello."}) is None


@pytest.mark.parametrize(
    ("approver", "saved", "said"),
    [
        (None, [], "approval"),
        (lambda call: True, ["a"], "Saved."),
        (lambda call: Approve({"text": "b"}), ["b"], "Saved."),
        (lambda call: Approve({"txet": "b"}), [], "not valid"),
        (lambda call: Deny("Not today."), [], "Not today."),
        (lambda call: Answer("Done by hand."), [], "Done by hand."),
        (lambda call: "no", [], "approval"),
        (lambda call: 1 / 0, [], "approval"),
    ],
)
async def test_approval_is_given_on_the_spot_or_not_at_all(approver, saved, said):
    box = Toolbox([tool(save, approval=True, exclusive=True), add], approver=approver)
    answer = await box.results(message(("save", {"text": "a"}), ("add", {"a": 1, "b": 2})), deps=(notes := []))
    assert notes == saved and said in contents(answer)[0] and contents(answer)[1] == "3"


async def test_hooks_and_limits():
    hooks = {"before_call": lambda call: call.input | {"b": 10}, "after_call": lambda call, value: f"{value} " * 9999}
    (text,) = contents(
        await Toolbox([add], limits=Limits(result_chars=500), **hooks).results(message(("add", {"a": 1, "b": 2})))
    )
    assert text.startswith("11 11") and len(text) <= 500


@pytest.mark.parametrize(("idempotent", "runs"), [(False, 1), (True, 2)])
async def test_a_call_that_timed_out_is_repeated_only_if_that_is_safe(idempotent, runs):
    box, notes = Toolbox([tool(save, timeout=0.05, idempotent=idempotent)]), []
    answers = [await box.results(message(("save", {"text": "a", "seconds": 60})), deps=notes) for _ in range(2)]
    assert "unknown" in contents(answers[0])[0] and len(notes) == runs


async def test_cancelling_leaves_nothing_running():
    task = asyncio.create_task(
        Toolbox([save]).results(message(("save", {"text": "a", "seconds": 60})), deps=(notes := []))
    )
    while not notes:
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_definitions_are_a_copy():
    box = Toolbox([add])
    box.definitions[0]["input_schema"]["properties"].clear()
    assert list(box.definitions[0]["input_schema"]["properties"]) == ["a", "b"]


@pytest.mark.parametrize("response", [None, "Hello", [], {}, {"content": [{"type": "tool_use", "name": "add"}]}])
def test_what_is_not_a_reply_is_refused(response):
    with pytest.raises(UsageError, match="reply"):
        Toolbox([add]).results_sync(response)


@pytest.mark.parametrize("tools", [add, [add, add], [7], [{"name": "add", "input_schema": {"type": "object"}}]])
def test_wrong_tools_are_refused(tools):
    with pytest.raises(DefinitionError):
        Toolbox(tools)


def test_a_reply_that_is_given_again_has_the_same_idempotency_keys():
    def key(cents: int, ctx: Context) -> str:
        return ctx.idempotency_key

    def result(id, cents):
        block = {"type": "tool_use", "id": "toolu_1", "name": "key", "input": {"cents": cents}}
        return Toolbox([key]).results_sync({"id": id, "content": [block]})["content"][0]["content"]

    assert result("msg_1", 5) == result("msg_1", 5)
    assert len({result("msg_1", 5), result("msg_2", 5), result("msg_1", 6), result(None, 5), result(None, 5)}) == 5


async def test_an_approvers_edit_that_is_not_valid_runs_nothing():
    box, saved = Toolbox([tool(save, approval=True)], approver=lambda call: Approve({"text": 7})), []
    [result] = (await box.results(message(("save", {"text": "a"})), deps=saved))["content"]
    assert (result["is_error"], saved) == (True, [])
    assert "not valid" in result["content"]
