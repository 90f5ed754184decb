import json
from collections import defaultdict
from pathlib import Path

import pytest
from test_cli import NASTY, cli, folder  # noqa: F401

from toolturn import check_history
from toolturn.testing import FakeAPI
from toolturn.wire.definitions import check_tools

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "As in Zürich."}}}
WEATHER = {"name": "weather", "description": "The sky over a café.", "input_schema": SCHEMA}
HELLO = {"role": "user", "content": "Héllo"}
OPEN_CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "weather", "input": {}}]}
BROKEN = [HELLO, OPEN_CALL, {"role": "user", "content": [{"type": "text", "text": ""}]}]
FORMS = {
    "anthropic": lambda name: [WEATHER | {"name": name}],
    "one tool": lambda name: WEATHER | {"name": name},
    "openai": lambda name: [{"type": "function", "function": other_form(name, "parameters")}],
    "responses": lambda name: {"tools": [{"type": "function", **other_form(name, "parameters")}]},
    "functions": lambda name: {"functions": [other_form(name, "parameters")]},
    "mcp": lambda name: {"jsonrpc": "2.0", "result": {"tools": [other_form(name, "inputSchema")]}},
}


def other_form(name, key):
    return {"name": name, "description": WEATHER["description"], key: SCHEMA}


def request(messages=(HELLO,), **fields):
    return {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": list(messages), **fields}


@pytest.fixture
def check(cli):  # noqa: F811
    def run(document, *options):
        Path("in.json").write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        return cli("check", "in.json", *options)

    return run


def found(ran, level):
    return [(each["path"], each["message"]) for each in json.loads(ran.out)["findings"] if each["level"] == level]


def places(ran, level="error"):
    return [path for path, _ in found(ran, level)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_tools_is_judged_alike(check, form):
    good, bad = check(FORMS[form]("weather"), "--json"), check(FORMS[form]("sky.get"), "--json")
    assert (good.code, json.loads(good.out)["tools"]) == (0, json.loads(check([WEATHER], "--json").out)["tools"])
    assert (places(good, "warning"), places(good, "note")) == ([], ["tools"] * (form not in ("anthropic", "one tool")))
    assert (bad.code, places(bad)) == (1, ["tools.0.name"])
    assert "sky_get_" in found(bad, "note")[0][1]


def test_tools_are_fixed_into_ones_that_the_api_takes(check):
    old = {"type": "object", "properties": {"a b": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}}
    tools = [WEATHER, {"name": "old.one", "description": "Old.", "inputSchema": old}]
    ran = check(tools, "--fix", "-o", "out.json")
    fixed = json.loads(Path("out.json").read_bytes())
    assert (ran.code, fixed[0], check_tools(fixed)) == (0, WEATHER, [])
    assert fixed[1]["input_schema"]["properties"] == {"a_b": {"type": "number", "exclusiveMinimum": 0}}
    assert "drops properties.a b; adds properties.a_b" in ran.out


def test_advice_fails_only_a_pedantic_check(check):
    free = {"type": "object", "properties": {"options": {"type": "object"}}}
    tools = [
        {"name": "bare", "input_schema": free},
        WEATHER | {"strict": False},
        {"type": "bash_20250124", "name": "bash"},
    ]
    ran = check(tools, "--json")
    bare, weather, bash = json.loads(ran.out)["tools"]
    assert (ran.code, places(ran, "warning"), check(tools, "--pedantic").code) == (0, ["tools.0"], 1)
    assert (bare["strict"], bare["undescribed"], weather["strict"], bash["tokens"]) == (
        "unfit",
        ["options"],
        "fit",
        None,
    )
    assert "'options' is an object with free keys" in check(tools).out
    assert "estimate" in check(tools).out


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("get_weather: Get the weather for a city.", "fetch_current_weather: Fetch current weather in a city.", True),
        ("get_weather: Get the current weather for a city.", "get_weather_2: Get current weather for a city", True),
        ("search_orders: Search the orders of a customer.", "history: Finds orders for a customer", True),
        ("get_user: Get a user by id.", "get_users: Get users by id.", False),
        (
            "list_issues: List the open issues of a repository.",
            "list_pulls: List the open pulls of a repository.",
            False,
        ),
        ("c_to_f: Convert Celsius to Fahrenheit.", "f_to_c: Convert Fahrenheit to Celsius.", False),
        ("create_issue: Create an issue.", "create_issue_comment: Create an issue comment.", False),
    ],
)
def test_tools_are_easy_to_confuse_only_if_nothing_tells_them_apart(check, one, other, alike):
    tools = [WEATHER | dict(zip(("name", "description"), text.split(": "), strict=True)) for text in (one, other)]
    assert places(check(tools, "--json"), "warning") == ["tools.1"] * alike


