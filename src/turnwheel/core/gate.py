"""The first half of the tool path: from what the model wrote to a call that may run."""

from typing import Any

from msgspec.structs import replace

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError, describe
from turnwheel.core.extension import Ask, Call, Deny, Skip, Verdict
from turnwheel.core.parts import ToolCall, parse_arguments
from turnwheel.core.questions import ask
from turnwheel.core.text import shorten
from turnwheel.core.tool import Output, Tool

_STRICTEST_FIRST = (Deny, Skip, Ask)


class NotRunError(Exception):
    """The runtime answers the call in the tool's place."""

    def __init__(self, output: Output, *, fenced: bool = False) -> None:
        self.output = output
        self.fenced = fenced


def _invalid(problem: str) -> NotRunError:
    return NotRunError(Output(f"[invalid call] {shorten(problem, 2000).rstrip('.')}. Nothing ran.", is_error=True))


def _refused(reason: str) -> NotRunError:
    advice = "Nothing ran, and trying the same call again will not help."
    return NotRunError(Output(f"[refused] {shorten(reason, 4000).rstrip('.')}. {advice}", is_error=True))


async def admit(turn: TurnContext, written: ToolCall, parent: Call | None, *, may_park: bool) -> Call:
    """Parse, validate, rewrite, validate again, judge, and ask if need be. Raises NotRunError for a no."""
    tool = turn.tools.get(written.name)
    if tool is None:
        known = f"The tools are: {', '.join(sorted(turn.tools))}" if turn.tools else "There are no tools"
        raise _invalid(f"There is no tool named {shorten(written.name, 80)!r}. {known}")
    call = Call(written.id, tool, _validated(tool, _parsed(written)), parent.id if parent else None)
    try:
        for extension in turn.agent.seams.rewrite_call:
            if (arguments := await extension.rewrite_call(turn, call)) is not None:
                call = replace(call, arguments=_validated(tool, arguments))
        verdict = await _judge(turn, call)
        if isinstance(verdict, Ask):
            verdict = await _approve(turn, call, verdict.prompt, may_park=may_park)
    except (NotRunError, StoreError):
        raise
    except Exception as error:  # a guard that breaks must not let the call through
        raise _refused(f"A check of this call failed ({describe(error)})") from error
    match verdict:
        case Deny(reason):
            raise _refused(reason)
        case Skip(output):
            raise NotRunError(output, fenced=not tool.trusted)
    return call


def _parsed(written: ToolCall) -> dict[str, Any]:
    if written.cut:
        raise _invalid("The reply reached its output limit in the middle of this call. Send less in one call")
    try:
        return parse_arguments(written.arguments)
    except ValueError as error:
        raise _invalid(f"The arguments are not one JSON object ({error}). Send the call again, whole") from error


def _validated(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        tool.validate(arguments)
    except Exception as error:  # a user's own validator may raise anything
        raise _invalid(f"The arguments do not fit {tool.name}: {error}") from error
    return arguments


async def _judge(turn: TurnContext, call: Call) -> Verdict | None:
    given = [await extension.check_call(turn, call) for extension in turn.agent.seams.check_call]
    verdicts = [verdict for verdict in given if verdict is not None]
    if call.tool.requires_approval:
        verdicts.append(Ask(f"Allow {call.name}?"))
    return min(verdicts, key=lambda verdict: _STRICTEST_FIRST.index(type(verdict))) if verdicts else None


async def _approve(turn: TurnContext, call: Call, prompt: str, *, may_park: bool) -> Deny | None:
    answer = await ask(turn, call, "approval", prompt)
    if answer is None:
        if may_park:
            raise EndTurn(Ending("waiting"))
        return Deny("It needs approval, and the tool that made it cannot wait for one because it is not replay-safe")
    return None if answer.allow else Deny(f"It was not approved: {answer.text}" if answer.text else "The user said no")
