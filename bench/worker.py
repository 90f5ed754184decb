"""One contestant on one workload, in a process of its own. No figure is printed unless the work was verified.

Run alone, it starts its own server and has no time cap, which suits a profiler:

    python -m bench.worker short toolturn --profile
    py-spy record -o short.svg -- python -m bench.worker short toolturn --repeat 50
"""

import argparse
import asyncio
import gc
import importlib
import inspect
import itertools
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext

from bench import inputs, processes
from bench.workloads import WORKLOADS


class Meter:
    """Times a block, and profiles it if there is a profiler. CPU time is that of all the process's threads."""

    def __init__(self, cap):
        self.cap, self.profiler = cap, nullcontext()

    @contextmanager
    def __call__(self, collect=True):
        if collect:
            gc.collect()
        signal.alarm(self.cap)
        cpu, wall = time.process_time(), time.perf_counter()
        with self.profiler:
            yield
        self.cpu, self.wall = time.process_time() - cpu, time.perf_counter() - wall
        signal.alarm(0)


def verify(what, found, expected):
    if found != expected:
        raise AssertionError(f"Wrong {what}: {str(found)[:300]}, not {str(expected)[:300]}")


@contextmanager
def entered(context, loop):
    """An async context, entered and left by one task, as the MCP clients require."""
    opened, leave = loop.get_loop().create_future(), asyncio.Event()

    async def hold():
        async with context as value:
            opened.set_result(value)
            await leave.wait()

    task = loop.get_loop().create_task(hold())
    loop.run(asyncio.wait([opened, task], return_when=asyncio.FIRST_COMPLETED))
    try:
        yield task.result() if task.done() else opened.result()
    finally:
        leave.set()
        loop.get_loop().run_until_complete(task)


def each(function, items, loop):
    """One after another, with a function that is async or not."""

    async def in_turn():
        return [await function(item) for item in items]

    return loop.run(in_turn()) if inspect.iscoroutinefunction(function) else list(map(function, items))


def runs(workload, module, variant, url, loop, stack, meter):
    if workload.mcp:
        from bench.stdio import Served

        tools = stack.enter_context(Served(workload))
    else:
        tools = inputs.Tools(workload)
    ask = stack.enter_context(entered(module.agent(workload, tools.functions, url, variant), loop))

    async def together(prompts):
        return await (ask(prompts) if workload.concurrency else asyncio.gather(*map(ask, prompts)))

    def measure(script):
        prompts, before = [inputs.prompt(script)] * script.runs, tools.calls
        with meter(collect=script.figure != "cold"):
            answers = loop.run(together(prompts)) if script.at_once or script.concurrency else each(ask, prompts, loop)
        verify("answers", answers, [script.text(script.turns)] * script.runs)
        verify("number of calls", tools.calls - before, script.runs * script.turns * script.calls)
        if script.figure == "memory":
            return processes.peak_mb()
        return (meter.wall if script.figure == "wall" else meter.cpu) * 1e3 / (script.runs * (script.turns + 1))

    return measure


def define(workload, module, url, meter):
    seeds, definitions = itertools.count(), module.definer(url)

    def measure(script):
        functions = inputs.distinct_functions(script.tools if script is workload else 50, next(seeds))
        with meter():
            made = definitions(functions)
        found = [(one["name"], set(one["input_schema"]["properties"]), bool(one["description"])) for one in made]
        verify("definitions", found, [(f.__name__, set(inspect.signature(f).parameters), True) for f in functions])
        return meter.cpu * 1e6 / len(functions)

    return measure


def calls(workload, module, variant, url, loop, meter):
    tools = inputs.Tools(workload)
    results, parse = loop.run(module.caller(workload, tools.functions, url, variant)), getattr(module, "parse", dict)

    def measure(script):
        contents, tools.calls = [script.tool_uses(turn) for turn in range(script.turns)], 0
        replies = [parse({"role": "assistant", "content": content, "stop_reason": "tool_use"}) for content in contents]
        with meter():
            found = each(results, replies, loop)
        verify("results", found, [[script.expected(call) for call in content] for content in contents])
        verify("number of calls", tools.calls, script.turns * script.calls)
        return meter.cpu * 1e6 / tools.calls

    return measure


@contextmanager
def ready(workload, contestant, url, meter):
    """A function that takes one measurement, set up and warm."""
    name, _, variant = contestant.partition("-")
    module = importlib.import_module(f"bench.contestants.{name}")
    with asyncio.Runner() as loop, ExitStack() as stack:
        if workload.figure == "define":
            measure = define(workload, module, url, meter)
        elif workload.figure == "calls":
            measure = calls(workload, module, variant, url, loop, meter)
        else:
            measure = runs(workload, module, variant, url, loop, stack, meter)
        if workload.figure not in ("cold", "memory"):
            measure(workload.warm_up())
        yield lambda: measure(workload)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contestant")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--profile", nargs="?", const="tottime", metavar="SORT", help="cProfile the measured part")
    parser.add_argument("--url", help="use this server, and measure once for each line of input")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    meter = Meter(workload.cap if options.url else 0)
    processes.prepare()
    with ExitStack() as stack:
        url = options.url or stack.enter_context(processes.server())
        measure = stack.enter_context(ready(workload, options.contestant, url, meter))
        if options.profile:
            import cProfile

            meter.profiler = cProfile.Profile()
        print("ready", flush=True)
        for _ in sys.stdin if options.url else range(options.repeat):
            print(measure(), flush=True)
    if options.profile:
        import pstats

        pstats.Stats(meter.profiler).sort_stats(options.profile).print_stats(45)


if __name__ == "__main__":
    main()
