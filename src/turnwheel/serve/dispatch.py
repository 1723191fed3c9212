"""How a server's turns get driven: in its own process, unless it is given another dispatcher."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Literal, NamedTuple, Protocol

from turnwheel.core.control import Control
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, StoreError, describe
from turnwheel.core.inbox import Input, answer_id_for, input_id_for
from turnwheel.core.prompts import Prompt
from turnwheel.core.questions import expired
from turnwheel.core.runner import Runner
from turnwheel.core.session import Session, carry_on
from turnwheel.serve.errors import StoppingError, TooManyError
from turnwheel.serve.recovery import take_over

_BUSY_SECONDS = 2.0
_STARTS_AT_ONCE = 16

logger = logging.getLogger("turnwheel.serve")


class Submission(NamedTuple):
    """The arguments of `Session.send`, already checked."""

    prompt: Prompt
    when: Literal["next", "steer"]
    origin: Literal["user", "event"]
    key: str

    @property
    def input_id(self) -> str:
        return input_id_for(self.key)


class Dispatcher(Protocol):
    """All else that a server does to a session needs only the store."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Suspend whatever runs in this process."""

    async def send(self, session: Session, submission: Submission) -> str:
        """Store the input, unless its key has been sent before, and see that a turn takes it. Returns the turn's id."""

    async def wake(self, session: Session, *, retry: bool = False) -> None:
        """See that the session goes on if it `has_work`: now or, if a turn is running, when that turn parks.

        With `retry`, a turn that failed or ran out of budget goes on too. Does not wait for the turn.
        """


async def has_work(control: Control) -> bool:
    """Whether the session needs nobody's word to go on."""
    log = control.log
    inbox = await log.store.inbox(log.id)  # first, since mail moves from there to the log
    await log.refresh()
    if log.state.turn is None or log.state.activity == "idle":
        return any(isinstance(mail, Input) for mail in inbox)
    if log.state.activity != "waiting":
        return True
    posted = {mail.id for mail in inbox}
    unanswered = [question for question in log.state.turn.holding_up if answer_id_for(question.id) not in posted]
    return not unanswered or any(map(expired, unanswered))


class InProcess:
    """The session API runs the turns. This adds what a person would do: resume a turn once it can go on."""

    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._attended: dict[str, tuple[Session, asyncio.Task[None]]] = {}
        self._starting = 0
        self._pace = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._look_again: set[str] = set()
        self._alarms: dict[str, asyncio.TimerHandle] = {}
        self._closing = False

    @property
    def running(self) -> list[Session]:
        return [session for session, _ in self._attended.values()]

    async def open(self) -> None:
        self._closing = False

    async def close(self) -> None:
        self._closing = True
        while self._alarms:
            self._alarms.popitem()[1].cancel()
        async with contextlib.AsyncExitStack() as starts:  # let those that are under way finish
            for _ in range(_STARTS_AT_ONCE):
                await starts.enter_async_context(self._pace)
        attendants = [task for _, task in self._attended.values()]
        await asyncio.gather(*map(_suspend_if_here, self.running), *attendants, return_exceptions=True)

    async def send(self, session: Session, submission: Submission) -> str:
        self._require_room(session)
        prompt, when, origin, key = submission
        self._starting += 1
        try:
            if session.state != "idle":  # a prompt would supersede a turn whose process has died
                await self._go_on(session)
            async with self._paced():
                return (await session.send(prompt, when=when, origin=origin, key=key)).id
        finally:
            self._starting -= 1
            self._attend(session)

    async def wake(self, session: Session, *, retry: bool = False) -> None:
        if retry:
            self._require_room(session)
            async with self._paced():
                await session.resume()
        self._attend(session, look_again=not (retry or await self._go_on(session)))

    @contextlib.asynccontextmanager
    async def _paced(self) -> AsyncIterator[None]:
        """A burst of turns that all began in one pass of the event loop would keep everything else waiting."""
        async with self._pace:
            if self._closing:
                raise StoppingError
            yield
            await asyncio.sleep(0)

    def _require_room(self, session: Session) -> None:
        if session.id not in self._attended and len(self._attended) + self._starting >= self._max_running:
            raise TooManyError(f"The server is running {self._max_running:,} turns, its limit. Try again shortly.")

    async def _go_on(self, session: Session) -> bool:
        """False if a process has the session, or has died with it so lately that the store cannot tell yet."""
        if await session.between_turns(_is_here):
            return False
        if not self._closing and await session.between_turns(has_work):
            try:
                async with self._paced():
                    await session.between_turns(partial(_take_up, session))
            except SessionBusyError:
                return False
        return True

    def _attend(self, session: Session, *, look_again: bool = False) -> None:
        if alarm := self._alarms.pop(session.id, None):
            alarm.cancel()
        if look_again or alarm:
            self._look_again.add(session.id)
        if session.id not in self._attended:
            self._attended[session.id] = session, asyncio.create_task(self._attendant(session))

    async def _attendant(self, session: Session) -> None:
        """An answer can come just as its turn parks, and then nobody else would resume it."""
        try:
            await session.between_turns(until_at_rest)
            is_free = True
            while session.id in self._look_again:
                self._look_again.remove(session.id)
                is_free = await self._go_on(session)
                await session.between_turns(until_at_rest)
            self._set_alarm(session, _seconds_to_answer(session) if is_free else _BUSY_SECONDS)
        except (SessionNotFoundError, StoppingError):
            logger.debug("Session %s was deleted, or the server is stopping", session.id)
        except Exception as error:  # noqa: BLE001 - it is this session's fault alone
            logger.error("Session %s could not go on: %s", session.id, describe(error))
            self._set_alarm(session, _BUSY_SECONDS if isinstance(error, StoreError) else None)
        finally:
            self._look_again.discard(session.id)
            del self._attended[session.id]

    def _set_alarm(self, session: Session, delay: float | None) -> None:
        if delay is not None and not self._closing:
            ring = partial(self._attend, session, look_again=True)
            self._alarms[session.id] = asyncio.get_running_loop().call_later(delay, ring)


async def _take_up(session: Session, runner: Control) -> None:
    assert isinstance(runner, Runner)
    if runner.log.state.activity == "running":
        await take_over("process_lost", runner)
    await carry_on(session)


def _seconds_to_answer(session: Session) -> float | None:
    """A question that nobody answers in time ends its turn, which has to run again to find that out."""
    deadlines = [question.expires_at for question in session.questions if question.expires_at]
    return max(min(deadlines) - time.time(), 0.1) if deadlines and session.state == "waiting" else None


async def until_at_rest(runner: Control) -> None:
    assert isinstance(runner, Runner)
    while runner.task and not runner.task.done():  # queued turns follow one another, each in a task
        await asyncio.wait([runner.task])


async def _is_here(control: Control) -> bool:
    return control.log.owned


async def _suspend_if_here(session: Session) -> None:
    if await session.between_turns(_is_here):
        await session.suspend("shutdown")
