"""One session that an editor has open: its agent, its mode, and the prompt that it is running."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Protocol

import acp
from acp import schema

from turnwheel.agent import Agent
from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.control import Control
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Call, Extension
from turnwheel.core.forms import how_to_fill
from turnwheel.core.log import Cursor
from turnwheel.core.parts import text_of
from turnwheel.core.prompts import Prompt, parts_of
from turnwheel.core.session import Session
from turnwheel.core.tool import Workspace
from turnwheel.core.turn import Turn
from turnwheel.extensions.permissions import Mode
from turnwheel.serve.acp.calls import changes, described, output_content
from turnwheel.serve.acp.updates import Updates, said

_MODE_CHANGED = Ending("suspended", cause="the mode changed")
_COMMANDS = schema.AvailableCommandsUpdate(
    available_commands=[
        schema.AvailableCommand(name="resume", description="Finish the turn that was interrupted or failed"),
        schema.AvailableCommand(name="compact", description="Replace the older history with a summary"),
    ]
)
_CHOICES = [
    schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once"),
    schema.PermissionOption(option_id="always", name="Always allow exactly this", kind="allow_always"),
    schema.PermissionOption(option_id="deny", name="Deny", kind="reject_once"),
]


class Recipe(Protocol):
    """How a session's agent is made, and what the session keeps of that."""

    def agent(self, mode: Mode | None, **overrides: Any) -> Agent: ...

    def stored(self, mode: Mode) -> dict[str, Any]: ...


class _ModeWatch(Extension):
    """An agent's mode is fixed. So the turn pauses before a call is judged in an old one, and a new agent goes on."""

    def __init__(self, outdated: Callable[[], bool]) -> None:
        self._outdated = outdated

    async def check_call(self, turn: TurnContext, call: Call) -> None:
        if call.parent_id is None and not turn.ancestors and self._outdated():
            raise EndTurn(_MODE_CHANGED)


