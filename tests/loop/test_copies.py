"""Fork, export and import."""

import json

import pytest
from helpers import PNG, collect
from msgspec.structs import replace

from turnwheel import Agent, Image, Limits, UsageError, tool
from turnwheel.reports.importing import import_session
from turnwheel.reports.jsonl import export_session
from turnwheel.stores import open_store
from turnwheel.testing import Reply, ScriptedModel, call


async def test_a_fork_records_its_parent_and_leaves_it_untouched(provider):
    requests = provider.script(then="Noted.")
    async with Agent(provider.model()) as agent:
        parent = await agent.session("parent")
        early = await (await parent.send(["Shared.", Image.from_bytes(PNG)]))
        await (await parent.send("Parent only."))
        before = await collect(parent.events())
        fork = await parent.fork("idea", at=early.seq)
        await (await fork.send("Fork only."))
        assert await collect(parent.events()) == before
        info = await fork.info()
        with pytest.raises(UsageError, match="Cannot fork at 999"):
            await parent.fork(at=999)
    assert (info.parent, info.branch, info.turns, info.title) == ("parent", "idea", 2, "Shared.")
    assert [item.text or item.kind for item in requests[-1].items] == ["Shared.", "image", "Noted.", "Fork only."]


async def test_a_fork_cannot_finish_its_parents_turn(provider):
    paid = []
    provider.script(call("pay"), "Done.")
    async with Agent(
        provider.model(), tools=[tool(lambda: paid.append(1), name="pay", requires_approval=True)]
    ) as agent:
        parent = await agent.session()
        (question,) = (await (await parent.send("Pay."))).questions
        await parent.answer(question.id, allow=True)
        assert (await (await (await parent.fork()).resume())).cause == "forked"
        await (await parent.resume())
    assert paid == [1]


def make_agent(model, store):
    act = tool(lambda: "long " * 100 + "\u2028\x85 end", name="act")
    return Agent(model, tools=[act], store=store, limits=Limits(tool_output_chars=100))


@pytest.fixture
async def exported(provider):
    provider.allow_rewrite(float("inf"))
    provider.script(Reply("Acting.", [call("act"), call("act")], thinking="Hm."), then="Done: naïve \u2028 text.")
    agent = make_agent(provider.model("anthropic"), store := open_store(None))
    await agent.run(["First.", Image.from_bytes(PNG)], session_id="s")
    await agent.run("Second.", session_id="s")
    return await collect(export_session(store, "s"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n\r\n",
        lambda data: data.decode().encode("utf-16"),
        lambda data: "\n".join(
            json.dumps(json.loads(line), ensure_ascii=False) for line in data.split(b"\n")[:-1]
        ).encode(),
    ],
)
async def test_export_and_import_round_trip(exported, saved, tmp_path):
    store = open_store(tmp_path / "s.db")
    report = await import_session(store, saved(b"".join(exported)), "file")
    assert (report.session_id, report.problems) == ("s", [])
    assert await collect(export_session(store, "s")) == exported
    again = await import_session(store, b"".join(exported), "file")
    assert [replace(entry, session_id="s") for entry in await store.read(again.session_id)] == await store.read("s")
    await store.close()


async def test_import_reports_and_skips_any_damaged_line_and_mends_the_pairs(provider, exported):
    for number, line in enumerate(exported):
        damaged = [*exported[:number], line[: len(line) // 2] + b"\n", *exported[number + 1 :]]
        report = await import_session(store := open_store(None), b"".join(damaged), "file")
        assert f"line {number + 1} is damaged" in report.problems[0]
        if b'"tool_finished"' in line:
            assert "now reads as unknown" in report.problems[1]
        result = await make_agent(provider.model("openai"), store).run("Third.", session_id=report.session_id)
        assert result.outcome == "completed"


async def test_a_whole_record_is_saved_from_a_line_with_a_torn_one(exported):
    torn = [*exported[:3], b"\0" * 64, exported[3], exported[4][:20], *exported[4:]]
    report = await import_session(store := open_store(None), b"".join(torn), "file")
    assert len(report.problems) == 2
    assert await collect(export_session(store, "s")) == exported


async def test_an_import_brings_no_approval_and_no_choice_of_model():
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", requires_approval=True)
    async with Agent(ScriptedModel(call("pay")), tools=[pay], alternates={"dear": ScriptedModel()}) as agent:
        session = await agent.session("s")
        (question,) = (await (await session.send("Pay."))).questions
        await session.answer(question.id, allow=True)
        await session.switch_model("dear")
        report = await import_session(agent.store, b"".join(await collect(export_session(agent.store, "s"))), "file")
        imported = await agent.session(report.session_id)
        assert ((await (await imported.resume())).outcome, paid, imported.model_name) == ("cancelled", [], "default")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no session"),
        (b'{"a": 1}', "holds no session"),
        (b'{"type":"session","format":9,"id":"s"}', "newer"),
    ],
)
async def test_what_is_no_export_is_refused(data, message):
    with pytest.raises(UsageError, match=message):
        await import_session(open_store(None), data, "file")
