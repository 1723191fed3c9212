"""Reserving before each model attempt, and settling after it. Innermost on the model path, so that retries count."""

import asyncio
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import EndTurn
from turnwheel.core.events import ModelFinished, ModelStarted
from turnwheel.core.extension import Extension
from turnwheel.core.hashes import hashes_of
from turnwheel.core.history import estimate_part
from turnwheel.core.model import (
    ModelError,
    Reply,
    Request,
    Tally,
)
from turnwheel.core.parts import Usage
from turnwheel.core.store import Spend
from turnwheel.core.text import BYTES_PER_TOKEN
from turnwheel.extensions.budget.share import Share, share_wanted


class _Reservation(Struct, frozen=True):
    request: Request
    share: Share
    amount: Spend
    in_ancestors: list[int]
    """The seq of its `model_started` in each one's log."""


class Budget(Extension):
    async def __aenter__(self) -> Self:
        self._shared: dict[object, Any] = {}  # anew, since a lock keeps to the event loop that it first waited on
        return self

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        place = None
        if turn.limits.on_spend or turn.purse or turn.ancestors or request.purpose != "step":
            from turnwheel.extensions.budget.ceilings import Place

            place = Place(turn, self._shared)
            reservation = await place.admit(request, partial(_reserve, turn, request))
        else:
            reservation = await _reserve(turn, request, share_wanted(turn, request))
        try:
            reply = await proceed(reservation.request)
        except (Exception, asyncio.CancelledError, EndTurn) as error:
            await _settle_failure(turn, reservation, error)
            hit_its_cap = isinstance(error, ModelError) and error.code == "output_cap"
            if place and hit_its_cap and (ceiling := reservation.share.lowered_by):
                raise EndTurn(place.used_up(ceiling)) from error
            raise
        else:
            usage = reply.usage or Usage(reservation.share.input_tokens, sum(map(estimate_part, reply.parts)))
            await _settle(turn, reservation, usage, estimated=reply.usage is None)
            return reply
        finally:
            if place:
                await place.leave()


async def _reserve(turn: TurnContext, request: Request, share: Share) -> _Reservation:
    name, amount = request.model.name, share.amount
    usd = amount.usd if share.price else None
    started = ModelStarted(name, amount.tokens, usd, request.purpose, hashes_of(request))
    (stored,) = await turn.append(started, spend=None if share.is_fitted else (share.day, amount))
    if usd:
        _charge_purse(turn, usd)
    in_ancestors = []
    for ancestor in turn.ancestors:
        (noted,) = await ancestor.append(ModelStarted(name, amount.tokens, usd, "child"))
        in_ancestors.append(noted.seq)
    # With no limit to hold, a cap that the user did not ask for could only get the request rejected.
    cap = share.cap if share.is_fitted else request.max_output_tokens
    admitted = replace(request, max_output_tokens=cap, tally=Tally(started_seq=stored.seq))
    return _Reservation(admitted, share, amount, in_ancestors)


def _charge_purse(turn: TurnContext, usd: Decimal) -> None:
    if purse := (turn.ancestors[-1] if turn.ancestors else turn).purse:
        purse.used += usd


async def _settle_failure(turn: TurnContext, reservation: _Reservation, error: BaseException) -> None:
    """An attempt that the provider may have worked on is charged by what is known of it."""
    tally, code = reservation.request.tally, error.code if isinstance(error, ModelError) else "interrupted"
    if isinstance(error, ModelError) and not error.billed:
        await _settle(turn, reservation, Usage(), error=code)
        return
    known = tally.usage or Usage(reservation.share.input_tokens)
    # Some providers report 0 or 1 output tokens until the stream ends, so what was streamed stands in.
    unreported = max(0, -(-tally.streamed_chars // BYTES_PER_TOKEN) - known.output_tokens) * (known.output_tokens <= 1)
    estimated = tally.usage is None or unreported > 0
    await _settle(turn, reservation, known + Usage(output_tokens=unreported), estimated=estimated, error=code)


def _cost(request: Request, usage: Usage) -> Decimal | None:
    tally = request.tally
    if tally.cost_usd is not None:
        return tally.cost_usd
    if not (price := request.model.price(usage.input_tokens) if usage.total_tokens else None):
        return None
    return price.cost(usage) + price.fees(tally.uses) if tally.uses else price.cost(usage)


async def _settle(
    turn: TurnContext, reservation: _Reservation, usage: Usage, *, estimated: bool = False, error: str | None = None
) -> None:
    request, held = reservation.request, reservation.amount
    cost = _cost(request, usage)
    difference = Spend(usage.total_tokens - held.tokens, (cost or 0) - held.usd)
    finished = ModelFinished(request.tally.started_seq, usage, cost, estimated, error)
    await turn.append(finished, spend=(reservation.share.day, difference))
    if difference.usd:
        _charge_purse(turn, difference.usd)
    for index, seq in enumerate(reservation.in_ancestors):
        if not (ancestor := turn.ancestors[index]).closed:
            await ancestor.append(replace(finished, started_seq=seq))
