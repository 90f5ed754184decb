"""FakeAPI, as the official SDK and a bare HTTP client see it."""

import asyncio
import copy
import gc
import json
import os
import socket
import threading
import time

import aiohttp
import anthropic
import httpx2
import pytest

from toolturn.testing import FakeAPI, broken, call, error, pause, raw, raw_call, reply, thinking

MODEL = "claude-sonnet-5-6"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": MODEL, "max_tokens": 2000, "messages": HELLO}
FORECAST = {
    "name": "forecast",
    "description": "Tomorrow's weather in a town.",
    "input_schema": {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]},
}
MARK = {"cache_control": {"type": "ephemeral"}}
TLS = httpx2.create_ssl_context()  # Never used, but each client would otherwise spend time loading its own.

CLIENTS = {
    "direct": lambda url, **options: anthropic.Anthropic(base_url=url, api_key="dummy", **options),
    "foundry": lambda url, **options: anthropic.AnthropicFoundry(
        base_url=f"{url}/anthropic/", api_key="dummy", **options
    ),
    "bedrock": lambda url, **options: anthropic.AnthropicBedrock(
        base_url=url, aws_access_key="dummy", aws_secret_key="dummy", aws_region="us-east-1", **options
    ),
    "vertex": lambda url, **options: anthropic.AnthropicVertex(
        base_url=f"{url}/v1", access_token="dummy", project_id="dummy", region="global", **options
    ),
}


def sdk(api, platform="direct", **options):
    return CLIENTS[platform](api.url, http_client=httpx2.Client(verify=TLS), **{"max_retries": 0} | options)


def post(api, timeout=10, **fields):
    return httpx2.post(f"{api.url}/v1/messages", json=ASK | fields, timeout=timeout, verify=TLS)


def events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


def streamed(client, **fields):
    with client.messages.stream(**ASK | fields) as stream:
        return stream.get_final_message()


def created(client, **fields):
    return client.messages.create(**ASK | fields)


def answered(content):
    """The assistant's message and a result for each of its calls."""
    results = [{"type": "tool_result", "tool_use_id": b["id"], "content": "ok"} for b in content if "input" in b]
    return [{"role": "assistant", "content": content}, {"role": "user", "content": results or "Go on"}]


both_ways = pytest.mark.parametrize("ask", [created, streamed])


# The official SDK


@both_ways
def test_a_hand_written_tool_loop(ask):
    script = [["Checking.", call("forecast", town="Tromsø"), call("forecast", town="Faro")], "Snow, and sun."]
    with FakeAPI(script) as api, sdk(api) as client:
        messages = [{"role": "user", "content": "Tromsø or Faro tomorrow?"}]
        while (response := ask(client, messages=messages, tools=[FORECAST])).stop_reason == "tool_use":
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": f"Fine in {block.input['town']}"}
                for block in response.content
                if block.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": response.content}, {"role": "user", "content": results}]
    assert (response.content[0].text, response.stop_reason) == ("Snow, and sun.", "end_turn")
    assert [r["content"] for r in api.requests[1]["messages"][2]["content"]] == ["Fine in Tromsø", "Fine in Faro"]
    assert api.refused == []


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_carries_on_without_its_thread(stream):
    @anthropic.beta_tool
    def forecast(town: str) -> str:
        """Tomorrow's weather in a town."""
        return f"Rain in {town}"

    with FakeAPI([[thinking("Look."), call("forecast", town="Bergen")], "Wet."]) as api, sdk(api) as client:
        last = client.beta.messages.tool_runner(**ASK, tools=[forecast], stream=stream).until_done()
    assert last.content[0].text == "Wet."
    assert ["thread" in body for body in api.requests] == [True, False, False]
    assert "Rain in Bergen" in str(api.requests[-1]["messages"][2])


@both_ways
@pytest.mark.parametrize(
    ("platform", "model"),
    [
        ("direct", "any-name-at-all"),
        ("foundry", MODEL),
        ("bedrock", "global.anthropic.claude-sonnet-5-6-v1:0"),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"),
        ("vertex", "claude-sonnet-5-6@20261201"),
    ],
)
def test_every_platform(platform, model, ask):
    with FakeAPI([["Å 🌧", call("forecast", town="Oslo")]]) as api, sdk(api, platform) as client:
        counted = client.messages.count_tokens(model=model, messages=HELLO)
        message = ask(client, model=model)
        with pytest.raises(anthropic.BadRequestError, match="non-empty"):
            ask(client, model=model, messages=[{"role": "user", "content": [{"type": "text", "text": ""}]}])
    assert (message.content[0].text, message.content[1].input) == ("Å 🌧", {"town": "Oslo"})
    assert counted.input_tokens == message.usage.input_tokens
    assert [body["model"] for body in api.requests] == [model, model]


