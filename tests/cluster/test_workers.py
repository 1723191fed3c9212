"""Servers and workers on Temporal. The tests of faults use real processes; the rest run a worker in the test's own."""

import asyncio
import contextlib
import signal
import threading

import pytest
from backends import free_port
from helpers import HOLD, processes_in, shell, until
from servers import Client, only, served, spawn_server
from temporalio.client import Client as Temporal

from turnwheel import Agent, ToolContext, tool
from turnwheel.cluster import TemporalDispatcher, run_worker
from turnwheel.core.events import Message, TurnStarted
from turnwheel.core.log import Log
from turnwheel.core.parts import Text
from turnwheel.core.secrets import Secrets
from turnwheel.serve.recovery import MAX_STARTS
from turnwheel.testing import Error, Reply, ScriptedModel, call

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("cluster")]

EFFECT = shell(f"echo once >> effects; {HOLD}", yield_time_ms=30_000)  # a longer wait would give way to a steer


class Cluster:
    def __init__(self, cli, url, temporal, queue):
        self.cli, self.url, self.temporal, self.queue = cli, url, temporal, queue
        self.processes = []

    @property
    def flags(self):
        return ["--temporal", self.temporal, "--task-queue", self.queue, "--store", self.url]

    async def worker_process(self):
        process = self.cli.spawn("worker", *self.flags, *self.cli.model(), "--mode", "full")
        self.processes.append(process)
        await until(lambda: "Taking turns" in process.stderr or process.child.poll() is not None)
        assert process.child.poll() is None, process.stderr
        return process

    def server(self, **options):
        """Its own model would fail any turn."""
        agent = Agent(ScriptedModel(), store=self.url, **options)
        return served(agent, dispatcher=TemporalDispatcher(agent, self.temporal, self.queue))

    @contextlib.asynccontextmanager
    async def worker(self, *tools, **options):
        agent = Agent(self.cli.provider.model(), tools=tools, store=self.url, builtin_tools=["ask_user"])
        working = asyncio.create_task(run_worker(agent, self.temporal, self.queue, **options))
        try:
            yield agent
        finally:
            working.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await working

    async def workflow(self, session):
        return (await Temporal.connect(self.temporal)).get_workflow_handle(session.replace("/sessions", self.queue))

    async def until_let_go(self, session):
        """A worker still has the session for a moment after a result."""
        await (await self.workflow(session)).result()

    @contextlib.asynccontextmanager
    async def held_in_a_tool(self, lease_seconds):
        """Gives a client, a session, and the worker that is running its tool."""
        self.url += f"?lease_seconds={lease_seconds}"
        self.cli.provider.script(EFFECT, then="Done.")
        async with self.server(workspace=self.cli.cwd) as client:
            worker, session = await self.worker_process(), await client.new()
            await client.ok("POST", f"{session}/send", text="Go.")
            await until((self.cli.cwd / "started").exists)
            yield client, session, worker


@pytest.fixture
def cluster(cli, url, temporal, queue):
    yield (cluster := Cluster(cli, url, temporal, queue))
    for process in cluster.processes:
        print(process.stderr)  # pytest shows it if the test has failed


def outcomes(events):
    return [event["outcome"] for event in only(events, "result")]


async def until_result(client, session, after):
    async with client.watching(session, after=after) as stream:
        return (await stream.until("result"))[-1]


async def test_kill_a_worker_in_a_tool_and_another_finishes_with_no_effect_repeated(cluster, provider, work):
    async with cluster.held_in_a_tool(lease_seconds=3) as (client, session, worker):
        worker.kill()
        await client.ok("POST", f"{session}/steer", text="Meanwhile.")
        await cluster.worker_process()
        events = await client.events(session)
    assert (outcomes(events), (work / "effects").read_text()) == (["completed"], "once\n")
    assert provider.requests[-1].results[0].startswith("[outcome unknown]")
    assert provider.requests[-1].texts("user").count("Meanwhile.") == 1


