"""Snapshots of a workspace, in a git object store of our own. The user's repository is never read or written."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from turnwheel.core.errors import ToolError, TurnwheelError
from turnwheel.core.text import new_id, stable_id
from turnwheel.workspace.disk import DRAFT, MAX_FILE_BYTES, write_atomically
from turnwheel.workspace.programs import find_program, trusted_path
from turnwheel.workspace.walk import walk

MAX_FILES = 20_000
MAX_BYTES = 256 * 2**20
MAX_LISTING_SECONDS = 3.0
PULSE_SECONDS = 0.1
_GIT_SECONDS = 60
_AS_THEY_ARE = "* -text -filter -ident -working-tree-encoding\n"
_LINK = "120000"


class SnapshotError(TurnwheelError):
    pass


class _TooLargeError(SnapshotError):
    pass


class Snapshot(msgspec.Struct, frozen=True, omit_defaults=True):
    root: str
    tree: str
    notes: str
    """A blob with what a tree cannot hold."""
    partial: bool = False
    only: list[str] | None = None
    """Of a turn's second snapshot: the only files that the agent can have changed."""


class _Notes(msgspec.Struct):
    left_out: list[bytes] = []
    passed_over: list[bytes] = []
    foreign: list[bytes] = []
    empty_folders: list[bytes] = []
    modes: list[tuple[bytes, int]] = []


class Version(NamedTuple):
    """A file's content and permissions."""

    blob: str
    mode: int
    is_link: bool


class Listing(NamedTuple):
    files: dict[str, Version]
    left_out: set[str]
    passed_over: set[str]
    """New folders, left out to keep within the limits."""
    foreign: set[str]
    """Files that changed after the session's process had died."""
    empty_folders: set[str]

    def covers(self, path: str) -> bool:
        """False for a path that was ignored or too large: its absence from `files` says nothing."""
        return not any(str(each) in self.left_out for each in (Path(path), *Path(path).parents))


