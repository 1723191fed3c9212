"""Every store keeps the same contract."""

import asyncio
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
from backends import postgres  # noqa: F401
from helpers import collect, until

from turnwheel import (
    Agent,
    ModelClient,
    SessionBusyError,
    SessionInfo,
    SessionNotFoundError,
    StoreError,
    Text,
    Usage,
    tool,
)
from turnwheel import Reply as ModelReply
from turnwheel.core.events import Notice
from turnwheel.core.inbox import Input
from turnwheel.core.store import Note, Selection, Shelf, Spend, Summary
from turnwheel.reports import search
from turnwheel.stores import database, open_store
from turnwheel.testing import Reply, ScriptedModel, call

ODD = "nul \0, 'quotes\" and %(names)s \\ \U0001f600 " + "".join(map(chr, range(0x4E00, 0x5E00)))
ON_POSTGRES = pytest.param("postgres", marks=[pytest.mark.live, pytest.mark.xdist_group("cluster")])


@pytest.fixture(params=["memory", "sqlite", ON_POSTGRES])
def where(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").emptied()
    return tmp_path / "s.db" if request.param == "sqlite" else None


@pytest.fixture
async def store(where):
    store = open_store(where)
    assert await store.create(SessionInfo.new("s"))
    yield store
    await store.close()


def note(seq):
    return Notice(f"note {seq}", session_id="s", seq=seq, at=1.5)


async def test_only_the_present_owner_appends_and_only_at_the_end(store):
    assert not await store.create(SessionInfo.new("s"))
    old = await store.acquire("s")
    assert await store.acquire("s") is None
    await store.append("s", old, [note(1), note(2)], expected_seq=0)
    await store.release("s", old)
    with pytest.raises(StoreError):
        await store.append("s", old, [note(3)], expected_seq=2)
    new = await store.acquire("s")
    await store.release("s", old)
    for token, seq in ((old, 2), (new, 1), (new, 3)):
        with pytest.raises(StoreError):
            await store.append("s", token, [note(seq + 1)], expected_seq=seq)
    await store.append("s", new, [note(3)], expected_seq=2)
    await store.release("s", new)
    assert await store.read("s", after=1) == [note(2), note(3)]


async def test_mail_is_kept_in_order_once_and_consumed_with_its_entry(store):
    first, second = Input([Text("b")], "next", id="2"), Input([Text("a")], "steer", id="1")
    for mail in (first, second, first):
        await store.post("s", mail)
    assert (await store.inbox("s"), await store.sessions_with_mail()) == ([first, second], {"s"})
    token = await store.acquire("s")
    with pytest.raises(StoreError):
        await store.append("s", token, [note(9)], expected_seq=8, consume=["2"])
    assert len(await store.inbox("s")) == 2
    await store.append("s", token, [note(1)], expected_seq=0, consume=["1", "2"], summary=Summary("running"))
    assert (await store.inbox("s"), await store.sessions_with_mail()) == ([], set())
    assert not (await store.info("s")).interrupted
    await store.release("s", token)
    assert (await store.info("s")).interrupted


async def test_delete_takes_only_what_no_other_session_uses(store):
    await store.create(SessionInfo.new("other"))
    shared, private = await store.put_blob("s", b"shared"), await store.put_blob("s", b"private")
    assert await store.put_blob("other", b"shared") == shared
    assert await store.get_blob("other", private) is None
    token = await store.acquire("s")
    with pytest.raises(SessionBusyError):
        await store.delete("s")
    await store.release("s", token)
    await store.delete("s")
    assert [info.id for info in await store.sessions()] == ["other"]
    assert await store.get_blob("other", shared) == b"shared"
    with pytest.raises(SessionNotFoundError):
        await store.read("s")


async def test_a_token_tells_whether_its_owner_still_has_the_session(store):
    first = await store.acquire("s")
    assert await store.owner_token("s") == first
    await store.release("s", first)
    assert (await store.owner_token("s"), await store.owner_token("gone")) == (None, None)
    second = await store.acquire("s")
    assert await store.owner_token("s") == second != first
    await store.release("s", second)


async def test_a_selection_is_paged_and_counted(store):
    async def ids(which, **page):
        found = [info.id for info in await store.sessions(which, **page)]
        assert page or await store.count(which) == len(found)
        return "".join(found)

    odd = "app/\0" + ODD
    for at, (name, fields) in enumerate(
        {
            "a": {"owner": "app/ann"},
            "b": {"owner": odd},
            "c": {"owner": "app/ann", "parent": "a"},
            "f": {"owner": "app/ann", "parent": "a", "branch": "fork"},
            "o": {"owner": "other/ann"},
        }.items()
    ):
        await store.create(SessionInfo(id=name, created_at=at, updated_at=at, workspace="/w", **fields))
    everyones, anns = Selection(Shelf("app/", "/w", whole_group=True)), Selection(Shelf("app/ann", "/w"))
    assert [await ids(each) for each in (everyones, anns, Selection(Shelf(odd, "/w")))] == ["fba", "fa", "b"]
    assert [await ids(Selection(parent="a")), await ids(Selection(workspace=None))] == ["c", "s"]
    assert [await ids(everyones, offset=1, limit=1), await ids(Selection(Shelf("app/ann", None)))] == ["b", ""]

    for name, summary in (("a", Summary("waiting", answered=True)), ("b", Summary("waiting"))):
        token = await store.acquire(name)
        await store.append(name, token, [Notice("", seq=1, at=10.0 + (name == "a"))], expected_seq=0, summary=summary)
        await store.release(name, token)
    await store.post("o", Input([Text("Hi.")], "next"))
    assert [await ids(Selection(states=("waiting",))), await ids(Selection(due=True))] == ["ab", "ao"]
    await store.delete("f")
    assert [await ids(everyones), await ids(anns), await ids(everyones, limit=1)] == ["ab", "a", "a"]


async def test_a_search_finds_the_same_with_its_index_and_then_reads_only_what_matches(where, monkeypatch):
    async def found(*terms):
        read.clear()
        return "".join([info.id async for info, _ in search.matches(agent.store, Selection(), terms, 2)])

    monkeypatch.setattr(search, "MAX_GRAMS", 100)
    read, load = [], search.load
    monkeypatch.setattr(search, "load", lambda store, name: read.append(name) or load(store, name))
    texts = {"a": "Great Bitterns (db.py)", "b": "STRASSE in \u0130zmir", "c": "An egret.", "d": "An ibis."}
    async with Agent(ScriptedModel(then="Seen."), store=where) as agent:
        for name, text in {**texts, "e": os.urandom(500).hex() + " tern"}.items():
            await agent.run(text, session_id=name)
        wanted = {"tern": "ea", "ITTERN": "a", "b.p": "a", "izmir": "b", "seen": "edcba", "great egret": "", "(": "a"}
        for _ in range(2):
            assert {terms: await found(*terms.split()) for terms in wanted} == wanted
        assert (await found("egret"), read) == ("c", ["e", "c"] if where else [*"edcba"])
        await agent.run("Another egret.", session_id="a")
        assert await found("egret") == "ac"


async def test_a_daily_limit_waits_for_anothers_reservation_but_not_for_the_dead(where):
    def agent(model):
        model.max_output_tokens = 6000
        return Agent(model, store=store, limits={"daily_tokens": 6200})

    store, hold = open_store(where), threading.Event()
    slow, quick = ScriptedModel(Reply("One.", hold=hold), Reply("Lost.", hold=threading.Event())), ScriptedModel("Two.")
    async with agent(slow) as first, agent(quick) as second:
        turn = await (await first.session("a")).send("Go.")
        await until(lambda: slow.requests)
        asked, owner_token = asyncio.Event(), store.owner_token
        store.owner_token = lambda session_id: asked.set() or owner_token(session_id)
        waiter = await (await second.session("b")).send("Go.")
        await asked.wait()
        hold.set()
        assert [(await each).text for each in (turn, waiter)] == ["One.", "Two."]

        await (doomed := await first.session("c")).send("Go.")
        await until(lambda: len(slow.requests) == 2)
        await doomed.between_turns(lambda control: control.log.release())  # as its death would
        assert (await second.run("Go.")).error.code == "daily_tokens"


def test_an_agent_with_a_daily_limit_serves_one_event_loop_after_another():
    class Slow(ModelClient):
        name, max_output_tokens = "slow", 6000

        async def complete(self, request, channel):
            await asyncio.sleep(0)  # so that the other run finds the day reserved, and waits
            return ModelReply([Text("Done.")], usage=Usage(1, 1))

    async def two_at_once():
        return [each.text for each in await asyncio.gather(agent.run("Go."), agent.run("Go."))]

    agent = Agent(Slow(), limits={"daily_tokens": 6200})
    assert [asyncio.run(two_at_once()) for _ in range(2)] == [["Done.", "Done."]] * 2


def test_a_forked_process_uses_connections_of_its_own_and_no_inherited_session(where):
    program = """if True:
        import os, sys
        from turnwheel import Agent, UsageError, wait
        from turnwheel.testing import ScriptedModel

        def in_child(work):
            if not (child := os.fork()):
                try:
                    print(work(), flush=True)
                except UsageError as error:
                    print(str(error)[:23], flush=True)
                os._exit(0)
            os.waitpid(child, 0)

        agent = Agent(ScriptedModel(then="Ran."), store=sys.argv[1] or None)
        wait(agent.sessions())
        in_child(lambda: agent.run_sync("Go.").text)
        with agent:
            session = wait(agent.session())
            in_child(lambda: wait(session.info()))
            in_child(lambda: agent.replace(store=sys.argv[1] or None).run_sync("Go.").text)
            print(agent.run_sync("Go.").text, len(wait(agent.sessions())))
    """
    done = subprocess.run(
        [sys.executable, "-c", program, where or ""], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout.splitlines() == ["Ran.", "This process was forked", "Ran.", f"Ran. {4 if where else 2}"]


async def test_the_ledger_is_exact_and_refuses_what_would_pass_a_limit(store):
    limit = {"max_usd": Decimal("0.3"), "max_tokens": 100}
    assert [await store.charge("d", Spend(1, Decimal("0.1")), **limit) for _ in range(4)] == [True] * 3 + [False]
    assert not await store.charge("d", Spend(98), **limit)
    assert (await store.spent("d"), await store.spent("e")) == (Spend(3, Decimal("0.3")), Spend())


async def test_an_append_adds_its_spend_or_neither_is_stored(store):
    token = await store.acquire("s")
    await store.append("s", token, [note(1)], expected_seq=0, spend=("d", Spend(10, Decimal("0.3"))))
    with pytest.raises(StoreError):
        await store.append("s", token, [note(1)], expected_seq=0, spend=("d", Spend(100)))
    await store.append("s", token, [note(2)], expected_seq=1, spend=("d", Spend(-4, Decimal("-0.1"))))
    await store.release("s", token)
    assert await store.spent("d") == Spend(6, Decimal("0.2"))


async def test_of_many_at_once_one_owns_and_none_passes_the_limit(store):
    tokens = await asyncio.gather(*(store.acquire("s") for _ in range(12)))
    (token,) = set(tokens) - {None}
    assert tokens.count(token) == 1
    await store.release("s", token)
    charged = await asyncio.gather(*(store.charge("d", Spend(10), max_tokens=75) for _ in range(20)))
    assert (sum(charged), await store.spent("d")) == (7, Spend(70))
    assert await store.charge("d", Spend(-70))
    assert not await store.charge("e", Spend(76), max_tokens=75)
    assert (await store.spent("d"), await store.spent("e")) == (Spend(), Spend())


@pytest.mark.parametrize("ticks", [0, 1, 2, 5])
async def test_a_write_that_is_cancelled_either_returns_or_has_stored_nothing(store, ticks):
    token, returned = await store.acquire("s"), []

    async def write():
        await store.append("s", token, [note(1)], expected_seq=0)
        returned.append(note(1))
        await asyncio.Event().wait()

    writing = asyncio.create_task(write())
    for _ in range(ticks):
        await asyncio.sleep(0)
    writing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await writing
    await store.release("s", token)
    assert await store.read("s") == returned


async def test_a_listing_has_each_sessions_summary_and_the_latest_first(store):
    made = SessionInfo.new("copy", owner="ada", workspace="/w", parent="s", branch="b", title="Copied", turns=2)
    await store.create(made, [note(1), note(4)])
    assert await store.sessions() == [made, await store.info("s")]
    assert [(entry.session_id, entry.seq) for entry in await store.read("copy")] == [("copy", 1), ("copy", 4)]
    token, later = await store.acquire("s"), Notice("", seq=1, at=made.updated_at + 1)
    await store.append("s", token, [later], expected_seq=0, summary=Summary("waiting", ODD, 1, Decimal("0.25")))
    await store.release("s", token)
    info = (await store.sessions())[0]
    assert (info.id, info.state, info.title, info.cost_usd) == ("s", "waiting", ODD, Decimal("0.25"))
    assert (info.updated_at, await store.read("s", after=10**30)) == (later.at, [])


@pytest.mark.parametrize("name", ["missing", "nul\0", "\ud800"])
async def test_a_session_that_does_not_exist_is_not_found(store, name):
    assert await store.info(name) is None
    for call_store in (store.read, store.inbox, store.acquire, store.settings, store.delete):
        with pytest.raises(SessionNotFoundError):
            await call_store(name)
    for call_store, argument in (
        (store.post, Input([Text("")], "next")),
        (store.put_blob, b""),
        (store.save_settings, {}),
    ):
        with pytest.raises(SessionNotFoundError):
            await call_store(name, argument)


async def test_any_text_comes_back_as_it_went_in(store):
    await store.post("s", mail := Input([Text(ODD)], "next", id=ODD))
    assert (await store.inbox("s"), await store.settings("s")) == ([mail], None)
    token = await store.acquire("s")
    await store.append("s", token, [entry := Notice(ODD, session_id="s", seq=1)], expected_seq=0, consume=[ODD])
    await store.release("s", token)
    await store.save_settings("s", {ODD: [ODD]})
    for key, value in ((ODD, 1), ("gone", 2), (ODD, {"a": ODD}), ("gone", None), ("no", False)):
        await store.put_value(ODD, key, value)
    await store.close()
    assert (await store.read("s"), await store.inbox("s"), await store.settings("s")) == ([entry], [], {ODD: [ODD]})
    assert (await store.values(ODD), await store.values("other")) == ({ODD: {"a": ODD}, "no": False}, {})


async def test_notes_are_kept_by_scope_in_order_and_replaced_by_id(store):
    for each in (Note("a", "Old."), Note("b", ODD), Note("a", "New.")):
        await store.add_note("mine", each)
    await store.add_note("theirs", Note("a", "New too."))
    assert await store.notes("mine", None, 10) == [Note("b", ODD), Note("a", "New.")]
    assert (await store.notes("mine", None, 1), await store.notes("mine", "old", 10)) == ([Note("b", ODD)], [])
    assert [await store.remove_note("mine", "a") for _ in range(2)] == [True, False]
    assert (await store.notes("mine", "new", 10), await store.notes("theirs", "new", 10)) == ([], [("a", "New too.")])


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("How do we deploy to staging?", ["staging", "friday"]),
        ("cafe", ["coffee"]),
        ("CAFÉ", ["coffee"]),
        ("where is config.toml", ["path"]),
        ("Москва", ["city"]),
        ("what is the", []),
        ("", []),
        ("\" OR * NEAR( & | ! :* <-> ' \0 fridays", ["friday"]),
    ],
)
async def test_notes_are_found_by_their_words_best_first(store, query, found):
    texts = {
        "friday": "Nothing is deployed on a Friday.",
        "staging": "Deploying to staging needs the VPN.",
        "coffee": "The café closes at five.",
        "path": "Settings are in app/config.toml.",
        "city": "Офис: москва",
    }
    for pair in texts.items():
        await store.add_note("mine", Note(*pair))
    assert [each.id for each in await store.notes("mine", query, 10)] == found
    assert [each.id for each in await store.notes("mine", query, 1)] == found[:1]


