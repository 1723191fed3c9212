"""A turn that the store fails has a result that no log holds. Everyone who waits must get it all the same."""

import contextlib
import sqlite3
import threading

import pytest
from helpers import collect, until

from turnwheel import Text, tool
from turnwheel.core.inbox import Input
from turnwheel.testing import Reply, call

BEHIND = pytest.mark.parametrize("refused", ["Lost.", "Later."], ids=["in the turn ahead", "between the turns"])


@contextlib.contextmanager
def refusing(path, text):
    """The store fails to write any entry that holds the text."""
    when = f"instr(CAST(NEW.body AS TEXT), '{text}')"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(f"CREATE TRIGGER refuse BEFORE INSERT ON entries WHEN {when} BEGIN SELECT RAISE(FAIL, 'no'); END")
        yield
        db.execute("DROP TRIGGER refuse")


def answer(seen):
    return f"Done with {seen.texts('user')[-1]}"


@BEHIND
async def test_a_queued_prompt_gives_one_result_and_runs_once_the_store_is_back(
    provider, make_agent, tmp_path, refused
):
    provider.script(Reply("Lost.", hold=(hold := threading.Event())), then=answer)
    async with make_agent(store=(path := tmp_path / "s.db")) as agent:
        session = await agent.session()
        with refusing(path, refused):
            await session.send("Earlier.")
            queued = await session.send("Later.")
            hold.set()
            *_, held = await collect(queued)
            assert (held.outcome, held.cause, held.error.code) == ("failed", "queued", "store_error")
            assert await queued == held
        await session.resume()
        assert (await queued).text == "Done with Later."


async def test_a_queued_prompt_that_is_then_withdrawn_no_longer_gives_the_failure(provider, make_agent, tmp_path):
    provider.script(Reply("Lost.", hold=(hold := threading.Event())))
    async with make_agent(store=(path := tmp_path / "s.db")) as agent:
        session = await agent.session()
        with refusing(path, "Lost."):
            await session.send("Earlier.")
            queued = await session.send("Later.")
            hold.set()
            assert (await collect(queued))[-1].outcome == "failed"
        await session.cancel()
        assert (await queued).outcome == "cancelled"


async def test_a_prompt_that_was_told_of_a_pause_is_told_of_the_failure_after_it(provider, make_agent, tmp_path):
    provider.script(Reply(calls=[call("pay")], hold=(hold := threading.Event())), "Lost.")
    pay = tool(lambda: "", name="pay", requires_approval=True)
    async with make_agent(store=(path := tmp_path / "s.db"), tools=[pay]) as agent:
        session = await agent.session()
        await session.send("Earlier.")
        queued = await session.send("Later.")
        hold.set()
        await session.answer((await collect(queued))[-1].questions[0].id, allow=True)
        with refusing(path, "Lost."):
            assert (await (await session.resume())).error.code == (await queued).error.code == "store_error"


async def test_a_caller_that_looks_only_after_the_failure_is_told_of_it(provider, make_agent, tmp_path):
    provider.script(Reply("Lost.", hold=(hold := threading.Event())))
    async with make_agent(store=(path := tmp_path / "s.db")) as agent:
        session = await agent.session()
        with refusing(path, "Lost."):
            sent, again = [await session.send("Go.", key="once") for _ in range(2)]
            joined = await session.resume()
            hold.set()
            assert [(await turn).error.code for turn in (sent, again, joined)] == ["store_error"] * 3


@BEHIND
async def test_the_command_fails_as_for_any_store_error(cli, provider, make_agent, refused):
    async with make_agent(store=(path := cli.home / "sessions.db")) as agent:
        await agent.session("s")
        await agent.store.post("s", Input([Text("Earlier.")], "next"))
    provider.script(Reply("Lost.", hold=(hold := threading.Event())), then=answer)
    with refusing(path, refused):
        process = cli.start("Later.")
        await until(lambda: process.events("turn_started"))
        hold.set()
        assert process.wait(1).result["error"]["code"] == "store_error"
    assert "turnwheel:" not in process.stderr
    assert cli.resume().result["text"] == "Done with Later."
