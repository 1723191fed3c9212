"""The loop. A new turn and a resumed one run this same code, because all that it knows comes from the log."""

import asyncio

from turnwheel.core.calls import run_next_calls
from turnwheel.core.context import TurnContext
from turnwheel.core.decide import AskModel, Choice, Review, RunCalls, decide
from turnwheel.core.ending import Ending, warn_of_unchecked
from turnwheel.core.errors import UsageError
from turnwheel.core.requests import model_path, refuse_any_input, take_step


async def drive(turn: TurnContext) -> Ending:
    progress, max_steps = turn.progress, turn.limits.steps
    call_model, reviewed_at = model_path(turn), None
    while True:
        if progress.steps % 16 == 15:  # a model and tools that never wait must not starve other sessions
            await asyncio.sleep(0)
        await turn.take_mail(steers=not (progress.step and progress.step.open) and progress.steps < max_steps)
        if progress.unchecked and not progress.open_calls:
            await turn.append(*warn_of_unchecked(progress))
        action = decide(progress, max_steps)
        if isinstance(action, Choice):
            if (progress.unanswered or progress.withdrawn) and await refuse_any_input(turn):
                continue  # what is left may call for something else
            action = await _chosen(turn, action) if turn.seams.choose else action
        match action:
            case AskModel():
                await take_step(turn, call_model, text_only=action.text_only)
            case RunCalls():
                await run_next_calls(turn, action.calls)
            case Review():
                place = (progress.steps, len(progress.inputs))
                is_overruled = progress.unanswered and place == reviewed_at  # `choose` will not have it answered
                if is_overruled or not await _reopened(turn):
                    return Ending("completed")
                reviewed_at = place
            case Ending() as ending:
                return ending


async def _chosen(turn: TurnContext, choice: Choice) -> Choice | RunCalls | Ending:
    for extension in turn.seams.choose:
        choice = await extension.choose(turn, choice)
        if not isinstance(choice, Choice):
            raise UsageError(f"{extension.name}.choose must return AskModel or Review, not {type(choice).__name__}.")
        if turn.progress.open_calls:  # it made calls of its own
            return decide(turn.progress, turn.limits.steps)
    return choice


async def _reopened(turn: TurnContext) -> bool:
    """Give each extension in turn the chance to keep the turn going. A steer comes before those that are left."""
    turn.phase, left_unanswered = "finishing", len(turn.progress.unanswered)
    for extension in turn.seams.on_stop:
        if await turn.take_mail():
            return True
        if message := await extension.on_stop(turn):
            await turn.tell(message, source=extension.name)
        if len(turn.progress.unanswered) > left_unanswered:
            return True
    return await turn.take_mail()
