"""Taking up a session and running its turns, one after another, until none is left."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.control import Control
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending, result_of
from turnwheel.core.errors import SessionBusyError, StoreError, UsageError, describe
from turnwheel.core.inbox import Input
from turnwheel.core.log import Cursor, Log
from turnwheel.core.supervisor import supervise

logger = logging.getLogger("turnwheel")


class _Sender(Struct, frozen=True):
    """Whoever a turn runs for."""

    agent: Definition
    deps: Any
    context: contextvars.Context


class Runner(Control):
    def __init__(self, agent: Definition, log: Log, running: "dict[str, Runner]", is_open: Callable[[], bool]) -> None:
        super().__init__(log, fence=agent.fence, caller=agent)
        self.agent = agent
        self.deps: Any = None
        self.blank_context: Callable[[], contextvars.Context] = contextvars.Context
        """For a turn that another process sent, which must not see the context of the turn before it."""
        self.turn: TurnContext | None = None
        self.ancestors: tuple[TurnContext, ...] = ()
        self.task: asyncio.Task[None] | None = None
        self.blobs: dict[str, bytes | None] = {}
        """Those of the latest result's history, so that the next result does not read them all again."""
        self.unstored: e.Result | None = None
        """Of a turn that stopped because it could not be stored, until the session is taken up again."""
        self._followers: dict[int, str] = {}  # the turn that it went straight on to, by the result before it
        self._running = running
        self._is_open = is_open
        self._senders: dict[str, _Sender] = {}  # of the inputs that no turn has taken

    def for_child(self, agent: Definition, session_id: str, parent: TurnContext) -> "Runner":
        child = Runner(agent, Log(self.log.store, session_id, self.log.secrets), self._running, self._is_open)
        child.ancestors = (parent, *parent.ancestors)
        return child

    async def _deliver(self) -> None:
        if self.turn:
            self.turn.mail_arrived()
        else:
            await super()._deliver()

    async def send(self, mail: Input, deps: Any, agent: Definition | None = None) -> tuple[Cursor, str]:
        """Store an input and see that a turn will take it. Returns where to watch from, and that turn's id."""
        log, sender = self.log, _Sender(agent or self.agent, deps, contextvars.copy_context())
        async with self._ownership:
            try:
                self._fence, self.caller = sender.agent.fence, sender.agent
                if not self.turn:
                    await log.acquire()
                    self.deps, self.unstored = deps, None
                if log.owned and not self.turn:
                    await self._settle_inbox()  # an old cancel is not meant for this input
                inbox = await log.store.inbox(log.id)
                if self.turn or not log.owned:
                    await log.refresh()  # in case it has just moved from the inbox to the log
                earlier = next((each for each in inbox if isinstance(each, Input) and each.id == mail.id), None)
                if turn_id := log.state.inputs.get(mail.id):
                    return await self._rejoin(turn_id, sender), turn_id
                if not log.owned and mail.when == "next" and not earlier:
                    raise SessionBusyError(log.id)
                mail, cursor = earlier or mail, log.cursor
                await log.store.post(log.id, mail)
                self._senders[mail.id] = sender
                joins = mail.when == "steer" and log.state.activity != "idle"
                if self.turn:
                    self.turn.mail_arrived()
                elif earlier and mail.when == "next" and log.state.turn and log.state.activity != "idle":
                    await self._rejoin(log.state.turn.id, sender)  # a repeat must not supersede the turn ahead of it
                elif log.owned or await log.acquire():  # the owner may have left just as the steer was posted
                    await self._start(sender if mail.when == "steer" and log.state.activity != "idle" else None)
                return self._before_pause(cursor), log.state.turn.id if joins and log.state.turn else mail.turn_id
            finally:
                await self._release_if_idle()

    def _before_pause(self, cursor: Cursor) -> Cursor:
        """If an input has ended up behind a turn that paused while it was being sent, its sender must see that."""
        state = self.log.state
        result = state.turn.result if state.turn and state.activity != "idle" else None
        return Cursor.after(result.seq - 1) if result and result.seq <= cursor.seq else cursor

    async def _rejoin(self, turn_id: str, sender: _Sender) -> Cursor:
        """The same key was sent again, perhaps by a caller that died with its turn."""
        state = self.log.state
        unfinished = state.turn if state.activity != "idle" else None
        if self.log.owned and not self.turn and unfinished and unfinished.id == turn_id and not unfinished.questions:
            await self._start(sender)
        return Cursor.after(state.turn_starts[turn_id] - 1)

    async def resume(
        self, deps: Any, agent: Definition | None = None, *, redefine: bool, retry: bool = True
    ) -> tuple[Cursor, str]:
        """Without `retry`, a turn that has failed is left so, and the next input's turn starts."""
        log, state, sender = self.log, self.log.state, _Sender(agent or self.agent, deps, contextvars.copy_context())
        async with self._ownership:
            try:
                cursor = None
                if not self.turn:
                    if not await log.acquire():
                        raise SessionBusyError(log.id)
                    await self._settle_inbox()
                    cursor, self.deps = log.cursor, deps
                    goes_on = state.turn and state.turn.resumable and (retry or state.activity != "idle")
                    await self._start(sender if goes_on else None, redefine=redefine)
                if state.turn is None:
                    raise UsageError(f"Session {log.id!r} has no turn to resume. Send it a prompt.")
                if not self.turn and state.turn.result:
                    cursor = Cursor.after(state.turn.result.seq - 1)
                return cursor or Cursor.after(state.turn.started.seq - 1), state.turn.id
            finally:
                await self._release_if_idle()

    async def abandon(self, sent: Input, cause: str) -> None:
        """Cancel the turn of one input, or withdraw the input if it is still queued. Others' turns are left alone."""
        log, ending = self.log, None
        async with self._ownership:
            if self.turn and log.state.inputs.get(sent.id) == self.turn.id:
                self.turn.stop(Ending("cancelled", cause=cause))
                ending = self.task
            elif self.turn and sent.id not in log.state.inputs:
                await log.append(consume=[sent])
                self._senders.pop(sent.id, None)
        if ending:
            await asyncio.wait([ending])

    async def start_stranded(self) -> None:
        """Start a turn for input that was posted while another process held the session only to change it."""
        async with self._ownership:
            try:
                if not self.turn and self._is_open() and await self.log.acquire():
                    await self._go_on()
            finally:
                await self._release_if_idle()

    async def follower_of(self, result: e.Result) -> str | None:
        async with self._ownership:  # which is held until the next turn has begun
            return self._followers.get(result.seq)

    async def _release_if_idle(self) -> None:
        if not self.turn:
            await self.log.release()

    async def _start(self, resumer: _Sender | None = None, *, redefine: bool = False) -> None:
        """Go on with the unfinished turn for whoever resumes it, or else start the next for whoever sent its prompt."""
        if resumer:
            await self.log.append(e.TurnStarted(resumed=True))
        elif not await self._open_turn(await self._settle_inbox()):
            return
        self.unstored = None
        assert self.log.state.turn
        sender = resumer or self._senders.get(self.log.state.turn.inputs[-1].input_id)
        sender = sender or _Sender(self.agent, self.deps, self.blank_context())
        self.turn = turn = TurnContext(sender.agent, self.log, sender.deps, self)
        # A turn keeps the prompt that it began with, since the model's reasoning so far is bound to it.
        keep_prompt = turn.progress.steps > 0 and not redefine
        if not self._is_open():  # the agent began to close while this start was being stored
            turn.stop(Ending("suspended", cause="shutdown"))
        self._running[self.log.id] = self
        work = self._run(turn, keep_prompt=keep_prompt)
        self.task = asyncio.create_task(work, name=f"turnwheel {self.log.id}", context=sender.context)

    async def _run(self, turn: TurnContext, *, keep_prompt: bool) -> None:
        try:
            await supervise(turn, keep_prompt=keep_prompt)
            async with self._ownership:
                self.turn, ended_at = None, self.log.state.seq
                self._drop_senders(turn)
                if following := await self._go_on():
                    self._followers[ended_at] = following.id
                    if turn.stopping and turn.stopping.pauses:  # it finished first, but the session is still to stop
                        following.stop(turn.stopping)
        except Exception as error:
            logger.debug("A turn could not be finished", exc_info=error)
            logger.info("The turn of session %s has stopped: %s", self.log.id, describe(error))
            code = "store_error" if isinstance(error, StoreError) else "internal_error"
            ending = Ending.because("failed", code, f"{describe(error)} Resume the session to go on.")
            # The result cannot be stored, but whoever waits for it must still get one.
            self.unstored = result_of(turn.progress, ending, session_id=self.log.id, turn_id=turn.id)
            self.log.feed.publish(self.unstored)
        finally:
            async with self._ownership:
                if self.turn in (turn, None):
                    self.turn = None
                    await self.log.release()
                    self._running.pop(self.log.id, None)
                    if self.log.store.forgets and self.log.state.activity == "idle" and not self.ancestors:
                        self.log.store = self.log.store.split_off(self.log.id)

    def _drop_senders(self, turn: TurnContext) -> None:
        for taken in turn.progress.inputs:
            self._senders.pop(taken.input_id, None)
        for returned in turn.progress.result.undelivered if turn.progress.result else ():
            self._senders.pop(returned.id, None)

    async def _go_on(self) -> TurnContext | None:
        """Start the next turn, or leave.

        A poster first posts and then tries to take the session; an owner first leaves and then looks at the inbox. So
        mail that races the end of a turn is always seen by one of them.
        """
        log = self.log
        while log.owned:
            if log.state.activity == "idle":
                await self._start()
            else:
                await self._settle_inbox()
            if self.turn:
                break
            await log.release()
            inbox = await log.store.inbox(log.id)
            if any(log.state.activity == "idle" or not isinstance(mail, Input) for mail in inbox):
                await log.acquire()
        return self.turn
