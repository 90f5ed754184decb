"""The journal's storage. Tests that take `where` run on SQLite, and on PostgreSQL if TOOLTURN_POSTGRES_URL is set."""

import asyncio
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from conftest import connect, sql

from toolturn.errors import JournalError, RunBusy, UsageError
from toolturn.journal import database, tables, writer
from toolturn.journal.store import Store

LEASE = 0.4


def fact(n):
    return b'{"type":"note","at":1,"n":%d}' % n


def facts(count):
    return [fact(n) for n in range(count)]


async def save(store, run_id, count=1, **options):
    claim = store.begin(run_id)
    for one in facts(count):
        claim.append(one, **options)
    await claim.release()


async def eventually(attempt, error):
    deadline = time.monotonic() + 15
    while True:
        try:
            result = attempt()
            return await result if asyncio.iscoroutine(result) else result
        except error:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)


@pytest.fixture
def store(where):
    return Store(where)


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(writer, "LEASE_SECONDS", LEASE)


@pytest.fixture
def impatient(where, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0)
    if "://" in where:
        from toolturn.journal import postgres

        monkeypatch.setattr(postgres, "_BEGIN", postgres._BEGIN.replace("'1s'", "'250ms'"))


PRELUDE = """
import asyncio, os, signal, sys, time
from toolturn.errors import *
from toolturn.journal import writer
from toolturn.journal.store import Store
store, writer.LEASE_SECONDS = Store(sys.argv[1]), float(sys.argv[2])
def fact(n): return b'{"type":"note","at":1,"n":%d}' % n
async def outcome(attempt):
    try:
        result = attempt()
        result and await result
        return "ok"
    except ToolturnError as error:
        return type(error).__name__
async def main():
"""


@pytest.fixture
def spawn():
    """Runs the body of an async function in a new process."""
    with contextlib.ExitStack() as stack:

        def spawn(where, body, lease=10):
            code = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ") + "\nasyncio.run(main())"
            command = [sys.executable, "-uW", "error", "-c", code, where, str(lease)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            child = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(child.kill)
            return child

        yield spawn


def said(child):
    return child.stdout.readline().strip()


def tell(child):
    print(file=child.stdin, flush=True)


# Reading and writing


async def test_facts_come_back_byte_for_byte_and_can_be_queried(store, where):
    written = [fact(0), '{"b": 1,  "a":"\\u0000 é 😀 \\ud800 %s ?"}'.encode(), b'{"t":"%s"}' % (b"x" * 5_000_000)]
    claim = store.begin("r")
    for one in written:
        claim.append(one)
    await claim.flush()
    assert store.read("r") == written
    assert sql(where, "SELECT fact FROM toolturn_facts WHERE seq = 0") == [(fact(0).decode(),)]
    await claim.release()
    again = await store.claim("r", create=False)
    assert again.facts == written
    again.append(fact(3))
    await again.release()
    assert store.read("r") == [*written, fact(3)]


async def test_a_fact_reaches_disk_without_a_flush(store):
    claim = store.begin("r")
    claim.append(fact(0))
    assert await eventually(lambda: store.read("r"), UsageError) == facts(1)


async def test_a_long_run_keeps_its_order(store):
    await save(store, "r", 25_000)
    assert store.read("r") == facts(25_000)


async def test_runs_are_listed_newest_first_and_filtered(store):
    await asyncio.gather(*(save(store, name, status="done") for name in ["job_1", "JOB_2", "jobx3"]))
    await save(store, "job_4", parent="job_1")
    assert [entry.id for entry in store.list()] == ["job_4", "jobx3", "JOB_2", "job_1"]
    assert [entry.id for entry in store.list(status="done", limit=2)] == ["jobx3", "JOB_2"]
    assert [entry.id for entry in store.list(prefix="job_")] == ["job_4", "job_1"]
    [entry] = store.list(status="running")
    assert entry.parent == "job_1"
    assert abs(datetime.now(UTC) - entry.created).total_seconds() < 60
    claim = await store.claim("job_4", create=False)
    claim.append(fact(1), status="waiting")
    await claim.flush()
    claim.append(fact(2))
    await claim.release()
    [later] = store.list(status="waiting")
    assert (later.created, later.parent) == (entry.created, "job_1")
    assert later.updated > entry.updated


async def test_a_run_without_facts_leaves_nothing(store, where):
    claim = await store.claim("r", create=True)
    assert (claim.facts, store.list()) == ([], [])
    await claim.release()
    await store.begin("s").release()
    assert sql(where, "SELECT * FROM toolturn_runs") == []
    with pytest.raises(UsageError, match="no run 'r'"):
        await store.claim("r", create=False)


async def test_values(store):
    assert await store.get("k") is None
    winners = await asyncio.gather(*(store.put("k", b"\0\xff%d" % n, replace=False) for n in range(3)))
    assert winners == [b"\0\xff0"] * 3
    assert await store.put("k", b"") == await store.get("k") == b""


@pytest.mark.parametrize("run_id", ["", "a\0b", "\ud800", "x" * 501, 7])
async def test_an_id_no_database_takes_is_refused_up_front(path, run_id):
    with pytest.raises(UsageError, match="run id"):
        await Store(path).claim(run_id, create=True)


async def test_concurrent_runs_share_commits_and_wake_ups(store, monkeypatch):
    loop, wakes = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args: (wakes.append(1), wake(*args)))
    unflushed = store.begin("unflushed")
    unflushed.append(fact(0))
    store.close()
    assert not wakes
    await asyncio.gather(*(save(store, f"r{n}", 3) for n in range(300)))
    assert len(wakes) < 150
    assert all(store.read(f"r{n}") == facts(3) for n in range(300))


