"""A workload's tools behind the `mcp` package's own server, on standard input and output."""

import functools
import os
import sys
from tempfile import NamedTemporaryFile

from bench.inputs import Tools
from bench.workloads import WORKLOADS


class Served:
    """Stands in for `Tools`. The server counts calls by adding a byte to a file."""

    def __init__(self, workload):
        self.workload = workload

    def __enter__(self):
        self.tally = NamedTemporaryFile()
        self.functions = [sys.executable, "-m", "bench.stdio", self.workload.name, self.tally.name]
        return self

    def __exit__(self, *error):
        self.tally.close()

    @property
    def calls(self):
        return os.path.getsize(self.tally.name)


def serve(name, path):
    from mcp.server import MCPServer

    def counting(function):
        @functools.wraps(function)
        async def counted(**input):
            tally.write(b".")
            return await function(**input)

        return counted

    server = MCPServer("bench", log_level="WARNING")
    for function in Tools(WORKLOADS[name]).functions:
        server.add_tool(counting(function))
    with open(path, "ab", buffering=0) as tally:
        server.run()


if __name__ == "__main__":
    serve(*sys.argv[1:])
