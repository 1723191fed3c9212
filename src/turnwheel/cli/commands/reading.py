"""Commands that read, move and remove stored sessions."""

from typing import Any

import click

from turnwheel.cli.commands.options import session_argument, wait


@click.command()
@click.option("--json", "as_json", is_flag=True)
def sessions(*, as_json: bool) -> int:
    """List the stored sessions, latest first."""
    from turnwheel.cli import stored

    return wait(stored.list_sessions(as_json=as_json))


@click.command()
@session_argument
def show(session_id: str) -> int:
    """Print what was said and done in a session, with the summary of each compaction."""
    from turnwheel.cli import stored

    return wait(stored.show_session(session_id))


@click.command()
@session_argument
@click.option("--format", "format_", type=click.Choice(["jsonl"]), default="jsonl")
def export(session_id: str, format_: str) -> int:
    """Write a session to standard output."""
    from turnwheel.cli import stored

    return wait(stored.export(session_id))


@click.command("import")
@click.argument("file", type=click.File("rb"))
def import_(file: Any) -> int:
    """Add an exported session, and print its id. Damaged lines are reported and skipped."""
    from turnwheel.cli import stored

    return wait(stored.import_(file.read(), str(file.name)))


@click.command()
@session_argument
def delete(session_id: str) -> int:
    """Delete a session."""
    from turnwheel.cli import stored

    return wait(stored.delete(session_id))


@click.command()
@click.option("--json", "as_json", is_flag=True)
def doctor(*, as_json: bool) -> int:
    """Check the settings, the model's key, the store and the sandbox, and say what the sandbox enforces."""
    from turnwheel.cli.doctor import check_setup

    return wait(check_setup(as_json=as_json))


ALL = (
    sessions,
    show,
    export,
    import_,
    delete,
    doctor,
)
