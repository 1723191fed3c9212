import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console, Group

from turnwheel.cli.chat.markdown import MarkdownStream

ROWS = [
    "",
    "",
    "text **bold**",
    "# Head",
    "- item",
    "  - inner",
    "2. two",
    "```py",
    "```",
    "    code",
    "> quote",
    "---",
]
TABLE = ["| a | b |", "|---|---|", "| 1 | 2 |"]


def drawn(*pieces, width=40):
    stream, final, console = MarkdownStream(), [], Console(file=io.StringIO(), width=width)
    for piece in pieces:
        stream.add(piece)
        final += stream.settled()
        console.render_lines(stream.preview())
    rows = console.render_lines(Group(*final, *stream.rest()), pad=False)
    return "\n".join("".join(segment.text for segment in row).rstrip() for row in rows)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*ROWS, *TABLE]), max_size=14), st.integers(1, 20))
def test_how_a_reply_is_cut_into_deltas_makes_no_difference(rows, size):
    text = "\n".join(rows)
    whole = MarkdownStream()
    whole.add(text)
    expected = Console(file=io.StringIO(), width=40).render_lines(Group(*whole.rest()), pad=False)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert drawn(*pieces) == "\n".join("".join(segment.text for segment in row).rstrip() for row in expected)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("List<String> and <div>x</div>", "List<String> and <div>x</div>"),
        ("[safe](http://else.where)", "safe (http://else.where)"),
        ("[1]: http://a.b", "[1]: http://a.b"),
        ("```\n\tif x:\n\n        y\n```", "```\n    if x:\n\n        y\n```"),
        ("9. a\n10. b\n    - c", "9. a\n10. b\n    • c"),
    ],
)
def test_nothing_is_dropped_or_hidden(source, shown):
    assert drawn(source) == shown


def test_a_narrow_table_keeps_its_words():
    assert drawn("| a | b |\n|-|-|\n| " + "x" * 50 + " | y |", width=20).count("x") == 50


def test_code_reaches_the_scrollback_before_its_block_ends():
    (stream := MarkdownStream()).add("```\n" + "row\n" * 100 + "ro")
    assert len(stream.settled()) == 101


def test_deep_nesting_is_drawn():
    assert "after" in drawn("> " * 500 + "deep\n\n" + "- " * 500 + "deep\n\nafter")