@pytest.mark.parametrize(("platform", "kind"), [("direct", "overloaded_error"), ("bedrock", "serviceUnavailable")])
def test_an_error_event_has_the_name_that_its_platform_gives(platform, kind):
    with (
        FakeAPI([broken("Half")]) as api,
        sdk(api, platform) as client,
        pytest.raises(anthropic.APIStatusError, match=kind),
    ):
        streamed(client)


async def test_async_code_and_headers():
    with FakeAPI(["Hi."]) as api:
        async with anthropic.AsyncAnthropic(base_url=api.url, api_key="dummy") as client:
            message = await client.beta.messages.create(**ASK, betas=["one", "two"], extra_headers={"X-Trace": "7"})
    assert message.content[0].text == "Hi."
    assert (api.headers[0]["anthropic-beta"], api.headers[0]["x-trace"]) == ("one,two", "7")


def test_recorded_messages_come_back_whole_from_requests_that_the_api_accepted(corpus):
    exchanges = [e for r in corpus("exchanges") for e in r["exchanges"] if e["status"] == 200 and not e["stream"]]
    assert len(exchanges) > 300
    with FakeAPI([e["response"] for e in exchanges for _ in range(2)]) as api, sdk(api) as client:
        for exchange in exchanges:
            recorded = exchange["response"]
            headers = {"anthropic-version": "2023-06-01", "anthropic-beta": ",".join(exchange["betas"])}
            body = {} if exchange.get("betas_unknown") else exchange["request"]
            whole = client.post("/v1/messages", cast_to=object, body=body or ASK, options={"headers": headers})
            assert whole == {"stop_sequence": None} | recorded
            with client.beta.messages.stream(**ASK) as stream:
                assembled = stream.get_final_message().to_dict(mode="json", warnings=False)
            assert without_nulls(assembled["content"]) == without_nulls(recorded["content"])
            assert without_nulls(assembled["usage"]) == without_nulls(recorded["usage"])


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


# The script


def test_a_refused_request_takes_no_step():
    open_call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
    with FakeAPI(["Hi."]) as api:
        refusal = post(api, messages=[*HELLO, open_call, *HELLO])
        assert post(api).json()["content"] == [{"type": "text", "text": "Hi."}]
    assert refusal.status_code == 400
    assert refusal.json() == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": api.refused[0]},
        "request_id": refusal.headers["request-id"],
    }
    assert "without `tool_result` blocks" in api.refused[0]
    assert len(api.requests) == len(api.headers) == 2


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"{}", b'{"a":"\\ud800"}', b"[" * 100_000]
    + [
        json.dumps(ASK | fields).encode()
        for fields in [
            {"model": 5},
            {"messages": "Hello"},
            {"messages": [{"role": "user"}]},
            {"messages": [{"role": "user", "content": ["Hello"]}]},
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            {"system": {"text": "Be brief"}},
            {"tools": ["forecast"]},
            {"thinking": True},
            {"cache_control": "yes", "system": "long " * 1000},
            {"anthropic_beta": 1},
        ]
    ],
    ids=lambda body: body[-50:].decode(),
)
def test_a_request_of_the_wrong_shape_is_a_400(body):
    with FakeAPI([]) as api:
        assert httpx2.post(f"{api.url}/v1/messages", content=body, verify=TLS).status_code == 400
    assert len(api.refused) == 1


def test_an_unknown_path_is_a_404():
    with FakeAPI([]) as api, sdk(api) as client, pytest.raises(anthropic.NotFoundError, match="GET /v1/models"):
        client.models.list()


def test_an_overrun_is_refused_once_and_raised_on_exit():
    with (
        pytest.raises(AssertionError, match="overrun"),
        FakeAPI([]) as api,
        sdk(api, max_retries=2) as client,
        pytest.raises(anthropic.BadRequestError, match="overrun"),
    ):
        created(client)
    assert len(api.requests) == 1


