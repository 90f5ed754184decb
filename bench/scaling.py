"""Turns a second for a worker and for PostgreSQL, and from them an estimate for a million runs a day.

    TOOLTURN_POSTGRES_URL=postgresql://... TOOLTURN_TEMPORAL_ADDRESS=127.0.0.1:7233 python -m bench.scaling [RUNS]

Both servers must be on this Linux machine and otherwise idle, since their CPU time is read from /proc.
"""

import asyncio
import contextlib
import math
import os
import sys
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psycopg
from temporalio.client import Client

from bench import processes, report
from bench.inputs import Tools
from bench.workloads import KEY, MODEL, WORKLOADS
from toolturn import Agent
from toolturn.temporal import Remote, worker

WORKLOAD = WORKLOADS["short"]
TURNS = WORKLOAD.turns + 1
AT_ONCE = 100
RUNS_A_DAY, PEAK, SECONDS_A_TURN, LOAD = 1_000_000, 3, 5, 0.5


class Usage(NamedTuple):
    """In seconds: of the clock, and of each party's CPU."""

    wall: float
    python: float
    postgres: float
    temporal: float


def server_seconds(name):
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # The process has ended, and its time has gone to its parent.
            head, _, fields = stat.read_text().rpartition(") ")
            if head.endswith(f"({name}"):
                ticks += sum(map(int, fields.split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def clocks():
    return time.perf_counter(), time.process_time(), server_seconds("postgres"), server_seconds("temporal")


async def measure(count, work):
    """What `work` takes for each of its `count` runs."""
    before = clocks()
    await work
    return Usage(*((end - start) / count for start, end in zip(before, clocks(), strict=True)))


async def each(items, function):
    items, results = iter(items), []

    async def lane():
        for item in items:
            results.append(await function(item))

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    return results


async def figures(agent, db, client, count):
    store, queue = agent.journal._store, f"bench-{uuid.uuid4().hex}"
    remote, ids, rows = Remote(agent, client, queue=queue), [], {}

    async def run(_):
        run = await agent.run(WORKLOAD.name)
        assert run.status == "done", run
        return run.id

    async def write(number):
        """A run's facts and commits, with no model, tools or loop."""
        claim = store.begin(f"copy-{number}")
        for fact, flush in facts:
            claim.append(fact)
            if flush:
                await claim.flush()
        await claim.release()

    async def submit(_):
        ids.append(await remote.submit(WORKLOAD.name))

    async def all_done():
        while db.execute("SELECT 1 FROM toolturn_runs WHERE id = ANY(%s) AND status = 'running'", [ids]).fetchone():
            await asyncio.sleep(0.25)

    sample = store.read((await each(range(AT_ONCE), run))[0])
    facts = [(fact, fact.startswith((b'{"type":"asked"', b'{"type":"call_started"'))) for fact in sample]
    assert sum(flush for _, flush in facts) == TURNS + WORKLOAD.turns * WORKLOAD.calls
    rows["journal"] = await measure(count, each(range(count), write))
    rows["process"] = await measure(count, each(range(count), run))
    rows["client"] = await measure(count, each(range(count), submit))
    async with worker(agent, client, queue=queue, concurrency=AT_ONCE):
        rows["worker"] = await measure(count, all_done())
        assert set(await each(ids, lambda id: client.get_workflow_handle(f"{queue}/{id}").result())) == {"done"}
    size = "SELECT (pg_total_relation_size('toolturn_facts') + pg_total_relation_size('toolturn_runs')) / count(*)"
    return rows, db.execute(f"{size} FROM toolturn_runs").fetchone()[0]


def tables(rows, size):
    number = report.number
    names = {
        "journal": "The database: one process writes the runs' facts and nothing else",
        "process": "One process, `agent.run` with PostgreSQL",
        "worker": "One Temporal worker, with PostgreSQL",
        "client": "One client, `submit` only",
    }
    yield "| What | Runs a second | Turns a second | CPU ms a run: Python | PostgreSQL | Temporal |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: |"
    for key, name in names.items():
        wall, python, postgres, temporal = rows[key]
        cells = [1 / wall, key != "client" and TURNS / wall, python * 1e3, postgres * 1e3]
        cells.append(key in ("worker", "client") and temporal * 1e3)
        yield f"| {name} | {' | '.join(number(cell) if cell else '' for cell in cells)} |"
    rate = RUNS_A_DAY / 86_400 * PEAK
    _, python, postgres, temporal = (
        (submit + drive) * rate / LOAD for submit, drive in zip(rows["client"], rows["worker"], strict=True)
    )
    flying = rate * TURNS * SECONDS_A_TURN
    yield "\n| Estimate | At the peak |\n| --- | ---: |"
    yield f"| Runs a second; turns a second | {rate:.0f}; {rate * TURNS:.0f} |"
    yield f"| Runs in flight | {flying:.0f} |"
    yield f"| Workers, at `--concurrency {AT_ONCE}` | {math.ceil(max(flying / AT_ONCE / LOAD, python))} |"
    yield f"| Cores for workers and clients | {python:.2f} |"
    yield f"| Cores for PostgreSQL | {postgres:.2f} |"
    yield f"| Cores for Temporal, as its dev server | {temporal:.2f} |"
    yield f"| Share of the database's measured turns a second | {rate * rows['journal'].wall:.0%} |"
    yield f"| Journal growth a day, at {size / 1000:.1f} KB a run | {size * RUNS_A_DAY / 1e9:.1f} GB |"


async def main(count):
    server, address = (os.environ.get(f"TOOLTURN_{name}") for name in ("POSTGRES_URL", "TEMPORAL_ADDRESS"))
    if not (server and address):
        sys.exit(__doc__)
    processes.prepare()
    client, schema = await Client.connect(address), f"bench_{uuid.uuid4().hex}"
    journal = f"{server}{'&' if '?' in server else '?'}options=-csearch_path%3D{schema}"
    with psycopg.connect(journal, autocommit=True) as db, processes.server() as url:
        agent = Agent(MODEL, tools=Tools(WORKLOAD).functions, journal=journal, base_url=url, api_key=KEY)
        db.execute(f"CREATE SCHEMA {schema}")
        try:
            rows, size = await figures(agent, db, client, count)
        finally:
            agent.journal.close()
            db.execute(f"DROP SCHEMA {schema} CASCADE")
        version, fsync = (db.execute(f"SHOW {name}").fetchone()[0].split()[0] for name in ("server_version", "fsync"))
    print(
        f"{report.setting().splitlines()[0]} PostgreSQL {version}, with fsync {fsync}. {count:,} runs for each row.\n"
    )
    print("\n".join(tables(rows, size)))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
