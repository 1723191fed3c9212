import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import threading

import pytest
from commands import held
from helpers import PNG, shell, until, wait_for

from turnwheel import Text
from turnwheel.cli.controls import MAX_LINE_BYTES
from turnwheel.core.inbox import Input
from turnwheel.testing import Error, Reply, call


def test_text_output_is_the_answer_alone_with_no_escape_sequences(cli, provider, work):
    (work / "a.png").write_bytes(PNG)
    requests = provider.script(["\x1b]0;title\x07Working.", shell("echo \x1b[2J")], "\x1b[31mForty-two.\x9b")
    process = cli.spawn("-p", "-", *cli.model(), "--mode", "full", "--image", "a.png")
    process.child.stdin.write("Naïvely, from a pipe.".encode("utf-16"))
    process.child.stdin.close()
    assert process.wait().stdout == "Forty-two.\n"
    assert ("exec_command" in process.stderr, "\x1b" in process.stderr) == (True, False)
    assert [item.text or item.kind for item in requests[0].items[1:]] == ["image", "Naïvely, from a pipe."]


def test_json_output_is_one_result_with_every_documented_field(cli, provider, work):
    (work / "schema.json").write_text('{"type": "array"}')
    provider.script(call("write_file", path="a", content=""), "[1]")
    result = json.loads(
        cli("run", "Go.", *cli.model(), "--json-schema", "schema.json", "--output-format", "json").stdout
    )
    wanted = {"outcome": "completed", "output": [1], "files_changed": ["a"], "steps": 2, "truncated": False}
    wanted |= {"cost_usd": None, "refused_calls": 0, "done_check": None, "error": None, "questions": []}
    assert result.items() >= wanted.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", " "], "empty"),
        (["run", "Go.", "-r", "ghost"], "no session 'ghost'"),
        (["run", "Go.", "-c"], "no session to continue"),
        (["run", "Go.", "--image", "ghost.png"], "Cannot read the image"),
        (["run", "Go.", "--json-schema", "ghost.json"], "Cannot read ghost.json"),
        (["run", "Go.", "--set", "limits.step=1"], "nearest valid one is `limits.steps`"),
        (["run", "Go.", "--max-budget-usd", "1"], "price"),
        (["resume", "ghost"], "no session 'ghost'"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(cli, inline, arguments, message):
    assert message in inline(*arguments, *cli.model(), status=2).stderr
    assert inline("sessions", "--json").stdout == "[]\n"


def test_with_no_model_a_key_chooses_and_with_no_key_the_choices_are_named(cli, inline, provider, monkeypatch):
    assert {"local", "ANTHROPIC_API_KEY,"} <= set(inline("-p", "Go.", status=2).stderr.split())
    assert "ANTHROPIC_API_KEY" in inline("-p", "Go.", "--model", "anthropic:x", status=2).stderr
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-0123456789")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    provider.script("Hi.")
    assert "Using anthropic:claude" in cli("-p", "Go.").stderr


def test_sessions_are_listed_continued_forked_exported_and_deleted(cli, inline, provider, work):
    requests = provider.script(then="Noted.")
    cli.run("The first prompt.")
    cli("run", "-c", "The second.", "--mode", "full")  # with the session's model
    fork = json.loads(
        cli("run", "Forked.", "-r", "s", "--fork-session", "--mode", "full", "--output-format", "json").stdout
    )["session_id"]
    assert requests[-1].texts("user") == ["The first prompt.", "The second.", "Forked."]
    listing = json.loads(inline("sessions", "--json").stdout)
    assert [(info["id"], info["turns"], info["parent"]) for info in listing] == [(fork, 3, "s"), ("s", 2, None)]
    (work / "s.jsonl").write_text(inline("export", "s").stdout + "{torn")
    inline("delete", "s")
    inline("delete", "s", status=2)
    imported = inline("import", "s.jsonl")
    assert (imported.stdout, "is damaged" in imported.stderr) == ("s\n", True)
    assert "The first prompt." in inline("sessions").stdout


def test_resume_uses_the_stored_settings_then_todays_denials_then_flags(cli, inline, provider, work, tmp_path):
    provider.script(Error(400), [shell("touch made"), call("write_file", path="denied", content="")], "Done.")
    cli.run("Go.", "--set", "model.max_output_tokens=111", status=1)
    cli.configure('[permissions]\nmode = "read-only"\ndeny = ["write_file"]')
    cli.cwd = tmp_path
    provider.allow_rewrite()  # the instructions state the step limit
    assert cli.resume("--max-steps", 9, "--set", "model.effort=low").result["refused_calls"] == 1
    assert (provider.requests[-1].output_cap, provider.requests[-1].body["reasoning_effort"]) == (111, "low")
    assert [path.name for path in work.iterdir()] == ["made"]
    assert inline("resume", "s").stdout == "Done.\n"


def test_a_parked_turn_is_answered_and_resumed_by_other_processes(cli, inline, provider, work):
    provider.script([shell("touch yes"), shell("touch no"), call("ask_user", question="Colour?")], "Done.")
    result = cli.run("Go.", "--set", 'permissions.unattended="wait"', mode="ask", status=4).result
    inline("answer", "s", result["questions"][0]["id"], "maybe", status=2)
    for words, status in ((["allow"], 4), (["deny", "--reason", "Not today"], 4), (["Green"], 0)):
        inline("answer", "s", result["questions"][0]["id"], *words)
        result = cli.resume(status=status).result
    assert [path.name for path in work.iterdir()] == ["yes"]
    assert ("Not today" in provider.requests[1].results[1], provider.requests[1].results[2]) == (True, "Green")


def test_another_process_is_busy_but_steers_switches_and_cancels(cli, inline, provider, work):
    requests = provider.script(held(), Reply("Hm", hold=threading.Event()))
    owner = cli.start("Go.")
    cli.until_held()
    assert "busy" in inline("run", "Intrude.", "--session-id", "s", status=2).stderr
    assert "running" in inline("sessions").stdout
    inline("steer", "s", "Green.")
    inline("switch", "s", "openai-chat:other", "--max-output-tokens", 99)
    (work / "release").touch()
    wait_for(lambda: len(requests) == 2)
    inline("steer", "s", "Too late.")
    assert "Not delivered: Too late." in inline("cancel", "s").stderr
    assert owner.wait(130).result["undelivered"][0]["text"] == "Too late."
    assert (requests[1].tail, requests[1].model, requests[1].output_cap) == (["Green."], "other", 99)


def test_a_steer_left_over_when_a_turn_ends_starts_the_next_in_the_same_run(cli, provider):
    hold = threading.Event()
    provider.script(Reply("One.", hold=hold), "Two.")
    process = cli.start("Go.", "--input-format", "stream-json", "--max-steps", 1)
    wait_for(lambda: process.events("text_delta"))
    process.send(type="steer", text="Also this.")
    process.send(type="nonsense")
    wait_for(lambda: "ignored a line" in process.stderr)
    hold.set()
    assert [event["text"] for event in process.wait(3).events("result")] == ["One.", "Two."]


@pytest.mark.parametrize(
    ("number", "status", "outcome"), [(signal.SIGINT, 130, "cancelled"), (signal.SIGTERM, 143, "suspended")]
)
def test_signals(cli, provider, number, status, outcome):
    provider.script(Reply("Half", hold=threading.Event()), "Whole.")
    process = cli.start("Go.")
    wait_for(lambda: process.events("text_delta"))
    process.child.send_signal(number)
    assert (process.wait(status).result["outcome"], process.result["cause"]) == (outcome, number.name)
    assert cli.resume(status=None).result["text"] == ("Whole." if status == 143 else "Half\n\n[interrupted]")


def unread(cli, **options):
    """A run whose output nobody reads. With -E, PYTHONUNBUFFERED cannot hide what a buffer would do."""
    command = [sys.executable, "-E", "-m", "turnwheel", "run", "Go.", *cli.model(), "--mode", "full"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*command, "--output-format", "stream-json"], cwd=cli.cwd, **pipes)


