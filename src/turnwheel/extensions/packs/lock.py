"""The lock file, in which the first use of a pack pins its content."""

import tomllib
from pathlib import Path

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.packs import LOCK_FILE
from turnwheel.extensions.packs.pack import Pack
from turnwheel.workspace.disk import write_atomically

_HEADING = "# Written by Turnwheel. To accept a pack that has changed, delete its line.\n"


def require_pinned(pack: Pack, root: Path) -> None:
    path, name = root / LOCK_FILE, pack.manifest.name
    text = read_settings_file(path) if path.exists() else _HEADING
    try:
        pinned = tomllib.loads(text).get(name)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or delete it to pin every pack again.") from error
    if pinned is None:
        import tomlkit

        write_atomically(path, tomlkit.parse(text).add(name, pack.digest).as_string().encode(), name=LOCK_FILE)
    elif pinned != pack.digest:
        raise UsageError(f"{name} does not match its hash in {LOCK_FILE}. To accept it, the user deletes that line.")
