"""A bare aiohttp and msgspec loop: no validation, limits, retries or events. It starts each call as its block ends."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from msgspec.json import decode, encode

from bench.contestants import bounded
from bench.workloads import KEY, MODEL

TYPES = {str: "string", int: "integer", float: "number"}


class Delta(msgspec.Struct, gc=False):
    text: str = ""
    partial_json: str = ""
    thinking: str = ""
    signature: str = ""


class Event(msgspec.Struct, gc=False):
    type: str
    delta: Delta | None = None
    content_block: dict | None = None


decode_event = msgspec.json.Decoder(Event).decode


def definition(function):
    properties = {name: {"type": TYPES[kind]} for name, kind in function.__annotations__.items() if name != "return"}
    schema = {"type": "object", "properties": properties}
    return {"name": function.__name__, "description": function.__doc__, "input_schema": schema}


async def read(response, start):
    """A reply's blocks, and the task of each call."""
    blocks, tasks, rest = [], [], b""
    async for data in response.content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        for raw in events:
            event = decode_event(raw[raw.index(b"{") :])
            if event.type == "content_block_start":
                block, deltas = event.content_block, []
                blocks.append(block)
            elif event.type == "content_block_delta":
                deltas.append(event.delta)
            elif event.type == "content_block_stop":
                if block["type"] == "tool_use":
                    block["input"] = decode("".join([delta.partial_json for delta in deltas]))
                    tasks.append(asyncio.create_task(start(block)))
                else:
                    for field in block.keys() - {"type"}:
                        block[field] = "".join([getattr(delta, field) for delta in deltas])
    return blocks, tasks


@asynccontextmanager
async def agent(workload, functions, url, variant):
    tools = {function.__name__: function for function in functions}
    fixed = {"model": MODEL, "max_tokens": 16_384, "stream": True, "tools": [definition(f) for f in functions]}
    head = encode(fixed)[:-1] + b',"messages":['

    async def call(block):
        value = tools[block["name"]](**block["input"])
        return {"type": "tool_result", "tool_use_id": block["id"], "content": value if workload.sync else await value}

    async def ask(prompt):
        messages = [encode({"role": "user", "content": prompt})]
        while True:
            async with session.post("/v1/messages", data=b"%b%b]}" % (head, b",".join(messages))) as response:
                blocks, tasks = await read(response, call)
            if not tasks:
                return blocks[-1]["text"]
            messages.append(encode({"role": "assistant", "content": blocks}))
            messages.append(encode({"role": "user", "content": [await task for task in tasks]}))

    headers = {"x-api-key": KEY, "content-type": "application/json"}
    async with aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        yield bounded(ask, workload.concurrency) if workload.concurrency else ask
