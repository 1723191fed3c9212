"""Installed the ways that users install it, and run away from the checkout."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MODULES = {
    "acp": ["serve.acp.server", "extensions.harness.exchange"],
    "cluster": ["cluster", "stores.postgres.store"],
    "local": ["models.local.convert", "models.local.weights"],
    "mcp": ["extensions.mcp.connection"],
    "otel": ["extensions.telemetry.pipeline"],
    "serve": ["serve.app", "serve.listening", "serve.a2a.endpoint", "extensions.team.remote_link"],
    "wasm": ["extensions.packs.wasi"],
}
"""Of ours, those that import an extra's packages. A script tries the one for `code`."""
SIGN_IN = {
    "azure": "from azure.identity import DefaultAzureCredential; DefaultAzureCredential()",
    "bedrock": "import botocore.auth, botocore.eventstream, botocore.session",
    "vertex": "import google.auth.transport.requests, google.oauth2.service_account",
}
EVERY_MODULE = """
import pkgutil, turnwheel
for module in pkgutil.walk_packages(turnwheel.__path__, "turnwheel."):
    if not module.name.endswith((".__main__", ".harbor")):
        __import__(module.name)
"""
SCRIPT = """
from turnwheel import Agent
from turnwheel.testing import ScriptedModel, call
print(Agent(ScriptedModel(call("run_code", code="FINAL(6 * 7)")), code="tool").run_sync("Go.").text)
"""


def run(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def source(request, tmp_path_factory):
    if request.param == "git":
        return f"git+file://{ROOT}"
    run(folder := tmp_path_factory.mktemp("wheel"), *UV, "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl")).as_uri()


def install(folder, *requirements):
    run(folder, *UV, "venv", "--python", sys.executable, "env")
    run(folder, *UV, "pip", "install", "--python", "env", *requirements)


def test_with_no_extra_it_runs_and_says_how_to_get_one(source, tmp_path):
    install(tmp_path, f"turnwheel @ {source}")
    assert "nothing was repeated" in run(tmp_path, "env/bin/turnwheel", "demo")
    assert list(tmp_path.glob("env/lib/*/site-packages/turnwheel/py.typed"))
    assert list(tmp_path.glob("env/lib/*/site-packages/turnwheel/reports/page/page.css"))
    model = ["--model", "ollama:any", "--mode", "full"]
    for extra, arguments in {
        "acp": ["acp", *model],
        "cluster": ["worker", "--temporal", "127.0.0.1:1", *model],
        "code": ["-p", "Hi.", *model, "--set", "code.mode=tool"],
        "local": ["-p", "Hi.", "--model", "local"],
        "mcp": ["-p", "Hi.", *model, "--set", "mcp.a.command=cat"],
        "otel": ["-p", "Hi.", *model, "--set", "telemetry.otel=true"],
        "serve": ["serve", *model],
    }.items():
        assert f"pip install 'turnwheel[{extra}] @ " in run(tmp_path, "env/bin/turnwheel", *arguments, status=2)


@pytest.mark.parametrize("source", ["wheel"], indirect=True)
def test_with_no_extra_it_takes_under_80_mb(source, tmp_path):
    """Of disk, with the latest version of each package, and before any bytecode is written."""
    install(tmp_path, f"turnwheel @ {source}")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    assert 1024 * int(run(tmp_path, "du", "-sk", packages).split()[0]) < 80_000_000


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="old packages have no wheels for a new Python")
@pytest.mark.parametrize("source", ["wheel"], indirect=True)
def test_the_oldest_packages_that_it_allows_are_enough(source, tmp_path):
    """An application may hold any of them back."""
    install(tmp_path, "--resolution", "lowest-direct", "--all-extras", "--requirements", ROOT / "pyproject.toml")
    run(tmp_path, *UV, "pip", "install", "--python", "env", "--no-deps", source)
    assert run(tmp_path, "env/bin/python", "-c", EVERY_MODULE + SCRIPT) == "42\n"
    assert "nothing was repeated" in run(tmp_path, "env/bin/turnwheel", "demo")


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_is_enough_by_itself(source, extra, tmp_path):
    install(tmp_path, f"turnwheel[{extra}] @ {source}")
    modules = [name for key, names in MODULES.items() if extra in (key, "all") for name in names]
    program = "".join(f"import turnwheel.{name}\n" for name in modules) + SCRIPT * (extra in ("code", "all"))
    program += "".join(f"{line}\n" for key, line in SIGN_IN.items() if extra in (key, "all"))
    assert program
    assert run(tmp_path, "env/bin/python", "-c", program) == "42\n" * (extra in ("code", "all"))
