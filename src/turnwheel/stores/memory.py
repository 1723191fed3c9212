"""A store that lasts as long as the process."""

import bisect
import copy
import functools
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct
from msgspec.structs import asdict, replace

from turnwheel.core.errors import SessionBusyError, SessionNotFoundError
from turnwheel.core.events import ChildStarted, Entry
from turnwheel.core.inbox import Mail
from turnwheel.core.store import (
    EVERY_SESSION,
    Note,
    Selection,
    SessionInfo,
    Shelf,
    Spend,
    StaleWriteError,
    Store,
    Summary,
    blob_id,
)

if TYPE_CHECKING:
    from turnwheel.stores.notes import NotesInMemory


class _Session(Struct):
    info: SessionInfo
    entries: list[Entry]
    inbox: dict[str, Mail] = {}
    blobs: dict[str, bytes] = {}
    settings: dict[str, Any] | None = None
    token: int = 0
    owned: bool = False

    def current_info(self) -> SessionInfo:
        updated_at = max(self.info.updated_at, self.entries[-1].at if self.entries else 0)
        return replace(self.info, updated_at=updated_at, interrupted=self.info.state == "running" and not self.owned)


class _Sessions(dict[str, _Session]):
    def __missing__(self, session_id: str) -> NoReturn:
        raise SessionNotFoundError(session_id)


