"""Real processes, killed with SIGKILL. TOOLTURN_KILLS asks for a longer test, with that many kills at random moments.

One order is worked to its end: parallel effects, then an approval. Each tool writes a line to a ledger, as its effect.
Run as a script, this file is the process that the victims are forked from, so that they need import nothing.
"""

import contextlib
import gc
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import pytest
from conftest import sql

from toolturn import Agent, Answer, Approve, Context, Deny, Journal, Retry, RunBusy, UsageError, check_history, tool
from toolturn.journal import writer
from toolturn.journal.claim import Claim
from toolturn.journal.database import locate
from toolturn.testing import FakeAPI, call, thinking

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

KILLS = int(os.environ.get("TOOLTURN_KILLS") or 0)
TURNS = [
    [thinking("First."), call("look"), call("charge"), call("email"), call("upsert")],
    [thinking("Then."), call("refund"), call("ship"), call("check")],
    "Done.",
]
ENDINGS = {"done": 0, "error": 1, "busy": 2, "killed": -9}  # Exit codes.
ONCE = ("charge", "email", "refund", "ship")


def turn_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Order:
    def __init__(self, url, where, ledger, *, at=None, seconds=0):
        """`at`: the tool that kills or stops the process just after its effect, and the signal."""
        self.id, self.ledger, self.at, self.seconds = Path(ledger).name, Path(ledger), at, seconds
        self.address = locate(where)
        flags = {"look": "read_only", "check": "read_only", "upsert": "idempotent", "refund": "approval"}
        tools = [self.tool(name, {flags[name]: True} if name in flags else {}) for name in dict.fromkeys(ONCE) | flags]
        self.agent = Agent("claude-sonnet-5-6", tools=tools, journal=where, base_url=url, api_key="dummy")

    def tool(self, name, options):
        def work(ctx: Context):
            time.sleep(random.random() * self.seconds)
            self.write(name, ctx.idempotency_key)
            if self.at and self.at[0] == name:
                with writer.writer_for(self.address).links[0].lock:  # Frozen in a commit, it would lock all of SQLite.
                    signal.raise_signal(self.at[1])  # Sent to the process, it could let this thread run on.
            time.sleep(random.random() * self.seconds)
            return f"{name} done"

        return tool(work, name=name, **options)

    def write(self, *line):
        with self.ledger.open("ab", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")

    def lines(self):
        return list(map(json.loads, self.ledger.read_text().splitlines())) if self.ledger.exists() else []

    def effects(self):
        return Counter(line[0] for line in self.lines() if line[0] != "decision")

    def start(self):
        return self.agent.run_sync(self.id, run_id=self.id)

    def finish(self):
        """As an operator behind a queue that delivers every earlier decision again."""
        run = self.start()
        for _, id, attempt in [line for line in self.lines() if line[0] == "decision"]:
            run = self.agent.resume_sync(self.id, decisions={id: Retry(attempt) if attempt else Approve()})
        while run.pending:
            pending = run.pending[0]
            assert pending.reason == ("unknown_outcome" if pending.attempt else "approval")
            assert pending.name in ONCE
            if pending.attempt and self.effects()[pending.name]:
                decision = Answer(f"{pending.name} done")
            else:
                self.write("decision", pending.id, pending.attempt)
                decision = Retry(pending.attempt) if pending.attempt else Approve()
            run = self.agent.resume_sync(self.id, decisions={pending.id: decision})
        return run


# In a victim


def live(order, die_at=None, approve=None, lease=10):
    """`die_at`: "before" or "after", and the number of a fact. `approve`: the id of a call to approve, on SIGCONT."""
    writer.LEASE_SECONDS = lease
    order, numbers, append = Order(**order), itertools.count(), Claim.append

    def append_or_die(claim, *args, **options):
        now = next(numbers) == die_at[1]
        if not now or die_at[0] == "after":
            append(claim, *args, **options)
        if now:
            claim._writer.close(10)  # Commits what is queued.
            die()

    if die_at:
        Claim.append = append_or_die
    if approve:
        os.kill(os.getpid(), signal.SIGSTOP)
        return order.agent.resume_sync(order.id, decisions={approve: Approve()}).status
    return order.finish().status


def serve():
    with FakeAPI(lambda body: TURNS[turn_of(body)]) as api, tempfile.TemporaryDirectory() as folder:
        Order(api.url, f"{folder}/runs.db", f"{folder}/warm-up").finish()
        Journal(f"{folder}/runs.db").close()
    if os.environ.get("TOOLTURN_POSTGRES_URL"):
        import toolturn.journal.postgres  # noqa: F401
    gc.freeze()
    children, names = set(), {code: name for name, code in ENDINGS.items()}
    for command, argument in map(json.loads, sys.stdin):
        if command == "wait":
            status = os.waitpid(argument, os.WUNTRACED)[1]
            answer = "stopped" if os.WIFSTOPPED(status) else names[os.waitstatus_to_exitcode(status)]
            children -= set() if answer == "stopped" else {argument}
        elif answer := os.fork():
            children.add(answer)
        else:
            try:
                os._exit(ENDINGS[live(**argument)])
            except RunBusy:
                os._exit(ENDINGS["busy"])
            finally:
                traceback.print_exc()
                os._exit(ENDINGS["error"])
        print(json.dumps(answer), flush=True)
    for child in children:
        os.kill(child, signal.SIGKILL)


# In the test's process


@pytest.fixture(scope="module")
def victims():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:

        def ask(*request):
            print(json.dumps(request), file=parent.stdin, flush=True)
            return json.loads(parent.stdout.readline())

        yield ask


class World:
    def __init__(self, victims, where, folder):
        self.victims, self.where, self.folder, self.journal = victims, where, folder, Journal(where)
        self.asked = Counter()

    def model(self, body):
        self.asked[body["messages"][0]["content"], turn_of(body)] += 1
        return TURNS[turn_of(body)]

    def order(self, id):
        return Order(self.api.url, self.where, self.folder / id)

    def spawn(self, id, at=None, seconds=0, **how):
        order = {"url": self.api.url, "where": self.where, "ledger": str(self.folder / id)}
        return self.victims("fork", {"order": order | {"at": at, "seconds": seconds}, **how})

    def wait(self, pid):
        return self.victims("wait", pid)

    def live(self, id, kill_in=None, **how):
        pid = self.spawn(id, **how)
        if kill_in is not None:
            time.sleep(kill_in)
            os.kill(pid, signal.SIGKILL)  # The pid stays the victim's until it is waited for.
        ending = self.wait(pid)
        if "://" in self.where and ending == "killed":  # Instead of waiting ten seconds. It also awaits a late commit.
            sql(self.where, "BEGIN; LOCK toolturn_runs; UPDATE toolturn_runs SET expires = 0; COMMIT")
        return ending

    def snapshot(self, id):
        """What is stored, and what must therefore never happen again."""
        try:
            run, facts = self.journal.load(id), self.journal.export(id)["facts"]
        except UsageError:
            assert not self.order(id).effects()
            return [], {}, {}
        effects = self.order(id).effects()
        assert all(effects[name] <= sum(c.attempt for c in run.calls if c.name == name) for name in ONCE)
        assert effects["refund"] <= sum(fact.get("decision") == "approve" for fact in facts)
        replies = range(sum("content" in fact for fact in facts if fact["type"] == "replied"))
        finished = {c.name: effects[c.name] for c in run.calls if c.finished}
        return facts, finished, {(id, turn): self.asked[id, turn] for turn in replies}

    def check_recovery(self, id, snapshots):
        order = self.order(id)
        run = order.finish()
        effects, facts = order.effects(), self.journal.export(id)["facts"]
        assert (run.status, [effects[name] for name in ONCE]) == ("done", [1, 1, 1, 1])
        assert [c.content for c in run.calls] == [f"{c.name} done" for c in run.calls]
        assert (len(run.calls), len(run.messages), check_history(run.messages), self.api.refused) == (7, 6, [], [])
        # Only `look` starts before its reply is stored. If that reply is lost, the next has a new call.
        keys = {tuple(line) for line in order.lines() if line[0] not in ("decision", "look")}
        assert len({key for name, key in keys}) == len(keys) == 6
        for stored, finished, asked in snapshots:
            assert facts[: len(stored)] == stored
            assert {name: effects[name] for name in finished} == finished
            assert {key: self.asked[key] for key in asked} == asked
        return facts


@pytest.fixture
def world(victims, where, tmp_path):
    world = World(victims, where, tmp_path)
    with FakeAPI(world.model) as world.api:
        world.order("makes-the-journal").start()
        yield world


@pytest.mark.parametrize("side", ["before", "after"] if KILLS else ["before"])
def test_a_kill_between_any_two_facts(world, side):
    """Just after a fact, nothing that follows from it has happened; just before the next, all of it has."""
    for number in itertools.count():
        id = f"order-{number}"
        if (ending := world.live(id, die_at=(side, number))) != "killed":
            break
        snapshot = world.snapshot(id)
        assert len(snapshot[0]) == number + (side == "after")
        world.check_recovery(id, [snapshot])
    assert (ending, number) == ("done", len(world.check_recovery(id, [])))


def test_kills_at_random_moments(world):
    """Each order is killed again and again, so also while it recovers."""
    chance, left, stored = random.Random(0), KILLS or 10, Counter()
    began = time.monotonic()
    world.live("timed", seconds=0.005)
    span = time.monotonic() - began
    for id in map("order-{}".format, itertools.count()):
        snapshots = []
        while left and (ending := world.live(id, seconds=0.005, kill_in=chance.uniform(0, span))) == "killed":
            snapshots.append(world.snapshot(id))
            left -= 1
        assert ending in ("killed", "done")
        span *= 1 if snapshots else 0.95
        world.check_recovery(id, snapshots)
        stored.update(facts[-1]["type"] if facts else "nothing" for facts, _, _ in snapshots)
        if not left:
            break
    print(f"Kills by the last fact stored: {dict(stored)}")


@pytest.mark.parametrize("name", ["upsert", "check"])
def test_a_call_that_is_safe_to_repeat_runs_again_with_its_key(world, name):
    assert world.live("order", at=(name, signal.SIGKILL)) == "killed"
    world.check_recovery("order", [world.snapshot("order")])
    assert world.order("order").effects()[name] == 2


@pytest.mark.parametrize(
    ("decision", "refunds", "status", "told"),
    [
        (Retry(1), 2, "ok", "refund done"),
        (Answer("Seen."), 1, "ok", "Seen."),
        (Deny("Leave it."), 1, "unknown", "unknown"),
    ],
)
def test_only_retry_runs_a_call_whose_outcome_is_unknown(world, decision, refunds, status, told):
    order = world.order("order")
    [asked] = order.start().pending
    assert world.live("order", at=("refund", signal.SIGKILL)) == "killed"
    assert [entry.id for entry in world.journal.list("running")] == ["order"]
    for ignored in ({}, {asked.id: Approve()}, {asked.id: Approve({})}, {asked.id: Retry(0)}, {asked.id: Retry(2)}):
        run = order.agent.resume_sync("order", decisions=ignored)
        assert (run.status, run.reason, order.effects()["refund"]) == ("waiting", "unknown_outcome", 1)
        assert [(p.id, p.reason, p.attempt) for p in run.pending] == [(asked.id, "unknown_outcome", 1)]
    for _ in range(2):
        run = order.agent.resume_sync("order", decisions={asked.id: decision})
    [refund] = [c for c in run.calls if c.id == asked.id]
    assert (run.status, refund.status, order.effects()["refund"]) == ("done", status, refunds)
    assert told in refund.content


def test_a_retry_that_is_delivered_again_after_a_crash_does_nothing(world):
    order = world.order("order")
    [asked] = order.start().pending
    for attempt in (1, 2):
        assert world.live("order", at=("refund", signal.SIGKILL)) == "killed"
        order.write("decision", asked.id, 1)
        assert order.effects()["refund"] == attempt
    run = order.agent.resume_sync("order", decisions={asked.id: Retry(1)})
    assert ([p.attempt for p in run.pending], order.effects()["refund"]) == ([2], 2)


def test_eight_processes_race_to_approve_one_run(world):
    order = world.order("order")
    [asked] = order.start().pending
    racers = [world.spawn("order", approve=asked.id, seconds=0.05) for _ in range(8)]
    assert {world.wait(pid) for pid in racers} == {"stopped"}
    for pid in racers:
        os.kill(pid, signal.SIGCONT)
    endings = {world.wait(pid) for pid in racers}
    assert {"done"} <= endings <= {"done", "busy"}
    facts = world.check_recovery("order", [])
    assert ([fact["type"] for fact in facts].count("decided"), world.asked["order", 2]) == (1, 1)


@pytest.mark.parametrize(("end", "ending"), [(signal.SIGKILL, "killed"), (signal.SIGCONT, "busy")])
def test_a_holder_that_dies_or_freezes_frees_the_run_by_itself(world, end, ending):
    order = world.order("order")
    order.start()
    holder = world.spawn("order", at=("refund", signal.SIGSTOP), lease=0.4)
    assert world.wait(holder) == "stopped"
    if end == signal.SIGKILL:
        os.kill(holder, end)
        assert world.wait(holder) == ending
    deadline, facts = time.monotonic() + 15, None
    while facts is None:
        assert time.monotonic() < deadline
        with contextlib.suppress(RunBusy):
            time.sleep(0.02)
            facts = world.check_recovery("order", [])
    if end == signal.SIGCONT:
        os.kill(holder, end)
        assert (world.wait(holder), world.journal.export("order")["facts"]) == (ending, facts)


if __name__ == "__main__":
    serve()
