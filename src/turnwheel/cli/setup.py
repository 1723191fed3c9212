"""From flags, files and a session's stored settings to an agent."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import msgspec

from turnwheel.agent import Agent
from turnwheel.cli.terminal import say
from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.core.home import home
from turnwheel.core.parts import Attachment, Image, attachment_at
from turnwheel.core.store import Store
from turnwheel.core.variables import MAX_VARIABLE_BYTES, encode_variables
from turnwheel.extensions.permissions import MODES, Permissions, Rule
from turnwheel.extensions.permissions.policy import saved_approvals
from turnwheel.extensions.permissions.situation import Situation
from turnwheel.manifest.build import arguments_of, with_model
from turnwheel.manifest.layers import file_layers, notices_of
from turnwheel.manifest.merging import RESTRICTIONS, merged, overlay
from turnwheel.manifest.schema import Layer, Table, checked, parse_setting, read_layer
from turnwheel.manifest.stored import recovered, without_keys
from turnwheel.models.catalog import keep_entries_in


@dataclass(frozen=True, slots=True)
class Flags:
    model: str | None = None
    base_url: str | None = None
    mode: str | None = None
    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    add_dirs: Sequence[str] = ()
    max_steps: int | None = None
    max_budget_usd: float | None = None
    json_schema: str | None = None
    agent: str | None = None
    sets: Sequence[str] = ()
    trust: bool = False
    output_format: str = "text"
    input_format: str = "text"
    session_id: str | None = None
    resume: str | None = None
    latest: bool = False
    compact: bool = False
    fork_session: bool = False
    images: Sequence[str] = ()
    files: Sequence[str] = ()
    variables: Sequence[str] = ()
    origin: Literal["user", "event"] = "user"

    def over(self, weaker: Table) -> Table:
        """These flags as the strongest layer. Rules given by flag join those that are there."""
        named: dict[str, Table] = {
            "model": {"name": self.model, "base_url": self.base_url},
            "permissions": {"mode": self.mode},
            "limits": {"steps": self.max_steps, "usd": self.max_budget_usd},
        }
        given = {
            name: {key: value for key, value in table.items() if value is not None} for name, table in named.items()
        }
        own = reduce(overlay, [*map(parse_setting, self.sets), {name: table for name, table in given.items() if table}])
        table = merged([weaker, checked(Layer("the command line", own)).table])
        folders = [os.path.realpath(os.path.expanduser(each)) for each in self.add_dirs]
        rules = {"allow": self.allow, "ask": self.ask, "deny": self.deny, "add_dirs": folders}
        there = table.get("permissions", {})
        added = {key: list(dict.fromkeys([*there.get(key, ()), *more])) for key, more in rules.items() if more}
        return overlay(table, checked(Layer("the command line", {"permissions": added})).table) if added else table

    def read_attachments(self) -> list[Attachment]:
        return [*map(Image.from_file, self.images), *map(attachment_at, self.files)]

    def read_variables(self) -> dict[str, str]:
        """`NAME=@FILE` is the file's text, and `NAME=TEXT` the text itself."""
        variables = {}
        for name, equals, value in (each.partition("=") for each in self.variables):
            if not equals:
                raise UsageError(f"--var takes NAME=@FILE or NAME=TEXT, not {name!r}.")
            is_file = value.startswith("@")
            variables[name] = (
                read_settings_file(os.path.expanduser(value[1:]), MAX_VARIABLE_BYTES) if is_file else value
            )
        encode_variables(variables)  # before a session is made for them
        return variables


