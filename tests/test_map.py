import asyncio
import gc
import itertools
import sqlite3
import subprocess
import sys
import time
from contextlib import aclosing, closing
from decimal import Decimal

import pytest

from toolturn import Agent, Approve, Journal, Limits, ToolturnError, UsageError, tool
from toolturn.testing import FakeAPI, call, error, pause, reply, responses

LONG = "You sort support tickets. " * 200
USAGE = {"input_tokens": 10, "output_tokens": 1000}


def prompt_of(body):
    content = body["messages"][0]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def echo(body):
    return prompt_of(body).upper()


def dear(body):
    """As long as it may be, up to 1,000 tokens."""
    tokens = min(1000, body["max_tokens"])
    stop_reason = "end_turn" if tokens == 1000 else "max_tokens"
    return reply(pause(0.005), echo(body), usage=USAGE | {"output_tokens": tokens}, stop_reason=stop_reason)


def prompts(count):
    return [f"p{n}" for n in range(count)]


def in_order(runs):
    return sorted(runs, key=lambda run: run.index)


async def collect(runs):
    return in_order([run async for run in runs])


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.both_transports
async def test_each_run_is_tied_to_its_prompt_and_failures_stop_no_other(make_agent):
    def model(body):
        return error(400) if prompt_of(body) == "bad" else [pause(0.3 if prompt_of(body) == "slow" else 0), echo(body)]

    with FakeAPI(model) as api:
        runs = [run async for run in make_agent(api).map(["slow", "bad", "", None, [{"no": "type"}], "quick"])]
    assert runs[-1].index == 0
    runs = in_order(runs)
    assert [run.status for run in runs] == ["done", "failed", "failed", "failed", "failed", "done"]
    assert (runs[0].output, runs[5].output, runs[1].reason) == ("SLOW", "QUICK", "invalid_request_error")
    assert "empty" in runs[2].reason
    assert runs[2].cost == 0


@pytest.mark.parametrize("concurrency", [1, 5])
async def test_concurrency_is_reached_and_kept(make_agent, concurrency):
    together, inside, most = asyncio.Barrier(concurrency), 0, 0

    async def model(body):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        await asyncio.wait_for(together.wait(), 10)
        inside -= 1
        return "Done."

    with FakeAPI(model) as api:
        runs = await collect(make_agent(api, system="Short.").map(prompts(20), concurrency=concurrency))
    assert (len(runs), most) == (20, concurrency)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_endless_input_is_read_only_as_needed(make_agent, kind):
    read = itertools.count()

    async def endless():
        while True:
            yield f"p{next(read)}"

    with FakeAPI(echo) as api:
        source = endless() if kind == "async" else (f"p{n}" for n in read)
        async with aclosing(make_agent(api).map(source, concurrency=4)) as runs:
            for _ in range(10):
                run = await anext(runs)
                assert run.output == f"P{run.index}"
            await asyncio.sleep(0.05)
    assert next(read) <= 14


async def test_a_run_is_handed_over_while_async_input_waits(make_agent):
    answered = asyncio.Event()

    async def source():
        yield "a"
        await answered.wait()
        yield "b"

    with FakeAPI(echo) as api:
        outputs = [(run.output, answered.set())[0] async for run in make_agent(api).map(source())]
    assert outputs == ["A", "B"]


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_an_error_in_the_input_comes_after_the_runs_before_it(make_agent, kind):
    def source():
        yield from "ab"
        raise OSError("disk")

    async def async_source():
        for prompt in source():
            yield prompt

    outputs = set()
    with FakeAPI(echo) as api, pytest.raises(OSError, match="disk"):
        async for run in make_agent(api).map(source() if kind == "sync" else async_source()):
            outputs.add(run.output)
    assert outputs == {"A", "B"}


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_leaving_early_leaves_nothing_running(make_agent, path, how):
    with FakeAPI(lambda body: "Done." if prompt_of(body) == "p0" else [pause(60), "Late."]) as api:
        before = asyncio.all_tasks()
        runs = make_agent(api, journal=path).map(prompts(100), concurrency=4)
        await anext(runs)
        if how == "close":
            await until(lambda: len(api.requests) == 4)
            await runs.aclose()
        else:
            asking = asyncio.ensure_future(anext(runs))
            await until(lambda: len(api.requests) == 5)
            asking.cancel()
            await asyncio.wait([asking])
        assert asyncio.all_tasks() <= before
    assert sorted(entry.status for entry in Journal(path).list()) == ["cancelled"] * (len(api.requests) - 1) + ["done"]


