import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from turnwheel import Agent
from turnwheel.cli.group import turnwheel
from turnwheel.manifest.schema import Manifest
from turnwheel.testing import ScriptedModel


def test_help_names_every_command_and_imports_nothing_heavy(cli):
    command = [sys.executable, "-X", "importtime", "-m", "turnwheel", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert sorted(re.findall(r"^  (?!turnwheel)(\S+) +[A-Z]", done.stdout, re.MULTILINE)) == sorted(turnwheel.commands)
    assert cli("help").stdout == done.stdout
    assert max(map(len, done.stdout.split("\n"))) < 80
    assert not re.search(r"\| +(click|rich|prompt_toolkit|asyncio|msgspec)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("arguments", [["--help"], ["sessions", "--json"]])
def test_a_closed_pipe_is_no_error(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-E", "-m", "turnwheel", *arguments]  # -E, lest PYTHONUNBUFFERED hide a fault
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ('"$@" sessions --json <&- >&-', 0, ""),
        ('"$@" --help 1</dev/null', 1, r"turnwheel: .*Bad file descriptor\n"),
        ('rmdir "$PWD"; "$@" init', 1, r"turnwheel: The current folder has been removed.*\n"),
    ],
)
def test_odd_surroundings_give_no_traceback(work, script, status, message):
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "turnwheel"]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    assert (done.returncode, bool(re.fullmatch(message, done.stderr))) == (status, True), done.stderr


def test_without_a_terminal_nothing_is_asked(cli, inline, provider, work):
    provider.script("Hello.")
    assert "turnwheel run -" in cli(status=2).stderr
    assert cli("Say hello", *cli.model(), "--mode", "full").stdout == "Hello.\n"
    assert "No such command" in inline("sesions", status=2).stderr
    (work / "turnwheel.toml").write_text('[permissions]\nmode = "full"\n')
    assert "turnwheel trust" in cli("chat", "Go", *cli.model(), status=2).stderr


def test_init_writes_a_manifest_whose_every_line_is_valid(cli, inline, provider, work):
    inline("init")
    text = (path := work / "turnwheel.toml").read_text()
    provider.script("Done.")
    cli.run("It needs no trust.")
    path.write_text(uncommented := re.sub(r"(?m)^# (?=\w+ = )", "", text))
    assert tomllib.loads(uncommented)["limits"]["usd"] == Agent.from_file(path).limits.usd
    assert "left alone" in inline("init", status=2).stderr
    assert path.read_text() == uncommented


def test_bash_completes_commands_flags_and_sessions(cli, tmp_path):
    Agent(ScriptedModel("Done."), store=cli.home / "sessions.db").run_sync("Go.", session_id="trip")
    (program := tmp_path / "turnwheel").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m turnwheel "$@"\n')
    program.chmod(0o755)
    script = """
    eval "$(turnwheel completion bash)"
    try() {
        COMP_WORDS=(turnwheel "$@") COMP_CWORD=$# COMPREPLY=()
        _turnwheel_completion turnwheel; echo "${COMPREPLY[@]}"
    }
    try rew; try --max-s; try --mode re; try show tr
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True, env=environment)
    assert done.stdout.split("\n") == ["rewind", "--max-steps", "read-only", "trip", ""]


def test_the_reference_names_every_command_and_table():
    for file, names in (("cli.md", turnwheel.commands), ("settings.md", Manifest.__struct_fields__)):
        page = (Path(__file__).parents[2] / "docs" / file).read_text()
        assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_a_refused_lease_leaves_no_new_session_and_keeps_an_old_one(cli, inline):
    inline("lease", "old", "read_file")
    for name in ("old", "new"):
        assert "is new" not in inline("lease", name, "read_file", "--seconds", -1, status=2).stderr
    assert [each["id"] for each in json.loads(inline("sessions", "--json").stdout)] == ["old"]
