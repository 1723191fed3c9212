"""Commands that act on a stored session, and need no model."""

import contextlib
import shlex
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from turnwheel.cli.session_lookup import opened_store
from turnwheel.cli.terminal import say, show
from turnwheel.core.control import Control
from turnwheel.core.errors import UsageError
from turnwheel.core.events import Answer, ModelSwitched, Question
from turnwheel.core.inbox import Decision, Input
from turnwheel.core.log import Log
from turnwheel.core.prompts import parts_of
from turnwheel.core.secrets import Secrets
from turnwheel.core.store import SessionInfo, Store
from turnwheel.models.providers import key_variables
from turnwheel.views.figures import counted


@contextlib.asynccontextmanager
async def _control(session_id: str) -> AsyncIterator[Control]:
    async with opened_store() as store:
        control = Control(Log(store, session_id, Secrets(key_variables())))
        await control.log.refresh()
        yield control


async def answer(session_id: str, question_id: str, words: str, reason: str, rule: str) -> None:
    async with _control(session_id) as control:
        question = await control.question(question_id)
        if question.kind != "approval" and (question.kind, words) != ("form", "deny"):
            response = Answer(text=words, rule=rule)
        elif words in ("allow", "always", "deny"):
            response = Answer(allow=words != "deny", always=words == "always", text=reason, rule=rule)
        else:
            raise UsageError(f"An approval is answered with allow, always or deny, not {words!r}.")
        if response.always and rule:
            await _require_fit(rule, question, control.log.store)
        await control.answer(question_id, response)
        if control.log.state.activity != "running":
            say(f"Stored. Go on with: turnwheel resume {shlex.quote(session_id)}")


async def _require_fit(rule: str, question: Question, store: Store) -> None:
    """Only the agent's own tool can say what the call touches. A member's is judged when its turn goes on."""
    from turnwheel.cli.setup import stored_agent
    from turnwheel.cli.shortcuts import rehearse
    from turnwheel.core.gate import validated
    from turnwheel.extensions.permissions import Rule
    from turnwheel.extensions.permissions.policy import Policy

    Rule.parse(rule)
    async with await stored_agent(store, question.session_id) as agent:
        turn = await rehearse(agent.definition)
        if tool := turn.tools.get(question.tool):
            call = validated(turn, question.call_id, tool, question.arguments, None)
            if not any(each.judge.fits(rule, turn, call) for each in turn.seams.all if isinstance(each, Policy)):
                instead = f"Try {question.rule}" if question.rule else "Leave it out to save the exact call"
                raise UsageError(f"The rule {rule} would not let that call run unasked. {instead}.")


async def steer(session_id: str, text: str) -> None:
    parts = parts_of(text)
    async with _control(session_id) as control:
        if control.log.state.activity == "idle":
            raise UsageError(
                f"No turn is running. Start one with: turnwheel run --resume {shlex.quote(session_id)} ..."
            )
        await control.post(Input(parts, "steer"))
        if control.log.state.activity != "running" or await control.interrupted():
            say(f"Stored. The model will get it after: turnwheel resume {shlex.quote(session_id)}")


async def _find_members(control: Control) -> None:
    """A remote member's address and keys are in the settings alone. Without them, the log says that it was not told."""
    from turnwheel.cli.setup import Flags, Setup

    log = control.log
    if log.state.turn and log.state.turn.unfinished_children and (stored := await log.store.settings(log.id)):
        with contextlib.suppress(UsageError):
            control.caller = Setup.for_resume(Flags(), stored).agent(log.store).definition


async def cancel(session_id: str) -> None:
    async with _control(session_id) as control:
        await _find_members(control)
        result = await control.stop("cancelled", "user")
    say(f"The turn ended as {result.outcome}." if result else "No turn was running.")
    for returned in result.undelivered if result else ():
        say(f"Not delivered: {returned.text}")


async def switch(session_id: str, model: str | None, max_output_tokens: int | None) -> None:
    from turnwheel.cli.setup import stored_agent

    async with _control(session_id) as control:
        store, switched = control.log.store, ModelSwitched("user", model, max_output_tokens)
        (await stored_agent(store, session_id)).definition.check_switch(switched)
        await control.post(Decision(switched))


async def forget_harness(session_id: str) -> None:
    from turnwheel.extensions.harness.memory import forget

    async with _control(session_id) as control:
        had_one = await forget(control)
    say(
        "The harness will begin a new session, with a record of this one."
        if had_one
        else "No harness's session is kept."
    )


async def lease(
    session_id: str, tools: Sequence[str], uses: int | None, seconds: float | None, revoke: str | None
) -> None:
    async with opened_store() as store:
        is_new = bool(tools) and await store.create(SessionInfo.new(session_id, workspace=str(Path.cwd().resolve())))
    async with _control(session_id) as control:
        try:
            if revoke:
                await control.revoke(revoke)
            if tools:
                show(await control.lease(tools, uses, seconds))
        except UsageError:
            if is_new:  # or --continue would take it for the folder's latest
                await control.log.store.delete(session_id)
            raise
        if is_new:
            say(f"Session {session_id!r} is new. Use it with: turnwheel run --session-id {shlex.quote(session_id)} ...")
        for name, each in () if tools or revoke else control.log.state.leases.items():
            used = f"used {each.used}" + (f" of {each.granted.uses}" if each.granted.uses else "")
            show(f"{name}  {' '.join(each.granted.tools)}  {used}; it {each.ended(time.time()) or 'holds'}")


async def rewind(session_id: str, to_turn: int | None, *, dry_run: bool, force: bool) -> int:
    from turnwheel.agent.snapshots import rewind_session

    async with _control(session_id) as control:
        await _find_members(control)
        report = await rewind_session(control, to_turn, force=force, dry_run=dry_run)
    for verb, paths, why in (
        ("restore", report.restored, ""),
        ("remove", report.removed, ""),
        ("keep", report.kept, "  (edited since; --force overwrites it)"),
        ("keep", report.uncovered, "  (ignored, or too large to snapshot)"),
    ):
        for path in paths:
            show(f"{verb:8}{path}{why}")
    for problem in report.problems:
        say(problem)
    turns = counted(report.turns, "turn")
    if dry_run:
        show(f"The conversation would have {turns}. Nothing was changed.")
    else:
        show(f"The conversation now has {turns}. To take this back: turnwheel rewind {shlex.quote(session_id)} --undo")
    return int(bool(report.problems))
