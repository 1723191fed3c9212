"""The `turnwheel` command. Each command imports what it needs when it runs, and `--help` not even click."""

import os
import sys

from turnwheel.cli.overview import HELP, VERSION

_ANSWERS = {"--help": HELP, "-h": HELP, "--version": VERSION}


def main() -> None:
    try:
        if answer := _ANSWERS.get(" ".join(sys.argv[1:])):
            print(answer, flush=True)
            return
        from turnwheel.cli.group import run

        sys.exit(run(sys.argv[1:]))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        sys.exit(141)
