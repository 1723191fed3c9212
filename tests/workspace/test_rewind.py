import os
import subprocess
import time

import pytest
from helpers import HOLD, collect, of_type, require_program, shell, wait_for

from turnwheel import UsageError
from turnwheel.testing import call
from turnwheel.workspace import snapshots


@pytest.fixture(autouse=True)
def rewrites(provider):
    require_program("git")
    provider.allow_rewrite(float("inf"))


def sh(work, script):
    subprocess.run(["sh", "-ec", script], cwd=work, check=True)


def contents(root):
    def state(path):
        return (
            os.readlink(path)
            if path.is_symlink()
            else (path.read_bytes(), path.stat().st_mode)
            if path.is_file()
            else "folder"
        )

    return {str(path.relative_to(root)): state(path) for path in root.rglob("*")}


@pytest.fixture
async def session(make_agent, provider):
    async with make_agent() as agent:
        session = await agent.session()

        async def turn(*steps):
            provider.script(*steps, "Done.")
            return await collect(await session.send(f"Prompt {len(await collect(session.events()))}."))

        session.turn, session.rewind = turn, lambda *arguments, **options: agent.rewind(session, *arguments, **options)
        yield session


async def test_rewind_restores_all_that_a_command_did_and_can_be_undone(session, provider, work):
    sh(
        work,
        r"""
        git init -q; echo '* text=auto eol=crlf' > .gitattributes; git init -q nested; echo n > nested/file
        printf 'a\r\nb\n' > mixed; echo k > private; chmod 600 private; echo x > tool; ln -s mixed link
        mkdir folder; echo f > folder/file; echo w > 'odd
name'""",
    )
    await session.turn(call("write_file", path="first", content="1"))
    before = contents(work)
    await session.turn(
        shell("""
        echo changed | tee mixed nested/file odd*; rm private link; echo file > link; chmod +x tool
        rm -r folder; echo file > folder; mkdir -p new/deep; echo new > new/deep/file""")
    )
    await session.turn(call("todo", items=[{"text": "Regret"}]), call("write_file", path="first", content="3"))
    after, history = contents(work), provider.requests[-1].items
    planned = await session.rewind(2, dry_run=True)
    assert (contents(work), planned.removed) == (after, ["folder", "new/deep/file"])
    assert await session.rewind(2) == planned
    assert contents(work) == before
    await session.rewind(None)
    assert contents(work) == after
    await session.turn()
    assert provider.requests[-1].items[: len(history)] == history
    assert (await session.rewind(2)).turns == 1
    (*_, edited) = of_type(await session.turn(call("edit_file", path="first", old="1", new="2")), "tool_finished")
    assert (edited.is_error, len(provider.requests[0].results)) == (False, 1)
    with pytest.raises(UsageError, match="the session has 2"):
        await session.rewind(3)


async def test_the_users_own_edits_are_kept_unless_forced(session, work):
    sh(work, "for name in later between untouched agents; do echo old > $name; done")
    await session.turn(shell("echo agent | tee later between agents"))
    sh(work, "echo user >> between; echo user > untouched; echo user > added")
    await session.turn(shell("echo again >> between"))
    sh(work, "echo user >> later")
    mine = contents(work)
    report = await session.rewind(1)
    assert (report.restored, report.kept) == (["agents"], ["between", "later"])
    await session.rewind(None)
    await session.rewind(1, force=True)
    assert {name: (work / name).read_text() for name in os.listdir(work)} == (
        dict.fromkeys(("later", "between", "agents"), "old\n") | dict.fromkeys(("untouched", "added"), "user\n")
    )
    await session.rewind(None)
    assert contents(work) == mine


async def test_an_ignored_file_is_never_touched_even_if_the_agent_unignored_it(session, work):
    sh(work, "printf '.env\\ncache/\\n' > .gitignore; echo secret > .env; mkdir cache; echo c > cache/file")
    await session.turn(shell("rm .gitignore; echo changed > cache/file"))
    assert (await session.rewind(1)).restored == [".gitignore"]
    assert ((work / ".env").read_text(), (work / "cache/file").read_text()) == ("secret\n", "changed\n")


async def test_a_turn_that_only_reads_takes_no_snapshot(session):
    records = of_type(await session.turn(call("glob", pattern="*")), "record")
    assert [record.topic for record in records] == ["opening"]


