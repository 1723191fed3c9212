"""`run` and `resume`: one turn, with signals and standard input as its controls."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from turnwheel.cli.output import Printer, print_text
from turnwheel.cli.setup import Flags, Setup, require_some_command
from turnwheel.cli.terminal import say
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, TurnwheelError, UsageError
from turnwheel.core.events import Outcome, Result
from turnwheel.core.files import decode_text
from turnwheel.core.log import Log
from turnwheel.core.parts import Image
from turnwheel.core.secrets import Secrets
from turnwheel.core.session import MAX_PROMPT_CHARS, Session, split_prompt
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.turn import Turn
from turnwheel.extensions.telemetry.settings import CHANNEL
from turnwheel.manifest.home import store_path
from turnwheel.stores import open_store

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


async def run(prompt: str, flags: Flags) -> int:
    text = _read_prompt(flags) if prompt == "-" else prompt
    images = [Image.from_file(path) for path in flags.images]
    split_prompt(text, images)
    variables = flags.read_variables()
    store = open_store(store_path())
    earlier = await earlier_session(store, flags)
    if earlier and not flags.fork_session:
        require_free(earlier)
    setup = Setup.for_new_turn(flags, await store.settings(earlier.id) if earlier else None)
    agent = setup.agent(store)
    agent.model.check()
    agent.definition.check_variables(variables)
    async with agent:
        await require_some_command(agent, setup)
        session = await agent.session(earlier.id if earlier else flags.session_id)
        if flags.fork_session:
            session = await session.fork()
        await store.save_settings(session.id, setup.stored())
        send = partial(session.send, text, images=images, origin=flags.origin, variables=variables)
        return await _attend(session, flags, send)


async def resume(session_id: str, flags: Flags) -> int:
    store = open_store(store_path())
    require_free(await _existing(store, session_id))
    if result := await _final_result(store, session_id):
        (printer := Printer(flags.output_format, lambda: None)).put(result)
        printer.finish()
        return EXIT_STATUS[result.outcome]
    setup = Setup.for_resume(flags, await store.settings(session_id))
    async with setup.agent(store) as agent:
        agent.model.check()
        session = await agent.session(session_id, create=False)
        await store.save_settings(session_id, setup.stored())
        if flags.model and session.model_name != "default":
            await session.switch_model("default")
        redefine = bool(flags.sets or flags.agent or flags.json_schema or flags.model or flags.mode)
        return await _attend(session, flags, partial(session.resume, redefine=redefine, compact=flags.compact))


async def compact(session_id: str) -> None:
    store = open_store(store_path())
    await _existing(store, session_id)
    async with Setup.for_resume(Flags(), await store.settings(session_id)).agent(store) as agent:
        session = await agent.session(session_id, create=False)
        before = len(await store.read(session_id))
        await session.compact()
        for entry in await store.read(session_id, before):
            print_text(entry)
        if session.state != "idle":
            say("The history will be compacted before the turn's next request.")


async def _final_result(store: Store, session_id: str) -> Result | None:
    """With nothing to finish, no model or settings are needed."""
    await (log := Log(store, session_id, Secrets())).refresh()
    turn, inbox = log.state.turn, await store.inbox(session_id)
    await store.close()
    return turn.result if turn and not turn.resumable and not inbox else None


def _read_prompt(flags: Flags) -> str:
    if flags.input_format == "stream-json":
        raise UsageError("Standard input cannot hold both the prompt and stream-json. Give the prompt as an argument.")
    data = sys.stdin.buffer.read(4 * MAX_PROMPT_CHARS + 1)
    try:
        return decode_text(data)
    except ValueError:  # a log or a diff with stray bytes in it is still worth reading
        return data.decode(errors="replace")


async def earlier_session(store: Store, flags: Flags) -> SessionInfo | None:
    if sum(map(bool, (flags.session_id, flags.resume, flags.latest))) > 1:
        raise UsageError("Choose one of --session-id, --resume and --continue.")
    if flags.resume is not None:
        return await _existing(store, flags.resume)
    if flags.latest:
        if latest := next(iter(await own_sessions(store, Path.cwd().resolve())), None):
            return latest
        raise UsageError("This folder has no session to continue. Leave out --continue to start one.")
    info = await store.info(flags.session_id) if flags.session_id else None
    if flags.fork_session and info is None:
        raise UsageError("--fork-session needs a session to copy. Name one with --resume ID or --continue.")
    return info


async def own_sessions(store: Store, workspace: Path) -> list[SessionInfo]:
    """The user's in that folder, latest first. A child is its parent's, and one with an owner is a server's."""
    stored = await store.sessions()
    return [info for info in stored if info.workspace == str(workspace) and not (info.is_child or info.owner)]


