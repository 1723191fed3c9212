"""A session as JSON Lines: a header, the entries, then the blobs that they refer to."""

import codecs
import itertools
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from turnwheel.core import events as e
from turnwheel.core.copies import Copy, blobs_of
from turnwheel.core.errors import SessionNotFoundError, UsageError
from turnwheel.core.files import sniff_encoding
from turnwheel.core.model import DEFAULT_MODEL
from turnwheel.core.store import SessionInfo, Store, blob_id
from turnwheel.core.text import new_id

_MAX_SEQ = 2**31
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x80, 0xA0), 0x2028, 0x2029)}


class _Header(Struct, tag="session"):
    format: int
    id: str
    parent: str | None = None
    branch: str | None = None


class _Blob(Struct, tag="blob"):
    id: str
    data: bytes


_decoder: "msgspec.json.Decoder[e.Entry | _Header | _Blob]" = msgspec.json.Decoder(e.Entry | _Header | _Blob)


async def export_session(store: Store, session_id: str) -> AsyncIterator[bytes]:
    """Each line, with its ending."""
    info = await store.info(session_id)
    if info is None:
        raise SessionNotFoundError(session_id)
    entries = await store.read(session_id)
    for record in (_Header(e.FORMAT_VERSION, info.id, info.parent, info.branch), *entries):
        yield json_line(record)
    for blob in blobs_of(entries):
        if (data := await store.get_blob(session_id, blob)) is not None:
            yield json_line(_Blob(blob, data))


def json_line(record: object) -> bytes:
    """With the characters escaped that some readers take for a line's end, or a terminal for a command."""
    line = e.to_json(record)
    if not line.isascii():
        line = line.decode().translate(_ESCAPES).encode()
    return line + b"\n"


@dataclass(slots=True)
class Imported:
    session_id: str = ""
    problems: list[str] = field(default_factory=list)


async def import_session(store: Store, data: bytes, name: str) -> Imported:
    """Store what can be read. The session keeps its id if that is free, and brings no settings with it."""
    report, header, blobs = Imported(), None, {}
    entries: dict[int, e.Entry] = {}
    for number, record in _records(data, report):
        if isinstance(record, _Header):
            if header and record.id != header.id:
                raise UsageError(f"{name}, line {number}: a second session begins. Import one session a file.")
            if record.format > e.FORMAT_VERSION:
                raise UsageError(f"{name} was exported by a newer Turnwheel. Upgrade to import it.")
            header = record
        elif isinstance(record, _Blob):
            blobs[blob_id(record.data)] = record.data
        elif not 0 < record.seq < _MAX_SEQ or entries.setdefault(record.seq, record) is not record:
            report.problems.append(f"line {number} was skipped: its seq, {record.seq}, is repeated or out of range")
    if header is None and not entries:
        raise UsageError(f"{name} holds no session. Import a file that `turnwheel export --format jsonl` wrote.")
    header = header or _Header(e.FORMAT_VERSION, next(iter(entries.values())).session_id or new_id())
    copy = Copy(SessionInfo.new(header.id, parent=header.parent, branch=header.branch))
    _mend(copy, [entries[seq] for seq in sorted(entries)], report)
    if len(entries) < max(entries, default=0) or not blobs.keys() >= set(blobs_of(copy.entries)):
        copy.add(e.HistoryStripped("reasoning", "part of the history that it was bound to is lost"))
    while not await copy.save(store):
        copy.info = msgspec.structs.replace(copy.info, id=new_id())
    for blob in blobs_of(copy.entries):
        if blob in blobs:
            await store.put_blob(copy.info.id, blobs[blob])
        else:
            report.problems.append(f"the image or long output {blob} is missing or damaged")
    report.session_id = copy.info.id
    return report


def _records(data: bytes, report: Imported) -> Iterator[tuple[int, e.Entry | _Header | _Blob]]:
    mark, encoding = sniff_encoding(data)
    data = data[len(mark) :] if encoding == "utf-8" else data[len(mark) :].decode(encoding, "replace").encode()
    for number, raw in enumerate(data.splitlines(), 1):  # of bytes, so only at CR and LF
        if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            yield number, _decoder.decode(line)
        except (ValueError, RecursionError) as error:
            report.problems.append(f"line {number} is damaged, and was skipped: {error}")
            yield from ((number, record) for record in _salvaged(line))


def _salvaged(line: bytes) -> Iterator[e.Entry | _Header | _Blob]:
    """A torn write leaves NULs or half a record, with the next whole record on the same line."""
    for piece in filter(None, line.split(b"\0")):
        for opening in itertools.islice(re.finditer(rb'\{"type":', piece), 50):
            try:
                record = _decoder.decode(piece[opening.start() :])
            except (ValueError, RecursionError):
                continue
            yield record
            break


def _mend(copy: Copy, entries: list[e.Entry], report: Imported) -> None:
    """The state pairs every call with a result whatever it is given. This reports where it had to."""
    state, started = (
        copy.state,
        {entry.call_id for entry in entries if isinstance(entry, e.ToolStarted) and entry.name.startswith("harness_")},
    )
    for entry in entries:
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
        report.problems.append("the last turn had open calls, which were closed without being run")
    copy.close_turn("imported")
    copy.revoke_leases()
    if state.model not in (None, DEFAULT_MODEL) or state.max_output_tokens:
        copy.add(e.ModelSwitched("user", DEFAULT_MODEL, 0))
