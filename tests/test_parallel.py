"""Which calls overlap, and which start early. Barriers and orders prove it, never a stopwatch."""

import asyncio
import contextvars
import sys
import threading

import pytest

from toolturn import Context, Deny, Limits, tool
from toolturn.testing import FakeAPI, broken, call, pause, raw_call, reply


async def step(n: int, ctx: Context[list], seconds: float = 0.0) -> int:
    ctx.deps.append(f"+{n}")
    await asyncio.sleep(seconds)
    ctx.deps.append(f"-{n}")
    return n


TOOLS = [
    tool(step, name="write"),
    tool(step, name="idempotent", idempotent=True),
    tool(step, name="alone", exclusive=True),
    tool(step, name="read", read_only=True),
    tool(step, name="guarded", read_only=True, approval=True),
]


@pytest.mark.parametrize("count", [8, 32])
async def test_blocking_tools_all_run_at_once(make_agent, count):
    barrier = threading.Barrier(count, timeout=10)

    def meet(n: int) -> int:
        barrier.wait()
        return n

    with FakeAPI([[call("meet", n=n) for n in range(count)], "Done."]) as api:
        run = await make_agent(api, tools=[meet]).run("Go")
    assert [c.content for c in run.calls] == [str(n) for n in range(count)]


async def test_results_go_back_in_one_message_in_call_order(make_agent):
    ended = [asyncio.Event() for _ in range(4)]

    async def after_the_next(n: int) -> int:
        if n < 3:
            await ended[n + 1].wait()
        ended[n].set()
        return n

    with FakeAPI([[call("after_the_next", n=n) for n in range(4)], "Done."]) as api:
        await make_agent(api, tools=[after_the_next], limits=Limits(tool_seconds=10)).run("Go")
    _, asked, answered = api.requests[1]["messages"]
    assert answered["content"] == [
        {"type": "tool_result", "tool_use_id": block["id"], "content": str(n)}
        for n, block in enumerate(asked["content"])
    ]


@pytest.mark.parametrize(
    ("names", "settings", "order"),
    [
        ("write write", {}, "+0 +1 -0 -1"),
        ("alone alone alone", {}, "+0 -0 +1 -1 +2 -2"),
        ("write write alone write write", {}, "+0 +1 -0 -1 +2 -2 +3 +4 -3 -4"),
        ("read alone read", {}, "+0 -0 +1 -1 +2 -2"),
        ("write write write", {"limits": Limits(parallel=1)}, "+0 -0 +1 -1 +2 -2"),
        ("read write read", {"limits": Limits(parallel=1)}, "+0 -0 +1 -1 +2 -2"),
        ("alone missing alone", {}, "+0 -0 +2 -2"),
    ],
)
async def test_the_order_of_calls(make_agent, names, settings, order):
    with FakeAPI([[call(name, n=n, seconds=0.005) for n, name in enumerate(names.split())], "Done."]) as api:
        await make_agent(api, tools=TOOLS, **settings).run("Go", deps=(log := []))
    assert log == order.split()


@pytest.mark.parametrize("view", ["run", "run_sync", "stream_sync"])
async def test_tools_see_the_callers_contextvars_and_not_each_others(make_agent, view):
    user = contextvars.ContextVar("user", default="nobody")

    def blocking() -> str:
        return user.set("changed").old_value

    async def waiting() -> str:
        return blocking()

    with FakeAPI([[call("blocking"), call("waiting")]] * 2 + ["Done."]) as api:
        agent = make_agent(api, tools=[blocking, waiting])
        user.set("ada")
        if view == "stream_sync":
            with agent.stream_sync("Go") as stream:
                run = list(stream)[-1].run
        else:
            run = await agent.run("Go") if view == "run" else agent.run_sync("Go")
    assert [c.content for c in run.calls] + [user.get()] == ["ada"] * 5


async def test_a_tool_may_run_an_agent_synchronously(make_agent):
    def blocking() -> str:
        return agent.run_sync("inner").output

    async def waiting() -> str:
        return blocking()

    with FakeAPI([[call("blocking"), call("waiting")], "Inner.", "Inner.", "Done."]) as api:
        agent = make_agent(api, tools=[blocking, waiting])
        assert [c.content for c in agent.run_sync("Go").calls] == ["Inner."] * 2


def calls(names):
    return [call(name, n=n) for n, name in enumerate(names.split())]


