"""Scripts and children, with the process dying between any two writes to any log of the tree."""

import contextlib
import itertools
from collections import Counter

from casts import playing
from helpers import of_type
from world import FaultyMemory

from turnwheel import Agent, StoreError, tool
from turnwheel.testing import ScriptedModel, call


class Till:
    def __init__(self, parts, options):
        self.store, self.paid = FaultyMemory(), Counter()
        self.model, self.options = ScriptedModel(then=playing(**parts)), options

    def agent(self):
        return Agent(self.model, tools=[self.pay], store=self.store, on_question=self.allow, **self.options)

    async def allow(self, question):
        return True

    @tool(requires_approval=True)
    async def pay(self, name: str) -> None:
        self.paid[name] += 1


async def after_each_crash(parts, **options):
    """Die just after each write in turn, and resume in a new agent. Yields the whole log, and who was paid."""
    for writes in itertools.count(1):
        till = Till(parts, options)
        till.store.at_write(writes, till.store.die)
        with contextlib.suppress(StoreError):
            await till.agent().run("Go", session_id="s")
        if not till.store.dead:
            assert writes > 20
            return
        till.store.dead = False
        async with till.agent() as agent:
            result = await (await (await agent.session("s")).resume())
        assert (result.outcome, till.model.faults) == ("completed", []), (writes, result.error)
        log, sessions = await till.store.read("s"), await till.store.sessions()
        assert len(of_type(log, "child_started")) == len(of_type(log, "child_finished")) == len(sessions) - 1
        assert {info.state for info in sessions} == {"idle"}
        yield log, till.paid


async def test_children_are_started_once_and_their_outcomes_are_told_once():
    parts = {
        "Go": [[call("delegate", task="easy"), call("delegate", task="hard")], "Waiting."],
        "easy": [call("pay", name="a"), "Paid."],
        "hard": [call("no_answer", reason="Gone.")],
    }
    async for log, paid in after_each_crash(parts, builtin_tools=["delegate"]):
        (report,) = [message.text for message in of_type(log, "message") if message.source == "delegate"]
        assert (
            report
            == 'Child 1, asked "easy", answered:\n  Paid.\n\nChild 2, asked "hard", has no answer. Its reason: Gone.'
        )
        assert paid == {"a": 1}


async def test_a_script_repeats_no_call_and_concludes_once():
    first = (
        "import random\nnames = [str(random.random())]\ntry:\n    pay(name=names[0])\nexcept RuntimeError:\n    pass"
    )
    second = "FINAL([names[0], rlm_query('part', context='a')])"
    parts = {"Go": [[call("run_code", code=first), call("run_code", code=second)]], "part": ["Counted."]}
    async for log, paid in after_each_crash(parts, code="tool"):
        (concluded,), (name,) = of_type(log, "concluded"), paid.elements()
        assert concluded.text == f'["{name}", "Counted."]'