async def test_several_loops_share_a_store(store):
    async def work(name):
        claim = store.begin(name)
        for one in facts(20):
            claim.append(one)
            await claim.flush()
        await claim.release()

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, work(name)) for name in "abcd"))
    assert [store.read(name) for name in "abcd"] == [facts(20)] * 4


async def test_an_empty_value_gives_way(store):
    await store.put("k", b"")
    assert await asyncio.gather(*(store.put("k", value, replace=False) for value in (b"1", b"2"))) == [b"1", b"1"]


async def test_big_facts_of_one_commit_are_spread_over_statements(store, monkeypatch):
    await save(store, "first")
    link, sizes = store._writer.links[0], []
    monkeypatch.setattr(tables, "_CHARS", 10_000)
    execute = link.execute
    monkeypatch.setattr(link, "execute", lambda text, cells=(): sizes.append(len(str(cells))) or execute(text, cells))
    claim, big = store.begin("r"), b'"%s"' % (b"x" * 3000)
    with claim._writer.lock:
        for _ in range(50):
            claim.append(big)
    await claim.release()
    assert max(sizes) < 15_000 and store.read("r") == [big] * 50


# Deleting


async def test_a_continued_run_is_hidden_until_its_last_child_goes(store, where):
    await save(store, "root", 2)
    await save(store, "middle", parent="root")
    await save(store, "left", parent="middle")
    await save(store, "right", parent="middle")
    for name in ["root", "middle", "left"]:
        store.delete(name)
    assert [entry.id for entry in store.list()] == ["right"]
    assert store.read("root", hidden=True) == facts(2)
    for attempt in [store.read, store.delete]:
        with pytest.raises(UsageError, match="no run"):
            attempt("root")
    for create in [False, True]:
        with pytest.raises(UsageError):
            await store.claim("root", create=create)
    store.delete("right")
    assert sql(where, "SELECT id FROM toolturn_runs UNION SELECT run FROM toolturn_facts") == []


async def test_deleting_a_child_keeps_a_visible_parent(store):
    await save(store, "parent")
    await save(store, "child", parent="parent")
    store.delete("child")
    assert store.read("parent") == facts(1)


async def test_a_run_cannot_continue_one_that_is_gone(store):
    orphan, other = await asyncio.gather(save(store, "a", parent="gone"), save(store, "b"), return_exceptions=True)
    assert isinstance(orphan, JournalError)
    assert other is None
    assert [entry.id for entry in store.list()] == ["b"]


async def test_deleted_content_leaves_the_files(path, tmp_path):
    store = Store(path)
    secret, kept = store.begin("secret"), store.begin("kept")
    for n in range(60):
        secret.append(b'{"t":"%s"}' % (b"swordfish" * n * n))
        kept.append(fact(n))
        await kept.flush()
    await secret.release()

    def on_disk():  # In another process, since closing a file here would drop SQLite's locks.
        return subprocess.run(["grep", "-rq", "swordfish", tmp_path]).returncode == 0

    assert on_disk()
    store.delete("secret")
    assert not on_disk()
    assert store.read("kept") == facts(60)


