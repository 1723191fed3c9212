"""The most that one attempt may use."""

from decimal import Decimal

from msgspec import Struct

from turnwheel.core.context import TurnContext
from turnwheel.core.meter import today
from turnwheel.core.model import DEFAULT_OUTPUT_CAP, Price, Request
from turnwheel.core.store import Spend


class Share(Struct, frozen=True):
    input_tokens: int
    cap: int
    price: Price | None
    day: str
    fees: Decimal | int = 0
    lowered_by: str | None = None
    is_fitted: bool = False
    """To ceilings. It is then charged to the day already, which is how a ceiling holds across processes."""

    @property
    def amount(self) -> Spend:
        if self.price is None:
            return Spend(self.input_tokens + self.cap)
        return Spend(self.input_tokens + self.cap, self.price.most(self.input_tokens, self.cap) + self.fees)


def share_wanted(turn: TurnContext, request: Request, *, needs_price: bool = False) -> Share:
    model, (input_tokens, _) = request.model, turn.input_tokens(request)
    price = model.price(input_tokens) if needs_price or model.price_at_hand else None
    fees = price.fees(model.most_uses) if price and model.most_uses and request.purpose == "step" else 0
    return Share(input_tokens, request.max_output_tokens or DEFAULT_OUTPUT_CAP, price, today(), fees)
