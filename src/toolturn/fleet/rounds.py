"""The transport of batched runs. Thousands are in flight, a few work at a time, and a round goes when none can work."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ..transport.batches import Batches
from ..wire.request import Request
from ..wire.stream import Reply


@dataclass(eq=False, slots=True)
class _Seat:
    held: bool = False
    waits: int = 0
    """More than one if the run has several agents as tools, all waiting for money."""


_seat: ContextVar[_Seat] = ContextVar("seat")


class Rounds:
    def __init__(self, batches: Batches, concurrency: int, changed: Callable[[], None]) -> None:
        self.batches, self._changed = batches, changed
        self._seats = asyncio.Semaphore(concurrency)
        self._working: set[_Seat] = set()
        """The runs that have a seat or are in line for one."""

    @property
    def due(self) -> bool:
        return not self._working and bool(self.batches.gathered)

    async def send(self, request: Request, reply: Reply, idle: float, patience: float = math.inf) -> None:
        async with self.parked():
            while (outcome := await self.batches.add(request)) is None:
                pass
        self.batches.deliver(request, outcome, reply)  # Only now: it starts calls, and a cancel would void it.

    @contextlib.asynccontextmanager
    async def seated(self) -> AsyncIterator[None]:
        """Around the whole of a run, in a task of its own."""
        _seat.set(seat := _Seat())
        try:
            await self._sit(seat)
            yield
        finally:
            self._leave(seat)

    @contextlib.asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        """The run can do nothing until a round has ended."""
        seat = _seat.get()
        seat.waits += 1
        self._leave(seat)
        try:
            yield
        finally:
            seat.waits -= 1
        if not seat.waits:
            await self._sit(seat)

    async def _sit(self, seat: _Seat) -> None:
        self._working.add(seat)
        self._changed()
        await self._seats.acquire()
        if seat.held or seat.waits:
            self._seats.release()
        else:
            seat.held = True

    def _leave(self, seat: _Seat) -> None:
        if seat.held:
            seat.held = False
            self._seats.release()
        self._working.discard(seat)
        self._changed()
