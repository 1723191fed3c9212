"""The second half of the tool path: flush the intent, run the tool, bound its output, store the result."""

import asyncio
import itertools
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic

import msgspec

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext, is_cut_off
from turnwheel.core.ending import Ending, EndTurn, interrupted_while_running
from turnwheel.core.errors import StoreError, ToolError, describe, log_bug
from turnwheel.core.extension import Amend, Call
from turnwheel.core.gate import NotRunError, admit, amendment, ask_ahead
from turnwheel.core.generics import Deps
from turnwheel.core.outputs import stored_result, whole_output
from turnwheel.core.parts import ToolCall
from turnwheel.core.questions import ask
from turnwheel.core.state import OUTCOME_UNKNOWN, CallState
from turnwheel.core.status import tagged
from turnwheel.core.text import fenced, stable_id, valid_text
from turnwheel.core.tool import Output, Workspace
from turnwheel.core.topics import UNCHECKED

MAX_PARALLEL_CALLS = 32
MAX_NESTING = 8
NESTED_OUTPUT_CHARS = 4 * 2**20
_PARENT_ENDED = Output("The call that made this one ended first. Nothing ran.", status="interrupted")


async def run_next_calls(turn: TurnContext, calls: list[ToolCall]) -> None:
    """Run the first open call; if it only reads, or only waits for its result, then with those like it that follow."""

    turn.phase = "between_calls"
    try:
        if len(calls) > 1 and len(together := _alike(turn, calls)) > 1:
            await all_of(partial(run_call, turn), together)
        else:
            await run_call(turn, calls[0])
    except EndTurn as end:
        if end.ending.outcome == "waiting":
            await ask_ahead(turn)
        raise


def _alike(turn: TurnContext, calls: list[ToolCall]) -> list[ToolCall]:
    def manner(call: ToolCall) -> str | None:
        if not (tool := turn.tools.get(call.name)):
            return None
        return "waits" if tool.answered_outside else "reads" if tool.read_only else None

    first = manner(calls[0])
    return list(itertools.takewhile(lambda call: first and manner(call) == first, calls[:MAX_PARALLEL_CALLS]))


async def all_of(
    run: Callable[[ToolCall], Awaitable[e.ToolFinished]], calls: Iterable[ToolCall]
) -> list[e.ToolFinished]:
    """Run calls at once. Every one gets to finish, even if another parks the turn."""

    async def settled(call: ToolCall) -> e.ToolFinished | SystemExit:
        try:
            return await run(call)  # made here, since a task may be cancelled before it starts
        except SystemExit as error:  # which would otherwise end the event loop, and every session on it
            return error

    outcomes = await asyncio.gather(*map(settled, calls), return_exceptions=True)
    if error := next((each for each in outcomes if isinstance(each, BaseException)), None):
        raise error
    return [each for each in outcomes if isinstance(each, e.ToolFinished)]


async def run_call(turn: TurnContext, written: ToolCall, parent: "ToolContext | None" = None) -> e.ToolFinished:
    """Take a call to its stored result, from wherever the log says that it had got to."""
    assert turn.progress.step
    finish = partial(_finish, turn, written, parent.call_id if parent else None)
    if known := turn.progress.step.calls.get(written.id):
        if known.result:
            return known.result
        tool = turn.tools.get(written.name)
        is_safe = known.started and known.started.replay_safe and tool and tool.replay_safe
        if known.started and not (is_safe or (tool and tool.can_resume(turn, written.id))):
            return await finish(OUTCOME_UNKNOWN, untrusted=False)
    try:
        call = await admit(turn, written, parent.admitted if parent else None, may_park=not parent or parent.may_park)
    except NotRunError as answer:
        return await finish(answer.output, untrusted=answer.fenced)

    if not call.tool.replay_safe:
        await turn.store.flush()
    output = await _run(turn, call, ToolContext(turn, call, parent))
    if call.amended:
        output = msgspec.structs.replace(output, advice=f"{amendment(call.arguments)}\n{output.advice}")
    if turn.stopping and turn.cancel_signal.is_set():
        if not (turn.stopping.pauses and call.tool.replay_safe):
            await finish(_returned_late(turn, turn.stopping, call, output), untrusted=False)
        raise EndTurn(turn.stopping)
    if not turn.seams.after_call:
        return await finish(output, untrusted=not call.tool.trusted)
    is_checked = any(each.may_amend(call) for each in turn.seams.after_call)
    pending = [e.Record.under(UNCHECKED, call.id, True)] if is_checked else []
    result = await _amend(turn, call, await finish(output, *pending, untrusted=not call.tool.trusted))
    if is_checked:
        await turn.append(e.Record.under(UNCHECKED, call.id))
    return result


