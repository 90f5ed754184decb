"""LangChain's `create_agent`, streaming tokens. The variant `sqlite` adds LangGraph's SQLite saver."""

from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryDirectory
from uuid import uuid4

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_anthropic import ChatAnthropic, convert_to_anthropic_tool

from bench.workloads import KEY, MODEL


def _state(prompt):
    return {"messages": [{"role": "user", "content": prompt}]}


@asynccontextmanager
async def agent(workload, functions, url, variant):
    async with AsyncExitStack() as stack:
        saver = None
        if variant == "sqlite":
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            path = f"{stack.enter_context(TemporaryDirectory())}/runs.db"
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(path))
        if workload.mcp:
            from fastmcp.client.transports import StdioTransport
            from langchain.mcp import MCPAdapter

            adapter = await stack.enter_async_context(MCPAdapter(StdioTransport(functions[0], functions[1:])))
            tools = await adapter.list_tools()
        else:
            tools = [tool(function) for function in functions]
        agent = create_agent(ChatAnthropic(model=MODEL, base_url=url, api_key=KEY), tools, checkpointer=saver)

        async def ask(prompt):
            config = {"configurable": {"thread_id": str(uuid4())}} if saver else None
            chunks = []
            async for message, _ in agent.astream(_state(prompt), config, stream_mode="messages"):
                if message.type == "tool":
                    chunks.clear()
                else:
                    chunks.append(message)
            return "".join(chunk.text for chunk in chunks)

        async def batch(prompts):
            states = await agent.abatch(
                [_state(prompt) for prompt in prompts], {"max_concurrency": workload.concurrency}
            )
            return [state["messages"][-1].text for state in states]

        yield batch if workload.concurrency else ask


def definer(url):
    return lambda functions: [convert_to_anthropic_tool(tool(function)) for function in functions]


async def caller(workload, functions, url, variant):
    """`ainvoke` or `invoke` on a tool call, which gives a `ToolMessage`, one call after another."""
    tools = {function.__name__: tool(function) for function in functions}

    def tool_call(call):
        return {"type": "tool_call", "id": call["id"], "name": call["name"], "args": call["input"]}

    async def results(reply):
        return [(await tools[call["name"]].ainvoke(tool_call(call))).content for call in reply["content"]]

    def results_sync(reply):
        return [tools[call["name"]].invoke(tool_call(call)).content for call in reply["content"]]

    return results_sync if workload.sync else results
