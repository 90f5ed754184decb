"""Figures as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from bench.workloads import PEERS, TABLES, UNITS

SLOW = 5  # Seconds. A peer that takes longer is not measured again.


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def is_peer(name):
    return name.startswith(PEERS) and not name.endswith("-bare")


def cell(workload, name, row):
    figures = {key: value for key, value in row.items() if not isinstance(value, str)}
    if name not in figures:
        return row.get(name, "")
    text = number(figures[name])
    if not name.startswith("toolturn"):
        return text
    if workload.figure == "wall":
        return f"{text} (**floor {figures[name] / figures['floor'] - 1:+.1%}**)" if "floor" in figures else text
    peers = [value for key, value in figures.items() if is_peer(key)]
    return f"{text} (**{min(peers) / figures[name]:.2f}x**)" if peers else text


def table(workloads, results):
    names = list(dict.fromkeys(name for workload in workloads for name in results[workload.name]))
    names.sort(key=lambda name: not name.startswith("toolturn"))
    rows = [["workload", "figure", *names], ["---", "---", *["---:"] * len(names)]]
    for w in workloads:
        rows.append([f"{w.name}: {w.about}", UNITS[w.figure], *(cell(w, name, results[w.name]) for name in names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def setting():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peers = re.findall(r"(?m)^[\w-]+", Path(__file__).with_name("requirements.txt").read_text())
    packages = ["toolturn", *peers, "aiohttp", "msgspec", "pydantic"]
    versions = {name: found.version for name in packages for found in metadata.distributions(name=name)}
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}.\n{', '.join(f'{name} {version}' for name, version in versions.items())}."
    )


def markdown(results, repeat):
    key = (
        f"Medians of {repeat}, but one run for memory, for a peer that takes over {SLOW} s, and, in the rows that "
        "`--wide` adds, for a peer with over twice another's figure. "
        "Less is better. In brackets: the figure of the best peer that finished, over toolturn's. "
        '"Over N s" means that the whole workload was stopped after that much wall time.'
    )
    parts = [setting(), key]
    for title, workloads in TABLES.items():
        if measured := [workload for workload in workloads if results.get(workload.name)]:
            parts += [f"## {title}", table(measured, results)]
    return "\n\n".join(parts)
