"""The blocking views at awkward moments: finalizers, the exit of the process, a second Ctrl-C."""

import subprocess
import sys

import pytest

WORDS = """
from toolturn import Agent
from toolturn.testing import FakeAPI, call, pause

def words(agent):
    with agent.stream_sync("Go") as stream:
        yield from stream
"""


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=8, check=True)
    return done.stdout + done.stderr


def test_a_half_read_sync_stream_does_not_hold_up_the_exit():
    program = """
api = FakeAPI([["Once", pause(60)]]).__enter__()
reader = words(Agent("claude-sonnet-5-6", base_url=api.url))
print(next(reader).type)
"""
    assert python(WORDS + program) == "text\n"


def test_a_sync_stream_that_is_collected_on_the_loops_thread_does_not_deadlock_it():
    program = """
import gc

async def collect() -> int:
    return gc.collect()

gc.disable()
with FakeAPI([["Once", pause(60)], call("collect"), "Done."]) as api:
    agent = Agent("claude-sonnet-5-6", tools=[collect], base_url=api.url)
    cycle = [words(agent)]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    print(agent.run_sync("Go").output)
"""
    assert python(WORDS + program) == "Done.\n"


@pytest.mark.parametrize("running", ["agent.run_sync('Go')", "with agent.stream_sync('Go') as stream: list(stream)"])
def test_a_second_ctrl_c_still_hands_over_the_run(running):
    program = f"""
import os, signal, time

def deploy() -> None:
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
with FakeAPI([call("deploy")]) as api:
    agent = Agent("claude-sonnet-5-6", tools=[deploy], base_url=api.url)
    try:
        {running}
    except KeyboardInterrupt as interrupt:
        run = getattr(interrupt, "run", None)
        print(run and (run.status, run.calls[0].status))
"""
    assert python(WORDS + program) == "('cancelled', 'unknown')\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_while_an_approver_waits_for_the_keyboard_exits_cleanly():
    program = """
import os, signal, threading
from toolturn import tool

def approver(call):
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    return input() == "y"

with FakeAPI([call("pay")]) as api:
    tools = [tool(lambda: None, name="pay", approval=True)]
    try:
        Agent("claude-sonnet-5-6", tools=tools, approver=approver, base_url=api.url).run_sync("Go")
    except KeyboardInterrupt:
        pass
"""
    with subprocess.Popen([sys.executable, "-c", WORDS + program], stdin=subprocess.PIPE) as process:
        assert process.wait(20) == 0