async def test_content_that_earlier_deletes_moved_leaves_too(path, tmp_path):
    store, dice = Store(path), random.Random(1)
    claims = [store.begin(str(n)) for n in range(20)]
    for _ in range(60):
        for n in dice.sample(range(20), 10):
            claims[n].append(b'"%s"' % (b"<%d>" % n * dice.choice([5, 20, 60, 200])))
        await asyncio.gather(*(claim.flush() for claim in claims))
    await asyncio.gather(*(claim.release() for claim in claims))
    for n in range(15):
        store.delete(str(n))
    store.close()
    content = (tmp_path / "runs.db").read_bytes()
    assert [n for n in range(20) if b"<%d>" % n * 3 in content] == [15, 16, 17, 18, 19]


# Claims


async def test_a_run_has_one_holder_within_a_process(store, where):
    claim = store.begin("r")
    with pytest.raises(RunBusy):
        await Store(where).claim("r", create=False)
    with pytest.raises(RunBusy):
        store.delete("r")
    claim.append(fact(0))
    await claim.release()
    await claim.release()
    with pytest.raises(RunBusy):
        claim.append(fact(1))
    rivals = await asyncio.gather(*(store.claim("r", create=False) for _ in range(3)), return_exceptions=True)
    assert sum(isinstance(rival, RunBusy) for rival in rivals) == 2


async def test_cancelling_a_waiter_disturbs_nothing(store, where):
    claim = store.begin("r")
    claim.append(fact(0))
    cancelled, other = asyncio.create_task(claim.flush()), asyncio.create_task(claim.flush())
    await asyncio.sleep(0)
    cancelled.cancel()
    await other
    claim.append(fact(1))
    releasing = asyncio.create_task(claim.release())
    await asyncio.sleep(0)
    releasing.cancel()
    claim = await store.claim("r", create=False)
    assert claim.facts == facts(2)
    await claim.release()
    for pause in [0, 0.0002, 0.0005, 0.001, 0.002]:
        claiming = asyncio.create_task(store.claim("r", create=True))
        await asyncio.sleep(pause)
        claiming.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await (await claiming).release()
        store.close()
        assert sql(where, "SELECT facts, expires FROM toolturn_runs") == [(2, None)]


async def test_eight_processes_race_to_create_a_journal_and_claim_one_run(store, where, spawn):
    body = """
        "://" in sys.argv[1] and __import__("psycopg")
        print("ready"), input()
        try:
            claim = await store.claim("r", create=True)
            claim.append(fact(0))
            print("won")
        except RunBusy:
            print("busy")
        input()
    """
    children = [spawn(where, body) for _ in range(8)]
    assert [said(child) for child in children] == ["ready"] * 8
    for child in children:
        tell(child)
    assert sorted(said(child) for child in children) == ["busy"] * 7 + ["won"]
    with pytest.raises(RunBusy):
        store.delete("r")
    assert [child.communicate("\n")[0] for child in children] == [""] * 8  # The exit is silent, and writes the queue.
    assert store.read("r") == facts(1)


async def test_a_killed_holder_loses_nothing_flushed_and_frees_the_run(store, where, spawn):
    body = """
        claim = await store.claim("r", create=True)
        for n in range(len(claim.facts), 10**9):
            claim.append(fact(n))
            if n % 3 == 0:
                await claim.flush()
                print(n)
    """
    moments = random.Random(1)
    for _ in range(2):
        child = spawn(where, body, lease=LEASE if "://" in where else 60)  # A file's dead holder is known by its pid.
        first = said(child)
        time.sleep(moments.random() / 30)
        child.kill()
        flushed = int([first, *child.stdout.read().split()][-1])
        child.wait()
        claim = await eventually(lambda: store.claim("r", create=False), RunBusy)
        assert len(claim.facts) > flushed
        assert claim.facts == facts(len(claim.facts))
        await claim.release()


async def test_a_blocked_holder_keeps_the_run(store, where, spawn):
    child = spawn(where, 'claim = await store.claim("r", create=True); print("held"); input()', lease=2 * LEASE)
    assert said(child) == "held"
    time.sleep(2.5 * LEASE)
    with pytest.raises(RunBusy):
        await store.claim("r", create=True)


