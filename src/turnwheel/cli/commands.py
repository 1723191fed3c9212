"""The commands and their flags. The work is done elsewhere."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(dir_okay=False)
_SETTINGS = (
    click.option("--model", metavar="PROVIDER:NAME", help="The model, or `local` for the embedded one."),
    click.option("--base-url", metavar="URL", help="Where the model is served."),
    click.option(
        "--mode", type=click.Choice(["read-only", "ask", "workspace-write", "full"]), help="What may run unasked."
    ),
    click.option("--allow", multiple=True, metavar="RULE", help="Allow matching calls. Repeatable."),
    click.option("--ask", multiple=True, metavar="RULE", help="Ask before matching calls. Repeatable."),
    click.option("--deny", multiple=True, metavar="RULE", help="Refuse matching calls. Repeatable."),
    click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Model requests allowed in the turn."),
    click.option("--max-budget-usd", type=float, metavar="USD", help="Dollars allowed in the turn."),
    click.option("--json-schema", type=_FILE, help="The answer must be JSON that fits this schema."),
    click.option("--agent", type=_FILE, help="A manifest, above the workspace's own."),
    click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Any manifest key, with a TOML value."),
    click.option("--trust", is_flag=True, help="Trust the workspace's own settings for this run."),
    click.option("--output-format", type=click.Choice(["text", "json", "stream-json"]), default="text"),
    click.option(
        "--input-format",
        type=click.Choice(["text", "stream-json"]),
        default="text",
        help="With stream-json, standard input takes steer and cancel lines.",
    ),
)
_session_id = click.argument("session_id", metavar="ID")


def _with_settings(command: F) -> F:
    for option in reversed(_SETTINGS):
        command = option(command)
    return command


def _wait(work: Coroutine[Any, Any, int | None]) -> int:
    import asyncio

    return asyncio.run(work) or 0


@click.command()
@click.argument("prompt", required=False)
@click.option("-p", "--prompt", "prompt_flag", hidden=True)
@click.option("--session-id", metavar="ID", help="Open this session, or create it.")
@click.option("-r", "--resume", metavar="ID", help="Add the turn to this session, which must exist.")
@click.option("-c", "--continue", "latest", is_flag=True, help="Add the turn to this workspace's latest session.")
@click.option("--fork-session", is_flag=True, help="Work in a copy of that session, and leave it as it is.")
@click.option("--image", "images", multiple=True, type=_FILE, help="Attach an image. Repeatable.")
@click.option("--origin", type=click.Choice(["user", "event"]), default="user", help="An event's words are untrusted.")
@_with_settings
def run(prompt: str | None, prompt_flag: str | None, **flags: Any) -> int:
    """Run one turn, unattended, in the current folder. A PROMPT of - is read from standard input."""
    if (prompt is None) == (prompt_flag is None):
        raise click.UsageError('Give one prompt, in quotes: turnwheel run "What does this project do?"')
    from turnwheel.cli import turns
    from turnwheel.cli.setup import Flags

    return _wait(turns.run(prompt or prompt_flag or "", Flags(**flags)))


@click.command()
@_session_id
@click.option("--compact", is_flag=True, help="Compact the history before the next request.")
@_with_settings
def resume(session_id: str, **flags: Any) -> int:
    """Finish an interrupted, suspended, failed or answered turn, with the session's stored settings."""
    from turnwheel.cli import turns
    from turnwheel.cli.setup import Flags

    return _wait(turns.resume(session_id, Flags(**flags)))


@click.command()
@_session_id
@click.argument("question_id")
@click.argument("answer")
@click.option("--reason", default="", help="With deny: what to tell the model.")
def answer(session_id: str, question_id: str, answer: str, reason: str) -> int:
    """Answer a parked turn: allow, always or deny for an approval, any text for a question. Then `resume` it."""
    from turnwheel.cli import stored

    return _wait(stored.answer(session_id, question_id, answer, reason))


@click.command()
@_session_id
@click.argument("text")
def steer(session_id: str, text: str) -> int:
    """Send a message into a turn that another process is running."""
    from turnwheel.cli import stored

    return _wait(stored.steer(session_id, text))


@click.command()
@_session_id
def cancel(session_id: str) -> int:
    """Cancel a session's turn, whether it is running elsewhere, parked or interrupted."""
    from turnwheel.cli import stored

    return _wait(stored.cancel(session_id))


@click.command()
@_session_id
@click.argument("model", required=False)
@click.option("--max-output-tokens", type=click.IntRange(0), metavar="N", help="0 for the model's own setting.")
def switch(session_id: str, model: str | None, max_output_tokens: int | None) -> int:
    """Change a session's model or output cap from its next call on. MODEL is an alternate, default or provider:name."""
    from turnwheel.cli import stored

    return _wait(stored.switch(session_id, model, max_output_tokens))


