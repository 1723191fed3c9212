"""The built-in extensions of an agent with a workspace. An agent without one imports none of this."""

import difflib
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from shutil import rmtree

from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.store import Store
from turnwheel.extensions.permissions import Permissions
from turnwheel.extensions.rewind import Snapshotting
from turnwheel.tools import small
from turnwheel.tools.conversation import Conversation
from turnwheel.tools.files import Files
from turnwheel.tools.shell import Shell, ShellSettings
from turnwheel.tools.web import Web
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.snapshots import Snapshots

BUILTIN_TOOLS = (*Files.names, *Shell.names, *Web.names, *Conversation.names)
_ONLY_IF_NAMED = {"switch_model"}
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


def builtin_extensions(
    folder: Folder | None,
    offered: Collection[str],
    permissions: Permissions,
    shell: ShellSettings,
    store: Store,
    *,
    is_small: bool,
) -> list[Extension]:
    toolsets = [Web(offered, permissions.network), Conversation(offered)]
    if folder is None:
        return list(toolsets)
    toolsets += [Files(folder, offered), Shell(folder, offered, shell)]
    for toolset in toolsets if is_small else ():
        toolset.abridge()
    return [Snapshotting(snapshots_of(store, folder.root)), *toolsets]


def snapshots_of(store: Store, root: Path) -> Snapshots:
    """Snapshots live beside the store's file, or for as long as a store that has none."""
    if store.path:
        return Snapshots(store.path.with_name(f"{store.path.name}-snapshots"), root, [store.path])
    if store not in _temporary_homes:
        home = _temporary_homes[store] = Path(tempfile.mkdtemp(prefix="turnwheel-")).resolve()
        weakref.finalize(store, rmtree, home, ignore_errors=True)
    return Snapshots(_temporary_homes[store], root)
