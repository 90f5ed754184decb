"""A journal that the first version wrote. Users have such files, so if this fails, mend the code and not the fixture.

For a new format, add a fixture beside the old one: `python tests/test_old_journal.py tests/fixtures/journal-N.sqlite`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import sql

from toolturn import Agent, Answer, Approve, Context, Journal, Retry, check_history, tool
from toolturn.testing import FakeAPI, call

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("journal-*.sqlite"))


@tool(read_only=True)
def look(order: str) -> str:
    return f"{order} cost 4200 cents."


@tool(approval=True)
def refund(order: str, cents: int, ctx: Context, currency: str = "EUR") -> str:
    ctx.deps.append((order, cents))
    return "Refunded."


@tool
def ship(order: str, ctx: Context) -> str:
    ctx.deps.append(ctx.idempotency_key)
    return "Shipped."


def desk(url, path, system):
    return Agent("claude-sonnet-5-6", tools=[look, refund, ship], system=system, journal=path, base_url=url)


@pytest.fixture(params=FIXTURES, ids=lambda fixture: fixture.stem)
def old(request, path):
    return shutil.copyfile(request.param, path)


def test_its_runs_read_as_they_did(old):
    journal = Journal(old)
    assert [(entry.id, entry.status, entry.parent) for entry in journal.list()] == [
        ("crashed", "running", None),
        ("waiting", "waiting", None),
        ("continued", "done", "done"),
        ("done", "done", None),
    ]
    done, continued = journal.load("done"), journal.load("continued")
    assert (done.output, continued.output) == ("It cost 42 €.", "You are welcome.")
    assert [(each.name, each.status, each.content) for each in done.calls] == [("look", "ok", "A1 cost 4200 cents.")]
    assert (continued.messages[:4], len(continued.messages)) == (done.messages, 6)
    assert done.usage.output_tokens > 0


def test_a_job_is_known_by_the_same_digests(path):
    """With others, a stored job would be refused, or begun again."""
    with FakeAPI(["Hi."]) as api:
        [run] = desk(api.url, path, "Old.").map_sync(["Hello"], job="monday")
    assert run.id == "job_7299016fb7176309_0_c25bf945aaff8fe1"
    assert sql(path, "SELECT * FROM toolturn_values") == [("job/7299016fb7176309", b"c520754a49ef1144")]


async def test_a_finished_run_is_returned_and_continued(old):
    with FakeAPI(["Goodbye."]) as api:
        agent = desk(api.url, old, "New.")
        assert (await agent.run("What did A1 cost?", run_id="done")).output == "It cost 42 €."
        run = await agent.run("Bye.", history=await agent.resume("continued"))
    assert (len(agent.journal.load(run.id).messages), check_history(run.messages)) == (8, [])


async def test_a_waiting_run_takes_its_approval(old):
    with FakeAPI(["Done."]) as api:
        [pending], effects = Journal(old).load("waiting").pending, []
        run = await desk(api.url, old, "New.").resume("waiting", decisions={pending.id: Approve()}, deps=effects)
    assert (run.output, effects) == ("Done.", [("A2", 500)])
    assert api.requests[0]["system"][0]["text"] == "Old."


@pytest.mark.parametrize("retry", [True, False])
async def test_a_crashed_call_is_repeated_only_on_request_and_with_its_key(old, retry):
    [(key,)] = sql(old, "SELECT key FROM keys_used")
    with FakeAPI(["Done."]) as api:
        agent, effects = desk(api.url, old, "New."), []
        [pending] = (await agent.resume("crashed", deps=effects)).pending
        assert (pending.name, pending.reason, effects) == ("ship", "unknown_outcome", [])
        decision = Retry(pending.attempt) if retry else Answer("It had shipped.")
        run = await agent.resume("crashed", decisions={pending.id: decision}, deps=effects)
    assert (run.output, effects) == ("Done.", [key] if retry else [])


def write(path):
    assert not os.path.exists(path), "A fixture is never written again."
    script = [call("look", order="A1"), "It cost 42 €.", "You are welcome."]
    script += [[call("look", order="A2"), call("refund", order="A2", cents=500)], call("ship", order="A3")]
    with FakeAPI(script) as api:
        agent = desk(api.url, path, "Old.")
        agent.run_sync("Thanks.", run_id="continued", history=agent.run_sync("What did A1 cost?", run_id="done"))
        agent.run_sync("Refund A2.", run_id="waiting", deps=[])
        key = subprocess.run([sys.executable, __file__, path, api.url], stdout=subprocess.PIPE, text=True).stdout
    agent.journal.close()
    sql(path, f"CREATE TABLE keys_used AS SELECT '{key.strip()}' AS key")  # What the crashed call's service was sent.
    sql(path, "UPDATE toolturn_runs SET expires = 1 WHERE expires")  # The lease is over, by any clock.
    sql(path, "VACUUM")


def crash(path, url):
    class Fatal:
        def append(self, key):
            print(key, flush=True)
            os._exit(1)

    desk(url, path, "Old.").run_sync("Ship A3.", run_id="crashed", deps=Fatal())


if __name__ == "__main__":
    (write if len(sys.argv) == 2 else crash)(*sys.argv[1:])
