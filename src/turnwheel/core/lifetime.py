"""Opening an agent for its first user and closing it after its last, on whichever threads they are."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Coroutine
from typing import Any, TypeVar

from turnwheel.core.definition import Definition
from turnwheel.core.errors import UsageError
from turnwheel.core.runtime import Runtime
from turnwheel.core.supervisor import GRACE_SECONDS

T = TypeVar("T")


class Lifetime:
    def __init__(self, agent: Definition) -> None:
        self._agent = agent
        self._runtime: Runtime | None = None
        self._holders: Counter[asyncio.AbstractEventLoop] = Counter()
        self._lock = threading.Lock()

    async def hold(self) -> Runtime:
        return await self._open(again=True)

    async def current(self) -> Runtime:
        """The open runtime. If there is none, one opens that stays until `close` or the end of the event loop."""
        return await self._open(again=False)

    async def _open(self, *, again: bool) -> Runtime:
        with self._lock:
            runtime = self._runtime
            if runtime is None or runtime.loop.is_closed() or runtime.closing:
                runtime = Runtime(self._agent, runtime if runtime and not runtime.loop.is_closed() else None)
                self._runtime, self._holders, again = runtime, Counter(), True
            self._holders[asyncio.get_running_loop()] += again
        try:
            if not runtime.opened.done():
                await asyncio.wrap_future(runtime.opened)
            runtime.opened.result()
        except BaseException:
            if again:
                await self.release(runtime)
            raise
        return runtime

    async def release(self, runtime: Runtime | None = None) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            runtime = runtime or self._runtime
            if runtime is None or runtime is not self._runtime:
                return
            self._holders[loop] -= 1
            if self._holders.total() <= 0:
                runtime.close()
            # Users on other threads depend on this loop, so its last user stays until they have gone.
            depended_on = loop is runtime.loop and not self._holders[loop] and loop not in _loops.values()
        if runtime.closing or depended_on:
            await asyncio.wrap_future(runtime.closed)

    async def close(self) -> None:
        if (runtime := self._runtime) and not runtime.loop.is_closed():
            runtime.close()
            await asyncio.wrap_future(runtime.closed)


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine for code that has no event loop. All such callers share one loop, on a thread of its own."""
    if asyncio._get_running_loop():
        work.close()
        raise UsageError("run_sync would block the running event loop. Use `await agent.run(...)` here.")
    with _loops_lock:
        loop = _loops.get(os.getpid())  # a forked child has the parent's loop, but not its thread
        if loop is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="turnwheel", daemon=True).start()
    unwound = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            unwound.set()

    future = asyncio.run_coroutine_threadsafe(watched(), loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        unwound.wait(2 * GRACE_SECONDS)  # for the cancel to be stored; a second Ctrl-C ends this wait
        raise
