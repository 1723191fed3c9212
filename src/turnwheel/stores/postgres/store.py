"""The store's operations, each as one statement."""

import asyncio
import contextlib
import hashlib
import math
import os
import re
import secrets
import time
import unicodedata
import weakref
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, StoreError
from turnwheel.core.events import Entry, to_json
from turnwheel.core.inbox import Mail
from turnwheel.core.store import ANY_GRAM, Indexed, Note, SessionInfo, Spend, StaleWriteError, Summary, blob_id
from turnwheel.stores import catalog
from turnwheel.stores.bodies import entry_body, read_entry, read_mail
from turnwheel.stores.notes import query_words
from turnwheel.stores.postgres.address import Address
from turnwheel.stores.postgres.leases import HELD, Leases
from turnwheel.stores.postgres.relay import NotifyRelay
from turnwheel.stores.postgres.schema import read_info
from turnwheel.stores.postgres.server import Row, Server

HANDOVER_SECONDS = 0.5
_LAST_SEQ = 2**63 - 1
_INFO = f"SELECT info, summary, updated_at, {HELD} FROM sessions"
_CHANGED = "SELECT EXISTS (SELECT FROM changed)"
_ADD_ENTRIES = """added AS (
    INSERT INTO entries SELECT number, new.*
    FROM changed, unnest(%(seqs)b::bigint[], %(ats)b::float8[], %(bodies)b::text[]) AS new
)"""
_CONSUME = "consumed AS (DELETE FROM inbox USING changed WHERE session = number AND id = ANY(%(consume)b::bytea[]))"
_OR_ADD = "ON CONFLICT (day) DO UPDATE SET tokens = spend.tokens + excluded.tokens, usd = spend.usd + excluded.usd"
_SPEND = f"spent AS (INSERT INTO spend SELECT %(day)s, %(tokens)s, %(usd)s FROM changed {_OR_ADD})"
_LIST = f"""listed AS (
    INSERT INTO catalog SELECT number, {", ".join(f"%({name})s" for name in catalog.COLUMNS)} FROM changed
), counted AS (
    INSERT INTO tallies SELECT shelf, 1 FROM changed, unnest(ARRAY[%(owner_shelf)s, %(group_shelf)s]::bytea[]) AS shelf
    WHERE shelf IS NOT NULL ON CONFLICT (shelf) DO UPDATE SET sessions = tallies.sessions + 1
)"""
_TOUCH = """touched AS (
    UPDATE catalog SET changed_at = greatest(changed_at, %(at)s), state = coalesce(%(state)s, state), indexed = false
    FROM changed WHERE catalog.number = changed.number
)"""
_MAX_INDEXED_CHARS = 100_000  # a tsvector holds a megabyte


