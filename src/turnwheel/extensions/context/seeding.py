"""Opening a session with earlier messages that extensions propose, within a tenth of the input budget."""

from itertools import accumulate

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import StoreError, describe, log_bug
from turnwheel.core.extension import Extension
from turnwheel.core.history import Item, estimate_item
from turnwheel.core.parts import Text
from turnwheel.extensions.context import Context

SHARE = 0.1
TRIM_UP_TO = 1.1
MAX_EXCESS = 3
_ASSUMED_BUDGET = 100_000
_LEAST_LISTED_SEED = 800  # tokens: a tenth of any listed model's budget holds this much


class Seeding(Extension):
    def __init__(self, settings: Context) -> None:
        self._settings = settings

    async def before_model(self, turn: TurnContext) -> None:
        if turn.progress.step or len(turn.state.turn_starts) > 1 or turn.state.seeded:
            return
        proposed: list[e.Message] = []
        for extension in turn.seams.propose_history:
            try:
                proposed += [_marked(role, text) for role, text in await extension.propose_history(turn) or ()]
            except StoreError:
                raise
            except Exception as error:  # noqa: BLE001 - a session can do without its seed
                log_bug(f"{extension.name}.propose_history", error, turn.secrets.scrub)
                await turn.notice(f"{extension.name} proposed no usable history: {describe(error)}", "seed_failed")
        if proposed:
            outcome, messages = await self._fit(turn, proposed)
            await turn.append(e.Seeded(outcome, len(proposed), [*messages]))

    async def _fit(self, turn: TurnContext, proposed: list[e.Message]) -> tuple[e.SeedOutcome, list[e.Message]]:
        sizes = [estimate_item(message) for message in proposed]
        if (total := sum(sizes)) <= _LEAST_LISTED_SEED and not turn.model.window_at_hand:
            return "accepted", proposed
        budget = int(SHARE * (turn.input_budget(turn.model, turn.output_cap) or _ASSUMED_BUDGET))
        if total <= budget:
            return "accepted", proposed
        if max(sizes) > budget or total - budget > MAX_EXCESS * budget:
            return "rejected", []
        if total > TRIM_UP_TO * budget and (summarized := await self._summarized(turn, proposed, budget)):
            return "summarized", summarized
        return "trimmed", _newest(proposed, budget)

    async def _summarized(self, turn: TurnContext, proposed: list[e.Message], budget: int) -> list[e.Message] | None:
        from turnwheel.extensions.context import summaries

        kept = _newest(proposed, budget * 2 // 3)
        front: list[Item] = [*proposed[: len(proposed) - len(kept)]]
        try:
            summary, _ = await summaries.summarize(turn, self._settings, front, max(16, budget // 6))
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - the front is dropped instead
            await turn.notice(f"The oldest proposed messages were not summarised. {describe(error)}", "summary_failed")
            return None
        if not isinstance(summary, str):
            return None
        messages = [_marked("user", f"A summary of earlier messages:\n{summary}"), *kept]
        return messages if sum(map(estimate_item, messages)) <= budget else None


def _marked(role: object, text: object) -> e.Message:
    """Only a role and text are taken from the proposer, so it cannot choose how the message is marked."""
    if role not in ("user", "assistant") or not isinstance(text, str) or not text.strip():
        raise ValueError("each message is a role, user or assistant, and some text")
    return e.Message("user" if role == "user" else "assistant", [Text(text)], source="seed")


def _newest(messages: list[e.Message], tokens: int) -> list[e.Message]:
    count = sum(size <= tokens for size in accumulate(map(estimate_item, reversed(messages))))
    return messages[len(messages) - count :]
