"""Runs on Temporal workers, against a real server. TOOLTURN_FLEET_RUNS=300 runs the last test in full."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter

import pytest
from conftest import sql
from pydantic import BaseModel

from toolturn import (
    Agent,
    Answer,
    Approve,
    Context,
    Deny,
    Document,
    Limits,
    Retry,
    ToolError,
    ToolturnError,
    UsageError,
    tool,
)
from toolturn.testing import FakeAPI, call, error

pytest.importorskip("temporalio")
from temporalio.client import Client, WorkflowFailureError

from toolturn.temporal import Remote, worker, workflow

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}


@pytest.fixture
def address():
    return os.environ.get("TOOLTURN_TEMPORAL_ADDRESS") or pytest.skip("TOOLTURN_TEMPORAL_ADDRESS is not set")


class Fleet:
    """A queue of its own, and tools that note their effects in `deps`."""

    def __init__(self, client, journal):
        self.client, self.journal, self.queue = client, journal, f"test-{uuid.uuid4().hex}"
        self.effects, self.go = [], asyncio.Event()

    def open(self, api, tools=(), model="claude-sonnet-5-6", **settings):
        tools = tools or [refund, note, slow]
        self.agent = Agent(model, tools=tools, journal=self.journal, base_url=api.url, **settings)
        self.remote = Remote(self.agent, self.client, queue=self.queue)
        return self.remote

    def worker(self, agent=None, **options):
        return worker(agent or self.agent, self.client, queue=self.queue, deps=self, **options)

    def handle(self, id):
        return self.client.get_workflow_handle(f"{self.queue}/{id}")

    def facts(self, id):
        return [fact["type"] for fact in self.agent.journal.export(id)["facts"]]

    async def crossed(self, id):
        """All that Temporal has stored of a run."""
        return b"".join(event.SerializeToString() for event in (await self.handle(id).fetch_history()).events)


@pytest.fixture
async def fleet(address, path, monkeypatch):
    monkeypatch.setattr("toolturn.temporal.activity.CANCEL_POLL_SECONDS", 0.02)
    return Fleet(await Client.connect(address), path)


@tool(approval=True)
async def refund(cents: int, ctx: Context) -> str:
    ctx.deps.effects.append(cents)
    return "Refunded."


@tool
async def note(text: str, ctx: Context) -> str:
    ctx.deps.effects.append(text)
    return "Noted."


@tool
async def slow(ctx: Context) -> str:
    ctx.deps.effects.append("slow")
    await ctx.deps.go.wait()
    return "At last."


async def until(condition):
    async with asyncio.timeout(100):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


async def test_a_run_waits_without_a_worker_and_only_ids_cross_temporal(fleet):
    class Verdict(BaseModel):
        text: str

    class Refusal(Deny): ...

    calls = [call("refund", cents=cents) for cents in range(5)]
    with FakeAPI([calls, '{"text": "other"}', '{"text": "SECRET answer"}']) as api:
        remote = fleet.open(api, output=Verdict)
        async with fleet.worker(concurrency=1):
            id = await remote.submit("SECRET prompt")
            run = await remote.wait(id)
            assert (run.status, run.reason, fleet.effects) == ("waiting", "approval", [])
            assert (await remote.wait(await remote.submit("Is the one slot free?"))).output.text == "other"
            decisions = [
                Approve({"cents": 10}),
                Refusal(ValueError("SECRET reason")),
                Answer(Verdict(text="SECRET value")),
            ]
            decisions += [Answer(Document("SECRET page")), Answer(ToolError("SECRET error"))]
            await remote.decide(id, dict(zip([each.id for each in run.pending], decisions, strict=True)))
            seen = [run async for run in remote.watch(id)]
            assert await fleet.handle(id).result() == "done"
    assert (seen[-1].output, fleet.effects) == (Verdict(text="SECRET answer"), [10])
    _, denied, answered, document, failed = (each.content for each in seen[-1].calls)
    assert (failed, seen[-1].calls[-1].status) == ("SECRET error", "error")
    assert "SECRET reason" in denied and answered == '{"text":"SECRET value"}'
    assert document[0]["type"] == "document" and "SECRET page" in str(document)
    crossed = await fleet.crossed(id)
    assert id.encode() in crossed and b"SECRET" not in crossed
    fleet.agent.journal.delete(id)
    assert sql(fleet.journal, "SELECT * FROM toolturn_values") == []


async def test_submitting_and_deciding_twice_act_once(fleet):
    with FakeAPI([call("refund", cents=5), "Done."]) as api:
        remote = fleet.open(api)
        assert await asyncio.gather(*(remote.submit("Refund", run_id="r") for _ in range(3))) == ["r"] * 3
        async with fleet.worker():
            [pending] = (await remote.wait("r")).pending
            with pytest.raises(UsageError, match="another prompt"):
                await remote.submit("Something else", run_id="r")
            with pytest.raises(UsageError, match="no call 'typo'"):
                await remote.decide("r", {pending.id: Deny(), "typo": Approve()})
            with pytest.raises(UsageError, match="not valid"):
                await remote.decide("r", {pending.id: Approve({"cents": "many"})})
            for decision in Retry(0), Approve(), Deny(), Approve({"cents": 6}):
                await remote.decide("r", {pending.id: decision})
            assert (await remote.wait("r")).output == "Done."
            facts = fleet.facts("r")
            await remote.submit("Refund", run_id="r")
            await remote.decide("r", {pending.id: Approve()})
            await remote.cancel("r")
            assert await fleet.handle("r").result() == "done"
    assert (fleet.effects, fleet.facts("r")) == ([5], facts)


async def test_a_decision_is_kept_while_other_calls_run(fleet):
    with FakeAPI([[call("refund", cents=5), call("slow")], "Done."]) as api:
        remote = fleet.open(api)
        async with fleet.worker():
            async for run in remote.watch(await remote.submit("Refund")):
                if run.pending and not fleet.go.is_set():
                    assert run.status == "running"
                    await remote.decide(run.id, {run.pending[0].id: Approve()})
                    fleet.go.set()
    assert (run.output, fleet.effects) == ("Done.", ["slow", 5])


async def test_an_agent_used_as_a_tool_gets_decisions_and_is_handed_on(fleet):
    with FakeAPI([call("clerk", prompt="Go"), [call("slow"), call("refund", cents=5)], "Paid.", "Done."]) as api:
        fleet.open(api, [slow.with_options(approval=True), refund])
        remote = fleet.open(api, [fleet.agent.as_tool("clerk", "Refunds.")])
        async with fleet.worker():
            run = await remote.wait(await remote.submit("Refund"))
            await remote.decide(run.id, {run.pending[0].id: Approve()})
            await until(lambda: fleet.effects)
            await remote.decide(run.id, {run.pending[1].id: Approve()})  # Its agent is being run just now.
            asyncio.get_running_loop().call_later(0.3, fleet.go.set)
        async with fleet.worker():
            assert (await remote.wait(run.id)).output == "Done."
    assert fleet.effects == ["slow", 5]


async def test_a_client_that_dies_before_it_tells_temporal_loses_nothing(fleet, monkeypatch):
    async def die(*args, **options):
        raise ConnectionAbortedError

    monkeypatch.setattr(workflow, "FIRST_LOOK_SECONDS", 0.2)
    with FakeAPI([call("refund", cents=5), "Done."]) as api:
        remote, doomed = fleet.open(api), await Client.connect(fleet.client.service_client.config.target_host)
        doomed.start_workflow = die
        dying = Remote(fleet.agent, doomed, queue=fleet.queue)
        async with fleet.worker():
            with pytest.raises(ConnectionAbortedError):
                await dying.submit("Refund", run_id="r")
            with monkeypatch.context() as patch, pytest.raises(ToolturnError, match=r"no open workflow.*call resume"):
                patch.setattr(workflow, "SILENCE_SECONDS", 0)
                await remote.wait("r")
            await remote.submit("Refund", run_id="r")
            [pending] = (await remote.wait("r")).pending
            with pytest.raises(ConnectionAbortedError):
                await dying.decide("r", {pending.id: Approve()})
            assert (await remote.wait("r")).output == "Done."  # The workflow looked of its own accord.
    assert fleet.effects == [5]


@pytest.mark.parametrize("by", ["toolturn", "temporal"])
async def test_a_cancel_ends_a_run_that_runs_or_waits(fleet, by):
    with FakeAPI([call("slow"), call("refund", cents=5), "Done."]) as api:
        remote = fleet.open(api)
        async with fleet.worker():
            running = await remote.submit("One")
            await until(lambda: fleet.effects)
            waiting = await remote.wait(await remote.submit("Two"))
            for id, outcome in (running, "unknown"), (waiting.id, "not_run"):
                await (remote.cancel(id) if by == "toolturn" else fleet.handle(id).cancel())
                assert await fleet.handle(id).result() == "cancelled"
                run = await remote.wait(id)
                assert (run.status, run.calls[0].status) == ("cancelled", outcome)
            await remote.decide(waiting.id, {waiting.pending[0].id: Approve()})
            await remote.submit("Two", run_id=waiting.id)
            assert (await remote.wait(waiting.id)).status == "cancelled"
            await remote.resume(waiting.id)
            assert (await remote.wait(waiting.id)).output == "Done."
    assert fleet.effects == ["slow"]


async def test_a_cancel_before_any_worker_asks_nothing(fleet):
    with FakeAPI([]) as api:
        remote = fleet.open(api)
        await remote.cancel(id := await remote.submit("Never mind"))
        async with fleet.worker():
            assert (await remote.wait(id)).status == "cancelled"


@pytest.mark.parametrize("how", ["in time", "too slow", "with its event loop"])
async def test_a_worker_that_stops_hands_its_runs_on(fleet, how):
    tools = [refund, slow, note.with_options(exclusive=True)]
    with FakeAPI([[call("refund", cents=5), call("slow"), call("note", text="next")], "Done."]) as api:
        remote, others = fleet.open(api, tools), asyncio.all_tasks()
        async with fleet.worker(grace=0.05 if how == "too slow" else 30):
            id = await remote.submit("Go")
            await until(lambda: fleet.effects)
            if how == "in time":
                asyncio.get_running_loop().call_later(0.2, fleet.go.set)
            elif how == "with its event loop":  # As `asyncio.run` ends, but sparing Temporal's own tasks.
                for task in asyncio.all_tasks() - others:
                    if "toolturn" in task.get_coro().cr_code.co_filename:
                        task.cancel()
        left = fleet.agent.journal.load(id)
        assert left.status == "running"
        assert [each.status for each in left.calls] == ["waiting", "ok" if how == "in time" else "running", "new"]
        async with fleet.worker():
            pending = (await remote.wait(id)).pending
            assert [each.reason for each in pending[1:]] == ([] if how == "in time" else ["unknown_outcome"])
            await remote.decide(id, {each.id: Answer("It ran.") if each.attempt else Approve() for each in pending})
            assert (await remote.wait(id)).output == "Done."
    assert fleet.effects == ["slow", 5, "next"]


async def test_temporals_own_deadline_comes_well_after_the_grace(fleet):
    with FakeAPI([]) as api:  # When the two fall together, about one shutdown in fifty never ends.
        fleet.open(api)
        async with fleet.worker(grace=1) as running:
            assert running.config()["graceful_shutdown_timeout"].total_seconds() > 10


async def test_a_stopping_worker_starts_no_call_and_a_held_run_is_waited_for(fleet):
    with FakeAPI([[call("slow"), call("note", text="next")], "Done."]) as api:
        remote = fleet.open(api, [slow, note.with_options(exclusive=True)])
        async with fleet.worker() as first:
            id = await remote.submit("Go")
            await until(lambda: fleet.effects)
            asyncio.get_running_loop().call_later(0.2, fleet.go.set)
            await first.shutdown()
        assert [each.status for each in fleet.agent.journal.load(id).calls] == ["ok", "new"]
        claim = await fleet.agent.journal._store.claim(id, create=False)  # As a frozen worker's lease would be.
        async with fleet.worker():
            while (await fleet.handle(id).describe()).raw_description.pending_activities[0].attempt < 3:
                await asyncio.sleep(0.05)
            assert fleet.effects == ["slow"]
            await claim.release()
            assert (await remote.wait(id)).output == "Done."
    assert fleet.effects == ["slow", "next"]


async def test_a_blocked_event_loop_loses_its_heartbeat_and_nothing_else(fleet, monkeypatch):
    async def blocking(ctx: Context) -> str:
        time.sleep(2.2)
        await asyncio.sleep(0.5)  # Long enough to hear that Temporal gave up.
        ctx.deps.effects.append("blocking")
        return "Finished."

    monkeypatch.setattr(workflow, "SILENCE_SECONDS", 1)
    with FakeAPI([[call("blocking"), call("refund", cents=5)]]) as api:
        remote = fleet.open(api, [blocking, refund])
        async with fleet.worker():
            run = await remote.wait(await remote.submit("Go"))
            assert "resumed" in fleet.facts(run.id)
    assert (run.reason, fleet.effects) == ("approval", ["blocking"])
    assert [each.status for each in run.calls] == ["ok", "waiting"]


async def test_an_api_error_gets_only_the_drivers_retries(fleet, quick_retries):
    with FakeAPI([error(529, message="SECRET")] * 3 + ["Done."]) as api:
        remote = fleet.open(api, limits=Limits(retries=2))
        async with fleet.worker():
            id = await remote.submit("Go")
            assert await fleet.handle(id).result() == "failed"
            assert ((await remote.wait(id)).reason, len(api.requests)) == ("overloaded_error", 3)
            assert b"SECRET" not in await fleet.crossed(id)
            await remote.cancel(id)  # Too late, and not kept for later.
            await remote.resume(id)
            assert (await remote.wait(id)).output == "Done."


async def test_a_run_outlives_a_journal_outage_and_its_workflow(fleet, monkeypatch, caplog):
    def model(body):
        if len(api.requests) == 1:
            monkeypatch.setattr("toolturn.journal.tables.write", lambda *_: monkeypatch.undo() or 1 / 0)
        return call("refund", cents=5) if len(body["messages"]) == 1 else "Done."

    with FakeAPI(model) as api:
        remote = fleet.open(api)
        async with fleet.worker():
            run = await remote.wait(await remote.submit("Refund"))
            assert run.status == "waiting" and "could not be advanced" in caplog.text
            await fleet.handle(run.id).terminate()
            await remote.decide(run.id, {run.pending[0].id: Approve()})
            assert (await remote.wait(run.id)).output == "Done."
    assert fleet.effects == [5]


async def test_a_decision_that_the_workers_tools_refuse_can_be_replaced(fleet, caplog):
    with FakeAPI([call("refund", cents=5), "Done."]) as api:
        remote = fleet.open(api)
        run = await fleet.agent.run("Refund")  # Begun without Temporal.
        async with fleet.worker(fleet.agent.with_options(tools=[note])):
            await remote.decide(run.id, {run.pending[0].id: Approve()})
            assert (await remote.wait(run.id)).status == "waiting"
            await remote.decide(run.id, {run.pending[0].id: Deny()})
            assert (await remote.wait(run.id)).calls[0].status == "denied"
    assert "no longer has the tool refund" in caplog.text


async def test_a_worker_with_another_journal_fails_the_workflow_and_says_why(fleet, tmp_path, caplog):
    with FakeAPI([]) as api:
        remote = fleet.open(api)
        async with fleet.worker(fleet.agent.with_options(journal=tmp_path / "other.db")):
            with pytest.raises(WorkflowFailureError):
                await fleet.handle(id := await remote.submit("Go")).result()
    assert "has no run" in caplog.text and b"has no run" not in await fleet.crossed(id)


async def test_a_long_workflow_starts_a_new_history(fleet, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_EVENTS", 15)
    with FakeAPI([*(call("refund", cents=cents) for cents in range(2)), "Done."]) as api:
        remote = fleet.open(api)
        async with fleet.worker():
            id = await remote.submit("Refund")
            while (run := await remote.wait(id)).pending:
                await remote.decide(id, {run.pending[0].id: Approve()})
            events = (await fleet.handle(id).fetch_history()).events
    assert (run.output, fleet.effects) == ("Done.", [0, 1])
    assert events[0].workflow_execution_started_event_attributes.continued_execution_run_id


async def test_a_history_of_ten_megabytes(fleet):
    history = [{"role": role, "content": "word " * 200_000} for role in ("user", "assistant") * 5]
    with FakeAPI([call("refund", cents=5), "Done."]) as api:
        remote = fleet.open(api, model="no-known-window")  # Or the history would be cut to fit.
        async with fleet.worker():
            run = await remote.wait(await remote.submit("Refund", history=history))
            await remote.decide(run.id, {run.pending[0].id: Answer("word " * 600_000)})
            assert (await remote.wait(run.id)).output == "Done."
    assert sum(len(str(message)) for message in api.requests[1]["messages"]) > 10_000_000
    assert len(await fleet.crossed(run.id)) < 20_000


DESK = """
from toolturn import Agent, tool

