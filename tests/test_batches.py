import asyncio
import subprocess
import sys
import threading
import time
from collections import Counter
from decimal import Decimal

import anthropic
import pytest
from test_map import collect, dear, echo, price, prompt_of, prompts, until

from toolturn import Limits, RunBusy, ToolturnError, tool
from toolturn.testing import FakeAPI, broken, call, error, pause, responses
from toolturn.testing.server import Response

EXPIRED = error(504, type="expired")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("toolturn.transport.batch_api.FIRST_DELAY", 0.002)


class Meddled(FakeAPI):
    """`meddle(what, serve)` answers in its place. `what` is `create`, `list`, `poll`, `results` or `cancel`."""

    def __init__(self, script, meddle=None):
        super().__init__(script)
        self.meddle, self.seen = meddle, []

    async def _respond(self, http):
        last, serve = http.path.rpartition("/")[2], super()._respond
        what = {"POST": "create", "GET": "list"}[http.method] if last == "batches" else "poll" if "_" in last else last
        self.seen.append(what)
        return await (self.meddle(what, lambda: serve(http)) if self.meddle else serve(http))


def held(model, gate):
    async def step(body):
        await until(gate.is_set)
        return model(body)

    return step


def sizes(api):
    return [len(batch) for batch in api.batches]


def outputs(runs):
    return [run.output.lower() for run in runs]


async def leave_when(condition, runs):
    task = asyncio.create_task(collect(runs))
    await until(condition)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


# FakeAPI, with the official SDK


def item(id, **params):
    messages = [{"role": "user", "content": id}]
    return {"custom_id": id, "params": {"model": "claude-sonnet-5-6", "max_tokens": 9, "messages": messages} | params}


def results_of(batches, id):
    while batches.retrieve(id).processing_status != "ended":
        time.sleep(0.005)
    return {row.custom_id: row.result for row in batches.results(id)}


@pytest.mark.parametrize("beta", [False, True])
def test_the_sdk_gets_every_kind_of_result_out_of_order(beta):
    script = ["One.", error(529), EXPIRED, broken("Fo", how="drop")]
    with FakeAPI(script) as api, anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        batches = (client.beta if beta else client).messages.batches
        batch = batches.create(requests=[*map(item, "abcd"), item("e", stream=True), item("f", messages=[])])
        assert (batch.processing_status, batch.request_counts.processing, batch.results_url) == ("in_progress", 6, None)
        results = results_of(batches, batch.id)
        assert batches.retrieve(batch.id).request_counts.errored == 4
    assert list(results) != sorted(results)
    assert (results["a"].message.content[0].text, results["a"].message.usage.service_tier) == ("One.", "batch")
    assert results["c"].type == "expired"
    kinds = [results[id].error.error.type for id in "bdef"]
    assert kinds == ["overloaded_error", "api_error", "invalid_request_error", "invalid_request_error"]


def test_the_sdk_lists_cancels_and_deletes():
    def model(body):
        return [pause(60 if prompt_of(body) == "slow" else 0), "Done."]

    with FakeAPI(model) as api, anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        batches = client.messages.batches
        ids = [batches.create(requests=[item("slow"), item("quick")]).id for _ in range(3)]
        assert [batch.id for batch in batches.list(limit=2)] == ids[::-1]
        with pytest.raises(anthropic.BadRequestError, match="not ended"):
            batches.delete(ids[0])
        assert batches.cancel(ids[0]).processing_status == "canceling"
        assert {id: r.type for id, r in results_of(batches, ids[0]).items()} == {
            "slow": "canceled",
            "quick": "succeeded",
        }
        batches.delete(ids[0])
        with pytest.raises(anthropic.NotFoundError):
            batches.retrieve(ids[0])
        for requests in ([], [item("a"), item("a")], [item("a b")]):
            with pytest.raises(anthropic.BadRequestError):
                batches.create(requests=requests)
    assert sizes(api) == [2, 2, 2]


# Rounds


@pytest.mark.parametrize("make_agent", ["direct", "async-anthropic", "sync-anthropic"], indirect=True)
async def test_each_round_of_turns_is_one_batch_at_half_price(make_agent):
    inside = most = 0

    @tool(read_only=True)
    async def look(n: int) -> int:
        """Look."""
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        await asyncio.sleep(0.05 if n == 1 else 0.001)
        inside -= 1
        return n

    def model(body):
        n = int(prompt_of(body)[1:])
        return [call("look", n=n), "Looking."] if len(body["messages"]) // 2 < n % 3 else echo(body)

    with FakeAPI(model) as api:
        agent = make_agent(api, tools=[look])
        runs = await collect(agent.map(prompts(30), batch=True, concurrency=3))
        assert (sizes(api), most, outputs(runs)) == ([30, 20, 10], 3, prompts(30))
        alone = await agent.run("p2")
    assert (runs[2].cost * 2, len(runs[2].messages)) == (alone.cost, 6)


