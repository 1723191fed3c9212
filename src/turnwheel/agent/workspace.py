"""An agent's workspace, and the built-in extensions that come with it. An agent without them imports none of this."""

import os
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple

from msgspec.structs import replace

from turnwheel.agent.config import Config
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.store import Store
from turnwheel.core.text import closest
from turnwheel.extensions.packs.extension import PackShelf
from turnwheel.extensions.permissions import READING_MODES, Permissions, Rule
from turnwheel.extensions.permissions.rules import WRITERS
from turnwheel.extensions.permissions.situation import Situation
from turnwheel.extensions.project.news import ProjectNews
from turnwheel.extensions.project.opening import Project
from turnwheel.extensions.rewind.snapshotting import Snapshotting
from turnwheel.extensions.workspace_size import WorkspaceSize
from turnwheel.models.config import Model
from turnwheel.tools.conversation import Conversation
from turnwheel.tools.editing import Editing
from turnwheel.tools.launching import Launcher
from turnwheel.tools.memory import Memory
from turnwheel.tools.reaching import Gateway
from turnwheel.tools.reading import Reading
from turnwheel.tools.searching import Searching
from turnwheel.tools.shell import Shell
from turnwheel.tools.skills import Skills
from turnwheel.tools.web import Web
from turnwheel.workspace.folder import Folder, added_folder
from turnwheel.workspace.paths import Bounds, PathPattern
from turnwheel.workspace.programs import distrust
from turnwheel.workspace.sandbox.backends import find_backend, has_private_networks
from turnwheel.workspace.sandbox.confine import Sandbox
from turnwheel.workspace.sandbox.repositories import named_by_git
from turnwheel.workspace.snapshots import Snapshots

_IN_A_WORKSPACE = (*Reading.names, *Editing.names, *Searching.names, *Shell.names)
BUILTIN_TOOLS = (*_IN_A_WORKSPACE, *Web.names, *Conversation.names, *Memory.names, *Skills.names, "delegate")
_STORE_SUFFIXES = ("", "-wal", "-shm", "-journal", "-owners")
_temporary_homes: weakref.WeakKeyDictionary[Store, Path] = weakref.WeakKeyDictionary()


class Workplace(NamedTuple):
    folder: Folder
    sandbox: Sandbox | None
    launcher: Launcher


def with_guarded_files(config: Config, root: Path) -> Config:
    """No tool may read a key's file, or change what runs outside the sandbox."""
    models = [each for each in config.models.values() if isinstance(each, Model)]
    private = [*config.private_paths, *(Path(each.api_key_file) for each in models if each.api_key_file)]
    private += [file for server in config.mcp.values() for file in server.key_files()]
    controls = [
        *config.control_files,
        *config.packs.paths(root),
        *(file for listed in config.hooks.values() for hook in listed for file in hook.scripts(root)),
        *(file for server in config.mcp.values() for file in server.scripts(root)),
        *([root / config.orchestrator.script] if config.orchestrator and config.orchestrator.script else []),
    ]
    for member in (with_guarded_files(each, root) for each in config.local_members if each.workspace == root):
        private += member.private_paths
        controls += member.control_files
    return replace(config, private_paths=[*dict.fromkeys(private)], control_files=[*dict.fromkeys(controls)])


def _check_names(names: Collection[str], *, has_workspace: bool) -> None:
    for name in names:
        if name not in BUILTIN_TOOLS:
            nearest = closest(name, BUILTIN_TOOLS)
            raise UsageError(f"There is no built-in tool {name!r}; the nearest is {nearest!r}.")
        if not has_workspace and name in _IN_A_WORKSPACE:
            raise UsageError(f"The tool {name} needs a workspace. Give the agent one.")


def open_folder(
    root: Path, permissions: Permissions, store: Store, private: Iterable[Path], controls: Iterable[Path]
) -> Folder:
    def patterns(texts: Iterable[str]) -> list[PathPattern]:
        return [PathPattern(text, root) for text in texts]

    added = [added_folder(root, text) for text in permissions.add_dirs]
    distrust(root, *added)
    own = [*_files_of(store), *([store.snapshots] if store.snapshots else [])]
    bounds = Bounds(
        unreadable=patterns(permissions.patterns("deny", "read_file")),
        read_only=patterns([*map(_from_root, permissions.read_only), *permissions.patterns("deny", *WRITERS)]),
        unsearched=patterns([*permissions.patterns("ask", "read_file", "grep"), *permissions.patterns("deny", "grep")]),
        private=[
            path
            for path in (*own, *(Path(os.path.expanduser(each)).resolve() for each in private))
            if not root.is_relative_to(path)
        ],
        controls=[
            path.resolve() for path in (*controls, *(path for each in (root, *added) for path in named_by_git(each)))
        ],
    )
    return Folder(root, bounds.protect_usual(root, *added), added)


