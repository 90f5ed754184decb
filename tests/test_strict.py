"""Strict tools and typed answers send the API's subset, lose no constraint and narrow no type."""

import datetime as dt
import json
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field, RootModel

from toolturn import DefinitionError, Tool, ToolError, tool
from toolturn.tools.output import Output
from toolturn.tools.schemas.drafts import read
from toolturn.tools.schemas.strict import Inexpressible, strict_schema
from toolturn.wire.definitions import check_output_schema, check_tools

INT, TEXT = {"type": "integer"}, {"type": "string"}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    children: list["Tree"]


def typed(hint):
    def function(x): ...

    function.__annotations__ = {"x": hint}
    return legal(tool(function, strict=True))


def raw(schema):
    return legal(Tool.from_definition({"name": "raw", "input_schema": schema}, lambda input: input, strict=True))


def legal(made):
    assert made.definition["strict"] is True and check_tools([made.definition]) == []
    return made


def test_constraints_move_into_the_description():
    made = typed(Annotated[int, Field(ge=1, le=5, description="Stars.")])
    assert made.definition["input_schema"]["properties"]["x"] == {
        "type": "integer",
        "description": "Stars. (Expected: at least 1; at most 5.)",
    }
    assert made.source_schema["properties"]["x"]["maximum"] == 5
    assert "minimum" in str(made.with_options(strict=False).definition)


@pytest.mark.parametrize(
    ("x", "good", "bad"),
    [
        (Annotated[str, Field(max_length=2)], "ab", "abc"),
        (Annotated[str, Field(pattern=r"\bx")], "x", "ax"),
        (Annotated[list[int], Field(min_length=2)], [1, 2], [1]),
        (set[int], [1, 2], [1, 1]),
        (tuple[int, str], [1, "a"], ["a", 1]),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, {"kind": "cat", "lives": 10}),
        (Literal["a", 1] | None, 1, 2),
        (Decimal, "1.5", "x"),
        (dt.date | None, None, "2026-02-30"),
        ({"type": "string", "format": "json-pointer"}, "/a", "a"),
        ({"type": "string", "pattern": "^(?!x)"}, "a", "x"),
        ({"type": "string", "not": {"const": "x"}}, "a", "x"),
        ({"oneOf": [INT, {"type": "number"}]}, 1.5, 1),
        ({"type": "integer", "anyOf": [{"minimum": 5}, {"maximum": 0}]}, 5, 1),
        ({"allOf": [INT | {"minimum": 1}, {"minimum": 2}]}, 2, 1),
        ({"allOf": [{"properties": {"a": INT}}, {"properties": {"b": INT}, "required": ["b"]}]}, {"a": 1, "b": 1}, {}),
        ({"properties": {"a": INT, "b": INT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {}),
        ({"type": ["object", "null"], "properties": {"a": INT}, "anyOf": [{"required": ["a"]}]}, None, {}),
        ({"type": "array", "items": INT, "enum": [[1], [2]]}, [1], [3]),
        ({"properties": {"minimum": INT, "oneOf": INT}}, {"minimum": 1, "oneOf": 1}, {"minimum": "z"}),
    ],
    ids=str,
)
def test_what_was_valid_can_still_be_written_and_the_rest_is_refused_here(x, good, bad):
    made = raw({"type": "object", "properties": {"x": x}}) if isinstance(x, dict) else typed(x)
    assert jsonschema_rs.is_valid(made.definition["input_schema"], {"x": good})
    assert "x" in made.validate({"x": good})
    with pytest.raises(ToolError):
        made.validate({"x": bad})


def test_what_the_api_enforces_stays_a_keyword():
    kept = {
        "a": TEXT | {"pattern": r"^\d{3}-[a-z]+$", "format": "email"},
        "b": {"type": "array", "items": TEXT | {"enum": ["x"]}, "minItems": 1},
    }
    assert raw({"properties": kept}).definition["input_schema"]["properties"] == kept
    assert tool(lambda: 1, name="none", strict=True).definition["input_schema"]["properties"] == {}


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        (dict[str, int], "'x' is an object with free keys"),
        (list[dict] | None, r"'x\[\]' is an object with free keys"),
        (Any, "'x' may be any value"),
        (list, r"'x\[\]' may be any value"),
        (Tree, "'x' is recursive"),
    ],
    ids=str,
)
def test_a_type_is_never_narrowed(hint, cause):
    with pytest.raises(DefinitionError, match=f"'function': {cause}.*drop strict=True"):
        typed(hint)


