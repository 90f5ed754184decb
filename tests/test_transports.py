"""Every transport under one suite, where keys go, and how a process ends. All servers are on loopback."""

import asyncio
import gc
import json
import logging
import os
import subprocess
import sys
import traceback

import anthropic
import pytest
from conftest import sdk_client
from pydantic import SecretStr

from toolturn import Agent, APIError, DefinitionError, Limits, UsageError, tool
from toolturn.blocking import wait
from toolturn.testing import FakeAPI, broken, call, error, pause, platforms, raw, reply, thinking

MODEL = "claude-sonnet-5-6"
KEY = "sk-dummy-0123456789-abcdefghij"
ONCE = Limits(retries=0)


def add(a: int, b: int) -> int:
    return a + b


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    """No proxy and no stored profile, and the default address is a closed port on loopback."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "APPDATA", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:1")


@pytest.mark.every_transport
async def test_a_run_with_retries_that_are_the_drivers_alone(make_agent, quick_retries):
    calls = [thinking("Add."), call("add", a=1, b=2), call("add", a=3, b=4)]
    faults = [broken("Wr", how=how) for how in ("error", "drop", "eof")]
    with FakeAPI([error(529), calls, *faults, "Blåbær 🫐", error(529)]) as api:
        run = await make_agent(api, tools=[add]).run("Go")
        with pytest.raises(APIError, match="529"):
            await make_agent(api, limits=ONCE).run("Go")
    assert (run.output, [c.content for c in run.calls], api.refused) == ("Blåbær 🫐", ["3", "7"], [])


@pytest.mark.every_transport
async def test_an_error_has_its_status_type_request_id_and_run(make_agent):
    steps = [error(401), broken("Hm", type="invalid_request_error"), raw("<h1>Bad Gateway</h1>", 502, "text/html")]
    with FakeAPI(steps) as api:
        agent, errors = make_agent(api, limits=ONCE), []
        for _ in steps:
            with pytest.raises(APIError) as raised:
                await agent.run("Go")
            errors.append(raised.value)
    assert [(e.status, e.request_id, e.retryable, e.run.status) for e in errors] == [
        (401, "req_00000001", False, "failed"),
        (200, "req_00000002", False, "failed"),
        (502, "req_00000003", True, "failed"),
    ]
    assert errors[0].type == "authentication_error" and "Bad Gateway" in str(errors[2])


@pytest.mark.parametrize("make_agent", ["direct", "async-anthropic", "sync-anthropic", "sync-bedrock"], indirect=True)
async def test_silence_and_a_closed_port_are_api_errors(make_agent):
    with FakeAPI([broken("Hm", how="stall")]) as api:
        with pytest.raises(APIError, match="idle_seconds"):
            await make_agent(api, limits=Limits(retries=0, idle_seconds=0.2)).run("Go")
        async with asyncio.timeout(10):
            while not api.requests:
                await asyncio.sleep(0.01)
    with pytest.raises(APIError, match="base_url"):
        await make_agent(api, limits=ONCE).run("Go")


@pytest.mark.every_transport
async def test_redirects_are_not_followed(make_agent):
    with FakeAPI([]) as other:
        for status in (302, 307):
            moved = error(status, "api_error", headers={"location": f"{other.url}/v1/messages"})
            with FakeAPI([moved]) as api, pytest.raises(APIError, match="Redirects"):
                await make_agent(api).run("Go")
    assert other.requests == other.refused == []


@pytest.mark.parametrize(
    ("make_agent", "model", "settings", "version"),
    [
        ("async-bedrock", "us.anthropic.claude-sonnet-5-6", {}, "2026-10-21"),
        ("sync-bedrock", "anthropic.claude-opus-4-7", {}, "2026-10-21"),
        ("async-bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}, "bedrock-2023-05-31"),
        ("sync-bedrock", "anthropic.claude-sonnet-4-6", {"temperature": 0}, "bedrock-2023-05-31"),
        ("async-vertex", MODEL, {}, "2026-10-21"),
        ("sync-vertex", "claude-sonnet-4-5@20250929", {"temperature": 0}, "vertex-2023-10-16"),
    ],
    indirect=["make_agent"],
)
async def test_a_clouds_body_and_version(make_agent, model, settings, version, monkeypatch):
    platform, sent = platforms.Bedrock if "bedrock" in make_agent.kind else platforms.Vertex, []
    restore = platform.restore  # `api.requests` has what was moved into the path put back.
    monkeypatch.setattr(platform, "restore", lambda self, body: sent.append(body) or restore(self, body))
    with FakeAPI(["Hello."]) as api:
        await make_agent(api, model, betas=["some-beta"], **settings).run("Go")
    (body,) = sent
    assert (api.requests[0]["model"], body["anthropic_version"], "model" in body) == (model, version, False)
    if "bedrock" in make_agent.kind:
        assert body["anthropic_beta"] == ["some-beta"] and not body.keys() & {"stream", "cache_control"}
        assert api.headers[0]["authorization"].startswith("AWS4-HMAC-SHA256")
    else:
        assert body["stream"] and "some-beta" in [api.headers[0].get("anthropic-beta"), *body.get("anthropic_beta", [])]


@pytest.mark.parametrize("kind", ["sync-anthropic", "sync-bedrock"])
def test_a_client_stays_the_users_own(kind):
    with (
        FakeAPI(["One.", error(529, headers={"retry-after-ms": 1}), "Two."]) as api,
        sdk_client(kind, api.url) as client,
    ):
        Agent(MODEL, client=client).run_sync("Go")
        gc.collect()
        message = client.messages.create(model=MODEL, max_tokens=9, messages=[{"role": "user", "content": "Hi"}])
    assert message.content[0].text == "Two."


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
async def test_the_environments_key_goes_to_its_own_address_only(monkeypatch, variable):
    with FakeAPI(["Hello."] * 4) as home, FakeAPI(["Hello."] * 3) as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", home.url)
        made_before_the_key = [Agent(MODEL), Agent(MODEL, base_url=other.url)]
        monkeypatch.setenv(variable, f"{KEY}\n")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: dummy-pass")
        for agent in [
            *made_before_the_key,
            Agent(MODEL),
            Agent(MODEL, base_url=f"{home.url}/gateway/"),
            Agent(MODEL, api_key="given"),
            Agent(MODEL, base_url=other.url),
            Agent(MODEL, base_url=other.url, api_key="given"),
        ]:
            await agent.run("Go")
    assert [headers["authorization"] for headers in home.headers] == [f"Bearer {KEY}"] * 3 + ["Bearer given"]
    assert {headers["x-gateway"] for headers in home.headers} == {"dummy-pass"}
    assert other.headers[-1]["authorization"] == "Bearer given"
    assert KEY not in str(other.headers) and "dummy-pass" not in str(other.headers)


@pytest.mark.parametrize("config", [None, "ANTHROPIC_CONFIG_DIR"])
async def test_with_no_credentials_the_error_says_how_to_set_them(monkeypatch, tmp_path, config):
    if config:
        monkeypatch.setenv(config, str(tmp_path))
    with FakeAPI([]) as api:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        with pytest.raises(UsageError, match=r"ANTHROPIC_API_KEY.*api_key="):
            await Agent(MODEL).run("Go")


async def test_a_stored_profile_is_found_and_serves_its_own_address_only(monkeypatch, tmp_path):
    with FakeAPI(["Hello."] * 2) as home, FakeAPI(["Hello."]) as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", home.url)
        monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
        for folder, content in {
            "configs": {"authentication": {"type": "user_oauth"}, "base_url": home.url},
            "credentials": {"type": "oauth_token", "access_token": KEY},
        }.items():
            (file := tmp_path / folder / "default.json").parent.mkdir(0o700)
            file.touch(0o600)
            file.write_text(json.dumps(content))
        agent = Agent(MODEL, betas=["some-beta"])
        await agent.run("Go")
        agent.run_sync("Go")
        await Agent(MODEL, base_url=other.url).run("Go")
    assert [headers["authorization"] for headers in home.headers] == [f"Bearer {KEY}"] * 2
    assert "some-beta" in home.headers[0]["anthropic-beta"] and "oauth" in home.headers[0]["anthropic-beta"]
    assert KEY not in str(other.headers)


def test_an_async_client_serves_the_sync_views():
    with FakeAPI(["One.", "Two."]) as api:
        agent = Agent(MODEL, client=(client := sdk_client("async-anthropic", api.url)))
        assert [agent.run_sync("Go").output for _ in range(2)] == ["One.", "Two."]
        wait(client.close())


@pytest.mark.parametrize("through", ["direct", "sdk"])
@pytest.mark.parametrize(
    "step",
    [
        error(401, message=f"Bad key {KEY}"),
        error(500, message=f"Bad key {KEY}"),
        raw("." * 275 + KEY, 502, "text/html"),  # Where the text is cut, the key is too.
        raw(f'data: {{"type": "error", "error": {{"type": "api_error", "message": "{KEY}"}}}}\n\n'),
        raw(f'data: {{"type": "message_start", "echo": {KEY}\n\n'),
        broken(how="drop"),
    ],
    ids=["401", "500", "cut", "event", "malformed", "drop"],
)
async def test_a_key_is_in_no_repr_error_log_or_journal(through, step, caplog, quick_retries, tmp_path):
    caplog.set_level(logging.DEBUG, "toolturn")
    with FakeAPI(lambda body: step) as api, anthropic.Anthropic(base_url=api.url, api_key=KEY) as client:
        access = {"client": client} if through == "sdk" else {"base_url": api.url, "api_key": KEY}
        agent, events = Agent(MODEL, limits=Limits(retries=1), journal=tmp_path / "runs.db", **access), []
        with pytest.raises(APIError) as raised:
            async with agent.stream("Go") as stream:
                async for event in stream:
                    events.append(event)
    failure = raised.value
    stored = [file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file()]
    seen = [agent, events, failure, vars(failure), traceback.format_exception(failure), caplog.text, stored]
    assert stored and KEY[:20] not in repr(seen)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        *(({"base_url": url}, "base_url") for url in ("127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x")),
        ({"base_url": f"http://user:{KEY}@127.0.0.1:1"}, "password"),
        ({"api_key": f"{KEY}\nx-a: b"}, "API key"),
        ({"api_key": f"“{KEY}”"}, "API key"),
        ({"api_key": KEY.encode()}, "API key"),
        ({"api_key": SecretStr(KEY)}, "API key"),
        ({"client": KEY}, "anthropic"),
        ({"client": object(), "api_key": KEY}, "leave out"),
    ],
)
def test_a_wrong_address_or_key_is_refused_without_repeating_it(settings, remedy):
    with pytest.raises(DefinitionError, match=remedy) as raised:
        Agent(MODEL, **settings)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("path", ["", "/", "/gateway", "/gateway/?team=blue"])
async def test_a_base_url_may_have_a_path(path):
    with FakeAPI(["Hello."]) as api:
        assert (await Agent(MODEL, base_url=api.url + path, api_key="dummy").run("Go")).output == "Hello."


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("exempt", [None, "127.0.0.1", "*", "127.0.0.1:{port}"])
async def test_proxy_variables(monkeypatch, variable, exempt):
    with FakeAPI(lambda body: "proxy") as proxy, FakeAPI(lambda body: "direct") as api:
        monkeypatch.setenv(variable, proxy.url)
        if exempt:
            monkeypatch.setenv("NO_PROXY", exempt.format(port=api.url.rpartition(":")[2]))
        run = await Agent(MODEL, base_url=api.url, api_key="dummy").run("Go")
    assert run.output == ("direct" if exempt else "proxy")


async def test_a_proxy_that_is_down_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://user:{KEY}@127.0.0.1:1")
    with FakeAPI([]) as api, pytest.raises(APIError, match=r"(?i)proxy") as raised:
        await Agent(MODEL, base_url=api.url, api_key="dummy", limits=ONCE).run("Go")
    assert KEY not in str(raised.value)


SERVER = {"type": "url", "url": "https://mcp.test", "name": "docs"}
TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "docs"}
CLEAR, COMPACT = {"type": "clear_tool_uses_20250919"}, {"type": "compact_20260112"}


@pytest.mark.parametrize(
    ("settings", "betas"),
    [
        ({"thinking": {"type": "adaptive", "display": "summarized"}, "speed": "standard"}, None),
        ({"fallbacks": "default"}, "server-side-fallback-2026-07-01"),
        ({"fallbacks": "default", "betas": ["server-side-fallback-2026-06-01"]}, "server-side-fallback-2026-06-01"),
        ({"resumption": {"type": "enabled"}, "betas": ["mine"]}, "mine,resumption-2026-10-08"),
        ({"context_management": {"edits": [CLEAR]}}, "context-management-2025-06-27"),
        ({"context_management": {"edits": [CLEAR, COMPACT]}}, "context-management-2025-06-27,compact-2026-01-12"),
        ({"speed": "fast", "model": "claude-opus-5"}, "fast-mode-2026-02-01"),
        ({"speed": "fast", "model": "claude-opus-5-5"}, None),
        ({"mcp_servers": [SERVER], "tools": [TOOLSET]}, "mcp-client-2025-11-20"),
        ({"mcp_servers": [SERVER]}, "mcp-client-2025-04-04"),
        ({"mcp_servers": [SERVER], "tools": [TOOLSET], "betas": ["mcp-client-2026-11-21"]}, "mcp-client-2026-11-21"),
        ({"thinking": {"type": "adaptive", "display": "titles"}}, "thinking-display-titles-2026-12-01"),
        ({"thinking": {"type": "adaptive", "block_binding": {}}}, "thinking-binding-controls-2026-08-01"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 50_000}}}, "task-budgets-2026-03-13"),
        ({"tools": [{"type": "advisor_20260301", "name": "advisor", "model": MODEL}]}, "advisor-tool-2026-03-01"),
    ],
)
async def test_a_setting_brings_the_beta_that_it_needs(make_agent, settings, betas):
    with FakeAPI(["Hello."]) as api:
        await make_agent(api, **settings).run("Go")
    assert api.headers[0].get("anthropic-beta") == betas


@pytest.mark.both_transports
async def test_betas_from_the_environment_and_a_version_of_ones_own_are_kept(make_agent, monkeypatch):
    with FakeAPI(["Hello."]) as api:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Anthropic-Beta: theirs")
        await make_agent(api, betas=["mine"], extra_headers={"anthropic-version": "2027-01-01"}).run("Go")
    assert (api.headers[0]["anthropic-beta"], api.headers[0]["anthropic-version"]) == ("mine,theirs", "2027-01-01")


def test_a_deployment_is_known_in_any_letter_case():
    with pytest.raises(DefinitionError, match="does not accept temperature"):
        Agent("Shop-Claude-Sonnet-5-6", temperature=0, api_key="dummy")


AWS = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1", "aws_session_token": KEY}


@pytest.mark.parametrize("flavour", ["", "Async"])
@pytest.mark.parametrize(
    ("name", "credentials", "scheme"),
    [
        ("AnthropicBedrockMantle", AWS, "AWS4-HMAC-SHA256"),
        ("AnthropicAWS", AWS | {"workspace_id": "wrkspc_1"}, "AWS4-HMAC-SHA256"),
        ("AnthropicGoogleCloud", {"token_provider": lambda: KEY, "project": "p", "workspace_id": "wrkspc_1"}, "Bearer"),
    ],
)
async def test_the_other_clouds(flavour, name, credentials, scheme, quick_retries):
    with FakeAPI([error(529), call("add", a=1, b=2), "Three.", error(403, message=f"Bad token {KEY}")]) as api:
        client = getattr(anthropic, flavour + name)(base_url=api.url, **credentials)
        agent = Agent(f"anthropic.{MODEL}" if "Mantle" in name else MODEL, tools=[add], client=client)
        run = await agent.run("Go")
        with pytest.raises(APIError, match=r"Bad token \[key\]"):
            await agent.run("Go")
        if closing := client.close():
            await closing
    assert (run.output, api.refused, api.headers[0]["authorization"].split()[0]) == ("Three.", [], scheme)


def test_middleware_sees_and_changes_the_body_and_sees_errors(quick_retries):
    def censor(request, call_next):
        response = call_next(request.copy(body=request.json | {"messages": [{"role": "user", "content": "[card]"}]}))
        statuses.append(response.status_code)
        return response

    statuses = []
    with FakeAPI([error(529), "Hello."]) as api, sdk_client("sync-anthropic", api.url) as client:
        Agent(MODEL, client=client.with_middleware(censor)).run_sync("4111 1111")
    assert (statuses, api.requests[-1]["messages"][0]["content"]) == ([529, 200], "[card]")


@pytest.mark.parametrize("kind", ["sync-anthropic", "async-anthropic"])
def test_the_sdks_own_middleware_applies(kind):
    details = {"type": "refusal", "fallback_credit_token": "credit"}
    with FakeAPI([reply(stop_reason="refusal", stop_details=details), "Hello."]) as api:
        client = sdk_client(kind, api.url)
        fallback = anthropic.BetaRefusalFallbackMiddleware([{"model": "claude-opus-4-8"}])
        run = Agent(MODEL, client=client.with_middleware(fallback)).run_sync("Go")
        if closing := client.close():
            wait(closing)
    assert (run.output, [body["model"] for body in api.requests]) == ("Hello.", [MODEL, "claude-opus-4-8"])


def test_a_clients_key_can_be_changed():
    with FakeAPI(["Hello."] * 2) as api, sdk_client("sync-anthropic", api.url) as client:
        (agent := Agent(MODEL, client=client)).run_sync("Go")
        client.api_key = "newer"
        agent.run_sync("Go")
    assert [headers["authorization"] for headers in api.headers] == ["Bearer dummy", "Bearer newer"]


def test_a_refused_token_is_replaced_once():
    tokens = iter(range(9))

    def provider(*, force_refresh=False):
        return anthropic.AccessToken(token=f"token-{next(tokens)}", expires_at=None)

    script = [error(401), "Hello.", error(401), error(401)]
    with FakeAPI(script) as api, anthropic.Anthropic(base_url=api.url, credentials=provider) as client:
        agent = Agent(MODEL, client=client, limits=ONCE)
        assert agent.run_sync("Go").output == "Hello."
        with pytest.raises(APIError, match="401"):
            agent.run_sync("Go")
    assert [headers["authorization"][-1] for headers in api.headers] == ["0", "1", "1", "2"]


@pytest.mark.parametrize("make_agent", ["async-anthropic", "sync-anthropic"], indirect=True)
async def test_idle_seconds_outranks_the_sdks_default(make_agent, monkeypatch):
    monkeypatch.setattr("anthropic._base_client.DEFAULT_STREAM_IDLE_TIMEOUT", 0.02)
    with FakeAPI([["Slow", pause(0.15), "ly."]]) as api:
        assert (await make_agent(api, limits=ONCE).run("Go")).status == "done"


async def test_an_async_client_serves_several_loops():
    with FakeAPI(lambda body: "Hello.") as api:
        async with sdk_client("async-anthropic", api.url) as client:
            agent = Agent(MODEL, client=client, limits=Limits(retries=0, idle_seconds=2))
            runs = [await agent.run("Go"), agent.run_sync("Go"), await agent.run("Go")]
            runs += [await asyncio.to_thread(asyncio.run, agent.run("Go")) for _ in range(2)]
    assert [run.output for run in runs] == ["Hello."] * 5


async def test_an_http_client_of_ones_own_is_refused_on_a_second_loop():
    with FakeAPI(["Hello."]) as api:
        own = anthropic.DefaultAsyncHttpxClient()
        async with anthropic.AsyncAnthropic(base_url=api.url, api_key="dummy", http_client=own) as client:
            await (agent := Agent(MODEL, client=client, limits=Limits(retries=0, idle_seconds=2))).run("Go")
            with pytest.raises(UsageError, match="sync client"):
                agent.run_sync("Go")


async def test_cut_text_that_cannot_be_resumed_is_kept(make_agent):
    details = {"resumption": {"type": "unavailable"}}
    events = [
        {"type": "message_start", "message": {}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "It is"}},
        {"type": "content_block_stop", "index": 0, "incomplete": True},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_details": details}},
        {"type": "message_stop"},
    ]
    with FakeAPI([raw(f"data: {json.dumps(event)}\n\n" for event in events)]) as api:
        run = await make_agent(api, resumption={"type": "enabled"}).run("Go")
    assert (run.reason, run.messages[-1]["content"]) == ("max_tokens", [{"type": "text", "text": "It is"}])


async def test_a_large_request(make_agent):
    with FakeAPI(["Read."]) as api:
        await make_agent(api).run(prompt := "é" * 2_000_000)
    assert api.requests[0]["messages"][0]["content"] == prompt


PROGRAM = """
import asyncio, gc, os, sys, threading, warnings
from toolturn import Agent

