"""The first half of the tool path: from what the model wrote to the stored intent to run it."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError, describe, log_bug
from turnwheel.core.events import Answer, ToolStarted
from turnwheel.core.extension import Allow, Ask, Call, Deny, Extension, Skip, Verdict
from turnwheel.core.parts import ToolCall, parse_arguments
from turnwheel.core.questions import ask, put_question
from turnwheel.core.text import shorten
from turnwheel.core.tool import Output, Tool

_STRICTEST_FIRST = (Deny, Skip, Ask, Allow)


class NotRunError(Exception):
    """The runtime answers the call in the tool's place."""

    def __init__(self, output: Output, *, fenced: bool = False) -> None:
        self.output = output
        self.fenced = fenced


def _invalid(problem: str) -> NotRunError:
    return NotRunError(Output(f"{shorten(problem, 2000).rstrip('.')}. Nothing ran.", status="invalid"))


def _refused(reason: str) -> NotRunError:
    advice = "Nothing ran, and trying the same call again will not help."
    return NotRunError(Output(f"{shorten(reason, 4000).rstrip('.')}. {advice}", status="refused"))


async def admit(turn: TurnContext, written: ToolCall, parent: Call | None, *, may_park: bool) -> Call:
    """Parse, validate, rewrite, validate again, judge, ask if need be, look for a cancel, and store the intent.

    Raises NotRunError for a no.
    """
    call, approval = _read(turn, written, parent), _Approval()
    try:
        if turn.seams.rewrite_call:
            call = await _rewritten(turn, call)
        while again := await _pass(turn, call, approval, may_park=may_park):
            call = again
        for extension in turn.seams.on_approval if approval.answer else ():
            await extension.on_approval(turn, call, cast(Answer, approval.answer))
    except NotRunError as error:
        if approval.answer and approval.answer.arguments is not None:
            error.output = replace(error.output, advice=amendment(approval.answer.arguments))
        raise
    except StoreError:
        raise
    except Exception as error:  # a guard that breaks must not let the call through
        log_bug(f"A check of {call.name}", error, turn.secrets.scrub)
        raise _refused(f"A check of this call failed ({describe(error)})") from error
    return call


async def ask_ahead(turn: TurnContext) -> None:
    """The turn is about to park, so store the approvals that the reply's later calls will need. Nothing runs."""
    for state in turn.progress.open_calls:
        if state.parent_id is None and not (state.question or state.started):
            try:
                call = await _rewritten(turn, _read(turn, state.call, None))
                verdict = None if turn.approval_of(call) else await strictest(turn.seams.check_call, turn, call)
            except StoreError:
                raise
            except Exception:  # noqa: BLE001 - the call will meet the same fault when it is reached
                continue
            if isinstance(verdict, Ask):
                await put_question(
                    turn, call, "approval", verdict.prompt, widens=verdict.widens, rule=verdict.rule, ahead=True
                )


def amendment(arguments: dict[str, Any]) -> str:
    return (
        f"Whoever approved this call changed its arguments to {shorten(msgspec.json.encode(arguments).decode(), 4000)}"
    )


def _read(turn: TurnContext, written: ToolCall, parent: Call | None) -> Call:
    tool = turn.tools.get(written.name)
    if tool is None:
        known = f"The tools are: {', '.join(sorted(turn.tools))}" if turn.tools else "There are no tools"
        raise _invalid(f"There is no tool named {shorten(written.name, 80)!r}. {known}")
    return validated(turn, written.id, tool, _parsed(written), parent.id if parent else None)


async def _rewritten(turn: TurnContext, call: Call) -> Call:
    for extension in turn.seams.rewrite_call:
        before = msgspec.json.encode(call.arguments)  # since it may change them in place
        arguments = await extension.rewrite_call(turn, call)
        if arguments is not None and msgspec.json.encode(arguments, enc_hook=repr) != before:
            call = validated(turn, call.id, call.tool, arguments, call.parent_id)
    return call


class _Approval:
    """A person's yes to a call, which carries over to the arguments that they chose for it."""

    answer: Answer | None = None
    widens = False


