"""What toolturn raises. Every message names the cause and the remedy."""

from typing import Any


class ToolturnError(Exception):
    """The base of the errors that toolturn raises to a program. `ToolError` is for the model, and is not one."""


class DefinitionError(ToolturnError, ValueError):
    """A tool or an agent cannot work as it was defined."""


class UsageError(ToolturnError, ValueError):
    """An argument cannot be used: a history that cannot be mended, an unknown run, a reused run id."""


class JournalError(ToolturnError):
    """The journal cannot be read or written."""


class RunBusy(ToolturnError):
    """Another task or process holds the run."""


class RunIncomplete(ToolturnError):
    """The output of a run that is not done was asked for."""


class APIError(ToolturnError):
    """The API refused a request, or kept failing. `run` can be resumed."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        type: str = "api_error",
        request_id: str | None = None,
        code: str | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.type = type
        self.request_id = request_id
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after
        self.run: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"run": None}  # A run stays in its process.


class ToolError(Exception):
    """Raised by a tool to tell the model something: the text becomes an `is_error` result."""
