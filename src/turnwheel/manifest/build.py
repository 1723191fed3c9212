"""From merged settings to the arguments of `Agent`."""

import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from turnwheel.agent.config import Config, as_paths
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.home import home
from turnwheel.core.settings import keys_of
from turnwheel.manifest.home import store_path
from turnwheel.manifest.layers import WORKSPACE_FILE, file_layers, notices_of
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import ARGUMENTS, Manifest, Table, read_layer
from turnwheel.models.providers import models_with_keys, suggested_variables

_INHERITED = {key for key, name in ARGUMENTS.items() if keys_of(Config)[name].key.inherited}


def with_model(table: Table) -> tuple[Table, str | None]:
    """Settings that name a model, and a sentence for the user if it had to be chosen for them."""
    if table.get("model", {}).get("name"):
        return table, None
    if "base_url" in table.get("model", {}):
        raise UsageError("`base_url` is set, but no model is named. Add --model openai-chat:NAME, or another provider.")
    if chosen := next(models_with_keys(), None):
        name, variable = chosen
        return table | {"model": table.get("model", {}) | {"name": name}}, f"Using {name}, since {variable} is set."
    variables = ", ".join(suggested_variables())
    raise UsageError(
        "No model is named, and no provider's key is set. Choose one:\n"
        "  --model local                                a small model on this CPU, with no key (a 712 MB download)\n"
        "  --model ollama:NAME                          a model that Ollama serves\n"
        "  --model openai-chat:NAME --base-url URL      any compatible server\n"
        f"  or set one of {variables}"
    )


class _Notices(Extension):
    for_children = False

    def __init__(self, notices: Sequence[str]) -> None:
        self._notices = notices

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        for notice in self._notices:
            await turn.notice_once(notice, "settings")
        return await proceed()


def arguments_of(table: Table, workspace: Path, notices: Sequence[str] = (), /, **overrides: Any) -> dict[str, Any]:
    if notices:
        overrides["extensions"] = [_Notices(notices), *overrides.get("extensions", ())]
    return _arguments(table, workspace, overrides, depth=None)


def _arguments(table: Table, workspace: Path, overrides: dict[str, Any], depth: int | None) -> dict[str, Any]:
    """`depth` is how many levels of members are still wanted, which ends a circle of manifests that name each other."""
    try:
        manifest = msgspec.convert(table, Manifest)
    except msgspec.ValidationError as error:
        raise UsageError(f"The settings do not add up: {error}") from error
    arguments = {name: getattr(manifest, key) for key, name in ARGUMENTS.items()}
    members, depth = arguments["members"] or {}, arguments["team"].depth if depth is None else depth
    arguments |= {"workspace": workspace, "private_paths": [home()], "members": {}, "store": store_path()} | overrides
    arguments["control_files"] = as_paths(arguments.get("control_files", ()))
    arguments["control_files"] += workspace.glob(".claude/settings*.json")
    for name, member in members.items() if depth and "members" not in overrides else ():
        agent = None
        if member.agent:
            path = workspace / os.path.expanduser(member.agent)
            own = _adopted_member(path, table) if path.suffix == ".md" else read_layer(path).table
            given = {key: overrides[key] for key in ("model", "store") if key in overrides and key not in own}
            inherited = {key: value for key, value in table.items() if key in _INHERITED}
            agent = Config.of(
                _arguments(merged([inherited, own]), workspace, given | {"control_files": [path]}, depth - 1)
            )
        arguments["members"][name] = msgspec.structs.replace(member, agent=agent)
    return arguments


def _adopted_member(path: Path, parent: Table) -> Table:
    """Its file needs no trust, so it gets no tool that its parent lacks."""
    from turnwheel.manifest.claude_agents import read_agent

    own = read_agent(path).table
    if "tools" not in parent:
        return own
    return own | {"tools": [each for each in parent["tools"] if each in own.get("tools", [each])]}


def arguments_from_file(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    workspace = Path(overrides.get("workspace") or (path.parent if path.name == WORKSPACE_FILE else ".")).resolve()
    layers = file_layers(workspace, path)
    table = merged(layer.table for layer in layers)
    if "model" in overrides:
        table.pop("model", None)
    else:
        table, _ = with_model(table)
    return arguments_of(table, workspace, notices_of(layers), **{"control_files": [path]} | overrides)
