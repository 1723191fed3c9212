"""One session's log in this process: the only path by which an entry is stored, applied and announced."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Coroutine, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from turnwheel.core.events import Answer, BaseEntry, Delta, Entry, Event, Message, Record, Result, TurnStarted
from turnwheel.core.feed import Feed
from turnwheel.core.inbox import Input, Mail
from turnwheel.core.parts import Attachment, Part
from turnwheel.core.secrets import Secrets
from turnwheel.core.state import State, activity_after
from turnwheel.core.store import Spend, StaleWriteError, Store, Summary
from turnwheel.core.topics import USER
from turnwheel.core.transitions import apply

P = TypeVar("P", bound=Part)

POLL_SECONDS = 0.1
RELAYED_POLL_SECONDS = 2.0
_PLACE = attrgetter("seq", "at")
_BOUNDARIES = (TurnStarted, Result, Answer)

logger = logging.getLogger("turnwheel")


class Cursor(Struct, frozen=True, gc=False):
    """A subscriber's place: in the feed, and in the store for when the feed has moved on."""

    position: int
    seq: int

    @classmethod
    def after(cls, seq: int) -> "Cursor":
        return cls(-1, seq)


class Log:
    def __init__(self, store: Store, session_id: str, secrets: Secrets) -> None:
        self.store = store
        self.id = session_id
        self.secrets = secrets
        self.state = State()
        self.feed = Feed()
        self._token: int | None = None
        self._order = asyncio.Lock()
        self._behind = False  # the relay has told of more than it brought
        self._unconfirmed: list[Entry] = []  # the latest entries, which a store that `can_go_back` must still have

    @property
    def owned(self) -> bool:
        return self._token is not None

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.feed.end, self.state.seq)

    async def refresh(self) -> None:
        """Catch up with what other owners have appended."""
        await self._catch_up(confirm=not self.owned)  # an owner finds out with its next append

    async def _catch_up(self, *, confirm: bool) -> None:
        async with self._order:
            self._behind = False
            known = self._unconfirmed[:] if confirm and self.store.can_go_back else []
            entries = await self.store.read(self.id, known[0].seq - 1 if known else self.state.seq)
            if known and [*map(_PLACE, entries[: len(known)])] != [*map(_PLACE, known)]:
                self._start_again(await self.store.read(self.id), known[-1].at)
                return
            for entry in entries:
                if entry.seq > self.state.seq:  # the relay may have been quicker
                    apply(self.state, entry)
                    self.feed.publish(entry)
            if entries:
                self._unconfirmed = [entries[-1], *(each for each in self._unconfirmed if each.seq > entries[-1].seq)]

    def _start_again(self, entries: list[Entry], seen_until: float) -> None:
        logger.warning("The store has lost the latest entries of session %s, which goes on from those left", self.id)
        for name, value in asdict(State()).items():  # in place, since others hold it
            setattr(self.state, name, value)
        for entry in entries:
            apply(self.state, entry)
            if entry.at > seen_until:
                self.feed.publish(entry)
        self._unconfirmed = entries[-1:]

    def _hear(self, after: int, event: Event | None) -> None:
        if self.owned:
            return
        if event is None or after > self.state.seq:
            self._behind = True
            self.feed.wake()
        elif after == self.state.seq:
            if isinstance(event, BaseEntry):
                apply(self.state, event)
                self._unconfirmed.append(event)
            self.feed.publish(event)

    async def acquire(self) -> bool:
        """Become the owner if nobody is. Either way, catch up."""
        self._token = await self.store.acquire(self.id)
        try:
            await self._catch_up(confirm=True)
        except BaseException:
            await self.release()
            raise
        return self.owned

    async def release(self) -> None:
        token, self._token = self._token, None
        if token is not None:
            await self.store.release(self.id, token)
            self.feed.wake()  # subscribers must now poll

    def append(
        self, *entries: Entry, turn_id: str = "", consume: Collection[Mail] = (), spend: tuple[str, Spend] | None = None
    ) -> Coroutine[Any, Any, list[Entry]]:
        """Store entries, all or none, and return them as they were stored."""
        return self.write(entries, turn_id, consume, spend)

    async def write(
        self, entries: Sequence[Entry], turn_id: str, consume: Collection[Mail], spend: tuple[str, Spend] | None
    ) -> list[Entry]:
        """`append` without keywords and stars, which cost more than the rest of a call."""
        if not (entries or consume):
            return []
        store, state = self.store, self.state
        if store.waits:
            await self._order.acquire()  # `async with` costs two more coroutines, and each step comes here five times
        try:
            if self._token is None:
                raise StaleWriteError(self.id)
            stamped, seq, now = [], state.seq, time.time()
            turn_id = turn_id or (state.turn.id if state.turn else "")
            for entry in entries:
                seq += 1
                if type(entry) is Record and not entry.owner:  # or it would be read as one of format 1
                    entry = replace(entry, owner=USER)  # noqa: PLW2901
                stamped.append(replace(self.secrets.clean(entry), session_id=self.id, turn_id=turn_id, seq=seq, at=now))
            await store.append(
                self.id,
                self._token,
                stamped,
                expected_seq=state.seq,
                consume=[mail.id for mail in consume] if consume else (),
                summary=_summary_after(state, stamped) if consume or type(entries[0]) in _BOUNDARIES else None,
                spend=spend,
            )
            for entry in stamped:
                apply(state, entry)
                self.feed.publish(entry)
            if store.can_go_back and stamped:
                self._unconfirmed = stamped[-1:]
            return stamped
        finally:
            if store.waits:
                self._order.release()

    def publish(self, delta: Delta) -> None:
        self.feed.publish(delta)
        if self.store.relay:
            self.store.relay.send(self.id, self.state.seq, delta)

    async def inbox(self) -> list[Mail]:
        """For the owner. A key that two processes send at once can be posted again after it has been delivered."""
        inbox = await self.store.inbox(self.id)
        if inbox and (repeats := [mail for mail in inbox if isinstance(mail, Input) and mail.id in self.state.inputs]):
            await self.append(consume=repeats)
            return [mail for mail in inbox if mail not in repeats]
        return inbox

    async def keep(self, parts: Iterable[P]) -> list[P]:
        """Move the bytes of attachments to blobs, and return parts that refer to them."""
        return [
            replace(part, data=b"", blob=await self.store.put_blob(self.id, part.data))
            if isinstance(part, Attachment) and part.data
            else part
            for part in parts
        ]

    async def read_from(self, cursor: Cursor) -> tuple[list[Event], Cursor]:
        """The events past a cursor, and the cursor after them. A reader far behind misses deltas, and nothing else."""
        end = self.cursor
        events = self.feed.since(cursor.position)
        if events is None:
            events = [entry for entry in await self.store.read(self.id, cursor.seq) if entry.seq <= end.seq]
        return events, end

    async def changed(self, since: Cursor | None = None) -> None:
        """Wait until there may be more to read. Give `since` if other tasks may have run since you last looked."""
        if since and since != self.cursor:
            return
        if self.owned:
            await self.feed.changed()
            return
        if relay := self.store.relay:
            relay.watch(self.id, self._hear)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RELAYED_POLL_SECONDS if relay else POLL_SECONDS):
                if not self._behind:
                    await self.feed.changed()
            if relay and not self._behind:
                return
        await self.refresh()


def summarize(state: State) -> Summary:
    return Summary(state.activity, state.title, len(state.turn_starts), state.meter.cost_usd)


def _summary_after(state: State, entries: list[Entry]) -> Summary | None:
    """The listing once these entries are stored. It changes where a turn starts, ends or is answered."""
    match entries:
        case [TurnStarted(resumed=resumed), *others]:
            title = state.title or next((entry.title for entry in others if isinstance(entry, Message)), "")
            return Summary("running", title, len(state.turn_starts) + (not resumed), state.meter.cost_usd)
        case [Result() as result]:
            answered = result.outcome == "waiting" and not (state.turn and state.turn.holding_up)
            return replace(summarize(state), state=activity_after(result), answered=answered)
    if state.turn and state.activity == "waiting":
        answers = {entry.question_id for entry in entries if isinstance(entry, Answer)}
        if answers and all(question.id in answers for question in state.turn.holding_up):
            return replace(summarize(state), answered=True)
    return None
