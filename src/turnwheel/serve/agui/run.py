"""One run: take what is new in the request, and then follow the session until it is at rest."""

from collections.abc import AsyncIterator, Iterable
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from turnwheel.core import events as e
from turnwheel.core.control import Control
from turnwheel.core.errors import TurnwheelError, UsageError
from turnwheel.core.inbox import Decision, answer_id_for, input_id_for
from turnwheel.core.prompts import parts_of
from turnwheel.core.questions import answer_to
from turnwheel.core.text import shorten
from turnwheel.serve.agui.bodies import RunAgentInput, ThreadMessage
from turnwheel.serve.agui.client import CLIENT, offered_in
from turnwheel.serve.agui.interrupts import answer_in, interrupt, is_for_client, result_in
from turnwheel.serve.agui.thread import Json, Thread
from turnwheel.serve.callers import Caller
from turnwheel.serve.dispatch import InProcess
from turnwheel.serve.errors import status_and_code
from turnwheel.serve.responses import EventStream, frame
from turnwheel.serve.service import Service, require_authority
from turnwheel.serve.subscription import Subscription


class RunStream(EventStream):
    """Each event's data is one AG-UI event."""


class _ResumeError(TurnwheelError):
    """The request does not fit the open interrupts. The protocol wants that told in the stream."""


class _Standing(NamedTuple):
    questions: list[e.Question]
    """Those that have no answer yet, not even in the inbox."""
    inputs: set[str]
    offered: dict[str, Any]


async def _standing(control: Control) -> _Standing:
    log = control.log
    posted = {mail.id for mail in await log.store.inbox(log.id)}  # first, since mail moves from there to the log
    await log.refresh()
    questions = log.state.turn.questions if log.state.turn and log.state.activity != "idle" else []
    unanswered = [each for each in questions if answer_id_for(each.id) not in posted]
    return _Standing(unanswered, posted | log.state.inputs.keys(), log.state.records.get(CLIENT, {}))


async def start_run(service: Service, caller: Caller, posted: RunAgentInput) -> RunStream:
    offered = offered_in(posted)
    if any(offered.values()) and not isinstance(service.dispatcher, InProcess):
        raise UsageError("This server's turns run on workers, which cannot have a client's `tools` or `context`.")
    info = await service.chosen(caller, posted.thread_id, "threadId")
    entries = await service.agent.store.read(info.id)
    after = entries[-1].seq if entries else 0
    subscription = await service.subscribe(caller, info.id, after, follow=False, replay_deltas=True)
    run = _Run(service, caller, posted, subscription)
    try:
        opening = run.thread.catch_up(entries)
        await run.take(offered)
    except _ResumeError as error:
        return RunStream(subscription, run.refused(error))
    except BaseException:
        subscription.close()
        raise
    return RunStream(subscription, run.frames(opening))


