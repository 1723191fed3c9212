import gc
import os
import signal
import socket
import sys

import forks
import pytest
from browsers import audit, node_modules  # noqa: F401 - fixtures
from helpers import Cli, collect, of_type
from hypothesis import HealthCheck, settings
from releases import first_release, first_source  # noqa: F401 - fixtures

from turnwheel import Agent
from turnwheel.models.providers import key_variables
from turnwheel.testing import Provider

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
NO_METADATA_SERVERS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "NO_GCE_CHECK": "true",
}


def pytest_configure(config):
    forks.wanted = not config.getoption("--all")
    # A script's background job ignores SIGINT, and so would every command that the tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that need a download or a server")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """A spare worker uses the time that the others wait. Real models, browsers and servers need it themselves."""
    return (yield) + (not config.getoption("--all"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Rewritten assertions are kept for the next run, and garbage collections are rare and skip what was imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.set_threshold(10_000)
            gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("live") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="needs a download or a server: use ./dev test --all"))


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """No test sees the developer's keys or settings, or connects beyond loopback."""
    monkeypatch.setenv("TURNWHEEL_HOME", str(tmp_path / "state"))
    for name in (*key_variables(), "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "PYTHONUNBUFFERED", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_"))]:
        monkeypatch.delenv(name)
    for name, value in NO_METADATA_SERVERS.items():
        monkeypatch.setenv(name, value)
    if request.node.get_closest_marker("live"):
        return
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith(("XDG_", "GIT_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    connect = socket.socket.connect

    def loopback_only(self, address):
        assert isinstance(address, str) or address[0] in ("127.0.0.1", "::1", "localhost"), address
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", loopback_only)


@pytest.fixture
def provider():
    """It fails the test if any request is invalid, or does not extend the one before it."""
    with Provider() as provider:
        yield provider


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path.resolve() / "work").mkdir()
    return folder


@pytest.fixture
def cli(work, provider):
    with Cli(work, provider) as cli:
        yield cli


@pytest.fixture
def make_agent(provider, work):
    return lambda **options: Agent(provider.model(), **{"workspace": work, "permissions": "full"} | options)


@pytest.fixture
def run(provider, make_agent):
    """Run a turn whose replies are these, and return its `tool_finished` events in the order of their calls."""

    async def run(*steps, **options):
        provider.script(*steps, "Done.")
        events = await collect(make_agent(**options).stream("Go."))
        assert events[-1].outcome == "completed", events[-1].error
        made = [call.id for message in of_type(events, "message") for call in message.calls]
        return sorted(of_type(events, "tool_finished"), key=lambda each: made.index(each.call_id.partition(".")[0]))

    return run
