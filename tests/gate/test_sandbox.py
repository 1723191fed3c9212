"""Both back ends, for real."""

import json
import os
import select
import shutil
import socket

import pytest
from helpers import HOLD, collect, git, of_type, processes_in, shell, shell_result, until, wait_for
from sandboxes import PYTHON, require

from turnwheel import Answer, UsageError
from turnwheel.cli import turns
from turnwheel.cli.setup import Flags
from turnwheel.testing import call
from turnwheel.workspace.sandbox import confine


@pytest.fixture
def confined(run):
    async def confined(backend, *commands, options=None, **permissions):
        calls = [shell(each, yield_time_ms=30_000) if isinstance(each, str) else each for each in commands]
        settings = {"sandbox": backend, "unattended": "deny"} | permissions
        return [json.loads(result.output) for result in await run(calls, permissions=settings, **options or {})]

    return confined


async def test_writes_reach_only_the_workspace_and_a_private_temp_folder(
    confined, backend, work, tmp_path, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-0123456789")
    (victim := tmp_path / "home" / "victim").write_text("kept")
    attempts = f"echo x > {victim}; rm {victim}; touch {victim}2; ln -s {victim} link; echo x > link; mv {victim} ."
    _, made, kept, keys = await confined(
        backend, attempts, "touch a $TMPDIR/b", "ls $TMPDIR", f"env; cat /proc/{os.getpid()}/environ > environ"
    )
    assert {path.name: path.read_text() for path in victim.parent.iterdir() if path.is_file()} == {"victim": "kept"}
    assert (made["exit_code"], "b" in kept["output"].split(), (work / "a").exists()) == (0, True, True)
    assert "ANTHROPIC_API_KEY" not in keys["output"]
    assert (work / "environ").read_bytes() == b""


@pytest.mark.parametrize("granted", [False, True])
@pytest.mark.parametrize("private_networks", [True, False])
async def test_there_is_no_network_unless_it_is_granted(confined, backend, granted, private_networks, monkeypatch):
    if not private_networks:
        monkeypatch.setattr(confine, "has_private_networks", lambda: False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await confined(backend, f"echo hi > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}", shell_network=granted)
        assert bool(select.select([listener], [], [], 0)[0]) == granted


async def test_everyday_work_just_works(confined, backend, work):
    git(work, "init", "-q")
    (work / "test_it.py").write_text(
        "import os, tempfile\nwith tempfile.TemporaryDirectory() as d:\n    open(d + '/a', 'w').close()\nos.openpty()"
    )
    (work / "package.json").write_text('{"scripts": {"test": "node -e 1"}}')
    serve = "import socket as s; l = s.create_server(('127.0.0.1', 8123)); l.accept(); l.accept()"
    on_its_own_loopback = [
        f'{PYTHON} -S -c "{serve}" >/dev/null 2>&1 &',
        "until (: > /dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.02; done",
    ]
    results = await confined(
        backend,
        "git status && git add -A && git -c user.name=T -c user.email=t@example.invalid commit -m first",
        f"{PYTHON} test_it.py",
        "npm test" if shutil.which("npm") else "true",
        'mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/tool" && yes | head -1',
        *(on_its_own_loopback if confine.has_private_networks() else ()),
        shell("test -t 0 && echo hello > /dev/tty", tty=True),
    )
    assert [(result.get("exit_code"), result["output"]) for result in results if result.get("exit_code") != 0] == []
    assert "first" in git(work, "log")
    await until(lambda: not processes_in(work))


async def test_a_commit_works_from_a_subfolder_of_the_repository(confined, backend, work):
    git(work, "init", "-q")
    (work / "sub").mkdir()
    script = (
        "touch a && git add a && git -c user.name=T -c user.email=t@example.invalid commit -m first && ! touch ../b"
    )
    await confined(backend, script, options={"workspace": work / "sub"})
    assert ("sub/a" in git(work, "ls-files"), (work / "b").exists()) == (True, False)


async def test_bubblewrap_protects_read_only_paths_git_the_store_and_denied_reads(confined, work):
    git(work, "init", "-q")
    git(work, "config", "core.hooksPath", ".husky")
    git(work, "init", "-q", "nested")
    files = [
        "a/vendor/lib",
        ".husky/pre-commit",
        "secrets/key",
        "deep/.env",
        ".git/hooks/pre-push",
        "nested/.git/hooks/pre-push",
    ]
    for name in files:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("# HUSH")
    git(work, "add", "secrets")
    git(work, "commit", "-qm", "first")
    config = (work / ".git/config").read_text()
    script = f"""for f in {" ".join(files)} .git/config s.db; do echo x >> $f; rm -f $f; done; mv a b; mv .git g
        mkdir absent; touch absent/x uv.lock turnwheel.toml
        git -c user.name=T -c user.email=t@example.invalid commit -qam second
        cat secrets/* deep/.e* s.d*; touch .git/commondir"""
    (work / "script.sh").write_text(script)
    rules = {"read_only": ["a/vendor", "absent", "uv.lock"], "deny": ["read_file(secrets)", "read_file(.env)"]}
    (result,) = await confined(require("bubblewrap"), "sh script.sh", options={"store": work / "s.db"}, **rules)
    assert not {"HUSH", "SQLite"} & set(result["output"].split())
    assert ({(work / name).read_text() for name in files}, (work / ".git/config").read_text()) == ({"# HUSH"}, config)
    assert not any((work / name).exists() for name in ("absent", "uv.lock", "turnwheel.toml", ".git/commondir"))
    assert "secrets/key" in git(work, "ls-tree", "-r", "HEAD")


async def test_a_rule_with_too_many_matches_is_named_and_its_folder_is_one(confined, work):
    (work / "keys").mkdir()
    for number in range(3000):
        (work / f"keys/{number}.pem").write_text("HUSH")
    (refused,) = await confined(require("bubblewrap"), "touch ran", deny=["read_file(.env)", "read_file(*.pem)"])
    assert ("*.pem matches 3,000" in refused["output"], (work / "ran").exists()) == (True, False)
    (result,) = await confined("bubblewrap", "cat k*/0.p*; touch ran", deny=["read_file(keys)"])
    assert ("HUSH" in result["output"], (work / "ran").exists()) == (False, True)


async def test_full_mode_is_unconfined_but_for_the_paths_that_are_ruled_out(confined, work, tmp_path):
    require("bubblewrap")
    (work / "docs").mkdir()
    await confined("auto", f"touch docs/a {tmp_path}/outside", mode="full", read_only=["docs"])
    assert ((work / "docs/a").exists(), (tmp_path / "outside").exists()) == (False, True)


async def test_landlock_says_what_it_cannot_enforce_and_asks(provider, make_agent):
    provider.script(shell("true"))
    events = await collect(
        make_agent(permissions={"sandbox": require("landlock"), "read_only": ["docs"]}).stream("Go.")
    )
    assert "cannot enforce read_only ./docs" in of_type(events, "notice")[-1].message
    assert events[-1].outcome == "waiting"


async def test_limits_on_memory_and_cpu(confined, backend):
    limits = {"shell": {"memory_mb": 100, "cpu_seconds": 1, "processes": 4000}}
    hungry, told = await confined(
        backend, f"{PYTHON} -c 'bytearray(300 << 20)'", "ulimit -t; ulimit -u", options=limits
    )
    assert ("MemoryError" in hungry["output"], told["output"]) == (True, "1\n4000\n")


async def test_escalating_always_asks_and_then_runs_outside(run, backend, tmp_path):
    asked, outside = [], f"touch {tmp_path}/home/made"
    options = {
        "permissions": {"sandbox": backend, "allow": ["exec_command"]},
        "on_question": lambda q: asked.append(q) or Answer(always=True),
    }
    (blocked,) = await run(shell(outside), **options)
    assert ("escalate" in blocked.advice, (tmp_path / "home/made").exists()) == (True, False)
    await run([shell(outside, escalate="It needs the home folder.")] * 2, **options)
    assert (
        ["It needs the home folder" in question.prompt for question in asked],
        (tmp_path / "home/made").exists(),
    ) == ([True] * 2, True)


async def test_ctrl_c_lets_a_sandboxed_command_clean_up(run, backend, work):
    def interrupt(seen):
        wait_for((work / "started").exists)
        return call("write_stdin", session_id=shell_result(seen.results[0])["session_id"], chars="\x03")

    await run(
        shell(f"trap 'sleep 0.1; touch cleaned; exit' INT; {HOLD}", yield_time_ms=250),
        interrupt,
        permissions={"sandbox": backend},
    )
    assert (work / "cleaned").exists()


def test_sandboxed_commands_end_when_the_runtime_is_killed(cli, provider, work, backend):
    provider.script(shell(f"timeout 600 sleep 600 & {HOLD}", yield_time_ms=30_000))
    process = cli.start("Go.", "--set", f"permissions.sandbox={backend}", mode="workspace-write")
    cli.until_held()
    process.kill()
    wait_for(lambda: not processes_in(work))


async def test_with_no_sandbox_commands_are_asked_about_or_the_agent_will_not_start(
    provider, make_agent, monkeypatch, work
):
    monkeypatch.chdir(work)
    monkeypatch.setattr("turnwheel.agent.workspace.find_backend", lambda wanted: None)
    provider.script(then=shell("true"))
    agent = make_agent(permissions="workspace-write")
    events = [event for _ in range(2) for event in await collect(agent.stream("Go.", session_id="s"))]
    assert ([notice.code for notice in of_type(events, "notice")], events[-1].outcome) == (["no_sandbox"], "waiting")
    with pytest.raises(UsageError, match="Install bubblewrap"):
        make_agent(permissions={"sandbox": "required"})
    with pytest.raises(UsageError, match="--mode full"):
        await turns.run("Go.", Flags(model="openai-chat:m", base_url=provider.base_url()))


@pytest.mark.parametrize(("rule", "codes"), [("exec_command", []), ("exec_command(rm:*)", ["no_sandbox"])])
async def test_the_sandboxs_gaps_are_told_only_if_commands_can_run(provider, make_agent, monkeypatch, rule, codes):
    monkeypatch.setattr("turnwheel.agent.workspace.find_backend", lambda wanted: None)
    provider.script("Done.")
    events = await collect(make_agent(permissions={"mode": "workspace-write", "deny": [rule]}).stream("Go."))
    assert [notice.code for notice in of_type(events, "notice")] == codes


def test_doctor_states_what_each_back_end_enforces(cli, backend):
    cli.configure(f'[model]\nname = "anthropic:x"\n[permissions]\nsandbox = "{backend}"')
    checks = {check["check"]: check for check in json.loads(cli("doctor", "--json", status=1).stdout)}
    assert ("ANTHROPIC_API_KEY" in checks["model"]["detail"], checks["sandbox"]["detail"]) == (True, backend)
    assert ("git's hooks" in str(checks["sandbox"]["enforced"])) == (backend == "bubblewrap")
    if backend == "landlock":
        assert "not enforced:" in cli("doctor", status=1).stdout


@pytest.mark.parametrize("command", ["head -c 3000000 /dev/zero > big", f"head -c 3000000 /dev/zero > big; {HOLD}"])
async def test_a_workspace_that_outgrows_its_cap_ends_the_turn_and_can_be_cleaned(
    provider, make_agent, command, monkeypatch
):
    monkeypatch.setattr("turnwheel.extensions.workspace_size.CHECK_SECONDS", 0.05 if HOLD in command else 600)
    provider.script(shell(command, yield_time_ms=30_000), shell("true"), shell("rm big"), "Clean.")
    agent = make_agent(limits={"workspace_mb": 1})
    assert (await agent.run("Fill.")).error.code == "workspace_mb"
    assert (await agent.run("Clean.")).text == "Clean."


async def test_the_instructions_state_the_situation_without_host_paths(provider, make_agent, backend, work):
    requests = provider.script("Done.")
    await make_agent(
        permissions={"sandbox": backend, "read_only": ["docs"], "network": ["a.example"]}, limits={"tokens": 90_000}
    ).run("Go.")
    (instructions,) = requests[0].texts("system")
    assert all(
        fact in instructions
        for fact in ("written: docs", "no network", "a.example", "90,000 tokens", "untrusted-content")
    )
    assert str(work) not in instructions
