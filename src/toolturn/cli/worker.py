"""`worker`."""

import asyncio
import os
import re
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
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="The task queue; else TARGET's name.")] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs to drive at once.")] = 100,
    grace: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="For calls to finish on a stop.")] = 25,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    mcp: McpOption = None,
    journal: JournalOption = None,
) -> None:
    """Drive the runs that toolturn.temporal.Remote submits, until Ctrl-C or SIGTERM.

    Clients name the same queue: shop, for shop.py. Stopping cancels no run: another worker goes on with it. Temporal's
    own settings apply, such as TEMPORAL_ADDRESS, TEMPORAL_API_KEY and TEMPORAL_PROFILE.

    Example:
      toolturn worker shop.py --journal postgresql://db/shop
    """
    if queue is None:  # A name, since all that an agent is made of can change in a deploy while runs are in flight.
        queue = re.sub(r"(?i)\.py(?=:|$)", "", os.path.basename(target))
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
        async with worker(agent, await Client.connect(**config), **options):  # Leaving it shuts the worker down.
            stop, loop = asyncio.Event(), asyncio.get_running_loop()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
            say(f"Serving queue {options['queue']} at {address}, with the journal {agent.journal._store.name}.")
            await stop.wait()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            say(f"Stopping. Running calls get {options['grace']:g} s; Ctrl-C again stops at once.")
    except ToolturnError:
        raise
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]  # Later lines quote the file of profiles, which holds API keys.
        advice = "check --address, --namespace, and its key, TLS and profile"
        raise ToolturnError(f"Temporal cannot be used; {advice}. {cause}") from None
