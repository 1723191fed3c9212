"""What the loop needs from a store."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import UNSET, Struct, UnsetType

from turnwheel.core.errors import StoreError, UsageError
from turnwheel.core.events import Entry, Event
from turnwheel.core.inbox import Mail
from turnwheel.core.state import Activity

MAX_ID_CHARS = 200
ANY_GRAM = 0
"""A gram is the hash of a few letters in a row. This one stands for those of a session with too many to index."""


class Summary(Struct, frozen=True):
    """What a listing shows, kept beside the log so that listing reads no log."""

    state: Activity = "idle"
    title: str = ""
    turns: int = 0
    cost_usd: Decimal | None = None
    answered: bool = False
    """Its parked turn has the answers that it needs, and goes on once it is resumed."""


class SessionInfo(Summary, frozen=True, kw_only=True):
    """A session as a listing shows it."""

    id: str
    created_at: float
    updated_at: float
    owner: str | None = None
    workspace: str | None = None
    parent: str | None = None
    branch: str | None = None
    interrupted: bool = False
    """The log says that a turn is running, but the process that ran it is gone."""

    @property
    def is_child(self) -> bool:
        """Its parent delegated to it. A fork has a parent too, and a branch."""
        return self.parent is not None and self.branch is None

    @classmethod
    def new(cls, session_id: str, **fields: Any) -> "SessionInfo":
        legal = isinstance(session_id, str) and session_id.isprintable() and session_id == session_id.strip()
        if not legal or not 0 < len(session_id) <= MAX_ID_CHARS:
            raise UsageError(f"{session_id!r} cannot be a session id. Use 1 to {MAX_ID_CHARS} printable characters.")
        now = time.time()
        return cls(id=session_id, created_at=now, updated_at=now, **fields)


class Shelf(NamedTuple):
    """The sessions, children aside, of one owner in one workspace."""

    owner: str | None
    workspace: str | None
    whole_group: bool = False
    """`owner` is `GROUP/`, and stands for every owner whose name starts with that."""

    @classmethod
    def holding(cls, info: SessionInfo) -> "list[Shelf]":
        if info.is_child:
            return []
        group, slash, _ = (info.owner or "").partition("/")
        return [cls(info.owner, info.workspace), *([cls(group + slash, info.workspace, True)] if slash else [])]


class Selection(Struct, frozen=True):
    """Which sessions. Each field that is given narrows it."""

    shelf: Shelf | None = None
    workspace: str | UnsetType | None = UNSET
    parent: str | None = None
    """Its children."""
    states: tuple[Literal["running", "waiting", "suspended"], ...] = ()
    due: bool = False
    """Those whose turn is running or `answered`, and those that have mail."""
    grams: tuple[int, ...] = ()
    """Leaves out those that the index knows to lack one. See `reports/search.py`."""
    unindexed: bool = False
    """Those that have changed since they were indexed. A store with no index has none."""

    def admits(self, info: SessionInfo, with_mail: Collection[str]) -> bool:
        return (
            not self.unindexed
            and (not self.due or info.state == "running" or info.answered or info.id in with_mail)
            and (not self.states or info.state in self.states)
            and (self.parent is None or (info.is_child and info.parent == self.parent))
            and self.workspace in (UNSET, info.workspace)
            and (self.shelf is None or self.shelf in Shelf.holding(info))
        )


EVERY_SESSION = Selection()


class Indexed(NamedTuple):
    session_id: str
    seq: int
    grams: list[int]


class Spend(Struct, frozen=True, gc=False):
    tokens: int = 0
    usd: Decimal = Decimal(0)

    def plus(self, other: "Spend") -> "Spend":
        return Spend(self.tokens + other.tokens, self.usd + other.usd)

    def within(self, max_tokens: int | None, max_usd: Decimal | None) -> bool:
        return (max_tokens is None or self.tokens <= max_tokens) and (max_usd is None or self.usd <= max_usd)


class Note(NamedTuple):
    id: str
    text: str


class StaleWriteError(StoreError):
    def __init__(self, session_id: str) -> None:
        super().__init__(f"This process no longer owns session {session_id!r}, so it cannot write to it.")


Watcher = Callable[[int, Event | None], None]
"""Takes the seq of an entry and the event that came after it. With no event, there may be news to read in the store."""


class Relay(Protocol):
    """Carries events from a session's owner to other processes, in order. It may drop any: the log has the entries."""

    def send(self, session_id: str, after: int, event: Event | None) -> None:
        """Never waits. The store sends each entry itself."""

    def watch(self, session_id: str, watcher: Watcher) -> None:
        """Call a bound method on this event loop, for as long as its object lives. Asking again changes nothing."""


