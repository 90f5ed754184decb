"""What people write as a function becomes a lean, legal definition, or a DefinitionError that names the fix."""

import asyncio
import dataclasses
import datetime as dt
import enum
import functools
import inspect
import os
import pathlib
import re
import subprocess
import sys
import textwrap
import typing
import uuid
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Optional

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, TypeAdapter, create_model
from typing_extensions import Doc, TypeAliasType

from toolturn import Context, DefinitionError, Tool, ToolError, tool
from toolturn.tools.tool import as_tool
from toolturn.wire.definitions import check_tools


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Address(BaseModel):
    """A postal address.

    Attributes:
        street: With the number.
    """

    street: str
    title: str = Field("home", description="A label.")


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Movie(typing.TypedDict):
    title: str
    year: NotRequired[int]


class Sequel(Movie):
    part: int


@dataclasses.dataclass
class Showing:
    movie: Movie


class Pair(NamedTuple):
    left: int
    right: str


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Exact(BaseModel):
    model_config = ConfigDict(strict=True)
    day: dt.date


def taking(hint, default=inspect.Parameter.empty, **options):
    def function(x):
        return x

    function.__annotations__ = {"x": hint}
    function.__defaults__ = None if default is inspect.Parameter.empty else (default,)
    return tool(function, **options)


def properties(made):
    assert check_tools([made.definition]) == []
    return made.definition["input_schema"]["properties"]


def call(made, ctx=None, /, **input):
    return made.invoke(made.validate(input), ctx)


def in_new_process(code, **env):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True).stdout


def test_a_function_becomes_its_definition_and_stays_a_function():
    @tool(read_only=True)
    def get_order(order_id: str, ctx: Context[dict], lines: int = 10, note: str | None = None) -> str:
        """Look an order up.

        Args:
            order_id: As printed on the receipt.
            ctx: Never shown.
        """
        return ctx.deps[order_id]

    assert get_order.definition == {
        "name": "get_order",
        "description": "Look an order up.",
        "input_schema": {
            "type": "object",
            "properties": {
                "order_id": {"type": "string", "description": "As printed on the receipt."},
                "lines": {"type": "integer", "default": 10},
                "note": {"type": ["string", "null"]},
            },
            "required": ["order_id"],
            "additionalProperties": False,
        },
    }
    ctx = Context({"A": "socks"})
    assert get_order("A", ctx) == call(get_order, ctx, order_id="A") == "socks"
    assert get_order.validate({"order_id": "A"}) == {"order_id": "A", "lines": 10, "note": None}
    assert (get_order.__name__, get_order.takes_context, get_order.read_only) == ("get_order", True, True)
    assert list(inspect.signature(get_order).parameters) == ["order_id", "ctx", "lines", "note"]


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (int, 2.0, 2),
        (float, 2, 2.0),
        (list[int], [1.0], [1]),
        (dict[str, float], {"a": 1}, {"a": 1.0}),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (Optional[int], None, None),  # noqa: UP045
        (int | str, "1", "1"),
        (Literal[1, "a"], 1, 1),
        (Any, {"a": [1]}, {"a": [1]}),
        (Color, "red", Color.RED),
        (list[Color] | None, ["green"], [Color.GREEN]),
        (Address, {"street": "Main 1"}, Address(street="Main 1")),
        (Point, {"x": 1}, Point(1.0)),
        (Movie, {"title": "Up"}, {"title": "Up"}),
        (Sequel, {"title": "Up", "part": 2}, {"title": "Up", "part": 2}),
        (Showing, {"movie": {"title": "Up"}}, Showing({"title": "Up"})),
        (Pair, [1, "a"], Pair(1, "a")),
        (Tree, {"name": "a", "children": [{"name": "b"}]}, Tree(name="a", children=[Tree(name="b")])),
        (Exact, {"day": "2026-01-31"}, Exact(day=dt.date(2026, 1, 31))),
        (tuple[int, str], [1, "a"], (1, "a")),
        (set[int], [1, 2], {1, 2}),
        (Sequence[str], ["a"], ["a"]),
        (Iterable[Color] | None, ["red"], [Color.RED]),
        (typing.LiteralString, "a", "a"),
        (dt.date, "2026-01-31", dt.date(2026, 1, 31)),
        (dt.datetime, "2026-01-31T10:00:00", dt.datetime(2026, 1, 31, 10)),
        (dt.timedelta, "PT1H", dt.timedelta(hours=1)),
        (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
        (pathlib.Path, "a/b", pathlib.Path("a/b")),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "19.90", Decimal("19.90")),
        (bytes, "ab", b"ab"),
        (typing.NewType("Id", int), 1, 1),
        (Annotated[int, Field(gt=0)], 1, 1),
        (Annotated[Color, "A colour."], "red", Color.RED),
    ],
    ids=str,
)
def test_each_type_arrives_as_itself(hint, sent, received):
    made = taking(hint)
    assert "x" in properties(made)
    value = call(made, x=sent)
    assert (value, type(value), repr(value)) == (received, type(received), repr(received))


