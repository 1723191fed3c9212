import pytest
from helpers import collect, of_type

from turnwheel import Agent, UsageError
from turnwheel.testing import call

DEPLOY = "Deployments go through the staging cluster in Zürich."
TABS = "Makefiles here are indented with tabs."
KEEP_BOTH = [call("remember", note=DEPLOY), call("remember", note=TABS)]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "sessions.db"


async def test_notes_are_recalled_best_first(run, store):
    await run([*KEEP_BOTH, call("remember", note="The cluster has nine nodes."), KEEP_BOTH[0]], store=store)
    queries = ("staging clusters", 'penguins" OR NEAR(*', "")
    found, *nothing = await run([call("recall", query=query) for query in queries], store=store)
    assert found.output == f"- {DEPLOY}\n- The cluster has nine nodes."
    assert found.fence
    assert [each.output for each in nothing] == ["No note matches."] * 2


async def test_only_related_notes_open_a_session(run, opening, store):
    await run(KEEP_BOTH, store=store)
    request, events = await opening("How do we do a deployment?", store=store)
    assert f"source=memory>\n{DEPLOY}" in request.text
    assert TABS not in request.text
    assert of_type(events, "seeded")[0].outcome == "accepted"
    assert not of_type((await opening("Tell me about the penguins.", store=store))[1], "seeded")


async def test_the_best_note_survives_a_small_window(provider, work):
    agent = Agent(provider.model(context_window=11_000), workspace=work, context={"summarizer": "digest"})
    requests = provider.script("Done.")
    async with agent:
        for text in ("otter " + "x" * 990, "otter " + "y" * 990, "otter badger " + "z" * 980):
            await agent.memory().add(text)
        await agent.run("Is an otter a badger?")
    assert "z" * 980 in requests[0].text


async def test_memory_is_kept_apart_by_owner_and_project(provider, make_agent, store, work, tmp_path):
    (work / ".git").mkdir()
    for folder in (inside := work / "app", elsewhere := tmp_path / "other"):
        folder.mkdir()
    provider.script(KEEP_BOTH, "Done.")
    await make_agent(store=store).run("Note it.", owner="ada")
    for owner, folder, knows in [
        ("ada", inside, True),
        ("ada", elsewhere, False),
        ("bo", work, False),
        (None, work, False),
    ]:
        requests = provider.script(call("recall", query="staging"), "Done.")
        await make_agent(store=store, workspace=folder).run("Where is staging?", owner=owner)
        assert requests[-1].text.count(DEPLOY) == 2 * knows


async def test_a_note_is_bounded_and_holds_no_key(run, make_agent, store, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", key := "gsk-0123456789abcdef")
    results = await run([call("remember", note=note) for note in (" ", "x" * 1001, f"Use {key}")], store=store)
    assert [each.is_error for each in results] == [True, True, False]
    async with make_agent(store=store) as agent:
        assert [note.text for note in await agent.memory().notes()] == ["Use [redacted-key]"]
        with pytest.raises(UsageError, match="2,000 characters"):
            await agent.memory().set_overlay("x" * 2001)


async def test_the_overlay_needs_approval_and_applies_to_later_sessions_only(provider, make_agent, run, opening, store):
    amend, asked = call("amend_instructions", text="Answer in HAIKU."), []
    (refused,) = await run(amend, store=store, on_question=lambda question: False)
    assert refused.output.startswith("[refused]")
    assert "HAIKU" not in (await opening(store=store))[0].text
    requests = provider.script(call("amend_instructions", text="x" * 2001), amend, then="Done.")
    async with make_agent(store=store, on_question=lambda question: asked.append(question) or True) as agent:
        for prompt in ("Change.", "And again."):
            await collect(agent.stream(prompt, session_id="s"))
        await agent.run("As another.", owner="bo")
    assert [question.arguments for question in asked] == [amend.arguments]
    assert not any("HAIKU" in request.texts("system")[0] for request in requests)
    assert "Answer in HAIKU." in (await opening(store=store))[0].texts("system")[0]


def test_users_list_and_delete_notes(cli, provider):
    provider.script(KEEP_BOTH, "Done.")
    cli.run("Note it.")
    first, second = cli("memory").stdout.splitlines()
    assert first.endswith(DEPLOY)
    assert cli("memory", "--forget", first.split()[0]).stdout.splitlines() == [second]
    assert "no note" in cli("memory", "--forget", "nothing", status=2).stderr
