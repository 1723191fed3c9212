import asyncio
import enum
import functools
import gc
import re
import sys
import threading
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from helpers import collect, every_wire, of_type

from turnwheel import Agent, Extension, Limits, ToolContext, ToolError, UsageError, tool
from turnwheel.testing import ScriptedModel, call


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Tree(pydantic.BaseModel):
    children: list["Tree"] = []


async def results_of(provider, tools, *calls, **options):
    requests = provider.script(list(calls), "Done.")
    assert (
        await Agent(provider.model(), tools=tools, permissions={"fence": False}).run("Go.", **options)
    ).text == "Done."
    return requests[1].results


async def test_the_schema_comes_from_the_signature_and_the_docstring(provider):
    got = []

    def plan(
        context: ToolContext,
        day: date,
        /,
        at: Point,
        tree: Tree,
        colour: Colour,
        file: Path,
        size: Annotated[int, pydantic.Field(gt=0)],
        unit: Annotated[Literal["c", "f"], "The scale."] = "c",
    ) -> None:
        """Plan a day.

        Args:
            day: Which day,
                in ISO form.
        """
        got.append((day, at, tree, colour, file, unit))

    good = {"day": "2030-01-02", "at": {"x": 1}, "tree": {"children": [{}]}, "colour": "red", "file": "a", "unit": None}
    results = await results_of(provider, [plan], call("plan", **good, size=1), call("plan", **good, size=0))
    spec = provider.requests[0].tools["plan"]
    properties = spec["parameters"]["properties"]
    assert (spec["description"], properties["day"]["description"]) == ("Plan a day.", "Which day, in ISO form.")
    assert spec["parameters"]["required"] == ["day", "at", "tree", "colour", "file", "size"]
    assert (properties["unit"]["description"], properties["unit"]["default"]) == ("The scale.", "c")
    assert properties["at"]["properties"] == {"x": {"type": "integer"}}
    assert "Tree" in spec["parameters"]["$defs"]
    assert got == [(date(2030, 1, 2), Point(1), Tree(children=[Tree()]), Colour.RED, Path("a"), "c")]
    assert "greater than 0" in results[1]


async def test_methods_partials_and_decorated_functions_are_tools_and_stay_callable(provider):
    class Counter:
        total = 0

        @tool(replay_safe=True)
        def add(self, n: int) -> int:
            self.total += n
            return self.total

        async def read(self) -> int:
            return self.total

    def scale(n: int, factor: int) -> int:
        return n * factor

    counter = Counter()
    assert counter.add(1) == 1
    tools = [counter.add, counter.read, functools.partial(scale, factor=3)]
    assert await results_of(provider, tools, call("add", n=2), call("read"), call("scale", n=2)) == ["3", "3", "6"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "(no output)"),
        ({"a": [1, Point(2)], 3: date(2030, 1, 2)}, '{"a": [1, {"x": 2}], "3": "2030-01-02"}'),
        (Tree(), '{"children": []}'),
        (b"a\0b\xff", "a\N{SYMBOL FOR NULL}b\ufffd"),
        ("cut \ud83d", "cut \ufffd"),
        (["name\udcff"], '["name\ufffd"]'),
    ],
)
async def test_whatever_a_tool_returns_becomes_valid_text(provider, value, text):
    assert await results_of(provider, [tool(lambda: value, name="get")], call("get")) == [text]


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    ("error", "text"),
    [(ValueError("no"), "ValueError: no"), (ToolError("No."), "No."), (SystemExit(3), "SystemExit: 3")],
)
async def test_a_tool_that_raises_gives_an_error_result(provider, is_async, error, text):
    def fail():
        raise error

    async def fail_async():
        raise error

    assert await results_of(provider, [tool(fail_async if is_async else fail, name="fail")], call("fail")) == [text]


