"""What may send the model back to work once it has stopped.

This module has its settings: `[keep_working]` and `[done_check]`.
"""

from typing import Annotated

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS, Settings


class KeepWorking(Settings, frozen=True):
    """A message that sends the model back to work when it stops, up to `limit` times a turn."""

    message: Annotated[str, HARMLESS]
    """What the model is told."""
    limit: Annotated[int, HARMLESS] = 1
    """How many times in a turn."""

    def __post_init__(self) -> None:
        if not (isinstance(self.message, str) and self.message.strip()):
            raise UsageError("`message` is empty. Write what the model is to be told when it stops.")
        self.require_positive("limit", zero=True, whole=True)


class DoneCheck(Settings, frozen=True):
    """A command that must exit with 0 before a turn completes. If it fails, the model gets its output."""

    command: str
    """A shell command. It runs in the workspace and its sandbox."""
    limit: Annotated[int, HARMLESS] = 3
    """How many times a failure is sent back."""
    timeout: Annotated[float, HARMLESS] = 600
    """Seconds, after which it counts as failed."""

    def __post_init__(self) -> None:
        if not (isinstance(self.command, str) and self.command.strip()):
            raise UsageError("`command` is empty. Write a shell command that exits with 0 once the work is done.")
        self.require_positive("limit", zero=True, whole=True)
        self.require_positive("timeout")