async def test_tidying_leaves_a_store_of_format_1_as_it_is(tmp_path):
    golden = Path(__file__).parents[1] / "release/golden/1/sessions.db"
    store = open_store(shutil.copy(golden, tmp_path))
    await store.tidy()
    await store.close()
    assert store.path.read_bytes() == golden.read_bytes()


async def test_delete_frees_the_space_while_the_file_is_open_elsewhere(tmp_path):
    store, other = open_store(tmp_path / "s.db"), open_store(tmp_path / "s.db")
    await store.create(SessionInfo.new("s"), [Notice("A private matter.", seq=1)])
    await other.put_blob("s", os.urandom(2_000_000))
    await store.delete("s")
    await store.tidy()
    left = b"".join(path.read_bytes() for path in tmp_path.glob("s.db*"))
    await asyncio.gather(store.close(), other.close())
    assert len(left) < 200_000
    assert b"A private matter." not in left


async def test_the_files_are_private_and_intent_is_synced_before_a_tool_runs(tmp_path, monkeypatch):
    order, sync = [], getattr(os, "fdatasync", os.fsync)
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: order.append(sync(descriptor) or "sync"), raising=False)
    act = tool(lambda: order.append("effect"), name="act")
    async with Agent(ScriptedModel(call("act"), "Done."), tools=[act], store=tmp_path / "new" / "s.db") as agent:
        await agent.run("Go.")
        assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").iterdir()} == {0o600}
    assert order == ["sync", "effect"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("PRAGMA user_version = 99", "newer Turnwheel"),
        ("PRAGMA application_id = 7", "another program's"),
        (None, "not a database"),
    ],
)
async def test_a_store_that_cannot_be_used_says_why_and_is_left_alone(tmp_path, damage, message):
    await Agent(ScriptedModel("Hi."), store=(path := tmp_path / "s.db")).run("Go.")
    if damage:
        with closing(sqlite3.connect(path)) as db:
            db.execute(damage)
    else:
        path.write_text("Not SQLite at all. " * 20)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message):
        await Agent(ScriptedModel(), store=path).run("Go.")
    assert path.read_bytes() == before


