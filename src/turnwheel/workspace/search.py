"""Finding files by name and by content.

ripgrep, when it is there, only picks the files. Their lines are always matched here, so the results are the same.
"""

import asyncio
import contextlib
import heapq
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from turnwheel.core.errors import ToolError
from turnwheel.core.text import shorten
from turnwheel.workspace.disk import MAX_FILE_BYTES, read_start
from turnwheel.workspace.globs import Glob
from turnwheel.workspace.programs import find_program
from turnwheel.workspace.textfile import TextFile, split_lines
from turnwheel.workspace.walk import repository_of, walk

SEARCH_SECONDS = 60
_MAX_LINE_CHARS = 300
_RIPGREP_FLAGS = ("--no-config", "--hidden", "--no-ignore-dot", "--no-ignore-global", "--no-messages", "--null")
_CONTENT_FLAGS = ("--files-with-matches", "--text", "--encoding=none")
# With a NUL, a byte order mark, a lone CR or bytes that are not UTF-8, ripgrep cannot tell the lines. It picks those.
# To pick all that is not ASCII would be simpler, but one dash in a comment would then cost a scan of the file here.
_NOT_PLAIN_UTF8 = r"""(?x-u: \x00 | \r. | ^\xef\xbb\xbf | [\xc0\xc1\xf5-\xff]
    | (?: [\xc2-\xf4] | [\xe0-\xf4] @ | [\xf0-\xf4] @@ ) (?: [^\x80-\xbf] | $ )
    | (?: ^ | [\x00-\x7f] | [\xc2-\xdf] @ | [\xe0-\xef] @@ | [\xf0-\xf4] @@@ ) @
    | \xe0[\x80-\x9f] | \xed[\xa0-\xbf] | \xf0[\x80-\x8f] | \xf4[\x90-\xbf]
)""".replace("@", r"[\x80-\xbf]").replace("\n", "")
# Where ripgrep's syntax differs without being an error: word edges, set operations, and anchors to the whole text.
_DIALECT = re.compile(r"\\[<>AzZ]|\\b\{|\[[^\]]*(\[|&&|--|~~)|\(\?[a-zA-Z-]*[RUu]")

Visible = Callable[[Path], bool]


class Query(NamedTuple):
    pattern: str
    glob: str | None = None
    context: int = 0
    files_only: bool = False


class Page(NamedTuple):
    lines: list[str]
    matches: int
    more: bool
    passed_over: Sequence[str] = ()
    """Files that could not be searched, each with the reason."""


async def find_files(folder: Path, pattern: str, limit: int, visible: Visible | None = None) -> Page:
    """Paths relative to the folder, in order."""
    names = await _candidates(folder, pattern, None)
    if visible:
        names = [name for name in names if _is_visible(folder / name, visible)]
    return Page(heapq.nsmallest(limit, names), min(limit, len(names)), len(names) > limit)


def _is_visible(file: Path, visible: Visible | None) -> bool:
    return visible is None or (visible(file) and visible(file.resolve()))


