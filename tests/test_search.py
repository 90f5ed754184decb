import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolturn import Agent, Context, DefinitionError, Tool, ToolturnError
from toolturn.search import ToolIndex
from toolturn.testing import FakeAPI, call, thinking

semantic = pytest.mark.skipif(os.environ.get("TOOLTURN_SEMANTIC") != "1", reason="TOOLTURN_SEMANTIC is not 1")
BM25 = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}


def make(name, description="", properties=None, **options):
    schema = {"type": "object", "properties": properties or {}}
    definition = {"name": name, "description": description, "input_schema": schema}
    return Tool.from_definition(definition, lambda input: f"ran {name}", **options)


def crowd(count):
    return [make(f"report_{n}", f"Report number {n}.") for n in range(count)]


def names(tools):
    return [tool.source_name for tool in tools]


def real(definitions):
    """The first valid definition of each name."""
    first = {}
    for each in definitions:
        if each["name"] not in first:
            with suppress(DefinitionError):
                first[each["name"]] = Tool.from_definition(each, lambda input: "ok")
    return list(first.values())


TOOLS = [
    make("get_weather", "The forecast for a town."),
    make("listPullRequests", "On GitHub."),
    make("HTTPServerStatus"),
    make("billing.refund-order", "Gives money back."),
    make("convert", "Changes a unit.", {"to": {"enum": ["kelvin", 3]}, "how": {"properties": {"roundingMode": {}}}}),
    make("ship", "", {"box": {"type": "array", "items": {"description": "A fragile parcel."}}}),
    make("zh", "查询股票的最新价格"),
    make("ja", "カレンダーに予定を追加します"),
    make("ko", "에어컨을 켭니다"),
    make("th", "จองโรงแรมในกรุงเทพ"),
    make("ru", "Отправляет сообщение пользователю"),
    make("hi", "किताब खोजें"),
    make("de", "Berechnet die Einkommensteuer für eine Straße"),
    make("fr", "Réserve un café"),
]
INDEX = ToolIndex(TOOLS)


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("forecasts", "get_weather"),
        ("forcast", "get_weather"),
        ("getWeather", "get_weather"),
        ("\uff37\uff25\uff21\uff34\uff28\uff25\uff32", "get_weather"),
        ("pull_request", "listPullRequests"),
        ("github", "listPullRequests"),
        ("http", "HTTPServerStatus"),
        ("refunding", "billing.refund-order"),
        ("kelvin", "convert"),
        ("rounding", "convert"),
        ("parcels", "ship"),
        ("股票价格是多少", "zh"),
        ("予定", "ja"),
        ("에어컨 켜줘", "ko"),
        ("โรงแรม", "th"),
        ("ОТПРАВИТЬ", "ru"),
        ("किताब", "hi"),
        ("Steuer", "de"),
        ("STRASSE", "de"),
        ("cafe", "fr"),
        ("cafe\u0301", "fr"),
        ('NOT weather AND name:"( [a TO *', "get_weather"),
        ("-weather^2 \\ \x00 \ud800", "get_weather"),
    ],
)
def test_finds_any_spelling_language_and_part_of_a_definition(query, name):
    assert names(INDEX.search(query, 1)) == [name]


@pytest.mark.parametrize("query", ["", " \n", "*", ".*", "the", "zzzzqq", pytest.param("q" * 1_000_000, id="huge")])
def test_a_query_with_nothing_in_common_finds_nothing(query):
    assert INDEX.search(query) == []


@given(st.text(st.characters(exclude_categories=())), st.integers(0, 10**30))
def test_any_text_is_a_query(query, k):
    found = names(INDEX.search(query, k))
    assert len(set(found)) == len(found) <= k


def test_a_name_comes_before_better_scoring_tools():
    rivals = [make(f"get_user_{n}", "Get user. Get a user, it, user.") for n in range(20)]
    index = ToolIndex([*rivals, make("get_user", "Other words. " * 50), make("Get_User"), make("it"), make("a.b c")])
    for name in ("get_user", "Get_User", "it", "a.b c"):
        assert names(index.search(name, 1)) == [name]
    assert names(index.search(index.search("a.b c")[0].name, 1)) == ["a.b c"]
    assert names(index.search("load `get_user_17`, get_user_9.", 2)) == ["get_user_17", "get_user_9"]
    assert "it" not in names(index.search("get it for the user"))


def test_ties_keep_the_given_order_in_every_thread():
    index = ToolIndex(crowd(300))
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(index.search, ["number"] * 16):
            assert names(found) == [f"report_{n}" for n in range(5)]