async def _run(turn: TurnContext, call: Call, context: "ToolContext") -> Output:
    proceed: Callable[[], Awaitable[Output]] = partial(call.tool.run, call.arguments, context)
    for extension in reversed(turn.seams.around_call):
        proceed = partial(extension.around_call, turn, call, proceed)
    try:
        return await proceed()
    except BaseException as error:
        while isinstance(error, BaseExceptionGroup) and (ours := error.subgroup((EndTurn, StoreError))):
            error = ours.exceptions[0]  # the tool made nested calls in a task group
        task = asyncio.current_task()
        cancelled = isinstance(error, asyncio.CancelledError) and (is_cut_off(turn) or not task or task.cancelling())
        if cancelled or isinstance(error, EndTurn | StoreError | KeyboardInterrupt | GeneratorExit):
            raise error
        log_bug(f"The tool {call.name}", error, turn.secrets.scrub)
        return Output(describe(error), is_error=True)
    finally:
        context.flush()


def _returned_late(turn: TurnContext, ending: Ending, call: Call, output: Output) -> Output:
    """A tool that returns after the cancel signal may have stopped halfway, so its output is not a plain result."""
    returned = fenced(tagged(output.status, output.text), turn.fence_for(call.name))
    text = interrupted_while_running(ending) + (f" It returned:\n{returned}" if output.text else "")
    return msgspec.structs.replace(output, text=text, status="interrupted")


async def _finish(
    turn: TurnContext, call: ToolCall, parent_id: str | None, output: Output, *with_it: e.Entry, untrusted: bool
) -> e.ToolFinished:
    fence = turn.fence_for(call.name) if untrusted else None
    result = await stored_result(turn, call, parent_id, output, fence)
    step = turn.progress.step
    abandoned = _close_nested(call, turn.progress.open_calls) if step and len(step.open) > 1 else ()
    stored = (await turn.append(*abandoned, *with_it, result))[-1]
    turn.running_calls.discard(call.id)
    assert isinstance(stored, e.ToolFinished)
    return stored


def _close_nested(parent: ToolCall, open_calls: list[CallState]) -> list[e.ToolFinished]:
    nested = (each for each in reversed(open_calls) if each.call.id.startswith(f"{parent.id}."))
    return [each.closed_with(OUTCOME_UNKNOWN if each.started else _PARENT_ENDED) for each in nested]


async def _amend(turn: TurnContext, call: Call, result: e.ToolFinished) -> e.ToolFinished:
    assert turn.progress.step
    for extension in turn.seams.after_call:
        try:
            amend = await extension.after_call(turn, call, result)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - the model must know that the result went unchecked
            log_bug(f"{extension.name}.after_call", error, turn.secrets.scrub)
            amend = Amend(f"A check of this result failed ({describe(error)}).", is_error=True)
        if amend:
            await turn.append(e.ToolAmended(call.id, amend.advice, amend.is_error, parent_call_id=call.parent_id))
            result = turn.progress.step.calls[call.id].result or result
    return result