async def test_a_workspace_too_large_gets_one_notice(session, work, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILES", 2)
    sh(work, "touch a b c")
    events = [*await session.turn(shell("rm a; touch d")), *await session.turn(shell("true"))]
    assert ["too large" in notice.message for notice in of_type(events, "notice")] == [True]
    report = await session.rewind(1)
    assert (report.turns, len(report.problems)) == (0, 1)


def test_rewind_from_the_command_line_after_a_crash(cli, provider, work):
    (work / "a").write_text("old")
    provider.script(shell(f"echo new > a; {HOLD}", yield_time_ms=30_000))
    process = cli.start("Go.")
    cli.until_held()
    cli("rewind", "s", "--to-turn", 1, status=2)  # busy
    process.kill()
    died = time.time()
    wait_for(lambda: (work / "thesis").write_text("Mine.") and (work / "thesis").stat().st_ctime > died + 0.3)
    assert "restore a" in cli("rewind", "s", "--to-turn", 1).stdout
    assert ((work / "a").read_text(), (work / "thesis").read_text()) == ("old", "Mine.")
    cli("delete", "s")
    assert not list(cli.home.glob("*snapshots/*"))


async def test_what_the_user_saves_during_a_turn_of_file_edits_is_not_the_agents(session, work):
    (work / "empty").mkdir()

    def save(seen):
        (work / "mine").write_text("the user's")
        return call("write_file", path="empty/b", content="")

    await session.turn(call("write_file", path="a", content=""), save)
    assert (await session.rewind(1)).removed == ["a", "empty/b"]
    assert sorted(os.listdir(work)) == ["empty", "mine"]


async def test_a_file_whose_name_starts_with_the_stores_is_rewound(make_agent, provider, work):
    (work / "agent.py").write_text("old")
    provider.script(call("edit_file", path="agent.py", old="old", new="new"), "Done.")
    async with make_agent(store=work / "agent") as agent:
        session = await agent.session()
        await (await session.send("Go."))
        report = await agent.rewind(session, 1)
    assert (report.restored, report.removed, (work / "agent.py").read_text()) == (["agent.py"], [], "old")


async def test_a_folder_named_like_one_of_the_stores_files_is_rewound(make_agent, provider, work):
    sh(work, "mkdir agent-tools; echo old > agent-tools/a")
    provider.script(shell("echo new > agent-tools/a"), "Done.")
    async with make_agent(store=work / "agent") as agent:
        session = await agent.session()
        await (await session.send("Go."))
        report = await agent.rewind(session, 1)
    assert (report.restored, report.removed, (work / "agent-tools/a").read_text()) == (["agent-tools/a"], [], "old\n")


async def test_a_turn_that_outgrows_the_limits_keeps_the_rest_covered(session, work, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILES", 3)
    sh(work, "echo old > a")
    await session.turn(shell("echo new > a; mkdir modules; touch modules/{1,2,3,4}"))
    report = await session.rewind(1)
    assert (report.restored, report.uncovered) == (["a"], ["modules"])


@pytest.fixture
async def cut_short(session, work, monkeypatch):
    """A rewind of four files that got as far as the second. `./dev chaos --front rewind` kills real ones."""
    sh(work, "echo old | tee a b c d")
    await session.turn(shell("echo new | tee a b c d"))
    restore = snapshots.Snapshots.restore

    def dies_at_c(self, path, *arguments):
        if path == "c":
            raise RuntimeError
        restore(self, path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):  # noqa: PT012
        patch.setattr(snapshots.Snapshots, "restore", dies_at_c)
        await session.rewind(1)
    return lambda: [(work / name).read_text().strip() for name in "abcd"]


@pytest.mark.parametrize(("to_turn", "turns", "text"), [(1, 0, "old"), (None, 1, "new")])
async def test_edits_since_a_rewind_was_cut_short_are_kept(session, work, cut_short, to_turn, turns, text):
    sh(work, "echo mine | tee b d")
    planned = await session.rewind(to_turn, dry_run=True)
    assert (planned.turns, cut_short()) == (turns, ["old", "mine", "new", "mine"])
    assert await session.rewind(to_turn) == planned
    assert cut_short() == [text, "mine", text, "mine"]


async def test_no_turn_runs_on_files_that_are_half_rewound(session, provider, cut_short):
    result = (await session.turn())[-1]
    assert (result.error.code, provider.requests) == ("rewind_unfinished", [])
    assert "turnwheel rewind" in result.error.message
    await session.rewind(None)
    assert ((await (await session.resume())).outcome, cut_short()) == ("completed", ["new"] * 4)
