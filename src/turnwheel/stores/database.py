"""The connection to a SQLite file: its schema, its transactions and its durability."""

import asyncio
import contextlib
import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from turnwheel.core.errors import StoreError
from turnwheel.core.events import FORMAT_VERSION
from turnwheel.core.threads import start_thread
from turnwheel.stores import locks, notes, sqlite_catalog

T = TypeVar("T")

BUSY_SECONDS = 30.0
_QUICK_SYNC_SECONDS = 0.001
_ASIDE_AT_ONCE = 4
_PAGE_BYTES = 2048  # each commit writes whole pages, and most entries are a few hundred bytes
_LOG_PAGES = 400  # then the log is written over, and a file that does not grow is quicker to sync
_APPLICATION_ID = 0x54574845  # "TWHE"
_SETTINGS = f"PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = {_LOG_PAGES}; PRAGMA secure_delete = FAST"
_SCHEMA = """
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused: it is also the session's byte in the lock file
    id TEXT NOT NULL UNIQUE,
    info BLOB NOT NULL,
    settings BLOB,
    token INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE entries (
    place INTEGER PRIMARY KEY,  -- the session's number in the high 32 bits and seq in the low, so no index is needed
    at REAL NOT NULL,
    body BLOB NOT NULL
);
CREATE TABLE inbox (
    arrival INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    id TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (session, id)
);
CREATE TABLE blobs (id TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE blob_users (blob TEXT NOT NULL, session INTEGER NOT NULL, PRIMARY KEY (blob, session)) WITHOUT ROWID;
CREATE TABLE scoped (scope TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (scope, key));
CREATE TABLE spend (day TEXT PRIMARY KEY, tokens INTEGER NOT NULL, usd TEXT NOT NULL) WITHOUT ROWID
"""


