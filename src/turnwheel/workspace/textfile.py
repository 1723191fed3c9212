"""Bytes as text, in such a way that every byte outside an edit stays as it was."""

import codecs
import re
from dataclasses import dataclass
from typing import Self

from turnwheel.core.errors import ToolError
from turnwheel.workspace.disk import MAX_FILE_BYTES

LINE_END = re.compile(r"\r\n|\n|\r")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WIDE = ("utf-16", "utf-32")
_ENCODINGS = ("ascii", "utf-8", "iso-8859-1", *(name + order for name in _WIDE for order in ("", "-le", "-be")))


@dataclass(frozen=True, slots=True)
class TextFile:
    text: str
    mark: bytes = b""
    encoding: str = "utf-8"

    @classmethod
    def decode(cls, data: bytes, *, whole: bool = True) -> Self | None:
        """None for binary data. Encoding the result gives the same bytes back."""
        encoding = _encoding_of(data)
        try:
            text = codecs.getincrementaldecoder(encoding)(_errors(encoding)).decode(data, final=whole)
        except UnicodeDecodeError:
            return None
        if "\0" in text[:8192]:
            return None
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        return cls(text.removeprefix(mark), mark.encode(encoding), encoding)

    @property
    def is_a_guess(self) -> bool:
        """It is not Unicode, so which characters its bytes stand for cannot be known."""
        return self.encoding == "latin-1" or (not self.text.isascii() and bool(_STRAY_BYTE.search(self.text)))

    def encode(self, text: str) -> bytes:
        try:
            return self.mark + text.encode(self.encoding, _errors(self.encoding))
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"The file is in {self.encoding}, which has no {character!r}. Nothing changed.") from error


def _encoding_of(data: bytes) -> str:
    if data.isascii() and b"\0" not in data:  # chardet would obey a `<meta charset>` that a program merely quotes
        return "utf-8"
    import chardet

    name = chardet.detect(
        data, max_bytes=MAX_FILE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="iso-8859-1", compat_names=False
    )["encoding"]
    if name in _WIDE:  # Python's codec of this name would write the machine's byte order
        return f"{name}-le" if data.startswith(codecs.BOM_LE) else f"{name}-be"
    if name in (None, "ascii"):  # it names none for a coloured log
        return "utf-8"
    return name.replace("iso8859-1", "latin-1")


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "surrogatepass"


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this does not split at a form feed or U+2028."""
    lines = LINE_END.split(text) if "\r" in text else text.split("\n")
    return lines if lines[-1] else lines[:-1]
