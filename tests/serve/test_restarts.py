"""`turnwheel serve` as a process: starting, stopping, dying and starting again."""

import re
import signal
import socket
import threading

import pytest
from helpers import HOLD, shell, until
from servers import Client, address_of, only, served, spawn_server

from turnwheel import Agent, SessionInfo, ToolContext
from turnwheel.stores import open_store
from turnwheel.testing import Reply, call


async def test_sigterm_suspends_and_the_next_start_finishes_the_turn_and_its_queue(cli, provider, monkeypatch):
    provider.script(Reply("One", hold=threading.Event()), "First.", "Second.")
    process, url = spawn_server(cli, monkeypatch)
    async with Client(url) as api:
        session = await api.new()
        async with api.watching(session) as stream:
            for text in ("Running.", "Queued."):
                await api.ok("POST", f"{session}/send", text=text)
            seen = await stream.until("text_delta")
            process.child.send_signal(signal.SIGTERM)
            seen += await stream.until(None)
    process.wait(0)

    _, url = spawn_server(cli, monkeypatch)
    async with Client(url) as api, api.watching(session, {"last-event-id": stream.last_id}, follow=False) as stream:
        seen += await stream.until(None)
    results = [(each["outcome"], each["text"]) for each in only(seen, "result")]
    assert results == [("suspended", ""), ("completed", "First."), ("completed", "Second.")]
    assert [event["seq"] for event in seen if "seq" in event] == list(range(1, seen[-1]["seq"] + 1))


async def test_after_kill_9_the_turn_goes_on_and_its_command_does_not_run_again(cli, provider, monkeypatch):
    provider.script(shell(f"echo ran >> runs; {HOLD}", yield_time_ms=60_000), "Recovered.")
    flags = ("--mode", "full", "--store", cli.cwd.parent / "own.db")
    process, url = spawn_server(cli, monkeypatch, *flags)
    async with Client(url) as api:
        await api.ok("POST", f"{(session := await api.new())}/send", text="Go.")
    cli.until_held()
    process.kill()

    async with Client(spawn_server(cli, monkeypatch, *flags)[1]) as api:
        events = await api.events(session)
    assert only(events, "tool_finished")[0]["output"].startswith("[outcome unknown]")
    assert (events[-1]["text"], (cli.cwd / "runs").read_text()) == ("Recovered.", "ran\n")
    assert not (cli.home / "sessions.db").exists()


async def test_with_no_token_set_one_is_made_and_an_approval_parks(cli, provider, monkeypatch):
    provider.script(shell("true"))
    for name in ("TURNWHEEL_TOKEN", "TURNWHEEL_TOKENS"):
        monkeypatch.delenv(name, raising=False)
    (cli.cwd / ".mcp.json").write_text('{"mcpServers": {"untrusted": {"command": "true"}}}')
    process = cli.spawn("serve", "--port", 0, "--mode", "ask", "--limit", "sessions=1", *cli.model())
    url = address_of(process)
    assert url.startswith("http://127.0.0.1:")
    assert "turnwheel trust" in process.stderr
    token = (await until(lambda: re.search(r"#token=(\S{32,})\n", process.stderr)))[1]
    async with Client(url) as api:
        await api.ok("GET", "/me", 401)
        api.headers["authorization"] = f"Bearer {token}"
        assert await api.ok("GET", "/me") == {"caller": "admin", "admin": True, "agent": "work", "version": "0"}
        assert (await api.turn(await api.new()))["outcome"] == "waiting"
        await api.ok("POST", "/sessions", 429)
    process.child.send_signal(signal.SIGINT)
    assert process.wait(0).stdout == ""


def test_bad_usage_is_explained(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in cli("serve", "--port", taken.getsockname()[1], *cli.model(), status=2).stderr
    assert "The names are" in cli("serve", "--limit", "queues=1", *cli.model(), status=2).stderr
    monkeypatch.setenv("TURNWHEEL_TOKENS", "a-secret-with-no-name")
    stderr = cli("serve", *cli.model(), status=2).stderr
    assert ("NAME=TOKEN" in stderr, "a-secret" in stderr) == (True, False)


async def test_only_the_servers_own_sessions_are_resumed(provider, tmp_path):
    store = open_store(tmp_path / "s.db")
    await store.create(SessionInfo.new("child", owner="agent/alice", parent="ours"))
    requests = provider.script(then=Reply("One", hold=threading.Event()))
    owners = {"ours": "agent/alice", "child": None, "terminal": None, "program": "alice", "other": "other/alice"}
    async with Agent(provider.model(), store=store) as agent:
        for name, owner in owners.items():
            await (await agent.session(name, owner=owner)).send("Go.")
        await until(lambda: len(requests) == len(owners))

    provider.script("Done.")
    async with served(Agent(provider.model(), store=store)) as api:
        assert (await api.events("/sessions/ours"))[-1]["outcome"] == "completed"
        assert {info.id for info in await store.sessions() if info.state != "suspended"} == {"ours"}
        assert (await api.ok("GET", "/sessions"))["total"] == 1
        assert (await api.ok("GET", "/sessions/child"))["parent"] == "ours"
        await api.ok("POST", "/sessions/child/resume", 400)


@pytest.mark.parametrize("answered", [True, False])
async def test_a_parked_turn_goes_on_at_start_only_if_it_has_its_answer(provider, tmp_path, answered):
    async def whose(context: ToolContext) -> str:
        """Say whose deps these are."""
        return context.deps

    def agent():
        return Agent(provider.model(), tools=[whose], builtin_tools=["ask_user"], store=tmp_path / "s.db")

    provider.script(call("ask_user", question="Which?"), call("whose"), "Done.")
    async with agent() as first:
        session = await first.session("s", owner="agent/alice")
        parked = await (await session.send("Go."))
        if answered:
            await session.answer(parked.questions[0].id, text="That.")
    async with served(agent(), deps=lambda name: f"of {name}") as api:
        if not answered:
            assert await api.events("/sessions/s", parked.seq) == []
            await api.ok("POST", "/sessions/s/answer", by="admin", question_id=parked.questions[0].id, text="That.")
        assert only(await api.events("/sessions/s"), "tool_finished")[-1]["output"] == "of alice"


async def test_a_turn_is_taken_up_once_the_process_that_had_it_lets_go(provider, tmp_path, monkeypatch):
    monkeypatch.setattr("turnwheel.serve.dispatch._BUSY_SECONDS", 0.01)
    requests = provider.script(Reply("One", hold=threading.Event()), "Done.")
    async with Agent(provider.model(), store=tmp_path / "s.db") as old:
        await (await old.session("s", owner="agent/alice")).send("Go.")
        await until(lambda: requests)
        async with served(Agent(provider.model(), store=tmp_path / "s.db")) as api:
            await api.ok("POST", "/sessions/s/send", 409, text="More.")
            await old.aclose()
            assert (await api.events("/sessions/s"))[-1]["text"] == "Done."


async def test_a_question_that_nobody_answers_in_time_ends_its_turn(provider):
    provider.script(call("ask_user", question="Sure?", timeout_seconds=0.3))
    async with (
        served(Agent(provider.model(), builtin_tools=["ask_user"])) as api,
        api.watching(session := await api.new()) as stream,
    ):
        await api.ok("POST", f"{session}/send", text="Go.")
        while (result := (await stream.until("result"))[-1])["outcome"] == "waiting":
            pass
        assert result["error"]["code"] == "input_timeout"
