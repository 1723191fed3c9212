"""The `turnwheel` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys

import click

from turnwheel import __version__
from turnwheel.cli import commands
from turnwheel.core.errors import StoreError, TurnwheelError

EXAMPLES = """\b
Examples:
  turnwheel -p "Read notes.txt and tell me the launch code." --model local
  turnwheel run "Fix the failing test." --mode full --max-budget-usd 2
  turnwheel resume SESSION_ID
  turnwheel demo"""


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}, epilog=EXAMPLES)
@click.version_option(__version__, message="turnwheel %(version)s")
def turnwheel() -> None:
    """An agent that can be killed, steered or cancelled at any moment, and loses nothing.

    `turnwheel -p PROMPT` is short for `turnwheel run PROMPT`. Add --debug to any command for tracebacks.
    """


for command in commands.ALL:
    turnwheel.add_command(command)


def main() -> None:
    arguments = sys.argv[1:]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if debug := "--debug" in options:
        import logging

        arguments.remove("--debug")
        logging.basicConfig()
        logging.getLogger("turnwheel").setLevel(logging.DEBUG)
    if (
        arguments
        and arguments[0].startswith("-")
        and any(each.partition("=")[0] in ("-p", "--prompt") for each in options)
    ):
        arguments.insert(0, "run")
    try:
        sys.exit(turnwheel.main(arguments, "turnwheel", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        sys.exit(141)
    except (TurnwheelError, OSError) as error:
        if debug:
            raise
        from turnwheel.cli.terminal import say

        say(f"turnwheel: {error}")
        sys.exit(1 if isinstance(error, StoreError | OSError) else 2)
