"""Ownership on one machine: a byte of a lock file for each session, which the kernel frees when its holder dies.

POSIX record locks suit this because a child process does not inherit them. Their catch is that they belong to the
process, and all go when any descriptor of the file is closed. So a process opens each lock file once, here.
"""

import errno
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class _LockFile:
    descriptor: int
    held: set[int] = field(default_factory=set)

    def try_byte(self, command: int, number: int) -> bool:
        os.lseek(self.descriptor, number, os.SEEK_SET)
        try:
            os.lockf(self.descriptor, command, 1)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True


_files: dict[Path, _LockFile] = {}
_guard = threading.Lock()


def _forget_parents_locks() -> None:
    for file in _files.values():
        file.held.clear()


os.register_at_fork(after_in_child=_forget_parents_locks)


def acquire(path: Path, number: int) -> bool:
    with _guard:
        file = _open(path)
        if acquired := number not in file.held and file.try_byte(os.F_TLOCK, number):
            file.held.add(number)
        _close_if_unused(path)
        return acquired


def release(path: Path, number: int) -> None:
    with _guard:
        if (file := _files.get(path)) and number in file.held:
            file.try_byte(os.F_ULOCK, number)
            file.held.remove(number)
            _close_if_unused(path)


def is_held(path: Path, number: int) -> bool:
    with _guard:
        file = _open(path)
        held = number in file.held or not file.try_byte(os.F_TEST, number)
        _close_if_unused(path)
        return held


def _open(path: Path) -> _LockFile:
    if path not in _files:
        _files[path] = _LockFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    return _files[path]


def _close_if_unused(path: Path) -> None:
    if not _files[path].held:
        os.close(_files.pop(path).descriptor)