def test_map_sync_reads_on_the_callers_thread_and_stops_at_a_break(make_agent, path):
    with FakeAPI(echo) as api, closing(sqlite3.connect(":memory:")) as db:
        rows = db.execute("WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n) SELECT 'p' || i FROM n")
        for run in make_agent(api, journal=path).map_sync((row[0] for row in rows), concurrency=3):
            assert run.output == f"P{run.index}"
            if run.index >= 10:
                break
    assert Journal(path).list("running") == []


def test_an_unfinished_map_sync_lets_the_process_exit():
    with FakeAPI(echo) as api:
        agent = f"toolturn.Agent('claude-sonnet-5-6', base_url={api.url!r})"
        code = f"import toolturn; runs = {agent}.map_sync(['a'] * 99, concurrency=1); print(next(runs).output)"
        ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (ended.stdout, ended.stderr) == ("A\n", "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompts": "one"}, "iterable of prompts"),
        ({"concurrency": 0}, "concurrency"),
        ({"job": "night"}, "journal="),
        ({"max_cost": -1}, "max_cost"),
        ({"max_cost": float("nan")}, "max_cost"),
        ({"max_cost": 1}, "no price is known for mine"),
    ],
)
def test_misuse_is_refused_at_the_call(arguments, words):
    with FakeAPI([]) as api, pytest.raises(ToolturnError, match=words):
        Agent("mine", base_url=api.url).map(**{"prompts": ["a"]} | arguments)


@pytest.mark.parametrize("failures", [0, 2])
async def test_the_first_reply_warms_the_cache_before_the_rest_are_sent(
    make_agent, quick_retries, monkeypatch, failures
):
    monkeypatch.setattr("toolturn.fleet.warming.LONGEST_WAIT", 600)
    numbers = itertools.count()

    async def model(body):
        if (number := next(numbers)) <= failures:
            await asyncio.sleep(0.05)
            assert len(api.requests) == number + 1
            return error(529) if number < failures else [pause(600), "Done."]
        return "Done."

    with FakeAPI(model) as api:
        before = asyncio.all_tasks()
        async with aclosing(make_agent(api, system=LONG).map(prompts(8))) as runs:
            rest = [await anext(runs) for _ in range(7)]  # The first reply has begun, and does not end.
        assert asyncio.all_tasks() <= before
    assert all(run.usage.cache_read_input_tokens > 1000 > run.usage.cache_creation_input_tokens for run in rest)


async def test_an_approver_that_is_cancelled_ends_only_its_run(make_agent):
    @tool(approval=True)
    def pay() -> None:
        """Pay."""

    async def approver(call):
        raise asyncio.CancelledError

    with FakeAPI(lambda body: call("pay") if prompt_of(body) == "p1" else "Done.") as api:
        runs = await collect(make_agent(api, tools=[pay], approver=approver).map(prompts(3), concurrency=1))
    assert [run.status for run in runs] == ["done", "cancelled", "done"]


async def test_finished_runs_are_not_kept(make_agent):
    def live():
        gc.collect()
        return sum(type(each).__name__ in ("Log", "Task", "Ticket", "Driver") for each in gc.get_objects())

    counts = []
    with FakeAPI(lambda body: error(400) if prompt_of(body).endswith("7") else "Done.") as api:
        async for run in make_agent(api).map((f"p{n}" for n in range(700)), concurrency=4, max_cost=100):
            if run.index in (50, 650):
                counts.append(live())
    assert counts[1] < counts[0] + 40


