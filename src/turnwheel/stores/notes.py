"""Notes with full-text ranking, in any SQLite connection."""

import re
import sqlite3
import weakref
from functools import partial
from sqlite3 import Connection

from turnwheel.core.store import Note

SCHEMA = (
    "CREATE VIRTUAL TABLE notes USING fts5(text, scope UNINDEXED, id UNINDEXED, "
    "tokenize = 'porter unicode61 remove_diacritics 2')"
)
_COMMON = frozenset(
    re.findall(
        r"\w+",
        """a about after all also an and any are as at be been before but by can could did do does for from had has have
        he her here his how i if in into is it its just let like make me more my need no not now of on only or our out
        please s she should so some t tell than that the their them then there these they this those to up us use used
        user uses using want was we were what when where which who why will with would you your""",
    )
)


def add(db: Connection, scope: str, note: Note) -> None:
    remove(db, scope, note.id)
    db.execute("INSERT INTO notes VALUES (?, ?, ?)", (note.text, scope, note.id))


def remove(db: Connection, scope: str, note_id: str) -> bool:
    return db.execute("DELETE FROM notes WHERE scope = ? AND id = ?", (scope, note_id)).rowcount > 0


def find(db: Connection, scope: str, query: str | None, limit: int) -> list[Note]:
    if query is None:
        rows = db.execute("SELECT id, text FROM notes WHERE scope = ? ORDER BY rowid LIMIT ?", (scope, limit))
        return [Note(*row) for row in rows]
    # Each word is quoted, so that nothing in a query is taken for FTS5's own syntax.
    match = " OR ".join(f'"{word}"' for word in query_words(query))
    search = "SELECT id, text FROM notes WHERE notes MATCH ? AND scope = ? ORDER BY rank LIMIT ?"
    return [Note(*row) for row in db.execute(search, (match, scope, limit))] if match else []


def query_words(query: str) -> list[str]:
    """Those that are worth searching for, as letters and digits only."""
    return [word for word in dict.fromkeys(re.findall(r"[^\W_]+", query[:4000].lower())) if word not in _COMMON][:64]


class NotesInMemory:
    def __init__(self) -> None:
        db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, db.close)
        db.execute(SCHEMA)
        self.find, self.add, self.remove = partial(find, db), partial(add, db), partial(remove, db)
