"""Certificates, proxies and connections, against servers, proxies and certificates made here, all on loopback."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import json
import os
import re
import socket
import ssl
import traceback
import zlib

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from toolturn import Agent, APIError, DefinitionError, Limits
from toolturn.testing import FakeAPI, raw

MODEL = "claude-sonnet-5-6"
ONCE = Limits(retries=0)
PASSWORD = "dummy-proxy-password"
BASIC = base64.b64encode(f"user:{PASSWORD}".encode()).decode()
each_kind = pytest.mark.parametrize("make_agent", ["direct", "async-anthropic", "sync-anthropic"], indirect=True)


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    """No proxy or certificate is set, and every host name stands for 127.0.0.1."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **named: resolve("127.0.0.1", *rest, **named))


def certificate(folder, address="127.0.0.1", days=1):
    """A server's context, and the file that makes a client trust it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=private")
    start, end = now - datetime.timedelta(2), now + datetime.timedelta(days)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).add_extension(names, False)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "ca.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return context, str(folder / "ca.pem")


def events(text="Hello."):
    deltas = [{"type": "text_delta", "text": text[at : at + 50]} for at in range(0, len(text), 50)]
    stream = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    ]
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in stream]


def write(writer, status, chunks, headers="", end=b"0\r\n\r\n"):
    writer.write(f"HTTP/1.1 {status}\r\ntransfer-encoding: chunked\r\n{headers}\r\n".encode())
    writer.write(b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks) + end)


async def hello(reader, writer, earlier):
    write(writer, "200 OK", events())


@contextlib.asynccontextmanager
async def serve(answer=hello, context=None):
    """`answer` is called for each request, with the heads of those on its connection so far."""
    tasks = []

    async def connection(reader, writer):
        tasks.append(asyncio.current_task())
        heads = []
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while not writer.is_closing():
                heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
                server.heads.append(heads[-1])
                await reader.readexactly(sum(map(int, re.findall(r"(?i)content-length: (\d+)", heads[-1]))))
                await answer(reader, writer, heads)
        writer.transport.abort()

    server = await asyncio.start_server(connection, "127.0.0.1", ssl=context)
    server.url, server.heads = f"http{'s' if context else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}", []
    try:
        yield server
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)
        await asyncio.sleep(0.01)


async def tunnel(reader, writer, heads):
    if BASIC not in heads[-1]:
        write(writer, "407 Proxy Authentication Required", [])
        return

    async def pump(source, sink):
        with contextlib.closing(sink):
            while data := await source.read(65536):
                sink.write(data)

    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(re.search(r":(\d+) ", heads[-1])[1]))
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))


@each_kind
async def test_a_private_authority_is_trusted_by_a_variable_set_after_import(make_agent, monkeypatch, tmp_path):
    context, file = certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", file)
    async with serve(context=context) as api:
        assert (await make_agent(api).run("Go")).output == "Hello."


@each_kind
@pytest.mark.parametrize("fault", [{}, {"address": "127.0.0.2"}, {"days": -1}], ids=["unknown", "misnamed", "expired"])
async def test_a_bad_certificate_is_refused_at_once(make_agent, monkeypatch, tmp_path, fault, quick_retries):
    context, file = certificate(tmp_path, **fault)
    if fault:
        monkeypatch.setenv("SSL_CERT_FILE", file)
    async with serve(context=context) as api:
        with pytest.raises(APIError, match=r"certificate.*SSL_CERT_FILE") as raised:
            await make_agent(api).run("Go")
    assert (raised.value.retryable, api.heads) == (False, [])


async def test_the_systems_store_is_used_on_a_mac(monkeypatch, tmp_path):
    context, file = certificate(tmp_path)
    monkeypatch.setattr("toolturn.transport.network._OWN_STORE", True)
    monkeypatch.setattr("truststore.SSLContext", lambda protocol: ssl.create_default_context(cafile=file))
    from toolturn.transport.network import _context

    _context.cache_clear()
    async with serve(context=context) as api:
        agent = Agent(MODEL, base_url=api.url)
        _context.cache_clear()
        assert (await agent.run("Go")).output == "Hello."


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("SSL_CERT_FILE", "missing.pem", "SSL_CERT_FILE"),
        ("SSL_CERT_FILE", __file__, "SSL_CERT_FILE"),
        ("ALL_PROXY", f"socks5://user:{PASSWORD}@127.0.0.1:1", "SOCKS.*client="),
        ("HTTPS_PROXY", f"http://user:{PASSWORD}#1@127.0.0.1:1", "percent-encode"),
        ("HTTPS_PROXY", f"http://user:12/{PASSWORD}@127.0.0.1:1", "percent-encode"),
    ],
)
def test_a_setting_that_cannot_work_is_named(monkeypatch, variable, value, remedy):
    monkeypatch.setenv(variable, value)
    with pytest.raises(DefinitionError, match=remedy) as raised:
        Agent(MODEL, base_url="https://api.test")
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@each_kind
async def test_https_goes_through_a_tunnel_and_each_secret_to_its_own_end(make_agent, monkeypatch, tmp_path):
    context, file = certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", file)
    async with serve(context=context) as api, serve(tunnel) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", f"//user:{PASSWORD}@"))
        assert (await make_agent(api).run("Go")).output == "Hello."
    assert proxy.heads[0].startswith("CONNECT") and "Bearer" not in proxy.heads[0]
    assert "Bearer dummy" in api.heads[0] and BASIC not in api.heads[0]


@each_kind
async def test_a_proxys_refusal_is_not_retried(make_agent, monkeypatch, quick_retries):
    async with serve(tunnel) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", f"//stranger:{PASSWORD}@"))
        proxy.url = "https://127.0.0.1:1"
        with pytest.raises(APIError, match=r"407.*HTTPS_PROXY") as raised:
            await make_agent(proxy).run("Go")
    assert len(proxy.heads) == 1 and PASSWORD not in "".join(traceback.format_exception(raised.value))


async def test_a_page_that_echoes_the_request_shows_no_secret(monkeypatch):
    with FakeAPI([raw(f"Denied: Basic {BASIC} {PASSWORD} gateway-secret", 403, "text/html")]) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", f"//user:{PASSWORD}@"))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://api.test")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway-Key: gateway-secret")
        with pytest.raises(APIError, match=r"Denied: Basic \[key\] \[key\] \[key\]"):
            await Agent(MODEL, api_key="dummy").run("Go")


@pytest.mark.parametrize(
    ("host", "exempt", "through"),
    [
        ("127.0.0.1", "", "direct"),
        ("localhost", "", "direct"),
        ("api.corp.test", "", "proxy"),
        ("api.corp.test", "orp.test,*.other.test", "proxy"),
        *(("api.corp.test", no, "direct") for no in (".corp.test", "*.corp.test", "a, *", "http://api.corp.test")),
    ],
)
async def test_what_goes_past_a_proxy_on_another_machine(monkeypatch, host, exempt, through):
    with FakeAPI(lambda body: "proxy") as proxy, FakeAPI(lambda body: "direct") as api:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("127.0.0.1", "proxy.test"))
        monkeypatch.setenv("NO_PROXY", exempt)
        assert (await Agent(MODEL, base_url=api.url.replace("127.0.0.1", host)).run("Go")).output == through


@each_kind
@pytest.mark.parametrize("how", ["close", "abort"])
async def test_a_pooled_connection_that_the_server_closes_costs_no_retry(make_agent, how):
    async def one_each(reader, writer, heads):
        return await hello(reader, writer, heads) if len(heads) == 1 else getattr(writer.transport, how)()

    async with serve(one_each) as api:
        agent = make_agent(api, limits=ONCE)
        runs = [await agent.run("Go") for _ in range(4)]
    assert [(run.output, run.usage.requests) for run in runs] == [("Hello.", 1)] * 4 and len(api.heads) > 4


@each_kind
async def test_a_new_connection_that_is_closed_is_a_failure(make_agent):
    async def hang_up(reader, writer, heads):
        writer.close()

    async with serve(hang_up) as api:
        with pytest.raises(APIError, match="connection"):
            await make_agent(api, limits=ONCE).run("Go")
    assert len(api.heads) == 1


@each_kind
async def test_a_compressed_stream(make_agent):
    async def compressed(reader, writer, heads):
        packer = zlib.compressobj(wbits=31)
        chunks = [packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events(text)]
        write(writer, "200 OK", [*chunks, packer.flush()], "content-encoding: gzip\r\n")

    text = "Blåbær" * 100_000
    async with serve(compressed) as api:
        assert (await make_agent(api, limits=ONCE).run("Go")).output == text


@each_kind
@pytest.mark.parametrize(("size", "gap"), [(50_000, 0.01), (1, 0.01), (1, 60)], ids=["flood", "trickle", "stall"])
async def test_an_error_page_that_never_ends_keeps_its_status(make_agent, monkeypatch, size, gap):
    async def endless(reader, writer, heads):
        write(writer, "403 Forbidden", [b"Blocked"], end=b"")
        while True:
            await asyncio.sleep(gap)
            writer.write(b"%x\r\n%s\r\n" % (size, b"." * size))
            await writer.drain()

    for module in ("direct", "sdk"):
        monkeypatch.setattr(f"toolturn.transport.{module}.ERROR_SECONDS", 0.1, raising=False)
    async with serve(endless) as api:
        with pytest.raises(APIError, match=r"403.*Blocked"):
            await make_agent(api, limits=Limits(retries=0, idle_seconds=2)).run("Go")


async def test_a_connection_is_kept_alive_while_the_model_is_silent(monkeypatch):
    kept, connect = [], socket.socket.connect

    def spy(self, address):
        kept.append(bool(self.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", spy)
    async with serve() as api:
        await Agent(MODEL, base_url=api.url).run("Go")
    assert kept == [True]