@pytest.mark.parametrize("its_tool", ["has finished", "still runs"])
async def test_a_worker_that_froze_and_lost_its_session_can_write_nothing(cluster, postgres, provider, work, its_tool):
    def stored():
        tables = ("entries", "inbox", "spend", "sessions")
        return [postgres.sql(f"TABLE turnwheel.{table} ORDER BY 1, 2", cluster.url) for table in tables]

    async with cluster.held_in_a_tool(lease_seconds=3) as (client, session, worker):
        standby = await cluster.worker_process()
        worker.child.send_signal(signal.SIGSTOP)
        assert outcomes(await client.events(session)) == ["completed"]
        await cluster.until_let_go(session)
        standby.kill()
        before, requests = stored(), len(provider.requests)
        if its_tool == "has finished":
            (work / "release").touch()
        worker.child.send_signal(signal.SIGCONT)
        await until(lambda: [each.pid for each in processes_in(work)] == [worker.child.pid])
        worker.child.terminate()
        await asyncio.to_thread(worker.wait)
        assert (stored(), len(provider.requests), (work / "effects").read_text()) == (before, requests, "once\n")


async def test_restart_postgres_during_a_turn_and_nothing_acknowledged_is_lost(cluster, postgres, provider, work):
    async with (
        cluster.held_in_a_tool(lease_seconds=15) as (client, session, _),
        client.watching(session, after=0) as stream,
    ):
        await cluster.worker_process()  # which must not take the turn over
        seen = await stream.until("tool_started")
        await client.ok("POST", f"{session}/steer", text="Before.")
        postgres.crash()
        try:
            (work / "release").touch()
            during = asyncio.create_task(client.ok("POST", f"{session}/send", text="During."))
            await until(lambda: len(processes_in(work)) == 2)  # the tool's result now waits for the server
        finally:
            await asyncio.to_thread(postgres.start)
        await during
        seen += await stream.until("result") + await stream.until("result")
        assert [event for event in seen if "seq" in event] == await client.events(session)
    assert (outcomes(seen), (work / "effects").read_text()) == (["completed"] * 2, "once\n")
    assert '"exit_code":0' in provider.requests[-1].results[0].replace(" ", "")
    assert [provider.requests[-1].texts("user").count(text) for text in ("Go.", "Before.", "During.")] == [1, 1, 1]


async def test_a_worker_that_is_told_to_stop_hands_its_turn_on(cluster, cli, provider, monkeypatch):
    provider.script(Reply("Half", hold=threading.Event()), "Whole.")
    _, address = await asyncio.to_thread(spawn_server, cli, monkeypatch, *cluster.flags)
    async with Client(address) as client:
        session = await client.new()
        async with client.watching(session, after=0) as stream:
            await client.ok("POST", f"{session}/send", text="Go.")
            worker = await cluster.worker_process()
            assert (await stream.until("text_delta"))[-1]["text"].startswith("H")
            worker.child.terminate()
            assert (await stream.until("result"))[-1]["outcome"] == "suspended"
            await cluster.worker_process()
            assert (await stream.until("result"))[-1]["text"] == "Whole."
    await asyncio.to_thread(worker.wait)


async def test_a_parked_turn_holds_no_worker_and_any_server_can_answer(cluster, provider):
    @tool(requires_approval=True)
    def pay(context: ToolContext, secret: str) -> str:
        return f"Paid for {context.deps}, privately."

    provider.script(call("pay", secret="private"), "A private answer.")
    async with cluster.server() as one, cluster.server() as other:
        async with cluster.worker(pay):
            parked = await one.turn(session := await one.new(), "A private prompt.")
            await cluster.until_let_go(session)
        await other.ok("POST", f"{session}/answer", question_id=parked["questions"][0]["id"], allow=True)
        async with cluster.worker(pay, deps=str.upper):
            assert (await until_result(one, session, parked["seq"]))["text"] == "A private answer."
            await (workflow := await cluster.workflow(session)).result()
    assert "Paid for ALICE" in provider.requests[-1].results[0]
    history = b"".join(event.SerializeToString() for event in (await workflow.fetch_history()).events)
    assert session.removeprefix("/sessions/").encode() in history
    assert b"private" not in history


async def test_an_answer_from_the_command_line_wakes_a_worker(cluster, cli, provider, monkeypatch):
    monkeypatch.setattr("turnwheel.serve.lookout.LOOK_SECONDS", 0.05)
    monkeypatch.setenv("TURNWHEEL_STORE", cluster.url)
    provider.script(call("ask_user", question="Which?"), "That one, then.")
    async with cluster.server() as client, cluster.worker():
        parked = await client.turn(session := await client.new())
        await cluster.until_let_go(session)
        await asyncio.to_thread(cli, "answer", parked["session_id"], parked["questions"][0]["id"], "That.")
        assert (await until_result(client, session, parked["seq"]))["text"] == "That one, then."


