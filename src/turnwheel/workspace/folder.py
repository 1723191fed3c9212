"""A folder that an agent works in."""

import contextlib
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.tool import Access, Effect
from turnwheel.workspace.disk import MAX_FILE_BYTES, read_start, write_atomically
from turnwheel.workspace.near_misses import plain
from turnwheel.workspace.paths import Bounds, first_match
from turnwheel.workspace.scratch import Scratch

_IN_TEMP = re.compile(r"\$(TMPDIR|\{TMPDIR\})(?=/|$)")


class Folder:
    def __init__(self, root: Path, bounds: Bounds, added: Sequence[Path] = ()) -> None:
        self.root = root
        self.bounds = bounds
        self.added = added
        """Other folders that count as part of it."""
        self.scratch: Scratch | None = None
        """Set if commands run in a sandbox."""

    def holds(self, real: Path, session_id: str = "") -> bool:
        if any(real.is_relative_to(each) for each in (self.root, *self.added)):
            return True
        return bool(session_id and self.scratch and real.is_relative_to(self.scratch.top(session_id)))

    def expanded(self, path: str, session_id: str) -> str:
        """`$TMPDIR` stands for what it does in that session's commands."""
        if not (found := _IN_TEMP.match(path)):
            return path
        return f"{self.scratch.made(session_id) if self.scratch else tempfile.gettempdir()}{path[found.end() :]}"

    def real_path(self, path: str) -> Path:
        """Where a path leads once every link in it is followed, dangling ones too."""
        if "\0" in path or "\N{SYMBOL FOR NULL}" in path:
            raise ToolError("A path cannot hold a NUL character.")
        return Path(os.path.realpath(self.root / os.path.expanduser(path)))

    def access(self, path: str, effects: frozenset[Effect] | None, session_id: str) -> Access:
        path = self.expanded(path, session_id)
        return Access(effects, self.real_path(path), Path(os.path.normpath(self.root / os.path.expanduser(path))))

    def resolve(self, path: str, session_id: str = "") -> Path:
        real = self.real_path(self.expanded(path, session_id) if session_id else path)
        if not self.holds(real, session_id):
            raise ToolError(f"{path} leads outside the workspace.")
        return real

    def relative(self, real: Path) -> str:
        return str(real.relative_to(self.root) if real.is_relative_to(self.root) else real)

    def require_file(self, real: Path, name: str, fix: str = "") -> None:
        """A name may look like another's, and differ in a kind of space, in how an accent is written, or in case."""
        if os.path.lexists(real):
            return
        alike = Path(real.anchor)
        with contextlib.suppress(OSError, StopIteration):
            for part in real.parts[1:]:
                names = [part] if (alike / part).exists() else os.listdir(alike)
                alike /= next(each for each in names if _looks(each) == _looks(part))
            if self.bounds.searchable(alike):
                found = self.relative(alike)
                raise ToolError(f"{name} does not exist, but {found} does. In JSON that is {json.dumps(found)}.")
        raise ToolError(f"{name} does not exist.{fix}")

    def may_show(self, path: Path, top: Path) -> bool:
        """Whether a file may go into the prompt unasked: a link in a cloned repository could lead anywhere."""
        real, bounds = Path(os.path.realpath(path)), self.bounds
        hidden = first_match((*bounds.unreadable, *bounds.unsearched), real, path) or bounds.is_private(real)
        return (real.is_relative_to(top) or any(map(real.is_relative_to, self.added))) and not hidden

    def read_bytes(self, path: str) -> bytes:
        real = self.resolve(path)
        if first_match(self.bounds.unreadable, real, self.root / path) or self.bounds.is_private(real):
            raise ToolError(f"Reading {path} is denied.")
        data, size = read_start(real, path)
        if size > len(data):
            raise ToolError(f"{path} is {size:,} bytes, over the limit of {MAX_FILE_BYTES >> 20} MB. Use a command.")
        return data

    def write_bytes(self, path: str, data: bytes) -> None:
        real, bounds = self.resolve(path), self.bounds
        if first_match((*bounds.read_only, *bounds.unreadable, *bounds.protected), real, self.root / path):
            raise ToolError(f"{path} is protected, and cannot be written.")
        write_atomically(real, data, name=path)


def _looks(name: str) -> str:
    return plain(unicodedata.normalize("NFKC", name)).casefold()


def added_folder(root: Path, text: str) -> Path:
    written = Path(os.path.normpath(root / os.path.expanduser(text)))
    if not (real := written.resolve()).is_dir():
        raise UsageError(f"{written}, in `add_dirs`, is not a folder. Create it, or leave it out.")
    if written.is_relative_to(root) and not real.is_relative_to(root):
        raise UsageError(f"{text}, in `add_dirs`, is a link that a command could change. Name {real} itself.")
    return real
