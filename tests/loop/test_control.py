import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import collect, first, of_type, until

from turnwheel import Agent, Extension, RetryPolicy, SessionBusyError, ToolContext, UsageError, tool
from turnwheel.core import supervisor
from turnwheel.testing import Reply, ScriptedModel, call


class Gate:
    """A tool that waits to be let through."""

    def __init__(self):
        self.entered, self.open, self.runs = asyncio.Event(), asyncio.Event(), 0

    async def wait(self) -> str:
        self.runs += 1
        self.entered.set()
        await self.open.wait()
        return "through"


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.05)


@pytest.mark.parametrize("sender", ["task", "thread", "another loop"])
async def test_a_steer_follows_the_results_of_its_step(provider, gate, sender):
    requests = provider.script([call("wait"), call("wait")], "Done.")
    async with Agent(provider.model(), tools=[gate.wait]) as agent:
        session = await agent.session()
        turn = await session.send("Paint.")
        await gate.entered.wait()
        if sender == "task":
            steered = await session.send("Green.", when="steer")
        elif sender == "thread":
            steered = await asyncio.to_thread(lambda: session.steer("Green.").result())
        else:
            steered = await asyncio.to_thread(asyncio.run, session.send("Green.", when="steer"))
        gate.open.set()
        assert await steered == await turn
    assert (requests[1].tail, gate.runs, steered.id) == (["Green."], 2, turn.id)


async def test_a_steer_during_the_last_reply_keeps_the_turn_going(provider):
    hold = threading.Event()
    provider.script(Reply("Red.", hold=hold), "Green it is.")
    async with Agent(provider.model()) as agent:
        session = await agent.session()
        turn = await session.send("Paint.")
        await first(turn, "text_delta")
        await session.send("Green.", when="steer")
        hold.set()
        assert (await turn).text == "Green it is."


async def test_queued_prompts_get_turns_of_their_own_in_order(provider):
    provider.script(then=lambda seen: f"Re: {seen.texts('user')[-1]}")
    async with Agent(provider.model()) as agent:
        session = await agent.session()
        turns = [await session.send(word) for word in "abc"]
        for word, turn in reversed([*zip("abc", turns, strict=True)]):
            events = await collect(turn)
            assert (events[0].type, events[-1].text) == ("turn_started", f"Re: {word}")
            assert {event.turn_id for event in events} == {turn.id}


async def test_a_key_makes_sending_idempotent_across_restarts(provider, tmp_path):
    provider.script("Once.")
    results = []
    for _ in range(2):
        async with Agent(provider.model(), store=tmp_path / "s.db") as agent:
            session = await agent.session("s")
            results += [await turn for turn in [await session.send("Go.", key="k") for _ in range(2)]]
    assert {(result.text, result.turn_id) for result in results} == {("Once.", results[0].turn_id)}


async def test_cancel_hands_back_inputs_and_starts_no_turn(provider, gate):
    requests = provider.script([call("wait"), call("wait")], "Fine.")
    async with Agent(provider.model(), tools=[gate.wait]) as agent:
        session = await agent.session()
        turn = await session.send("Paint.")
        await gate.entered.wait()
        handles = [turn, await session.send("Green.", when="steer"), await session.send("Then sweep.")]
        result = await session.cancel("changed my mind")
        assert (result.outcome, result.phase, result.cause, result.error) == (
            "cancelled",
            "tool",
            "changed my mind",
            None,
        )
        assert [returned.text for returned in result.undelivered] == ["Green.", "Then sweep."]
        assert [await handle for handle in handles] == [result] * 3
        assert (session.state, len(requests), await session.cancel()) == ("idle", 1, None)
        await (await session.send("Never mind."))
    running, unstarted = requests[1].results
    assert running.startswith("[interrupted] The turn was cancelled after this call had started")
    assert unstarted.startswith("[interrupted] The turn was cancelled before this call started")
    assert requests[1].tail == ["Never mind."]


async def test_cancel_before_the_request_sends_none(provider):
    async with Agent(provider.model()) as agent:
        session = await agent.session()
        turn = await session.send("Go.")
        assert (await session.cancel()).phase == "before_request"
        assert [(await collect(turn))[at].type for at in (0, -1)] == ["turn_started", "result"]
    assert provider.requests == []


