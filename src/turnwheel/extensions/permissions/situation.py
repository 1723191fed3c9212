"""Telling the model, and the user, what holds in this workspace."""

import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import BuiltIn
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.permissions import Permissions
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.sandbox.confine import Sandbox

_MODES = {
    "read-only": "You can read, but any call that writes or runs a command is refused.",
    "plan": "You are planning. Study what you need, change nothing, and answer with a plan for the user to approve.",
    "ask": "You can read the workspace. Any other call waits for the user's approval.",
    "workspace-write": "You can write in the workspace, apart from git's hooks and config and your own settings.",
    "full": "You can read and write wherever the user can.",
}
_UNCONFINED = (
    "Commands are not sandboxed, so they can get round read_only paths and denied reads. Only their text is checked."
)
_INSTALLED_IN = Path(sys.prefix).resolve()
_INSTALLED_INSIDE = (
    "Turnwheel runs from an environment inside the workspace, so a sandboxed command could change Turnwheel itself. "
    "Install it elsewhere, such as with `uv tool install` or pipx."
)
_LANDLOCK = (
    "Commands run under Landlock, which cannot protect git's hooks and config, turnwheel.toml, or a store that is "
    "inside the workspace. Install bubblewrap for that."
)


class Situation(BuiltIn):
    def __init__(self, folder: Folder, sandbox: Sandbox | None, permissions: Permissions, hosts: list[str]) -> None:
        self._folder = folder
        self.sandbox = sandbox
        self._permissions = permissions
        self._mode = permissions.mode
        self._hosts = hosts

    def instructions(self, turn: TurnContext) -> str:
        if turn.profile.brief:
            return _MODES["plan"] * (self._mode == "plan")
        return "\n".join(["Your situation:", *(f"- {fact}" for fact in self._facts(turn))])

    def given(self, turn: TurnContext) -> Sequence[str]:
        widened = (*self._folder.added, *self._permissions.shell_hosts, *self._permissions.ports)
        return [json.dumps(self.settings(turn), default=str), *map(str, widened)]

    def settings(self, turn: TurnContext) -> tuple[str, list[str], list[str], bool, list[float | None]]:
        """The mode, the read-only paths, the hosts, whether commands have the network, and the turn's limits."""
        limits, network = turn.limits, bool(self.sandbox and self.sandbox.network and not self.sandbox.only_bounds)
        read_only = [pattern.text for pattern in self._folder.bounds.read_only]
        return self._mode, read_only, self._hosts, network, [limits.steps, limits.seconds, limits.tokens, limits.usd]

    def _facts(self, turn: TurnContext) -> Iterator[str]:
        yield _MODES[self._mode]
        if added := self._folder.added:
            yield f"These count as part of the workspace: {', '.join(map(str, added))}."
        if read_only := self._folder.bounds.read_only:
            yield f"These cannot be written: {', '.join(pattern.text.removeprefix('./') for pattern in read_only)}."
        if self.sandbox and not self.sandbox.only_bounds and self._runs_commands(turn):
            yield from self._facts_of_commands(self.sandbox)
        if "web_fetch" in turn.tools and turn.tools["web_fetch"].listed and (self._hosts or self._mode != "full"):
            yield f"web_fetch needs approval{' except for ' + ', '.join(self._hosts) if self._hosts else ''}."
        limits = turn.limits
        amounts = {
            "model calls": limits.steps,
            "seconds": limits.seconds,
            "tokens": limits.tokens,
            "US dollars": limits.usd,
        }
        allowed = ", ".join(f"{value:,} {unit}" for unit, value in amounts.items() if value is not None)
        yield f"A turn may use {allowed}."

    def _facts_of_commands(self, sandbox: Sandbox) -> Iterator[str]:
        places = "the workspace and $TMPDIR" if sandbox.may_write else "$TMPDIR"
        network = "the network" if sandbox.network else "no network but their own loopback"
        yield f"Commands can write only to {places}, and have {network}."
        if sandbox.may_write and not sandbox.network:
            if hosts := self._permissions.shell_hosts:
                yield f"Through the proxy that their environment names, they also reach {', '.join(hosts)}."
            if ports := self._permissions.ports:
                yield f"The user can reach a server of theirs on port {', '.join(map(str, ports))}."

    def _runs_commands(self, turn: TurnContext) -> bool:
        return "exec_command" in turn.tools and self._mode != "read-only"

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        for code, message in (*self._sandbox_gaps(turn), *self._ignored_guards()):
            await turn.notice_once(message, code)
        return await proceed()

    def _sandbox_gaps(self, turn: TurnContext) -> Iterator[tuple[str, str]]:
        sandbox, bounds = self.sandbox, self._folder.bounds
        if not self._runs_commands(turn) or self._permissions.denies("exec_command"):
            return
        if sandbox is None and self._permissions.confines:
            fate = "are refused" if self._mode == "plan" else "need approval"
            yield "no_sandbox", f"This machine has no sandbox, so commands {fate}. On Linux, install bubblewrap."
        if self._permissions.shell_hosts and self._permissions.has_whole_network and self._mode != "plan":
            yield (
                "unenforced",
                "Commands have the whole network, by `shell_network` or full mode, and not only `shell_hosts`.",
            )
        if sandbox is None and (bounds.read_only or bounds.unreadable):
            yield "unenforced", _UNCONFINED
        if sandbox and sandbox.may_write and not sandbox.only_bounds and self._folder.holds(_INSTALLED_IN):
            yield "installed_inside", _INSTALLED_INSIDE
        if sandbox and sandbox.backend.name == "landlock":
            yield "landlock", _LANDLOCK
        if sandbox and (gaps := sandbox.unenforced):
            yield "unenforced", f"Landlock alone cannot enforce {', '.join(gaps)}. Commands that run can ignore that."

    def _ignored_guards(self) -> Iterator[tuple[str, str]]:
        for name in (".claude/settings.json", ".claude/settings.local.json"):
            path = self._folder.root / name
            if not os.path.isfile(path) or path.resolve() in self._folder.bounds.controls:  # or a manifest has read it
                continue
            try:
                settings = json.loads(text := read_settings_file(path))
                guards = settings.get("hooks") or settings.get("permissions")
            except UsageError:
                guards = True
            except (ValueError, AttributeError, RecursionError):  # it has comments, perhaps
                guards = '"hooks"' in text or '"permissions"' in text
            if guards:
                message = (
                    f"The hooks and rules in {name} are not applied. `Agent.from_file` and the command line read them."
                )
                yield "foreign_settings", message
