"""A real run as a regression test."""

import logging
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnwheel.core.blocking import wait
from turnwheel.core.errors import UsageError

if TYPE_CHECKING:
    from turnwheel.agent import Agent


async def replay(
    agent: "Agent", file: str | os.PathLike[str] | None = None, *, session_id: str | None = None, deps: Any = None
) -> int:
    """Run an exported file, or a session in the agent's store, again offline. Returns the number of steps.

    Raises AssertionError, with a diff, at the first request that differs. No request is made and no tool runs.
    What differs only because Turnwheel's own built-ins have changed is logged as a warning, and passes.
    """
    from turnwheel.extensions.permissions.policy import saved_approvals
    from turnwheel.reports import importing, recording
    from turnwheel.reports.replay import replay as run_again

    __tracebackhide__ = True
    if file is not None and session_id is None:
        (recorded, problems), approved = await importing.load_file(Path(file)), []
        for problem in problems:
            warnings.warn(f"{file}: {problem}", stacklevel=2)
    elif file is None and session_id is not None:
        recorded = await recording.load(agent.store, session_id)
        approved = await saved_approvals(agent.store, recorded.info.workspace, recorded.info.owner)
    else:
        raise UsageError("Give `replay` either an exported file or a `session_id`.")
    replayed = await run_again(agent.definition, recorded, deps=deps, approved=approved)
    for notice in replayed.notices:  # not a warning, which many test suites turn into an error
        logging.getLogger("turnwheel").warning(notice)
    if replayed.difference:
        raise AssertionError(str(replayed.difference))
    return replayed.steps


def replay_sync(
    agent: "Agent", file: str | os.PathLike[str] | None = None, *, session_id: str | None = None, deps: Any = None
) -> int:
    """`replay`, for code that has no event loop."""
    __tracebackhide__ = True
    return wait(replay(agent, file, session_id=session_id, deps=deps))
