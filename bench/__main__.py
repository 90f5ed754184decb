"""Measure toolturn, its peers and the floor side by side, and print Markdown tables. Progress goes to stderr.

    python -m bench                      every workload but the other shapes
    python -m bench --wide               those too
    python -m bench short long --only toolturn,floor --repeat 1
    python -m bench.worker --help        one contestant under a profiler

The peers are in bench/requirements.txt.
"""

import argparse
import resource
import signal
import statistics
import sys
import time
from contextlib import ExitStack

from bench import processes, report
from bench.workloads import PEERS, WIDE, WORKLOADS

CONTESTANTS = list(dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.contestants))


class Failed(Exception):
    """A worker ended without a figure. It has written its traceback."""


def read(worker):
    if line := worker.stdout.readline():
        return line
    raise Failed("timed out" if worker.wait() == -signal.SIGALRM else "failed")


def ask(worker):
    worker.stdin.write("\n")
    return float(read(worker))


def cold(start):
    """CPU ms of a whole process, from the interpreter's start to its exit."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with start() as worker:
        read(worker)
        ask(worker)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3


def measure(workload, contestants, repeat, url):
    """Each contestant's median, or why there is none. Contestants take turns, so that a slow spell falls on all."""
    samples, failures = {name: [] for name in contestants}, {}
    with ExitStack() as stack:

        def sampler(name):
            def start():
                return processes.start("bench.worker", workload.name, name, "--url", url)

            if workload.figure == "cold":
                cold(start)  # Fills the bytecode and file caches.
                return lambda: cold(start)
            worker = stack.enter_context(start())
            read(worker)
            return lambda: ask(worker)

        samplers = {}
        for _ in range(1 if workload.figure == "memory" else repeat):  # A process has only one peak.
            for name in [name for name in contestants if name not in failures]:
                try:
                    samplers[name] = samplers.get(name) or sampler(name)
                    samples[name].append(samplers[name]())
                except Failed as failure:
                    failures[name] = str(failure)
    for name, figures in samples.items():
        print(f"{workload.name}, {name}:", *map(report.number, figures), failures.get(name, ""), file=sys.stderr)
    return {name: failures.get(name) or statistics.median(samples[name]) for name in contestants}


def entrants(workload, only):
    """A workload's own contestants, or those asked for. Any of them can play a workload that is made of runs."""
    if only and workload.figure not in ("define", "calls"):
        return only
    return [name for name in workload.contestants if not only or name in only]


def main():
    parser = argparse.ArgumentParser("python -m bench", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="\n".join(f"{w.name}: {w.about}" for w in WORKLOADS.values()))
    parser.add_argument("--wide", action="store_true", help=f"add {', '.join(WIDE)}")
    parser.add_argument("--only", type=lambda text: text.split(","), default=[], help=",".join(CONTESTANTS))
    parser.add_argument("--repeat", type=int, default=3, help="measurements to take the median of (default: 3)")
    options = parser.parse_args()
    if unknown := (set(options.workloads) - set(WORKLOADS)) | (set(options.only) - set(CONTESTANTS)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; --help lists the workloads and contestants")
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    names = options.workloads or [name for name in WORKLOADS if name not in WIDE]
    workloads = [WORKLOADS[name] for name in dict.fromkeys(names + WIDE * options.wide)]

    processes.prepare()
    began = time.monotonic()
    with processes.server() as url:
        results = {w.name: measure(w, entrants(w, options.only), options.repeat, url) for w in workloads}
    print(f"Took {time.monotonic() - began:.0f} s.\n", file=sys.stderr)
    print(report.markdown(results, options.repeat))
    # A peer that is too slow is a result; anything else without a figure is a fault.
    faults = [(name, why) for row in results.values() for name, why in row.items() if isinstance(why, str)]
    return any(why == "failed" or not name.startswith(PEERS) for name, why in faults)


if __name__ == "__main__":
    sys.exit(main())