async def test_queue_steer_and_cancel_from_any_server(cluster, provider):
    provider.script(Reply("One.", hold=(hold := threading.Event())), Reply("Two.", hold=threading.Event()), "Three.")
    async with cluster.server() as one, cluster.server() as other, cluster.worker():
        session = await one.new()
        sent = await asyncio.gather(*(each.ok("POST", f"{session}/send", text="Go.", key="k") for each in (one, other)))
        await until(lambda: provider.requests)
        steered = await other.ok("POST", f"{session}/steer", text="Steer.")
        hold.set()
        await until(lambda: len(provider.requests) == 2)
        await one.ok("POST", f"{session}/send", text="Queued.")
        result = (await other.ok("POST", f"{session}/cancel"))["result"]
        assert (await one.turn(session, "Last."))["text"] == "Three."
    assert {each["turn_id"] for each in (*sent, steered)} == {result["turn_id"]}
    assert (result["outcome"], [each["text"] for each in result["undelivered"]]) == ("cancelled", ["Queued."])
    assert provider.requests[-1].texts("user") == ["Go.", "Steer.", "Last."]


async def test_a_question_expires_on_temporals_timer_and_a_prompt_supersedes_one(cluster, provider):
    provider.script(call("ask_user", question="Well?", timeout_seconds=2), call("ask_user", question="Now?"), "Fine.")
    async with cluster.server() as client, cluster.worker():
        await client.ok("POST", f"{(session := await client.new())}/send", text="Go.")
        result = await until_result(client, session, 0)
        if result["outcome"] == "waiting":  # unless the machine was so slow that it expired before it parked
            result = await until_result(client, session, result["seq"])
        assert result["error"]["code"] == "input_timeout"
        assert (await client.turn(session, "Again."))["outcome"] == "waiting"
        await cluster.until_let_go(session)
        assert (await client.turn(session, "Never mind."))["text"] == "Fine."
        assert outcomes(await client.events(session))[-2:] == ["cancelled", "completed"]


async def test_a_failed_turn_is_tried_again_only_when_someone_asks(cluster, provider):
    provider.script(Error(400), Error(400), "At last.")
    async with cluster.server() as client, cluster.worker() as agent:
        session = await client.new()
        failed = [await client.turn(session, text) for text in ("First.", "Second.")]
        await cluster.until_let_go(session)
        log = Log(agent.store, session.removeprefix("/sessions/"), Secrets())
        assert await log.acquire()
        await client.ok("POST", f"{session}/resume", 409)
        await log.release()
        await client.ok("POST", f"{session}/resume")
        results = only(await client.events(session), "result")
    assert [result["outcome"] for result in results] == ["failed", "failed", "completed"]
    assert failed[0]["turn_id"] != failed[1]["turn_id"] == results[-1]["turn_id"]


async def test_a_starting_server_wakes_what_was_left_but_not_for_ever_a_turn_that_kills_workers(cluster, provider):
    provider.script("Done.")
    async with cluster.server() as client:
        sessions = [await client.new(), await client.new()]
    async with cluster.worker() as agent:
        for session, crashes in zip(sessions, (MAX_STARTS - 1, MAX_STARTS), strict=True):
            await (log := Log(agent.store, session.removeprefix("/sessions/"), Secrets())).acquire()
            await log.append(TurnStarted(), Message("user", [Text("Go.")], input_id="go"), turn_id="t")
            await log.append(*[TurnStarted(resumed=True)] * (crashes - 1))
            await log.release()
        async with cluster.server() as client:
            results = [await until_result(client, session, 0) for session in sessions]
    assert (results[0]["text"], results[1]["error"]["code"]) == ("Done.", "workers_lost")


async def test_a_worker_leaves_a_session_of_another_workspace_alone(cluster, provider, work, caplog):
    async with cluster.server(workspace=work) as client, cluster.worker():
        await client.ok("POST", f"{await client.new()}/send", text="Go.")
        await until(lambda: f"Its workspace is {work}" in caplog.text)
    assert provider.requests == []


def test_a_worker_that_cannot_start_says_why(cluster, cli, monkeypatch):
    def refusal(*flags):
        return cli("worker", *cli.model(), *flags, status=2).stderr

    assert "TURNWHEEL_STORE" in refusal("--temporal", cluster.temporal)
    assert "start-dev" in refusal("--store", cluster.url, "--temporal", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    assert "nowhere" in refusal(*cluster.flags)
