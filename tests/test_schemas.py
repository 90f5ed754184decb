"""Any JSON definition is sent in a form that the API accepts, and input is judged by the original."""

import copy
import http.server
import json
import threading

import jsonschema_rs
import pytest

from toolturn import Context, DefinitionError, Tool, ToolError
from toolturn.tools.arguments import Checker
from toolturn.tools.schemas.drafts import read
from toolturn.wire.definitions import check_tools

DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
INT, TEXT = {"type": "integer"}, {"type": "string"}


def echo(input):
    return input


def raw(schema, name="raw", **options):
    made = Tool.from_definition({"name": name, "input_schema": schema}, echo, **options)
    assert check_tools([made.definition]) == []
    return made


def sent(made):
    return made.definition["input_schema"]


def accepts(made, input):
    try:
        return made.validate(input) == input
    except ToolError:
        return False


def test_every_corpus_tool_is_legal_or_refused_by_name(corpus):
    refused, names = [], {}
    for entry in corpus("tools"):
        try:
            made = Tool.from_definition(entry, echo)
        except DefinitionError as error:
            assert entry["name"] in str(error) and "properties/" in str(error)
            refused.append(entry["name"])
        else:
            assert check_tools([made.definition]) == [], entry["id"]
            assert names.setdefault(made.name, entry["name"]) == entry["name"]
    # Each has a whole schema where its map of properties belongs.
    assert sorted(refused) == ["get_gem_owners", "get_gem_reverse_dependencies", "get_rubygem_info", "search_rubygems"]


def test_the_json_schema_suite_before_and_after_the_upgrade(corpus):
    cases, differ = 0, []
    for group in corpus("json-schema-suite"):
        schema = group["schema"]
        schema = {"$schema": DRAFTS[group["draft"]]} | schema if isinstance(schema, dict) else schema
        upgraded, original = read(schema)
        checker = Checker(upgraded, {}, original)
        for case in group["tests"]:
            cases += 1
            value, problems = checker.check(case["data"])
            untouched = json.dumps(value) == json.dumps(case["data"])
            assert (not problems and untouched) == case["valid"], (group["description"], case["description"])
            assert problems or original.is_valid(value)
            if jsonschema_rs.Draft202012Validator(upgraded).is_valid(case["data"]) != case["valid"]:
                differ.append(json.dumps(schema))
    assert cases == 2743
    # What is sent resolves a dynamic reference once, not for each path that leads to it.
    assert all("$dynamicRef" in schema for schema in differ)


