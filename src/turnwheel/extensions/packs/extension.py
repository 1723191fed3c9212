"""The packs of a session: those that the manifest uses, and those that the model has added from its sources."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.text import shorten
from turnwheel.core.threads import start_thread
from turnwheel.core.tool import Effect, Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.packs import Packs
from turnwheel.extensions.packs.lock import require_pinned
from turnwheel.extensions.packs.pack import Pack, PackTool, read_manifest, read_pack
from turnwheel.extensions.packs.tools import Executable, Module
from turnwheel.extensions.packs.wasi import Grant
from turnwheel.tools.function import tool
from turnwheel.workspace.commands import Commands

MAX_AVAILABLE = 100
_ADDED, _CHANGED = Topic("packs", owner=TURNWHEEL), Topic("packs_changed", owner=TURNWHEEL)


class _Shelf(NamedTuple):
    packs: dict[str, Pack]
    tools: list[Tool]
    available: list[str]
    """A line about each pack that the model may add."""


class PackShelf(Extension):
    def __init__(self, settings: Packs, root: Path) -> None:
        self._settings = settings
        self._root = root
        self._commands = Commands()
        self._managers: list[Tool] = [self.add_pack, self.remove_pack] if settings.sources else []

    async def __aexit__(self, *exception: object) -> None:
        await self._commands.close()

    async def prepare(self, turn: TurnContext) -> None:
        shelf = _Shelf({}, [], [])
        wanted = [*((text, False) for text in self._settings.use), *((name, True) for name in turn.records(_ADDED))]
        for name, added in wanted:
            try:
                pack = await (self._from_source(name) if added else start_thread(partial(read_pack, self._path(name))))
                if shelf.packs.setdefault(pack.manifest.name, pack) is not pack:
                    raise UsageError(f"Another pack is named {pack.manifest.name}.")
            except (UsageError, ToolError) as error:
                await turn.notice_once(f"The pack {name} was left out. {error}", "bad_pack")
                continue
            for declared in pack.manifest.tools:
                try:
                    shelf.tools.append(self._tool(pack, declared, added=added))
                except UsageError as error:
                    await turn.notice_once(f"The tool {declared.name} of {name} was left out. {error}", "bad_tool")
        for name, folder in list(self._available().items())[:MAX_AVAILABLE]:
            try:
                shelf.available.append(f"- {name}: {shorten(' '.join(read_manifest(folder).description.split()), 200)}")
            except UsageError as error:
                await turn.notice_once(f"The pack {name} was left out. {error}", "bad_pack")
        turn.scratch[self] = shelf

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return [*turn.scratch[self].tools, *self._managers]

    def instructions(self, turn: TurnContext) -> str:
        rows = turn.scratch[self].available
        return "\n".join(["Packs of tools and skills that add_pack can add:", *rows]) if rows else ""

    def skill_folders(self, turn: TurnContext) -> Iterator[Path]:
        packs: Iterable[Pack] = turn.scratch[self].packs.values()
        return (pack.folder / pack.manifest.skills for pack in packs if pack.manifest.skills)

    async def before_model(self, turn: TurnContext) -> None:
        if turn.records(_CHANGED):  # stored, since a turn that is resumed would otherwise keep its old list
            await turn.configure("the model changed its packs")
            await turn.record(_CHANGED, "pending", None)

    def _path(self, text: str) -> Path:
        return (self._root / os.path.expanduser(text)).resolve()

    def _available(self) -> dict[str, Path]:
        """By name. The first source that has one wins."""
        manifests = (path for source in self._settings.sources[::-1] for path in self._path(source).glob("*/pack.toml"))
        return dict(sorted({path.parent.name: path.parent for path in manifests}.items()))

    async def _from_source(self, name: str) -> Pack:
        if (folder := self._available().get(name)) is None:
            raise ToolError(f"There is no pack {name!r}. There are: {', '.join(self._available()) or 'none'}.")
        pack = await start_thread(partial(read_pack, folder))
        if pack.manifest.name != name:  # grants and rules go by the name, so a pack may not claim another's
            raise UsageError(f"The pack in {folder} is named {pack.manifest.name}. Give its folder the same name.")
        require_pinned(pack, self._root)
        return pack

    def _tool(self, pack: Pack, declared: PackTool, *, added: bool) -> Tool:
        if not declared.wasm:
            # The user did not choose this pack, so its word on what an unconfined program does is not taken.
            return Executable(pack, declared, None if added else declared.effects, self._root, self._commands)
        grants = {
            text: Grant(self._path(text), writable)
            for table, writable in ((self._settings.read, False), (self._settings.write, True))
            for text in table.get(pack.manifest.name, ())
        }
        return Module(pack, declared, grants, self._root)

    async def _change(self, turn: TurnContext, name: str, digest: str | None) -> None:
        await turn.record(_CHANGED, "pending", True)
        await turn.record(_ADDED, name, digest, rewinds=True)

    @tool(effects=[Effect.WRITE_LOCAL], replay_safe=True)
    async def add_pack(self, context: ToolContext, name: str) -> str:
        """Add a pack of tools and skills to this session, from your next reply on."""
        await self._change(context.turn, name, (await self._from_source(name)).digest)
        return f"Added {name}."

    @tool(effects=[Effect.WRITE_LOCAL], replay_safe=True)
    async def remove_pack(self, context: ToolContext, name: str) -> str:
        """Remove a pack that you added."""
        if name not in context.turn.records(_ADDED):
            raise ToolError(f"You have not added a pack {name!r}.")
        await self._change(context.turn, name, None)
        return f"Removed {name}."
