import json
from decimal import Decimal

import pytest
from commands import held
from plain_mcp import Plain

from turnwheel import Agent, Price, Usage
from turnwheel.reports.diagnosis import diagnose
from turnwheel.reports.recording import load
from turnwheel.testing import Error, Raw, Reply, ScriptedModel, call


def read(name: str) -> str:
    if name.startswith("bad"):
        raise FileNotFoundError(name)
    return name


def reads(*names):
    return [call("read", name=name) for name in names]


async def findings(*steps, model=None, **options):
    model = model or ScriptedModel(*steps, then="Done.", price=Price(3, 15, 0.3, 3.75))
    async with Agent(model, tools=[read], **options) as agent:
        await agent.run("Go.", session_id="s")
        return diagnose(await load(agent.store, "s"))


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        ([Error(500), *reads("a", "bad1", "b", "bad2", "a", "bad3", "a")], {}, []),
        ([Error(400, "Retired.")], {}, ["failed_turn"]),
        ([], {"limits": {"tokens": 1}}, ["failed_turn"]),
        ([Reply("Half", end="length")], {}, ["truncated_answer"]),
        ([call("run_code", code="FINAL('')")], {"code": "tool"}, ["no_answer"]),
        (reads("bad1", "bad2", "bad3"), {}, ["repeated_tool_errors"]),
        (reads("bad", "a", "bad", "b", "bad"), {}, ["repeated_tool_errors"]),
        ([call("run_code", code=f"{n} / 0") for n in range(3)], {"code": "tool"}, ["repeated_code_errors"]),
        (reads("z", "a", "a", "a"), {}, ["loop"]),
        (reads("z", *"abc" * 3), {}, ["loop"]),
        (reads(*"ab" * 2, "a"), {}, []),
        (reads("a"), {"limits": {"steps": 2}}, ["too_many_steps"]),
    ],
)
async def test_each_fault_is_found_and_ordinary_work_is_not(steps, options, expected):
    assert [each.code for each in await findings(*steps, **options)] == expected


async def test_a_long_turn_is_found_even_within_its_limit(monkeypatch):
    monkeypatch.setattr("turnwheel.reports.diagnosis.MANY_STEPS", 3)
    assert await findings(*reads("a", "b")) == []
    assert [each.code for each in await findings(*reads("a", "b", "c"))] == ["too_many_steps"]


async def test_a_cache_break_has_its_cost():
    warm, cold = Usage(10_000, 5, 9000), Usage(11_000, 5, 0, 11_000)
    (found,) = await findings(Reply(calls=reads("a"), usage=warm), Reply("Done.", usage=cold))
    assert (found.code, found.step, found.cost_usd) == ("cache_break", 2, Decimal("0.03105"))  # 9,000 x (3.75 - 0.30)
    assert "lost 9,000 cached tokens, which cost $0.0310 more" in found.message


async def test_a_call_that_came_without_an_id(provider):
    delta = {"tool_calls": [{"index": 0, "function": {"name": "read", "arguments": '{"name": "a"}'}}]}
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": "tool_calls"}]}
    provider.script(*reads("b"), Raw([f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()]), "Done.")
    assert [(each.code, each.step) for each in await findings(model=provider.model())] == [("call_without_id", 2)]


async def test_a_childs_faults_are_its_parents_too():
    member = Agent(ScriptedModel(call("no_answer", reason="It is locked.")))
    (found,) = await findings(call("delegate", task="Open it.", member="m"), members={"m": member})
    assert (found.code, found.session_id != "s", "It is locked." in found.message) == ("no_answer", True, True)


def test_a_crash_and_a_lost_result_from_the_command_line(cli, inline, provider, work):
    provider.script("Hello.", held(), "Done.")
    cli.run("Hello.")
    clean = inline("doctor", "s")
    assert (clean.stdout, clean.stderr) == ("", "")
    process = cli.start("Go.")
    cli.until_held()
    process.kill()
    assert inline("doctor", "s", status=1).stdout.startswith("interrupted (turn 2)\n")
    cli.resume()
    assert [each["code"] for each in json.loads(inline("doctor", "s", "--json", status=1).stdout)] == [
        "call_without_result"
    ]
    lines = [line for line in inline("export", "s").stdout.splitlines(True) if '"tool_finished"' not in line]
    (work / "holed.jsonl").write_text("".join(lines))
    assert "The log has no result" in inline("doctor", inline("import", "holed.jsonl").stdout.strip(), status=1).stdout


def test_the_setup_is_checked_with_its_keys_and_servers_and_only_once_trusted(inline, work, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key := "sk-ant-0123456789abcdef")
    server = Plain(tmp_path / "server").offer("one", "two")
    (work / "turnwheel.toml").write_text(
        '[permissions]\nmode = "full"\n[alternates.fast]\nname = "groq:any"\n'
        '[mcp.absent]\ncommand = "no-such-program"\n'
        f"[mcp.good]\ncommand = {json.dumps(server.stdio()['command'])}\nargs = {json.dumps(server.stdio()['args'])}\n"
    )
    assert ("FAIL settings" in inline("doctor", status=1).stdout, server.heard("tools/list")) == (True, [])
    printed = inline("doctor", "--trust", "--json", status=1).stdout
    checks = {each["check"]: each for each in json.loads(printed)}
    assert [name for name, each in checks.items() if not each["ok"]] == ["alternates.fast", "mcp.absent"]
    assert (checks["mcp.good"]["detail"], checks["keys"]["detail"]) == ("2 tools", "found in ANTHROPIC_API_KEY")
    assert ("GROQ_API_KEY" in checks["alternates.fast"]["detail"], key in printed) == (True, False)
