from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from turnwheel.cli.group import run


@pytest.fixture
def reader(work, capfd, monkeypatch):
    """Like `cli`, for a command that only reads or tidies the store, without the cost of a process."""
    monkeypatch.chdir(work)

    def command(*arguments, status=0):
        capfd.readouterr()
        with ThreadPoolExecutor(1) as thread:  # the command starts an event loop of its own
            code = thread.submit(run, list(map(str, arguments))).result()
        stdout, stderr = capfd.readouterr()
        assert code == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return command
