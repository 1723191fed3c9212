"""Reading a file: text in pages, a notebook's cells, a PDF or an image."""

import asyncio
import contextlib
import io
import itertools
from pathlib import Path
from typing import ClassVar

from turnwheel.core.calls import ToolContext
from turnwheel.core.errors import ToolError
from turnwheel.core.parts import PDF, Document, image_type, media_type_of
from turnwheel.core.tool import Aliases, Output
from turnwheel.tools import seen_files
from turnwheel.tools.function import tool
from turnwheel.tools.toolset import OF_A_PATH, READS, FileToolset, judged_path
from turnwheel.views.figures import counted
from turnwheel.workspace.disk import MAX_FILE_BYTES, read_start
from turnwheel.workspace.textfile import TextFile, split_lines

USUAL_LINES = 2000
MAX_ATTACHED_TOKENS = 40_000
_MAX_NAMES = 100
_SMALL_FILE_BYTES = 64 * 1024
_IN_DOUBT = "The file is not UTF-8 and its encoding is not known, so characters beyond ASCII may be shown wrongly."
_CELLS = "These are the notebook's cells. The file itself, which an edit must match, is JSON."


class Reading(FileToolset):
    names = ("read_file",)
    aliases: ClassVar = {"read_file": Aliases(("Read", "read"), OF_A_PATH)}

    @tool(effects=READS, replay_safe=True, access=FileToolset.reads, kind="read", verb="Read", subject="path")
    async def read_file(self, context: ToolContext, path: str, offset: int = 1, limit: int | None = None) -> Output:
        """Read text, an image, a PDF or a notebook. `offset` and `limit` count lines."""
        self._folder.require_file(real := judged_path(context), path)
        if real.is_dir() and not context.is_nested:
            raise ToolError(f"{path} is a folder, not a regular file. It holds: {self._names_in(real) or 'nothing'}")
        data, size = await _start_of(real, path)
        await seen_files.remember(context.turn, self._folder.relative(real), data, is_read=True)
        if media_type := image_type(data):
            from turnwheel.tools.pictures import as_shown

            return await asyncio.to_thread(as_shown, path, media_type, data, size)
        if media_type_of(data) == PDF and size == len(data) and not context.is_nested:
            return await _pdf(context, path, data, offset, limit)
        file = TextFile.decode(data, whole=size == len(data))
        if file is None:
            return Output(f"{path} is a binary file of {size:,} bytes. It starts: {data[:32].hex(' ')}")
        if context.is_nested:  # a script wants the text itself
            if size > len(data):
                raise ToolError(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Read it in parts, with a command.")
            wanted = io.StringIO(file.text, newline="\n").readlines()[max(1, offset) - 1 :][:limit]
            return Output("".join(wanted), details={"fact": counted(len(wanted), "line")})
        if real.suffix == ".ipynb":
            from turnwheel.tools.notebooks import cells_in

            if cells := cells_in(file.text):
                return _paged(context, cells, offset, limit, _CELLS)
        past = f"The file is {size:,} bytes; use a command for what lies past its first {MAX_FILE_BYTES >> 20} MB."
        return _paged(context, file.text, offset, limit, past * (size > len(data)), _IN_DOUBT * file.is_a_guess)

    def _names_in(self, folder: Path) -> str:
        with contextlib.suppress(OSError):
            shown = filter(self._folder.bounds.searchable, itertools.islice(folder.iterdir(), _MAX_NAMES))
            return ", ".join(sorted(self._folder.relative(each) + "/" * each.is_dir() for each in shown))
        return ""


async def _start_of(real: Path, shown: str) -> tuple[bytes, int]:
    """A small file is read in less time than a hop to another thread takes."""
    try:
        is_small = real.stat().st_size <= _SMALL_FILE_BYTES
    except OSError:
        is_small = True  # the read says what is wrong
    return read_start(real, shown) if is_small else await asyncio.to_thread(read_start, real, shown)


async def _pdf(context: ToolContext, path: str, data: bytes, offset: int, limit: int | None) -> Output:
    """A short one goes whole, with its figures. A long one would fill the window, so its text is paged."""
    from turnwheel.core.pdfs import text_in

    document = Document(PDF, data, name=Path(path).name)
    if document.tokens <= MAX_ATTACHED_TOKENS and offset <= 1 and limit is None:
        return Output(f"{path}: a PDF of {len(data):,} bytes", documents=[document])
    if not (text := await text_in(data)):
        raise ToolError(f"{path} holds no text that can be read. Use a command to turn some pages into images.")
    return _paged(context, text, offset, limit, "This is the PDF's text, without its figures.")


def _paged(context: ToolContext, text: str, offset: int, limit: int | None, *remarks: str) -> Output:
    most = USUAL_LINES if limit is None else max(1, limit)
    shown, advice = _page(split_lines(text), max(1, offset), most, context.turn.output_chars)
    if context.turn.profile.brief:  # a small model takes the numbers for a part of the text
        shown = [line.partition("| ")[2] for line in shown]
    advice = " ".join(filter(None, (advice, *remarks)))
    return Output("\n".join(shown), advice=advice, details={"fact": counted(len(shown), "line")}, whole="")


def _page(lines: list[str], first: int, limit: int, room: int) -> tuple[list[str], str]:
    """No offset reaches the rest of a line, so one is cut only if it would not fit on a page of its own."""
    if first > len(lines):
        return [], f"The file has {len(lines)} lines." if lines else "The file is empty."
    shown, left = list[str](), room
    for number, line in enumerate(lines[first - 1 : first - 1 + limit], first):
        numbered = f"{number}| {line}"
        if len(numbered) >= room:
            numbered = f"{numbered[: room // 2]}… [the line has {len(line):,} characters]"
        if (left := left - len(numbered) - 1) < 0 and shown:
            break
        shown.append(numbered)
    last = first + len(shown) - 1
    return shown, f"Lines {first} to {last} of {len(lines)}. Go on with offset={last + 1}." if last < len(lines) else ""
