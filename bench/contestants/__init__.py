"""One module a library, used as its manual shows, with default settings except where a limit would end a workload.

A contestant is named `module` or `module-variant`. A module has:

- `agent(workload, functions, url, variant)`: a context manager that gives a function from a prompt to the final answer.
  If the workload has a `concurrency`, it is from all prompts to all answers. With `mcp`, `functions` is a command;
- `definer(url)`: gives a function from functions to their API definitions;
- `caller(workload, functions, url, variant)`: gives a function that validates and runs a reply's calls, and returns
  each result's text. The reply is a dict, or what the module's `parse` has made of it before the clock starts.
"""

import asyncio


def bounded(ask, concurrency):
    """`map` for a library that has none."""
    seats = asyncio.Semaphore(concurrency)

    async def seated(prompt):
        async with seats:
            return await ask(prompt)

    return lambda prompts: asyncio.gather(*map(seated, prompts))
