"""Suggestions for the word that is being typed: a command, its argument, or a file after `@`."""

import contextlib
import heapq
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from turnwheel.cli.chat.draft import Suggestion
from turnwheel.workspace.walk import walk

MAX_FILES = 20_000
_MAX_SUGGESTIONS = 50
_MENTION = re.compile(r'(?:^|\s)(@[^\s"]*)$')


def files_in(workspace: Path) -> list[str]:
    """Those that git would not ignore, and their folders."""
    found = (each.entry.path for each in walk(workspace) if not each.ignored)
    files = [os.path.relpath(path, workspace) for path in itertools.islice(found, MAX_FILES)]
    folders = {path[: slash.end()] for path in files for slash in re.finditer("/", path)}
    return [path for path in (*folders, *files) if path.isprintable()]


def starting_with(typed: str, choices: Mapping[str, str]) -> list[Suggestion]:
    """`choices` gives a description of each. One that was typed in full comes first."""
    names = sorted((name for name in choices if name.startswith(typed)), key=lambda name: name != typed)
    return [Suggestion(name, len(typed), choices[name]) for name in names]


def mentions(before_cursor: str, files: Sequence[str], workspace: Path) -> list[Suggestion]:
    if not (word := _MENTION.search(before_cursor[-1000:])):
        return []
    typed = word[1][1:]
    wanted = typed.lower()

    def rank(path: str) -> tuple[object, ...]:
        lower = path.lower()
        is_start = lower.startswith(wanted) or lower.rstrip("/").rpartition("/")[2].startswith(wanted)
        return path != typed, not is_start, path.startswith("."), path.rstrip("/").count("/"), path

    candidates = _on_disk(typed, workspace) if typed.startswith(("/", "~", "./", "../")) else files
    found = (path for path in candidates if wanted in path.lower() and not (path == typed and path.endswith("/")))
    best = heapq.nsmallest(_MAX_SUGGESTIONS, found, rank)
    return [Suggestion(f'@"{path}"' if " " in path else f"@{path}", len(word[1])) for path in best]


def _on_disk(typed: str, workspace: Path) -> Iterable[str]:
    folder = typed[: typed.rfind("/") + 1]
    with contextlib.suppress(OSError), os.scandir(workspace / os.path.expanduser(folder)) as listing:
        entries = itertools.islice(listing, MAX_FILES)
        return [folder + each.name + "/" * each.is_dir() for each in entries if each.name.isprintable()]
    return ()
