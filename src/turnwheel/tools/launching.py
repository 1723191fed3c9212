"""Starting the shell's commands: their environment, their limits and their sandbox."""

import asyncio
import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.tool import Effect
from turnwheel.tools.reaching import Gateway
from turnwheel.tools.shell_settings import ShellSettings
from turnwheel.workspace.commands import Command, Commands, InputKind
from turnwheel.workspace.programs import find_program
from turnwheel.workspace.sandbox.confine import Sandbox

CONFINED = frozenset({Effect.WRITE_LOCAL, Effect.COMPUTE})
UNCONFINED = CONFINED | {Effect.READ_EXTERNAL, Effect.WRITE_EXTERNAL, Effect.CREDENTIALED_NETWORK}
_STUDYING = frozenset({Effect.READ_LOCAL, Effect.COMPUTE})
# The first kind shows even if the exit status is 0, as it is of a pipeline, and of git when it cannot write its config.
_SURE_SIGNS = re.compile(
    r"(?i:read-only file system|resource busy|network is unreachable)|name resolution|not resolve host"
    r"|\b(EROFS|ENETUNREACH|EAI_AGAIN)\b|could not (write|lock) config file"
)
_LIKELY_SIGNS = re.compile(
    r"(?i:permission denied|not permitted|connection refused|couldn.t connect|service not known|no such host)"
    r"|unable to (create temporary|open database)|readonly database"
    r"|\b(EACCES|EPERM|ECONNREFUSED|ENOTFOUND|UnknownHostException)\b"
)
_HOW_TO_ASK = "If the task needs it, run it again with `escalate`, and the user is asked."
_IN_A_PLAN = "While you plan, commands write only to $TMPDIR and have no network. Put that step in the plan."
_PLAIN_OUTPUT = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}


class Launcher:
    def __init__(self, settings: ShellSettings, sandbox: Sandbox | None, gateway: Gateway | None) -> None:
        self.settings = settings
        self.gateway = gateway
        self._sandbox = sandbox
        self._commands = Commands()
        self._confined: dict[Command, str] = {}
        """Those that, or whose children, may still be running, and their sessions."""

    def effects(self, *, escalated: bool) -> frozenset[Effect]:
        if escalated or self._sandbox is None or self._sandbox.only_bounds or self._sandbox.unenforced:
            return UNCONFINED
        if not self._sandbox.may_write:
            return _STUDYING
        return CONFINED | {Effect.READ_EXTERNAL} if self._sandbox.network else CONFINED

    async def start(self, turn: TurnContext, cmd: str, cwd: Path, kind: InputKind, *, escalated: bool) -> Command:
        argv, env = self._limited(cmd), turn.secrets.without_keys(os.environ) | _PLAIN_OUTPUT | {"PWD": str(cwd)}
        env = env if kind == "tty" else _without_editors(env)
        if self._sandbox is None or escalated:
            await self.tidy(turn)
            if self._sandbox and not self._sandbox.only_bounds:
                env["TMPDIR"] = str(self._sandbox.scratch.made(turn.session_id))
            return self._commands.start(argv, cwd, env, kind, turn.secrets)
        await self.check(turn)
        wrapped = await asyncio.to_thread(self._sandbox.wrap, turn.session_id, argv, cwd, on_terminal=kind == "tty")
        if self.gateway and wrapped.network:
            env |= await self.gateway.open(turn, wrapped.network)
        command = self._commands.start(wrapped.argv, cwd, env | wrapped.variables, kind, turn.secrets)
        self._confined[command] = turn.session_id
        return command

    def _limited(self, cmd: str) -> list[str]:
        settings, bash = self.settings, find_program("bash")
        argv = [bash or "/bin/sh", "-c", cmd]
        # The data limit counts what a process uses. The one on address space would stop a JVM or node from starting.
        limits = {
            "-d": settings.memory_mb and settings.memory_mb * 1024,
            "-t": settings.cpu_seconds,
            "-u" if bash else "-p": settings.processes,
        }
        steps = [f"ulimit {flag} {value}" for flag, value in limits.items() if value]
        return [argv[0], "-c", " && ".join([*steps, 'exec "$@"']), "sh", *argv] if steps else argv

    async def check(self, turn: TurnContext, *, has_ended: bool = False) -> None:
        """A new repository is left alone until its command has ended, since that may be using it."""
        if self._sandbox is None:
            return
        made = self._sandbox.controls.set_aside_new_files()
        if has_ended and self._sandbox.controls.repositories.are_watched:
            made += await asyncio.to_thread(self._sandbox.controls.disarm_new_repositories)
        for path in made:
            message = (
                f"{path} appeared while a sandboxed command ran. It is protected, so it is now {path.name}.refused."
            )
            await turn.notice(message, "protected_file")
        self._sandbox.controls.leave_files_to_user()

    def asking(self, context: ToolContext) -> contextlib.AbstractAsyncContextManager[None]:
        return self.gateway.asking(context) if self.gateway else contextlib.nullcontext()

    def advice(self, turn: TurnContext, command: Command, cmd: str, output: str) -> Iterator[str]:
        """What the model should know of the sandbox's part in this output."""
        if not (self._sandbox and command in self._confined):
            return
        failed = command.exit.done() and command.exit.result() != 0
        how = _HOW_TO_ASK if self._sandbox.may_write else _IN_A_PLAN
        if self.gateway and (hosts := self.gateway.take_refusals(turn.session_id)):
            yield f"The sandbox refused {', '.join(hosts)}: it is not in permissions.shell_hosts. {how}"
        elif _SURE_SIGNS.search(output) or (failed and _LIKELY_SIGNS.search(output)):
            yield f"The sandbox may have stopped this. {how}"
        elif failed and any(map(os.path.exists, self._sandbox.masked_in(f"{cmd} {output}"))):
            yield f"The sandbox hides the user's /tmp and /run, and with them a path that is named here. {how}"
        if any(path.startswith("/tmp/") for path in self._sandbox.masked_in(cmd)):
            yield "A command's /tmp is its own. For a file that other tools should see too, use $TMPDIR."

    async def tidy(self, turn: TurnContext) -> None:
        """Let go of what only running commands need."""
        await self.check(turn, has_ended=True)
        self._confined = {command: session for command, session in self._confined.items() if not command.gone.done()}
        if self._sandbox is None:
            return
        if not self._confined:
            self._sandbox.controls.stop_watching()
        if self._sandbox.has_network(turn.session_id) and turn.session_id not in self._confined.values():
            if self.gateway:
                await self.gateway.release([turn.session_id])
            await asyncio.to_thread(self._sandbox.release_network, turn.session_id)

    async def close(self, spared: Collection[Command] = ()) -> None:
        await self._commands.close(spared)
        still_in_use = {self._confined[command] for command in spared if command in self._confined}
        self._confined.clear()
        if self.gateway:
            await self.gateway.release()
        if self._sandbox:
            self._sandbox.controls.set_aside_new_files()
            await asyncio.to_thread(self._sandbox.controls.disarm_new_repositories)
            await asyncio.to_thread(self._sandbox.close, still_in_use)


def _without_editors(env: dict[str, str]) -> dict[str, str]:
    """Nobody would see one open. These are settings, not variables, so that a command's own `git -c` still wins."""
    count = int(given) if (given := env.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    env = {name: value for name, value in env.items() if name not in ("GIT_EDITOR", "GIT_SEQUENCE_EDITOR")}
    for number, key in enumerate(("core.editor", "sequence.editor"), count):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": "true"}
    return env | {"GIT_CONFIG_COUNT": str(count + 2), "EDITOR": "true", "VISUAL": "true"}
