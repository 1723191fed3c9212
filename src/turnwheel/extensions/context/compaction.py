"""Replacing the older part of a history with a summary, before the window fills or when it has."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError, describe
from turnwheel.core.extension import Deny, Extension
from turnwheel.core.history import Item, estimate_item
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.text import BYTES_PER_TOKEN, estimate_tokens
from turnwheel.core.threads import call_user_function, is_async_callable
from turnwheel.extensions.context import summaries
from turnwheel.extensions.context.cutting import Cut, cut, pairs_are_whole
from turnwheel.extensions.context.settings import Context

# Shares of the input budget
RECENT, SUMMARY, LAST_STEP, ONE_STEPS_RESULTS, WORTH_IT = 0.25, 0.1, 0.5, 0.3, 0.2
MAX_SUMMARY_TOKENS = 4000
MAX_OVERFLOWS = 3
_SMALLEST_LISTED_BUDGET = 8000  # below this many tokens, the price list is not loaded to learn a window
_WINDOW = re.compile(
    r"tokens > (\d+) maximum|context limit: \d+ \+ \d+ > (\d+)|maximum (?:context|prompt) length is (\d+)"
    r"|with (\d+) maximum context|(?:tokens allowed|context size|context length of only) \(?(\d+)"
)


class Compaction(Extension):
    def __init__(self, settings: Context) -> None:
        self._settings = settings

    async def before_model(self, turn: TurnContext) -> None:
        if turn.progress.started.resumed and self not in turn.scratch:
            _require_whole_history(turn)
        turn.scratch.setdefault(self, 0)
        if turn.records("compaction"):
            await turn.record("compaction", "wanted", None)
            await self._compact_and_refresh(turn, "request")
        model = turn.model
        if (
            not model.window_at_hand
            and turn.state.history.tokens < _SMALLEST_LISTED_BUDGET
            and not turn.records("window")
        ):
            return
        if (budget := turn.input_budget(model, turn.output_cap)) is None:
            return
        turn.step_output_chars = int(ONE_STEPS_RESULTS * budget * BYTES_PER_TOKEN)
        tokens, _ = turn.input_tokens(turn.request())
        # After a compaction that was declined, the history must grow before the next is tried.
        due = tokens > self._settings.compact_at * budget and turn.state.history.tokens >= turn.scratch[self]
        if due and not await self._compact_and_refresh(turn, "threshold"):
            turn.scratch[self] = turn.state.history.tokens + int(SUMMARY * budget)

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        overflows = 0
        while True:
            try:
                return await proceed(request)
            except ModelError as error:
                if error.code != "context_overflow" or request.purpose != "step" or overflows == MAX_OVERFLOWS:
                    raise
                overflows += 1
                await _learn_window(turn, error)
                if not await self._compact_and_refresh(turn, "overflow", squeeze=overflows):
                    raise
                request = turn.request(text_only=request.text_only)

    async def _compact_and_refresh(self, turn: TurnContext, trigger: str, *, squeeze: int = 1) -> bool:
        if compacted := await self.compact(turn, trigger, squeeze=squeeze):
            _require_whole_history(turn)
            await turn.configure("the history was compacted")  # the cache is lost anyway, so new tools cost nothing
        return compacted is not None

    async def compact(self, turn: TurnContext, trigger: str, *, squeeze: int = 1) -> e.Compacted | None:
        """None if it was declined, which is logged."""
        planned = await self._plan(turn, trigger, squeeze)
        if isinstance(planned, str):
            await turn.notice(f"The history was not compacted: {planned}.", "compaction_declined")
            return None
        (stored,) = await turn.append(planned)
        assert isinstance(stored, e.Compacted)
        return stored

    async def _plan(self, turn: TurnContext, trigger: str, squeeze: int) -> e.Compacted | str:
        """The entry to store, or the reason to decline."""
        before, _ = turn.input_tokens(turn.request())
        budget = turn.input_budget(turn.model, turn.output_cap) or before
        budget = (min(budget, before) if trigger != "threshold" else budget) // squeeze
        history = turn.state.history
        parts = cut(history.items, turn.id, int(RECENT * budget), int(LAST_STEP * budget))
        freed = sum(map(estimate_item, parts.dropped))
        if not parts.dropped or (trigger == "threshold" and freed < WORTH_IT * budget and before <= budget):
            return "too little of the history could be left out"
        allowance = max(100, min(int(SUMMARY * budget), freed // 2, MAX_SUMMARY_TOKENS))
        summary, summarizer = await self._summarize(turn, parts, allowance, trigger)
        if isinstance(summary, Deny):
            return summary.reason
        text, replacement = (_without_task(summary, parts), []) if isinstance(summary, str) else ("", summary)
        if not pairs_are_whole(replacement):
            return "the replacement parts a call from its result"
        gain = freed - estimate_tokens(text) - sum(map(estimate_item, replacement)) - 40
        if gain <= 0:
            return "the summary is no shorter than what it would replace"
        kept_from, pinned = parts.recent[0].seq if parts.recent else None, [item.seq for item in parts.pinned]
        after = turn.request().prompt_tokens + history.tokens - gain
        return e.Compacted(before, after, text, summarizer, trigger, kept_from, pinned, replacement)

    async def _summarize(
        self, turn: TurnContext, parts: Cut, tokens: int, trigger: str
    ) -> tuple[str | list[Item] | Deny, str]:
        for extension in turn.agent.seams.before_compaction:
            if given := await extension.before_compaction(turn, parts.dropped, trigger):
                return given, extension.name
        summarizer = self._settings.summarizer
        try:
            if callable(summarizer):
                made = await call_user_function(
                    partial(summarizer, parts.dropped), is_async=is_async_callable(summarizer)
                )
                return _checked(made), "function"
            if summarizer == "model":
                return await summaries.by_model(turn, self._settings, [*parts.pinned, *parts.dropped], tokens), "model"
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - whatever failed, the digest cannot
            await turn.notice(f"The summary failed, so a digest is used instead. {describe(error)}", "summary_failed")
        return summaries.digest(turn, parts.dropped, tokens), "digest"


def _checked(made: object) -> str | list[Item]:
    if isinstance(made, str) or (
        isinstance(made, list) and all(isinstance(each, e.Message | e.ToolFinished) for each in made)
    ):
        return made
    raise TypeError(f"a summarizer returns text or a list of the items that it was given, not {type(made).__name__}")


def _without_task(summary: str, parts: Cut) -> str:
    """The task stands in the history once, in the user's own words."""
    tasks: Sequence[Item] = (*parts.pinned, *parts.recent)
    for task in (item.text.strip() for item in tasks if isinstance(item, e.Message) and item.input_id):
        summary = summary.replace(task, "(the current task)") if len(task) > 20 else summary
    return summary


async def _learn_window(turn: TurnContext, error: ModelError) -> None:
    if stated := _WINDOW.search(str(error)):
        await turn.record("window", turn.model.fingerprint, int(next(filter(None, stated.groups()))))


def _require_whole_history(turn: TurnContext) -> None:
    if not pairs_are_whole(turn.state.history.items):
        raise EndTurn(
            Ending.because("failed", "broken_history", "A call in the history has no result. Rewind or fork.")
        )
