"""Skills: folders with a `SKILL.md`, listed by name in the prompt and loaded when the model asks."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.files import read_settings_file
from turnwheel.core.text import shorten
from turnwheel.core.tool import Effect, Output, Tool
from turnwheel.tools.function import tool
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.walk import repository_of

MAX_SKILLS = 200
MAX_DESCRIPTION_CHARS = 1024
_PLACES = (".agents/skills", ".claude/skills")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", re.DOTALL)


class Skill(NamedTuple):
    name: str
    description: str
    body: str
    folder: Path


def read_skill(path: Path) -> Skill:
    if not (parts := _FRONT_MATTER.fullmatch(text := read_settings_file(path))):
        raise UsageError(f"{path}, line 1: a skill starts with `name` and `description` between two lines of ---.")
    fields = _fields(path, parts[1], text.count("\n", 0, parts.start(1)))
    name, description = str(fields.get("name") or path.parent.name).strip(), fields.get("description")
    if not isinstance(description, str) or not description.strip():
        raise UsageError(f"{path}, line 2: the skill needs a `description` that says when to use it.")
    if not re.fullmatch(r"[\w.: -]{1,64}", name):
        raise UsageError(f"{path}, line 2: a skill's `name` is up to 64 letters, digits and hyphens.")
    return Skill(name, shorten(" ".join(description.split()), MAX_DESCRIPTION_CHARS), parts[2].strip(), path.parent)


def _fields(path: Path, header: str, lines_before: int) -> dict[str, Any]:
    import yaml

    try:
        fields = yaml.load(header, yaml.BaseLoader)  # every value is text, and no tag builds an object
    except (yaml.YAMLError, RecursionError) as error:
        # People write `description: Use when: ...`, which YAML forbids but which can only mean one thing.
        if all(re.fullmatch(r"[\w-]+: +[^\s\[{'\"].*|\s*", line) for line in header.split("\n")):
            return {key: value.strip() for key, _, value in (line.partition(":") for line in header.split("\n"))}
        line = lines_before + getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise UsageError(
            f"{path}, line {line}: the header is not valid YAML ({getattr(error, 'problem', error)})."
        ) from error
    return fields if isinstance(fields, dict) else {}


class Skills(Extension):
    def __init__(self, folder: Folder | None, more: Callable[[TurnContext], Iterable[Path]]) -> None:
        """`more` gives further folders of skills, such as those of packs."""
        self._folder = folder
        self._more = more
        self._tool = self.skill

    def _files(self, turn: TurnContext) -> Iterator[Path]:
        """The project's first, since the first of a name wins."""
        if folder := self._folder:
            top = repository_of(folder.root) or folder.root
            for base in dict.fromkeys((folder.root, top, Path.home())):
                found = (path for place in _PLACES for path in sorted((base / place).glob("*/SKILL.md")))
                yield from (path for path in found if base == Path.home() or folder.may_show(path, top))
        yield from (path for place in self._more(turn) for path in sorted(place.glob("*/SKILL.md")))

    async def prepare(self, turn: TurnContext) -> None:
        skills: dict[str, Skill] = {}
        for path in filter(os.path.isfile, self._files(turn)):
            try:
                skill = read_skill(path)
            except UsageError as error:
                await turn.notice_once(f"A skill was left out. {error}", "bad_skill")
            else:
                skills.setdefault(skill.name, skill)
        if len(skills) > MAX_SKILLS:
            await turn.notice_once(f"Only the first {MAX_SKILLS} of {len(skills)} skills are offered.", "many_skills")
        turn.scratch[self] = dict(list(skills.items())[:MAX_SKILLS])

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return [self._tool] if turn.scratch.get(self) else []

    def instructions(self, turn: TurnContext) -> str:
        rows = [f"- {name}: {skill.description}" for name, skill in sorted(turn.scratch.get(self, {}).items())]
        return (
            "\n".join(["Skills. When one fits the task, load it with `skill` first, and follow it.", *rows])
            if rows
            else ""
        )

    @tool(effects=[Effect.READ_LOCAL], replay_safe=True, trusted=True)
    async def skill(self, context: ToolContext, name: str, file: str = "") -> Output:
        """Load a skill's instructions, or with `file` one of the files that come with it."""
        skills: dict[str, Skill] = context.turn.scratch[self]
        if name not in skills:
            raise ToolError(f"There is no skill {name!r}. There are: {', '.join(skills)}.")
        folder = skills[name].folder.resolve()
        if file:
            path = Path(os.path.realpath(folder / file))
            if not (
                path.is_file()
                and (self._folder.may_show(path, folder) if self._folder else path.is_relative_to(folder))
            ):
                raise ToolError(f"The skill {name} has no file {file}.")
            return Output(read_settings_file(path))
        return Output(f"The skill {name}, whose files are in {folder}:\n\n{skills[name].body}", details={"skill": name})
