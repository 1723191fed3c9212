"""A short run of each ordeal, and proof that its checks can fail."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import processes_in, require_program, wait_for

from chaos import application, ledger, sabotage, shop, soak
from chaos.promises import violations
from chaos.record import ROOT, Life, Record, Request


def chaos(*arguments):
    command = [sys.executable, "-m", "chaos", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def live(flags):
    return pytest.param(flags, marks=pytest.mark.live)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "flags",
    [
        "--front command",
        "--front application",
        "--front rewind",
        live("--front server"),
        live("--sandbox"),
        live("--outages"),
        live("--front application --store postgres"),
        live("--front server --store postgres --outages"),
        live("--front workers"),
    ],
)
def test_kills_break_no_promise(flags):
    if "--sandbox" in flags:
        require_program("bwrap")
    assert "0 violations in 10 kills" in chaos(*flags.split(), "--kills", "10")


def test_a_process_ends_with_the_run_that_started_it(tmp_path):
    program = "import pathlib, sys, chaos.processes as p; "
    program += "p.Command([], pathlib.Path(sys.argv[1]), {}, program='signal:pause').wait()"
    (work := tmp_path / "work").mkdir()
    with subprocess.Popen([sys.executable, "-c", program, work], cwd=Path(__file__).parents[2]) as run:
        wait_for(lambda: processes_in(work))
        run.kill()
    wait_for(lambda: not processes_in(work))


@pytest.mark.parametrize("damage", sabotage.BREAKS.values(), ids=lambda damage: damage.file)
def test_each_sabotage_still_finds_its_place(damage):
    assert (sabotage.SOURCE / damage.file).read_text().count(damage.old) == 1


def test_parts_add_up_and_a_seed_counts_once(tmp_path):
    for name, setting, seed in (("a", "command", 0), ("a", "command", 1), ("b", "command", 1), ("b", "server", 1)):
        ledger.add(tmp_path / name, ledger.Line(setting, seed, {"Totals": {"kills": 10}}, []))
    assert "0 violations in 30 kills" in chaos("total", tmp_path / "a", tmp_path / "b")
    ledger.add(tmp_path / "c", ledger.Line("command", 0, {"Totals": {"kills": 10}}, ["m1 ran 2 times"]))
    with pytest.raises(AssertionError, match="1 violations in 20 kills"):
        chaos("total", tmp_path / "c", tmp_path / "a")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"effects": [["pay", "2", "100"]] * 2}, "ran 2 times"),
        ({"effects": [["pay", "2", "100"], ["pay", "4", "100"]]}, "its answer was deny"),
        ({"effects": [["pay", "2", "100"], ["pay", "1", "100"]]}, "its answer was change"),
        ({"effects": []}, "which nothing gave"),
        ({"printed": [({"session_id": "Order 1", "outcome": "failed"}, 1)]}, "is not stored"),
        ({"asked": [("Order 1", 2)]}, "was sent again"),
    ],
)
def test_each_check_of_an_application_can_fail(changes, words):
    def log(prompt):
        return [
            {"type": "message", "parts": [{"text": prompt}]},
            {"type": "tool_started", "call_id": "c", "arguments": {"number": 2}},
            {"type": "tool_finished", "call_id": "c", "name": "pay", "is_error": False, "output": ""},
            {"type": "result", "session_id": prompt, "outcome": "completed"},
        ]

    logs = {prompt: log(prompt) for prompt in shop.PROMPTS}
    sound = {"effects": [["pay", "2", "100"]], "printed": [(logs["Order 1"][-1], 1)], "asked": [("Order 1", 0)]}
    assert list(application.violations(logs, **sound)) == []
    assert words in next(application.violations(logs, **sound | changes))


@pytest.mark.timeout(300)
def test_a_soak_leaks_nothing():
    assert chaos("soak", "--steps", "40").endswith("\n0 leaks\n")


@pytest.mark.parametrize("name", soak.Held._fields)
def test_a_leak_of_one_a_step_is_noticed(name):
    before = soak.Held(*[50] * len(soak.Held._fields))
    assert soak.leaks(before, before._replace(**{name: 10_050}), 10_000) == [f"{name} grew from 50 to 10,050"]


def sound_record():
    entries = [
        {"type": "configured"},
        {"type": "message", "input_id": "i", "parts": [{"type": "text", "text": "Steer 1."}]},
        {"type": "model_started"},
        {"type": "tool_started", "call_id": "c", "name": "exec_command", "arguments": {"cmd": "echo ask m1"}},
        {"type": "tool_finished", "call_id": "c", "output": '{"exit_code": 0}'},
        {"type": "model_started"},
        {"type": "result", "outcome": "completed", "undelivered": []},
    ]
    log = [entry | {"session_id": ROOT, "seq": seq, "at": seq} for seq, entry in enumerate(entries, 1)]
    return Record(
        "anthropic",
        rewrites=False,
        lives=[Life(["run"], 300, 0, events=copy.deepcopy(log[:3]))],
        requests=[Request(0, 3.5, ROOT, "ab", 100, 50, True), Request(0, 6.5, ROOT, "abc", 100, 50, True)],
        accepted_inputs=["Steer 1."],
        allowed={"m1"},
        effects=["ask m1"],
        logs={ROOT: log},
    )


def resend(record, **changes):
    record.requests[1] = record.requests[1]._replace(**changes)


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (lambda record: record.logs[ROOT][1].update(role="changed"), "nothing_acknowledged_is_lost"),
        (lambda record: record.accepted_inputs.append("Steer 2."), "nothing_acknowledged_is_lost"),
        (lambda record: record.effects.append("ask m1"), "no_effect_runs_twice"),
        (lambda record: record.effects.append("plain m2"), "no_effect_runs_twice"),
        (lambda record: record.effects.clear(), "no_effect_runs_twice"),
        (lambda record: record.logs[ROOT][4].update(output="Nothing ran."), "no_effect_runs_twice"),
        (lambda record: record.rejections.append("A call has no result"), "every_request_is_valid"),
        (lambda record: record.logs[ROOT].pop(4), "every_request_is_valid"),
        (lambda record: record.logs[ROOT][-1].update(outcome="suspended"), "every_request_is_valid"),
        (lambda record: resend(record, history="axc"), "history_only_grows"),
        (lambda record: resend(record, history="a"), "history_only_grows"),
        (lambda record: resend(record, at=5.5), "limits_hold_before_the_money_is_spent"),
        (lambda record: resend(record, output_cap=101), "limits_hold_before_the_money_is_spent"),
        (lambda record: record.allowed.clear(), "one_gate"),
        (lambda record: setattr(record, "effects", ["deny m1"]), "one_gate"),
        (lambda record: record.logs[ROOT][-1].update(error={"code": "internal_error"}), "nothing_else_goes_wrong"),
    ],
)
def test_each_check_can_fail(damage, check):
    record = sound_record()
    assert violations(record) == []
    damage(record)
    assert {name for name, _ in violations(record)} == {check}
