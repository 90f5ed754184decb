"""Recorded replies come out whole, and as the official SDK assembles them, however their bytes are cut."""

import json
import random
from itertools import pairwise

import anthropic
import pytest

from toolturn import Limits
from toolturn.testing import FakeAPI, raw
from toolturn.wire.stream import Reply

ASK = {"model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": [{"role": "user", "content": "Go"}]}


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def recordings(corpus):
    """The bytes of each successful reply, its message, and whether it was streamed."""
    exchanges = [e for recording in corpus("exchanges") for e in recording["exchanges"] if e["status"] == 200]
    assert len(exchanges) == 416
    streams = [e["response"].encode() for e in exchanges if e["stream"]]
    found = [(json.dumps(e["response"]).encode(), e["response"], False) for e in exchanges if not e["stream"]]
    with FakeAPI(map(raw, streams)) as api, anthropic.Anthropic(base_url=api.url, api_key="dummy") as client:
        for body in streams:
            with client.beta.messages.stream(**ASK) as stream:
                found.append((body, stream.get_final_message().to_dict(mode="json", warnings=False), True))
    return found


def cut(body, pieces):
    places = sorted(random.Random(len(body)).sample(range(1, len(body)), pieces - 1))
    return [body[start:end] for start, end in pairwise([0, *places, len(body)])]


def summary(message):
    return without_nulls({key: message[key] for key in ("content", "stop_reason", "model")})


@pytest.mark.parametrize(
    ("make_agent", "pieces"),
    [("direct", 1), ("direct", 20), ("direct", None), ("async-anthropic", 3)],
    indirect=["make_agent"],
)
async def test_every_reply_enters_the_history_whole(make_agent, recordings, pieces):
    """With `pieces` None, the fake streams each message anew, so the unstreamed ones are met as events too."""
    steps = [
        raw(cut(body, pieces), content_type="text/event-stream" if streamed else "application/json")
        if pieces
        else message
        for body, message, streamed in recordings
    ]
    with FakeAPI(steps) as api:
        agent = make_agent(api, ASK["model"], limits=Limits(turns=1, retries=0), max_tokens=1000)
        for _, message, _ in recordings:
            run = await agent.run("Go")
            content = [block for turn in run.messages if turn["role"] == "assistant" for block in turn["content"]]
            sendable = [block for block in message["content"] if block.get("text") != ""]
            assert without_nulls(content) == without_nulls(sendable), message["id"]
            if not message["usage"].get("iterations"):
                assert run.usage.input_tokens == message["usage"]["input_tokens"], message["id"]
                assert run.usage.output_tokens == message["usage"]["output_tokens"], message["id"]


class Deaf:
    opened = grew = staticmethod(lambda *_: None)


@pytest.mark.parametrize(("size", "newline"), [(1, b"\n"), (7, b"\r\n"), (61, b"\r"), (4096, b"\n")])
def test_chunks_that_a_socket_would_join(recordings, size, newline):
    for body, message, streamed in recordings:
        reply, body = Reply(Deaf()), body.replace(b"\n", newline) if streamed else body
        for start in range(0, len(body), size):
            reply.feed(body[start : start + size])
        reply.close()
        assert summary(reply.message) == summary(message), message["id"]
