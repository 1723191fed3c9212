"""What a log says about its session. `transitions.apply` builds it, one entry at a time."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct, field

from turnwheel.core import events as e
from turnwheel.core.history import History
from turnwheel.core.meter import Meter
from turnwheel.core.parts import Citation, ToolCall
from turnwheel.core.status import tagged
from turnwheel.core.tool import Output
from turnwheel.core.topics import Topic

Activity = Literal["idle", "running", "waiting", "suspended"]

OUTCOME_UNKNOWN = Output(
    "The process stopped while this call was running. It was not run again, and it may have taken effect in whole or "
    "in part. Check before you repeat it.",
    status="unknown",
)
PAUSES: dict[e.Outcome, Activity] = {"waiting": "waiting", "suspended": "suspended"}
_NO_FAILURES: tuple[frozenset[str], int] = (frozenset(), 0)
RESUMABLE = {*PAUSES, "failed", "budget_exhausted"}


class CallState(Struct):
    call: ToolCall
    parent_id: str | None = None
    index: int | None = None
    """Its result's place in the history. A nested call has none."""
    started: e.ToolStarted | None = None
    question: e.Question | None = None
    """Set while it waits for an answer."""
    answer: e.Answer | None = None
    """To the latest question that it asked while it ran."""
    result: e.ToolFinished | None = None

    def closed_with(self, answer: Output) -> e.ToolFinished:
        """A result in the runtime's own words."""
        text, status = tagged(answer.status, answer.text), answer.status
        return e.ToolFinished(self.call.id, self.call.name, True, text, status=status, parent_call_id=self.parent_id)


class Step(Struct):
    """The latest reply and its calls, nested ones included."""

    reply: e.Message
    calls: dict[str, CallState] = {}
    open: dict[str, CallState] = {}
    """Those with no result yet. A script can make thousands."""
    answers: dict[str, e.Answer] = {}
    concluded: bool = False
    ends_turn: bool = False
    earlier_failures: tuple[frozenset[str], int] = _NO_FAILURES

    def failures(self) -> tuple[frozenset[str], int]:
        """How this step's calls all failed, and how many steps in a row have failed just so."""
        ways = set()
        for call in self.calls.values():
            if call.parent_id is None:
                if call.result is None or not call.result.is_error:
                    return _NO_FAILURES
                ways.add(f"{call.result.name}: {call.result.output}")
        earlier_ways, count = self.earlier_failures
        return (frozenset(ways), count + 1 if ways == earlier_ways else 1) if ways else _NO_FAILURES


class Child(Struct):
    started: e.ChildStarted
    finished: e.ChildFinished | None = None
    questions: dict[str, e.Question] = {}
    """Those that it passed up, and that wait for an answer."""
    answers: dict[str, e.Answer] = {}


class TurnState(Struct):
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
    """The latest reply that had text. What the model says in passing does not replace an answer that it stopped on."""
    inputs: list[e.Message] = []
    """The prompt and the steers."""
    children: dict[str, Child] = {}
    unanswered: list[e.Message] = []
    """User messages since the latest reply."""
    told: Counter[str] = field(default_factory=Counter)
    """How many user messages each source has added."""
    meter: Meter = field(default_factory=Meter)
    side_calls: int = 0
    refused_calls: int = 0
    files_changed: dict[str, None] = {}
    citations: dict[Citation, None] = {}
    agent: str | None = None
    fallback: str | None = None
    untrusted: bool = False
    """Some of its input came from an event."""
    withdrawn: e.Withdrawn | None = None
    unchecked: list[str] = []
    """The calls whose results have yet to pass `after_call`."""

    @property
    def resumable(self) -> bool:
        return self.result is None or self.result.outcome in RESUMABLE

    @property
    def has_new_input(self) -> bool:
        return bool(self.unanswered) and any(message.input_id for message in self.unanswered)

    @property
    def open_calls(self) -> list[CallState]:
        return list(self.step.open.values()) if self.step else []

    @property
    def questions(self) -> list[e.Question]:
        own = [state.question for state in self.open_calls if state.question]
        return [*own, *(question for child in self.children.values() for question in child.questions.values())]

    @property
    def holding_up(self) -> list[e.Question]:
        """The questions without whose answers the turn can get no further."""
        first = next(iter(self.step.open), None) if self.step else None
        return [each for each in self.questions if not each.ahead or each.call_id == first]

    @property
    def unfinished_children(self) -> list[str]:
        return [child_id for child_id, child in self.children.items() if child.finished is None]

    @property
    def goal(self) -> str:
        return self.inputs[0].text if self.inputs else ""


class Lease(Struct):
    granted: e.Leased
    used: int = 0
    revoked: bool = False
    shared_with: set[str] = set()
    """Children's calls, which are among its uses."""

    def covers(self, tool: str) -> bool:
        return any(fnmatchcase(tool, name) for name in self.granted.tools)

    def ended(self, now: float) -> str | None:
        """Why it no longer holds."""
        if self.revoked:
            return "was revoked"
        if self.granted.expires_at is not None and now >= self.granted.expires_at:
            return "has expired"
        return "is used up" if self.granted.uses is not None and self.used >= self.granted.uses else None


class Checkpoint(Struct, frozen=True):
    """A place that a rewind can return to. Histories only grow, so a length is enough to remember one."""

    seq: int
    history: History
    length: int
    unsent: tuple[e.Message, ...]
    previous_turn: "Checkpoint | None"


class State(Struct):
    seq: int = 0
    title: str = ""
    history: History = field(default_factory=History)
    definition: e.Configured | None = None
    prompt_tokens: int = 0
    """An estimate of its instructions and tools."""
    turn: TurnState | None = None
    """The latest turn, whether or not it has ended."""
    turn_starts: dict[str, int] = {}
    """The seq of each turn's latest start."""
    inputs: dict[str, str] = {}
    """The turn that each input went to."""
    unsent: tuple[e.Message, ...] = ()
    """Inputs that no request has carried. A turn that was cut short may have left some that nothing has checked."""
    earlier_meter: Meter | None = None
    """Of the turns before `turn`, rewound ones too."""
    attempts: dict[int, e.ModelStarted] = {}
    """Attempts that have not finished."""
    last_count: e.ModelFinished | None = None
    """The provider's count for the latest step."""
    counted_at: int | None = None
    """The history's estimate when that count was true of it. None once the count says nothing of the next request."""
    prefix_changes: dict[str, str] = {}
    """Why the next request will not extend the last: the cause, by the block that it changed."""
    model: str | None = None
    """The model that was switched to, if any."""
    max_output_tokens: int | None = None
    records: dict[Topic, dict[str, Any]] = {}
    leases: dict[str, Lease] = {}
    has_long_output: bool = False
    has_attachments: bool = False
    seeded: bool = False
    cleared_seq: int = 0
    """The latest entry that folded old steps."""
    grants_seq: int = 0
    """The latest entry that changed a lease."""
    noticed: set[str] = set()
    checkpoints: dict[int, Checkpoint] = {}
    latest_turn: Checkpoint | None = None
    """The start of the latest turn that has not been rewound."""

    @property
    def meter(self) -> Meter:
        """Of the whole session."""
        if self.turn and self.earlier_meter:
            return self.earlier_meter + self.turn.meter
        return self.turn.meter if self.turn else self.earlier_meter or Meter()

    @property
    def activity(self) -> Activity:
        if self.turn is None:
            return "idle"
        return activity_after(self.turn.result) if self.turn.result else "running"


def activity_after(result: e.Result) -> Activity:
    return PAUSES.get(result.outcome, "idle")