async def test_a_store_that_fails_during_a_turn_gives_a_result_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    async with Agent(ScriptedModel(), store=(path := tmp_path / "s.db")) as agent:
        await agent.session("s")
    with closing(sqlite3.connect(path, isolation_level=None)) as other:

        def lock(seen):
            other.execute("BEGIN IMMEDIATE")
            return "Lost."

        async with Agent(ScriptedModel(lock, "Found."), store=path) as agent:
            session = await agent.session("s")
            result = await (await session.send("Go."))
            assert (result.outcome, result.error.code) == ("failed", "store_error")
            other.execute("ROLLBACK")
            assert (await (await session.resume())).text == "Found."


async def test_no_damaged_entry_makes_a_session_unusable(provider, tmp_path):
    def agent(path):
        return Agent(provider.model("anthropic"), tools=[tool(lambda: "ok", name="act")], store=path)

    provider.script(Reply("Acting.", [call("act"), call("act")]), then="Done.")
    for prompt in ("First.", "Second."):
        last = await agent(tmp_path / "s.db").run(prompt, session_id="s")
    provider.allow_rewrite(float("inf"))
    for seq in range(1, last.seq + 1):
        (path := tmp_path / f"{seq}.db").write_bytes((tmp_path / "s.db").read_bytes())
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE entries SET body = x'00ff' WHERE place & 65535 = ?", (seq,))
        async with agent(path) as damaged:
            session = await damaged.session("s")
            assert (await (await session.send("Third."))).text == "Done."
            assert (await collect(session.events()))[seq - 1].code == "damaged_entry"
