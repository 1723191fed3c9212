"""Several callers, or several processes, on one session."""

import asyncio
import json
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
from helpers import collect, first, of_type

from turnwheel import Agent, Extension, ToolContext, tool
from turnwheel.core.control import Control
from turnwheel.core.inbox import Stop
from turnwheel.core.log import Log
from turnwheel.core.secrets import Secrets
from turnwheel.testing import Reply, ScriptedModel, call


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_a_tool_that_reads_the_stores_files_costs_the_process_none_of_its_locks(tmp_path):
    look = (
        "import asyncio, turnwheel.stores; store = turnwheel.stores.open_store('s.db')\n"
        "print(asyncio.run(store.sessions())[0].interrupted); asyncio.run(store.close())"
    )
    worker = f"""
        import os, pathlib, subprocess, sys
        from turnwheel import Agent
        from turnwheel.testing import ScriptedModel, call

        def back_up():
            for file in pathlib.Path().glob("s.db*"):
                file.read_bytes()
            subprocess.run([sys.executable, "-c", {look!r}], check=True)

        def charge():
            os.kill(os.getpid(), 9)

        model = ScriptedModel(call("back_up"), call("charge"))
        Agent(model, tools=[back_up, charge], store="s.db").run_sync("Go.", session_id="s")
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(worker)], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "False\n")

    async def stored():
        async with Agent(ScriptedModel(), store=tmp_path / "s.db") as agent:
            return await collect((await agent.session("s")).events())

    assert [event.name for event in of_type(asyncio.run(stored()), "tool_started")] == ["back_up", "charge"]


async def test_each_queued_turn_has_its_own_callers_deps():
    async def whoami(context: ToolContext) -> str:
        return context.deps

    model = ScriptedModel(then=lambda seen: call("whoami") if seen.tail else seen.results[-1].split()[2])
    async with Agent(model, tools=[whoami]) as agent:
        results = await asyncio.gather(*(agent.run("Who?", session_id="s", deps=name) for name in "abc"))
    assert [result.text for result in results] == list("abc")


async def test_a_caller_that_gives_up_cancels_only_its_own_input():
    hold = threading.Event()
    async with Agent(model := ScriptedModel(Reply("First.", hold=hold), "Third.")) as agent:
        runs = [asyncio.create_task(agent.run(prompt, session_id="s")) for prompt in ("A.", "B.", "C.")]
        while len(await agent.store.inbox((await agent.session("s")).id)) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0)
        runs[1].cancel()
        await asyncio.wait([runs[1]])
        hold.set()
        assert [(await runs[at]).text for at in (0, 2)] == ["First.", "Third."]
    assert model.requests[-1].texts("user") == ["A.", "C."]


async def test_a_prompt_queued_behind_a_parked_turn_is_told_so_and_runs_after_it():
    async with Agent(
        ScriptedModel(call("pay"), "Paid.", "Second."), tools=[tool(lambda: "", name="pay", requires_approval=True)]
    ) as agent:
        session = await agent.session()
        await session.send("Pay.")
        queued = await session.send("Then this.")
        *_, held = await collect(queued)
        assert await queued == held  # and does not wait for the answer that this caller is to give
        assert (held.outcome, held.cause, held.turn_id, held.text) == ("waiting", "queued", queued.id, "")
        await session.answer(held.questions[0].id, allow=True)
        await session.resume()
        assert (await queued).text == "Second."


async def test_a_suspension_that_loses_to_the_end_of_a_turn_still_holds_the_next():
    class Late(Extension):
        async def around_turn(self, turn, proceed):
            ending = await proceed()
            await turn.log.store.post(turn.session_id, Stop("suspended", "test"))
            return ending

    async with Agent(model := ScriptedModel("First."), extensions=[Late()]) as agent:
        session = await agent.session()
        turns = [await session.send(prompt) for prompt in "AB"]
        assert [(await turn).outcome for turn in turns] == ["completed", "suspended"]
    assert len(model.requests) == 1


async def test_a_steer_posted_while_another_process_holds_an_idle_session_still_starts_a_turn(tmp_path):
    async with Agent(ScriptedModel("Got it."), store=tmp_path / "s.db") as agent:
        session = await agent.session("s")
        async with Control(Log(agent.store, "s", Secrets())).exclusive():
            steered = await session.send("Hello.", when="steer")
        assert (await steered).text == "Got it."


async def test_a_fork_cut_at_a_reply_knows_what_its_calls_did():
    async with Agent(
        model := ScriptedModel(call("pay"), then="Done."), tools=[tool(lambda: "paid", name="pay")]
    ) as agent:
        session = await agent.session()
        await (turn := await session.send("Pay."))
        fork = await session.fork(at=(await first(turn, "tool_started")).seq - 1)
        await (await fork.send("And?"))
    assert "paid" in model.requests[-1].results[0]


async def test_a_nested_call_returns_its_whole_output():
    async def outer(context: ToolContext) -> int:
        return len(json.loads(await context.call("big")))

    (model := ScriptedModel(call("outer"), "Done.")).allow_rewrite()
    await Agent(model, tools=[outer, tool(lambda: [0] * 50_000, name="big")]).run("Go.")
    assert "50000" in model.requests[1].results[0]
