"""What a shell's completion needs from the store."""

import asyncio

from click.shell_completion import CompletionItem

from turnwheel.cli.terminal import one_line
from turnwheel.core.errors import TurnwheelError
from turnwheel.core.store import SessionInfo
from turnwheel.manifest.home import store_path
from turnwheel.stores import open_store

MAX_OFFERED = 50


def sessions_starting_with(typed: str) -> list[CompletionItem]:
    """The latest first. A store that cannot be read offers none, since an error would land in the user's line."""
    try:
        found = [each for each in asyncio.run(_sessions()) if each.id.startswith(typed) and not each.is_child]
    except (TurnwheelError, OSError):
        return []
    return [CompletionItem(each.id, help=one_line(each.title, 60)) for each in found[:MAX_OFFERED]]


async def _sessions() -> list[SessionInfo]:
    store = open_store(store_path())
    try:
        return await store.sessions()
    finally:
        await store.close()
