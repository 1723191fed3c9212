"""Fitting an attempt under every ceiling on spend, which other attempts and other processes may share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError
from turnwheel.core.meter import Purse, today
from turnwheel.core.model import (
    OWN_PURPOSES,
    Request,
    require_price,
)
from turnwheel.core.settings import exact
from turnwheel.core.store import Spend, Store
from turnwheel.core.text import new_id
from turnwheel.extensions.budget.share import Share, share_wanted

T = TypeVar("T")

USEFUL_OUTPUT_TOKENS = 256
_OPEN_RESERVATIONS = "open reservations"
_POLL_SECONDS = 0.2


class _Ceiling(NamedTuple):
    name: str
    limit: int | Decimal
    used: int | Decimal

    def affordable_output(self, wanted: Share) -> float:
        left, price = self.limit - self.used, wanted.price
        if self.name.endswith("tokens"):
            return int(left) - wanted.input_tokens
        assert price
        left, rate = left - wanted.fees - price.most(wanted.input_tokens, 0), price.most(0, 1)
        return -1 if left < 0 else int(left / rate) if rate else float("inf")


class _Queue(Struct):
    """Admits the callers that share a ceiling one at a time, so that two cannot spend the same money."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    in_flight: int = 0


class _Sign:
    """Tells other processes that a part of the day's spend is a reservation, and whose, so that they wait for it."""

    def __init__(self, turn: TurnContext) -> None:
        self._turn, self._key = turn, ""

    async def put_up(self) -> None:
        self._key, store, session_id = new_id(), self._turn.store, self._turn.session_id
        await store.put_value(_OPEN_RESERVATIONS, self._key, [session_id, await store.owner_token(session_id)])

    async def take_down(self) -> None:
        if key := self._key:
            self._key = ""
            with contextlib.suppress(StoreError):  # it counts for nothing once the turn has let its session go
                await self._turn.store.put_value(_OPEN_RESERVATIONS, key, None)


async def _will_settle(store: Store) -> bool:
    """Whether any reservation is a living process's."""
    for key, (session_id, token) in (await store.values(_OPEN_RESERVATIONS)).items():
        if token is not None and await store.owner_token(session_id) == token:
            return True
        await store.put_value(_OPEN_RESERVATIONS, key, None)
    return False


_BY_PURSE: WeakKeyDictionary[Purse, _Queue] = WeakKeyDictionary()


class Place:
    """An attempt's place among those that may share a ceiling with it."""

    def __init__(self, turn: TurnContext, of_agent: dict[object, Any]) -> None:
        """`of_agent` is scratch space for all the turns of an open agent."""
        root = turn.ancestors[-1] if turn.ancestors else turn
        is_daily = root.limits.daily_tokens is not None or root.limits.daily_usd is not None
        if root.purse:
            root.scratch[_Queue] = _BY_PURSE.setdefault(root.purse, _Queue())
        elif _Queue not in root.scratch:  # where its members find it, which are agents of their own
            root.scratch[_Queue] = of_agent.setdefault(_Queue, _Queue()) if is_daily else _Queue()
        self._queue: _Queue = root.scratch[_Queue]
        self._turn, self._sign = turn, _Sign(turn)

    async def admit(self, request: Request, reserve: Callable[[Share], Awaitable[T]]) -> T:
        """Find the share that every ceiling allows, and reserve it before anyone else looks."""
        async with self._queue.lock:
            try:
                reservation = await reserve(await self._share(request))
            except BaseException:
                await self._sign.take_down()
                raise
            self._queue.in_flight += 1
        return reservation

    async def leave(self) -> None:
        self._queue.in_flight -= 1
        self._queue.settled.set()
        await self._sign.take_down()

    @staticmethod
    def used_up(ceiling: str) -> Ending:
        message = f"What was left of {_named(ceiling)} ran out before the model said anything. Raise it and resume."
        return Ending.because("budget_exhausted", ceiling, message)

    async def _share(self, request: Request) -> Share:
        turn, most = self._turn, self._turn.limits.side_calls
        if request.purpose not in OWN_PURPOSES and turn.progress.side_calls >= most:
            message = f"Tools and extensions have made {most} model calls in this turn. Raise `side_calls`."
            raise EndTurn(Ending.because("budget_exhausted", "side_calls", message))
        payers = [each for each in (turn, *turn.ancestors) if each.limits.on_spend or each.purse]
        for payer in payers:
            require_price(request.model, payer.limits, anyway=payer.purse is not None)
        wanted = share_wanted(turn, request, needs_price=any(each.limits.in_dollars or each.purse for each in payers))
        return await _fitted(wanted, payers, self._queue, self._sign) if payers else wanted


