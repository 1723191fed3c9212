"""Reading text files as people's editors save them."""

import codecs
import os
from pathlib import Path

from turnwheel.core.errors import UsageError

MAX_SETTINGS_BYTES = 4 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def sniff_encoding(data: bytes) -> tuple[bytes, str]:
    """The byte order mark, if any, and the encoding."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    even, odd = data[0:256:2], data[1:256:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if len(data) >= 4 and zeros.count(0) > 0.8 * len(zeros) and all(byte >= 9 for byte in letters):
            return b"", encoding
    return b"", "utf-8"


def decode_text(data: bytes) -> str:
    """Text with plain newlines. Raises ValueError, naming the line, if the bytes are not Unicode."""
    mark, encoding = sniff_encoding(data)
    try:
        text = data[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding.upper()}; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_settings_file(path: str | os.PathLike[str], max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) <= max_bytes:
            return decode_text(data)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from error
    raise UsageError(f"{path} is over {max_bytes >> 20} MB. Check that it is the right file.")