def test_python_tools_are_checked_as_they_are_sent(cli):  # noqa: F811
    ran = cli("check", "shop.py", "--json")
    assert (ran.code, [tool["name"] for tool in json.loads(ran.out)["tools"]]) == (
        0,
        ["echo", "refund", "crash", "boom"],
    )
    assert not Path("data").exists()
    Path("bad.py").write_text("from toolturn import tool\n@tool(strict=True)\ndef f(options: dict): ...")
    ran = cli("check", "bad.py")
    assert (ran.code, "strict mode cannot express" in ran.err) == (1, True)


def test_an_exact_count_leaves_out_what_any_tool_would_bring(check):
    long = WEATHER | {"name": "long", "description": "word " * 400}
    with FakeAPI([]) as api:
        options = ("--exact", "--base-url", api.url, "--json")
        both = json.loads(check([WEATHER, long | {"defer_loading": True}, 7], *options).out)
        alone = json.loads(check([long], *options).out)
    short, deferred, no_tool = (tool["tokens"] for tool in both["tools"])
    assert (both["exact"], both["tokens"], deferred, no_tool, api.refused) == (True, short, alone["tokens"], None, [])
    assert 0 < short < 100 < 300 < deferred


@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages}, request])
def test_a_history_is_checked_and_mended_in_its_own_shape(check, wrap):
    ran = check(wrap(BROKEN), "--json")
    assert (ran.code, sorted(places(ran))) == (1, ["messages.1", "messages.2.content.0"])
    assert check(wrap(BROKEN), "--fix", "-o", "out.json").code == 0
    mended = json.loads(Path("out.json").read_bytes())
    messages = mended if wrap is list else mended["messages"]
    assert (mended, messages[:2], check_history(messages)) == (wrap(messages), BROKEN[:2], [])
    assert json.loads(Path("in.json").read_bytes()) == wrap(BROKEN)


def test_what_a_fix_cannot_mend_still_fails(check):
    ran = check(request(BROKEN, tools=[WEATHER], tool_choice={"type": "any"}), "--fix", "-o", "out.json")
    assert (ran.code, "tool_choice" in ran.err) == (1, True)
    ran = check([HELLO, {"role": "tool", "content": "x"}], "--fix", "-o", "none.json")
    assert (ran.code, "messages.1" in ran.err, Path("none.json").exists()) == (1, True, False)


def test_the_input_is_replaced_only_by_force(check):
    ran = check(BROKEN, "--fix", "-o", "./in.json")
    assert (ran.code, json.loads(Path("in.json").read_bytes())) == (2, BROKEN)
    assert check(BROKEN, "--fix").code == 2
    assert check(BROKEN, "--fix", "-o", "in.json", "--force").code == 0
    assert check_history(json.loads(Path("in.json").read_bytes())) == []


def test_what_depends_on_the_headers_is_a_warning(check):
    old, new = (check(request(temperature=0), "--json", "--model", f"claude-sonnet-{v}") for v in ("4-5", "5-6"))
    assert (old.code, places(old, "warning"), new.code, places(new)) == (0, ["temperature"], 1, ["temperature"])
    thinking = request(model="claude-sonnet-4-5", thinking={"type": "enabled", "budget_tokens": 2000})
    assert (check(thinking).code, check(thinking, "--beta", "interleaved-thinking-2025-05-14").code) == (1, 0)
    long = request([HELLO | {"content": "word " * 200_000}], model="claude-haiku-4-5")
    assert places(check(long, "--json"), "warning") == ["messages"]


