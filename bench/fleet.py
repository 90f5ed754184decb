"""Many runs on one machine, against a FakeAPI in another process.

python -m bench.fleet rates     how much of the allowed rate is used, and how many requests are refused
python -m bench.fleet memory    resident memory while prompts go through `map`
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import contextmanager

from bench.contestants import bounded
from bench.processes import peak_mb, prepare, start
from bench.workloads import KEY, MODEL

SYSTEM = "You answer questions about orders. " * 10


async def get_order(number: int) -> str:
    """Look an order up."""
    return f"Order {number} has shipped. " * (1 + number % 20)


def prompt(number):
    return f"{number}: where is my order? " + "Please hurry. " * (number * 7 % 40)


def serve(settings):
    """One call, then an answer. It ends by telling what it saw."""
    from toolturn.testing import FakeAPI, call

    seen = {"accepted": 0, "first": None, "last": None}
    tokens = {"input_tokens": 0, "output_tokens": 0}

    async def model(body):
        seen.update(accepted=seen["accepted"] + 1, first=seen["first"] or time.monotonic(), last=time.monotonic())
        api.requests.clear()
        api.headers.clear()
        await asyncio.sleep(settings["latency"])
        content = body["messages"][0]["content"]
        number = int((content if isinstance(content, str) else content[0]["text"]).partition(":")[0])
        if body.get("tools") and len(body["messages"]) == 1:
            return call("get_order", number=number)
        return f"{number} is on its way. " * (1 + number % 9)

    def settle(prompt, taken, usage):
        tokens["input_tokens"] += usage["input_tokens"] + usage["cache_creation_input_tokens"]
        tokens["output_tokens"] += usage["output_tokens"]
        real_settle(prompt, taken, usage)

    with FakeAPI(model, rate_limits=settings["limits"]) as api:
        real_settle, api._buckets.settle = api._buckets.settle, settle
        print(api.url, flush=True)
        sys.stdin.read()
    used = {"requests": seen["accepted"], **tokens}
    print(json.dumps({"used": used, "refused": len(api.refused), "seconds": seen["last"] - seen["first"]}))


@contextmanager
def server(limits=None, latency=0):
    """Its address, and a dict that holds its counts once the block has ended."""
    with start("bench.fleet", "serve", json.dumps({"limits": limits, "latency": latency})) as process:
        counts = {}
        yield process.stdout.readline().strip(), counts
        process.stdin.close()
        counts.update(json.loads(process.stdout.readline()))


async def toolturn_map(url, runs, concurrency):
    from toolturn import Agent

    agent = Agent(MODEL, system=SYSTEM, tools=[get_order], base_url=url, api_key=KEY)
    return sum([run.status == "done" async for run in agent.map(map(prompt, range(runs)), concurrency=concurrency)])


async def official_runner(url, runs, concurrency, **options):
    import anthropic

    tools = [anthropic.beta_async_tool(get_order)]

    async def one(number):
        messages = [{"role": "user", "content": prompt(number)}]
        try:  # FakeAPI holds no threads, and asking for one would count as a refusal.
            await client.beta.messages.tool_runner(
                model=MODEL, max_tokens=16_384, system=SYSTEM, tools=tools, messages=messages, thread=False
            ).until_done()
        except anthropic.APIError:
            return False
        return True

    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY, **options) as client:
        return sum(await bounded(one, concurrency)(range(runs)))


async def patient_runner(url, runs, concurrency):
    return await official_runner(url, runs, concurrency, max_retries=100)


CONTESTANTS = {"toolturn": toolturn_map, "tool_runner": official_runner, "tool_runner, 100 retries": patient_runner}


def rates(contestant, runs, concurrency, limits, latency):
    """`used` is of the tightest limit: its share of a full bucket and the refill from the first request to the last."""
    with server(limits, latency) as (url, counts):
        done = asyncio.run(CONTESTANTS[contestant](url, runs, concurrency))
    buckets = 1 + counts["seconds"] / limits["seconds"]
    return {
        "done": done,
        "used": max(amount / (limits[name] * buckets) for name, amount in counts["used"].items()),
        "refused": counts["refused"] / (counts["refused"] + counts["used"]["requests"]),
        "seconds": counts["seconds"],
    }


def memory(prompts, journal):
    """Peak resident megabytes after each tenth of the prompts."""
    from toolturn import Agent

    peaks = []
    with server() as (url, _), tempfile.TemporaryDirectory() as folder:
        agent = Agent(MODEL, base_url=url, api_key=KEY, journal=f"{folder}/runs.db" if journal else None)
        runs = agent.map_sync(map(prompt, range(prompts)), job="bench" if journal else None)
        for count, run in enumerate(runs, 1):
            assert run.output.startswith(f"{run.index} is on its way.")
            if count % (prompts // 10) == 0:
                peaks.append(round(peak_mb(), 1))
        if agent.journal:
            agent.journal.close()
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rates", "memory"])
    parser.add_argument("--runs", type=int, help="2,000 for rates, 100,000 for memory")
    parser.add_argument("--concurrency", type=int, default=500)
    parser.add_argument("--only", choices=CONTESTANTS)
    parser.add_argument("--journal", action="store_true", help="memory: run as a job in a SQLite journal")
    options = parser.parse_args()
    prepare()
    if options.what == "memory":
        prompts = options.runs or 100_000
        print(f"peak MB after each {prompts // 10:,} prompts:", *memory(prompts, options.journal))
        print(f"CPU ms a prompt: {time.process_time() * 1000 / prompts:.2f}")
        return
    runs = options.runs or 2000
    roomy = {"requests": 2000, "input_tokens": 600_000, "output_tokens": 60_000, "seconds": 5}
    print("| tightest limit, in 5 s | client | runs done | allowed rate used | requests refused | seconds |")
    print("| --- " * 6 + "|")
    for name, limit in {"requests": 500, "input_tokens": 150_000, "output_tokens": 12_000}.items():
        for contestant in [options.only] if options.only else CONTESTANTS:
            found = rates(contestant, runs, options.concurrency, roomy | {name: limit}, latency=0.1)
            figures = f"{found['done']:,} | {found['used']:.1%} | {found['refused']:.2%} | {found['seconds']:.1f}"
            print(f"| {limit:,} {name} | {contestant} | {figures} |", flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[2])) if sys.argv[1:2] == ["serve"] else main()