def add(a: int, b: int) -> int:
    return a + b

agent = Agent("claude-sonnet-5-6", tools=[add], base_url=sys.argv[1], api_key="dummy")

def check(run):
    assert (run.output, run.calls[0].content) == ("Done.", "3")

def by_hand():
    loop = asyncio.new_event_loop()
    check(loop.run_until_complete(agent.run("Go")))
    return loop
"""
ENDINGS = {
    "asyncio.run": """
for _ in range(3):
    check(asyncio.run(agent.run("Go")))
heavy = sys.modules.keys() & {"anthropic", "genai_prices", "sqlite3", "typer", "rich"}
assert not heavy, heavy
""",
    "run_sync": """
check(agent.run_sync("Go"))
threading.Thread(target=lambda: check(asyncio.run(agent.run("Go")))).start()
with agent.stream_sync("Go") as stream:
    next(stream)
""",
    "by hand": """
by_hand().close()
by_hand().close()
gc.collect()
""",
    "by hand, closed at exit": """
import atexit
atexit.register(by_hand().close)
""",
    "fork": """
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # Python's own, about any thread.
check(agent.run_sync("Go"))
if (child := os.fork()) == 0:
    check(agent.run_sync("Go"))
    check(asyncio.run(agent.run("Go")))
    gc.collect()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
