"""Input is repaired only where it has one meaning, and otherwise refused with every problem, briefly."""

import copy
import datetime as dt
import enum
import json
import re
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from toolturn import Tool, Toolbox, ToolError, tool


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


class Line(BaseModel):
    sku: str
    count: int = Field(1, ge=1)
    due: dt.date | None = None

    @field_validator("sku")
    @classmethod
    def known(cls, sku):
        if sku == "gone":
            raise ValueError("no longer sold")
        return sku


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]
    born: dt.date


def typed(hint):
    def function(x): ...

    function.__annotations__ = {"x": hint}
    return tool(function)


def raw(schema):
    return Tool.from_definition({"name": "raw", "input_schema": schema}, lambda input: input)


def both(hint):
    """The function, and a raw tool with its schema: one set of rules holds for the two."""
    return typed(hint), raw(typed(hint).definition["input_schema"])


def problems(made, input):
    with pytest.raises(ToolError) as caught:
        made.validate(input)
    return [line.removeprefix("- ") for line in str(caught.value).splitlines()[1:]] or [str(caught.value)]


@pytest.mark.parametrize(
    ("hint", "sent", "meant"),
    [
        (int, "42", 42),
        (int, " -7 ", -7),
        (int, "123456789012345678901234567890", 123456789012345678901234567890),
        (float, "1.5", 1.5),
        (bool, "true", True),
        (bool, "False", False),
        (int | None, "3", 3),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '["1", 2]', [1, 2]),
        (list[str] | None, '["1"]', ["1"]),
        (dict[str, list[bool]], '{"a": "[\\"true\\"]"}', {"a": [True]}),
        (Literal["low", "high"], "HIGH", "high"),
        (list[Literal["low", "high"]] | None, ["Low"], ["low"]),
        (Literal[1, 2], "2", 2),
        # Valid as sent, so left alone.
        (str, "[1]", "[1]"),
        (int | str, "42", "42"),
        (list[str] | str, '["a"]', '["a"]'),
        (Any, "true", "true"),
        (Literal["a", "A"], "A", "A"),
        (list[int | str | list[int]], '["1", "[1]"]', ["1", "[1]"]),
    ],
    ids=str,
)
def test_repairs(hint, sent, meant):
    for made in both(hint):
        assert repr(made.validate({"x": sent})) == repr({"x": meant})


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        *[(int, sent) for sent in (True, 1.5, "1.5", "007", "1,000", "1_000", "", None, [1], "true", '"1"')],
        *[(float, sent) for sent in (True, "NaN", "inf", "1e999", "1,5")],
        *[(bool, sent) for sent in (1, 0, "1", "yes", "")],
        *[(list[str], sent) for sent in ("a", "a,b", "['a']", '["a"', '{"a": 1}')],
        (str, 42),
        (str, None),
        (int | None, "null"),
        (Literal["ab", "AB"], "Ab"),
        (Literal["TRUE", True], "true"),
        (Literal[1, 2], True),
        (list[int] | list[Literal["A", 2]] | list[Literal["a", 2]], ["a", "A", "2", None]),
        (Line, {"sku": "a", "count": True}),
        (Line, {"sku": "a", "cuont": 2}),
    ],
    ids=str,
)
def test_what_has_no_single_meaning_is_refused(hint, sent):
    for made in both(hint):
        assert problems(made, {"x": sent})[0].startswith("x")


def test_a_hook_sees_the_repaired_input_under_the_keys_that_the_model_knows():
    seen = []
    made = raw({"properties": {"$top": {"type": "integer"}}})
    reply = {"content": [{"type": "tool_use", "id": "a", "name": "raw", "input": {"top": "5"}}]}
    [result] = Toolbox([made], before_call=lambda call: seen.append(call.input)).results_sync(reply)["content"]
    assert (seen, json.loads(result["content"])) == ([{"top": 5}], {"$top": 5})


def test_a_value_that_two_members_would_repair_differently_is_refused():
    made = raw({"properties": {"x": {"anyOf": [{"items": {"enum": ["AB"]}}, {"items": {"enum": ["ab"]}}]}}})
    assert "more than one" in problems(made, {"x": ["Ab"]})[0]


def test_repair_reaches_into_models_and_unions():
    assert typed(Unit).validate({"x": "Celsius"}) == {"x": Unit.C}
    assert typed(list[Line]).validate({"x": '[{"sku": "7", "count": "2"}]'}) == {"x": [Line(sku="7", count=2)]}
    pet = typed(Annotated[Cat | Dog, Field(discriminator="kind")])
    assert pet.validate({"x": {"kind": "Cat", "lives": "9"}}) == {"x": Cat(kind="cat", lives=9)}


def test_every_problem_is_listed_with_its_path_and_what_was_expected():
    @tool
    def order(customer: str, lines: list[Line], unit: Unit, rush: bool = False): ...

    lines = [{"sku": "gone", "count": 0}, {"due": "2026-02-30", "colour": 1}]
    assert problems(order, {"lines": lines, "unit": "kelvin", "rush": 1, "coupon": "X"}) == [
        "customer: required, but missing; expected string",
        "coupon: unknown key; expected only customer, lines, unit, rush",
        "lines[0].count: expected at least 1, got 0",
        "lines[1].sku: required, but missing; expected string",
        "lines[1].colour: unknown key; expected only sku, count, due",
        'unit: expected one of ["celsius","fahrenheit"], got "kelvin"',
        "rush: expected boolean, got 1",
        'lines[0].sku: no longer sold, got "gone"',
        'lines[1].due: expected a valid date or datetime, day value is outside expected range, got "2026-02-30"',
    ]


