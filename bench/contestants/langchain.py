"""LangChain's `create_agent`, streaming tokens. The variant `sqlite` adds LangGraph's SQLite saver."""

from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryDirectory
from uuid import uuid4

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_anthropic import ChatAnthropic, convert_to_anthropic_tool

from bench.workloads import KEY, MODEL


@asynccontextmanager
async def agent(workload, functions, url, variant):
    async with AsyncExitStack() as stack:
        saver = None
        if variant == "sqlite":
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            path = f"{stack.enter_context(TemporaryDirectory())}/runs.db"
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(path))
        model = ChatAnthropic(model=MODEL, base_url=url, api_key=KEY)
        agent = create_agent(model, [tool(function) for function in functions], checkpointer=saver)

        async def ask(prompt):
            state = {"messages": [{"role": "user", "content": prompt}]}
            config = {"configurable": {"thread_id": str(uuid4())}} if saver else None
            chunks = []
            async for message, _ in agent.astream(state, config, stream_mode="messages"):
                if message.type == "tool":
                    chunks.clear()
                else:
                    chunks.append(message)
            return "".join(chunk.text for chunk in chunks)

        yield ask


def definer(url):
    return lambda functions: [convert_to_anthropic_tool(tool(function)) for function in functions]


async def caller(functions, url):
    """`ainvoke` on a tool call, which gives a `ToolMessage`, one call after another."""
    tools = {function.__name__: tool(function) for function in functions}

    async def result(call):
        return await tools[call["name"]].ainvoke(
            {"type": "tool_call", "id": call["id"], "name": call["name"], "args": call["input"]}
        )

    async def results(reply):
        return [(await result(call)).content for call in reply["content"]]

    return results
