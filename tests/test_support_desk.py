"""examples/support_desk.py, offline."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import sql

from toolturn.testing import FakeAPI, call, reply

EXAMPLE = str(Path(__file__).parents[1] / "examples/support_desk.py")
desk = runpy.run_path(EXAMPLE)["desk"]

LOOK, REFUND = call("get_order", order_id="A17"), call("refund", order_id="A17", cents=1200)
ANSWER = '{"message": "Sorry!", "refunded_cents": 1200}'


@pytest.fixture(autouse=True)
def folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_a_refund_waits_for_approval():
    with FakeAPI([LOOK, REFUND, ANSWER]) as api:
        run = await desk("Order A17 arrived broken", base_url=api.url)
        assert sql("shop.db", "SELECT cents FROM orders") == [(4200,)]
        run = await desk(run.id, run.pending[0].id, base_url=api.url)
    assert (run.output.refunded_cents, sql("shop.db", "SELECT cents FROM orders")) == (1200, [(3000,)])


async def test_the_cost_is_capped():
    with FakeAPI([reply(LOOK, usage={"input_tokens": 10, "output_tokens": 100_000})]) as api:
        run = await desk("Order A17 arrived broken", base_url=api.url)
    assert (run.status, run.reason) == ("limit", "cost")


def test_a_later_process_approves_the_refund():
    def command(*arguments):
        env = os.environ | {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy"}
        return subprocess.check_output([sys.executable, "-W", "error", EXAMPLE, *arguments], env=env, text=True)

    with FakeAPI([["Let me look.", LOOK], REFUND, ANSWER]) as api:
        streamed, waiting, *_ = command("Order A17 arrived broken").splitlines()
        answered = command(*waiting.split()[-2:])
    assert (streamed, api.requests[1]["messages"][-1]["content"][0]["content"]) == ("Let me look.", "4200 cents")
    assert "Outcome(message='Sorry!', refunded_cents=1200), $0.0" in answered
    assert sql("shop.db", "SELECT cents FROM orders") == [(3000,)]
