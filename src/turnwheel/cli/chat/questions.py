"""Putting the agent's approvals and questions to the user."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from turnwheel.cli.chat.drawing import Hanging, Verbatim, coloured_diff, plain
from turnwheel.cli.chat.menu import Menu, Option, Typed
from turnwheel.cli.chat.screen import Screen
from turnwheel.cli.terminal import exactly
from turnwheel.core.errors import ToolError
from turnwheel.core.events import Answer, Question
from turnwheel.workspace.folder import Folder, read_whole
from turnwheel.workspace.textfile import TextFile, replace_text, split_lines, unified_diff

_ONCE, _ALWAYS, _NO = Answer(allow=True), Answer(allow=True, always=True), Answer(allow=False)
_WORDS = {"y": _ONCE, "yes": _ONCE, "a": _ALWAYS, "always": _ALWAYS, "n": _NO, "no": _NO}
_SCRIPTS = {"exec_command": "cmd", "write_stdin": "chars", "run_code": "code"}
_TITLES = {"exec_command": "Run this command?", "edit_file": "Make this edit?", "write_file": "Write this file?"}
_MAX_DIFFED_LINES = 5000  # `unified_diff` leaves out what lies past these


async def answer(screen: Screen, question: Question) -> Answer | None:
    """None if the user would rather cancel the turn."""
    if question.kind == "approval":
        hint = "Enter picks · or type why not · Esc cancels the turn"
        menu = Menu(
            _TITLES.get(question.tool, "Allow this call?"), _options(question), hint, takes_text=True, words=_WORDS
        )
    else:
        menu = Menu("", [], "Type your answer · Esc cancels the turn", takes_text=True)
    chosen = await screen.choose(menu, first=False)
    if not isinstance(chosen, Typed):
        return chosen
    return Answer(allow=False if question.kind == "approval" else None, text=chosen.text)


def _options(question: Question) -> list[Option[Answer]]:
    arguments = question.arguments
    same = "command" if question.tool in _SCRIPTS else "host" if "url" in arguments else "call"
    always = Option("Yes, always", _ALWAYS, f"for this {'file' if 'path' in arguments else same}, in this folder")
    can_last = not arguments.get("escalate")  # leaving the sandbox is asked about each time
    return [Option("Yes, once", _ONCE), *[always] * can_last, Option("No", _NO, "or type a reason")]


def described(question: Question, folder: Folder | None) -> RenderableType:
    """For an approval, all that the call would do. Nothing is cut, and nothing in it is invisible."""
    if question.kind == "question":
        return Hanging("? ", plain(question.prompt, "bold"), "bold yellow")
    rest = dict(question.arguments)
    script = str(rest.pop(_SCRIPTS.get(question.tool, ""), ""))
    prompt = (
        question.prompt.replace(f"{question.tool} {script}?", f"{question.tool}?", 1) if script else question.prompt
    )
    parts: list[RenderableType] = [Hanging("? ", Text(exactly(prompt), "bold"), "bold yellow")]
    if script:
        parts.append(_block(script))
    if folder and question.tool in ("write_file", "edit_file") and (diff := _diff(folder, question.tool, rest)):
        return Group(*parts, coloured_diff(diff))
    if folder and isinstance(workdir := rest.get("workdir"), str):
        rest["workdir"] = folder.relative(folder.real_path(workdir))
    return Group(*parts, *_arguments(rest))


def _block(text: str) -> RenderableType:
    return Hanging("  │ ", Verbatim(Text(exactly(text), "cyan")), "dim", repeat=True)


def _arguments(arguments: Mapping[str, Any]) -> Iterator[RenderableType]:
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if "\n" in text:
            yield from (Text(f"  {exactly(name)}:", "dim"), _block(text))
        else:
            yield Hanging("  ", Verbatim(Text.assemble((f"{exactly(name)}: ", "dim"), exactly(text))))


def _diff(folder: Folder, tool: str, arguments: Mapping[str, Any]) -> str | None:
    """None unless a diff can show the whole change."""
    try:
        real: Path = folder.real_path(arguments["path"])
        if (file := TextFile.decode(read_whole(real, real.name) if real.exists() else b"")) is None:
            return None
        if tool == "write_file":
            after = arguments["content"]
        else:
            everywhere = arguments.get("replace_all", False)
            after, _ = replace_text(file.text, arguments["old"], arguments["new"], everywhere=everywhere)
    except (ToolError, OSError, KeyError):
        return None
    if max(len(split_lines(file.text)), len(split_lines(after))) > _MAX_DIFFED_LINES:
        return None
    diff = unified_diff(file.text, after, "file")
    return None if diff.endswith("\n[...]") else diff
