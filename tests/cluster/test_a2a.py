"""A2A at a server whose turns run on a worker, through PostgreSQL and Temporal."""

import asyncio
import contextlib
import threading

import pytest
from a2a_peers import answer, calling, folded, state
from helpers import collect, until
from servers import served

from turnwheel import Agent
from turnwheel.cluster import TemporalDispatcher, run_worker
from turnwheel.testing import Reply, ScriptedModel, call

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("cluster")]


async def test_tasks_wait_for_a_worker_and_are_followed_answered_and_cancelled_there(provider, url, temporal):
    hold = threading.Event()
    requests = provider.script(call("ask_user", question="Which?"), "Painted.", Reply("One", hold=hold))
    front, back = Agent(ScriptedModel(), store=url), Agent(provider.model(), store=url, builtin_tools=["ask_user"])
    async with served(front, dispatcher=TemporalDispatcher(front, temporal, "a2a")) as http, calling(http.url) as alice:
        unwanted, task = await alice.start("Never mind."), await alice.start("Paint.", message_id="m")
        assert (state(task), state(await alice.cancel(unwanted))) == ("SUBMITTED", "CANCELED")
        working = asyncio.create_task(run_worker(back, temporal, "a2a"))
        try:
            assert state(await alice.send("Paint.", message_id="m")) == "INPUT_REQUIRED"
            assert answer(folded(await collect(alice.stream("Green.", to=task)))) == "Painted."
            counting = await alice.start("Count.", context_id=task.context_id)
            await until(lambda: len(requests) == 3)
            assert state(await alice.cancel(counting)) == "CANCELED"
            assert [*map(state, (await alice.list()).tasks)] == ["CANCELED", "COMPLETED", "CANCELED"]
        finally:
            hold.set()
            working.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await working
