"""Markdown that arrives in pieces. What can no longer change goes to the scrollback, and the rest is drawn again.

Rich's own renderer is not used: it drops whatever looks like HTML, cuts table cells short, and pads code with spaces.
"""

from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from rich import box
from rich.console import Group, RenderableType
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from turnwheel.cli.chat.drawing import Hanging, Verbatim, plain
from turnwheel.cli.terminal import printable

_PARSER = MarkdownIt("js-default").disable(["reference", "lheading"])
_FLAT_PARSER = MarkdownIt("js-default").disable(["reference", "lheading", "list", "blockquote"])
_MAX_DEPTH = 20  # what is nested deeper would have no room, so its marks are left as text
_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": "cyan", "link": "underline"}
_LISTS = ("bullet_list", "ordered_list")
_HIGHLIGHT_CONTEXT = 200  # rows of a code block that are read again to colour the next
_MAX_PREVIEW_CHARS = 20_000


class MarkdownStream:
    def __init__(self) -> None:
        self._open = ""
        """The source of the last block, which may still grow."""
        self._rows_out = 0
        """If that is a code block, how many of its rows have been handed out."""
        self._has_new_row = False
        self._preview: RenderableType | None = None

    def add(self, text: str) -> None:
        self._open += text
        self._has_new_row |= "\n" in text
        self._preview = None

    def settled(self) -> list[RenderableType]:
        """What has become final since the last call."""
        if not self._has_new_row:
            return []
        whole_rows, _, partial = self._open.rpartition("\n")
        rows = printable(whole_rows).split("\n")
        self._has_new_row, self._preview = False, None
        if not (blocks := _parse(rows)):
            return []
        *done, last = blocks
        final = list(_drawn(done, rows, self._rows_out))
        rows_out, start = 0 if done else self._rows_out, _start(last)
        if last.type == "fence":
            final += _drawn([last], rows, rows_out, unfinished=True)
            rows_out = 1 + last.content.count("\n")
        # The blank row before a block is kept with it, since that is what sets it apart.
        self._open = "\n".join([*rows[start - _follows_gap(last, rows) :], partial])
        self._rows_out = rows_out
        return final

    def preview(self) -> RenderableType:
        if self._preview is None:
            if len(self._open) > _MAX_PREVIEW_CHARS:
                self._preview = plain(self._open[-2000:].rpartition("\n")[2])
            else:
                rows = _rows(self._open)
                self._preview = Group(*_drawn(_parse(rows), rows, self._rows_out, unfinished=True))
        return self._preview

    def rest(self) -> list[RenderableType]:
        """All that has not been handed out, now that nothing more will come."""
        rows = _rows(self._open)
        return list(_drawn(_parse(rows), rows, self._rows_out))


def _rows(source: str) -> list[str]:
    return printable(source).removesuffix("\n").split("\n")


def _parse(rows: Sequence[str]) -> list[Node]:
    """The blocks, with each item of a list as a block of its own."""
    source = "".join(f"{row}\n" for row in rows)
    tokens = _PARSER.parse(source)
    blocks = Node(_FLAT_PARSER.parse(source) if any(each.level > _MAX_DEPTH for each in tokens) else tokens).children
    return [each for block in blocks for each in (block.children if block.type in _LISTS else [block])]


def _start(block: Node) -> int:
    return block.map[0] if block.map else 0


def _follows_gap(block: Node, rows: Sequence[str]) -> bool:
    return _start(block) > 0 and not rows[_start(block) - 1].strip("> \t")


def _drawn(
    blocks: Sequence[Node], rows: Sequence[str], rows_out: int = 0, *, unfinished: bool = False
) -> Iterator[RenderableType]:
    for block in blocks:
        skip = rows_out if block is blocks[0] else 0
        if _follows_gap(block, rows) and not skip:
            yield Text()
        if block.type == "fence":
            yield from _code(block, skip, closed=not unfinished or block is not blocks[-1])
        else:
            yield _block(block, rows)


def _block(node: Node, rows: Sequence[str]) -> RenderableType:
    match node.type:
        case "paragraph" | "heading":
            return _inline(node, "bold underline" if node.tag == "h1" else "bold" * (node.type == "heading"))
        case "list_item":
            mark = f"{node.info}{node.markup} " if node.info else "• "
            return Hanging(mark, _inside(node, rows), "dim")
        case "blockquote":
            return Hanging("│ ", _inside(node, rows), "dim", repeat=True)
        case "code_block":
            return Hanging("    ", Verbatim(Text(node.content.rstrip("\n"))))
        case "table":
            return _table(node)
        case "hr":
            return Text("───", "dim")
    return _inside(node, rows)


def _inside(node: Node, rows: Sequence[str]) -> Group:
    """A gap before its first block is its own, and has been drawn."""
    drawn = list(_drawn(node.children, rows))
    return Group(*drawn[bool(drawn) and _follows_gap(node.children[0], rows) :])


def _code(node: Node, skip: int, *, closed: bool) -> Iterator[RenderableType]:
    """Neither indented nor padded, so that it can be copied. Row 0 is the opening fence."""
    if not skip:
        yield Text(f"{node.markup}{node.info}", "dim")
    rows, done = node.content.split("\n")[:-1], max(0, skip - 1)
    if fresh := len(rows[done:]):
        code = "\n".join(rows[max(0, done - _HIGHLIGHT_CONTEXT) :]) + "\n"
        syntax = Syntax("", node.info.strip().partition(" ")[0] or "text", theme="ansi_dark")
        yield from map(Verbatim, list(syntax.highlight(code).split())[-fresh:])
    if closed:
        yield Text(node.markup, "dim")


def _table(node: Node) -> Table:
    header, *body = [row for part in node.children for row in part.children]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for cell in header.children:
        to_right = cell.attrs.get("style") == "text-align:right"
        table.add_column(_inline(cell), justify="right" if to_right else "left", overflow="fold")
    for row in body:
        table.add_row(*map(_inline, row.children))
    return table


def _inline(node: Node, style: str = "") -> Text:
    text = Text(style=style)
    for child in node.children:
        own = _INLINE_STYLES.get(child.type, "")
        if child.type in ("softbreak", "hardbreak"):
            text.append("\n")
        else:
            text.append_text(words := _inline(child, own) if child.children else plain(child.content, own))
            address = child.attrs.get("href") or child.attrs.get("src")
            if address and address != words.plain:  # a link never hides where it leads
                text.append(f" ({address})", "dim")
    return text
