"""Runs the driver in a task of its own, so that the turn can be ended whatever that task is doing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from turnwheel.core.context import TurnContext, is_cut_off
from turnwheel.core.control import cancel_children
from turnwheel.core.driver import drive
from turnwheel.core.ending import Ending, EndTurn, checked_report, close_calls, mail_closed_by, partial_reply, result_of
from turnwheel.core.errors import StoreError, UsageError, describe, log_bug
from turnwheel.core.model import ModelError

GRACE_SECONDS = 5.0


async def supervise(turn: TurnContext, *, keep_prompt: bool) -> None:
    """Drive the turn until its result is stored. Only StoreError and this task's own cancellation escape."""
    work = asyncio.create_task(_work(turn, keep_prompt=keep_prompt), name=f"turnwheel turn {turn.id}")
    work.add_done_callback(lambda _: turn.attention.set())
    try:
        try:
            await _watch(turn, work)
        except asyncio.CancelledError:  # the event loop is shutting down
            turn.stop(Ending("suspended", cause="shutdown"))
            await _end(turn, work)
            raise
        await _end(turn, work)
    finally:
        _abandon(turn, work)


def _work(turn: TurnContext, *, keep_prompt: bool) -> Coroutine[Any, Any, Ending]:
    work, around = partial(_as_each_agent, turn, keep_prompt), turn.agent.around_work
    return _settled(turn, partial(around, work) if around else work)


async def _as_each_agent(turn: TurnContext, keep_prompt: bool) -> Ending:
    cause = "the agent's definition changed"
    while True:
        proceed: Callable[[], Awaitable[Ending]] = partial(_drive, turn)
        for extension in reversed(turn.seams.around_turn):
            proceed = partial(_settled, turn, partial(extension.around_turn, turn, proceed))
        await turn.configure(cause, keep_prompt=keep_prompt)
        ending = await proceed()
        if not ending.successor or turn.stopping:
            return ending
        turn.become(ending.successor)
        cause, keep_prompt = f"{ending.successor} took over", False


async def _drive(turn: TurnContext) -> Ending:
    """If the driver sees a stop by itself, the cancel for that stop must not land in the extensions' cleaning up."""
    ending = await _settled(turn, partial(drive, turn))
    if ending is turn.stopping:
        turn.cancel_signal.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)  # a store may have held one back
    return ending


async def _settled(turn: TurnContext, work: Callable[[], Awaitable[Ending]]) -> Ending:
    """However the work ends, as an ending."""
    try:
        return await work()
    except EndTurn as end:
        return end.ending
    except ModelError as error:
        return Ending.because("failed", error.code, str(error), error.attempts)
    except UsageError as error:
        return Ending.because("failed", "bad_configuration", str(error))
    except StoreError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and ((task and task.cancelling()) or is_cut_off(turn)):
            raise  # otherwise it comes from something that the turn awaited, and is a fault like any other
        log_bug("A turn", error, turn.secrets.scrub)
        return Ending.because("failed", "internal_error", describe(error)[:1000])


async def _watch(turn: TurnContext, work: "asyncio.Task[Ending]") -> None:
    """Wait until the work ends or has to."""
    while not (work.done() or turn.stopping):
        await _attend(turn)
    if _awaits_tools(turn):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                while _awaits_tools(turn) and not work.done():
                    await _attend(turn)


def _awaits_tools(turn: TurnContext) -> bool:
    """A suspension lets running tools finish: what they did would otherwise be unknown when the turn resumes."""
    return bool(turn.running_calls and turn.stopping and turn.stopping.pauses)


async def _attend(turn: TurnContext) -> None:
    await turn.attention.wait()
    turn.attention.clear()
    await turn.read_inbox()


async def _end(turn: TurnContext, work: "asyncio.Task[Ending]") -> None:
    if not work.done():
        if not turn.cancel_signal.is_set():
            turn.cancel_signal.set()
            work.cancel()
        had_its_grace = _awaits_tools(turn)
        await asyncio.wait([work], timeout=GRACE_SECONDS / 5 if had_its_grace else GRACE_SECONDS)
    turn.closed = True
    if not work.done():
        await turn.log.refresh()  # which waits for any write that it has begun
    ending = _ending_of(work)
    await turn.note_any_jump()
    inbox = await turn.read_inbox()
    if turn.stopping and not (ending and turn.stopping.pauses and not ending.pauses):  # done beats suspended
        ending = turn.stopping
    ending = ending or Ending("suspended", cause="shutdown")

    if ending.is_final and turn.progress.children:
        await cancel_children(turn.log, turn.agent)
    if not ending.pauses:
        await turn.log.append(*close_calls(turn.progress, ending, turn.running_calls))
        if (text := "".join(turn.partial_text)).strip():
            await turn.log.append(partial_reply(text))
    report, notices = checked_report(turn.report)
    if notices:
        await turn.log.append(*notices)
    closed = mail_closed_by(ending, inbox)
    await turn.log.append(result_of(turn.progress, ending, closed, **report), consume=closed)


def _ending_of(work: "asyncio.Task[Ending]") -> Ending | None:
    """Until a cancelled task is asked, it keeps its traceback, which holds the whole session in a cycle."""
    try:
        return work.result() if work.done() else None
    except asyncio.CancelledError:
        return None


def _abandon(turn: TurnContext, work: "asyncio.Task[Ending]") -> None:
    turn.closed = True
    if not work.done():
        turn.cancel_signal.set()
        work.cancel()