async def test_a_cancellation_inside_a_tool_is_that_tools_error(provider):
    async def fail():
        (future := asyncio.Future()).cancel()
        await future

    assert await results_of(provider, [fail], call("fail")) == ["CancelledError"]


async def test_a_context_has_deps_a_key_for_each_call_and_live_output(provider, work):
    seen = []

    def look(context: ToolContext) -> str:
        seen.append((context.deps, context.idempotency_key, context.cancelled, threading.current_thread()))
        context.emit("working")
        context.workspace.write_bytes("made.txt", b"x")
        return context.workspace.read_bytes("../outside").decode()

    requests = provider.script([call("look"), call("look")], "Done.")
    events = await collect(Agent(provider.model(), tools=[look], workspace=work).stream("Go.", deps=sys))
    assert [(deps, cancelled) for deps, _, cancelled, _ in seen] == [(sys, False)] * 2
    assert seen[0][1] != seen[1][1]
    assert seen[0][3] is not threading.current_thread()
    assert [event.text for event in of_type(events, "tool_output_delta")] == ["working"] * 2
    assert (work / "made.txt").exists()
    assert "outside the workspace" in requests[1].results[0]


@every_wire
async def test_long_output_keeps_head_and_tail_and_can_be_paged(provider, wire):
    whole = "".join(f"line {n}\n" for n in range(1000))

    def page(seen):
        return call("read_output", id=re.search(r'id="(\w+)"', seen.results[0])[1], offset=4000, limit=50)

    provider.allow_rewrite()  # the pager joins the tools
    requests = provider.script(call("dump"), page, "Done.")
    agent = Agent(provider.model(wire), tools=[tool(lambda: whole, name="dump")], limits=Limits(tool_output_chars=200))
    events = await collect(agent.stream("Go."))
    assert list(requests[0].tools) == ["dump"]
    assert whole[:100] in requests[1].results[0]
    assert whole[-100:] in requests[1].results[0]
    assert len(requests[1].results[0]) < 500
    assert whole[4000:4050] in requests[2].results[1]
    assert "read_output" in of_type(events, "configured")[1].cause


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Agent(ScriptedModel(), tools=[lambda: 1]), "cannot be a tool's name"),
        (lambda: Agent(ScriptedModel(), tools=["read_file"]), "Pass a function"),
        (lambda: Agent(ScriptedModel(), tools=[tool(str.upper, name="a"), tool(str.lower, name="a")]), "Two tools"),
        (lambda: tool(print, effects=["reading"]), "read_local"),
        (lambda: tool(print, replaysafe=True), "replay_safe"),
        (lambda: Agent("antropic:x"), "Did you mean 'anthropic'"),
        (lambda: Agent("openai"), "names no model"),
        (lambda: Agent(ScriptedModel(), limits={"stepz": 1}), "stepz"),
        (lambda: Limits(steps=0), "above 0"),
        (lambda: Limits(usd=float("nan")), "a number"),
        (lambda: Agent(ScriptedModel(), workspace="/no/such/folder"), "not a folder"),
        (lambda: Agent(ScriptedModel(), builtin_tools=["read_file"]), "needs a workspace"),
    ],
)
def test_misuse_raises_at_once(make, message):
    with pytest.raises(UsageError, match=message):
        make()


async def test_a_cancel_just_before_parallel_calls_start_leaves_no_coroutine_unawaited(recwarn):
    @tool(effects=["read_local"])
    async def look() -> str:
        return "seen"

    class CancelsAtTheNextWait(Extension):
        async def around_model(self, turn, request, proceed):
            reply = await proceed(request)
            asyncio.current_task().cancel()
            return reply

    model = ScriptedModel([call("look"), call("look")])
    async with Agent(model, tools=[look], extensions=[CancelsAtTheNextWait()]) as agent:
        events = await collect(agent.stream("Go."))
    gc.collect()
    assert (events[-1].outcome, of_type(events, "tool_started")) == ("suspended", [])
    assert [str(each.message) for each in recwarn] == []
