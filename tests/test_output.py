"""Typed answers: asked for through structured outputs, validated here, corrected a bounded number of times."""

import datetime
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator
from typing_extensions import TypedDict

from toolturn import DefinitionError, RunIncomplete
from toolturn.testing import FakeAPI, call, reply, thinking


class Report(BaseModel):
    city: str
    degrees: int = Field(ge=-90, le=60)

    @field_validator("city")
    @classmethod
    def on_the_map(cls, city):
        if city == "Atlantis":
            raise ValueError("not on the map")
        return city


@dataclass
class Visit:
    day: datetime.date
    report: Report | None = None


class Row(TypedDict):
    value: int


class Tree(BaseModel):
    children: list["Tree"]


GOOD, OSLO = '{"city": "Oslo", "degrees": -4}', Report(city="Oslo", degrees=-4)


def measure(city: str) -> int:
    return -4


@pytest.mark.parametrize(
    ("type", "text", "value"),
    [
        (Report, GOOD, OSLO),
        (Report, f"Here it is:\n```json\n{GOOD}\n```", OSLO),
        (Visit, '{"day": "2026-01-02"}', Visit(datetime.date(2026, 1, 2))),
        (Row, '{"value": 1}', {"value": 1}),
        (list[Report], f'{{"value": [{GOOD}]}}', [OSLO]),
        (Report | None, '{"value": null}', None),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (bool, '{"value": false}', False),
        (tuple[int, ...], '{"value": [1, 2]}', (1, 2)),
    ],
)
async def test_types_that_the_api_enforces(make_agent, type, text, value):
    with FakeAPI([text]) as api:
        run = await make_agent(api, output=type).run("Go")
    assert run.output == value and isinstance(run.output, value.__class__)
    assert api.requests[0]["output_config"]["format"]["schema"]["type"] == "object"
    assert api.requests[0]["messages"] == [{"role": "user", "content": "Go"}]


@pytest.mark.parametrize(
    ("type", "text", "value"),
    [
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
    ],
)
async def test_a_type_that_the_api_would_narrow_is_asked_for_in_words(make_agent, type, text, value):
    with FakeAPI([text]) as api:
        assert (await make_agent(api, output=type).run("Go")).output == value
    assert "output_config" not in api.requests[0] and "JSON Schema" in str(api.requests[0]["messages"])


@pytest.mark.both_transports
async def test_with_tools_thinking_and_effort(make_agent):
    script = [[thinking("Measure."), "Measuring.", call("measure", city="Oslo")], [thinking("Answer."), GOOD]]
    settings = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    with FakeAPI(script) as api:
        run = await make_agent(api, tools=[measure], output=Report, **settings).run("Go")
    assert (run.output, api.refused) == (OSLO, [])
    assert [request["output_config"].keys() for request in api.requests] == [{"effort", "format"}] * 2


async def test_narration_before_a_server_tool_is_not_the_answer(make_agent):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
    found = {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": []}
    with FakeAPI([["Searching.", use, found, GOOD[:9], GOOD[9:]]]) as api:
        agent = make_agent(api, tools=[{"type": "web_search_20250305", "name": "web_search"}], output=Report)
        assert (await agent.run("Go")).output == OSLO


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ("It is cold.", "not JSON"),
        (GOOD[:-1], "not JSON"),
        ("[" * 5000, "not JSON"),
        ("null", "object"),
        ('{"city": "Oslo"}', "degrees"),
        ('{"city": "Oslo", "degrees": 900}', "60"),
        ('{"city": "Atlantis", "degrees": 9}', "not on the map"),
    ],
    ids=lambda text: text[:20],
)
async def test_a_wrong_answer_is_corrected_twice_at_most(make_agent, wrong, told):
    with FakeAPI([wrong, wrong, GOOD, wrong, wrong, wrong, GOOD]) as api:
        agent = make_agent(api, output=Report)
        assert (await agent.run("Go")).output == OSLO
        assert told in str(api.requests[1]["messages"][-1])
        failed = await agent.run("Go")
        assert (failed.status, failed.reason) == ("failed", "invalid_output")
        with pytest.raises(RunIncomplete, match="invalid_output"):
            _ = failed.output
        assert (await agent.resume(failed)).output == OSLO


async def test_calls_between_wrong_answers_do_not_lift_the_bound(make_agent):
    def model(body):
        return "It is cold." if "tool_result" in str(body["messages"][-1]) else call("measure", city="Oslo")

    with FakeAPI(model) as api:
        run = await make_agent(api, tools=[measure], output=Report).run("Go")
    assert (run.status, run.reason, len(api.requests)) == ("failed", "invalid_output", 6)


@pytest.mark.parametrize("stop_reason", ["max_tokens", "refusal"])
async def test_an_answer_that_did_not_end_is_no_output(make_agent, stop_reason):
    with FakeAPI([reply(GOOD, stop_reason=stop_reason)]) as api, pytest.raises(RunIncomplete):
        _ = (await make_agent(api, output=Report).run("Go")).output


async def test_a_validator_that_crashes_is_not_raised_or_quoted(make_agent):
    @dataclass
    class Picky:
        n: int

        def __post_init__(self):
            {1: "one"}[self.n if self.n == 1 else "hunter2"]

    with FakeAPI(['{"n": 2}', '{"n": 1}']) as api:
        assert (await make_agent(api, output=Picky).run("Go")).output.n == 1
    assert "hunter2" not in str(api.requests)


@pytest.mark.parametrize(
    "output", [{"type": "object"}, "json", OSLO, subprocess.Popen], ids=["schema", "text", "value", "class"]
)
async def test_what_is_not_a_type_of_data_is_refused(make_agent, output):
    with FakeAPI([]) as api, pytest.raises(DefinitionError, match="output="):
        make_agent(api, output=output)


TYPED = """
from dataclasses import dataclass
from typing import Literal, assert_type
from toolturn import Agent, Run, tool

@dataclass
class Report:
    city: str

@tool(read_only=True)
def measure(city: str) -> int:
    return -4

async def main() -> None:
    agent = Agent("model", tools=[measure], output=Report)
    assert_type(measure("Oslo"), int)
    assert_type(await agent.run("Go", tool_choice=measure), Run[Report])
    assert_type(agent.run_sync("Go").output, Report)
    assert_type((await agent.resume("id")).output, Report)
    assert_type(Agent("model").run_sync("Go").output, str)
    assert_type(Agent("model", output=list[Report]).run_sync("Go").output, list[Report])
    assert_type(Agent("model", output=Report | None).run_sync("Go").output, Report | None)
    assert_type(Agent("model", output=Literal["a", "b"]).run_sync("Go").output, Literal["a", "b"])
    Agent("model", max_token=5)  # type: ignore[call-arg]
    async with agent.stream("Go") as stream:
        async for event in stream:
            if event.type == "text":
                assert_type(event.text, str)
    assert_type(stream.run.output, Report)
"""


def test_type_checkers_infer_the_output(tmp_path, pytestconfig):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(TYPED)
    cache = pytestconfig.cache.mkdir("mypy") if hasattr(pytestconfig, "cache") else tmp_path
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", cache, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
