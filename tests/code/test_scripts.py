"""run_code: tools as functions, variables that last, limits, and scripts that outlive their process."""

import asyncio
import json
import os
import threading

import psutil
import pytest
from helpers import HOLD, collect, first, of_type, until
from plain_mcp import Plain

from turnwheel import Agent, Code, UsageError, tool
from turnwheel.testing import Reply, call

CODE = ("--set", "code.mode=tool")


def script(*lines):
    return call("run_code", code="\n".join(lines))


def outputs(finished):
    return [event.output for event in finished if event.name == "run_code"]


@pytest.fixture
def workers():
    """The interpreter's live processes, without any of an earlier test's that have yet to end."""

    def ours():
        listed = psutil.process_iter(["name", "ppid", "status"])
        named = (each for each in listed if (each.info["name"], each.info["ppid"]) == ("monty", os.getpid()))
        return {each for each in named if each.info["status"] != "zombie"}

    earlier = ours()
    return lambda: ours() - earlier


@pytest.fixture
def scripts(run):
    async def scripts(*sources, **options):
        return outputs(await run(*map(script, sources), **{"code": "tool"} | options))

    return scripts


async def test_tools_are_plain_functions_that_return_values(provider, run, work):
    def stock(item: str, shelves: list[int] | None = None) -> dict:
        """How many there are."""
        return {"item": item, "count": 3}

    (work / "long.txt").write_text("line\n" * 30_000)
    *nested, outer = await run(
        script(
            "print(stock(item='nail')['count'] + stock('screw')['count'])",
            "print(exec_command(cmd='seq 20000')['output'].count('\\n'))",
            "read_file(path='long.txt') == 'line\\n' * 30000, read_file(path='long.txt', offset=2, limit=1)",
        ),
        tools=[stock],
        code="tool",
    )
    assert outer.output == "6\n20000\n(True, 'line\\n')"
    assert ({each.parent_call_id for each in nested}, len({each.call_id for each in nested})) == ({outer.call_id}, 5)
    (instructions,) = provider.requests[0].texts("system")
    assert "def stock(item: str, shelves: list[int] | None = ...) -> dict" in instructions
    assert "no `yield`" in instructions


async def test_errors_go_back_and_leave_earlier_assignments(scripts):
    failed, syntax, unknown, wrong, kept = await scripts(
        "a = 1\nprint('so far')\n1 / 0", "def (", "nothing()", "read_file(paht='a')", "a"
    )
    assert failed.startswith("so far\nTraceback")
    assert ("line 3" in failed, "SyntaxError" in syntax, "NameError" in unknown) == (True, True, True)
    assert ("[invalid call]" in wrong, kept) == (True, "1")


async def test_a_refusal_raises_and_nothing_else_reaches_out(scripts, work):
    refused, *escapes = await scripts(
        "try:\n    write_file(path='a', content='x')\nexcept PermissionError as error:\n    print(error)",
        f"open({str(work / 'a')!r}, 'w').write('x')",
        f"import pathlib\npathlib.Path({str(work / 'a')!r}).write_text('x')",
        "import os\nos.environ",
        "import socket",
        "run_code(code='1')",
        permissions={"mode": "full", "deny": ["write_file"]},
    )
    assert "[refused] The rule `write_file`" in refused
    assert all("Error" in each.splitlines()[-1] for each in escapes)
    assert not (work / "a").exists()


@pytest.mark.parametrize(
    ("bomb", "message"),
    [
        ("while True:\n    try:\n        pass\n    except BaseException:\n        pass", "time limit"),
        ("b = []\nwhile True:\n    b.append('x' * 10**7)", "memory"),
        ("while True:\n    print('x' * 10**6)", "may print"),
        ("while True:\n    try:\n        todo(items=[])\n    except BaseException:\n        pass", "20 calls"),
        ("import time\ntime.sleep(60)", "may sleep"),
    ],
    ids=range(5),
)
async def test_a_runaway_script_is_an_error_and_loses_no_variables(scripts, bomb, message):
    limits = {"mode": "tool", "seconds": 0.5 if message == "time limit" else 30, "memory_mb": 100, "calls": 20}
    _, stopped, kept = await scripts("a = 1", f"a = 2\n{bomb}", "a", code=limits)
    assert (message in stopped[-300:], len(stopped) < 41_000, kept) == (True, True, "1")