class OpenSession:
    def __init__(self, editor: acp.Client, recipe: Recipe, *, shows_notices: bool) -> None:
        self._editor = editor
        self._recipe = recipe
        self._agent = self._build(None)
        self.mode: Mode = self._agent.permissions.mode
        self._updates = Updates(self._workspace.root, shows_notices=shows_notices)
        self._one_prompt = asyncio.Lock()
        self._cancels = 0
        self._closing = False
        self._told_commands = False
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._session: Session

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def _workspace(self) -> Workspace:
        assert self._agent.definition.workspace
        return self._agent.definition.workspace

    def _build(self, mode: Mode | None) -> Agent:
        watch = _ModeWatch(lambda: self.mode != self._agent.permissions.mode)
        return self._recipe.agent(mode, on_question=_wait_for_editor, extensions=[watch])

    async def open(self, session_id: str | None) -> None:
        self._session = await self._agent.session(session_id, create=session_id is None)

    async def close(self) -> None:
        """A running turn is suspended."""
        self._closing = True
        await self._agent.aclose()

    async def replay(self) -> None:
        await self._send(self._updates.replay(await self._agent.store.read(self.id)))
        info = await self._session.info()
        if self._session.questions and not self._open_question:
            await self._send(
                [self._updates.notice("The last turn is waiting for an approval. Send /resume to see it.")]
            )
        elif info.interrupted or info.state == "suspended":
            await self._send([self._updates.notice("The last turn was interrupted. Send /resume to finish it.")])
        await self._send([_COMMANDS, *([said(question.prompt)] if (question := self._open_question) else [])])

    async def set_mode(self, mode: Mode) -> None:
        self._build(mode)  # so that a mode which cannot be had is refused now
        self.mode = mode

    async def cancel(self) -> None:
        self._cancels += 1
        if self._one_prompt.locked():
            with contextlib.suppress(UsageError):  # between two agents, the prompt sees the count and cancels itself
                await self._session.cancel()

    async def prompt(self, prompt: Prompt) -> e.Result | None:
        """None if the editor cancelled it."""
        cancels = self._cancels
        text = text_of(parts_of(prompt))
        async with self._one_prompt:
            try:
                result = None if self._cancels != cancels else await self._run(prompt, text, cancels)
            except asyncio.CancelledError:  # the editor withdrew the request itself
                if not self._closing:
                    await self._session.cancel()
                raise
        return result if self._cancels == cancels else None

    async def _run(self, prompt: Prompt, text: str, cancels: int) -> e.Result:
        await self._prepare()
        if not self._told_commands:  # an editor drops updates that come before it knows the session
            self._told_commands = True
            await self._send([_COMMANDS])
        if text.strip() == "/compact":
            done = await self._session.compact()
            await self._send(self._updates.of(done) if done else [self._updates.notice("Nothing was compacted now.")])
            return e.Result("completed")
        result = await self._follow(partial(self._begin, prompt, text), cancels)
        while (result.outcome, result.cause) == (_MODE_CHANGED.outcome, _MODE_CHANGED.cause) and not self._closing:
            await self._prepare()
            result = await self._follow(partial(self._session.resume, redefine=True), cancels)
        if words := self._last_words(result):
            await self._send([said(f"\n\n{words}" if result.text else words)])
        return result

    async def _prepare(self) -> None:
        if self.mode != self._agent.permissions.mode:
            agent = self._build(self.mode)
            await self._agent.aclose()
            self._agent = agent
            await self.open(self.id)
        self._agent.model.check()
        info = await self._session.info()
        if info.state != "running" or info.interrupted:  # otherwise they are another process's
            await self._agent.store.save_settings(self.id, self._recipe.stored(self._agent.permissions.mode))

    @property
    def _open_question(self) -> e.Question | None:
        return next((each for each in self._session.questions if each.kind != "approval"), None)

    async def _begin(self, prompt: Prompt, text: str) -> Turn:
        if text.strip() == "/resume":
            return await self._session.resume()
        if question := self._open_question:
            with contextlib.suppress(UsageError):  # it has expired, or there are no words, so this is a new prompt
                await self._session.answer(question.id, text=text)
                return await self._session.resume()
        return await self._session.send(prompt)

    def _last_words(self, result: e.Result) -> str:
        if result.outcome == "waiting" and (question := self._open_question):
            return question.prompt + how_to_fill(question.schema)
        return result.error.message if result.error and stop_reason(result) else ""

    async def _follow(self, begin: Callable[[], Awaitable[Turn]], cancels: int) -> e.Result:
        """Until the session is at rest, since inputs that another process queued run too, and may need approvals."""

        async def follow(control: Control) -> e.Result:
            await control.log.refresh()
            if definition := control.log.state.definition:  # an editor may resume a session without its history
                self._updates.views.add(definition)
            cursor: Cursor | None = control.log.cursor
            turn, result = await begin(), None
            if self._cancels != cancels:  # it came before there was a turn to cancel
                await self._session.cancel()
            while cursor:
                events, cursor = await control.next_events(cursor, follow=False)
                for event in events:
                    await self._show(event)
                    result = event if isinstance(event, e.Result) else result
            return result or await turn  # with nothing to resume, that is the last result

        try:
            return await self._session.between_turns(follow)
        finally:
            while self._asking:
                self._asking.popitem()[1].cancel()

    async def _show(self, event: e.Event) -> None:
        await self._send(self._updates.of(event))
        if isinstance(event, e.Question):
            self._ask(event)
        elif isinstance(event, e.TurnStarted) and event.resumed:
            for question in self._session.questions:
                self._ask(question)
        elif isinstance(event, e.Answer) and (asking := self._asking.get(event.question_id)):
            asking.cancel()  # it may have been answered from elsewhere

    def _ask(self, question: e.Question) -> None:
        if question.kind == "approval" and question.id not in self._asking:
            self._asking[question.id] = asyncio.create_task(self._approve(question))

    async def _approve(self, question: e.Question) -> None:
        view, root = self._updates.views.of(question), self._workspace.root
        content = [output_content(question.prompt), *changes(view, root)]
        call = schema.ToolCallUpdate(**described(view, question.arguments, root), content=content)
        try:
            chosen = (await self._editor.request_permission(self.id, call, _CHOICES)).outcome
            if isinstance(chosen, schema.DeniedOutcome):  # which means that the prompt is being cancelled
                await asyncio.shield(self.cancel())
                return
            choice, reason = chosen.option_id, ""
        except ConnectionError:  # the editor has gone, and the question stays for whoever resumes
            return
        except (acp.RequestError, ValueError) as error:
            choice, reason = "deny", f"the editor could not ask ({error})"
        with contextlib.suppress(UsageError):  # the turn has ended, or someone else has answered
            allow, always = choice in ("allow", "always"), choice == "always"
            await asyncio.shield(self._session.answer(question.id, allow=allow, always=always, text=reason))

    async def _send(self, updates: Iterable[Any]) -> None:
        with contextlib.suppress(ConnectionError):  # the end of its input will close this session
            for update in updates:
                await self._editor.session_update(self.id, update)


async def _wait_for_editor(question: e.Question) -> None:
    """An approval is asked for once the editor has seen the call, and comes by the inbox. A question parks the turn."""
    if question.kind == "approval":
        await asyncio.Future()


def stop_reason(result: e.Result) -> schema.StopReason | None:
    """None for a failure, which is answered with an error."""
    match result.outcome:
        case "completed":
            return "max_tokens" if result.truncated else "end_turn"
        case "waiting" | "no_answer":
            return "end_turn"
        case "cancelled" | "suspended":
            return "cancelled"
        case "budget_exhausted":
            return "max_tokens"
        case "max_steps" | "deadline" | "stalled":
            return "max_turn_requests"
    return "refusal" if result.error and result.error.code in ("declined", "input_refused") else None
