"""`worker`."""

import asyncio
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ToolturnError
from .journals import JournalOption
from .target import BaseUrlOption, McpOption, ModelOption, Setup, TargetArgument, ready
from .terminal import say

if TYPE_CHECKING:
    from ..agent import Agent


def command(
    target: TargetArgument,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Temporal's; else localhost:7233.")] = None,
    namespace: Annotated[str | None, typer.Option(metavar="NAME", help="Temporal's namespace.")] = None,
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="The task queue; else the agent's own.")] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs to drive at once.")] = 100,
    grace: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="For calls to finish on a stop.")] = 25,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
) -> None:
    """Drive the runs that toolturn.temporal.Remote submits, until Ctrl-C or SIGTERM.

    Stopping cancels no run: another worker goes on with it. Temporal's own settings apply, such as TEMPORAL_ADDRESS,
    TEMPORAL_API_KEY and TEMPORAL_PROFILE.

    Example:
      toolturn worker shop.py --journal postgresql://db/shop --queue shop
    """
    with ready(Setup(target, model, base_url, None, mcp), journal) as (agent, deps):
        asyncio.run(_serve(agent, address, namespace, queue=queue, deps=deps, concurrency=concurrency, grace=grace))


async def _serve(agent: "Agent[Any]", address: str | None, namespace: str | None, **options: Any) -> None:
    from ..temporal import worker  # First, for its message if the extra is missing.

    # isort: split
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    assert agent.journal
    agent.journal.list(limit=1)  # A journal that cannot be used is reported now, not at each run.
    try:
        config = ClientConfig.load_client_connect_config()
        config["target_host"] = address = address or config.get("target_host") or "localhost:7233"
        config["namespace"] = namespace or config.get("namespace") or "default"
        serving = asyncio.create_task((server := worker(agent, await Client.connect(**config), **options)).run())
        stop, loop = asyncio.create_task((asked := asyncio.Event()).wait()), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(asked.set))
        say(f"Serving queue {server.task_queue} at {address}, with the journal {agent.journal._store.name}.")
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
        if asked.is_set():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            say(f"Stopping. Running calls get {options['grace']:g} s; Ctrl-C again stops at once.")
            await asyncio.wait([serving, asyncio.create_task(server.shutdown())], return_when=asyncio.FIRST_COMPLETED)
        await serving
    except (RuntimeError, ValueError) as error:
        if isinstance(error, ToolturnError):
            raise
        raise ToolturnError(f"Temporal cannot be used; check --address and --namespace. {error}") from None
