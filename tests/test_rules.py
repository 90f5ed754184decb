"""Each rule on tools and requests fires at its place, and none on a request that the API accepted."""

import json
import random
import subprocess
import sys

import pytest
from test_history import (
    ASK,
    CALLED,
    IMAGE,
    LONG,
    REFERENCE,
    REMOVAL,
    RUNNING,
    SEARCH,
    SHORT,
    assistant,
    result,
    spoil,
    system,
    text,
    use,
    user,
)

from toolturn.wire.definitions import check_caps, check_tools
from toolturn.wire.rules import check_request

NEW, OLD = "claude-sonnet-5-6", "claude-sonnet-4-5"
MARK = {"type": "ephemeral"}
CODE = "code_execution_20260120"
WAIT = {"type": "wait_20261101", "name": "wait"}
RUNNER = {"type": CODE, "name": "code_execution"}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
INLINE = ["inline-tools-2026-09-15"]


def shape(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def tool(name="f", schema=None, **more):
    return {"name": name, "input_schema": schema or shape(), **more}


def strict(x):
    return tool(schema=shape(x=x), strict=True)


def addition(definition):
    return system({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}})


def check(version="2026-10-21", betas=(), **body):
    body = {"model": NEW, "max_tokens": 2000, "messages": [ASK], "tools": [tool()]} | body
    return check_request(body, version=version, betas=betas)


X = "0.input_schema.properties.x"


@pytest.mark.parametrize(
    ("tools", "place", "words"),
    [
        ([tool("a.b")], "0.name", "pattern"),
        ([tool("a\n")], "0.name", "pattern"),
        ([tool("a" * 129)], "0.name", "pattern"),
        ([tool("wait"), WAIT], "1.name", "must be unique"),
        ([WAIT | {"name": "sleep"}], "0.name", "'wait'"),
        (["f"], "0", "dictionary"),
        ([{"name": "f"}], "0.input_schema", "Field required"),
        ([{"type": "function", "function": {}}], "0.type", "not a tool type"),
        ([tool(schema={"type": "array"})], "0.input_schema.type", "'object'"),
        ([tool(schema=shape() | {"anyOf": [{}]})], "0.input_schema", "at the top level"),
        ([tool(schema=shape(**{"a b": {}}))], "0.input_schema.properties", "Property keys"),
        ([tool(schema=shape(x={"type": "float"}))], "0.input_schema", "draft 2020-12"),
        ([tool(schema=shape(x={"$ref": "#/$defs/gone"}))], "0.input_schema", "draft 2020-12"),
        ([tool(input_examples=[{}, {"x": 1}])], "0.input_examples.1", "does not match"),
        ([RUNNER | {"input_examples": []}], "0.input_examples", "Extra inputs"),
        ([tool(allowed_callers=["anyone"])], "0.allowed_callers.0", "'direct'"),
        ([tool(allowed_callers=[CODE], strict=True)], "0", "`strict`"),
        ([tool(schema=shape(x={"$ref": "#"}), allowed_callers=[CODE])], "0.input_schema", "Recursive"),
        ([tool(defer_loading=True)], "", "All tools are deferred"),
        ([tool(), tool("g", defer_loading=True, cache_control=MARK)], "1", "cache_control"),
        ([strict({"$ref": "#"})], "0.input_schema", "Recursive"),
        ([strict({"type": "object"})], X, "additionalProperties"),
        ([strict({"type": "integer", "minimum": 0})], X, "'minimum'"),
        ([strict({"type": "array", "items": {"oneOf": [{}]}})], f"{X}.items", "'oneOf'"),
        ([strict({"type": "array", "minItems": 2})], X, "minItems"),
        ([strict({"type": "string", "format": "regex"})], X, "format"),
        ([strict({"type": "string", "anyOf": [{}]})], X, "beside"),
        ([strict({"enum": [[1]]})], X, "'enum'"),
        ([strict({"type": "string", "pattern": "(?=a)a"})], X, "lookaround"),
        ([strict({"allOf": [{"type": "string"}, {"type": "integer"}]})], X, "conflicting"),
        ([strict({"allOf": [{}, {"anyOf": [{}]}]})], X, "several members"),
    ],
)
def test_each_tool_rule_fires_once_at_its_place(tools, place, words):
    (problem,) = check_tools(tools)
    assert problem.path == f"tools.{place}".rstrip(".")
    assert words in problem.message


