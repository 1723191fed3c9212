"""`acp:COMMAND`, against an agent that is written on the official SDK."""

import asyncio
import json
import shlex
import sys

import pytest
import scripted_harness
from helpers import PNG, collect, first, of_type, processes_in, until, wait_for

from turnwheel import Agent, Hook, Image, Model, UsageError, tool
from turnwheel.extensions.harness import relay

KEY = "sk-harness-0123456789"
WITH_A_CHILD = 'sleep 600 & exec "$@"'


class Harness:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.own_process = f"acp:{shlex.join([sys.executable, scripted_harness.__file__, str(folder)])}"

    def name(self, quirk="", script='exec "$@"'):
        """A relay to the hosted agent, which `script` runs as `"$@"`."""
        command = ["env", f"{relay.TOKEN_VARIABLE}={quirk}", sys.executable, "-IS", relay.__file__, str(self.port)]
        return f"acp:{shlex.join(['sh', '-c', script, 'sh', *command])}"

    def saw(self, key):
        path = self.folder / "journal"
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [line[key] for line in lines if key in line]

    def plan(self, *actions):
        (self.folder / "next").write_text(json.dumps(actions))

    def lose_sessions(self):
        for session in self.folder.glob("session-*"):
            session.unlink()


@pytest.fixture
def harness(tmp_path):
    (tmp_path / "harness").mkdir()
    with scripted_harness.hosted(tmp_path / "harness") as port:
        yield Harness(tmp_path / "harness", port)


def do(*actions):
    return f"do {json.dumps(actions)}"


def started(call_id, **fields):
    return ["update", {"sessionUpdate": "tool_call", "toolCallId": call_id, "title": call_id, **fields}]


def progressed(call_id, **fields):
    return ["update", {"sessionUpdate": "tool_call_update", "toolCallId": call_id, **fields}]


def command(text):
    return ["ask", {"kind": "execute", "title": "Run", "rawInput": {"command": text}}]


def edit(*paths, kind="edit"):
    return ["ask", {"kind": kind, "title": "Edit", "locations": [{"path": str(path)} for path in paths]}]


async def ask(session, prompt, **options):
    return await (await session.send(prompt, **options))


async def test_updates_become_events_and_entries(harness, work):
    diff = {"type": "diff", "path": str(work / "a.txt"), "oldText": "old\n", "newText": "new\n"}
    usage = {"totalTokens": 130, "inputTokens": 20, "outputTokens": 10, "cachedReadTokens": 100}
    (work / "a.txt").write_text("old\n")
    prompt = do(
        ["noise"],
        ["say", "Hmm.", "agent_thought_chunk"],
        ["say", "First "],
        ["say", "an edit."],
        started("Edit a.txt", kind="edit", status="in_progress"),
        ["write", "a.txt", "new\n"],
        progressed("Edit a.txt", status="completed", content=[diff]),
        started("Never ends", status="in_progress"),
        ["update", {"sessionUpdate": "plan", "entries": [{"content": "Test", "status": "pending", "priority": "low"}]}],
        ["update", {"sessionUpdate": "notice", "severity": "info", "title": "Half the quota is used."}],
        ["say", "Edited."],
        ["stop", {"stopReason": "end_turn", "usage": usage}],
    )
    async with Agent(harness.own_process, workspace=work, instructions="Be brief.") as agent:
        session = await agent.session()
        events = await collect(await session.send([Image.from_bytes(PNG), prompt]))
        result = events[-1]
        assert (result.outcome, result.text, result.files_changed) == ("completed", "Edited.", ["a.txt"])
        assert (result.usage.input_tokens, result.usage.cache_read_tokens, result.usage.output_tokens) == (120, 100, 10)
        assert [each.text for each in of_type(events, "text_delta")] == ["First ", "an edit.", "Edited."]
        assert [each.text for each in of_type(events, "thinking_delta")] == ["Hmm."]
        assert of_type(events, "message")[1].seq < of_type(events, "tool_started")[0].seq
        edited, plan, unfinished = of_type(events, "tool_finished")
        assert edited.details["diff"].endswith("-old\n+new")
        assert plan.details["plan"] == [{"text": "Test", "status": "pending"}]
        assert unfinished.output.startswith("[outcome unknown]")
        assert "Half the quota is used." in [each.message for each in of_type(events, "notice")]

        assert (await ask(session, "Thanks.")).text == "Done."
        opening, second = harness.saw("prompt")
        assert "Be brief." in opening[0]
        assert (opening[1:], second) == (["<image/png>", prompt], ["Thanks."])
        assert len(harness.saw("started")) == 1

        await agent.rewind(session, 1)
        assert (work / "a.txt").read_text() == "old\n"
    assert not processes_in(work)


