"""Commands that run a turn, or act on one."""

from typing import Any

import click

from turnwheel.cli.commands.options import FILE, session_argument, session_ids, wait, with_settings


@click.command()
@click.argument("prompt", required=False)
@click.argument("dash", required=False, metavar="[-]")
@click.option("-p", "--prompt", "prompt_flag", hidden=True)
@click.option("--session-id", metavar="ID", help="Open this session, or create it.")
@click.option(
    "-r", "--resume", metavar="ID", shell_complete=session_ids, help="Go on in this session, which must exist."
)
@click.option("-c", "--continue", "latest", is_flag=True, help="Go on in this workspace's latest session.")
@click.option("--fork-session", is_flag=True, help="Work in a copy of that session, and leave it as it is.")
@click.option("--image", "images", multiple=True, type=FILE, help="Attach an image. Repeatable.")
@click.option("--file", "files", multiple=True, type=FILE, help="Attach a PDF, a text file or an image. Repeatable.")
@click.option(
    "--var", "variables", multiple=True, metavar="NAME=TEXT|NAME=@FILE", help="A variable for scripts. Repeatable."
)
@click.option("--origin", type=click.Choice(["user", "event"]), default="user", help="An event's words are untrusted.")
@with_settings
def run(prompt: str | None, dash: str | None, prompt_flag: str | None, **flags: Any) -> int:
    """Run one turn, unattended, in the current folder.

    A PROMPT of - is read from standard input. A - after the PROMPT adds standard input to it, as data.
    """
    words = [each for each in (prompt_flag, prompt, dash) if each is not None]
    if not words or words[1:] not in ([], ["-"]) or words == ["-", "-"]:
        raise click.UsageError('Give one prompt, in quotes: turnwheel run "What does this project do?"')
    from turnwheel.cli import turns
    from turnwheel.cli.setup import Flags

    return wait(turns.run(words[0], Flags(**flags), piped=len(words) > 1))


@click.command(params=[each for each in run.params if each.name not in ("prompt", "dash", "prompt_flag", "origin")])
@click.argument("focus", required=False, default="")
@click.option("--base", metavar="REF", help="Also review the commits since the merge base with REF.")
def review(focus: str, base: str | None, **flags: Any) -> int:
    """Review the uncommitted changes, in plan mode, which writes nothing. FOCUS says what to look for."""
    from turnwheel.cli import turns
    from turnwheel.cli.setup import Flags

    return wait(turns.review(focus, base, Flags(**flags)))


@click.command()
@session_argument
@click.option("--compact", is_flag=True, help="Compact the history before the next request.")
@with_settings
def resume(session_id: str, **flags: Any) -> int:
    """Finish an interrupted, suspended, failed or answered turn, with the session's stored settings."""
    from turnwheel.cli import turns
    from turnwheel.cli.setup import Flags

    return wait(turns.resume(session_id, Flags(**flags)))


@click.command()
@session_argument
@click.argument("question_id")
@click.argument("answer")
@click.option("--reason", default="", help="With deny: what to tell the model.")
@click.option("--rule", default="", help="With always: a wider rule to save, such as 'exec_command(npm test:*)'.")
def answer(session_id: str, question_id: str, answer: str, reason: str, rule: str) -> int:
    """Answer a parked turn, then `resume` it.

    ANSWER is allow, always or deny for an approval, any text for a question, and a JSON object or deny for a form.
    """
    from turnwheel.cli import stored

    return wait(stored.answer(session_id, question_id, answer, reason, rule))


@click.command()
@session_argument
@click.argument("text")
def steer(session_id: str, text: str) -> int:
    """Send a message into a turn that another process is running."""
    from turnwheel.cli import stored

    return wait(stored.steer(session_id, text))


@click.command()
@session_argument
def cancel(session_id: str) -> int:
    """Cancel a session's turn, whether it is running elsewhere, parked or interrupted."""
    from turnwheel.cli import stored

    return wait(stored.cancel(session_id))


@click.command()
@session_argument
@click.argument("model", required=False)
@click.option("--max-output-tokens", type=click.IntRange(0), metavar="N", help="0 for the model's own setting.")
def switch(session_id: str, model: str | None, max_output_tokens: int | None) -> int:
    """Change a session's model or output cap from its next call on. MODEL is an alternate, default or provider:name."""
    from turnwheel.cli import stored

    return wait(stored.switch(session_id, model, max_output_tokens))


@click.command()
@session_argument
def compact(session_id: str) -> int:
    """Replace the older part of a session's history with a summary. The log keeps everything."""
    from turnwheel.cli import turns

    return wait(turns.compact(session_id))


@click.command()
@session_argument
@click.option("--to-turn", type=int, metavar="N", help="Return to just before turn N, counted from 1.")
@click.option("--undo", is_flag=True, help="Return to just before the latest rewind.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--force", is_flag=True, help="Also overwrite files that you have edited since.")
def rewind(session_id: str, to_turn: int | None, *, undo: bool, dry_run: bool, force: bool) -> int:
    """Take the conversation and the workspace's files back together."""
    if undo == (to_turn is not None):
        raise click.UsageError("Give either --to-turn N or --undo.")
    from turnwheel.cli import stored

    return wait(stored.rewind(session_id, to_turn, dry_run=dry_run, force=force))


@click.command()
@session_argument
@click.argument("tools", nargs=-1)
@click.option("--uses", type=click.IntRange(1), metavar="N", help="How many calls it allows.")
@click.option("--seconds", type=float, metavar="S", help="How long it lasts.")
@click.option("--revoke", metavar="LEASE_ID", help="End a lease.")
def lease(session_id: str, tools: tuple[str, ...], uses: int | None, seconds: float | None, revoke: str | None) -> int:
    """Let a session use TOOLS unasked for a while, and print the lease's id. With no tools, list its leases."""
    from turnwheel.cli import stored

    return wait(stored.lease(session_id, tools, uses, seconds, revoke))


ALL = (run, review, resume, answer, steer, cancel, switch, compact, rewind, lease)
