"""Random conversations, each checked against what its model really sent and what its tools really did.

TOOLTURN_SEQUENCES sets how many there are and TOOLTURN_FIRST_SEED where they start. A seed fixes the choices of the
model and the user; the timing is the machine's.
"""

import asyncio
import contextlib
import copy
import gc
import itertools
import json
import logging
import os
import random
import time
from collections import Counter

import pytest

from toolturn import Agent, Answer, APIError, Approve, Context, Deny, Limits, ToolError, UsageError, check_history, tool
from toolturn.testing import FakeAPI, broken, error, pause, raw, raw_call, reply, thinking
from toolturn.wire.stream import Reply

SEQUENCES = int(os.environ.get("TOOLTURN_SEQUENCES", 300))
FIRST = int(os.environ.get("TOOLTURN_FIRST_SEED", 0))
BATCH, AT_ONCE = 500, 16

FALLBACK = {"type": "fallback", "from": {"model": "claude-sonnet-5-6"}, "to": {"model": "claude-opus-4-8"}}
ODD_STOPS = "end_turn max_tokens refusal schema_enforcement_failed model_context_window_exceeded server_timeout novelty"
OUTCOMES = ["ok"] * 4 + ["slow", "slow", "empty", "told", "crash", "hang"]
REPEATABLE = ("read", "put")


@pytest.fixture(autouse=True)
def quiet(quick_retries, monkeypatch):
    monkeypatch.setattr(logging.getLogger("toolturn"), "disabled", True)


def finish(outcome):
    if outcome in ("told", "crash"):
        raise ToolError("No.") if outcome == "told" else RuntimeError()
    return "" if outcome == "empty" else outcome


async def act(n: int, outcome: str, ctx: Context) -> str:
    ctx.deps.ran.append((ctx.tool_name, n, ctx.call_id))
    ctx.progress(n)
    if outcome in ("slow", "hang"):
        await asyncio.sleep(0.003 if outcome == "slow" else 3600)
    return finish(outcome)


def act_in_thread(n: int, outcome: str, ctx: Context) -> str:
    ctx.deps.ran.append((ctx.tool_name, n, ctx.call_id))
    while outcome == "hang" and not ctx.cancelled:
        time.sleep(0.01)
    return finish(outcome)


TOOLS = [
    tool(name="read", read_only=True)(act),
    tool(name="put", idempotent=True)(act),
    tool(name="write")(act),
    tool(name="alone", exclusive=True)(act),
    tool(name="gated", approval=True)(act),
    tool(name="thread")(act_in_thread),
    {"type": "web_search_20250305", "name": "web_search"},
]


def blocks_in(messages, role):
    contents = (message["content"] for message in messages if message["role"] == role)
    return [block for content in contents if isinstance(content, list) for block in content]


