"""The one way in which tools change files: worked out in memory, and then previewed, or made whole or not at all."""

import contextlib
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError
from turnwheel.core.secrets import REDACTED
from turnwheel.core.tool import Touched
from turnwheel.tools import seen_files
from turnwheel.workspace.diffs import MAX_CHARS, unified_diff
from turnwheel.workspace.disk import MAX_FILE_BYTES, read_start, remove, write_atomically
from turnwheel.workspace.edits import Edited
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.textfile import LINE_END, TextFile

_NEAR_MISS = " The match was not exact in spaces, indent or typography; the file's own were kept."


@dataclass(slots=True)
class Change:
    real: Path
    path: str
    """As the model wrote it."""
    name: str
    """From the workspace's root."""
    before: bytes | None
    """None for a file that does not exist, as in `after`."""
    after: bytes | None
    is_whole: bool
    """False if `before` is only the start of a long file."""
    is_read: bool
    mode: int | None = None

    def texts(self) -> tuple[str | None, str]:
        """The first is None for a file that is binary, or too long to read."""
        before, after = (TextFile.decode(data or b"", whole=False) for data in (self.before, self.after))
        return before.text if before and self.is_whole else None, after.text if after else ""


class Draft:
    """Its methods block, so call them from a thread."""

    def __init__(self, turn: TurnContext, folder: Folder, *, by_model: bool) -> None:
        """What a program writes is taken as it is. A model sees no encodings, and must look before it overwrites."""
        self._turn, self._folder, self._by_model = turn, folder, by_model
        self._changes: dict[Path, Change] = {}
        self.reports: list[str] = []

    @property
    def changes(self) -> list[Change]:
        return [each for each in self._changes.values() if each.before is not None or each.after is not None]

    def _open(self, file: Touched, path: str) -> Change:
        if (real := file.real) not in self._changes:
            name = self._folder.relative(real)
            data, size = read_start(real, path) if real.exists() else (None, 0)
            if data is not None:
                seen_files.require_unchanged(self._turn, name, data)
            is_read = not data or seen_files.has_read(self._turn, name)
            self._changes[real] = Change(real, path, name, data, data, size <= MAX_FILE_BYTES, is_read)
        return self._changes[real]

    def _open_whole(self, file: Touched, path: str) -> tuple[Change, bytes]:
        if (change := self._open(file, path)).after is None:
            fix = " To create it, use write_file." if "write_file" in self._turn.tools else ""
            self._folder.require_file(file.real, path, fix)
            raise ToolError(f"{path} does not exist.")
        if not change.is_whole:
            raise ToolError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MB. Use a command.")
        return change, change.after

    def write(self, file: Touched, path: str, content: str) -> None:
        change, data, remark = self._open(file, path), content.encode(), ""
        if self._by_model and change.after:
            if self._turn.profile.lean and not change.is_read:
                raise ToolError(f"{path} exists, and you have not read it, so it was left alone. Read it first.")
            if old := TextFile.decode(change.after, whole=change.is_whole):
                if "\r" not in content and 2 * old.text.count("\r\n") > old.text.count("\n"):
                    content = LINE_END.sub("\r\n", content)
                try:
                    data = old.encode(content.removeprefix("\ufeff") if old.mark else content)
                except ToolError:
                    data, remark = content.encode(), f" It is now UTF-8, since {old.encoding} cannot hold that text."
        change.after, change.is_read = data, True
        self.reports.append(f"Wrote {len(data):,} bytes to {path}.{remark}")

    def edit(self, file: Touched, path: str, edit: Callable[[str], Edited]) -> None:
        change, data = self._open_whole(file, path)
        if (old := TextFile.decode(data)) is None:
            raise ToolError(f"{path} is a binary file, and cannot be edited as text.")
        text, count, is_exact = edit(old.text)
        change.after = old.encode(text)
        self.reports.append(f"Edited {path}: {count} replacement{'s' * (count != 1)}.{_NEAR_MISS * (not is_exact)}")

    def delete(self, file: Touched, path: str) -> None:
        self._take_away(file, path)
        self.reports.append(f"Deleted {path}.")

    def move(self, file: Touched, path: str, target: Touched, new_path: str) -> None:
        if target.real == file.real:
            return
        if (moved := self._open(target, new_path)).after is not None:
            raise ToolError(f"{new_path} exists, so {path} was not moved there. Delete it first.")
        source, moved.after = self._take_away(file, path)
        moved.is_read, moved.mode = source.is_read, source.mode
        self.reports.append(f"Moved {path} to {new_path}.")

    def _take_away(self, file: Touched, path: str) -> tuple[Change, bytes]:
        if file.written.is_symlink():
            raise ToolError(f"{path} is a link. Use a command to move or delete it.")
        change, data = self._open_whole(file, path)
        change.after = None
        with contextlib.suppress(OSError):
            change.mode = stat.S_IMODE(change.real.stat().st_mode)
        return change, data

    def diff(self, max_chars: int = MAX_CHARS) -> str:
        pairs = ((each.name, *each.texts()) for each in self.changes)
        share = max(max_chars // max(1, len(self.changes)), min(max_chars, 2000))
        return "\n".join(filter(None, (unified_diff(old or "", new, name, share) for name, old, new in pairs)))

    def make(self) -> None:
        texts = [each.texts() for each in self.changes]
        if sum(new.count(REDACTED) - (old or "").count(REDACTED) for old, new in texts) > 0:
            raise ToolError(f"{REDACTED} stands for a key that is kept from you, and would replace it. Edit around it.")
        made: list[Change] = []
        try:
            for change in sorted(self.changes, key=lambda each: each.after is None):  # a crash then loses no content
                _put(change, change.after)
                made.append(change)
        except ToolError:
            for change in reversed(made):
                if change.is_whole:
                    _put(change, change.before)
            raise


def _put(change: Change, data: bytes | None) -> None:
    if data is None:
        remove(change.real, name=change.path)
    else:
        write_atomically(change.real, data, name=change.path, mode=change.mode)
