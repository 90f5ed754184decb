"""Pydantic AI, through `run_stream_events`."""

import asyncio
from base64 import b64decode
from contextlib import asynccontextmanager, nullcontext

from pydantic_ai import Agent, BinaryContent, FunctionToolset, RunContext, Tool, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.usage import RunUsage, UsageLimits

from bench.workloads import KEY, MODEL


def _model(url):
    return AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY))


def _part(block):
    return block.get("text") or BinaryContent(b64decode(block["source"]["data"]), media_type="image/png")


@asynccontextmanager
async def agent(workload, functions, url, variant):
    options = {"tools": functions}
    if workload.mcp:
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        options = {"toolsets": [MCPToolset(StdioTransport(functions[0], functions[1:]))]}
    agent = Agent(_model(url), max_concurrency=workload.concurrency or None, **options)
    limits = UsageLimits(request_limit=workload.turns + 1)

    async def ask(prompt):
        prompt = prompt if isinstance(prompt, str) else [_part(block) for block in prompt]
        async with agent.run_stream_events(prompt, usage_limits=limits) as events:
            async for event in events:
                last = event
        return last.result.output

    async def gather(prompts):
        return [result.output for result in await asyncio.gather(*map(agent.run, prompts))]

    async with agent if workload.mcp else nullcontext():  # Keeps the connection between runs.
        yield gather if workload.concurrency else ask


def definer(url):
    model = _model(url)

    def definitions(functions):
        parameters = ModelRequestParameters(function_tools=[Tool(function).tool_def for function in functions])
        tools = model.customize_request_parameters(parameters).function_tools
        return [{"name": t.name, "description": t.description, "input_schema": t.parameters_json_schema} for t in tools]

    return definitions


async def caller(workload, functions, url, variant):
    """`ToolManager.handle_call`, which validates and executes as the agent does, one call after another."""
    context = RunContext(deps=None, model=_model(url), usage=RunUsage())
    manager = await ToolManager(FunctionToolset(functions)).for_run_step(context)

    async def result(call):
        value = await manager.handle_call(ToolCallPart(call["name"], call["input"], call["id"]))
        return ToolReturnPart(call["name"], value, call["id"])

    async def results(reply):
        return [(await result(call)).model_response_str() for call in reply["content"]]

    return results
