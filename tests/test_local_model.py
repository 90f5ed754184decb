"""A real model behind a Messages-compatible server. Set TOOLTURN_LOCAL_MODEL_URL to its address to run these."""

import os

import pytest

from toolturn import Agent, Limits, check_history, tool

URL = os.environ.get("TOOLTURN_LOCAL_MODEL_URL")
pytestmark = [pytest.mark.skipif(not URL, reason="TOOLTURN_LOCAL_MODEL_URL is not set"), pytest.mark.timeout(300)]


@tool(read_only=True)
def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    return f"{ {'Oslo': 17, 'Paris': 23}.get(city, 9) } degrees Celsius in {city}"


@tool
def get_time(city: str) -> str:
    """Get the current time in a city.

    Args:
        city: The name of the city.
    """
    return f"14:35 in {city}"


async def ask(prompt, tools, **arguments):
    settings = {"temperature": 0, "max_tokens": 200, "limits": Limits(turns=6)}
    run = await Agent("local", tools=tools, base_url=URL, api_key="dummy", **settings).run(prompt, **arguments)
    assert (run.status, check_history(run.messages)) == ("done", []), run.messages
    return run, [(call.name, call.input) for call in run.calls if call.status == "ok"]


async def test_a_single_call():
    run, ran = await ask("What is the weather in Oslo?", [get_weather])
    assert ran == [("get_weather", {"city": "Oslo"})] and "17" in run.output


async def test_parallel_calls():
    run, ran = await ask("What is the weather in Oslo and in Paris?", [get_weather])
    assert ran == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Paris"})]
    assert [block["type"] for block in run.messages[2]["content"]] == ["tool_result"] * 2
    assert "17" in run.output and "23" in run.output


async def test_a_forced_call():
    _, ran = await ask("I am going to Oslo.", [get_weather, get_time], tool_choice=get_time)
    assert ran[0] == ("get_time", {"city": "Oslo"})
