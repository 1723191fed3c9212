"""Waiting across threads, event loops and tasks."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """For awaiting work that must run on `loop`, from that loop or any other."""
    if asyncio.get_running_loop() is loop:
        return work
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


_Job = Callable[[], Callable[[], None]]
"""Does the work, and returns the function that hands over its outcome."""
_IDLE_SECONDS = 60
_idle: list[SimpleQueue[_Job]] = []
os.register_at_fork(after_in_child=_idle.clear)


def start_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """Run it on the last thread used, if that is free, since code such as Django's keeps connections by thread.

    These are daemons and have no upper number, unlike an executor's. So one that never returns can be abandoned.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def job() -> Callable[[], None]:
        try:
            return partial(future.set_result, context.run(function))
        except StopIteration as error:  # which an asyncio future refuses to hold
            return partial(future.set_exception, RuntimeError(repr(error)))
        except BaseException as error:  # noqa: BLE001 - raised again in the task that waits
            return partial(future.set_exception, error)

    try:
        jobs = _idle.pop()
    except IndexError:
        threading.Thread(
            target=_serve, args=(jobs := SimpleQueue[_Job](),), name="turnwheel worker", daemon=True
        ).start()
    jobs.put(job)
    return asyncio.wrap_future(future)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        try:
            hand_over = jobs.get(timeout=_IDLE_SECONDS)()
        except Empty:
            with contextlib.suppress(ValueError):  # unless it has just been taken
                _idle.remove(jobs)
                return
        else:
            _idle.append(jobs)  # first, so that the next call finds it
            hand_over()
            del hand_over


async def call_user_function(function: Callable[[], Any], *, is_async: bool, outlast_cancel: bool = False) -> Any:
    """Call sync or async code without blocking the loop.

    A thread cannot be cancelled. With `outlast_cancel`, the first cancel waits for it and the second abandons it.
    """
    if is_async:
        return await function()
    thread = start_thread(function)
    try:
        value = await (asyncio.shield(thread) if outlast_cancel else thread)
    except asyncio.CancelledError:
        if not outlast_cancel:
            raise
        value = await thread
    return await value if inspect.isawaitable(value) else value


async def call_with(function: Callable[..., Any], *arguments: Any) -> Any:
    return await call_user_function(partial(function, *arguments), is_async=is_async_callable(function))


def is_async_callable(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def first_of(*waits: Any) -> None:
    """Wait for one of some futures and coroutines. The coroutines are then cancelled."""
    with contextlib.ExitStack() as started:
        futures = [asyncio.ensure_future(each) for each in waits]
        for future in set(futures) - set(waits):
            started.callback(future.cancel)
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
