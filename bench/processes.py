"""Child processes: they talk in lines, and end when their input does."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent


def prepare():
    """No key, proxy or tracing service from the environment, and room for thousands of sockets. Children inherit it."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "OTEL_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or a cold start would include compiling.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard))


def start(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, cwd=ROOT)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def children_ms():
    """The CPU time of the children that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) * 1e3


def timed(*arguments, timeout=None):
    """Run Python to its end. Gives its CPU ms and its output."""
    before = children_ms()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{arguments} ended with code {done.returncode}:\n{done.stderr}")
    return children_ms() - before, done.stdout


@contextmanager
def server():
    with start("bench.server") as process:
        url = process.stdout.readline().strip()
        if not url:
            sys.exit("The server did not start.")
        yield url
