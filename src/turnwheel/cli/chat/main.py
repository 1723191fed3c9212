"""The chat from start to end. However it ends, a running turn is suspended and the terminal is left as it was found."""

import asyncio
import contextlib
import shlex
import signal
import termios
from functools import partial
from pathlib import Path

from turnwheel import __version__
from turnwheel.cli.chat.chat import Chat
from turnwheel.cli.chat.dispatch import Interpreter
from turnwheel.cli.chat.drawing import line, note, warning
from turnwheel.cli.chat.keys import Keyboard
from turnwheel.cli.chat.session_commands import sessions_here
from turnwheel.cli.chat.startup import DeclinedError
from turnwheel.cli.chat.stderr import caught_errors
from turnwheel.cli.session_lookup import earlier_session, opened_store
from turnwheel.cli.setup import Flags
from turnwheel.cli.signals import call_soon
from turnwheel.cli.terminal import from_home
from turnwheel.cli.turns import EXIT_STATUS
from turnwheel.core.copies import fork
from turnwheel.core.store import SessionInfo
from turnwheel.extensions.telemetry import CHANNEL

_SUSPENDED = EXIT_STATUS["suspended"]


async def chat(prompt: str | None, flags: Flags) -> int:
    CHANNEL.set("chat")
    async with opened_store() as store:
        earlier = await earlier_session(store, flags)
        chat = Chat(store, flags)
        if earlier and flags.fork_session:
            earlier = await store.info(await fork(store, earlier, None, None))
        try:
            with caught_errors(chat.on_stray_row):
                return await _attend(chat, earlier, prompt)
        finally:
            await asyncio.sleep(0)  # for the last of standard error
            _say_goodbye(chat)
            chat.screen.restore()


async def _attend(chat: Chat, earlier: SessionInfo | None, prompt: str | None) -> int:
    screen, interpreter, loop = chat.screen, Interpreter(chat), asyncio.get_running_loop()
    screen.draft.suggest = interpreter.suggest
    loop.set_exception_handler(
        lambda _, context: chat.report(context.get("exception") or Exception(context["message"]))
    )
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: call_soon(loop, partial(chat.quit, _SUSPENDED)))
    screen.print(line(("Turnwheel", "bold"), (f" {__version__} in {from_home(Path.cwd())}", "dim")))
    chat.enqueue("", partial(_begin, chat, earlier))
    if prompt and prompt.strip():
        chat.enqueue("", partial(chat.send, prompt, "next"))
    terminal = asyncio.create_task(screen.run(Keyboard(screen, chat, interpreter)))
    terminal.add_done_callback(lambda _: chat.quit(_SUSPENDED))
    try:
        return await chat.ended
    finally:
        terminal.cancel()
        await asyncio.wait([terminal])
        if chat.conversation.working and (turn := chat.conversation.state.turn) and turn.open_calls:
            chat.print(note("Suspending the turn. A running command gets a few seconds to finish."))
        screen.restore()
        await chat.close()
        with contextlib.suppress(asyncio.CancelledError, EOFError, OSError, termios.error):  # it may have gone
            await terminal


async def _begin(chat: Chat, earlier: SessionInfo | None) -> None:
    try:
        await chat.enter(earlier, chat.opening.flags.session_id)
    except DeclinedError:
        chat.quit(2)
    except Exception as error:  # noqa: BLE001 - with no agent there is no chat, so it ends with this
        if not chat.ended.done():
            chat.ended.set_exception(error)
    if chat.ended.done():
        await asyncio.Future()  # what was typed ahead must not run
    latest = next(iter(await sessions_here(chat)), None)
    if not earlier and latest and (latest.interrupted or latest.state in ("suspended", "waiting")):
        chat.print(warning(f"The last session here has an unfinished turn. /resume opens it: {latest.title}"))


def _say_goodbye(chat: Chat) -> None:
    conversation = chat.conversation
    if conversation.session and conversation.state.turn_starts:
        unfinished = "The turn is suspended. " * (conversation.state.activity == "suspended")
        chat.print(note(f"{unfinished}Go on with: turnwheel -r {shlex.quote(conversation.session.id)}"))
