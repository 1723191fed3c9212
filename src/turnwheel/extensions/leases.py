"""A tool that has been leased to a session runs unasked while the lease lasts, and is refused after that."""

import time
from collections.abc import Awaitable, Callable

from turnwheel.core.context import TurnContext
from turnwheel.core.events import LeaseShared
from turnwheel.core.extension import Allow, Call, Deny, Extension
from turnwheel.core.tool import Output


class Leases(Extension):
    async def check_call(self, turn: TurnContext, call: Call) -> Allow | Deny | None:
        """A child has no leases of its own. It shares those of the session at the top."""
        holder = turn.ancestors[-1] if turn.ancestors else turn
        if not holder.state.leases:
            return None
        if holder is not turn:
            await holder.take_mail()  # which may hold a revocation
        named = [name for lease in holder.state.leases.values() for name in lease.granted.tools]
        await holder.warn_of_unknown(named, "A lease")
        now, known = time.time(), turn.progress.step.calls.get(call.id) if turn.progress.step else None
        endings = [(lease, lease.ended(now)) for lease in holder.state.leases.values() if lease.covers(call.name)]
        # A call that runs again after a crash was counted the first time.
        if any(not why or (why == "is used up" and known and known.started) for _, why in endings):
            return Allow()
        return Deny(f"The lease {endings[-1][0].granted.id} on {call.name} {endings[-1][1]}") if endings else None

    async def around_call(self, turn: TurnContext, call: Call, proceed: Callable[[], Awaitable[Output]]) -> Output:
        if turn.ancestors and not await _take_share(turn.ancestors[-1], call):
            return Output(f"The lease on {call.name} has just ended. Nothing ran.", status="refused")
        return await proceed()


async def _take_share(holder: TurnContext, call: Call) -> bool:
    async with holder.admission:  # two children must not both take the last use
        covering = [lease for lease in holder.state.leases.values() if lease.covers(call.name)]
        if not covering or any(call.id in lease.shared_with for lease in covering):
            return True
        if lease := next((each for each in covering if not each.ended(time.time())), None):
            await holder.append(LeaseShared(lease.granted.id, call.id))
        return lease is not None