def test_unused_steps_are_raised_on_exit_but_hide_no_other_exception():
    with pytest.raises(AssertionError, match=r"unused steps: 1 of 2.*Second"), FakeAPI(["First", "Second"]) as api:
        post(api)
    with pytest.raises(KeyError), FakeAPI(["Unused"]):
        raise KeyError


def test_functions_make_steps_from_the_request():
    async def shout(body):
        return body["messages"][0]["content"].upper()

    with FakeAPI([shout, lambda body: error(500)]) as api:
        assert post(api).json()["content"][0]["text"] == "HELLO"
        assert post(api).status_code == 500
    with FakeAPI(lambda body: body["model"]) as api:
        assert [post(api, model=name).json()["content"][0]["text"] for name in "abc"] == ["a", "b", "c"]


def test_a_failure_in_a_function_reaches_the_test():
    with pytest.raises(pytest.fail.Exception, match="not this"), FakeAPI(lambda body: pytest.fail("not this")) as api:
        response = post(api)
    assert response.status_code == 400


@pytest.mark.parametrize("script", ["Hello", call("f"), [42], [{"text": "untyped"}], [[error(500)]], [pause(1)]])
def test_a_wrong_script_is_refused_at_once(script):
    with pytest.raises(TypeError, match=r"turn|list of steps"):
        FakeAPI(script)


def test_call_ids_are_never_reused():
    again = call("f", name="a keyword like any other")
    with FakeAPI([[again, again], again]) as api:
        blocks = post(api).json()["content"] + post(api).json()["content"]
    with FakeAPI([again]) as api:
        blocks += post(api, messages=HELLO + answered(blocks)).json()["content"]
    assert len({block["id"] for block in blocks}) == 4
    assert blocks[0]["input"] == {"name": "a keyword like any other"}


def test_text_and_input_come_in_several_deltas_and_usage_is_cumulative():
    with FakeAPI([["Cold.", call("f", a=1)]]) as api:
        sent = events(post(api, stream=True).text)
    deltas = [event["delta"] for event in sent if event["type"] == "content_block_delta"]
    assert [d["text"] for d in deltas if "text" in d] == ["Co", "ld", "."]
    assert [d["partial_json"] for d in deltas if "partial_json" in d] == ["", '{"a', '":1', "}"]
    first, last = sent[0]["message"]["usage"], sent[-2]["usage"]
    assert first["input_tokens"] == last["input_tokens"] > 0
    assert first["output_tokens"] == 1 < last["output_tokens"]


def test_raw_calls_keep_their_text_and_ids():
    step = reply(raw_call("f", "", id="same"), raw_call("f", '{"a": "cu', id="same"), stop_reason="max_tokens")
    with FakeAPI([step, step]) as api:
        sent, whole = events(post(api, stream=True).text), post(api).json()
    assert "".join(e["delta"]["partial_json"] for e in sent if e["type"] == "content_block_delta") == '{"a": "cu'
    assert sent[-2]["delta"]["stop_reason"] == "max_tokens"
    assert [(block["id"], block["input"]) for block in whole["content"]] == [("same", {}), ("same", {})]


@both_ways
def test_a_reply_sets_any_field_of_the_message(ask):
    step = reply(
        stop_reason="refusal",
        stop_details={"type": "refusal", "category": "bio"},
        container={"id": "box", "expires_at": "2027-01-01T00:00:00Z"},
        model="claude-haiku-5-5",
        usage={"input_tokens": 70, "output_tokens": 9, "server_tool_use": {"web_search_requests": 2}},
    )
    with FakeAPI([step]) as api, sdk(api) as client:
        message = ask(client, system="long " * 1000, **MARK)
    assert (message.content, message.stop_reason, message.stop_details.category) == ([], "refusal", "bio")
    assert (message.container.id, message.model) == ("box", "claude-haiku-5-5")
    assert message.usage.to_dict() == step.fields["usage"]


@pytest.mark.parametrize(
    ("blocks", "last_sent"),
    [
        ([call("f"), pause(60), call("g")], ("content_block_start", 1)),
        ([call("f"), pause(60)], ("content_block_stop", 0)),
        (["Text", pause(60), call("g")], ("content_block_stop", 0)),
        ([pause(60), "Text"], ("ping", None)),
    ],
)
def test_where_a_pause_falls(blocks, last_sent):
    with (
        FakeAPI([blocks]) as api,
        httpx2.stream("POST", f"{api.url}/v1/messages", json=ASK | {"stream": True}, verify=TLS) as response,
    ):
        last = events(next(response.iter_text()))[-1]
    assert (last["type"], last.get("index")) == last_sent


