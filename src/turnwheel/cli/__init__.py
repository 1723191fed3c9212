"""The `turnwheel` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys

import click

from turnwheel import __version__
from turnwheel.cli import commands
from turnwheel.cli.overview import Overview, options_in
from turnwheel.core.errors import StoreError, TurnwheelError, describe


@click.group(cls=Overview, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="turnwheel %(version)s")
def turnwheel() -> None:
    """An agent that can be killed, steered or cancelled at any moment, and loses nothing."""


for command in commands.ALL:
    turnwheel.add_command(command)


def main() -> None:
    arguments = sys.argv[1:]
    if debug := "--debug" in options_in(arguments):
        import logging

        arguments.remove("--debug")
        logging.basicConfig()
        logging.getLogger("turnwheel").setLevel(logging.DEBUG)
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
    except Exception as error:
        if debug:
            raise
        from turnwheel.cli.terminal import say

        is_foreseen = isinstance(error, TurnwheelError | OSError)
        say(f"turnwheel: {error if is_foreseen else f'{describe(error)}. This is a bug; --debug shows where.'}")
        sys.exit(2 if isinstance(error, TurnwheelError) and not isinstance(error, StoreError) else 1)
