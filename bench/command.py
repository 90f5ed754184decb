"""`toolturn run` and `toolturn map` as a user types them, with a new journal each time."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.processes import timed
from bench.worker import verify
from bench.workloads import MODEL

TARGET = """
import atexit
from pathlib import Path
from bench.inputs import Tools
from bench.workloads import WORKLOADS

made = Tools(WORKLOADS[{name!r}])
tools = made.functions
atexit.register(lambda: Path(__file__).with_name("calls").write_text(str(made.calls)))
"""


def measure(workload, url):
    """CPU ms of the whole process."""
    with TemporaryDirectory() as folder:
        target, prompts, output = (Path(folder, name) for name in ("shop.py", "prompts.txt", "answers.jsonl"))
        target.write_text(TARGET.format(name=workload.name))
        prompts.write_text(f"{workload.name}\n" * workload.runs)
        words = ["run", target, workload.name]
        if workload.concurrency:
            words = ["map", target, prompts, "-o", output, "--concurrency", str(workload.concurrency)]
        options = ["--model", MODEL, "--base-url", url, "--journal", Path(folder, "runs.db")]
        cpu, printed = timed("-m", "toolturn", *words, *options, timeout=workload.cap)
        answers = [printed.strip()]
        if workload.concurrency:
            answers = [json.loads(line)["output"] for line in output.read_text().splitlines()]
        verify("answers", answers, [workload.text(workload.turns)] * workload.runs)
        calls = int(Path(folder, "calls").read_text())
        verify("number of calls", calls, workload.runs * workload.turns * workload.calls)
    return cpu