# Jobs


async def test_a_job_skips_what_is_done_at_the_same_index(make_agent, where):
    with FakeAPI(echo) as api:
        agent = make_agent(api, journal=where)
        first = await collect(agent.map(["a", "b", "a"], job="night"))
        again = await collect(agent.map(["a", "x", "a", "b"], job="night"))
        assert sorted(map(prompt_of, api.requests[3:])) == ["b", "x"]
        assert [run.output for run in again] == ["A", "X", "A", "B"]
        assert (again[0].id, again[0].cost) == (first[0].id, first[0].cost)
        await collect(agent.map(["a"], job="day"))
        await collect(agent.map(["a"]))
    assert len(api.requests) == 7


async def test_a_skipped_run_has_its_typed_output(make_agent, path):
    from pydantic import BaseModel

    class Count(BaseModel):
        n: int

    with FakeAPI(['{"n": 1}']) as api:
        for _ in range(2):
            [run] = await collect(make_agent(api, journal=path, output=Count).map(["a"], job="night"))
            assert run.output == Count(n=1)


@pytest.mark.parametrize(
    "change", [{"system": "New."}, {"model": "claude-opus-5-6"}, {"max_tokens": 9}, {"output": int}]
)
async def test_a_changed_agent_under_the_same_job_is_an_error(make_agent, path, change):
    with FakeAPI(["Done."]) as api:
        await collect(make_agent(api, journal=path, stop_sequences=["x"], max_tokens=8).map(["a"], job="night"))
        same = make_agent(api, max_tokens=8, stop_sequences=["x"], journal=path, limits=Limits(turns=3))
        await collect(same.map(["a"], job="night"))
        with pytest.raises(ToolturnError, match="'night' was begun with another"):
            await collect(same.with_options(**change).map(["a", "b"], job="night"))


