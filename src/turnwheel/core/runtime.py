"""An agent while it is open: its resources, and the sessions that this process has in hand."""

import asyncio
import contextlib
import os
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any

from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending
from turnwheel.core.errors import SessionNotFoundError, StoreError, UsageError
from turnwheel.core.log import POLL_SECONDS, Log
from turnwheel.core.runner import Runner
from turnwheel.core.session import Session
from turnwheel.core.store import SessionInfo
from turnwheel.core.text import new_id


class Runtime:
    """One task holds every resource, so they are released in order even if the event loop just shuts down."""

    def __init__(self, agent: Definition, after: "Runtime | None") -> None:
        self.agent = agent
        self.loop = asyncio.get_running_loop()
        self.opened = _uncancellable_future()
        self.closed = _uncancellable_future()
        self.closing = False
        self._process = os.getpid()
        self._close_wanted = asyncio.Event()
        self._runners: weakref.WeakValueDictionary[tuple[str, float], Runner] = weakref.WeakValueDictionary()
        self._recent: deque[Runner] = deque(maxlen=16)  # so that a session's next turn does not read its log again
        self._running: dict[str, Runner] = {}
        self.deps: dict[str, tuple[object, Any]] = {}
        """Those that are kept, by session id, each with the key of the session that it was given for."""
        self._keeper = self.loop.create_task(self._keep(after.closed if after else None), name="turnwheel agent")
        self._keeper.add_done_callback(self._finished)

    @property
    def is_inherited(self) -> bool:
        """It belongs to the process that this one was forked from."""
        return self._process != os.getpid()

    def _is_open(self) -> bool:
        return not self.closing

    def require_open(self) -> None:
        if (self.closing and self.closed.done()) or self.loop.is_closed():
            raise UsageError("The agent of this session has been closed. Use a session inside `async with agent:`.")
        if self.is_inherited:
            raise UsageError(
                "This process was forked while the agent was open, and cannot share its connections. "
                "Open the agent after the fork, or make a new one."
            )

    def close(self) -> None:
        """Begin to close, from any thread. Running turns are suspended."""
        self.closing = True
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._close_wanted.set)

    async def session(
        self, agent: Definition, session_id: str | None, *, deps: Any, owner: str | None, create: bool, keep_deps: bool
    ) -> Session[Any, Any]:
        """`agent` is this one or a copy of it. With `keep_deps`, whoever opens the session without any gets these."""
        session_id = new_id() if session_id is None else session_id
        info, is_new = await agent.store.info(session_id), False
        if info is None and create:
            workspace = str(agent.workspace.root) if agent.workspace else None
            is_new = await agent.store.create(SessionInfo.new(session_id, owner=owner, workspace=workspace))
            info = await agent.store.info(session_id)
        if info is None or owner not in (None, info.owner):
            raise SessionNotFoundError(session_id)
        key = (info.id, info.created_at)  # a session that was deleted and made again is another session
        runner = self._runners.get(key)
        if runner is None:
            log = Log(agent.store, info.id, self.agent.secrets)
            runner = self._runners[key] = Runner(self.agent, log, self._running, self._is_open)
            self._recent.append(runner)
        if not is_new:
            await runner.log.refresh()
        kept_for, kept = self.deps.get(info.id, (None, None))
        if deps is not None and keep_deps and not agent.store.forgets:
            self.deps[info.id] = (key, deps)
        return Session(self, agent, runner, kept if deps is None and kept_for == key else deps)

    async def _keep(self, earlier: Future[None] | None) -> None:
        if earlier:
            await asyncio.wrap_future(earlier)
        async with contextlib.AsyncExitStack() as resources:
            resources.push_async_callback(self.agent.store.close)
            await self.agent.open(resources)
            resources.push_async_callback(self._suspend_all)
            self.opened.set_result(None)
            while not self._close_wanted.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._close_wanted.wait()
                await self._announce_mail()

    async def _announce_mail(self) -> None:
        """One query finds what other processes have posted, however many turns are running."""
        if not self._running:
            return
        with contextlib.suppress(StoreError):  # each turn will meet the fault itself, and report it
            for session_id in await self.agent.store.sessions_with_mail():
                if (runner := self._running.get(session_id)) and runner.turn:
                    runner.turn.mail_arrived()

    async def _suspend_all(self) -> None:
        self.closing = True
        while tasks := [runner.task for runner in self._running.values() if runner.task and not runner.task.done()]:
            for runner in self._running.values():
                if runner.turn:
                    runner.turn.stop(Ending("suspended", cause="shutdown"))
            await asyncio.wait(tasks)

    def _finished(self, keeper: "asyncio.Task[None]") -> None:
        self.closing = True
        error = None if keeper.cancelled() else keeper.exception()
        if not self.opened.done():
            self.opened.set_exception(error or UsageError("The agent was closed while it was opening."))
        elif error:
            self.loop.call_exception_handler({"message": "An agent did not close cleanly", "exception": error})
        self.closed.set_result(None)


def _uncancellable_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
