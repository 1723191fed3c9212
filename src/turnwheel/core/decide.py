"""What a turn does next. Pure: the same log always gives the same action, in any process."""

from msgspec import Struct

from turnwheel.core.ending import Ending
from turnwheel.core.parts import ToolCall
from turnwheel.core.state import TurnState
from turnwheel.core.text import shorten

STALL_STEPS = 5


class AskModel(Struct, frozen=True):
    """The next step is a request to the model. With `text_only`, it may call no tool."""

    text_only: bool


class RunCalls(Struct, frozen=True):
    calls: list[ToolCall]


class Review(Struct, frozen=True):
    """The model has stopped. The turn completes unless something reopens it."""


Choice = AskModel | Review
"""Where an extension may choose otherwise. Open calls and limits leave no choice."""


def decide(turn: TurnState, max_steps: int) -> Choice | RunCalls | Ending:
    if turn.steps >= max_steps:
        return Ending.because("max_steps", "max_steps", f"The turn reached its limit of {max_steps} steps.")
    step = turn.step
    if step and step.open and (calls := [each.call for each in step.open.values() if each.parent_id is None]):
        return RunCalls(calls)
    if step and not turn.has_new_input:
        if step.ends_turn:
            return Ending("completed")
        ways, count = step.failures()
        if count >= STALL_STEPS:
            reason = f"{count} steps in a row failed the same way. {shorten(min(ways), 300)}"
            return Ending.because("stalled", "repeated_failure", reason)
        goes_on = step.calls or step.reply.stop == "pause"
        if not turn.unanswered and (step.concluded or not goes_on):
            return Review()
    return AskModel(turn.steps == max_steps - 1)