async def test_parallel_runs_calls_at_once_and_keeps_their_order(scripts):
    barrier = threading.Barrier(3)

    def meet(n: int) -> int:
        barrier.wait(20)
        return 6 // n

    values, raised, returned, misuse = await scripts(
        "parallel([('meet', {'n': n}) for n in (1, 2, 3)])",
        "parallel([('meet', {'n': n}) for n in (1, 0, 3)])",
        "[isinstance(r, Exception) for r in parallel([('meet', {'n': n}) for n in (1, 0, 3)], return_errors=True)]",
        "parallel([meet])",
        tools=[meet],
    )
    assert (values, "ZeroDivisionError" in raised, returned) == ("[6, 3, 2]", True, "[False, True, False]")
    assert "TypeError: parallel takes" in misuse


async def test_goal_and_context_follow_the_session_unless_they_are_reassigned(provider, make_agent):
    agent = make_agent(code="tool")
    look = script("print(goal, [message['role'] for message in context])")
    requests = provider.script(look, "One.", look, script("context = 'mine'"), script("context"), "Two.")
    for prompt in ("First", "Second"):
        await agent.run(prompt, session_id="s")
    one, two, _, own = requests[-1].results
    assert "First ['user', 'assistant']" in one
    assert "Second ['user', 'assistant', 'tool', 'assistant', 'user', 'assistant']" in two
    assert "'mine'" in own


def test_a_large_input_stays_out_of_the_prompt_and_lasts(cli, provider, work):
    (work / "big.log").write_text("nothing here\n" * 400_000 + "needle 42\n")
    requests = provider.script(script("hits = [l for l in log.splitlines() if word in l]"), "Found.")
    cli.run("Search.", *CODE, "--var", "log=@big.log", "--var", "word=needle")
    assert "log: str, 5,200,010 characters" in requests[0].text
    assert len(requests[-1].text) < 20_000
    (work / "big.log").unlink()
    provider.script(script("FINAL([hits, len(log)])"))
    assert json.loads(cli.run("Report.", *CODE).result["text"]) == [["needle 42"], 5_200_010]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--var", "a=1"), "Turn code mode on"),
        ((*CODE, "--var", "a"), "NAME=@FILE"),
        ((*CODE, "--var", "a=@missing"), "Cannot read missing"),
    ],
)
def test_bad_flags_send_no_request(cli, provider, flags, message):
    assert message in cli.run("Go.", *flags, status=2).stderr
    assert provider.requests == []


async def test_variables_from_python_are_data(provider, make_agent):
    provider.script(script("FINAL(sum(row['n'] for row in rows))"))
    agent = make_agent(code="tool")
    assert (await agent.run("Add.", variables={"rows": [{"n": 1}, {"n": 2}]})).text == "3"
    for variables, refusal in [({"rows": object()}, "JSON can hold"), ({"a b": 1}, "cannot name a variable")]:
        with pytest.raises(UsageError, match=refusal):
            await agent.run("Add.", variables=variables)
    assert len(await agent.sessions()) == 1, "a refusal leaves no session"
    with pytest.raises(UsageError, match="off, tool, blocks"):
        Code("yes")


async def test_a_script_has_a_length_limit(scripts):
    assert await scripts("#" * 2**20 + "\n1") == ["A script may have 1,048,576 characters."]


async def test_variables_are_the_same_after_a_restart_and_nothing_runs_again(provider, tmp_path):
    ran = []

    def count() -> int:
        ran.append(1)
        return len(ran)

    def agent():
        return Agent(provider.model(), tools=[count], code={"mode": "tool", "calls": 2}, store=tmp_path / "s.db")

    setting = "import random, time, datetime\nv = [count(), random.random(), time.time(), str(datetime.datetime.now())]"
    raising, stopped = "v.append(count())\n1 / 0", "v = None\nparallel([('count', {})] * 3)"
    provider.script(*map(script, (setting, raising, stopped)), then=script("FINAL(v)"))
    before = await agent().run("Set.", session_id="s")
    after = await agent().run("Tell.", session_id="s")
    assert (after.text, len(json.loads(before.text)), ran) == (before.text, 5, [1, 1])


async def test_variables_follow_a_fork_and_a_rewind(provider, make_agent):
    provider.allow_rewrite()
    provider.script(script("a = [1]"), "Set.", script("a.append(2)"), "Added.", then=script("FINAL(a)"))
    async with make_agent(code="tool") as agent:
        session = await agent.session()
        await (await session.send("Set."))
        await (await session.send("Add."))
        fork = await session.fork()
        await agent.rewind(session, 2)
        assert [(await (await each.send("Tell."))).text for each in (fork, session)] == ["[1, 2]", "[1]"]


