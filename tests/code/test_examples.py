"""The examples run as their own comments say."""

import subprocess
import sys
from pathlib import Path

from turnwheel.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_code_mode(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    code = """\
from collections import Counter
errors = Counter([line.split()[1] for line in log.splitlines() if 'ERROR' in line])
FINAL(owner_of(service=errors.most_common(1)[0][0]))"""
    provider.script(call("run_code", code=code))
    printed = subprocess.check_output([sys.executable, EXAMPLES / "code_mode.py"], text=True)
    assert printed.splitlines()[0] == "Payments"


def test_plan_then_act(cli, provider):
    requests = provider.script("1. Write a.", call("write_file", path="a", content=""), "Written.", "Checked.")
    cli("orchestrator", "add", EXAMPLES / "orchestrators/plan_then_act.py")
    assert cli.run("Write a.").result["text"] == "Checked."
    assert [request.may_call for request in requests] == [False, True, True, True]
    assert requests[-1].items[-1].text.endswith("answer.\n\n1. Write a.")


def test_until_green(cli, provider, work):
    (work / "test_a.py").write_text("import a, unittest\nclass A(unittest.TestCase):\n    def test(self): pass")
    provider.script("Done.", "Sure.", call("write_file", path="a.py", content=""), "Green.")
    result = cli.run("Make the tests pass.", "--agent", EXAMPLES / "finishing/until_green.toml").result
    assert (result["text"], result["done_check"]) == ("Green.", True)


def test_review(cli, provider):
    def reply(request):
        if "delegate" not in request.tools:
            return f"I have {len(request.tools)} tools."
        tasks = [call("delegate", task=f"Review the {member}.", member=member) for member in ("bugs", "docs")]
        return request.items[-1].text if request.results else tasks

    provider.allow_rewrite(float("inf"))
    provider.script(then=reply)
    text = cli.run("Review.", "--agent", EXAMPLES / "team/review.toml").result["text"]
    assert (text.count("answered:"), "I have 4 tools." in text) == (2, True)
