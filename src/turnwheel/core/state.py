"""The state of a session, and `apply`, which reads one more entry into it.

`apply` is pure, and takes constant time for all but a rewrite of the history. It accepts any sequence of entries, even
one with holes, and the history is valid after each: a reply's calls get placeholder results at once, in call order, and
real results replace them as they finish. So results can be stored in any order, and nothing can come between a call and
its result.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.history import History
from turnwheel.core.meter import Meter
from turnwheel.core.parts import ToolCall

Activity = Literal["idle", "running", "waiting", "suspended"]

OUTCOME_UNKNOWN = (
    "[outcome unknown] The process stopped while this call was running. It was not run again, and it may have taken "
    "effect in whole or in part. Check before you repeat it."
)
_PAUSES: dict[e.Outcome, Activity] = {"waiting": "waiting", "suspended": "suspended"}
_RESUMABLE = {*_PAUSES, "failed", "budget_exhausted"}


@dataclass(slots=True)
class CallState:
    call: ToolCall
    parent_id: str | None = None
    index: int | None = None
    """Its result's place in the history. A nested call has none."""
    started: e.ToolStarted | None = None
    question: e.Question | None = None
    """Set while it waits for an answer."""
    result: e.ToolFinished | None = None

    def closed_with(self, error: str) -> e.ToolFinished:
        return e.ToolFinished(self.call.id, self.call.name, True, error, parent_call_id=self.parent_id)


@dataclass(slots=True)
class Step:
    """The latest reply and its calls, nested ones included."""

    reply: e.Message
    calls: dict[str, CallState] = field(default_factory=dict)
    answers: dict[str, e.Answer] = field(default_factory=dict)
    earlier_failures: tuple[frozenset[str], int] = (frozenset(), 0)

    def failures(self) -> tuple[frozenset[str], int]:
        """How this step's calls all failed, and how many steps in a row have failed just so."""
        results = [state.result for state in self.calls.values() if state.parent_id is None]
        if not results or not all(result and result.is_error for result in results):
            return frozenset(), 0
        ways = frozenset(f"{result.name}: {result.output}" for result in results if result)
        earlier_ways, count = self.earlier_failures
        return ways, count + 1 if ways == earlier_ways else 1


@dataclass(slots=True)
class TurnState:
    id: str
    started: e.TurnStarted
    """The latest start: a resumed turn has several."""
    earlier_seconds: float = 0.0
    """Time spent running before the latest start."""
    last_at: float = 0.0
    result: e.Result | None = None
    steps: int = 0
    step: Step | None = None
    answer: e.Message | None = None
    """The latest reply that had text."""
    unanswered: list[e.Message] = field(default_factory=list)
    """User messages since the latest reply."""
    told: Counter[str] = field(default_factory=Counter)
    """How many user messages each source has added."""
    meter: Meter = field(default_factory=Meter)
    side_calls: int = 0
    refused_calls: int = 0
    files_changed: dict[str, None] = field(default_factory=dict)
    fallback: str | None = None

    @property
    def resumable(self) -> bool:
        return self.result is None or self.result.outcome in _RESUMABLE

    @property
    def open_calls(self) -> list[CallState]:
        return [state for state in self.step.calls.values() if state.result is None] if self.step else []

    @property
    def questions(self) -> list[e.Question]:
        return [state.question for state in self.open_calls if state.question]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A place that a rewind can return to. Histories only grow, so a length is enough to remember one."""

    seq: int
    history: History
    length: int
    previous_turn: "Checkpoint | None"


@dataclass(slots=True)
class State:
    seq: int = 0
    title: str = ""
    history: History = field(default_factory=History)
    definition: e.Configured | None = None
    turn: TurnState | None = None
    """The latest turn, whether or not it has ended."""
    turn_starts: dict[str, int] = field(default_factory=dict)
    """The seq of each turn's latest start."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The turn that each input went to."""
    meter: Meter = field(default_factory=Meter)
    attempts: dict[int, e.ModelStarted] = field(default_factory=dict)
    """Attempts that have not finished."""
    last_count: e.ModelFinished | None = None
    """The provider's count for the latest step."""
    counted_at: int | None = None
    """The history's estimate when that count was true of it. None once the count says nothing of the next request."""
    prefix_changes: dict[str, str] = field(default_factory=dict)
    """Why the next request will not extend the last: the cause, by the block that it changed."""
    model: str | None = None
    """The model that was switched to, if any."""
    max_output_tokens: int | None = None
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    latest_turn: Checkpoint | None = None
    """The start of the latest turn that has not been rewound."""

    @property
    def activity(self) -> Activity:
        if self.turn is None:
            return "idle"
        return activity_after(self.turn.result) if self.turn.result else "running"