async def test_cancel_during_the_stream_keeps_the_partial_text(provider):
    requests = provider.script(
        Reply("Half a thought", [call("ghost")], thinking="Hm.", hold=threading.Event()), "Go on."
    )
    async with Agent(provider.model("anthropic")) as agent:
        session = await agent.session()
        await first(await session.send("Think."), "text_delta")
        result = await session.cancel()
        await (await session.send("Well?"))
    assert (result.phase, result.text) == ("stream", "Half a thought\n\n[interrupted]")
    assert result.usage.input_tokens > 0
    assert requests[1].texts("assistant", "thinking", "call") == [result.text]


async def test_cancel_in_a_retry_wait(provider):
    provider.script(Reply("Void", end="cut"))
    async with Agent(provider.model(retry=RetryPolicy(initial_delay=60))) as agent:
        session = await agent.session()
        await first(await session.send("Go."), "retry")
        result = await session.cancel()
    assert (result.phase, result.text) == ("retry_wait", "")


@pytest.mark.parametrize("seam", ["on_input", "before_model", "check_call", "after_call", "on_stop"])
async def test_cancel_reaches_an_extension(provider, seam):
    entered, unwound = asyncio.Event(), []

    async def hang(*_):
        entered.set()
        try:
            await asyncio.Future()
        finally:
            unwound.append(seam)

    provider.script(call("noop"), "Done.")
    extension = type("Hanging", (Extension,), {seam: hang})()
    async with Agent(provider.model(), tools=[tool(lambda: "ok", name="noop")], extensions=[extension]) as agent:
        session = await agent.session()
        await session.send("Go.")
        await entered.wait()
        assert ((await session.cancel()).outcome, unwound) == ("cancelled", [seam])


async def test_an_approval_that_comes_after_the_cancel_dispatches_nothing(provider):
    ran, asked = [], asyncio.Event()

    async def approve_anyway(question):
        asked.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            return True

    provider.script(call("pay"))
    pay = tool(lambda: ran.append(1), name="pay", requires_approval=True)
    async with Agent(provider.model(), tools=[pay], on_question=approve_anyway) as agent:
        session = await agent.session()
        question = await first(await session.send("Pay."), "question")
        await asked.wait()
        assert (await session.cancel()).phase == "approval"
        with pytest.raises(UsageError, match="no open question"):
            await session.answer(question.id, allow=True)
        assert (await (await session.resume())).outcome == "cancelled"
    assert ran == []


async def test_a_sync_tool_is_told_to_stop_and_what_it_returns_is_kept(provider):
    def work(context: ToolContext) -> str:
        context.emit("began")
        context.cancel_signal.wait()
        return "got halfway"

    requests = provider.script(call("work"), "Fine.")
    async with Agent(provider.model(), tools=[work]) as agent:
        session = await agent.session()
        await first(await session.send("Go."), "tool_output_delta")
        await session.cancel()
        await (await session.send("Well?"))
    assert requests[1].results[0].startswith("[interrupted]")
    assert "got halfway" in requests[1].results[0]


@pytest.mark.parametrize("kind", ["thread", "task"])
async def test_a_tool_that_will_not_unwind_is_left_behind_and_can_write_nothing(provider, short_grace, kind):
    release, returned = threading.Event(), []

    def thread(context: ToolContext) -> str:
        context.emit("began")
        returned.append(release.wait())
        return "TOO LATE"

    async def task(context: ToolContext) -> str:
        context.emit("began")
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.001)
        returned.append(True)
        return "TOO LATE"

    requests = provider.script(call(kind), then="Fine.")
    async with Agent(provider.model(), tools=[thread, task]) as agent:
        session = await agent.session()
        await first(await session.send("Go."), "tool_output_delta")
        assert (await session.cancel()).outcome == "cancelled"
        await (await session.send("Well?"))
        release.set()
        await until(lambda: returned)
        await (await session.send("And?"))
        assert len(of_type(await collect(session.events()), "tool_finished")) == 1
    assert "TOO LATE" not in requests[-1].text


async def test_suspend_lets_the_running_tool_finish_and_resume_does_the_rest(provider, gate, tmp_path):
    provider.script([call("wait"), call("wait")], "Done.")
    async with Agent(provider.model(), tools=[gate.wait], store=tmp_path / "s.db") as agent:
        session = await agent.session("s")
        assert session.state == "idle"
        await session.send("Go.")
        await gate.entered.wait()
        suspending = asyncio.create_task(session.suspend())
        await asyncio.sleep(0)
        assert session.state == "running"
        gate.open.set()
        assert ((await suspending).outcome, session.state, gate.runs) == ("suspended", "suspended", 1)
    async with Agent(provider.model(), tools=[gate.wait], store=tmp_path / "s.db") as agent:
        session = await agent.session("s")
        assert session.state == "suspended"
        events = await collect(await session.resume())
    assert (events[0].type, events[-1].text, events[-1].steps, gate.runs) == ("turn_started", "Done.", 2, 2)
    assert all("through" in result for result in provider.requests[1].results)