@dataclass(frozen=True, slots=True)
class Setup:
    """All that makes a run's agent. The session keeps it, for `resume`."""

    table: Table
    workspace: Path
    schema: Table | None
    agent_file: Path | None
    flags: Table
    """What the flags alone set, for a replay to lay over the files as they are by then."""
    notices: Sequence[str] = ()

    @classmethod
    def for_new_turn(cls, flags: Flags, stored: dict[str, Any] | None, folder: Path | None = None) -> "Setup":
        workspace = (folder or Path.cwd()).resolve()
        if stored and (own := Path(stored["workspace"])) != workspace and own.is_dir():
            workspace = own
            say(f"Working in the session's own workspace, {workspace}.")
        agent_file = Path(flags.agent).resolve() if flags.agent else None
        layers = file_layers(workspace, agent_file, trusted=flags.trust, flags=flags.over({}))
        table = flags.over(merged(layer.table for layer in layers))
        if stored and not table.get("model", {}).get("name"):  # going on with a session keeps its model
            models = {key: value for key, value in stored["manifest"].items() if key in ("model", "alternates")}
            table = merged([models, table])
        table, choice = with_model(recovered(table, [layer.table for layer in layers]))
        if stored and (lifted := list(_lifted(stored["manifest"], table))):
            say(f"The session's last turn had {', '.join(lifted)}. This one does not, unless you say so again.")
        if choice:
            say(choice)
        return cls(table, workspace, _read_schema(flags.json_schema), agent_file, flags.over({}), notices_of(layers))

    @classmethod
    def for_resume(cls, flags: Flags, stored: dict[str, Any] | None) -> "Setup":
        if stored is None:
            return cls.for_new_turn(flags, None)
        workspace, table = Path(stored["workspace"]), stored["manifest"]
        # Only today's restrictions are taken from the files, and those need no trust.
        layers = file_layers(workspace, _existing(stored.get("agent")), trusted=True, flags=flags.over(table))
        today = [layer.table for layer in layers]
        restrictions = [{"permissions": _only(each.get("permissions", {}), RESTRICTIONS)} for each in today]
        table = merged([*restrictions, table])
        table = merged([table, *([read_layer(Path(flags.agent)).table] if flags.agent else [])])
        agent_file = _existing(flags.agent or stored.get("agent"))
        return cls(
            recovered(flags.over(table), today),
            workspace,
            _read_schema(flags.json_schema) or stored["schema"],
            agent_file,
            flags.over(stored.get("flags", {})),
        )

    @property
    def adopts(self) -> bool:
        return bool(self.table.get("adopt", True))

    def agent(self, store: Store, **overrides: Any) -> Agent:
        keep_entries_in(home() / "prices")
        table = overlay({"permissions": {"unattended": "deny"}}, self.table)
        controls = filter(None, [self.agent_file])
        overrides |= {"store": store, "output": self.schema, "control_files": controls}
        return Agent(**arguments_of(table, self.workspace, self.notices, **overrides))

    def stored(self) -> dict[str, Any]:
        agent = str(self.agent_file) if self.agent_file else None
        return {
            "manifest": without_keys(self.table),
            "workspace": str(self.workspace),
            "schema": self.schema,
            "agent": agent,
            "flags": without_keys(self.flags),
        }


async def stored_agent(store: Store, session_id: str) -> Agent:
    """As `resume` would make it, with no flags."""
    return Setup.for_resume(Flags(), await store.settings(session_id)).agent(store)


def _lifted(earlier: Table, now: Table) -> Iterator[str]:
    was, is_now = (msgspec.convert(each.get("permissions", {}), Permissions) for each in (earlier, now))
    if was.mode != "plan" and MODES.index(was.mode) < MODES.index(is_now.mode):  # a plan is made to be carried out
        yield f"the mode {was.mode}"
    for key in ("deny", "ask", "read_only"):
        yield from (f"{key} {rule}" for rule in getattr(was, key) if rule not in getattr(is_now, key))


def _only(table: Table, keys: Sequence[str]) -> Table:
    return {key: table[key] for key in keys if key in table}


def _existing(path: str | None) -> Path | None:
    return Path(path).resolve() if path and Path(path).exists() else None


def _read_schema(path: str | None) -> Table | None:
    if path is None:
        return None
    try:
        schema = json.loads(read_settings_file(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise UsageError(f'{path} is not a JSON Schema, which is an object such as {{"type": "object"}}.')
    return schema


async def require_some_command(agent: Agent, setup: Setup) -> None:
    """With no sandbox and nobody to ask, every command would be refused, and the user would pay to learn that."""
    permissions = agent.permissions
    sandbox = next(each.sandbox for each in agent.definition.seams.all if isinstance(each, Situation))
    if sandbox and not sandbox.unenforced:
        return
    if (permissions.mode, permissions.sandbox, permissions.unattended) != ("workspace-write", "auto", "deny"):
        return
    saved = await saved_approvals(agent.store, str(setup.workspace))
    hooks = setup.table.get("hooks", {}).get("PreToolUse")
    if (
        "exec_command" in setup.table.get("tools", ["exec_command"])
        and not (hooks or permissions.denies("exec_command"))
        and not any(Rule.parse(rule).names("exec_command") for rule in (*permissions.allow, *saved))
    ):
        raise UsageError(
            "This machine has no sandbox that can hold commands to your settings, so each command would need approval, "
            "and nobody is here to give it. Add --allow 'exec_command(COMMAND:*)' or --mode full to run commands, "
            "or --deny exec_command to do without."
        )
