"""Measure toolturn, its peers and the floor side by side, and print Markdown tables. Progress goes to stderr.

    python -m bench                      the usual workloads
    python -m bench --wide               also other shapes, big results, whole processes and ten times the size
    python -m bench short long --only toolturn,floor --repeat 1
    python -m bench.worker --help        one contestant under a profiler

The peers are in bench/requirements.txt.
"""

import argparse
import signal
import statistics
import sys
import time
import traceback
from contextlib import ExitStack

from bench import command, processes, report
from bench.workloads import EVERYONE, INTERFACES, WORKLOADS

CONTESTANTS = list(dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.contestants))
WIDE = [workload.name for workload in WORKLOADS.values() if workload.wide]


class Failed(Exception):
    """A worker ended without a figure. Unless it was too slow, it has written its traceback."""


def start(workload, names, url, stack):
    """A worker for each name. They warm up side by side, and none measures before all are ready or have failed."""
    workers = [
        stack.enter_context(processes.start("bench.worker", workload.name, name, "--url", url)) for name in names
    ]
    return {name: worker if worker.stdout.readline() else None for name, worker in zip(names, workers, strict=True)}


def ask(worker, workload):
    if worker:
        worker.stdin.write("\n")
        if line := worker.stdout.readline():
            return float(line)
    raise Failed(f"over {workload.cap} s" if worker and worker.wait() == -signal.SIGALRM else "failed")


def cold(workload, name, url):
    """CPU ms of a whole process, from the interpreter's start to its exit."""
    if name == "toolturn-cli":
        try:
            return command.measure(workload, url)
        except Exception:
            traceback.print_exc()
            raise Failed("failed") from None
    before = processes.children_ms()
    with ExitStack() as stack:
        ask(start(workload, [name], url, stack)[name], workload)
    return processes.children_ms() - before


def behind(name, samples):
    """Whether a peer is so far behind another that measuring it again could not change which is best."""
    return any(found and 2 * found[0] < samples[name][0] for other, found in samples.items() if report.is_peer(other))


def measure(workload, contestants, repeat, url):
    """Each contestant's median, or why there is none. Contestants take turns, so that a slow spell falls on all."""
    samples, failures, slow, whole = {name: [] for name in contestants}, {}, set(), workload.figure == "cold"
    with ExitStack() as stack:
        workers = {} if whole else start(workload, contestants, url, stack)
        for _ in range(1 if workload.figure == "memory" else repeat):  # A process has only one peak.
            for name in [name for name in contestants if name not in failures and name not in slow]:
                try:
                    if whole and not samples[name]:
                        cold(WORKLOADS["cold"], name, url)  # Fills the bytecode and file caches.
                    began = time.monotonic()
                    samples[name].append(cold(workload, name, url) if whole else ask(workers[name], workload))
                    seconds = time.monotonic() - began
                    if report.is_peer(name) and (seconds > report.SLOW or (workload.wide and behind(name, samples))):
                        slow.add(name)
                except Failed as failure:
                    failures[name] = str(failure)
    for name, figures in samples.items():
        print(f"{workload.name}, {name}:", *map(report.number, figures), failures.get(name, ""), file=sys.stderr)
    return {name: failures.get(name) or statistics.median(samples[name]) for name in contestants}


def entrants(workload, only, wide):
    """A workload's own contestants, or those asked for. Any interface can play a workload that is open to everyone."""
    if workload.figure == "memory" and not (wide or only):
        return ("toolturn", "anthropic", "floor")  # The other peers add a minute.
    guests = INTERFACES if workload.contestants == EVERYONE else ()
    return [name for name in only if name in workload.contestants + guests] if only else workload.contestants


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
        results = {w.name: measure(w, entrants(w, options.only, options.wide), options.repeat, url) for w in workloads}
    print(f"Took {time.monotonic() - began:.0f} s.\n", file=sys.stderr)
    print(report.markdown(results, options.repeat))
    # A peer that is too slow is a result; anything else without a figure is a fault.
    faults = [(name, why) for row in results.values() for name, why in row.items() if isinstance(why, str)]
    return any(why == "failed" or not report.is_peer(name) for name, why in faults)


if __name__ == "__main__":
    sys.exit(main())
