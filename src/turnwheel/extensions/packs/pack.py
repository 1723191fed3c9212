"""`[packs]`, and a pack's own `pack.toml`."""

import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.core.settings import Settings
from turnwheel.core.tool import Effect

MAX_PACK_BYTES = 256 * 2**20
LOCK_FILE = "turnwheel.lock"


class Packs(Settings, frozen=True, kw_only=True):
    use: list[str] = []
    """Packs that are always there."""
    sources: list[str] = []
    """Folders of packs that the model may add and remove. Naming one is the grant."""
    files: dict[str, list[str]] = {}
    """By pack: the folders that its WASI modules may read and write."""

    def paths(self, root: Path) -> list[Path]:
        """All that decides what the packs do, which the agent must therefore not write."""
        named = [*self.use, *self.sources, *([LOCK_FILE] if self.sources else [])]
        return [(root / Path(text).expanduser()).resolve() for text in named]


class PackTool(Settings, frozen=True, kw_only=True):
    name: str
    description: str
    parameters: dict[str, Any] = {}
    command: list[str] = []
    wasm: str | None = None
    effects: list[Effect] | None = None
    timeout: float = 30
    memory_mb: int = 128

    def __post_init__(self) -> None:
        self.require_positive("timeout", "memory_mb")
        if bool(self.command) == bool(self.wasm):
            raise UsageError("A tool has either a `command` or a `wasm` module.")


class PackManifest(Settings, frozen=True, kw_only=True):
    name: str
    description: str = ""
    skills: str | None = None
    """A folder of skills."""
    tools: list[PackTool] = []

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,32}", self.name):
            raise UsageError("A pack's `name` is up to 32 letters, digits, _ and -.")


class Pack(NamedTuple):
    folder: Path
    manifest: PackManifest
    digest: str


def read_pack(folder: Path) -> Pack:
    path = folder / "pack.toml"
    try:
        manifest = msgspec.convert(tomllib.loads(read_settings_file(path)), PackManifest)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {error}") from error
    for named in filter(None, (manifest.skills, *(tool.wasm for tool in manifest.tools))):
        if not (folder / named).resolve().is_relative_to(folder.resolve()) or not (folder / named).exists():
            raise UsageError(f"{path}: {named} is not in the pack.")
    return Pack(folder, manifest, digest_of(folder))


def digest_of(folder: Path) -> str:
    """Of every file's name, content and right to be run."""
    digest, size = hashlib.sha256(), 0
    for path in sorted(each for each in folder.rglob("*") if ".git" not in each.relative_to(folder).parts):
        if path.is_symlink():
            raise UsageError(f"{path} is a link, whose target a hash could not cover. Put the file itself there.")
        if path.is_file():
            if (size := size + path.stat().st_size) > MAX_PACK_BYTES:
                raise UsageError(f"The pack in {folder} is over {MAX_PACK_BYTES >> 20} MB.")
            name, runnable = os.fsencode(path.relative_to(folder)), path.stat().st_mode & 0o100
            digest.update(b"%b\0%d\0%b" % (name, runnable, hashlib.sha256(path.read_bytes()).digest()))
    return f"sha256:{digest.hexdigest()}"
