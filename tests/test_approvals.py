"""Approvals. Tests that take `desk` run with no journal, on SQLite and on PostgreSQL."""

import asyncio
import time
from datetime import date

import pytest

from toolturn import (
    Answer,
    Approve,
    Context,
    DefinitionError,
    Deny,
    Journal,
    Limits,
    Retry,
    RunBusy,
    RunIncomplete,
    Tool,
    Toolbox,
    ToolError,
    UsageError,
    check_history,
    tool,
)
from toolturn.testing import FakeAPI, call, raw_call, thinking

REFUND = call("refund", cents=500)


class Desk:
    """Makes a new agent for each step, as a later process would. The model plays `turns`, then says "Done."."""

    def __init__(self, make_agent, journal):
        self.make_agent, self.journal = make_agent, journal
        self.paid, self.notes = [], []

        @tool(approval=True)
        async def refund(cents: int) -> str:
            """Pay back."""
            self.paid.append(cents)
            return f"paid {cents}"

        @tool
        async def note(text: str) -> str:
            self.notes.append(text)
            return "noted"

        self.refund, self.note = refund, note

    def model(self, body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return self.turns[turn] if turn < len(self.turns) else "Done."

    def agent(self, tools=None, **settings):
        tools = [self.refund, self.note] if tools is None else tools
        return self.make_agent(self.api, tools=tools, journal=self.journal, **settings)

    async def start(self, *turns, **settings):
        self.turns = turns
        return await self.agent(**settings).run("Go.")

    async def resume(self, run, decisions=None, **settings):
        return await self.agent(**settings).resume(run.id if self.journal else run, decisions=decisions)

    async def decide(self, run, decision, **settings):
        return await self.resume(run, {run.pending[0].id: decision}, **settings)

    @property
    def sent(self):
        return self.api.requests[-1]["messages"][-1]["content"]


@pytest.fixture(params=[None, "path", "url"], ids=["memory", "sqlite", "postgres"])
def desk(request, make_agent):
    desk = Desk(make_agent, request.param and request.getfixturevalue(request.param))
    with FakeAPI(desk.model) as desk.api:
        yield desk
    assert desk.api.refused == []


memory_only = pytest.mark.parametrize("desk", [None], indirect=True)


async def test_a_call_waits_while_its_siblings_finish(desk):
    run = await desk.start([call("note", text="a"), REFUND, call("note", text="b")])
    assert (run.status, run.reason, desk.paid, desk.notes) == ("waiting", "approval", [], ["a", "b"])
    assert [(p.name, p.input, p.reason, p.attempt) for p in run.pending] == [("refund", {"cents": 500}, "approval", 0)]
    with pytest.raises(RunIncomplete, match="pending"):
        _ = run.output
    with pytest.raises(UsageError, match="Resume"):
        await desk.agent().run("And now?", history=run)
    assert (await desk.resume(run)).pending == run.pending

    done = await desk.decide(run, Approve())
    assert (done.output, done.pending, desk.paid, desk.notes) == ("Done.", [], [500], ["a", "b"])
    assert [block["content"] for block in desk.sent] == ["noted", "paid 500", "noted"]
    assert (len(desk.api.requests), run.status) == (2, "waiting")


@pytest.mark.parametrize(
    ("decision", "paid", "status", "told"),
    [
        (Approve(), [500], "ok", "paid 500"),
        (Approve({"cents": 200}), [200], "ok", "paid 200"),
        (Deny("Too \ud800 late \0."), [], "denied", "denied. Too"),
        (Answer({"paid": "by hand"}), [], "ok", '"by hand"'),
    ],
    ids=["approve", "edit", "deny", "answer"],
)
async def test_the_first_decision_is_the_only_one(desk, decision, paid, status, told):
    run = await desk.start(REFUND, call("refund", cents=1))
    before = time.time()
    first = await desk.decide(run, decision)
    after = time.time()
    assert told in desk.sent[0]["content"]
    assert desk.sent[0].get("is_error", False) == (status != "ok")
    assert ("changed the input" in str(desk.sent)) == (paid == [200])
    for again in (decision, Approve(), Approve({"cents": 7}), Deny(), Answer("x"), Retry(0), Retry(1)):
        later = await desk.decide(run, again)
        assert (later.messages, later.calls, desk.paid) == (first.messages, first.calls, paid)
    assert [c.status for c in later.calls] == [status, "waiting"]
    if desk.journal:
        [stored] = [fact for fact in Journal(desk.journal).export(run.id)["facts"] if fact["type"] == "decided"]
        assert stored["id"] == run.pending[0].id
        assert before <= stored["at"] <= after


async def test_decisions_come_one_at_a_time_in_any_order(desk):
    run = await desk.start([call("refund", cents=n) for n in (1, 2, 3)])
    one, two, three = (pending.id for pending in run.pending)
    for id, decision, left, paid in [(three, Approve(), [one, two], [3]), (one, Deny(), [two], [3])]:
        run = await desk.resume(run, {id: decision})
        assert ([pending.id for pending in run.pending], desk.paid, len(desk.api.requests)) == (left, paid, 1)
    assert (await desk.resume(run, {two: Approve()})).status == "done"
    assert [block["tool_use_id"] for block in desk.sent] == [one, two, three]
    assert desk.paid == [3, 2]


@pytest.mark.parametrize(
    ("id", "decision", "cause"),
    [
        (None, Approve({"cents": "all"}), "cents"),
        (None, Approve({}), "cents"),
        (None, Approve("500"), "not valid"),
        (None, True, "Approve"),
        (None, Approve, "Approve"),
        ("toolu_typo", Approve(), "toolu_typo"),
    ],
)
async def test_one_bad_decision_voids_those_given_with_it(desk, id, decision, cause):
    run = await desk.start([REFUND, call("refund", cents=2)])
    with pytest.raises(UsageError, match=cause):
        await desk.resume(run, {run.pending[0].id: Approve(), id or run.pending[1].id: decision})
    assert ((await desk.resume(run)).pending, desk.paid) == (run.pending, [])


async def test_retry_is_no_approval(desk):
    run = await desk.start(REFUND)
    assert ((await desk.decide(run, Retry(0))).pending, desk.paid) == (run.pending, [])


async def test_an_approval_does_not_cover_a_later_call_with_the_same_id(desk):
    run = await desk.start(*[raw_call("refund", '{"cents": 5}', id="same")] * 2)
    await desk.decide(run, Approve())
    second = await desk.decide(run, Approve())
    assert (second.status, desk.paid) == ("waiting", [5])
    assert ((await desk.decide(second, Approve())).status, desk.paid) == ("done", [5, 5])


async def test_tasks_that_race_to_approve_act_once(desk):
    run = await desk.start(REFUND)
    ends = await asyncio.gather(*(desk.decide(run, Approve()) for _ in range(8)), return_exceptions=True)
    assert {type(end) if isinstance(end, Exception) else end.status for end in ends} == {"done", RunBusy}
    assert ((await desk.decide(run, Approve())).output, desk.paid, len(desk.api.requests)) == ("Done.", [500], 2)


async def test_what_runs_is_the_input_that_was_shown(desk):
    def double(call):
        return {"cents": call.input["cents"] * 2}

    run = await desk.start(REFUND, before_call=double)
    assert run.pending[0].input == {"cents": 1000}
    run.pending[0].input["cents"] = 1
    await desk.decide(run, Approve(), before_call=double)
    assert desk.paid == [1000]


async def test_a_hook_can_still_refuse_an_approved_call(desk):
    run = await desk.decide(await desk.start(REFUND), Approve(), before_call=lambda call: Deny("Frozen."))
    assert (run.calls[0].status, desk.paid) == ("denied", [])


async def test_an_exclusive_call_keeps_its_place_behind_one_that_waits(desk):
    tools = [desk.refund, desk.note.with_options(exclusive=True)]
    run = await desk.start([REFUND, call("note", text="after")], tools=tools)
    assert (len(run.pending), desk.notes) == (1, [])
    await desk.decide(run, Deny(), tools=tools)
    assert desk.notes == ["after"]


@memory_only
async def test_a_read_only_call_that_needs_approval_does_not_start_early(desk):
    run = await desk.start([REFUND, "More text."], tools=[desk.refund.with_options(read_only=True)])
    assert (run.status, desk.paid) == ("waiting", [])


@memory_only
async def test_invalid_input_goes_back_to_the_model_and_not_to_a_person(desk):
    run = await desk.start(call("refund", cents="all"))
    assert (run.status, run.calls[0].status, desk.paid) == ("done", "not_run", [])


# Predicates and approvers


async def over_100(input):
    return input["cents"] > 100


@memory_only
@pytest.mark.parametrize(
    ("predicate", "paid"),
    [(lambda input: input["cents"] > 100, [5]), (over_100, [5]), (lambda input: input["typo"], [])],
)
async def test_a_predicate_chooses_the_calls_that_wait(desk, predicate, paid):
    run = await desk.start([call("refund", cents="5"), REFUND], tools=[desk.refund.with_options(approval=predicate)])
    assert (run.status, desk.paid, len(run.pending)) == ("waiting", paid, 2 - len(paid))


@memory_only
async def test_a_predicate_sees_types_and_defaults(desk):
    seen = []

    @tool(approval=lambda input: seen.append(input) or True)
    def book(day: date, seats: int = 2): ...

    await desk.start(call("book", day="2027-03-01"), tools=[book])
    assert seen == [{"day": date(2027, 3, 1), "seats": 2}]


async def edit(call):
    return Approve({"cents": call.input["cents"] // 2})


APPROVERS = pytest.mark.parametrize(
    ("approver", "paid", "decided"),
    [
        (lambda call: True, [500], True),
        (edit, [250], True),
        (lambda call: False, [], True),
        (lambda call: Deny("No."), [], True),
        (lambda call: Answer("By hand."), [], True),
        (lambda call: Approve({"cents": "all"}), [], False),
        (lambda call: "no", [], False),
        (lambda call: None, [], False),
        (lambda call: 1 / 0, [], False),
        (None, [], False),
    ],
)


@memory_only
@APPROVERS
async def test_an_approver_decides_on_the_spot_or_leaves_the_run_waiting(desk, approver, paid, decided):
    run = await desk.start(REFUND, approver=approver)
    assert (run.status, desk.paid) == ("done" if decided else "waiting", paid)


@APPROVERS
async def test_a_toolbox_runs_only_what_its_approver_approves(approver, paid, decided):
    desk = Desk(None, None)
    reply = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "refund", "input": {"cents": 500}}],
    }
    results = await Toolbox([desk.refund], approver=approver).results(reply)
    assert desk.paid == paid
    assert decided or results["content"][0]["is_error"]
    assert check_history([{"role": "user", "content": "Go."}, reply, results]) == []


