"""`acp`, which gives each of an editor's sessions the agent that `run` would have."""

import dataclasses
import importlib.util
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from turnwheel.agent import Agent
from turnwheel.cli.setup import Flags, Setup
from turnwheel.cli.signals import on_stop_signal
from turnwheel.core.errors import UsageError, missing_extra
from turnwheel.extensions.permissions import Mode, Permissions, stricter
from turnwheel.extensions.telemetry import CHANNEL
from turnwheel.manifest.home import store_path
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Table
from turnwheel.stores import open_store


@dataclass(frozen=True, slots=True)
class _Recipe:
    setup: Setup
    servers: Table
    """The editor's. It names them again for each session that it opens, so they are not stored."""

    @classmethod
    def of(cls, flags: Flags, folder: Path, servers: Table, stored: dict[str, Any] | None) -> "_Recipe":
        setup = Setup.for_new_turn(flags, stored, folder)
        if stored and not flags.mode:  # a session that was held back stays so
            setup = _in_mode(setup, stricter(_mode_of(setup.table), _mode_of(stored["manifest"])))
        return cls(setup, servers)

    def agent(self, mode: Mode | None, **overrides: Any) -> Agent:
        setup = _in_mode(self.setup, mode) if mode else self.setup
        table = merged([setup.table, {"mcp": self.servers}])
        # A store for each agent, since an agent closes its store.
        return dataclasses.replace(setup, table=table).agent(open_store(store_path()), **overrides)

    def stored(self, mode: Mode) -> dict[str, Any]:
        return _in_mode(self.setup, mode).stored()


def _mode_of(table: Table) -> Mode:
    mode: Mode = table.get("permissions", {}).get("mode", Permissions().mode)
    return mode


def _in_mode(setup: Setup, mode: Mode) -> Setup:
    return dataclasses.replace(setup, table=merged([setup.table, {"permissions": {"mode": mode}}]))


async def serve_editor(flags: Flags) -> None:
    if not importlib.util.find_spec("acp"):
        raise UsageError(missing_extra("`turnwheel acp`", "acp"))
    from turnwheel.serve.acp.server import serve
    from turnwheel.serve.acp.streams import claimed_streams

    CHANNEL.set("acp")
    async with claimed_streams() as lines:
        on_stop_signal(lines.stop_reading)
        await serve(lines, open_store(store_path()), partial(_Recipe.of, flags))
