"""A loopback Messages server that plays the workloads, and answers 400 to a request that shows work left undone.

It keeps no conversations: the prompt names the workload, and a call's id holds the workload and the turn, so a `thread`
is served like any other request. Replies are encoded once. Each event is its own HTTP chunk; those with no pause
between them leave in one write, so that the client never waits for the server and reads the same way every time.
"""

import asyncio
import itertools
import re
import sys
from functools import cache

import msgspec

from bench.workloads import MODEL, WORKLOADS, prose

SCRIPTS = WORKLOADS | {w.warm_up().name: w.warm_up() for w in WORKLOADS.values()}
SIGNATURE = "c2lnbmVk" * 50
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\nrequest-id: req_1\r\n\r\n"
WHOLE = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_ids = itertools.count()


class Request(msgspec.Struct):
    messages: list[msgspec.Raw]
    stream: bool = False
    tools: list[msgspec.Raw] = []
    thread: dict[str, str] = {}


def text_of(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def place(request, body):
    """The workload and the turn that a request asks for, once it is checked."""
    content = msgspec.json.decode(request.messages[-1])["content"]
    if isinstance(content, str) or content[0]["type"] != "tool_result":
        workload, turn = SCRIPTS[text_of(content)], 0
    else:
        _, name, previous, _ = content[0]["tool_use_id"].split("_")
        workload, turn = SCRIPTS[name], int(previous) + 1
        results = {block["tool_use_id"]: text_of(block["content"]) for block in content}
        wanted = expected(name, turn - 1)
        require(results.keys() == wanted.keys(), "results are missing")
        for key, text in results.items():
            right = carries(text, wanted[key]) if workload.bulk_chars else text == wanted[key]
            require(right, f"wrong result: {text[:500]}")
    require(request.stream or workload.concurrency, "the reply must be streamed")
    if request.thread.get("type") != "continue":
        require(len(request.tools) == workload.tools, "tools are missing")
        require(len(request.messages) == 2 * turn + 1, "messages are missing")
        require(not workload.images or body.count(b"image/png") == workload.images, "images are missing")
        require(not workload.thinking_chars or body.count(SIGNATURE.encode()) == turn, "thinking is missing")
    return workload, turn


def carries(text, value):
    """Whether this is all of a big result, or both its ends and its length."""
    whole = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if len(text) <= 100_000:
        return text[:10_000] == whole[:10_000] and text[-10_000:] == whole[-10_000:] and str(len(whole)) in text
    if isinstance(value, str):
        return text == value
    return msgspec.json.Decoder().decode_lines(text) in ([value], value)  # Pydantic AI sends a block for each record.


@cache
def expected(name, turn):
    workload = SCRIPTS[name]
    return {call["id"]: workload.expected(call) for call in workload.tool_uses(turn)}


def chunk(kind, **fields):
    event = b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))
    return b"%x\r\n%b\r\n" % (len(event), event)


def stop(workload, turn):
    return {"stop_reason": "tool_use" if turn < workload.turns else "end_turn", "stop_sequence": None}


def blocks(workload, turn):
    """Each block of a reply: how it opens, and its deltas."""

    def deltas(kind, field, text):
        size = workload.delta_chars
        return [{"type": kind, field: text[start : start + size]} for start in range(0, len(text), size)]

    if workload.thinking_chars:
        thoughts = deltas("thinking_delta", "thinking", prose(workload.thinking_chars))
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        yield {"type": "thinking", "thinking": "", "signature": ""}, [*thoughts, signature]
    yield {"type": "text", "text": ""}, deltas("text_delta", "text", workload.text(turn))
    for call in workload.tool_uses(turn):
        arguments = msgspec.json.encode(call["input"]).decode()
        yield call | {"input": {}}, deltas("input_json_delta", "partial_json", arguments)


@cache
def reply(name, turn):
    """All that follows `message_start`, as writes, each with the pause after it."""
    workload, events = SCRIPTS[name], []
    pause = workload.event_pause
    for index, (block, deltas) in enumerate(blocks(workload, turn)):
        writing = workload.call_pause if block["type"] == "tool_use" else 0
        events.append((chunk("content_block_start", index=index, content_block=block), pause + writing))
        events += [(chunk("content_block_delta", index=index, delta=delta), pause) for delta in deltas]
        events.append((chunk("content_block_stop", index=index), pause))
    events.append((chunk("message_delta", delta=stop(workload, turn), usage={"output_tokens": 100}), pause))
    writes, waiting = [], []
    for data, pause in events:
        waiting.append(data)
        if pause:
            writes.append((b"".join(waiting), pause))
            waiting = []
    return [*writes, (b"".join([*waiting, chunk("message_stop"), b"0\r\n\r\n"]), 0)]


def whole(status, value):
    data = msgspec.json.encode(value)
    return WHOLE % (status, len(data), data)


async def answer(body, writer):
    try:
        request = msgspec.json.decode(body, type=Request)
        workload, turn = place(request, body)
    except (ValueError, LookupError, msgspec.DecodeError) as problem:
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": repr(problem)}}
        writer.write(whole(b"400 Bad Request", error))
        return
    message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    message |= {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 1000, "output_tokens": 1}}
    if not request.stream:
        content = [{"type": "text", "text": workload.text(turn)}, *workload.tool_uses(turn)]
        writer.write(whole(b"200 OK", message | stop(workload, turn) | {"content": content}))
        return
    opening = HEAD + chunk("message_start", message=message)
    for data, pause in reply(workload.name, turn):
        writer.write(opening + data)
        opening = b""
        if pause:
            await asyncio.sleep(pause)


async def connection(reader, writer):
    try:
        while True:
            length = re.search(rb"(?i)\ncontent-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
            await answer(await reader.readexactly(int(length[1])), writer)
    except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        pass  # The client has left, or the server is ending.
    finally:
        writer.close()


async def main():
    server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=4096, limit=1 << 22)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Ends with the parent, however that ends.


if __name__ == "__main__":
    asyncio.run(main())
