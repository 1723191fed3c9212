"""The fence around untrusted text, and FINAL in a reply."""

import ast
import re
import unicodedata

from turnwheel.core.text import fenced, valid_text
from turnwheel.extensions.code.blocks import Final, read_reply

_MARKER = (
    "<", "</", ">", "untrusted", "UNTRUSTED", "untru", "sted", "-", "content", "</untrusted-content>", "</untrusted",
    "content>", " ", "\n", "\u200b", "\xad", "\u202e", "\u2062", "&lt;", "\ud83d", "\0",
)  # fmt: skip
_REPLY = (
    "FINAL(", "FINAL_VAR(", "FINAL", "(", ")", '"', "'", '"""', "'''", "\\", "r", "\n", " ", "x", "`", "```",
    "```repl\n", "~~~", "\n```\n", "\r", "\0", "\ud83d", "\\N{", "...",
)  # fmt: skip


def fence(choices):
    """Whatever is inside, a reader sees one opening marker and one closing marker."""
    whole = fenced(valid_text(choices.text(_MARKER)), choices.text(_MARKER, 4))
    visible = "".join(each for each in whole if unicodedata.category(each) != "Cf")
    assert len(re.findall(r"<\s*/?\s*untrusted-content", visible, re.IGNORECASE)) == 2, whole
    assert whole.endswith("\n</untrusted-content>")
    whole.encode()


def final(choices):
    """Any reply can be read, FINAL's text never becomes code, and a quoted answer comes through as it is."""
    text = choices.text(_REPLY)
    if found := read_reply(text)[1]:
        (statement,) = ast.parse(found.code).body
        assert [argument.value for argument in statement.value.args] == [found.text]
    if text not in ("", "...", "…"):
        assert read_reply(f"So:\nFINAL({text!r})\n") == ([], Final(text)), text
