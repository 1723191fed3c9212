"""An ordinary terminal: finished rows go to its own scrollback, and a few live ones are drawn around the input."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from prompt_toolkit import ANSI, Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import BufferControl, Dimension, FormattedTextControl, HSplit, Layout, VerticalAlign, Window
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor, TabsProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar
from rich.cells import cell_len

from turnwheel.cli.chat.drawing import line
from turnwheel.cli.chat.keys import Keyboard
from turnwheel.cli.chat.menu import listing
from turnwheel.cli.chat.screen import PROMPT, Screen, View, terminal_size
from turnwheel.cli.signals import on_signal
from turnwheel.cli.terminal import printable
from turnwheel.core.errors import describe

_FRAME_SECONDS = 1 / 30
_MAX_INPUT_ROWS = 10


class _Input(Vt100Input):
    """Enter comes as a line feed if it was typed before the chat took over the terminal, or sent by a program."""

    _sends_returns = False

    def read_keys(self) -> list[KeyPress]:
        keys = super().read_keys()
        self._sends_returns |= any(each.data == "\r" for each in keys)
        if self._sends_returns or len(keys) < 2 or keys[-1].data != "\n":  # Ctrl-J, pressed by a person, comes alone
            return keys
        return [KeyPress(Keys.Enter, "\r") if each.data == "\n" else each for each in keys]


class _Output(Vt100_Output):
    """Sends a frame in one write. Sent in parts it would flicker, and leave a moment in which a paste is not marked."""

    in_frame = False
    widths_above: Sequence[int] = ()
    """Of the live rows above the input: the most since they were erased, which is what a terminal goes by."""

    def note_rows_above(self, widths: Iterable[int]) -> None:
        earlier, columns = itertools.chain(self.widths_above, itertools.repeat(0)), _size().columns
        self.widths_above = [min(columns, max(pair)) for pair in zip(widths, earlier, strict=False)]

    def erase_down(self) -> None:
        """A window that was narrowed has wrapped those rows, so they now begin further up."""
        if not (os.environ.get("XTERM_VERSION") or self.term == "linux"):  # these two cut rows instead
            self.cursor_up(sum(max(0, width - 1) // _size().columns for width in self.widths_above))
        self.widths_above = ()
        super().erase_down()

    def flush(self) -> None:
        if not self.in_frame:
            with contextlib.suppress(OSError):  # the terminal has gone, which reading from it will show
                super().flush()


def _size() -> Size:
    return Size(*reversed(terminal_size()))


class LiveScreen(Screen):
    def __init__(self, view: View, history_file: Path) -> None:
        super().__init__(view, history_file, styled=True)
        self._above = self._below = ""
        self._output = _Output(sys.stdout, _size, os.environ.get("TERM"), enable_bell=False, enable_cpr=False)
        self._app: Application[None] = Application(
            self._layout(),
            input=_Input(sys.stdin),
            output=self._output,
            color_depth=ColorDepth.ANSI_COLORS_ONLY if self._colour else ColorDepth.MONOCHROME,
            erase_when_done=True,
            min_redraw_interval=_FRAME_SECONDS,
            before_render=self._begin_frame,
            after_render=self._end_frame,
        )
        self._app.ttimeoutlen = self._app.timeoutlen = 0.05  # how long Esc waits to see whether it begins another key

    def _layout(self) -> Layout:
        search = SearchToolbar(backward_search_prompt="search history: ", ignore_case=True)
        hint = AfterInput(lambda: self.menu.hint if self.menu else self._view.placeholder(), "dim")
        is_empty = Condition(lambda: not self.draft.buffer.text)
        processors = [ConditionalProcessor(hint, is_empty & ~is_searching), TabsProcessor(4, " ", " ")]
        typing = Window(
            BufferControl(self.draft.buffer, processors, search_buffer_control=search.control, preview_search=True),
            height=Dimension(min=1, max=_MAX_INPUT_ROWS),
            dont_extend_height=True,
            wrap_lines=~is_empty,
            get_line_prefix=lambda row, wraps: [("bold ansicyan", "  " if row or wraps else PROMPT)],
        )
        above = Window(FormattedTextControl(lambda: ANSI(self._above)), dont_extend_height=True)
        below = Window(FormattedTextControl(lambda: ANSI(self._below)), dont_extend_height=True)
        return Layout(HSplit([above, typing, search, below], align=VerticalAlign.TOP, window_too_small=typing), typing)

    async def run(self, keyboard: Keyboard) -> None:
        async def animate() -> None:
            while True:
                await asyncio.sleep(0.1)
                if keyboard.busy:
                    self.redraw()

        self._app.key_bindings = keyboard.bindings()
        animation = asyncio.create_task(animate())
        try:
            with on_signal(signal.SIGINT, self._app.key_processor.send_sigint):
                await self._app.run_async(set_exception_handler=False, handle_sigint=False)
        finally:
            animation.cancel()

    def redraw(self) -> None:
        self._app.invalidate()

    def _flush(self) -> None:
        if rows := self._take_rows():
            self._app.renderer.erase()
            self._output.write_raw("".join(f"{row}\r\n" for row in rows))
            self._output.flush()

    # Frames

    def _begin_frame(self, _: object) -> None:
        try:
            self._draw()
        except Exception as error:  # noqa: BLE001 - it would fail at each frame, and leave no way to see or say anything
            self._below = self._rows([line((f"This cannot be drawn. {describe(error)}", "red"))])[0]
        self._output.in_frame = True
        self._output.write_raw("\x1b[?2026h")  # a terminal that knows this shows the frame only when it is whole
        if self._above.count("\n") + 1 != len(self._output.widths_above):
            self._app.renderer.erase()  # or a row would keep the width of another that had stood there
        self._flush()

    def _draw(self) -> None:
        live, menu, draft, suggestions = list(self._view.live()), self.menu, self.draft, self.suggestions
        choices = listing([(each.text, each.detail) for each in suggestions], draft.selected)
        below = self._rows(choices if suggestions else [self._view.status()])
        options = list(menu.draw(draft.buffer.text)) if menu else []
        above = self._rows([*live, *[line()] * bool(options), *options, line()])
        room = _size().rows - len(below) - min(draft.buffer.document.line_count, _MAX_INPUT_ROWS) - 1
        self._above, self._below = "\n".join(above[-max(1, room) :]), "\n".join(below)

    def _end_frame(self, _: object) -> None:
        self._output.note_rows_above(cell_len(printable(row)) for row in self._above.split("\n"))
        self._output.write_raw("\x1b[?2026l")
        self._output.in_frame = False
        self._output.flush()

    def restore(self) -> None:
        """After the last frame, even one that failed halfway."""
        self._above = ""
        self._end_frame(None)
        self._flush()