@pytest.mark.parametrize("meanwhile", ["nothing", "taken", "deleted"])
async def test_a_frozen_holder_goes_on_only_if_the_run_is_untouched(store, where, spawn, meanwhile):
    body = """
        claim = store.begin("r")
        claim.append(fact(0))
        await claim.flush()
        with claim._writer.links[0].lock:  # Not in mid-commit, and no renewal before the check.
            print("freezing")
            signal.raise_signal(signal.SIGSTOP)
            print(await outcome(claim.check))
        for attempt in [claim.flush, claim.check, lambda: claim.append(fact(-1)), claim.release]:
            print(await outcome(attempt))
    """
    child = spawn(where, body, lease=LEASE)
    assert said(child) == "freezing"
    time.sleep(LEASE + 0.05)
    if meanwhile == "taken":
        claim = await store.claim("r", create=False)
        claim.append(fact(1))
        await claim.flush()
    elif meanwhile == "deleted":
        store.delete("r")
    child.send_signal(signal.SIGCONT)
    assert child.stdout.read().split() == ["RunBusy"] + ["ok" if meanwhile == "nothing" else "RunBusy"] * 4
    stored = {"nothing": [fact(0), fact(-1)], "taken": facts(2), "deleted": []}[meanwhile]
    assert [text.encode() for (text,) in sql(where, "SELECT fact FROM toolturn_facts ORDER BY seq")] == stored


async def test_a_write_is_fenced_even_while_the_lease_looks_fresh(store, where):
    claim = store.begin("r")
    claim.append(fact(0))
    await claim.flush()
    sql(where, "UPDATE toolturn_runs SET holder = 'another'")
    before = sql(where, "SELECT * FROM toolturn_runs")
    claim.append(fact(1), status="done")
    with pytest.raises(RunBusy):
        await claim.flush()
    lost, _ = await asyncio.gather(claim.release(), save(store, "other"), return_exceptions=True)
    assert isinstance(lost, RunBusy)
    assert sql(where, "SELECT * FROM toolturn_runs WHERE id = 'r'") == before
    assert store.read("r") == facts(1)


async def test_a_dropped_claim_is_not_renewed(store, where, short_lease):
    await store.claim("r", create=True)
    before = sql(where, "SELECT expires FROM toolturn_runs")
    await asyncio.sleep(LEASE * 0.6)
    assert sql(where, "SELECT expires FROM toolturn_runs") == before


def test_a_forked_child_has_its_own_claims(store, where, spawn):
    body = """
        import warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        claim = store.begin("parent")
        claim.append(fact(0))
        await claim.flush()
        (ready, to_parent), (go, to_child) = os.pipe(), os.pipe()
        async def child():
            for attempt in [lambda: claim.append(fact(9)), claim.release, lambda: store.claim("parent", create=False)]:
                print(await outcome(attempt))
            own = store.begin("child")
            own.append(fact(0))
            await own.flush()
            os.write(to_parent, b"."), os.read(go, 1)
            own.append(fact(1))
            await own.release()
        if not os.fork():
            asyncio.run(child())
            os._exit(0)
        os.read(ready, 1)
        claim.append(fact(1))
        await claim.release()
        store.close()  # If the child had no file locks of its own, this would remove the log it writes to.
        os.write(to_child, b"."), os.wait()
    """
    assert spawn(where, body).stdout.read().split() == ["RunBusy"] * 3
    assert store.read("parent") == store.read("child") == facts(2)


async def test_an_idle_store_gives_back_its_thread_and_files(path, monkeypatch, short_lease):
    monkeypatch.setattr(writer, "_IDLE_SECONDS", 0.01)
    before = set(threading.enumerate())
    await save(Store(path), "r")
    assert Store(path).read("r") == facts(1)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
    assert not os.path.exists(path + "-wal")


# Opening, and what can go wrong


async def test_reading_makes_no_journal(store, where):
    assert (store.list(), await store.get("k")) == ([], None)
    for attempt in [store.read, store.delete]:
        with pytest.raises(UsageError):
            attempt("r")
    with pytest.raises(UsageError):
        await store.claim("r", create=False)
    assert not (sql(where, "SELECT to_regclass('toolturn_runs')")[0][0] if "://" in where else os.path.exists(where))