def test_edges_and_bad_arguments():
    assert ToolIndex([]).search("weather") == INDEX.search("weather", 0) == []
    for arguments in [(None,), (b"weather",), ("weather", -1), ("weather", 2.5)]:
        with pytest.raises(ToolturnError, match="a text and a count"):
            INDEX.search(*arguments)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DefinitionError, match=r'pip install "toolturn\[semantic\]"'):
        Agent("claude-sonnet-5-6", tools=crowd(101), search="semantic", base_url="http://127.0.0.1:1")


@pytest.mark.parametrize(("hybrid", "floor"), [(False, 0.87), pytest.param(True, 0.93, marks=semantic)])
def test_recall_on_questions_from_users(corpus, hybrid, floor):
    questions = [each for each in corpus("tool-selection") if each["category"].startswith("live_")]
    index = ToolIndex(real(tool for each in questions for tool in each["tools"]), semantic=hybrid)
    found = [(set(each["expected_tools"]), names(index.search(each["query"]))) for each in questions]
    assert mean(len(wanted.intersection(hits)) / len(wanted) for wanted, hits in found) >= floor


@semantic
def test_meaning_finds_what_words_do_not():
    assert INDEX.search("is it raining") == []
    index = ToolIndex(TOOLS, semantic=True)
    assert names(index.search("is it raining", 1)) == ["get_weather"]
    assert names(index.search("zh", 1)) == ["zh"]
    assert len(index.search("\ud800 [SEP] " * 10_000)) == 5


