"""Snapshots around each turn that may change the workspace, and taking the conversation and the files back together."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.control import Control
from turnwheel.core.ending import Ending
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Call, Extension
from turnwheel.core.state import State
from turnwheel.core.threads import start_thread
from turnwheel.core.tool import READING_EFFECTS, Output
from turnwheel.workspace.snapshots import Listing, Snapshot, SnapshotError, Snapshots, Version

_TOPIC = "snapshot"  # its keys are "before", "after" and "unavailable"


class Snapshotting(Extension):
    """A turn that only reads costs nothing. One that may write is bracketed, to tell its changes from the user's."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    async def around_call(self, turn: TurnContext, call: Call, proceed: Callable[[], Awaitable[Output]]) -> Output:
        if self not in turn.scratch and (call.effects is None or not call.effects <= READING_EFFECTS):
            turn.scratch[self] = False
            turn.scratch[self] = await self._take(turn, "before")
        return await proceed()

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        if "before" in turn.records(_TOPIC):  # a crash left the last bracket open
            await self._take(turn, "after")
        try:
            return await proceed()
        finally:
            if turn.scratch.get(self) and not turn.closed:
                await self._take(turn, "after")

    async def _take(self, turn: TurnContext, when: str) -> bool:
        try:
            snapshot = await start_thread(self._snapshots.take)
        except SnapshotError as error:
            if "unavailable" not in turn.records(_TOPIC):
                await turn.record(_TOPIC, "unavailable", str(error))
                await turn.notice(f"Rewind will not cover the workspace's files, because {error}.", "no_snapshot")
            return False
        await turn.append(*_records(when, snapshot))
        return True


def _records(when: str, snapshot: Snapshot) -> list[e.Record]:
    return [e.Record(_TOPIC, when, msgspec.to_builtins(snapshot)), *[e.Record(_TOPIC, "before")] * (when == "after")]


