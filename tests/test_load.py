"""Many runs at once, and many in a row. TOOLTURN_SOAK=20000 turns the long one on."""

import asyncio
import gc
import os
import random
import sys

import pytest

from toolturn import Agent, Context, Limits
from toolturn.testing import FakeAPI, broken, call, error

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.usefixtures("quick_retries")

SOAK = int(os.environ.get("TOOLTURN_SOAK", 0))


async def double(n: int, ctx: Context[list]) -> int:
    ctx.deps.append(n)
    return 2 * n


def flaky_model():
    rng = random.Random(0)

    def model(body):
        last = body["messages"][-1]["content"]
        block = call("double", n=int(last)) if isinstance(last, str) else last[0]["content"]
        if rng.random() >= 0.2:
            return block
        how = rng.choice(["error", "drop", "eof", "malformed", "html", 429, 529])
        return error(how) if isinstance(how, int) else broken("Wrong.", call("double", n=-1), block, how=how)

    return model


async def all_end_right(agent, count):
    doubled = []
    runs = await asyncio.gather(*(agent.run(str(n), deps=doubled) for n in range(count)))
    assert [run.output for run in runs] == [str(2 * n) for n in range(count)]
    assert sorted(doubled) == list(range(count))


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4096:
        pytest.skip("both ends of 1,000 connections need a higher ulimit -n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(("make_agent", "count"), [("direct", 1000), ("async-anthropic", 100)], indirect=["make_agent"])
async def test_a_crowd_ends_right_when_a_fifth_of_replies_fail(make_agent, many_files, count):
    with FakeAPI(flaky_model()) as api:
        await all_end_right(make_agent(api, tools=[double], limits=Limits(retries=15)), count)
    assert 2.25 < len(api.requests) / count < 2.75
    assert api.refused == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.skipif(not SOAK, reason="TOOLTURN_SOAK is not set")
@pytest.mark.timeout(120 + SOAK // 10)
async def test_memory_is_flat():
    blocks, peaks = [], []
    with FakeAPI(flaky_model()) as api:
        agent = Agent("claude-sonnet-5-6", tools=[double], limits=Limits(retries=15), base_url=api.url, api_key="dummy")
        for _ in range(10):
            for _ in range(SOAK // 1000):
                await all_end_right(agent, 100)
                api.requests.clear()
                api.headers.clear()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"After each tenth of {SOAK} runs: live allocations {blocks}, peak resident size {peaks}")
    assert min(blocks[-3:]) - max(blocks[:3]) < SOAK / 4  # One object left by each run would be twice this.
    assert peaks[-1] < peaks[1] * 1.05
