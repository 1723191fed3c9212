"""What a turn or a session has used, read from the log."""

import functools
import time
from decimal import Decimal

from msgspec import Struct

from turnwheel.core.events import ModelFinished, ModelStarted
from turnwheel.core.parts import Usage

_DAY_SECONDS = 24 * 60 * 60


def today() -> str:
    """As the daily ledger names it."""
    return _date_of(int(time.time()) // _DAY_SECONDS)


@functools.lru_cache(maxsize=1)
def _date_of(day: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day * _DAY_SECONDS))


class Meter(Struct):
    usage: Usage = Usage()
    cost_usd: Decimal | None = None
    """None until a priced attempt has finished."""
    reserved_tokens: int = 0
    """Held by attempts in flight, and for good by those that a crash cut short."""
    reserved_usd: Decimal = Decimal(0)

    @property
    def committed_tokens(self) -> int:
        return self.usage.total_tokens + self.reserved_tokens

    @property
    def committed_usd(self) -> Decimal:
        return (self.cost_usd or 0) + self.reserved_usd

    def __add__(self, other: "Meter") -> "Meter":
        costs = [each for each in (self.cost_usd, other.cost_usd) if each is not None]
        tokens, usd = self.reserved_tokens + other.reserved_tokens, self.reserved_usd + other.reserved_usd
        return Meter(self.usage + other.usage, sum(costs, Decimal(0)) if costs else None, tokens, usd)

    def reserve(self, started: ModelStarted) -> None:
        self.reserved_tokens += started.reserved_tokens
        if started.reserved_usd:
            self.reserved_usd += started.reserved_usd

    def settle(self, started: ModelStarted | None, finished: ModelFinished) -> None:
        if started:
            self.reserved_tokens -= started.reserved_tokens
            if started.reserved_usd:
                self.reserved_usd -= started.reserved_usd
        self.usage += finished.usage
        if finished.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0) + finished.cost_usd


class Purse(Struct, eq=False, weakref=True):
    """One dollar ceiling for many sessions of a process."""

    limit: Decimal
    used: Decimal = Decimal(0)
    """Spent or reserved."""
