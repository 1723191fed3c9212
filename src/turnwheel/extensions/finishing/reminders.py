"""Messages that reopen a turn: a nudge to do what was announced, and the operator's own."""

import re

from turnwheel.core.context import TurnContext
from turnwheel.core.extension import Extension
from turnwheel.extensions.finishing import KeepWorking

MAX_NUDGES = 2
NUDGE = "You said what you would do next, but made no call. Make the call now, or give your final answer."
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`|\"[^\"\n]*\"|“[^”\n]*”|^>[^\n]*", re.DOTALL | re.MULTILINE)
_ANNOUNCEMENT = re.compile(
    r"\b(?:let me|let's|let us|i'll|i will|i'm going to|i am going to|i need to)\s+"
    r"(?:(?:now|first|next|just|also|quickly|then|go ahead and|try to|(?:start|begin) by)\s+)*"
    r"(?:search|look|check|read|open|run|execut|fetch|find|list|inspect|examin|quer|call|use|using|writ|creat|edit|updat"
    r"|fix|appl|add|delet|remov|install|test|verif|explor|investigat|try|make|take a look|get|grep|brows|download)",
    re.IGNORECASE,
)
_OFFER = re.compile(r"\?|\b(?:if you|would you|once you|when you|next time|let me know)\b", re.IGNORECASE)


def announces_action(reply: str) -> bool:
    """Only the end of a reply counts: after an earlier "let me check", the model may have done so in words."""
    prose = _NOT_PROSE.sub(" ", reply[-4000:]).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").strip()
    last = re.split(r"(?<=[.!?])\s+", prose.rpartition("\n\n")[2])[-2:]
    return not _OFFER.search(last[-1]) and any(_ANNOUNCEMENT.search(each) and not _OFFER.search(each) for each in last)


class Nudge(Extension):
    runs_in_replay = True

    async def on_stop(self, turn: TurnContext) -> str | None:
        step = turn.progress.step
        could_call = step and turn.tools and not (step.calls or step.concluded)
        if step and could_call and turn.times_told(self) < MAX_NUDGES and announces_action(step.reply.text):
            return NUDGE
        return None


class KeepWorkingReminder(Extension):
    runs_in_replay = True
    for_children = False

    def __init__(self, settings: KeepWorking) -> None:
        self._settings = settings

    @property
    def name(self) -> str:
        return "keep_working"

    async def on_stop(self, turn: TurnContext) -> str | None:
        return self._settings.message if turn.times_told(self) < self._settings.limit else None
