"""Calls a tool that has been cleared to run, and makes a result of whatever it returns or raises.

An unexpected exception reaches the model as its type only: its text may hold anything.
"""

import inspect
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..errors import ToolError
from ..logger import logger
from ..threads import in_thread
from ..wire.json import plain
from .call import Call, Deny, Result, failure_text
from .job import Interrupted, Job
from .tool import Tool
from .vetting import callback

if TYPE_CHECKING:
    from .runner import Runner

_SCALARS = frozenset({str, int, float, bool, type(None)})


async def execute(runner: "Runner", job: Job, tool: Tool[..., Any], arguments: dict[str, Any]) -> Result:
    call = job.call
    error: BaseException | None = None
    job.context = runner.context(job) if tool.takes_context else None
    job.started, job.in_thread = time.time(), not tool.is_async
    job.wake()
    try:
        if job.in_thread:
            value = await in_thread(_invoke, runner, job, tool, arguments)
        else:
            value = tool.invoke(arguments, job.context)
        if inspect.isawaitable(value):
            job.awaited = True
            value = _rows(await value)
    except Interrupted as interrupted:
        return job.stopped(str(interrupted))._replace(error=interrupted)
    except ToolError as told:
        value = error = told
    except (Exception, SystemExit, BaseExceptionGroup) as unexpected:
        value, error = _for_the_model(call, unexpected), unexpected
    job.awaited = False
    if job.settled or job.void:
        return job.stopped("cancelled")
    if type(value) is Result:
        return value
    if runner.hooks.after_call:
        value, refusal = await after(runner.hooks.after_call, call, value)
        error = refusal or error
    if isinstance(value, ToolError):
        return Result("error", failure_text(value), None, error)
    return runner.encode(call, value) if _is_small(value) else await in_thread(runner.encode, call, value)


def _for_the_model(call: Call, error: BaseException) -> ToolError:
    kind = type(error)
    if kind.__name__ == "ToolError" and kind.__module__.startswith("anthropic."):  # The SDK's, meant for the model too.
        return ToolError(str(error))
    logger.error("The tool %s raised", call.name, exc_info=error)
    return ToolError(f"The tool failed with an unexpected {kind.__name__}.")


def _invoke(runner: "Runner", job: Job, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        value = tool.invoke(arguments, job.context)
        if runner.hooks.after_call or inspect.isawaitable(value) or isinstance(value, ToolError) or job.settled:
            return _rows(value)
        return runner.encode(job.call, value)  # Here, as a cursor or generator belongs to this thread.
    finally:
        job.in_thread = False


async def after(hook: Any, call: Call, value: Any) -> tuple[Any, Exception | None]:
    """The value that the hook lets through, and what it raised."""
    try:
        changed = await callback(hook, replace(call, input=plain(call.input)), value)
        if isinstance(changed, Deny) or (changed is False and value is not False):
            raise ToolError(changed.reason if changed else "a check refused it.")
    except Exception as refusal:
        if not isinstance(refusal, ToolError):
            logger.exception("after_call raised, so the result of %s is withheld", call.name)
        why = str(refusal) if isinstance(refusal, ToolError) else type(refusal).__name__
        return ToolError(f"The tool ran, but its result was withheld: {why}"), refusal
    return value if changed is None or changed is True else changed, None


def _rows(value: Any) -> Any:
    """A database cursor can be read only in the thread that made it."""
    if isinstance(value, Iterator) and hasattr(value, "fetchmany"):
        from .results.values import MAX_DRAWN

        return iter(value.fetchmany(MAX_DRAWN + 1))
    return value


def _is_small(value: Any) -> bool:
    """Whether it is a little plain data, which is quicker to encode than to hand to a thread."""
    nodes = [value]
    for node in nodes:
        if type(node) in _SCALARS:
            continue
        is_record = hasattr(node, "__pydantic_fields__") and hasattr(node, "__dict__")
        children = vars(node).values() if is_record else node.values() if type(node) is dict else node
        if not (is_record or type(node) in (dict, list, tuple)) or len(nodes) + len(children) > 500:
            return False
        nodes += children
    return True
