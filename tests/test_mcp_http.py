"""The MCP client over HTTP, and a served toolbox."""

import asyncio
import base64
import contextlib
import logging
import socket
import ssl
import subprocess
import sys

import pytest
import uvicorn
from aiohttp import web
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from test_mcp import installed, png, text, until, use

from toolturn import (
    Context,
    DefinitionError,
    Deny,
    Document,
    Image,
    Limits,
    SearchResult,
    Tool,
    Toolbox,
    UsageError,
    tool,
)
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
        self.session, self.calls, self.port, self.opened, self.lost = 1, 0, 0, 0, 404

    async def start(self, tls=None):
        app = web.Application()
        app.router.add_post("/mcp", self.post)
        app.router.add_post("/moved/{status}", self.moved)
        self.runner = web.AppRunner(app, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, ssl_context=tls).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/mcp?token=secret"

    async def moved(self, request):
        return web.Response(status=int(request.match_info["status"]), headers={"Location": "/mcp?token=secret"})

    async def post(self, request):
        message, session = await request.json(), str(self.session)
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401)
        if message["method"] == "initialize":
            self.opened += 1
            result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "", "version": ""}}
        elif request.headers.get("mcp-session-id") != session:
            return web.Response(status=self.lost)
        elif "id" not in message:
            return web.Response(status=202)
        elif message["method"] == "ping":
            result = {}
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


@pytest.mark.parametrize("path", ["/mcp", "/moved/307"])
async def test_http_failures_tell_never_arrived_from_unknown_and_keep_the_session(sessions, path):
    async with connect(sessions.url.replace("/mcp", path), headers=KEY) as tools:
        lost = ["drop", "text/event-stream", "application/json", "text/html", 202, 303, 408, 500, 504]
        for how in [*lost, 400, 403, 429]:
            before = sessions.calls
            said = (await use(tools, "act", fail=how))["content"]
            assert ("effect is unknown" if how in lost else "refused the call") in said, how
            assert (await use(tools, "act"))["content"] == "done"
            assert sessions.calls == before + 2
    assert sessions.opened == 1


@pytest.mark.parametrize("status", [404, 400])
async def test_calls_that_meet_an_expired_session_run_once_on_a_new_one(sessions, status):
    async with connect(sessions.url, headers=KEY) as tools:
        sessions.session, sessions.lost = 2, status
        results = await asyncio.gather(*(use(tools, "act") for _ in range(5)))
        assert ([result["content"] for result in results], sessions.calls, sessions.opened) == (["done"] * 5, 5, 2)
        assert "refused the call with HTTP 404" in (await use(tools, "act", fail=404))["content"]
        assert sessions.calls == 7  # Sent again once, not for ever.


async def test_an_outage_costs_only_the_calls_made_during_it(sessions):
    async with connect(sessions.url, headers=KEY) as tools:
        await sessions.runner.cleanup()
        assert "was not run" in (await use(tools, "act"))["content"]
        await sessions.start()
        assert (await use(tools, "act"))["content"] == "done"
    assert (sessions.calls, sessions.opened) == (1, 1)


async def test_the_url_stays_out_of_the_log(sessions, caplog):
    with caplog.at_level(logging.INFO):
        async with connect(sessions.url, headers=KEY) as tools:
            await use(tools, "act", fail=500)
    assert "failed" in caplog.text and "secret" not in caplog.text


async def test_a_proxy_is_used_as_for_the_api(sessions, monkeypatch):
    seen = []

    async def refuse(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv("http_proxy", f"http://127.1:{port}")  # Spelt so that it passes for another machine.
        async with connect(sessions.url, headers=KEY) as tools:
            assert ((await use(tools, "act"))["content"], seen) == ("done", [])
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
        with pytest.raises(ServerError, match=r"cannot be reached \(403"):
            await connect(sessions.url.replace("http", "https"), headers=KEY).__aenter__()
    assert seen[0].startswith(b"CONNECT") and b"secret" not in seen[0]


async def test_a_certificate_is_checked(sessions, tmp_path, monkeypatch):
    key, pem = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [installed("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", pem]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, key)
    await sessions.runner.cleanup()
    await sessions.start(tls)
    connection = connect(sessions.url.replace("http", "https"), headers=KEY)
    with pytest.raises(ServerError, match="name its certificate in SSL_CERT_FILE"):
        await connection.__aenter__()
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    async with connection as tools:
        assert (await use(tools, "act"))["content"] == "done"


async def test_a_failed_connection_says_why_and_shows_no_secret(sessions):
    async def failure(url):
        with pytest.raises(ServerError) as raised:
            await connect(url).__aenter__()
        assert "secret" not in str(raised.value)
        return str(raised.value)

    assert "HTTP 401. Check the credentials" in await failure(sessions.url)
    assert "HTTP 404" in await failure(sessions.url.replace("/mcp", "/other"))
    assert "HTTP 301, a redirect" in await failure(sessions.url.replace("/mcp", "/moved/301"))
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


async def test_arguments_that_go_into_headers():
    def routed(kind):
        schema = {"type": "object", "properties": {"region": {"type": kind, "x-mcp-header": "Region"}}}
        return Tool.from_definition({"name": kind, "input_schema": schema}, lambda input: input["region"])

    async with hosted(as_server(Toolbox([routed("string"), routed("array")])).streamable_http_app()) as url:
        connection = connect(url)
        async with connection as tools:
            assert (await use(tools, "string", region="eu"))["content"] == "eu"  # The server checks the header.
    assert list(connection.set_aside) == ["array"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_served_progress_reaches_its_own_client_in_order(mode):
    def work(label: str, ctx: Context) -> None:
        for value in (label, {"progress": 5, "total": 9, "message": "half"}, 7, 7, {"rows": 1}):
            ctx.progress(value)

    async def heard(label):
        seen = []

        async def note(*progress):
            seen.append(progress)

        await client.call_tool("work", {"label": label}, progress_callback=note)
        await until(lambda: len(seen) == 5)
        return seen

    async with hosted(as_server(Toolbox([work])).streamable_http_app()) as url, Client(url, mode=mode) as client:
        rest = [(5, 9, "half"), (7, None, None), (8, None, "7"), (9, None, "{'rows': 1}")]
        assert await asyncio.gather(heard("a"), heard("b")) == [[(1, None, label), *rest] for label in "ab"]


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