class MemoryStore(Store):
    waits = False

    def __init__(self) -> None:
        self._sessions = _Sessions()
        self._with_mail: set[str] = set()
        self._tallies: Counter[Shelf] = Counter()
        self._values: dict[str, dict[str, Any]] = {}
        self._days: dict[str, Spend] = {}
        self._lock = threading.Lock()  # agents on different threads may share a store

    def _remove(self, session_id: str) -> _Session:
        session = self._sessions.pop(session_id)
        for shelf in Shelf.holding(session.info):
            self._tallies[shelf] -= 1
            if not self._tallies[shelf]:
                del self._tallies[shelf]
        return session

    async def create(self, info: SessionInfo, entries: Sequence[Entry] = ()) -> bool:
        session = _Session(info, [replace(entry, session_id=info.id) for entry in entries])
        with self._lock:
            if is_new := self._sessions.setdefault(info.id, session) is session:
                self._tallies.update(Shelf.holding(info))
        return is_new

    async def info(self, session_id: str) -> SessionInfo | None:
        session = self._sessions.get(session_id)
        return session.current_info() if session else None

    async def sessions(
        self, which: Selection = EVERY_SESSION, *, offset: int = 0, limit: int | None = None
    ) -> list[SessionInfo]:
        infos = [
            each.current_info() for each in list(self._sessions.values()) if which.admits(each.info, self._with_mail)
        ]
        return sorted(infos, key=lambda info: info.updated_at, reverse=True)[offset:][:limit]

    async def count(self, which: Selection = EVERY_SESSION) -> int:
        return (
            self._tallies[which.shelf]
            if which.shelf and which == Selection(which.shelf)
            else await super().count(which)
        )

    async def delete(self, session_id: str) -> None:
        with self._lock:
            if self._sessions[session_id].owned:
                raise SessionBusyError(session_id)
            self._remove(session_id)
            self._with_mail.discard(session_id)

    async def read(self, session_id: str, after: int = 0, limit: int | None = None) -> list[Entry]:
        entries = self._sessions[session_id].entries
        start = bisect.bisect_right(entries, after, key=attrgetter("seq"))
        return entries[start : None if limit is None else start + limit]

    async def acquire(self, session_id: str) -> int | None:
        with self._lock:
            session = self._sessions[session_id]
            if session.owned:
                return None
            session.owned, session.token = True, session.token + 1
            return session.token

    async def owner_token(self, session_id: str) -> int | None:
        session = self._sessions.get(session_id)
        return session.token if session and session.owned else None

    async def release(self, session_id: str, token: int) -> None:
        with self._lock:
            if (session := self._sessions.get(session_id)) and session.token == token:
                session.owned = False

    async def append(
        self,
        session_id: str,
        token: int,
        entries: Sequence[Entry],
        *,
        expected_seq: int,
        consume: Collection[str] = (),
        summary: Summary | None = None,
        spend: tuple[str, Spend] | None = None,
    ) -> None:
        session = self._sessions[session_id]
        stored = session.entries
        if not session.owned or session.token != token or (stored[-1].seq if stored else 0) != expected_seq:
            raise StaleWriteError(session_id)
        stored += entries  # which only the owner changes, so it needs no lock
        if summary:
            session.info = replace(session.info, **asdict(summary))
        if consume or spend:
            with self._lock:
                if consume:
                    self._consume(session, consume)
                if spend:
                    day, amount = spend
                    self._days[day] = amount.plus(self._days[day]) if day in self._days else amount

    def _consume(self, session: _Session, mail_ids: Collection[str]) -> None:
        for mail_id in mail_ids:
            session.inbox.pop(mail_id, None)
        if not session.inbox:
            self._with_mail.discard(session.info.id)

    async def flush(self) -> None:
        """There is no disk."""

    async def post(self, session_id: str, mail: Mail) -> None:
        with self._lock:
            self._sessions[session_id].inbox.setdefault(mail.id, mail)
            self._with_mail.add(session_id)

    async def inbox(self, session_id: str) -> list[Mail]:
        return list(self._sessions[session_id].inbox.values())

    async def sessions_with_mail(self) -> set[str]:
        return set(self._with_mail)

    async def put_blob(self, session_id: str, data: bytes) -> str:
        blob = blob_id(data)
        self._sessions[session_id].blobs.setdefault(blob, data)
        return blob

    async def get_blob(self, session_id: str, blob: str) -> bytes | None:
        return self._sessions[session_id].blobs.get(blob)

    async def settings(self, session_id: str) -> dict[str, Any] | None:
        return self._sessions[session_id].settings

    async def save_settings(self, session_id: str, settings: dict[str, Any]) -> None:
        self._sessions[session_id].settings = settings

    async def values(self, scope: str) -> dict[str, Any]:
        return dict(self._values.get(scope, {}))

    async def put_value(self, scope: str, key: str, value: Any) -> None:
        values = self._values.setdefault(scope, {})
        values[key] = value
        if value is None:
            del values[key]

    @functools.cached_property
    def _notes(self) -> "NotesInMemory":
        from turnwheel.stores.notes import NotesInMemory

        return NotesInMemory()

    async def notes(self, scope: str, query: str | None, limit: int) -> list[Note]:
        with self._lock:
            return self._notes.find(scope, query, limit)

    async def add_note(self, scope: str, note: Note) -> None:
        with self._lock:
            self._notes.add(scope, note)

    async def remove_note(self, scope: str, note_id: str) -> bool:
        with self._lock:
            return self._notes.remove(scope, note_id)

    async def spent(self, day: str) -> Spend:
        return self._days.get(day, Spend())

    async def charge(
        self, day: str, amount: Spend, *, max_tokens: int | None = None, max_usd: Decimal | None = None
    ) -> bool:
        with self._lock:
            total = self._days.get(day, Spend()).plus(amount)
            if fits := total.within(max_tokens, max_usd):
                self._days[day] = total
            return fits


class ForgetfulStore(MemoryStore):
    """For `store=False`."""

    forgets = True

    def split_off(self, session_id: str) -> Store:
        own = copy.copy(self)  # with the same ledger, so that a handle which is kept is no way round a daily limit
        own._sessions, own._with_mail, own._tallies, own.forgets = _Sessions(), set(), Counter(), False
        with self._lock:
            family = [session_id]
            for member in family:
                if member in self._sessions:
                    own._sessions[member] = session = self._remove(member)
                    own._tallies.update(Shelf.holding(session.info))
                    family += {entry.child_id for entry in session.entries if isinstance(entry, ChildStarted)}
            self._with_mail.difference_update(family)
        return own
