"""The one retry layer, and the fallback that takes over when it gives up."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import get_args

from turnwheel.core.context import TurnContext
from turnwheel.core.events import Failure, HistoryStripped, ModelSwitched, Retry, Strippable
from turnwheel.core.extension import Extension
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import AttachmentKind

MAX_BAD_CALLS = 3
_AFTER_SILENCE = "Your last reply was empty. Go on with the task, or give your answer."
_STRIPPABLE: dict[str, tuple[Strippable, ...]] = {
    "reasoning_rejected": ("reasoning", "provider_blocks"),
    "image_rejected": ("images", "documents"),
    "document_rejected": ("documents",),
    "request_too_large": get_args(AttachmentKind),
}


class Retries(Extension):
    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        fallbacks, attempts, retries = list(request.model.fallback), 0, 0
        while True:
            attempts += 1
            try:
                return await proceed(request)
            except ModelError as error:
                error.attempts = attempts
                if await _send_back(turn, request, error):
                    continue
                if (delay := _delay(turn, request, error, retries)) is not None:
                    if error.code == "empty_reply" and retries and request.history is turn.state.history:
                        await turn.tell(_AFTER_SILENCE, source=error.code)  # the same request would get the same reply
                    retry = Retry(attempts, round(delay, 3), Failure(error.code, str(error)))
                    request, retries = await _wait(turn, request, retry), retries + 1
                elif await _strip_rejected(turn, request, error):
                    continue
                elif error.code == "bad_request" and (
                    reply := await _without_attachments(turn, request, proceed, error)
                ):
                    return reply
                elif fallbacks and (error.retryable or error.code == "unreachable"):
                    request = await _fall_back(turn, request, fallbacks.pop(0), error)
                    retries = 0
                else:
                    _advise(request, error)
                    raise


async def _send_back(turn: TurnContext, request: Request, error: ModelError) -> bool:
    """A call that could not be read is the model's to mend, and no reason to wait."""
    if error.code != "bad_call" or request.history is not turn.state.history:
        return False
    if sum(message.source == error.code for message in turn.progress.unanswered) >= MAX_BAD_CALLS:
        error.add(f"The model was told {MAX_BAD_CALLS} times. Resume, or switch to another.")
        return False
    await turn.append(Retry(error.attempts, 0, Failure(error.code, str(error))))
    told = f"Your last reply was dropped, and nothing ran. {error} Make a proper call to one of your tools, or answer."
    await turn.tell(told, source=error.code)
    await turn.take_mail()
    return True


def _delay(turn: TurnContext, request: Request, error: ModelError, retries: int) -> float | None:
    """How long to wait before the next attempt, or None to make none."""
    import random

    policy = request.model.retry
    if not error.retryable or retries >= policy.max_retries:
        return None
    backoff = min(policy.initial_delay * 2.0 ** min(retries, 64), policy.max_delay) * random.uniform(0.75, 1)
    delay = backoff if error.retry_after is None else error.retry_after
    if delay > policy.max_delay:
        error.add(f"It asks for a wait of {delay:,.0f} s, which is more than `retry.max_delay`.")
        return None
    if turn.limits.seconds is not None and turn.elapsed + delay >= turn.limits.seconds:
        error.add("Another attempt would come after the turn's deadline.")
        return None
    return delay


def _advise(request: Request, error: ModelError) -> None:
    """Only a step's last failure ends the turn, so only then is there something for the user to do."""
    if error.retryable and request.purpose == "step":
        error.add("Wait, then resume." if error.code == "rate_limit" else "Resume to try again.")


async def _wait(turn: TurnContext, request: Request, retry: Retry) -> Request:
    """Returns the request to make next, since the user may switch models on seeing the retry."""
    is_step, chosen = request.purpose == "step", (turn.model, turn.output_cap)
    if is_step:
        turn.phase = "retry_wait"
    await turn.append(retry)
    await asyncio.sleep(retry.delay)
    await turn.take_mail()
    if is_step and chosen != (turn.model, turn.output_cap):
        return await _for_model_in_use(turn, request)
    return request


async def _for_model_in_use(turn: TurnContext, request: Request) -> Request:
    """What an extension has altered in it stays altered."""
    before = turn.request()
    await turn.follow_model()
    now = turn.request()
    return request.replace(
        model=now.model,
        max_output_tokens=now.max_output_tokens,
        instructions=now.instructions if request.instructions is before.instructions else request.instructions,
        tools=now.tools if request.tools is before.tools else request.tools,
    )


async def _strip_rejected(turn: TurnContext, request: Request, error: ModelError) -> bool:
    """A stored item that the provider rejects would fail every later request too, so leave its kind out for good."""
    parts = next(filter(request.history.sends, _STRIPPABLE.get(error.code, ())), None)
    if parts is None or request.history is not turn.state.history:
        return False
    await _strip(turn, parts, error)
    return True


async def _strip(turn: TurnContext, parts: Strippable, error: ModelError) -> None:
    await turn.append(HistoryStripped(parts, str(error)))
    what = parts.replace("_", " ")
    await turn.notice(f"The provider rejected earlier {what}, so the model goes on without. {error}", error.code)


async def _without_attachments(
    turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]], error: ModelError
) -> Reply | None:
    """A refusal may not say that it is for an attachment. They are given up only if that turns out to help."""
    history = request.history
    kinds = list(filter(history.sends, get_args(AttachmentKind))) if history is turn.state.history else []
    for suspects in (each for size in range(len(kinds)) for each in itertools.combinations(kinds, size + 1)):
        cause = Failure(error.code, f"{error} It is sent again without {' and '.join(suspects)}.")
        await turn.append(Retry(error.attempts, 0, cause))
        error.attempts += 1
        try:
            reply = await proceed(request.replace(history=history.without(*suspects)))
        except ModelError:
            continue
        for kind in suspects:
            await _strip(turn, kind, error)
        return reply
    return None


async def _fall_back(turn: TurnContext, request: Request, name: str, error: ModelError) -> Request:
    await turn.notice(f"{request.model.name} failed, so {name} takes over. {error}", "fallback")
    model = turn.models.get(name)
    if request.purpose != "step":
        return request.replace(model=model, max_output_tokens=model.max_output_tokens)
    await turn.append(ModelSwitched("fallback", name))
    return await _for_model_in_use(turn, request)