@both_ways
def test_a_pause_ends(ask):
    with FakeAPI([[call("f"), pause(0.05), "Done"]]) as api, sdk(api) as client:
        start = time.monotonic()
        assert ask(client).content[1].text == "Done"
        assert time.monotonic() - start >= 0.05


# Faults


def test_errors_have_the_apis_form():
    script = [error(529, headers={"Retry-After-Ms": 1}), error(429, code="enforced_spend_limit_reached")]
    with FakeAPI(script) as api, sdk(api, max_retries=1) as client, pytest.raises(anthropic.RateLimitError) as raised:
        created(client)
    assert raised.value.body["error"]["type"] == "rate_limit_error"
    assert raised.value.body["error"]["details"] == {"error_code": "enforced_spend_limit_reached"}
    assert api.refused == []


def received(step, stream):
    """The text that arrives, and how the connection fails."""
    text = ""
    timeout = 0.3 if step.fault == "stall" else 10
    with FakeAPI([step]) as api, httpx2.Client(base_url=api.url, timeout=timeout, verify=TLS) as client:
        try:
            with client.stream("POST", "/v1/messages", json=ASK | {"stream": stream}) as response:
                for chunk in response.iter_text():
                    text += chunk
        except httpx2.TransportError as failure:
            return text, type(failure)
    return text, None


@pytest.mark.parametrize(
    ("how", "ending", "failure"),
    [
        ("error", '"error":{"type":"overloaded_error","message":"Overloaded"}}', None),
        ("drop", '{"type":"content_block_stop","index":0}', httpx2.RemoteProtocolError),
        ("eof", '{"type":"content_block_stop","index":0}', None),
        ("stall", '{"type":"content_block_stop","index":0}', httpx2.ReadTimeout),
        ("html", "</html>", None),
        ("malformed", '{"type":"message_stop"}', None),
    ],
)
def test_a_broken_turn(how, ending, failure):
    text, failed = received(broken("Half", how=how), stream=True)
    assert '"text":"Ha"' in text
    assert (text.rstrip().endswith(ending), failed) == (True, failure)
    if how == "malformed":
        with pytest.raises(json.JSONDecodeError):
            events(text)
    text, failed = received(broken("Half", how=how), stream=False)
    assert failed == failure
    if how == "error":
        assert json.loads(text)["error"]["type"] == "overloaded_error"
    else:
        with pytest.raises(json.JSONDecodeError):
            json.loads(text)


def test_with_no_blocks_the_fault_comes_before_the_reply():
    assert received(broken(how="drop"), stream=True) == ("", httpx2.RemoteProtocolError)
    assert received(broken(how="html"), stream=True)[0].startswith("<html>")
    with pytest.raises(ValueError, match="use one of error, drop"):
        broken(how="explode")


def test_raw_bytes_are_sent_as_they_are():
    with FakeAPI([raw([b"\xff\x00", pause(0.01), "é"], status=502, content_type="text/plain"), raw(b"")]) as api:
        response = post(api)
        assert post(api).content == b""
    assert (response.status_code, response.headers["content-type"]) == (502, "text/plain")
    assert response.content == b"\xff\x00\xc3\xa9"


def test_a_port_refuses_connections_until_a_fake_takes_it_again():
    with FakeAPI([]) as gone:
        pass
    with pytest.raises(httpx2.ConnectError):
        post(gone)
    with FakeAPI(["Back."], port=httpx2.URL(gone.url).port):
        assert post(gone).status_code == 200


# Thinking


@pytest.fixture(scope="module")
def thought():
    """A request with three turns of signed thinking, at messages 1, 3 and 5."""
    tools = [FORECAST, FORECAST | {"name": "hidden", "defer_loading": True}]
    body = {"system": "Be brief.", "tools": tools, "messages": list(HELLO)}
    with FakeAPI([[thinking(f"Step {n}"), "Looking.", call("forecast", town="Oslo", n=n)] for n in range(3)]) as api:
        for _ in range(3):
            body["messages"] += answered(post(api, **body).json()["content"])
    return body


