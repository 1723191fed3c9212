"""What only the PostgreSQL store has to do. What every store does is in tests/loop/test_stores.py."""

import asyncio
import contextlib
import socket
import threading
import time
from decimal import Decimal

import pytest
from backends import free_port
from helpers import collect, first, of_type, shell, until

from turnwheel import Agent, SessionInfo, StoreError, Text, UsageError, tool
from turnwheel.core.events import Notice
from turnwheel.core.inbox import Input
from turnwheel.core.store import Note, Spend
from turnwheel.stores import open_store
from turnwheel.stores.postgres import schema, server, silence
from turnwheel.testing import Reply, ScriptedModel, call

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("cluster")]


class LossyLink:
    """A way to the server that can lose the reply to a write, once the write has been committed."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self.meanwhile = self._listener.getsockname()[1], None
        self._sockets, self._pumps, self._closing, self._silent = [], [], False, []
        self._acceptor = started(self._accept)

    def silence(self):
        """The connections that are open stay so, and carry nothing."""
        self._silent = self._sockets[:]

    def _accept(self):
        while not self._closing:
            self._sockets.append(near := self._listener.accept()[0])
            try:
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._port)))
            except OSError:  # the server is down, and its client must find that out
                hang_up(near)
            else:
                self._pumps += [started(self._pump, near, far), started(self._pump, far, near)]

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if b"INSERT 0 1" in data and (meanwhile := self.meanwhile):
                    self.meanwhile = None
                    meanwhile()
                    break
                if source not in self._silent:
                    sink.sendall(data)
        hang_up(sink)  # also after a reset, which is what a server that crashes may leave

    def close(self):
        self._closing = True
        with self._listener, socket.create_connection(("127.0.0.1", self.port)):  # which ends the wait in `accept`
            self._acceptor.join()
        hang_up(*self._sockets)
        for pump in self._pumps:
            pump.join()
        for each in self._sockets:
            each.close()


def started(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@contextlib.asynccontextmanager
async def opened(url):
    store = open_store(url)
    try:
        yield store
    finally:
        await store.close()


async def test_a_write_whose_acknowledgement_is_lost_is_neither_lost_nor_doubled(postgres, url):
    def restart():
        postgres.crash()
        with socket.create_connection(("127.0.0.1", link.port)) as renewer:  # as the store's own threads may
            assert renewer.recv(1) == b""
        postgres.start()

    async def unheard(write, meanwhile=lambda: None):
        link.meanwhile = meanwhile
        outcome = await write
        assert link.meanwhile is None
        return outcome

    with contextlib.closing(LossyLink(postgres.port)) as link:
        async with opened(url.replace(f":{postgres.port}/", f":{link.port}/")) as store:
            await store.add_note("mine", Note("a", "A."))
            assert await unheard(store.create(SessionInfo.new("s")))
            token = await unheard(store.acquire("s"))
            await unheard(store.append("s", token, [Notice("Once.", seq=1)], expected_seq=0), restart)
            assert await unheard(store.charge("d", Spend(6, Decimal(1)), max_tokens=10), restart)
            assert not await unheard(store.charge("d", Spend(6), max_tokens=10))
            # The owner takes the mail before its poster has heard that it arrived.
            await unheard(
                store.post("s", Input([Text("Hi.")], "next")), lambda: postgres.sql("TRUNCATE turnwheel.inbox", url)
            )
            assert await unheard(store.remove_note("mine", "a"))
            assert [entry.message for entry in await store.read("s")] == ["Once."]
            assert (await store.spent("d"), await store.inbox("s")) == (Spend(6, Decimal(1)), [])
            await unheard(store.release("s", token))
            await unheard(store.delete("s"))


async def test_an_outage_that_lasts_fails_the_turn_and_resume_finishes_it(postgres, url, monkeypatch):
    monkeypatch.setattr(server, "OUTAGE_SECONDS", 0.1)
    model = ScriptedModel(lambda seen: postgres.crash() or "Lost.", "Found.")
    async with Agent(model, store=f"{url}?lease_seconds=1") as agent:
        session = await agent.session("s")
        try:
            result = await (await session.send("Go."))
        finally:
            await asyncio.to_thread(postgres.start)
        assert (result.outcome, result.error.code) == ("failed", "store_error")
        assert postgres.password not in result.error.message
        while not (await session.info()).interrupted:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert (await (await session.resume())).text == "Found."


async def test_a_cancel_reaches_a_child_whose_lease_outlasts_its_parents(postgres, url):
    payer = Agent(ScriptedModel(call("pay")), tools=[tool(lambda: "", name="pay", requires_approval=True)])
    model = ScriptedModel(call("payer", task="Pay."))
    async with Agent(model, tools=[payer.as_tool("payer")], store=url) as agent:
        session = await agent.session()
        (question,) = (await (await session.send("Go."))).questions
        left_by_a_kill = "token = 1, lease = '1.5 seconds', renewed_at = now()"
        postgres.sql(f"UPDATE turnwheel.sessions SET {left_by_a_kill} WHERE id = '{question.child_id}'", url)
        assert (await session.cancel()).outcome == "cancelled"
        assert (await agent.store.read(question.child_id))[-1].outcome == "cancelled"


async def test_connections_that_fall_silent_are_replaced(postgres, url, monkeypatch):
    monkeypatch.setattr(silence, "SILENCE_SECONDS", 0.3)
    with contextlib.closing(LossyLink(postgres.port)) as link:
        model = ScriptedModel(lambda seen: link.silence() or "Heard.")
        async with Agent(model, store=url.replace(f":{postgres.port}/", f":{link.port}/")) as agent:
            assert (await agent.run("Go.")).text == "Heard."
    assert len(model.requests) == 1


async def test_a_long_statement_is_waited_for_but_not_for_ever(postgres, url, monkeypatch):
    monkeypatch.setattr(silence, "SILENCE_SECONDS", 0.3)
    async with opened(url) as store:
        assert await store._server.read("SELECT 1 FROM pg_sleep(1)") == [(1,)]
        monkeypatch.setattr(server, "OUTAGE_SECONDS", 0.1)
        with pytest.raises(StoreError, match="does not answer"):
            await store._server.read("SELECT 1 FROM pg_sleep(20)")


async def test_a_call_that_waits_for_an_absent_server_can_be_cancelled(postgres, url):
    async with opened(url) as store:
        await store.create(SessionInfo.new("s"))
        await store.close()
        postgres.crash()
        try:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.post("s", Input([Text("Hi.")], "next")), 0.05)
        finally:
            postgres.start()
        assert await store.inbox("s") == []


async def test_a_timeout_that_ends_with_its_call_cancels_nothing_after_it(url):
    async with opened(url) as store:
        async with asyncio.timeout(0):
            assert await store.create(SessionInfo.new("s"))
        await asyncio.sleep(0)
        assert asyncio.current_task().cancelling() == 0


async def test_a_lease_is_renewed_while_the_event_loop_is_blocked(postgres, url):
    async with opened(f"{url}?lease_seconds=1") as store:
        await store.create(SessionInfo.new("s"))
        token = await store.acquire("s")
        [(began,)] = postgres.sql("SELECT renewed_at FROM turnwheel.sessions", url)
        outlasted = f"SELECT FROM turnwheel.sessions WHERE renewed_at > timestamptz '{began}' + lease"
        while not postgres.sql(f"SELECT 1 WHERE EXISTS ({outlasted})", url):
            time.sleep(0.05)  # noqa: ASYNC251
        await store.release("s", token)


async def test_another_machine_sees_deltas_and_entries_in_order_and_can_steer(postgres, url):
    listening = "query LIKE 'LISTEN%' AND datname = current_database()"
    go_on, seen_far, text = threading.Event(), threading.Event(), "Grüße, " * 300 + "\U0001f600" * 3000
    # A subscriber that finds the whole reply in the log is not given its deltas.
    model = ScriptedModel(call("wait"), Reply(text, thinking="Hm.", hold=seen_far))

    def wait() -> str:
        return "Waited." if go_on.wait(30) else "Gave up."

    async def watch(session):
        async for event in session.events():
            if event.type == "text_delta":
                seen_far.set()
            yield event

    async with Agent(model, tools=[wait], store=url) as here, Agent(ScriptedModel(), store=url) as there:
        turn = await (await here.session("s")).send("Go.")
        await first(turn, "tool_started")
        far = await there.session("s")
        watching = asyncio.create_task(collect(watch(far)))
        await far.send("And greet.", when="steer")
        await until(lambda: postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE state = 'idle' AND {listening}", url))
        go_on.set()
        local, relayed = await collect(turn), await watching
    assert model.requests[-1].texts("user") == ["Go.", "And greet."]
    assert "".join(event.text for event in of_type(relayed, "text_delta")) == text
    assert relayed == [event for event in local if event.type != "tool_call_delta"]  # which came before it listened


async def test_the_daily_budget_holds_across_machines(url):
    limits = {"daily_tokens": 6000}
    agents = [Agent(ScriptedModel(then="Word. " * 150), store=url, limits=limits) for _ in range(3)]

    async def spend(agent):
        used = 0
        async with agent:
            while (result := await agent.run("Go.")).outcome == "completed":
                used += result.usage.total_tokens
        assert result.error.code == "daily_tokens"
        return used

    used = sum(await asyncio.gather(*map(spend, agents)))
    async with opened(url) as store:
        assert 3000 < (await store.spent(time.strftime("%Y-%m-%d", time.gmtime()))).tokens == used <= 6000


async def test_migrations_run_once_however_many_start_and_a_newer_store_is_refused(url, monkeypatch):
    async def list_sessions():
        async with opened(url) as store:
            return [info.id for info in await store.sessions()]

    assert await asyncio.gather(*(list_sessions() for _ in range(6))) == [[]] * 6
    await Agent(ScriptedModel("Hi."), store=url).run("Go.", session_id="s")
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "ALTER TABLE sessions ADD x int", "SELECT 1 / 0"])
        with pytest.raises(StoreError, match="division by zero"):
            await list_sessions()
        schema.MIGRATIONS.pop()
        assert await asyncio.gather(*(list_sessions() for _ in range(6))) == [["s"]] * 6
    with pytest.raises(StoreError, match="newer Turnwheel"):
        await list_sessions()


async def test_a_role_needs_only_a_schema_of_its_own(postgres, url):
    postgres.sql("CREATE ROLE modest LOGIN PASSWORD 'modest'")
    modest = url.replace(f"test:{postgres.password}", "modest:modest")
    with pytest.raises(StoreError, match="to own a schema"):
        await Agent(ScriptedModel(), store=modest).run("Go.")
    postgres.sql("CREATE SCHEMA turnwheel AUTHORIZATION modest", url)
    assert (await Agent(ScriptedModel("Hi."), store=modest).run("Go.")).text == "Hi."


async def test_a_store_that_cannot_be_used_says_why_and_shows_no_password(postgres, url):
    postgres.sql("CREATE SCHEMA turnwheel; CREATE TABLE turnwheel.theirs ()", url)
    for where, kind, message in (
        (url, StoreError, "another program's tables"),
        (postgres.url("missing"), StoreError, '"missing" does not exist'),
        (url.replace("test:", "test:wrong"), StoreError, "password authentication failed"),
        (url.replace(f":{postgres.port}/", f":{free_port()}/"), StoreError, "server is running"),
        (postgres.new_database("ENCODING LATIN1 TEMPLATE template0"), StoreError, "not in UTF-8"),
        (url.replace("test:", "test:%zz"), UsageError, "percent-encoded"),
        (url.replace("test:", "test:a@"), UsageError, "percent-encoded"),
        (url.replace("test:", "test:a/"), UsageError, "percent-encoded"),
        (f"{url}?lease=3", UsageError, "lease_seconds"),
        (f"{url}?lease_seconds=nan", UsageError, "from 1 to 3600"),
    ):
        with pytest.raises(kind, match=message) as raised:
            await Agent(ScriptedModel(), store=where).run("Go.")
        assert postgres.password not in str(raised.value)


def test_every_command_uses_the_store_that_the_variable_names(cli, provider, work, postgres, url, monkeypatch):
    monkeypatch.setenv("TURNWHEEL_STORE", url)
    monkeypatch.setenv("TURNWHEEL_TOKENS", "alice=short")  # as on a worker that shares a server's environment
    (work / "leak").write_text(url)
    provider.script(shell("echo new > made; env; cat leak"), "Done.")
    cli.run("Go.")
    assert "PATH=" in provider.requests[-1].results[0]
    assert not any(name in provider.requests[-1].results[0] for name in ("TURNWHEEL_STORE", "TURNWHEEL_TOKENS"))
    assert postgres.password not in provider.requests[-1].text + cli("export", "s", "--format", "jsonl").stdout
    cli("rewind", "s", "--to-turn", 1)
    assert not (work / "made").exists()
    cli("delete", "s")
    assert (postgres.sql("TABLE turnwheel.entries", url), list(cli.home.glob("sessions.db*"))) == ([], [])
