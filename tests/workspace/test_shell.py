import asyncio
import json
import os

import pytest
from helpers import HOLD, collect, first, of_type, processes_in, shell, shell_result, until, wait_for

from turnwheel import ToolContext
from turnwheel.testing import call
from turnwheel.tools import shell as shell_module
from turnwheel.workspace import commands

QUIET = {"quiet_seconds": 0}
FEEDBACK = "[runtime_progress_feedback_v1]"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(shell_module, "_LEAST_MS", 1)


def started(cmd=HOLD, **arguments):
    return shell(cmd, yield_time_ms=1, **arguments)


def stdin(seen, of=0, **arguments):
    return call("write_stdin", session_id=shell_result(seen.results[of])["session_id"], **arguments)


def poll(seen, of=0):
    return stdin(seen, of, yield_time_ms=1)


def parsed(results):
    return [json.loads(result.output) for result in results]


async def test_exits_closed_input_and_children_on_the_pipe(run, work):
    (work / "sub").mkdir()
    scripts = [
        "echo out; echo err >&2; exit 3",
        "cat; echo end",
        "sleep 600 & echo $!",
        "kill -9 $$",
        r"printf 'a\0b\377'",
    ]
    results = await run(
        [*map(shell, scripts), shell("pwd", workdir="sub"), shell("true", workdir="nope"), shell("a\0")]
    )
    failed, closed, forked, killed, binary, moved, *errors = parsed(results)
    assert (failed, results[0].is_error) == ({"status": "completed", "exit_code": 3, "output": "out\nerr\n"}, False)
    assert (closed["output"], binary["output"], moved["output"]) == ("end\n", "a␀b\ufffd", f"{work}/sub\n")
    assert (killed["status"], killed["exit_code"], forked["status"]) == ("killed", 137, "completed")
    assert [error["status"] for error in errors] == ["error"] * 2


@pytest.mark.parametrize("kind", ["interactive", "tty"])
async def test_input_eof_and_the_handle_that_the_exit_consumes(run, kind):
    script = "test -t 0 && stty size </dev/tty; tr a-z A-Z; exit 3"
    typing = lambda seen: [stdin(seen, chars="hello", yield_time_ms=1), stdin(seen, eof=True), stdin(seen)]  # noqa: E731
    *reads, gone = results = parsed(await run(started(script, **{kind: True}), typing))
    output = "".join(read["output"] for read in reads)
    assert ("HELLO" in output, "40 120\n" in output) == (True, kind == "tty")
    assert (results[2]["exit_code"], "session_id" in results[2], gone["status"]) == (3, False, "error")


async def test_more_input_than_a_pipe_holds(run):
    results = await run(started("wc -c", interactive=True), lambda seen: stdin(seen, chars="x" * 500_000, eof=True))
    assert parsed(results)[1]["output"].strip() == "500000"


async def test_ctrl_c_ends_even_a_command_that_ignores_it(run, work, monkeypatch):
    monkeypatch.setattr(commands, "_SIGNAL_SECONDS", 0.01)
    monkeypatch.setattr(commands, "_KILL_SECONDS", 30)

    def interrupt(seen):
        wait_for((work / "started").exists)
        return [stdin(seen, chars="text"), stdin(seen, chars="\x03")]

    _, refused, ended = parsed(await run(started(f"trap '' INT TERM; {HOLD}"), interrupt))
    assert ("closed" in refused["output"], ended["status"]) == (True, "killed")


async def test_a_character_split_between_reads_is_whole(run, work):
    def release(seen):
        wait_for((work / "started").exists)
        return [poll(seen), shell("touch release"), stdin(seen)]

    results = parsed(await run(started(rf"printf 'a\303'; {HOLD}; printf '\251'"), release))
    assert "".join(result["output"] for result in results) == "aé"


async def test_output_is_bounded_counted_and_shown_live(provider, make_agent):
    command = "echo FIRST; yes 'grüße' | head -n 5000000; echo LAST"
    provider.script(shell(command, max_output_tokens=100, yield_time_ms=30_000), "Done.")
    events = await collect((agent := make_agent()).stream("Go.", session_id="s"))
    (finished,) = of_type(events, "tool_finished")
    result = json.loads(finished.output)
    head, _, tail = result["output"].partition(f"\n[... {result['output_omitted_bytes']:,} bytes left out ...]\n")
    assert (head[:6], tail[-5:]) == ("FIRST\n", "LAST\n")
    assert len((head + tail).encode()) + result["output_omitted_bytes"] == 40_000_011
    assert len(head + tail) <= 400 < len(await agent.store.get_blob("s", finished.blob)) < 600_000
    assert 0 < sum(len(event.text) for event in of_type(events, "tool_output_delta")) < 300_000


