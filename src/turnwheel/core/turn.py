"""The handle on one turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from operator import length_hint
from typing import Any, Generic

from msgspec.structs import replace

from turnwheel.core.errors import NoOutputError, TurnwheelError
from turnwheel.core.events import Event, Result
from turnwheel.core.generics import Out
from turnwheel.core.history import Item
from turnwheel.core.inbox import Input
from turnwheel.core.log import Cursor
from turnwheel.core.runner import Runner
from turnwheel.core.state import PAUSES
from turnwheel.core.threads import on_loop


class Turn(Generic[Out]):
    """Iterate over it for events, or await it for the result. The turn runs whether or not anyone does either.

    The handle of a steer follows the running turn, and on into the next one if that is where the steer went.
    """

    def __init__(
        self,
        runner: Runner,
        loop: asyncio.AbstractEventLoop,
        start: tuple[Cursor, str],
        load_output: Callable[[Result], Any] | None,
        sent: Input | None = None,
    ) -> None:
        self._cursor, self.id = start
        """The `turn_id` of its events."""
        self.session_id = runner.log.id
        """The session that it belongs to."""
        self._runner = runner
        self._loop = loop
        self._load_output = load_output
        self._sent = sent
        self._result: Result | None = None
        self._queued: Result | None = None
        self._end = self._cursor
        self.reads_blobs = True
        """If not, the result's history only mentions its attachments."""

    async def abandon(self, cause: str = "caller") -> None:
        """Cancel this turn if it runs in this process, or withdraw it if it is queued here. No other is touched."""
        if self._sent and self._result is None:
            await on_loop(self._loop, self._runner.abandon(self._sent, cause))

    def __await__(self) -> Generator[Any, None, Result[Out]]:
        return self.result().__await__()

    async def result(self) -> Result[Out]:
        """Wait for the turn to end or pause, as `await turn` does."""
        last: Event | None = self._result or await self._still_queued()
        if last is None:
            async for last in self:  # noqa: B007
                pass
        self._queued = None
        assert isinstance(last, Result)
        state = self._runner.log.state
        if "conversation" not in vars(last):
            items = state.history.items[:]
            blobs = await on_loop(self._loop, self._blobs(items)) if state.has_attachments and self.reads_blobs else {}
            vars(last)["conversation"] = (items, last.seq or state.seq, blobs)
        return last

    async def _blobs(self, items: list[Item]) -> dict[str, bytes | None]:
        log, wanted = self._runner.log, {each.blob for item in items for each in item.attachments if each.blob}
        had = self._runner.blobs
        self._runner.blobs = {blob: had.get(blob) or await log.store.get_blob(log.id, blob) for blob in wanted}
        return self._runner.blobs

    async def _still_queued(self) -> Result | None:
        """Iterating and then awaiting must give one result, and not wait for an answer that the caller is to give."""
        if self._queued is None:
            return None
        await on_loop(self._loop, (log := self._runner.log).refresh())
        if self._queued.outcome in PAUSES:
            return self._queued if log.state.activity in PAUSES else None
        return self._queued if self._cursor.position == log.feed.end else None  # the log cannot show a store's failure

    async def __aiter__(self) -> AsyncIterator[Event]:
        steers = self._sent is not None and self._sent.when == "steer"
        cursor, log = self._cursor, self._runner.log
        while True:
            earlier, events = cursor, None
            if log.owned and asyncio.get_running_loop() is self._loop:  # so the feed alone will do, as in most steps
                if cursor.position == log.feed.end:
                    await log.feed.changed()
                events, cursor = log.feed.since(cursor.position), log.cursor
            if not events:
                events, cursor = await on_loop(self._loop, self._next_events(earlier))
            for event in (rest := iter(events)):
                if type(event) is Result:
                    in_feed = earlier.position >= 0 and cursor.position - earlier.position == len(events)
                    after = Cursor(cursor.position - length_hint(rest) if in_feed else -1, event.seq or earlier.seq)
                    if last := self._last_word(event, after, steers=steers):
                        yield last
                        return
                if event.turn_id == self.id:
                    yield event
                elif steers:
                    self.id = event.turn_id if event.type == "turn_started" else self.id
                    yield event

    async def following(self) -> "Turn[Out] | None":
        """Once this turn has its result: the turn that began right after it in this process, from queued input."""
        turn_id = await on_loop(self._loop, self._runner.follower_of(self._result)) if self._result else None
        return Turn(self._runner, self._loop, (self._end, turn_id), self._load_output) if turn_id else None

    async def _next_events(self, cursor: Cursor) -> tuple[list[Event], Cursor]:
        log = self._runner.log
        while True:
            events, cursor = await log.read_from(cursor)
            if events:
                return events, cursor
            if not log.owned and await self._runner.interrupted():
                if (unstored := self._runner.unstored) and (self._sent or unstored.turn_id == self.id):
                    return [unstored], cursor  # which a reader that caught up from the store has not seen
                raise TurnwheelError(f"The process that ran session {log.id!r} has died. Resume the session to go on.")
            if not log.owned and log.state.activity == "idle":
                await self._runner.start_stranded()
            await log.changed(cursor)

    def _last_word(self, result: Result, after: Cursor, *, steers: bool) -> Result | None:
        """What to end with, if a result ends this handle's wait."""
        sent, pauses = self._sent, result.outcome in PAUSES or not result.seq
        if sent is None:
            is_ours = result.turn_id == self.id
        else:
            went_to = self._runner.log.state.inputs.get(sent.id)
            is_ours = (
                went_to == result.turn_id or sent.id in (each.id for each in result.undelivered) or (steers and pauses)
            )
        if is_ours:
            self._result, self._end = self._typed(result), after
            return self._result
        if sent is None or not pauses:
            return None
        # The input is still queued, behind a turn that has paused. Awaiting again waits for what comes after that.
        self._cursor = after
        where: dict[str, Any] = {"session_id": self.session_id, "turn_id": self.id}
        self._queued = Result(result.outcome, error=result.error, questions=result.questions, cause="queued", **where)
        return self._queued

    def _typed(self, result: Result) -> Result:
        """A copy, since it is given more than the log's own entry should hold."""
        try:
            typed = replace(result, output=self._load_output(result)) if self._load_output else replace(result)
            vars(typed)["is_typed"] = self._load_output is not None
        except NoOutputError:
            vars(typed := replace(result))["lacks_output"] = True
        return typed