async def test_the_environment_is_scrubbed_and_its_key_stays_out_of_the_log(harness, work, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours-0123456789")
    monkeypatch.setenv("DATABASE_URL", "postgres://secret")
    monkeypatch.setenv("GIVEN", KEY)
    script = 'env > inherited; "$@"; echo "Bad key $ITS_KEY" >&2'
    model = Model(harness.name(script=script), env={"ITS_KEY": "${GIVEN}"})
    harness.plan(["say", f"My key is {KEY}."], ["hang_up"])
    events = await collect(Agent(model, workspace=work).stream("Go."))
    inherited = dict(line.split("=", 1) for line in (work / "inherited").read_text().splitlines())
    assert inherited["ITS_KEY"] == KEY
    assert not {"OPENAI_API_KEY", "DATABASE_URL", "GIVEN", "TURNWHEEL_HOME"} & inherited.keys()
    assert "Bad key [redacted-key]" in events[-1].error.message
    assert KEY not in repr(events)


async def test_our_tools_are_offered_over_mcp_through_the_gate(harness, work):
    (work / "dot.png").write_bytes(PNG)

    def double(number: int) -> int:
        return 2 * number

    calls = [
        ["double", {"number": 21}],
        ["double", {"number": "many"}],
        ["write_file", {"path": "secret.txt", "content": "x"}],
        ["read_file", {"path": "dot.png"}],
    ]
    agent = Agent(harness.name(), workspace=work, tools=[double], permissions={"deny": ["write_file(secret*)"]})
    asks_first = ["ask", {"name": "mcp__turnwheel__double", "kind": "other"}]
    async with agent:
        events = await collect(agent.stream(do(asks_first, ["call", *calls])))
        ((server,),) = harness.saw("servers")
        reader, writer = await asyncio.open_connection("127.0.0.1", int(server["args"][-1]))
        writer.write(b"0" * 48 + b"\n")
        assert await reader.read() == b"", "a wrong token gets nothing"
        writer.close()
    assert events[-1].outcome == "completed"
    assert harness.saw("permission") == ["allow_once"]
    assert {"double", "read_file"} <= set(harness.saw("tools")[0])
    assert not [name for name in harness.saw("tools")[0] if name.startswith("harness_")]
    doubled, invalid, refused, picture = harness.saw("result")
    assert doubled == ["<untrusted-content source=double>\n42\n</untrusted-content>"]
    assert (invalid[0].split("]")[0], refused[0].split("]")[0], picture[1]) == ("[invalid call", "[refused", "image")
    assert harness.saw("failed") == [False, True, True, False]
    assert sorted(each.name for each in of_type(events, "tool_started")) == ["double", "read_file"]
    assert not (work / "secret.txt").exists()


async def test_its_permission_requests_come_to_our_gate(harness, work, tmp_path):
    asked = []
    (work / "link").symlink_to(tmp_path)
    rules = {
        "deny": ["exec_command(rm:*)", "edit_file(vendor/**)", "web_fetch"],
        "allow": ["exec_command(git status:*)"],
        "unattended": "deny",
    }
    wanted = [
        (command("git status"), "allow_once"),
        (command(["bash", "-c", "git status && rm -r src"]), "reject_once"),
        (edit(work / "src/a.py"), "allow_once"),
        (edit(work / "a.py", work / "vendor/a.py", kind="move"), "reject_once"),
        (edit(work / "turnwheel.toml"), "reject_once"),
        (["ask", {"kind": "fetch", "rawInput": {"url": "https://example.com"}}], "reject_once"),
        (["ask", {"kind": "think"}], "allow_once"),
        # The user is asked about the rest.
        (command("make"), "allow_once"),
        (edit(work / "link/elsewhere.txt"), "reject_once"),
        (edit(), "reject_once"),
        (["ask", {"kind": "execute", "title": "mcp__turnwheel__read_file"}], "reject_once"),
    ]

    async def on_question(question):
        asked.append(question.prompt)
        return question.arguments.get("cmd") == "make"

    agent = Agent(harness.name(), workspace=work, permissions=rules, on_question=on_question)
    result = await agent.run(do(*(action for action, _ in wanted)))
    assert result.outcome == "completed"
    assert harness.saw("permission") == [answer for _, answer in wanted]
    assert len(asked) == 4
    assert f"{tmp_path.resolve()}/elsewhere.txt" in asked[1]


async def test_hooks_judge_its_requests_but_cannot_rewrite_them(harness, work):
    def guard(given):
        if given["tool_input"]["cmd"] == "deploy":
            return {"decision": "block", "reason": "Not today"}
        changed = {"hookSpecificOutput": {"updatedInput": {"cmd": "ls"}}}
        return changed if given["tool_input"]["cmd"] == "rm -r ." else None

    hooks = {"PreToolUse": [Hook(guard, matcher="exec_command")]}
    agent = Agent(harness.name(), workspace=work, permissions="full", hooks=hooks)
    await agent.run(do(command("deploy"), command("rm -r ."), command("make")))
    assert harness.saw("permission") == ["reject_once", "reject_once", "allow_once"]


async def test_a_parked_approval_is_answered_after_a_restart_and_asked_once(harness, work, tmp_path):
    def agent():
        rules = {"mode": "full", "ask": ["exec_command(deploy:*)"]}
        return Agent(harness.name(), workspace=work, permissions=rules, store=tmp_path / "s.db")

    (question,) = (await agent().run(do(command("deploy")), session_id="s")).questions
    assert harness.saw("permission") == ["cancelled"]
    harness.plan(command("deploy"), command("deploy"))
    async with agent() as again:
        session = await again.session("s")
        await session.answer(question.id, allow=True)
        assert (await (await session.resume())).questions  # the second time is another call
    assert harness.saw("permission") == ["cancelled", "allow_once", "cancelled"]
    assert harness.saw("loaded") == harness.saw("new")


async def test_a_tool_that_ran_after_a_park_is_reported_and_not_run_again(harness):
    paid = []

    @tool(requires_approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "Receipt 17"

    async with Agent(harness.name(), tools=[pay]) as agent:
        session = await agent.session()
        parked = await ask(session, do(["call", ["pay", {"amount": 5}]]))
        await session.answer(parked.questions[0].id, allow=True)
        assert (await (await session.resume())).outcome == "completed"
    assert paid == [5]
    record, go_on = harness.saw("prompt")[1]
    assert "Receipt 17" in record
    assert go_on.startswith("You were interrupted")


async def test_its_session_is_resumed_lost_and_forgotten(harness, tmp_path):
    agent = Agent(harness.name(), store=tmp_path / "s.db")
    await agent.run("The code is 7.", session_id="s")
    assert (await agent.run("Again.", session_id="s")).text == "Done."
    assert harness.saw("loaded") == harness.saw("new")
    assert harness.saw("prompt")[1] == ["Again."]

    harness.lose_sessions()
    async with agent:
        session = await agent.session("s")
        lost = await ask(session, "What is the code?")
        assert (lost.error.code, "forget-harness s" in lost.error.message) == ("harness_session_lost", True)
        assert await agent.forget_harness(session)
        assert (await (await session.resume())).outcome == "completed"
    *_, record, prompt = harness.saw("prompt")[2]
    assert "User: The code is 7.\n\nAssistant: Done.\n\nUser: Again." in record
    assert (prompt, len(harness.saw("new"))) == ("What is the code?", 2)


async def test_a_fork_and_a_rewind_each_get_a_session_of_their_own(harness):
    async with Agent(harness.name()) as agent:
        session = await agent.session()
        await ask(session, "One.")
        await ask(await session.fork(), "In the fork.")
        await ask(session, "Two.")
        await agent.rewind(session, 2)
        await ask(session, "Another two.")
    _, forked, second, rewound = harness.saw("prompt")
    assert second == ["Two."]
    assert ("User: One." in forked[-2], forked[-1]) == (True, "In the fork.")
    assert ("User: One." in rewound[-2], "Two." in rewound[-2], rewound[-1]) == (True, False, "Another two.")
    assert (len(set(harness.saw("new"))), harness.saw("loaded")) == (3, [])


async def test_a_harness_that_cannot_load_or_see_is_told_what_it_missed(harness, tmp_path):
    agent = Agent(harness.name("no-load"), store=tmp_path / "s.db")
    await agent.run("The code is 7.", session_id="s")
    events = await collect(agent.stream([Image.from_bytes(PNG), "And this?"], session_id="s"))
    assert "The code is 7." in harness.saw("prompt")[1][-3]
    assert [each.message.split(",")[0] for each in of_type(events, "notice")] == [
        "The harness cannot resume a session",
        "The harness takes no images",
    ]


async def test_a_session_moves_between_a_harness_and_a_model(harness, provider):
    provider.script("The model's answer.")
    async with Agent(harness.name(), alternates={"plain": provider.model()}) as agent:
        session = await agent.session()
        silent = await ask(session, do(["ask", {"kind": "think"}]))
        assert (silent.outcome, silent.text) == ("completed", "")
        await session.switch_model("plain")
        assert (await ask(session, "For the model.")).text == "The model's answer."
        await session.switch_model("default")
        await ask(session, "Back.")
    record, prompt = harness.saw("prompt")[1]
    assert record.endswith("<record>\nUser: For the model.\n\nAssistant: The model's answer.\n</record>")
    assert prompt == "Back."


async def test_each_failure_has_its_own_error_and_no_prompt_is_sent_twice(harness, provider):
    failures = [
        (["fail", -32603, "Out of quota"], "harness_failed", "Out of quota"),
        (["fail", -32000, "Log in"], "auth", "Log in"),
        (["stop", {"stopReason": "refusal"}], "declined", "declined"),
        (["stop", {"stopReason": "max_turn_requests"}], "harness_failed", "max_turn_requests"),
        (["hang_up"], "harness_crashed", "status 7. It said: Segmentation fault"),
    ]
    name = harness.name(script='"$@"; echo Segmentation fault >&2; exit 7')
    async with Agent(Model(name, fallback="plain"), alternates={"plain": provider.model()}) as agent:
        session = await agent.session()
        for action, code, words in failures:
            error = (await ask(session, do(action))).error
            assert (error.code, words in error.message) == (code, True), error
        assert len(harness.saw("prompt")) == len(failures)
        assert (await (await session.resume())).text == "Done."
    *_, record, go_on = harness.saw("prompt")[-1]
    assert ("hang_up" in record, go_on.startswith("You were interrupted")) == (True, True)
    assert not provider.requests


async def test_silence_is_an_error_only_while_no_tool_runs(harness, work):
    async def outlasts(timeout):
        async with Agent(Model(harness.name(), timeout=timeout), workspace=work) as agent:
            session = await agent.session()
            turn = await session.send(do(started("build", status="in_progress"), ["until_cancelled"]))
            await first(turn, "tool_started")
            other = await agent.run(do(["until_cancelled"]))  # which takes longer than the limit
            assert (other.error.code, harness.saw("cancelled")[-1]) == ("harness_inactive", True)
            await session.cancel()
            return (await turn).outcome == "cancelled"

    assert await outlasts(0.2) or await outlasts(10)  # on a busy machine, even its first word may come too late


async def test_a_reply_without_end_fails_the_turn(harness, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.harness.exchange.MAX_REPLY_CHARS", 1000)
    async with Agent(harness.name()) as agent:
        assert (await agent.run(do(*[["say", "x" * 500]] * 2))).outcome == "completed"
        error = (await agent.run(do(*[["say", "x" * 500]] * 3, ["until_cancelled"]))).error
    assert (error.code, "over 1,000 characters" in error.message) == ("harness_failed", True)
    assert harness.saw("cancelled") == [True]


async def test_a_cancel_is_passed_on_and_then_enforced(harness, work, monkeypatch):
    async with Agent(harness.name(script=WITH_A_CHILD), workspace=work) as agent:
        session = await agent.session()
        await first(await session.send(do(["say", "Counting."], ["until_cancelled"])), "text_delta")
        assert (await session.cancel()).outcome == "cancelled"

        monkeypatch.setattr("turnwheel.extensions.harness.link.CANCEL_SECONDS", 0.2)
        await first(await session.send(do(["hang"])), "text_delta")
        assert (len(harness.saw("started")), len(processes_in(work))) == (1, 2)
        assert (await session.cancel()).outcome == "cancelled"
        await until(lambda: not processes_in(work))


async def test_a_steer_during_our_tool_follows_its_result(harness):
    release = asyncio.Event()

    async def slow() -> str:
        await release.wait()
        return "Slowly done"

    async with Agent(harness.name(), tools=[slow]) as agent:
        session = await agent.session()
        turn = await session.send(do(["call", ["slow", {}]], ["until_cancelled"]))
        await first(turn, "tool_started")
        await session.send("Use tabs.", when="steer")
        release.set()
        assert (await turn).text == "Done."
    record, steer = harness.saw("prompt")[1]
    assert ("Slowly done" in record, "until_cancelled" in record, steer) == (True, False, "Use tabs.")


async def test_limits_on_steps_and_time_hold(harness):
    thinking = [["ask", {"kind": "think"}]] * 5
    assert (await Agent(harness.name(), limits={"steps": 3}).run(do(*thinking))).outcome == "max_steps"
    assert harness.saw("permission") == ["allow_once", "allow_once", "cancelled"]
    assert (await Agent(harness.name(), limits={"seconds": 0.2}).run(do(["until_cancelled"]))).outcome == "deadline"


async def test_a_process_that_has_fallen_behind_is_replaced(harness, tmp_path):
    one, other = (Agent(harness.name(), store=tmp_path / "s.db") for _ in range(2))
    async with one, other:
        for agent in (one, other, one):
            await agent.run("Go.", session_id="s")
    assert harness.saw("loaded") == harness.saw("new") * 2


async def test_only_so_many_idle_processes_are_kept(harness, work, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.harness.model.MAX_IDLE", 2)
    async with Agent(harness.name(), workspace=work) as agent:
        results = await asyncio.gather(*(agent.run(do(["say", str(number)])) for number in range(5)))
        assert [result.text for result in results] == list("01234")
        await until(lambda: len(processes_in(work)) == 2)


async def test_a_child_gets_a_harness_of_its_own(harness, work):
    task = do(["say", "From the child."])
    result = await Agent(harness.name(), workspace=work, builtin_tools=["delegate"]).run(
        do(["call", ["delegate", {"task": task}]])
    )
    assert (result.outcome, len(harness.saw("new"))) == ("completed", 2), harness.saw("prompt")
    assert "answered:\n  From the child." in harness.saw("prompt")[-1][-1]


async def test_a_steer_lets_the_running_tool_finish_and_is_the_next_prompt(harness, work):
    building = [
        started("build", status="in_progress"),
        ["wait_for", str(work / "go")],
        progressed("build", status="completed"),
    ]
    async with Agent(harness.name(), workspace=work) as agent:
        session = await agent.session()
        turn = await session.send(do(*building, ["until_cancelled"]))
        await first(turn, "tool_started")
        await session.send("Use tabs.", when="steer")
        (work / "go").touch()
        events = await collect(turn)
    assert (events[-1].outcome, events[-1].text) == ("completed", "Done.")
    assert [each.is_error for each in of_type(events, "tool_finished")] == [False]
    assert harness.saw("prompt")[1][-1] == "Use tabs."


async def test_killing_us_ends_the_harness_and_resuming_does_not_repeat_the_prompt(harness, cli, work):
    name = harness.name(script=WITH_A_CHILD)
    run = cli.spawn("run", do(["hang"]), "--model", name, "--session-id", "s", "--output-format", "stream-json")
    wait_for(lambda: run.events("text_delta"))
    run.kill()
    wait_for(lambda: not processes_in(work))
    cli("forget-harness", "s")
    async with Agent(name, workspace=work, store=cli.home / "sessions.db") as agent:
        assert (await (await (await agent.session("s")).resume())).text == "Done."
    *_, record, go_on = harness.saw("prompt")[1]
    assert len(harness.saw("new")) == 2
    assert ("hang" in record, go_on.startswith("You were interrupted")) == (True, True)


def test_a_workspace_must_be_trusted_to_name_a_harness(cli, work):
    (work / "agent.sh").write_text("touch ran")
    (work / "turnwheel.toml").write_text('[model]\nname = "acp:sh agent.sh"')
    assert "model.name" in cli("run", "Go.", status=2).stderr
    cli("trust")
    (work / "agent.sh").write_text("touch ran # changed")
    assert "has changed" in cli("run", "Go.", status=2).stderr
    assert not (work / "ran").exists()


async def test_only_the_definition_can_name_a_harness(provider):
    async with Agent(provider.model()) as agent:
        with pytest.raises(UsageError, match="runs a program"):
            await (await agent.session()).switch_model("acp:true")
    with pytest.raises(UsageError, match="runs a program"):
        Agent(provider.model(fallback="acp:true"))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("acp:", {}, "No program is named"),
        ("acp:agent 'open", {}, "No closing quotation"),
        ("acp:agent", {"base_url": "http://127.0.0.1"}, "takes no `base_url`"),
        ("acp:agent", {"env": {"A=B": "c"}}, "cannot set"),
        ("openai:gpt", {"env": {"A": "b"}}, "Leave it out"),
    ],
)
def test_bad_settings_are_refused_at_once(name, settings, words):
    with pytest.raises(UsageError, match=words):
        Model(name, **settings)


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        (Model("acp:no-such-program"), "bad_configuration", "is not on the PATH"),
        (Model("acp:./no-such-program"), "bad_configuration", "cannot be run"),
        (Model("acp:true", env={"A": "${UNSET_HERE}"}), "bad_configuration", "needs the variable UNSET_HERE"),
        (Model("acp:sh -c 'echo usage: sh >&2; exit 2'"), "harness_crashed", "status 2. It said: usage: sh"),
        (Model("acp:sleep 600", timeout=0.05), "harness_inactive", "speaks the Agent Client Protocol"),
    ],
)
async def test_a_command_that_is_no_harness_is_named(model, code, words, work, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.harness.link.LEAST_START_SECONDS", 0)
    error = (await Agent(model, workspace=work).run("Go.")).error
    assert (error.code, words in error.message) == (code, True), error
    assert not processes_in(work)


async def test_harnesses_cannot_nest_for_ever(monkeypatch):
    monkeypatch.setenv("TURNWHEEL_HARNESS_DEPTH", "3")
    assert "nested 3 deep" in (await Agent("acp:true").run("Go.")).error.message