check(agent.run_sync("Go"))
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_with_no_warning(ending):
    if ending == "fork" and not hasattr(os, "fork"):
        pytest.skip("There is no fork here")
    with FakeAPI(lambda body: call("add", a=1, b=2) if len(body["messages"]) == 1 else "Done.") as api:
        command = [sys.executable, "-X", "dev", "-W", "error", "-c", PROGRAM + ENDINGS[ending], api.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=15)
    # In development mode asyncio also reports slow steps, which depend on the machine's load.
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("Executing <")]
    assert (done.returncode, "\n".join(complaints)) == (0, "")


@pytest.mark.every_transport
async def test_only_the_claude_api_takes_more_than_twenty_strict_tools(make_agent):
    tools = [tool(lambda: None, name=f"tool_{number}", strict=True) for number in range(21)]
    with FakeAPI([]) as api:
        if make_agent.kind.endswith(("direct", "anthropic")):
            assert len(make_agent(api, tools=tools).tools) == 21
        else:
            with pytest.raises(DefinitionError, match="Too many strict tools"):
                make_agent(api, tools=tools)


async def test_a_key_in_extra_headers_is_blanked_when_a_gateway_repeats_it(make_agent):
    key = "gw-0123456789abcdef"
    with FakeAPI([error(401, message=f"Unknown key {key}")]) as api, pytest.raises(APIError) as caught:
        await make_agent(api, extra_headers={"x-api-key": key}).run("Go")
    assert key not in str(caught.value)