async def _pass(turn: TurnContext, call: Call, approval: _Approval, *, may_park: bool) -> Call | None:
    """Store the intent to run the call; or return the call to judge next, if it or the grants have changed."""
    judged_at, verdict = turn.state.grants_seq, await strictest(turn.seams.check_call, turn, call)
    answer = turn.approval_of(call)  # which holds even if the rules no longer ask
    if (verdict is not None or answer) and (
        chosen := await _heed(turn, call, verdict, answer, approval, may_park=may_park)
    ):
        return chosen
    await turn.admission.acquire()  # parallel calls must not both take the last use of a lease
    try:
        await turn.take_mail()
        if turn.state.grants_seq != judged_at:
            return call
        turn.phase, tool = "tool", call.tool
        turn.running_calls.add(call.id)
        await turn.append(
            ToolStarted(call.id, tool.name, call.arguments, tool.replay_safe, parent_call_id=call.parent_id)
        )
    finally:
        turn.admission.release()
    return None


async def _heed(
    turn: TurnContext,
    call: Call,
    verdict: Verdict | None,
    answer: Answer | None,
    approval: _Approval,
    *,
    may_park: bool,
) -> Call | None:
    """Raises NotRunError for a no. Returns another call if whoever approved this one has changed it."""
    if isinstance(verdict, Deny):
        raise _refused(verdict.reason)
    if isinstance(verdict, Skip):
        raise NotRunError(verdict.output, fenced=not call.tool.trusted)
    widens = isinstance(verdict, Ask) and verdict.widens
    if isinstance(verdict, Ask) and not answer and not (call.amended and widens <= approval.widens):
        answer = await _asked(turn, call, verdict, may_park=may_park)
    if answer and not answer.allow:
        raise _refused(f"It was not approved: {answer.text}" if answer.text else "The user said no")
    if answer and not (approval.answer and answer.seq <= approval.answer.seq):
        approval.answer, approval.widens = answer, widens
        if answer.arguments not in (None, call.arguments):
            chosen = validated(turn, call.id, call.tool, answer.arguments or {}, call.parent_id)
            return replace(await _rewritten(turn, chosen), amended=True)
    return None


def _parsed(written: ToolCall) -> dict[str, Any]:
    if written.cut:
        raise _invalid("The reply reached its output limit in the middle of this call. Send less in one call")
    try:
        return parse_arguments(written.arguments)
    except ValueError as error:
        raise _invalid(f"The arguments are not one JSON object ({error}). Send the call again, whole") from error


def validated(turn: TurnContext, call_id: str, tool: Tool, arguments: dict[str, Any], parent_id: str | None) -> Call:
    try:
        loaded = tool.validate(arguments)
        return Call(call_id, tool, arguments, tool.access(turn, arguments), parent_id, loaded)
    except Exception as error:  # a user's own validator may raise anything
        if not isinstance(error, ValueError):
            log_bug(f"The validation of {tool.name}", error, turn.secrets.scrub)
        raise _invalid(f"The arguments do not fit {tool.name}: {error}") from error


async def strictest(judges: Sequence[Extension], turn: TurnContext, call: Call) -> Verdict | None:
    verdicts = []
    for extension in judges:
        if (verdict := await extension.check_call(turn, call)) is not None:
            verdicts.append(verdict)  # noqa: PERF401 - a comprehension would be one more coroutine
    if not verdicts:
        return None
    if Allow() in verdicts:
        verdicts = [verdict for verdict in verdicts if not (isinstance(verdict, Ask) and verdict.by_default)]
    return min(verdicts, key=lambda each: (_STRICTEST_FIRST.index(type(each)), not getattr(each, "widens", False)))


async def _asked(turn: TurnContext, call: Call, question: Ask, *, may_park: bool) -> Answer:
    if answer := await ask(turn, call, "approval", question.prompt, widens=question.widens, rule=question.rule):
        return answer
    if may_park:
        raise EndTurn(Ending("waiting"))
    raise _refused("It needs approval, and the tool that made it cannot wait for one: it is not replay-safe")
