"""Handing a session to another agent, which goes on in it with its own instructions, tools and model."""

from collections.abc import Iterable, Mapping, Sequence

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.decide import AskModel, Choice
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import ToolError
from turnwheel.core.events import ToolFinished
from turnwheel.core.extension import BuiltIn, Call, Extension, Seams
from turnwheel.core.tool import Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.tools.function import FunctionTool

_TOPIC = Topic("handoff", owner=TURNWHEEL)
_NOT_SHARED = ("all", "supplying", "needing_setup", "propose_history")
"""Of the lists in `Seams`: two that are not seams, and the one that only opens a session."""


class Handoffs(BuiltIn):
    """A transfer is only recorded. It takes effect between steps, so a crash on either side of it changes nothing."""

    runs_in_replay = True
    for_children = False

    def __init__(self, own_name: str, everyone: Sequence[str], targets: Mapping[str, str]) -> None:
        """The first of `everyone` starts a session. `targets` has the description of each that this one may go to."""
        self._own_name, self._everyone, self._targets = own_name, everyone, targets
        self._tools = [self._transfer_to(name, description) for name, description in targets.items()]

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return self._tools

    def given(self, turn: TurnContext) -> Sequence[str]:
        return [f"{name}: {description}" for name, description in self._targets.items()]

    def _transfer_to(self, name: str, description: str) -> Tool:
        async def transfer(context: ToolContext) -> str:
            turn = context.turn
            if (chosen := self._chosen(turn)) not in (self._own_name, name):
                raise ToolError(f"The conversation has already been handed to {chosen}.")
            if turn.progress.unfinished_children:
                raise ToolError("Your children are still at work. Wait for their answers first.")
            await turn.record(_TOPIC, "agent", name, rewinds=True)
            return _taken_over(name, self._own_name)

        about = f"Hand the conversation to {name}, who sees all of it and goes on in your place. {description}".strip()
        return FunctionTool(
            transfer,
            name=f"transfer_to_{name.replace(' ', '_')}",
            description=about,
            verb=f"Hand over to {name}",
            effects=[],
            replay_safe=True,
            trusted=True,
        )

    def _chosen(self, turn: TurnContext) -> str:
        recorded = turn.records(_TOPIC).get("agent")
        return str(recorded) if recorded in self._everyone else self._everyone[0]

    async def _take_up_history(self, turn: TurnContext) -> None:
        """A session that was opened with `history` goes on with whoever had it last."""
        transfers = {_taken_over(to, by): to for to in self._everyone for by in self._everyone}
        given = (each.output for each in turn.state.history.items if isinstance(each, ToolFinished) and each.seq < 0)
        if holders := [transfers[output] for output in given if output in transfers]:
            await turn.record(_TOPIC, "agent", holders[-1], rewinds=True)

    async def choose(self, turn: TurnContext, choice: Choice) -> Choice:
        if turn.state.seeded and not (turn.progress.steps or turn.records(_TOPIC)):
            await self._take_up_history(turn)
        if isinstance(choice, AskModel) and (chosen := self._chosen(turn)) != self._own_name:
            raise EndTurn(Ending("suspended", cause="handoff", successor=chosen))
        return choice


def _taken_over(name: str, earlier: str) -> str:
    return f"{name} has taken over from {earlier}. You are now {name}: go on with the user's request."


class Guard(Extension):
    """An extension of the first agent, as it acts on the others: with its seams, but no tools and no instructions."""

    def __init__(self, extension: Extension, *, runs_in_replay: bool) -> None:
        self._name, self.runs_in_replay, self.for_children = extension.name, runs_in_replay, extension.for_children
        self._extension = extension
        for seam, having in vars(Seams([extension])).items():
            if having and seam not in _NOT_SHARED:
                setattr(self, seam, getattr(extension, seam))

    @property
    def name(self) -> str:
        return self._name

    def may_amend(self, call: Call) -> bool:
        return self._extension.may_amend(call)
