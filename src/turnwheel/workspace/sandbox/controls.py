"""Controls are the files that would let a command run something later, outside the sandbox.

Only what exists can be mounted read-only, so one that a command has made is renamed instead.
"""

import contextlib
import os
import threading
from pathlib import Path

from turnwheel.core.text import new_id
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.paths import OWN_CONFIGURATION
from turnwheel.workspace.sandbox.mounts import is_under
from turnwheel.workspace.sandbox.repositories import NewRepositories, controls_of, git_folders, nested_markers


class Controls:
    def __init__(self, folder: Folder) -> None:
        self._root, self._folders, self._bounds = folder.root, [folder.root, *folder.added], folder.bounds
        self.repositories = NewRepositories(self._folders)
        self._fixed = [
            *folder.bounds.controls,
            *(each / name for each in self._folders for name in OWN_CONFIGURATION if "*" not in name),
        ]
        self._absent: set[str] = set()
        """Those that did not exist when the last command started, so no mount guards them."""
        self._lock = threading.Lock()

    def watch(self, git: list[Path], writable: list[Path]) -> list[str]:
        """All of them, as a command starts, whether they exist or not. `git` is the root's. This blocks."""
        with self._lock:
            nested, controls = nested_markers(self._folders), [*map(str, self._fixed)]
            self.repositories.watch(nested)
            for folder in self._folders:
                controls += _usual_in(folder, git if folder == self._root else git_folders(folder))
            controls += (control for marker in nested if marker.is_dir() for control in controls_of(marker))
            files = [str(each.base) for each in self._bounds.read_only if each.is_plain and each.base.suffix]
            absent = (
                path for path in (*controls, *files) if not (os.path.lexists(path) or path.endswith("/.mcp.json"))
            )
            self._absent = {path for path in absent if is_under(path, writable)}
            return controls

    def leave_files_to_user(self) -> None:
        """Between calls, a new file of the project's is more likely the user's than a lingering command's."""
        self._absent = {path for path in self._absent if "/.git/" in f"{path}/"}

    def set_aside_new_files(self) -> list[Path]:
        with self._lock:
            return _set_aside(sorted(Path(path) for path in self._absent if os.path.lexists(path)))

    def disarm_new_repositories(self) -> list[Path]:
        """This blocks."""
        with self._lock:
            return _set_aside(list(dict.fromkeys(self.repositories.what_could_run())))

    def stop_watching(self) -> None:
        """With no command running, whoever makes one is the user."""
        self._absent = set()


def _usual_in(folder: Path, git: list[Path]) -> list[str]:
    for each in git[:1]:
        with contextlib.suppress(OSError):
            os.mkdir(f"{each}/hooks")
    found = [*map(str, folder.glob(".claude/settings*.json"))] if os.path.isdir(f"{folder}/.claude") else []
    found += filter(os.path.isfile, [os.path.join(folder, ".git")])
    return [*found, *(control for each in git for control in controls_of(each))]


def _set_aside(paths: list[Path]) -> list[Path]:
    for path in paths:
        with contextlib.suppress(OSError):
            if (aside := path.with_name(f"{path.name}.refused")).is_dir():
                aside.replace(f"{aside}-{new_id()}")
            path.replace(aside)
    return paths
