"""A scenario for the proofs of the first four promises, which it checks from outside the loop.

The model goes by the history alone, so it behaves the same after any interruption. Its strict provider checks that
each request is valid and extends the last.
"""

import asyncio
import itertools
from collections import Counter

from turnwheel import Agent, StoreError, ToolContext, tool
from turnwheel.stores.memory import MemoryStore
from turnwheel.testing import Call, Reply, call

PLAN = [
    lambda n: Reply("Reading.", [call("read", name=f"a{n}"), call("read", name=f"b{n}")], thinking="Look first."),
    lambda n: [call("write", name=f"c{n}"), Call("write", "{oops"), call("write", name=f"d{n}")],
    lambda n: call("batch", name=f"e{n}"),
    lambda n: call("approved", name=f"f{n}"),
]


def model(seen):
    """Follows the plan from the latest prompt, naming each effect after its place in the history."""
    start = max(at for at, item in enumerate(seen.items) if item.kind == "user" and not item.text.startswith("Steer"))
    kinds = [item.kind for item in seen.items[start:]]
    step = sum(before == "call" and after == "result" for before, after in itertools.pairwise(kinds))
    reply = PLAN[step](len(seen.items)) if step < len(PLAN) else "Done."
    if seen.wire == "google" and isinstance(reply, list):  # which passes on no call that is not JSON
        return [each._replace(arguments="{}") if each.arguments == "{oops" else each for each in reply]
    return reply


class Faulty:
    """Mixed into a store, to act at the nth write and to die as a process does: with nothing more written."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.countdown, self.action, self.dead, self.unflushed = -1, None, False, set()

    def at_write(self, n, action):
        self.countdown, self.action = n, action

    async def die(self):
        self.dead = True

    async def append(self, session_id, token, entries, **options):
        if self.dead:
            raise StoreError("The process is dead.")
        await super().append(session_id, token, entries, **options)
        self.unflushed |= {entry.call_id for entry in entries if entry.type == "tool_started"}
        self.countdown -= 1
        if self.countdown == 0:
            await self.action()

    async def flush(self):
        await super().flush()
        self.unflushed.clear()


class FaultyMemory(Faulty, MemoryStore):
    waits = True


class World:
    def __init__(self, client, store=None):
        self.client, self.store, self.effects, self.problems = client, store or FaultyMemory(), Counter(), []

    def agent(self, *, on_question=lambda question: True):
        tools = [self.read, self.write, self.batch, self.approved]

        async def ask(question):
            return on_question(question)

        return Agent(self.client, tools=tools, store=self.store, on_question=ask)

    @tool(effects=["read_local"], replay_safe=True)
    async def read(self, name: str) -> str:
        await asyncio.sleep(0)
        return f"read {name}"

    async def write(self, context: ToolContext, name: str) -> str:
        if context.call_id in self.store.unflushed:
            self.problems.append(f"{name} ran before its intent was flushed")
        self.effects[name] += 1
        await asyncio.sleep(0)
        return f"wrote {name}"

    @tool(replay_safe=True)
    async def batch(self, context: ToolContext, name: str) -> list:
        return [await context.call("write", name=f"{name}.{n}") for n in range(2)]

    @tool(requires_approval=True)
    async def approved(self, context: ToolContext, name: str) -> str:
        return await self.write(context, name)

    async def check(self, request, acknowledged=()):
        """`request` is the latest, made after everything that is checked."""
        assert not self.problems
        assert set(self.effects.values()) <= {1}, "an effect ran twice"
        for text in acknowledged:
            assert request.texts("user").count(text) == 1, f"{text} was lost or repeated"
        entries = await self.store.read("s")
        results = Counter(entry.call_id for entry in entries if entry.type == "tool_finished")
        calls = [each.id for entry in entries if entry.type == "message" for each in entry.calls]
        assert set(results.values()) <= {1}
        assert results.keys() >= {*calls, *(entry.call_id for entry in entries if entry.type == "tool_started")}
        finished = {entry.call_id: entry for entry in entries if entry.type == "tool_finished"}
        assert request.results == [finished[each].content for each in calls], "a stored result did not reach the model"
        told_of = {
            e.arguments["name"]: finished[e.call_id] for e in entries if e.type == "tool_started" and e.name != "read"
        }
        for name in self.effects:
            assert "Nothing ran" not in told_of[name].output
