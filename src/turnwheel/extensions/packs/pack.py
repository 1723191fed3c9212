"""A pack as it lies on disk: its `pack.toml`, and the digest of its files."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_toml
from turnwheel.core.settings import Settings
from turnwheel.core.tool import Effect

MAX_PACK_BYTES = 256 * 2**20
MAX_MEMORY_MB = 4096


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
        if self.memory_mb > MAX_MEMORY_MB:
            raise UsageError(f"`memory_mb` is at most {MAX_MEMORY_MB}.")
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
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise UsageError("Two tools have the same `name`. Rename one.")


class Pack(NamedTuple):
    folder: Path
    manifest: PackManifest
    digest: str


def read_manifest(folder: Path) -> PackManifest:
    table, text = read_toml(path := folder / "pack.toml")
    try:
        manifest = msgspec.convert(table, PackManifest)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}, line {_line_of(text, str(error))}: {error}") from error
    for named in filter(None, (manifest.skills, *(tool.wasm for tool in manifest.tools))):
        if not os.path.exists(folder / named) or not (folder / named).resolve().is_relative_to(folder.resolve()):
            line = text.count("\n", 0, max(0, text.find(f'"{named}"'))) + 1
            raise UsageError(f"{path}, line {line}: {named} is not in the pack.")
    return manifest


def _line_of(text: str, problem: str) -> int:
    """TOML's parser keeps no positions, so look for the tool and then the key that the problem names."""
    position = 0
    if number := re.search(r"\$\.tools\[(\d+)\]", problem):
        starts = [match.start() for match in re.finditer(r"^[ \t]*\[\[tools\]\]", text, re.MULTILINE)]
        position = next(iter(starts[int(number[1]) :]), 0)
    named = re.search(r"unknown field `([^`]+)`|\.(?!tools\b)(\w+)(?:\[\d+\])?`$", problem)
    if named and (key := re.search(rf"^[ \t]*{re.escape(named[1] or named[2])}\b", text[position:], re.MULTILINE)):
        position += key.start()
    return text.count("\n", 0, position) + 1


def read_pack(folder: Path) -> Pack:
    return Pack(folder, read_manifest(folder), digest_of(folder))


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
            try:
                with path.open("rb") as file:
                    digest.update(b"%b\0%d\0%b" % (name, runnable, hashlib.file_digest(file, "sha256").digest()))
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return f"sha256:{digest.hexdigest()}"