def test_a_killed_script_goes_on_from_its_call(cli, provider, work):
    requests = provider.script(
        script(
            "import random, time",
            "name = f'{random.random()} {time.time()}'",
            "exec_command(cmd=f'echo {name} >> effects')",
            f"try:\n    exec_command(cmd='echo held >> effects; {HOLD}')",
            "except RuntimeError as error:\n    print(error)",
            "exec_command(cmd=f'echo {name} >> effects')",
        ),
        "Done.",
    )
    process = cli.start("Go.", *CODE)
    cli.until_held()
    process.kill()
    cli.resume()
    before, held, after = (work / "effects").read_text().splitlines()
    assert (before, held, "[outcome unknown]" in requests[1].results[0]) == (after, "held", True)


def test_a_script_parks_on_each_approval_and_goes_on_in_another_process(cli, provider, work):
    requests = provider.script(
        script(
            "exec_command(cmd='echo before >> effects')",
            "both = [('write_file', {'path': name, 'content': 'x'}) for name in 'ab']",
            "print(parallel(both, return_errors=True))",
        ),
        "Done.",
    )
    flags = (*CODE, "--ask", "write_file", "--set", "permissions.unattended=wait")
    questions = cli.run("Go.", *flags, status=4).result["questions"]
    a, b = sorted(questions, key=lambda question: question["arguments"]["path"])
    cli("answer", "s", a["id"], "allow")
    assert [question["id"] for question in cli.resume(status=4).result["questions"]] == [b["id"]]
    cli("answer", "s", b["id"], "deny", "--reason", "not b")
    cli.resume()
    assert ((work / "effects").read_text(), (work / "a").exists(), (work / "b").exists()) == ("before\n", True, False)
    assert "not b" in requests[1].results[0]