@pytest.mark.parametrize(
    "hint",
    [
        str,
        int,
        float,
        bool,
        list[int],
        list[list[str]],
        dict,
        dict[str, bool],
        Literal["a", "b"],
        Annotated[int, Field(gt=0, le=5)],
        Annotated[float, Field(ge=0.5, lt=5)],
        Annotated[str, Field(min_length=1, max_length=2)],
    ],
    ids=str,
)
def test_the_types_read_without_pydantic_get_the_schema_it_would_give(hint):
    assert properties(taking(hint))["x"] == TypeAdapter(hint).json_schema()


GOOGLE = """Book a trip.

    Takes a while.

    Args:
        to (Address): Where to: any
            street will do.
        color: Of the car.

    Returns:
        The booking.

    Warning:
        Costs money.
    """
NUMPY = """Book a trip.

    Takes a while.

    Parameters
    ----------
    to : Address
        Where to: any
        street will do.
    color
        Of the car.

    Returns
    -------
    str
        The booking.

    Warnings
    --------
    Costs money.
    """
SPHINX = """Book a trip.

    Takes a while.

    :param Address to: Where to: any
        street will do.
    :param color: Of the car.
    :type color: Color
    :returns: The booking.

    .. warning:: Costs money.
    """
FLAT = "Book a trip.\r\n\r\nTakes a while.\r\nArgs:\r\n- to: Where to: any street will do.\r\n- color - Of the car.\r\n\r\nCosts money."  # noqa: E501


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX, FLAT], ids=["google", "numpy", "sphinx", "flat"])
def test_docstrings_describe_every_parameter_and_keep_their_warnings(docstring):
    def book(to: Address, color: Color): ...

    book.__doc__ = docstring
    made = tool(book)
    assert properties(made)["to"]["description"] == "Where to: any street will do."
    assert properties(made)["color"] == {"enum": ["red", "green"], "type": "string", "description": "Of the car."}
    description = made.definition["description"]
    assert description.startswith("Book a trip.\n\nTakes a while.\n")
    assert description.endswith("Costs money.")
    assert "car" not in description and "booking" not in description


def test_a_docstring_that_starts_with_its_parameters():
    def f(a: int, b: int):
        """Args:
        a: First,
            continued.
        b: Second.
        """

    assert [p["description"] for p in properties(tool(f)).values()] == ["First, continued.", "Second."]
    assert "description" not in tool(f).definition


def test_schemas_are_lean_and_a_property_may_be_named_like_a_keyword():
    assert properties(taking(Address))["x"] == {
        "type": "object",
        "description": "A postal address.",
        "properties": {
            "street": {"type": "string", "description": "With the number."},
            "title": {"type": "string", "default": "home", "description": "A label."},
        },
        "required": ["street"],
        "additionalProperties": False,
    }
    names = ["title", "default", "discriminator", "items", "anyOf", "pattern", "properties", "description"]
    data = {"title": "kept", "default": None}
    model = create_model("Keywords", **dict.fromkeys(names, (dict, data)))
    inner = properties(taking(model))["x"]["properties"]
    assert list(inner) == names
    assert all(schema["default"] == data for schema in inner.values())