class Snapshots:
    """Its methods block, so call them from a thread."""

    def __init__(self, home: Path, root: Path, own_files: Sequence[Path] = ()) -> None:
        self.root = root
        self._git_dir = home / stable_id(str(root), length=16)
        self._own_files = "|".join(re.escape(str(path)) for path in (home, *own_files))

    def pulse(self, session_id: str) -> None:
        """Note that the session's process is alive, so that what changes after its death is known to be the user's."""
        with contextlib.suppress(OSError):
            self._pulse_file(session_id).touch()

    def _pulse_file(self, session_id: str) -> Path:
        return self._git_dir / f"alive-{stable_id(session_id)}"

    def take(self, crashed_session: str | None = None) -> Snapshot:
        index, shared = self._git_dir / f"index-{new_id()}", self._git_dir / "index"
        died_at = float("inf")
        if crashed_session:
            pulse = self._pulse_file(crashed_session)
            died_at = pulse.stat().st_mtime + 2 * PULSE_SECONDS if pulse.exists() else 0
        try:
            files, notes = self._list(died_at, None)
        except _TooLargeError:  # an install into a folder that is not ignored must not cost the rest its cover
            if not shared.exists():
                raise
            earlier = map(Path, os.fsdecode(self._git("ls-files", "-z", index=shared)).split("\0"))
            files, notes = self._list(died_at, {str(self.root / parent) for path in earlier for parent in path.parents})
        try:
            self._prepare()
            if shared.exists():  # git then hashes only the files whose status has changed
                shutil.copy2(shared, index)
            stale = set(self._git("ls-files", "-z", index=index).split(b"\0")) - {b"", *files}
            if stale:
                self._git("update-index", "--force-remove", "-z", "--stdin", given=b"\0".join(stale), index=index)
            self._git("update-index", "--add", "--remove", "-z", "--stdin", given=b"\0".join(files), index=index)
            tree = self._git("write-tree", index=index)
            if index.exists():
                index.replace(shared)
        except (OSError, ToolError) as error:
            raise SnapshotError(f"its snapshot could not be written ({error})") from error
        finally:
            index.unlink(missing_ok=True)
        blob = self._git("hash-object", "-w", "--stdin", given=msgspec.json.encode(notes))
        return Snapshot(str(self.root), tree.decode().strip(), blob.decode().strip(), bool(notes.passed_over))

    def listing(self, snapshot: Snapshot) -> Listing:
        notes = msgspec.json.decode(self._git("cat-file", "blob", _checked(snapshot.notes)), type=_Notes)
        modes, files = dict(notes.modes), {}
        for row in filter(None, self._git("ls-tree", "-rz", _checked(snapshot.tree)).split(b"\0")):
            fields, _, path = row.partition(b"\t")
            kind, _, blob = fields.decode().split()
            files[os.fsdecode(path)] = Version(blob, modes.get(path, int(kind, 8) & 0o777), kind == _LINK)
        lists = (notes.left_out + notes.passed_over, notes.passed_over, notes.foreign, notes.empty_folders)
        return Listing(files, *(set(map(os.fsdecode, paths)) for paths in lists))

    def changed_between(self, before: Snapshot, after: Snapshot) -> list[str]:
        if before.tree == after.tree:
            return []
        names = self._git("diff-tree", "-r", "-z", "--name-only", _checked(before.tree), _checked(after.tree))
        return names.decode(errors="replace").split("\0")[:-1]

    def content(self, version: Version) -> bytes:
        return self._git("cat-file", "blob", version.blob)

    def restore(self, path: str, version: Version | None, kept_folders: Collection[str]) -> None:
        """Put a file back, or with no version remove it, and the folders that this leaves empty."""
        target = self.root / path
        if Path(os.path.realpath(target.parent)) != target.parent:
            raise SnapshotError("a link now stands in its path")
        try:
            if version is None:
                target.unlink(missing_ok=True)
                self._remove_emptied(target.parent, kept_folders)
                return
            content = self.content(version)
            if target.is_symlink() or version.is_link:
                target.unlink(missing_ok=True)
            elif target.is_dir():
                target.rmdir()
            if version.is_link:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(os.fsdecode(content))
            else:
                write_atomically(target, content, name=path, mode=version.mode)
        except (OSError, ToolError) as error:
            raise SnapshotError(getattr(error, "strerror", None) or str(error).rstrip(".")) from error

    def _remove_emptied(self, folder: Path, kept: Collection[str]) -> None:
        while folder != self.root and str(folder.relative_to(self.root)) not in kept:
            with contextlib.suppress(FileNotFoundError):
                if any(folder.iterdir()):
                    return
                folder.rmdir()
            folder = folder.parent

    def tidy(self, paths: Collection[str], kept_folders: Collection[str]) -> None:
        """Remove the drafts and the empty folders that a `restore` of these files leaves if it is killed."""
        for folder in sorted({(self.root / path).parent for path in paths}, reverse=True):
            if Path(os.path.realpath(folder)) == folder:
                with contextlib.suppress(OSError):
                    for draft in folder.glob(DRAFT.format("*")):
                        draft.unlink()
                    self._remove_emptied(folder, kept_folders)

    def keep_only(self, kept: Collection[str], older_than: float) -> None:
        """Remove what these trees and notes do not need. What is newer may belong to a snapshot being taken."""
        if (self._git_dir / "HEAD").exists():
            rows = self._git(
                "cat-file", "--batch-check", given="".join(f"{_checked(each)}\n" for each in kept).encode()
            )
            present = [row[:40] for row in rows.decode().splitlines() if not row.endswith("missing")]
            self._git("prune", f"--expire=@{older_than:.0f} +0000", *present, index=self._git_dir / "index")

    def exist(self) -> bool:
        return self._git_dir.exists()

    def discard(self) -> None:
        shutil.rmtree(self._git_dir, ignore_errors=True)

    def _list(self, died_at: float, only_folders: set[str] | None) -> tuple[list[bytes], _Notes]:
        files: list[bytes] = []
        notes, size, give_up = _Notes(), 0, time.monotonic() + MAX_LISTING_SECONDS
        start = len(str(self.root).rstrip("/")) + 1
        own = re.compile(rf"({self._own_files})(/|$)")
        for entry, ignored in walk(self.root, _global_ignore_files(), only_folders):
            if own.match(entry.path):
                continue
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            path, mode = os.fsencode(entry.path[start:]), status.st_mode
            regular = stat.S_ISREG(mode) and status.st_size <= MAX_FILE_BYTES and os.access(entry, os.R_OK)
            if stat.S_ISDIR(mode) and not ignored:
                (notes.passed_over if os.listdir(entry) else notes.empty_folders).append(path)
                continue
            if ignored or not (regular or stat.S_ISLNK(mode)):
                notes.left_out.append(path)
                continue
            files.append(path)
            size += status.st_size
            if status.st_ctime > died_at:
                notes.foreign.append(path)
            if regular and stat.S_IMODE(mode) not in (0o644, 0o755):
                notes.modes.append((path, stat.S_IMODE(mode)))
            if len(files) > MAX_FILES or size > MAX_BYTES or time.monotonic() > give_up:
                raise _TooLargeError(f"it is too large (the limits are {MAX_FILES:,} files and {MAX_BYTES >> 20} MB)")
        return files, notes

    def _prepare(self) -> None:
        """The least that git takes for a repository. Any number of processes may make it at once."""
        if (self._git_dir / "HEAD").exists():
            return
        self._git_dir.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("objects", "refs", "info"):
            (self._git_dir / name).mkdir(parents=True, exist_ok=True)
        for name, content in (("info/attributes", _AS_THEY_ARE), ("HEAD", "ref: refs/heads/none\n")):
            write_atomically(self._git_dir / name, content.encode(), name=name)

    def _git(self, *arguments: str, given: bytes = b"", index: Path | None = None) -> bytes:
        env = {"PATH": trusted_path(), "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
        env |= {"GIT_DIR": str(self._git_dir), "GIT_WORK_TREE": str(self.root), "GIT_INDEX_FILE": str(index or "none")}
        command = ["git", "-c", "core.looseCompression=1", *arguments]
        try:
            done = subprocess.run(
                command, input=given, cwd=self.root, env=env, capture_output=True, timeout=_GIT_SECONDS, check=False
            )
        except FileNotFoundError as error:
            raise SnapshotError("git is not installed" if self.root.is_dir() else "its folder is gone") from error
        except subprocess.TimeoutExpired as error:
            raise SnapshotError(f"git took over {_GIT_SECONDS} s") from error
        if done.returncode:
            raise SnapshotError(f"git failed ({done.stderr.decode(errors='replace').strip()[:200]})")
        return done.stdout


def _checked(object_id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{40}", object_id):  # it comes from a log, which may have been imported
        raise SnapshotError("its record is damaged")
    return object_id


def _global_ignore_files() -> list[Path]:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore").expanduser()
    if not (git := find_program("git")):
        return [usual]
    command = [git, "config", "--global", "--path", "core.excludesFile"]
    env = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_CONFIG_HOME") if name in os.environ}
    named = subprocess.run(command, cwd="/", env=env, capture_output=True, check=False).stdout.strip()
    return [Path(os.fsdecode(named)) if named else usual]
