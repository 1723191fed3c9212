"""A worker: it takes sessions from a task queue, and runs their turns with the same loop as anywhere else."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from turnwheel.agent import Agent
from turnwheel.cluster.advancing import advance, stop_if_replaced, suspend_here
from turnwheel.cluster.connection import connect, lease_of, queue_of
from turnwheel.cluster.workflow import ADVANCE, SessionWorkflow
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, StoreError, UsageError, describe
from turnwheel.core.store import SessionInfo
from turnwheel.extensions.telemetry import CHANNEL

MAX_TURNS = 100
_HEARTBEATS_A_LEASE = 4
_PAUSE_AFTER_ERROR = timedelta(seconds=10)

logger = logging.getLogger("turnwheel.cluster")


async def run_worker(
    agent: Agent,
    address: str | None = None,
    task_queue: str | None = None,
    *,
    deps: Callable[[str], Any] | None = None,
    max_turns: int = MAX_TURNS,
) -> None:
    """Run turns until this task is cancelled, and then suspend them for other workers to finish.

    As for a `Server`, `deps` makes a turn's dependencies from the name of the caller whose session it is.
    """
    lease, task_queue = lease_of(agent), queue_of(agent, task_queue)
    if type(max_turns) is not int or max_turns < 1:
        raise UsageError(f"`max_turns` must be a whole number above 0, not {max_turns!r}.")
    async with agent:
        await agent.store.sessions_with_mail()  # a store that cannot be used should stop the start, not each turn
        worker = Worker(
            await connect(address),
            task_queue=task_queue,
            workflows=[SessionWorkflow],
            activities=[_Activities(agent, deps).advance],
            max_concurrent_activities=max_turns,
            max_heartbeat_throttle_interval=lease / _HEARTBEATS_A_LEASE,
            # Nothing should wait on one worker: not a cached workflow, and few tasks in the polls of one that froze.
            max_cached_workflows=0,
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        )
        logger.info("Taking turns from the task queue %r, with the store %s", task_queue, agent.store.location)
        await worker.run()


class _Activities:
    def __init__(self, agent: Agent, deps: Callable[[str], Any] | None) -> None:
        self._agent = agent
        self._deps = deps

    @activity.defn(name=ADVANCE)
    async def advance(self, session_id: str) -> float | None:
        """Returns the seconds until a question expires. An error's words stay here, out of the workflow's history."""
        CHANNEL.set("worker")
        try:
            with _heartbeats():
                return await self._advance(session_id)
        except SessionNotFoundError:
            logger.warning("Session %s was deleted, or is not in %s", session_id, self._agent.store.location)
            return None
        except SessionBusyError:
            raise _try_again("The session has another owner.") from None
        except asyncio.CancelledError:
            raise _try_again("The worker gave the task up.") from None
        except Exception as error:  # noqa: BLE001 - Temporal tries again, perhaps on another worker
            logger.error("Session %s could not go on here: %s", session_id, describe(error))
            raise _try_again(f"{type(error).__name__}: see the worker's log.", _PAUSE_AFTER_ERROR) from None

    async def _advance(self, session_id: str) -> float | None:
        began, session = time.time(), await self._agent.session(session_id, create=False)
        deps = await self._deps_for(await session.info())
        try:
            await session.between_turns(partial(advance, deps))
        except asyncio.CancelledError:
            # If Temporal has only lost sight of this worker, the turn goes on: the store says who owns it.
            with contextlib.suppress(StoreError):
                await session.between_turns(suspend_here if activity.is_worker_shutdown() else stop_if_replaced)
            raise
        # One that had expired before this pass has had its look.
        deadlines = [each.expires_at for each in session.questions if each.expires_at and each.expires_at > began]
        return max(min(deadlines) - time.time(), 0.1) if deadlines else None

    async def _deps_for(self, info: SessionInfo) -> Any:
        workspace = self._agent.definition.workspace
        if info.workspace != (own := str(workspace.root) if workspace else None):
            raise UsageError(f"Its workspace is {info.workspace}, but this worker's is {own}. Start it in that folder.")
        deps = self._deps((info.owner or "").partition("/")[2]) if self._deps else None
        return await deps if inspect.isawaitable(deps) else deps


@contextlib.contextmanager
def _heartbeats() -> Iterator[None]:
    """They show that the worker is alive, however long a tool or a model is quiet."""

    async def beat(timeout: timedelta) -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(timeout.total_seconds() / _HEARTBEATS_A_LEASE)

    beating = asyncio.create_task(beat(activity.info().heartbeat_timeout or timedelta(seconds=10)))
    try:
        yield
    finally:
        beating.cancel()


def _try_again(reason: str, delay: timedelta | None = None) -> ApplicationError:
    return ApplicationError(reason, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN)