def test_a_class_used_twice_is_sent_once_and_two_of_one_name_stay_apart():
    def route(start: Point, end: Point): ...

    assert properties(tool(route)) == {"start": {"$ref": "#/$defs/Point"}, "end": {"$ref": "#/$defs/Point"}}
    one, other = create_model("Item", a=int), create_model("Item", b=str)

    def both(x: list[one], y: list[other]):
        return x[0].a, y[0].b

    assert [list(p["items"]["properties"]) for p in properties(tool(both)).values()] == [["a"], ["b"]]
    assert call(tool(both), x=[{"a": 1}], y=[{"b": "b"}]) == (1, "b")


def test_a_dataclass_shows_only_the_fields_that_can_be_set():
    @dataclasses.dataclass
    class Job:
        """A job.

        Attributes:
            name: Short.
        """

        name: str
        runs: int = dataclasses.field(default=0, init=False)

    assert properties(taking(Job))["x"]["properties"] == {"name": {"type": "string", "description": "Short."}}
    with pytest.raises(ToolError, match="runs: unknown key"):
        taking(Job).validate({"x": {"name": "a", "runs": 1}})


def test_field_gives_constraints_descriptions_defaults_and_aliases():
    @tool
    def send(
        from_: Annotated[str, Field(alias="from", description="Sender.")],
        copies: int = Field(1, ge=1, le=5),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        body: str = Field(description="Text."),
        when: Annotated[dt.date | None, "Day."] = None,
    ):
        return from_, copies, tags, body, when

    assert properties(send)["copies"] == {"type": "integer", "minimum": 1, "maximum": 5, "default": 1}
    assert [properties(send)[key]["description"] for key in ("from", "body", "when")] == ["Sender.", "Text.", "Day."]
    assert send.definition["input_schema"]["required"] == ["from", "body"]
    assert call(send, **{"from": "me", "body": "hi"}) == ("me", 1, [], "hi", None)


def test_defaults_that_are_not_json_are_kept_but_not_shown():
    for default in (object(), float("inf"), iter([1])):
        made = taking(Any, default)
        assert properties(made)["x"] == {}
        assert call(made) is default
    assert "hunter2" not in str(taking(SecretStr, SecretStr("hunter2")).definition)
    assert properties(taking(Color, Color.RED))["x"]["default"] == "red"
    assert call(taking(int, None), x=None) is None
    assert call(taking(Address, None), x=None) is None


def test_positional_only_keyword_only_and_unannotated_parameters():
    @tool
    def f(ctx: Context, a: int, b: int = 2, /, c=3, *, d: int):
        return ctx.deps, a, b, c, d

    assert call(f, Context(0), d=4, a=1) == (0, 1, 2, 3, 4)


def test_names_outside_ascii_get_stand_ins():
    @tool
    def größe(höhe: int):
        return höhe

    assert (list(properties(größe)), größe.source_name) == (["hohe"], "größe")
    assert call(größe, hohe=1) == 1


class Shop:
    class Query(BaseModel):
        text: str

    def __init__(self, stock):
        self.stock = stock

    @tool(approval=True)
    def take(self, count: int, ctx: "Context[Shop]") -> "Shop":
        """Take some."""
        return self.stock - count

    def list(self, query: "Query") -> int:
        return self.stock, query.text

    @tool
    async def total(self, counts: "list[int]"):
        return self.stock + sum(counts)

    @classmethod
    @tool
    def outer(cls, a: int):
        return cls, a

    @tool
    @classmethod
    def inner(cls, a: int):
        return cls, a

    @tool
    @staticmethod
    def static(a: int):
        return a


