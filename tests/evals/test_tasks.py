"""The project's own tasks, and the script that compares runtimes on them."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import Process, require_program, shell, shell_result

from evals import compare
from turnwheel import Agent
from turnwheel.evals import evaluate, read_cases
from turnwheel.testing import ScriptedModel, call

FOLDER = Path(__file__).parents[2] / "evals"
CASES = [case for name in compare.SETS for case in read_cases(FOLDER / f"{name}.toml")]
SOLUTIONS = tomllib.loads((FOLDER / "solutions.toml").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
async def test_a_task_fails_untouched_and_passes_when_solved(case):
    idle = ScriptedModel(case.prompt)  # which also shows that the prompt does not give the answer away
    solver = ScriptedModel(shell(SOLUTIONS[case.name]), lambda seen: shell_result(seen.results[-1])["output"] or "Done")
    report = await evaluate({"idle": Agent(idle), "solver": Agent(solver, permissions="full")}, [case])
    assert [(each.status, each.steps) for each in report.attempts] == [("failed", 1), ("passed", 2)], report.attempts


@pytest.mark.xdist_group("upgrade")  # whose worker has compiled the first release
async def test_both_runtimes_are_run_and_a_task_set_aside_is_not_named(provider, tmp_path, first_source, capsys):
    [case] = [each for each in CASES if each.name == "edit-debug"]
    edit = call("edit_file", path="settings.ini", old="true", new="false")
    provider.allow_rewrite()
    provider.script(edit, "Done.", "No.")
    agents = dict(compare.contenders(provider.base_url(), "a-key-for-this-test", 0.0, tmp_path))
    del agents["bare"]  # it does not stream, and this provider insists
    require_program("bwrap")
    await compare.compare(agents, "aside", [case], 1, tmp_path)
    shown = capsys.readouterr()
    assert ("| main | 1/1 | 100% |" in shown.out, "| release | 0/1 | 0% |" in shown.out) == (True, True)
    assert case.name not in shown.out + shown.err


@pytest.mark.live
@pytest.mark.timeout(900)
def test_all_three_get_a_verdict_from_the_embedded_model(work):
    require_program("bwrap")
    done = Process([sys.executable, FOLDER / "compare.py", "run-script"], work)
    done.child.stdin.close()
    assert re.findall(r"\| (\w+) \| [01]/1 ", done.wait(seconds=900).stdout) == ["main", "release", "bare"]
