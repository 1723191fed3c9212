"""`turnwheel doctor`: what a run in this folder would find. It sends no request."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from turnwheel.cli.output import write_json
from turnwheel.cli.terminal import show
from turnwheel.core.errors import TurnwheelError
from turnwheel.extensions.permissions.settings import Permissions
from turnwheel.manifest.build import build_agent, with_model
from turnwheel.manifest.home import store_path
from turnwheel.manifest.layers import file_layers, merged
from turnwheel.manifest.schema import Table
from turnwheel.stores import open_store
from turnwheel.workspace.sandbox.backends import find_backend, report


async def check_setup(*, as_json: bool) -> int:
    checks: list[dict[str, Any]] = []
    workspace, table = Path.cwd().resolve(), Table()

    @contextlib.contextmanager
    def check(name: str) -> Iterator[dict[str, Any]]:
        checks.append(found := {"check": name, "ok": True})
        try:
            yield found
        except TurnwheelError as error:
            found.update(ok=False, detail=str(error))

    with check("settings") as found:
        layers = file_layers(workspace)
        table, found["detail"] = (
            merged(each.table for each in layers),
            ", ".join(each.source for each in layers) or "the defaults",
        )
    with check("model") as found:
        model = build_agent(with_model(table)[0], workspace).model
        model.check()
        found["detail"] = model.name
    with check("store") as found:
        store = open_store(store_path())
        found["detail"] = f"{store.path}, with {len(await store.sessions())} sessions"
        await store.close()
    with check("sandbox") as found:
        permissions = msgspec.convert(table.get("permissions", {}), Permissions)
        found["detail"] = "not in use, so commands run unconfined"
        if permissions.confines:
            backend = find_backend(permissions.sandbox)
            found.update(ok=bool(backend), detail=backend.name if backend else "none; commands need approval")
            found.update(report(backend, network=permissions.shell_network))
    write_json(checks) if as_json else show("\n".join(line for each in checks for line in _lines(each)))
    return int(not all(each["ok"] for each in checks))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{'ok  ' if found['ok'] else 'FAIL'} {found['check']}: {found['detail']}"
    for key in ("enforced", "not_enforced"):
        if found.get(key):
            yield f"     {key.replace('_', ' ')}:"
            yield from (f"       {fact}" for fact in found[key])