def test_every_corpus_tool_is_legal_in_strict_mode_or_refused(corpus):
    made = 0
    for entry in corpus("tools"):
        try:
            legal(Tool.from_definition(entry, lambda input: input, strict=True))
            made += 1
        except DefinitionError as error:
            assert "strict mode cannot express" in str(error) or "gem" in entry["name"]
    assert made > 2000


def test_the_strict_form_of_each_suite_schema_is_legal(corpus):
    made = 0
    for group in corpus("json-schema-suite"):
        upgraded, _ = read(group["schema"])
        root = {"type": "object", "$defs": upgraded.pop("$defs", {}), "properties": {"x": upgraded}}
        try:
            assert check_output_schema(strict_schema(root)) == [], group["description"]
            made += 1
        except Inexpressible:
            pass
    assert made > 100


def test_an_output_type_becomes_a_format_and_is_read_back():
    output = Output(Cat)
    schema = output.format["schema"]
    assert (output.format["type"], output.instruction, check_output_schema(schema)) == ("json_schema", None, [])
    assert schema["properties"]["lives"] == {"type": "integer", "description": "(Expected: at most 9.)"}
    assert output.parse('{"kind": "Cat", "lives": 9}') == Cat(kind="cat", lives=9)
    with pytest.raises(ToolError, match=r"Answer again.*\n- lives: expected at most 9, got 10"):
        output.parse('{"kind": "cat", "lives": 10}')
    with pytest.raises(ToolError, match="not JSON"):
        output.parse('{"kind": "cat", "lives": 1')


@pytest.mark.parametrize(
    ("hint", "sent", "value"),
    [
        (int, 1, 1),
        (list[Dog], [{"kind": "dog"}], [Dog(kind="dog")]),
        (Cat | Dog | None, None, None),
        (dt.date, "2026-01-31", dt.date(2026, 1, 31)),
        (RootModel[list[int]], [1], RootModel[list[int]]([1])),
    ],
    ids=str,
)
def test_an_output_that_is_no_object_is_wrapped_and_unwrapped(hint, sent, value):
    output = Output(hint)
    assert check_output_schema(output.format["schema"]) == []
    assert jsonschema_rs.is_valid(output.format["schema"], {"value": sent})
    assert output.parse(json.dumps({"value": sent})) == value
    with pytest.raises(ToolError, match="value: required"):
        output.parse("{}")


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
    ],
    ids=["map", "recursion"],
)
def test_an_output_that_strict_would_narrow_is_asked_for_in_words(hint, text, value):
    output = Output(hint)
    assert output.format is None
    assert jsonschema_rs.is_valid(json.loads(output.instruction.partition("Schema: ")[2]), json.loads(text))
    assert output.parse(text) == output.parse(f"Here it is:\n```json\n{text}\n```\n") == value


@pytest.mark.parametrize("hint", [{"type": "object"}, Output, Dog(kind="dog")], ids=["schema", "class", "instance"])
def test_what_cannot_be_an_output(hint):
    with pytest.raises(DefinitionError, match="output="):
        Output(hint)


@pytest.mark.parametrize(
    ("given", "groups"),
    [
        ({"type": ["string", "null"], "enum": ["a", None]}, {"string": ["a"], "null": [None]}),
        ({"type": ["string", "null"], "enum": ["a"]}, {"string": ["a"]}),
        ({"type": "string", "enum": ["a", None]}, {"string": ["a"]}),
        ({"type": "integer", "enum": [1, 2.0, 2.5]}, {"integer": [1, 2.0]}),
        ({"enum": [1, 2.5, "all", True]}, {"number": [1, 2.5], "string": ["all"], "boolean": [True]}),
    ],
)
def test_an_enum_stands_beside_one_type_that_all_its_values_have(given, groups):
    x = raw({"type": "object", "properties": {"x": given}}).definition["input_schema"]["properties"]["x"]
    assert {member["type"]: member["enum"] for member in x.get("anyOf", [x])} == groups


def test_the_rules_know_that_an_enum_cannot_have_a_list_of_types():
    x = {"type": ["string", "null"], "enum": ["a", None]}
    (problem,) = check_output_schema({"type": "object", "properties": {"x": x}, "additionalProperties": False})
    assert "does not match declared type" in problem.message
