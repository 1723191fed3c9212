"""Listing the files of a tree that `.gitignore` does not exclude, by the rules that ripgrep follows."""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from turnwheel.core.files import MAX_SETTINGS_BYTES
from turnwheel.workspace.globs import glob_regex


class _Rules(NamedTuple):
    base: str
    pattern: re.Pattern[str]
    """A group for each rule, the last first, since the last that matches decides. A folder's path ends in a slash."""
    ignores: list[bool]


class Found(NamedTuple):
    entry: os.DirEntry[str]
    ignored: bool


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def walk(folder: Path, more_rules: Sequence[Path] = (), only_folders: Container[str] | None = None) -> Iterator[Found]:
    """Everything but the folders that have content and are entered. Links are not followed."""
    repository = repository_of(folder)
    weakest = [rules for path in more_rules for rules in _read_rules(path, str(repository or folder))]
    inherited: list[_Rules] = []
    for parent in reversed(folder.parents):
        if repository is None or parent.is_relative_to(repository):
            inherited = _rules_in(str(parent), inherited, in_repository=repository is not None)
    pending: list[tuple[os.DirEntry[str] | None, list[_Rules]]] = [(None, inherited)]
    while pending:
        within, rules = pending.pop()
        current = within.path if within else str(folder)
        rules = _rules_in(current, rules, in_repository=repository is not None)
        try:
            with os.scandir(current) as listing:
                entries = [entry for entry in listing if entry.name != ".git"]
        except OSError:
            continue
        if within and not entries and not os.path.lexists(f"{current}/.git"):
            yield Found(within, ignored=False)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            ignored = _is_ignored(entry.path + "/" * is_folder, [*weakest, *rules])
            if is_folder and not ignored and (only_folders is None or entry.path in only_folders):
                pending.append((entry, rules))
            else:
                yield Found(entry, ignored)


def _rules_in(folder: str, inherited: list[_Rules], *, in_repository: bool) -> list[_Rules]:
    if Path(folder, ".git").exists():  # another repository's rules stop at this one's root
        inherited = [*(() if in_repository else inherited), *_read_rules(Path(folder, ".git/info/exclude"), folder)]
    return [*inherited, *_read_rules(Path(folder, ".gitignore"), folder)]


def _read_rules(path: Path, base: str) -> list[_Rules]:
    try:
        usable = path.is_file() and path.stat().st_size <= MAX_SETTINGS_BYTES
        lines = path.read_text("utf-8-sig", "replace").splitlines() if usable else []
    except OSError:
        return []
    patterns, ignores = [], []
    for line in reversed(lines):
        rule = re.sub(r"(?<!\\)\s+$", "", line)
        if not (body := rule.removeprefix("!").removesuffix("/")) or rule.startswith("#"):
            continue
        with contextlib.suppress(ValueError):  # git passes over a malformed rule too
            regex = glob_regex(body.removeprefix("/") if "/" in body else f"**/{body}")
            patterns.append(f"({regex}(?<!/)/{'' if rule.endswith('/') else '?'})")
            ignores.append(not rule.startswith("!"))
    return [_Rules(base.rstrip("/") + "/", re.compile("|".join(patterns)), ignores)] if patterns else []


def _is_ignored(path: str, rules: list[_Rules]) -> bool:
    for base, pattern, ignores in reversed(rules):
        if match := pattern.fullmatch(path, len(base)):
            return ignores[(match.lastindex or 1) - 1]
    return False
