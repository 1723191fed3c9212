"""Noticing from a provider's counts that it did not take the prompt as we meant it: a cache miss, or a silent cut."""

import time
from collections.abc import Awaitable, Callable
from decimal import Decimal

from turnwheel.core.context import TurnContext
from turnwheel.core.events import CacheBreak, ModelFinished
from turnwheel.core.extension import Extension
from turnwheel.core.model import Reply, Request
from turnwheel.core.parts import Usage

CACHE_FALL_TOKENS = 2000
_BLOCKS = ("model", "tools", "instructions", "messages")  # in the order that a cache reads them
_CUT_SHARE = 0.4  # our estimate runs high, but never this high
_CUT_FROM_TOKENS = 6000


class PromptWatch(Extension):
    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        previous, sent_at = turn.state.last_count, time.time()
        reply = await proceed(request)
        if request.purpose != "step" or reply.usage is None or request.model.is_harness:
            return reply
        reads, earlier_reads = reply.usage.cache_read_tokens, previous.usage.cache_read_tokens if previous else 0
        if previous and earlier_reads - reads >= CACHE_FALL_TOKENS:
            block, cause = _cause(turn, request, previous, sent_at)
            await turn.append(
                CacheBreak(cause, earlier_reads, reads, block, _loss(request, reply.usage, earlier_reads))
            )
        if request.model.window_setting and request.history.tokens > _CUT_FROM_TOKENS:
            await _check_for_cut(turn, request, reply.usage)
        return reply


def _loss(request: Request, usage: Usage, earlier_reads: int) -> Decimal | None:
    price = request.model.price(usage.input_tokens)
    lost = min(earlier_reads, usage.input_tokens) - usage.cache_read_tokens
    written = max(0, usage.cache_write_tokens - lost)
    intact = Usage(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens + lost, written)
    return price.cost(usage) - price.cost(intact) if price else None


def _cause(turn: TurnContext, request: Request, previous: ModelFinished, sent_at: float) -> tuple[str | None, str]:
    own = turn.request()
    altered = {
        "model": request.model is not own.model,
        "tools": request.tools != own.tools,
        "instructions": request.instructions != own.instructions,
        "messages": request.history is not own.history,
    }
    for block in _BLOCKS:
        if cause := turn.state.prefix_changes.get(block) or (altered[block] and "an extension altered the request"):
            return block, cause
    if (gap := sent_at - previous.at) > request.model.cache_seconds:
        return None, f"a gap of {gap:,.0f} s passed the cache's lifetime of {request.model.cache_seconds:,.0f} s"
    if request.text_only:
        return "messages", "the last step asked for text only"
    return None, "unexpected"


async def _check_for_cut(turn: TurnContext, request: Request, usage: Usage) -> None:
    if usage.input_tokens < _CUT_SHARE * request.history.tokens:
        setting = request.model.window_setting
        message = f"The server counts far fewer tokens than were sent, so it may be dropping some. Raise {setting}."
        await turn.notice_once(message, "prompt_truncated")
