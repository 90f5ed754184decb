"""The MCP client over HTTP, and a served toolbox."""

import asyncio
import base64
import contextlib
import socket
import sys

import pytest
import uvicorn
from aiohttp import web
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from test_mcp import png, text, until, use

from toolturn import Context, DefinitionError, Deny, Document, Image, Limits, SearchResult, Toolbox, UsageError, tool
from toolturn.mcp import ServerError, as_server, connect


@contextlib.asynccontextmanager
async def hosted(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await task


class Sessions:
    """A server of the older kind, which keeps sessions and wants a key. A call says how it is to fail."""

    def __init__(self):
        self.session, self.calls, self.port = 1, 0, 0

    async def start(self):
        app = web.Application()
        app.router.add_post("/mcp", self.post)
        self.runner = web.AppRunner(app)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/mcp?token=secret"

    async def post(self, request):
        message, session = await request.json(), str(self.session)
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401)
        if message["method"] == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "", "version": ""}}
        elif request.headers.get("mcp-session-id") != session:
            return web.Response(status=404)
        elif "id" not in message:
            return web.Response(status=202)
        elif message["method"] == "tools/list":
            result = {"tools": [{"name": "act", "inputSchema": {"type": "object"}}]}
        else:
            self.calls += 1
            if how := message["params"]["arguments"].get("fail"):
                return self.fail(request, how)
            result = {"content": [text("done")]}
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        return web.json_response(answer, headers={"mcp-session-id": session})

    def fail(self, request, how):
        if how == "drop":
            request.transport.abort()
        return web.Response(status=how) if isinstance(how, int) else web.Response(text=": hi\n\n", content_type=how)


@pytest.fixture
async def sessions():
    await (server := Sessions()).start()
    yield server
    await server.runner.cleanup()


KEY = {"Authorization": "Bearer secret"}


async def test_http_failures_tell_never_arrived_from_unknown(sessions):
    async with connect(sessions.url, headers=KEY) as tools:
        lost = ["drop", "text/event-stream", "application/json", "text/html", 202, 408, 500, 504]
        for how in [*lost, 403, 429]:
            before = sessions.calls
            said = (await use(tools, "act", fail=how))["content"]
            assert ("effect is unknown" if how in lost else "refused the call") in said, how
            assert (await use(tools, "act"))["content"] == "done"
            assert sessions.calls == before + 2


async def test_an_http_server_that_restarts_is_reconnected(sessions):
    async with connect(sessions.url, headers=KEY) as tools:
        sessions.session += 1
        assert "refused the call with HTTP 404" in (await use(tools, "act"))["content"]
        assert (await use(tools, "act"))["content"] == "done"
        await sessions.runner.cleanup()
        assert "was not run" in (await use(tools, "act"))["content"]
        await sessions.start()
        assert (await use(tools, "act"))["content"] == "done"
    assert sessions.calls == 2