def refusals_after(edit, body, **fields):
    body = json.loads(json.dumps(body))
    edit(body, body["messages"])
    with FakeAPI(lambda body: "Fine.") as api:
        assert post(api, **body | fields).status_code == (400 if api.refused else 200)
    return api.refused


HARMLESS = {
    "nothing": lambda body, m: None,
    "key order": lambda body, m: body.update(json.loads(json.dumps(body, sort_keys=True))),
    "markers": lambda body, m: [place.update(MARK) for place in (body["tools"][0], m[2]["content"][0])],
    "system as a block": lambda body, m: body.update(system=[{"type": "text", "text": "Be brief."}]),
    "result as a block": lambda body, m: m[2]["content"][0].update(content=[{"type": "text", "text": "ok"} | MARK]),
    "null field": lambda body, m: m[1]["content"][1].update(citations=None),
    "split message": lambda body, m: m.insert(2, {"role": "assistant", "content": [m[1]["content"].pop()]}),
    "deferred tool": lambda body, m: body["tools"].pop(),
    "first thinking left out": lambda body, m: m[1]["content"].pop(0),
    "later thinking left out": lambda body, m: [m[i]["content"].pop(0) for i in (3, 5)],
    "foreign signature": lambda body, m: m[5]["content"][0].update(signature="EooCCkYI", thinking="Other"),
    "other parameter": lambda body, m: body.update(tool_choice={"type": "none"}),
}
HARMFUL = {
    "system": (1, lambda body, m: body.update(system="Be long.")),
    "tools": (1, lambda body, m: body["tools"][0].update(description="Changed")),
    "prompt": (1, lambda body, m: m[0].update(content="Goodbye")),
    "result": (3, lambda body, m: m[2]["content"][0].update(content="trimmed")),
    "input": (5, lambda body, m: m[3]["content"][2]["input"].update(cache_control=None)),
    "middle thinking left out": (5, lambda body, m: m[3]["content"].pop(0)),
}


@pytest.mark.parametrize("edit", HARMLESS)
def test_thinking_survives(edit, thought):
    assert refusals_after(HARMLESS[edit], thought) == []


@pytest.mark.parametrize("change", HARMFUL)
def test_thinking_is_bound_to_its_prefix_on_new_models(change, thought):
    place, edit = HARMFUL[change]
    [message] = refusals_after(edit, thought)
    assert message.startswith(f"messages.{place}.content.0: ")
    assert "The block is bound to a different conversation" in message
    assert refusals_after(edit, thought, model="claude-sonnet-5") == []


@pytest.mark.parametrize("model", [MODEL, "claude-sonnet-4-5"])
def test_modified_thinking_is_refused(model, thought):
    [message] = refusals_after(lambda body, m: m[5]["content"][0].update(thinking="Edited"), thought, model=model)
    assert message.startswith("messages.5.content.0: ")
    assert "cannot be modified" in message


def test_a_deferred_tool_binds_once_it_is_referenced(thought):
    body = copy.deepcopy(thought)
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "hidden"}]
    with FakeAPI([[thinking(), "Found."]]) as api:
        body["messages"] += answered(post(api, **body).json()["content"])
    assert refusals_after(HARMLESS["nothing"], body) == []
    [message] = refusals_after(lambda body, m: body["tools"][1].update(description="Changed"), body)
    assert message.startswith("messages.7.content.0: ")


