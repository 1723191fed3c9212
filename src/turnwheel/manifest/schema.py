"""The keys of a manifest, and checking one layer of them."""

import os
import re
import tomllib
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from turnwheel.agent.config import Config
from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_toml
from turnwheel.core.settings import Declared, Key, Settings, keys_of
from turnwheel.core.text import closest
from turnwheel.extensions.finishing import DoneCheck, KeepWorking
from turnwheel.extensions.hooks import HookTable
from turnwheel.models.config import Model

Table = dict[str, Any]


class _ManifestOnly(Settings, frozen=True, kw_only=True):
    adopt: Annotated[bool, Key(harmless=lambda adopts, *_: bool(adopts))] = True
    """Takes up Claude Code's and Codex's commands, agents, rules and hooks. `Agent` has no such argument."""


def manifest_of(config: type[Config]) -> type[Settings]:
    """The settings that a manifest may hold, as they are written there."""
    fields: list[Any] = []
    for field, (kind, key) in zip(msgspec.structs.fields(config), keys_of(config).values(), strict=True):
        if key.in_manifest:
            written = kind if key.in_manifest is True else key.in_manifest
            default = None if field.default is msgspec.NODEFAULT else field.default  # `Config` knows the others
            fields.append(
                (key.manifest_name or field.name, Annotated[written, key] if key.harmless else written, default)
            )
    return typing.cast(type[Settings], msgspec.defstruct("Manifest", fields, bases=(_ManifestOnly,), kw_only=True))


Manifest = manifest_of(Config)
ARGUMENTS = {key.manifest_name or name: name for name, (_, key) in keys_of(Config).items() if key.in_manifest}
"""The argument of `Agent` that each key of a manifest gives."""

FROM_ANOTHER_LAYER: dict[type, Table] = {
    Model: {"name": "openai:any"},
    KeepWorking: {"message": "any"},
    DoneCheck: {"command": "any"},
}
"""Stand-ins for the keys that one layer need not have, as long as some layer does."""


@dataclass(frozen=True, slots=True)
class Layer:
    """Settings from one place."""

    source: str
    table: Table
    text: str = ""
    notices: tuple[str, ...] = ()
    """About what it holds that is not used."""
    root: Path | None = None
    """Where its commands run, if not in its own folder."""

    @classmethod
    def unused(cls, source: str | Path, why: str) -> "Layer":
        return cls(str(source), {}, notices=(why,))

    def fault(self, path: tuple[str, ...], problem: str) -> UsageError:
        line = _line_of(self.text, path)
        return UsageError(f"{self.source}{f', line {line}' if line else ''}: {problem}")


def read_layer(path: Path) -> Layer:
    try:
        layer = checked(Layer(str(path), *read_toml(path)))
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply.") from error
    for table, key in named_files(layer.table):
        table[key] = str(path.absolute().parent / os.path.expanduser(table[key]))
    return layer


def named_files(table: Table) -> list[tuple[Table, str]]:
    """Where a manifest names a file of its own, whose path is from the manifest's folder."""
    places = [
        (table.get("orchestrator", {}), "script"),
        *((each, "agent") for each in table.get("members", {}).values()),
    ]
    return [(place, key) for place, key in places if key in place]


def parse_setting(setting: str) -> Table:
    """`--set KEY=VALUE`. A value that is not TOML, and does not look meant to be, is taken as text."""
    key, equals, value = setting.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"--set takes KEY=VALUE, such as limits.steps=50, not {setting!r}.")
    try:
        return tomllib.loads(f"{key} = {value}")
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("[", "{", '"', "'")):
            raise UsageError(f"--set {key}: the value is not valid TOML: {error}.") from error
    table: Any = value
    for name in reversed(key.strip().split(".")):
        table = {name: table}
    return dict(table)


def checked(layer: Layer) -> Layer:
    _check_keys(layer, layer.table, Manifest, ())
    return layer


def _check(layer: Layer, value: Any, declared: Declared, path: tuple[str, ...]) -> None:
    key, kind, struct = ".".join(path), declared.type, declared.table
    if struct and declared.holds_many and isinstance(value, typing.get_origin(kind)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check(layer, item, declared._replace(type=struct), (*path, str(name)))
        return
    if struct and isinstance(value, dict) and not declared.holds_many:
        _check_keys(layer, value, struct, path)
        if struct is HookTable:
            return
        value = FROM_ANOTHER_LAYER.get(struct, {}) | value
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem = re.sub(r" - at `\$.*`$| \| null", "", str(error)).replace("`object`", "a table").rstrip(".")
        choices = (
            f" Use one of {', '.join(map(str, typing.get_args(kind)))}."
            if typing.get_origin(kind) is typing.Literal
            else ""
        )
        raise layer.fault(path, f"`{key}`: {problem}.{choices}") from error


def _check_keys(layer: Layer, table: Table, struct: type[Settings], path: tuple[str, ...]) -> None:
    fields = keys_of(struct)
    for name, value in table.items():
        where = (*path, name)
        if name == "api_key":
            raise layer.fault(where, "a manifest may not hold a key. Name it with `api_key_env` or `api_key_file`.")
        if name not in fields:
            raise layer.fault(
                where, f"unknown key `{'.'.join(where)}`. The nearest valid one is `{_nearest(where, fields)}`."
            )
        _check(layer, value, fields[name], where)


def _nearest(path: tuple[str, ...], siblings: Table) -> str:
    """The right name in the wrong table is nearer than any other name in this one."""
    name = path[-1]
    if name in Manifest.__struct_fields__:
        return name
    for key, declared in keys_of(Manifest).items():
        if declared.table and not declared.holds_many and name in keys_of(declared.table):
            return f"{key}.{name}"
    return ".".join((*path[:-1], closest(name.lower(), siblings)))


def _line_of(text: str, path: tuple[str, ...]) -> int | None:
    """TOML's parser keeps no positions, so look for each name of the path in turn."""
    position = None
    for name in path:
        pattern = re.compile(rf"^[^#\n]*?(?<![\w-])[\"']?{re.escape(name)}[\"']?\s*[=.:\]]", re.MULTILINE)
        if match := pattern.search(text, position or 0):
            position = match.start()
    return None if position is None else text.count("\n", 0, position) + 1
