"""The SDK's `tool_runner`. It uses server-held threads by default, so it sends only the new messages of each turn."""

import functools
import json
from contextlib import AsyncExitStack, asynccontextmanager

from anthropic import Anthropic, AsyncAnthropic, beta_async_tool, beta_tool

from bench.contestants import bounded
from bench.workloads import KEY, MODEL


def _dumping(function):
    """The runner takes only text and blocks, so a tool that has records makes the JSON itself."""

    @functools.wraps(function)
    async def dumped(**input):
        return json.dumps(await function(**input))

    return dumped


def _tools(workload, functions):
    functions = map(_dumping, functions) if workload.records else functions
    return [(beta_tool if workload.sync else beta_async_tool)(function) for function in functions]


async def _mcp_tools(command, stack):
    from anthropic.lib.tools.mcp import async_mcp_tool
    from mcp import ClientSession, StdioServerParameters, stdio_client

    pipes = await stack.enter_async_context(stdio_client(StdioServerParameters(command=command[0], args=command[1:])))
    session = await stack.enter_async_context(ClientSession(*pipes))
    await session.initialize()
    return [async_mcp_tool(tool, session) for tool in (await session.list_tools()).tools]


def _runners(workload, tools, url):
    # Only the blocking runner takes tools that are plain functions.
    client = (Anthropic if workload.sync else AsyncAnthropic)(base_url=url, api_key=KEY)
    return lambda prompt, stream: client.beta.messages.tool_runner(
        model=MODEL, max_tokens=16_384, tools=tools, messages=[{"role": "user", "content": prompt}], stream=stream
    )


@asynccontextmanager
async def agent(workload, functions, url, variant):
    async with AsyncExitStack() as stack:
        tools = await _mcp_tools(functions, stack) if workload.mcp else _tools(workload, functions)
        runner = _runners(workload, tools, url)

        async def ask(prompt):
            async for stream in runner(prompt, stream=True):
                async for _ in stream:
                    pass
            return (await stream.get_final_message()).content[-1].text

        def ask_sync(prompt):
            for stream in runner(prompt, stream=True):
                for _ in stream:
                    pass
            return stream.get_final_message().content[-1].text

        async def unstreamed(prompt):
            return (await runner(prompt, stream=False).until_done()).content[-1].text

        yield bounded(unstreamed, workload.concurrency) if workload.concurrency else ask_sync if workload.sync else ask


def definer(url):
    return lambda functions: [beta_async_tool(function).to_dict() for function in functions]


def parse(reply):
    from anthropic.types.beta.parsed_beta_message import ParsedBetaMessage

    return ParsedBetaMessage.construct(**reply)


async def caller(workload, functions, url, variant):
    """The runner's `generate_tool_call_response`, or for `bare` only `tool.call`. Both are serial, with no time limit.

    The runner answers only its own replies, so each is put where its loop would put it. Its history, which it reads
    through for every reply, stays at one message.
    """
    tools = {tool.name: tool for tool in _tools(workload, functions)}
    runner = _runners(workload, list(tools.values()), url)("Go", stream=False)

    def respond(reply):
        runner._last_message, runner._cached_tool_call_response = reply, None
        return runner.generate_tool_call_response()

    async def results(reply):
        return [block["content"] for block in (await respond(reply))["content"]]

    def results_sync(reply):
        return [block["content"] for block in respond(reply)["content"]]

    async def bare(reply):
        return [await tools[call.name].call(call.input) for call in reply.content]

    def bare_sync(reply):
        return [tools[call.name].call(call.input) for call in reply.content]

    if variant == "bare":
        return bare_sync if workload.sync else bare
    return results_sync if workload.sync else results
