"""Operations on a stored session that reach beyond the store, to its workspace's snapshots."""

import asyncio
from functools import partial
from pathlib import Path

from turnwheel.core.control import Control
from turnwheel.core.errors import SessionNotFoundError
from turnwheel.core.store import Store
from turnwheel.defaults import snapshots_of
from turnwheel.extensions.rewind.operation import Rewind, rewind


async def delete_session(store: Store, session_id: str, owner: str | None = None) -> None:
    """Sessions share their workspace's snapshots, which therefore go with the last of them."""
    info = await store.info(session_id)
    if info is None or owner not in (None, info.owner):
        raise SessionNotFoundError(session_id)
    await store.delete(session_id)
    if info.workspace and all(other.workspace != info.workspace for other in await store.sessions()):
        await asyncio.to_thread(snapshots_of(store, Path(info.workspace)).discard)


async def rewind_session(control: Control, to_turn: int | None, *, force: bool, dry_run: bool) -> Rewind:
    return await rewind(control, partial(snapshots_of, control.log.store), to_turn, force=force, dry_run=dry_run)
