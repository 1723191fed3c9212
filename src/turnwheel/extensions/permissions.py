"""What may run without asking."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from turnwheel.core.context import TurnContext
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Ask, Call, Deny, Extension, Verdict
from turnwheel.core.settings import Settings
from turnwheel.core.tool import READING_EFFECTS, Effect

Mode = Literal["read-only", "ask", "workspace-write", "full"]
MODES: tuple[Mode, ...] = get_args(Mode)
"""Strictest first."""


class Permissions(Settings, frozen=True):
    mode: Mode = "workspace-write"
    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    network: Sequence[str] = ()
    unattended: Literal["deny", "wait"] | None = None
    """What becomes of an approval with nobody to ask. Unset, the command line refuses and Python waits."""
    fence: bool = True

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UsageError(f"`mode` is one of {', '.join(MODES)}, not {self.mode!r}.")
        for key in ("allow", "ask", "deny", "network"):
            if isinstance(getattr(self, key), str):
                raise UsageError(f"`{key}` is a list. Write [{getattr(self, key)!r}].")
        if patterned := [rule for rule in (*self.allow, *self.ask, *self.deny) if "(" in rule]:
            raise UsageError(
                f"The rule {patterned[0]!r} has a pattern, but a rule names whole tools, such as `edit_*`."
            )


class Policy(Extension):
    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions

    async def check_call(self, turn: TurnContext, call: Call) -> Verdict | None:
        permissions, effects = self._permissions, call.effects
        only_reads = effects is not None and effects <= READING_EFFECTS

        def matching(rules: Sequence[str]) -> str | None:
            return next((rule for rule in rules if fnmatchcase(call.name, rule)), None)

        if rule := matching(permissions.deny):
            return Deny(f"The rule `{rule}` denies {call.name}")
        if permissions.mode == "read-only" and not only_reads:
            return Deny(f"The mode is read-only, and {call.name} may write")
        if rule := matching(permissions.ask):
            return Ask(f"Allow {call.name}? The rule `{rule}` asks first.")
        if permissions.mode == "full" or effects is None or only_reads or matching(permissions.allow):
            return None
        if permissions.mode == "workspace-write" and effects <= READING_EFFECTS | {Effect.WRITE_LOCAL}:
            return None
        return Ask(f"Allow {call.name}? The mode {permissions.mode} asks first.")