def test_methods_bind_to_their_own_instance():
    small, large = Shop(1), Shop(100)
    assert list(properties(small.take)) == ["count"]
    assert (call(small.take, count=1), call(large.take, count=1), large.take(2, None)) == (0, 99, 98)
    assert small.take.approval and call(large.take.with_options(name="other"), count=1) == 99
    assert call(as_tool(large.list), query={"text": "a"}) == (100, "a")
    assert large.total.is_async and asyncio.run(call(large.total, counts=[1])) == 101
    assert call(as_tool(Shop.outer), a=1) == call(as_tool(Shop.inner), a=1) == (Shop, 1)
    assert call(small.static, a=1) == 1
    for unbound in (Shop.take, Shop.total):
        with pytest.raises(DefinitionError, match="from an instance"):
            as_tool(unbound)


def test_a_callable_object():
    class Adder:
        """Adds."""

        async def __call__(self, a: int):
            """Args:
            a: A number.
            """
            return a + 1

    made = as_tool(Adder())
    assert (made.name, made.definition["description"], made.is_async) == ("Adder", "Adds.", True)
    assert properties(made) == {"a": {"type": "integer", "description": "A number."}}
    assert asyncio.run(call(made, a=1)) == 2


def test_what_a_partial_bound_is_hidden_and_cannot_be_overridden():
    async def query(db: Callable, text: str, tenant: str, limit: int = 1):
        """Search."""
        return db, text, tenant

    made = as_tool(functools.partial(query, print, tenant="secret"))
    assert (made.name, made.definition["description"], made.is_async) == ("query", "Search.", True)
    assert list(properties(made)) == ["text", "limit"] and "secret" not in str(made.definition)
    assert asyncio.run(call(made, text="a")) == (print, "a", "secret")
    with pytest.raises(ToolError, match="tenant: unknown key"):
        made.validate({"text": "a", "tenant": "other"})


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_wrapped_functions():
    async def slow(a: "Color"):
        """Slow."""
        return a

    made = tool(logged(slow))
    assert not made.is_async and asyncio.run(call(made, a="red")) is Color.RED
    assert call(tool(functools.cache(lambda a: a), name="cached"), a=1) == 1


def test_wrapping_a_tool_does_not_shed_its_options():
    @tool(approval=True, name="pay_out")
    async def pay(account: str, cents: int): ...

    for wrapped in (logged(pay), functools.partial(pay, account="a")):
        assert (as_tool(wrapped).approval, as_tool(wrapped).name) == (True, "pay_out")
    assert as_tool(functools.partial(pay, account="a")).is_async


def test_postponed_annotations_see_local_names_and_need_no_deps_type():
    source = """
        from __future__ import annotations
        import dataclasses, typing
        from toolturn import tool
        if typing.TYPE_CHECKING:
            from toolturn import Context
            from somewhere import Database, Result

        def make():
            @dataclasses.dataclass
            class Inner:
                n: int

            @dataclasses.dataclass
            class Outer:
                inner: Inner

            @tool
            def f(outer: Outer | None, ctx: Context[Database] | None = None) -> Result:
                return outer.inner.n, ctx
            return f
    """
    namespace = {"__name__": __name__}
    exec(textwrap.dedent(source), namespace)
    assert call(namespace["make"](), "ctx", outer={"inner": {"n": 1}}) == (1, "ctx")