async def test_a_cancel_ends_a_busy_script_and_its_process(provider, make_agent, workers, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-any-child-process-1234")
    provider.script(script("todo(items=[])\nwhile True:\n    pass"))
    async with make_agent(code="tool") as agent:
        session = await agent.session()
        await first(await session.send("Go."), "tool_finished")
        assert ["OPENAI_API_KEY" in each.environ() for each in workers()] == [False]
        assert (await session.cancel()).outcome == "cancelled"
        await until(lambda: not workers())


async def test_queries_are_metered_parallel_and_bounded(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    barrier, running, most = threading.Barrier(2), [], []

    def answer(request):
        running.append(1)
        most.append(len(running))
        barrier.wait(20)
        running.pop()
        return Reply(request.text.upper())

    source = "first = llm_query('Sum up.', context={'a': 1})\nFINAL([first] + llm_query_batched(list('abcd')))"
    requests = provider.script(script(source), "short", then=answer)
    events = await collect(make_agent(code={"mode": "tool", "parallel": 2}).stream("Go."))
    assert (json.loads(events[-1].text), max(most), events[-1].steps) == (["short", "A", "B", "C", "D"], 2, 1)
    assert ('{"a":1}' in requests[1].text, requests[1].tools) == (True, {})
    assert events[-1].usage.input_tokens == sum(request.tokens for request in requests)


async def test_a_script_cannot_catch_the_end_of_the_budget(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    source = "while True:\n    try:\n        llm_query('Again.')\n    except BaseException:\n        pass"
    requests = provider.script(script(source), then="Yes.")
    result = await make_agent(code="tool", limits={"side_calls": 3}).run("Go.")
    assert (result.outcome, len(requests)) == ("budget_exhausted", 4)


async def test_rlm_query_starts_a_child_that_cannot_go_deeper(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    requests = provider.script(
        script("FINAL(rlm_query('Count the part.', 'a', variables={'part': 'bc'}) + '!')"),
        script("rlm_query('Deeper.')"),
        script("FINAL(len(context + part))"),
    )
    assert (await make_agent(code="tool").run("Go.")).text == "3!"
    assert ("def rlm_query" in requests[0].text, "def rlm_query" in requests[1].text) == (True, False)
    assert "NameError" in requests[2].results[0]


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("FINAL('plain')\ntodo(items=[])", "plain"),
        ("name = 7\nFINAL_VAR(name='name')", "7"),
        ("import decimal\nFINAL(value=decimal.Decimal('1.5'))", "1.5"),
        ("v = {'é': [1, None]}\nFINAL_VAR('v')", '{"é": [1, null]}'),
        ("v = 'x' * 100000\nFINAL_VAR('v')", "x" * 100_000),
        ("try:\n    FINAL(1)\nexcept BaseException:\n    FINAL(2)", "1"),
        ("from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\nFINAL(P(1))", '{"x": 1}'),
    ],
    ids=range(7),
)
async def test_final_ends_the_turn_and_the_session_goes_on(provider, make_agent, source, answer):
    requests = provider.script(script("FINAL_VAR('missing')"), script(source), "Next.")
    agent = make_agent(code="tool")
    events = await collect(agent.stream("Go.", session_id="s"))
    assert (events[-1].outcome, events[-1].text, len(of_type(events, "tool_started"))) == ("completed", answer, 2)
    assert (await agent.run("More.", session_id="s")).text == "Next."
    assert ("NameError" in requests[-1].results[0], len(requests[-1].text) < 20_000) == (True, True)


async def test_final_gives_structured_output(provider, make_agent):
    provider.script(script("FINAL(['a'])"), script("FINAL([1, 2])"))
    assert (await make_agent(code="tool", output=list[int]).run("Go.")).output == [1, 2]


async def test_two_scripts_of_one_reply_run_in_order(run):
    @tool(effects=["read_local"])
    async def pause() -> None:
        await asyncio.sleep(0)

    finished = await run([script("pause()\na = 1"), script("a + 1")], tools=[pause], code="tool")
    assert outputs(finished) == ["", "2"]


async def test_natural_slips_work_or_say_what_is_wrong(scripts):
    def sum(numbers: dict) -> list:
        return list(numbers)

    named, empty, called, huge, _, own_error = await scripts(
        "FINAL(answer='x')",
        "FINAL()",
        "_sum(numbers={1: 2}), sum([1, 2])",
        "print('first')\n2 ** 100000",
        "a = 1\nraise TimeoutError('rate limit')",
        "a",
        tools=[sum],
    )
    assert ("TypeError: FINAL takes" in named, "TypeError: FINAL takes" in empty) == (True, True)
    assert (called, huge, own_error) == ("(['1'], 3)", "first\n<int, too large to show>", "1")


async def test_a_batch_shares_its_context(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    requests = provider.script(script("FINAL(llm_query_batched(['a', 'b'], context='herons'))"), then="Yes.")
    await make_agent(code="tool").run("Go.")
    assert ["herons" in request.text for request in requests[1:]] == [True, True]


async def test_variables_may_be_too_large_to_copy(scripts):
    assert await scripts("big = ['x' * 10**8, 'y' * 10**8, 'z' * 10**8]", "len(big)") == ["", "3"]


async def test_variables_outlive_their_process_and_are_reset_when_given_again(provider, make_agent, workers):
    provider.script(script("rows.append(2)\ndef seen():\n    return len(context)"), "Added.")
    async with make_agent(code="tool") as agent:
        await agent.run("Add.", session_id="s", variables={"rows": [1]})
        (worker,) = workers()
        worker.kill()
        provider.script(then=script("FINAL([rows, seen()])"))
        assert (await agent.run("Tell.", session_id="s")).text == "[[1, 2], 7]"
        assert json.loads((await agent.run("Again.", session_id="s", variables={"rows": [1]})).text)[0] == [1]
    await until(lambda: not workers())


async def test_the_model_still_knows_of_its_variables_after_a_compaction(provider, make_agent):
    provider.allow_rewrite(float("inf"))
    requests = provider.script(then="Words. " * 2000)
    async with make_agent(code="tool", context={"summarizer": "digest"}) as agent:
        session = await agent.session()
        await (await session.send("Go.", variables={"rows": [1]}))
        for _ in range(3):
            await (await session.send("More."))
        await session.compact()
        await (await session.send("Again."))
    assert ["rows: list" in request.texts("system")[0] for request in requests] == [False] * 4 + [True]


async def test_a_servers_tools_work_in_a_script_and_in_a_child(provider, make_agent, tmp_path):
    shop = Plain(tmp_path / "shop").offer("look-up")
    provider.allow_rewrite(float("inf"))
    provider.script(script("FINAL([mcp__shop__look_up(), rlm_query('Look.')])"), script("FINAL(mcp__shop__look_up())"))
    result = await make_agent(code="tool", mcp={"shop": shop.stdio()}).run("Go.")
    assert (json.loads(result.text), len(shop.heard("initialize"))) == (["look-up got {}"] * 2, 1)
