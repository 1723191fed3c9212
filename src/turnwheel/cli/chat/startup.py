"""What may have to be asked before a session can be used: about trust, about a model, and about an unfinished turn."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rich.text import Text

from turnwheel.cli.chat.calls import Call
from turnwheel.cli.chat.drawing import Hanging, Verbatim, asked, barred, columns, failure, line, plain, warning
from turnwheel.cli.chat.menu import Menu, Option, Typed
from turnwheel.cli.chat.screen import Screen
from turnwheel.cli.setup import Flags, Setup
from turnwheel.cli.terminal import exactly
from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.core.home import home
from turnwheel.core.state import TurnState
from turnwheel.manifest import trust
from turnwheel.manifest.layers import WORKSPACE_FILE, file_layers, workspace_layers
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Layer
from turnwheel.models import Connections
from turnwheel.models.providers import models_with_keys, suggested_variables
from turnwheel.views.calls import CallViews
from turnwheel.views.figures import counted


class DeclinedError(Exception):
    """The user chose not to go on."""


class Opening:
    def __init__(self, screen: Screen, flags: Flags) -> None:
        self.flags = flags
        self._screen = screen
        self._accepted: list[Layer] = []
        """Trusted for this visit, as they were when the user saw them."""

    async def setup(self, stored: dict[str, Any] | None) -> Setup:
        """The settings for a new turn."""
        own = Path(stored["workspace"]) if stored else None
        workspace = own if own and own.is_dir() else Path.cwd().resolve()
        agent_file = Path(self.flags.agent).resolve() if self.flags.agent else None
        layers = file_layers(workspace, agent_file, trusted=True)
        trusted = self.flags.trust or await self._ask_for_trust(list(_untrusted(layers, workspace, agent_file)))
        model = self.flags.over(merged(layer.table for layer in layers)).get("model", {})
        if not (model.get("name") or model.get("base_url") or stored or next(models_with_keys(), None)):
            self.flags = dataclasses.replace(self.flags, model=await self._ask_for_model())
        return Setup.for_new_turn(dataclasses.replace(self.flags, trust=trusted), stored)

    async def _ask_for_trust(self, untrusted: list[tuple[Layer, list[str]]]) -> bool:
        if not (unseen := [(layer, keys) for layer, keys in untrusted if layer not in self._accepted]):
            return bool(untrusted)
        for layer, keys in unseen:
            text = Verbatim(Text(exactly((layer.text or read_settings_file(layer.source)).strip())))
            self._screen.print(asked(Text(exactly(layer.source), "bold")), gap=True)
            self._screen.print(barred(text))
            risk = f"It sets {', '.join(keys)}, which could run a program, widen permissions or redirect a key."
            self._screen.print(Hanging("  ", Text(exactly(risk))))
        is_needed = any(Path(layer.source).name == WORKSPACE_FILE for layer, _ in unseen)
        options = [
            Option("Yes, until it changes", "always"),
            Option("Yes, this time only", "once"),
            Option("No", "no", "leave" if is_needed else "go on without that"),
        ]
        chosen = await self._screen.pick(Menu("Trust this folder's settings?", options, selected=2))
        if chosen not in ("always", "once"):
            if is_needed:
                raise DeclinedError
            return False
        for layer, _ in unseen:
            if chosen == "always":
                trust.grant(layer)
            self._accepted.append(layer)
        return True

    async def _ask_for_model(self) -> str:
        variables = suggested_variables()
        choices = [
            ("A provider", f"Set one of {', '.join(variables)}, and start again."),
            ("Your server", "Type ollama:NAME below, or start with --model openai-chat:NAME --base-url URL."),
            ("Embedded", "Runs on this CPU with no key. Good for a first look, too small for real work."),
        ]
        self._screen.print(plain("No model is named, and no provider's key is set. There are three ways on:"), gap=True)
        self._screen.print(Hanging("  ", columns(choices, "bold", "")), gap=True)
        options = [Option("Use the embedded model", "local", "a 712 MB download, once"), Option("Leave", "")]
        while True:
            chosen = await self._screen.choose(
                Menu("", options, "Enter picks · or type provider:model", takes_text=True)
            )
            if not (name := chosen.text if isinstance(chosen, Typed) else chosen):
                raise DeclinedError
            try:
                Connections().connect(name).check()
            except UsageError as error:
                self._screen.print(failure(str(error)), gap=True)
            else:
                keep = f'To keep this choice, put name = "{name}" under [model] in {home() / "config.toml"}.'
                self._screen.print(plain(keep, "dim"), gap=True)
                return name

    async def ask_to_finish(self, turn: TurnState, views: CallViews) -> Literal["finish", "drop"]:
        """Say what became of a turn that has no end."""
        result = turn.result
        how = "The process died in the middle of" if result is None else f"The session was left {result.outcome} in"
        self._screen.print(
            warning(f"{how} its last turn, after {counted(turn.steps, 'step')}. Nothing is lost."), gap=True
        )
        for open_call in turn.open_calls:
            started = open_call.started
            fate = "may have taken effect, and will not run again"
            if open_call.question or not started or started.replay_safe:
                fate = "waits for you" if open_call.question else "will run again" if started else "had not started"
            call = Call(views.of(started or open_call.call), depth=1)
            self._screen.print(call.row("·", "dim"), line((f"    {fate}", "dim")))
        options: list[Option[Literal["finish", "drop"]]] = [
            Option("Finish it", "finish", "with the settings that it had"),
            Option("Cancel it", "drop", "keep what was done, and say something else"),
        ]
        if chosen := await self._screen.pick(Menu("Finish that turn?", options)):
            return chosen
        raise DeclinedError


def _untrusted(layers: list[Layer], workspace: Path, agent_file: Path | None) -> Iterator[tuple[Layer, list[str]]]:
    """The workspace's own files that need trust and lack it, each with the keys that need it."""
    for layer, keys in workspace_layers(layers, workspace):
        if keys and Path(layer.source).resolve() != agent_file and not trust.holds(layer):
            yield layer, keys