async def test_handles_belong_to_their_session_and_are_limited(provider, make_agent, monkeypatch):
    monkeypatch.setattr(shell_module, "MAX_HANDLES", 2)
    requests = provider.script([started()] * 3, "Started.", lambda _: poll(requests[1]), "Done.")
    async with make_agent() as agent:
        await agent.run("Start.")
        await agent.run("Another session.")
    statuses = [shell_result(result)["status"] for result in (*requests[1].results, *requests[3].results)]
    assert statuses == ["running", "running", "error", "error"]


async def test_cancelling_a_poll_leaves_the_command_running_and_readable(provider, make_agent, work):
    provider.script(started(f"{HOLD}; echo late"), stdin, stdin, "Done.")
    async with make_agent() as agent:
        session = await agent.session()
        async for event in await session.send("Go."):
            if event.type == "tool_started" and event.name == "write_stdin":
                result = await session.cancel()
        assert [each.cmd for each in result.running_commands] == [f"{HOLD}; echo late"]
        (work / "release").touch()
        assert (await (await session.send("And?"))).running_commands == []
    assert shell_result(provider.requests[-1].results[-1])["output"] == "late\n"


async def test_cancelling_the_call_that_starts_a_command_ends_it(provider, make_agent, work):
    provider.script(shell("echo $$; sleep 600", yield_time_ms=30_000))
    async with make_agent() as agent:
        session = await agent.session()
        await first(await session.send("Go."), "tool_output_delta")
        assert (await session.cancel()).running_commands == []
        await until(lambda: not processes_in(work))


async def test_a_long_poll_gives_way_to_a_steer(provider, make_agent):
    requests = provider.script(started(), stdin, "Done.")
    async with make_agent() as agent:
        session = await agent.session()
        async for event in await session.send("Go."):
            if event.type == "tool_started" and event.name == "write_stdin":
                await session.send("Never mind.", when="steer")
    assert (shell_result(requests[2].results[1])["status"], requests[2].tail) == ("running", ["Never mind."])


@pytest.mark.parametrize("ending", ["kill", "exit"])
async def test_commands_end_with_the_runtime_and_the_session_is_told_once(cli, provider, make_agent, work, ending):
    def once_it_runs(seen):
        wait_for((work / "beat").exists)
        return shell(HOLD, yield_time_ms=30_000) if ending == "kill" else "Done."

    stubborn = "(trap '' TERM HUP; while :; do echo >> beat; sleep 0.01; done) & sleep 600"
    provider.script(shell(stubborn, yield_time_ms=250), once_it_runs, then="Done.")
    process = cli.start("Go.")
    if ending == "kill":
        cli.until_held()
        process.kill()
    process.wait(None)
    wait_for(lambda: not processes_in(work))
    provider.allow_rewrite()
    for prompt in ("Again.", "Once more."):
        await make_agent(store=cli.home / "sessions.db").run(prompt, session_id="s")
    (told,) = [text for text in provider.requests[-1].texts("user") if "were lost" in text]
    assert "sleep 600" in told


async def test_commands_end_when_their_session_goes_to_another_owner(provider, make_agent, work):
    async def lose_the_session(context: ToolContext) -> None:
        await until((work / "started").exists)
        await context.turn.log.release()

    provider.script(started(), call("lose_the_session"))
    async with make_agent(tools=[lose_the_session]) as agent:
        await (await agent.session()).send("Go.")
        await until(lambda: (work / "started").exists() and not processes_in(work))


async def test_no_descriptor_or_task_is_left_behind(run):
    await run(shell("true"))
    before = (len(os.listdir("/dev/fd")), len(asyncio.all_tasks()))
    await run([shell("true", tty=True), started(interactive=True), shell("sleep 600 &"), shell("true", workdir="nope")])
    await until(lambda: len(os.listdir("/dev/fd")) <= before[0])
    assert len(asyncio.all_tasks()) <= before[1]


async def test_only_a_background_command_holds_the_turn_and_it_costs_no_model_call(provider, make_agent, work):
    job = started(f"{HOLD}; echo built; exit 7", background=True)
    requests = provider.script([started("sleep 600"), started("true"), job], "Building.", "Built.")
    async with make_agent() as agent:
        async for event in await (await agent.session()).send("Go."):
            if event.type == "message" and event.text == "Building.":
                (work / "release").touch()
    assert (event.text, len(requests)) == ("Built.", 3)
    _, report = requests[2].tail
    assert "exited with status 7" in report
    assert "<untrusted-content source=exec_command>\nbuilt" in report


