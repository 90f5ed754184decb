"""Child processes: they talk in lines, and end when their input does."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


def prepare():
    """No key, proxy or tracing service from the environment, and room for a thousand sockets. Children inherit it."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "OTEL_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or a cold start would include compiling.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard))


def start(module, *arguments):
    command, root = [sys.executable, "-m", module, *arguments], Path(__file__).parent.parent
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, cwd=root)


@contextmanager
def server():
    with start("bench.server") as process:
        url = process.stdout.readline().strip()
        if not url:
            sys.exit("The server did not start.")
        yield url