def activity_after(result: e.Result) -> Activity:
    return _PAUSES.get(result.outcome, "idle")


def apply(state: State, entry: e.Entry) -> None:
    state.seq = entry.seq
    if entry.turn_id and entry.turn_id not in state.turn_starts and not isinstance(entry, e.TurnStarted):
        _start_turn(state, e.TurnStarted(turn_id=entry.turn_id, seq=entry.seq, at=entry.at))  # its start was damaged
    match entry:
        case e.TurnStarted():
            _start_turn(state, entry)
        case e.Configured():
            _configure(state, entry)
        case e.ModelSwitched():
            _switch(state, entry)
        case e.HistoryStripped(parts=parts):
            state.history.mark_changed(strip_reasoning=True, strip_images=parts == "images")
            _change_prefix(state, "messages", f"earlier {parts} had to be left out")
        case e.Rewound() if entry.before_seq in state.checkpoints:
            _rewind(state, entry)
        case e.Notice(code=e.DAMAGED) if state.turn:
            for call in state.turn.open_calls:  # the lost entry may have been the intent to run one of these
                call.started = call.started or e.ToolStarted(call.call.id, call.call.name, {})
        case e.Record(value=None):
            state.records.get(entry.topic, {}).pop(entry.key, None)
        case e.Record():
            state.records.setdefault(entry.topic, {})[entry.key] = entry.value
        case _ if state.turn and entry.turn_id == state.turn.id:
            _apply_to_turn(state, state.turn, entry)


def _apply_to_turn(state: State, turn: TurnState, entry: e.Entry) -> None:
    if turn.result is None:
        turn.last_at = entry.at
    match entry:
        case e.Message(role="user"):
            _add_input(state, turn, entry)
        case e.Message():
            _add_reply(state, turn, entry)
        case e.ModelStarted():
            state.attempts[entry.seq] = entry
            turn.side_calls += entry.purpose != "step"
            state.meter.reserve(entry)
            turn.meter.reserve(entry)
        case e.ModelFinished():
            _settle(state, turn, entry)
        case e.Result():
            turn.result = entry
            if turn.fallback:
                turn.fallback = None
                _change_model(state, "the fallback's turn ended")
        case e.ToolStarted() | e.ToolFinished() | e.ToolAmended() | e.Question() if turn.step:
            _update_call(state.history, turn, turn.step, entry)
        case e.Answer() if turn.step:
            turn.step.answers[entry.question_id] = entry
            for call in turn.step.calls.values():
                if call.question and call.question.id == entry.question_id:
                    call.question = None


def _start_turn(state: State, entry: e.TurnStarted) -> None:
    state.turn_starts[entry.turn_id] = entry.seq
    turn = state.turn
    if turn is None or turn.id != entry.turn_id:
        state.turn = TurnState(entry.turn_id, entry, last_at=entry.at)
        state.latest_turn = _checkpoint(state, entry)
        return
    if turn.result and turn.result.outcome == "failed":
        turn.told.clear()  # whoever resumes a failed turn wants it to try again
    turn.earlier_seconds += turn.last_at - turn.started.at
    turn.started, turn.last_at, turn.result = entry, entry.at, None


def _checkpoint(state: State, entry: e.Entry) -> Checkpoint:
    here = Checkpoint(entry.seq, state.history, len(state.history.items), state.latest_turn)
    return state.checkpoints.setdefault(entry.seq, here)


