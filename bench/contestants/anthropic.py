"""The SDK's `tool_runner`. It uses server-held threads by default, so it sends only the new messages of each turn."""

from contextlib import asynccontextmanager

from anthropic import Anthropic, AsyncAnthropic, beta_async_tool, beta_tool

from bench.workloads import KEY, MODEL


@asynccontextmanager
async def agent(workload, functions, url, variant):
    # Only the blocking runner takes tools that are plain functions.
    client = (Anthropic if workload.sync else AsyncAnthropic)(base_url=url, api_key=KEY)
    tools = [(beta_tool if workload.sync else beta_async_tool)(function) for function in functions]

    def runner(prompt):
        messages = [{"role": "user", "content": prompt}]
        return client.beta.messages.tool_runner(
            model=MODEL, max_tokens=16_384, tools=tools, messages=messages, stream=True
        )

    async def ask(prompt):
        async for stream in runner(prompt):
            async for _ in stream:
                pass
        return (await stream.get_final_message()).content[-1].text

    def ask_sync(prompt):
        for stream in runner(prompt):
            for _ in stream:
                pass
        return stream.get_final_message().content[-1].text

    yield ask_sync if workload.sync else ask


def definer(url):
    return lambda functions: [beta_async_tool(function).to_dict() for function in functions]


async def caller(functions, url):
    """The runner answers only its own replies, so this is `tool.call` in a loop: serial, with no time limit."""
    tools = {function.__name__: beta_async_tool(function) for function in functions}

    async def result(call):
        content = await tools[call["name"]].call(call["input"])
        return {"type": "tool_result", "tool_use_id": call["id"], "content": content}

    async def results(reply):
        return [(await result(call))["content"] for call in reply["content"]]

    return results
