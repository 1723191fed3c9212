"""`turnwheel doctor`: what a run in this folder would find, or what went wrong in a session."""

import asyncio
import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from turnwheel.agent import Agent
from turnwheel.cli.adopted import adopted
from turnwheel.cli.output import write_json
from turnwheel.cli.session_lookup import opened_store
from turnwheel.cli.terminal import say, show
from turnwheel.core.errors import TurnwheelError, UsageError, missing_extra
from turnwheel.core.secrets import Secrets
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.permissions import Permissions
from turnwheel.manifest.build import arguments_of, with_model
from turnwheel.manifest.layers import JOINED, file_layers, notices_of
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Layer, Table
from turnwheel.models.config import Model
from turnwheel.models.providers import key_variables
from turnwheel.reports.diagnosis import Finding, diagnose
from turnwheel.reports.recording import load
from turnwheel.views.figures import counted
from turnwheel.workspace.sandbox.backends import find_backend, report

Check = dict[str, Any]


async def check_session(session_id: str, *, as_json: bool) -> int:
    async with opened_store() as store:
        findings = diagnose(await load(store, session_id))
    if as_json:
        write_json(findings)
    elif findings:
        show("\n".join(_described(each, session_id) for each in findings))
    elif os.isatty(2):
        say("Nothing went wrong.")
    return int(bool(findings))


def _described(finding: Finding, session_id: str) -> str:
    child = finding.session_id if finding.session_id != session_id else None
    places = {"child": child, "turn": finding.turn, "step": finding.step}
    place = ", ".join(f"{name} {value}" for name, value in places.items() if value)
    return f"{finding.code}{f' ({place})' if place else ''}\n    {' '.join(finding.message.split())}"


class _Checks(list[Check]):
    @contextlib.contextmanager
    def of(self, name: str) -> Iterator[Check]:
        self.append(found := {"check": name, "ok": True})
        try:
            yield found
        except TurnwheelError as error:
            found.update(ok=False, detail=str(error))


async def check_setup(*, as_json: bool, agent_file: str | None, trust: bool, model: str | None, live: bool) -> int:
    checks, workspace = _Checks(), Path.cwd().resolve()
    with checks.of("settings") as found:
        layers = file_layers(workspace, Path(agent_file).resolve() if agent_file else None, trusted=trust)
        table = merged([*(each.table for each in layers), {"model": {"name": model}} if model else {}])
        found["detail"] = (
            ", ".join(dict.fromkeys(each.source for each in layers if each.source != JOINED)) or "the defaults"
        )
        found["notices"] = list(notices_of(layers))
    with checks.of("keys") as found:
        names = [name for name in key_variables() if os.environ.get(name, "").strip()]
        found["detail"] = f"found in {', '.join(names)}" if names else "none in the usual variables"
    with checks.of("store") as found:
        async with opened_store() as store:
            infos = await store.sessions()
        crashed = sum(info.interrupted and not info.is_child for info in infos)
        found["detail"] = (
            f"{store.location}, with {counted(len(infos), 'session')}" + f", {crashed} interrupted" * bool(crashed)
        )
    if checks[0]["ok"]:  # the rest would be about settings that no run has
        _check_adopted(checks, layers, workspace)
        usable = _check_models(checks, table, workspace)
        _check_sandbox(checks, table)
        servers = msgspec.convert(table.get("mcp", {}), dict[str, McpServer])
        await asyncio.gather(*(_check_server(checks, name, servers, workspace) for name in servers))
        if live and usable:
            from turnwheel.cli.live_checks import live_checks

            if os.isatty(2):
                say(f"Asking {usable.name}…")
            checks += [each async for each in live_checks(usable)]
    if as_json:
        write_json(checks)
    else:
        show("\n".join(line for each in checks for line in _lines(each)))
    return int(not all(each["ok"] for each in checks))


def _check_adopted(checks: _Checks, layers: list[Layer], workspace: Path) -> None:
    with checks.of("adopted") as found:
        found["taken"], found["notices"] = adopted(layers, workspace)
        found["detail"] = "from files for other agents" if found["taken"] else "nothing"


def _check_models(checks: _Checks, table: Table, workspace: Path) -> Model | None:
    """Returns the agent's own, unless it is plain that it cannot be asked."""
    with checks.of("model") as found:
        arguments = arguments_of(with_model(table)[0], workspace)
        models = Agent(**arguments).definition.models
        for name, model in models.named.items():
            with contextlib.nullcontext(found) if model is models.default else checks.of(f"alternates.{name}") as own:
                model.check()
                window, price = model.context_window(), model.price(0)
                size = f"a window of {window:,} tokens" if window else "an unknown window"
                rates = f"${price.input:g} in and ${price.output:g} out a million" if price else "no known price"
                own["detail"] = f"{model.name}, with {size} and {rates}"
                own["profile"] = models.profile_of(model).name
    return arguments["model"] if found["ok"] else None


def _check_sandbox(checks: _Checks, table: Table) -> None:
    with checks.of("sandbox") as found:
        permissions = msgspec.convert(table.get("permissions", {}), Permissions)
        found["detail"] = "not in use, so commands run unconfined"
        if permissions.confines:
            backend = find_backend(permissions.sandbox)
            found.update(ok=bool(backend), detail=backend.name if backend else "none; commands need approval")
            found.update(report(backend, network=permissions.shell_network))


async def _check_server(checks: _Checks, name: str, servers: dict[str, McpServer], workspace: Path) -> None:
    with checks.of(f"mcp.{name}") as found:
        if not importlib.util.find_spec("mcp"):
            raise UsageError(missing_extra("MCP", "mcp"))
        from turnwheel.extensions.mcp.server import Server

        secrets = Secrets(key_variables(), servers[name].secrets)
        async with contextlib.aclosing(Server(name, servers[name], servers, workspace, secrets)) as server:
            await server.refresh()
        detail = server.problem or ". ".join([counted(len(server.tools(())), "tool"), *server.faults])
        found.update(ok=not (server.problem or server.faults), detail=secrets.scrub(detail))


def _lines(found: Check) -> Iterator[str]:
    yield f"{'ok  ' if found['ok'] else 'FAIL'} {found['check']}: {found['detail']}".replace("\n", "\n     ")
    for key in ("taken", "notices", "enforced", "not_enforced"):
        if found.get(key):
            yield f"     {key.replace('_', ' ')}:"
            yield from (f"       {fact}" for fact in found[key])
