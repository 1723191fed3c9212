"""The one list of an agent's settings. `Agent` takes them, and a manifest's keys and their rules follow from them."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnwheel.core.definition import OnQuestion
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.model import DEFAULT_MODEL, ModelClient
from turnwheel.core.settings import HARMLESS, Declared, Key, Limits, Settings, keys_of
from turnwheel.core.store import Store
from turnwheel.core.tool import Tool
from turnwheel.extensions.code import Code
from turnwheel.extensions.context import Context
from turnwheel.extensions.finishing import DoneCheck, KeepWorking
from turnwheel.extensions.hooks import Hook, HookTable, hooks_by_event
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.orchestrator import Orchestrator
from turnwheel.extensions.packs import Packs
from turnwheel.extensions.permissions import Permissions
from turnwheel.extensions.team import Member, Team
from turnwheel.extensions.telemetry import Telemetry
from turnwheel.models.config import Model
from turnwheel.stores import open_store
from turnwheel.stores.memory import MemoryStore
from turnwheel.tools.function import FunctionTool
from turnwheel.tools.shell_settings import ShellSettings

S = TypeVar("S", bound=Settings)
Usable = Model | ModelClient


class AgentTool(msgspec.Struct, frozen=True):
    """What `Agent.as_tool` returns."""

    name: str
    description: str
    config: "Config"


def _model(given: Usable | str) -> Usable:
    return given if isinstance(given, Usable) else Model(given)


def _alternates(given: Mapping[str, Usable | str]) -> dict[str, Usable]:
    if DEFAULT_MODEL in given:
        raise UsageError(f"`{DEFAULT_MODEL}` is the name of the agent's own model. Give the alternate another.")
    return {name: _model(each) for name, each in given.items()}


def _tools(given: Iterable[Tool | AgentTool | Callable[..., Any]]) -> list[Tool | AgentTool]:
    tools: dict[str, Tool | AgentTool] = {}
    for each in given:
        tool = each if isinstance(each, Tool | AgentTool) else FunctionTool(each)
        name = tool.spec.name if isinstance(tool, Tool) else tool.name
        if tools.setdefault(name, tool) is not tool:
            raise UsageError(f"Two tools are named {name}. Rename one with tool(function, name=...).")
    return list(tools.values())


def _extensions(given: Iterable[Extension]) -> list[Extension]:
    extensions = list(given)
    if wrong := [each for each in extensions if not isinstance(each, Extension)]:
        raise UsageError(f"{wrong[0]!r} is not an extension. Pass an instance of a subclass of Extension.")
    return extensions


def _members(given: Mapping[str, Any]) -> dict[str, Member]:
    return {name: _member(name, each) for name, each in given.items()}


def _member(name: str, given: Any) -> Member:
    if not re.fullmatch(r"[\w-]{1,64}", name):
        raise UsageError(f"{name!r} cannot be a member's name. Use 1 to 64 letters, digits, _ or -.")
    if isinstance(given, Mapping):
        given = replace(_as_settings(Member, {**given, "agent": None}), agent=given.get("agent"))
    member = given if isinstance(given, Member) else Member(given or False)
    if not isinstance(config := getattr(member.agent, "_config", member.agent), Config | None):
        raise UsageError(f"The member {name} must be an Agent or a Member. Load a manifest with Agent.from_file.")
    return replace(member, agent=config)


def _instructions(given: Any) -> str | list[Any]:
    pieces = list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [each for each in pieces if not (isinstance(each, str) or callable(each))]:
        raise UsageError(f"`instructions` are text, a function of the turn, or a list of those, not {wrong[0]!r:.80}.")
    return given if isinstance(given, str) else pieces


def _handoffs(given: Iterable[Any]) -> tuple["Config", ...]:
    configs = tuple(getattr(each, "_config", each) for each in given)
    if not all(
        isinstance(each, Config) and re.fullmatch(r"[\w -]{1,52}", each.name or "", re.ASCII) for each in configs
    ):
        raise UsageError("Each of `handoffs` is an Agent with a `name` of 1 to 52 letters, digits, spaces, _ or -.")
    return configs


def _workspace(path: str | os.PathLike[str]) -> Path:
    if not (root := Path(os.path.expanduser(path)).resolve()).is_dir():
        raise UsageError(f"The workspace {root} is not a folder. Create it, or name another.")
    return root


def as_paths(given: Iterable[Any]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [*map(Path, given)]


def _offers_no_more(names: Collection[str], granted: Collection[str] | None, _: object) -> bool:
    return granted is None or set(names).issubset(granted)


def _python_only(load: Callable[[Any], Any] | None = None) -> Key:
    return Key(in_manifest=False, load=load)


_INHERITED = Key(inherited=True)
_BUILTIN_TOOLS = Key(in_manifest=list[str] | None, manifest_name="tools", harmless=_offers_no_more)


class Config(Settings, frozen=True, kw_only=True):
    """The arguments of `Agent`, checked. Members and handoffs are held as their `Config`, to be built again."""

    name: Annotated[str | None, HARMLESS] = None
    """What other agents, a server's callers and telemetry know it by."""
    version: Annotated[str | None, HARMLESS] = None
    """Your own label, for its A2A card and telemetry."""
    description: Annotated[str, HARMLESS] = ""
    """What it is for, as an agent that delegates or hands off to it reads."""
    instructions: Annotated[str | Sequence[Any], Key(in_manifest=str, harmless=True, load=_instructions)] = ""
    """The system prompt. With a workspace it follows the default one. In Python, also a function of the turn, or a
    list."""
    builtin_tools: Annotated[Collection[str] | None, _BUILTIN_TOOLS] = None
    """The built-in tools to offer, if not the usual ones."""
    model: Annotated[Usable, Key(inherited=True, in_manifest=Model | None, load=_model)]
    """The model that answers. In Python, `provider:model` alone will do."""
    alternates: Annotated[dict[str, Usable], Key(inherited=True, in_manifest=dict[str, Model], load=_alternates)] = {}
    """Other models by name, to switch or fall back to."""
    limits: Annotated[Limits, _INHERITED] = Limits()
    """Ceilings on steps, time, tokens and dollars."""
    permissions: Annotated[Permissions, Key(short="mode", inherited=True)] = Permissions()
    """What may run, and the sandbox."""
    shell: Annotated[ShellSettings, _INHERITED] = ShellSettings()
    """How commands are run."""
    hooks: Annotated[dict[str, list[Hook]], Key(in_manifest=HookTable | None, load=hooks_by_event)] = {}
    """Commands or functions of yours that run at points of a turn."""
    context: Annotated[Context, _INHERITED] = Context()
    """How a long history is shortened."""
    mcp: dict[str, McpServer] = {}
    """MCP servers, by name."""
    packs: Packs = Packs()
    """Folders of tools and skills."""
    code: Annotated[Code, Key(short="mode")] = Code()
    """Lets the model write Python that calls its tools."""
    orchestrator: Annotated[Orchestrator | None, Key(short="script")] = None
    """A script that decides what happens between steps."""
    tool_choice: Annotated[str | None, HARMLESS] = None
    """`required` or a tool's name, for a turn's first request."""
    nudge: Annotated[bool, HARMLESS] = False
    """Sends back a reply that announces an action and makes no call."""
    keep_working: Annotated[KeepWorking | None, Key(short="message")] = None
    """A message for the model when it stops."""
    done_check: Annotated[DoneCheck | None, Key(short="command")] = None
    """A command that must pass before a turn completes."""
    team: Annotated[Team, _INHERITED] = Team()
    """Limits on delegating."""
    members: Annotated[dict[str, Member], Key(load=_members)] = {}
    """The agents that it may delegate to, by name."""
    telemetry: Telemetry = Telemetry()
    """OpenTelemetry, and keeping exact requests."""

    tools: Annotated[Sequence[Tool | AgentTool], _python_only(_tools)] = ()
    """Your own tools: functions, `Tool`s, and what `agent.as_tool` returns."""
    extensions: Annotated[Sequence[Extension], _python_only(_extensions)] = ()
    """Instances of `Extension`, outermost first."""
    store: Annotated[Store, _python_only(open_store)] = msgspec.field(default_factory=MemoryStore)
    """Where sessions are kept: a SQLite file's path or a `postgresql://` URL. Left out, they stay in memory until you
    delete them. With `False`, each is forgotten once its turn has ended."""
    workspace: Annotated[Path | None, _python_only(_workspace)] = None
    """A folder to work in. It brings the file and shell tools."""
    on_question: Annotated[OnQuestion | None, _python_only()] = None
    """A function that answers an approval or a question on the spot. Without one, the turn waits."""
    output: Annotated[Any, _python_only()] = None
    """The answer's type: a dataclass, a msgspec or pydantic type, or a JSON Schema."""
    check_output: Annotated[Any, _python_only()] = None
    """A function that raises `ValueError` to send an answer back to the model."""
    deps_type: Annotated[Any, _python_only()] = None
    """The type of `deps`, for type checkers."""
    handoffs: Annotated[Sequence[Any], _python_only(_handoffs)] = ()
    """Agents that may take over the session."""
    private_paths: Annotated[Sequence[Path], _python_only(as_paths)] = ()
    """More paths that the agent may not read."""
    control_files: Annotated[Sequence[Path], _python_only(as_paths)] = ()
    """More paths that the agent may not write."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Config":
        """From arguments as `Agent` takes them. One that is None keeps its default."""
        keys, given = keys_of(cls), {name: value for name, value in arguments.items() if value is not None}
        return cls(**{name: _loaded(keys[name], value) for name, value in ({"model": None} | given).items()})

    def changed(self, arguments: Mapping[str, Any]) -> "Config":
        """With other arguments as `Agent` takes them. One that is None goes back to its default."""
        if unknown := arguments.keys() - keys_of(Config).keys():
            raise UsageError(f"An agent has no argument {min(unknown)!r}. It has {', '.join(keys_of(Config))}.")
        fresh = Config.of({"model": self.model, **arguments})
        return replace(self, **{name: getattr(fresh, name) for name in arguments})

    @property
    def models(self) -> dict[str, Usable]:
        return {DEFAULT_MODEL: self.model, **self.alternates}

    @property
    def local_members(self) -> list["Config"]:
        as_tools = (tool.config for tool in self.tools if isinstance(tool, AgentTool))
        return [*(member.agent for member in self.members.values() if member.agent), *as_tools, *self.handoffs]

    def under(self, parent: "Config", name: str) -> "Config":
        """As a child of that agent: in its store, and with no more rights than it has."""
        if self.workspace and parent.workspace and self.workspace != parent.workspace:
            raise UsageError(f"The agent {name} works in {self.workspace}. Give it its parent's workspace, or none.")
        return replace(
            self,
            name=self.name or name,
            store=parent.store,
            permissions=self.permissions.within(parent.permissions),
            private_paths=[*parent.private_paths, *self.private_paths],
            control_files=[*parent.control_files, *self.control_files],
            team=replace(self.team, depth=min(self.team.depth, parent.team.depth)),
            telemetry=parent.telemetry,
        )


def _loaded(declared: Declared, given: Any) -> Any:
    if declared.key.load:
        return declared.key.load(given)
    if (table := declared.table) is None:
        return given
    if declared.holds_many:
        return {name: _as_settings(table, each) for name, each in (given or {}).items()}
    return _as_settings(table, {declared.key.short: given} if declared.key.short and isinstance(given, str) else given)


def _as_settings(kind: type[S], given: object) -> S:
    try:
        return given if isinstance(given, kind) else msgspec.convert(given or {}, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"These are not valid {kind.__name__}: {error}") from error
