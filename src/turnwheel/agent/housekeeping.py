"""Deleting stored sessions, with their children and their snapshots."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence

from turnwheel.agent.snapshots import first_running, free_snapshots, take_unswept
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, UsageError
from turnwheel.core.store import Selection, SessionInfo, Store

Family = list[SessionInfo]
"""A session, then its descendants. Forks are not among them."""

MAX_LOGS_READ_BY_A_DELETE = 100


def _families(infos: Sequence[SessionInfo]) -> list[Family]:
    """One for each session that has no parent of the same owner in the store."""
    known = {(info.id, info.owner) for info in infos}
    families: list[Family] = []
    children = defaultdict(list)
    for info in infos:
        if info.is_child and (info.parent, info.owner) in known:
            children[info.parent].append(info)
        else:
            families.append([info])
    for family in families:
        for member in family:
            family.extend(children[member.id])
    return families


async def delete_session(store: Store, session_id: str, owner: str | None = None) -> None:
    info = await store.info(session_id)
    if info is None or owner not in (None, info.owner):
        raise SessionNotFoundError(session_id)
    if info.is_child and (parent := await store.info(info.parent or "")) and parent.state != "idle":
        raise UsageError(
            f"Session {session_id!r} is a child of {parent.id!r}, whose turn is unfinished. Cancel that first."
        )
    family = [info]
    for member in family:  # a session has one parent, so only the head can come round again
        children = await store.sessions(Selection(parent=member.id))
        family += [child for child in children if child.owner == info.owner and child.id != info.id]
    await _delete(store, family)
    await store.tidy()
    await free_snapshots(store, [info.workspace], MAX_LOGS_READ_BY_A_DELETE)


async def prune(store: Store, seconds: float, *, unfinished: bool, dry_run: bool) -> list[Family]:
    """Delete the families in which nothing has changed for so long, and return them."""
    before, pruned = time.time() - seconds, []
    for family in _families(await store.sessions()):
        if first_running(family) or any(each.updated_at > before for each in family):
            continue
        if family[0].state != "idle" and not unfinished:
            continue
        with contextlib.suppress(SessionBusyError, SessionNotFoundError):
            if await store.info(family[0].id) == family[0]:  # otherwise it has been used since it was listed
                if not dry_run:
                    await _delete(store, family)
                pruned.append(family)
    if not dry_run:
        await store.tidy()
        await free_snapshots(store, [*await take_unswept(store), *(family[0].workspace for family in pruned)], None)
    return pruned


async def _delete(store: Store, family: Family) -> None:
    """The head goes first: if it turns out to be busy nothing is lost, and without it no child is started again."""
    if busy := first_running(family):
        raise SessionBusyError(busy.id)
    for member in family:
        await store.delete(member.id)