async def test_an_older_journal_is_migrated_and_a_newer_one_refused(store, where):
    await save(store, "r")
    store.close()
    database.MIGRATIONS.append("ALTER TABLE toolturn_runs ADD COLUMN extra TEXT")
    try:
        assert store.read("r") == facts(1)
        await save(store, "s")
        assert sql(where, "SELECT extra FROM toolturn_runs") == [(None,), (None,)]
    finally:
        database.MIGRATIONS.pop()
    store.close()
    with pytest.raises(JournalError, match="Upgrade toolturn"):
        store.list()
    with pytest.raises(JournalError, match="Upgrade toolturn"):
        await save(store, "t")


async def test_missing_facts_are_reported(store, where):
    await save(store, "r", 3)
    sql(where, "DELETE FROM toolturn_facts WHERE seq = 1")
    with pytest.raises(JournalError, match="missing"):
        await store.claim("r", create=False)


async def test_a_run_is_not_continued_from_a_stale_read(store, monkeypatch):
    await save(store, "r", 3)
    monkeypatch.setattr(tables, "read", lambda *_: facts(2))  # As a standby gives, if only reads reach it.
    with pytest.raises(JournalError, match="standby that lags"):
        await store.claim("r", create=False)
    monkeypatch.undo()
    assert (await store.claim("r", create=False)).facts == facts(3)


async def test_a_backup_that_lost_its_log_mode_gets_it_back(path, tmp_path):
    await save(Store(path), "r")
    sql(path, f"VACUUM INTO '{tmp_path}/copy.db'")
    copy = Store(tmp_path / "copy.db")
    with connect(copy.name) as reader:  # Without the log, a query would hold up every run.
        await save(copy, "s")
        assert reader.execute("SELECT count(*) FROM toolturn_runs").fetchall() == [(2,)]
        assert reader.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
    copy.close()


async def test_nothing_follows_a_write_that_a_lock_made_fail(store, where, impatient):
    claim = store.begin("r")
    claim.append(fact(0))
    await claim.flush()
    with connect(where) as other:
        other.execute("BEGIN")
        other.execute("UPDATE toolturn_runs SET status = 'x'")
        claim.append(fact(1))
        await asyncio.sleep(0.05)
        claim.append(fact(2))
        assert store.read("r") == facts(1)
        while not claim.error:
            await asyncio.sleep(0.005)
        other.execute("ROLLBACK")
    for attempt in [claim.flush, claim.check, lambda: claim.append(fact(3)), claim.release]:
        with pytest.raises(JournalError, match="locked"):
            await attempt()
    assert sql(where, "SELECT facts, expires FROM toolturn_runs") == [(1, None)]
    assert store.read("r") == facts(1)


async def test_a_brief_lock_is_waited_out(path):
    await save(Store(path), "first")
    with connect(path) as other:
        other.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.3, other.execute, "COMMIT")
        await save(Store(path), "r")
    assert Store(path).read("r") == facts(1)


def test_a_disk_that_takes_no_more(path, spawn):
    body = """
        import resource
        claim = store.begin("r")
        claim.append(fact(0))
        await claim.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        claim.append(b'"%s"' % (b"x" * 1_000_000))
        await claim.release()
    """
    assert "free space" in spawn(path, body).stdout.read().splitlines()[-1]
    assert Store(path).read("r") == facts(1)


@pytest.mark.parametrize("exists", [False, True])
async def test_the_files_are_the_owners_alone(tmp_path, monkeypatch, exists):
    name = "a?b #%20.db"
    if exists:
        (tmp_path / name).touch(0o644)
    monkeypatch.chdir(tmp_path)
    store = Store(name)
    monkeypatch.chdir(tmp_path.parent)
    await save(store, "r")
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == {name + end: 0o600 for end in ["", "-wal", "-shm"]}
    store.close()


@pytest.mark.parametrize("kind", ["text", "database"])
async def test_another_programs_file_is_left_untouched(path, tmp_path, kind):
    file = tmp_path / "runs.db"
    file.write_text("name,age\n" * 100) if kind == "text" else sql(path, "CREATE TABLE customers (name)")
    before = file.read_bytes(), file.stat().st_mode
    with pytest.raises(JournalError, match="not a toolturn journal"):
        await save(Store(path), "r")
    with pytest.raises(JournalError, match="not a toolturn journal"):
        Store(path).list()
    assert (file.read_bytes(), file.stat().st_mode) == before
    assert list(tmp_path.iterdir()) == [file]


