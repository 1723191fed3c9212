"""A session as JSON Lines: a header, its entries, its descendants' as `child_event`s, then the blobs of them all."""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, BinaryIO

import msgspec
from msgspec import Struct

from turnwheel.core import events as e
from turnwheel.core.copies import blobs_of
from turnwheel.core.errors import UsageError
from turnwheel.core.format1 import upgraded
from turnwheel.core.store import Store, blob_id
from turnwheel.reports.recording import load
from turnwheel.views.quoting import json_line

MAX_EXPORT_BYTES = 2**30
MAX_LINE_BYTES = 300 * 2**20  # the largest blob, in base64
MAX_DAMAGED_LINES = 10_000
_OPENING_BYTES = 2**20
_SPOOLED_IN_MEMORY = 2**20
_MAX_SEQ = 2**31


class Header(Struct, tag="session"):
    format: int
    id: str
    parent: str | None = None
    branch: str | None = None


class _Blob(Struct, tag="blob"):
    id: str
    data: bytes


_Record = e.Entry | e.ChildEvent | Header | _Blob
_decoder: "msgspec.json.Decoder[_Record]" = msgspec.json.Decoder(_Record)


async def export_session(store: Store, session_id: str) -> AsyncIterator[bytes]:
    """Each line, with its ending."""
    recording = await load(store, session_id)
    info, family = recording.info, list(recording.family())
    for record in (Header(e.FORMAT_VERSION, info.id, info.parent, info.branch), *recording.entries):
        yield json_line(record)
    members = {each.child_id: each.member for log in family for each in log.entries if isinstance(each, e.ChildStarted)}
    for child in family[1:]:
        for entry in child.entries:
            yield json_line(e.ChildEvent(child.info.id, members[child.info.id], entry, session_id=info.id))
    written = set[str]()
    for each in family:
        for blob in blobs_of(each.entries):
            if blob not in written and (data := await store.get_blob(each.info.id, blob)) is not None:
                written.add(blob)
                yield json_line(_Blob(blob, data))


@dataclass(slots=True)
class Contents:
    """What could be read of an export."""

    spool: IO[bytes]
    header: Header | None = None
    logs: dict[str | None, dict[int, e.Entry]] = field(default_factory=lambda: defaultdict(dict))
    """Entries by seq: the session's own under None, and each descendant's under its id."""
    blobs: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where each is in the spool, and its size."""

    def keep_blob(self, data: bytes) -> None:
        self.blobs[blob_id(data)] = self.spool.tell(), len(data)
        self.spool.write(data)

    def blob(self, blob: str) -> bytes:
        start, size = self.blobs[blob]
        self.spool.seek(start)
        return self.spool.read(size)


@contextlib.contextmanager
def read_export(source: BinaryIO, name: str, problems: list[str]) -> Iterator[Contents]:
    """It adds to `problems` what it had to skip. The logs are in memory, and the blobs in a temporary file."""
    with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
        try:
            _read(file := Contents(spool), _lines(source, name), name, problems)
        except OSError as error:
            raise UsageError(f"Cannot import {name}: {error.strerror}.") from error
        if file.header is None and not file.logs.get(None):
            raise _no_session(name)
        yield file


def _no_session(name: str) -> UsageError:
    return UsageError(f"{name} holds no session. Import a file that `turnwheel export --format jsonl` wrote.")


def _lines(source: BinaryIO, name: str) -> Iterator[bytes]:
    """In UTF-8, whatever an editor or a shell has saved them as."""
    too_large = UsageError(f"{name} is over {MAX_EXPORT_BYTES >> 20:,} MB. Check that it is the right file.")
    with contextlib.suppress(io.UnsupportedOperation):  # it is in memory
        if os.fstat(source.fileno()).st_size > MAX_EXPORT_BYTES:
            raise too_large
    piece, size, unfinished = source.read(_OPENING_BYTES), 0, bytearray()
    encoding = json.detect_encoding(piece)
    if '"type"' not in piece.decode(encoding, "replace"):
        raise _no_session(name)
    decoder = None if encoding.startswith("utf-8") else codecs.getincrementaldecoder(encoding)("replace")
    after_return = False
    while piece:
        if (size := size + len(piece)) > MAX_EXPORT_BYTES:
            raise too_large
        piece = decoder.decode(piece).encode() if decoder else piece
        for line in piece.removeprefix(b"\n" * after_return).splitlines(keepends=True):  # of bytes: only CR and LF
            unfinished += line
            if line.endswith((b"\r", b"\n")):
                yield bytes(unfinished)
                unfinished.clear()
        if len(unfinished) > MAX_LINE_BYTES:
            raise UsageError(f"{name} has a line of over {MAX_LINE_BYTES >> 20} MB. Check that it is the right file.")
        after_return, piece = piece.endswith(b"\r"), source.read(_OPENING_BYTES)
    yield bytes(unfinished)


def _read(file: Contents, lines: Iterable[bytes], name: str, problems: list[str]) -> None:
    for number, record in _records(lines, name, problems):
        if isinstance(record, Header):
            if file.header and record.id != file.header.id:
                raise UsageError(f"{name}, line {number}: a second session begins. Import one session a file.")
            if record.format > e.FORMAT_VERSION:
                raise UsageError(f"{name} was exported by a newer Turnwheel. Upgrade to import it.")
            file.header = record
        elif isinstance(record, _Blob):
            file.keep_blob(record.data)
        else:
            child_id, entry = (record.child_id, record.event) if isinstance(record, e.ChildEvent) else (None, record)
            if not 0 < entry.seq < _MAX_SEQ or file.logs[child_id].setdefault(entry.seq, entry) is not entry:
                problems.append(f"line {number} was skipped: its seq, {entry.seq}, is repeated or out of range")


def _records(lines: Iterable[bytes], name: str, problems: list[str]) -> Iterator[tuple[int, _Record]]:
    for number, raw in enumerate(lines, 1):
        if len(problems) > MAX_DAMAGED_LINES:
            raise UsageError(f"{name} has over {MAX_DAMAGED_LINES:,} damaged lines. Check that it is the right file.")
        if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            yield number, upgraded(_decoder.decode(line))
        except (ValueError, RecursionError) as error:
            problems.append(f"line {number} is damaged, and was skipped: {error}")
            yield from ((number, record) for record in _salvaged(line))


def _salvaged(line: bytes) -> Iterator[_Record]:
    """A torn write leaves NULs or half a record, with the next whole record on the same line."""
    for piece in filter(None, line.split(b"\0")):
        for opening in itertools.islice(re.finditer(rb'(?<!"event":)\{"type":', piece), 50):
            try:
                record = _decoder.decode(piece[opening.start() :])
            except (ValueError, RecursionError):
                continue
            yield upgraded(record)
            break
