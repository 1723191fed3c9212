"""`sessions`, `show`, the Markdown export, `delete` and `prune`."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from commands import held
from helpers import every_wire, shell
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from turnwheel import Agent, Context, Output, Price, SessionBusyError, Usage
from turnwheel.agent.housekeeping import prune
from turnwheel.extensions.telemetry.capture import captured_body
from turnwheel.reports.exports import exported
from turnwheel.reports.importing import import_session
from turnwheel.reports.markdown import export_markdown
from turnwheel.reports.recording import load
from turnwheel.reports.requests import numbered_attempts
from turnwheel.reports.text import lines_of
from turnwheel.reports.timeline import timeline_of
from turnwheel.stores import open_store
from turnwheel.testing import Error, Reply, ScriptedModel, call

FAILING = "exit 3"


def team(store, *steps, **options):
    scout = Agent(ScriptedModel("Nine herons.", price=Price(1, 1)))
    model = ScriptedModel(call("delegate", task="Count.", member="scout"), "Waiting.", *steps, price=Price(3, 15, 0.3))
    return Agent(model, members={"scout": scout}, store=store, **options)


async def test_a_timeline_has_steps_calls_refusals_retries_figures_and_children(cli, inline, work):
    calls = [call("write_file", path="a.txt", content="one\n"), shell("rm -r ."), shell(FAILING)]
    steps = Error(529, "Busy"), Reply("", calls, usage=Usage(1000, 10, 800)), "Nine\x1b[2J.\nstep 9"
    rules = {"mode": "full", "deny": ["exec_command(rm:*)"]}
    await team(cli.home / "sessions.db", *steps, workspace=work, permissions=rules).run("Count birds.", session_id="s")
    text = inline("show", "s").stdout
    for line in (
        "\n      child scout · ",
        "\n          │ Nine herons.\n",
        "\n    Retry after 0 ms: The provider answered 529: Busy",
        "\n    request 4 · 1,000 in · 80% cached · 10 out · $0.0010 · ",
        "\n    ✗ exec_command rm -r .  refused\n",
        f"exec_command {FAILING}  exit 3 · ",
        "\n    │ Nine.\n    │ step 9\n",
        "\n  completed · 4 steps · ",
    ):
        assert line in text
    assert "│ +one" in inline("show", "s", "--full").stdout

    timeline = json.loads(inline("show", "s", "--json").stdout)
    (turn,) = timeline["items"]
    first, _, third, _ = (item for item in turn["items"] if item["type"] == "step")
    assert [each["status"] for each in third["calls"]] == ["ok", "refused", "ok"]
    assert first["calls"][0]["children"][0]["timeline"]["items"][0]["result"]["text"] == "Nine herons."
    assert (timeline["cost_usd"], timeline["usage"]) == (turn["result"]["cost_usd"], turn["result"]["usage"])

    assert [each["id"] for each in json.loads(inline("sessions", "--json").stdout)] == ["s"]
    assert "[child of s]" in inline("sessions", "--children").stdout
    assert "answered: Nine herons.\n" in inline("sessions", "HERONS", "a.txt").stdout
    assert inline("sessions", "herons", "egrets", "--json").stdout == "[]\n"


async def test_an_export_takes_children_and_their_children_along():
    def tally() -> str:
        return "heron\n" * 50_000

    (counting := ScriptedModel(call("tally"), "Many.")).allow_rewrite()  # the long output adds a tool
    asking = ScriptedModel(call("delegate", task="Tally.", member="clerk"), "Waiting.", "Many herons.")
    scout = Agent(asking, members={"clerk": Agent(counting, tools=[tally])})
    leading = ScriptedModel(call("delegate", task="Count.", member="scout"), "Waiting.", "Done.")
    agent = Agent(leading, members={"scout": scout}, team={"depth": 2})
    await agent.run("Go.", session_id="s")
    data, store = await exported(agent.store, "s", "jsonl"), open_store(None)

    async def imported(data):
        report = await import_session(store, data, "file")
        return report.problems, [each.info.id for each in (await load(store, report.session_id)).family()]

    (problems, first), (_, second) = await imported(data), await imported(data)
    assert (problems, len(first), len({*first, *second})) == ([], 3, 6)
    assert await exported(store, "s", "jsonl") == data
    assert data.count(b'{"type":"blob"') == 1
    assert b'{"type":"blob"' in await exported(store, second[2], "jsonl")

    problems, family = await imported(data.replace(b'{"type":"child_started"', b"", 1))
    assert (len(family), problems[-1]) == (1, f"no session started the child {first[2]}, which was dropped")


@pytest.mark.parametrize("last", ["tool_started", "model_started"])
async def test_the_time_that_a_crashed_turn_lay_there_is_not_counted(last):
    def act() -> None:
        pass

    await (agent := Agent(ScriptedModel(call("act"), "Done."), tools=[act])).run("Go.", session_id="s")
    lines = [json.loads(line) for line in (await exported(agent.store, "s", "jsonl")).splitlines()]
    crashed = lines[1 : 1 + [line["type"] for line in lines].index(last)]
    data = "\n".join(json.dumps(line | {"at": line["seq"]}) for line in crashed).encode()
    await import_session(store := open_store(None), data, "file")  # which closes the turn, decades later
    assert timeline_of(await load(store, "s")).turns[0].seconds == len(crashed) - 1


async def test_summaries_are_whole_and_turns_are_numbered_as_rewind_counts():
    summary = "\n".join(f"Fact {n}." for n in range(40))
    model = ScriptedModel(then="word " * 2000)
    model.allow_rewrite(9)
    async with Agent(model, context=Context(summarizer=lambda items: summary)) as agent:
        session = await agent.session("s")
        for prompt in ("One.", "Two.", "Three."):
            await (await session.send(prompt))
        assert await session.compact()
        await agent.rewind(session, 2)
        await (await session.send("Four."))
        timeline = timeline_of(await load(agent.store, "s"))
    assert [(turn.number, turn.rewound) for turn in timeline.turns] == [(1, False), (2, True), (3, True), (2, False)]
    assert "│ Fact 39." in [line.text for line in lines_of(timeline, full=False)]


_PIECES = ["`", "``", "```", "```py", "~~~", "\n", "\r", "    ", "> ", "- ", "|", "-|-", "\\", "x", " ", "# ", "*"]
_HOSTILE = ["<b>", "<!--", "[a](http://e)", "![i](http://e)", "<http://e>", "[a]: http://e", "[a]"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(_PIECES + _HOSTILE), max_size=14).map("".join))
async def test_markdown_keeps_whatever_was_said_as_text(text):
    def echo(words: str) -> Output:
        return Output(words, details={"fact": words})

    async with Agent(ScriptedModel([text, call("echo", words=text), call(text)], f"{text}."), tools=[echo]) as agent:
        await agent.run(f"{text}?", session_id="s")
        tokens = MarkdownIt("commonmark").enable("table").parse(await export_markdown(agent.store, "s"))
    kinds = {each.type for token in tokens for each in (token, *(token.children or ()))}
    assert not kinds & {"html_block", "html_inline", "link_open", "image"}
    headings = [
        tokens[at + 1].content for at, each in enumerate(tokens) if each.type == "heading_open" and not each.level
    ]
    assert headings[2:] == ["User", "Step 1", "Step 2"]


@pytest.mark.parametrize("kind", ["markdown", "atif"])
@pytest.mark.parametrize("at", [b"1e18", b"-1e18"])
async def test_a_session_with_impossible_times_is_exported(kind, at):
    async with Agent(ScriptedModel("Nine herons.")) as agent:
        await agent.run("Count birds.", session_id="s")
        damaged = re.sub(rb'(?<="at":)[\d.]+', at, await exported(agent.store, "s", "jsonl"))
        imported = await import_session(agent.store, damaged, "damaged")
        assert b"Nine herons." in await exported(agent.store, imported.session_id, kind)


@every_wire
async def test_captured_bodies_are_exact_and_take_little_room(provider, wire):
    def read(n: int) -> str:
        return os.urandom(1000).hex() + "é"

    requests = provider.script(*(call("read", n=n) for n in range(30)), "Done.")
    agent = Agent(provider.model(wire), tools=[read], telemetry={"capture": True}, limits={"tokens": 300_000})
    async with agent:
        await agent.run("Go.", session_id="s")
        fork = await (await agent.session("s")).fork()
        entries = await agent.store.read(fork.id)
        bodies = [await captured_body(agent.store, fork.id, entries, each.seq) for each in numbered_attempts(entries)]
        blobs = [await agent.store.get_blob("s", each.blob) for each in entries if each.type == "request_captured"]
    assert [json.loads(body) for body in bodies] == [each.body for each in requests]
    assert sum(map(len, blobs)) < 2 * len(bodies[-1])


def test_show_prints_a_request_exactly_if_captured_and_else_rebuilds_it(cli, inline, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789abcdef")
    requests = provider.script("One.", "Two.")
    cli.run("First.")
    cli.run("Second.", "--set", "telemetry.capture=true", "--set", f'model.extra_body.note="{key}"')
    rebuilt = inline("show", "s", "--request", 1)
    assert "hashes match" in rebuilt.stderr
    assert json.loads(rebuilt.stdout)["instructions"] == requests[0].body["messages"][0]["content"]
    assert json.loads(inline("show", "s", "--request", 2).stdout) == requests[1].body | {"note": "[redacted-key]"}
    assert "made 2 requests" in inline("show", "s", "--request", 3, status=2).stderr


async def test_hashes_tell_which_part_of_a_request_changed():
    model = ScriptedModel(then="Done.")
    model.allow_rewrite()
    store = Agent(model).store
    for session, instructions, prompt in ("aAx", "aAy", "aBz", "bAx"):
        await Agent(model, instructions=instructions, store=store).run(prompt, session_id=session)
    one, two, three = (each.hashes for each in numbered_attempts(await store.read("a")))
    assert one.instructions == two.instructions != three.instructions
    assert (len({one.messages, two.messages, three.messages}), three.count, one.tools) == (3, 5, three.tools)
    assert numbered_attempts(await store.read("b"))[0].hashes == one


def room(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


async def test_delete_takes_children_blobs_and_snapshots_but_leaves_what_others_need(cli, inline, work):
    def noise() -> str:
        (work / "big.bin").write_bytes(os.urandom(2**20))
        return os.urandom(2**20).hex()

    def agent(*steps):
        return Agent(ScriptedModel(*steps, "Done."), workspace=work, permissions="full", store=store)

    store = cli.home / "sessions.db"
    await team(store, call("noise"), "Done.", tools=[noise], workspace=work).run("Go.", session_id="big")
    (work / "big.bin").unlink()
    (work / "a.txt").write_text("mine")
    async with agent(call("write_file", path="b.txt", content="x"), shell("rm a.txt")) as other:
        await other.run("Go.", session_id="other")
        for path in cli.home.rglob("*"):
            os.utime(path, (time.time() - 60,) * 2)
        assert room(cli.home) > 3 * 2**20
        inline("delete", "big", "absent", status=2)
        inline("delete", "big")
        assert (room(cli.home) < 2**19, [info.id for info in await other.store.sessions()]) == (True, ["other"])
        await other.rewind(await other.session("other"), 1)
    assert (work / "a.txt").read_text() == "mine"


async def test_prune_leaves_what_is_recent_running_or_unfinished(cli, inline, provider):
    store = cli.home / "sessions.db"
    await team(store, "Done.").run("Go.", session_id="done")
    asking = Agent(ScriptedModel(call("ask_user", question="Which?")), builtin_tools=["ask_user"], store=store)
    await asking.run("Go.", session_id="waiting")
    provider.script(Reply("", [held()], usage=Usage(1000, 0)))
    cli.start("Go.", "--set", "model.price={input=10, output=10}", session="running")
    cli.until_held()
    assert json.loads(inline("sessions", "--json").stdout)[0]["cost_usd"] == 0.01

    async def left():
        return sorted(info.parent or info.id for info in await asking.store.sessions())

    async with asking:
        assert await prune(asking.store, 3600, unfinished=True, dry_run=False) == []
        assert "\ndone " in inline("prune", "--older-than", "0", "--dry-run").stdout
        assert await left() == ["done", "done", "running", "waiting"]
        assert "Deleted 1 session and 1 child." in inline("prune", "--older-than", "0s").stderr
        assert await left() == ["running", "waiting"]
        await prune(asking.store, 0, unfinished=True, dry_run=False)
        with pytest.raises(SessionBusyError):
            await asking.delete("running")
        assert await left() == ["running"]
    assert "such as 30d" in inline("prune", "--older-than", "30", status=2).stderr