def test_data_that_looks_like_a_keyword_is_not_one():
    pattern = {"type": "string", "pattern": r"\\b[(?=]"}
    schema = shape(minimum={"$ref": "#/$defs/p"}, oneOf={"$ref": "#/$defs/p", "default": {"not": 1}})
    assert check_tools([tool(schema=schema | {"$defs": {"p": pattern}}, strict=True)], OLD) == []


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    (problem,) = check_tools([tool(schema=shape(x={"$ref": file.as_uri()}))])
    assert "cannot fetch" in problem.message


@pytest.mark.parametrize(("model", "cap"), [(OLD, 20), (NEW, 256)])
def test_strict_tools_are_capped_by_model(model, cap):
    tools = [tool(f"t{n}", strict=True) for n in range(cap + 1)]
    assert check_caps(tools[1:], model) == []
    assert "Too many strict tools" in check_caps(tools, model)[0].message


@pytest.mark.parametrize(("kind", "cap", "words"), [("string", 24, "optional"), (["string", "null"], 16, "union")])
def test_parameter_caps_count_tools_and_output_together(kind, cap, words):
    tools = [tool(schema=shape(**{f"p{n}": {"type": kind} for n in range(cap)}), strict=True)]
    assert check_caps(tools, OLD) == check_caps(tools, NEW, shape(x={"type": kind})) == []
    assert words in check_caps(tools, OLD, shape(x={"type": kind}))[0].message


def test_deferred_tools_are_capped():
    tools = [tool(f"t{n}", defer_loading=n > 0) for n in range(10_002)]
    assert check_caps(tools[:-1], NEW) == []
    assert check_caps(tools, NEW)[0].code == "available_tools_limit_exceeded"


def test_the_caps_need_no_schema_library():
    code = f"import sys, toolturn.wire.rules as r; r.check_caps([{strict({})}], {OLD!r}); print(*sys.modules)"
    assert "jsonschema_rs" not in subprocess.check_output([sys.executable, "-c", code], text=True)


FROM_CODE = [ASK, assistant(use(caller={"type": CODE, "tool_id": "srv"})), user(result())]
FORCE = {"type": "tool", "name": "f"}
ONE_CALL = {"type": "auto", "disable_parallel_tool_use": True}
OPEN_FORMAT = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
HUGE = IMAGE | {"source": IMAGE["source"] | {"data": "A" * (10 * 2**20 + 4)}}

REFUSED = [
    ({"max_tokens": "1"}, "max_tokens", "integer"),
    ({"max_tokens": -1}, "max_tokens", "greater than"),
    ({"max_tokens": 128_001}, "max_tokens", "128001 > 128000"),
    ({"messages": []}, "messages", "at least one"),
    ({"messages": CALLED, "model": OLD}, "messages.1", "without `tool_result`"),
    ({"system": [text("")]}, "system.0", "non-empty"),
    ({"tool_choice": "auto"}, "tool_choice", "dictionary"),
    ({"tool_choice": {"type": "required"}}, "tool_choice.type", "Input should be"),
    ({"tool_choice": ONE_CALL | {"type": "none"}}, "tool_choice.disable_parallel_tool_use", "Extra"),
    ({"tool_choice": FORCE}, "tool_choice", "not supported for this model"),
    ({"tool_choice": FORCE, "model": OLD, "thinking": BUDGET}, "tool_choice", "Thinking may not"),
    ({"tool_choice": FORCE | {"name": "g"}, "model": OLD}, "tool_choice.name", "not found"),
    ({"tool_choice": {"type": "any"}, "model": OLD, "tools": []}, "tool_choice", "providing tools"),
    ({"tool_choice": FORCE, "model": OLD, "tools": [tool(allowed_callers=[CODE])]}, "tool_choice.name", "direct"),
    ({"tool_choice": ONE_CALL, "tools": [tool(allowed_callers=[CODE])]}, "tool_choice", "programmatic"),
    ({"temperature": 0, "model": OLD}, "temperature", "API version"),
    ({"top_k": 1, "version": "2023-06-01"}, "top_k", "this model"),
    ({"thinking": BUDGET}, "thinking.type", "effort"),
    ({"thinking": BUDGET | {"budget_tokens": 1}, "model": OLD}, "thinking.budget_tokens", "1024"),
    ({"thinking": BUDGET, "model": OLD, "max_tokens": 1024}, "max_tokens", "budget_tokens"),
    ({"messages": [ASK, assistant("The")]}, "messages.1", "prefill"),
    ({"messages": [ASK, system("rule")], "model": OLD}, "messages.1", "role 'system'"),
    ({"tools": [tool(cache_control=MARK)], "system": [SHORT] * 3, "cache_control": MARK}, "cache_control", "Found 5"),
    ({"tools": [tool(cache_control=MARK)], "system": [LONG]}, "system.0.cache_control.ttl", "must not come after"),
    ({"messages": [*CALLED, user(result(content=[REFERENCE]))], "tools": []}, "messages.2.content.0.content.0", "'f'"),
    ({"messages": [*CALLED, user(RUNNING)]}, "messages.2.content.0", "entry for the wait tool"),
    ({"messages": [*CALLED, user(RUNNING)], "tools": [WAIT]}, "messages.2.content.0.status", "custom tool"),
    ({"tools": [WAIT], "model": OLD}, "tools", "wait tool"),
    ({"messages": [ASK, system(REMOVAL)]}, "messages.1.content.0", "beta"),
    ({"messages": [ASK, system(REMOVAL)], "betas": INLINE, "tools": []}, "messages.1.content.0.tool", "not found"),
    ({"messages": [ASK, addition(RUNNER | {"name": "f"})], "betas": INLINE}, "messages.1.content.0.tool", "already"),
    ({"messages": [ASK, addition(tool("!"))], "betas": INLINE}, "messages.1.content.0.tool.definition.name", "pattern"),
    ({"messages": FROM_CODE}, "container", "required"),
    ({"container": "c"}, "container", "code execution tool"),
    ({"container": {"id": "c"}, "tools": [RUNNER]}, "container", "string"),
    ({"output_config": OPEN_FORMAT}, "output_config.format.schema", "additionalProperties"),
    ({"messages": [user(*[IMAGE] * 101)], "model": OLD}, "messages.0.content.100", "too many images"),
    ({"messages": [user(HUGE)]}, "messages.0.content.0.source", "exceeds"),
]