async def _fitted(wanted: Share, payers: list[TurnContext], queue: _Queue, sign: _Sign) -> Share:
    """With its cap lowered to what every ceiling allows."""
    store = payers[0].store
    while True:
        daily = await store.spent(day := today())
        ceilings = [ceiling for payer in payers for ceiling in _ceilings(payer, daily)]
        affordable, tightest = min((each.affordable_output(wanted), each) for each in ceilings)
        if affordable < wanted.cap and queue.in_flight:  # they will give back what they do not use
            queue.settled.clear()
            await queue.settled.wait()
            continue
        if affordable < wanted.cap and tightest.name.startswith("daily_"):  # and so will those of other processes
            if await _will_settle(store):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            if await store.spent(day) != daily:  # the last of them has just done so
                continue
        if affordable < min(wanted.cap, USEFUL_OUTPUT_TOKENS):
            raise EndTurn(_exhausted(tightest, wanted))
        cap, lowered_by = (int(affordable), tightest.name) if affordable < wanted.cap else (wanted.cap, None)
        share = Share(wanted.input_tokens, cap, wanted.price, day, wanted.fees, lowered_by, is_fitted=True)
        max_tokens = min((int(each.limit) for each in ceilings if each.name == "daily_tokens"), default=None)
        max_usd = min((Decimal(each.limit) for each in ceilings if each.name == "daily_usd"), default=None)
        if max_tokens is not None or max_usd is not None:
            await sign.put_up()
        if await store.charge(day, share.amount, max_tokens=max_tokens, max_usd=max_usd):
            return share
        await sign.take_down()  # another process got there first


def _ceilings(turn: TurnContext, daily: Spend) -> Iterator[_Ceiling]:
    limits, this_turn, session = turn.limits, turn.progress.meter, turn.state.meter
    for scope, tokens, usd, used in (
        ("", limits.tokens, limits.usd, this_turn),
        ("session_", limits.session_tokens, limits.session_usd, session),
        ("daily_", limits.daily_tokens, limits.daily_usd, None),
    ):
        if tokens is not None:
            yield _Ceiling(f"{scope}tokens", tokens, used.committed_tokens if used else daily.tokens)
        if usd is not None:
            yield _Ceiling(f"{scope}usd", exact(usd), used.committed_usd if used else daily.usd)
    if turn.purse:
        yield _Ceiling("batch_usd", turn.purse.limit, turn.purse.used)


def _named(ceiling: str) -> str:
    return "the `usd` of the batch" if ceiling == "batch_usd" else f"`limits.{ceiling}`"


def _exhausted(ceiling: _Ceiling, wanted: Share) -> Ending:
    size, amounts = f"about {wanted.input_tokens:,} tokens", f"{ceiling.used:,} of {ceiling.limit:,} tokens"
    if ceiling.name.endswith("usd"):
        size += f" and up to ${wanted.fees:,.2f} for the provider's tools" if wanted.fees else ""
        amounts = f"${ceiling.used:,.4f} of ${ceiling.limit:,}"
    message = (
        f"The next request, of {size}, does not fit in {_named(ceiling.name)}: {amounts} "
        "are spent or reserved. It was not sent. Raise the limit and resume to go on."
    )
    return Ending.because("budget_exhausted", ceiling.name, message)