@click.command()
@click.option("--json", "as_json", is_flag=True)
def sessions(*, as_json: bool) -> int:
    """List the stored sessions, latest first."""
    from turnwheel.cli import stored

    return _wait(stored.list_sessions(as_json=as_json))


@click.command()
@_session_id
def show(session_id: str) -> int:
    """Print what was said and done in a session, with the summary of each compaction."""
    from turnwheel.cli import stored

    return _wait(stored.show_session(session_id))


@click.command()
@_session_id
def compact(session_id: str) -> int:
    """Replace the older part of a session's history with a summary. The log keeps everything."""
    from turnwheel.cli import turns

    return _wait(turns.compact(session_id))


@click.command()
@click.option("--forget", multiple=True, metavar="NOTE_ID", help="Delete this note. Repeatable.")
@click.option("--clear-instructions", is_flag=True, help="Delete the standing instructions.")
def memory(forget: tuple[str, ...], *, clear_instructions: bool) -> int:
    """List the notes and standing instructions that are kept for this project."""
    from turnwheel.cli import stored

    return _wait(stored.memory(forget, clear_instructions=clear_instructions))


@click.command()
@_session_id
def delete(session_id: str) -> int:
    """Delete a session."""
    from turnwheel.cli import stored

    return _wait(stored.delete(session_id))


@click.command()
@_session_id
@click.option("--to-turn", type=int, metavar="N", help="Return to just before turn N, counted from 1.")
@click.option("--undo", is_flag=True, help="Return to just before the latest rewind.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--force", is_flag=True, help="Also overwrite files that you have edited since.")
def rewind(session_id: str, to_turn: int | None, *, undo: bool, dry_run: bool, force: bool) -> int:
    """Take the conversation and the workspace's files back together."""
    if undo == (to_turn is not None):
        raise click.UsageError("Give either --to-turn N or --undo.")
    from turnwheel.cli import stored

    return _wait(stored.rewind(session_id, to_turn, dry_run=dry_run, force=force))


@click.command()
@_session_id
@click.option("--format", "format_", type=click.Choice(["jsonl"]), default="jsonl")
def export(session_id: str, format_: str) -> int:
    """Write a session to standard output."""
    from turnwheel.cli import stored

    return _wait(stored.export(session_id))


@click.command("import")
@click.argument("file", type=click.File("rb"))
def import_(file: Any) -> int:
    """Add an exported session, and print its id. Damaged lines are reported and skipped."""
    from turnwheel.cli import stored

    return _wait(stored.import_(file.read(), str(file.name)))


@click.command()
@_session_id
@click.argument("tools", nargs=-1)
@click.option("--uses", type=click.IntRange(1), metavar="N", help="How many calls it allows.")
@click.option("--seconds", type=float, metavar="S", help="How long it lasts.")
@click.option("--revoke", metavar="LEASE_ID", help="End a lease.")
def lease(session_id: str, tools: tuple[str, ...], uses: int | None, seconds: float | None, revoke: str | None) -> int:
    """Let a session use TOOLS unasked for a while, and print the lease's id. With no tools, list its leases."""
    from turnwheel.cli import stored

    return _wait(stored.lease(session_id, tools, uses, seconds, revoke))


@click.command()
@click.option("--forget", multiple=True, metavar="RULE", help="Forget this one. Repeatable.")
@click.option("--forget-all", is_flag=True)
def approvals(forget: tuple[str, ...], *, forget_all: bool) -> int:
    """List what has been answered with `always` in this folder."""
    from turnwheel.cli import stored

    return _wait(stored.approvals(forget, everything=forget_all))


@click.command()
@click.option("--json", "as_json", is_flag=True)
def doctor(*, as_json: bool) -> int:
    """Check the settings, the model's key, the store and the sandbox, and say what the sandbox enforces."""
    from turnwheel.cli.doctor import check_setup

    return _wait(check_setup(as_json=as_json))


@click.command()
def trust() -> None:
    """Accept this folder's turnwheel.toml and .mcp.json, as they are now."""
    from turnwheel.cli.setup import trust_workspace

    trust_workspace()


@click.command()
def demo() -> int:
    """Kill an agent in the middle of a tool, and watch it recover. Needs no key and no download."""
    from turnwheel.cli.demo import show_recovery

    return show_recovery()


ALL = (
    run,
    resume,
    answer,
    steer,
    cancel,
    switch,
    sessions,
    show,
    compact,
    memory,
    delete,
    rewind,
    export,
    import_,
    lease,
    approvals,
    trust,
    doctor,
    demo,
)
