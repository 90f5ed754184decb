import asyncio
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import anthropic
import pytest

from toolturn import APIError, Limits
from toolturn.testing import FakeAPI, error, pause, reply

ASK = {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
LONG = "You sort support tickets. " * 400


def done(body):
    return "Done."


class WithHeaders(FakeAPI):
    """Its rate-limit headers are replaced by `told`."""

    def __init__(self, script, told, **options):
        super().__init__(script, **options)
        self.told = told

    async def _respond(self, http):
        response = await super()._respond(http)
        kept = {name: value for name, value in response.headers.items() if "ratelimit" not in name}
        return replace(response, headers=kept | {f"anthropic-ratelimit-{k}": v for k, v in self.told.items()})


async def crowd(agent, count, prompt="Hi"):
    runs = await asyncio.gather(*(agent.run(prompt) for _ in range(count)))
    assert {run.status for run in runs} == {"done"}


# FakeAPI's buckets


@pytest.mark.parametrize(("name", "limit"), [("requests", 2), ("input_tokens", 25), ("output_tokens", 40)])
def test_the_fake_refuses_what_a_bucket_cannot_hold(name, limit):
    step = reply("Done.", usage={"input_tokens": 13, "output_tokens": 20})
    with (
        FakeAPI([step] * 3, rate_limits={name: limit, "seconds": 3600}) as api,
        anthropic.Anthropic(base_url=api.url, api_key="dummy", max_retries=0) as client,
    ):
        prefix = f"anthropic-ratelimit-{name.replace('_', '-')}"
        headers = client.messages.with_raw_response.create(**ASK).headers
        assert (headers[f"{prefix}-limit"], headers[f"{prefix}-remaining"]) == (str(limit), str(limit // 2))
        client.messages.create(**ASK)
        with pytest.raises(anthropic.RateLimitError, match=name.replace("_", " ")) as refusal:
            client.messages.create(**ASK)
        assert 1 <= int(refusal.value.response.headers["retry-after"]) <= 1800
        client.messages.create(**ASK | {"model": "claude-opus-5-6"})
    assert (len(api.requests), len(api.refused)) == (4, 1)


@pytest.mark.parametrize("limits", [{"rpm": 5}, {"requests": 0}, {"requests": "5"}])
def test_the_fake_names_a_limit_that_it_cannot_keep(limits):
    with pytest.raises(ValueError, match="rate_limits takes"):
        FakeAPI([], rate_limits=limits)


# Pacing


@pytest.mark.both_transports
@pytest.mark.parametrize("limits", [{"requests": 30}, {"input_tokens": 3030}, {"output_tokens": 1500}], ids=str)
async def test_a_crowd_is_paced_by_each_limit(make_agent, limits):
    with FakeAPI(lambda body: "four" * 49, rate_limits=limits | {"seconds": 0.5}) as api:
        await crowd(make_agent(api), 60, "four" * 100)
    assert len(api.refused) <= 1


async def test_output_that_was_overrated_is_given_back_only_once(make_agent):
    with FakeAPI(lambda body: [pause(0.1), "four" * 49], rate_limits={"output_tokens": 1500, "seconds": 1}) as api:
        await crowd(make_agent(api), 45)
    assert len(api.refused) <= 1


def test_agents_and_threads_with_one_key_share_the_pace(make_agent):
    with FakeAPI(done, rate_limits={"requests": 100, "seconds": 0.5}) as api, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda agent: asyncio.run(crowd(agent, 45)), [make_agent(api) for _ in range(4)]))
    assert len(api.refused) <= 1


async def test_large_prompts_after_small_ones_are_not_underrated(make_agent):
    with FakeAPI(done, rate_limits={"input_tokens": 50_000, "seconds": 0.5}) as api:
        agent = make_agent(api, cache=False)
        await crowd(agent, 20)
        await crowd(agent, 30, LONG)
    assert len(api.refused) <= 1


async def test_a_first_burst_that_was_overrated_does_not_stall_the_next_request(make_agent):
    with WithHeaders(done, {"input-tokens-limit": "6000", "input-tokens-remaining": "290"}) as api:
        agent = make_agent(api, cache=False)
        await crowd(agent, 16, "four" * 500)
        async with asyncio.timeout(20):  # By its own count, the governor is a minute short.
            await crowd(agent, 1)


async def test_cache_reads_are_not_paced(make_agent):
    with FakeAPI(done, rate_limits={"input_tokens": 10_000, "seconds": 3600}) as api:
        async with asyncio.timeout(30):
            runs = [run async for run in make_agent(api, system=LONG).map(f"p{n}" for n in range(60))]
    assert sum(run.usage.cache_read_input_tokens for run in runs) > 100_000
    assert api.refused == []


async def test_a_request_larger_than_the_limit_is_still_sent(make_agent):
    with FakeAPI(done, rate_limits={"input_tokens": 1000, "seconds": 0.05}) as api:
        agent = make_agent(api, cache=False)
        for prompt in ("Hi", LONG):
            assert (await agent.run(prompt)).status == "done"


async def test_runs_cancelled_in_line_hold_nobody_up(make_agent):
    with FakeAPI(done, rate_limits={"requests": 20, "seconds": 0.2}) as api:
        agent = make_agent(api)
        tasks = [asyncio.create_task(agent.run("Hi")) for _ in range(500)]
        await tasks[0]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await crowd(agent, 5)
    assert len(api.requests) < 100


async def test_a_429_holds_back_every_run_and_they_come_back_a_few_at_a_time(make_agent):
    arrivals, inside, at_once = [], 0, []

    async def model(body):
        nonlocal inside
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return error(429, headers={"retry-after-ms": 200})
        inside += 1
        at_once.append(inside)
        await asyncio.sleep(0.01)
        inside -= 1
        return "Done."

    with FakeAPI(model) as api:
        agent = make_agent(api, limits=Limits(retries=0))
        with pytest.raises(APIError):
            await agent.run("Hi")
        await crowd(agent, 60)
    assert arrivals[1] - arrivals[0] >= 0.2
    assert max(at_once[:8]) == 2 < max(at_once)


@pytest.mark.parametrize("refusal", [{"code": "enforced_spend_limit_reached"}, {"headers": {"retry-after": 9999}}])
async def test_a_429_that_is_not_waited_for_holds_back_nobody(make_agent, refusal):
    with FakeAPI([error(429, **refusal), "Done."]) as api:
        agent = make_agent(api)
        with pytest.raises(APIError):
            await agent.run("Hi")
        await asyncio.wait_for(crowd(agent, 1), 10)


def all_at_once(count, first=0):
    """A model that, after its first replies, answers only when this many requests are waiting."""
    numbers, together = itertools.count(), asyncio.Barrier(count)

    async def model(body):
        if next(numbers) >= first:
            await asyncio.wait_for(together.wait(), 20)
        return "Done."

    return model


@pytest.mark.parametrize(
    "told",
    [
        {},
        {"requests-limit": "many", "requests-remaining": "0"},
        {"requests-limit": "0", "requests-remaining": "0"},
        {"requests-limit": "nan", "requests-remaining": "inf"},
        {"tokens-limit": "5"},
        {"requests-limit": "1000", "requests-remaining": "400", "requests-reset": "soon"},
    ],
    ids=str,
)
async def test_a_server_that_tells_no_usable_limit_is_not_paced(make_agent, monkeypatch, told):
    monkeypatch.setattr("toolturn.transport.governor._PATIENCE_SECONDS", 999)
    with WithHeaders(all_at_once(60, first=1), told) as api:
        await crowd(make_agent(api), 61)


async def test_limits_that_are_no_longer_told_are_forgotten(make_agent):
    with WithHeaders(all_at_once(60, first=2), {"requests-limit": "2", "requests-remaining": "1"}) as api:
        agent = make_agent(api)
        await crowd(agent, 1)
        api.told = {}
        await crowd(agent, 61)


async def test_a_crowd_does_not_wait_long_for_a_first_reply(make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.transport.governor._PATIENCE_SECONDS", 0.05)
    with FakeAPI(all_at_once(100)) as api:
        await crowd(make_agent(api), 100)


@pytest.mark.parametrize("make_agent", ["async-foundry"], indirect=True)
async def test_a_platform_that_tells_no_limits_waits_for_no_first_reply(make_agent, monkeypatch):
    monkeypatch.setattr("toolturn.transport.governor._PATIENCE_SECONDS", 999)
    with FakeAPI(all_at_once(40)) as api:
        await crowd(make_agent(api), 40)


def test_the_benchmarks_run():
    code = """if True:
        from bench.fleet import memory, rates
        limits = {"requests": 100, "input_tokens": 10**6, "output_tokens": 10**6, "seconds": 0.5}
        found = rates("toolturn", 100, 100, limits, latency=0.01)
        assert found["done"] == 100 and found["refused"] < 0.01 and 0 < found["used"] <= 1.05, found
        peaks = memory(1500, journal=False)
        assert peaks[-1] - peaks[2] < 3, peaks
    """
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, check=True, timeout=100)
