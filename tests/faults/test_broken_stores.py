"""Through the command line: each fault gets a clear error, and what was stored is there once it is put right."""

import os
import resource
import sqlite3
import sys
from contextlib import closing

import pytest
from helpers import Process, shell

from turnwheel.workspace.sandbox.backends import find_backend

TURNWHEEL = [sys.executable, "-m", "turnwheel"]


@pytest.fixture
def store(cli, provider):
    provider.script(then="Stored.")
    cli.run("First.")
    return cli.home / "sessions.db"


def exported(cli):
    return [line for line in cli("export", "s", "--format", "jsonl").lines if "seq" in line]


def run_under(wrapper, cli, *arguments):
    process = Process([*map(str, wrapper), *arguments], cli.cwd)
    process.child.stdin.close()
    return process


def second_turn(cli):
    return ["run", "Second.", "--session-id", "s", *cli.model(), "--mode", "full", "--output-format", "stream-json"]


def bubblewrap(*options):
    if not find_backend("bubblewrap"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("bubblewrap does not work here")
    return ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", *options]


def growing(provider):
    """A turn that would never end, in which each step has an effect and takes room."""
    provider.script(then=lambda seen: ["Words. " * 3000, shell(f"echo {len(seen.results)} >> effects")])


def assert_goes_on_with_nothing_lost(cli, provider, failed):
    provider.script(then="Finished.")
    assert cli.resume().result["text"] == "Finished."
    printed, stored = [line for line in failed.lines if line.get("seq")], exported(cli)
    assert len(printed) > 5
    assert [entry for entry in printed if entry not in stored] == []
    effects = (cli.cwd / "effects").read_text().split()
    assert len(set(effects)) == len(effects) > 0


def test_a_disk_that_fills_during_a_turn(cli, provider, tmp_path):
    cli.home.mkdir()
    growing(provider)
    then_move_it = f'"$@"; status=$?; cp -a {cli.home} {tmp_path}/larger; exit $status'
    wrapper = bubblewrap("--size", 1_500_000, "--tmpfs", cli.home, "sh", "-c", then_move_it, "sh", *TURNWHEEL)
    failed = run_under(wrapper, cli, *second_turn(cli)).wait(1)
    assert failed.result["error"]["code"] == "store_error"
    assert "Free some disk space" in failed.result["error"]["message"]
    cli.home.rmdir()
    (tmp_path / "larger").rename(cli.home)
    assert_goes_on_with_nothing_lost(cli, provider, failed)


def test_a_disk_that_is_full_from_the_start(cli, provider, store, tmp_path):
    store.parent.rename(kept := tmp_path / "kept")
    cli.home.mkdir()
    fill_it = f'cp -a {kept}/. {cli.home}; head -c 1000000 /dev/zero > {cli.home}/filler 2>/dev/null; exec "$@"'
    wrapper = bubblewrap("--size", 500_000, "--tmpfs", cli.home, "sh", "-c", fill_it, "sh", *TURNWHEEL)
    assert "disk space" in run_under(wrapper, cli, *second_turn(cli)).wait(1).stderr
    assert len(provider.requests) == 1


def test_a_limit_on_the_size_of_files(cli, provider):
    growing(provider)
    limited = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (10**6, 10**6)); import turnwheel.__main__"
    failed = run_under([sys.executable, "-c", limited], cli, *second_turn(cli)).wait(1)
    assert "disk space" in failed.result["error"]["message"]
    assert_goes_on_with_nothing_lost(cli, provider, failed)


def test_a_read_only_store(cli, provider, store):
    before = store.read_bytes()
    failed = run_under(bubblewrap("--ro-bind", cli.home, cli.home, *TURNWHEEL), cli, *second_turn(cli)).wait(1)
    assert str(store) in failed.stderr
    assert "can be written" in failed.stderr
    assert (store.read_bytes(), len(provider.requests)) == (before, 1)


def test_a_locked_store_can_be_read_but_not_written(cli, provider, store):
    impatient = "from turnwheel.stores import database; database.BUSY_SECONDS = 0.05; import turnwheel.__main__"
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        failed = run_under([sys.executable, "-c", impatient], cli, *second_turn(cli)).wait(1)
        assert "locked; close that program" in failed.stderr
        assert exported(cli)[-1]["text"] == "Stored."
    assert len(provider.requests) == 1


def in_sql(statement):
    def damage(store):
        with closing(sqlite3.connect(store)) as db, db:
            db.execute(statement)

    return damage


def overwrite_entries(store):
    with closing(sqlite3.connect(store)) as db:
        query = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'entries'"
        page, size = db.execute(query).fetchone()
    with store.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


@pytest.mark.parametrize(
    ("damage", "fix"),
    [
        (in_sql("PRAGMA user_version = 99"), "newer Turnwheel. Upgrade"),
        (overwrite_entries, "Restore it from a backup"),
        (lambda store: os.truncate(store, store.stat().st_size // 2), "Restore it from a backup"),
        (in_sql("DROP TABLE entries"), "Restore it from a backup"),
        (in_sql("UPDATE sessions SET info = x'00ff'"), "Restore it from a backup"),
        (in_sql("UPDATE sessions SET settings = x'00ff'"), "Restore it from a backup"),
    ],
    ids=["newer", "bad page", "cut short", "lost table", "bad summary", "bad settings"],
)
def test_a_store_that_is_newer_or_corrupt_is_left_as_it_is(cli, provider, store, damage, fix):
    damage(store)
    before = store.read_bytes()
    refused = cli(*second_turn(cli), status=1).stderr
    assert str(store) in refused
    assert fix in refused
    assert (store.read_bytes(), len(provider.requests)) == (before, 1)
