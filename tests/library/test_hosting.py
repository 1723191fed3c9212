"""Inside someone's application."""

import asyncio
import contextvars
import inspect
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import first

import turnwheel
from turnwheel import Agent, Extension, ToolContext, TurnError, UsageError, tool, wait
from turnwheel.testing import Error, Reply, ScriptedModel, call

user = contextvars.ContextVar("user", default="nobody")


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_queued_turn_has_its_senders_context_and_deps(is_async):
    seen, hold = [], threading.Event()

    def look(context: ToolContext):
        seen.append((user.get(), context.deps))

    async def look_async(context: ToolContext):
        look(context)

    async def send(name):
        user.set(name)
        return await (await agent.session("s", deps=name)).send("Go.")

    model = ScriptedModel(Reply("Wait.", [call("look")], hold=hold), "One.", call("look"), "Two.")
    async with Agent(model, tools=[tool(look_async if is_async else look, name="look")]) as agent:
        await first(await asyncio.create_task(send("alice")), "text_delta")
        queued = await asyncio.create_task(send("bob"))
        hold.set()
        await queued
    assert seen == [("alice", "alice"), ("bob", "bob")]


def test_with_holds_the_connections_for_every_thread_and_tools_share_a_few(provider):
    threads = set()
    provider.script(then=lambda seen: "Done." if seen.results else call("note"))
    provider.allow_rewrite(99)
    note = tool(lambda: threads.add((threading.current_thread(), user.get())), name="note")

    def run(name):
        user.set(name)
        return agent.run_sync("Go.").text

    with Agent(provider.model(), tools=[note]) as agent:
        for _ in range(10):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(run, "alice").result() == "Done."
        assert (provider.connections, len(wait(agent.sessions()))) == (1, 10)
    assert (len(threads) <= 2, {name for _, name in threads}) == (True, {"alice"})


def test_sessions_and_streams_need_no_event_loop():
    with Agent(ScriptedModel("One.", "Two.", Reply("Three.", hold=threading.Event()))) as agent:
        session = wait(agent.session("trip"))
        assert wait(wait(session.send("Go."))).text == "One."
        assert [event.type for event in agent.stream_sync("Go.", session_id="trip")][-1] == "result"
        events = agent.stream_sync("Go.", session_id="trip")
        next(event for event in events if event.type == "text_delta")
        events.close()
        assert wait(session.info()).state == "idle"


async def test_blocking_inside_an_event_loop_is_refused():
    with pytest.raises(UsageError, match="await"):
        Agent(ScriptedModel()).run_sync("Go.")


def test_every_error_can_be_pickled():
    with pytest.raises(TurnError) as caught:
        Agent(ScriptedModel(Error(401))).run_sync("Go.").unwrap()
    kinds = [kind for name in turnwheel.__all__ if inspect.isclass(kind := getattr(turnwheel, name))]
    errors = [caught.value]
    for kind in (kind for kind in kinds if issubclass(kind, Exception)):
        parameters = inspect.signature(kind.__init__).parameters.values()
        needed = [each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
        errors.append(kind(*["x"] * max(1, len(needed) - 1)))
    assert len(errors) > 5
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def buggy():
    return {}["missing"]


class Buggy(Extension):
    async def before_model(self, turn):
        buggy()


@pytest.mark.parametrize(
    "options", [{"tools": [buggy]}, {"extensions": [Buggy()]}, {"instructions": lambda turn: buggy()}]
)
async def test_a_bug_is_logged_with_its_traceback(caplog, options):
    await Agent(ScriptedModel(call("buggy"), "Done."), **options).run("Go.")
    assert 'return {}["missing"]' in caplog.text


def test_an_agent_that_was_open_before_a_fork_is_refused_at_once():
    program = """
import os
from turnwheel import Agent, UsageError
from turnwheel.testing import ScriptedModel

def in_child():
    if os.fork():
        return os.wait()
    try:
        print(agent.run_sync("Go.").text, flush=True)
    except UsageError as error:
        print(error, flush=True)
    os._exit(0)

with Agent(ScriptedModel(then="Done.")) as agent:
    in_child()
in_child()
"""
    refused, answered = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert ("after the fork" in refused, answered) == (True, "Done.")


@pytest.mark.parametrize("setup", ["", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_collector_as_the_program_set_it(setup):
    program = f"""
import gc, weakref
class Circle: ...
mine = Circle()
mine.itself, gone = mine, weakref.ref(mine)
{setup}
was_enabled = gc.isenabled()
from turnwheel import Agent, Model
del mine
gc.collect()
print(gc.isenabled() == was_enabled, gone() is None)
"""
    is_collected = setup != "gc.freeze()"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"True {is_collected}\n"