async def test_a_corrupt_file(path):
    await save(Store(path), "r", 1000)
    Store(path).close()
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(JournalError, match="corrupt"):
        Store(path).read("r")


@pytest.mark.parametrize(("name", "cause"), [("nowhere/runs.db", "folder does not exist"), (".", "is a folder")])
async def test_a_path_that_cannot_be_a_file(tmp_path, name, cause):
    with pytest.raises(JournalError, match=cause):
        await save(Store(tmp_path / name), "r")


async def test_nothing_is_acknowledged_into_a_removed_file(path):
    claim = Store(path).begin("r")
    claim.append(fact(0))
    await claim.flush()
    os.remove(path)
    claim.append(fact(1))
    with pytest.raises(RunBusy):
        await claim.flush()
    await save(Store(path), "s")
    Store(path).close()
    assert sql(path, "SELECT id FROM toolturn_runs") == [("s",)]


def test_drivers_are_imported_on_use(spawn):
    body = """
        print({"sqlite3", "psycopg"} & set(sys.modules))
        sys.modules["psycopg"] = None
        store.list()
    """
    lines = spawn("postgresql://127.0.0.1:1/unused", body).stdout.read().splitlines()
    assert lines[0] == "set()"
    assert lines[-1].endswith("pip install 'toolturn[postgres]'")


@pytest.mark.parametrize(
    "pattern",
    [
        "postgresql://me:{0}@{1}/db",
        "postgres://{1}/db?password={0}",
        "postgresql://{1}?password={0}@{0}",
        "postgresql://{1}?sslpassword={0}@{0}",
        "postgresql://me:{0}@{0}@{1}/db",
        "postgresql://me:{0}/{0}@{1}/db",
        "postgresql://me:{0}%zz@{1}/db",
        "postgresql://{1}/db?password=a&{0}",
        "postgresql+psycopg://me:{0}@{1}/db",
        "host={1} password={0}",
    ],
)
def test_a_password_is_never_shown(pattern, caplog):
    pytest.importorskip("psycopg")
    secret, shown = "hunter2", ""
    caplog.set_level("DEBUG")
    with socket.socket() as deaf, pytest.raises((JournalError, UsageError)) as raised:
        deaf.bind(("127.0.0.1", 0))
        store = Store(pattern.format(secret, f"127.0.0.1:{deaf.getsockname()[1]}"))
        shown = repr(store) + repr(vars(store))
        store.list()
    assert secret not in shown + caplog.text + "".join(traceback.format_exception(raised.value))


# PostgreSQL's network


