"""A folder that an agent works in."""

import contextlib
import os
import stat
from pathlib import Path

from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.text import new_id

MAX_FILE_BYTES = 16 * 2**20
_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


class OutsideWorkspaceError(ToolError):
    pass


class Folder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise UsageError(f"The workspace {root} is not a folder. Create it, or name another.")

    def real_path(self, path: str) -> Path:
        """Where a path leads once every link in it is followed, dangling ones too."""
        if "\0" in path or "\N{SYMBOL FOR NULL}" in path:
            raise ToolError("A path cannot hold a NUL character.")
        return Path(os.path.realpath(self.root / os.path.expanduser(path)))

    def resolve(self, path: str) -> Path:
        real = self.real_path(path)
        if not real.is_relative_to(self.root):
            raise OutsideWorkspaceError(f"{path} leads outside the workspace.")
        return real

    def relative(self, real: Path) -> str:
        return str(real.relative_to(self.root) if real.is_relative_to(self.root) else real)

    def read_bytes(self, path: str) -> bytes:
        data, size = read_start(self.resolve(path), path)
        if size > len(data):
            raise ToolError(f"{path} is {size:,} bytes, over the limit of {MAX_FILE_BYTES >> 20} MB. Use a command.")
        return data

    def write_bytes(self, path: str, data: bytes) -> None:
        try:
            write_atomically(self.resolve(path), data, name=path)
        except OSError as error:
            raise ToolError(f"Cannot write {path}: {error.strerror}.") from error


def read_start(real: Path, name: str, limit: int = MAX_FILE_BYTES) -> tuple[bytes, int]:
    """Up to `limit` bytes of a regular file, and its size. Anything else is refused before it can block."""
    try:
        _require_regular(real.stat().st_mode, name)
        with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            _require_regular(status.st_mode, name)
            data = file.read(limit) if status.st_size > limit or not status.st_size else file.read()
            return data, status.st_size if status.st_size > limit else len(data)
    except FileNotFoundError:
        raise ToolError(f"{name} does not exist.") from None
    except OSError as error:
        raise ToolError(f"Cannot read {name}: {error.strerror}.") from error


def _require_regular(mode: int, name: str) -> None:
    if not stat.S_ISREG(mode):
        raise ToolError(f"{name} is {_KINDS.get(stat.S_IFMT(mode), 'a device')}, not a regular file.")


def write_atomically(real: Path, data: bytes, *, name: str, mode: int | None = None) -> None:
    """A reader, or a crash, finds the old content or the new. An existing file keeps its mode and owner."""
    try:
        old = real.stat()
    except FileNotFoundError:
        old = None
        real.parent.mkdir(parents=True, exist_ok=True)
    if old:
        _require_regular(old.st_mode, name)
        if mode is None and not os.access(real, os.W_OK):
            raise ToolError(f"{name} is read-only.")
        mode = stat.S_IMODE(old.st_mode) if mode is None else mode
    draft = real.with_name(f".turnwheel-{new_id()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