def test_half_an_emoji_is_found_and_mended(check):
    cut = [HELLO | {"content": "Fine \ud83d"}]
    assert places(check(cut, "--json", "--fix", "-o", "out.json")) == ["messages.0.content"]
    assert json.loads(Path("out.json").read_bytes())[0]["content"] == "Fine \ufffd"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(check, encoding):
    text = json.dumps([WEATHER], indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert check(text.encode(encoding), "--fix", "-o", "out.json").code == 0
    assert json.loads(Path("out.json").read_bytes()) == [WEATHER]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('[\n"café"]'.encode("cp1252"), "line 2 is not UTF-8"),
        (b'[{"name": "a"},\n}', "line 2, column 1"),
        (b'{"tools": [], "tools": [1]}', "twice"),
        (b'{"messages": [NaN]}', "NaN"),
        (b'{"messages": [1e999]}', "1e999"),
        (b"[" * 500 + b"]" * 500, "nests"),
        (b"[" * 100_000, "nests"),
        (b'{"mcpServers": {}}', "no tools and no messages"),
        (b"", "not JSON (it is empty)"),
        (b"```json\n[]\n```", "Markdown fence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(check, data, cause):
    ran = check(data)
    assert (ran.code, cause in ran.err) == (2, True)


@pytest.mark.parametrize("odd", [None, 7, "x", [], [None], {}, {"type": 7}, [{"name": [], "input_schema": 7}]], ids=str)
def test_no_shape_gives_a_traceback(check, odd):
    tools = [WEATHER | {key: odd} for key in (*WEATHER, "type", "function", "strict", "input_examples")]
    for document in [*(request() | {key: odd} for key in ("model", "messages", "tools", "betas")), [odd, *tools]]:
        assert check(document, "--fix", "-o", "out.json").code in (0, 1)


def test_the_file_cannot_steer_the_terminal(check):
    ran = check([{"name": NASTY, "input_schema": {"type": "object", "properties": {NASTY: {}}}}])
    assert (ran.code, set(ran.out) & set("\x1b\x07\x08\x9b\u202e")) == (1, set())


def test_no_request_that_the_api_took_is_an_error(check, corpus):
    last = [recording["exchanges"][-1] for recording in corpus("exchanges")]
    taken = [exchange["request"] for exchange in last if exchange["status"] == 200]
    assert len(taken) > 200
    assert [error for body in taken for error in found(check(body, "--json"), "error")] == []


def test_real_servers_draw_few_warnings_and_can_be_fixed(check, corpus):
    servers, confused = defaultdict(list), 0
    for tool in corpus("tools"):
        if tool["kind"] == "mcp":
            servers[tool["source"], tool["server"]].append({key: tool[key] for key in WEATHER})
    unfixed = []
    for (_, server), tools in servers.items():
        ran = check(tools, "--json", "--fix", "-o", "out.json")
        confused += sum("confuse" in message for _, message in found(ran, "warning"))
        unfixed += [server] * ran.code
    assert confused <= 5
    assert len(unfixed) <= 1  # Its `properties` is itself a schema.


def test_an_openai_function_needs_no_parameters(check):
    bare = {"name": "now", "description": "The time."}
    assert check({"functions": [bare]}).code == check([bare, other_form("weather", "parameters")]).code == 0
    assert places(check([bare, WEATHER], "--json")) == ["tools.0.input_schema"]


def test_what_is_left_over_from_another_api_is_an_error_and_a_typo_a_warning(check):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    tools = [WEATHER | {"title": "Weather"}]
    ran = check(request([picture], tools=tools, response_format={}, max_token=5), "--json")
    assert (ran.code, sorted(places(ran))) == (1, ["messages.0.content.0", "response_format", "tools.0.title"])
    assert places(ran, "warning") == ["max_token"]
    assert check(tools, "--fix", "-o", "out.json").code == 0
    assert json.loads(Path("out.json").read_text()) == [WEATHER]