async def find_lines(
    target: Path, query: Query, limit: int, label: Callable[[Path], str], visible: Visible | None = None
) -> Page:
    """`path:number: line` for each match in a file or under a folder; and with dashes, the lines around it."""
    import regex

    try:
        compiled = regex.compile(query.pattern)
    except (regex.error, RecursionError) as error:
        raise ToolError(
            f"The pattern is not a valid regular expression: {error}. Escape special characters."
        ) from error
    if target.is_dir():
        files = (target / name for name in sorted(await _candidates(target, query.glob, query.pattern)))
    elif (size := read_start(target, label(target), 0)[1]) > MAX_FILE_BYTES:
        raise ToolError(f"{label(target)} is {size:,} bytes, over the {MAX_FILE_BYTES >> 20} MB limit. Use a command.")
    else:
        files = (file for file in [target])
    deadline = time.monotonic() + SEARCH_SECONDS

    def place_in(line: str) -> int | None:
        if (timeout := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return match.start() if (match := compiled.search(line, timeout=timeout)) else None

    def search() -> Page:
        found, count, passed_over = list[str](), 0, list[str]()
        for file in (file for file in files if _is_visible(file, visible)):
            try:
                for lines in _matches(file, label(file), query, place_in):
                    if count == limit:
                        return Page(found, count, True, passed_over)
                    found, count = [*found, *lines], count + 1
            except ToolError as error:
                passed_over.append(str(error))
        return Page(found, count, False, passed_over)

    try:
        return await asyncio.to_thread(search)
    except TimeoutError:
        raise ToolError(f"The search took over {SEARCH_SECONDS} s. Narrow the path, or simplify the pattern.") from None
    finally:
        deadline = 0  # stops the thread, if this was cancelled


def _matches(file: Path, name: str, query: Query, place_in: Callable[[str], int | None]) -> Iterator[list[str]]:
    """For each, the lines that it adds. Raises ToolError if the file cannot be searched."""
    real = Path(os.path.realpath(file))
    if (size := read_start(real, name, 0)[1]) > MAX_FILE_BYTES:
        raise ToolError(f"{name}, which at {size:,} bytes is over the limit. Use a command.")
    decoded = TextFile.decode(data := read_start(real, name)[0])
    if decoded is None or "\0" in decoded.text:
        if any(place_in(line) is not None for line in split_lines(data.decode(errors="replace"))):
            yield [name if query.files_only else f"{name}: a binary file, or text with a NUL, which matches"]
        return
    lines, shown_to = split_lines(decoded.text), 0
    for at, line in enumerate(lines):
        if (place := place_in(line)) is None:
            continue
        if query.files_only:
            yield [name]
            return
        first, following = max(shown_to, at - query.context), range(at + 1, min(len(lines), at + 1 + query.context))
        after = list(itertools.takewhile(lambda each: place_in(lines[each]) is None, following))
        shown_to = at + 1 + len(after)
        around = [f"{name}-{each + 1}- {shorten(lines[each], _MAX_LINE_CHARS)}" for each in (*range(first, at), *after)]
        start = max(0, place - _MAX_LINE_CHARS // 3) if len(line) > _MAX_LINE_CHARS else 0
        around.insert(at - first, f"{name}:{at + 1}: {'…' * bool(start)}{shorten(line[start:], _MAX_LINE_CHARS)}")
        yield around


async def _candidates(folder: Path, glob: str | None, content: str | None) -> list[str]:
    """Files whose path fits the glob, and that may hold the content. A glob with no slash applies at any depth."""
    glob = (glob or "**").removeprefix("./")
    names = await _fitting(folder, glob, content)
    if "[" in glob:  # web frameworks name folders `[id]`
        names = [*{*names, *await _fitting(folder, re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", glob), content)}]
    with contextlib.suppress(OSError, ValueError):  # a file that is named is found, though it be ignored or a link
        named = folder / glob
        if ".." not in named.parts and named.is_file() and named.resolve().is_relative_to(folder):
            names = [*{*names, str(named.relative_to(folder))}]
    return names


async def _fitting(folder: Path, glob: str, content: str | None) -> list[str]:
    try:
        wanted = Glob(glob if "/" in glob else f"**/{glob}")
    except ValueError as error:
        raise ToolError(f"{error}.") from error
    *folders, name_glob = glob.split("/")
    fixed = list(itertools.takewhile(re.compile(r"\.?\w[\w.-]*").fullmatch, folders))
    start = Path(os.path.realpath(folder.joinpath(*fixed)))
    if not (start.is_relative_to(folder) and start.is_dir()):
        return []
    type_glob = name_glob if re.fullmatch(r"[\w.-]*\*?([\w.-]|\{[\w.-]+(,[\w.-]+)*\})+\*?", name_glob) else None
    names = await _ripgrep(start, type_glob, content)
    at_any_depth = folders[len(fixed) :] == ["**"] or not folders
    is_exact = at_any_depth and (name_glob in ("*", "**") or (names is not None and type_glob))
    if names is None:
        names = await asyncio.to_thread(_walked, start)
    if fixed:
        prefix = "/".join(fixed)
        names = [f"{prefix}/{name}" for name in names]
    return names if is_exact else list(filter(wanted.matches, names))


def _walked(folder: Path) -> list[str]:
    start = len(str(folder).rstrip("/")) + 1
    return [
        entry.path[start:] for entry, ignored in walk(folder) if not ignored and entry.is_file(follow_symlinks=False)
    ]


async def _ripgrep(folder: Path, name_glob: str | None, content: str | None) -> list[str] | None:
    """None if ripgrep is missing, or cannot do this search."""
    if not (program := find_program("rg")) or (content and _DIALECT.search(content)):
        return None
    arguments = [*_RIPGREP_FLAGS, "--glob=!.git"]
    if repository_of(folder) is None:
        arguments.append("--no-require-git")
    if name_glob:  # a type, unlike --glob, does not override .gitignore
        arguments += [f"--type-add=wanted:{name_glob}", "--type=wanted"]
    arguments += ["--files"] if content is None else [*_CONTENT_FLAGS, "-e", _NOT_PLAIN_UTF8, f"--regexp={content}"]
    arguments += ["-e", r"\r"] * ("$" in (content or ""))  # with --crlf, no pattern could find a lone CR
    with tempfile.TemporaryFile() as listed:  # reading a pipe meanwhile would take a core from ripgrep
        try:
            nothing = asyncio.subprocess.DEVNULL
            process = await asyncio.create_subprocess_exec(
                program, *arguments, cwd=folder, env={}, stdin=nothing, stdout=listed, stderr=nothing
            )
        except (OSError, ValueError):
            return None
        try:
            await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        listed.seek(0)
        output = listed.read()
    if process.returncode not in (0, 1):  # such as for a file that it could not read, which must be named
        return None
    return os.fsdecode(output).split("\0")[:-1]
