"""What any process can do to a session with the store alone: read it, steer it, answer it, cancel it."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Sequence
from typing import Literal

from turnwheel.core import events as e
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending, close_calls, mail_closed_by, result_of
from turnwheel.core.errors import SessionBusyError, UsageError
from turnwheel.core.extension import BuiltIn
from turnwheel.core.inbox import Decision, Input, Mail, Stop, answer_id_for
from turnwheel.core.log import Cursor, Log
from turnwheel.core.questions import answer_to, expired
from turnwheel.core.text import new_id
from turnwheel.core.topics import REMOTE_TASKS


class Control:
    """Everything goes by the inbox. If the session has an owner, it acts on the mail; if not, the poster does."""

    def __init__(self, log: Log, *, fence: bool = True, caller: Definition | None = None) -> None:
        self.log = log
        self.caller = caller
        """The agent that acts, if one is at hand. Only it can reach a remote member."""
        self._fence = fence
        self._ownership = asyncio.Lock()  # held while this process takes up or gives up the session

    async def post(self, mail: Mail) -> None:
        async with self._ownership:
            await self.log.store.post(self.log.id, self.log.secrets.clean(mail))
            await self._deliver()

    async def _deliver(self) -> None:
        log = self.log
        while await log.acquire():
            try:
                await self._settle_inbox()
            finally:
                await log.release()
            if all(isinstance(mail, Input) for mail in await log.store.inbox(log.id)):
                return  # otherwise someone posted meanwhile, and found the session taken

    async def stop(self, outcome: Literal["cancelled", "suspended"], cause: str) -> e.Result | None:
        """Ask the turn to stop, and wait until it has. None if there was nothing to stop."""
        log, stop = self.log, Stop(outcome, cause)
        await log.refresh()
        cursor = log.cursor
        await self.post(stop)
        seen = log.cursor
        while stop in await log.store.inbox(log.id):
            await log.changed(seen)
            seen = log.cursor
            if not log.owned:  # the owner may have left, or died, without seeing it
                async with self._ownership:
                    await self._deliver()
        await log.refresh()
        events, _ = await log.read_from(cursor)
        results = [event for event in events if isinstance(event, e.Result)]
        return next((result for result in results if result.outcome == outcome), results[-1] if results else None)

    async def answer(self, question_id: str, response: e.Answer) -> None:
        await self.post(Decision(answer_to(await self.question(question_id), response), id=answer_id_for(question_id)))

    async def question(self, question_id: str) -> e.Question:
        """A question that can still be answered."""
        posted = {mail.id for mail in await self.log.store.inbox(self.log.id)}  # first: mail moves on to the log
        await self.log.refresh()
        turn = self.log.state.turn
        waiting = {each.id: each for each in (turn.questions if turn else ()) if answer_id_for(each.id) not in posted}
        if question_id not in waiting:
            others = f"It is waiting on {', '.join(waiting)}." if waiting else "It is waiting on none."
            raise UsageError(f"Session {self.log.id!r} has no open question {question_id!r}. {others}")
        if expired(waiting[question_id]):
            raise UsageError(f"The time to answer question {question_id} has run out. Send the answer as a new prompt.")
        return waiting[question_id]

    async def lease(self, tools: Sequence[str], uses: int | None, seconds: float | None) -> str:
        if isinstance(tools, str) or not tools or not all(re.fullmatch(r"[\w*-]+", name) for name in tools):
            raise UsageError(f"A lease takes a list of tools' names, not {tools!r}.")
        if (uses is not None and (type(uses) is not int or uses < 1)) or not (seconds is None or 0 < seconds < 1e10):
            raise UsageError("A lease's `uses` and `seconds` must be above 0, or left out for no limit.")
        granted = e.Leased(new_id(8), list(tools), uses, seconds and time.time() + seconds)
        await self.post(Decision(granted))
        return granted.id

    async def revoke(self, lease_id: str) -> None:
        posted = [mail.entry for mail in await self.log.store.inbox(self.log.id) if isinstance(mail, Decision)]
        await self.log.refresh()
        known = [*self.log.state.leases, *(entry.id for entry in posted if isinstance(entry, e.Leased))]
        if lease_id not in known:
            raise UsageError(f"Session {self.log.id!r} has no lease {lease_id!r}. It has {', '.join(known) or 'none'}.")
        await self.post(Decision(e.Revoked(lease_id)))

    async def next_events(self, cursor: Cursor, *, follow: bool) -> tuple[list[e.Event], Cursor | None]:
        """Wait for events past the cursor. Unless following, gives no cursor once no turn is running."""
        log = self.log
        while True:
            events, cursor = await log.read_from(cursor)
            if events:
                return events, cursor
            if not follow and not log.owned and (log.state.activity != "running" or await self.interrupted()):
                if cursor == log.cursor:
                    return [], None
            else:
                await log.changed(cursor)

    async def interrupted(self) -> bool:
        """Whether a turn was running in a process that has died."""
        info = await self.log.store.info(self.log.id)
        return info is not None and info.interrupted

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Own the session for a while, to change it between turns."""
        async with self._ownership:
            if self.log.owned or not await self.log.acquire():
                raise SessionBusyError(self.log.id)
            try:
                yield
            finally:
                await self.log.release()

    # The rest needs ownership, and no turn running.

    async def _settle_inbox(self) -> list[Input]:
        """Act on the mail that needs no driver, and return the inputs that are left."""
        log = self.log
        if not (inbox := await log.inbox()):
            return []
        if len(inputs := [mail for mail in inbox if isinstance(mail, Input)]) == len(inbox):
            return inputs
        decisions = [mail for mail in inbox if isinstance(mail, Decision)]
        await log.append(*(mail.entry for mail in decisions), consume=decisions)
        cancel = next((mail for mail in inbox if isinstance(mail, Stop) and mail.outcome == "cancelled"), None)
        if cancel and log.state.activity == "idle":
            # An accepted input always gets a result, even one that was cancelled before its turn began.
            await self._open_turn([mail for mail in inbox[: inbox.index(cancel)] if isinstance(mail, Input)])
        if cancel:
            await self.close_unfinished(cancel.cause)
        await log.append(consume=[mail for mail in inbox if isinstance(mail, Stop)])  # not one that has come since
        return [mail for mail in await log.inbox() if isinstance(mail, Input)] if cancel else inputs

    async def _open_turn(self, inputs: Sequence[Input]) -> bool:
        """Start a turn with the first prompt, and any steers that were left over ahead of it."""
        if not inputs:
            return False
        if self.log.state.turn:
            await self.close_unfinished("superseded")
        last = next((index for index, mail in enumerate(inputs) if mail.when == "next"), len(inputs) - 1)
        taken = inputs[: last + 1]
        messages = [mail.message(fence=self._fence) for mail in taken]
        await self.log.append(e.TurnStarted(), *messages, turn_id=taken[-1].turn_id, consume=taken)
        return True

    async def close_unfinished(self, cause: str) -> None:
        """Cancel the turn that nobody is driving, if there is one."""
        log, turn = self.log, self.log.state.turn
        await cancel_children(log, self.caller)
        if turn is None or log.state.activity == "idle":
            return
        ending = Ending("cancelled", cause=cause, phase="approval" if turn.questions else "parked")
        await log.append(*close_calls(turn, ending))
        closed = mail_closed_by(ending, await log.inbox())
        await log.append(result_of(turn, ending, closed), consume=closed)


