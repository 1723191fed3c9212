"""`worker`: the workspace's agent on a task queue, until a signal says to stop."""

import asyncio
import contextlib

from turnwheel.cli.serve import log_to_terminal, served_agent
from turnwheel.cli.setup import Flags
from turnwheel.cli.signals import on_stop_signal
from turnwheel.cli.terminal import say
from turnwheel.cluster import run_worker


async def run(address: str | None, task_queue: str | None, store: str | None, max_turns: int, flags: Flags) -> None:
    agent = served_agent(flags, store)
    agent.model.check()
    working = asyncio.create_task(run_worker(agent, address, task_queue, max_turns=max_turns))

    def stop() -> None:
        if not working.cancelling():  # a second cancel would cut the suspension short
            say("Stopping. Running turns are suspended, and go on at another worker.")
            working.cancel()

    log_to_terminal("turnwheel.cluster")
    on_stop_signal(stop)
    with contextlib.suppress(asyncio.CancelledError):
        await working
