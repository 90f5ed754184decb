"""Runs coroutines for sync callers, on an event loop in a thread of its own.

The caller's thread only waits, so this works where a loop is already running, and connections last from call to call.
"""

import asyncio
import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .threads import disown_after_fork

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_here = threading.local()
disown_after_fork(_loops)


def background_loop() -> asyncio.AbstractEventLoop:
    # An async tool that makes a sync call blocks its own loop, so that call gets the next one.
    depth = getattr(_here, "depth", 0)
    if depth not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(depth, loop) is loop:
            threading.Thread(target=_serve, args=(loop, depth), name="toolturn-loop", daemon=True).start()
        else:
            loop.close()
    return _loops[depth]


def wait(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """The coroutine's result. Ctrl-C cancels it, lets it clean up, and goes on with the `run` it left, if any."""
    loop = loop or background_loop()
    ended = threading.Event()
    tasks: list[asyncio.Task[None]] = []
    values: list[T] = []
    errors: list[BaseException] = []

    async def guarded() -> None:
        try:
            values.append(await coroutine)
        except BaseException as error:
            errors.append(error)
        ended.set()

    try:
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(guarded())))
        while not ended.wait(0.5):  # On Windows, a wait with no timeout does not hear Ctrl-C.
            pass
    except BaseException as interrupt:
        for patience in (None, 1):  # A second Ctrl-C cuts the tools' grace short.
            with contextlib.suppress(KeyboardInterrupt):
                loop.call_soon_threadsafe(lambda: loop.call_soon(tasks[0].cancel) if tasks else ended.set())
                ended.wait(patience)
                break
        interrupt.run = getattr(errors[0], "run", None) if errors else next(iter(values), None)  # type: ignore[attr-defined]
        raise
    if errors:
        raise errors.pop()
    return values[0]


def wind_up(close: Callable[[], Coroutine[Any, Any, None]], loop: asyncio.AbstractEventLoop) -> None:
    """`wait`, for the cleanup of a generator: it may be collected on any thread, or once no other thread can run."""
    if asyncio._get_running_loop() is loop:
        asyncio.run_coroutine_threadsafe(close(), loop)
    elif not sys.is_finalizing():
        wait(close(), loop)


def _serve(loop: asyncio.AbstractEventLoop, depth: int) -> None:
    _here.depth = depth + 1
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Raised by some task; the others live on.
            loop.run_forever()


@atexit.register
def _close_generators() -> None:
    for loop in list(_loops.values()):
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)
