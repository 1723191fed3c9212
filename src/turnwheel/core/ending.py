"""Ending a turn: the entries that close whatever it left open, and its result."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from turnwheel.core import events as e
from turnwheel.core.inbox import Input, Mail, Stop
from turnwheel.core.parts import Text
from turnwheel.core.state import OUTCOME_UNKNOWN, PAUSES, RESUMABLE, CallState, TurnState
from turnwheel.core.text import fenced
from turnwheel.core.tool import Output
from turnwheel.core.topics import UNCHECKED

TRUNCATED = "\n\n[truncated: the reply reached the output limit]"
INTERRUPTED = "[interrupted]"
"""Ends a reply that was cut short."""
_UNCHECKED = (
    "A check that follows this call was cut short, so the result is unchecked. Verify it before you rely on it."
)
_FROM_ENDING = ("outcome", "error", "cause", "phase", *e.BaseEntry.__struct_fields__)
_REPORTED = [name for name in e.Result.__struct_fields__ if name not in _FROM_ENDING]


@dataclass(frozen=True, slots=True)
class Ending:
    """How a turn is to end, for `EndTurn` and `turn.stop`."""

    outcome: e.Outcome
    error: e.Failure | None = None
    cause: str | None = None
    phase: e.Phase | None = None
    successor: str | None = None
    """The turn does not end, but goes on with the agent of this name."""

    @classmethod
    def because(cls, outcome: e.Outcome, code: str, message: str, attempts: int | None = None) -> Self:
        """An ending with an error, whose `code` is for programs and whose `message` is for people."""
        return cls(outcome, e.Failure(code, message, attempts))

    @property
    def pauses(self) -> bool:
        """Whether open calls stay open, for `resume` to carry on with."""
        return self.outcome in PAUSES

    @property
    def is_final(self) -> bool:
        return self.outcome not in RESUMABLE


REPLACED = "replaced"
"""The cause of a stop when the session has gone to another process."""


class EndTurn(BaseException):
    """Raised by an extension or a tool to end the turn. Like a cancellation, `except Exception` lets it pass."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.outcome)
        self.ending = ending


def close_calls(turn: TurnState, ending: Ending, running: Collection[str] = ()) -> Iterator[e.Entry]:
    """A result for each open call, innermost first. `running` names the calls that this process started."""
    if not ((calls := turn.open_calls) or turn.unchecked):
        return
    parked = {call.call.id for call in calls if call.question or (call.answer and turn.result)}
    for call in reversed(calls):
        if call.call.id in parked and call.parent_id:
            parked.add(call.parent_id)
    for call in sorted(calls, key=lambda call: -call.call.id.count(".")):
        accounted_for = call.call.id in running or call.call.id in parked
        yield call.closed_with(_why_unfinished(call, ending, accounted_for=accounted_for))
    yield from warn_of_unchecked(turn)


def warn_of_unchecked(turn: TurnState) -> Iterator[e.Entry]:
    """A hook may have effects, so it is not run again. Of a nested call, the model hears in the outermost result."""
    for call_id in dict.fromkeys(each.partition(".")[0] for each in turn.unchecked):
        yield e.ToolAmended(call_id, _UNCHECKED)
    yield from (e.Record.under(UNCHECKED, call_id) for call_id in turn.unchecked)


def _why_unfinished(call: CallState, ending: Ending, *, accounted_for: bool) -> Output:
    if call.started and not accounted_for:
        return OUTCOME_UNKNOWN
    if call.started:
        given = f" It had been answered:\n{fenced(call.answer.text, call.call.name)}" if call.answer else ""
        return Output(interrupted_while_running(ending) + given, status="interrupted")
    if ending.outcome == "max_steps":
        return Output("The turn had reached its step limit. Nothing ran.", status="refused")
    return Output(f"The turn {_ended(ending)} before this call started. Nothing ran.", status="interrupted")


def interrupted_while_running(ending: Ending) -> str:
    return f"The turn {_ended(ending)} after this call had started. It may have partly taken effect."


def _ended(ending: Ending) -> str:
    return "was cancelled" if ending.outcome == "cancelled" else f"ended ({ending.outcome})"


def partial_reply(text: str) -> e.Message:
    return e.Message("assistant", [Text(f"{text}\n\n{INTERRUPTED}")], stop="interrupted")


def mail_closed_by(ending: Ending, inbox: Sequence[Mail]) -> list[Mail]:
    """What an ending takes out of the inbox: requests to stop; and for a cancel, steers and the prompts ahead of it."""
    if not inbox:
        return []
    stops = [mail for mail in inbox if isinstance(mail, Stop) and mail.outcome in (ending.outcome, "suspended")]
    cancel = max((inbox.index(stop) for stop in stops if stop.outcome == "cancelled"), default=None)
    inputs = [] if cancel is None else [(at, mail) for at, mail in enumerate(inbox) if isinstance(mail, Input)]
    return [*stops, *(mail for at, mail in inputs if at < (cancel or 0) or mail.when == "steer")]


def _handed_back(mail: Input) -> e.Undelivered:
    return e.Undelivered.of(mail.id, mail.parts, mail.turn_id if mail.when == "next" else "")


@functools.cache
def _type_of(key: str) -> Any:
    return next(field.type for field in msgspec.structs.fields(e.Result) if field.name == key)


def checked_report(report: Mapping[str, Any]) -> tuple[dict[str, Any], list[e.Notice]]:
    """What extensions have put in `turn.report` and the result can hold, and a notice for all else."""
    kept, notices = {}, []
    for key, value in report.items():
        try:
            if key not in _REPORTED:
                raise TypeError(f"a result has no such field. It can set {', '.join(_REPORTED)}")
            msgspec.convert(msgspec.to_builtins(value), _type_of(key))
            kept[key] = value
        except (TypeError, ValueError, RecursionError) as error:
            notices.append(e.Notice(f"turn.report[{key!r}] was left out: {error}.", "bad_report"))
    return kept, notices


def result_of(turn: TurnState, ending: Ending, closed: Sequence[Mail] = (), **report: Any) -> e.Result:
    answer = turn.answer
    truncated = answer is not None and answer.stop == "length" and not answer.calls
    fields: dict[str, Any] = {
        "text": (answer.text if answer else "") + TRUNCATED * truncated,
        "truncated": truncated,
        "steps": turn.steps,
        "usage": turn.meter.usage,
        "cost_usd": turn.meter.cost_usd,
        "refused_calls": turn.refused_calls,
        "files_changed": list(turn.files_changed),
        "questions": turn.questions,
        "agent": turn.agent,
        "citations": list(turn.citations),
        "undelivered": [_handed_back(mail) for mail in closed if isinstance(mail, Input)],
    }
    return e.Result(ending.outcome, error=ending.error, cause=ending.cause, phase=ending.phase, **fields | report)
