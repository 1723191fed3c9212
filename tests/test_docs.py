"""The examples in the docs run, with a loopback provider in the place of the real one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from turnwheel.manifest.schema import read_layer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "AGENTS.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, provider, work, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    provider.script(then="Done.")
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], cwd=work, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("text", examples("toml"))
def test_manifest_examples_are_valid(text, work):
    (work / "turnwheel.toml").write_text(text)
    assert read_layer(work / "turnwheel.toml").table


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
