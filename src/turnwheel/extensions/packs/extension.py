"""The packs of a session: those that the manifest uses, and those that the model has added from its sources."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.files import read_settings_file
from turnwheel.core.tool import Effect, Tool
from turnwheel.extensions.packs.pack import LOCK_FILE, Pack, Packs, read_pack
from turnwheel.extensions.packs.tools import PackedTool
from turnwheel.tools.function import tool
from turnwheel.workspace.commands import Commands
from turnwheel.workspace.folder import write_atomically

_ADDED = "packs"


class PackShelf(Extension):
    def __init__(self, settings: Packs, root: Path) -> None:
        self._settings = settings
        self._root = root
        self._commands = Commands()
        self._managers: list[Tool] = [self.add_pack, self.remove_pack] if settings.sources else []

    async def __aexit__(self, *exception: object) -> None:
        await self._commands.close()

    def _path(self, text: str) -> Path:
        return (self._root / Path(text).expanduser()).resolve()

    def _available(self) -> dict[str, Path]:
        found = (
            path.parent
            for source in reversed(self._settings.sources)
            for path in self._path(source).glob("*/pack.toml")
        )
        return dict(sorted((folder.name, folder) for folder in found))

    async def prepare(self, turn: TurnContext) -> None:
        packs: list[Pack] = []
        tools: list[Tool] = []
        for name, pinned in (
            *((text, False) for text in self._settings.use),
            *((name, True) for name in turn.records(_ADDED)),
        ):
            try:
                packs.append(self._pinned(name) if pinned else read_pack(self._path(name)))
            except (UsageError, ToolError, OSError) as error:
                await turn.notice_once(f"The pack {name} was left out. {error}", "bad_pack")
        for pack in packs:
            folders = {text: self._path(text) for text in self._settings.files.get(pack.manifest.name, ())}
            for declared in pack.manifest.tools:
                try:
                    tools.append(PackedTool(pack, declared, self._root, folders, self._commands))
                except UsageError as error:
                    await turn.notice_once(
                        f"The tool {declared.name} of {pack.manifest.name} was left out. {error}", "bad_tool"
                    )
        turn.scratch[self] = (packs, tools, dict(turn.records(_ADDED)))

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return [*turn.scratch[self][1], *self._managers]

    def instructions(self, turn: TurnContext) -> str:
        return f"add_pack can add: {', '.join(self._available()) or 'nothing yet'}." if self._managers else ""

    def skill_folders(self, turn: TurnContext) -> Iterator[Path]:
        return (pack.folder / pack.manifest.skills for pack in turn.scratch[self][0] if pack.manifest.skills)

    async def before_model(self, turn: TurnContext) -> None:
        if turn.scratch[self][2] != turn.records(_ADDED):
            await turn.configure("the model changed its packs")

    def _pinned(self, name: str) -> Pack:
        """The first use of a pack pins it, and any later one must match."""
        if (folder := self._available().get(name)) is None:
            raise ToolError(f"There is no pack {name!r}. There are: {', '.join(self._available()) or 'none'}.")
        pack, lock = read_pack(folder), self._root / LOCK_FILE
        try:
            pins = dict(json.loads(read_settings_file(lock))) if lock.exists() else {}
        except (ValueError, TypeError) as error:
            raise ToolError(
                f"{lock} is damaged ({error}). Restore it, or delete it to pin every pack again."
            ) from error
        if name not in pins:
            write_atomically(lock, json.dumps(pins | {name: pack.digest}, indent=2).encode() + b"\n", name=LOCK_FILE)
        elif pins[name] != pack.digest:
            raise ToolError(f"{name} does not match its hash in {LOCK_FILE}. To accept it, the user removes that line.")
        return pack

    @tool(effects=[Effect.WRITE_LOCAL], replay_safe=True)
    async def add_pack(self, context: ToolContext, name: str) -> str:
        """Add a pack of tools and skills to this session, from your next reply on."""
        pack = self._pinned(name)
        await context.turn.record(_ADDED, name, pack.digest, rewinds=True)
        return f"Added {name}. {pack.manifest.description}"

    @tool(effects=[Effect.WRITE_LOCAL], replay_safe=True)
    async def remove_pack(self, context: ToolContext, name: str) -> str:
        """Remove a pack that you added."""
        if name not in context.turn.records(_ADDED):
            raise ToolError(f"You have not added a pack {name!r}.")
        await context.turn.record(_ADDED, name, None, rewinds=True)
        return f"Removed {name}."