class PostgresStore(catalog.CataloguedStore):
    AMONG = "number = ANY(ARRAY({}))"
    HOLDS_GRAMS = f"(grams @> :grams::integer[] OR grams @> ARRAY[{ANY_GRAM}])"
    LATEST_HOLDS_GRAMS = f"(SELECT true FROM search WHERE rowid = latest.number AND {HOLDS_GRAMS})"
    relay: NotifyRelay
    can_go_back = True

    def __init__(self, url: str) -> None:
        address = Address.parse(url)
        self.location, self.snapshots, self.passwords = str(address), address.snapshots, address.passwords
        self.lease = timedelta(seconds=address.lease_seconds)
        self._address = address
        self.start_afresh()
        _stores.add(self)

    def start_afresh(self) -> None:
        """Also in a forked child, which has none of its parent's threads, and must use none of its connections."""
        self._server = Server(self._address)
        self._leases = Leases(self._server, self._address.lease_seconds)
        self.relay = NotifyRelay(self._server)
        self._touched_at: dict[int, float] = {}

    @property
    def errors(self) -> int:
        return self._server.errors

    async def _rows(self, session_id: str, query: str, /, **values: Any) -> list[Row]:
        """The rows of a query that may use the session's columns. Its first column is never NULL."""
        joined = f"SELECT found.* FROM sessions LEFT JOIN LATERAL ({query}) AS found ON true WHERE sessions.id = %(id)s"
        if not (rows := await self._server.read(joined, id=_checked(session_id), **values)):
            raise SessionNotFoundError(session_id)
        return [] if rows[0][0] is None else rows

    async def _change(self, session_id: str, steps: str, /, **values: Any) -> bool:
        """Whether the step named `changed` gave a row."""
        outcome = f"{_CHANGED} FROM sessions WHERE id = %(id)s"
        if (changed := await self._server.write(steps, outcome, id=_checked(session_id), **values)) is None:
            raise SessionNotFoundError(session_id)
        return changed

    async def _change_unowned(self, session_id: str, steps: str, /, **values: Any) -> bool:
        """An owner with no turn running is about to leave. Whoever has just seen its result must not find it busy."""
        give_up = time.monotonic() + HANDOVER_SECONDS
        while not await self._change(session_id, steps, **values):
            info = await self.info(session_id)
            if time.monotonic() > give_up or (info and info.state == "running" and not info.interrupted):
                return False
            await asyncio.sleep(0.01)
        return True

    async def create(self, info: SessionInfo, entries: Sequence[Entry] = ()) -> bool:
        steps = f"""changed AS (
            INSERT INTO sessions (id, info, seq, updated_at) VALUES (%(id)s, %(info)s, %(seq)s, %(at)s)
            ON CONFLICT (id) DO NOTHING RETURNING number
        ), {_ADD_ENTRIES}, {_LIST}"""
        seq, at = (entries[-1].seq, max(info.updated_at, entries[-1].at)) if entries else (0, info.updated_at)
        values = {"id": info.id, "info": _json(info), "seq": seq, "at": at, **_columns(entries)}
        values |= catalog.row_of(replace(info, updated_at=at))
        return bool(await self._server.write(steps, _CHANGED, **values))

    async def info(self, session_id: str) -> SessionInfo | None:
        rows = await self._server.read(f"{_INFO} WHERE id = %(id)s", id=session_id) if session_id.isprintable() else []
        return _info(*rows[0]) if rows else None

    async def _has_catalog(self) -> bool:
        return await self._server.is_current()

    async def _sessions_numbered(self, query: str, values: catalog.Values) -> list[SessionInfo]:
        return await _decoded(await self._ask(f"{_INFO} WHERE {self.AMONG.format(query)}", values), _info)

    async def _figure(self, query: str, values: catalog.Values) -> int:
        return int((await self._ask(query, values))[0][0])

    async def _ask(self, query: str, values: catalog.Values) -> list[Row]:
        query = re.sub(r"(?<!:):(\w+)", r"%(\1)s", query)
        return await self._server.read(query, **values | {"grams": list(values.get("grams", ()))})

    async def index(self, sessions: Sequence[Indexed]) -> None:
        steps = f"""unchanged AS (
            SELECT number, given.grams::integer[]
            FROM unnest(%(ids)s::text[], %(seqs)s::bigint[], %(grams)s::text[]) AS given (id, seq, grams)
            JOIN sessions USING (id, seq) WHERE NOT {HELD} FOR SHARE OF sessions SKIP LOCKED
        ), kept AS (
            INSERT INTO search TABLE unchanged ON CONFLICT (rowid) DO UPDATE SET grams = excluded.grams
        ), marked AS (UPDATE catalog SET indexed = true WHERE {self.AMONG.format("SELECT number FROM unchanged")})"""
        ids, seqs, grams = map(list, zip(*sessions, strict=True))
        await self._server.write(steps, ids=ids, seqs=seqs, grams=[f"{{{_json(each)[1:-1]}}}" for each in grams])

    async def delete(self, session_id: str) -> None:
        steps = f"""changed AS (DELETE FROM sessions WHERE id = %(id)s AND NOT {HELD} RETURNING number),
        counted AS (
            UPDATE tallies SET sessions = sessions - 1 FROM changed JOIN catalog USING (number)
            WHERE shelf = ANY(ARRAY[owner_shelf, group_shelf])
        ),
        used AS (DELETE FROM blob_users USING changed WHERE session = number RETURNING session, blob),
        freed AS (
            DELETE FROM blobs USING used WHERE id = used.blob
            AND NOT EXISTS (SELECT FROM blob_users AS other WHERE other.blob = id AND other.session <> used.session)
        )"""
        if not await self._change_unowned(session_id, steps):
            raise SessionBusyError(session_id)

    async def read(self, session_id: str, after: int = 0, limit: int | None = None) -> list[Entry]:
        query = "SELECT seq, at, body FROM entries WHERE session = number AND seq > %(after)s::bigint ORDER BY seq"
        after = min(max(after, 0), _LAST_SEQ)
        rows = await self._rows(session_id, f"{query} LIMIT %(limit)s::bigint", after=after, limit=limit)
        return await _decoded(rows, lambda seq, at, body: read_entry(body, session_id, seq, at))

    async def tail(self, session_id: str, count: int) -> list[Entry]:
        query = "SELECT seq, at, body FROM entries WHERE session = number ORDER BY seq DESC LIMIT %(count)s"
        rows = await self._rows(session_id, query, count=count)
        return [read_entry(body, session_id, seq, at) for seq, at, body in reversed(rows)]

    async def acquire(self, session_id: str) -> int | None:
        steps = f"""changed AS (
            UPDATE sessions SET token = %(token)s, lease = %(lease)s, renewed_at = now()
            WHERE id = %(id)s AND NOT {HELD} RETURNING number
        )"""
        token = secrets.randbits(63)  # a count would start again in a session that was deleted and made anew
        if not await self._change_unowned(session_id, steps, token=token, lease=self.lease):
            return None
        self._leases.keep(session_id, token)
        return token

    async def owner_token(self, session_id: str) -> int | None:
        rows = await self._server.read(f"SELECT token FROM sessions WHERE id = %(id)s AND {HELD}", id=session_id)
        return rows[0][0] if rows else None

    def owner_may_be_dead(self, session_id: str) -> bool:
        return not self._leases.has(session_id)

    async def release(self, session_id: str, token: int) -> None:
        self._touched_at.pop(token, None)
        if self._leases.drop(token):
            steps = "changed AS (UPDATE sessions SET token = NULL WHERE id = %(id)s AND token = %(token)s)"
            with contextlib.suppress(StoreError):  # the lease will run out by itself
                await self._server.write(steps, id=session_id, token=token)
            self.relay.send(session_id, 0, None)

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
        steps = f"""changed AS (
            UPDATE sessions SET seq = %(seq)s, updated_at = greatest(updated_at, %(at)s), renewed_at = now(),
                summary = coalesce(%(summary)s, summary)
            WHERE id = %(id)s AND token = %(token)s AND seq = %(expected)s RETURNING number
        ), {_ADD_ENTRIES}"""
        seq, at = (entries[-1].seq, entries[-1].at) if entries else (expected_seq, 0.0)
        values: dict[str, Any] = {"seq": seq, "at": at, "summary": summary and _json(summary), **_columns(entries)}
        if consume:
            steps += f", {_CONSUME}"
            values["consume"] = [_digest(mail_id) for mail_id in consume]
        if spend:
            steps += f", {_SPEND}"
            values |= {"day": spend[0], **asdict(spend[1])}
        if touches := summary or (entries and abs(at - self._touched_at.get(token, -math.inf)) > catalog.TOUCH_SECONDS):
            steps += f", {_TOUCH}"
            values["state"] = summary and catalog.state_of(summary)
        if not await self._change(session_id, steps, token=token, expected=expected_seq, **values):
            raise StaleWriteError(session_id)
        if touches:
            self._touched_at[token] = at
        for entry in entries:
            self.relay.send(session_id, entry.seq - 1, entry)

    async def flush(self) -> None:
        """Every commit has been flushed. A cancel that came during the last one lands here, before a tool starts."""
        await asyncio.sleep(0)

    async def post(self, session_id: str, mail: Mail) -> None:
        steps = """changed AS (
            INSERT INTO inbox (session, id, body) SELECT number, %(mail)s, %(body)s FROM sessions WHERE id = %(id)s
            ON CONFLICT DO NOTHING RETURNING session
        )"""
        await self._change(session_id, steps, mail=_digest(mail.id), body=_json(mail))

    async def inbox(self, session_id: str) -> list[Mail]:
        rows = await self._rows(session_id, "SELECT body FROM inbox WHERE session = number ORDER BY arrival")
        return [read_mail(body, session_id) for (body,) in rows]

    async def sessions_with_mail(self) -> set[str]:
        query = "SELECT id FROM sessions WHERE number IN (SELECT session FROM inbox)"
        return {session_id for (session_id,) in await self._server.read(query)}

    async def put_blob(self, session_id: str, data: bytes) -> str:
        steps = """changed AS (SELECT number FROM sessions WHERE id = %(id)s),
        kept AS (INSERT INTO blobs SELECT %(blob)s, %(data)b FROM changed ON CONFLICT DO NOTHING),
        used AS (INSERT INTO blob_users SELECT number, %(blob)s FROM changed ON CONFLICT DO NOTHING)"""
        await self._change(session_id, steps, blob=(blob := blob_id(data)), data=data)
        return blob

    async def get_blob(self, session_id: str, blob: str) -> bytes | None:
        query = "SELECT data FROM blob_users JOIN blobs ON blob = blobs.id WHERE session = number AND blob = %(blob)s"
        rows = await self._rows(session_id, query, blob=blob if blob.isprintable() else "")
        return bytes(rows[0][0]) if rows else None

    async def settings(self, session_id: str) -> dict[str, Any] | None:
        rows = await self._rows(session_id, "SELECT settings")
        return msgspec.json.decode(rows[0][0], type=dict[str, Any]) if rows else None

    async def save_settings(self, session_id: str, settings: dict[str, Any]) -> None:
        steps = "changed AS (UPDATE sessions SET settings = %(settings)s WHERE id = %(id)s RETURNING number)"
        await self._change(session_id, steps, settings=_json(settings))

    async def values(self, scope: str) -> dict[str, Any]:
        query = "SELECT pair FROM scoped WHERE scope = %(scope)s ORDER BY arrival"
        return dict(msgspec.json.decode(pair) for (pair,) in await self._server.read(query, scope=_digest(scope)))

    async def put_value(self, scope: str, key: str, value: Any) -> None:
        remove = "changed AS (DELETE FROM scoped WHERE scope = %(scope)s AND key = %(key)s)"
        put = """changed AS (
            INSERT INTO scoped (scope, key, pair) VALUES (%(scope)s, %(key)s, %(pair)s)
            ON CONFLICT (scope, key) DO UPDATE SET pair = excluded.pair, arrival = DEFAULT
        )"""
        steps = remove if value is None else put
        await self._server.write(steps, scope=_digest(scope), key=_digest(key), pair=_json([key, value]))

    async def notes(self, scope: str, query: str | None, limit: int) -> list[Note]:
        every = "SELECT note FROM notes WHERE scope = %(scope)s ORDER BY arrival LIMIT %(limit)s"
        best = """SELECT note FROM notes, to_tsquery('english', %(words)s) AS wanted
            WHERE scope = %(scope)s AND words @@ wanted
            ORDER BY ts_rank(words, wanted, 1) DESC, arrival LIMIT %(limit)s"""
        words = " | ".join(_plain_words(" ".join(query_words(query or ""))))
        rows = await self._server.read(every if query is None else best, scope=_digest(scope), words=words, limit=limit)
        return [msgspec.json.decode(note, type=Note) for (note,) in rows]

    async def add_note(self, scope: str, note: Note) -> None:
        steps = """changed AS (
            INSERT INTO notes (scope, id, note, words)
            VALUES (%(scope)s, %(id)s, %(note)s, to_tsvector('english', %(words)s))
            ON CONFLICT (scope, id) DO UPDATE SET note = excluded.note, words = excluded.words, arrival = DEFAULT
        )"""
        words = " ".join(_plain_words(note.text[:_MAX_INDEXED_CHARS]))
        await self._server.write(steps, scope=_digest(scope), id=_digest(note.id), note=_json(note), words=words)

    async def remove_note(self, scope: str, note_id: str) -> bool:
        steps = "changed AS (DELETE FROM notes WHERE scope = %(scope)s AND id = %(id)s RETURNING id)"
        return bool(await self._server.write(steps, _CHANGED, scope=_digest(scope), id=_digest(note_id)))

    async def spent(self, day: str) -> Spend:
        rows = await self._server.read("SELECT tokens, usd FROM spend WHERE day = %(day)s", day=day)
        return Spend(*rows[0]) if rows else Spend()

    async def charge(
        self, day: str, amount: Spend, *, max_tokens: int | None = None, max_usd: Decimal | None = None
    ) -> bool:
        # A day with no row has spent nothing. With no max, a comparison gives NULL.
        steps = f"""changed AS (
            INSERT INTO spend SELECT %(day)s, %(tokens)s, %(usd)s
            WHERE %(fits_alone)s OR EXISTS (SELECT FROM spend WHERE day = %(day)s)
            {_OR_ADD}
            WHERE (spend.tokens + excluded.tokens > %(max_tokens)s::numeric
                OR spend.usd + excluded.usd > %(max_usd)s::numeric) IS NOT TRUE
            RETURNING day
        )"""
        limits = {"max_tokens": max_tokens, "max_usd": max_usd, "fits_alone": amount.within(max_tokens, max_usd)}
        return bool(await self._server.write(steps, _CHANGED, day=day, **asdict(amount), **limits))

    async def close(self) -> None:
        try:
            await self.relay.close()
        finally:
            self._server.close()


