"""Everything a subscriber can see: entries, which are stored, and deltas, which are not.

These definitions are the stored format. A field that equals its default is left out, so a default never changes.
"""

import contextlib
import functools
import re
from decimal import Decimal
from typing import Any, ClassVar, Generic, Literal, Self, cast

import msgspec
from msgspec import Struct

from turnwheel.core.errors import TurnError, UsageError
from turnwheel.core.generics import Out
from turnwheel.core.parts import (
    Attachment,
    AttachmentKind,
    Citation,
    Content,
    Document,
    Image,
    Look,
    Part,
    ToolCall,
    ToolSpec,
    Usage,
    said_in,
    text_of,
)
from turnwheel.core.status import Status
from turnwheel.core.text import fenced, one_line
from turnwheel.core.topics import Topic

FORMAT_VERSION = 2
DAMAGED = "damaged_entry"
"""The code of the notice that stands in for an entry that cannot be read."""

Outcome = Literal[
    "completed",
    "failed",
    "no_answer",
    "max_steps",
    "budget_exhausted",
    "deadline",
    "stalled",
    "waiting",
    "cancelled",
    "suspended",
]
Strippable = Literal["reasoning", "provider_blocks", AttachmentKind]
QuestionKind = Literal["approval", "question", "result", "form"]
SeedOutcome = Literal["accepted", "trimmed", "summarized", "rejected"]
Phase = Literal["before_request", "stream", "retry_wait", "approval", "between_calls", "tool", "finishing", "parked"]


