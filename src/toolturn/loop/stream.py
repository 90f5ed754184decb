"""A run with a listener. The run does not wait for the listener, except to let it have the last word."""

import asyncio
import contextlib
import queue
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NoReturn, Self

from ..blocking import background_loop, wait, wind_up
from ..errors import UsageError
from ..wire.json import clean
from .driver import Driver
from .events import EndEvent, Event
from .facts import Said
from .run import OutputT, Run


class _Stream(Generic[OutputT]):
    _put: Callable[[Any], None]
    """Takes events, and futures to be set when the listener gets that far."""

    def __init__(self, open: Callable[[], Coroutine[Any, Any, Driver]]) -> None:
        self._open = open
        self._driver: Driver | None = None
        self._run: Run[OutputT] | None = None
        self._so_far: Run[OutputT] | None = None
        self._error: BaseException | None = None
        self._cancelled = self._ended = False

    @property
    def run(self) -> Run[OutputT]:
        """The run so far."""
        driver = self._entered()
        if self._run:
            return self._run
        self._so_far = self._so_far._now() if self._so_far else Run(driver.log, output=driver.plan.output)
        return self._so_far

    def cancel(self) -> None:
        """Stop the run. No call starts after this, and the stream goes on to its `end` event. Safe from any thread."""
        driver = self._entered()
        if not (self._cancelled or driver.closing):
            self._cancelled = driver.calls.stopping = True
            self._loop.call_soon_threadsafe(lambda: driver.closing or self._task.cancel())

    def say(self, text: str) -> None:
        """Add to the conversation at the next safe point: after the results of the calls that are running."""
        if not (isinstance(text, str) and text.strip()):
            raise UsageError("say() takes text that is not empty.")
        driver = self._entered()
        driver.on_loop(lambda: driver.record(Said(clean(text), "user")))

    def add_tools(self, *tools: Callable[..., Any]) -> None:
        """Give the model more tools from its next turn on, in this run only."""
        self._entered().add_tools(tools)

    def remove_tools(self, *tools: Callable[..., Any] | str) -> None:
        """Withdraw tools. A call to one that has not started by now does not run."""
        self._entered().remove_tools(tools)

    def _entered(self) -> Driver:
        if self._driver is None:
            raise UsageError("Use `async with agent.stream(...) as s`, or `with agent.stream_sync(...) as s`.")
        return self._driver

    async def _start(self) -> None:
        if self._driver:
            raise UsageError("A stream is entered once; make another with agent.stream(...).")
        self._driver = driver = await self._open()
        self._loop = asyncio.get_running_loop()
        driver.emit, driver.caught_up = self._put, self._caught_up
        self._task = self._loop.create_task(self._drive(driver))

    async def _drive(self, driver: Driver) -> None:
        try:
            self._run = await driver.run()
        except BaseException as error:
            self._run = getattr(error, "run", None)
            if not isinstance(error, asyncio.CancelledError):
                self._error = error
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            self._put(EndEvent(self.run))
            self._put(None)

    async def _caught_up(self) -> None:
        self._put(reached := self._loop.create_future())
        await reached

    async def _finish(self, leaving: BaseException | None) -> None:
        self.cancel()
        again = None
        while not self._task.done():
            try:
                await asyncio.wait([self._task])
            except asyncio.CancelledError as cancel:  # It cuts the tools' grace short; the run still has to end.
                again = cancel
                self._task.cancel()
        for error in (leaving, again):
            if error and not isinstance(error, Exception):
                error.run = self.run  # type: ignore[attr-defined]
        if again:
            raise again
        if not leaving:
            self._raise_any()

    def _raise_any(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error


def _reach(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Stream(_Stream[OutputT]):
    """`async with agent.stream(...) as s: async for event in s`. Leaving the block early cancels the run."""

    def __enter__(self) -> NoReturn:
        raise UsageError("Use `async with agent.stream(...)`, or `with agent.stream_sync(...)`.")

    def __exit__(self, *unused: object) -> None: ...

    async def __aenter__(self) -> Self:
        self._items: deque[Any] = deque()
        self._arrived = asyncio.Event()
        await self._start()
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._task.done() and not error:
            self._raise_any()
        else:
            await self._finish(error)

    def _put(self, item: Any) -> None:
        self._items.append(item)
        self._arrived.set()

    def __aiter__(self) -> Self:
        self._entered()
        return self

    async def __anext__(self) -> Event:
        while not self._ended:
            if not self._items:
                self._arrived.clear()
                await self._arrived.wait()
            elif (item := self._items.popleft()) is None:
                self._ended = True
            elif isinstance(item, asyncio.Future):
                _reach(item)
            else:
                return item  # type: ignore[no-any-return]
        self._raise_any()
        raise StopAsyncIteration


class SyncStream(_Stream[OutputT]):
    """`with agent.stream_sync(...) as s: for event in s`. Leaving the block early cancels the run."""

    def __enter__(self) -> Self:
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._put = self._items.put
        wait(self._start(), background_loop())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._ended and not error:
            self._raise_any()
        else:
            self.cancel()
            wind_up(lambda: self._finish(error), self._loop)

    def __iter__(self) -> Self:
        self._entered()
        return self

    def __next__(self) -> Event:
        while not self._ended:
            with contextlib.suppress(queue.Empty):  # On Windows, a wait with no timeout does not hear Ctrl-C.
                item = self._items.get(timeout=0.5)
                if item is None:
                    self._ended = True
                elif isinstance(item, asyncio.Future):
                    self._loop.call_soon_threadsafe(_reach, item)
                else:
                    return item  # type: ignore[no-any-return]
        self._raise_any()
        raise StopIteration
