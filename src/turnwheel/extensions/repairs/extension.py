"""Mending the calls in a reply before it is stored, so that the gate, the history and people all see the same ones."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from turnwheel.core.context import TurnContext
from turnwheel.core.extension import Extension
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import Part, ToolCall
from turnwheel.core.text import shorten
from turnwheel.extensions.repairs.calls import repaired


class Repairs(Extension):
    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        reply = await proceed(request)
        if not request.tools or request.purpose != "step" or request.model.is_harness:
            return reply
        parts = reply.parts
        if reply.stop == "end" and not request.text_only and ToolCall not in map(type, parts):
            parts = await _with_calls_from_text(turn, request, reply)
        for index, part in enumerate(parts):
            may_be_cut = reply.stop == "length" and index == len(parts) - 1
            if isinstance(part, ToolCall) and not (may_be_cut or part.cut):
                call, changes = repaired(part, turn.tools)
                if changes:
                    parts = [*parts[:index], call, *parts[index + 1 :]]
                    await _note(turn, call, "; ".join(changes))
        return reply if parts is reply.parts else replace(reply, parts=parts)


async def _note(turn: TurnContext, call: ToolCall, change: str) -> None:
    await turn.notice(shorten(f"A call to {call.name} was repaired: {change}.", 1000), "repaired")


async def _with_calls_from_text(turn: TurnContext, request: Request, reply: Reply) -> list[Part]:
    if not (text := reply.text.rstrip()).endswith((">", "}", "]", ")", "```")):
        return reply.parts
    from turnwheel.extensions.repairs.text_calls import call_at_end, with_calls

    if (written := call_at_end(text, turn.tools)) is None:
        return reply.parts
    if parts := with_calls(reply.parts, written, request.history):
        for call in (part for part in parts if isinstance(part, ToolCall)):
            await _note(turn, call, "it was written as text")
        return parts
    was_told = any(message.source == "bad_call" for message in turn.progress.unanswered)
    if written.may_be_meant and (was_told or request.output_schema):
        return reply.parts
    turn.retract()
    raise ModelError("bad_call", f"The reply ended in a call that was written as text: {shorten(written.text, 300)!r}.")
