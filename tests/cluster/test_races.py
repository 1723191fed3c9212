"""The loop's promises, on stores whose calls let other tasks run."""

import asyncio
import contextlib
import inspect
import random

import pytest
from world import Faulty, FaultyMemory, World, model

from turnwheel import SessionBusyError, UsageError
from turnwheel.core import log, runtime
from turnwheel.core.store import Store
from turnwheel.stores.postgres.server import cancel_at_next_wait
from turnwheel.stores.postgres.store import PostgresStore
from turnwheel.testing import ScriptedModel


class FaultyPostgres(Faulty, PostgresStore):
    pass


def distant_store(dice):
    """Each call takes a seeded number of turns of the event loop on its way there, and on its way back."""

    async def travel():
        cancel = None
        for _ in range(dice.choice([0, 1, 2, 3, 5, 30])):
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError as error:
                cancel = error
        return cancel

    def delayed(method):
        async def call(*arguments, **options):
            cancel = await travel()
            result = await method(*arguments, **options)
            if cancel := await travel() or cancel:
                cancel_at_next_wait(cancel)
            return result

        return call

    store = FaultyMemory()
    for name, _ in inspect.getmembers(Store, inspect.iscoroutinefunction):
        setattr(store, name, delayed(getattr(store, name)))
    return store


async def act_at_once(store, dice, pause):
    """Callers on two agents prompt, steer, repeat keys, answer, suspend and cancel. Every one must get its result."""
    world, accepted = World(client := ScriptedModel(then=model), store), set()

    async def send(session, text, when):
        turn = await session.send(text, when=when, key=text)
        accepted.add(text)
        return turn

    async def caller(session):
        for _ in range(4):
            await pause()
            with contextlib.suppress(SessionBusyError, UsageError):
                match dice.choice(["next", "next", "steer", "steer", "cancel", "suspend", "resume", "answer"]):
                    case "next":
                        await (await send(session, f"Prompt {dice.randrange(6)}", "next"))
                    case "steer":
                        await (await send(session, f"Steer {dice.randrange(4)}", "steer"))
                    case "resume":
                        await (await session.resume())
                    case "answer" if session.questions:
                        await session.answer(session.questions[0].id, allow=True)
                    case "cancel" | "suspend" as how:
                        await getattr(session, how)()

    def sometimes(question):
        return dice.choice([True, None])

    async with world.agent(on_question=sometimes) as one, world.agent(on_question=sometimes) as other:
        sessions = [await agent.session("s") for agent in (one, other, one, other, one)]
        await send(sessions[0], "Go.", "next")
        async with asyncio.timeout(60):
            await asyncio.gather(*map(caller, sessions))
    async with world.agent() as agent:
        assert (await agent.run("The last prompt.", session_id="s")).outcome == "completed"
    results = [entry for entry in await store.read("s") if entry.type == "result"]
    handed_back = {returned.text for result in results for returned in result.undelivered}
    await world.check(client.requests[-1], accepted - handed_back)
    assert (client.faults, await store.inbox("s")) == ([], [])


@pytest.mark.parametrize("seed", range(40))
async def test_on_a_store_with_seeded_delays(seed, monkeypatch):
    for module in (log, runtime):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.001)
    dice = random.Random(seed)

    async def pause():
        for _ in range(dice.choice([0, 10, 100, 500])):
            await asyncio.sleep(0)

    await act_at_once(distant_store(dice), dice, pause)


@pytest.mark.live
@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("seed", range(4))
async def test_on_postgres(seed, url):
    dice, store = random.Random(seed), FaultyPostgres(url)

    async def pause():
        for _ in range(dice.choice([0, 2, 20])):
            await store.spent("")

    await act_at_once(store, dice, pause)
    await store.close()