@pytest.mark.parametrize(
    ("blocks", "settings", "early"),
    [
        ([*calls("read read"), "Text"], {}, "+0 +1"),
        (calls("read read"), {}, "+0"),  # The last one may have been cut.
        ([*calls("read write read"), "Text"], {}, "+0"),
        ([*calls("write read"), "Text"], {}, ""),
        ([*calls("idempotent alone"), "Text"], {}, ""),
        ([*calls("missing read"), "Text"], {}, ""),
        ([*calls("guarded"), "Text"], {"approver": lambda call: True}, ""),
        ([call("read", n="x"), "Text"], {}, ""),
        ([raw_call("read", '{"n": 1'), "Text"], {}, ""),
        ([*calls("read"), "Text"], {"before_call": lambda call: Deny("No.")}, ""),
        ([*calls("read"), "Text"], {"tool_choice": "none"}, ""),
        ([*calls("read"), "Text"], {"tool_choice": TOOLS[0]}, ""),
        ([*calls("read read"), "Text"], {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "+0"),
    ],
)
async def test_what_starts_before_the_reply_is_whole(make_agent, blocks, settings, early):
    with FakeAPI([reply(*blocks, pause(0.1), stop_reason="refusal")]) as api:
        run = await make_agent(api, tools=TOOLS, **settings).run("Go", deps=(log := []))
    assert [entry for entry in log if "+" in entry] == early.split()
    assert (run.status, run.calls) == ("refused", []) and "tool_use" not in str(run.messages)


@pytest.mark.both_transports
async def test_an_early_call_runs_once_and_keeps_its_place(make_agent):
    with FakeAPI([[call("read", n=0), pause(0.1), call("write", n=1)], "Done."]) as api:
        run = await make_agent(api, tools=TOOLS).run("Go", deps=(log := []))
    assert (log, [c.content for c in run.calls]) == (["+0", "-0", "+1", "-1"], ["0", "1"])


@pytest.mark.parametrize("seconds", [0, 60])
async def test_the_result_of_an_early_call_goes_with_its_void_reply(make_agent, quick_retries, seconds):
    void = broken(raw_call("read", f'{{"n": 0, "seconds": {seconds}}}', id="same"), "Text", pause(0.1))
    with FakeAPI([void, raw_call("read", '{"n": 1}', id="same"), "Done."]) as api:
        run = await make_agent(api, tools=TOOLS).run("Go", deps=(log := []))
    assert "+0" in log and [c.content for c in run.calls] == ["1"]
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_an_exclusive_call_waits_for_the_thread_of_a_void_one(make_agent, quick_retries):
    log, release = [], threading.Event()

    @tool(read_only=True, exclusive=True)
    def use(n: int) -> None:
        log.append(f"+{n}")
        if n == 0:
            release.wait(0.4)
        log.append(f"-{n}")
        release.set()

    with FakeAPI([broken(call("use", n=0), "Text", pause(0.1)), call("use", n=1), "Done."]) as api:
        await make_agent(api, tools=[use]).run("Go")
    assert log == ["+0", "-0", "+1", "-1"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in 3.12")
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_loop_with_eager_tasks_runs_each_call_once(make_agent, read_only):
    paid = []

    @tool(read_only=read_only)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    with FakeAPI([[call("pay", cents=1), call("pay", cents=2)], "Done."]) as api:
        run = await asyncio.wait_for(make_agent(api, tools=[pay]).run("Go"), 3)
    assert (run.status, paid, [each.status for each in run.calls]) == ("done", [1, 2], ["ok", "ok"])


@pytest.mark.parametrize("how", ["resume", "history"])
async def test_a_stuck_exclusive_call_still_excludes_once_the_run_is_continued(make_agent, how):
    release, entered = threading.Event(), []

    @tool(exclusive=True, timeout=0.05)
    def migrate(step: int) -> None:
        entered.append(step)
        release.wait(5)

    with FakeAPI([call("migrate", step=1), call("migrate", step=2), "Stuck."]) as api:
        agent = make_agent(api, tools=[migrate], limits=Limits(turns=1))
        first = await agent.run("Go")
        if how == "resume":
            await agent.resume(first, limits=Limits())
        else:
            await make_agent(api, tools=[migrate]).run("Go on", history=first)
    release.set()
    assert entered == [1]