class Store(ABC):
    """Logs, with what must be shared between the processes that use them.

    Each write is atomic, and survives the death of the process once it returns. A write that raises, also with
    CancelledError, has stored nothing, unless its StoreError says that a server went away before it could tell. Other
    tasks may run during any call. Naming a session that does not exist raises SessionNotFoundError.
    """

    location = "memory"
    """Where it is, for messages."""
    path: Path | None = None
    """The store's file, if it has one. Its other files have names that begin with this one's."""
    snapshots: Path | None = None
    """The folder for snapshots of workspaces. With none, they last only as long as this object."""
    passwords: Sequence[str] = ()
    """Kept from models and commands, as keys are."""
    relay: Relay | None = None
    """With none, other processes poll for entries and get no deltas."""
    can_go_back = False
    """It may lose its latest writes while it is in use, as in a failover to a standby that lags."""
    waits = True
    """Other tasks may run during a call to it."""
    forgets: bool = False
    """It keeps a session only until its turn has ended."""

    @property
    def errors(self) -> int:
        """How many calls have failed, or have had to be tried again because the store was away."""
        return 0

    def split_off(self, session_id: str) -> "Store":
        """For one that `forgets`: move a session to a store of its own, which lasts as long as its handles."""
        raise NotImplementedError

    @abstractmethod
    async def create(self, info: SessionInfo, entries: Sequence[Entry] = ()) -> bool:
        """Add a session with its first entries. False if the id is taken."""

    @abstractmethod
    async def info(self, session_id: str) -> SessionInfo | None: ...

    @abstractmethod
    async def sessions(
        self, which: Selection = EVERY_SESSION, *, offset: int = 0, limit: int | None = None
    ) -> list[SessionInfo]:
        """Most recently changed first."""

    async def count(self, which: Selection = EVERY_SESSION) -> int:
        return len(await self.sessions(which))

    async def batches(self, which: Selection, size: int) -> AsyncIterator[tuple[list[SessionInfo], int]]:
        """Each session once, for a reader that may stop early. With each batch, how far down the list it reaches.

        The list is read from its top each time, and four times as far, since an offset would skip some if it changed.
        """
        seen: set[str] = set()
        while True:
            infos = await self.sessions(which, limit=size)
            yield [info for info in infos if info.id not in seen], size
            if len(infos) < size:
                return
            seen.update(info.id for info in infos)
            size *= 4

    async def index(self, sessions: Sequence[Indexed]) -> None:  # noqa: B027 - not every store has an index
        """Keep the grams of those that have no owner, and whose logs still end at that seq."""

    @abstractmethod
    async def delete(self, session_id: str) -> None:
        """Remove a session and all that only it uses. Raises SessionBusyError if it has an owner."""

    async def tidy(self) -> None:  # noqa: B027 - not every store has to
        """After deletes: erase what they have left on the disk, and give back the space."""

    @abstractmethod
    async def read(self, session_id: str, after: int = 0, limit: int | None = None) -> list[Entry]: ...

    async def tail(self, session_id: str, count: int) -> list[Entry]:
        """The last entries, oldest first."""
        return (await self.read(session_id))[-count:]

    @abstractmethod
    async def acquire(self, session_id: str) -> int | None:
        """Become the owner, unless there is a living one. Returns the token that `append` asks for."""

    @abstractmethod
    async def owner_token(self, session_id: str) -> int | None:
        """That of the living owner, in whichever process. It tells one stretch of ownership from the next."""

    def owner_may_be_dead(self, session_id: str) -> bool:
        """Whether a process that has died could still count as the session's owner, until a lease runs out."""
        return False

    @abstractmethod
    async def release(self, session_id: str, token: int) -> None: ...

    @abstractmethod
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
        """Add entries, remove the mail that they deliver, and add `spend` to its day whatever the total.

        Raises StaleWriteError for an old token or seq.
        """

    @abstractmethod
    async def flush(self) -> None:
        """Make all writes so far survive a power cut too."""

    @abstractmethod
    async def post(self, session_id: str, mail: Mail) -> None:
        """Add to the inbox, unless mail with that id is there already."""

    @abstractmethod
    async def inbox(self, session_id: str) -> list[Mail]:
        """Oldest first."""

    @abstractmethod
    async def sessions_with_mail(self) -> set[str]: ...

    @abstractmethod
    async def put_blob(self, session_id: str, data: bytes) -> str:
        """Keep bytes once, however many sessions use them. Returns `blob_id(data)`."""

    @abstractmethod
    async def get_blob(self, session_id: str, blob: str) -> bytes | None:
        """Only a session that put a blob can get it."""

    @abstractmethod
    async def settings(self, session_id: str) -> dict[str, Any] | None:
        """How a front end set the session up. Settings are not in the log, so that no export carries them."""

    @abstractmethod
    async def save_settings(self, session_id: str, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    async def values(self, scope: str) -> dict[str, Any]:
        """What is kept beyond any one session, such as a workspace's saved approvals."""

    @abstractmethod
    async def put_value(self, scope: str, key: str, value: Any) -> None:
        """None removes the key."""

    @abstractmethod
    async def notes(self, scope: str, query: str | None, limit: int) -> list[Note]:
        """The best matches for a query's words, or with None all of them, oldest first."""

    @abstractmethod
    async def add_note(self, scope: str, note: Note) -> None:
        """It replaces any with the same id."""

    @abstractmethod
    async def remove_note(self, scope: str, note_id: str) -> bool: ...

    @abstractmethod
    async def spent(self, day: str) -> Spend: ...

    @abstractmethod
    async def charge(
        self, day: str, amount: Spend, *, max_tokens: int | None = None, max_usd: Decimal | None = None
    ) -> bool:
        """Add to a day's spend, or with a negative amount give back. False, adding nothing, if it would pass a max."""

    async def close(self) -> None:  # noqa: B027 - not every store holds resources
        """Let go of connections. The store opens them again if it is used again."""


def blob_id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