@tool(approval=True)
def refund(cents: int) -> str:
    return "Refunded."

@tool
def note(text: str): ...

agent = Agent("claude-sonnet-5-6", journal={journal!r}, base_url={url!r}, {settings})
"""


def worker_command(target, *options):
    return [sys.executable, "-m", "toolturn", "worker", target, *options]


async def test_the_default_queue_is_the_targets_name_and_outlasts_a_deploy(
    fleet, address, tmp_path, monkeypatch, caplog
):
    def deploy(settings):
        source = DESK.format(journal=fleet.journal, url=api.url, settings=settings)
        (tmp_path / f"{fleet.queue}.py").write_text(source)
        exec(source, names := {})
        return Remote(names["agent"], fleet.client, queue=fleet.queue)

    with FakeAPI([call("refund", cents=5), "Done."]) as api, contextlib.ExitStack() as stack:
        old = deploy("tools=[refund], system='Be brief.'")
        waiting = asyncio.create_task(old.wait(await old.submit("Refund")))
        with monkeypatch.context() as patch:
            patch.setattr(workflow, "SILENCE_SECONDS", 0)
            await until(lambda: f"No worker serves queue {fleet.queue}" in caplog.text)
        new = deploy("tools=[note, refund], system='Be kind.', max_tokens=500")
        command = worker_command(f"{tmp_path}/{fleet.queue}.py", "--address", address)
        stack.callback(stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT)).kill)
        run = await waiting
        await new.decide(run.id, {run.pending[0].id: Approve()})
        assert (await old.wait(run.id)).output == "Done."


async def test_another_agents_worker_leaves_a_run_alone(fleet, caplog):
    with FakeAPI([call("note", text="mine"), "Done."]) as api:
        remote = fleet.open(api, [note])
        async with fleet.worker(fleet.agent.with_options(tools=[refund])):
            id = await remote.submit("Go")
            await until(lambda: "Give each agent its own queue" in caplog.text)
        assert fleet.facts(id) == ["started"]
        async with fleet.worker():
            assert (await remote.wait(id)).output == "Done."


@pytest.mark.parametrize("kind", ["read_only", "idempotent"])
async def test_a_run_that_keeps_losing_its_worker_fails_and_can_be_resumed(fleet, monkeypatch, kind):
    monkeypatch.setattr("toolturn.temporal.activity.MAX_RESTARTS", 2)
    with FakeAPI([call("slow"), "Done."]) as api:
        remote = fleet.open(api, [slow.with_options(**{kind: True})])
        id = await remote.submit("Go")
        for count in 1, 2, 3:
            async with fleet.worker(grace=0):  # It leaves the run as a crash would.
                await until(lambda count=count: len(fleet.effects) == count and "replied" in fleet.facts(id))
        async with fleet.worker():
            run = await remote.wait(id)
            assert (run.status, run.reason, len(fleet.effects)) == ("failed", "crashed", 3)
            fleet.go.set()
            await remote.resume(id)
            assert (await remote.wait(id)).output == "Done."


async def test_a_lazy_client_that_cannot_connect_says_what_to_do(fleet, monkeypatch):
    monkeypatch.setattr(workflow, "SILENCE_SECONDS", 0)
    with FakeAPI([]) as api, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fleet.client = await Client.connect(f"127.0.0.1:{closed.getsockname()[1]}", lazy=True)
        remote = fleet.open(api)
        with pytest.raises(ToolturnError, match=r"Call resume\('r'\)"):
            await remote.submit("Go", run_id="r")
        with pytest.raises(TimeoutError):  # An outage is waited out.
            await asyncio.wait_for(remote.wait("r"), 0.1)


async def test_mistakes_are_named(fleet):
    for make in Remote, worker:
        with pytest.raises(UsageError, match="pass journal="):
            make(Agent("claude-sonnet-5-6", base_url="http://127.0.0.1:1"), fleet.client, queue="shop")
    with FakeAPI([]) as api:
        remote = fleet.open(api)
        for method in remote.wait, remote.cancel, remote.resume:
            with pytest.raises(UsageError, match="has no run 'typo'"):
                await method("typo")
        for make in Remote, worker:
            with pytest.raises(UsageError, match=r"Client\.connect"):
                make(fleet.agent, "127.0.0.1:1", queue="shop")
            for queue in "", None, "shop/eu":
                with pytest.raises(UsageError, match="queue must be a name"):
                    make(fleet.agent, fleet.client, queue=queue)
        with pytest.raises(UsageError, match="a grace of"):
            fleet.worker(grace=1e30)
        with pytest.raises(UsageError, match="shorter id"):
            await remote.submit("Go", run_id="語" * 400)


def test_a_missing_extra_gives_the_install_command(tmp_path):
    (tmp_path / "shop.py").write_text("import sys\nsys.modules['temporalio'] = None\ntools = []")
    command = worker_command("shop.py", "--journal", "runs.db", "--address", "127.0.0.1:1")
    ran = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 1 and ran.stderr.endswith("pip install 'toolturn[temporal]'\n")


@pytest.mark.parametrize(("key", "cause"), [('"hunter2"', "refused"), ("hunter2", "line 3")])
def test_a_server_or_a_profile_that_cannot_be_used_is_named_without_its_key(tmp_path, key, cause):
    (tmp_path / "shop.py").write_text("tools = []")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        profile = f'[profile.default]\naddress = "127.0.0.1:{closed.getsockname()[1]}"\napi_key = {key}\n'
        (tmp_path / "temporal.toml").write_text(profile)
        command, settings = worker_command("shop.py", "--journal", "runs.db"), {"TEMPORAL_CONFIG_FILE": "temporal.toml"}
        ran = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT | settings, capture_output=True, text=True)
    assert ran.returncode == 1 and "check --address" in ran.stderr and cause in ran.stderr
    assert "Traceback" not in ran.stderr and "hunter2" not in ran.stderr


def test_a_namespace_that_is_not_there_is_named(address, tmp_path):
    (tmp_path / "shop.py").write_text("tools = []")
    command = worker_command("shop.py", "--journal", "runs.db")
    settings = {"TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": "typo"}
    ran = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT | settings, capture_output=True, text=True)
    assert ran.returncode == 1 and "Namespace typo" in ran.stderr and "Traceback" not in ran.stderr


SHOP = """
import os, time
import toolturn.journal.writer, toolturn.temporal.workflow
from toolturn import Context, tool

