"""An agent's sessions as callers see them. HTTP, A2A and AG-UI all translate to this."""

import asyncio
import contextlib
import inspect
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from turnwheel.agent import Agent, with_extension
from turnwheel.core.control import Control
from turnwheel.core.errors import SessionNotFoundError, StoreError, UsageError
from turnwheel.core.events import Question, Record, Result
from turnwheel.core.inbox import Decision, Input
from turnwheel.core.prompts import Prompt, parts_of
from turnwheel.core.session import Session
from turnwheel.core.store import Selection, SessionInfo, Shelf
from turnwheel.core.text import new_id, shorten, stable_id
from turnwheel.reports.search import Indexer
from turnwheel.serve.agui.client import CLIENT, FrontEnd
from turnwheel.serve.callers import Caller
from turnwheel.serve.dispatch import Dispatcher, InProcess, Submission
from turnwheel.serve.errors import ForbiddenError, NotFoundError, StoppingError, TooManyError
from turnwheel.serve.health import Health
from turnwheel.serve.limits import ServerLimits
from turnwheel.serve.lookout import Lookout
from turnwheel.serve.subscription import Subscription

MAX_KEY_CHARS = 200
ID_CHARS = 16
_CHOSEN_ID = re.compile(r"[\w.:@=+-]{1,128}", re.ASCII)
_QUIET_SECONDS = 60.0
_LAST_EVENTS_SECONDS = 1.0


class Accepted(NamedTuple):
    """An input is stored."""

    turn_id: str
    """The turn that will take it. A steer that comes too late for that turn goes to the next."""
    input_id: str
    """As in the `message` entry that it will become."""
    after: int
    """All the entries that follow from it have a higher `seq`."""