def test_a_second_ctrl_c_exits_a_run_that_is_stuck(cli, provider):
    provider.script("More than a pipe holds. " * 50_000)
    with unread(cli) as process:
        assert any(b"text_delta" in line for line in process.stdout)
        wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert (process.returncode, b'"type":"result"' in process.stdout.read()) == (130, False)


def test_a_closed_pipe_suspends_the_turn(cli, inline, provider):
    provider.script(Reply("Half", hold=threading.Event()))
    with unread(cli) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert "suspended" in inline("sessions").stdout


def test_output_that_cannot_be_written_suspends_the_turn_and_says_why(cli, inline, provider):
    provider.script(Reply("Half", hold=threading.Event()))
    with open(os.devnull) as read_only, unread(cli, stdout=read_only) as process:
        assert (b"Bad file descriptor" in process.stderr.read(), process.wait()) == (True, 1)
    assert "suspended" in inline("sessions").stdout


def test_a_line_over_the_limit_is_ignored_whole(cli, provider):
    provider.script(Reply("One.", hold=threading.Event()))
    process = cli.start("Go.", "--input-format", "stream-json")
    wait_for(lambda: process.events("text_delta"))
    process.child.stdin.write(b" " * (MAX_LINE_BYTES + 1))
    process.send(type="steer", text="The end of that line.")
    process.send(type="steer", text="The next line.")
    process.send(type="cancel")
    assert [each["text"] for each in process.wait(130).result["undelivered"]] == ["The next line."]
    assert process.stderr.count("ignored a line") == process.stderr.count("over 64 MB") == 1


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_prompt_that_a_kill_left_queued_is_printed_as_it_runs(cli, provider, make_agent, is_cancelled):
    async with make_agent(store=cli.home / "sessions.db") as agent:
        await agent.session("s")
        await agent.store.post("s", Input([Text("Earlier.")], "next"))
    provider.script(Reply("One.", hold=(hold := threading.Event())), "Two.")
    process = cli.start("Later.")
    await until(lambda: provider.requests and process.events("turn_started"))
    if is_cancelled:
        process.child.send_signal(signal.SIGINT)
        (result,) = process.wait(130).events("result")
        assert [each["text"] for each in result["undelivered"]] == ["Later."]
    else:
        hold.set()
        assert [each["text"] for each in process.wait().events("result")] == ["One.", "Two."]
    numbers = [event["seq"] for event in process.lines if "seq" in event]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_a_steer_to_a_prompt_that_was_left_queued_prints_nothing_twice(cli, provider, make_agent):
    async with make_agent(store=cli.home / "sessions.db") as agent:
        await agent.session("s")
        await agent.store.post("s", Input([Text("Earlier.")], "next"))
    provider.script(Reply("One.", hold=(hold := threading.Event())), "Steered.", "Two.")
    process = cli.start("Later.", "--input-format", "stream-json")
    await until(lambda: provider.requests)
    process.send(type="steer", text="Briefly.")
    async with make_agent(store=cli.home / "sessions.db") as agent:
        while len(await agent.store.inbox("s")) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    hold.set()
    assert [each["text"] for each in process.wait().events("result")] == ["Steered.", "Two."]