async def test_a_job_goes_on_with_failed_and_cancelled_runs_and_repeats_no_effect(make_agent, path):
    sent, mended = [], False

    def send(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return "Sent."

    def model(body):
        if len(body["messages"]) == 1:
            return call("send", to=prompt_of(body))
        return echo(body) if mended else error(400) if prompt_of(body) == "fails" else [pause(60), "Late."]

    with FakeAPI(model) as api:
        agent = make_agent(api, tools=[send], journal=path)
        async with aclosing(agent.map(["fails", "stalls"], job="night")) as runs:
            assert (await anext(runs)).status == "failed"
            await until(lambda: len(api.requests) == 4)
        mended = True
        assert [run.output for run in await collect(agent.map(["fails", "stalls"], job="night"))] == ["FAILS", "STALLS"]
    assert sorted(sent) == ["fails", "stalls"]


async def test_a_wait_for_approval_outlasts_any_number_of_goes(make_agent, path):
    paid = []

    @tool(approval=True)
    def pay(to: str) -> None:
        """Pay."""
        paid.append(to)

    with FakeAPI(lambda body: call("pay", to=prompt_of(body)) if len(body["messages"]) == 1 else "Paid.") as api:
        agent = make_agent(api, tools=[pay], journal=path)
        first = await collect(agent.map(prompts(20), job="night"))
        for _ in range(3):
            async with aclosing(agent.map(prompts(20), job="night")) as runs:
                await anext(runs)
        await agent.resume(first[3].id, decisions={first[3].pending[0].id: Approve()})
        again = await collect(agent.map(prompts(20), job="night"))
        assert [run.status for run in again] == ["waiting"] * 3 + ["done"] + ["waiting"] * 16
        assert (again[0].pending, paid) == (first[0].pending, ["p3"])
        last = await collect(agent.with_options(approver=lambda call: Approve()).map(prompts(20), job="night"))
    assert {run.status for run in last} == {"done"}
    assert sorted(paid) == sorted(prompts(20))


# The cost cap


async def price(make_agent):
    with FakeAPI(dear) as api:
        return (await make_agent(api).run("a")).cost


@pytest.mark.parametrize("concurrency", [1, 50])
@pytest.mark.parametrize("max_tokens", [1000, 16_384])
async def test_the_cap_is_used_and_never_passed(make_agent, concurrency, max_tokens):
    cap = await price(make_agent) * Decimal("12.5")
    with FakeAPI(dear) as api:
        endless = (f"p{n}" for n in itertools.count())
        runs = await collect(make_agent(api, max_tokens=max_tokens).map(endless, concurrency=concurrency, max_cost=cap))
    assert cap * Decimal("0.98") < sum(run.cost for run in runs) <= cap
    assert [run.status for run in runs[:12]] == ["done"] * 12
    assert {(run.status, run.reason) for run in runs[12:]} == {("limit", "max_cost")}


async def test_the_cap_counts_cache_writes_and_agents_used_as_tools(make_agent):
    def model(body):
        both = [call("ask", prompt="x" + LONG + prompt_of(body)), call("ask", prompt="y" + LONG + prompt_of(body))]
        return both if body["max_tokens"] == 4000 and len(body["messages"]) == 1 else "Ok"

    for batch in (False, True):
        with FakeAPI(model) as api:
            inner = make_agent(api, max_tokens=10).as_tool("ask", "Ask.")
            agent = make_agent(api, tools=[inner], max_tokens=4000)
            runs = await collect(agent.map(prompts(30), max_cost=0.4, concurrency=2, batch=batch))
        assert Decimal("0.3") < sum(run.cost for run in runs) <= Decimal("0.4")


@pytest.mark.parametrize(
    "dearer",
    [{"inference_geo": "us"}, {"speed": "fast"}, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}],
    ids=str,
)
async def test_the_cap_allows_for_settings_that_raise_the_price(make_agent, dearer):
    def model(body):
        if "cache_control" in dearer:
            return "Ok"
        return reply("Ok", usage={"input_tokens": 1, "output_tokens": body["max_tokens"]} | dearer)

    with FakeAPI(model) as api:
        agent = make_agent(api, "claude-opus-5-6", max_tokens=1 if "cache_control" in dearer else 1000, **dearer)
        texts = [prompt + (LONG if "cache_control" in dearer else "") for prompt in prompts(60)]
        runs = await collect(agent.map(texts, max_cost=0.3, concurrency=60))
    assert Decimal("0.25") < sum(run.cost for run in runs) <= Decimal("0.3")


async def test_a_server_that_reports_no_usage_cannot_outrun_the_cap(make_agent):
    class Silent(FakeAPI):
        async def _respond(self, http):
            message = {"role": "assistant", "content": [{"type": "text", "text": "Ok"}], "stop_reason": "end_turn"}
            served.append(await http.read())
            return responses.of_json({"type": "message", **message})

    served = []
    with Silent([]) as api, pytest.raises(ToolturnError, match="reports no usage"):
        await collect(make_agent(api).map(prompts(50), max_cost=1, concurrency=1))
    assert len(served) == 1


async def test_two_goes_at_once_do_not_each_spend_the_cap(make_agent, where, monkeypatch):
    cap = await price(make_agent) * 3
    with FakeAPI(dear) as api:
        agent, job = make_agent(api, journal=where, max_tokens=1000), {"job": "night", "max_cost": cap}
        goes = await asyncio.gather(*(collect(agent.map([text] * 5, **job)) for text in "ab"))
        assert sum(run.cost for runs in goes for run in runs) <= cap
        monkeypatch.setattr("toolturn.fleet.job.HANDOVER_SECONDS", 0)
        async with aclosing(agent.map(["a"], **job)) as first:
            await anext(first)
            with pytest.raises(ToolturnError, match="'night' is being run already"):
                await collect(agent.map(["b"], **job))
    assert len(Journal(where).list()) == 10


