"""Where each event's hooks run, and what their answers do."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.events import Entry, Message, Record, ToolFinished
from turnwheel.core.extension import Allow, Amend, Ask, Call, Deny, Extension, Verdict
from turnwheel.core.history import Item
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import Text
from turnwheel.core.secrets import Secrets
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.hooks import Hook, claude
from turnwheel.extensions.hooks.running import Said, run_hook
from turnwheel.workspace.commands import Commands

_TOPIC = Topic("hooks", owner=TURNWHEEL)

logger = logging.getLogger("turnwheel")


@dataclass(slots=True)
class _Review:
    """What the PreToolUse hooks made of one call."""

    arguments: dict[str, Any]
    answers: list[Said] = field(default_factory=list)


@dataclass(slots=True)
class _Untold:
    """What the SessionStart and UserPromptSubmit hooks have said since the last request."""

    answers: list[Said] = field(default_factory=list)
    screened: int = 0
    """The seq of the latest input that they passed."""


class Hooks(Extension):
    for_children = False

    def __init__(self, hooks: dict[str, list[Hook]], cwd: Path, *, run_commands: bool) -> None:
        self._hooks = {
            event: [h for h in listed if run_commands or callable(h.command)] for event, listed in hooks.items()
        }
        self._skips_some = self._hooks != hooks
        self._cwd = str(cwd)
        self._commands = Commands()
        self._sessions: dict[str, Secrets] = {}

    async def _run(self, hook: Hook, event: str, session_id: str, secrets: Secrets, fields: dict[str, Any]) -> Said:
        given = {"hook_event_name": event, "session_id": session_id, "cwd": self._cwd, **fields}
        if hook.dialect != "claude":
            return await run_hook(hook, given, self._commands, secrets)
        said = await run_hook(hook, claude.in_its_names(given), self._commands, secrets)
        updated = said.updated_input and claude.in_our_names(given.get("tool_name", ""), said.updated_input)
        return replace(said, updated_input=updated)

    async def _fire(self, turn: TurnContext, event: str, **fields: Any) -> list[Said]:
        """For an event whose hooks cannot do harm by failing: a failure is reported, and changes nothing."""
        answers = [
            await self._run(hook, event, turn.session_id, turn.secrets, fields) for hook in self._hooks.get(event, ())
        ]
        for failure in filter(None, (said.failed for said in answers)):
            await turn.notice(f"{failure}.", "hook_failed")
        return answers

    def _untold(self, turn: TurnContext) -> _Untold:
        untold: _Untold = turn.scratch.setdefault(self, _Untold())
        return untold

    # The session and its inputs

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        if self._skips_some:
            await turn.notice_once("Command hooks do not run in read-only mode.", "hooks_skipped")
        names = (name for listed in self._hooks.values() for hook in listed for name in hook.names)
        await turn.warn_of_unknown(names, "A hook's matcher")
        if turn.session_id not in self._sessions:
            self._sessions[turn.session_id] = turn.secrets
            is_new = len(turn.state.turn_starts) == 1 and not turn.progress.started.resumed
            source = "startup" if is_new else "resume"
            self._untold(turn).answers += await self._fire(turn, "SessionStart", source=source)
        return await proceed()

    async def propose_history(self, turn: TurnContext) -> Sequence[tuple[str, str]]:
        return [message for said in self._untold(turn).answers for message in said.messages]

    async def before_compaction(self, turn: TurnContext, items: Sequence[Item], trigger: str) -> str | Deny | None:
        if "PreCompact" not in self._hooks:
            return None
        answers = await self._fire(turn, "PreCompact", trigger=trigger, items=msgspec.to_builtins(list(items)))
        if reason := next(filter(None, (said.blocked for said in answers)), None):
            return Deny(f"a PreCompact hook blocked it ({reason})")
        return next(filter(None, (said.summary for said in answers)), None)

    async def before_model(self, turn: TurnContext) -> None:
        """An input counts as screened only once its context is stored, so a crash before that runs the hooks again."""
        if (untold := turn.scratch.pop(self, None)) is None:
            return
        entries: list[Entry] = [Record.under(_TOPIC, "screened", untold.screened)] if untold.screened else []
        if text := "\n".join(filter(None, (said.context or said.printed for said in untold.answers))).strip():
            entries.append(Message("user", [Text(text)], source="hook_context"))
        await turn.append(*entries)

    async def __aexit__(self, *exception: object) -> None:
        sessions, self._sessions = self._sessions, {}
        for session_id, secrets in sessions.items():
            for hook in self._hooks.get("SessionEnd", ()):
                if failure := (await self._run(hook, "SessionEnd", session_id, secrets, {})).failed:
                    logger.warning("%r", failure)
        await self._commands.close()

    async def on_input(self, turn: TurnContext, message: Message) -> Deny | None:
        if "UserPromptSubmit" not in self._hooks:
            return None
        untold = self._untold(turn)
        if message.seq <= max(untold.screened, turn.records(_TOPIC).get("screened", 0)):
            return None
        answers = await self._fire(turn, "UserPromptSubmit", prompt=message.text)
        if reason := next(filter(None, (said.blocked for said in answers)), None):
            return Deny(f"A UserPromptSubmit hook blocked it: {reason}")
        untold.answers += answers
        untold.screened = message.seq
        return None

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if "ModelCall" not in self._hooks:
            return await proceed(request)
        try:
            reply = await proceed(request)
        except ModelError as error:
            await self._fire(turn, "ModelCall", model=request.model.name, purpose=request.purpose, error=error.code)
            raise
        model, usage = (reply.model or request.model).name, msgspec.to_builtins(reply.usage)
        await self._fire(turn, "ModelCall", model=model, purpose=request.purpose, usage=usage, error=None)
        return reply

    # Calls

    async def _on_call(self, turn: TurnContext, hook: Hook, event: str, call: Call, **fields: Any) -> Said:
        """A hook that was written for simple calls runs for each of those that this one amounts to."""
        fields = {"tool_name": call.name, "tool_input": call.arguments, "tool_use_id": call.id, **fields}
        parts = call.tool.as_calls(fields["tool_input"]) if call.tool.as_calls else ()
        answers = []
        for part in parts:
            if name := next(filter(hook.applies_to, part), None):
                own = fields | {"tool_name": name, "tool_input": part[name]}
                answers.append(said := await self._run(hook, event, turn.session_id, turn.secrets, own))
                if said.updated_input not in (None, part[name]):
                    return Said(blocked=f"It would change a part of this call, which cannot be done. Use {name}.")
        return _together(answers) if answers else await self._run(hook, event, turn.session_id, turn.secrets, fields)

    def _for(self, event: str, call: Call) -> list[Hook]:
        return [hook for hook in self._hooks.get(event, ()) if any(map(hook.applies_to, call.names))]

    async def rewrite_call(self, turn: TurnContext, call: Call) -> dict[str, Any] | None:
        if not (hooks := self._for("PreToolUse", call)):
            return None
        review, unseen_by = _Review(call.arguments), 0
        turn.scratch[self, call.id] = review
        for index, hook in enumerate(hooks):
            said = await self._on_call(turn, hook, "PreToolUse", call, tool_input=review.arguments)
            review.answers.append(said)
            if said.blocked or said.failed:
                return None
            if said.updated_input not in (None, review.arguments):
                review.arguments, unseen_by = said.updated_input or {}, index
        for index, hook in enumerate(hooks[:unseen_by]):  # a guard must see the arguments that will run
            review.answers[index] = await self._on_call(turn, hook, "PreToolUse", call, tool_input=review.arguments)
        return review.arguments

    async def check_call(self, turn: TurnContext, call: Call) -> Verdict | None:
        review: _Review | None = turn.scratch.get((self, call.id))
        answers = review.answers if review else []
        for said in answers:
            if said.blocked or said.failed:
                return Deny(said.failed or f"A PreToolUse hook blocked it: {said.blocked} {said.context}".strip())
        if asking := next((said for said in answers if said.decision == "ask"), None):
            return Ask(f"Allow {call.name}? A PreToolUse hook asks first. {asking.reason}".strip())
        return Allow() if any(said.decision == "allow" for said in answers) else None

    def may_amend(self, call: Call) -> bool:
        return bool(self._for("PostToolUse", call) or self._for("PostToolUseFailure", call))

    async def after_call(self, turn: TurnContext, call: Call, result: ToolFinished) -> Amend | None:
        review: _Review | None = turn.scratch.pop((self, call.id), None)
        event = "PostToolUseFailure" if result.is_error else "PostToolUse"
        answers = [
            await self._on_call(turn, hook, event, call, tool_response=result.output) for hook in self._for(event, call)
        ]
        faults = [
            said.failed or f"A {event} hook objects: {said.blocked}" for said in answers if said.failed or said.blocked
        ]
        before = review.answers if review else []
        feedback = [said.context for said in (*before, *answers) if said.context] + faults
        return Amend("\n".join(feedback), is_error=bool(faults)) if feedback else None

    async def on_stop(self, turn: TurnContext) -> None:
        reopened, answer = turn.times_told(self), turn.progress.answer
        answers = await self._fire(
            turn, "Stop", stop_hook_active=reopened > 0, last_assistant_message=answer.text if answer else ""
        )
        for hook, said in zip(self._hooks.get("Stop", ()), answers, strict=True):
            if said.blocked and reopened >= hook.limit:
                raise EndTurn(Ending.because("failed", "reopen_limit", f"A Stop hook still objects: {said.blocked}"))
            if said.blocked:
                await turn.tell(said.blocked, source=self.name, fence="Stop" if turn.progress.untrusted else None)
                return


def _together(answers: Sequence[Said]) -> Said:
    """The strictest, with all that they say to the model."""
    strictest = min(
        answers, key=lambda said: (not (said.blocked or said.failed), said.decision != "ask", said.decision == "allow")
    )
    context = "\n".join(dict.fromkeys(said.context for said in answers if said.context))
    return replace(strictest, context=context, updated_input=None)
