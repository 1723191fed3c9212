"""Instructions from the project: `AGENTS.md`, and the facts of the day that a session begins."""

import os
import platform
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.files import read_settings_file
from turnwheel.core.text import fenced, shorten
from turnwheel.core.threads import start_thread
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.walk import repository_of

MAX_FILE_CHARS = 32_000
MAX_TOTAL_CHARS = 64_000
_NAMES = ("AGENTS.md", "CLAUDE.md")
_IN_HOME = ("AGENTS.md", ".agents/AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")


class Project(Extension):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    async def prepare(self, turn: TurnContext) -> None:
        self._require_workspace()
        if not turn.records("opening"):  # once, or the prompt would change with the clock and with each commit
            await turn.record("opening", "facts", await start_thread(lambda: self._facts(fence=turn.agent.fence)))
        sections, room = [], MAX_TOTAL_CHARS
        for label, path in reversed(list(self._files())):  # the nearest matters most, so it is the last to be cut
            try:
                text = read_settings_file(path).strip()
            except UsageError as error:
                await turn.notice_once(f"{error} Its instructions are not used.", "bad_instructions")
                continue
            if len(text) > (limit := min(room, MAX_FILE_CHARS)):
                await turn.notice_once(f"Only the first {limit:,} characters of {path} are used.", "long_instructions")
            room -= len(text := text[:limit])
            sections += [f"Instructions from {label}:\n{text}"] * bool(text)
        turn.scratch[self] = "\n\n".join(reversed(sections))

    def instructions(self, turn: TurnContext) -> str:
        return "\n\n".join(filter(None, (turn.records("opening").get("facts"), turn.scratch.get(self))))

    def _require_workspace(self) -> None:
        if not os.access(f"{self._folder.root}/.", os.R_OK | os.X_OK):
            message = f"The workspace {self._folder.root} is gone or cannot be read. Restore it, then resume."
            raise EndTurn(Ending.because("failed", "broken_workspace", message))

    def _files(self) -> Iterator[tuple[str, Path]]:
        root = self._folder.root
        top = repository_of(root) or root
        own = next((path for name in _IN_HOME if os.path.isfile(path := Path.home() / name)), None)
        if own:
            yield "the user's home", own
        for folder in (each for each in reversed((root, *root.parents)) if each.is_relative_to(top)):
            file = next((folder / name for name in _NAMES if os.path.isfile(folder / name)), None)
            if file and file != own and self._folder.may_show(file, top):
                yield str(file.relative_to(top)), file

    def _facts(self, *, fence: bool) -> str:
        facts = f"This session began on {time.strftime('%A, %Y-%m-%d')}, on {platform.system()} {platform.machine()}."
        if repository_of(self._folder.root) is None:
            return f"{facts} The workspace is not in a git repository."
        # `git status` could run a filter that the repository's config names. These two run nothing.
        branch = self._git("symbolic-ref", "--short", "-q", "HEAD") or "none"
        commits = [
            shorten(line, 100) for line in self._git("log", "-5", "--no-show-signature", "--format=%h %s").splitlines()
        ]
        summary = "\n".join([f"Branch: {branch}", *commits])
        return f"{facts} Its git repository then had:\n{fenced(summary, 'git' if fence else None)}"

    def _git(self, *arguments: str) -> str:
        env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
        try:
            done = subprocess.run(
                ["git", *arguments],
                cwd=self._folder.root,
                env=env,
                input=b"",
                capture_output=True,
                timeout=5,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return done.stdout.decode(errors="replace").strip()
