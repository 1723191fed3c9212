import pytest

from turnwheel import Agent, UsageError
from turnwheel.cli.setup import Flags, Setup
from turnwheel.manifest import trust
from turnwheel.manifest.schema import read_layer
from turnwheel.manifest.stored import recovered, without_keys
from turnwheel.testing import Error

MANIFEST = 'instructions = """Say\ncafé."""\n\n[model]\nname = "openai:x"\n\n[limits]\nsteps = 7\n'


@pytest.fixture(autouse=True)
def in_workspace(work, monkeypatch):
    monkeypatch.chdir(work)


def settings(**flags):
    return Setup.for_new_turn(Flags(**flags), None).table


def test_layers_stack_and_denials_add_up(cli, work):
    cli.configure('[model]\nname = "openai:x"\neffort = "low"\n[limits]\nsteps = 9\n[permissions]\ndeny = ["a"]')
    (work / "turnwheel.toml").write_text('[limits]\nsteps = 8\nseconds = 5\n[permissions]\ndeny = ["b"]')
    (work / "agent.toml").write_text("[limits]\nseconds = 6\n[permissions]\ndeny = []")
    table = settings(agent="agent.toml", deny=["c"], sets=["model.effort=high", "limits.tokens=3"])
    assert table["limits"] == {"steps": 8, "seconds": 6, "tokens": 3}
    assert (table["permissions"]["deny"], table["model"]["effort"]) == (["a", "b", "c"], "high")


def test_another_providers_model_does_not_inherit_the_address_or_the_price(cli):
    cli.configure('[model]\nname = "openai-chat:x"\nbase_url = "http://127.0.0.1:1"\nprice = {input = 0, output = 0}')
    assert settings(model="anthropic:y")["model"] == {"name": "anthropic:y"}
    assert settings(model="openai-chat:y")["model"].keys() == {"name", "base_url"}


