"""Commands that read, move and remove stored sessions."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from turnwheel.cli.output import write_json
from turnwheel.cli.session_lookup import existing_session, opened_store
from turnwheel.cli.terminal import exactly, is_dumb, one_line, printable, say, show, write
from turnwheel.core.errors import SessionNotFoundError, UsageError
from turnwheel.core.hashes import hashes_of
from turnwheel.core.store import Selection, SessionInfo, Store
from turnwheel.reports import requests, search
from turnwheel.reports.importing import import_file, import_session
from turnwheel.reports.recording import Recording, load
from turnwheel.reports.text import Line, lines_of
from turnwheel.reports.timeline import timeline_of
from turnwheel.views.figures import age, aligned, counted, dollars, size
from turnwheel.views.quoting import json_line

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}


async def list_sessions(terms: Sequence[str], *, children: bool, here: bool, limit: int | None, as_json: bool) -> None:
    found: list[tuple[SessionInfo, str]] = []
    async with opened_store() as store:
        which = Selection(workspace=str(Path.cwd().resolve())) if here else Selection()
        async with contextlib.aclosing(search.matches(store, which, terms, limit or 1000)) as matches:
            async for info, match in matches:
                with contextlib.suppress(SessionNotFoundError):  # it has just been deleted
                    if children or not (info.is_child and await store.info(info.parent or "")):
                        found.append((await _with_cost_so_far(store, info), match))
                if len(found) == limit:
                    break
        infos = found or await store.sessions(limit=1)
    if as_json:
        write_json([msgspec.structs.asdict(info) | ({"match": match} if terms else {}) for info, match in found])
    elif found:
        _show_table(found)
    else:
        say("No session matches." if infos else "There are no sessions yet. `turnwheel run PROMPT` starts one.")


async def _with_cost_so_far(store: Store, info: SessionInfo) -> SessionInfo:
    """The store's figure leaves out a turn that has not ended."""
    if info.state != "running":
        return info
    return msgspec.structs.replace(info, cost_usd=timeline_of(Recording(info, await store.read(info.id))).cost_usd)


def _show_table(found: Sequence[tuple[SessionInfo, str]]) -> None:
    rows = [("ID", "STATE", "AGE", "TURNS", "COST", "TITLE"), *(_row(info) for info, _ in found)]
    for row, match in zip(aligned(rows), ["", *(match for _, match in found)], strict=True):
        show(row + f"\n    {one_line(match, 110)}" * bool(match))


def _row(info: SessionInfo) -> tuple[str, ...]:
    origin = f"{info.branch}, from {info.parent}" if info.branch else f"child of {info.parent}" if info.parent else ""
    return (
        info.id,
        "interrupted" if info.interrupted else info.state,
        age(time.time() - info.updated_at),
        str(info.turns),
        "-" if info.cost_usd is None else dollars(info.cost_usd),
        one_line(info.title, 60) + f" [{one_line(origin, 60)}]" * bool(origin),
    )


async def show_session(session_id: str, *, full: bool, as_json: bool) -> None:
    async with opened_store() as store:
        timeline = timeline_of(await load(store, session_id))
    if as_json:
        write_json(timeline)
    else:
        show_lines(list(lines_of(timeline, full=full)))


def show_lines(lines: Sequence[Line]) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and not is_dumb()

    def styled(text: str, tone: str) -> str:
        text = printable(text).replace("\n", " ")
        if not (coloured and text):
            return text
        return click.style(text, _COLOURS.get(tone), bold=tone == "strong" or None, dim=tone == "quiet" or None)

    rows = (
        "  " * line.depth + styled(line.text, line.tone) + styled(line.aside and f"  {line.aside}", "quiet")
        for line in lines
    )
    write("".join(f"{row}\n" for row in rows))


async def show_request(session_id: str, number: int) -> None:
    from turnwheel.extensions.telemetry.capture import captured_body

    async with opened_store() as store:
        entries = await store.read(session_id)
        attempt = requests.attempt_numbered(entries, number)
        body = await captured_body(store, session_id, entries, attempt.seq)
    if body is None:
        advice = "To keep exact bodies, run with --set telemetry.capture=true."
        if attempt.purpose != "step":
            raise UsageError(f"Request {number} was made for {attempt.purpose}, and was not captured. {advice}")
        request = requests.request_of(requests.state_before(entries, attempt.seq))
        verdict = "Its hashes match" if hashes_of(request) == attempt.hashes else "It DIFFERS from"
        say(f"Request {number} was not captured, so this is rebuilt from the log. {verdict} what was sent. {advice}")
        body = json_line({"model": attempt.model, **requests.as_json(request)})
    if sys.stdout.isatty():
        with contextlib.suppress(ValueError):
            body = msgspec.json.format(body)
        show(exactly(body.decode(errors="replace")))
    else:
        write(body)


async def export(session_id: str, kind: str) -> None:
    from turnwheel.reports.exports import exported

    async with opened_store() as store:
        write(await exported(store, session_id, kind))


async def import_(path: str) -> None:
    name = "<stdin>" if path == "-" else path
    async with opened_store() as store:
        report = await (import_session(store, sys.stdin.buffer, name) if path == "-" else import_file(store, path))
    for problem in report.problems:
        say(f"{name}: {problem}.")
    show(report.session_id)


async def delete(session_ids: Sequence[str]) -> None:
    from turnwheel.agent.housekeeping import delete_session

    async with opened_store() as store:
        for session_id in session_ids:  # so that a slip in one of them deletes nothing
            await existing_session(store, session_id)
        for session_id in session_ids:
            with contextlib.suppress(SessionNotFoundError):  # it has gone with its parent
                await delete_session(store, session_id)


async def prune(seconds: float, *, unfinished: bool, dry_run: bool) -> None:
    from turnwheel.agent import housekeeping

    async with opened_store() as store:
        before = _bytes_on_disk(store)
        pruned = await housekeeping.prune(store, seconds, unfinished=unfinished, dry_run=dry_run)
    if not pruned:
        say("No session is that old" + ("." if unfinished else ", or those that are have an unfinished turn."))
        return
    _show_table([(family[0], "") for family in pruned])
    children, freed = sum(len(family) - 1 for family in pruned), before - _bytes_on_disk(store)
    what = counted(len(pruned), "session")
    if children:
        what += f" and {children:,} {'child' if children == 1 else 'children'}"
    say(f"That would delete {what}." if dry_run else f"Deleted {what}." + f" That freed {size(freed)}." * (freed > 0))


def _bytes_on_disk(store: Store) -> int:
    files = [store.path, Path(f"{store.path}-wal")] if store.path else []
    total = 0
    for file in (*files, *(store.snapshots.rglob("*") if store.snapshots else ())):
        with contextlib.suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total
