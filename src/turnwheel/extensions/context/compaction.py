"""When the older part of a history gives way to a summary: before the window fills, or once it has."""

import os
from collections.abc import Awaitable, Callable
from weakref import WeakSet

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.extension import Extension
from turnwheel.core.history import History, broken_pair
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.text import BYTES_PER_TOKEN
from turnwheel.core.topics import COMPACTION, WINDOW
from turnwheel.core.transitions import COMPACTED
from turnwheel.extensions.context import Context

# Shares of the space for history, which is the input budget less the instructions and tools
ONE_STEPS_RESULTS = 0.35
GROWTH_BETWEEN_TRIES = 0.1

MAX_OVERFLOWS = 3
_SMALLEST_LISTED_BUDGET = 8000  # below this many tokens, the price list is not loaded to learn a window


class Compaction(Extension):
    def __init__(self, settings: Context) -> None:
        self._settings = settings
        self._found_whole: WeakSet[History] = WeakSet()

    async def prepare(self, turn: TurnContext) -> None:
        """Check what a request rests on. Tool providers check themselves, in this same seam."""
        workspace, history = turn.workspace, turn.state.history
        if workspace and not os.access(f"{workspace.root}/.", os.R_OK | os.X_OK):
            message = f"The workspace {workspace.root} is gone or cannot be read. Restore it, then resume."
            raise EndTurn(Ending.because("failed", "broken_workspace", message))
        if history not in self._found_whole:  # once it is whole, every transition keeps it so
            if fault := broken_pair(history.items):
                message = f"The history is broken: {fault}. Rewind to before its last compaction."
                raise EndTurn(Ending.because("failed", "broken_history", message))
            self._found_whole.add(history)

    async def before_model(self, turn: TurnContext) -> None:
        if turn.records(COMPACTION):
            await self._compact_and_refresh(turn, "request")
            await turn.record(COMPACTION, "wanted", None)
        model, history = turn.model, turn.state.history
        if history.tokens < _SMALLEST_LISTED_BUDGET and not (model.window_at_hand or turn.records(WINDOW)):
            return
        if (budget := turn.input_budget(model, turn.output_cap)) is None:
            return
        tokens, _ = turn.input_tokens(turn.request())
        has_grown = history.tokens >= turn.scratch.get(self, 0)  # since the last try, so that it never loops
        if tokens > self._settings.compact_at * budget and has_grown:
            await self._compact_and_refresh(turn, "threshold")
        self._bound_results(turn, budget)

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        overflows = 0
        while True:
            try:
                return await proceed(request)
            except ModelError as error:
                if error.code != "context_overflow" or request.purpose != "step":
                    raise
                overflows += 1
                if overflows > MAX_OVERFLOWS or not await self._make_room(turn, error, overflows):
                    error.add(
                        f"Compaction cannot help: the instructions and tools take about {request.prompt_tokens:,} "
                        f"tokens, and what is left of the history {turn.state.history.tokens:,}."
                    )
                    raise
                request = turn.request(text_only=request.text_only)

    async def _make_room(self, turn: TurnContext, error: ModelError, overflows: int) -> bool:
        from turnwheel.extensions.context import window

        refused, _ = turn.input_tokens(turn.request())
        was_stated = await window.learn_stated(turn, str(error))
        if not await self._compact_and_refresh(turn, "overflow", squeeze=overflows):
            return False
        if not was_stated and overflows == 1:
            await window.learn_bound(turn, refused)
        self._bound_results(turn, turn.input_budget(turn.model, turn.output_cap) or refused)
        return True

    def _space(self, turn: TurnContext, budget: int) -> int:
        return max(budget - turn.state.prompt_tokens, budget // 4)

    def _bound_results(self, turn: TurnContext, budget: int) -> None:
        turn.step_output_chars = int(ONE_STEPS_RESULTS * self._space(turn, budget) * BYTES_PER_TOKEN)

    async def _compact_and_refresh(self, turn: TurnContext, trigger: str, *, squeeze: int = 1) -> bool:
        if compacted := await self.compact(turn, trigger, squeeze=squeeze):
            await turn.configure(COMPACTED)  # the cache is lost anyway, so new tools cost nothing
        return compacted is not None

    async def compact(self, turn: TurnContext, trigger: str, *, squeeze: int = 1) -> e.Compacted | None:
        """None if it was declined, which is logged."""
        from turnwheel.extensions.context.replacement import plan

        budget, size = turn.input_budget(turn.model, turn.output_cap), turn.state.history.tokens
        space = self._space(turn, budget) if budget else 2 * size
        if trigger == "overflow":  # whatever we thought, this much does not fit
            space = min(space, size) // squeeze
        planned = await plan(turn, self._settings, trigger, space)
        if isinstance(planned, str):
            await turn.notice(f"The history was not compacted: {planned}.", "compaction_declined")
            stored = None
        else:
            (stored,) = await turn.append(planned)
        turn.scratch[self] = turn.state.history.tokens + int(GROWTH_BETWEEN_TRIES * space)
        return stored if isinstance(stored, e.Compacted) else None
