"""A tool that has been leased to a session runs unasked while the lease lasts, and is refused after that."""

import time
from collections.abc import Awaitable, Callable

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.extension import Allow, Call, Deny, Extension


class Leases(Extension):
    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        await turn.warn_of_unknown(
            (name for lease in turn.state.leases.values() for name in lease.granted.tools), "A lease"
        )
        return await proceed()

    async def check_call(self, turn: TurnContext, call: Call) -> Allow | Deny | None:
        if not turn.state.leases:
            return None
        now, known = time.time(), turn.progress.step.calls.get(call.id) if turn.progress.step else None
        endings = [(lease, lease.ended(now)) for lease in turn.state.leases.values() if lease.covers(call.name)]
        # A call that runs again after a crash was counted the first time.
        if any(not why or (why == "is used up" and known and known.started) for _, why in endings):
            return Allow()
        return Deny(f"The lease {endings[-1][0].granted.id} on {call.name} {endings[-1][1]}") if endings else None