class _Run:
    def __init__(self, service: Service, caller: Caller, posted: RunAgentInput, subscription: Subscription) -> None:
        self._service, self._caller, self._posted, self._subscription = service, caller, posted, subscription
        self._session = subscription.session
        self._ids = {"threadId": posted.thread_id, "runId": posted.run_id}
        self._started = {"type": "RUN_STARTED", **self._ids, "metadata": {"sessionId": self._session.id}}
        self.thread = Thread(posted.messages)

    # In

    async def take(self, offered: dict[str, Any]) -> None:
        """All of it is checked before any is stored."""
        standing = await self._session.between_turns(_standing)
        said = self._newly_said(standing)
        prompt = [piece for message in said for piece in message.pieces()]
        answers = [*self._resumed(standing, has_input=bool(said)), *self._results(standing)]
        if said:
            parts_of(prompt)
            await self._session.between_turns(lambda control: _offer(control, offered, standing.offered))
        await self._store(answers)
        if said:
            when: Literal["next", "steer"] = "steer" if answers else "next"
            await self._service.send(self._caller, self._session.id, prompt, when=when, key=said[-1].id)

    async def _store(self, answers: list[e.Answer]) -> None:
        for answer in answers:
            fields = {name: getattr(answer, name) for name in ("allow", "always", "text", "arguments")}
            await self._service.answer(self._caller, self._session.id, answer.question_id, **fields)

    def _newly_said(self, standing: _Standing) -> list[ThreadMessage]:
        """The user's messages since the last reply, and since the last that the session has."""

        def is_new(message: ThreadMessage) -> bool:
            return message.role != "assistant" and not {message.id, input_id_for(message.id)} & standing.inputs

        return [each for each in takewhile(is_new, reversed(self._posted.messages)) if each.role == "user"][::-1]

    def _resumed(self, standing: _Standing, *, has_input: bool) -> list[e.Answer]:
        """An entry for an interrupt that is already settled is a repeat, and changes nothing."""
        entries = {entry.interrupt_id: entry for entry in self._posted.resume or ()}
        waiting = {each.id: each for each in standing.questions if not is_for_client(each)}
        if unknown := entries.keys() - self.thread.asked - waiting.keys():
            raise _ResumeError(f"This thread has no interrupt {shorten(min(unknown), 80)!r}.")
        if not (has_input or entries.keys() & waiting.keys()):
            return []
        if missing := waiting.keys() - entries.keys():
            raise _ResumeError(f"Answer every open interrupt in `resume`. It lacks {', '.join(sorted(missing))}.")
        try:
            answers = [answer_to(each, answer_in(entries[each.id], each)) for each in waiting.values()]
        except UsageError as error:
            raise _ResumeError(str(error)) from error
        for answer in answers:
            require_authority(self._caller, waiting[answer.question_id], answer.allow)
        return answers

    def _results(self, standing: _Standing) -> list[e.Answer]:
        """A `tool` message counts only for a call that waits for a result from outside."""
        given = {each.tool_call_id: each for each in self._posted.messages if each.role == "tool"}
        awaited = [each for each in standing.questions if is_for_client(each) and each.call_id in given]
        return [answer_to(each, result_in(given[each.call_id])) for each in awaited]

    # Out

    async def refused(self, error: _ResumeError) -> AsyncIterator[bytes]:
        yield _framed([self._started, _error("bad_resume", str(error))])

    async def frames(self, opening: list[Json]) -> AsyncIterator[bytes]:
        yield _framed([self._started, *opening])
        try:
            while True:
                async for events in self._subscription:
                    yield _framed(each for event in events for each in self.thread.add(event))
                standing = await self._session.between_turns(_standing)
                # A client runs all its calls of a reply at once, so it may have sent a result before it was awaited.
                if not (early := self._results(standing)):
                    break
                await self._store(early)
            ending = self._ending(standing.questions)
        except TurnwheelError as error:
            ending = _error(status_and_code(error)[1], str(error))
        yield _framed([*self.thread.close(), ending])

    def _ending(self, questions: list[e.Question]) -> Json:
        result = self.thread.result
        if not self._service.is_open and (result is None or result.outcome == "suspended"):
            return _error("unavailable", "The server is stopping. The turn goes on once it is back: run again then.")
        outcome: Json = {"type": "cancelled" if result and result.outcome == "cancelled" else "success"}
        if result and result.outcome == "waiting":
            if interrupts := [interrupt(each) for each in questions if not is_for_client(each)]:
                outcome = {"type": "interrupt", "interrupts": interrupts}
            else:
                outcome["pendingToolCallIds"] = [each.call_id for each in questions]
        elif result and result.outcome not in ("completed", "cancelled"):
            failure = result.error or e.Failure(result.outcome, f"The turn ended as {result.outcome}.")
            return _error(failure.code, failure.message)
        output = {"result": result.output} if result and result.output is not None else {}
        return {"type": "RUN_FINISHED", **self._ids, "outcome": outcome, **output}


async def _offer(control: Control, offered: dict[str, Any], before: dict[str, Any]) -> None:
    for key, value in offered.items():
        if value != before.get(key):
            await control.post(Decision(e.Record.under(CLIENT, key, value)))


def _error(code: str, message: str) -> Json:
    return {"type": "RUN_ERROR", "code": code, "message": message}


def _framed(events: Iterable[Json]) -> bytes:
    return b"".join(map(frame, events))
