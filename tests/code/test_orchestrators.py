"""A project's own script between steps, and its versions."""

import textwrap

import pytest
from helpers import HOLD, collect, of_type, shell

from turnwheel import UsageError
from turnwheel.extensions.orchestrator.versions import Versions
from turnwheel.testing import call


def deciding(body):
    return f"def decide(turn, state):\n{textwrap.indent(body, '    ')}\n"


@pytest.fixture
def steered_by(make_agent, work):
    def steered_by(body, **options):
        (work / "o.py").write_text(deciding(body))
        return make_agent(orchestrator="o.py", **options)

    return steered_by


def notices(events):
    return [notice.code for notice in of_type(events, "notice") if notice.code.startswith("orchestrator")]


async def test_it_can_call_tools_but_not_past_the_gate(provider, steered_by, work):
    requests = provider.script("Seen.")
    body = """\
if turn['steps'] < 2:
    return call_tool('write_file', path='ab'[turn['steps']], content=turn['goal'])
state.setdefault('last', turn['results'])
if turn['stopped']:
    return finish(f"{turn['reply']} {state['last'][0]['is_error']}")"""
    result = await steered_by(body, permissions={"mode": "full", "deny": ["write_file(b)"]}).run("Go.")
    assert (result.text, result.refused_calls, (work / "a").read_text()) == ("Seen. True", 1, "Go.")
    assert ("write_file failed:\n[refused]" in requests[0].text, (work / "b").exists()) == (True, False)


@pytest.mark.parametrize("action", ["ask_model()", "call_tool('glob', pattern='*')"])
async def test_it_cannot_outlast_the_step_limit(provider, steered_by, action):
    requests = provider.script(then="More.")
    result = await steered_by(f"return {action}", limits={"steps": 4}).run("Go.")
    assert (result.outcome, result.text, requests[-1].may_call) == ("max_steps", "More.", False)


async def test_it_cannot_finish_before_a_call_has_its_result_or_an_input_is_seen(provider, steered_by):
    requests = provider.script(shell("echo ran"), "Next.")
    agent = steered_by("return finish('Early.')")
    assert (await agent.run("Go.", session_id="s")).text == "Early."
    await agent.run("More.", session_id="s")
    assert "ran" in requests[-1].results[0]


@pytest.mark.parametrize(
    "body",
    ["return 7", "return ask_model(3)", "state['a'] = print", "open('a')", "'x' * 10**10"],
)
async def test_a_failure_leaves_the_turn_to_the_built_in_one(provider, steered_by, body):
    provider.script(call("glob", pattern="*"), "Done.")
    events = await collect(steered_by(body).stream("Go."))
    assert (events[-1].outcome, notices(events)) == ("completed", ["orchestrator_failed"])


async def test_its_state_may_have_64_kb(provider, steered_by):
    provider.script(then="Done.")
    agent = steered_by("state['a'] = 'x' * int(turn['goal'])")
    fits, too_much = [of_type(await collect(agent.stream(size)), "notice") for size in ("65000", "66000")]
    assert (notices(fits), too_much[-1].message.endswith("Its state is over 64 KB")) == ([], True)


def test_its_state_outlives_the_process(cli, provider, work):
    body = "state['n'] = state.get('n', 0) + 1\nreturn None if turn['stopped'] else ask_model(f'No. {state[\"n\"]}')"
    (work / "o.py").write_text(deciding(body))
    requests = provider.script(shell(HOLD), "Done.")
    process = cli.start("Go.", "--set", "orchestrator.script=o.py")
    cli.until_held()
    process.kill()
    cli.resume()
    assert [text for text in requests[-1].texts("user") if text.startswith("No.")] == ["No. 1", "No. 2"]


async def test_only_failures_in_a_row_retire_a_version(provider, steered_by):
    provider.script(then="Done.")
    agent = steered_by("assert turn['goal'] == 'ok'")
    codes = [notices(await collect(agent.stream(goal))) for goal in ["bad", "bad", "ok", "bad", "bad", "bad", "bad"]]
    assert [len(each) for each in codes] == [1, 1, 0, 1, 1, 2, 0]


async def test_versions_are_added_retired_and_restored(cli, provider, make_agent, work):
    agent = make_agent(store=cli.home / "sessions.db")

    async def versions_used():
        records = of_type(await collect(agent.stream("Go.")), "record")
        return {each.value["number"] for each in records if each.key == "version"}

    provider.script(then="Done.")
    for body in ("return None", "return 1 / 0"):
        (work / "o.py").write_text(deciding(body))
        cli("orchestrator", "add", "o.py")
    assert [await versions_used() for _ in range(2)] == [{2}, {2}]
    assert "rolled back to version 1" in cli.run("Go.").stdout
    assert await versions_used() == {1}
    zero, one, two = cli("orchestrator", "list").stdout.splitlines()
    assert (zero.split(), one[:3], two.endswith("retired")) == (["0", "built", "in"], "* 1", True)
    assert cli("orchestrator", "show", 2).stdout == deciding("return 1 / 0")
    cli("orchestrator", "restore", 0)
    assert await versions_used() == {0}
    assert "from 0 to 2" in cli("orchestrator", "restore", 9, status=2).stderr


async def test_the_model_proposes_only_if_granted_and_approved(provider, make_agent):
    asked, propose = [], call("propose_orchestrator", source=deciding("return ask_model('Mine.')"))
    requests = provider.script(propose, "Done.")
    await make_agent().run("Go.")
    assert "no tool named" in requests[1].results[0]

    def approve_the_second(question):
        asked.append(question)
        return len(asked) == 2

    agent = make_agent(orchestrator={"propose": True}, on_question=approve_the_second, limits={"steps": 5})
    requests = provider.script(call("propose_orchestrator", source="x ="), propose, propose, then="Done.")
    await agent.run("Go.")
    assert [result[:13] for result in requests[-1].results] == ["[refused] Lin", "[refused] The", "It is version"]
    assert "Mine." not in requests[-1].texts("user")
    await agent.run("Again.")
    assert "Mine." in requests[-1].texts("user")


@pytest.mark.parametrize(
    ("source", "message"),
    [("def decide(", "Line 1"), ("x = 1", "must define decide"), (deciding("pass") + "#" * 10**5, "100,000 char")],
    ids=["syntax", "no decide", "too long"],
)
def test_a_faulty_script_is_refused_at_once(make_agent, work, source, message):
    (work / "o.py").write_text(source)
    with pytest.raises(UsageError, match=rf"o\.py: .*{message}"):
        make_agent(orchestrator="o.py")


async def test_a_file_serves_only_the_agents_that_name_it_and_may_be_reverted(provider, steered_by, make_agent, work):
    provider.allow_rewrite(float("inf"))
    provider.script(then="Plain.")
    store = work.parent / "s.db"
    for word in "aba":
        agent = steered_by(f"return finish({word!r})", store=store)
        assert (await agent.run("Go.")).text == word
    assert (await make_agent(store=store).run("Go.")).text == "Plain."


async def test_a_member_does_not_use_the_projects_version(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    provider.script(call("helper", task="Help."), "Helped.", "Done.")
    agent = make_agent(tools=[make_agent().as_tool("helper")])
    await Versions(agent.store, agent.definition.workspace.root).add(deciding("return finish('Mine.')"), "user")
    assert (await agent.run("Go.")).text == "Mine."
    (child,) = [info for info in await agent.store.sessions() if info.is_child]
    assert (await agent.store.read(child.id))[-1].text == "Helped."
