"""Shared by the tests of the command line, the chat and the reports."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import HOLD, shell

from turnwheel.cli.group import run


def held(before="", after=""):
    """A command that waits for the test, and that the shell tool waits for as long as it can."""
    return shell("; ".join(filter(None, (before, HOLD, after))), yield_time_ms=30_000)


@pytest.fixture
def inline(work, capfd, monkeypatch):
    """Like `cli`, for a command that runs no turn, without the cost of a process."""
    monkeypatch.chdir(work)

    def command(*arguments, status=0):
        capfd.readouterr()
        with ThreadPoolExecutor(1) as thread:  # the command starts an event loop of its own
            code = thread.submit(run, list(map(str, arguments))).result()
        stdout, stderr = capfd.readouterr()
        assert code == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return command
