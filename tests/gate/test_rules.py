import asyncio

import pytest
from helpers import collect, first, of_type, shell, shell_result

from turnwheel import Agent, Extension, Output, Permissions, Tool, UsageError, tool
from turnwheel.core.parts import ToolSpec
from turnwheel.testing import call


class Outside(Tool):
    spec = ToolSpec("outside", "", {"type": "object", "properties": {}})

    def validate(self, arguments):
        pass

    async def run(self, arguments, context):
        return Output("ran")


@pytest.fixture
def verdicts(provider, make_agent):
    """What the gate says of each call. Nothing that it lets through is really run."""

    async def verdicts(calls, tools=(), **permissions):
        class Stub(Extension):
            async def around_call(self, turn, call, proceed):
                return Output("ran")

        requests = provider.script(list(calls), "Done.")
        settings = {"sandbox": "off", "unattended": "deny"} | permissions
        await make_agent(permissions=settings, tools=tools, extensions=[Stub()]).run("Go.")
        refusals = [result for result in requests[1].results if result.startswith("[refused]")]
        assert all("Nothing ran" in each and "will not help" in each for each in refusals)
        return [
            "ask" if "nobody is at hand" in each else "deny" if each in refusals else "run"
            for each in requests[1].results
        ]

    return verdicts


def with_effects(*effects):
    return [tool(lambda: "", name=name, **{} if name == "plain" else {"effects": [name]}) for name in effects]


EFFECTS = ("read_external", "compute", "write_local", "write_external", "credentialed_network", "financial", "plain")


@pytest.mark.parametrize(
    ("permissions", "wanted"),
    [
        ({"mode": "read-only", "allow": ["*"]}, "run run deny deny deny deny deny deny"),
        ({"mode": "ask"}, "run run ask ask ask ask run ask"),
        ({"mode": "workspace-write"}, "run run run ask ask ask run ask"),
        ({"mode": "full"}, "run run run run run run run run"),
        (
            {"mode": "full", "deny": ["effect(financial)"], "ask": ["effect(read_external)"]},
            "ask run run run run deny run deny",
        ),
        (
            {"mode": "ask", "allow": ["write_*", "plain"], "ask": ["write_e*", "pl*"], "deny": ["plain"]},
            "run run run ask ask ask deny ask",
        ),
    ],
)
async def test_modes_effects_and_the_order_of_rules(verdicts, permissions, wanted):
    calls = [call(name) for name in (*EFFECTS, "outside")]
    assert await verdicts(calls, [*with_effects(*EFFECTS), Outside()], **permissions) == wanted.split()


COVERED = [
    "git status",
    "git status -s && echo a | grep a; echo 'x > y' 2>&1 >/dev/null",
    "timeout 5 nice -n 3 git status",
    "sh -c 'echo a; git status'",
    "echo $(git status) `echo b`",
    "for name in a b; do echo $name; done",
    "npm run test:unit",
    "echo a > notes/out.txt",
    "grep a <<'END'\n$(touch x)\nEND",
]
NOT_COVERED = [
    "git stash",
    "git statusx",
    "./git status",
    "echo a & touch x",
    "echo a || touch x",
    "(touch x)",
    "f() { touch x; }; f",
    'echo "$(touch x)"',
    "echo `touch x`",
    "echo <(touch x)",
    "echo ${a:-`touch x`}",
    "grep a <<END\n`touch x`\nEND",
    "grep a <<END\n  $(touch x)\nEND",
    "echo a >> x",
    "echo a &> x",
    "echo a > notes/../x",
    "echo a > /dev/tcp/127.0.0.1/9",
    "GIT_PAGER=evil git status",
    "PATH=.; git status",
    "export PATH=.; git status",
    "env GIT_PAGER=evil git status",
    "sudo git status",
    "echo touch x | sh",
    "$CMD status",
    "echo 'unclosed",
    "npm run test; touch x",
]


async def test_an_allow_rule_must_cover_every_part(verdicts):
    allow = [f"exec_command({each})" for each in ("git status:*", "echo:*", "grep:*", "npm run test*")]
    found = await verdicts(map(shell, COVERED + NOT_COVERED), mode="ask", allow=[*allow, "write_file(notes/**)"])
    wanted = dict.fromkeys(COVERED, "run") | dict.fromkeys(NOT_COVERED, "ask")
    assert dict(zip(wanted, found, strict=True)) == wanted


