"""Stored runs, through `Agent` and `Journal`. Tests that take `where` run on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
from pathlib import Path

import pytest
from conftest import connect, sql

from toolturn import (
    Agent,
    APIError,
    Approve,
    Context,
    DefinitionError,
    Deny,
    Journal,
    JournalError,
    Limits,
    RunBusy,
    UsageError,
    check_history,
    read_result,
    tool,
)
from toolturn.testing import FakeAPI, call, error, pause, raw, raw_call, reply, thinking


@tool
async def pay(cents: int, ctx: Context[list]) -> str:
    ctx.deps.append(cents)
    return f"paid {cents}"


guarded = pay.with_options(approval=True)
PAY = call("pay", cents=5)


def pays_once(body):
    return PAY if len(body["messages"]) == 1 else "Done."


def stored(where, run_id):
    return [
        json.loads(fact)
        for (fact,) in sql(where, f"SELECT fact FROM toolturn_facts WHERE run = '{run_id}' ORDER BY seq")
    ]


def cut_off(where, count):
    """Leave what a crash after that many facts would. tests/test_crashes.py has the real ones."""
    sql(where, f"DELETE FROM toolturn_facts WHERE seq >= {count}")
    sql(where, f"UPDATE toolturn_runs SET facts = {count}, status = 'running'")


def cut_off_in_call(where, run_id):
    cut_off(where, 1 + next(n for n, fact in enumerate(stored(where, run_id)) if "call_started" in str(fact)))


def view(run):
    return run.id, run.status, run.reason, run.messages, run.calls, run.pending, run.usage, run.cost


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


# What is stored, and when


async def test_a_start_is_stored_before_the_tool_runs_and_a_result_as_it_lands(where, make_agent):
    def ids(kind):
        return [fact["id"] for fact in stored(where, "r") if fact["type"] == kind]

    async def quick(ctx: Context):
        assert ctx.call_id in ids("call_started")

    async def slow():
        await until(lambda: ids("call_finished"))

    with FakeAPI([[call("slow"), call("quick")], "Done."]) as api:
        run = await make_agent(api, tools=[quick, slow], journal=where).run("Go.", run_id="r")
    assert [c.status for c in run.calls] == ["ok", "ok"]


async def test_a_loaded_run_equals_the_live_one_and_resumes_with_the_same_request(where, make_agent):
    odd = {"z": "é 😀 \0 \x1e '%s' ?", "a": [2**70, 1.0, 1e-7, None, {}]}

    def echo(value: dict):
        return [value, "\ud800"]

    script = [[thinking("Hm."), {"type": "novel", "x": odd}, call("echo", value=odd)], error(401), "Done."]
    with FakeAPI(script) as api:
        agent = make_agent(api, tools=[echo], journal=where)
        with pytest.raises(APIError) as failure:
            await agent.run(["Go \0 \ud800.", "Now."], run_id="r")
        assert view(Journal(where).load("r")) == view(failure.value.run)
        run = await agent.run(["Go \0 \ud800.", "Now."], run_id="r")
    assert json.dumps(api.requests[2]) == json.dumps(api.requests[1])
    assert (view(Journal(where).load("r")), run.output) == (view(run), "Done.")


async def test_neither_keys_nor_deps_nor_tracebacks_are_stored(where):
    def fail():
        raise OSError("secret-in-error")

    with FakeAPI([call("fail"), error(401, message="bad key sk-secret-key")]) as api, pytest.raises(APIError):
        options = {"api_key": "sk-secret-key", "extra_headers": {"x-token": "secret-header"}}
        agent = Agent("claude-sonnet-5-6", tools=[fail], journal=where, base_url=api.url, **options)
        await agent.run("Go.", deps="secret-deps", run_id="r")
    assert "OSError" in str(stored(where, "r"))
    assert "secret" not in str(stored(where, "r"))


async def test_no_file_is_written_without_a_journal(make_agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with FakeAPI([PAY]) as api:
        await make_agent(api, tools=[guarded]).run("Go.", run_id="r")
    assert list(tmp_path.iterdir()) == []


async def test_the_files_are_private_and_in_wal_mode(path, make_agent):
    with FakeAPI(["Done."]) as api:
        await make_agent(api, journal=Path(path)).run("Go.")
    assert {os.stat(path + end).st_mode & 0o777 for end in ("", "-wal", "-shm")} == {0o600}
    assert sql(path, "SELECT * FROM pragma_journal_mode, pragma_user_version") == [("wal", 1)]


async def test_concurrent_runs_share_commits(where, make_agent):
    paid = []
    with FakeAPI(pays_once) as api:
        agent = make_agent(api, tools=[pay], journal=where)
        runs = await asyncio.gather(*(agent.run("Go.", deps=paid) for _ in range(40)))
    assert [view(Journal(where).load(run.id)) for run in runs] == list(map(view, runs))
    assert len(paid) == 40
    assert len({entry.updated for entry in Journal(where).list()}) < 40


# Going on


@pytest.mark.parametrize(("last", "status"), [("Done.", "done"), (reply(stop_reason="refusal"), "refused")])
async def test_a_finished_run_is_returned_as_it_is(where, make_agent, last, status):
    paid = []
    with FakeAPI([PAY, last]) as api:
        agent = make_agent(api, tools=[pay], journal=where)
        run = await agent.run("Go.", run_id="r", deps=paid)
        facts = stored(where, "r")
        for again in (await agent.resume("r"), await agent.resume(run), await agent.run("Go.", run_id="r")):
            assert view(again) == view(run)
        with pytest.raises(UsageError, match="another prompt"):
            await agent.run("Stop.", run_id="r")
        assert (await agent.resume("r")).status == status
    assert (stored(where, "r"), paid) == (facts, [5])


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
FIXED = raw_call("pay", '{"cents": 5}', id="same")


@pytest.mark.parametrize(
    ("settings", "turns"),
    [
        ({}, [FIXED, FIXED, "Done."]),
        ({"output": dict[str, int]}, ["Not JSON.", '{"a": 1}']),
        ({"tool_choice": "any"}, ["No.", FIXED, "Done."]),
        ({"approver": lambda call: Approve({"cents": 1})}, [FIXED, "Done."]),
        ({}, [reply(SEARCH, stop_reason="pause_turn"), [FOUND, "Done."]]),
        ({}, [FIXED, reply("No", stop_reason="refusal")]),
        ({"limits": Limits(turns=2)}, [FIXED, FIXED]),
    ],
    ids=["reused id", "typed", "forced", "edited", "paused", "refused", "limit"],
)
async def test_a_run_cut_off_after_any_fact_ends_the_same(path, make_agent, settings, turns):
    def model(body):
        return turns[sum(fact["type"] == "replied" for fact in stored(path, "r"))]

    with FakeAPI(model) as api:
        tools = [pay.with_options(idempotent=True, approval="approver" in settings)]
        agent = make_agent(api, tools=tools, journal=path, **settings)
        whole = await agent.run("Go.", run_id="r", deps=[])
        for count in range(len(stored(path, "r")) - 1, 0, -1):
            cut_off(path, count)
            run = await agent.resume("r", deps=[])
            assert (count, run.status, run.reason, run.messages) == (count, whole.status, whole.reason, whole.messages)
    assert api.refused == []


@pytest.mark.parametrize("how", ["in an agent", "in the background"])
async def test_no_cut_repeats_an_effect_that_is_out_of_the_runs_sight(path, make_agent, how):
    def model(body):
        if len(body["messages"]) > 1:
            return "Done."
        return PAY if "pay" in [definition["name"] for definition in body["tools"]] else call("clerk", prompt="Pay.")

    with FakeAPI(model) as api:
        inner = make_agent(api, tools=[guarded]).as_tool("clerk", "Pays.")
        tools = [inner if how == "in an agent" else guarded.with_options(background=True)]
        agent = make_agent(api, tools=tools, journal=path)
        run = await agent.run("Go.", run_id="r")
        approval = {run.pending[0].id: Approve()}
        waited = len(stored(path, "r"))
        await agent.resume("r", decisions=approval, deps=[])
        for count in range(len(stored(path, "r")) - 1, waited - 1, -1):
            cut_off(path, count)
            facts = [fact.get("fact", fact) for fact in stored(path, "r")]
            own = [fact["type"] for fact in facts if fact.get("id") == run.pending[0].id.split("/")[-1]]
            again = await agent.resume("r", decisions=approval, deps=(paid := []))
            assert paid == ([] if "call_started" in own else [5])
            assert [p.reason for p in again.pending] == (["unknown_outcome"] if own[-1] == "call_started" else [])
            assert (await agent.resume("r", decisions={p.id: Deny() for p in again.pending})).status == "done"
    assert api.refused == []


@pytest.mark.parametrize(("then", "now"), [(True, False), (False, True), (True, True)])
async def test_a_call_runs_again_only_if_that_was_safe_and_still_is(where, make_agent, then, now):
    paid = []
    with FakeAPI(pays_once) as api:
        await make_agent(api, tools=[pay.with_options(idempotent=then)], journal=where).run(
            "Go.", run_id="r", deps=paid
        )
        cut_off_in_call(where, "r")
        with pytest.raises(DefinitionError, match="tool pay"):
            await make_agent(api, journal=where).resume("r")
        run = await make_agent(api, tools=[pay.with_options(idempotent=now)], journal=where).resume("r", deps=paid)
    assert (run.reason, paid) == ((None, [5, 5]) if then and now else ("unknown_outcome", [5]))


async def test_the_model_cannot_repeat_a_call_whose_outcome_stays_unknown(where, make_agent):
    paid = []
    with FakeAPI([PAY, "Done.", PAY, error(400), PAY, call("pay", cents=6), "Done."]) as api:
        agent = make_agent(api, tools=[pay], journal=where, approver=lambda call: True)
        await agent.run("Go.", run_id="r", deps=paid)
        cut_off_in_call(where, "r")
        [pending] = (await agent.resume("r", deps=paid)).pending
        with pytest.raises(APIError):
            await agent.resume("r", decisions={pending.id: Deny()}, deps=paid)
        run = await agent.resume("r", deps=paid)
    assert ([c.status for c in run.calls], paid) == (["unknown", "not_run", "not_run", "ok"], [5, 6])


async def test_a_pending_call_shows_the_input_that_its_tool_got(where, make_agent):
    paid = []
    with FakeAPI(pays_once) as api:
        agent = make_agent(api, tools=[pay], journal=where, before_call=lambda call: {"cents": 7})
        await agent.run("Go.", run_id="r", deps=paid)
        cut_off_in_call(where, "r")
        assert ([p.input for p in (await agent.resume("r")).pending], paid) == ([{"cents": 7}], [7])


async def test_a_call_is_repeated_with_the_input_that_its_key_was_used_for(where, make_agent):
    paid = []
    with FakeAPI(pays_once) as api:
        tools = [pay.with_options(idempotent=True)]
        agent = make_agent(api, tools=tools, journal=where, before_call=lambda call: {"cents": 7 + len(paid)})
        await agent.run("Go.", run_id="r", deps=paid)
        cut_off_in_call(where, "r")
        await agent.resume("r", deps=paid)
    assert paid == [7, 7]


async def test_an_agent_does_not_finish_the_crashed_run_of_another(path, make_agent):
    def forecast() -> str: ...

    with FakeAPI(pays_once) as api:
        agent, paid = make_agent(api, tools=[pay], journal=path), []
        await agent.run("Pay.", run_id="r", deps=[])
        cut_off(path, 3)  # The reply is stored, and its call has not started.
        with pytest.raises(DefinitionError, match="pay"):
            await make_agent(api, tools=[forecast], journal=path).resume("r", deps=paid)
        assert ((await agent.resume("r", deps=paid)).status, paid) == ("done", [5])


async def test_a_run_id_is_not_reused_for_another_conversation(where, make_agent):
    with FakeAPI(["To Ann.", "To Bob.", "Sent to Ann."]) as api:
        agent = make_agent(api, journal=where)
        ann, bob = await agent.run("Ann"), await agent.run("Bob")
        for _ in range(2):
            assert (await agent.run("Yes.", history=ann, run_id="r")).output == "Sent to Ann."
        with pytest.raises(UsageError, match="run_id"):
            await agent.run("Yes.", history=bob, run_id="r")


async def test_limits_count_across_resumes_and_not_while_a_run_waits(where, make_agent):
    paid = []
    with FakeAPI([PAY, PAY, "Done."]) as api:
        agent = make_agent(api, tools=[pay], journal=where, limits=Limits(turns=1))
        run = await agent.run("Go.", deps=paid)
        assert [(await agent.resume(run.id, deps=paid)).reason, paid] == ["turns", [5]]
        for seq, fact in enumerate(stored(where, run.id)):
            an_hour_ago = json.dumps(fact | {"at": fact["at"] - 3600})
            sql(where, f"UPDATE toolturn_facts SET fact = '{an_hour_ago}' WHERE seq = {seq}")
        done = await agent.resume(run.id, deps=paid, limits=Limits(seconds=60))
    assert (done.output, paid) == ("Done.", [5, 5])
    assert done.usage.output_tokens > 2 * run.usage.output_tokens


async def test_a_run_that_is_being_run_can_be_read_but_not_resumed_or_deleted(where, make_agent):
    journal, started, finish = Journal(where), asyncio.Event(), asyncio.Event()

    async def work():
        started.set()
        await finish.wait()

    with FakeAPI([call("work"), "Done."]) as api:
        agent = make_agent(api, tools=[work], journal=journal)
        task = asyncio.create_task(agent.run("Go.", run_id="r"))
        await started.wait()
        assert (journal.load("r").calls[0].status, [e.id for e in journal.list("running")]) == ("running", ["r"])
        for attempt in (agent.resume("r"), agent.run("Go.", run_id="r"), asyncio.to_thread(journal.delete, "r")):
            with pytest.raises(RunBusy):
                await attempt
        finish.set()
        assert (await task).output == "Done."


async def test_a_holder_that_lost_the_run_neither_writes_nor_calls(where, make_agent):
    def taken_over(body):
        sql(where, "UPDATE toolturn_runs SET holder = 'another'")
        return PAY

    paid = []
    with FakeAPI([taken_over]) as api, pytest.raises(RunBusy):
        await make_agent(api, tools=[pay], journal=where).run("Go.", run_id="r", deps=paid)
    assert (paid, [fact["type"] for fact in stored(where, "r")]) == ([], ["started", "asked"])


async def test_a_holder_that_lost_the_run_starts_no_call_early(where, make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.journal.writer.LEASE_SECONDS", 0.2)

    def taken_over(body):
        sql(where, "UPDATE toolturn_runs SET holder = 'another'")
        return [pause(0.25), PAY, pause(0.05), "More."]

    paid = []
    with FakeAPI([taken_over]) as api, pytest.raises(RunBusy):
        await make_agent(api, tools=[pay.with_options(read_only=True)], journal=where).run("Go.", deps=paid)
    assert paid == []


# Conversations


async def test_a_conversation_goes_on_under_the_current_system_and_tools(where, make_agent):
    journal = Journal(where)
    with FakeAPI([[thinking("Hm."), PAY], "One.", "Two.", "Three."]) as api:
        await make_agent(api, tools=[pay], system="Old.", journal=where).run("First", run_id="a", deps=[])
        agent = make_agent(api, tools=[pay.with_options(description="Newer.")], system="New.", journal=where)
        await agent.run("Second", history=journal.load("a"), run_id="b")
        run = await agent.run("Third", history=journal.load("b"), run_id="c")
    last = api.requests[-1]
    assert ("New." in str(last["system"]), last["tools"][0]["description"]) == (True, "Newer.")
    assert last["messages"] == run.messages[:-1]
    assert (len(run.messages), check_history(run.messages), view(journal.load("c"))) == (8, [], view(run))
    assert [(entry.id, entry.parent) for entry in journal.list()] == [("c", "b"), ("b", "a"), ("a", None)]


@pytest.mark.parametrize(
    ("prompt", "step", "turns"),
    [
        ("Next.", "Fine.", 50),
        ([{"type": "text", "text": "Next."}], "Fine.", 50),
        ([{"type": "text", "text": "Next.", "cache_control": {"type": "ephemeral"}}], "Fine.", 50),
        (["Next.", ""], "Fine.", 50),
        (["Next."], PAY, 1),
    ],
    ids=["text", "blocks", "cache marker", "empty block", "after a limit"],
)
async def test_a_conversation_stores_its_history_once(path, make_agent, prompt, step, turns):
    with FakeAPI(lambda body: step) as api:
        agent = make_agent(api, tools=[pay], journal=path, limits=Limits(turns=turns))
        run = await agent.run("The opening words.", deps=[])
        for _ in range(8):
            run = await agent.run(prompt, history=Journal(path).load(run.id), deps=[])
    assert (view(Journal(path).load(run.id)), api.refused) == (view(run), [])
    assert "The opening words." in str(api.requests[-1]["messages"][0])
    assert sql(path, "SELECT count(*) FROM toolturn_facts WHERE fact LIKE '%The opening words.%'") == [(1,)]


async def test_the_journal_grows_in_step_with_the_turns(path, make_agent):
    sizes = []
    with FakeAPI(lambda body: PAY) as api:
        for turns in (10, 100):
            agent = make_agent(api, tools=[pay], journal=path, limits=Limits(turns=turns))
            run = await agent.run("Go.", deps=[])
            sizes.append(len(json.dumps(stored(path, run.id))) / turns)
    assert sizes[1] < 1.1 * sizes[0]


async def test_a_continuation_keeps_its_history_whatever_becomes_of_the_earlier_run(where, make_agent):
    journal = Journal(where)
    with FakeAPI([PAY, "Child.", "Parent."]) as api:
        agent = make_agent(api, tools=[pay], journal=where, limits=Limits(turns=1))
        parent = await agent.run("First", deps=[])
        child = await agent.run("Second", history=parent)
        await agent.resume(parent, limits=Limits())
    journal.delete(parent.id)
    assert (view(journal.load(child.id)), journal.export(child.id)["messages"]) == (view(child), child.messages)
    assert [entry.id for entry in journal.list()] == [child.id]
    journal.delete(child.id)
    assert sql(where, "SELECT * FROM toolturn_facts") == []


@pytest.mark.parametrize("origin", ["no journal", "another journal", "deleted", "id reused", "partly stored"])
async def test_a_history_that_the_journal_lacks_is_stored_with_the_run(path, make_agent, tmp_path, origin):
    journal = Journal(path)
    first = {"no journal": None, "another journal": Journal(tmp_path / "other.db")}.get(origin, journal)
    with FakeAPI(lambda body: "Fine.") as api:
        earlier = await make_agent(api, journal=first).run("First", run_id="a")
        agent = make_agent(api, journal=journal)
        if origin in ("deleted", "id reused"):
            journal.delete("a")
        if origin == "id reused":
            await agent.run("Someone else's", run_id="a")
        if origin == "partly stored":  # As after a write that failed.
            cut_off(path, 2)
        run = await agent.run("Second", history=earlier)
    assert journal.load(run.id).messages == run.messages
    assert run.messages[:2] == earlier.messages


async def test_a_cut_result_can_be_read_in_a_later_run(where, make_agent):
    def dump():
        return "a" * 3000 + "needle" + "b" * 3000

    def read(body):
        return call("read_result", call_id=first.calls[0].id, offset=2900)

    with FakeAPI([call("dump"), "One.", "Two.", read, "Three."]) as api:
        agent = make_agent(api, tools=[dump, read_result], journal=where, limits=Limits(result_chars=1000))
        first = await agent.run("First")
        second = await agent.run("Second", history=first)
        third = await agent.run("Third", history=Journal(where).load(second.id))
    assert ("needle" in str(first.messages), "needle" in third.calls[0].content) == (False, True)


# Without an agent


async def test_runs_are_listed_loaded_exported_and_deleted(where, make_agent):
    journal = Journal(where)
    assert journal.list() == []
    with FakeAPI(["Done.", PAY, error(400)]) as api:
        agent = make_agent(api, tools=[guarded], journal=where)
        done, waiting = await agent.run("Go.", run_id="a"), await agent.run("Go.", run_id="b")
        with pytest.raises(APIError):
            await agent.run("Go.", run_id="c")
    assert [(entry.id, entry.status) for entry in journal.list()] == [("c", "failed"), ("b", "waiting"), ("a", "done")]
    assert ([e.id for e in journal.list("waiting")], [e.id for e in journal.list(limit=1)]) == (["b"], ["c"])
    assert (journal.load("a").output, view(journal.load("b"))) == ("Done.", view(waiting))
    exported = json.loads(json.dumps(journal.export("a")))
    assert (exported["status"], exported["messages"], exported["facts"]) == ("done", done.messages, stored(where, "a"))
    journal.delete("b")
    for use in (journal.load, journal.export, journal.delete, agent.resume_sync):
        with pytest.raises(UsageError, match="no run 'b'"):
            use("b")
    with pytest.raises(UsageError, match="no run 'b'"):
        await agent.resume(waiting, decisions={waiting.pending[0].id: Approve()})


def test_a_status_that_does_not_exist_is_refused(path):
    with pytest.raises(UsageError, match="waiting"):
        Journal(path).list("pending")


async def test_the_manuals_queries_find_what_they_say(where, make_agent):
    with FakeAPI([PAY, "Done.", PAY]) as api:
        agent = make_agent(api, tools=[guarded], journal=where)
        run = await agent.run("Go \0.", run_id="ID")
        await agent.resume(run, decisions={run.pending[0].id: Approve()}, deps=[])
        await agent.run("Go.", run_id="waits")
    manual = (Path(__file__).parents[1] / "docs/journal-format.md").read_text()
    queries = "".join(re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)).split(";")[:-1]
    waiting, steps, decisions, orphans, counts = queries
    assert [row[0] for row in sql(where, waiting)] == ["waits"]
    if "://" in where:
        assert dict(sql(where, counts)).items() >= {"started": 2, "replied": 3, "decided": 1}.items()
        return
    kinds = "started asked replied call_held stopped resumed decided call_started call_finished asked replied stopped"
    assert [row[1] for row in sql(where, steps)] == kinds.split()
    assert [row[:3] for row in sql(where, decisions)] == [("ID", run.pending[0].id, "approve")]
    assert sql(where, orphans) == []
    sql(where, "UPDATE toolturn_runs SET status = 'running', expires = 1 WHERE id = 'waits'")
    assert sql(where, orphans) == [("waits",)]


# A journal that cannot be used


@contextlib.contextmanager
def locked(where):
    with connect(where) as connection:
        connection.execute("BEGIN" if "://" in where else "BEGIN IMMEDIATE")
        connection.execute("UPDATE toolturn_runs SET updated = updated")
        yield
        connection.execute("ROLLBACK")


async def test_a_lock_stops_the_run_before_its_effect_and_not_the_event_loop(where, make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.journal.database.PATIENCE_SECONDS", 0)
    if "://" in where:
        from toolturn.journal import postgres

        monkeypatch.setattr(postgres, "_BEGIN", postgres._BEGIN.replace("'1s'", "'250ms'"))
    paid, ticks = [], 0
    with FakeAPI([PAY, PAY, "Done."]) as api, contextlib.ExitStack() as locks:

        async def lock(call):
            await until(lambda: len(stored(where, "r")) == 3)
            locks.enter_context(locked(where))

        agent = make_agent(api, tools=[pay], journal=where, before_call=lock)
        task = asyncio.create_task(agent.run("Go.", run_id="r", deps=paid))
        await until(lambda: locks._exit_callbacks)
        while not task.done():
            ticks += await asyncio.sleep(0.01, 1)
        with pytest.raises(JournalError, match="locked") as failure:
            await task
        assert (paid, ticks > 5, failure.value.run.id) == ([], True, "r")
        locks.close()
        run = await make_agent(api, tools=[pay], journal=where).resume("r", deps=paid)
    assert (run.output, paid) == ("Done.", [5, 5])


@pytest.mark.parametrize(("big", "paid_before", "then"), [("input", 0, "done"), ("result", 1, "waiting")])
async def test_a_full_disk_loses_no_effect(path, make_agent, monkeypatch, big, paid_before, then):
    def small_disk(*args, connect=sqlite3.connect, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA max_page_count = 15")
        return connection

    def save(text: str):
        paid.append(text)
        return "x" * 90_000 if big == "result" else "ok"

    def model(body):
        return call("save", text="x" * (90_000 if big == "input" else 1)) if len(body["messages"]) == 1 else "Done."

    paid = []
    with FakeAPI(model) as api:
        agent = make_agent(api, tools=[save], journal=path)
        with monkeypatch.context() as patch, pytest.raises(JournalError, match="disk is full"):
            patch.setattr(sqlite3, "connect", small_disk)
            await agent.run("Go.", run_id="r")
        assert (len(paid), len(api.requests)) == (paid_before, 1)
        Journal(path).close()
        assert ((await agent.resume("r")).status, len(paid)) == (then, 1)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def rewrite(old, new):
    return lambda path: sql(path, f"UPDATE toolturn_facts SET fact = replace(fact, '{old}', '{new}')")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: overwrite(path, 4096, b"\xff" * 30_000), "corrupt"),
        (lambda path: Path(path).write_text("id,total\n" * 100), "not a toolturn journal"),
        (lambda path: sql(path, "PRAGMA application_id = 7"), "not a toolturn journal"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "newer toolturn"),
        (lambda path: sql(path, "DELETE FROM toolturn_facts WHERE seq = 1"), "missing"),
        (rewrite('"asked"', '"from_the_future"'), "newer toolturn"),
        (rewrite('"asked"', '"asked'), "backup"),
        (rewrite('"calls":["t', '"calls":["u'), "backup"),
    ],
    ids=["corrupt", "text", "foreign", "newer", "gap", "newer fact", "broken fact", "flipped bit"],
)
async def test_a_damaged_journal_gives_a_clear_error_and_runs_nothing(path, make_agent, damage, cause):
    paid = []
    with FakeAPI([PAY]) as api:
        agent = make_agent(api, tools=[guarded], journal=path)
        run = await agent.run("Go.", run_id="r")
        Journal(path).close()
        damage(path)
        for _ in range(2):
            with pytest.raises(JournalError, match=cause):
                await agent.resume("r", decisions={run.pending[0].id: Approve()}, deps=paid)
        with pytest.raises(JournalError, match=cause):
            Journal(path).export("r")
    assert paid == []


async def test_nothing_is_asked_of_the_model_if_the_journal_cannot_be_made(tmp_path, make_agent):
    with FakeAPI([]) as api, pytest.raises(JournalError, match="folder does not exist"):
        await make_agent(api, journal=tmp_path / "typo" / "runs.db").run("Go.")


async def test_half_a_surrogate_pair_in_a_block_of_a_reply_is_stored(make_agent, where):
    message = {"type": "message", "content": [{"type": "newer", "note": "\ud83d"}], "stop_reason": "end_turn"}
    with FakeAPI([raw(json.dumps(message), content_type="application/json")]) as api:
        run = await make_agent(api, journal=where).run("Go")
    assert Journal(where).load(run.id).messages == run.messages
    assert run.messages[1]["content"] == [{"type": "newer", "note": "\ufffd"}]


async def test_a_stored_answer_that_no_longer_fits_its_type_says_so(make_agent, path):
    with FakeAPI(["Plain words."]) as api:
        await make_agent(api, journal=path).run("Go", run_id="once")
        run = await make_agent(api, journal=path, output=list[int]).run("Go", run_id="once")
    with pytest.raises(UsageError, match="does not fit this agent's output type"):
        run.output  # noqa: B018


async def test_a_run_that_changed_its_tools_is_continued_by_a_pointer_too(make_agent, where):
    def unlock(ctx: Context):
        ctx.add_tools(pay)

    with FakeAPI([call("unlock"), [thinking("So."), "Open."], "Still."]) as api:
        agent = make_agent(api, tools=[unlock], journal=where)
        first = await agent.run("Go")
        run = await agent.run("And?", history=first)
    assert Journal(where).list()[0].parent == first.id
    assert Journal(where).load(run.id).messages == run.messages


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_later_call_does_not_run_without_the_deps_that_the_run_began_with(make_agent, path, read_only):
    paid, tools = [], [tool(lambda: "Yes.", name="ask", approval=True), pay.with_options(read_only=read_only)]
    with FakeAPI([call("ask"), [PAY, pause(0.02), "Paying."], "Done."]) as api:
        agent = make_agent(api, tools=tools, journal=path)
        run = await agent.run("Go", deps=paid)
        with pytest.raises(UsageError, match="began with deps"):
            await agent.resume(run.id, decisions={run.pending[0].id: Approve()})
        run = await agent.resume(run.id, deps=paid)
    assert (run.output, paid, run.calls[1].status) == ("Done.", [5], "ok")