@pytest.fixture
async def proxy(url):
    """A proxy to the server. `faults` says what becomes of the next COMMITs; `standby` makes sessions read-only."""
    parts, faults, tasks, standby = urlsplit(url), [], [], []

    async def serve(from_client, to_client):
        tasks.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(parts.hostname, parts.port or 5432)
        fault = None

        async def answers():
            while (data := await from_server.read(65536)) and fault != "answer lost":
                to_client.write(b"" if fault == "silence" else data)
            to_client.close()

        answering = asyncio.create_task(answers())
        with contextlib.suppress(ConnectionError):
            while data := await from_client.read(65536):
                fault = faults.pop(0) if b"COMMIT\0" in data and faults else None
                if fault == "request lost":
                    break
                if standby and data[4:6] == b"\0\3":  # A startup message.
                    data = data[4:-1] + b"default_transaction_read_only\0on\0\0"
                    data = (len(data) + 4).to_bytes(4) + data
                to_server.write(data)
        to_server.close()
        to_client.close()
        await asyncio.gather(answering, return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        user, at, _ = parts.netloc.rpartition("@")
        front = f"{user}{at}127.0.0.1:{server.sockets[0].getsockname()[1]}"
        alone, first = (
            Store(parts._replace(netloc=hosts).geturl() + "&sslmode=disable")
            for hosts in (front, f"{front},{parts.hostname}:{parts.port or 5432}")
        )
        yield SimpleNamespace(store=alone, two_hosts=first, faults=faults, standby=standby)
        await asyncio.to_thread(lambda: (alone.close(), first.close()))
        await asyncio.gather(*tasks)


@pytest.mark.parametrize("fault", ["request lost", "answer lost", "silence"])
async def test_a_connection_that_drops_in_a_commit_writes_each_fact_once(url, proxy, fault, monkeypatch):
    store, faults = proxy.store, proxy.faults
    if fault == "silence":  # The connection stays up, as when the server behind a pooler hangs.
        monkeypatch.setattr("toolturn.journal.postgres._SILENCE_SECONDS", 0.05)
    await store.put("warm", b"")

    async def despite_fault(step):
        faults.append(fault)
        result = await step()
        assert not faults
        return result

    async def add(claim, n, finish):
        claim.append(fact(n))
        await finish()

    first = store.begin("r")
    await despite_fault(lambda: add(first, 0, first.flush))
    await despite_fault(lambda: add(first, 1, first.release))
    second = await despite_fault(lambda: store.claim("r", create=True))
    await despite_fault(lambda: add(second, 2, second.flush))
    await despite_fault(second.release)
    empty = await despite_fault(lambda: store.claim("empty", create=True))
    await despite_fault(empty.release)
    assert await despite_fault(lambda: store.put("k", b"1", replace=False)) == b"1"
    assert [json.loads(text)["n"] for (text,) in sql(url, "SELECT fact FROM toolturn_facts ORDER BY seq")] == [0, 1, 2]
    await despite_fault(lambda: asyncio.to_thread(store.delete, "r"))
    assert sql(url, "SELECT * FROM toolturn_facts") == []


async def test_of_several_hosts_the_one_that_takes_writes_is_used(url, proxy):
    proxy.standby.append(True)
    await save(proxy.two_hosts, "r")
    assert Store(url).read("r") == facts(1)
    assert await asyncio.to_thread(proxy.store.read, "r") == facts(1)  # A standby that is named alone can be read.


async def test_a_failover_is_waited_out(url, proxy):
    await save(Store(url), "first")
    proxy.standby.append(True)
    asyncio.get_running_loop().call_later(0.1, proxy.standby.clear)
    await save(proxy.store, "r")
    assert Store(url).read("r") == facts(1)


@pytest.mark.parametrize(
    ("variables", "query", "wanted"),
    [
        ({}, "", ("10", "5")),
        ({"PGCONNECT_TIMEOUT": "45"}, "", ("45", "5")),
        ({"PGSERVICE": "shop"}, "", ("30", "60")),
        ({"PGCONNECT_TIMEOUT": "45"}, "&connect_timeout=3", ("3", "5")),
        ({}, "\n", ("10", "5")),
    ],
)
async def test_the_usual_settings_of_postgresql_outrank_our_defaults(
    url, tmp_path, monkeypatch, variables, query, wanted
):
    (tmp_path / "services").write_text("[shop]\nconnect_timeout=30\nkeepalives_idle=60\n")
    for name, value in (variables | {"PGSERVICEFILE": str(tmp_path / "services")}).items():
        monkeypatch.setenv(name, value)
    store = Store(url + "&sslmode=disable" + query)
    await save(store, "r")
    used = {each.keyword: each.val for each in store._writer.links[0]._connection.pgconn.info}
    store.close()
    assert (used[b"connect_timeout"].decode(), used[b"keepalives_idle"].decode()) == wanted


async def test_a_process_frozen_in_a_commit_is_cut_off(url, spawn):
    body = """
        from toolturn.journal import postgres, tables
        postgres._BEGIN = postgres._BEGIN.replace("'4s'", "'300ms'")
        claim = store.begin("r")
        claim.append(fact(0))
        await claim.flush()
        write = tables.write
        def write_and_freeze(*args):
            tables.write, refusals = write, write(*args)
            print("freezing")
            signal.raise_signal(signal.SIGSTOP)
            return refusals
        tables.write = write_and_freeze
        claim.append(fact(1))
        print(await outcome(claim.flush))
    """
    child = spawn(url, body, lease=0.2)
    assert said(child) == "freezing"
    claim = await eventually(lambda: Store(url).claim("r", create=False), RunBusy)
    child.send_signal(signal.SIGCONT)
    assert said(child) == "RunBusy"
    assert claim.facts == Store(url).read("r") == facts(1)


async def test_the_server_ends_idle_connections(url):
    name = uuid.uuid4().hex
    store = Store(f"{url}&application_name={name}")
    claim = store.begin("r")
    for n in range(3):
        claim.append(fact(n))
        await claim.flush()
        assert store.read("r") == facts(n + 1)
        ended = sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}'")
        assert len(ended) >= 2
    await claim.release()
    store.close()