async def cancel_children(log: Log, agent: Definition | None) -> None:
    """End those of the latest turn that are unfinished, which takes no driver."""
    if (turn := log.state.turn) is None:
        return
    for child in [turn.children[each] for each in turn.unfinished_children]:
        child_id, acting = child.started.child_id, agent and agent.relatives.get(turn.agent or "", agent)
        ours = [each for each in (acting.seams.all if acting else ()) if isinstance(each, BuiltIn)]
        if not (acting and any([await each.cancel_child(acting, log, child) for each in ours])):
            await cancel_session_of(log, child_id, None)
            if child_id in log.state.records.get(REMOTE_TASKS, {}):
                await log.append(not_told(child.started.member))
        await log.append(e.ChildFinished(child_id, "cancelled"))


async def cancel_session_of(log: Log, child_id: str, agent: Definition | None) -> None:
    info = await log.store.info(child_id)
    if info and info.parent == log.id:  # a remote child has no session here
        child = Control(Log(log.store, child_id, log.secrets), caller=agent)
        if log.store.owner_may_be_dead(child_id):  # then nobody would come to read the mail, so wait out the lease
            await child.stop("cancelled", "parent")
        else:
            await child.post(Stop("cancelled", "parent"))


def not_told(member: str) -> e.Notice:
    return e.Notice(f"{member} could not be told to cancel, and may still be at work.", "member_not_told")