def test_a_slow_caller_makes_no_small_batches(make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.fleet.fleet.BATCH_RUNS", 10)
    with FakeAPI(echo) as api:
        for run in make_agent(api).map_sync(prompts(25), batch=True, concurrency=2):
            time.sleep(0.03 if run.index < 10 else 0)
    assert sizes(api) == [10, 10, 5]


async def test_input_that_trickles_in_makes_no_small_batches(make_agent):
    async def source():
        for prompt in prompts(5):
            await asyncio.sleep(0.04)
            yield prompt

    with FakeAPI(echo) as api:
        assert outputs(await collect(make_agent(api).map(source(), batch=True))) == prompts(5)
    assert sizes(api) == [5]


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 4), ("MAX_BYTES", 45_000)])
async def test_a_round_is_split_to_fit_the_size_limits(make_agent, monkeypatch, limit, value):
    monkeypatch.setattr(f"toolturn.transport.batches.{limit}", value)
    with FakeAPI(echo) as api:
        assert outputs(await collect(make_agent(api, system="x" * 10_000).map(prompts(10), batch=True))) == prompts(10)
    assert sizes(api) == [4, 4, 2]


async def test_errored_and_expired_requests_join_the_next_round(make_agent):
    faults = {
        "a": [error(529)],
        "b": [EXPIRED, EXPIRED],
        "c": [error(400)],
        "d": [EXPIRED] * 9,
        "e": [error(409, type="canceled")],
    }
    with FakeAPI(lambda body: (faults.get(prompt_of(body)) or [echo]).pop()) as api:
        runs = await collect(make_agent(api, limits=Limits(retries=2)).map(list("abcdef"), batch=True))
    assert [run.reason or run.output for run in runs] == [
        "A",
        "B",
        "invalid_request_error",
        "batch_expired",
        "batch_canceled",
        "F",
    ]
    assert sizes(api) == [6, 3, 2]


async def test_a_refused_tool_choice_is_asked_for_in_words(make_agent):
    def look() -> None:
        """Look."""

    with FakeAPI([error(400, message="tool_choice: not supported"), call("look"), "Done."]) as api:
        [run] = await collect(
            make_agent(api, "claude-haiku-5-5", tools=[look], tool_choice="any").map(["a"], batch=True)
        )
    assert (run.output, sizes(api)) == ("Done.", [1, 1, 1])


async def test_background_tools_are_called_like_any_other(make_agent):
    @tool(background=True)
    async def build() -> str:
        """Build."""
        await asyncio.sleep(0.05)
        return "Built."

    with FakeAPI([call("build"), "Done."]) as api:
        [run] = await collect(make_agent(api, tools=[build]).map(["a"], batch=True))
    assert (run.output, run.calls[0].content, api.refused) == ("Done.", "Built.", [])


@pytest.mark.parametrize("make_agent", ["async-bedrock"], indirect=True)
async def test_a_platform_without_batches_says_so(make_agent):
    with FakeAPI([]) as api, pytest.raises(ToolturnError, match="not available on bedrock"):
        make_agent(api).map(["a"], batch=True)


async def test_batches_are_as_large_as_the_cap_allows(make_agent):
    cap = await price(make_agent) / 2 * Decimal("40.5")
    with FakeAPI(dear) as api:
        runs = await collect(make_agent(api, max_tokens=2000).map(prompts(60), batch=True, max_cost=cap))
    assert sum(run.cost for run in runs) <= cap
    assert sizes(api) == [20, 10, 5, 2, 1, 1, 1, 1]


# Faults


@pytest.mark.parametrize("what", ["create", "poll", "results"])
@pytest.mark.parametrize("fault", ["refused", "server error", "answer lost"])
async def test_no_fault_loses_a_reply_or_pays_twice(make_agent, what, fault):
    async def meddle(now, serve):
        if now != what or api.seen.count(what) != (3 if what == "create" else 1):
            return await serve()
        if fault == "answer lost":
            await serve()
            return Response(200, {}, [b"{", None])
        return responses.of_error(error(429 if fault == "refused" else 500, headers={"retry-after-ms": 5}), "req")

    with Meddled(echo, meddle) as api:
        for _ in range(3):  # So there are other batches of the same size and time.
            assert outputs(await collect(make_agent(api).map(prompts(3), batch=True))) == prompts(3)
    assert sizes(api) == [3, 3, 3]


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (responses.of_error(error(401), "req"), "authentication_error"),
        (responses.of_error(error(529), "req"), "overloaded_error"),
        (Response(200, {}, [b"<html>"]), "invalid_response"),
    ],
)
async def test_a_batch_that_cannot_be_made_fails_its_runs(make_agent, response, reason):
    async def meddle(what, serve):
        return response

    with Meddled([], meddle) as api:
        runs = await collect(make_agent(api, limits=Limits(retries=1)).map(prompts(40), batch=True))
    assert [run.reason for run in runs] == [reason] * 40
    assert len({run.id for run in runs}) == 40
    assert len(api.seen) <= 4


