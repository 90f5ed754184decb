"""toolturn. The plain contestant reads every event of `stream`, as the peers read theirs."""

from contextlib import ExitStack, asynccontextmanager

import toolturn
from bench.workloads import KEY, MODEL


@asynccontextmanager
async def agent(workload, functions, url, variant):
    with ExitStack() as stack:
        options = {"base_url": url, "api_key": KEY}
        if variant == "sdk":
            from anthropic import AsyncAnthropic

            options = {"client": AsyncAnthropic(**options)}
        if workload.journal:
            from tempfile import TemporaryDirectory

            options["journal"] = f"{stack.enter_context(TemporaryDirectory())}/runs.db"
        tools = [toolturn.tool(read_only=workload.read_only)(function) for function in functions]
        agent = toolturn.Agent(MODEL, tools=tools, limits=toolturn.Limits(turns=200), **options)

        async def stream(prompt):
            async with agent.stream(prompt) as events:
                async for _ in events:
                    pass
            return events.run.output

        async def run(prompt):
            return (await agent.run(prompt)).output

        def stream_sync(prompt):
            with agent.stream_sync(prompt) as events:
                for _ in events:
                    pass
            return events.run.output

        def run_sync(prompt):
            return agent.run_sync(prompt).output

        yield {"": stream, "sdk": stream, "run": run, "stream_sync": stream_sync, "run_sync": run_sync}[variant]


def definer(url):
    return lambda functions: toolturn.Toolbox([toolturn.tool(function) for function in functions]).definitions


async def caller(functions, url):
    toolbox = toolturn.Toolbox(functions)

    async def results(reply):
        return [block["content"] for block in (await toolbox.results(reply))["content"]]

    return results
