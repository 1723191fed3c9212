"""For a terminal that cannot move its cursor: it edits each line itself, and the chat only ever adds rows."""

import asyncio
import codecs
import contextlib
import os
import signal
import sys
from functools import partial
from pathlib import Path

from turnwheel.cli.chat.drawing import line
from turnwheel.cli.chat.keys import Keyboard
from turnwheel.cli.chat.screen import PROMPT, Screen, View
from turnwheel.cli.signals import on_signal
from turnwheel.cli.terminal import write

_LOOK_SECONDS = 0.05


class LineScreen(Screen):
    def __init__(self, view: View, history_file: Path) -> None:
        super().__init__(view, history_file, styled=False)
        self._decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("replace")
        self._partial = ""
        self._is_prompting = False

    async def run(self, keyboard: Keyboard) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(0, self._read, keyboard)
        try:
            with on_signal(signal.SIGINT, partial(self._interrupt, keyboard)):
                while True:
                    self._look(keyboard)
                    await asyncio.sleep(_LOOK_SECONDS)
        finally:
            loop.remove_reader(0)

    def restore(self) -> None:
        rows = self._take_rows()
        if rows or self._is_prompting:
            _write("\n" * self._is_prompting + "".join(f"{row}\n" for row in rows))
        self._is_prompting = False

    def _look(self, keyboard: Keyboard) -> None:
        list(self._view.live())  # which prints what has become final
        menu = self.menu
        if returned := self.draft.take(remember=False):  # it cannot be put back into a line that the terminal keeps
            self.print(line(("Not sent: ", "dim"), returned))
        if menu and not menu.seen:
            self.print(*menu.draw(""), line(menu.hint.replace("Esc", "Ctrl-C")), gap=True)
        if self._unprinted:
            self.restore()
        if not self._is_prompting and (menu or not keyboard.busy):
            _write(PROMPT)
            self._is_prompting = True

    def _read(self, keyboard: Keyboard) -> None:
        data = b""
        with contextlib.suppress(OSError):  # the terminal has gone
            data = os.read(0, 65536)
        *lines, self._partial = (self._partial + self._decoder.decode(data)).split("\n")
        for text in lines:
            self._is_prompting = False
            keyboard.enter_line(text.removesuffix("\r"))
        if not data:
            keyboard.quit()

    def _interrupt(self, keyboard: Keyboard) -> None:
        self._partial = ""
        keyboard.control_c()
        if not (self.menu or keyboard.busy):
            self.print(line(self._view.placeholder()))


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        write(text)
