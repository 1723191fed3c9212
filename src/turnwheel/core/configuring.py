"""Putting a turn's instructions and tool list together, and noting who supplied what."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import BuiltIn, Extension
from turnwheel.core.parts import Look
from turnwheel.core.text import FENCE_INSTRUCTIONS, stable_id, valid_text
from turnwheel.core.threads import call_with
from turnwheel.core.tool import look_of

if TYPE_CHECKING:
    from turnwheel.core.context import TurnContext

_NO_LOOK = Look()


class _DefaultPrompt(BuiltIn):
    def instructions(self, turn: "TurnContext") -> str:
        return turn.profile.prompt if turn.workspace else ""

    def given(self, turn: "TurnContext") -> Sequence[str]:
        return ["brief"] * turn.profile.brief


class _AgentsOwn(Extension):
    def instructions(self, turn: "TurnContext") -> str:
        return turn.own_instructions


class _Fence(BuiltIn):
    def instructions(self, turn: "TurnContext") -> str:
        stored, fences_tools = turn.state.definition, turn.fences_input and turn.profile.fence and turn.tools
        was_explained = stored is not None and FENCE_INSTRUCTIONS in stored.instructions
        has_fenced_input = any(message.fence for message in turn.progress.unanswered)
        return FENCE_INSTRUCTIONS if fences_tools or was_explained or has_fenced_input else ""

    def given(self, turn: "TurnContext") -> Sequence[str]:
        return [] if turn.fences_input else ["off"]


_FIRST, _LAST = (_DefaultPrompt(), _AgentsOwn()), _Fence()


async def own_instructions(turn: "TurnContext") -> str:
    texts = [each if isinstance(each, str) else await call_with(each, turn) for each in turn.agent.instructions]
    if wrong := [each for each in texts if not isinstance(each, str | None)]:
        raise UsageError(f"A function in `instructions` returns text or None, not {type(wrong[0]).__name__}.")
    return "\n\n".join(filter(None, texts))


class Share(Struct):
    extension: Extension
    text: str


def shares_of(turn: "TurnContext") -> list[Share]:
    return [Share(each, each.instructions(turn)) for each in (*_FIRST, *turn.seams.supplying, _LAST)]


def new_definition(turn: "TurnContext", cause: str, kept: e.Configured | None) -> e.Configured | None:
    """None if the one in the log still holds. The instructions and tool list of `kept` stay as they are."""
    stored, model = turn.state.definition, turn.models.default.name
    if kept:
        entry, shares = replace(kept, model=model, cause=cause, agent=turn.agent.name), []
    else:
        shares = shares_of(turn)
        instructions = "\n\n".join([share.text for share in shares if share.text.strip()])
        specs = [turn.tools[name].spec for name in sorted(turn.tools) if turn.tools[name].listed] * turn.sends_tools
        looks = {name: look for name, tool in turn.tools.items() if (look := look_of(tool)) != _NO_LOOK}
        entry = turn.secrets.clean(
            e.Configured(
                model, instructions, specs, cause, looks=looks, profile=turn.profile.name, agent=turn.agent.name
            )
        )
    if stored and _defined_by(stored) == _defined_by(entry):
        return None
    now = {spec.name for spec in entry.tools}
    before = {spec.name for spec in stored.tools} if stored else now
    supplied = entry.supplied or list(_supplied(turn, shares))
    return replace(entry, added=sorted(now - before), removed=sorted(before - now), supplied=supplied)


def _defined_by(entry: e.Configured) -> tuple[object, ...]:
    return entry.model, entry.instructions, entry.tools, entry.looks, entry.profile, entry.agent


def _supplied(turn: "TurnContext", shares: Sequence[Share]) -> Iterator[e.Supplied]:
    start, needing_setup = 0, turn.seams.needing_setup
    for share in shares:
        extension, raw = share.extension, share.text
        size = len(turn.secrets.scrub(valid_text(raw))) if raw.strip() else 0
        if isinstance(extension, BuiltIn):
            names = [tool.name for tool in turn.tools_of(extension) if tool.name in turn.built_in_tools]
            if (given := extension.given(turn)) or size or names:
                yield e.Supplied(extension.name, start, start + size, names, stable_id(*given) if given else "")
        elif extension in needing_setup and ((names := [tool.name for tool in turn.tools_of(extension)]) or size):
            yield e.Supplied(extension.name, start, start + size, names)
        start += size + 2 * bool(size)
