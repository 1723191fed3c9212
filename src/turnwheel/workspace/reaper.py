"""Ending commands when this process ends, however it ends.

A small shell reads process group ids from a pipe that only we keep open. When we go, even by SIGKILL, the kernel
closes the pipe, and the shell ends every group that is still listed.
"""

import os
import signal
import subprocess

_SCRIPT = """
trap '' HUP INT TERM
live=' '
while read -r change id; do
  case $change$id in
    +*[!0-9]* | +) ;;
    +*) live="$live$id " ;;
    -*) case $live in *" $id "*) live="${live%% $id *} ${live#* $id }" ;; esac ;;
  esac
done
for id in $live; do kill -s TERM -- "-$id"; done
for _ in 1 2 3 4 5 6 7 8 9 10; do
  left=
  for id in $live; do kill -s 0 -- "-$id" && left="$left $id"; done
  [ -n "$left" ] || exit 0
  live=$left
  sleep 0.1
done
for id in $live; do kill -s KILL -- "-$id"; done
"""

ENLIST = 'echo "+ $$" >&2'
"""Run first by each command, with the pipe as its standard error, so that there is no moment when it is unlisted."""


class Reaper:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        assert self._process.stdin
        self.pipe = self._process.stdin

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def forget(self, group: int) -> None:
        """The group is empty, so its id may pass to a stranger."""
        if not self.pipe.closed and self.alive:
            self.pipe.write(b"- %d\n" % group)

    def close(self) -> None:
        """End what is left, and wait for that."""
        self.pipe.close()
        self._process.wait()


def signal_group(group: int, number: signal.Signals | int) -> bool:
    """False if the group has no process left."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