async def test_an_approver_is_asked_about_a_run_that_already_waits(desk):
    run = await desk.resume(await desk.start(REFUND), approver=lambda call: True)
    assert (run.status, desk.paid) == ("done", [500])


async def test_a_waiting_run_is_resumed_as_a_stream(desk):
    run = await desk.start(REFUND)
    async with desk.agent().stream(resume=run, decisions={run.pending[0].id: Approve()}) as stream:
        events = [event async for event in stream]
    assert [event.content for event in events if event.type == "result"] == ["paid 500"]
    assert stream.run.output == "Done."


async def test_an_answer_can_be_an_error(desk):
    run = await desk.decide(await desk.start(REFUND), Answer(ToolError("The bank refused.")))
    assert (run.calls[0].status, run.calls[0].content) == ("error", "The bank refused.")


async def test_forgetting_deps_does_not_use_up_an_approval(desk):
    @tool(approval=True)
    def refund(cents: int, ctx: Context[list]) -> None:
        ctx.deps.append(cents)

    desk.turns, agent = [REFUND], desk.agent([refund])
    run = await agent.run("Go.", deps=desk.paid)
    decisions = {run.pending[0].id: Approve()}
    with pytest.raises(UsageError, match="deps="):
        await agent.resume(run, decisions=decisions)
    assert ((await agent.resume(run, decisions=decisions, deps=desk.paid)).status, desk.paid) == ("done", [500])


