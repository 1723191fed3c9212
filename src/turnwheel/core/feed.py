"""Recent events, for subscribers to read at their own pace."""

import asyncio

from turnwheel.core.events import Event

_KEEP = 4096
_OF_A_REPLY = frozenset({"text_delta", "thinking_delta", "tool_call_delta", "output_delta"})


class Feed:
    """Publishing never waits. A subscriber holds a position; one that falls too far behind reads the store instead."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._start = 0  # the position of the first event
        self._trim_at = _KEEP
        self.end = 0
        self._waiters: list[asyncio.Future[None]] = []

    def publish(self, event: Event) -> None:
        self._events.append(event)
        self.end += 1
        # Trimming a generation behind means that a long reply's deltas outlive the message that ends them.
        if self.end > self._trim_at and event.type not in _OF_A_REPLY:
            kept_from = self._trim_at - _KEEP
            del self._events[: kept_from - self._start]
            self._start, self._trim_at = kept_from, self.end + _KEEP
        if self._waiters:
            self.wake()

    def since(self, position: int) -> list[Event] | None:
        """None if those events are no longer kept."""
        return self._events[position - self._start :] if position >= self._start else None

    def wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def changed(self) -> None:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            self._waiters = [each for each in self._waiters if each is not waiter]
            raise
