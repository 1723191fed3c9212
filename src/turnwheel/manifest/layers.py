"""Finding the layers of settings, weakest first."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from turnwheel.core.home import home
from turnwheel.manifest import trust
from turnwheel.manifest.mcp_json import MCP_FILE, read_mcp_json
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Layer, Table, read_layer
from turnwheel.tools.project_files import from_repository_down
from turnwheel.workspace.walk import repository_of

WORKSPACE_FILE = "turnwheel.toml"
JOINED = "the adopted rules"
"""The source of the one layer that comes from no file."""
_UNTRUSTED = "not used. Read it, then run `turnwheel trust` there."


def file_layers(
    workspace: Path, agent_file: Path | None = None, *, trusted: bool = False, flags: Table | None = None
) -> list[Layer]:
    """The user's own file, the workspace's, the one named, and other agents'. `flags` may say to leave those out.

    Raises UsageError if the workspace's needs trust.
    """
    own, local = home() / "config.toml", workspace / WORKSPACE_FILE
    layers = [read_layer(own)] if own.exists() else []
    if (workspace / MCP_FILE).exists():
        servers = read_mcp_json(workspace / MCP_FILE)
        if trusted or not servers.table["mcp"] or trust.holds(servers):
            layers.append(servers)
        else:  # it may be there for another agent, so it does not stop this one
            layers.append(Layer.unused(servers.source, f"The servers in {MCP_FILE} are {_UNTRUSTED}"))
    elif (top := repository_of(workspace)) and (top / MCP_FILE).exists():
        layers.append(Layer.unused(top / MCP_FILE, f"{top / MCP_FILE} is used only in that folder."))
    if local.exists() and not (agent_file and agent_file.resolve() == local.resolve()):
        layer = read_layer(local)
        if not trusted:
            trust.require(layer, merged(each.table for each in layers))
        layers.append(layer)
    layers += [read_layer(agent_file)] if agent_file else []
    ours = merged([*(each.table for each in layers), flags or {}])
    if ours.get("adopt", True):
        folders = from_repository_down(workspace)
        if any((base / ".claude").is_dir() for base in (*folders, Path.home())):
            adopted = [each for each in _adopted(folders, ours, trusted=trusted) if each.table or each.notices]
            layers += [*adopted, *_joined_rules(merged(each.table for each in layers), adopted)]
        moved = Path(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"), "settings.json")
        if moved.is_file() and moved.resolve() != (Path.home() / ".claude/settings.json").resolve():
            notice = f"The rules in {moved} are not applied, not even `deny`. Link ~/.claude to that folder."
            layers.append(Layer.unused(moved, notice))
    return layers


def _adopted(folders: Sequence[Path], ours: Table, *, trusted: bool) -> Iterator[Layer]:
    """`folders` go from the repository's root down to the workspace."""
    from turnwheel.manifest.claude_agents import members_in

    workspace = folders[-1]
    for folder in dict.fromkeys((Path.home(), *folders)):
        for restrictions, powers in _settings_in(folder, workspace):
            yield restrictions
            unused = f"The allow rules and hooks in {powers.source} are"
            if folder == workspace and (trusted or not powers.table or trust.holds(powers)):
                yield powers
            elif folder == workspace:
                yield Layer.unused(powers.source, f"{unused} {_UNTRUSTED}")
            elif powers.table and folder != Path.home():
                yield Layer.unused(powers.source, f"{unused} used only in {folder}.")
    if "delegate" in ours.get("tools", ["delegate"]):  # or members would bring that tool
        found = members_in(folders)
        members = {
            name: each for name, each in found.table.get("members", {}).items() if name not in ours.get("members", {})
        }
        yield replace(found, table={"members": members} if members else {})


def _settings_in(folder: Path, workspace: Path) -> list[tuple[Layer, Layer]]:
    from turnwheel.manifest import claude

    files = (folder / name for name in claude.SETTINGS_FILES)
    return [claude.read_settings(path, workspace) for path in files if os.path.lexists(path)]


def _joined_rules(ours: Table, adopted: Sequence[Layer]) -> Iterator[Layer]:
    """Their rules join those that are there, where one of our layers would replace them."""
    lists = [each.table.get("permissions", {}) for each in adopted]
    everyone = [ours.get("permissions", {}), *lists]
    kinds = (kind for kind in ("ask", "allow") if any(kind in each for each in lists))
    if rules := {kind: [*dict.fromkeys(rule for each in everyone for rule in each.get(kind, ()))] for kind in kinds}:
        yield Layer(JOINED, {"permissions": rules})


def workspace_layers(layers: Sequence[Layer], workspace: Path) -> Iterator[tuple[Layer, list[str]]]:
    """Those that are the workspace's own files, each with its keys that need trust."""
    for index, layer in enumerate(layers):
        if Path(layer.source) in (workspace / WORKSPACE_FILE, workspace / MCP_FILE):
            yield layer, list(trust.powers(layer.table, merged(each.table for each in layers[:index])))
    if merged(each.table for each in layers).get("adopt", True):
        for _, powers in _settings_in(workspace, workspace):
            if powers.table:
                yield powers, list(trust.powers(powers.table, {}))


def notices_of(layers: Iterable[Layer]) -> list[str]:
    return [notice for layer in layers for notice in layer.notices]
