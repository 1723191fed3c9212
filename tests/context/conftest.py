import pytest
from helpers import collect


@pytest.fixture
def opening(provider, make_agent):
    """Run a turn of one step, and return its request and its events."""

    async def opening(prompt="Go.", **options):
        requests = provider.script("Done.")
        events = await collect(make_agent(**options).stream(prompt))
        assert events[-1].outcome == "completed", events[-1].error
        return requests[0], events

    return opening
