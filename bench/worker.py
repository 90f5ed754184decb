"""One contestant on one workload, in a process of its own. No figure is printed unless the work was verified.

Run alone, it starts its own server, which suits a profiler:

    python -m bench.worker short toolturn --profile
    py-spy record -o short.svg -- python -m bench.worker short toolturn --repeat 50
"""

import argparse
import asyncio
import gc
import importlib
import inspect
import itertools
import resource
import signal
import sys
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager, nullcontext

from bench import inputs, processes
from bench.workloads import WORKLOADS

TIME_LIMIT = 120


class Meter:
    """Times a block, and profiles it if there is a profiler. CPU time is that of all the process's threads."""

    def __init__(self):
        self.profiler = nullcontext()

    @contextmanager
    def __call__(self, collect=True):
        if collect:
            gc.collect()
        signal.alarm(TIME_LIMIT)
        cpu, wall = time.process_time(), time.perf_counter()
        with self.profiler:
            yield
        self.cpu, self.wall = time.process_time() - cpu, time.perf_counter() - wall
        signal.alarm(0)


def verify(what, found, expected):
    if found != expected:
        raise AssertionError(f"Wrong {what}: {str(found)[:300]}, not {str(expected)[:300]}")


def runs(workload, contestant, url, loop, stack, meter):
    tools = inputs.Tools(workload)
    ask = loop.run(stack.enter_async_context(contestant(workload, tools.functions, url)))

    async def ask_all(prompts):
        return await asyncio.gather(*map(ask, prompts)) if workload.at_once else [await ask(p) for p in prompts]

    def measure(script):
        prompts, tools.calls = [inputs.prompt(script)] * script.runs, 0
        with meter(collect=script.figure != "cold"):
            answers = loop.run(ask_all(prompts)) if inspect.iscoroutinefunction(ask) else list(map(ask, prompts))
        verify("answers", answers, [script.text(script.turns)] * script.runs)
        verify("number of calls", tools.calls, script.runs * script.turns * script.calls)
        if script.figure == "memory":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return (meter.wall if script.figure == "wall" else meter.cpu) * 1e3 / (script.runs * (script.turns + 1))

    return measure


def define(workload, module, url, meter):
    seeds, definitions = itertools.count(), module.definer(url)

    def measure(script):
        functions = inputs.distinct_functions(script.tools if script is workload else 50, next(seeds))
        with meter():
            made = definitions(functions)
        found = [(each["name"], set(each["input_schema"]["properties"]), bool(each["description"])) for each in made]
        verify("definitions", found, [(f.__name__, set(inspect.signature(f).parameters), True) for f in functions])
        return meter.cpu * 1e6 / len(functions)

    return measure


def calls(workload, module, url, loop, meter):
    tools = inputs.Tools(workload)
    results = loop.run(module.caller(tools.functions, url))

    async def answer_all(replies):
        return [await results(reply) for reply in replies]

    def measure(script):
        turns, indexes, tools.calls = range(script.turns), range(script.calls), 0
        contents = [[script.tool_use(turn, index) for index in indexes] for turn in turns]
        replies = [{"role": "assistant", "content": content, "stop_reason": "tool_use"} for content in contents]
        with meter():
            found = loop.run(answer_all(replies))
        verify("results", found, [[script.expected(turn, index) for index in indexes] for turn in turns])
        verify("number of calls", tools.calls, script.turns * script.calls)
        return meter.cpu * 1e6 / tools.calls

    return measure


@contextmanager
def ready(workload, contestant, url, meter):
    """A function that takes one measurement, set up and warm."""
    name, _, variant = contestant.partition("-")
    module = importlib.import_module(f"bench.contestants.{name}")
    with asyncio.Runner() as loop:
        stack = AsyncExitStack()
        try:
            if workload.figure == "define":
                measure = define(workload, module, url, meter)
            elif workload.figure == "calls":
                measure = calls(workload, module, url, loop, meter)
            else:
                measure = runs(workload, lambda *a: module.agent(*a, variant), url, loop, stack, meter)
            if workload.figure not in ("cold", "memory"):
                measure(workload.warm_up())
            yield lambda: measure(workload)
        finally:
            loop.run(stack.aclose())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contestant")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--profile", nargs="?", const="tottime", metavar="SORT", help="cProfile the measured part")
    parser.add_argument("--url", help="use this server, and measure once for each line of input")
    options, meter = parser.parse_args(), Meter()
    processes.prepare()
    with ExitStack() as stack:
        url = options.url or stack.enter_context(processes.server())
        measure = stack.enter_context(ready(WORKLOADS[options.workload], options.contestant, url, meter))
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
