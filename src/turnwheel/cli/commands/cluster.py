"""The worker."""

from typing import Any

import click

from turnwheel.cli.commands.options import wait, with_agent_settings


@click.command()
@click.option("--temporal", metavar="ADDRESS", help="Temporal's HOST:PORT. Else TEMPORAL_ADDRESS, or 127.0.0.1:7233.")
@click.option("--task-queue", metavar="NAME", help="The queue that the servers put turns on. Else the agent's name.")
@click.option("--store", metavar="URL", help="The servers' postgresql:// URL. Else TURNWHEEL_STORE.")
@click.option("--max-turns", type=click.IntRange(1, 10_000), default=100, metavar="N", help="Run at once. Else 100.")
@with_agent_settings
def worker(temporal: str | None, task_queue: str | None, store: str | None, max_turns: int, **flags: Any) -> int:
    """Run the turns that `serve --temporal` hands out, with this folder's agent."""
    from turnwheel.cli.setup import Flags
    from turnwheel.cli.worker import run

    return wait(run(temporal, task_queue, store, max_turns, Flags(**flags)))


ALL = (worker,)
