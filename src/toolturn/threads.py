"""Worker threads that can be abandoned.

`concurrent.futures` joins its workers at exit and has a fixed number of them, so one stuck tool would hold up both the
process and later calls. These are daemons, and there is always one more.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "toolturn-worker"
_IDLE_SECONDS = 10
_Inbox = queue.SimpleQueue[Callable[[], Callable[[], None]]]
_idle: dict[_Inbox, None] = {}


def disown_after_fork(things: dict[Any, Any]) -> None:
    """A forked child must not even finalize these: its loops and sockets share kernel state with the parent's."""

    def disown() -> None:
        if things:
            _never_finalize(dict(things))
            things.clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown)


def _never_finalize(thing: object) -> None:
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@atexit.register
def _spare_stdin() -> None:
    """A worker may be left inside `input()`. Python aborts if it then closes the stream."""
    if sum(thread.name == _NAME for thread in threading.enumerate()) > len(_idle):
        _never_finalize(sys.stdin)


disown_after_fork(_idle)


def in_thread(function: Callable[..., T], /, *args: Any) -> asyncio.Future[T]:
    """Start `function` at once, with the caller's contextvars. Cancelling the future does not stop it."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    context = contextvars.copy_context()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def job() -> Callable[[], None]:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, context.run(function, *args)
        except StopIteration as error:  # A future refuses to carry this one.
            outcome = future.set_exception, RuntimeError(repr(error))
        except BaseException as error:
            outcome = future.set_exception, error

        def deliver() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(settle, *outcome)

        return deliver

    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name=_NAME, daemon=True).start()
    inbox.put(job)
    return future


def _work(inbox: _Inbox) -> None:
    while True:
        try:
            deliver = inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            try:
                del _idle[inbox]
            except KeyError:  # Taken just now: a job is on its way.
                continue
            return
        _idle[inbox] = None  # Before the caller hears, so that its next job finds this thread.
        deliver()
        del deliver