@functools.cache
def _type_name(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class BaseEvent(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=_type_name, gc=False):  # data has no cycles
    session_id: str = ""
    turn_id: str = ""
    parent_call_id: str | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Each subclass declares `type` as a literal, so that `event.type == "..."` narrows for a type checker.
        cls.type = _type_name(cls.__name__)  # type: ignore[attr-defined]


class BaseDelta(BaseEvent, frozen=True):
    seq: ClassVar[None] = None


class BaseEntry(BaseEvent, frozen=True, kw_only=True):
    seq: int = 0
    at: float = 0.0
    """Seconds since the epoch."""


class TextDelta(BaseDelta, frozen=True):
    """A piece of the reply, as it streams."""

    type: ClassVar[Literal["text_delta"]]
    text: str


class ThinkingDelta(BaseDelta, frozen=True):
    """A piece of the model's thinking, as it streams."""

    type: ClassVar[Literal["thinking_delta"]]
    text: str


class ToolCallDelta(BaseDelta, frozen=True):
    """A piece of a call's arguments, as the model writes them."""

    type: ClassVar[Literal["tool_call_delta"]]
    name: str
    text: str


class OutputDelta(BaseDelta, frozen=True):
    """The structured answer so far, as plain data that nothing has checked."""

    type: ClassVar[Literal["output_delta"]]
    partial: Any


class TextRetracted(BaseDelta, frozen=True):
    """The deltas since the last `message` belong to a failed attempt, and are void."""

    type: ClassVar[Literal["text_retracted"]]


class ToolOutputDelta(BaseDelta, frozen=True):
    """A piece of a running call's output."""

    type: ClassVar[Literal["tool_output_delta"]]
    call_id: str
    text: str


class ChildEvent(BaseDelta, frozen=True):
    """An entry of a child session, as it is stored there."""

    type: ClassVar[Literal["child_event"]]
    child_id: str
    member: str
    event: "Entry"


class TurnStarted(BaseEntry, frozen=True):
    """A turn begins, or is resumed."""

    type: ClassVar[Literal["turn_started"]]
    resumed: bool = False


class Supplied(Struct, frozen=True, omit_defaults=True):
    """An extension's share of a definition: a span of the instructions, and the names of its tools."""

    extension: str
    start: int
    end: int
    tools: list[str]
    given: str | None = None
    """Set for a built-in: a digest of what its share takes from the user. The rest is our own wording."""


class Configured(BaseEntry, frozen=True):
    """The agent's definition, stored when it first applies and whenever it changes."""

    type: ClassVar[Literal["configured"]]
    model: str
    instructions: str
    tools: list[ToolSpec]
    cause: str = ""
    added: list[str] = []
    removed: list[str] = []
    """The names of the tools that differ from the definition before."""
    supplied: list[Supplied] = []
    """By the built-ins, and by the extensions that need preparing, so that a replay can do without those."""
    looks: dict[str, Look] | None = None
    """Of the tools that declare one, since a report has only the log. None in format 1."""
    profile: str = ""
    agent: str | None = None
    """Its name. With handoffs, this says which agent has the session."""


class Message(BaseEntry, frozen=True):
    """A prompt, a steer or a reply; or what an extension told the model."""

    type: ClassVar[Literal["message"]]
    role: Literal["user", "assistant"]
    parts: list[Part]
    source: str = ""
    """Who wrote a user message: `user`, `event`, or the name of an extension."""
    input_id: str = ""
    fence: str | None = None
    model: str = ""
    made_by: str = ""
    """A fingerprint of the endpoint and model, which alone may get opaque reasoning back."""
    stop: Literal["end", "length", "pause", "interrupted"] = "end"
    response_id: str = ""
    variables: dict[str, str] = {}
    """Inputs for scripts, which stay out of the prompt: the blob of each one's JSON, by its name."""

    @property
    def text(self) -> str:
        """Its words, without thinking or calls."""
        return text_of(self.parts) if self.role == "user" else said_in(self.parts)

    @property
    def attachments(self) -> list[Attachment]:
        """Its images and documents, in order."""
        return [part for part in self.parts if isinstance(part, Attachment)]

    @property
    def title(self) -> str:
        """The start of its text, on one line."""
        return one_line(self.text, 80)

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls in it, in order."""
        return [part for part in self.parts if isinstance(part, ToolCall)]


class Failure(Struct, frozen=True, omit_defaults=True):
    """What went wrong, with a `code` for programs and a `message` for people."""

    code: str
    message: str
    attempts: int | None = None


class Hashes(Struct, frozen=True, gc=False):
    """Of a request as it left the last extension. `messages` is a rolling hash of `count` messages and results."""

    instructions: str
    tools: str
    messages: str
    count: int


class ModelStarted(BaseEntry, frozen=True):
    """An attempt is about to be sent. Until it finishes, all that it reserved counts as spent."""

    type: ClassVar[Literal["model_started"]]
    model: str
    reserved_tokens: int
    reserved_usd: Decimal | None = None
    purpose: str = "step"
    hashes: Hashes | None = None


class RequestCaptured(BaseEntry, frozen=True):
    """An attempt's exact body is kept in a blob, as its differences from the capture at `base_seq`."""

    type: ClassVar[Literal["request_captured"]]
    started_seq: int
    blob: str
    base_seq: int = 0


class ModelFinished(BaseEntry, frozen=True):
    """What a request used and cost. It settles the reservation at `started_seq`."""

    type: ClassVar[Literal["model_finished"]]
    started_seq: int
    usage: Usage
    cost_usd: Decimal | None = None
    estimated: bool = False
    error: str | None = None


class Retry(BaseEntry, frozen=True):
    """A request has failed, and is made again after `delay` seconds."""

    type: ClassVar[Literal["retry"]]
    attempt: int
    delay: float
    error: Failure


class ModelSwitched(BaseEntry, frozen=True):
    """The session goes on with another model, or another output cap."""

    type: ClassVar[Literal["model_switched"]]
    by: Literal["user", "model", "fallback"]
    model: str | None = None
    max_output_tokens: int | None = None
    """0 goes back to the model's own setting."""


class HistoryStripped(BaseEntry, frozen=True):
    """A provider rejected these parts of the history so far, so they are never sent again."""

    type: ClassVar[Literal["history_stripped"]]
    parts: Strippable
    cause: str


class CacheBreak(BaseEntry, frozen=True):
    """The provider read less from its cache than it could have, and why."""

    type: ClassVar[Literal["cache_break"]]
    cause: str
    previous_tokens: int
    tokens: int
    block: str | None = None
    cost_usd: Decimal | None = None
    """What the request cost beyond its price with the cache intact."""


class ToolStarted(BaseEntry, frozen=True):
    """The intent to run a call, on its final arguments."""

    type: ClassVar[Literal["tool_started"]]
    call_id: str
    name: str
    arguments: dict[str, Any]
    replay_safe: bool = False


class ToolFinished(BaseEntry, frozen=True):
    """The result of a call, whether or not its tool ran."""

    type: ClassVar[Literal["tool_finished"]]
    call_id: str
    name: str
    is_error: bool
    output: str
    fence: str | None = None
    advice: str = ""
    """Trusted words that follow the output, outside its fence."""
    images: list[Image] = []
    blob: str = ""
    """The whole output, if `output` is only its head and tail."""
    bounded_by_tool: bool = False
    files_changed: list[str] = []
    details: dict[str, Any] = {}
    """For front ends, such as a diff. The model does not see it."""
    is_json: bool = False
    """The tool returned data, not text."""
    documents: list[Document] = []
    status: Status = "ok"
    """Anything else goes with `is_error`."""
    shown_key: str = ""
    """As in `Output`."""

    @property
    def shown(self) -> str:
        """As much of the output as the model gets."""
        if self.shown_key:
            with contextlib.suppress(ValueError, LookupError, TypeError):  # it may have been cut
                return str(msgspec.json.decode(self.output)[self.shown_key])
        return self.output

    @property
    def attachments(self) -> list[Attachment]:
        """Its images, then its documents."""
        return [*self.images, *self.documents]

    @property
    def content(self) -> str:
        """The text that the model gets."""
        text = fenced(shown, self.fence) if (shown := self.shown).strip() else self._nothing
        return f"{text}\n{self.advice}" if self.advice else text

    @property
    def _nothing(self) -> str:
        return fenced("(no output)", None if self.shown_key else self.fence)


class ToolAmended(BaseEntry, frozen=True):
    """Words for the model, added to a result that is already stored."""

    type: ClassVar[Literal["tool_amended"]]
    call_id: str
    advice: str
    is_error: bool = False

    def applied_to(self, result: ToolFinished) -> ToolFinished:
        amended = msgspec.structs.replace(result, advice=f"{result.advice}\n{self.advice}".strip())
        fails = self.is_error and not result.is_error
        return msgspec.structs.replace(amended, is_error=True, status="error") if fails else amended


class Concluded(BaseEntry, frozen=True):
    """A script or a tool gave the turn its answer. Unless `final`, what follows is as if the model had stopped."""

    type: ClassVar[Literal["concluded"]]
    text: str
    final: bool = False


class Compacted(BaseEntry, frozen=True):
    """The history is now the summary or replacement, then the pinned entries, then everything from `kept_from` on."""

    type: ClassVar[Literal["compacted"]]
    tokens_before: int
    tokens_after: int
    summary: str
    summarizer: str
    trigger: str
    kept_from: int | None = None
    pinned: list[int] = []
    replacement: list[Message | ToolFinished] = []


class Digest(Struct, frozen=True):
    """What stands for some steps in a row."""

    replies: list[int]
    """By their seqs. Each goes with its results."""
    text: str
    fence: str | None = None


class Cleared(BaseEntry, frozen=True):
    """Old steps have been folded into digests."""

    type: ClassVar[Literal["cleared"]]
    tokens_before: int
    tokens_after: int
    steps: int
    digests: list[Digest]


class Seeded(BaseEntry, frozen=True):
    """What became of the messages that were proposed to open the session."""

    type: ClassVar[Literal["seeded"]]
    outcome: SeedOutcome
    proposed: int
    messages: list[Message | ToolFinished] = []


class Question(BaseEntry, frozen=True):
    """An approval, a question, a form or a wait for a result, bound to one call and its exact arguments."""

    type: ClassVar[Literal["question"]]
    id: str
    """What `session.answer` takes."""
    kind: QuestionKind
    prompt: str
    """What to show the person."""
    call_id: str
    tool: str
    arguments: dict[str, Any]
    expires_at: float | None = None
    child_id: str | None = None
    """Set if a child passed it up. The call is then in that child's log, or further down."""
    widens: bool = False
    """The call would reach past the workspace, the sandbox, the allowed hosts or a deny rule."""
    diff: str = ""
    """All that the call would change, as a unified diff, if its tool can tell and that is not too long."""
    ahead: bool = False
    """It was asked before its call was reached, so that all of a reply's approvals can be answered at once."""
    rule: str = ""
    """A rule that would allow this call and those like it, for an answer to save."""
    schema: dict[str, Any] = {}
    """Of a form. The answer's `text` is a JSON object that fits it."""


class Answer(BaseEntry, frozen=True, kw_only=True):
    """The reply to a question: `allow` for an approval, and `text` for any other, or as the reason for a no."""

    type: ClassVar[Literal["answer"]]
    question_id: str = ""
    allow: bool | None = None
    always: bool = False
    """Allow this exact call from now on, too."""
    text: str = ""
    arguments: dict[str, Any] | None = None
    """To run the call with, in place of the model's. They are validated and judged again."""
    rule: str = ""
    """With `always`: a wider rule to save in place of the exact call, which it must allow."""


class ChildStarted(BaseEntry, frozen=True):
    """The call `parent_call_id` handed work to a child, which is a session of its own unless it is remote."""

    type: ClassVar[Literal["child_started"]]
    child_id: str
    member: str
    task: str
    background: bool = False
    """The call did not wait, so the answer comes in a message once the model stops."""
    read_only: bool = False


class ChildFinished(BaseEntry, frozen=True):
    """A child's turn has ended."""

    type: ClassVar[Literal["child_finished"]]
    child_id: str
    outcome: Outcome
    text: str = ""
    error: Failure | None = None
    files_changed: list[str] = []


class Leased(BaseEntry, frozen=True):
    """A grant of tools to the session. Each `tool_started` that it covers is one use."""

    type: ClassVar[Literal["leased"]]
    id: str
    tools: list[str]
    uses: int | None = None
    expires_at: float | None = None


class LeaseShared(BaseEntry, frozen=True):
    """A child's call took one use."""

    type: ClassVar[Literal["lease_shared"]]
    lease_id: str
    call_id: str


class Revoked(BaseEntry, frozen=True):
    """A lease has been ended early."""

    type: ClassVar[Literal["revoked"]]
    lease_id: str


class Withdrawn(BaseEntry, frozen=True):
    """An input was refused before any model saw it, and is no longer in the history."""

    type: ClassVar[Literal["withdrawn"]]
    input_id: str
    reason: str


class Notice(BaseEntry, frozen=True):
    """Something that the user should know. The model does not see it."""

    type: ClassVar[Literal["notice"]]
    message: str
    code: str = ""


class Record(BaseEntry, frozen=True):
    """An extension's own durable state: the latest value for each key of a topic. A value of None removes the key."""

    type: ClassVar[Literal["record"]]
    topic: str
    key: str
    value: Any = None
    rewinds: bool = False
    """Whether a rewind takes it back with the conversation, as it does a plan but not a count of uses."""
    owner: str = ""
    """Of the topic. It is always set in the log."""

    @classmethod
    def under(cls, topic: Topic | str, key: str, value: Any = None, *, rewinds: bool = False) -> Self:
        name, owner = Topic(topic) if isinstance(topic, str) else topic
        return cls(name, key, value, rewinds, owner)

    @property
    def filed_under(self) -> Topic:
        return Topic(self.topic, self.owner)


class Forked(BaseEntry, frozen=True):
    """The entries before this one are a copy of the parent's."""

    type: ClassVar[Literal["forked"]]
    parent: str
    branch: str


class Rewound(BaseEntry, frozen=True):
    """The conversation is again as it was just before the entry `before_seq`: a turn's start, or another rewind."""

    type: ClassVar[Literal["rewound"]]
    before_seq: int
    began_seq: int
    """Where this rewind's own entries begin."""


class RunningCommand(Struct, frozen=True):
    session_id: int
    cmd: str


class Undelivered(Struct, frozen=True, omit_defaults=True):
    """An input that a cancel handed back."""

    id: str
    text: str
    images: list[Image] = []
    turn_id: str = ""
    """Of the turn that it was queued to start. A steer has none."""
    parts: list[Content] = []
    """All of it, in order."""

    @classmethod
    def of(cls, input_id: str, parts: list[Content], turn_id: str) -> Self:
        return cls(input_id, text_of(parts), [part for part in parts if isinstance(part, Image)], turn_id, parts)


class Result(BaseEntry, Generic[Out], frozen=True, omit_defaults=False, dict=True, gc=True):
    """How a turn ended or paused, with totals for the whole turn."""

    type: ClassVar[Literal["result"]]
    outcome: Outcome
    text: str = ""
    """The answer, or what there was of it."""
    truncated: bool = False
    """The output cap cut the answer off."""
    steps: int = 0
    usage: Usage = Usage()
    cost_usd: Decimal | None = None
    """None if the model's price is not known."""
    output: Out | None = None
    """The answer, as the type that `output=` asked for."""
    refused_calls: int = 0
    files_changed: list[str] = []
    """By the file tools."""
    done_check: bool | None = None
    """Whether the check passed after the model's last step, or None if it gave no verdict."""
    error: Failure | None = None
    questions: list[Question] = []
    """What a `waiting` turn needs answers to."""
    phase: Phase | None = None
    """What the turn was doing when it was stopped from outside."""
    cause: str | None = None
    """Why it was cancelled or suspended."""
    undelivered: list[Undelivered] = []
    """The inputs that a cancelled turn had not taken."""
    running_commands: list[RunningCommand] = []
    citations: list[Citation] = []
    """The sources that the model gave in the turn."""
    agent: str | None = None
    """The name of the one that answered."""
    workspace_changes: list[str] = []
    """Every file that the turn changed, made or removed, by any tool."""

    @property
    def history(self) -> list[dict[str, Any]]:
        """The conversation as plain Chat Completions messages, for `json.dumps` and for `run(history=)`."""
        if "conversation" not in vars(self):
            raise UsageError(
                "Only a result that `run`, `stream`, their sync forms or `await turn` gave has the history."
            )
        from turnwheel.core.plain_history import as_messages

        return as_messages(*vars(self)["conversation"])

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__()[:2], vars(self)

    def unwrap(self) -> Out:
        """The output, or the text if the agent has no `output`. Raises TurnError unless the turn completed with it."""
        self.raise_for_outcome()
        if vars(self).get("lacks_output"):
            raise TurnError("The turn ended with something that does not fit `output`.", self.outcome, None)
        return cast(Out, self.output if self.output is not None or vars(self).get("is_typed") else self.text)

    def raise_for_outcome(self) -> None:
        """Raise TurnError for any outcome but `completed`."""
        if self.outcome != "completed":
            reason, code = (f": {self.error.message}", self.error.code) if self.error else (".", None)
            raise TurnError(f"The turn ended as {self.outcome}{reason}", self.outcome, code)


Delta = TextDelta | ThinkingDelta | ToolCallDelta | OutputDelta | TextRetracted | ToolOutputDelta | ChildEvent
"""Any event that is not stored. Its `seq` is None."""
Entry = (
    TurnStarted
    | Configured
    | Message
    | ModelStarted
    | RequestCaptured
    | ModelFinished
    | Retry
    | ModelSwitched
    | HistoryStripped
    | CacheBreak
    | ToolStarted
    | ToolFinished
    | ToolAmended
    | Concluded
    | Compacted
    | Cleared
    | Seeded
    | Question
    | Answer
    | ChildStarted
    | ChildFinished
    | Leased
    | LeaseShared
    | Revoked
    | Withdrawn
    | Notice
    | Record
    | Forked
    | Rewound
    | Result
)
"""Any event that is stored. It has a rising `seq`, and its time `at`, in seconds since the epoch."""
Event = Entry | Delta
"""Anything that a subscriber sees. Tell them apart by `type`, or by class. Each has `session_id`, `turn_id` and, if it
comes from inside a call, `parent_call_id`."""

to_json = msgspec.json.Encoder(decimal_format="number").encode
