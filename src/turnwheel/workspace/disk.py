"""Reading, writing and removing a regular file whose real path has been judged, though a command may be at work."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from turnwheel.core.errors import ToolError
from turnwheel.core.text import new_id

DRAFT = ".turnwheel-{}.tmp"
MAX_FILE_BYTES = 16 * 2**20
_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


@contextlib.contextmanager
def _parent_of(real: Path, *, create: bool = False) -> Iterator[int]:
    """Follows no link. A real path has none, unless a command has swapped one in since the path was judged."""
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open("/", flags)
    try:
        for name in real.parts[1:-1]:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder, outer = os.open(name, flags, dir_fd=folder), folder
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def read_start(real: Path, name: str, limit: int = MAX_FILE_BYTES) -> tuple[bytes, int]:
    """Up to `limit` bytes of a regular file, and its size. Anything else is refused before it can block."""
    try:
        _require_regular(real.stat().st_mode, name)
        with _parent_of(real) as folder:
            descriptor = os.open(real.name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
        with open(descriptor, "rb") as file:
            status = os.fstat(descriptor)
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
        old = real.stat() if real.exists() else None
        if old:
            _require_regular(old.st_mode, name)
            if mode is None and not os.access(real, os.W_OK):
                raise ToolError(f"{name} is read-only.")
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
        with _parent_of(real, create=True) as folder:
            _replace(folder, real.name, data, mode, old)
    except OSError as error:
        raise ToolError(f"Cannot write {name}: {error.strerror}.") from error


def _replace(folder: int, name: str, data: bytes, mode: int | None, old: os.stat_result | None) -> None:
    draft, flags = DRAFT.format(new_id()), os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(draft, flags, 0o666 if mode is None else 0o600, dir_fd=folder), "wb") as file:
        try:
            file.write(data)
            file.flush()
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft, dir_fd=folder)
            raise


def remove(real: Path, *, name: str) -> None:
    try:
        with _parent_of(real) as folder:
            os.unlink(real.name, dir_fd=folder)
    except OSError as error:
        raise ToolError(f"Cannot remove {name}: {error.strerror}.") from error
