"""The examples in the docs run, with a loopback provider in the place of the real one, and the site builds."""

import functools
import json
import os
import re
import subprocess
import sys
import threading
import tomllib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema_rs
import pytest
from helpers import require_program

from manual import site
from manual.generated import FILES
from manual.site import FENCE, LINK, PAGES
from manual.source import REFRESH, ROOT, anchor
from turnwheel import UsageError
from turnwheel.manifest.schema import read_layer
from turnwheel.testing import call

SCHEMA = jsonschema_rs.Draft7Validator(json.loads((ROOT / "docs/turnwheel.schema.json").read_text()))


def examples(language):
    """Those that stand alone. A block that names a file is a part of something else."""
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


def follow(text, folder):
    """Save each block that names a file, and type each `$` line. In what it is to print, `...` stands for anything."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for block in FENCE.finditer(text):
        if block["file"]:
            (folder / block["file"]).write_text(block["body"])
        typed = re.split(r"^\$ ", block["body"], flags=re.MULTILINE)[1:] if block["language"] == "console" else []
        for command, _, expected in (each.partition("\n") for each in typed):
            both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
            printed = subprocess.run(["bash", "-c", command], cwd=folder, env=environment, check=False, **both).stdout
            printed = re.sub(r"(?m)^.*Landlock.*\n", "", printed)  # where bubblewrap is missing
            pattern = ".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n|\.\.\.", expected)))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"$ {command}\n{printed}"


def test_the_tutorial_prints_what_it_shows(work):
    follow((ROOT / "docs/tutorial.md").read_text(), work)


def test_the_terminal_tutorial_prints_what_it_shows(work, provider, monkeypatch):
    """The script is what the embedded model does."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    read, write = call("read_file", path="notes.txt"), call("write_file", path="packing.txt", content="umbrella")
    provider.script(read, "The ferry leaves at 9:40 from pier 6.", write, "It is created.", read, "I cannot read it.")
    provider.allow_rewrite()  # the last session opens as the first did
    text = (ROOT / "docs/tutorial-terminal.md").read_text()
    follow(text.replace("--model local", "--model anthropic:claude-sonnet-5-5"), work)
    assert len(provider.requests) == 6


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, provider, work, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    provider.script(then="Done.")
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], cwd=work, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_excerpts_are_from_the_examples_that_they_name():
    blocks = [block for page in PAGES for block in FENCE.finditer(page.read_text())]
    excerpts = [(block["file"], block["body"]) for block in blocks if block["file"].startswith("examples/")]
    assert excerpts
    assert [(file, text) for file, text in excerpts if text not in (ROOT / file).read_text()] == []


@pytest.mark.parametrize("text", examples("toml"))
def test_manifest_examples_are_valid(text, work):
    (work / "turnwheel.toml").write_text(text)
    assert read_layer(work / "turnwheel.toml").table
    SCHEMA.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "limit.steps = 5",
        "limits.steps = 'five'",
        "permissions = 'full'",
        "permissions.mode = 'free'",
        "model.api_key = 'secret'",
        "model.price.input = 3",
        "alternates.fast.nam = 'local'",
        "hooks.Stop = [{ matcher = 'grep' }]",
        "hooks.Halt = [{ command = 'true' }]",
        "store = 'sessions.db'",
    ],
)
def test_the_schema_refuses_what_the_command_does(text, work):
    (work / "turnwheel.toml").write_text(text)
    with pytest.raises(UsageError):
        read_layer(work / "turnwheel.toml")
    assert not SCHEMA.is_valid(tomllib.loads(text))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_generated_files_are_fresh(file):
    if file.read_text() != FILES[file]():
        pytest.fail(f"{file.relative_to(ROOT)} is stale. Run {REFRESH}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    @functools.cache
    def anchors(linked):
        return [*map(anchor, re.findall(r"^#+ (.*)", FENCE.sub("", linked.read_text()), re.MULTILINE))]

    for target, heading in LINK.findall(page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not heading or heading in anchors(linked), f"{target}#{heading}"


def test_the_index_lists_every_page():
    listed = [ROOT / path for pages in site.contents().values() for path in pages.values()]
    assert sorted([site.INDEX, *listed]) == sorted(PAGES[1:])


@pytest.mark.live
def test_the_site_builds_and_can_be_searched(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    assert site.run(tmp_path / "site", "build", "--strict") == 0
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site/html")
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hosts, home = set(), f"127.0.0.1:{server.server_port}"
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        page.goto(f"http://{home}/docs/how-to/documents.html")
        page.get_by_role("link", name="invoices.py").first.click()
        expect(page.locator("article")).to_contain_text("class Invoice(BaseModel)", timeout=30_000)
        page.get_by_role("button", name="Search").click()
        page.get_by_placeholder("Search").fill("daily_usd")
        expect(page.locator("a[href*='settings.html'][href$='#limits']").first).to_be_visible(timeout=30_000)
        server.shutdown()
    assert hosts == {home}