# Leaving and coming back


@pytest.mark.parametrize("when", ["create", "poll"])
async def test_leaving_cancels_a_batch_that_nobody_could_collect(make_agent, when):
    async def meddle(what, serve):
        response = await serve()
        await asyncio.sleep(0.1 if what == "create" else 0)
        return response

    with Meddled(lambda body: [pause(60), "Late."], meddle) as api:
        await leave_when(lambda: when in api.seen, make_agent(api).map(prompts(3), batch=True))
    assert api.seen[-1] == "cancel"


async def test_a_job_that_was_left_collects_its_batch(make_agent, where):
    gate = threading.Event()
    with Meddled(held(echo, gate)) as api:
        agent = make_agent(api, journal=where)
        await leave_when(lambda: "poll" in api.seen, agent.map(prompts(20), batch=True, job="night"))
        gate.set()
        assert outputs(await collect(agent.map(prompts(22), batch=True, job="night"))) == prompts(22)
        seen = len(api.seen)
        assert outputs(await collect(agent.map(prompts(22), batch=True, job="night"))) == prompts(22)
    assert (sizes(api), len(api.seen)) == ([20, 2], seen)


async def test_a_run_whose_reply_waits_in_a_batch_is_not_asked_for_again_by_resume(make_agent, where):
    gate = threading.Event()
    with Meddled(held(echo, gate)) as api:
        agent = make_agent(api, journal=where)
        await leave_when(lambda: "poll" in api.seen, agent.map(prompts(2), batch=True, job="night"))
        run_id = agent.journal.list()[0].id
        with pytest.raises(RunBusy, match="Run its job again"):
            await agent.resume(run_id)
        gate.set()
        assert outputs(await collect(agent.map(prompts(2), batch=True, job="night"))) == prompts(2)
        assert (await agent.resume(run_id)).status == "done"
    assert len(api.requests) == 2


async def test_replies_that_wait_for_their_turn_are_not_lost_by_leaving(make_agent, path):
    looks = []

    @tool(read_only=True)
    async def look() -> None:
        """Look."""
        looks.append(None)
        await asyncio.sleep(60 if len(looks) == 1 else 0)

    def model(body):
        return call("look") if len(body["messages"]) == 1 else echo(body)

    with FakeAPI(model) as api:
        agent = make_agent(api, tools=[look], journal=path)
        await leave_when(lambda: looks, agent.map(prompts(6), batch=True, job="night", concurrency=1))
        assert outputs(await collect(agent.map(prompts(6), batch=True, job="night"))) == prompts(6)
    assert set(Counter((prompt_of(body), len(body["messages"])) for body in api.requests).values()) == {1}


async def test_a_batch_that_is_gone_is_made_again(make_agent, path):
    with Meddled(lambda body: [pause(60), "Late."]) as api:
        agent = make_agent(api, journal=path, limits=Limits(retries=0))
        await leave_when(lambda: "poll" in api.seen, agent.map(prompts(3), batch=True, job="night"))
    with FakeAPI(echo) as api:
        runs = agent.with_options(base_url=api.url).map(prompts(3), batch=True, job="night")
        assert outputs(await collect(runs)) == prompts(3)


async def test_after_a_restart_the_cap_pays_first_for_what_was_ordered(make_agent, path):
    each, gate = await price(make_agent) / 2, threading.Event()
    with Meddled(held(dear, gate)) as api:
        agent, job = make_agent(api, journal=path, max_tokens=1000), {"batch": True, "job": "night"}
        job["max_cost"] = each * Decimal("5.01")
        await leave_when(lambda: "poll" in api.seen, agent.map([""] * 5 + prompts(5), **job))
        gate.set()
        runs = await collect(agent.map(["new"] * 5 + prompts(5), **job, concurrency=1))
    assert outputs(runs[5:]) == prompts(5)
    assert sum(body["max_tokens"] for body in api.requests) < 5020


