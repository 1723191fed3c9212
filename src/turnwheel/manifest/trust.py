"""Workspace trust: a cloned repository's own settings can narrow what an agent does, but not widen it."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.core.home import home
from turnwheel.core.settings import Settings, keys_of
from turnwheel.core.text import stable_id
from turnwheel.extensions.hooks import Hook
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.packs.pack import digest_of
from turnwheel.manifest.schema import Layer, Manifest, Table, read_layer
from turnwheel.workspace.disk import write_atomically


def powers(table: Table, weaker: Table) -> Iterator[str]:
    """The keys that need trust, which are all that do not declare themselves harmless."""

    def within(kind: type[Settings], asked: Table, granted: Table, place: str) -> Iterator[str]:
        if not _declares_any(kind):  # then even an empty table may turn something on
            yield place.removesuffix(".")
            return
        for name, value in asked.items():
            declared, known = keys_of(kind)[name], granted.get(name)
            if test := declared.key.harmless:
                yield from [] if test is True or test(value, known, weaker) else [place + name]
            elif declared.table and isinstance(value, dict) and declared.holds_many:
                for each, item in value.items():
                    yield from within(declared.table, item, (known or {}).get(each, {}), f"{place}{name}.{each}.")
            elif declared.table and isinstance(value, dict):
                yield from within(declared.table, value, known or {}, f"{place}{name}.")
            else:
                yield place + name

    return within(Manifest, table, weaker, "")


def _declares_any(kind: type[Settings]) -> bool:
    return any(each.key.harmless for each in keys_of(kind).values())


def holds(layer: Layer) -> bool:
    return (record := _record(layer)).exists() and record.read_text() == _digest(layer)


def require(layer: Layer, weaker: Table) -> None:
    if (keys := list(powers(layer.table, weaker))) and not holds(layer):
        state = "has changed since it was trusted" if _record(layer).exists() else "is not trusted"
        raise UsageError(
            f"{layer.source} {state}, and it sets {', '.join(keys)}. "
            "Read it, then run `turnwheel trust` there, or pass --trust for this run only."
        )


def grant(layer: Layer) -> None:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(_record(layer), _digest(layer).encode(), name="the record of trust", mode=0o600)


def _record(layer: Layer) -> Path:
    return home() / "trusted" / stable_id(layer.source, length=24)


def _digest(layer: Layer) -> str:
    digest = hashlib.sha256()
    for content in _contents(layer.table, layer.root or Path(layer.source).parent, set()):
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def _contents(table: Table, root: Path, members_seen: set[str]) -> Iterator[bytes]:
    """The settings, and what they would run: scripts in the workspace, packs, and all the same of their members."""
    yield msgspec.json.encode(table, order="sorted")
    names = (each.get("name", "") for each in (table.get("model", {}), *table.get("alternates", {}).values()))
    programs: list[Hook | McpServer] = [
        *(Hook(each["command"]) for listed in table.get("hooks", {}).values() for each in listed),
        *(Hook(name.removeprefix("acp:")) for name in names if name.startswith("acp:")),
        *(msgspec.convert(each, McpServer) for each in table.get("mcp", {}).values()),
    ]
    yield from (file.read_bytes() for each in programs for file in each.scripts(root) if file.is_relative_to(root))
    yield from (digest_of(root / os.path.expanduser(pack)).encode() for pack in table.get("packs", {}).get("use", ()))
    if script := table.get("orchestrator", {}).get("script"):
        yield read_settings_file(script).encode()
    for path in (each["agent"] for each in table.get("members", {}).values() if "agent" in each):
        # A Markdown agent is Claude Code's, which runs nothing and needs no trust.
        if Path(path).suffix != ".md" and (real := os.path.realpath(path)) not in members_seen:
            members_seen.add(real)
            yield from _contents(read_layer(Path(path)).table, root, members_seen)
