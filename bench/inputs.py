"""The functions and prompts that every contestant is given."""

import asyncio
import base64
import random
import struct
import zlib

DOC = """Look a record up in register {number} and summarise it.

Args:
    record_id: As printed on the record.
    limit: How many entries to return at most.
    note: Text to file with the record.
    seconds: How long the register may take.
"""


class Tools:
    """A workload's functions, and a count of their calls."""

    def __init__(self, workload):
        self.workload = workload
        self.calls = 0
        # No run can end before all have called a tool, so all are in flight whatever a client's connection limit is.
        self.everyone = asyncio.Barrier(workload.runs) if workload.figure == "memory" else None
        self.functions = [self._function(number) for number in range(workload.tools)]

    def _function(self, number):
        name = f"look_up_{number}"

        def blocking(record_id: str, limit: int = 10, note: str = "", seconds: float = 0) -> str:
            self.calls += 1
            return self.workload.result(name, record_id, note)

        async def plain(record_id: str, limit: int = 10, note: str = "", seconds: float = 0) -> str:
            if seconds:
                await asyncio.sleep(seconds)
            if self.everyone:
                await self.everyone.wait()
            return blocking(record_id, limit, note)

        function, doc = blocking if self.workload.sync else plain, DOC.format(number=number)
        if self.workload.deep:
            from bench.models import Order

            async def deep(record_id: str, order: Order, limit: int = 10, note: str = "", seconds: float = 0) -> str:
                assert order.lines[-1].product.supplier.address.position.latitude
                return blocking(record_id, limit, note)

            function, doc = deep, doc + "    order: The order to file.\n"
        if self.workload.records:
            function.__annotations__["return"] = list[dict]
        function.__name__ = function.__qualname__ = name
        function.__doc__ = doc
        return function


IMPORTS = """
from datetime import date
from typing import Annotated, Literal
from pydantic import Field
from bench.models import Address
"""
NOUNS = ["order", "invoice", "customer", "ticket", "shipment", "account", "product", "report", "branch", "payment"]
PARAMETERS = {
    "query": "str",
    "owner": "str | None = None",
    "limit": "int = {n}",
    "page": "Annotated[int, Field(ge=1, le={n})] = 1",
    "amount": "float",
    "archived": "bool = False",
    "state": "Literal['open', 'closed', 'stage_{n}'] = 'open'",
    "tags": "list[str]",
    "fields": "dict[str, str] | None = None",
    "since": "date | None = None",
    "address": "Address",
}


def distinct_functions(count, seed):
    """Functions of 2 to 6 parameters. A new seed gives new names and docstrings, which no cache has seen."""
    rng, scope, functions = random.Random(seed), {"__name__": __name__}, []
    exec(IMPORTS, scope)
    for number in range(count):
        verb, noun = rng.choice(["find", "list", "update", "export", "close"]), rng.choice(NOUNS)
        name = f"{verb}_{noun}_{seed}_{number}"
        kinds = sorted(rng.sample(list(PARAMETERS), rng.randint(2, 6)), key=lambda kind: " = " in PARAMETERS[kind])
        parameters = {f"{rng.choice(NOUNS)}_{kind}": PARAMETERS[kind].format(n=rng.randint(2, 500)) for kind in kinds}
        signature = ", ".join(f"{key}: {annotation}" for key, annotation in parameters.items())
        arguments = "".join(f"    {key}: The {key.replace('_', ' ')} to {verb} by.\n" for key in parameters)
        doc = f"{verb.title()} each {noun} in region {seed}-{number}.\n\nUse it once the user has named one.\n\nArgs:\n"
        exec(f"async def {name}({signature}) -> str:\n    {doc + arguments!r}", scope)
        functions.append(scope[name])
    return functions


def prompt(workload):
    """Text, or the API's content blocks. The text names the script that the server is to follow."""
    if not workload.images:
        return workload.name
    sources = [{"type": "base64", "media_type": "image/png", "data": _png(seed)} for seed in range(workload.images)]
    return [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": workload.name}]


def _png(seed, side=316):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rng = random.Random(seed)
    pixels = zlib.compress(b"".join(b"\0" + rng.randbytes(3 * side) for _ in range(side)))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"]
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))).decode()