async def order(agent, api, **job):
    """Leave five prompts in a batch."""
    await leave_when(lambda: "poll" in api.seen, agent.map(prompts(5), batch=True, job="night", **job))


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("change", [{}, {"cache": False}], ids=str)
async def test_any_later_go_collects_the_batch(make_agent, where, batch, change):
    gate, params = threading.Event(), {"stop_sequences": ["x"], "metadata": {"user_id": "u"}}
    with Meddled(lambda body: held(echo, gate)(body) if prompt_of(body) < "p5" else echo(body)) as api:
        await order(make_agent(api, journal=where, system="Shout.", **params), api)
        agent = make_agent(api, journal=where, system="Shout.", **dict(reversed(params.items())), **change)
        runs = agent.map(prompts(6), job="night", batch=batch)
        assert (await anext(runs)).output == "P5"  # What is new does not wait for it.
        gate.set()
        assert outputs(await collect(runs)) == prompts(5)
    assert (len(api.requests), sizes(api)) == (6, [5, 1] if batch else [5])


async def test_without_batch_only_what_the_batch_did_not_answer_is_sent(make_agent, path):
    gate, steps = threading.Event(), {"p1": EXPIRED, "p2": error(409, type="canceled"), "p3": call("look")}

    def look() -> None:
        """Look."""

    with Meddled(held(lambda body: steps.pop(prompt_of(body), echo(body)), gate)) as api:
        await order(agent := make_agent(api, journal=path, tools=[look], limits=Limits(retries=0)), api)
        gate.set()
        assert outputs(await collect(agent.map(prompts(5), job="night"))) == prompts(5)
    assert (sorted(map(prompt_of, api.requests[5:])), sizes(api)) == (["p1", "p2", "p3"], [5])


@pytest.mark.parametrize("batch", [False, True])
async def test_ordered_replies_count_once_and_need_no_more_money(make_agent, path, batch):
    each, gate = await price(make_agent) / 2, threading.Event()
    with Meddled(held(dear, gate)) as api:
        await order(agent := make_agent(api, journal=path, max_tokens=1000), api)
        gate.set()
        [run] = await collect(agent.map(["other"], job="night", batch=batch, max_cost=each * 5))
        assert (run.reason, len(api.requests)) == ("max_cost", 5)
        assert outputs(await collect(agent.map(prompts(3), job="night", batch=batch, max_cost=0))) == prompts(3)
        runs = await collect(agent.map(prompts(6), job="night", batch=batch, max_cost=each * Decimal("7.1")))
    assert (outputs(runs), len(api.requests)) == (prompts(6), 6)


async def test_a_batch_that_cannot_be_read_is_kept_for_the_next_go(make_agent, path):
    async def refuse(what, serve):
        return responses.of_error(error(401), "req")

    gate = threading.Event()
    with Meddled(held(echo, gate)) as api:
        await order(agent := make_agent(api, journal=path), api)
        gate.set()
        api.meddle, seen = refuse, len(api.seen)
        assert [run.reason for run in await collect(agent.map(prompts(5), job="night"))] == ["authentication_error"] * 5
        assert api.seen[seen:] == ["poll"]
        api.meddle = None
        assert outputs(await collect(agent.map(prompts(5), job="night"))) == prompts(5)
    assert len(api.requests) == 5


async def test_a_lost_batch_is_not_mistaken_for_the_one_that_failed_before_it(make_agent):
    async def meddle(what, serve):
        response = await serve()
        return Response(200, {}, [b"{", None]) if what == "create" and len(api.batches) == 2 else response

    await asyncio.sleep(1.02 - time.time() % 1)  # The ledger's time is then before both, and nearer to the first.
    with Meddled([EXPIRED, "Done."], meddle) as api:
        [run] = await collect(make_agent(api).map(["a"], batch=True))
    assert (run.output, sizes(api)) == ("Done.", [1, 1])


JOB = """
import sys, toolturn
agent = toolturn.Agent("claude-sonnet-5-6", base_url=sys.argv[1], journal=sys.argv[2])
list(agent.map_sync([f"p{n}" for n in range(5)], batch=True, job="night"))
"""


@pytest.mark.parametrize(("when", "served"), [("create", False), ("create", True), ("poll", True), ("results", True)])
async def test_a_killed_job_pays_once(make_agent, path, when, served):
    async def meddle(what, serve):
        if what != when:
            return await serve()
        if served:
            await serve()
        api.meddle = None
        child.kill()
        return Response(200, {}, [None])

    with Meddled(echo, meddle) as api:
        with subprocess.Popen([sys.executable, "-c", JOB, api.url, path]) as child:
            assert child.wait(60) != 0
        agent = make_agent(api, journal=path, limits=Limits(retries=0))
        assert outputs(await collect(agent.map(prompts(5), batch=True, job="night"))) == prompts(5)
    assert sizes(api) == [5]
