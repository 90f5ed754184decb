"""toolturn. The plain contestant reads every event of `stream`, as the peers read theirs."""

from contextlib import AsyncExitStack, asynccontextmanager

import toolturn
from bench.workloads import KEY, MODEL


@asynccontextmanager
async def agent(workload, functions, url, variant):
    async with AsyncExitStack() as stack:
        options = {"base_url": url, "api_key": KEY}
        if variant == "sdk":
            from anthropic import AsyncAnthropic

            options = {"client": AsyncAnthropic(**options)}
        if workload.journal:
            from tempfile import TemporaryDirectory

            options["journal"] = f"{stack.enter_context(TemporaryDirectory())}/runs.db"
        if workload.tools > 100:  # Or it would defer their definitions.
            options["search"] = False
        if workload.mcp:
            from toolturn.mcp import connect

            tools = await stack.enter_async_context(connect(functions))
        else:
            tools = [toolturn.tool(read_only=workload.read_only)(function) for function in functions]
        agent = toolturn.Agent(MODEL, tools=tools, limits=toolturn.Limits(turns=workload.turns + 1), **options)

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

        async def mapped(prompts):
            outputs = {run.index: run.output async for run in agent.map(prompts, concurrency=workload.concurrency)}
            return [outputs[index] for index in range(len(prompts))]

        views = {"": stream, "sdk": stream, "run": run, "stream_sync": stream_sync, "run_sync": run_sync}
        yield mapped if workload.concurrency else views[variant]


def definer(url):
    return lambda functions: toolturn.Toolbox([toolturn.tool(function) for function in functions]).definitions


async def caller(workload, functions, url, variant):
    toolbox = toolturn.Toolbox(functions)

    async def results(reply):
        return [block["content"] for block in (await toolbox.results(reply))["content"]]

    def results_sync(reply):
        return [block["content"] for block in toolbox.results_sync(reply)["content"]]

    return results_sync if variant == "sync" else results
