"""Slash commands that change how the agent works: its mode and its effort, and planning and reviewing."""

import dataclasses
import json
from functools import partial

from turnwheel.cli.chat.attachments import split_attached
from turnwheel.cli.chat.chat import Chat
from turnwheel.cli.chat.drawing import note
from turnwheel.cli.chat.menu import Menu, Option, Typed
from turnwheel.cli.chat.startup import DeclinedError
from turnwheel.cli.reviews import NO_CHANGES, request_for_review
from turnwheel.cli.turns import CARRY_OUT
from turnwheel.core import events as e
from turnwheel.core.errors import UsageError
from turnwheel.core.model import DEFAULT_MODEL
from turnwheel.extensions.permissions import READING_MODES
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Table
from turnwheel.tools.shell import Shell
from turnwheel.views.figures import counted

MODES = {
    "read-only": "reads, and does nothing else",
    "plan": "studies, changes nothing, and answers with a plan",
    "ask": "asks before each edit and command",
    "workspace-write": "edits here, and runs commands in the sandbox",
    "full": "does anything that you can, unasked",
}
EFFORTS = {"low": "quick and cheap", "medium": "", "high": "thinks longest", "default": "as the provider chooses"}
_NEXT_MODE = {"ask": "workspace-write", "plan": "ask"}  # and from any other to plan, so a key never leads to full


async def mode(chat: Chat, name: str) -> None:
    now = chat.conversation.agent.permissions.mode
    options = [Option(each, each, detail) for each, detail in MODES.items()]
    name = name or await chat.screen.pick(Menu("Which mode?", options, selected=list(MODES).index(now))) or now
    if name not in MODES:
        raise UsageError(f"There is no mode {name!r}. The modes are {', '.join(MODES)}.")
    if name != now:
        await _reopen(chat, {"permissions": {"mode": name}}, f"The mode is {name}: the agent {MODES[name]}.")
        chat.opening.flags = dataclasses.replace(chat.opening.flags, mode=name)
        chat.earlier_mode = now


async def next_mode(chat: Chat) -> None:
    await mode(chat, _NEXT_MODE.get(chat.conversation.agent.permissions.mode, "plan"))


async def effort(chat: Chat, level: str) -> None:
    conversation = chat.conversation
    options = [Option(each, each, detail) for each, detail in EFFORTS.items()]
    if not (level := level or await chat.screen.pick(Menu("How much effort?", options)) or ""):
        return
    if not level.isalpha():
        raise UsageError(f"An effort is one word, such as {', '.join(EFFORTS)}.")
    name, setting = conversation.state.model or DEFAULT_MODEL, {"effort": "" if level == "default" else level}
    said, flags = f"The effort of {conversation.model.name} is {level}.", chat.opening.flags
    if name in conversation.setup.table.get("alternates", ()):
        await _reopen(chat, {"alternates": {name: setting}}, said)
        return
    await _reopen(chat, {"model": setting | ({} if name == DEFAULT_MODEL else {"name": name})}, said)
    chat.opening.flags = dataclasses.replace(flags, sets=[*flags.sets, f"model.effort={json.dumps(setting['effort'])}"])
    if name != DEFAULT_MODEL:  # a model that was only named has no settings, so it has become the agent's own
        chat.opening.flags = dataclasses.replace(chat.opening.flags, model=name)
        await conversation.switch_model(DEFAULT_MODEL)


async def _reopen(chat: Chat, change: Table, said: str) -> None:
    """An agent is immutable, so this makes another, which can take over a turn that only waits."""
    conversation, session = chat.conversation, chat.conversation.session
    await _confirm_ending_commands(chat)
    is_asking = conversation.working and bool(session and session.questions)
    if not is_asking:
        chat.require_idle()
    setup = dataclasses.replace(conversation.setup, table=merged([conversation.setup.table, change]))
    await conversation.open(setup, conversation.session_id)
    chat.print(note(said))
    if is_asking:
        await conversation.resume(redefine=True)


async def _confirm_ending_commands(chat: Chat) -> None:
    shell, session = chat.conversation.extension(Shell), chat.conversation.session
    if shell and session and (running := shell.running(session.id)):
        title = f"That ends {counted(len(running), 'running command')}. Go on?"
        if not await chat.screen.pick(Menu(title, [Option("Yes", value=True), Option("No", value=False)])):
            raise DeclinedError


async def plan(chat: Chat, task: str) -> None:
    await mode(chat, "plan")
    if task:
        await chat.send(task, "next")


async def review(chat: Chat, focus: str) -> None:
    chat.require_idle()
    first, _, rest = focus.partition(" ")
    base, _, focus = rest.strip().partition(" ") if first == "--base" else ("", "", focus)
    if not (request := await request_for_review(chat.conversation.agent, focus, base)):
        chat.print(note(NO_CHANGES))
        return
    if (now := chat.conversation.agent.permissions.mode) not in READING_MODES:
        await mode(chat, "plan")
    chat.mode_after_review = now
    task = split_attached(request)[0]
    await chat.send(task, "next", request.removeprefix(task))


def after_turn(chat: Chat, result: e.Result[object]) -> None:
    if back := chat.mode_after_review:
        chat.mode_after_review = None
        chat.enqueue("", partial(mode, chat, back))
    elif result.outcome == "completed" and chat.conversation.agent.permissions.mode == "plan":
        chat.offer(partial(_offer_to_go_on, chat))


async def _offer_to_go_on(chat: Chat) -> None:
    modes = [each for each in (chat.earlier_mode, "workspace-write", "ask") if each and each not in READING_MODES]
    options = [Option(f"Yes, in {each}", each, MODES[each]) for each in dict.fromkeys(modes)]
    hint = "Enter picks · or type what to change"
    chat.screen.ring()
    menu = Menu("Carry out this plan?", [*options, Option("No", "", "go on planning")], hint, takes_text=True)
    if isinstance(chosen := await chat.screen.choose(menu, first=False), Typed):
        chat.enqueue("", partial(chat.send, chosen.text, "next"))
    elif chosen:
        chat.enqueue("", partial(_carry_out, chat, chosen))


async def _carry_out(chat: Chat, name: str) -> None:
    await mode(chat, name)
    await chat.send(CARRY_OUT, "next")
