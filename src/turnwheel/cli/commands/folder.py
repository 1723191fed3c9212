"""Commands for what is kept for this folder."""

import click

from turnwheel.cli.commands.options import FILE, wait


@click.command()
def trust() -> None:
    """Accept this folder's turnwheel.toml, .mcp.json and .claude/settings.json, as they are now.

    That includes .claude/settings.local.json.
    """
    from turnwheel.cli.folder import trust_workspace

    trust_workspace()


@click.command()
@click.option("--forget", multiple=True, metavar="RULE", help="Forget this one. Repeatable.")
@click.option("--forget-all", is_flag=True)
def approvals(forget: tuple[str, ...], *, forget_all: bool) -> int:
    """List what has been answered with `always` in this folder."""
    from turnwheel.cli import folder

    return wait(folder.approvals(forget, everything=forget_all))


@click.command()
@click.option("--forget", multiple=True, metavar="NOTE_ID", help="Delete this note. Repeatable.")
@click.option("--clear-instructions", is_flag=True, help="Delete the standing instructions.")
def memory(forget: tuple[str, ...], *, clear_instructions: bool) -> int:
    """List the notes and standing instructions that are kept for this project."""
    from turnwheel.cli import folder

    return wait(folder.memory(forget, clear_instructions=clear_instructions))


@click.group()
def orchestrator() -> None:
    """List, add and restore this project's orchestrator scripts."""


@orchestrator.command("list")
def list_versions() -> int:
    """List the versions. New turns use the one with a star."""
    from turnwheel.cli import orchestrators

    return wait(orchestrators.list_versions())


@orchestrator.command("show")
@click.argument("version", type=int)
def show_version(version: int) -> int:
    """Print a version's script."""
    from turnwheel.cli import orchestrators

    return wait(orchestrators.show_version(version))


@orchestrator.command("add")
@click.argument("file", type=FILE)
def add_version(file: str) -> int:
    """Add a script as a new version, and use it."""
    from turnwheel.cli import orchestrators

    return wait(orchestrators.add(file))


@orchestrator.command("restore")
@click.argument("version", type=int)
def restore_version(version: int) -> int:
    """Use an earlier version again. 0 is the built-in one."""
    from turnwheel.cli import orchestrators

    return wait(orchestrators.restore(version))


ALL = (orchestrator, trust, approvals, memory)
