"""Storing the sessions of an export, mended where it was damaged."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.copies import Copy, blobs_of
from turnwheel.core.errors import UsageError
from turnwheel.core.files import open_regular
from turnwheel.core.history import broken_pair
from turnwheel.core.model import DEFAULT_MODEL
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.text import new_id
from turnwheel.reports.jsonl import Contents, Header, read_export
from turnwheel.reports.recording import Recording, load
from turnwheel.stores.memory import MemoryStore

_CHILD_ID = re.compile(r"[a-z0-9]{1,64}")


@dataclass(slots=True)
class Imported:
    session_id: str = ""
    problems: list[str] = field(default_factory=list)


async def import_session(store: Store, source: bytes | BinaryIO, name: str) -> Imported:
    """Store what can be read. Each session keeps its id if that is free, and brings no settings with it.

    Nothing is stored until all has been read.
    """
    report = Imported()
    with read_export(io.BytesIO(source) if isinstance(source, bytes) else source, name, report.problems) as file:
        return await _store(store, file, report)


async def _store(store: Store, file: Contents, report: Imported) -> Imported:
    entries = file.logs.pop(None, {})
    header = file.header or Header(e.FORMAT_VERSION, next(iter(entries.values())).session_id or new_id())
    waiting = [(SessionInfo.new(header.id, parent=header.parent, branch=header.branch), entries)]
    for info, entries in waiting:
        children = await _claim_children(store, file, entries, {each.id for each, _ in waiting})
        session_id = await _save(store, Copy(info), entries, file, report)
        report.session_id = report.session_id or session_id
        waiting += [(SessionInfo.new(child_id, parent=session_id), log) for child_id, log in children.items()]
    report.problems += [f"no session started the child {child_id}, which was dropped" for child_id in file.logs]
    return report


async def import_file(store: Store, path: str | Path) -> Imported:
    try:
        file = open_regular(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        return await import_session(store, file, str(path))


async def load_file(path: Path) -> tuple[Recording, list[str]]:
    """An export, with what was wrong in it. Nothing is stored."""
    report = await import_file(store := MemoryStore(), path)
    return await load(store, report.session_id), report.problems


async def _claim_children(
    store: Store, file: Contents, entries: dict[int, e.Entry], claimed: set[str]
) -> dict[str, dict[int, e.Entry]]:
    """Take from the file the logs of the children that `entries` started, renaming in those any whose id is taken."""
    ids, logs = {}, {}
    for old in (entry.child_id for entry in entries.values() if isinstance(entry, e.ChildStarted)):
        if old in file.logs:
            is_free = _CHILD_ID.fullmatch(old) and old not in claimed and await store.info(old) is None
            ids[old] = old if is_free else new_id()
            logs[ids[old]] = file.logs.pop(old)
    for seq, entry in entries.items():
        if isinstance(entry, e.ChildStarted | e.ChildFinished | e.Question) and entry.child_id in ids:
            entries[seq] = replace(entry, child_id=ids[entry.child_id])
    return logs


async def _save(store: Store, copy: Copy, entries: dict[int, e.Entry], file: Contents, report: Imported) -> str:
    """Returns the id that it got."""
    _mend(copy, [entries[seq] for seq in sorted(entries)], report)
    if len(entries) < max(entries, default=0) or not file.blobs.keys() >= set(blobs_of(copy.entries)):
        copy.add(e.HistoryStripped("reasoning", "part of the history that it was bound to is lost"))
    while not await copy.save(store):
        copy.info = replace(copy.info, id=new_id())
    for blob in blobs_of(copy.entries):
        if blob in file.blobs:
            await store.put_blob(copy.info.id, file.blob(blob))
        else:
            report.problems.append(f"the attachment or long output {blob} is missing or damaged")
    return copy.info.id


def _fits_a_history(entry: e.Entry, made: set[str]) -> bool:
    """Two torn lines can join into one that is valid JSON. `made` gathers the ids of the calls so far."""
    if isinstance(entry, e.Compacted | e.Seeded):
        return not broken_pair(entry.replacement if isinstance(entry, e.Compacted) else entry.messages)
    if not isinstance(entry, e.Message) or not (ids := [call.id for call in entry.calls]):
        return True
    known = len(made)
    made.update(ids)
    return entry.role == "assistant" and len(made) == known + len(ids)


def _mend(copy: Copy, entries: list[e.Entry], report: Imported) -> None:
    """The state pairs every call with a result whatever it is given. This reports where it had to."""
    state = copy.state
    started = {each.call_id for each in entries if isinstance(each, e.ToolStarted) and each.name.startswith("harness_")}
    made: set[str] = set()
    for entry in entries:
        if not _fits_a_history(entry, made):
            report.problems.append(f"the {entry.type} at seq {entry.seq} has calls that cannot stand, and was dropped")
            continue
        step = state.turn.step if state.turn else None
        if isinstance(entry, e.ToolFinished) and not (
            entry.call_id in started or (step and {entry.call_id, entry.parent_call_id} & step.calls.keys())
        ):
            report.problems.append(f"the result of {entry.name} at seq {entry.seq} has no call, and was dropped")
            continue
        moves_on = isinstance(entry, e.Message) or (state.turn and entry.turn_id not in ("", state.turn.id))
        if moves_on and state.turn and state.turn.open_calls and not state.turn.unanswered:
            names = ", ".join(call.call.name for call in state.turn.open_calls)
            report.problems.append(f"the result of {names} before seq {entry.seq} is missing, and now reads as unknown")
        copy.take(entry)
    if state.turn and state.turn.open_calls:
        if report.problems or len(entries) < state.seq:  # a lost line may have been the intent to run one
            copy.add(e.Notice("Lines of the imported file were lost.", e.DAMAGED))
        turn = f"the turn of the child {copy.info.id}" if report.session_id else "the last turn"
        report.problems.append(f"{turn} had open calls, which were closed without being run")
    copy.close_turn("imported")
    copy.revoke_leases()
    if state.model not in (None, DEFAULT_MODEL) or state.max_output_tokens:
        copy.add(e.ModelSwitched("user", DEFAULT_MODEL, 0))
