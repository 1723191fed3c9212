"""What a run here would take from files that are also meant for other agents, for `doctor`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from turnwheel.agent.workspace import open_folder
from turnwheel.cli.shortcuts import command_files
from turnwheel.cli.terminal import from_home
from turnwheel.core.errors import UsageError
from turnwheel.core.home import home
from turnwheel.extensions.permissions import Permissions
from turnwheel.extensions.project.instruction_files import Reader
from turnwheel.manifest.mcp_json import MCP_FILE
from turnwheel.manifest.merging import merged
from turnwheel.manifest.schema import Layer
from turnwheel.stores.memory import MemoryStore
from turnwheel.tools.skills import places_of_skills, skills_in


def adopted(layers: Sequence[Layer], workspace: Path) -> tuple[list[str], list[str]]:
    """A line for each file, and why some are left out."""
    table = merged(each.table for each in layers)
    permissions = msgspec.convert(table.get("permissions", {}), Permissions)
    reader = Reader(folder := open_folder(workspace, permissions, MemoryStore(), [home()], []))
    found = [
        (each.path, "instructions" + f" for {', '.join(one.text for one in each.covers)}" * bool(each.covers))
        for each in reader.for_the_session()
    ]
    problems = list(reader.problems)
    for skill in skills_in(places_of_skills(folder), folder):
        if isinstance(skill, UsageError):
            problems.append(f"A skill was left out. {skill}")
        else:
            found.append((skill.folder, f"the skill {skill.name}"))
    commands = command_files(folder) if table.get("adopt", True) else {}
    found += [(path, f"the command /{name}") for name, path in commands.items()]
    found += [each for layer in layers for each in _taken_from(layer)]
    return [f"{_short(path, workspace)}: {what}" for path, what in found], problems


def _taken_from(layer: Layer) -> Iterator[tuple[Path, str]]:
    path, table = Path(layer.source), layer.table
    if path.name == MCP_FILE:
        yield from ((path, f"the MCP server {name}") for name in table.get("mcp", ()))
    elif ".claude" in path.parts[-2:]:
        yield from ((path, f"{kind} {', '.join(rules)}") for kind, rules in table.get("permissions", {}).items())
        for event, hooks in table.get("hooks", {}).items():
            yield from ((path, f"the {event} hook {hook['command']}") for hook in hooks)
        yield from ((Path(each["agent"]), f"the member {name}") for name, each in table.get("members", {}).items())


def _short(path: Path, workspace: Path) -> str:
    return str(path.relative_to(workspace)) if path.is_relative_to(workspace) else from_home(path)
