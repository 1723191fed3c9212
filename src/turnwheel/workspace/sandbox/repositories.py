"""What in a repository can make git run a program, when the user next runs git outside the sandbox."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from turnwheel.core.files import read_foreign_file
from turnwheel.workspace.paths import GIT_CONTROLS
from turnwheel.workspace.programs import ask_git
from turnwheel.workspace.walk import repository_of

_RUNS_NOTHING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|worktree"
    r"|autocrlf|sparsecheckout\w*)|(user|extensions|pull|push|advice|color)\.\w+|(commit|tag)\.gpgsign|gc\.auto"
    r"|remote\..+\.(url|pushurl|fetch|tagopt|mirror|promisor|partialclonefilter)|branch\..+\.(remote|merge|rebase)"
    r"|submodule\.(.+\.)?(url|active)|init\.defaultbranch|lfs\.repositoryformatversion"
)


def git_folders(root: Path) -> list[Path]:
    """The git folders that a commit writes to: outside the workspace if it is a subfolder or a linked worktree."""
    if (top := repository_of(root)) is None:
        return []
    if (marker := top / ".git").is_dir():
        return [marker.resolve()] if (marker / "HEAD").exists() else []
    if not marker.is_file():
        return []
    own = (marker.parent / read_foreign_file(marker).removeprefix("gitdir:").strip()).resolve()
    if not (own / "HEAD").exists():
        return []
    if (own / "gitdir").is_file():  # a linked worktree, whose git folder must point back at it
        return [own.parent.parent, own] if Path(read_foreign_file(own / "gitdir").strip()).resolve() == marker else []
    return [own] if "modules" in own.parts else []


def named_by_git(root: Path) -> Iterator[Path]:
    """The user's own settings of git's, those that the repository's include, and where hooks have been moved to."""
    yield from (Path.home() / ".gitconfig", Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git"))
    with contextlib.suppress(OSError):
        config = read_foreign_file(root / ".git/config")
        for key, named in re.findall(r"(?im)^\s*(hookspath|path)\s*=\s*(.+)$", config):
            base = root / ".git" if key.lower() == "path" else root
            if (path := base / os.path.expanduser(named.strip().strip('"'))) != root:
                yield path


def controls_of(git: Path) -> list[str]:
    """In a git folder, and in those of its worktrees and submodules. Not all of them exist."""
    folders = [git, *git.glob("worktrees/*")] if os.path.isdir(f"{git}/worktrees") else [git]
    for depth in ("*", "*/*", "*/*/*") if os.path.isdir(f"{git}/modules") else ():
        folders += (head.parent for head in git.glob(f"modules/{depth}/HEAD") if head.parent.name != "logs")
    return [f"{folder}/{name}" for folder in folders for name in GIT_CONTROLS]


def nested_markers(folders: Sequence[Path]) -> list[Path]:
    """Each `.git` one or two levels down. Not by a glob, which takes several times as long, twice a command."""
    near = [inner for folder in folders for inner in _folders_in(str(folder))]
    markers = (f"{each}/.git" for each in (*near, *(inner for folder in near for inner in _folders_in(folder))))
    return [Path(marker) for marker in markers if os.access(marker, os.F_OK)]


def _folders_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:  # a link may be a loop, over which only `isdir` does not raise
            return [each.path for each in entries if (os.path.isdir(each) if each.is_symlink() else each.is_dir())]
    except OSError:
        return []


class NewRepositories:
    """No mount can protect a repository that a command makes, and git looks into one that is nested in the user's."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._known: set[Path] | None = None
        self._links: dict[Path, tuple[int, list[Path]]] = {}

    @property
    def are_watched(self) -> bool:
        return self._known is not None

    def watch(self, nested: list[Path]) -> None:
        """Those that there are now are the user's."""
        if self._known is None:
            self._known = set(self._git_folders(nested))

    def what_could_run(self) -> list[Path]:
        """In those that have appeared since. This ends the watch."""
        known, self._known = self._known, None
        if known is None:
            return []
        new = [each for each in self._git_folders(nested_markers(self._folders)) if each not in known]
        return [path for each in new if any(map(each.is_relative_to, self._folders)) for path in _programs_in(each)]

    def _git_folders(self, nested: list[Path]) -> Iterator[Path]:
        left, seen = [*self._folders, *(marker.parent for marker in nested)], set[Path]()
        while left:
            if (tree := left.pop().resolve()) not in seen and (own := _led_to(tree / ".git")):
                seen.add(tree)
                yield from (own, _led_to(own / "commondir") or own)
                left += self._linked(tree, own / "index")

    def _linked(self, tree: Path, index: Path) -> list[Path]:
        """The repositories that this one has as entries, at any depth."""
        changed_at = index.stat().st_ctime_ns if os.path.isfile(index) else 0
        if changed_at and self._links.get(tree, (0,))[0] != changed_at:
            entries = re.findall(r"(?:^|\0)160000 [^\t]+\t([^\0]+)", ask_git(tree, "ls-files", "--stage", "-z"))
            self._links[tree] = (changed_at, [tree / name for name in entries])
        return self._links[tree][1] if changed_at else []


def _led_to(marker: Path) -> Path | None:
    """A folder, or a file that names one."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if marker.is_file():
            with marker.open(errors="replace") as file:
                marker = marker.parent / file.read(4096).removeprefix("gitdir:").strip()
        return marker.resolve() if marker.is_dir() else None
    return None


def _programs_in(git: Path) -> Iterable[Path]:
    for config in filter(os.path.isfile, (git / "config", git / "config.worktree")):
        keys = ask_git(Path("/"), "config", "--file", str(config), "--list", "--name-only").splitlines()
        if not all(map(_RUNS_NOTHING.fullmatch, keys)) or (not keys and config.stat().st_size):
            yield config
    yield from (hook for hook in git.glob("hooks/*") if not hook.suffix)