def _rewind(state: State, entry: e.Rewound) -> None:
    _checkpoint(state, entry)
    target = state.checkpoints[entry.before_seq]
    state.history, state.latest_turn, state.turn = target.history.up_to(target.length), target.previous_turn, None
    _change_prefix(state, "messages", "the session was rewound")


def _configure(state: State, entry: e.Configured) -> None:
    earlier, state.definition = state.definition, entry
    if earlier is None:
        return
    if earlier.model != entry.model:
        state.model = state.max_output_tokens = None
        _change_model(state, entry.cause)
    for block in ("tools", "instructions"):
        if getattr(earlier, block) != getattr(entry, block):
            state.history.mark_changed(strip_reasoning=True)  # a signature covers all that came before it
            _change_prefix(state, block, entry.cause)


def _switch(state: State, entry: e.ModelSwitched) -> None:
    if entry.max_output_tokens is not None:
        state.max_output_tokens = entry.max_output_tokens or None
    if entry.model is None:
        return
    if entry.by != "fallback":
        state.model = entry.model
    if state.turn:
        state.turn.fallback = entry.model if entry.by == "fallback" else None
    _change_model(state, f"the {entry.by} switched to {entry.model}")


def _change_model(state: State, cause: str) -> None:
    state.history.mark_changed()
    _change_prefix(state, "model", cause)


def _change_prefix(state: State, block: str, cause: str) -> None:
    state.prefix_changes.setdefault(block, cause)
    state.counted_at = None


def _add_input(state: State, turn: TurnState, message: e.Message) -> None:
    state.history.append(message)
    turn.unanswered.append(message)
    turn.told[message.source] += 1
    if message.input_id:
        state.inputs[message.input_id] = turn.id
        state.title = state.title or message.title


def _add_reply(state: State, turn: TurnState, reply: e.Message) -> None:
    state.history.append(reply)
    if reply.stop != "interrupted":
        turn.steps += 1
        counted = state.last_count and not state.last_count.estimated
        state.counted_at = state.history.tokens if counted else None
        state.prefix_changes.clear()
    if reply.text.strip():
        turn.answer = reply
    step = Step(reply)
    if turn.step and not any(message.input_id for message in turn.unanswered):
        step.earlier_failures = turn.step.failures()
    for call in reply.calls:
        opened = step.calls[call.id] = CallState(call)
        opened.index = state.history.append(opened.closed_with(OUTCOME_UNKNOWN))
    turn.step, turn.unanswered = step, []


def _settle(state: State, turn: TurnState, entry: e.ModelFinished) -> None:
    started = state.attempts.pop(entry.started_seq, None)
    state.meter.settle(started, entry)
    turn.meter.settle(started, entry)
    if started and started.purpose == "step" and not entry.error:
        state.last_count, state.counted_at = entry, None


def _update_call(
    history: History, turn: TurnState, step: Step, entry: e.ToolStarted | e.ToolFinished | e.ToolAmended | e.Question
) -> None:
    call = step.calls.get(entry.call_id)
    if call is None:
        if entry.parent_call_id not in step.calls or isinstance(entry, e.ToolAmended):
            return
        name = entry.tool if isinstance(entry, e.Question) else entry.name
        call = step.calls[entry.call_id] = CallState(ToolCall(name, "", entry.call_id), entry.parent_call_id)
    match entry:
        case e.ToolStarted():
            call.started, call.question = entry, None
        case e.Question():
            call.question = entry
        case e.ToolFinished() if call.result is None:
            call.result, call.question = entry, None
            turn.refused_calls += call.started is None and entry.output.startswith("[refused]")
            turn.files_changed.update(dict.fromkeys(entry.files_changed))
        case e.ToolAmended() if call.result:
            advice = f"{call.result.advice}\n{entry.advice}".strip()
            call.result = replace(call.result, advice=advice, is_error=call.result.is_error or entry.is_error)
    if call.result and call.index is not None:
        history.replace(call.index, call.result)
