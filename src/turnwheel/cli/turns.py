"""`run` and `resume`: one turn, with signals and standard input as its controls."""

import asyncio
import fcntl
import os
import shlex
import sys
import termios
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial

from turnwheel.agent import Agent
from turnwheel.cli.chat.attachments import attached
from turnwheel.cli.controls import Controls
from turnwheel.cli.output import Printer, print_text
from turnwheel.cli.session_lookup import earlier_session, existing_session, opened_store, require_free
from turnwheel.cli.setup import Flags, Setup, require_some_command, stored_agent
from turnwheel.cli.signals import handle_stop_signals
from turnwheel.cli.terminal import say
from turnwheel.core.errors import UsageError
from turnwheel.core.events import Event, Outcome, Result
from turnwheel.core.files import decode_text
from turnwheel.core.inbox import Input
from turnwheel.core.log import Log
from turnwheel.core.model import DEFAULT_MODEL
from turnwheel.core.prompts import MAX_PROMPT_CHARS, parts_of
from turnwheel.core.secrets import Secrets
from turnwheel.core.session import Session
from turnwheel.core.store import Store
from turnwheel.core.text import fenced
from turnwheel.core.turn import Turn
from turnwheel.extensions.permissions import READING_MODES
from turnwheel.extensions.telemetry import CHANNEL
from turnwheel.views.calls import CallViews
from turnwheel.views.figures import counted

CARRY_OUT = "The plan is approved. Carry it out."
EXIT_STATUS: dict[Outcome, int] = {
    "completed": 0,
    "failed": 1,
    "no_answer": 1,
    "max_steps": 3,
    "budget_exhausted": 3,
    "deadline": 3,
    "stalled": 3,
    "waiting": 4,
    "cancelled": 130,
    "suspended": 143,
}


async def run(prompt: str, flags: Flags, *, piped: bool = False) -> int:
    text = _read_input(flags) if prompt == "-" else prompt
    data = _read_input(flags) if piped else ""
    if piped and not data.strip():
        say("Standard input was empty. To include what a command writes to standard error, add 2>&1.")
    elif prompt != "-" and not piped and flags.input_format == "text" and _input_is_waiting():
        say("Standard input was left unread. To include it, put - after the prompt.")

    async def complete(agent: Agent, setup: Setup) -> str:
        is_shortcut = text.startswith("/") and flags.origin == "user"
        shortcut = await _shortcut_in(text, agent, setup) if is_shortcut else ""
        return text + shortcut + (attached("standard input", fenced(data, "stdin")) if data.strip() else "")

    return await _run(text + data, complete, flags, offers_to_go_on=True)


async def review(focus: str, base: str | None, flags: Flags) -> int:
    from turnwheel.cli.reviews import NO_CHANGES, request_for_review

    async def complete(agent: Agent, _: Setup) -> str | None:
        if not (request := await request_for_review(agent, focus, base)):
            say(NO_CHANGES)
        return request

    if flags.mode not in (None, *READING_MODES):
        say(f"A review writes nothing, so its mode is plan, not {flags.mode}.")
    return await _run("Review", complete, replace(flags, mode="read-only" if flags.mode == "read-only" else "plan"))


async def _run(
    draft: str,
    complete: Callable[[Agent, Setup], Awaitable[str | None]],
    flags: Flags,
    *,
    offers_to_go_on: bool = False,
) -> int:
    """`draft` is checked before anything is opened. `complete` gives the prompt, or None if there is nothing to do."""
    parts_of(draft, attachments := flags.read_attachments())
    variables = flags.read_variables()
    async with opened_store() as store:
        earlier = await earlier_session(store, flags)
        if earlier and not flags.fork_session:
            require_free(earlier)
        setup = Setup.for_new_turn(flags, await store.settings(earlier.id) if earlier else None)
        agent = setup.agent(store)
        agent.model.check()
        agent.definition.check_variables(variables)
        async with agent:
            await require_some_command(agent, setup)
            if (text := await complete(agent, setup)) is None:
                return 0
            session = await agent.session(earlier.id if earlier else flags.session_id)
            if flags.fork_session:
                session = await session.fork()
            await store.save_settings(session.id, setup.stored())
            queued = await _queued_turns(store, session.id) if earlier else ()
            send = partial(session.send, [*attachments, text], origin=flags.origin, variables=variables)
            status = await _attend(session, flags, send, queued)
            if offers_to_go_on and not status and agent.permissions.mode == "plan":
                go_on = ["turnwheel", "run", "-r", session.id, "--mode", "workspace-write", CARRY_OUT]
                say(f"To approve the plan: {shlex.join(go_on)}")
            return status


