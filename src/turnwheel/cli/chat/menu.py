"""A choice that is put to the user above the input, which stays live."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from rich.cells import cell_len, set_cell_size
from rich.console import RenderableType

from turnwheel.cli.chat.drawing import line

T = TypeVar("T")

MAX_ROWS = 8


@dataclass(frozen=True, slots=True)
class Option(Generic[T]):
    label: str
    value: T
    detail: str = ""


class Typed(NamedTuple):
    """The user wrote an answer instead of picking one."""

    text: str


@dataclass(slots=True)
class Menu(Generic[T]):
    title: str
    options: Sequence[Option[T]]
    hint: str = "Enter picks · Esc goes back"
    takes_text: bool = False
    """If not, what is typed narrows the options."""
    selected: int = 0
    words: Mapping[str, T] = field(default_factory=dict)
    """What may be typed in place of picking."""
    seen: bool = False
    """A key that was pressed before the menu was drawn cannot have been meant for it."""
    answer: "asyncio.Future[T | Typed | None]" = field(default_factory=asyncio.Future)

    def matching(self, typed: str) -> list[Option[T]]:
        wanted = "" if self.takes_text else typed.strip().lower()
        return [each for each in self.options if wanted in f"{each.label} {each.detail}".lower()]

    def move(self, by: int, typed: str) -> None:
        self.selected = (self.selected + by) % max(1, len(self.matching(typed)))

    def enter(self, typed: str) -> bool:
        """False if that answers nothing."""
        options, words = self.matching(typed), typed.strip()
        if not self.seen:
            return False
        if words.lower() in self.words:
            self.answer.set_result(self.words[words.lower()])
        elif words and self.takes_text:
            self.answer.set_result(Typed(words))
        elif options:
            self.answer.set_result(options[min(self.selected, len(options) - 1)].value)
        return self.answer.done()

    def draw(self, typed: str) -> Iterator[RenderableType]:
        self.seen, options = True, self.matching(typed)
        if self.title:
            yield line((self.title, "bold"))
        numbered = len(self.options) < 10 and not (typed and not self.takes_text)
        rows = [(f"{number}. " * numbered + each.label, each.detail) for number, each in enumerate(options, 1)]
        yield from listing(rows, None if typed and self.takes_text else min(self.selected, len(rows) - 1))
        if self.options and not options:
            yield line(("  Nothing matches.", "dim"))


def listing(rows: Sequence[tuple[str, str]], selected: int | None) -> Iterator[RenderableType]:
    """The rows around the selected one."""
    first = max(0, min((selected or 0) - MAX_ROWS // 2, len(rows) - MAX_ROWS))
    width = min(48, max((cell_len(label) for label, _ in rows), default=0))
    for index, (label, detail) in enumerate(rows[first : first + MAX_ROWS], first):
        mark, style = ("▸ ", "bold cyan") if index == selected else ("  ", "")
        fitted = set_cell_size(label, width - 1) + "…" if cell_len(label) > width else set_cell_size(label, width)
        yield line((mark + (fitted if detail else label), style), (f"  {detail}", "dim"))
    if len(rows) > MAX_ROWS:
        yield line((f"  {(selected or 0) + 1} of {len(rows)}", "dim"))
