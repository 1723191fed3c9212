"""The real command on a real pseudo-terminal, read through a terminal emulator."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import threading

import forks
import pyte
from helpers import wait_for

ENTER, TAB, ESC, UP, DOWN, BACKSPACE = "\r", "\t", "\x1b", "\x1b[A", "\x1b[B", "\x7f"
IDLE = "Ask anything"


def control(letter):
    return chr(ord(letter) - ord("a") + 1)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class _Screen(pyte.Screen):
    """Pyte's own screen with a scrollback is several times slower."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrollback = []

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.buffer[0])
        super().index()


class Terminal:
    def __init__(self, arguments, cwd, columns=100, rows=40, **environment):
        self._master, self._slave = os.openpty()
        self._screen = _Screen(columns, rows)
        self._stream, self._lock, self._closing = pyte.ByteStream(self._screen), threading.Lock(), False
        self.raw, self._unshown, self._text = b"", b"", (0, "")
        self.resize(columns, rows)
        self._modes = termios.tcgetattr(self._slave)
        # Like xterm, the emulator cuts long rows when it is narrowed.
        own = {"TERM": "xterm-256color", "XTERM_VERSION": "pyte", "NO_COLOR": "", "SHELL": "/bin/sh"}
        self.child = self._start([*map(str, arguments)], cwd, own | environment)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, arguments, cwd, added):
        if forks.can_fork(**added):
            return forks.Fork(arguments, cwd, self._slave, **added)
        environment = os.environ | {"PYTHONUTF8": "1", "PYTHONUNBUFFERED": ""} | added  # buffered, as users have it
        opening = f'exec "$@" <>{os.ttyname(self._slave)} >&0 2>&0'  # which makes it the controlling terminal
        command = ["/bin/sh", "-c", opening, "sh", sys.executable, "-m", "turnwheel", *arguments]
        return subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True)

    def _read(self):
        """Like a terminal with synchronized output, it shows no part of a frame."""
        while True:
            closing = self._closing  # noted first, so that whatever was written before it is still read
            if select.select([self._master], [], [], 0 if closing else 0.02)[0]:
                self._unshown += os.read(self._master, 65536)
            elif closing:
                return
            if self._unshown and self._unshown.rfind(b"\x1b[?2026h") <= self._unshown.rfind(b"\x1b[?2026l"):
                with self._lock:
                    self._stream.feed(self._unshown)
                    self.raw, self._unshown = self.raw + self._unshown, b""

    def _cells(self):
        with self._lock:
            screen = self._screen
            rows = (*screen.scrollback, *(screen.buffer[y] for y in range(screen.lines)))
            return [[row[x] for x in range(max(row, default=-1) + 1)] for row in rows]

    @property
    def text(self):
        """The scrollback and the screen."""
        if (size := len(self.raw)) != self._text[0]:
            self._text = size, "\n".join("".join(cell.data for cell in row).rstrip() for row in self._cells()).rstrip()
        return self._text[1]

    def colour_of(self, words):
        row = next(row for row in self._cells() if words in "".join(cell.data for cell in row))
        return row["".join(cell.data for cell in row).index(words)].fg

    def until(self, condition):
        try:
            wait_for(lambda: condition(self.text))
        except AssertionError:
            raise AssertionError(f"The terminal never showed that. It shows:\n{self.text}") from None
        return self

    def expect(self, *pieces):
        """Wait until these are shown, in this order."""

        def in_order(text):
            position = 0
            return all((position := text.find(piece, position)) >= 0 for piece in pieces)

        return self.until(in_order)

    def press(self, *keys):
        os.write(self._master, "".join(keys).encode())
        return self

    def say(self, text, *expected):
        """Enter a line, and wait until the chat has answered so and is idle."""
        return self.press(text, ENTER).expect(*expected, IDLE)

    def resize(self, columns, rows):
        with self._lock:
            self._screen.resize(rows, columns)
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def wait(self, status=0):
        """However it ends, the terminal must be as it was."""
        code = self.child.wait(60)
        self._stop_reading()
        assert code == status, self.text
        assert not self._unshown, "a frame was left open"
        assert "Traceback" not in self.text, self.text
        assert termios.tcgetattr(self._slave) == self._modes
        for changed, restored in (("2004h", "2004l"), ("25l", "25h"), ("7l", "7h")):
            assert self.raw.rfind(f"\x1b[?{changed}".encode()) <= self.raw.rfind(f"\x1b[?{restored}".encode())
        return self

    def _stop_reading(self):
        self._closing = True
        self._reader.join()

    def hang_up(self):
        self._stop_reading()
        for descriptor in (self._master, self._slave):
            os.close(descriptor)
        self._master = self._slave = -1

    def close(self):
        self.child.kill()
        self.child.wait()
        with contextlib.suppress(OSError):
            self.hang_up()
