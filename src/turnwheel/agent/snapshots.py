"""The snapshots that stored sessions name: going back to one, and freeing those that none needs."""

import asyncio
import logging
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from turnwheel.agent.workspace import snapshots_of
from turnwheel.core.control import Control
from turnwheel.core.errors import SessionNotFoundError
from turnwheel.core.events import Record
from turnwheel.core.store import Selection, SessionInfo, Store
from turnwheel.extensions.rewind.operation import Rewind, rewind
from turnwheel.extensions.rewind.snapshotting import TOPIC
from turnwheel.workspace.snapshots import SnapshotError

_UNSWEPT = "workspaces with snapshots to free"

logger = logging.getLogger("turnwheel")


def first_running(infos: Iterable[SessionInfo]) -> SessionInfo | None:
    return next((info for info in infos if info.state == "running" and not info.interrupted), None)


async def free_snapshots(store: Store, workspaces: Iterable[str | None], most_logs: int | None) -> None:
    """Sessions share their workspace's snapshots, so those that the others name must stay.

    That takes reading their logs. If there are too many, or one is running, it is left to the next `prune`.
    """
    imported: list[SessionInfo] | None = None  # which have no workspace, and may name any snapshot
    named_by_imported: set[str] | None = None
    limit = most_logs and most_logs + 1
    for workspace in set(filter(None, workspaces)):
        if not (snapshots := snapshots_of(store, Path(workspace))).exist():
            continue
        listed_at, others = time.time(), await store.sessions(Selection(workspace=workspace), limit=limit)
        if not others:
            await asyncio.to_thread(snapshots.discard)
            continue
        if imported is None:
            imported = await store.sessions(Selection(workspace=None), limit=limit)
        if (limit and len(others) + len(imported) >= limit) or first_running(others):
            await store.put_value(_UNSWEPT, workspace, True)
            continue
        try:
            if named_by_imported is None:
                named_by_imported = {name for info in imported for name in await _snapshots_in(store, info.id)}
            kept = {name for info in others for name in await _snapshots_in(store, info.id)}
            await asyncio.to_thread(snapshots.keep_only, kept | named_by_imported, listed_at - 2)
        except (SnapshotError, SessionNotFoundError) as error:
            logger.debug("Snapshots of %s were not freed", workspace, exc_info=error)


async def take_unswept(store: Store) -> list[str]:
    """The workspaces that `free_snapshots` has left for later."""
    workspaces = list(await store.values(_UNSWEPT))
    for workspace in workspaces:
        await store.put_value(_UNSWEPT, workspace, None)
    return workspaces


async def _snapshots_in(store: Store, session_id: str) -> list[str]:
    records = (
        entry for entry in await store.read(session_id) if isinstance(entry, Record) and entry.filed_under == TOPIC
    )
    return [str(each.value.get(key)) for each in records if isinstance(each.value, dict) for key in ("tree", "notes")]


async def rewind_session(control: Control, to_turn: int | None, *, force: bool, dry_run: bool) -> Rewind:
    return await rewind(control, partial(snapshots_of, control.log.store), to_turn, force=force, dry_run=dry_run)