def star(*items: int): ...
def keywords(**options: int): ...
def live(db: asyncio.Lock): ...
def callback(then: Callable[[], int]): ...
def kind(cls_: type[int]): ...
def unknown(what: "Nowhere"): ...  # noqa: F821
def nested_context(many: list[Context]): ...
def generator(a: int):
    yield a


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (star, "'star', parameter 'items'.*name each parameter"),
        (keywords, "'keywords', parameter 'options'.*name each parameter"),
        (live, "'live', parameter 'db'.*Lock.*Context"),
        (callback, "'callback', parameter 'then'.*Context"),
        (kind, "'kind', parameter 'cls_'"),
        (unknown, "'unknown', parameter 'what'.*Nowhere.*module level"),
        (nested_context, "'nested_context', parameter 'many'"),
        (generator, "'generator' is a generator; return"),
        (lambda a: a, "lambda has no name"),
        (Shop, "'Shop' is a class"),
        ("name", r"@tool\(name="),
        (None, "needs a function"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_fix(function, message):
    with pytest.raises(DefinitionError, match=message):
        tool(function)


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": True},
        {"timeout": float("nan")},
        {"read_only": "yes"},
        {"approval": "always"},
        {"name": "two words"},
        {"name": ""},
        {"allowed_callers": "direct"},
        {"allowed_callers": ["anyone"]},
        {"cache_control": True},
        {"input_examples": [{"x": "one"}]},
        {"input_examples": [{"x": "1"}]},
        {"input_examples": [{}]},
        {"strict": True, "allowed_callers": ["code_execution_20260120"]},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        taking(int, **options)


def test_code_cannot_call_a_tool_with_a_recursive_schema():
    with pytest.raises(DefinitionError, match="Recursive"):
        taking(Tree, allowed_callers=["code_execution_20260120"])


def test_options():
    with pytest.raises(TypeError, match=r"'readonly'.*read_only"):
        tool(readonly=True)
    sent = {"allowed_callers": ["direct"], "eager_input_streaming": True, "cache_control": {"type": "ephemeral"}}
    made = taking(dt.date, defer=True, input_examples=[{"x": dt.date(2026, 1, 31)}], **sent)
    assert made.definition.items() >= (sent | {"input_examples": [{"x": "2026-01-31"}]}).items()
    assert made.defer and "defer_loading" not in made.definition and check_tools([made.definition]) == []
    changed = made.with_options(name="other", description="New.", timeout=2)
    assert (changed.name, changed.definition["description"], changed.timeout, changed.defer) == (
        "other",
        "New.",
        2,
        True,
    )
    assert (made.name, made.timeout) == ("function", None) and isinstance(changed, Tool)
    with pytest.raises(AttributeError, match="with_options"):
        made.approval = False


def test_definitions_do_not_depend_on_the_hash_seed():
    code = """
        import pydantic
        from toolturn import Tool, tool
        words = {"alpha", "beta", "gamma", "delta", "epsilon"}
        class Inner(pydantic.BaseModel):
            tags: set[str] = words
            kind: str = pydantic.Field("beta", json_schema_extra={"enum": words}, examples=[words])
        def f(a: set[str] = words, b: Inner = Inner(), c: dict = {"k": frozenset(words)}): ...
        schema = {"properties": {word + " $": {"enum": words} for word in sorted(words)}, "required": words}
        print(tool(f).definition, Tool.from_definition({"name": "a b", "input_schema": schema}, lambda i: i).definition)
    """
    assert in_new_process(code, PYTHONHASHSEED="1") == in_new_process(code, PYTHONHASHSEED="2")


def test_a_tool_of_json_types_does_not_import_pydantic():
    code = """
        import sys
        from typing import Annotated, Literal
        from toolturn import tool
        def f(a: Annotated[str, "A."], b: list[int] | None = None, c: Literal["x"] = "x"): "Do it."
        print(tool(f).validate({"a": "", "b": "[1]"}), "pydantic" in sys.modules)
    """
    assert in_new_process(code) == "{'a': '', 'b': [1], 'c': 'x'} False\n"


def test_an_iterable_is_checked_before_the_tool_runs():
    with pytest.raises(ToolError, match=r"x\[1\]"):
        taking(Iterable[dt.date]).validate({"x": ["2026-01-31", "2026-02-31"]})


@pytest.mark.parametrize(
    "hint",
    [Annotated[dt.date, "When."], Annotated[dt.date, "When."] | None, Annotated[int, Doc("When."), Field(ge=0)]],
    ids=str,
)
def test_a_description_in_annotated_is_sent_wherever_it_stands(hint):
    assert properties(taking(hint))["x"]["description"] == "When."
    for holder in (
        create_model("Holder", day=(hint, ...)),
        dataclasses.make_dataclass("Holder", [("day", hint)]),
        typing.TypedDict("Holder", {"day": NotRequired[hint]}),
    ):
        assert properties(taking(holder))["x"]["properties"]["day"]["description"] == "When."


@pytest.mark.parametrize("strict", [False, True])
def test_numbered_members_and_positions_keep_their_names(strict):
    priority = taking(enum.Enum("Priority", "LOW HIGH"), strict=strict)
    assert properties(priority)["x"]["description"] == "(Expected: 1 for LOW; 2 for HIGH.)"
    place = str(properties(taking(NamedTuple("Place", [("longitude", float), ("latitude", float)]), strict=strict)))
    assert place.index("longitude") < place.index("latitude")


def test_the_mask_of_a_secret_is_not_offered_as_its_default():
    assert "*" not in str(taking(SecretStr, SecretStr("hunter2")).definition)
    assert "*" not in str(taking(create_model("Login", key=(SecretStr, SecretStr("hunter2")))).definition)


def test_a_default_is_converted_if_its_field_says_so():
    assert call(taking(dt.date, Field("2026-01-31", validate_default=True))) == dt.date(2026, 1, 31)


@pytest.mark.parametrize(
    ("hint", "default", "fix"),
    [
        (list[int], Field(default_factory=lambda data: []), "default to None"),
        (Annotated[list[int], Field(default_factory=list)], None, "both default and default_factory"),
        (str, Field(pattern="^(?!x)"), r"look-around.*re\.compile"),
    ],
)
def test_a_field_that_cannot_work_is_refused_with_the_fix(hint, default, fix):
    with pytest.raises(DefinitionError, match=f"'function', parameter 'x'.*{fix}"):
        taking(hint, default)


def test_a_compiled_pattern_may_look_ahead():
    made = taking(Annotated[str, Field(pattern=re.compile("^(?!x)"))])
    assert call(made, x="a") == "a"
    with pytest.raises(ToolError, match="pattern"):
        call(made, x="x")


def test_a_decorator_that_needs_positions_gets_them():
    def subtract(a: int, b: int = 1):
        return a - b

    for wrapped in (functools.wraps(subtract)(lambda *args: subtract(*args)), functools.singledispatch(subtract)):
        assert call(tool(wrapped), b=2, a=5) == 3
        assert call(tool(functools.partial(wrapped, 5))) == 4


def test_an_alias_may_stand_for_a_context_or_carry_a_description():
    assert taking(TypeAliasType("Ctx", Context[dict])).takes_context
    assert properties(taking(TypeAliasType("Sku", Annotated[str, "As printed."])))["x"]["description"] == "As printed."


def test_an_object_that_yields_is_refused():
    class Feed:
        async def __call__(self):
            yield 1

    with pytest.raises(DefinitionError, match="'Feed' is a generator"):
        tool(Feed())


@pytest.mark.parametrize(
    ("docstring", "kept"),
    [
        ("Find.\n\nArgs:\n    x: What.\n    https://example.com/syntax", "https://example.com/syntax"),
        ("Find.\n\nFields:\n    id: The key.\n\nArgs:\n    x: What.", "id: The key."),
        ("Find.\n\nParameters\n---\nx : str\n    What.\n\nWARNING: this is billed.", "WARNING: this is billed."),
        (
            "Find.\n\nParameters\n---\nx\n    What.\n\nReturns\n---\nlist of str\n\nNever call twice.",
            "Never call twice.",
        ),
    ],
)
def test_prose_beside_a_section_is_kept(docstring, kept):
    def find(x: str): ...

    find.__doc__ = docstring
    made = tool(find)
    assert " ".join(made.definition["description"].split()).replace("Fields: ", "") == f"Find. {kept}"
    assert properties(made)["x"]["description"] == "What."
