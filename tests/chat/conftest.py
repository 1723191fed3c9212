import pytest
from commands import inline  # noqa: F401 - a fixture
from terminals import IDLE, Terminal


@pytest.fixture
def terminal(work):
    opened = []

    def start(*arguments, **options):
        opened.append(Terminal(arguments, work, **options))
        return opened[-1]

    yield start
    (work / "release").touch()
    for each in opened:
        each.close()


@pytest.fixture
def chat(terminal, cli):
    """A chat with the scripted provider, ready for input."""

    def start(*flags, mode="full", ready=IDLE, **options):
        model = [*cli.model(), "--set", "model.context_window=100000", "--set", "model.price={input=10, output=10}"]
        return terminal(*model, "--mode", mode, *flags, **options).expect(ready)

    return start