UNDER_DENIAL = {
    "deny": [
        "/bin/rm x",
        "\\rm x",
        "r''m x",
        "A=1 rm x",
        "if true; then rm x; fi",
        "sudo -u root timeout -s KILL 5 rm x",
        "bash -o pipefail -ec \"sh -c 'rm x'\"",
        "eval rm x",
        "ls | xargs -n 1 rm",
        r"find . -exec rm {} \;",
        "$HOME/bin/rm x",
        "git -C sub push origin",
        "git 2>/dev/null push",
        "true && git 2>/dev/null push",
        "chmod -v -R 777 .",
    ],
    "ask": [
        "$X x",
        "git $VERB",
        "r{m,} x",
        "echo rm x | sh",
        "source /dev/stdin",
        "r\\\nm x",
        "env -S 'rm x'",
        "echo 'a",
    ],
    "run": [
        "echo rm",
        "rmdir x",
        "git commit -m push",
        "git --no-pager log --grep push",
        "source .venv/bin/activate",
        "bash",
        "chmod -v +x *.sh",
        "command -v rm",
    ],
}


async def test_a_deny_rule_sees_through_spellings_and_asks_about_what_it_cannot_see(verdicts):
    wanted = {command: verdict for verdict, commands in UNDER_DENIAL.items() for command in commands}
    deny = [f"exec_command({each}:*)" for each in ("rm", "git push", "chmod -R")]
    found = await verdicts(map(shell, wanted), mode="full", deny=deny, allow=["exec_command"])
    assert dict(zip(wanted, found, strict=True)) == wanted


async def test_input_to_a_live_shell_is_judged_even_when_typed_in_pieces(run, work):
    (work / "x").touch()

    def typing(seen):
        handle = shell_result(seen.results[0])["session_id"]
        pieces = ["rm x\n", "r", "m x\n", "\x15rm x\n", "ev <<< ab; exit\n"]
        return [call("write_stdin", session_id=handle, chars=chars, yield_time_ms=250) for chars in pieces]

    permissions = {"mode": "full", "deny": ["exec_command(rm:*)"], "unattended": "deny"}
    results = await run(shell("bash", interactive=True, yield_time_ms=250), typing, permissions=permissions)
    assert [result.output.startswith("[refused]") for result in results] == [False, True, False, True, True, False]
    assert (work / "x").exists()


def write(path):
    return call("write_file", path=path, content="x")


async def test_paths_are_judged_by_both_spellings(verdicts, work, tmp_path):
    (tmp_path / "outside").mkdir()
    for link, target in (("out", "../outside"), ("innocent", ".env"), ("sub.env", "plain"), ("docs_link", "docs")):
        (work / link).symlink_to(target)
    (work / ".env").touch()
    wanted = [
        (call("read_file", path="innocent"), "deny"),
        (call("read_file", path="deep/.env"), "deny"),
        (call("read_file", path="sub.env"), "deny"),
        (call("edit_file", path=".env", old="a", new="b"), "deny"),
        (shell("cat innocent"), "deny"),
        (write("docs_link/a"), "deny"),
        (shell("echo a > docs/a"), "deny"),
        (write("other/docs/a"), "run"),
        (write("out/a"), "ask"),
        (write("out/granted/a"), "run"),
        (call("read_file", path="out/granted/a"), "ask"),
        *(
            (write(path), "deny")
            for path in (".git/hooks/x", "app/.git/config", "turnwheel.toml", ".claude/settings.json")
        ),
        (write(".mcp.json"), "run"),
    ]
    allow = ["write_file", "write_file(**)", f"write_file({tmp_path}/outside/granted)", "exec_command"]
    permissions = {"deny": ["read_file(*.env)"], "read_only": ["docs"], "allow": ["write_file(./.mcp.json)", *allow]}
    assert await verdicts([each for each, _ in wanted], **permissions) == [verdict for _, verdict in wanted]
    assert await verdicts(
        [write("out/a"), write("turnwheel.toml"), write("docs/a")], mode="full", read_only=["docs"]
    ) == ["run", "run", "deny"]


async def test_searches_pass_over_denied_files_and_the_store(run, work):
    for name in ("open", "vault", "asked"):
        (work / name).write_text("token")
    permissions = {"deny": ["read_file(vault)"], "ask": ["read_file(asked)"], "unattended": "deny"}
    results = await run(
        call("grep", pattern="token"),
        call("glob", pattern="*"),
        call("read_file", path="s.db"),
        permissions=permissions,
        store=work / "s.db",
    )
    assert [result.output[:13] for result in results] == ["open:1: token", "open", "[refused] s.d"]


async def test_an_approval_shows_the_real_target_and_is_void_if_that_changes(provider, make_agent, work, tmp_path):
    (work / "link").symlink_to(tmp_path / "first")
    provider.script(write("link"))
    async with make_agent(permissions="workspace-write") as agent:
        session = await agent.session()
        (question,) = (await (await session.send("Go."))).questions
        assert str(tmp_path / "first") in question.prompt
        await session.answer(question.id, allow=True)
        (work / "link").unlink()
        (work / "link").symlink_to(tmp_path / "second")
        assert str(tmp_path / "second") in (await (await session.resume())).questions[0].prompt