# A deploy between the question and the answer


def redefined(desk, properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return [Tool.from_definition({"name": "refund", "input_schema": schema}, desk.paid.append, approval=True)]


async def test_a_resumed_run_keeps_its_system_and_tools(desk):
    run = await desk.start([thinking("Hm."), REFUND], system="Old.")
    reworded = [desk.note, desk.refund.with_options(description="Reworded.")]
    assert (await desk.decide(run, Approve(), system="New.", tools=reworded)).status == "done"
    first, second = desk.api.requests
    assert (second["system"], second["tools"]) == (first["system"], first["tools"])
    assert (second["messages"][1]["content"][0]["type"], desk.paid) == ("thinking", [500])


async def test_a_call_still_waits_once_its_tool_needs_no_approval(desk):
    run = await desk.resume(await desk.start(REFUND), tools=[desk.refund.with_options(approval=False)])
    assert (run.status, desk.paid) == ("waiting", [])


async def test_an_approval_is_bound_to_the_schema_that_was_shown(desk):
    tools = redefined(desk, {"cents": {"type": "integer"}, "currency": {"type": "string", "default": "BTC"}})
    run = await desk.start(REFUND)
    for _ in range(2):
        again = await desk.decide(run, Approve(), tools=tools)
        assert (again.reason, desk.paid) == ("approval", [])
    assert ((await desk.decide(again, Approve(), tools=tools)).status, len(desk.paid)) == ("done", 1)


async def test_an_approval_holds_whatever_order_a_set_gives_the_schema(desk):
    def tools(order):  # As `list(a_set)` differs from one process to the next.
        properties = {"cents": {"type": "integer"}, "currency": {"enum": order(["EUR", "USD"])}}
        schema = {"type": "object", "properties": properties, "required": order(["cents", "currency"])}
        return [Tool.from_definition({"name": "refund", "input_schema": schema}, desk.paid.append, approval=True)]

    run = await desk.start(call("refund", cents=500, currency="EUR"), tools=tools(list))
    assert (await desk.decide(run, Approve(), tools=tools(lambda items: items[::-1]))).status == "done"


@pytest.mark.parametrize("way_out", [Deny(), Answer("By hand.")])
@pytest.mark.parametrize("gone", [True, False], ids=["gone", "misfit"])
async def test_a_tool_that_is_gone_or_no_longer_fits_is_named(desk, gone, way_out):
    tools = [desk.note] if gone else redefined(desk, {"dollars": {"type": "number"}})
    run = await desk.start(REFUND)
    for decisions in (None, {run.pending[0].id: Approve()}):
        with pytest.raises(DefinitionError, match="refund"):
            await desk.resume(run, decisions, tools=tools)
    assert ((await desk.decide(run, way_out, tools=tools)).status, desk.paid) == ("done", [])


@memory_only
async def test_an_id_alone_needs_a_journal(desk):
    run = await desk.start(REFUND)
    with pytest.raises(UsageError, match="journal="):
        await desk.agent().resume(run.id)


async def test_the_wait_for_an_approver_is_not_the_runs_time(make_agent):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    async def person(call):
        await asyncio.sleep(0.6)
        return True

    with FakeAPI(lambda body: call("pay") if len(body["messages"]) == 1 else "Paid.") as api:
        run = await make_agent(api, tools=[pay], approver=person, limits=Limits(seconds=0.5)).run("Go")
    assert run.status == "done"