@pytest.mark.parametrize(
    "data",
    [
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.replace("\n", "\r\n").encode(),
        MANIFEST.encode("utf-16"),
        MANIFEST.encode("utf-16-be"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(work, data):
    (work / "turnwheel.toml").write_bytes(data)
    assert settings() == {"instructions": "Say\ncafé.", "model": {"name": "openai:x"}, "limits": {"steps": 7}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[limits]\n\nstepz = 3", r"turnwheel.toml, line 3: unknown key `limits.stepz`.*`limits.steps`"),
        (b'mode = "full"', r"line 1.*`permissions.mode`"),
        (b'[alternates.fast]\nnmae = "x"', r"line 2.*`alternates.fast.name`"),
        (b'[limits]\nsteps = "3"', r"line 2: `limits.steps`: Expected `int`"),
        (b"[limits]\nusd = -1", r"`usd` must be a number of 0 or more"),
        (b'[permissions]\nmode = "yolo"', r"Use one of read-only"),
        (b'model = "openai:x"', r"Expected a table"),
        (b'[model]\napi_key = "sk-1"', r"may not hold a key"),
        (b"[model]\nname = openai", r"not valid TOML.*line 2"),
        (b'\ninstructions = "caf\xe9"', r"line 2 is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(work, text, message):
    (work / "turnwheel.toml").write_bytes(text)
    with pytest.raises(UsageError, match=message):
        settings(model="openai:x")


@pytest.mark.parametrize(
    "text",
    [
        '[model]\nbase_url = "http://127.0.0.1:1"',
        '[alternates.a]\nname = "openai:x"\napi_key_env = "AWS_SECRET"',
        '[model]\nfallback = ["local:weights.gguf"]',
        '[permissions]\nmode = "full"',
        '[permissions]\nallow = ["exec_command"]',
        "[permissions]\nask = []",
        "[limits]\nsteps = 10",
    ],
)
def test_a_workspace_widens_nothing_until_that_content_is_trusted(cli, inline, work, text):
    cli.configure('[model]\nname = "openai:x"\n[limits]\nsteps = 9\n[permissions]\nask = ["write_file"]')
    (work / "turnwheel.toml").write_text(text)
    with pytest.raises(UsageError, match="is not trusted"):
        settings()
    once = settings(trust=True)
    inline("trust")
    assert settings() == once
    (work / "turnwheel.toml").write_text(f'instructions = "New."\n{text}')
    with pytest.raises(UsageError, match="has changed since"):
        settings()


async def test_from_file_builds_what_the_command_line_would(cli, inline, provider, work):
    model = f'[model]\nname = "openai-chat:m"\nbase_url = "{provider.base_url()}"'
    (work / "agent.toml").write_text(f'instructions = "Be exact."\ntools = ["grep"]\n{model}')
    requests = provider.script(then="Done.")
    await Agent.from_file("agent.toml").run("Go.", session_id="python")
    cli("run", "Go.", "--agent", "agent.toml")
    assert requests[0].prefix() == requests[1].prefix()
    assert (list(requests[0].tools), "python" in inline("sessions").stdout) == (["grep"], True)


def test_a_key_written_in_a_header_is_not_stored_but_resume_finds_it(cli, provider):
    model = f'[model]\nname = "openai-chat:m"\nbase_url = "{provider.base_url()}"'
    cli.configure(f'{model}\nheaders = {{ api-key = "literal-0123456789" }}')
    requests = provider.script(Error(400), "Done.")
    cli("run", "Go.", "--session-id", "s", status=1)
    cli.resume()
    assert requests[1].headers["api-key"] == "literal-0123456789"
    assert b"literal-0123" not in (cli.home / "sessions.db").read_bytes()


@pytest.mark.parametrize(("password", "is_kept"), [("hunter2hunter2", False), ("${MCP_PASSWORD}", True)])
def test_nor_is_a_password_in_a_url(password, is_kept):
    table = {"mcp": {"a": {"url": f"http://me:{password}@127.0.0.1:1/mcp"}}}
    assert (password in str(stored := without_keys(table))) == is_kept
    assert recovered(stored, [table]) == table


@pytest.mark.parametrize(("key", "is_kept"), [("hunter2hunter2", False), ("${SHOP_KEY:-not-set-yet}", True)])
@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key|{}",
        "--key|{}",
        "--token={}",
        "-e|GITHUB_TOKEN={}",
        "--header|Authorization: Bearer {}",
        "https://shop.example/mcp?key={}&region=north",
        "postgresql://me:{}@localhost/shop",
    ],
)
def test_nor_is_a_key_among_a_servers_arguments(arguments, key, is_kept):
    plain = ["--keyspace", "production_data", "--sort-key", "customer_region", "--no-token", "--read-only"]
    table = {"mcp": {"a": {"command": "shop", "args": [*arguments.format(key).split("|"), *plain]}}}
    stored = without_keys(table)
    assert (key in str(stored), stored["mcp"]["a"]["args"][-len(plain) :]) == (is_kept, plain)
    assert recovered(stored, [table]) == table


@pytest.mark.parametrize("text", ['[members.a]\nagent = "~no-user/a.toml"', '[orchestrator]\nscript = "~no-user/a.py"'])
def test_a_tilde_that_names_no_user_is_part_of_the_path(work, text):
    (file := work / "agent.toml").write_text(f"{MANIFEST}{text}")
    with pytest.raises(UsageError, match=r"Cannot read .*/~no-user/a"):
        Agent.from_file(file)


def test_a_workspace_whose_member_is_in_markdown_can_be_trusted(work):
    (work / "reviewer.md").write_text("---\ndescription: Reviews.\n---\nReview it.")
    (file := work / "turnwheel.toml").write_text('[members.reviewer]\nagent = "reviewer.md"')
    trust.grant(read_layer(file))
    assert "reviewer" in settings(model="openai:x")["members"]


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("a.pl", '[mcp.a]\ncommand = "perl"\nargs = ["a.pl"]'),
        ("bin/a.py", '[mcp.a]\ncommand = "python"\nargs = ["a.py"]\ncwd = "${NOT_SET:-bin}"'),
        ("a.jar", '[[hooks.Stop]]\ncommand = "java -jar a.jar"'),
    ],
)
def test_trust_ends_when_a_script_that_it_runs_changes(work, script, text):
    (work / "bin").mkdir()
    (work / script).write_text("one")
    (file := work / "turnwheel.toml").write_text(text)
    trust.grant(read_layer(file))
    (work / script).write_text("two")
    with pytest.raises(UsageError, match="has changed since it was trusted"):
        settings(model="openai:x")