def test_sigkill_at_random_moments_loses_and_repeats_nothing(cli, inline, provider, work):
    def model(seen):
        n = len(seen.results)
        calls = [shell(f"echo {n + k} >> effects") for k in (0, 1)]
        return Reply("On.", calls, "Hm.") if n < 16 else Reply("Done.", hold=killed_once)

    killed_once = threading.Event()
    requests, rng, printed = provider.script(then=model), random.Random(0), []
    process = cli.start("Go.", wire="anthropic")
    while True:
        lines = rng.randint(2, 40)
        wait_for(lambda: process.stdout.count("\n") >= lines or process.child.poll() is not None)  # noqa: B023
        process.kill()
        killed_once.set()
        printed += process.wait(None).lines
        if printed[-1]["type"] == "result":
            break
        process = cli.spawn("resume", "s", "--output-format", "stream-json")
    effects, results = (work / "effects").read_text().split(), requests[-1].results
    assert (printed[-1]["text"], printed[-1]["steps"], len(effects)) == ("Done.", 9, len(set(effects)))
    assert all(str(n) in effects or result.startswith("[outcome unknown]") for n, result in enumerate(results))
    stored = [json.loads(line) for line in inline("export", "s").stdout.splitlines()]
    assert all(event in stored for event in printed if event.get("seq"))
    assert sum(event["type"] == "turn_started" for event in stored) > 1


def test_the_demo_recovers_from_a_real_kill(cli):
    output = cli("demo").stdout
    assert ("scripted" in output, "[outcome unknown]" in output, "nothing was repeated" in output) == (True,) * 3


async def test_continue_passes_over_the_sessions_of_a_servers_callers(cli, provider, make_agent):
    provider.script(then="Done.")
    cli.run("Mine.")
    await make_agent(store=cli.home / "sessions.db").run("Theirs.", owner="agent/caller")
    assert cli("run", "More.", "--continue", "--mode", "full", "--output-format", "json").result["session_id"] == "s"
