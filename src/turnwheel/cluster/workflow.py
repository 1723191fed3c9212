"""A session's workflow. Its history holds the session's id and some times, and nothing that anyone said.

Running workflows replay this code, so a change to the order of its commands needs `workflow.patched`.
"""

import contextlib
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE = "turnwheel.advance"
# Pauses that grew would make a long turn slower to take over with each worker that it outlives.
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.5), backoff_coefficient=1)
_LONGEST_TURN = timedelta(days=365)  # Temporal wants a limit. The agent's own is `limits.seconds`.


@dataclass(frozen=True)
class Assignment:
    session_id: str
    heartbeat_seconds: float


@workflow.defn(name="turnwheel.session", sandboxed=False)
class SessionWorkflow:
    """It lasts while there is work, or a question that will expire. A wake-up starts it again."""

    def __init__(self) -> None:
        self._woken = True

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, assignment: Assignment) -> None:
        while True:
            self._woken = False
            come_back_in: float | None = await workflow.execute_activity(
                ADVANCE,
                assignment.session_id,
                start_to_close_timeout=_LONGEST_TURN,
                heartbeat_timeout=timedelta(seconds=assignment.heartbeat_seconds),
                retry_policy=_RETRIES,
            )
            if come_back_in is not None:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=come_back_in)
            elif not self._woken:
                return
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(assignment)
