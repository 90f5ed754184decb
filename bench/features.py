"""Features that no peer has, at their usual size and ten times it: `python -m bench.features`.

The search rows need TOOLTURN_CORPUS, and the hybrid one the `semantic` extra.
"""

import contextlib
import gc
import gzip
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from bench.processes import prepare, timed
from bench.workloads import KEY, MODEL, prose
from toolturn import Agent, Approve, DefinitionError, Journal, Limits, Tool, check_history
from toolturn.search import ToolIndex
from toolturn.testing import FakeAPI, call
from toolturn.wire.request import Request
from toolturn.wire.stream import Reply


def cpu_ms(work, repeat=3):
    samples = []
    for _ in range(repeat):
        start = time.process_time()
        work()
        samples.append(time.process_time() - start)
    return median(samples) * 1000


def row(what, figure):
    print(f"| {what} | {figure} |", flush=True)


def returning(value):
    return Tool.from_definition({"name": "fetch", "input_schema": {"type": "object"}}, lambda input: value)


class Scripted:
    """Stands in for the transport, so that a long run is quick to write. Only reading it back is timed."""

    def __init__(self, turns):
        self.left = turns

    async def send(self, request: Request, reply: Reply, *limits):
        self.left -= 1
        use = {"type": "tool_use", "id": f"toolu_{self.left}", "name": "fetch" if self.left else "confirm", "input": {}}
        content, stop = ([use], "tool_use") if self.left >= 0 else ([{"type": "text", "text": "Done."}], "end_turn")
        reply.feed(json.dumps({"type": "message", "content": content, "stop_reason": stop}).encode())
        reply.close()


def journals(folder):
    tools = [returning(prose(200)), returning("Confirmed.").with_options(name="confirm", approval=True)]
    for turns in (500, 5000):
        journal = Journal(path := folder / f"{turns}.db")
        agent = Agent(MODEL, tools=tools, limits=Limits(turns=turns + 1), journal=journal, base_url="http://127.0.0.1")
        object.__setattr__(agent._plan, "transport", Scripted(turns))
        run = agent.run_sync("Go")
        gc.collect()
        start = time.process_time()
        run = agent.resume_sync(run.id, decisions={run.pending[0].id: Approve()})
        resuming = (time.process_time() - start) * 1000
        assert run.output == "Done."
        journal.close()
        row(f"A journal of {turns:,} turns: size; resuming", f"{path.stat().st_size / 1e6:.1f} MB; {resuming:.0f} ms")
        row(f"`check_history` on {turns:,} turns", f"{cpu_ms(lambda run=run: check_history(run.messages)):.0f} ms")
        page = ["-m", "toolturn", "view", run.id, "--journal", path, "-o", folder / "run.html"]
        row(f"`toolturn view` on {turns:,} turns", f"{child_ms(*page):,.0f} ms")
    row("`toolturn --help`", f"{child_ms('-m', 'toolturn', '--help'):.0f} ms")
    row("`toolturn runs`", f"{child_ms('-m', 'toolturn', 'runs', '--journal', path):.0f} ms")
    row('`python -c "import anthropic"`', f"{child_ms('-c', 'import anthropic'):,.0f} ms")


def child_ms(*arguments):
    return median(timed(*arguments)[0] for _ in range(3))


def corpus(name):
    with gzip.open(Path(os.environ["TOOLTURN_CORPUS"], f"{name}.jsonl.gz"), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def tools_of(definitions, suffix=""):
    """The first of each name, leaving out the few whose schema has no meaning."""
    tools = {}
    for each in definitions:
        definition = {"name": each["name"] + suffix, "description": each["description"]}
        with contextlib.suppress(DefinitionError):
            if each["name"] not in tools:
                tools[each["name"]] = Tool.from_definition(
                    definition | {"input_schema": each["input_schema"]}, lambda input: ""
                )
    return list(tools.values())


def search():
    questions = [each for each in corpus("tool-selection") if each["category"].startswith("live_")]
    pooled = tools_of(definition for each in questions for definition in each["tools"])
    for kind, semantic in (("lexical", False), ("hybrid", True)):
        with contextlib.suppress(DefinitionError):
            index = ToolIndex(pooled, semantic=semantic)
            hits = [{hit.source_name for hit in index.search(each["query"])} for each in questions]
            wanted = [set(each["expected_tools"]) for each in questions]
            recall = mean(len(names & found) / len(names) for names, found in zip(wanted, hits, strict=True))
            row(f"Recall@5, {kind}: {len(questions)} questions, {len(pooled)} tools", f"{recall:.3f}")
    everything = corpus("tools")
    index = ToolIndex([each for copy in range(8) for each in tools_of(everything, f"_{copy}")][:10_000])
    building = cpu_ms(lambda: index.search("first"), 1)
    times = [cpu_ms(lambda each=each: index.search(each["query"]), 1) for each in questions]
    row("Indexing 10,000 tools", f"{building:,.0f} ms")
    row("A lexical search of them: median; slowest", f"{median(times):.1f} ms; {max(times):.1f} ms")
    savings(random.Random(0).sample(tools_of(each for each in everything if each["kind"] == "mcp"), 500))


def savings(tools):
    """Computed, not billed: the fake counts about 4 bytes a token and applies the API's cache rules."""
    queries = ["create a pull request", "read a file", "search the web", "run a SQL query", "take a screenshot"]
    for searching, cache in ((False, False), (False, True), ("lexical", False), ("lexical", True)):
        steps = [call("search_tools", query=query) if searching else call("fetch") for query in queries]
        with FakeAPI([*steps, "Done."]) as api:
            settings = {"search": searching, "cache": cache, "base_url": api.url, "api_key": KEY}
            run = Agent(MODEL, tools=[*tools, returning("Found.")], **settings).run_sync("Go")
        read = run.usage.total_tokens - run.usage.output_tokens
        what = f"500 tools, 6 turns, search {'on' if searching else 'off'}, cache {'on' if cache else 'off'} (computed)"
        row(what, f"{read:,} input tokens; ${run.cost:.3f}")


if __name__ == "__main__":
    prepare()
    print("| What | Figure |\n| --- | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        journals(Path(scratch))
    if os.environ.get("TOOLTURN_CORPUS"):
        search()