class Service:
    """A session's owner is `NAME/CALLER`. Those of another name or workspace are not this server's to show or run."""

    def __init__(
        self,
        agent: Agent,
        *,
        limits: ServerLimits,
        deps: Callable[[str], Any] | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        self.agent, self.limits = agent, limits
        self.name, self.version = agent.name or "agent", agent.version or "0"
        self.dispatcher = dispatcher or InProcess(limits.running)
        self.is_open = False
        self._deps = deps
        self._prefix = self.name.replace("%", "%25").replace("/", "%2F") + "/"
        self._workspace = str(agent.definition.workspace.root) if agent.definition.workspace else None
        self._everyones = Shelf(self._prefix, self._workspace, whole_group=True)
        self._health = Health(agent.store)
        self._chores: list[asyncio.Task[None]] = []
        self._being_made: Counter[str] = Counter()
        self._sending: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)

    # Starting and stopping

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Resume what is unfinished on the way in, and suspend what is running on the way out."""
        async with self.agent:
            await self.dispatcher.open()
            try:
                self.is_open = True
                lookout = Lookout(self.agent.store, self._everyones, self._wake)
                await lookout.wake_all()
                self._chores = [asyncio.create_task(each) for each in (lookout.keep_watch(), self._keep_index())]
                yield
            finally:
                await self.stop()

    async def stop(self) -> None:
        """Refuse new work, suspend the running turns, and end each stream once it has told of that."""
        if not self.is_open:
            return
        self.is_open = False
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, self._health.close(), return_exceptions=True)
        await self.dispatcher.close()
        subscriptions = [each for group in self._subscriptions.values() for each in group]
        for subscription in subscriptions:
            await subscription.end()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_EVENTS_SECONDS):
                for subscription in subscriptions:
                    await subscription.closed.wait()

    async def check(self) -> None:
        """Raise unless requests can be served."""
        self._require_open()
        await self._health.check()

    async def _keep_index(self) -> None:
        """So that a search has only the latest sessions to read."""
        while True:
            await asyncio.sleep(_QUIET_SECONDS / 4)
            with contextlib.suppress(StoreError):  # the lookout logs it
                await Indexer(self.agent.store).catch_up(Selection(self._everyones), _QUIET_SECONDS)

    async def _wake(self, info: SessionInfo) -> None:
        await self.dispatcher.wake(await self._with_deps(info))

    # Whose sessions they are

    def owner_of(self, info: SessionInfo) -> str | None:
        """The name of the caller that made it. None if it is not this server's."""
        if info.owner and info.owner.startswith(self._prefix) and info.workspace == self._workspace:
            return info.owner.removeprefix(self._prefix)
        return None

    def _may_see(self, caller: Caller, info: SessionInfo) -> bool:
        owner = self.owner_of(info)
        return owner is not None and (caller.admin or owner == caller.name)

    def visible_to(self, caller: Caller) -> Selection:
        """Not children, which are their parents' to run."""
        self._require_open()
        return Selection(self._everyones if caller.admin else Shelf(self._prefix + caller.name, self._workspace))

    async def sessions(self, caller: Caller) -> list[SessionInfo]:
        """Most recently changed first."""
        return await self.agent.store.sessions(self.visible_to(caller))

    async def info(self, caller: Caller, session_id: str) -> SessionInfo:
        self._require_open()
        info = await self.agent.store.info(session_id)
        if info is None or not self._may_see(caller, info):
            raise NotFoundError(f"There is no session {shorten(session_id, 80)!r} for this token.")
        return info

    async def open(self, caller: Caller, session_id: str) -> Session:
        """For reading. Start turns with this class's methods, which hold the limits and use the dispatcher."""
        return await self._session(await self.info(caller, session_id))

    async def _session(self, info: SessionInfo, deps: Any = None) -> Session:
        return await self.agent.session(info.id, deps=deps, create=False, keep_deps=False)

    async def is_asking(self, info: SessionInfo) -> bool:
        """A turn also runs on with a question open, for as long as one of its children has work."""
        if info.state == "running":
            with contextlib.suppress(SessionNotFoundError):
                return bool((await self._session(info)).questions)
        return info.state == "waiting"

    async def _top_level(self, caller: Caller, session_id: str) -> SessionInfo:
        info = await self.info(caller, session_id)
        if info.is_child:
            raise UsageError(f"Session {session_id!r} is a child, and can only be read. Use {info.parent!r}.")
        return info

    async def _with_deps(self, info: SessionInfo) -> Session:
        """They are the owner's, also when an admin acts."""
        deps = self._deps(self.owner_of(info) or "") if self._deps else None
        deps = await deps if inspect.isawaitable(deps) else deps
        self._require_open()
        session = await self._session(info, deps)
        if await session.between_turns(_has_front_end):
            return await self._with_front_end.session(info.id, deps=deps, create=False, keep_deps=False)
        return session

    @cached_property
    def _with_front_end(self) -> Agent:
        return with_extension(self.agent, FrontEnd())

    def _require_open(self) -> None:
        if not self.is_open:
            raise StoppingError

    # Ids that callers choose

    def namespace(self, caller: Caller) -> str:
        """It goes before an id that a caller chose, so that other callers, and other servers on the store, can too."""
        return stable_id(self.name, str(self._workspace), caller.name, length=ID_CHARS) + "."

    async def named(self, caller: Caller, name: str) -> SessionInfo | None:
        """By the id that the caller chose, or by its own."""
        for session_id in (self.namespace(caller) + name, name) if name.isprintable() else ():
            with contextlib.suppress(NotFoundError):
                return await self.info(caller, session_id)
        return None

    async def chosen(self, caller: Caller, name: str, field: str) -> SessionInfo:
        """The session of that name, which is made if there is none. `field` is the protocol's word for the name."""
        if info := await self.named(caller, name):
            return await self._top_level(caller, info.id)
        if not _CHOSEN_ID.fullmatch(name):
            raise UsageError(f"A {field} has at most 128 letters, digits and . _ - : @ = +. Choose another.")
        return await self.create(caller, self.namespace(caller) + name)

    # Making and deleting them

    async def create(self, caller: Caller, session_id: str | None = None) -> SessionInfo:
        """A new session, or the caller's own of that id. Ids are shared by all callers, so none should choose one."""
        self._require_open()
        if session_id is None or await self.agent.store.info(session_id) is None:
            session_id = new_id() if session_id is None else session_id
            info = SessionInfo.new(session_id, owner=self._prefix + caller.name, workspace=self._workspace)
            async with self._one_more(caller.name):
                await self.agent.store.create(info)
        return await self.info(caller, session_id)

    async def fork(self, caller: Caller, session_id: str, name: str | None, at: int | None) -> SessionInfo:
        """The copy belongs to the owner of the original."""
        info = await self._top_level(caller, session_id)
        async with self._one_more(self.owner_of(info) or ""):
            copy = await (await self._session(info)).fork(name, at)
        return await copy.info()

    async def delete(self, caller: Caller, session_id: str) -> None:
        await self.agent.delete((await self._top_level(caller, session_id)).id)

    @contextlib.asynccontextmanager
    async def _one_more(self, owner: str) -> AsyncIterator[None]:
        ahead = self._being_made[owner]
        self._being_made[owner] += 1
        try:
            stored = await self.agent.store.count(Selection(Shelf(self._prefix + owner, self._workspace)))
            if stored + ahead >= self.limits.sessions:
                raise TooManyError(f"{owner!r} has {self.limits.sessions:,} sessions, which is the limit. Delete some.")
            yield
        finally:
            self._being_made -= Counter([owner])

    # Their turns

    async def send(
        self,
        caller: Caller,
        session_id: str,
        prompt: Prompt,
        *,
        when: Literal["next", "steer"] = "next",
        origin: Literal["user", "event"] = "user",
        key: str | None = None,
    ) -> Accepted:
        """As `Session.send`. It returns once the input is stored."""
        parts_of(prompt)
        if key is not None and not (key.isprintable() and 0 < len(key) <= MAX_KEY_CHARS):
            raise UsageError(f"A key is 1 to {MAX_KEY_CHARS} printable characters.")
        submission = Submission(prompt, when, origin, key or new_id())
        session = await self._with_deps(await self._top_level(caller, session_id))
        async with self._sending.setdefault(session_id, asyncio.Lock()):
            after = await session.between_turns(lambda control: self._admit(control, submission.input_id))
            self._require_open()
            return Accepted(await self.dispatcher.send(session, submission), submission.input_id, after)

    async def _admit(self, control: Control, input_id: str) -> int:
        """Check that there is room in the queue, and return the seq after which the input's turn is to be found."""
        log = control.log
        if turn_id := log.state.inputs.get(input_id):
            return next(entry.seq for entry in await log.store.read(log.id) if entry.turn_id == turn_id) - 1
        seq, queued = log.state.seq, [mail.id for mail in await log.store.inbox(log.id) if isinstance(mail, Input)]
        if len(queued) >= self.limits.queue and input_id not in queued:
            raise TooManyError(
                f"{len(queued)} inputs are waiting in this session, which is the limit. Wait, or cancel."
            )
        return seq

    async def cancel(self, caller: Caller, session_id: str) -> Result | None:
        """As `Session.cancel`: queued inputs come back in the result."""
        return await (await self._session(await self._top_level(caller, session_id))).cancel()

    async def answer(
        self,
        caller: Caller,
        session_id: str,
        question_id: str,
        *,
        allow: bool | None = None,
        always: bool = False,
        text: str = "",
        arguments: dict[str, Any] | None = None,
    ) -> None:
        """Store an answer. The turn goes on by itself once no question holds it up."""
        session = await self._with_deps(await self._top_level(caller, session_id))
        question = await session.between_turns(lambda control: control.question(question_id))
        require_authority(caller, question, allow)
        await session.answer(question_id, allow=allow, always=always, text=text, arguments=arguments)
        await self.dispatcher.wake(session)

    async def resume(self, caller: Caller, session_id: str) -> None:
        """Try again a turn that failed or ran out of budget."""
        session = await self._with_deps(await self._top_level(caller, session_id))
        if not await session.between_turns(_is_resumable):
            raise UsageError(f"Session {session_id!r} has no unfinished turn. Send it a prompt.")
        await self.dispatcher.wake(session, retry=True)

    async def subscribe(
        self, caller: Caller, session_id: str, after: int, *, follow: bool = True, replay_deltas: bool = False
    ) -> Subscription:
        """The entries after a seq, and then live events. Use it in a `with` block.

        Without `follow` it ends once the session is at rest. `replay_deltas` adds the start of an unfinished reply.
        """
        session = await self.open(caller, session_id)
        own = self._subscriptions[caller.name]
        if len(own) >= self.limits.streams:
            raise TooManyError(f"This token has {len(own):,} open streams, which is the limit. Close some.")
        own.add(subscription := Subscription(session, follow=follow, on_close=own.discard))
        try:
            await subscription.start(after, replay_deltas=replay_deltas)
        except BaseException:
            subscription.close()
            raise
        return subscription


def require_authority(caller: Caller, question: Question, allow: bool | None) -> None:
    if question.widens and not caller.admin and allow is not False:
        raise ForbiddenError("This call would reach past the agent's bounds. Deny it, or ask an admin to allow it.")


async def _has_front_end(control: Control) -> bool:
    """Its records may still be in the inbox, behind a running turn."""
    log = control.log
    posted = [mail.entry for mail in await log.store.inbox(log.id) if isinstance(mail, Decision)] if log.owned else []
    return CLIENT in log.state.records or CLIENT in (each.filed_under for each in posted if isinstance(each, Record))


async def _is_resumable(control: Control) -> bool:
    return control.log.state.turn is not None and control.log.state.turn.resumable
