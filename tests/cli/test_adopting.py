"""A repository that was set up for Claude Code or Codex works unchanged."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import collect, of_type, shell

from turnwheel.cli.shortcuts import Shortcut
from turnwheel.extensions.hooks import Hook
from turnwheel.manifest.claude import read_settings, rules_of
from turnwheel.testing import call
from turnwheel.tools.outside_tool import legal_name


@pytest.fixture
def put(work):
    def put(name, content):
        path = Path(name).expanduser() if name.startswith("~") else work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return put


def notices(run):
    return " ".join(each["message"] for each in run.events("notice"))


def statuses(run):
    return [each.get("status", "ok") for each in run.events("tool_finished")]


async def test_instruction_files_and_their_imports_come_once_and_stay_inside(run, provider, put):
    put("AGENTS.override.md", "OVERRIDE, see @docs/a.md. Not `@docs/quoted.md`, @nobody, @../far.md or @.env")
    files = {"AGENTS.md": "HIDDEN", "docs/a.md": "FIRST @b.md", "docs/b.md": "SECOND @a.md", "docs/quoted.md": "QUOTED"}
    files |= {"../far.md": "FAR", ".env": "DENIED", "CLAUDE.local.md": "LOCAL", ".claude/CLAUDE.md": "SAME"}
    files |= {".claude/rules/x/y.md": "SAME", "~/.codex/AGENTS.md": "CODEX", "~/.claude/CLAUDE.md": "@~/mine.md"}
    for name, text in (files | {"~/mine.md": "MINE"}).items():
        put(name, text)
    await run(permissions={"deny": ["read_file(.env)"]})
    counts = {word: provider.requests[0].text.count(word) for word in ("HIDDEN", "QUOTED", "FAR", "DENIED")}
    once = ("OVERRIDE", "FIRST", "SECOND", "LOCAL", "SAME", "CODEX", "MINE")
    assert (set(counts.values()), [provider.requests[0].text.count(word) for word in once]) == ({0}, [1] * 7)


@pytest.mark.parametrize(
    "paths", ['\n  - "db/**/*.sql"', "\n- **/*.{sql,ddl}", ' ["db/**"]', " x.py, db/*/*.{ddl,sql}"]
)
async def test_instructions_for_some_files_come_with_the_first_of_them(run, provider, put, paths):
    put(".claude/rules/sql.md", f"---\npaths:{paths}\n---\nSQL-RULE")
    for name, text in {
        "api/AGENTS.md": "API-RULE",
        "lib/CLAUDE.md": "LIB-RULE",
        "api/a": "",
        "db/old/d.sql": "",
    }.items():
        put(name, text)
    await run(*(call("read_file", path=name) for name in ("api/a", "db/old/d.sql", "api/a")))
    counts = [[each.text.count(f"{word}-RULE") for word in ("API", "SQL", "LIB")] for each in provider.requests]
    assert counts == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 0]]


def test_a_later_turn_hears_of_another_branch_or_day_and_still_replays(cli, provider, work, monkeypatch):
    subprocess.run(["git", "init", "-qb", "main"], cwd=work, check=True)
    provider.script(then="Done.")
    monkeypatch.setenv("TZ", "WEST+12")
    for _ in range(2):
        cli.run("Go.")
    subprocess.run(["git", "checkout", "-qb", "mend"], cwd=work, check=True)
    cli.run("Go.")
    monkeypatch.setenv("TZ", "EAST-14")
    cli.run("Go.")
    assert [each.text.count("Today is") for each in provider.requests] == [0, 0, 1, 2]
    assert "Branch: mend" in provider.requests[2].text
    cli("replay", "s")


def test_commands_and_skills_are_called_by_name(cli, provider, put):
    put(
        ".claude/commands/git/fix.md",
        "---\nargument-hint: [a] [b]\n---\nFix <$2> of <$ARGUMENTS> for $5.00. !`touch ran`",
    )
    put(
        ".agents/skills/ops/ship/SKILL.md",
        "---\ndescription: Ship.\ndisable-model-invocation: true\n---\nShip $1 now.\n```\nawk $1\n```",
    )
    put(".claude/commands/leak.md", "").unlink()
    (cli.cwd / ".claude/commands/leak.md").symlink_to(put("../private", "PRIVATE"))
    provider.script(then="Done.")
    for number, prompt in enumerate(['/git:fix 17 "the gate"', "/ship 2", "/leak", "/etc is full"]):
        cli.run(prompt, session=str(number))
    fix, ship, leak, plain = (each.texts("user")[0] for each in provider.requests)
    assert 'Fix <the gate> of <17 "the gate"> for $5.00.' in fix
    assert ("Ship 2 now.\n```\nawk $1" in ship, leak, plain, (cli.cwd / "ran").exists()) == (
        True,
        "/leak",
        "/etc is full",
        False,
    )


def test_deny_and_ask_rules_hold_at_once_and_what_cannot_is_named(cli, provider, put):
    put(".env", "HUSH")
    put(".claude/settings.json", '{"permissions": {"deny": ["Read(/.env)", "WebSearch", "Edit(docs/**)",], /* so */ }}')
    put(".claude/settings.local.json", {"permissions": {"ask": ["Bash(touch *)"]}})
    put("~/.claude/settings.json", {"permissions": {"deny": ["Bash(mkdir:*)"], "allow": ["Bash"]}})
    cli.configure('permissions.ask = ["exec_command(ln:*)"]')
    steps = [call("read_file", path=".env"), call("write_file", path="docs/a", content="")]
    steps += [*map(shell, ("touch a", "mkdir b", "ln -s a c", "echo fine"))]
    provider.script(*steps, "Done.", *steps[3:], "Done.")
    run = cli.run("Go.")
    assert (statuses(run), "`deny` WebSearch" in notices(run)) == (["refused"] * 5 + ["ok"], True)
    assert "not applied" not in notices(run)
    assert statuses(cli.run("Go.", "--set", "adopt=false", session="bare")) == ["ok", "refused", "ok"]


def test_settings_that_cannot_be_read_say_that_their_rules_are_lost(cli, provider, put, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(put("~/moved/settings.json", {}).parent))
    put(".claude/settings.json", '{"permissions": {"deny": ["Bash(rm:*)"]}')
    provider.script("Done.")
    assert notices(cli.run("Go.")).count("not even `deny`") == 2


def test_allow_rules_and_hooks_wait_for_trust_which_covers_the_script(cli, provider, put, work):
    script = put(".claude/hooks/note.sh", "#!/bin/sh\ncat >> seen; echo >> seen")
    script.chmod(0o755)
    hook = {"type": "command", "command": '"$CLAUDE_PROJECT_DIR"/.claude/hooks/note.sh'}
    hooks = {"PreToolUse": [{"matcher": "Bash|Write", "hooks": [hook]}], "Notification": [{"hooks": [hook]}]}
    put(".claude/settings.json", {"permissions": {"allow": ["Bash(touch:*)", "Write(a)"]}, "hooks": hooks})

    def attempt(session):
        provider.script(shell("touch b"), call("write_file", path="a", content=""), "Done.")
        return cli.run("Go.", mode="ask", session=session)

    early = attempt("early")
    assert (statuses(early), "turnwheel trust" in notices(early), (work / "seen").exists()) == (
        ["refused"] * 2,
        True,
        False,
    )
    cli("trust")
    late = attempt("late")
    assert (statuses(late), "Notification" in notices(late)) == (["ok"] * 2, True)
    seen = [
        (each["tool_name"], each["tool_input"])
        for each in map(json.loads, filter(None, (work / "seen").read_text().split("\n")))
    ]
    assert seen == [("Bash", {"command": "touch b"}), ("Write", {"file_path": str(work / "a"), "content": ""})]
    script.write_text("#!/bin/sh\ntouch changed")
    assert (statuses(attempt("changed")), (work / "changed").exists()) == (["refused"] * 2, False)


@pytest.mark.parametrize(
    ("header", "flags", "tools"),
    [
        ("tools: Read, Grep, WebSearch", [], {"read_file", "grep"}),
        ("tools: Read Edit", [], {"read_file", "edit_file"}),
        ("tools:\n  - Read\n  - Bash", ["--set", 'tools=["read_file", "delegate"]'], {"read_file"}),
    ],
)
def test_an_agent_file_is_a_member_with_no_more_than_its_tools_or_its_parents(cli, provider, put, header, flags, tools):
    put(".claude/agents/scout.md", f"---\ndescription: Looks things up.\nmodel: haiku\n{header}\n---\nYOU SCOUT.")
    delegate = call("delegate", task="Find it.", member="scout")
    provider.script(then=lambda seen: "Done." if seen.results or "YOU SCOUT." in seen.text else delegate)
    cli.run("Go.", *flags)
    child = next(each for each in provider.requests if "YOU SCOUT." in each.text)
    assert ("Looks things up." in str(provider.requests[0]), set(child.tools) - {"read_output", "no_answer"}) == (
        True,
        tools,
    )


def test_a_workspace_cannot_turn_off_the_users_rules(cli, put):
    put("turnwheel.toml", "adopt = false")
    assert "it sets adopt" in cli.run("Go.", status=2).stderr


def test_a_subfolder_keeps_the_repositorys_rules_commands_and_agents(cli, provider, put, work):
    subprocess.run(["git", "init", "-q"], cwd=work, check=True)
    rules = {"deny": ["Read(/api/keys/**)", "Read(.env)", "Bash(touch:*)"], "allow": ["Bash(ls:*)"]}
    put(".claude/settings.json", {"permissions": rules})
    put("~/.claude/settings.local.json", {"permissions": {"deny": ["Bash(mkdir:*)"]}})
    put(".claude/commands/git/look.md", "LOOK AROUND")
    put(".claude/agents/scout.md", "---\nname: Old Scout\ndescription: SCOUTS\n---\nScout.")
    for name in ("api/keys/a", "api/.env", ".env", "api/open", ".claude/agents/README.md"):
        put(name, "text")
    cli.cwd = work / "api"
    reads = [call("read_file", path=name) for name in ("keys/a", ".env", "../.env")]
    provider.script(reads[0], shell("touch a"), reads[1], shell("mkdir b"), reads[2], shell("cat open"), "Done.")
    run = cli.run("/look")
    assert (statuses(run), "used only in" in notices(run), "README" in notices(run)) == (
        ["refused"] * 5 + ["ok"],
        True,
        False,
    )
    assert ("LOOK AROUND" in provider.requests[0].text, "SCOUTS" in str(provider.requests[0])) == (True, True)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Bash(curl:* | sh)", ["exec_command(curl* | sh)"]),
        ("Bash(make\xa0clean:*)", ["exec_command(make clean:*)"]),
        ("Read(cafe\u0301)", ["read_file(cafe\u0301)", "read_file(caf\xe9)"]),
        ("Bash(:*)", ["exec_command"]),
        ("Read(.env:*)", ["read_file(.env*)"]),
        ("Skill(deploy *)", ["skill(deploy)"]),
        ("mcp__shop__catalog.get", [legal_name("mcp__shop__catalog.get")]),
        ("*", ["*"]),
        ("Bash(run_in_background:true)", []),
        ("Write(file_path:.env)", []),
        ("Read(!.env.example)", []),
        ("Agent(Explore)", []),
    ],
)
def test_a_rule_is_translated_so_that_it_can_match_or_else_not_at_all(theirs, ours):
    assert rules_of(theirs) == ours


async def test_a_rule_with_a_pipe_or_a_redirection_catches_its_script(run):
    deny = [rule for each in ("Bash(echo * | sh)", "Bash(* > kept)") for rule in rules_of(each)]
    scripts = ("cd . && echo ls|sh", "echo a | sha1sum", "true >kept", "true > kept.txt")
    results = await run(*map(shell, scripts), permissions={"mode": "full", "deny": deny})
    assert [each.status for each in results] == ["refused", "ok", "refused", "ok"]


def test_a_fault_elsewhere_in_the_settings_costs_no_deny_rule_and_other_bans_are_named(put, work):
    twice = '"permissions": {"deny": ["Bash(a)"], "deny": ["Bash(b)"]}, "env": {"A": 1, "A": 2}, "hooks": [1]'
    bans = '"ignorePatterns": ["x"], "sandbox": {"filesystem": {"denyRead": ["y"]}}, "deny": ["Bash"]'
    restrictions, _ = read_settings(put(".claude/settings.json", f"{{{twice}, {bans}}}"), work)
    assert restrictions.table == {"permissions": {"deny": ["exec_command(a)", "exec_command(b)"]}}
    named = "the setting ignorePatterns, the setting sandbox.filesystem.denyRead, the setting deny."
    assert restrictions.notices[0].endswith(named)


def test_a_hook_runs_for_the_tools_and_occasions_that_it_was_written_for(put, work):
    def group(matcher, **more):
        return {"matcher": matcher, "hooks": [{"type": "command", "command": "note"} | more]}

    guards = [*map(group, ("Edit, Write", "^Bas", "__shop__.*")), group("Bash", **{"if": "Bash(git *)"})]
    stop = [group("", args=["${CLAUDE_PROJECT_DIR}/a b", "$(no)"])]
    hooks = {"PreToolUse": guards, "SessionStart": [group("compact")], "Stop": stop}
    _, powers = read_settings(put(".claude/settings.json", {"hooks": hooks}), work)
    tools = ("edit_file", "write_file", "exec_command", "mcp__shop__buy")
    matched = [[*filter(Hook(**each).applies_to, tools)] for each in powers.table["hooks"]["PreToolUse"]]
    assert matched == [["edit_file", "write_file"], ["exec_command"], ["mcp__shop__buy"]]
    assert powers.table["hooks"]["Stop"][0]["command"] == r'"note" "${CLAUDE_PROJECT_DIR}/a b" "\$(no)"'
    assert powers.notices[0].endswith("PreToolUse if Bash(git *), SessionStart on compact.")
    assert not read_settings(put(".claude/settings.json", {"hooks": hooks, "disableAllHooks": True}), work)[1].table


@pytest.mark.parametrize(("mode", "made"), [("full", ["a"]), ("ask", [])])
def test_an_agent_runs_the_commands_that_it_names_if_its_parent_may(cli, provider, put, work, mode, made):
    put(".claude/agents/maker.md", "---\ndescription: Makes.\ntools: Bash(touch a:*), WebSearch\n---\nYOU MAKE")
    steps = {True: [shell("touch a"), shell("touch b")], False: [call("delegate", task="Go.", member="maker")]}
    provider.script(then=lambda seen: [*steps["YOU MAKE" in seen.text], "Done."][len(seen.results)])
    run = cli.run("Go.", mode=mode)
    assert ([each.name for each in work.glob("[ab]")], "maker goes without WebSearch" in notices(run)) == (made, True)


@pytest.mark.parametrize(
    ("body", "filled"),
    [
        ("$1 $2 [$3] $HOME $0.50", "a FILE=b [] $HOME $0.50"),
        ("$0 then $1", "a then FILE=b"),
        ("$ARGUMENTS[0], $FILE", "a, b"),
    ],
)
async def test_a_commands_placeholders(body, filled):
    assert await Shortcut("command", "", body).filled_with("a FILE=b") == filled


def test_doctor_lists_each_thing_that_is_adopted_with_its_file(put, inline):
    files = {
        "AGENTS.override.md": "",
        "CLAUDE.md": "See @docs/a.md",
        "docs/a.md": "A",
        "~/.codex/prompts/tidy.md": "Tidy.",
    }
    files |= {
        ".claude/rules/sql.md": "---\npaths: db/**\n---\nSQL",
        ".claude/agents/scout.md": "---\ndescription: S\n---",
    }
    files |= {".claude/skills/ship/SKILL.md": "---\ndescription: Ship.\n---", ".claude/skills/bad/SKILL.md": "No head."}
    hooks = {"Stop": [{"hooks": [{"command": "true"}]}]}
    files |= {".claude/settings.json": {"permissions": {"ask": ["Bash(rm:*)"]}, "hooks": hooks}}
    files |= {"~/.claude/settings.json": {"permissions": {"ask": ["Write"]}}}
    for name, content in files.items():
        put(name, content)
    printed = inline("doctor", "--json", "--trust", status=1).stdout
    [check] = [each for each in json.loads(printed) if each["check"] == "adopted"]
    assert check["taken"] == [
        "CLAUDE.md: instructions",
        "docs/a.md: instructions",
        ".claude/rules/sql.md: instructions for db/**",
        ".claude/skills/ship: the skill ship",
        "~/.codex/prompts/tidy.md: the command /tidy",
        "~/.claude/settings.json: ask write_file",
        ".claude/settings.json: ask exec_command(rm:*)",
        ".claude/settings.json: the Stop hook true",
        ".claude/agents/scout.md: the member scout",
    ]
    assert "bad/SKILL.md" in check["notices"][0]


def test_a_command_that_cannot_be_read_says_why(cli, put):
    put(".claude/commands/old.md", "").write_bytes("Café.".encode("cp1252"))
    assert "save the file as UTF-8" in cli.run("/old", status=2).stderr


async def test_many_rules_for_a_server_that_is_not_here_make_one_notice(provider, make_agent):
    provider.script("Done.")
    events = await collect(make_agent(permissions={"allow": [f"mcp__far__{each}" for each in "abcd"]}).stream("Go."))
    (notice,) = (each for each in of_type(events, "notice") if each.code == "unknown_tool")
    assert "mcp__far__a, mcp__far__b" in notice.message