_stores: "weakref.WeakSet[PostgresStore]" = weakref.WeakSet()


def _after_fork() -> None:
    for store in _stores:
        store.start_afresh()


os.register_at_fork(after_in_child=_after_fork)


def _checked(session_id: str) -> str:
    if not session_id.isprintable():
        raise SessionNotFoundError(session_id)
    return session_id


def _json(value: object) -> str:
    return to_json(value).decode()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _columns(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    return {
        "seqs": [entry.seq for entry in entries],
        "ats": [float(entry.at) for entry in entries],
        "bodies": [entry_body(entry).decode() for entry in entries],
    }


async def _decoded(rows: list[Row], decode: Callable[..., Any]) -> list[Any]:
    values = []
    for start in range(0, len(rows), catalog.ROWS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        values += [decode(*row) for row in rows[start : start + catalog.ROWS_AT_ONCE]]
    return values


def _info(body: str, summary: str | None, updated_at: float, held: bool) -> SessionInfo:
    info = read_info(body, summary, updated_at)
    return replace(info, interrupted=info.state == "running" and not held)


def _plain_words(text: str) -> list[str]:
    """Letters and digits without accents, so that PostgreSQL's parser splits a text as SQLite's does."""
    bare = "".join(char for char in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(char))
    return re.findall(r"[^\W_]+", bare)
