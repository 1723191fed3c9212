import pytest
from helpers import collect, of_type

from turnwheel import Agent


@pytest.fixture
def make_agent(provider, work):
    return lambda **options: Agent(provider.model(), **{"workspace": work, "permissions": "full"} | options)


@pytest.fixture
def run(provider, make_agent):
    """Run a turn whose replies are these, and return its `tool_finished` events."""

    async def run(*steps, **options):
        provider.script(*steps, "Done.")
        events = await collect(make_agent(**options).stream("Go."))
        assert events[-1].outcome == "completed", events[-1].error
        return of_type(events, "tool_finished")

    return run
