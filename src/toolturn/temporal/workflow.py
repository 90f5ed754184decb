"""One workflow for each run. It knows nothing but when to have a worker look at the journal again."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

ADVANCE = "toolturn.advance"
SILENCE_SECONDS = 15.0
"""A worker that is not heard from for this long is taken for dead."""
FIRST_LOOK_SECONDS, LAST_LOOK_SECONDS = 60.0, 86_400.0
"""A waiting run is looked at unasked, ever more rarely: a signal can be lost with its sender, or the run deleted."""
MAX_EVENTS = 200

# The activity fails only if it could not hold the run. A run that failed is a result, and is not tried again.
_UNTIL_HELD = RetryPolicy(initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=10))


# Not sandboxed: this file reads no clock or state of its own, and the sandbox would import toolturn anew for each run.
@workflow.defn(name="toolturn.run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str, pause: float = 0) -> str:
        cancel = False
        while True:
            if not cancel and workflow.info().get_current_history_length() > MAX_EVENTS:
                workflow.continue_as_new(args=[run_id, pause])  # It begins with a look, so no signal is lost.
            self._woken = False
            try:
                status, cancel = await self._advance(run_id, cancel), False
                if status == "waiting":
                    pause = min(max(2 * pause, FIRST_LOOK_SECONDS), LAST_LOOK_SECONDS)
                    with contextlib.suppress(TimeoutError):
                        await workflow.wait_condition(lambda: self._woken, timeout=pause)
                elif not self._woken:
                    return status
                pause = 0 if self._woken else pause
            except (asyncio.CancelledError, ActivityError) as error:
                if not is_cancelled_exception(error):
                    raise
                cancel = True  # By Temporal's own tools.

    async def _advance(self, run_id: str, cancel: bool) -> str:
        status: str = await workflow.execute_activity(
            ADVANCE,
            args=[run_id, cancel],
            start_to_close_timeout=timedelta(days=3650),  # Temporal wants one; a run has its own limits.
            heartbeat_timeout=timedelta(seconds=SILENCE_SECONDS),
            retry_policy=_UNTIL_HELD,
            cancellation_type=workflow.ActivityCancellationType.ABANDON,  # It hears of a cancel through the journal.
        )
        return status