async def test_a_failed_connection_says_why_and_shows_no_secret(sessions):
    async def failure(url):
        with pytest.raises(ServerError) as raised:
            await connect(url).__aenter__()
        assert "secret" not in str(raised.value)
        return str(raised.value)

    assert "HTTP 401. Check the credentials" in await failure(sessions.url)
    assert "HTTP 404" in await failure(sessions.url.replace("/mcp", "/other"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot be reached" in await failure(f"http://127.0.0.1:{deaf.getsockname()[1]}/secret")


async def test_the_official_server_over_http():
    official, events = MCPServer("test"), []

    @official.tool()
    def rows(count: int) -> list[int]:
        return list(range(count))

    @official.tool()
    async def large() -> str:
        return "x" * 2_000_000

    @official.tool()
    async def forever() -> str:
        try:
            await asyncio.sleep(60)
        finally:
            events.append("cancelled")

    async with hosted(official.streamable_http_app()) as url, connect(url) as tools:
        assert (await use(tools, "rows", count=3))["content"] == "0\n1\n2"
        assert len(await tools[1]({})) == 2_000_000
        assert "timed out" in (await use(tools, "forever", seconds=0.3))["content"]
        await until(lambda: events)
        assert (await use(tools, "rows", count=0))["content"] == "[]"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_calls_a_served_toolbox_and_its_rules_hold(mode):
    ran = []

    @tool(read_only=True)
    def add(a: int, b: int, ctx: Context[int]) -> int:
        """Add two numbers."""
        return a + b + ctx.deps

    @tool(approval=True)
    def pay(cents: int) -> None:
        ran.append(cents)

    @tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.sleep(60)

    def crash() -> None:
        raise ValueError("secret")

    def show() -> list:
        return ["a", Image(base64.b64decode(png())), Document("hi", title="a b"), SearchResult("s", "t", "x")]

    box = Toolbox(
        [add, pay, slow, crash, show],
        before_call=lambda call: Deny("unlucky") if call.input.get("a") == 13 else None,
        approver=lambda call: call.input["cents"] < 10,
    )
    async with hosted(as_server(box, deps=100).streamable_http_app()) as url, Client(url, mode=mode) as client:
        listed = (await client.list_tools()).tools
        assert [(t.name, t.input_schema) for t in listed] == [(d["name"], d["input_schema"]) for d in box.definitions]
        assert [t.annotations.read_only_hint for t in listed[:2]] == [True, False]
        for name, input, is_error, words in [
            ("add", {"a": 1, "b": 2}, False, "103"),
            ("add", {"a": "x", "b": 2}, True, "not run"),
            ("add", {"a": 13, "b": 2}, True, "unlucky"),
            ("pay", {"cents": 50}, True, "denied"),
            ("pay", {"cents": 5}, False, "no value"),
            ("slow", None, True, "effect is unknown"),
            ("crash", {}, True, "unexpected ValueError."),
            ("absent", {}, True, "no tool named"),
        ]:
            result = await client.call_tool(name, input)
            assert result.is_error is is_error and words in result.content[0].text and "secret" not in str(result)
        _, image, document, hit = (await client.call_tool("show")).content
    assert (image.data, image.mime_type, document.resource.text) == (png(), "image/png", "hi")
    assert (hit.text, ran) == ("title: t\nsource: s\nx", [5])


async def test_served_calls_keep_exclusive_parallel_and_cancellation():
    running, seen, cleaned = [], [], []

    async def work(label: str) -> None:
        running.append(label)
        seen.append(list(running))
        await asyncio.sleep(0.05)
        running.remove(label)

    async def forever() -> None:
        try:
            running.append("forever")
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    box = Toolbox([work, tool(work, name="alone", exclusive=True), forever], limits=Limits(parallel=2))
    async with Client(as_server(box), mode="legacy") as client:
        names = ["work", "work", "work", "alone", "alone", "work"]
        await asyncio.gather(*(client.call_tool(name, {"label": name}) for name in names))
        assert max(map(len, seen)) == 2 and [group for group in seen if "alone" in group] == [["alone"]] * 2
        waiting = asyncio.create_task(client.call_tool("forever"))
        await until(lambda: running)
        waiting.cancel()
        await until(lambda: cleaned)


async def test_serving_on_stdio(tmp_path):
    program = (
        "import toolturn, toolturn.mcp\n"
        "def shout(words: str) -> str:\n"
        "    print('noise')\n"
        "    return words.upper()\n"
        "toolturn.mcp.serve(toolturn.Toolbox([shout]), name='loud')\n"
        f"open({str(tmp_path / 'ended')!r}, 'w').close()"
    )
    async with Client(StdioServerParameters(command=sys.executable, args=["-c", program])) as client:
        assert (await client.call_tool("shout", {"words": "é"})).content[0].text == "É"
        assert client.server_info.name == "loud"
    assert (tmp_path / "ended").exists()


def test_what_cannot_be_served():
    with pytest.raises(UsageError, match=r"pass Toolbox\(tools\)"):
        as_server([])
    with pytest.raises(DefinitionError, match="web_search_20250305"):
        as_server(Toolbox([{"type": "web_search_20250305", "name": "web_search"}]))
