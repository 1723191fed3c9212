"""What several commands share."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False)
_MODES = ("read-only", "plan", "ask", "workspace-write", "full")
_SETTINGS = (
    click.option("--model", metavar="PROVIDER:NAME", help="The model, or `local` for the embedded one."),
    click.option("--base-url", metavar="URL", help="Where the model is served."),
    click.option("--mode", type=click.Choice(_MODES), help="What may run unasked."),
    click.option("--add-dir", "add_dirs", multiple=True, metavar="DIR", help="Another folder to work in. Repeatable."),
    click.option("--allow", multiple=True, metavar="RULE", help="Allow matching calls. Repeatable."),
    click.option("--ask", multiple=True, metavar="RULE", help="Ask before matching calls. Repeatable."),
    click.option("--deny", multiple=True, metavar="RULE", help="Refuse matching calls. Repeatable."),
    click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Model replies allowed in the turn."),
    click.option("--max-budget-usd", type=float, metavar="USD", help="Dollars allowed in the turn."),
    click.option("--agent", type=FILE, help="A manifest, above the workspace's own."),
    click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Any manifest key, with a TOML value."),
    click.option("--trust", is_flag=True, help="Trust the workspace's own settings for this run."),
)
_FORMATS = (
    click.option("--json-schema", type=FILE, help="The answer must be JSON that fits this schema."),
    click.option("--output-format", type=click.Choice(["text", "json", "stream-json"]), default="text"),
    click.option(
        "--input-format",
        type=click.Choice(["text", "stream-json"]),
        default="text",
        help="With stream-json, standard input takes steer, cancel and switch lines.",
    ),
)


def session_ids(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[Any]:
    """For a shell's completion."""
    from turnwheel.cli.shell_completion import sessions_starting_with

    return sessions_starting_with(typed)


session_argument = click.argument("session_id", metavar="ID", shell_complete=session_ids)


def _with(options: Sequence[Callable[[F], F]], command: F) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def with_agent_settings(command: F) -> F:
    return _with(_SETTINGS, command)


def with_settings(command: F) -> F:
    return _with((*_SETTINGS, *_FORMATS), command)


def wait(work: Coroutine[Any, Any, int | None]) -> int:
    import asyncio

    return asyncio.run(work) or 0