async def test_the_wait_for_a_background_command_is_bounded(provider, make_agent):
    requests = provider.script(started(background=True), "Waiting.", "Giving up.")
    result = await make_agent(shell={"background_seconds": 0.01}).run("Go.")
    assert (result.text, len(result.running_commands)) == ("Giving up.", 1)
    assert "is still running after" in requests[2].tail[-1]


async def test_surplus_quiet_polls_are_skipped_and_nothing_else_is(provider, make_agent, work):
    def flood(seen):
        return [*[poll(seen)] * 9, poll(seen, 1), stdin(seen, chars="x", yield_time_ms=1), shell("true"), poll(seen)]

    def release(seen):
        (work / "release").touch()
        return stdin(seen)

    requests = provider.script([started(f"{HOLD}; echo late", interactive=True), started()], flood, release, "Done.")
    events = await collect(make_agent(shell=QUIET).stream("Go."))
    polling = [shell_result(result).get("polling", {}) for result in requests[2].results[2:]]
    assert ["advice" in each for each in polling[:7]] == [False] * 2 + [True] * 5
    assert [index for index, each in enumerate(polling) if each.get("poll_suppressed")] == [7, 8, 12]
    assert not any(event.is_error for event in of_type(events, "tool_finished"))
    assert len(of_type(events, "tool_finished")) - len(of_type(events, "tool_started")) == 3
    (feedback,) = requests[2].tail
    assert json.loads(feedback.removeprefix(FEEDBACK))["commands"][0]["consecutive_empty_readouts"] == 7
    assert shell_result(requests[3].results[-1])["output"] == "late\n"


async def test_polls_before_the_quiet_time_carry_no_advice(run):
    results = parsed(await run(started(), lambda seen: [poll(seen)] * 10))
    assert results[-1]["polling"].keys() == {
        "elapsed_ms",
        "output_idle_ms",
        "consecutive_empty_readouts",
        "exit_observed",
    }


async def test_endless_polling_stalls_the_turn_and_the_next_turn_reads_the_result(provider, make_agent, work):
    requests = provider.script(started(f"{HOLD}; echo late"), then=poll)
    async with make_agent(shell=QUIET) as agent:
        result = await agent.run("Watch.", session_id="s")
        assert (result.outcome, result.error.code, result.questions) == (
            "stalled",
            "observation_progress_exhausted",
            [],
        )
        assert [FEEDBACK in request.text for request in requests] == [False] * 8 + [True] * 4
        requests = provider.script(poll, shell("touch release"), stdin, "Done.")
        assert (await agent.run("And?", session_id="s")).outcome == "completed"
    assert shell_result(requests[1].results[-1])["polling"]["consecutive_empty_readouts"] == 1
    assert shell_result(requests[-1].results[-1])["output"] == "late\n"


async def test_output_ends_an_episode_and_a_turn_has_three(provider, make_agent, work):
    def model(seen):
        if any(text.startswith(FEEDBACK) for text in seen.tail):
            return stdin(seen, chars="ping\n", yield_time_ms=1)
        wait_for(lambda: echoed.read_text().count("ping") == seen.text.count(FEEDBACK))
        return [poll(seen)] * 8

    (echoed := work / "echoed").touch()
    requests = provider.script(started("tee echoed", interactive=True), then=model)
    assert (await make_agent(shell=QUIET).run("Watch.")).outcome == "stalled"
    assert requests[-1].text.count(FEEDBACK) == 3


async def test_a_model_that_turns_to_other_work_has_recovered(run):
    assert len(await run(started(), lambda seen: [poll(seen)] * 7, *[shell("true")] * 6, shell=QUIET)) == 14


async def test_a_child_in_a_process_group_of_its_own_ends_too(run, work):
    await run(
        started(f"timeout 600 sh -c '{HOLD}' | cat"), lambda seen: wait_for((work / "started").exists) and "Left."
    )
    await until(lambda: not processes_in(work))


async def test_binary_output_is_summarised_and_escapes_count_against_the_bound(run):
    binary, quoted = await run(
        [shell("head -c 50000 /dev/zero"), shell("yes '\"' | head -n 50000", max_output_tokens=100)]
    )
    assert ("Binary output" in binary.output, len(quoted.output) < 750) == (True, True)
