"""Telling a model that it is going in circles. It is not stopped, since it may be waiting for something to change."""

from collections import deque

from turnwheel.core.context import TurnContext
from turnwheel.core.extension import Extension
from turnwheel.core.state import Step

LONGEST_CYCLE = 8
FIRST_WARNING = 6
"""Steps in a row that only repeated a recent one. Each later warning waits twice as long."""
_WARNING = (
    "Your last {} steps repeated earlier calls and got the same results. Unless you are waiting for something to "
    "change, take another approach, or stop and say what is in the way."
)


class _Trail:
    def __init__(self) -> None:
        self.recent: deque[int] = deque(maxlen=LONGEST_CYCLE)
        self.step: Step | None = None
        self.repeats, self.warn_at = 0, FIRST_WARNING


class Circles(Extension):
    async def before_model(self, turn: TurnContext) -> None:
        if not ((step := turn.progress.step) and step.calls):
            return
        trail: _Trail = turn.scratch.get(_Trail) or turn.scratch.setdefault(_Trail, _Trail())
        if step is trail.step:
            return
        mark = 0
        for each in step.calls.values():
            mark = hash((mark, each.call.name, each.call.arguments, each.result and each.result.output))
        if mark in trail.recent and not any(message.input_id for message in turn.progress.unanswered):
            trail.repeats += 1
        else:
            trail.repeats, trail.warn_at = 0, FIRST_WARNING
        trail.recent.append(mark)
        trail.step = step
        if trail.repeats == trail.warn_at:
            trail.warn_at *= 2
            await turn.tell(_WARNING.format(trail.repeats), source="circles")
            await turn.notice(f"The model has repeated itself for {trail.repeats} steps, and was told so.", "circles")
