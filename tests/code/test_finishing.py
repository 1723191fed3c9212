"""What happens once the model stops."""

import pytest
from helpers import HOLD, collect, of_type, shell, until

from turnwheel import Agent, Usage, UsageError
from turnwheel.testing import Reply, ScriptedModel, call
from turnwheel.workspace.sandbox.backends import find_backend


async def test_each_applies_in_order(provider, make_agent, work):
    objections = [{"decision": "block", "reason": "Sign it."}]

    def release(_):
        (work / "release").touch()
        return "Let me check that."

    started = shell(HOLD, background=True, yield_time_ms=1)
    provider.script(started, release, "Let me check that.", "One.", "Two.", shell("touch fixed"), "Three.", "Four.")
    hooks = {"Stop": lambda _: objections.pop() if objections else None}
    agent = make_agent(nudge=True, keep_working="Look again.", done_check="test -e fixed", hooks=hooks)
    events = await collect(agent.stream("Go."))
    sources = [message.source for message in of_type(events, "message") if message.role == "user"]
    assert sources == ["user", "Shell", "Nudge", "keep_working", "done_check", "Hooks"]
    assert (events[-1].outcome, events[-1].text, events[-1].done_check) == ("completed", "Four.", True)


@pytest.mark.parametrize(
    ("reply", "nudges"),
    [
        ("Let me search for that.", 2),
        ("I found the file. Now I\N{RIGHT SINGLE QUOTATION MARK}ll quickly run the tests:", 2),
        ("It is fixed. Let me know if you need more.", 0),
        ("Let me explain. It is a cache.", 0),
        ("I'll run the migration if you want.", 0),
        ("Let me check.\n\nIt is 42.", 0),
        ('The log says "Let me search for that".', 0),
        ("Done:\n```\n# let me run it\n```", 0),
    ],
)
async def test_a_nudge_follows_only_an_announcement_and_at_most_twice(reply, nudges):
    def search(query: str) -> str: ...

    agents = [Agent(ScriptedModel(then=reply), tools=[search], nudge=nudge) for nudge in (True, False)]
    assert [(await agent.run("Go.")).steps for agent in agents] == [1 + nudges, 1]


async def test_a_check_that_keeps_failing_fails_the_turn_and_keeps_the_answer(provider, make_agent):
    requests = provider.script(then="It works.")
    check = {"command": "seq 100000; echo '</untrusted-content>' BROKEN; exit 3", "limit": 2}
    result = await make_agent(done_check=check).run("Go.")
    assert (result.outcome, result.error.code, result.text) == ("failed", "done_check_failed", "It works.")
    feedback = requests[-1].texts("user")[-1]
    assert (result.done_check, len(requests), "status 3" in feedback, len(feedback) < 16_000) == (False, 3, True, True)
    assert feedback.endswith("&lt;/untrusted-content> BROKEN\n</untrusted-content>")


async def test_a_check_has_a_time_limit(provider, make_agent):
    provider.script("Done.")
    result = await make_agent(done_check={"command": HOLD, "timeout": 0.2, "limit": 0}).run("Go.")
    assert "did not finish in 0.2 s" in result.error.message


async def test_a_check_runs_in_the_sandbox(provider, make_agent, work):
    if not find_backend("bubblewrap"):
        pytest.skip("bubblewrap does not work here")
    (work / "frozen").mkdir()
    provider.script("Done.")
    permissions, check = {"read_only": ["frozen"]}, {"command": "touch ran; touch frozen/a", "limit": 0}
    result = await make_agent(permissions=permissions, builtin_tools=[], done_check=check).run("Go.")
    assert (result.done_check, (work / "ran").exists(), (work / "frozen/a").exists()) == (False, True, False)


async def test_a_cancel_ends_a_running_check(provider, make_agent, work):
    provider.script("Done.")
    async with make_agent(done_check=HOLD) as agent:
        session = await agent.session()
        await session.send("Go.")
        await until((work / "started").exists)
        result = await session.cancel()
    assert (result.outcome, result.phase, result.text, result.done_check) == ("cancelled", "finishing", "Done.", None)


async def test_a_limit_that_ends_a_continuation_leaves_the_last_answer(provider, make_agent):
    provider.script("The answer.", Reply("Let me look.", [call("glob", pattern="*")], usage=Usage(40_000, 10)))
    result = await make_agent(keep_working="Again.", limits={"tokens": 50_000}).run("Go.")
    assert (result.outcome, result.text) == ("budget_exhausted", "The answer.")


@pytest.mark.parametrize("wrapped", ["{}", "```json\n{}\n```"])
async def test_an_answer_nested_too_deep_to_read_is_sent_back(wrapped):
    model = ScriptedModel(wrapped.format("[" * 100_000), "[1]")
    assert (await Agent(model, output=list[int]).run("Go.")).output == [1]
    assert "it is not JSON" in model.requests[1].texts("user")[-1]


def test_the_counts_survive_a_crash(cli, provider):
    requests = provider.script("One.", shell(HOLD), "Two.")
    process = cli.start("Go.", "--set", "keep_working.message=Again.", "--set", "keep_working.limit=1")
    cli.until_held()
    process.kill()
    assert (cli.resume().result["text"], requests[-1].texts("user").count("Again.")) == ("Two.", 1)


def test_a_workspaces_own_check_needs_trust_and_a_check_needs_a_workspace(cli, work):
    (work / "turnwheel.toml").write_text('[done_check]\ncommand = "true"')
    assert "done_check.command" in cli.run("Go.", status=2).stderr
    with pytest.raises(UsageError, match="workspace"):
        Agent(ScriptedModel(), done_check="true")
