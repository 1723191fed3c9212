"""A turn's time limit, with one warning to the model before it."""

import asyncio
from collections.abc import Awaitable, Callable

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.extension import Extension

WARNING_SHARE = 0.25
WARNING_SECONDS = 120


class Deadline(Extension):
    for_children = False

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        ending = Ending.because("deadline", "deadline", f"The turn reached its limit of {self._seconds:g} seconds.")
        if turn.elapsed >= self._seconds:
            return ending
        timer = asyncio.get_running_loop().call_later(self._seconds - turn.elapsed, turn.stop, ending)
        try:
            return await proceed()
        finally:
            timer.cancel()

    async def before_model(self, turn: TurnContext) -> None:
        now = turn.elapsed
        last_step, turn.scratch[self] = now - turn.scratch.get(self, now), now
        # Warn early if one more step like the last could use up the rest of the time.
        margin = max(min(WARNING_SHARE * self._seconds, WARNING_SECONDS), last_step)
        if (left := self._seconds - now) <= margin and not turn.times_told(self):
            warning = (
                f"About {max(1, left):.0f} seconds are left before this turn's deadline. Finish up and answer now."
            )
            await turn.tell(warning, source=self.name)
