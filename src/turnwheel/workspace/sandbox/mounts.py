"""The file system that a command sees under bubblewrap. Paths are mostly strings here, since pathlib is slow."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from turnwheel.core.errors import ToolError
from turnwheel.workspace.paths import Bounds, PathPattern

_KEPT_IN_RUN = ("/run/current-system", "/run/opengl-driver", "/run/systemd/resolve/stub-resolv.conf")
_MASKED = (Path("/tmp"), Path("/run"))
_MOST_WORDS = 8700  # bubblewrap takes 9,000 in all
_AnyPath = TypeVar("_AnyPath", Path, str)


class View(NamedTuple):
    folders: Sequence[Path]
    """The workspace, and what counts as part of it."""
    may_write: bool
    slash_tmp: Path
    overlaid: Sequence[Path]
    """Their content stays readable, and what is written goes with the command."""
    own: Mapping[Path, Path]
    """The commands' temporary folder and caches, by where they appear."""


def mounts(view: View, bounds: Bounds, controls: Sequence[str]) -> list[str]:
    """Later mounts cover earlier ones."""
    flags, bind = (
        ["--bind", str(view.slash_tmp), "/tmp", "--tmpfs", "/run"],
        "--bind" if view.may_write else "--ro-bind",
    )
    for path in (*_KEPT_IN_RUN, *_programs_in_masked_folders(Path.home(), os.environ.get("PATH", ""))):
        flags += ["--ro-bind-try", path, path]
    flags += overlays(view.overlaid)
    for path in map(str, view.folders):
        flags += [bind, path, path]
    for target, source in view.own.items():
        flags += ["--bind", str(source), str(target)]
    return [*flags, *_guards(view.folders, bounds, controls, bounds.private, bind)]


def overlays(folders: Sequence[Path]) -> list[str]:
    return [flag for folder in map(str, folders) for flag in ("--overlay-src", folder, "--tmp-overlay", folder)]


def outermost(folders: Sequence[_AnyPath]) -> list[_AnyPath]:
    """A command could put a link in the place of any other, and the next would then get what that leads to."""
    given = {str(each): each for each in folders}
    return [each for text, each in given.items() if given.keys().isdisjoint(_parents(text))]


def _parents(path: str) -> Iterator[str]:
    while (parent := path.rpartition("/")[0] or "/") != path:
        yield (path := parent)


def masked_in(text: str, folders: Sequence[Path]) -> list[str]:
    kept = [*folders, *map(Path, _programs_in_masked_folders(Path.home(), os.environ.get("PATH", "")))]
    named = re.findall(r"(?<![\w.~}])/(?:tmp|run|var/run)/(?!turnwheel-\w{12}/)[\w./@+-]+", text)
    return [each for each in named[:20] if not is_under(Path(each), kept)]


def only_bounds(root: Path, bounds: Bounds) -> list[str]:
    """The file system as it is, but for read-only paths and denied reads."""
    flags = ["--dev-bind", "/", "/", "--cap-drop", "CAP_SYS_ADMIN", *_guards([root], bounds, (), (), "--bind")]
    for path in _existing(bounds.read_only):
        if not path.is_relative_to(root):
            flags += ["--ro-bind", str(path), str(path)]
    return flags


def _guards(
    writable: Sequence[Path], bounds: Bounds, controls: Sequence[str], private: Sequence[Path], bind: str
) -> list[str]:
    """A hidden folder cannot be entered. Were it merely empty, git would commit the removal of all that is in it."""
    guarded, tops = _real([*controls, *_existing(bounds.read_only)]), [*map(str, writable)]
    read_only = [path for path in (*guarded, *tops) if is_under(path, tops) and is_under(path, guarded)]
    visible = [*tops, str(Path.home())]
    secret = _real([*private, *_existing(bounds.unreadable)])
    hidden = [path for path in secret if is_under(path, visible) or not is_under(path, _MASKED)]
    flags: list[str] = []
    # A mount point cannot be renamed. Without this, a command could move a parent away and put its own in its place.
    parents = {parent for path in (*read_only, *hidden) for parent in _parents(path)}
    for parent in sorted(each for each in parents.difference(tops) if is_under(each, tops)):
        flags += [bind, parent, parent]
    for path in read_only:
        flags += ["--ro-bind", path, path]
    for path in outermost(hidden):
        if os.path.isdir(path):
            flags += ["--perms", "0", "--tmpfs", path, "--remount-ro", path]
        else:
            flags += ["--ro-bind", os.devnull, path]
    if len(flags) > _MOST_WORDS:
        raise ToolError(_too_many([*bounds.unreadable, *bounds.read_only]))
    return flags


def _too_many(patterns: Sequence[PathPattern]) -> str:
    count, widest = max(((len(_existing([each])), each.text) for each in patterns), default=(0, ""))
    return (
        f"the sandbox can guard about {_MOST_WORDS // 3:,} paths, and the rule for {widest} matches {count:,}. "
        "The user must change it to name their folder, which counts as one."
    )


def _existing(patterns: Sequence[PathPattern]) -> list[Path]:
    return [path for pattern in patterns for path in pattern.existing()]


def _real(paths: Sequence[Path | str]) -> list[str]:
    """Of those that exist."""
    return sorted({os.path.realpath(path) for path in paths if os.access(path, os.F_OK)})


def is_under(path: Path | str, folders: Sequence[Path | str]) -> bool:
    return f"{path}/".startswith(tuple([f"{str(folder).rstrip('/')}/" for folder in folders]))


@functools.lru_cache(maxsize=1)
def _programs_in_masked_folders(home: Path, search_path: str) -> list[str]:
    """A home or an environment that lives under /tmp must not vanish with the rest of it."""
    folders = (home, *map(Path, search_path.split(os.pathsep)))
    prefixes = (each.parent if each.name == "bin" and each.parent not in _MASKED else each for each in folders)
    return [str(prefix) for prefix in prefixes if prefix not in _MASKED and is_under(prefix, _MASKED)]