@semantic
def test_a_model_in_a_folder(tmp_path):
    from huggingface_hub import hf_hub_download

    with pytest.raises(DefinitionError, match="no folder"):
        ToolIndex(TOOLS, semantic=tmp_path / "none")
    index = ToolIndex(TOOLS, semantic=tmp_path)
    with pytest.raises(DefinitionError, match=r"tokenizer\.json and onnx/model\.onnx"):
        index.search("is it raining")
    (tmp_path / "onnx").mkdir()
    for name, source in [("tokenizer.json", "tokenizer.json"), ("onnx/model.onnx", "onnx/model_quantized.onnx")]:
        (tmp_path / name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", source))
    assert names(index.search("is it raining", 1)) == ["get_weather"]


@pytest.fixture
def sent(make_agent):
    """The names of the loaded and of the deferred tools in an accepted request."""

    async def send(tools, script=("Hello.",), **settings):
        with FakeAPI(list(script)) as api:
            await make_agent(api, tools=tools, **settings).run("Hi")
        tools = api.requests[0]["tools"]
        return [[each["name"] for each in tools if ("defer_loading" in each) is flag] for flag in (False, True)]

    return send


def result(api, turn):
    return api.requests[turn]["messages"][-1]["content"][0]["content"]


async def test_a_hundred_tools_are_loaded_and_more_are_deferred(sent):
    tools = crowd(101)
    assert await sent(tools[:100]) == [names(tools[:100]), []]
    assert await sent(tools) == [["search_tools"], names(tools)]
    assert await sent(tools, search=False) == [names(tools), []]
    assert not any("defer_loading" in tool.definition for tool in tools)


async def test_single_tools_can_be_deferred(sent):
    raw = Tool.from_definition(
        {"name": "c", "input_schema": {"type": "object"}, "defer_loading": True}, lambda input: 1
    )
    tools = [make("a"), make("b", defer=True), raw]
    assert await sent(tools) == [["a", "search_tools"], ["b", "c"]]
    assert await sent(tools, model="claude-sonnet-4-0") == [["a", "b", "c"], []]


async def test_some_tools_stay_loaded(sent):
    bash = Tool.from_definition({"type": "bash_20250124", "name": "bash"}, lambda input: "")
    web = {"type": "web_search_20250305", "name": "web_search", "defer_loading": True}
    cached, forced = make("cached", cache_control={"type": "ephemeral"}, defer=True), make("forced")
    tools = [bash, web, cached, forced, make("read_result"), *crowd(101)]
    loaded, _ = await sent(tools, [call("forced"), "Done."], model="claude-sonnet-4-5", tool_choice=forced)
    assert loaded == ["bash", "web_search", "cached", "forced", "read_result", "search_tools"]


@pytest.mark.parametrize("model", ["claude-sonnet-4-0", "local-model"])
async def test_a_model_without_the_feature_gets_every_tool(sent, model):
    assert await sent(crowd(101), model=model) == [names(crowd(101)), []]


async def test_the_apis_search_replaces_ours(sent):
    assert await sent([BM25, *crowd(101)]) == [[BM25["name"]], names(crowd(101))]


async def test_the_search_tool_takes_a_free_name(sent):
    loaded, _ = await sent([make("search_tools"), make("search_tools_", defer=True)])
    assert loaded == ["search_tools", "search_tools__"]


@pytest.mark.both_transports
async def test_search_then_call_with_one_prefix(make_agent):
    script = [
        [thinking("Which tool?"), call("search_tools", query="zzzz")],
        call("search_tools", query="forecast"),
        call("get_weather"),
        "Cold.",
    ]
    with FakeAPI(script) as api:
        run = await make_agent(api, tools=[*crowd(150), *TOOLS]).run("How is Oslo?")
    assert run.output == "Cold."
    assert "No tool matches" in result(api, 1)
    assert result(api, 2) == [{"type": "tool_reference", "tool_name": "get_weather"}]
    assert result(api, 3) == "ran get_weather"
    assert all(request["tools"] == api.requests[0]["tools"] for request in api.requests)
    assert "164 tools to load. Common words in their names: report, weather," in str(api.requests[0]["tools"][-1])


async def test_withdrawn_tools_are_left_out_of_that_run_only(make_agent):
    def retire(ctx: Context) -> None:
        ctx.remove_tools("report_0", "report_1")

    search = call("search_tools", query="number")
    with FakeAPI([call("retire"), search, "Done.", search, "Done."]) as api:
        agent = make_agent(api, tools=[retire, *crowd(101)])
        await agent.run("Go")
        await agent.run("Again")
    assert [block["tool_name"] for block in result(api, 2)] == [f"report_{n}" for n in range(2, 7)]
    assert [block["tool_name"] for block in result(api, 4)] == [f"report_{n}" for n in range(5)]


def test_bytes_are_the_same_in_every_process_and_nothing_is_imported_early():
    program = """
import json, sys
from toolturn import Agent, Context, Tool
from toolturn.testing import FakeAPI, call
tools = [Tool.from_definition({"name": f"verb{n % 7}_noun{n}"}, lambda input: 1) for n in range(120)]
with FakeAPI([call("search_tools", query="verb3 or verb5 noun"), "Done."]) as api:
    agent = Agent("claude-sonnet-5-6", tools=tools, base_url=api.url)
    assert not {"tantivy", "numpy"} & sys.modules.keys()
    agent.run_sync("Go")
print(json.dumps([api.requests[1]["tools"], api.requests[1]["messages"][-1]["content"][0]["content"]]))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert len(json.loads(first)[1]) == 5


async def test_five_searches_load_a_tenth_of_500_real_tools(corpus, make_agent):
    tools = random.Random(0).sample(real(each for each in corpus("tools") if each["kind"] == "mcp"), 500)
    queries = ["create a pull request", "read a file", "search the web", "run a SQL query", "take a screenshot"]
    with FakeAPI([*(call("search_tools", query=query) for query in queries), "Done."]) as api:
        run = await make_agent(api, tools=tools).run("Go")
    found = [block["tool_name"] for turn in range(1, 6) for block in result(api, turn)]
    sizes = {each["name"]: len(json.dumps(each)) for each in api.requests[-1]["tools"]}
    loaded = [each["name"] for each in api.requests[-1]["tools"] if not each.get("defer_loading")]
    assert len(found) == 25
    assert run.usage.total_tokens > sum(sizes[name] for name in found) / 5  # What is found is billed.
    assert sum(sizes[name] for name in loaded + found) * 10 <= len(json.dumps([tool.definition for tool in tools]))


@semantic
async def test_an_agent_names_its_model_and_outlives_a_broken_one(make_agent, tmp_path, caplog):
    tools = [make("get_weather", "The forecast for a town."), *crowd(101)]
    for model, query in [("Xenova/all-MiniLM-L6-v2", "is it raining"), (tmp_path, "forecast")]:
        with FakeAPI([call("search_tools", query=query)] * 2 + ["Done."]) as api:
            await make_agent(api, tools=tools, search=model).run("Go")
        assert result(api, 1)[0] == result(api, 2)[0] == {"type": "tool_reference", "tool_name": "get_weather"}
    assert caplog.text.count("by their words alone") == 1
    for model, message in [(tmp_path / "none", "no folder"), ("semantc", "search must be"), (True, "search must be")]:
        with pytest.raises(DefinitionError, match=message):
            make_agent(api, tools=tools, search=model)


async def test_a_history_can_refer_to_a_tool_that_the_agent_no_longer_has(make_agent):
    weather, refund = make("weather", "The forecast.", defer=True), make("refund", "Pay back.", defer=True)
    hits = [{"type": "tool_reference", "tool_name": name} for name in ("weather", "refund")]
    served = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": BM25["name"], "input": {"query": "all"}},
        {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": {"tool_references": hits}},
    ]
    with FakeAPI([[*served, call("search_tools", query="forecast")], "Found.", "Gone."]) as api:
        first = await make_agent(api, tools=[weather, refund]).run("Look")
        later = await make_agent(api, tools=[refund]).run("And now?", history=first)
    assert later.messages[1]["content"][1]["content"]["tool_references"] == hits[1:]
    assert "no longer available" in later.messages[2]["content"][0]["content"]
