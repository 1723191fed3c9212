"""Permissions as an extension: the verdict of the settings, less the questions that were answered with "always"."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.events import Answer
from turnwheel.core.extension import Ask, BuiltIn, Call, Extension, Verdict
from turnwheel.core.store import Store
from turnwheel.core.tool import Access
from turnwheel.extensions.permissions import EFFECT, READING_MODES, Permissions, Rule

if TYPE_CHECKING:
    from turnwheel.extensions.permissions.judge import Judge
    from turnwheel.workspace.folder import Folder

_UNDECLARED = Access(None)
_WIDER = "rule"
"""What the store has for a saved rule. For an exact call it has True."""


def approvals_scope(workspace: str | None, owner: str | None) -> str:
    return msgspec.json.encode(["approvals", workspace, owner]).decode()


async def saved_approvals(store: Store, workspace: str | None, owner: str | None = None) -> list[str]:
    return list(await store.values(approvals_scope(workspace, owner)))


class RuleNames(Extension):
    """Warns of a rule that names no tool, and so never applies."""

    def __init__(self, rules: Iterable[str]) -> None:
        self._names = [rule.tool for rule in map(Rule.parse, rules) if rule.tool != EFFECT]

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        await turn.warn_of_unknown(self._names, "A rule")
        return await proceed()


class Policy(BuiltIn):
    def __init__(self, permissions: Permissions, folder: "Folder | None") -> None:
        self._permissions, self._folder = permissions, folder
        self._reasons = [permissions.mode, *permissions.deny, *permissions.ask, *permissions.read_only]
        self._lets_functions_run = not (permissions.deny or permissions.ask or permissions.mode in READING_MODES)
        self._loaded = self._load_judge() if folder or permissions != Permissions() else None  # which checks the rules

    def _load_judge(self) -> "Judge":
        from turnwheel.extensions.permissions.judge import Judge

        return Judge(self._permissions, self._folder)

    @property
    def judge(self) -> "Judge":
        self._loaded = self._loaded or self._load_judge()
        return self._loaded

    def given(self, turn: TurnContext) -> Sequence[str]:
        return self._reasons

    async def check_call(self, turn: TurnContext, call: Call) -> Verdict | None:
        if self._lets_functions_run and call.access == _UNDECLARED and not call.tool.requires_approval:
            return None  # a shortcut for plain functions, which the judge would pass too
        verdict = self.judge.verdict(turn, call)
        if not isinstance(verdict, Ask) or call.access.escalation is not None:
            return verdict
        saved = await turn.store.values(await self._scope(turn))
        wider = [rule for rule, value in saved.items() if value == _WIDER]
        if saved.get(self.judge.narrow_rule(call)) is True or (wider and self.judge.would_allow(wider, turn, call)):
            return None
        return replace(verdict, rule=self.judge.wider_rule(turn, call))

    async def on_approval(self, turn: TurnContext, call: Call, answer: Answer) -> None:
        if answer.always and call.access.escalation is None:
            is_wider = bool(answer.rule) and self.judge.fits(answer.rule, turn, call)
            if answer.rule and not is_wider:
                await turn.notice(
                    f"The rule `{answer.rule}` does not allow that call, so it was not saved.", "bad_rule"
                )
            rule = turn.secrets.scrub(answer.rule if is_wider else self.judge.narrow_rule(call))
            await turn.store.put_value(await self._scope(turn), rule, _WIDER if is_wider else True)

    async def _scope(self, turn: TurnContext) -> str:
        info = await turn.store.info(turn.session_id)
        return approvals_scope(str(self._folder.root) if self._folder else None, info.owner if info else None)
