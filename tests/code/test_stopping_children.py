"""A parent and its children stop together, whatever comes between."""

import asyncio
import contextlib

import pytest
from casts import playing
from helpers import collect, of_type, until

from turnwheel import ToolContext, tool
from turnwheel.testing import Error, call

DELEGATE = call("delegate", task="north")


@pytest.fixture
def leader(provider, make_agent):
    def leader(tools, **parts):
        provider.allow_rewrite(float("inf"))
        provider.script(then=playing(**parts))
        return make_agent(tools=tools, builtin_tools=["delegate", "write_file"])

    return leader


async def last_entry(agent, session_id):
    return (await agent.store.read(session_id))[-1]


async def test_a_suspension_waits_for_the_children_of_a_turn_that_was_already_failing(leader):
    children = []

    @tool(effects=[])
    async def work(context: ToolContext) -> None:
        children.append(context.turn)
        await until(context.turn.ancestors[0].cancel_signal.is_set)

    @tool(effects=[])
    async def until_it_works() -> None:
        await until(lambda: children)

    async with leader(
        [work, until_it_works], Go=[DELEGATE, call("until_it_works"), Error(400)], north=[call("work")]
    ) as agent:
        session = await agent.session()
        await session.send("Go")
        await until(lambda: children and children[0].stopping)
        parents = await session.suspend()
        childs = await last_entry(agent, children[0].session_id)
        assert (childs.type, childs.outcome, childs.at <= parents.at) == ("result", "suspended", True)


@pytest.mark.parametrize("needs_parent_for", ["a snapshot", "a reservation"])
async def test_a_child_is_suspended_once_its_parent_has_been_given_up_on(leader, monkeypatch, caplog, needs_parent_for):
    monkeypatch.setattr("turnwheel.core.supervisor.GRACE_SECONDS", 0.05)
    children, is_stuck, freed = [], asyncio.Event(), asyncio.Event()

    async def stick() -> None:
        is_stuck.set()
        while not freed.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await freed.wait()

    @tool(effects=[], replay_safe=True)
    async def work(context: ToolContext) -> None:
        children.append(context.turn)
        await until(lambda: children[0].ancestors[0].closed)
        if needs_parent_for == "a snapshot":
            await context.call("write_file", path="a", content="")

    parts = {"Go": [DELEGATE, call("stick"), "Waiting.", "Thanks."], "north": [call("work"), "Nine."]}
    async with leader([tool(stick, effects=[]), work], **parts) as agent:
        session = await agent.session()
        await session.send("Go")
        await until(lambda: children and is_stuck.is_set())
        await session.suspend()
        await until(lambda: children[0].progress.result)
        freed.set()
        assert children[0].progress.result.outcome == "suspended"
        [finished] = of_type(await collect(await session.resume()), "child_finished")
        assert (finished.outcome, finished.text) == ("completed", "Nine.")
        assert "CancelledError" not in str(await agent.store.read(finished.child_id)) + caplog.text


async def test_a_cancel_leaves_word_for_a_child_whose_owner_lives_and_does_not_wait_for_it(leader):
    pay = tool(lambda: "", name="pay", requires_approval=True)
    async with leader([pay], Go=[DELEGATE, "Waiting."], north=[call("pay")]) as agent:
        session = await agent.session()
        (question,) = (await (await session.send("Go"))).questions
        await agent.store.acquire(question.child_id)
        assert (await session.cancel()).outcome == "cancelled"
        assert [mail.outcome for mail in await agent.store.inbox(question.child_id)] == ["cancelled"]
