"""`fake`."""

import contextlib
import itertools
import signal
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ToolturnError, UsageError
from .terminal import line, out, say


def command(
    script: Annotated[Path | None, typer.Argument(metavar="SCRIPT", help="A JSON list of steps.")] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 0,
    loop: Annotated[bool, typer.Option("--loop", help="Start the script again when it ends.")] = False,
    invent: Annotated[
        list[str] | None,
        typer.Option(metavar="TOOL", help="With no script: make up a call to this tool, or to all that match 'get_*'."),
    ] = None,
) -> None:
    """Serve a scripted Messages API on 127.0.0.1, for a client in any language, until Ctrl-C or SIGTERM.

    The address is the only line on stdout. Each request takes one step: text, a call, a list of those, or a fault.
    A request that the real API would refuse is refused. The exit code is 1 if one was, or if the script had too few
    steps or too many.

    Example:
      echo '[{"call": "get_weather", "input": {"location": "Oslo"}}, {"error": 529}, "Cold."]' > script.json
      toolturn fake script.json --port 8787
    """
    from .. import testing

    if (script is None) == (not invent) or (invent and loop):
        raise UsageError("Give either a SCRIPT, with or without --loop, or --invent TOOL.")
    api = testing.FakeAPI(_steps(script, loop) if script else testing.invent(*invent or ()), port=port)
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(api)
            except OSError as error:
                raise UsageError(f"Port {port} cannot be used ({error.strerror}); choose another --port.") from None
            refused = _serve(api)
    except AssertionError as failure:
        raise ToolturnError(str(failure)) from None
    raise typer.Exit(1 if refused else 0)


def _steps(path: Path, loop: bool) -> Any:
    from ..testing.files import read_script

    steps = read_script(path)
    endless = itertools.cycle(steps)
    return (lambda body: next(endless)) if loop else steps


def _serve(api: Any) -> int:
    """Tell of each request until a signal comes. Gives the number refused."""
    numbers, refused = itertools.count(1), 0

    def report() -> None:
        nonlocal refused
        while api.requests:  # Dropped once told, or a long session would keep every conversation.
            body = api.requests.pop(0)
            say(f"Request {next(numbers)}: {line(body.get('model'), 60)}")
        api.headers.clear()
        while api.refused:
            refused += 1
            say(f"Refused: {line(api.refused.pop(0), 500)}")

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    out(api.url)
    while not signals:
        report()
        time.sleep(0.1)
    report()
    return refused