@pytest.mark.parametrize(("replay_safe", "runs", "told"), [(True, 2, "through"), (False, 1, "[outcome unknown]")])
async def test_closing_the_agent_suspends_a_tool_that_outlasts_the_grace(
    provider, gate, short_grace, replay_safe, runs, told
):
    provider.script(call("wait"), "Done.")
    agent = Agent(provider.model(), tools=[tool(gate.wait, replay_safe=replay_safe)])
    async with agent:
        stale = await agent.session("s")
        turn = await stale.send("Go.")
        await gate.entered.wait()
    assert (await turn).outcome == "suspended"
    with pytest.raises(UsageError, match="closed"):
        await stale.resume()
    gate.open.set()
    async with agent:
        await (await (await agent.session("s")).resume())
    assert gate.runs == runs
    assert told in provider.requests[1].results[0]


async def test_another_owner_is_busy_but_can_read_steer_and_cancel(provider, gate, tmp_path):
    provider.script(call("wait"), Reply("Green", hold=threading.Event()))
    agents = [Agent(provider.model(), tools=[gate.wait], store=tmp_path / "s.db") for _ in range(2)]
    async with agents[0] as driver, agents[1] as onlooker:
        turn = await (await driver.session("s")).send("Paint.")
        await gate.entered.wait()
        session = await onlooker.session("s")
        for intrusion in (session.send("Mine."), session.resume(), onlooker.delete("s")):
            with pytest.raises(SessionBusyError):
                await intrusion
        watching = asyncio.create_task(collect(session.events()))
        steered = await session.send("Green.", when="steer")
        gate.open.set()
        await first(turn, "text_delta")
        assert await session.cancel() == await turn == await steered
        assert await watching == [event for event in await collect(turn) if event.seq]
    assert provider.requests[1].tail == ["Green."]


async def test_cancelling_run_cancels_its_turn_but_a_watcher_leaving_does_not(provider, gate):
    provider.script(call("wait"), call("wait"), "Done.")
    async with Agent(provider.model(), tools=[gate.wait]) as agent:
        running = asyncio.create_task(agent.run("Go.", session_id="s"))
        await gate.entered.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        session = await agent.session("s")
        assert (await (await session.resume())).cause == "caller"
        turn = await session.send("Again.")
        watcher = asyncio.create_task(turn.result())
        await first(turn, "tool_started")
        watcher.cancel()
        gate.open.set()
        assert (await turn).text == "Done."


async def test_a_subscriber_far_behind_misses_no_stored_event(monkeypatch):
    monkeypatch.setattr("turnwheel.core.feed._KEEP", 8)
    async with Agent(ScriptedModel(*[call("noop")] * 20, "Done."), tools=[tool(lambda: "", name="noop")]) as agent:
        session = await agent.session()
        turn = await session.send("Go.")
        result = await turn
        assert [event.seq for event in await collect(turn) if event.seq] == list(range(1, result.seq + 1))


def test_run_sync_works_from_many_threads_at_once(provider):
    provider.script(then=lambda seen: seen.texts("user")[0].upper())
    agent = Agent(provider.model())
    with ThreadPoolExecutor(4) as pool:
        assert [result.text for result in pool.map(agent.run_sync, "abcdefgh")] == list("ABCDEFGH")
        assert [r.text for r in pool.map(lambda word: asyncio.run(agent.run(word)), "abcdefgh")] == list("ABCDEFGH")


async def test_run_sync_refuses_to_block_an_event_loop():
    with pytest.raises(UsageError, match=r"await agent\.run"):
        Agent(ScriptedModel()).run_sync("Go.")


def test_an_event_loop_that_ends_suspends_its_turns(provider, tmp_path):
    provider.script(Reply("Half", hold=threading.Event()))
    agent = Agent(provider.model(), store=tmp_path / "s.db")

    async def leave():
        await first(await (await agent.session("s")).send("Go."), "text_delta")

    asyncio.run(leave())

    async def look():
        async with agent:
            return (await agent.session("s")).state

    assert asyncio.run(look()) == "suspended"