@dataclass(slots=True)
class Rewind:
    """What a rewind does, or would do, to each file."""

    turns: int
    """How many turns the conversation has afterwards."""
    restored: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Edited by someone else since the agent changed them."""
    problems: list[str] = field(default_factory=list)


async def rewind(
    control: Control, snapshots_of: Callable[[Path], Snapshots], to_turn: int | None, *, force: bool, dry_run: bool
) -> Rewind:
    """Return to just before a turn, counted from 1; or with no turn, to just before the latest rewind."""
    log = control.log
    async with control.exclusive():
        entries = await log.store.read(log.id)
        before_seq, files_from = _target(log.state, entries, to_turn)
        report = Rewind(len(_turn_starts(log.state, before_seq)))
        brackets = _brackets([entry for entry in entries if entry.seq >= files_from])
        if not dry_run:
            await control.close_unfinished("rewound")
        began = log.state.seq + 1
        if "unavailable" in log.state.records.get(_TOPIC, {}):
            report.problems.append(f"Some turns have no snapshot, because {log.state.records[_TOPIC]['unavailable']}.")
        for root in dict.fromkeys(before.root for before, _ in brackets):
            own = [bracket for bracket in brackets if bracket[0].root == root]
            try:
                await _rewind_files(control, snapshots_of(Path(root)), own, report, force=force, dry_run=dry_run)
            except SnapshotError as error:
                report.problems.append(f"The files in {root} cannot be rewound, because {error}.")
        if not dry_run:
            await log.append(*_records_as_of(entries, files_from), e.Rewound(before_seq, began))
        return report


def _turn_starts(state: State, before_seq: int | None = None) -> list[int]:
    starts = []
    turn = state.latest_turn if before_seq is None else state.checkpoints[before_seq].previous_turn
    while turn:
        starts.append(turn.seq)
        turn = turn.previous_turn
    return starts[::-1]


def _target(state: State, entries: Sequence[e.Entry], to_turn: int | None) -> tuple[int, int]:
    """The checkpoint to return to, and the first entry to be taken back."""
    if to_turn is None:
        latest = next(
            (each for each in reversed(entries) if each.seq in state.checkpoints and each.type == "rewound"), None
        )
        if not isinstance(latest, e.Rewound):
            raise UsageError("The session has not been rewound, so there is nothing to undo.")
        return latest.seq, latest.began_seq
    starts = _turn_starts(state)
    if not 1 <= to_turn <= len(starts):
        raise UsageError(f"There is no turn {to_turn}: the session has {len(starts)}, counted from 1.")
    return starts[to_turn - 1], starts[to_turn - 1]


def _brackets(entries: Sequence[e.Entry]) -> list[tuple[Snapshot, Snapshot | None]]:
    brackets: list[tuple[Snapshot, Snapshot | None]] = []
    for entry in entries:
        if isinstance(entry, e.Record) and entry.topic == _TOPIC and isinstance(entry.value, dict):
            snapshot = msgspec.convert(entry.value, Snapshot)
            if brackets and brackets[-1][1] is None and brackets[-1][0].root == snapshot.root:
                brackets[-1] = (brackets[-1][0], snapshot)
            if entry.key == "before":
                brackets.append((snapshot, None))
    return brackets


async def _rewind_files(
    control: Control,
    snapshots: Snapshots,
    brackets: Sequence[tuple[Snapshot, Snapshot | None]],
    report: Rewind,
    *,
    force: bool,
    dry_run: bool,
) -> None:
    now = await asyncio.to_thread(snapshots.take)
    wanted, edited = await asyncio.to_thread(_plan, snapshots, brackets, now)
    changes = {path: version for path, version in sorted(wanted.items()) if force or path not in edited}
    report.kept += sorted(wanted.keys() - changes.keys())
    if changes and not dry_run:
        await control.log.append(*_records("before", now))  # which is what lets this be undone
    for path, version in sorted(changes.items(), key=lambda change: change[1] is not None):  # removals make room
        try:
            if not dry_run:
                await asyncio.to_thread(snapshots.restore, path, version)
            (report.removed if version is None else report.restored).append(path)
        except SnapshotError as error:
            report.problems.append(f"{path} cannot be restored: {error}.")
    if changes and not dry_run:
        await control.log.append(*_records("after", await asyncio.to_thread(snapshots.take)))


def _plan(
    snapshots: Snapshots, brackets: Sequence[tuple[Snapshot, Snapshot | None]], now: Snapshot
) -> tuple[dict[str, Version | None], set[str]]:
    """The version that each changed file should go back to, and the files that someone else has edited since."""
    original: dict[str, Version | None] = {}
    left_as: dict[str, Version | None] = {}
    edited: set[str] = set()
    for first, last in brackets:
        before, after = snapshots.listing(first), snapshots.listing(last or now)
        for path in _differing(before, after):
            original.setdefault(path, before.files.get(path))
            if left_as.get(path, before.files.get(path)) != before.files.get(path):
                edited.add(path)
            left_as[path] = after.files.get(path)
    current = snapshots.listing(now)
    edited |= {path for path, version in left_as.items() if current.files.get(path) != version}
    wanted = {path: version for path, version in original.items() if current.files.get(path) != version}
    return {path: version for path, version in wanted.items() if current.covers(path)}, edited


def _differing(before: Listing, after: Listing) -> list[str]:
    paths = {path for path, _ in before.files.items() ^ after.files.items()}
    return [path for path in paths if before.covers(path) and after.covers(path)]


def _records_as_of(entries: Sequence[e.Entry], seq: int) -> list[e.Record]:
    """Entries that put each record which follows the conversation back as it was."""
    earlier: dict[tuple[str, str], object] = {}
    changed: dict[tuple[str, str], object] = {}
    for entry in entries:
        if isinstance(entry, e.Record) and entry.rewinds:
            (earlier if entry.seq < seq else changed)[entry.topic, entry.key] = entry.value
    return [e.Record(topic, key, earlier.get((topic, key)), rewinds=True) for topic, key in changed]
