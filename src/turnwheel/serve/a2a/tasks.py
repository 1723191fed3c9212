"""A session's log and inbox, read as tasks. Nothing else is kept, so any process reads them alike."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from turnwheel.core import events as e
from turnwheel.core.inbox import Decision, Input, Mail, key_of
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.topics import TURNWHEEL, Topic

State = Literal["submitted", "working", "input_required", "completed", "canceled", "rejected", "failed"]

ANSWERS = Topic("a2a_answers", owner=TURNWHEEL)
"""Records, by message id, of the question that a message answered. A retry must not answer the next one."""
WITHDRAWN = Topic("a2a_withdrawn", owner=TURNWHEEL)
"""Records, by turn id, of queued inputs that were cancelled."""

_STATES: dict[e.Outcome, State] = {
    "completed": "completed",
    "cancelled": "canceled",
    "waiting": "input_required",
    "suspended": "working",  # the next server to start goes on with it
}


class Said(NamedTuple):
    role: Literal["user", "assistant"]
    text: str


@dataclass
class Task:
    session_id: str
    turn_id: str
    at: float
    """When the state last changed."""
    state: State = "submitted"
    result: e.Result | None = None
    questions: list[e.Question] = field(default_factory=list)
    """Those that the parked turn waits on. They are put one at a time."""
    history: dict[str, Said] = field(default_factory=dict)
    """By message id."""
    tool_results: list[e.ToolFinished] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"{self.session_id}.{self.turn_id}"

    @property
    def has_ended(self) -> bool:
        return self.state not in ("submitted", "working", "input_required")

    def apply(self, entry: e.Entry) -> None:
        match entry:
            case e.TurnStarted():
                self.state, self.at, self.result, self.questions = "working", entry.at, None, []
            case e.Message(role="user") if entry.input_id:
                self.history[key_of(entry.input_id)] = Said("user", entry.text)
            case e.Message(role="assistant") if entry.text.strip():
                self.history[f"{self.id}.{entry.seq}"] = Said("assistant", entry.text)
            case e.Question(ahead=False):
                self._put(entry)
            case e.Answer() if self.state == "input_required":
                self.questions = [each for each in self.questions if each.id != entry.question_id]
                self.state, self.at = self.state if self.questions else "working", entry.at or self.at
            case e.ToolFinished(parent_call_id=None):
                self.tool_results.append(entry)
            case e.Result():
                self._stop(entry)
        if self.questions:
            self._put(self.questions[0])

    def _put(self, question: e.Question) -> None:
        self.history[f"{self.id}.{question.id}"] = Said("assistant", question.prompt)

    def _stop(self, result: e.Result) -> None:
        self.state, self.at, self.result = _STATES.get(result.outcome, "failed"), result.at or self.at, result
        self.questions = result.questions if self.state == "input_required" else []
        if result.error and result.error.code == "input_refused":
            self.state = "rejected"
        elif self.state == "input_required" and not self.questions:  # the answer came just as it parked
            self.state = "working"


class Context:
    def __init__(self, info: SessionInfo) -> None:
        self.info = info
        self.seq = 0
        self.tasks: dict[str, Task] = {}
        """By turn id, oldest first."""
        self.queued: dict[str, Input] = {}
        """By turn id."""
        self.answered: dict[str, str] = {}
        """The id of the question that each message answered."""

    @classmethod
    async def read(cls, store: Store, info: SessionInfo) -> Self:
        context, inbox = cls(info), await store.inbox(info.id)  # first, since mail moves from there to the log
        for entry in await store.read(info.id):
            context.apply(entry)
        for mail in inbox:
            context._foresee(mail)
        return context

    @property
    def current(self) -> Task | None:
        """The one that has begun and not ended."""
        return next((task for task in self.tasks.values() if task.state in ("working", "input_required")), None)

    def task_of(self, message_id: str) -> Task | None:
        return next((task for task in reversed(self.tasks.values()) if message_id in task.history), None)

    def apply(self, entry: e.Entry) -> None:
        self.seq = max(self.seq, entry.seq)
        if isinstance(entry, e.Record):
            self._note(entry)
        elif entry.turn_id:
            self._task(entry.turn_id).apply(entry)
        if isinstance(entry, e.Result):
            for returned in entry.undelivered:
                self._hand_back(returned.turn_id or entry.turn_id, returned.id, returned.text, entry.at)

    def _task(self, turn_id: str) -> Task:
        if turn_id not in self.tasks:
            self.tasks[turn_id] = Task(self.info.id, turn_id, self.info.updated_at)
        return self.tasks[turn_id]

    def _note(self, record: e.Record) -> None:
        match record.value:
            case {"turn": turn_id, "question": question_id, "text": text} if record.filed_under == ANSWERS:
                self.answered[record.key] = question_id
                self._task(turn_id).history[record.key] = Said("user", text)
            case {"input": input_id, "text": text} if record.filed_under == WITHDRAWN:
                self._hand_back(record.key, input_id, text, record.at or self.info.updated_at)

    def _hand_back(self, turn_id: str, input_id: str, text: str, at: float) -> None:
        task = self._task(turn_id)
        task.history[key_of(input_id)] = Said("user", text)
        if not task.has_ended:
            task.state, task.at = "canceled", at

    def _foresee(self, mail: Mail) -> None:
        """What is in the inbox has been acknowledged, so it must show already."""
        current = self.current
        if isinstance(mail, Decision) and isinstance(mail.entry, e.Record):
            self._note(mail.entry)
        elif isinstance(mail, Decision) and current:
            current.apply(mail.entry)
        elif isinstance(mail, Input) and not self.task_of(key_of(mail.id)):
            task = current if current and mail.when == "steer" else self._task(mail.turn_id)
            task.history[key_of(mail.id)] = Said("user", mail.text)
            self.queued[mail.turn_id] = mail
