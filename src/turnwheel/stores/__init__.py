"""Where logs are kept."""

import os

from turnwheel.core.errors import UsageError
from turnwheel.core.store import Store
from turnwheel.stores.memory import MemoryStore


def open_store(where: Store | str | os.PathLike[str] | None) -> Store:
    """A path is a SQLite file, and None is memory."""
    if where is None:
        return MemoryStore()
    if isinstance(where, Store):
        return where
    if not isinstance(where, str | os.PathLike) or "://" in os.fspath(where):
        raise UsageError("`store` must be the path of a SQLite file, a Store, or None for memory.")
    if os.fspath(where) == ":memory:":
        return MemoryStore()
    from turnwheel.stores.sqlite import SqliteStore

    return SqliteStore(where)