ACCEPTED = [
    {"model": "local", "temperature": 0, "max_tokens": 10**6, "tool_choice": FORCE, "messages": [ASK, assistant("A")]},
    {"model": OLD, "temperature": 0, "version": "2023-06-01"},
    {"model": "claude-sonnet-5", "messages": [ASK, system("rule")]},
    {"messages": [ASK, assistant(SEARCH)]},
    {"messages": [*CALLED, user(RUNNING)], "tools": [tool(), WAIT]},
    {"messages": FROM_CODE, "container": "c", "tools": [tool(allowed_callers=[CODE])]},
    {"messages": [ASK, addition(tool()), system(REMOVAL)], "tools": [], "betas": INLINE},
    {"system": [LONG] * 3, "messages": [user(SHORT)], "cache_control": MARK},
]


@pytest.mark.parametrize(("changes", "path", "words"), REFUSED)
def test_each_request_rule_fires_once_at_its_place(changes, path, words):
    (problem,) = check(**changes)
    assert problem.path == path
    assert words in problem.message


@pytest.mark.parametrize("changes", ACCEPTED)
def test_near_misses_pass(changes):
    assert check(**changes) == []


def test_a_malformed_request_gives_problems_not_exceptions(rounds=3000):
    assert [problem.path for problem in check_request({})] == ["model", "max_tokens", "messages"]
    rng = random.Random(1)
    nested = {"allOf": [{"enum": [1]}, {"$ref": "#/properties/y"}], "pattern": "a", "required": ["y"]}
    base = {"model": NEW, "max_tokens": 2000, "messages": [ASK], "tools": [tool()]}
    cases = [*ACCEPTED, *(row[0] for row in REFUSED[:-2]), *[{"model": OLD, "tools": [strict(nested)]}] * 5]
    refused = 0
    for _ in range(rounds):
        body = json.loads(json.dumps(base | rng.choice(cases)))
        spoil(body, rng)
        refused += bool(check_request(body, betas=INLINE))
    assert refused > rounds / 2


def test_no_false_alarm_on_requests_that_the_api_accepted(corpus):
    accepted = [e for recording in corpus("exchanges") for e in recording["exchanges"] if e["status"] == 200]
    assert len(accepted) == 416
    for exchange in accepted:
        betas = INLINE if exchange.get("betas_unknown") else exchange["betas"]
        assert check_request(exchange["request"], version="2023-06-01", betas=betas) == []