class Database:
    """Statements run on the caller's thread, since a commit takes less time than a hop to another thread would.

    What can take long does not block it: waiting for another writer or a slow disk, and work that is run `aside`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._finalizer: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._last_sync_seconds = math.inf
        self.errors = 0
        self._is_current = False
        self._asides = threading.Semaphore(_ASIDE_AT_ONCE)
        _databases.add(self)

    async def is_current(self) -> bool:
        """Whether it is in our format."""
        if not self._is_current:
            await self.run(self._check_format)
        return self._is_current

    async def aside(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on a thread, with a connection of its own. It goes on if the caller is cancelled."""

        def run() -> T:
            uri = f"{self.path.as_uri()}?mode=rw"
            with (
                self._asides,
                contextlib.closing(sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)) as db,
            ):
                db.executescript(_SETTINGS)
                return work(db)

        await self.run(lambda _: None)  # which makes and checks the file
        try:
            return await start_thread(run)
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    async def run(self, work: Callable[[sqlite3.Connection], T], *, write: bool = False) -> T:
        """Run `work`, in a transaction if it writes."""
        pause, give_up = 0.0005, time.monotonic() + BUSY_SECONDS
        while True:
            try:
                with self._lock:
                    connection = self._connection or self._open()
                    return self._write(connection, work) if write else work(connection)
            except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
                if not busy or time.monotonic() > give_up:
                    raise self._explain(error) from error
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.02)

    def _write(self, connection: sqlite3.Connection, work: Callable[[sqlite3.Connection], T]) -> T:
        """A store of an older format takes ours with its first write, so that reading one leaves it as it is."""
        if self._is_current:
            return in_transaction(connection, work)

        def in_our_format(connection: sqlite3.Connection) -> T:
            self._check_format(connection)  # a newer release may have got here first
            if not sqlite_catalog.exists(connection):
                sqlite_catalog.create(connection)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            return work(connection)

        result, self._is_current = in_transaction(connection, in_our_format), True
        return result

    async def flush(self) -> None:
        """A commit has reached the write-ahead log, which survives the process. This makes it survive the machine."""
        try:
            log, is_quick = f"{self.path}-wal", self._last_sync_seconds < _QUICK_SYNC_SECONDS
            self._last_sync_seconds = (
                _sync(log) if is_quick else await asyncio.wait_for(start_thread(partial(_sync, log)), BUSY_SECONDS)
            )
        except TimeoutError as error:
            raise self._explain(TimeoutError("its disk does not answer")) from error
        except FileNotFoundError as error:
            if self._connection:  # otherwise it has been closed since the write, which synced everything
                raise StoreError(f"The log of the store {self.path} was deleted while in use. Start again.") from error
        except OSError as error:
            raise self._explain(error) from error

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            for path, byte in self._guarded_bytes():
                locks.release(path, byte)
            self._finalizer()  # which only forgets itself, since the lock is held
            connection.close()

    def hold_closed(self, until: contextlib.ExitStack) -> None:
        for _ in range(_ASIDE_AT_ONCE):
            until.enter_context(self._asides)
        until.enter_context(self._lock)
        self._disconnect()

    def _guarded_bytes(self) -> list[tuple[Path, int]]:
        """Where SQLite shows that a connection is open, by locks that any `close` of those files here would drop.

        Another process would then take itself for the last user, and delete the log that we are writing to.
        """
        return [(self.path, 0x40000002), (Path(f"{self.path}-shm"), 128)]

    def _open(self) -> sqlite3.Connection:
        """A store that is read outside `async with agent` is closed by nobody else."""
        self._connection = self._connect()
        self._finalizer = weakref.finalize(self, _close_unless_in_use, self._lock, self._connection)
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.exists() and not self.path.is_file():
            raise StoreError(f"The store {self.path} is not a regular file. Name a Turnwheel store, or a new file.")
        with contextlib.suppress(FileExistsError):  # SQLite gives its other files this one's permissions
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            is_new = self._check_format(connection)
            if is_new:
                connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise StoreError(f"The store {self.path} cannot use a write-ahead log. Keep it on a local disk.")
            connection.executescript(_SETTINGS)
            if is_new:
                in_transaction(connection, self._create)
            for path, byte in self._guarded_bytes():
                locks.share(path, byte)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> bool:
        """Refuse a file that we cannot use, and note whether it is in our format. Returns whether it is empty."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = connection.execute(query).fetchone()
        if application != _APPLICATION_ID and tables:
            raise StoreError(f"{self.path} is another program's database. Give Turnwheel a file of its own.")
        if version > FORMAT_VERSION:
            raise StoreError(f"The store {self.path} was written by a newer Turnwheel. Upgrade to open it.")
        self._is_current = version == FORMAT_VERSION and sqlite_catalog.exists(connection)
        return not tables

    def _create(self, connection: sqlite3.Connection) -> None:
        if self._check_format(connection):  # still empty, unless another process has got here first
            for statement in (*_SCHEMA.split(";"), notes.SCHEMA):
                connection.execute(statement)
            sqlite_catalog.create(connection)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _explain(self, error: Exception) -> StoreError:
        self.errors += 1
        fixes = {
            sqlite3.SQLITE_BUSY: "Another program has held it locked; close that program.",
            sqlite3.SQLITE_FULL: "Free some disk space.",
            sqlite3.SQLITE_IOERR: "Check that there is disk space, and that it and its folder can be written.",
            sqlite3.SQLITE_NOTADB: "Name a Turnwheel store, or a new file.",
            sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or salvage it with `sqlite3 FILE .recover`.",
        }
        is_damaged = isinstance(error, msgspec.DecodeError) or str(error).startswith("no such ")
        code = sqlite3.SQLITE_CORRUPT if is_damaged else getattr(error, "sqlite_errorcode", 0) & 0xFF
        fix = fixes.get(code, fixes[sqlite3.SQLITE_IOERR])
        return StoreError(f"Cannot use the store {self.path}: {error}. {fix}")


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking = threading.Lock()
_until_forked = contextlib.ExitStack()


def _close_for_fork() -> None:
    """SQLite forbids carrying a connection across a fork. Each side opens its own when it next needs one."""
    _until_forked.enter_context(_forking)
    for database in list(_databases):
        database.hold_closed(_until_forked)


def _forked() -> None:
    _until_forked.pop_all().close()


os.register_at_fork(before=_close_for_fork, after_in_parent=_forked, after_in_child=_forked)


def _close_unless_in_use(lock: threading.Lock, connection: sqlite3.Connection) -> None:
    if lock.acquire(blocking=False):
        connection.close()
        lock.release()


def in_transaction(connection: sqlite3.Connection, work: Callable[[sqlite3.Connection], T]) -> T:
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # commits, or rolls back
        return work(connection)


def _sync(path: str) -> float:
    """Returns how long it took."""
    began = time.monotonic()
    # SQLite keeps no locks on its log file, so opening and closing it here disturbs nothing.
    descriptor = os.open(path, os.O_RDWR)
    try:
        getattr(os, "fdatasync", os.fsync)(descriptor)
    finally:
        os.close(descriptor)
    return time.monotonic() - began
