"""The user's own commands and functions, run at points in a turn.

This module has its settings: `[[hooks.EVENT]]`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS_IF_EMPTY, Settings
from turnwheel.core.text import closest

if TYPE_CHECKING:
    Command = str | Callable[[dict[str, Any]], Any]
else:
    Command = str  # in a manifest; msgspec has no type for a callable

_FROM_THE_ROOT = r'\$\{?(PWD|CLAUDE_PROJECT_DIR)\}?"?/'


class Hook(Settings, frozen=True):
    """A command or function of yours that runs at one point of a turn, outside the sandbox."""

    command: Command
    """A shell command that reads JSON on standard input. In Python, also a function that takes the same as a dict."""
    matcher: str = ""
    """The tools that it is for, as a regular expression or a glob. Empty for all."""
    timeout: float = 60.0
    """Seconds, after which it counts as failed."""
    limit: int = 1
    """For Stop: how many times it may reopen a turn."""
    dialect: Literal["turnwheel", "claude"] = "turnwheel"
    """Whose names for tools and arguments it reads."""

    def __post_init__(self) -> None:
        self.require_positive("timeout")
        self.require_positive("limit", zero=True, whole=True)
        if not (callable(self.command) or (isinstance(self.command, str) and self.command.strip())):
            raise UsageError("A hook needs a command or a function.")
        try:
            self.applies_to("")
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"The matcher {self.matcher!r} is not a regular expression: {error}.") from error

    def applies_to(self, tool: str) -> bool:
        if not self.matcher or re.fullmatch(r"[\w*|, -]+", self.matcher):
            return any(fnmatchcase(tool, pattern or "*") for pattern in self.names)
        return bool(re.fullmatch(self.matcher, tool))

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in re.split("[|,]", self.matcher)]

    def scripts(self, root: Path) -> list[Path]:
        """The files that its command runs, as far as its text shows. They run outside the sandbox."""
        from turnwheel.workspace.programs import is_script

        line = re.sub(_FROM_THE_ROOT, "", self.command) if isinstance(self.command, str) else ""
        files = [root / os.path.expanduser(word) for word in re.findall(r"[^\s;&|<>()'\"]+", line)]
        return list(filter(is_script, files))


class HookTable(Settings, frozen=True):
    """The hooks of each event, in the order that they run."""

    SessionStart: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """When an open agent first runs the session."""
    UserPromptSubmit: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """Before a model sees a prompt."""
    PreToolUse: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """Before a call runs."""
    PostToolUse: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """After a call has succeeded."""
    PostToolUseFailure: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """After a call has failed."""
    PreCompact: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """Before the older history is summarised."""
    Stop: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """When the model stops."""
    SessionEnd: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """As the agent closes."""
    ModelCall: Annotated[list[Hook], HARMLESS_IF_EMPTY] = []
    """After each call to a model."""


GivenHooks = HookTable | Mapping[str, Sequence[Hook | Command] | Hook | Command]


def hooks_by_event(given: GivenHooks) -> dict[str, list[Hook]]:
    events = HookTable.__struct_fields__
    table: Mapping[str, Any] = msgspec.structs.asdict(given) if isinstance(given, HookTable) else given
    hooks = {}
    for event, listed in table.items():
        if event not in events:
            raise UsageError(f"There is no hook event {event!r}. The nearest is {closest(event, events)}.")
        each = listed if isinstance(listed, list | tuple) else [listed]
        hooks[event] = [hook if isinstance(hook, Hook) else Hook(hook) for hook in each]
    return {event: listed for event, listed in hooks.items() if listed}
