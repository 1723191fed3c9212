"""The handle on one turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from msgspec.structs import replace

from turnwheel.core.errors import TurnwheelError
from turnwheel.core.events import Event, Result
from turnwheel.core.inbox import Input
from turnwheel.core.log import Cursor
from turnwheel.core.runner import Runner
from turnwheel.core.threads import on_loop


class Turn:
    """Iterate over it for events, or await it for the result. The turn runs whether or not anyone does either.

    The handle of a steer follows the running turn, and on into the next one if that is where the steer went.
    """

    def __init__(
        self,
        runner: Runner,
        loop: asyncio.AbstractEventLoop,
        start: tuple[Cursor, str],
        load_output: Callable[[Any], Any] | None,
        sent: Input | None = None,
    ) -> None:
        self._cursor, self.id = start
        self.session_id = runner.log.id
        self._runner = runner
        self._loop = loop
        self._load_output = load_output
        self._sent = sent
        self._result: Result | None = None
        self._end = self._cursor

    @property
    def done(self) -> bool:
        """Whether this handle has seen the result."""
        return self._result is not None

    def __await__(self) -> Generator[Any, None, Result]:
        return self.result().__await__()

    async def result(self) -> Result:
        if self._result is None:
            async for _ in self:
                pass
        assert self._result
        return self._result

    async def __aiter__(self) -> AsyncIterator[Event]:
        steers = self._sent is not None and self._sent.when == "steer"
        cursor, turn_id = self._cursor, self.id
        while True:
            earlier = cursor
            events, cursor = await on_loop(self._loop, self._next_events(earlier))
            in_feed = cursor.position - earlier.position == len(events) and earlier.position >= 0
            for index, event in enumerate(events, 1 - len(events)):
                if isinstance(event, Result) and self._ends_with(event, steers=steers):
                    self._result, self._end = (
                        self._typed(event),
                        Cursor(cursor.position + index if in_feed else -1, event.seq),
                    )
                    yield self._result
                    return
                if steers and event.type == "turn_started":
                    self.id = event.turn_id
                if steers or event.turn_id == turn_id:
                    yield event

    def following(self) -> "Turn | None":
        """Once this turn has its result: the turn that began right after it in this process, from queued input."""
        turn_id = self._runner.followers.get(self._result.seq) if self._result else None
        return Turn(self._runner, self._loop, (self._end, turn_id), self._load_output) if turn_id else None

    async def _next_events(self, cursor: Cursor) -> tuple[list[Event], Cursor]:
        log = self._runner.log
        while True:
            events, cursor = await log.read_from(cursor)
            if events:
                return events, cursor
            if not log.owned and await self._runner.interrupted():
                raise TurnwheelError(f"The process that ran session {log.id!r} has died. Resume the session to go on.")
            if cursor == log.cursor:
                await log.changed()

    def _ends_with(self, result: Result, *, steers: bool) -> bool:
        if self._sent is None:
            return result.turn_id == self.id
        return (
            self._runner.log.state.inputs.get(self._sent.id) == result.turn_id
            or any(returned.id == self._sent.id for returned in result.undelivered)
            or result.outcome == "suspended"  # the input stays in the inbox for whoever resumes
            or (result.outcome == "waiting" and steers)
            or not result.seq  # the store failed
        )

    def _typed(self, result: Result) -> Result:
        if self._load_output is None or result.output is None:
            return result
        return replace(result, output=self._load_output(result.output))
