"""Finding the rule, in one list, that applies to a call."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from turnwheel.core.extension import Call
from turnwheel.core.tool import Touched
from turnwheel.extensions.permissions import EFFECT, Rule
from turnwheel.extensions.permissions.commands import CommandPattern
from turnwheel.tools.function import parse_effects
from turnwheel.workspace.paths import PathPattern
from turnwheel.workspace.shell_syntax import Script, Word, parse_script

WRITERS = ("write_file", "edit_file")
RUNNER = "exec_command"
_WITH_SUBCOMMANDS = "git|npm|npx|pnpm|yarn|bun|uv|poetry|pip3?|cargo|go|make|docker|kubectl|gh"
_RUNNERS = r"(npm|pnpm|yarn|bun|uv|poetry) (run|exec)|(uv run )?python[\d.]* -m"
_COMMAND = rf"(({_RUNNERS}|{_WITH_SUBCOMMANDS}) )?[\w./][\w./:-]*(?!\S)"
_GENERAL = r"python[\d.]*|node|perl|ruby|(ba|z|da|fi|s)?sh|env|eval|sudo|xargs|find|rm|dd|run|exec"
_TOO_WIDE = rf"(.*[/ ])?({_GENERAL}|{_WITH_SUBCOMMANDS})"
_ONLY_MENTION = {"echo", "printf", "ls", "test", "["}


def touched_by(call: Call, script: Script | None) -> Iterator[Touched]:
    access = call.access
    yield from access.paths
    if script is None or access.cwd is None:
        return
    if "\0" in (access.script or ""):  # no path has a NUL, and no shell takes one
        return
    moves = [part.words[-1].text for part in script.parts if part.words[0].text in ("cd", "pushd")]
    folders = [access.cwd, *(access.cwd / os.path.expanduser(move) for move in moves[:8])]
    readers = [part for part in script.parts if part.words[0].text not in _ONLY_MENTION]
    named = [word for part in readers for word in part.words[1:] if word.known and len(word.text) < 256]
    for words, writes in ((script.writes, True), ((*script.reads, *named[:200]), False)):
        for path in (folder / os.path.expanduser(word.text) for word in words for folder in folders):
            if writes or os.path.lexists(path):
                yield Touched.at(path, writes=writes)


def wider_rule(call: Call, root: Path | None) -> str:
    """One to offer the user, for calls like this one: the same subcommand, or files in the same folder."""
    if call.access.script is not None:
        parts = [part for part in parse_script(call.access.script).parts if part.needs_rule]
        found = re.match(_COMMAND, " ".join(word.text for word in parts[0].words)) if parts else None
        return f"{RUNNER}({found[0]}:*)" if found and not re.fullmatch(_TOO_WIDE, found[0]) else ""
    folder = Path(os.path.commonpath([str(each.real.parent) for each in call.access.paths] or ["/"]))
    return f"{call.name}(./{folder.relative_to(root)}/**)" if root and root in folder.parents else ""


class Rules:
    def __init__(self, texts: Sequence[str], root: Path) -> None:
        self._rules = [Rule.parse(text) for text in texts]
        self._root = root
        self._commands = {rule: CommandPattern(rule.pattern) for rule in self._rules if rule.pattern}
        self._paths: dict[Rule, PathPattern] = {}

    def __bool__(self) -> bool:
        return bool(self._rules)

    def whole_tool(self, call: Call) -> Rule | None:
        for rule in self._rules:
            if rule.tool == EFFECT and parse_effects([rule.pattern or ""]) & (call.effects or frozenset()):
                return rule
            if rule.pattern in (None, "*") and rule.names(*call.names):
                return rule
        return None

    def _with_pattern(self, *tools: str) -> list[Rule]:
        return [rule for rule in self._commands if rule.tool != EFFECT and rule.names(*tools)]

    def on_commands(self, call: Call) -> list[Rule]:
        """What is typed into a live shell answers to the same rules as what starts one."""
        return self._with_pattern(call.name, RUNNER)

    def on_path(self, tools: Sequence[str], *spellings: Path) -> Rule | None:
        for rule in self._with_pattern(*tools):
            if rule not in self._paths:
                self._paths[rule] = PathPattern(rule.pattern or "", self._root)
            if self._paths[rule].matches(*spellings):
                return rule
        return None

    def on_subject(self, call: Call) -> Rule | None:
        """For any other tool, a pattern is about the host that it reaches, or else its first argument."""
        access = call.access
        if access.paths or access.script is not None:
            return None
        first = next(iter(call.tool.spec.parameters.get("properties", ())), "")
        subjects = access.hosts or [str(call.arguments.get(first, ""))]
        rules = self._with_pattern(*call.names)
        return next((rule for rule in rules if any(fnmatchcase(each, rule.pattern or "") for each in subjects)), None)

    # A rule that restricts applies if it matches any part of a call, and one that allows only if all parts are covered.

    def catching(self, call: Call, script: Script | None, files: Sequence[Touched]) -> Rule | None:
        for file in files:
            own = call.names if script is None else ()
            if rule := self.on_path([*own, "read_file", *WRITERS * file.writes], file.written, file.real):
                return rule
        if "grep" in call.names and (rule := next((each for each in self._rules if each.text == "read_file"), None)):
            return rule
        return self.whole_tool(call) or self.on_subject(call) or self._catching_command(call, script, "yes")

    def perhaps_catching(self, call: Call, script: Script | None) -> Rule | None:
        """A rule that may apply to what cannot be told from the script's text."""
        if script and script.opaque and (rules := self.on_commands(call)):
            return rules[0]
        return self._catching_command(call, script, "maybe")

    def _catching_command(self, call: Call, script: Script | None, certainty: str) -> Rule | None:
        if script is None:
            return None
        for rule in self.on_commands(call):
            pattern = self._commands[rule]
            if pattern.spans(call.access.script or "") or any(
                pattern.catches(each) == certainty for each in script.parts
            ):
                return rule
        return None

    def cover(self, call: Call, script: Script, *, writable: Path | None) -> bool:
        """Whether every command and every redirection of a script is allowed."""
        patterns = [self._commands[rule] for rule in self.on_commands(call)]
        if any(pattern.text == call.access.script for pattern in patterns):
            return True
        if script.opaque or not patterns:
            return False
        moves = any(part.words[0].text in ("cd", "pushd", "popd") for part in script.parts)

        def may_write(word: Word) -> bool:
            if not word.known or moves or call.access.cwd is None or RUNNER not in call.names:
                return False
            real = Path(os.path.realpath(call.access.cwd / os.path.expanduser(word.text)))
            return bool(self.on_path(WRITERS, real) or (writable and real.is_relative_to(writable)))

        needing = [part for part in script.parts if part.needs_rule]
        may_run = all(any(each.allows(part) for each in patterns) for part in needing)
        return may_run and all(map(may_write, script.writes))