def _from_root(text: str) -> str:
    """In `read_only` a plain name is a path from the root, where in a rule it is a name at any depth."""
    return text if text.startswith(("/", "~", "*", "./")) else f"./{text}"


def open_sandbox(folder: Folder, permissions: Permissions) -> Sandbox | None:
    if permissions.sandbox == "auto" and permissions.mode == "full":
        bounded = folder.bounds.read_only or folder.bounds.unreadable
        backend = find_backend("bubblewrap") if bounded else None
        return Sandbox(backend, folder, "all_but_bounds", network=True) if backend else None
    backend = find_backend(permissions.sandbox) if permissions.confines else None
    if backend is None and permissions.confines and permissions.sandbox != "auto":
        raise UsageError(
            f'`sandbox` is "{permissions.sandbox}", but none that works was found. '
            'Install bubblewrap on Linux, or set permissions.sandbox = "auto" to be asked before commands.'
        )
    if backend is None:
        return None
    if permissions.mode == "plan":
        return Sandbox(backend, folder, "nothing", network=False)
    has_hosts = bool(permissions.shell_hosts)
    return Sandbox(backend, folder, "workspace", network=permissions.shell_network, has_hosts=has_hosts)


def _open_gateway(sandbox: Sandbox | None, permissions: Permissions) -> Gateway | None:
    """None if commands are meant to have all the network, or none of it."""
    if permissions.mode in READING_MODES or permissions.has_whole_network:
        return None
    wanted = [key for key in ("shell_hosts", "ports") if getattr(permissions, key)]
    if wanted and not (sandbox and has_private_networks()):
        lack = "this machine allows no private networks" if sandbox else "there is no sandbox"
        raise UsageError(
            f"`permissions.{wanted[0]}` cannot be enforced, since {lack}. Remove it; or on Linux install bubblewrap, "
            'allow user namespaces, and leave `sandbox` at "auto".'
        )
    return Gateway(permissions.shell_hosts, permissions.ports) if sandbox else None


def open_workplace(config: Config, root: Path) -> Workplace:
    folder = open_folder(root, config.permissions, config.store, config.private_paths, config.control_files)
    runs_commands = config.builtin_tools is None or "exec_command" in config.builtin_tools or config.done_check
    sandbox = open_sandbox(folder, config.permissions) if runs_commands else None
    folder.scratch = sandbox.scratch if sandbox and not sandbox.only_bounds else None
    gateway = _open_gateway(sandbox, config.permissions) if runs_commands else None
    return Workplace(folder, sandbox, Launcher(config.shell, sandbox, gateway))


def builtins(config: Config, workplace: Workplace | None) -> Iterator[Extension]:
    chosen = config.builtin_tools if workplace else config.builtin_tools or ()
    _check_names(chosen or (), has_workspace=workplace is not None)
    if workplace is None:
        yield from (Web(chosen), Conversation(chosen), *_project(config, None, chosen))
        return
    (folder, sandbox, launcher), permissions = workplace, config.permissions
    hosts = [*permissions.network, *permissions.patterns("allow", "web_fetch")]
    yield Situation(folder, sandbox, permissions, hosts)
    if most_mb := config.limits.workspace_mb:
        yield WorkspaceSize(folder.root, most_mb)
    yield Snapshotting(snapshots_of(config.store, folder.root))
    yield from (Web(chosen, is_open=bool(permissions.network) or _fetches_unasked(permissions)), Conversation(chosen))
    yield from (Reading(folder, chosen), Editing(folder, chosen), Searching(folder, chosen))
    yield Shell(folder, chosen, launcher)
    yield from _project(config, folder, chosen)


def _fetches_unasked(permissions: Permissions) -> bool:
    return permissions.mode == "full" or any(Rule.parse(rule).names("web_fetch") for rule in permissions.allow)


def _project(config: Config, folder: Folder | None, chosen: Collection[str] | None) -> Iterator[Extension]:
    """What the user and the project bring: instructions, memory, packs and skills."""
    root, packs = config.workspace, config.packs
    if folder:
        yield from (Project(folder), ProjectNews(folder))
    yield Memory(root, chosen)
    shelf = PackShelf(packs, root or Path.cwd()) if packs.use or packs.sources else None
    if shelf:
        yield shelf
    yield Skills(folder, chosen, shelf.skill_folders if shelf else lambda turn: ())


def _files_of(store: Store) -> list[Path]:
    return [Path(f"{store.path}{suffix}") for suffix in _STORE_SUFFIXES if store.path]


def snapshots_of(store: Store, root: Path) -> Snapshots:
    if store.snapshots:
        return Snapshots(store.snapshots, root, _files_of(store))
    if store not in _temporary_homes:
        home = _temporary_homes[store] = Path(tempfile.mkdtemp(prefix="turnwheel-")).resolve()
        weakref.finalize(store, rmtree, home, ignore_errors=True)
    return Snapshots(_temporary_homes[store], root)