class Model:
    """Makes up replies, and notes which of their calls may run."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(f"model {seed}"), itertools.count()
        self.left = self.random.randint(1, 8)
        self.sound, self.hung, self.requests, self.searched = set(), [], [], False

    def answer(self, body):
        self.requests.append(body["messages"])
        pick, roll = self.random.choice, self.random.random()
        past = blocks_in(body["messages"], "assistant")
        answered = {block.get("tool_use_id") for block in past}
        searches = [block["id"] for block in past if block["type"] == "server_tool_use" and block["id"] not in answered]
        blocks = [{"type": "web_search_tool_result", "tool_use_id": id, "content": []} for id in searches]
        self.left -= 1
        if self.left < 0:
            return [*blocks, "Done."]
        if roll < 0.08:
            return pick([error(529), error(429), error(400), raw("<html>", 502), broken(how="drop")])
        calls, hung = [], list(self.hung)
        for _ in range(self.random.randint(0, 5)):
            blocks.append(self.block(calls, hung))
            if blocks[-1] is FALLBACK:
                calls.clear()
        if any(getattr(block, "id", None) for block in blocks):  # A server that makes bad ids signs no thinking.
            blocks = [block for block in blocks if not (isinstance(block, dict) and "thinking" in block)]
        if roll < 0.25:
            return broken(*blocks, how=pick(["error", "drop", "eof", "malformed", "html"] * 2 + ["stall"]))
        if roll < 0.33:
            self.searched = True
            blocks.append({"type": "server_tool_use", "name": "web_search", "input": {"query": "x"}})
        stop = "pause_turn" if roll < 0.29 else "tool_use" if calls or roll > 0.95 else "end_turn"
        if self.random.random() < 0.2:
            stop = pick(ODD_STOPS.split())
        if stop == "tool_use":
            self.sound.update(calls)
        return reply(*blocks, stop_reason=stop)

    def block(self, calls, hung):
        pick, roll, n = self.random.choice, self.random.random(), next(self.numbers)
        if roll < 0.35:
            return pick([f"Text {n}.", f"Text {n}.", "", thinking(f"Hm {n}"), pause(0.002), pause(0.002), FALLBACK])
        name, outcome = pick(["read", "read", "put", "write", "write", "alone", "gated", "thread"]), pick(OUTCOMES)
        if roll < 0.45 and hung:
            name, n, outcome = "write", hung.pop(), "hang"
        elif (name, outcome) == ("write", "hang"):
            self.hung.append(n)
        text, id = json.dumps({"n": n, "outcome": outcome}), pick([None] * 8 + ["same", "a:b"])
        if roll > 0.9:
            return pick([raw_call(name, text[:-1], id), raw_call(name, "", id), raw_call("missing", text, id)])
        calls.append(n)
        return raw_call(name, text, id)


class User:
    """Runs one conversation to its end: talks, cancels, decides and continues at random."""

    def __init__(self, seed, model, agents, seen):
        self.random, self.seed, self.model, self.seen = random.Random(f"user {seed}"), seed, model, seen
        self.agent, self.streams = self.random.choice(agents), self.random.random() < 0.7
        self.ran, self.said, self.approved, self.calls, self.screen = [], [], set(), [], ""

    async def converse(self):
        run = await self.leg(prompt=str(self.seed))
        for _ in range(60):
            self.seen[run.status] += 1
            if run.status == "done" and self.model.left < 0:
                self.calls += run.calls
                return self.check(run.messages)
            if run.status == "waiting":
                run = await self.leg(resume=run, decisions=self.decide(run.pending))
            elif run.status in ("done", "refused") or run.reason == "turns" or self.random.random() < 0.5:
                self.calls += run.calls
                self.model.hung.clear()  # Only the run that lost a call refuses to repeat it.
                run = await self.leg(prompt="Go on.", history=run)
            else:
                run = await self.leg(resume=run)
        raise AssertionError(f"it never ends: {run}")

    def decide(self, pending):
        chosen = self.random.sample(pending, self.random.randint(1, len(pending)))
        decisions = {call.id: self.random.choice([Approve(), Approve(), Deny(), Answer("given")]) for call in chosen}
        self.approved.update(call.input["n"] for call in chosen if decisions[call.id] == Approve())
        return decisions

    async def leg(self, **arguments):
        delay = self.random.random() ** 2 * 0.05 if self.random.random() < 0.25 else None
        try:
            return await (self.streamed if self.streams else self.plain)(delay, deps=self, **arguments)
        except APIError as failure:
            assert "messages" not in str(failure), failure
            return failure.run

    async def plain(self, delay, resume=None, **arguments):
        try:
            async with asyncio.timeout(delay):
                return await (self.agent.resume(resume, **arguments) if resume else self.agent.run(**arguments))
        except TimeoutError as timeout:
            return timeout.__cause__.run

    async def streamed(self, delay, **arguments):
        async with self.agent.stream(**arguments) as stream:
            timer = asyncio.get_running_loop().call_later(3600 if delay is None else delay, stream.cancel)
            try:
                async for event in stream:
                    self.hear(event, stream)
            finally:
                timer.cancel()
        return stream.run

    def hear(self, event, stream):
        if event.type == "text":
            self.screen += event.text
        elif event.type == "retract":
            self.screen = self.screen.removesuffix(event.text)
        roll = self.random.random()
        if roll < 0.01:
            stream.cancel()
        elif roll < 0.03:
            with contextlib.suppress(UsageError):
                stream.say(words := f"Said {len(self.said)}.")
                self.said.append(words)

    def check(self, messages):
        assert check_history(messages) == []
        if not self.model.searched:  # Closing a server call that was left open changes the history.
            assert all(sent == messages[: len(sent)] for sent in self.model.requests), "the history was rewritten"
        assert [b["text"] for b in blocks_in(messages, "user") if b.get("text", "")[:4] == "Said"] == self.said
        if self.streams:
            assert self.screen == "".join(block.get("text", "") for block in blocks_in(messages, "assistant"))
        effects = [(name, n, id) for name, n, id in self.ran if name != "read"]
        once = [n for name, n, _ in effects if name not in REPEATABLE]
        assert len(once) == len(set(once)), "an effect happened twice"
        assert {n for _, n, _ in effects} <= self.model.sound, "a call from a void reply ran"
        assert {n for name, n, _ in effects if name == "gated"} <= self.approved, "a call ran unapproved"
        results = {(call.name, call.input.get("n"), call.id): call for call in self.calls}
        assert all(results[key].status in ("ok", "error", "unknown") for key in effects), "an effect is denied"
        for key, call in results.items():
            assert call.finished
            assert call.status != "ok" or call.content == "given" or key in self.ran, "a result is made up"
            self.seen[f"call {call.status}"] += 1


def open_files():
    return len(os.listdir("/dev/fd"))


async def batch(seeds, seen, through_sdk):
    models, failures, left = {}, [], iter(seeds)

    async def work(agents):
        for seed in left:
            models[str(seed)] = model = Model(seed)
            try:
                async with asyncio.timeout(30):
                    await User(seed, model, agents, seen).converse()
            except Exception as failure:
                failure.add_note(f"Seed {seed}. The last request: {model.requests[-1:]}")
                failures.append(failure)

    asyncio.get_running_loop().set_exception_handler(lambda _, context: failures.append(AssertionError(context)))
    async with contextlib.AsyncExitStack() as stack:
        api = stack.enter_context(FakeAPI(lambda body: models[body["messages"][0]["content"]].answer(body)))
        route = {"base_url": api.url, "api_key": "dummy"}
        if through_sdk:
            import anthropic

            route = {"client": await stack.enter_async_context(anthropic.AsyncAnthropic(**route))}
        quick = {"tool_seconds": 0.04, "idle_seconds": 0.25}
        agents = [
            Agent("claude-sonnet-5-6", tools=TOOLS, limits=Limits(**quick), **route),
            Agent("claude-sonnet-5-6", tools=TOOLS, limits=Limits(parallel=1, retries=1, turns=3, **quick), **route),
            Agent("claude-haiku-4-5", tools=TOOLS, limits=Limits(**quick), max_tokens=999, **route),
        ]
        files = open_files()
        await asyncio.gather(*(work(agents) for _ in range(AT_ONCE)))
        await asyncio.sleep(0.05)
        if failures:
            failures[0].add_note(f"{len(failures)} of {len(seeds)} failed: {Counter(repr(f)[:150] for f in failures)}")
            raise failures[0]
        assert api.refused == []
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert open_files() <= files + 2 * AT_ONCE  # Both ends of the connections that are kept for use again.
        seen["requests"] += len(api.requests)


@pytest.mark.timeout(120 + SEQUENCES // 10)
@pytest.mark.parametrize("through_sdk", [False, True], ids=["direct", "sdk"])
def test_random_conversations_keep_every_promise(through_sdk):
    split = SEQUENCES * 9 // 10
    seeds = range(FIRST, FIRST + SEQUENCES)[slice(split, None) if through_sdk else slice(split)]
    seen = Counter()
    gc.collect()
    files = open_files()
    for start in range(0, len(seeds), BATCH):
        asyncio.run(batch(seeds[start : start + BATCH], seen, through_sdk))
        assert open_files() <= files
    print(f"{len(seeds)} sequences: {dict(seen)}")
    if len(seeds) >= 200:
        assert {"waiting", "limit", "refused", "cancelled", "failed", "call unknown", "call denied"} <= set(seen)


# The stream parser

BLOCKS = [
    ({"type": "thinking", "thinking": ""}, [{"type": "signature_delta", "signature": "sig"}]),
    ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in ("Bodø 🙂\n\n", "data: \u2028")]),
    (
        {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}, "caller": {"type": "direct"}},
        [{"type": "input_json_delta", "partial_json": text} for text in ('{"n": 1, "out', 'come": "ok"}')],
    ),
    ({"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}, []),
]
USAGE = {
    "input_tokens": 5,
    "service_tier": "standard",
    "server_tool_use": {"web_search_requests": 1},
    "cache_creation": {"ephemeral_1h_input_tokens": 0},
    "iterations": [{"type": "message", "model": "claude-haiku-4-5", "input_tokens": 5}],
}
JUNK = [None, True, -1, 0.5, 7, 10**30, "", "x", "text", "tool_use", "\ud83d", [], ["x"], [{}], {}, {"type": "x"}]


def events(blocks=BLOCKS, stop_reason="tool_use"):
    yield {"type": "message_start", "message": {"model": "claude-haiku-4-5", "content": [], "usage": USAGE}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": stop_reason, "stop_details": {"category": "x", "resumption": {}}, "container": {"id": "c"}}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 9}}
    yield {"type": "message_stop"}


def framed(events, newline="\n"):
    lines = (f"event: message_{newline}data: {json.dumps(e, ensure_ascii=False)}{newline * 2}" for e in events)
    return "".join(lines).encode(errors="backslashreplace")


class Deaf:
    opened = grew = lambda *arguments: None


def parsed(data, rng):
    """The message, or None if the parser refuses these bytes. They come in random pieces."""
    parser, cuts = Reply(Deaf()), sorted({0, len(data), *rng.choices(range(len(data) + 1), k=rng.choice([0, 9, 200]))})
    with contextlib.suppress(APIError):
        for start, end in itertools.pairwise(cuts):
            parser.feed(data[start:end])
        parser.close()
    return parser.message if parser.whole else None


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_stream_parses_the_same_in_any_pieces_and_never_when_cut_short(newline):
    rng, data = random.Random(FIRST), framed(events(), newline)
    whole = parsed(data, rng)
    assert (whole["content"][1]["text"], whole["content"][2]["input"]["n"]) == ("Bodø 🙂\n\ndata: \u2028", 1)
    for _ in range(SEQUENCES // 3):
        assert parsed(data, rng) == whole
        assert parsed(data.rstrip()[: rng.randrange(len(data.rstrip()))], rng) is None


def test_damaged_bytes_give_a_whole_reply_or_an_api_error():
    rng, refused = random.Random(FIRST), 0
    for _ in range(SEQUENCES * 2):
        data = bytearray(framed(events()))
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(data)), rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 40])] = rng.choice([b"", b"\n", rng.randbytes(1), data[source:][:90]])
        message = parsed(bytes(data), rng)
        assert message is None or isinstance(message["stop_reason"], str)
        refused += message is None
    assert refused > SEQUENCES


def places(value):
    for key, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.timeout(120 + SEQUENCES // 10)
async def test_events_of_the_wrong_shape_end_in_a_status_or_an_api_error():
    rng, failures = random.Random(FIRST), {}
    with FakeAPI(lambda body: raw(framed(damaged))) as api:
        agent = Agent("claude-haiku-4-5", tools=TOOLS, limits=Limits(turns=1, retries=0), base_url=api.url, api_key="x")
        for _ in range(min(SEQUENCES, 10_000)):
            damaged = copy.deepcopy(list(events(stop_reason=rng.choice(["tool_use", "refusal", "max_tokens"]))))
            holder, key = rng.choice(list(places(damaged)))
            holder[key] = junk = rng.choice(JUNK)
            if rng.random() < 0.1:
                del holder[key]
            try:
                try:
                    run = await agent.run("Go", deps=User(0, None, [agent], None))
                except APIError as failure:
                    run = failure.run
                assert run.status != "running" and run.messages and all(call.finished for call in run.calls)
                assert run.usage.total_tokens >= 0 and (run.cost or 0) >= 0
            except Exception as failure:
                failures[key] = f"{junk!r}: {failure!r:.100}"
    assert not failures, "\n".join(f"{key} = {what}" for key, what in failures.items())
