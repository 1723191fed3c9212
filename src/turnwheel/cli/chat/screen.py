"""The terminal: finished rows go to its own scrollback, and a few live ones are drawn around the input."""

import asyncio
import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from prompt_toolkit import ANSI, Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.layout import BufferControl, Dimension, FormattedTextControl, HSplit, Layout, VerticalAlign, Window
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor, TabsProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar
from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console, Group, RenderableType
from rich.segment import Segment

from turnwheel.cli.chat.draft import Draft, Suggestion
from turnwheel.cli.chat.drawing import line
from turnwheel.cli.chat.menu import Menu, Typed, listing
from turnwheel.cli.terminal import printable
from turnwheel.core.errors import describe

T = TypeVar("T")

_FRAME_SECONDS = 1 / 30
_MAX_INPUT_ROWS = 10
PROMPT = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "


class View(Protocol):
    def live(self) -> Iterable[RenderableType]:
        """The rows above the input. It is asked before each frame, and may print."""

    def status(self) -> RenderableType: ...

    def placeholder(self) -> str: ...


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
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
        return Size(rows or 24, columns or 80)
    return Size(24, 80)


class Screen:
    def __init__(self, view: View, history_file: Path) -> None:
        self.draft = Draft(history_file)
        self._view = view
        self._menus: list[Menu[Any]] = []
        self._unprinted: list[str] = []
        self._after_gap = True
        self._above = self._below = ""
        self._colour = not os.environ.get("NO_COLOR")
        self._console = Console(markup=False, emoji=False, highlight=False, tab_size=4)
        self._output = _Output(sys.stdout, _size, os.environ.get("TERM"), enable_bell=False, enable_cpr=False)
        self.app: Application[None] = Application(
            self._layout(),
            output=self._output,
            color_depth=ColorDepth.ANSI_COLORS_ONLY if self._colour else ColorDepth.MONOCHROME,
            erase_when_done=True,
            min_redraw_interval=_FRAME_SECONDS,
            before_render=self._begin_frame,
            after_render=self._end_frame,
        )
        self.app.ttimeoutlen = self.app.timeoutlen = 0.05  # how long Esc waits to see whether it begins another key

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

    @property
    def width(self) -> int:
        """The last column stays empty, since terminals disagree on what follows a full row."""
        return max(8, _size().columns - 1)

    # The scrollback

    def print(self, *renderables: RenderableType, gap: bool = False) -> None:
        """With `gap`, after a blank row."""
        if rows := self._rows(renderables):
            self._unprinted += [""] * (gap and not self._after_gap and rows[0] != "") + rows
            self._after_gap = rows[-1] == ""
            self.app.invalidate()

    def _flush(self) -> None:
        if self._unprinted:
            self.app.renderer.erase()
            self._output.write_raw("".join(f"{row}\r\n" for row in self._unprinted))
            self._unprinted.clear()
            self._output.flush()

    # Menus

    @property
    def menu(self) -> Menu[Any] | None:
        return next((menu for menu in self._menus if not menu.answer.done()), None)

    @property
    def suggestions(self) -> Sequence[Suggestion]:
        """None while what is typed narrows a menu."""
        return self.draft.suggestions if not self.menu or self.menu.takes_text else ()

    async def choose(self, menu: Menu[T], *, first: bool = True) -> T | Typed | None:
        """None if the user backs out. Unless it comes `first`, it waits for the menus that are open."""
        self._menus.insert(0 if first else len(self._menus), menu)
        self.app.invalidate()
        try:
            return await menu.answer
        finally:
            self._menus = [each for each in self._menus if each is not menu]
            self.app.invalidate()

    async def pick(self, menu: Menu[T]) -> T | None:
        """For a menu that takes no text. The input narrows it, so a draft is set aside meanwhile."""
        draft = self.draft.take(remember=False)
        try:
            chosen = await self.choose(menu)
        finally:
            self.draft.take(remember=False)
            self.draft.put_back(draft)
        assert not isinstance(chosen, Typed)
        return chosen

    async def animate(self, busy: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(0.1)
            if busy():
                self.app.invalidate()

    # Frames

    def _begin_frame(self, _: object) -> None:
        try:
            self._draw()
        except Exception as error:  # noqa: BLE001 - it would fail at each frame, and leave no way to see or say anything
            self._below = self._rows([line((f"This cannot be drawn. {describe(error)}", "red"))])[0]
        self._output.in_frame = True
        self._output.write_raw("\x1b[?2026h")  # a terminal that knows this shows the frame only when it is whole
        if self._above.count("\n") + 1 != len(self._output.widths_above):
            self.app.renderer.erase()  # or a row would keep the width of another that had stood there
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

    def _rows(self, renderables: Iterable[RenderableType]) -> list[str]:
        options = self._console.options.update(width=self.width, height=None)
        rows = self._console.render_lines(Group(*renderables), options, pad=False)
        return ["".join(self._styled(row)) for row in rows]

    def _styled(self, row: list[Segment]) -> Iterator[str]:
        """All text passes here, so this is the only source of escape sequences."""
        while row and not row[-1].text.strip():
            row.pop()
        for index, (text, style, _) in enumerate(row, 1):
            safe = printable(text.rstrip(" ") if index == len(row) else text)
            style = style if self._colour or not style else style.without_color  # noqa: PLW2901
            yield style.render(safe, color_system=ColorSystem.STANDARD) if style else safe
