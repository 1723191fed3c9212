"""What a compaction leaves out, what it keeps, and the summary that stands for the rest."""

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import StoreError, describe, log_bug
from turnwheel.core.extension import Deny
from turnwheel.core.history import Item, broken_pair, estimate_item
from turnwheel.core.text import estimate_tokens
from turnwheel.extensions.context import Context, summaries
from turnwheel.extensions.context.cutting import Cut, Room, cut

# Shares of the space for history, which is the input budget less the instructions and tools
RECENT, LAST_STEP, PINNED, SUMMARY = 0.25, 0.6, 0.5, 0.15
WORTH_IT = 0.2

MIN_SUMMARY_TOKENS, MAX_SUMMARY_TOKENS = 100, 4000
_HEADING_TOKENS = 40
_PHRASE_CHARS = 20  # a task this short, such as "go on", may be in any sentence
_LAST_STEP_LOST = "\nThe results of the latest step were too long to keep. Ask for less at a time."


async def plan(turn: TurnContext, settings: Context, trigger: str, space: int) -> e.Compacted | str:
    """The entry to store, or the reason to decline."""
    history = turn.state.history
    used = min(space, history.tokens)
    parts = cut(history.items, turn.id, Room(int(RECENT * used), int(LAST_STEP * space), int(PINNED * space)))
    freed = history.tokens - sum(map(estimate_item, (*parts.pinned, *parts.recent)))
    if freed <= _HEADING_TOKENS or (trigger == "threshold" and freed < WORTH_IT * used):
        return "too little of it could be left out"
    allowance = max(MIN_SUMMARY_TOKENS, min(int(SUMMARY * space), freed // 3, MAX_SUMMARY_TOKENS))
    summary, summarizer = await _summarize(turn, settings, parts, allowance, trigger)
    if isinstance(summary, Deny):
        return summary.reason.rstrip(".")
    text, replacement = (_finished(summary, parts), []) if isinstance(summary, str) else ("", summary)
    text += _open_items(turn, text, parts) if text else ""
    if fault := broken_pair([*replacement, *parts.recent]):
        return f"in the replacement, {fault}"
    gain = freed - estimate_tokens(text) - sum(map(estimate_item, replacement)) - _HEADING_TOKENS
    if gain <= 0:
        return "the summary is no shorter than what it would replace"
    if parts.crowded_out:
        await turn.notice(f"{parts.crowded_out} earlier skills or steers no longer fit word for word.", "unpinned")
    before, _ = turn.input_tokens(request := turn.request())
    estimated = request.prompt_tokens + history.tokens
    after = before * (estimated - gain) // estimated  # on the provider's scale, like `before`
    kept_from, pinned = parts.recent[0].seq if parts.recent else None, [item.seq for item in parts.pinned]
    return e.Compacted(before, after, text, summarizer, trigger, kept_from, pinned, replacement)


async def _summarize(
    turn: TurnContext, settings: Context, parts: Cut, tokens: int, trigger: str
) -> tuple[str | list[Item] | Deny, str]:
    try:
        for extension in turn.seams.before_compaction:
            if given := await extension.before_compaction(turn, parts.dropped, trigger):
                return given if isinstance(given, Deny) else summaries.checked(given), extension.name
        return await summaries.summarize(turn, settings, parts.dropped, tokens, kept=parts.pinned)
    except StoreError:
        raise
    except Exception as error:  # noqa: BLE001 - whatever failed, the digest cannot
        log_bug("A summary", error, turn.secrets.scrub)
        await turn.notice(f"The summary failed, so a digest is used instead. {describe(error)}", "summary_failed")
    return summaries.digest(turn, parts.dropped, tokens), "digest"


def _open_items(turn: TurnContext, summary: str, parts: Cut) -> str:
    """Those of the plan, whatever the summary has left out."""
    if any(isinstance(item, e.ToolFinished) and "plan" in item.details for item in parts.recent):
        return ""
    tasks = summaries.open_tasks(turn)
    is_known = all(task in summary for task in tasks)
    return "" if is_known else "\n".join(["\nStill open in your plan:", *(f"- {task}" for task in tasks)])


def _finished(summary: str, parts: Cut) -> str:
    """The task stands in the history once, in the user's own words, even if the summary quoted it."""
    for item in (*parts.pinned, *parts.recent):
        if isinstance(item, e.Message) and item.input_id and len(task := item.text.strip()) > _PHRASE_CHARS:
            summary = summary.replace(task, "(the request below)")
    lost_results = not parts.recent and isinstance(parts.dropped[-1], e.ToolFinished)
    return summary + _LAST_STEP_LOST * lost_results
