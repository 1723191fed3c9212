"""The model path. Every model call, whoever makes it, goes through `model_path`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.extension import Extension
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import Part, Text, ToolCall
from turnwheel.core.text import new_id, valid_text
from turnwheel.core.topics import LESSONS

CallModel = Callable[[Request], Awaitable[Reply]]

LAST_STEP = (
    "You have reached the step limit, and can call no more tools. "
    "Reply with text only: your answer, or what is done and what remains."
)
LOST_PROMPT = "The user's latest message was lost. Say so, and ask for it again."


async def take_step(turn: TurnContext, call_model: CallModel, *, text_only: bool) -> None:
    """Ask the model for its next reply, and store it."""
    turn.phase = "before_request"
    await turn.follow_model()
    for extension in turn.seams.before_model:
        await extension.before_model(turn)
    progress = turn.progress
    if not (progress.step or progress.unanswered):  # only a damaged log has a turn with no input
        await turn.tell(LOST_PROMPT, source="repair")
    is_last = progress.steps == turn.limits.steps - 1
    if is_last and turn.tools and not any(message.source == "step_limit" for message in progress.unanswered):
        await turn.tell(LAST_STEP, source="step_limit")
    reply = await call_model(turn.request(text_only=text_only or is_last))
    model = reply.model or turn.model
    parts = list(map(_with_our_id, reply.parts))
    if reply.stop == "length" and isinstance(parts[-1], ToolCall) and not parts[-1].in_text:
        parts[-1] = msgspec.structs.replace(parts[-1], cut=True)
    await turn.append(
        e.Message(
            "assistant",
            parts,
            model=model.name,
            made_by=model.fingerprint,
            stop=reply.stop,
            response_id=reply.response_id,
        )
    )
    turn.partial_text.clear()


async def refuse_any_input(turn: TurnContext) -> bool:
    """Show new input to the extensions, and withdraw the first that one of them refuses."""
    if (refused := turn.progress.withdrawn) and not (turn.progress.step or turn.progress.has_new_input):
        raise EndTurn(Ending.because("failed", "input_refused", refused.reason))
    if not turn.seams.on_input:
        return False
    left_over = [message for message in turn.state.unsent if message.turn_id != turn.id]
    for message in [*left_over, *(message for message in turn.progress.unanswered if message.input_id)]:
        turn.phase = "before_request"
        for extension in turn.seams.on_input:
            if refusal := await extension.on_input(turn, message):
                await turn.append(e.Withdrawn(message.input_id, refusal.reason))
                return True
    return False


def model_path(turn: TurnContext) -> CallModel:
    """Through every extension that wraps model calls, to one attempt."""
    proceed: CallModel = partial(_attempt, turn)
    for extension in reversed(turn.seams.around_model):
        proceed = _Around(extension, turn, proceed).call
    return proceed


class _Around(msgspec.Struct):
    """As a closure would do, but with fewer objects for the garbage collector to walk."""

    extension: Extension
    turn: TurnContext
    inner: CallModel

    def call(self, request: Request) -> Awaitable[Reply]:
        return self.extension.around_model(self.turn, request, self.inner)


async def _attempt(turn: TurnContext, request: Request) -> Reply:
    tally, fingerprint = request.tally, request.model.fingerprint
    channel = _Channel(turn, request)
    tally.lessons = known = turn.records(LESSONS).get(fingerprint)
    if channel.live:
        turn.phase = "stream"
        turn.partial_text.clear()
    try:
        reply = await request.model.complete(request, channel)
        tally.usage = reply.usage
        if not request.model.is_harness:
            _require_content(reply)
    except Exception:
        channel.retract()
        raise
    except asyncio.CancelledError:
        if turn.stopping is None or turn.stopping.pauses:  # the request will be made again
            channel.retract()
        raise
    channel.flush()
    if tally.lessons is not known:
        await turn.record(LESSONS, fingerprint, tally.lessons)
    for message, code in tally.notices.items():
        await turn.notice_once(message, code)
    return msgspec.structs.replace(reply, model=request.model)


def _require_content(reply: Reply) -> None:
    for part in reply.parts:
        if isinstance(part, ToolCall) or (isinstance(part, Text) and part.text.strip()):
            return
    if reply.stop == "pause":
        return
    if reply.stop == "length":
        raise ModelError("output_cap", "The model reached its output cap before it said anything. Raise the cap.")
    raise ModelError("empty_reply", "The model's reply had no content. Try again, or rephrase.", retryable=True)


def _with_our_id(part: Part) -> Part:
    # Nine letters and digits make an id that every provider accepts.
    return msgspec.structs.replace(part, id=new_id(9)) if isinstance(part, ToolCall) else part


class _Channel:
    """Publishes an attempt's deltas, holding back any end of the text that may be the start of a key."""

    def __init__(self, turn: TurnContext, request: Request) -> None:
        self.session_id = turn.session_id
        self.secrets = turn.secrets
        self.live = request.purpose == "step"
        self._turn = turn
        self._tally = request.tally
        self._watch = request.watch() if request.watch else None
        self._kind: Callable[..., e.Delta] | None = None
        self._tool: str | None = None
        self._held = ""

    def text(self, delta: str) -> None:
        if self.live:
            self._turn.partial_text.append(delta)
        self._add(e.TextDelta, delta)

    def thinking(self, delta: str) -> None:
        self._add(e.ThinkingDelta, delta)

    def arguments(self, tool: str, delta: str) -> None:
        if not delta:
            return
        if tool != self._tool:
            self._tool, self._of_call = tool, partial(e.ToolCallDelta, self.secrets.scrub(valid_text(tool)))
        self._add(self._of_call, delta)

    async def blob(self, blob: str) -> bytes | None:
        return await self._turn.store.get_blob(self.session_id, blob)

    def _add(self, kind: Callable[..., e.Delta], delta: str) -> None:
        self._tally.streamed_chars += len(delta)
        if not self.live:
            return
        if kind is not self._kind:
            self.flush()
            self._kind = kind
        text, self._held = self.secrets.split_safe(self._held + delta)
        if text and "\ud800" <= text[-1] <= "\udbff":  # half of a surrogate pair
            text, self._held = text[:-1], text[-1] + self._held
        self._publish(text)

    def flush(self) -> None:
        if held := self._held:
            self._held = ""
            self._publish(held)

    def _publish(self, text: str) -> None:
        if text and self._kind:
            self._turn.publish(delta := self._kind(valid_text(text), session_id=self.session_id, turn_id=self._turn.id))
            if self._watch:
                self._watch(delta)

    def retract(self) -> None:
        if self._kind:
            self._turn.retract()
