"""An agent as the loop sees it, with every default already chosen."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from turnwheel.core.ending import Ending
from turnwheel.core.errors import UsageError
from turnwheel.core.events import Answer, Compacted, ModelSwitched, Question, Result
from turnwheel.core.extension import Extension, Seams
from turnwheel.core.meter import Purse
from turnwheel.core.model import Models, Profile
from turnwheel.core.secrets import Secrets
from turnwheel.core.settings import Limits
from turnwheel.core.store import Store
from turnwheel.core.tool import Tool, Workspace

if TYPE_CHECKING:
    from turnwheel.core.context import TurnContext

Response = Answer | bool | str | None
OnQuestion = Callable[[Question], Response | Awaitable[Response]]
"""Answers a question on the spot, or returns None to park the turn."""
Instruct = Callable[["TurnContext"], str | Awaitable[str | None] | None]
"""Gives instructions as a turn starts."""


class Definition(Struct, frozen=True):
    models: Models
    instructions: Sequence[str | Instruct]
    tools: Sequence[Tool]
    seams: Seams
    limits: Limits
    store: Store
    secrets: Secrets
    workspace: Workspace | None
    on_question: OnQuestion | None
    fence: bool
    load_output: Callable[[Result], Any] | None
    """Turns a result's stored output into the type that the user asked for. Raises NoOutputError if it has none."""
    as_tool: Callable[[Any], Tool]
    compact: "Callable[[TurnContext, str], Awaitable[Compacted | None]]"
    takes_variables: bool = False
    attended: bool = True
    """Someone may answer its questions, now or later."""
    reads_unasked: bool = True
    """False if a rule guards every read, so that no preview may quote a file."""
    name: str | None = None
    relatives: "Mapping[str, Definition]" = {}
    """The other agents that it may hand a session to, by name."""
    around_work: Callable[[Callable[[], Awaitable[Ending]]], Awaitable[Ending]] | None = None
    """For a copy: holds what its original does not, while it has a turn."""
    purse: Purse | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return replace(self, **changes)

    async def open(self, resources: AsyncExitStack, *, beside: "Definition | None" = None) -> None:
        """Take what it and its relatives need, less what an agent that is open already has."""
        held = {id(each) for each in beside._holdings()} if beside else set()
        for each in {id(each): each for each in self._holdings() if id(each) not in held}.values():
            if isinstance(each, Extension):
                await resources.enter_async_context(each)
            else:
                resources.push_async_callback(each.aclose, *beside.models.all() if beside else ())

    def _holdings(self) -> list[Models | Extension]:
        family = (self, *self.relatives.values())
        return [*(each.models for each in family), *(extension for each in family for extension in each.seams.all)]

    def limits_under(self, profile: Profile) -> Limits:
        chars = self.limits.output_chars_or(profile.tool_output_chars)
        return self.limits if chars is self.limits.tool_output_chars else replace(self.limits, tool_output_chars=chars)

    def check_switch(self, switch: ModelSwitched) -> None:
        self.models.check_switch(switch, self.limits)

    def check_variables(self, variables: object) -> None:
        if variables and not self.takes_variables:
            raise UsageError('Variables are for scripts. Turn code mode on: set code.mode to "tool" or "blocks".')