async def _existing(store: Store, session_id: str) -> SessionInfo:
    if info := await store.info(session_id):
        return info
    raise SessionNotFoundError(session_id)


def require_free(info: SessionInfo) -> None:
    """The session would refuse too, but only after this run had replaced its owner's settings."""
    if info.is_child:
        raise UsageError(f"Session {info.id!r} is a child, and runs only under its parent, {info.parent!r}.")
    if info.state == "running" and not info.interrupted:
        raise SessionBusyError(info.id)


async def _attend(session: Session, flags: Flags, begin: Callable[[], Awaitable[Turn]]) -> int:
    """Print the turn, and any that a late steer starts after it."""
    CHANNEL.set("cli")
    controls = _Controls(session)
    printer = Printer(flags.output_format, partial(controls.post, partial(session.suspend, "closed pipe")))
    controls.handle_signals()
    printed: set[str] = set()
    try:
        turn: Turn | None = await begin()
        obeying = asyncio.create_task(controls.obey())
        if flags.input_format == "stream-json":
            threading.Thread(target=controls.read_input, daemon=True).start()
        while turn:
            async for event in turn:
                printer.put(event)
            result = await turn
            printed.add(result.turn_id)
            turn = await turn.following() or await controls.late_turn(printed)
        obeying.cancel()
    finally:
        await asyncio.to_thread(printer.finish)
    return 141 if printer.pipe_closed else EXIT_STATUS[result.outcome]


class _Controls:
    """Signals and lines of standard input, carried out in the order that they came."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._orders: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue()
        self._steered: Turn | None = None
        self._signalled = False

    def post(self, order: Callable[[], Awaitable[object]]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._orders.put_nowait, order)

    async def obey(self) -> None:
        while True:
            order = await self._orders.get()
            try:
                await order()
            except TurnwheelError as error:
                say(f"turnwheel: {error}")
            finally:
                self._orders.task_done()

    async def late_turn(self, printed: set[str]) -> Turn | None:
        """A turn started by a steer that came just as the last one ended."""
        await self._orders.join()
        return self._steered if self._steered and self._steered.id not in printed else None

    def handle_signals(self) -> None:
        # Not the event loop's handlers: a second Ctrl-C must work even if the loop is stuck.
        def handle(number: int, _: object) -> None:
            if self._signalled and number == signal.SIGINT:
                os._exit(130)
            self._signalled = True
            stop = self._session.cancel if number == signal.SIGINT else self._session.suspend
            self.post(partial(self._stop, stop, signal.Signals(number).name))

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
                signal.signal(number, handle)

    async def _stop(self, stop: Callable[[str], Awaitable[Result | None]], cause: str) -> None:
        self._signalled = True
        await stop(cause)

    async def _steer(self, text: str) -> None:
        if self._signalled:
            say(f"Not delivered: {text}")
        else:
            self._steered = await self._session.send(text, when="steer")

    def read_input(self) -> None:
        # Not sys.stdin, whose lock a daemon thread must not hold as the interpreter exits.
        with open(0, "rb", closefd=False) as lines:
            for line in filter(bytes.strip, iter(partial(lines.readline, 4 * MAX_PROMPT_CHARS), b"")):
                try:
                    self.post(self._order(json.loads(line)))
                except (ValueError, RecursionError):
                    say(f"turnwheel: ignored a line that is not a steer, cancel or switch: {line.strip()[:80]!r}")

    def _order(self, line: Any) -> Callable[[], Awaitable[object]]:
        match line:
            case {"type": "steer", "text": str(text)}:
                return partial(self._steer, text)
            case {"type": "cancel"}:
                return partial(self._stop, self._session.cancel, "user")
            case {"type": "switch"}:
                cap = line.get("max_output_tokens")
                return partial(self._session.switch_model, line.get("model"), max_output_tokens=cap)
        raise ValueError(line)
