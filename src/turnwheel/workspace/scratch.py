"""The temporary folder that a session's sandboxed commands and its file tools share."""

import functools
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from turnwheel.core.text import new_id, stable_id

_SALT = new_id(24)


class Scratch:
    """A folder's name follows from the session, so that a child's parents know it too. Nobody else can guess it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._made: set[str] = set()

    def top(self, session_id: str) -> Path:
        """It holds `$TMPDIR` and the `/tmp` of commands. They cannot write it, so they can swap neither for a link."""
        return _top(tempfile.gettempdir(), os.getpid(), self._root, session_id)

    def made(self, session_id: str, name: str = "tmp") -> Path:
        (top := self.top(session_id)).mkdir(0o700, exist_ok=True)
        if top.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{top} belongs to another user")
        self._made.add(session_id)
        (folder := top / name).mkdir(exist_ok=True)
        return folder

    def clear(self, but: Collection[str]) -> None:
        made, self._made = self._made, set()
        for session_id in made.difference(but):
            shutil.rmtree(self.top(session_id), ignore_errors=True)


@functools.lru_cache(maxsize=64)
def _top(temp: str, pid: int, root: Path, session_id: str) -> Path:
    return Path(os.path.realpath(temp), f"turnwheel-{stable_id(_SALT, str(pid), str(root), session_id)}")
