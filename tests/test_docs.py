"""Every `python` block of the manual runs, page by page, in a folder of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from toolturn.testing import FakeAPI, call

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = """
import ast, asyncio, linecache, sys, types

module = sys.modules["example"] = types.ModuleType("example")
with asyncio.Runner() as runner:
    for number, block in enumerate(sys.stdin.read().split("\\0"), 1):
        name = f"example {number}"
        linecache.cache[name] = len(block), None, block.splitlines(True), name
        if pending := eval(compile(block, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module)):
            runner.run(pending)
"""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    command = [sys.executable, "-X", "utf8", "-c", RUNNER]
    ran = subprocess.run(command, input="\0".join(examples(page)), cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_example_runs_as_written():
    example = re.search(r"^```py\n(.*?)^```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)[1]
    assert len(example.splitlines()) <= 10
    with FakeAPI([call("get_weather", location="San Francisco"), "Foggy."]) as api:
        env = os.environ | {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy"}
        ran = subprocess.run([sys.executable, "-c", example], env=env, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("Foggy.\n", "")
    assert api.requests[1]["messages"][-1]["content"][0]["content"] == "18 °C and foggy"
