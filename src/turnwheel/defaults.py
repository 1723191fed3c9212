"""An agent's workspace, and the built-in extensions that come with it. An agent without them imports none of this."""

import difflib
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from shutil import rmtree

from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.settings import Limits
from turnwheel.core.store import Store
from turnwheel.extensions.packs.extension import PackShelf
from turnwheel.extensions.packs.pack import Packs
from turnwheel.extensions.permissions.rules import WRITERS
from turnwheel.extensions.permissions.settings import Permissions
from turnwheel.extensions.project import Project
from turnwheel.extensions.rewind.snapshotting import Snapshotting
from turnwheel.extensions.situation import Situation
from turnwheel.extensions.workspace_size import WorkspaceSize
from turnwheel.tools import small
from turnwheel.tools.conversation import Conversation
from turnwheel.tools.files import Files
from turnwheel.tools.launching import Launcher, ShellSettings
from turnwheel.tools.memory import Memory
from turnwheel.tools.shell import Shell
from turnwheel.tools.skills import Skills
from turnwheel.tools.web import Web
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.paths import Bounds, PathPattern
from turnwheel.workspace.sandbox.backends import find_backend
from turnwheel.workspace.sandbox.confine import Sandbox
from turnwheel.workspace.sandbox.mounts import hooks_folders
from turnwheel.workspace.snapshots import Snapshots

BUILTIN_TOOLS = (*Files.names, *Shell.names, *Web.names, *Conversation.names, *Memory.names, "skill")
_ONLY_IF_NAMED = {"switch_model"}
_STORE_SUFFIXES = ("", "-wal", "-shm", "-owners", "-snapshots")
_temporary_homes: weakref.WeakKeyDictionary[Store, Path] = weakref.WeakKeyDictionary()


def offered_tools(names: Collection[str] | None, *, is_small: bool, has_workspace: bool) -> Collection[str]:
    if names is None:
        return tuple(small.DESCRIPTIONS) if is_small else [name for name in BUILTIN_TOOLS if name not in _ONLY_IF_NAMED]
    for name in names:
        if name not in BUILTIN_TOOLS:
            nearest = difflib.get_close_matches(name, BUILTIN_TOOLS, 1, 0)[0]
            raise UsageError(f"There is no built-in tool {name!r}; the nearest is {nearest!r}.")
        if not has_workspace and name in (*Files.names, *Shell.names):
            raise UsageError(f"The tool {name} needs a workspace. Give the agent one.")
    return names


def open_folder(
    root: Path, permissions: Permissions, store: Store, private: Iterable[Path], controls: Iterable[Path]
) -> Folder:
    def patterns(texts: Iterable[str]) -> list[PathPattern]:
        return [PathPattern(text, root) for text in texts]

    own = [Path(f"{store.path}{suffix}") for suffix in _STORE_SUFFIXES if store.path]
    bounds = Bounds(
        unreadable=patterns(permissions.patterns("deny", "read_file")),
        read_only=patterns([*map(_from_root, permissions.read_only), *permissions.patterns("deny", *WRITERS)]),
        unsearched=patterns([*permissions.patterns("ask", "read_file", "grep"), *permissions.patterns("deny", "grep")]),
        private=[
            path for path in (*own, *(each.expanduser().resolve() for each in private)) if not root.is_relative_to(path)
        ],
        controls=[path.resolve() for path in (*controls, *hooks_folders(root))],
    )
    return Folder(root, bounds.protect_usual(root))


def _from_root(text: str) -> str:
    """In `read_only` a plain name is a path from the root, where in a rule it is a name at any depth."""
    return text if text.startswith(("/", "~", "*", "./")) else f"./{text}"


def open_sandbox(folder: Folder, permissions: Permissions) -> Sandbox | None:
    if permissions.sandbox == "auto" and permissions.mode == "full":
        bounded = folder.bounds.read_only or folder.bounds.unreadable
        backend = find_backend("bubblewrap") if bounded else None
        return Sandbox(backend, folder.root, folder.bounds, network=True, only_bounds=True) if backend else None
    backend = find_backend(permissions.sandbox) if permissions.confines else None
    if backend is None and permissions.confines and permissions.sandbox != "auto":
        raise UsageError(
            f'`sandbox` is "{permissions.sandbox}", but none that works was found. '
            'Install bubblewrap on Linux, or set permissions.sandbox = "auto" to be asked before commands.'
        )
    return Sandbox(backend, folder.root, folder.bounds, network=permissions.shell_network) if backend else None


def builtin_extensions(
    folder: Folder | None,
    sandbox: Sandbox | None,
    offered: Collection[str],
    permissions: Permissions,
    shell: ShellSettings,
    limits: Limits,
    store: Store,
    *,
    is_small: bool,
) -> Sequence[Extension]:
    toolsets = [Web(offered), Conversation(offered)]
    if folder is None:
        return toolsets
    toolsets += [Files(folder, offered), Shell(folder, offered, Launcher(shell, sandbox))]
    for toolset in toolsets if is_small else ():
        toolset.abridge()
    hosts = [*permissions.network, *permissions.patterns("allow", "web_fetch")]
    return [
        Situation(folder, sandbox, permissions.mode, hosts, wanted_sandbox=permissions.confines, brief=is_small),
        *([WorkspaceSize(folder.root, limits.workspace_mb)] if limits.workspace_mb else []),
        Snapshotting(snapshots_of(store, folder.root)),
        *toolsets,
    ]


def project_extensions(
    folder: Folder | None, offered: Collection[str], packs: Packs, *, is_small: bool
) -> Iterator[Extension]:
    """What the user and the project bring: instructions, memory, packs and skills."""
    root = folder.root if folder else None
    if folder and not is_small:
        yield Project(folder)
    if set(offered) & set(Memory.names):
        yield Memory(root, offered)
    shelf = PackShelf(packs, root or Path.cwd()) if packs.use or packs.sources else None
    if shelf:
        yield shelf
    if shelf or "skill" in offered:
        yield Skills(folder if "skill" in offered else None, shelf.skill_folders if shelf else lambda turn: ())


def snapshots_of(store: Store, root: Path) -> Snapshots:
    """Snapshots live beside the store's file, or for as long as a store that has none."""
    if store.path:
        return Snapshots(store.path.with_name(f"{store.path.name}-snapshots"), root, [store.path])
    if store not in _temporary_homes:
        home = _temporary_homes[store] = Path(tempfile.mkdtemp(prefix="turnwheel-")).resolve()
        weakref.finalize(store, rmtree, home, ignore_errors=True)
    return Snapshots(_temporary_homes[store], root)
