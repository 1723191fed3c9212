"""A pack's tool: JSON in on standard input, and the result out on standard output."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from turnwheel.core.calls import ToolContext
from turnwheel.core.errors import ToolError
from turnwheel.core.threads import start_thread
from turnwheel.core.tool import Effect, Output
from turnwheel.extensions.packs.pack import Pack, PackTool, digest_of
from turnwheel.extensions.packs.wasi import run_module
from turnwheel.tools.outside import OutsideTool
from turnwheel.workspace.commands import Commands
from turnwheel.workspace.unread import KEPT_BYTES


class PackedTool(OutsideTool):
    def __init__(
        self, pack: Pack, declared: PackTool, cwd: Path, folders: Mapping[str, Path], commands: Commands
    ) -> None:
        super().__init__(f"{pack.manifest.name}__{declared.name}", declared.description, declared.parameters)
        self._pack = pack
        self._declared = declared
        self._cwd = cwd
        self._folders = folders
        self._commands = commands
        if declared.wasm:  # what it can do is known, whatever it says
            self.effects = frozenset({Effect.COMPUTE, *([Effect.WRITE_LOCAL] if folders else [])})
        elif declared.effects is not None:
            self.effects = frozenset(declared.effects)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> Output:
        pack, declared, given = self._pack, self._declared, msgspec.json.encode(arguments)
        if await start_thread(partial(digest_of, pack.folder)) != pack.digest:
            raise ToolError(f"The pack {pack.manifest.name} has changed since it was loaded, so it was not run.")
        if declared.wasm:
            run = partial(
                run_module,
                pack.folder / declared.wasm,
                given,
                self._folders,
                seconds=declared.timeout,
                memory_mb=declared.memory_mb,
                stop=context.cancel_signal,
            )
            try:
                async with asyncio.timeout(declared.timeout + 1):  # a module asleep in the host cannot be interrupted
                    status, text = await start_thread(run)
            except TimeoutError:
                raise ToolError(f"The module was abandoned after {declared.timeout:g} s.") from None
        else:
            status, text = await self._execute(given.decode(), context)
        return Output(f"{text}\nExit status {status}.".strip() if status else text, is_error=bool(status))

    async def _execute(self, given: str, context: ToolContext) -> tuple[int, str]:
        folder, secrets = self._pack.folder, context.turn.log.secrets
        argv = [str(folder / word) if os.path.isfile(folder / word) else word for word in self._declared.command]
        env = secrets.without_keys(os.environ) | {"PYTHONDONTWRITEBYTECODE": "1"}  # which would change its hash
        command = self._commands.start(argv, self._cwd, env, "pipe", secrets)
        try:
            command.write(given, eof=True)
            await asyncio.wait([command.exit], timeout=self._declared.timeout)
        finally:
            command.kill()
        if not command.exit.done():
            raise ToolError(f"It was stopped after {self._declared.timeout:g} s, and may have partly taken effect.")
        return command.exit.result(), command.take().excerpt(KEPT_BYTES, KEPT_BYTES).text