class NestedCalls:
    """Names the calls that one call makes. Each time that it runs, the same call gets the same id."""

    def __init__(self, parent_id: str) -> None:
        self._parent_id = parent_id
        self._made: Counter[str] = Counter()

    def next(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        if self._parent_id.count(".") >= MAX_NESTING:
            raise ToolError(f"Calls may be nested {MAX_NESTING} deep at most.")
        text = msgspec.json.encode(arguments, order="sorted").decode()
        content = stable_id(name, text, length=24)
        self._made[content] += 1
        return ToolCall(name, text, f"{self._parent_id}.{stable_id(content, str(self._made[content]), length=9)}")


class ToolContext(Generic[Deps]):
    """What a tool gets by declaring a parameter of this type. The model does not see that parameter."""

    def __init__(self, turn: TurnContext, call: Call, parent: "ToolContext | None" = None) -> None:
        self.turn = turn
        """The turn that the call is in."""
        self.admitted = call
        """The call, with the arguments that were judged."""
        self.call_id = call.id
        """The `call_id` of the call's events."""
        self.session_id = turn.session_id
        """The session that the call is in."""
        self.deps: Deps = turn.deps
        """The caller's own dependencies, as given to `agent.session` or `agent.run`."""
        self.cancel_signal: threading.Event = turn.cancel_signal
        """Set when the tool should stop. An async tool gets CancelledError too."""
        self.caller_may_park: bool = parent is None or parent.may_park
        """A tool with `can_resume` may park the turn if this holds, though it is not replay-safe."""
        self.may_park: bool = call.tool.replay_safe and self.caller_may_park
        """A parked call starts again from the top when the turn resumes, so that must be safe."""
        self._loop = asyncio.get_running_loop()
        self._nested: NestedCalls | None = None
        self._held = ""

    @property
    def cancelled(self) -> bool:
        """Whether the tool should stop."""
        return self.cancel_signal.is_set()

    @property
    def is_nested(self) -> bool:
        """Its output goes to a script or another tool, not to the model."""
        return self.admitted.parent_id is not None

    @property
    def output_chars(self) -> int:
        """How much a tool that bounds its own output should return."""
        return NESTED_OUTPUT_CHARS if self.is_nested else self.turn.output_chars

    @property
    def started_seq(self) -> int:
        """A small number that no other call of the session has."""
        step = self.turn.progress.step  # a later one, if another process has taken the session over
        known = step and step.calls.get(self.call_id)
        return known.started.seq if known and known.started else 0

    @property
    def idempotency_key(self) -> str:
        """The same each time that this call runs, and for no other call."""
        return stable_id(self.session_id, self.turn.id, self.call_id, length=32)

    @property
    def workspace(self) -> Workspace:
        """The agent's folder. Raises ToolError if it has none."""
        if self.turn.workspace is None:
            raise ToolError("This agent has no workspace. Give it one with Agent(workspace=...).")
        return self.turn.workspace

    def emit(self, text: str) -> None:
        """Show output to subscribers while the tool runs. It is not stored. Any thread may call this."""
        text, self._held = self.turn.secrets.split_safe(self._held + text)
        self._publish(text)

    def flush(self) -> None:
        if held := self._held:
            self._held = ""
            self._publish(held)

    def _publish(self, text: str) -> None:
        if not text or self.turn.closed:
            return
        where: dict[str, Any] = {"session_id": self.session_id, "turn_id": self.turn.id}
        delta = e.ToolOutputDelta(self.call_id, valid_text(text), parent_call_id=self.admitted.parent_id, **where)
        if asyncio._get_running_loop() is self._loop:
            self.turn.publish(delta)
        else:
            self._loop.call_soon_threadsafe(self.turn.publish, delta)

    async def call(self, name: str, /, **arguments: Any) -> str:
        """Call another tool, through the gate and into the log. Returns its whole output, or raises ToolError.

        If this tool runs again, a nested call that had finished returns its stored output instead of running.
        """
        self._nested = self._nested or NestedCalls(self.call_id)
        result = await run_call(self.turn, self._nested.next(name, arguments), self)
        if result.is_error:
            raise ToolError(result.output)
        return await whole_output(self.turn, result)

    async def ask(self, prompt: str, *, seconds: float | None = None) -> str:
        """Ask the user. With nobody at hand the turn parks, and this tool runs again once there is an answer."""
        return await self._answered("question", prompt, seconds)

    async def result_from_outside(self) -> str:
        """Wait, as `ask` does, for someone else to perform this call and give its output."""
        return await self._answered("result", f"Give the result of {self.admitted.name}.", None)

    async def _answered(self, kind: e.QuestionKind, prompt: str, seconds: float | None) -> str:
        answer = await ask(self.turn, self.admitted, kind, prompt, seconds)
        self.turn.phase = "tool"
        if answer is None:
            if self.may_park:
                raise EndTurn(Ending("waiting"))
            raise ToolError("Nobody is at hand to answer, and this tool cannot wait because it is not replay-safe.")
        if answer.allow is False:
            declined = "The user declined to answer." if kind == "question" else "The call was not carried out."
            raise ToolError(f"{declined} {answer.text}".strip())
        return answer.text

    async def ask_model(self, prompt: str, *, instructions: str = "", model: str | None = None) -> str:
        """A one-off model call, within the turn's budget and outside its history."""
        purpose = f"tool:{self.admitted.name}"
        return await self.turn.ask_model(prompt, instructions=instructions, model=model, purpose=purpose)
