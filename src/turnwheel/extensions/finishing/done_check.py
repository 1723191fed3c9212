"""A command that says whether the work is done."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.extension import Extension
from turnwheel.core.text import fenced
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.finishing import DoneCheck
from turnwheel.tools.launching import Launcher

_NAME = "done_check"
_TOPIC = Topic(_NAME, owner=TURNWHEEL)
_OUTPUT_BYTES = 12_000


class DoneChecker(Extension):
    for_children = False

    def __init__(self, settings: DoneCheck, launcher: Launcher, root: Path) -> None:
        self._settings = settings
        self._launcher = launcher
        self._root = root

    @property
    def name(self) -> str:
        return _NAME

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        try:
            return await proceed()
        finally:
            last = turn.records(_TOPIC).get("last", {})
            # A pass says nothing of what the model did after it.
            if last.get("turn") == turn.id and (not last["met"] or last["steps"] == turn.progress.steps):
                turn.report["done_check"] = last["met"]

    async def on_stop(self, turn: TurnContext) -> str | None:
        problem, output = await self._check(turn)
        await turn.record(_TOPIC, "last", {"turn": turn.id, "steps": turn.progress.steps, "met": not problem})
        if not problem:
            return None
        summary = f"The done check `{self._settings.command}` {problem}."
        if turn.times_told(self) >= self._settings.limit:
            raise EndTurn(Ending.because("failed", "done_check_failed", f"{summary}\n{output[-1000:]}".strip()))
        await turn.notice(f"{summary} The model goes back to work.", _NAME)
        shown = fenced(output or "(no output)", turn.fence_for(_NAME))
        return f"{summary} So the work is not done. Mend the cause, not the check. Its output:\n{shown}"

    async def _check(self, turn: TurnContext) -> tuple[str, str]:
        """What was wrong, if anything, and the output."""
        settings = self._settings
        try:
            command = await self._launcher.start(turn, settings.command, self._root, "closed", escalated=False)
        except (OSError, ValueError) as error:
            return "could not be started", str(error)
        try:
            finished, _ = await asyncio.wait([command.exit], timeout=settings.timeout)
        finally:
            if not command.exit.done():
                await command.interrupt()
        output = command.take().fitted(min(_OUTPUT_BYTES, turn.output_chars)).text.strip()
        if not finished:
            return f"did not finish in {settings.timeout:g} s", output
        return (f"exited with status {status}" if (status := command.exit.result()) else ""), output