deps = "ledger"
if {quick}:
    toolturn.journal.writer.LEASE_SECONDS = toolturn.temporal.workflow.SILENCE_SECONDS = {quick}

@tool
def ship(order: str, ctx: Context) -> str:
    time.sleep(0.1)
    with open(ctx.deps, "a") as ledger:
        ledger.write(f"{{ctx.tool_name}} {{order}} {{os.getpid()}}\\n")
    time.sleep(0.3)
    return "Done."

tools = [ship, ship.with_options(name="charge", approval=True), ship.with_options(name="mail")]
"""


def shop_model(body):
    first = body["messages"][0]["content"]
    order = first if isinstance(first, str) else first[0]["text"]
    turns = [call("ship", order=order), [call("charge", order=order), call("mail", order=order)], "Done."]
    return turns[len(body["messages"]) // 2]


@pytest.mark.timeout(600)
async def test_workers_are_killed_and_frozen_and_no_effect_is_repeated(address, url, tmp_path, monkeypatch):
    count = int(os.environ.get("TOOLTURN_FLEET_RUNS", 12))
    quick, kills = (2, 1) if count < 100 else (0, 5)  # In full, leases and heartbeats are the real ones.
    if quick:
        monkeypatch.setattr(workflow, "SILENCE_SECONDS", quick)
    (tmp_path / "shop.py").write_text(SHOP.format(quick=quick))
    (tmp_path / "ledger").touch()
    queue, workers = f"test-{uuid.uuid4().hex}", {}

    def ledger():
        return [line.split() for line in (tmp_path / "ledger").read_text().split("\n")[:-1]]

    def start_worker():
        command = worker_command("shop.py", "--address", address, "--queue", queue)
        command += ["--journal", url, "--base-url", api.url, "--concurrency", str(max(2, count // 40))]
        process = processes.enter_context(subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT))
        processes.callback(process.kill)
        workers[process.pid] = process

    async def worker_in_a_call(after):
        seen = max(len(ledger()), after)
        pid = await until(lambda: next((int(pid) for *_, pid in ledger()[seen:] if int(pid) in workers), None))
        return workers.pop(pid)

    async def disrupt():
        frozen = await worker_in_a_call(count // 8)
        frozen.send_signal(signal.SIGSTOP)
        thaw = time.monotonic() + workflow.SILENCE_SECONDS * 1.5
        for kill in range(kills):
            (await worker_in_a_call(count * (kill + 1) // 4)).kill()
            start_worker()
        await asyncio.sleep(thaw - time.monotonic())
        frozen.send_signal(signal.SIGCONT)
        workers[frozen.pid] = frozen

    async def settle(id):
        while (run := await remote.wait(id)).status == "waiting":
            if not (asked := [each.id for each in run.pending if each.reason == "approval"]):
                break
            await remote.decide(id, dict.fromkeys(asked, Deny() if int(id) % 10 == 0 else Approve()))
        return run

    async def look_up(run):
        while run.pending:
            done = {name for name, order, _ in ledger() if order == run.id}
            found = {each.id: Answer("Done.") if each.name in done else Retry(each.attempt) for each in run.pending}
            await remote.decide(run.id, found)
            run = await settle(run.id)
        return run

    with FakeAPI(shop_model) as api, contextlib.ExitStack() as processes:
        exec(SHOP.format(quick=0), shop := {})
        agent = Agent("claude-sonnet-5-6", tools=shop["tools"], journal=url, base_url=api.url)
        remote = Remote(agent, await Client.connect(address), queue=queue)
        for _ in range(3):
            start_worker()
        ids = [await remote.submit(str(number), run_id=str(number)) for number in range(count)]
        _, *runs = await asyncio.gather(disrupt(), *map(settle, ids))
        endings = Counter((run.status, run.reason) for run in runs)
        print(f"{kills} kills, 1 freeze: {dict(endings)}, {len(ledger())} effects, {len(api.requests)} requests")
        assert set(endings) == {("done", None), ("waiting", "unknown_outcome")}
        assert {run.status for run in await asyncio.gather(*map(look_up, runs))} == {"done"}
        for process in workers.values():
            process.terminate()
        assert [process.wait() for process in workers.values()] == [0, 0, 0]
    wanted = [(name, id) for id in ids for name in ("ship", "charge", "mail") if name != "charge" or int(id) % 10]
    assert Counter((name, order) for name, order, _ in ledger()) == Counter(wanted)


@pytest.mark.parametrize(("order", "status"), [("deny", "denied"), ("cancel", "not_run")])
async def test_an_order_that_no_worker_has_taken_stands_against_a_local_approval(fleet, order, status):
    with FakeAPI(lambda body: call("refund") if len(body["messages"]) == 1 else "Done.") as api:
        remote = fleet.open(api, [tool(lambda: fleet.effects.append(1), name="refund", approval=True)])
        run = await fleet.agent.run("Go")
        [pending] = run.pending
        await (remote.decide(run.id, {pending.id: Deny()}) if order == "deny" else remote.cancel(run.id))
        run = await fleet.agent.resume(run.id, decisions={pending.id: Approve()})
    assert (run.calls[0].status, fleet.effects) == (status, [])


@pytest.mark.parametrize("changed", [False, True])
async def test_a_local_denial_wins_over_an_approval_that_no_worker_has_taken(fleet, changed):
    def refund(cents: int = 0):
        fleet.effects.append(cents)

    with FakeAPI([call("refund", cents=5), "Done."]) as api:
        remote = fleet.open(api, [tool(refund, approval=True)])
        run = await fleet.agent.run("Go")
        await remote.decide(run.id, {run.pending[0].id: Approve()})
        agent = fleet.agent.with_options(tools=[tool(lambda: None, name="refund")]) if changed else fleet.agent
        run = await agent.resume(run.id, decisions={run.pending[0].id: Answer("No.") if changed else Deny("No.")})
    assert (run.status, fleet.effects) == ("done", [])


async def test_a_stored_decision_is_not_lost_when_the_tool_changes(fleet):
    def old(cents: int):
        fleet.effects.append(cents)

    def new(cents: int, note: str = ""):
        fleet.effects.append(cents)

    with FakeAPI([call("refund", cents=5000), call("refund", cents=5000), "Done."]) as api:
        remote = fleet.open(api, [tool(new, name="refund", approval=True)])
        older = fleet.agent.with_options(tools=[tool(old, name="refund", approval=True)])
        run = await older.run("Go")
        await remote.decide(run.id, {run.pending[0].id: Approve({"cents": 100, "note": "In part."})})
        with pytest.raises(UsageError, match="edited input"):
            await older.resume(run.id, decisions={run.pending[0].id: Approve()})
        with pytest.raises(UsageError, match="edited input"):
            await older.with_options(approver=lambda call: True).resume(run.id)

        run = await older.run("Go")
        again = await fleet.agent.resume(run.id, decisions={run.pending[0].id: Approve()})
        await remote.decide(run.id, {again.pending[0].id: Approve()})
        run = await fleet.agent.resume(run.id, decisions={run.pending[0].id: Deny("No.")})
    assert (run.status, fleet.effects) == ("done", [])