def test_unbound_thinking_can_be_dropped_instead(thought):
    body = copy.deepcopy(thought)
    body["messages"][2]["content"][0]["content"] = "trimmed"
    body["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    with FakeAPI([[thinking(), "Fine."]]) as api, sdk(api) as client:
        message = client.beta.messages.create(**ASK | body, betas=["thinking-binding-controls-2026-08-01"])
    assert [drop.path for drop in message.input_transformations] == ["messages.3.content.0", "messages.5.content.0"]


def test_thinking_is_not_bound_to_blocks_that_a_client_must_leave_out():
    fallback = {"type": "fallback", "from": {"model": MODEL}, "to": {"model": "claude-opus-5-6"}}
    with FakeAPI([[thinking("Void"), call("f"), fallback, "", thinking("Kept"), "Done."], "Fine."]) as api:
        message = post(api).json()
        kept = [message["content"][i] for i in (2, 4, 5)]
        assert post(api, messages=HELLO + answered(kept)).status_code == 200
    assert message["stop_reason"] == "end_turn"


# Tokens


def test_the_context_window():
    long = [{"role": "user", "content": "word" * 1000}]
    with FakeAPI(["Fits."], context_window=1000) as api, sdk(api) as client:
        assert client.messages.count_tokens(model=MODEL, messages=long).input_tokens == 1001
        assert [post(api, messages=long).status_code, post(api).status_code] == [400, 200]
    assert api.refused == ["prompt is too long: 1001 tokens > 1000 maximum"]


def test_the_prompt_cache():
    def billed(**fields):
        usage = post(api, **{"system": system, "messages": first} | fields).json()["usage"]
        written = usage["cache_creation"]
        assert usage["cache_creation_input_tokens"] == sum(written.values())
        lifetimes = written["ephemeral_1h_input_tokens"], written["ephemeral_5m_input_tokens"]
        return usage["cache_read_input_tokens"], *lifetimes, usage["input_tokens"]

    def text(tokens):
        return {"type": "text", "text": "word" * (tokens - 1)}

    def longer(blocks):
        return [*first, {"role": "assistant", "content": [text(10)]}, {"role": "user", "content": [text(10)] * blocks}]

    system = [text(2000) | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    first = [{"role": "user", "content": [text(100)]}]
    with FakeAPI(lambda body: "Fine.") as api:
        assert billed(**MARK) == (0, 2000, 100, 0)
        assert billed(**MARK) == (2100, 0, 0, 0)
        assert billed() == (2000, 0, 0, 100)
        assert billed(**MARK, messages=longer(25)) == (2000, 0, 360, 0)  # The entry lies beyond the lookback.
        assert billed(**MARK, messages=longer(1)) == (2100, 0, 20, 0)
        assert billed(**MARK, tool_choice={"type": "none"}) == (2000, 0, 100, 0)
        assert billed(**MARK, model="claude-opus-5-6") == (0, 2000, 100, 0)
        assert billed(system=[text(2000)]) == (0, 0, 0, 2100)
        assert billed(**MARK, system=[text(100)]) == (0, 0, 0, 200)  # Too short to cache.


# The server


def test_bodies_are_taken_up_to_the_platforms_limit():
    large = [{"role": "user", "content": "x" * 21 * 2**20}]
    with FakeAPI(["Read."]) as api:
        body = json.dumps(ASK | {"messages": large}).encode()
        statuses = [
            httpx2.post(api.url + path, content=body, verify=TLS, timeout=60).status_code
            for path in ("/model/claude/invoke", "/v1/messages")
        ]
    assert statuses == [413, 200]


async def test_a_thousand_requests_at_once():
    if pytest.importorskip("resource").getrlimit(pytest.importorskip("resource").RLIMIT_NOFILE)[0] < 2200:
        pytest.skip("both ends of 1,000 connections need a higher `ulimit -n`")
    everyone = asyncio.Barrier(1000)

    async def echo(body):
        await everyone.wait()
        return body["model"]

    async def ask(name):
        async with session.post(f"{api.url}/v1/messages", json=ASK | {"model": name}) as response:
            return (await response.json())["content"][0]["text"]

    names = [f"model-{n}" for n in range(1000)]
    with FakeAPI(echo) as api:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            assert await asyncio.gather(*map(ask, names)) == names


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="open files cannot be listed")
def test_stopping_leaves_nothing_behind_whatever_clients_are_doing(caplog):
    body = json.dumps(ASK | {"stream": True}).encode()
    request = b"POST /v1/messages HTTP/1.1\r\nhost: fake\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    gc.collect()
    files, threads = len(os.listdir("/dev/fd")), set(threading.enumerate())
    for round in range(30):
        with FakeAPI(lambda body: broken("Half", how="stall")) as api:
            clients = [socket.create_connection(("127.0.0.1", httpx2.URL(api.url).port)) for _ in range(3)]
            clients[0].sendall(request)
            clients[1].sendall(request[:-5])
            if round % 2:
                assert clients[0].recv(15) == b"HTTP/1.1 200 OK"
        for client in clients:
            client.close()
    assert len(os.listdir("/dev/fd")) <= files
    assert set(threading.enumerate()) <= threads
    gc.collect()
    assert caplog.records == []
