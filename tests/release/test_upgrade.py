"""The first release, as git has it, leaves work unfinished in a store. This one goes on with it."""

import contextlib
import json
import sqlite3

import pytest
from backends import postgres  # noqa: F401
from commands import held
from helpers import PNG, shell, wait_for

from turnwheel.testing import call

pytestmark = pytest.mark.xdist_group("upgrade")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def stored_format(request, cli, monkeypatch):
    """Has the commands use each kind of store, and tells which format that store says that it is in."""
    if request.param == "postgres":
        server = request.getfixturevalue("postgres")
        monkeypatch.setenv("TURNWHEEL_STORE", url := f"{server.new_database()}?lease_seconds=2")
        return lambda: server.sql("SELECT format FROM turnwheel.about", url)[0][0]

    def version():
        with contextlib.closing(sqlite3.connect(cli.home / "sessions.db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    return version


def test_a_parked_approval_goes_on_and_only_a_write_raises_the_format(
    cli, provider, work, first_release, stored_format
):
    (work / "a.txt").write_text("one\n")
    provider.script(shell("echo no"), call("edit_file", path="a.txt", old="one", new="two"), "Done.")
    with first_release():
        flags = ["--set", "permissions.unattended=wait", "--deny", "exec_command"]
        [question] = cli.run("Edit.", *flags, mode="ask", status=4).result["questions"]
        cli("answer", "s", question["id"], "allow")
        cli("steer", "s", "And be brief.")

    exported = cli("export", "s")
    assert [each["status"] for each in exported.events("tool_finished")] == ["refused"]
    assert "✗ exec_command echo no" in cli("show", "s").stdout
    assert cli("sessions").stdout
    assert stored_format() == 1

    result = cli.resume().result
    assert (result["outcome"], result["refused_calls"], (work / "a.txt").read_text()) == ("completed", 1, "two\n")
    assert provider.requests[-1].tail == ["And be brief."]
    assert stored_format() == 2
    with first_release():
        assert "newer Turnwheel" in cli("sessions", status=None).stderr


def test_a_crashed_turn_goes_on_and_can_be_rewound(cli, provider, work, first_release, stored_format):
    (work / "dot.png").write_bytes(PNG)
    provider.script(call("write_file", path="a.txt", content="one"), "Written.", held("echo once >> b.txt"), "Done.")
    with first_release():
        cli.run("Write.", "--image", "dot.png")
        process = cli.start("Run.")
        cli.until_held()
        wait_for(lambda: any(each["topic"] == "commands" for each in process.events("record")))  # just after its start
        process.kill()

    wait_for(lambda: "interrupted" in cli("sessions").stdout)
    assert cli.resume().result["outcome"] == "completed"
    assert provider.requests[-1].results[-1].startswith("[outcome unknown]")
    assert "These commands were lost" in provider.requests[-1].tail[0]
    assert (work / "b.txt").read_text() == "once\n"
    cli("rewind", "s", "--to-turn", "1", "--force")
    assert [path.name for path in work.glob("*.txt")] == []


def test_a_rewind_is_undone(cli, provider, work, first_release, stored_format):
    provider.script(call("todo", items=[{"text": "Write"}]), call("write_file", path="a.txt", content="one"), "Done.")
    with first_release():
        cli.run("Write.")
        cli("rewind", "s", "--to-turn", "1")
    assert not (work / "a.txt").exists()
    cli("rewind", "s", "--undo")
    assert (work / "a.txt").read_text() == "one"
    plans = [each for each in cli("export", "s").events("record") if each["topic"] == "plan"]
    assert {each["owner"] for each in plans} == {"turnwheel"}
    assert plans[-1]["value"] == [{"text": "Write", "status": "pending"}]


def test_an_export_is_imported_whole(cli, provider, work, first_release):
    provider.script(call("read_file", path="none.txt"), call("no_such_tool"), "Done.")
    with first_release():
        cli.run("Read.")
        (work / "s.jsonl").write_text(old := cli("export", "s").stdout)
        cli("delete", "s")
    assert cli("import", "s.jsonl").stderr == ""
    new = cli("export", "s")
    assert [each["status"] for each in new.events("tool_finished")] == ["error", "invalid"]
    for was, now in zip(map(json.loads, old.splitlines()[1:]), new.lines[1:], strict=True):
        assert was.items() <= now.items()