async def test_a_job_can_be_run_again_straight_after_a_break(make_agent, path):
    with FakeAPI(echo) as api:
        agent = make_agent(api, journal=path)
        async for _ in agent.map(prompts(40), job="night", max_cost=9):
            break
        assert {run.status for run in await collect(agent.map(prompts(40), job="night", max_cost=9))} == {"done"}


async def test_a_cap_of_nothing_sends_nothing_and_waits_for_no_input(make_agent):
    async def source():
        yield "a"
        await asyncio.Event().wait()

    with FakeAPI([]) as api:
        assert [run.reason for run in await collect(make_agent(api).map(source(), max_cost=0))] == ["max_cost"]


async def test_the_cap_covers_every_go_at_a_job(make_agent, path):
    each, mended = await price(make_agent), False
    with FakeAPI(lambda body: dear(body) if mended or prompt_of(body) > "p2" else error(400)) as api:
        agent = make_agent(api, journal=path, max_tokens=1000)
        await collect(agent.map(prompts(10), job="night"))
        mended = True
        runs = await collect(agent.map(prompts(10), job="night", max_cost=each * 7, concurrency=1))
        assert [run.status for run in runs] == ["limit"] * 3 + ["done"] * 7
        assert len(api.requests) == 10
        runs = await collect(agent.map(prompts(10), job="night", max_cost=each * 11))
    assert [run.output for run in runs] == [prompt.upper() for prompt in prompts(10)]


async def test_a_reply_cut_short_by_the_cap_is_finished_under_a_higher_one(make_agent, path):
    each = await price(make_agent)
    with FakeAPI(dear) as api:
        agent = make_agent(api, journal=path)
        [run] = await collect(agent.map(["a"], job="night", max_cost=each / 2))
        assert (run.reason, len(api.requests)) == ("max_cost", 1)
        [run] = await collect(agent.map(["a"], job="night", max_cost=each * 5))
    assert (run.status, run.reason) == ("done", None)


def test_slow_input_is_started_as_it_comes(make_agent):
    def slowly():
        for number in range(3):
            yield f"p{number}"
            give_up = time.monotonic() + 5
            while len(api.requests) <= number:
                assert time.monotonic() < give_up
                time.sleep(0.005)

    with FakeAPI(echo) as api:
        assert [run.status for run in make_agent(api).map_sync(slowly())] == ["done"] * 3


def test_a_dry_runs_answers_are_not_given_for_a_server_elsewhere(make_agent, path, monkeypatch):
    with FakeAPI(echo) as api:
        list(make_agent(api, journal=path).map_sync(["a"], job="monday"))
        monkeypatch.setattr("toolturn.fleet.job.is_local", lambda url: False)
        with pytest.raises(UsageError, match="another model, server"):
            list(make_agent(api, journal=path).map_sync(["a"], job="monday"))


async def test_a_sync_approver_is_asked_about_one_call_at_a_time(make_agent):
    events = []

    def approver(call):
        events.append("asked")
        time.sleep(0.02)
        events.append("answered")
        return True

    with FakeAPI(lambda body: call("pay") if len(body["messages"]) == 1 else "Paid.") as api:
        agent = make_agent(api, tools=[tool(lambda: None, name="pay", approval=True)], approver=approver)
        assert [run.status async for run in agent.map(["a", "b", "c"])] == ["done"] * 3
    assert events == ["asked", "answered"] * 3


def test_a_changed_inner_agent_is_a_changed_agent(make_agent, path):
    def desk(system):
        return make_agent(api, journal=path, tools=[make_agent(api, system=system).as_tool("clerk", "Helps.")])

    with FakeAPI(echo) as api:
        list(desk("Be brief.").map_sync(["a"], job="monday"))
        with pytest.raises(UsageError, match="would be mixed"):
            list(desk("Be thorough.").map_sync(["a"], job="monday"))
