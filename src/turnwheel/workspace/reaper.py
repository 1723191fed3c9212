"""Ending commands when this process ends, however it ends.

Run as a script, this reads session ids from a pipe that only we keep open. When we go, even by SIGKILL, the kernel
closes the pipe, and it ends every process of those sessions. A command's process group would not do: `timeout` and a
shell's jobs make groups of their own. It imports little, since every agent that runs a command starts it.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_SIGKILL, _SIGTERM = 9, 15  # `signal`, `contextlib` or `typing` would each double the time that this takes to start
ENLIST = 'echo "+ $$" >&2'
"""Run first by each command, with the pipe as its standard error, so that there is no moment when it is unlisted."""


def members(sessions: "Collection[int]") -> list[int]:
    """The living processes of these sessions."""
    on_linux = os.path.exists("/proc/self/stat")
    listed = os.listdir("/proc") if on_linux else os.popen("ps -A -o pid=").read().split()
    found = []
    for pid in map(int, filter(str.isdigit, listed)):
        try:
            if os.getsid(pid) in sessions and not (on_linux and _is_zombie(pid)):
                found.append(pid)
        except OSError:
            continue
    return found


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[:1] == [b"Z"]


def signal_sessions(sessions: "Collection[int]", number: int) -> bool:
    """False if they have no process left. Whole groups are signalled, so that no child slips through by forking."""
    groups = set()
    for pid in members(sessions):
        try:
            groups.add(os.getpgid(pid))
        except OSError:
            continue
    for group in groups:
        try:
            os.killpg(group, number)
        except OSError:
            continue
    return bool(groups)


def _reap() -> None:
    sessions: set[int] = set()
    for line in sys.stdin.buffer:
        match line.split():
            case [b"+" | b"-" as change, number] if number.isdigit():
                (sessions.add if change == b"+" else sessions.discard)(int(number))
    give_up = time.monotonic() + 1
    if sessions and signal_sessions(sessions, _SIGTERM):
        while members(sessions) and time.monotonic() < give_up:
            time.sleep(0.02)
        signal_sessions(sessions, _SIGKILL)


if __name__ == "__main__":
    _reap()
