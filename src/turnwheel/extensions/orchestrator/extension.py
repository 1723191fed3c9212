"""Asking the active orchestrator between steps, and retiring one that keeps failing."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from turnwheel.core import events as e
from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.decide import AskModel, Choice, Review
from turnwheel.core.ending import Ending
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Ask, BuiltIn, Call, Deny, Verdict
from turnwheel.core.files import read_settings_file
from turnwheel.core.parts import Text, ToolCall
from turnwheel.core.text import new_id
from turnwheel.core.tool import Effect, Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.orchestrator import Orchestrator, script
from turnwheel.extensions.orchestrator.versions import MAX_FAILURES, Versions, check_source
from turnwheel.tools.function import FunctionTool
from turnwheel.tools.interpreter import AbortError, Interpreter, require_interpreter

TOPIC = Topic("orchestrator", owner=TURNWHEEL)


class Orchestration(BuiltIn):
    for_children = False

    def __init__(self, settings: Orchestrator, root: Path | None) -> None:
        self._root = root
        self._interpreter = Interpreter(script.SECONDS, script.MEMORY_MB, reuse_processes=True)
        self._file = (root or Path.cwd()) / os.path.expanduser(settings.script) if settings.script else None
        self._source = read_settings_file(self._file) if self._file else None
        if self._source is not None:
            require_interpreter("An orchestrator")
            try:
                check_source(self._source)
            except UsageError as error:
                raise UsageError(f"{self._file}: {error}") from error
        self._propose = FunctionTool(self.propose_orchestrator, effects=[Effect.WRITE_LOCAL], trusted=True)
        self._may_propose = settings.propose

    async def __aexit__(self, *exception: object) -> None:
        await self._interpreter.close()

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        versions = Versions(turn.store, self._root)
        own = await versions.of_file(self._file, self._source) if self._file and self._source else None
        if (turn.ancestors and not own) or len(known := await versions.read()) == 1:
            return await proceed()
        active = await (versions.in_place_of(own.number) if own and turn.ancestors else versions.active(own))
        recorded = turn.records(TOPIC).get("version", {})
        if recorded.get("turn") != turn.id:  # a turn keeps the version that it began with
            await turn.record(TOPIC, "version", recorded := {"turn": turn.id, "number": active.number})
        version = next((each for each in known if each.number == recorded["number"]), known[0])
        if version.number and not recorded.get("failed"):
            require_interpreter("An orchestrator")
            turn.scratch[self] = version
        ending = await proceed()
        if ending.outcome == "completed" and self in turn.scratch:
            await versions.succeeded(version.number)
        return ending

    async def choose(self, turn: TurnContext, choice: Choice) -> Choice:
        if self not in turn.scratch or choice == AskModel(text_only=True):  # the last step is for an answer
            return choice
        progress, last = turn.progress, turn.records(TOPIC).get("decision", {})
        place = [turn.id, progress.steps, len(progress.inputs)]
        if last.get("place") == place:  # it was resumed, or reopened
            action: script.Action = msgspec.convert(last["action"], script.Action)
        else:
            state = last["state"] if last.get("place", [None])[0] == turn.id else {}
            try:
                action, state = await script.decide(
                    self._interpreter, turn.scratch[self].source, turn, state, stopped=choice == Review()
                )
            except AbortError as error:
                await self._fail(turn, str(error))
                return choice
            decision = msgspec.to_builtins({"place": place, "action": action, "state": state})
            await turn.append(e.Record.under(TOPIC, "decision", decision), *_entries(turn, action, choice))
        if isinstance(action, script.Ask):
            return AskModel(text_only=not action.tools)
        return Review() if isinstance(action, script.Finish) and not progress.unanswered else choice

    async def _fail(self, turn: TurnContext, problem: str) -> None:
        number = turn.scratch.pop(self).number
        message = f"Version {number} of the orchestrator failed, so the built-in one finishes this turn. {problem}"
        failed = e.Record.under(TOPIC, "version", {"turn": turn.id, "number": number, "failed": True})
        await turn.append(failed, e.Notice(message, "orchestrator_failed"))
        if earlier := await Versions(turn.store, self._root).failed(number):
            message = f"Version {number} of the orchestrator failed {MAX_FAILURES} times in a row, and is retired."
            await turn.notice(f"{message} It is rolled back to version {earlier.number}.", "orchestrator_rollback")

    # Proposals

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return [self._propose] if self._may_propose else []

    def given(self, turn: TurnContext) -> Sequence[str]:
        return ["propose"] * self._may_propose

    async def propose_orchestrator(self, context: ToolContext, source: str) -> str:
        """Propose a Python script that decides what happens between your steps, from the next turn on.

        It defines decide(turn, state). `turn` is a dict with goal, steps, steps_left, stopped, reply, results,
        new_input and files_changed, and `state` a dict that lasts for the turn. It returns
        ask_model(message, tools=True), call_tool(name, **arguments), finish(answer=None), or None for the usual course.
        """
        version = await Versions(context.turn.store, self._root).add(source, "model")
        return f"It is version {version.number}, and applies from the next turn."

    async def check_call(self, turn: TurnContext, call: Call) -> Verdict | None:
        if call.tool is not self._propose:
            return None
        try:
            check_source(call.arguments["source"])
        except UsageError as error:
            return Deny(str(error))
        return Ask("Let this script decide what the agent does between steps, in all later turns of this project?")


def _entries(turn: TurnContext, action: script.Action, usual: Choice) -> list[e.Entry]:
    match action:
        case script.Ask(message) if message.strip() or usual == Review():  # a request cannot end with a reply
            return [e.Message("user", [Text(message.strip() or "Go on.")], source=TOPIC.name)]
        case script.CallTool(name, arguments):
            call = ToolCall(name, msgspec.json.encode(arguments).decode(), new_id(9), in_text=True)
            return [e.Message("assistant", [call], source=TOPIC.name)]
        case script.Finish(str(answer)) if not turn.progress.unanswered:
            return [e.Concluded(answer)]
    return []