def test_a_union_reports_the_member_that_was_meant():
    made = typed(Cat | Dog | None)
    assert problems(made, {"x": {"kind": "dog", "tricks": [1], "born": "2020-01-01"}}) == [
        "x.tricks[0]: expected string, got 1"
    ]
    assert [p.split(":")[0] for p in problems(made, {"x": {"kind": "dog", "tricks": [], "born": "2020-13-01"}})] == [
        "x.born"
    ]
    assert problems(made, {"x": 1}) == [
        'x: expected object with kind="cat", lives or object with kind="dog", tricks, born or null, got 1'
    ]


@pytest.mark.parametrize("hint", [dt.date, dt.datetime])
@pytest.mark.parametrize("sent", ["2024", "0", 86400, "20240131"])
def test_a_number_is_not_taken_for_seconds_since_1970(hint, sent):
    assert problems(typed(hint), {"x": sent})[0].startswith("x: expected")


def test_the_users_own_validators_and_settings_have_their_say():
    class Loose(BaseModel):
        model_config = ConfigDict(extra="allow")
        code: Annotated[str, Field(pattern=re.compile("^[a-z]+$", re.IGNORECASE))]
        tags: Annotated[list[str], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]

    made = typed(Loose)
    assert "x-own" not in json.dumps(made.definition)
    value = made.validate({"x": {"code": "AB", "tags": "a,b", "more": 1}})["x"]
    assert value.model_dump() == {"code": "AB", "tags": ["a", "b"], "more": 1}
    assert made.validate({"x": {"code": "a", "tags": '["a,b"]'}})["x"].tags == ["a,b"]
    assert [p.split(":")[0] for p in problems(made, {"x": {"code": "1", "tags": 5}})] == ["x.code", "x.tags"]


def test_arguments_share_nothing_with_the_input_or_another_call():
    @tool
    def f(data: dict, items: list = [[]], line: Line = Line(sku="a")):  # noqa: B006, B008
        data["list"].append(1)
        items[0].append(1)
        line.count += 1
        return len(items[0]), line.count

    input = {"data": {"list": []}}
    assert [f.invoke(f.validate(input)) for _ in range(2)] == [(1, 2), (1, 2)]
    raw({}).validate(input)["data"]["list"].append(1)
    assert input == {"data": {"list": []}}


def test_errors_stay_short_whatever_the_input():
    for made in both(list[int]):
        for input in (
            {"x": "z" * 1_000_000},
            {"x": ["z" * 100] * 50_000},
            {"k\n" * 500 + str(i): 1 for i in range(999)},
        ):
            lines = problems(made, input)
            assert len(lines) <= 21 and len("".join(lines)) < 4000


def nested(depth, value=1):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (nested(64), "deeper than 64"),
        (nested(100_000), "deeper than 64"),
        ("z" * 10_000_001, "larger than 10,000,000 bytes"),
        (float("nan"), "NaN"),
        ([{"a": float("-inf")}], "Infinity"),
        (object(), "not JSON"),
    ],
    ids=range(6),
)
def test_limits(value, message):
    for made in both(Any):
        assert message in problems(made, {"x": value})[0]


def test_repair_gives_up_on_a_flood():
    assert "over 50,000 values" in problems(typed(list[int]), {"x": ["1"] * 200_000})[0]


def test_just_inside_the_limits():
    assert typed(Any).validate({"x": nested(63)}) == {"x": nested(63)}
    assert typed(str).validate({"x": "a\ud800"}) == {"x": "a\ufffd"}
    assert problems(typed(list), {"x": json.dumps(nested(64))})[0].startswith("x: expected array")
    assert problems(typed(float), {"x": 10**400}) == ["x: a number is too large"]


def test_a_deep_value_under_a_recursive_union_is_repaired_or_refused_without_blowing_up():
    node = {"$ref": "#/$defs/node"}
    members = [{"type": "array", "items": node}, {"type": "array", "items": node, "minItems": 1}, {"type": "integer"}]
    made = raw({"properties": {"x": node}, "$defs": {"node": {"anyOf": members}}})
    assert made.validate({"x": nested(60, "1")}) == {"x": nested(60, 1)}
    assert any('got "z"' in line for line in problems(made, {"x": nested(60, "z")}))


@pytest.mark.parametrize("input", [None, [], "text", 1])
def test_input_that_is_no_object(input):
    for made in (*both(int), raw({})):
        assert problems(made, input)[0].startswith("(top level): expected")


SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": ["integer", "boolean"]},
        "b": {"type": "array", "items": {"$ref": "#"}},
        "c": {"oneOf": [{"enum": ["x", "Y"]}, {"type": "array"}, {"type": "number", "minimum": 1}]},
    },
    "if": {"required": ["a"]},
    "then": {"properties": {"c": {"type": "array"}}},
}
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.5, "1", "true", "x", "y", "X", "[]", "{}", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("abcd"), inner) | inner.map(json.dumps),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from("abcd"), VALUES))
def test_valid_input_is_untouched_and_whatever_passes_is_valid(input):
    before = copy.deepcopy(input)
    try:
        value = raw(SCHEMA).validate(input)
    except ToolError:
        assert not jsonschema_rs.is_valid(SCHEMA, input)
    else:
        assert jsonschema_rs.is_valid(SCHEMA, value)
        assert repr(value) == repr(input) or not jsonschema_rs.is_valid(SCHEMA, input)
    assert repr(input) == repr(before)
