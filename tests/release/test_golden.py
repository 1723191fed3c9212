"""What a release stored opens, whole, in every later one. The files in golden/ are never made again.

Each release that changes the format adds a folder: python tests/release/test_golden.py NUMBER
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from turnwheel import Agent, Amend, Deny, Extension, Image, Price, Usage, tool
from turnwheel.core.events import FORMAT_VERSION, Entry
from turnwheel.testing import Error, Provider, Reply, ScriptedModel, call

GOLDEN = Path(__file__).with_name("golden")
every_release = pytest.mark.parametrize("release", sorted(GOLDEN.glob("*")), ids=lambda folder: folder.name)
STORE = "sessions.db"


def look_up(word: str) -> str:
    return f"{word} is a bird. " * (300 if word == "héron" else 1)


@tool(requires_approval=True)
def pay(amount: int) -> str:
    return f"Paid {amount}."


class Clerk(Extension):
    async def propose_history(self, turn):
        return [("user", "We spoke of birds.")] * (turn.session_id == "rich")

    async def on_input(self, turn, message):
        return Deny("It is rude.") if message.text == "Shoo." else None

    async def after_call(self, turn, call, result):
        return Amend("Checked.") if call.name == "look_up" else None


def agent(model, store, **options):
    return Agent(
        model,
        tools=[look_up, pay],
        builtin_tools=["delegate", "remember", "todo"],
        extensions=[Clerk()],
        code="tool",
        limits={"tool_output_chars": 2000},
        context={"summarizer": "digest"},
        store=store,
        **options,
    )


def command(home, *arguments):
    environment = os.environ | {"TURNWHEEL_HOME": str(home)}
    return subprocess.check_output(
        [sys.executable, "-m", "turnwheel", *map(str, arguments)], env=environment, text=True
    )


def holds(whole, part):
    """Whether all of `part` is in `whole`, which a later release may have added fields to."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.fixture
def home(release, tmp_path):
    (folder := tmp_path / "golden").mkdir()
    shutil.copy(release / STORE, folder)
    return folder


async def next_request(store, session_id):
    model = ScriptedModel(call("run_code", code="kept"), "Done.")
    assert (await agent(model, store).run("What was kept?", session_id=session_id)).outcome == "completed"
    return model.requests[-1]


@every_release
def test_the_store_holds_all_that_it_did(release, home):
    for export in release.glob("*.jsonl"):
        assert holds(records(command(home, "export", export.stem))[1:], records(export.read_text())[1:]), export.name


@every_release
@pytest.mark.parametrize("imported", [False, True], ids=["stored", "imported"])
async def test_a_session_goes_on_with_its_history_and_variables(release, home, imported):
    if imported:
        (home / STORE).unlink()
    session_id = command(home, "import", release / "rich.jsonl").split()[-1] if imported else "rich"
    request, history = await next_request(home / STORE, session_id), json.loads((release / "history.json").read_text())
    assert request.texts("user", "assistant", "call", "result")[: len(history)] == history
    assert "[6, 'egret is a bird. ']" in request.results[-1]


@every_release
async def test_a_parked_turn_finishes_and_its_queue_follows(home):
    async with agent(ScriptedModel("Settled.", "Thanked."), home / STORE) as opened:
        session = await opened.session("parked", create=False)
        await session.answer(session.questions[0].id, allow=True)
        await (await session.resume())
        events = [event async for event in session.events()]
        assert [note.text for note in await opened.memory().notes()] == ["Herons wade."]
    assert [event.output for event in events if event.type == "tool_finished"][-1] == "Paid 5."
    assert [event.text for event in events if event.type == "result"][-2:] == ["Settled.", "Thanked."]


def test_the_latest_has_this_format_and_every_kind_of_entry():
    stored = {each["type"] for file in GOLDEN.glob("*/*.jsonl") for each in records(file.read_text())}
    assert {kind.type for kind in typing.get_args(Entry)} - stored == set()
    assert (GOLDEN / str(FORMAT_VERSION)).is_dir()


async def make(folder):
    from helpers import PNG

    async def turn(session, prompt, *steps, **options):
        provider.script(*steps)
        return await (await session.send(prompt, **options))

    def family(request):
        if "delegate" not in request.tools:
            return "A crane." if request.results else call("look_up", word="crane")
        return "Waiting."

    with Provider() as provider:
        provider.allow_rewrite(float("inf"))
        model = provider.model("anthropic", price=Price(3, 15, 0.3), retry={"initial_delay": 0})
        async with agent(model, folder / STORE, alternates={"other": model}, telemetry={"capture": True}) as made:
            rich = await made.session("rich")
            thought = Reply("", [call("look_up", word="héron")], "Hmm.", Usage(9000, 9, cache_read_tokens=8000))
            await turn(rich, ["What is this?", Image.from_bytes(PNG)], Error(529), thought, "A heron.")
            await turn(rich, "Shoo.")
            script = call("run_code", code="kept = [sum(numbers), look_up(word='egret')]\nFINAL(kept)")
            invalid = Error(400, "Invalid `signature` in `thinking` block")
            note = Reply("", [call("remember", note="Herons wade.")], "Worth a note.")
            await turn(rich, "Count.", note, invalid, script, variables={"numbers": [1, 5]})
            await rich.compact()
            lease = await rich.lease(["look_up"], uses=2)
            await turn(rich, "Ask.", call("delegate", task="Look up a crane."), *[family] * 4)
            await rich.revoke(lease)
            await rich.switch_model("other")
            await turn(rich, "Forget this.", call("todo", items=[{"text": "Rest"}]), "Yes.", origin="event")
            await made.rewind(rich, 5)
            await rich.switch_model("default")
            parked = await made.session("parked")
            await turn(parked, "Ask first.", call("pay", amount=2))
            await parked.answer(parked.questions[0].id, allow=False, text="Too little.")
            provider.script(call("pay", amount=5))
            resumed = await parked.resume()
            await parked.send("Thank you.")
            await resumed
            await rich.fork("branch")
            ids = [info.id for info in await made.store.sessions()]
    for session_id in ids:
        (folder / f"{session_id}.jsonl").write_text(command(folder, "export", session_id))
    shutil.copy(folder / STORE, folder / "scratch.db")
    history = (await next_request(folder / "scratch.db", "rich")).texts("user", "assistant", "call", "result")
    (folder / "history.json").write_text(json.dumps(history[: history.index("What was kept?")], indent=1) + "\n")
    for stray in (*folder.glob("scratch.db*"), *folder.glob(f"{STORE}-*")):
        stray.unlink()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    (new := GOLDEN / sys.argv[1]).mkdir(parents=True)
    asyncio.run(make(new))