async def test_always_is_narrow_kept_outside_the_workspace_and_for_that_workspace(cli, provider, make_agent, work):
    async def asked(workspace):
        agent = make_agent(workspace=workspace, permissions="ask", store=cli.home / "sessions.db")
        return [question.arguments["cmd"] for question in (await agent.run("Go.")).questions]

    waiting = ["--set", "permissions.unattended=wait", "--set", "permissions.sandbox=off"]
    provider.script(shell("echo *"), "Done.", [shell("echo *"), shell("echo other")], shell("echo *"), shell("echo *"))
    cli("answer", "s", cli.run("Go.", *waiting, mode="ask", status=4).result["questions"][0]["id"], "always")
    cli.resume()
    assert (cli("approvals").stdout, list(work.iterdir())) == ("exec_command(echo *)\n", [])
    assert (await asked(work), await asked(work.parent / "home")) == (["echo other"], ["echo *"])
    cli("approvals", "--forget", "exec_command(echo *)")
    assert await asked(work) == ["echo *"]


@pytest.mark.parametrize("rule", ["exec_command(", "two words", "effect(money)", ""])
def test_a_malformed_rule_is_an_error(rule):
    with pytest.raises(UsageError):
        Permissions(deny=[rule])


async def test_a_guard_that_names_no_tool_gets_a_notice(provider, make_agent):
    provider.script("Done.")
    agent = make_agent(permissions={"mode": "full", "deny": ["exec_comand(rm:*)", "mcp__*"]})
    (notice,) = of_type(await collect(agent.stream("Go.")), "notice")
    assert "The nearest is exec_command" in notice.message


class Shop:
    def __init__(self):
        self.bought = 0

    @tool(effects=["financial"])
    async def buy(self) -> str:
        self.bought += 1
        return "bought"

    @tool(effects=["read_external"])
    async def look(self) -> str:
        await asyncio.sleep(0)
        return "looked"


async def test_a_leases_uses_are_counted_in_the_log_across_restarts_and_parallel_calls(provider, tmp_path):
    def agent():
        return Agent(provider.model(), tools=[shop.buy, shop.look], store=tmp_path / "s.db")

    shop = Shop()
    requests = provider.script(call("buy"), "One.", [*[call("look")] * 5, call("buy")], "Two.", call("buy"), "No.")
    async with agent() as running:
        session = await running.session("s")
        await session.lease(["buy", "look"], uses=3)
        await (await session.send("Buy."))
        fork = await session.fork()
    await agent().run("More.", session_id="s")
    await agent().run("In the fork.", session_id=fork.id)
    assert ["is used up" in result for result in requests[3].results] == [False] * 3 + [True] * 4
    assert (shop.bought, "was revoked" in requests[-1].results[-1]) == (1, True)


async def never(question):
    await asyncio.Future()


async def test_a_lease_that_names_no_tool_is_pointed_out(provider):
    provider.script(call("buy"), "Bought.")
    async with Agent(provider.model(), tools=[(shop := Shop()).buy, shop.look]) as agent:
        await (session := await agent.session()).lease(["buy", "lok"])
        notices = [each.message async for each in await session.send("Buy.") if each.type == "notice"]
    assert notices == ["A lease names lok, which is not a tool here. The nearest is look."]


async def test_a_lease_expires_is_revoked_while_it_runs_and_beats_no_rule(provider):
    shop, requests = Shop(), provider.script(call("buy"), "Expired.", call("buy"), "Revoked.")
    async with Agent(provider.model(), tools=[shop.buy], permissions={"ask": ["buy"]}, on_question=never) as agent:
        session = await agent.session()
        await session.lease(["buy"], seconds=1e-6)
        await (await session.send("Buy."))
        lease = await session.lease(["buy"], seconds=600)
        turn = await session.send("Buy.")
        question = await first(turn, "question")
        await session.revoke(lease)
        await session.answer(question.id, allow=True)
        await turn
    assert [result.split(".")[0].rpartition(" ")[2] for result in requests[-1].results] == ["expired", "revoked"]
    assert shop.bought == 0


def test_leases_from_the_command_line(cli, provider, work):
    lease = cli("lease", "s", "write_file", "--uses", 1).stdout.strip()
    provider.script([write("a"), write("b")], "Done.")
    assert cli.run("Go.", mode="ask").result["files_changed"] == ["a"]
    assert f"{lease}  write_file  used 1 of 1; it is used up" in cli("lease", "s").stdout
    cli("lease", "s", "--revoke", "nonsense", status=2)
