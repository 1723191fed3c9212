"""Both ends of the Agent Client Protocol."""

from typing import Any

import click

from turnwheel.cli.commands.options import session_argument, wait, with_agent_settings


@click.command()
@with_agent_settings
def acp(**flags: Any) -> int:
    """Be an editor's agent, on standard input and output. The editor names each session's workspace."""
    from turnwheel.cli.acp import serve_editor
    from turnwheel.cli.setup import Flags

    return wait(serve_editor(Flags(**flags)))


@click.command("forget-harness")
@session_argument
def forget_harness(session_id: str) -> int:
    """Make an acp: model begin a new session of its own, as when it has lost the one that it had."""
    from turnwheel.cli import stored

    return wait(stored.forget_harness(session_id))


ALL = (acp, forget_harness)
