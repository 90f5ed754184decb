"""What a running tool knows about its call."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from ..errors import UsageError

Deps = TypeVar("Deps", default=Any)

listener: ContextVar[Callable[[Any], None] | None] = ContextVar("listener", default=None)
"""Hears the progress of the calls that this task makes outside an agent's run."""


@dataclass(slots=True)
class Context(Generic[Deps]):
    """A tool's parameter of this type is filled by the runtime and hidden from the model."""

    deps: Deps = field(repr=False)
    """What was passed as `deps=`."""
    call_id: str = ""
    idempotency_key: str = ""
    """The same for every attempt at this call, and different for every other call."""
    tool_name: str = ""
    """The name that the model called: for a toolset, that of the member."""
    cancelled: bool = False
    """Set at a timeout or cancellation. A sync tool cannot be interrupted, so a long one should look at it."""
    _report: Callable[[Any], None] | None = field(default_factory=listener.get, repr=False)
    _whole_result: Callable[[str], str | None] = field(default=lambda call_id: None, repr=False)
    _result_chars: int = field(default=100_000, repr=False)
    _driver: Any = field(default=None, repr=False)

    def progress(self, value: Any) -> None:
        """Tell stream listeners how the call is going. Safe from any thread."""
        if self._report:
            self._report(value)

    def add_tools(self, *tools: Callable[..., Any]) -> None:
        """Give the model more tools from its next turn on, in this run only."""
        self._run().add_tools(tools)

    def remove_tools(self, *tools: Callable[..., Any] | str) -> None:
        """Withdraw tools. A call to one that has not started by now does not run."""
        self._run().remove_tools(tools)

    def _run(self) -> Any:
        if self._driver is None:
            raise UsageError("Tools can be changed only in an agent's run; with a Toolbox, make a new one.")
        return self._driver