async def _shortcut_in(prompt: str, agent: Agent, setup: Setup) -> str:
    """What `/NAME` stands for. An unknown word stays text, since a prompt may start with a path."""
    from turnwheel.cli.shortcuts import SLASH, rehearse, shortcuts_of

    if not (setup.adopts and (slash := SLASH.fullmatch(prompt.rstrip()))):
        return ""
    shortcut = (await shortcuts_of(await rehearse(agent.definition), adopts=True)).get(slash[1])
    return attached(f"{shortcut.kind} {slash[1]}", await shortcut.filled_with(slash[2] or "")) if shortcut else ""


async def resume(session_id: str, flags: Flags) -> int:
    async with opened_store() as store:
        require_free(await existing_session(store, session_id))
        if result := await _final_result(store, session_id):
            printer = Printer(flags.output_format, lambda: None)
            printer.put(result)
            printer.finish()
            return EXIT_STATUS[result.outcome]
        setup = Setup.for_resume(flags, await store.settings(session_id))
        async with setup.agent(store) as agent:
            agent.model.check()
            session = await agent.session(session_id, create=False)
            await store.save_settings(session_id, setup.stored())
            if flags.model and session.model_name != DEFAULT_MODEL:
                await session.switch_model(DEFAULT_MODEL)
            redefine = bool(flags.sets or flags.agent or flags.json_schema or flags.model or flags.mode)
            return await _attend(session, flags, partial(session.resume, redefine=redefine, compact=flags.compact))


async def compact(session_id: str) -> None:
    async with opened_store() as store:
        await existing_session(store, session_id)
        async with await stored_agent(store, session_id) as agent:
            session = await agent.session(session_id, create=False)
            before = len(await store.read(session_id))
            await session.compact()
            views = CallViews()
            for entry in await store.read(session_id, before):
                print_text(entry, views.add(entry))
            if session.state != "idle":
                say("The history will be compacted before the turn's next request.")


async def _queued_turns(store: Store, session_id: str) -> set[str]:
    """Of the prompts that an earlier process accepted and never reached. They run before any new one."""
    return {mail.turn_id for mail in await store.inbox(session_id) if isinstance(mail, Input) and mail.when == "next"}


async def _final_result(store: Store, session_id: str) -> Result | None:
    """With nothing to finish, no model or settings are needed."""
    await (log := Log(store, session_id, Secrets())).refresh()
    turn, inbox = log.state.turn, await store.inbox(session_id)
    return turn.result if turn and not turn.resumable and not inbox else None


def _input_is_waiting() -> bool:
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:  # it is closed, or is a device
        return False


def _read_input(flags: Flags) -> str:
    if flags.input_format == "stream-json":
        raise UsageError("Standard input cannot hold both the prompt and stream-json. Give the prompt as an argument.")
    data = sys.stdin.buffer.read(4 * MAX_PROMPT_CHARS + 1) if sys.stdin else b""
    try:
        return decode_text(data)
    except ValueError:  # a log or a diff with stray bytes in it is still worth reading
        return data.decode(errors="replace")


async def _attend(
    session: Session, flags: Flags, begin: Callable[[], Awaitable[Turn]], queued: Collection[str] = ()
) -> int:
    """Print the turn, with those that were queued before it, and any that a late steer starts after it."""
    CHANNEL.set("cli")
    controls = Controls(session)
    printer = Printer(flags.output_format, partial(controls.post, partial(session.suspend, "closed pipe")))
    handle_stop_signals(controls.on_signal)
    printed = set(queued)
    try:
        first = await begin()
        obeying = asyncio.create_task(controls.obey())
        if flags.input_format == "stream-json":
            threading.Thread(target=controls.read_input, daemon=True).start()
        if queued:
            say(f"The session has {counted(len(queued), 'earlier prompt')} still to run, before this one.")
            async for event in _events_before(first, session, queued):
                printer.put(event)
        turn: Turn | None = first
        while turn:
            async for event in turn:
                printer.put(event)
            result = await turn
            printed.add(result.turn_id)
            turn = await turn.following() or await controls.late_turn(printed)
        obeying.cancel()
    finally:
        await asyncio.to_thread(printer.finish)
    return EXIT_STATUS[result.outcome]


async def _events_before(turn: Turn, session: Session, queued: Collection[str]) -> AsyncIterator[Event]:
    async for event in session.events():
        withdraws_it = isinstance(event, Result) and any(each.turn_id == turn.id for each in event.undelivered)
        if event.turn_id == turn.id or withdraws_it:
            return  # from here on, the turn's own handle gives them
        if event.turn_id in queued:
            yield event