def test_a_legal_definition_is_sent_as_it_is_and_never_shared():
    schema = {"type": "object", "title": "T", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": dict(INT)}}
    definition = {"name": "t", "description": "D.", "input_schema": schema, "input_examples": [{"a": 1}]}
    before = copy.deepcopy(definition)
    made = Tool.from_definition(definition, echo)
    assert made.definition == definition == before
    schema["$defs"]["A"]["type"] = "string"
    definition["input_examples"].clear()
    assert made.with_options(timeout=1).definition == made.definition == before
    assert made.source_schema == before["input_schema"] and accepts(made, {"a": 1})


def test_openai_and_mcp_forms():
    schema = {"type": "object", "properties": {"a": INT}}
    for definition in (
        {"type": "function", "function": {"name": "t", "description": "D.", "parameters": schema}},
        {"type": "function", "name": "t", "description": "D.", "parameters": schema, "strict": None},
        {"name": "t", "description": "D.", "inputSchema": schema, "outputSchema": {}, "annotations": {}},
    ):
        assert Tool.from_definition(definition, echo).definition == {
            "name": "t",
            "description": "D.",
            "input_schema": schema,
        }
    bare = Tool.from_definition({"name": "t", "description": None}, echo)
    assert bare.definition == {"name": "t", "input_schema": {"type": "object", "properties": {}}}


def test_anthropic_defined_tools_and_toolsets():
    for definition, name, toolset in [
        ({"type": "bash_20250124", "name": "bash"}, "bash", False),
        ({"type": "computer_20251124", "name": "computer", "display_width_px": 800}, "computer", False),
        ({"type": "browser_toolset_20260801", "cache_control": {"type": "ephemeral"}}, "browser", True),
    ]:
        made = Tool.from_definition(definition, echo)
        assert (made.definition, made.name, made.toolset, made.exclusive) == (definition, name, toolset, True)
        assert accepts(made, {"anything": ["1"]})
        assert not made.with_options(exclusive=False).exclusive
        with pytest.raises(DefinitionError, match="fixes the name"):
            made.with_options(name="other")


def test_a_handler_gets_one_dict_and_the_context_if_it_asks():
    def second(input, ctx: Context[int]):
        return input, ctx.deps

    def keyword(input, *, ctx: "Context"):
        return input, ctx.deps

    for handler in (second, keyword):
        made = Tool.from_definition({"name": "t"}, handler)
        assert made.takes_context and made.invoke({"a": 1}, Context(7)) == ({"a": 1}, 7)
    assert Tool.from_definition({"name": "t"}, lambda input, n=1: n).invoke({}, Context(7)) == 1
    assert Tool.from_definition({"name": "t"}, json.dumps).invoke({}) == "{}"
    assert Tool.from_definition({"name": "t"}, str).invoke({}) == "{}"
    for handler in (lambda: 1, lambda a, b: 1, lambda **input: 1):
        with pytest.raises(DefinitionError, match="one dict"):
            Tool.from_definition({"name": "t"}, handler)


def test_a_default_can_be_read_but_is_not_passed_on_as_if_the_model_had_sent_it():
    made = raw({"properties": {"force": {"type": "boolean", "default": True}}})
    input = made.validate({})
    assert (input["force"], input.get("force"), input.get("other", 1)) == (True, True, 1)
    assert made.invoke(input) == {}


@pytest.mark.parametrize(
    ("old", "new", "good", "bad"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}, 1, 0),
        ({"maximum": 0, "exclusiveMaximum": False}, {"maximum": 0}, 0, 1),
        ({"items": [INT], "additionalItems": False}, {"prefixItems": [INT], "items": False}, [1], [1, 2]),
        ({"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": {}}, "required": ["a"]}, {"a": 1}, {}),
        ({"type": "object", "properties": [], "required": None}, {"type": "object", "properties": {}}, {}, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("declared", [{}, *({"$schema": uri} for uri in DRAFTS.values())], ids=["none", *DRAFTS])
def test_an_older_spelling_is_understood_whatever_is_declared(old, new, good, bad, declared):
    made = raw(declared | {"type": "object", "properties": {"x": old}})
    assert sent(made) == {"type": "object", "properties": {"x": new}}
    assert accepts(made, {"x": good}) and not accepts(made, {"x": bad})


def test_a_declared_draft_decides_what_a_keyword_means():
    schema = {"properties": {"x": {"$ref": "#/definitions/n", "maximum": 1}}, "definitions": {"n": INT}}
    assert accepts(raw(schema | {"$schema": DRAFTS["draft7"]}), {"x": 2})
    assert not accepts(raw(schema), {"x": 2})
    assert not accepts(raw({"properties": {"x": {"const": 1, "minimum": 0, "exclusiveMinimum": True}}}), {"x": 2})


def test_an_undeclared_draft_is_told_from_the_keywords():
    assert not accepts(raw({"properties": {"n": INT, "next": {"$recursiveRef": "#"}}}), {"next": {"n": "z"}})
    made = raw({"properties": {"x": {"id": "x.json", "items": {"$ref": "#/definitions/n"}}}, "definitions": {"n": INT}})
    assert accepts(made, {"x": [1]}) and not accepts(made, {"x": ["z"]})


def test_references_into_properties_and_to_the_root():
    made = raw({"type": "object", "properties": {"a b": INT, "c": {"$ref": "#/properties/a%20b"}, "d": {"$ref": "#"}}})
    assert made.validate({"c": 1, "d": {"a_b": "2"}}) == {"c": 1, "d": {"a b": 2}}
    assert not accepts(made, {"d": {"c": "z"}})
    assert accepts(raw({"properties": {"schema": {"$ref": DRAFTS["draft7"]}}}), {"schema": INT})


def test_a_reference_never_reads_the_network_or_a_file(tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (file := tmp_path / "schema.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/schema.json"
            for ref in (url, file.as_uri(), "schema.json"):
                with pytest.raises(DefinitionError, match="never fetched"):
                    raw({"$id": url + "/base/", "properties": {"x": {"$ref": ref}}})
            assert not accepts(raw({"$schema": url, "properties": {"x": INT}}), {"x": "z"})
        finally:
            server.shutdown()
    assert asked == []


def test_root_combinators_are_folded_for_the_api_and_still_enforced():
    by_id = {"properties": {"kind": {"const": "id"}, "id": INT}, "required": ["kind", "id"]}
    by_name = {"properties": {"kind": {"const": "name"}, "name": TEXT}, "required": ["kind", "name"]}
    made = raw(
        {"oneOf": [by_id, {"$ref": "#/$defs/n"}], "allOf": [{"properties": {"n": INT}}], "$defs": {"n": by_name}}
    )
    assert sent(made) == {
        "type": "object",
        "properties": {"n": INT, "kind": {"anyOf": [{"const": "id"}, {"const": "name"}]}, "id": INT, "name": TEXT},
        "required": ["kind"],
        "description": '(Expected: exactly one of: object with kind="id", id | object with kind="name", name.)',
    }
    assert made.validate({"kind": "id", "id": "1"}) == {"kind": "id", "id": 1}
    with pytest.raises(ToolError, match="name: required"):
        made.validate({"kind": "name", "id": 1})
    assert sent(raw({"$ref": "#/definitions/a", "definitions": {"a": by_id}})) == by_id | {"type": "object"}


def test_illegal_names_get_stable_stand_ins_that_do_not_collide():
    names = ["a.b", "a b", "a_b", "天气", "天", "n" * 200, "n" * 201]
    made = [raw({}, name) for name in names]
    assert len({each.name for each in made}) == len(names) and [each.source_name for each in made] == names
    assert made[0].name == "a_b_2e7336dc"


def test_illegal_keys_are_mapped_back_where_the_schema_names_them():
    keys = ["a b", "a_b", "a/b", "$top", "名", "", "k" * 65, "k" * 66]
    inner = {"type": "object", "properties": dict.fromkeys(keys, INT), "required": keys}
    made = raw(
        {"properties": {"rows[]": {"type": "array", "items": inner}, "free": {"type": "object"}}},
        input_examples=[{"rows[]": [dict.fromkeys(keys, 1)]}],
    )
    shown = sent(made)["properties"]["rows"]["items"]
    assert len(shown["properties"]) == len(keys) and shown["required"] == list(shown["properties"])
    assert check_tools([{"name": "inner", "input_schema": shown}]) == []
    row = {key: number for number, key in enumerate(shown["required"])}
    expected = {"rows[]": [{key: number for number, key in enumerate(keys)}], "free": {"top": 1}}
    assert made.validate({"rows": [row], "free": {"top": 1}}) == expected
    assert made.validate({"rows": json.dumps([row]), "free": {"top": 1}}) == expected
    with pytest.raises(ToolError, match=r"rows\[0\]\.top: expected integer"):
        made.validate({"rows": [row | {"top": "z"}]})
    with pytest.raises(ToolError, match="twice"):
        made.validate({"rows": [], "rows[]": []})


def deep(depth):
    schema = INT
    for _ in range(depth):
        schema = {"properties": {"x": schema}}
    return schema


def doubling(depth):
    defs = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{depth}": {}}}


LOOP = {"type": "object"}
LOOP["properties"] = {"x": LOOP}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string"}, "always an object"),
        (False, "always an object"),
        ({"properties": {"x": {"type": "str"}}}, "properties/x/type"),
        ({"properties": {"x": "string"}}, "properties/x"),
        ({"properties": {"x": {"pattern": "("}}}, "properties/x/pattern"),
        ({"properties": {"x": {"$ref": "#/$defs/gone"}}}, "points at no schema"),
        ({"anyOf": [{"$ref": "#"}]}, "cycle"),
        ({"allOf": 1, "$ref": "#/$defs/a", "$dynamicRef": "#/$defs/a", "$defs": {"a": {}}}, "allOf"),
        ('{"type": "object"}', "a dict"),
        ({"default": object()}, "not JSON"),
        (doubling(60), "more than 10,000 schemas"),
        (deep(100), "deeper than 128"),
        (deep(5000), "deeper than 128"),
        (LOOP, "deeper than 128"),
        ({"description": "z" * 5_000_000}, "4 MiB"),
    ],
    ids=range(15),
)
def test_a_schema_without_meaning_is_refused_by_name(schema, message):
    with pytest.raises(DefinitionError, match=f"'raw'.*{message}"):
        raw(schema)


@pytest.mark.parametrize(
    "definition", [{}, {"input_schema": {}}, {"name": "t", "schema": INT}, {"name": 1}, "t"], ids=str
)
def test_what_is_no_definition(definition):
    with pytest.raises(DefinitionError):
        Tool.from_definition(definition, echo)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-\.]+@[.-\d]+$", "a-b.c@1-2", "a+b@1"),
        (r"^/users/{id}/\d{2}$", "/users/{id}/12", "/users/{id}/1"),
        (r"\A\p{L}[a-c\\]\\Z\Z", "éb\\Z", "éb\\Zx"),
    ],
)
def test_a_pattern_as_javascript_or_python_reads_it(pattern, good, bad):
    made = raw({"type": "object", "properties": {"a": TEXT | {"pattern": pattern}}})
    assert accepts(made, {"a": good}) and not accepts(made, {"a": bad})
    keyed = raw({"type": "object", "patternProperties": {pattern: INT}, "additionalProperties": False})
    assert accepts(keyed, {good: 1}) and not accepts(keyed, {bad: 1})


def test_a_default_that_holds_a_key_and_its_stand_in_is_refused_by_name():
    inner = {"type": "object", "properties": {"$top": INT}, "default": {"$top": 1, "top": 2}}
    with pytest.raises(DefinitionError, match=r"'raw'.*top was given twice"):
        raw({"type": "object", "properties": {"page": inner}})


def test_openapi_components_are_sent_once():
    properties = {"a": {"$ref": "#/components/schemas/A"}}
    made = raw({"type": "object", "properties": properties, "components": {"schemas": {"A": INT, "Unused": TEXT}}})
    assert sent(made) == {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": INT}}


def test_an_error_names_keys_as_the_model_knows_them():
    made = raw({"type": "object", "properties": {"$top": INT}, "additionalProperties": False})
    with pytest.raises(ToolError, match=r"unknown key; expected only top$"):
        made.validate({"limit": 1})
