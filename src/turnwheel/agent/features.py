"""Every feature, as a function from an agent's settings to its extensions. One that is off is not even imported."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from turnwheel.agent.config import AgentTool, Config
from turnwheel.core.definition import Definition
from turnwheel.core.errors import UsageError, missing_extra
from turnwheel.core.extension import Extension
from turnwheel.core.model import Models
from turnwheel.extensions.budget.extension import Budget
from turnwheel.extensions.context.compaction import Compaction
from turnwheel.extensions.context.seeding import Seeding
from turnwheel.extensions.leases import Leases
from turnwheel.extensions.orchestrator import Orchestrator
from turnwheel.extensions.permissions.policy import Policy, RuleNames
from turnwheel.extensions.prompt_watch import PromptWatch
from turnwheel.extensions.repairs.circles import Circles
from turnwheel.extensions.repairs.extension import Repairs
from turnwheel.extensions.retries import Retries
from turnwheel.models import Connections
from turnwheel.models.config import Model
from turnwheel.tools.pager import Pager

if TYPE_CHECKING:
    from turnwheel.agent.workspace import Workplace
    from turnwheel.extensions.structured import StructuredOutput
    from turnwheel.extensions.team.job import Worker
    from turnwheel.extensions.telemetry.spans import TurnSpans
    from turnwheel.workspace.folder import Folder


Feature = Callable[["Kit"], Iterable[Extension]]
T = TypeVar("T")

_WORKPLACE = "workspace builtin_tools permissions shell store private_paths control_files done_check"


class Kit:
    """One agent's settings, with the few things that more than one of its parts must share."""

    def __init__(
        self, config: Config, models: Models, build_member: Callable[[Config], Definition], original: "Kit | None"
    ) -> None:
        """`original` is that of the agent which this one is a copy of, or takes sessions from."""
        self.config = config
        self.models = models
        self.build_member = build_member
        self._original = original
        self._made: dict[object, Any] = {}
        self.compaction = Compaction(config.context)
        self.structured = self.once(_structured, "output check_output")
        self.workplace = self.once(_workplace, _WORKPLACE)
        self.folder: Folder | None = self.workplace.folder if self.workplace else None
        self.spans = self.once(_spans, "telemetry name")

    def once(self, make: Callable[["Kit"], T], settings: str) -> T:
        """What `make` gives; or what it gave for the original, if the settings that it reads are the same."""
        if make not in self._made:
            original, read = self._original, attrgetter("store", *settings.split())
            is_same = original and read(original.config) == read(self.config)
            self._made[make] = original.once(make, settings) if original and is_same else make(self)
        made: T = self._made[make]
        return made


class Built(Struct, frozen=True):
    """A definition, with what a copy of it shares."""

    definition: Definition
    kit: Kit
    connections: Connections
    relatives: "Mapping[str, Built]" = {}


def _shared(settings: str) -> Callable[[Feature], Feature]:
    """For a feature whose processes, connections or queues copies share. It must name every setting that it reads."""

    def decorate(feature: Feature) -> Feature:
        def listed(kit: Kit) -> list[Extension]:
            return list(feature(kit))

        return lambda kit: kit.once(listed, settings)

    return decorate


def _structured(kit: Kit) -> "StructuredOutput | None":
    if kit.config.output is None and kit.config.check_output is None:
        return None
    from turnwheel.extensions.structured import StructuredOutput

    return StructuredOutput(kit.config.output, kit.config.check_output)


def _workplace(kit: Kit) -> "Workplace | None":
    if not kit.config.workspace:
        return None
    from turnwheel.agent.workspace import open_workplace

    return open_workplace(kit.config, kit.config.workspace)


def _spans(kit: Kit) -> "TurnSpans | None":
    if not (kit.config.telemetry.otel or kit.config.telemetry.endpoint):
        return None
    try:
        from turnwheel.extensions.telemetry.spans import TurnSpans
    except ImportError as error:
        raise UsageError(missing_extra("OpenTelemetry", "otel")) from error
    return TurnSpans(kit.config.telemetry, kit.config.name, kit.config.store)


def turn_spans(kit: Kit) -> Iterator[Extension]:
    if kit.spans:
        yield kit.spans


def deadline(kit: Kit) -> Iterator[Extension]:
    if seconds := kit.config.limits.seconds:
        from turnwheel.extensions.deadline import Deadline

        yield Deadline(seconds)


def harnesses(kit: Kit) -> Iterator[Extension]:
    yield from (client for client in kit.models.all() if isinstance(client, Extension))


@_shared(f"{_WORKPLACE} packs limits.workspace_mb")
def builtin_tools(kit: Kit) -> Iterator[Extension]:
    config = kit.config
    if config.workspace or config.builtin_tools or config.packs.use or config.packs.sources:
        from turnwheel.agent.workspace import builtins

        yield from builtins(config, kit.workplace)


@_shared("mcp context workspace")
def mcp(kit: Kit) -> Iterator[Extension]:
    if servers := kit.config.mcp:
        from turnwheel.extensions.mcp.extension import Mcp

        context, cwd = kit.config.context, kit.config.workspace or Path.cwd()
        yield Mcp(servers, cwd, each_step=context.refresh_tools == "step", search_over=context.search_tools_over)


@_shared("code")
def code_mode(kit: Kit) -> Iterator[Extension]:
    if kit.config.code.mode != "off":
        from turnwheel.extensions.code.extension import CodeMode

        yield CodeMode(kit.config.code)


def orchestrator(kit: Kit) -> Iterator[Extension]:
    config = kit.config
    if config.orchestrator or config.workspace:  # which may have been given one by `turnwheel orchestrator add`
        from turnwheel.extensions.orchestrator.extension import Orchestration

        yield Orchestration(config.orchestrator or Orchestrator(), config.workspace)


def context(kit: Kit) -> Iterator[Extension]:
    settings = kit.config.context
    yield Seeding(settings)
    if settings.clear == "auto" or (settings.clear is None and kit.folder):
        from turnwheel.extensions.context.folding import Folding

        yield Folding(settings.compact_at)
    yield kit.compaction


@_shared(f"{_WORKPLACE} members tools team code telemetry")
def team(kit: Kit) -> Iterator[Extension]:
    config = kit.config
    delegates = bool(config.members) or "delegate" in (config.builtin_tools or ())
    query_depth = config.code.depth if config.code.mode != "off" else 0
    as_tools = [tool for tool in config.tools if isinstance(tool, AgentTool)]
    if not (delegates or query_depth or as_tools):
        return
    from turnwheel.extensions.deadline import Deadline
    from turnwheel.extensions.team.child import LocalWorker
    from turnwheel.extensions.team.extension import Teamwork
    from turnwheel.extensions.team.remote import RemoteWorker

    time_limit = Deadline(config.team.seconds)

    def local(name: str, own: Config | None, description: str) -> "Worker":
        definition = kit.build_member(own.under(config, name)) if own else None
        return LocalWorker(definition, time_limit, description or (own.description if own else ""))

    teamwork = Teamwork(config.team, LocalWorker(None, time_limit), delegates=delegates, query_depth=query_depth)
    for name, member in config.members.items():
        worker = (
            RemoteWorker(member, config.team.seconds) if member.url else local(name, member.agent, member.description)
        )
        teamwork.add_member(name, worker, read_only=member.read_only)
    for tool in as_tools:
        if tool.name in config.members:
            raise UsageError(f"A member and a tool are both named {tool.name}. Rename one.")
        teamwork.add_tool(tool.name, local(tool.name, tool.config, tool.description))
    yield teamwork


def reminders(kit: Kit) -> Iterator[Extension]:
    config = kit.config
    if config.nudge or config.keep_working:
        from turnwheel.extensions.finishing.reminders import KeepWorkingReminder, Nudge

        yield from [Nudge()] if config.nudge else []
        yield from [KeepWorkingReminder(config.keep_working)] if config.keep_working else []


def done_check(kit: Kit) -> Iterator[Extension]:
    if kit.config.done_check and kit.config.permissions.mode != "plan":  # a plan leaves the work undone
        from turnwheel.extensions.finishing.done_check import DoneChecker

        if kit.workplace is None:
            raise UsageError("A done check runs in the workspace. Give the agent one.")
        yield DoneChecker(kit.config.done_check, kit.workplace.launcher, kit.workplace.folder.root)


def tool_choice(kit: Kit) -> Iterator[Extension]:
    if kit.config.tool_choice not in (None, "auto"):
        from turnwheel.extensions.tool_choice import ToolChoice

        yield ToolChoice(kit.config.tool_choice or "")


def users_own(kit: Kit) -> Iterator[Extension]:
    yield from kit.config.extensions


def structured_output(kit: Kit) -> Iterator[Extension]:
    if kit.structured:
        yield kit.structured


@_shared("hooks workspace permissions.mode")
def hooks(kit: Kit) -> Iterator[Extension]:
    config = kit.config
    if config.hooks:
        from turnwheel.extensions.hooks.extension import Hooks

        yield Hooks(config.hooks, config.workspace or Path.cwd(), run_commands=config.permissions.mode != "read-only")


def permissions(kit: Kit) -> Iterator[Extension]:
    given = kit.config.permissions
    if rules := [*given.deny, *given.ask, *given.allow]:
        yield RuleNames(rules)
    yield from (Policy(given, kit.folder), Leases())


def pager(kit: Kit) -> Iterator[Extension]:
    yield Pager(from_start=kit.folder is not None and kit.config.builtin_tools is None)


def circles(kit: Kit) -> Iterator[Extension]:
    yield Circles()


def attempts(kit: Kit) -> Iterator[Extension]:
    """The pace and the budget are within the retries, so that each counts."""
    yield from (Retries(), Repairs(), PromptWatch())
    paced = {
        kit.models.named[name]: model
        for name, model in kit.config.models.items()
        if isinstance(model, Model) and (model.max_concurrent or model.requests_per_minute)
    }
    if paced:
        from turnwheel.extensions.pacing import Pacing

        yield Pacing(paced)


@_shared("")
def budget(kit: Kit) -> Iterator[Extension]:
    yield Budget()


def attempt_spans(kit: Kit) -> Iterator[Extension]:
    if kit.spans:
        from turnwheel.extensions.telemetry.spans import AttemptSpans

        yield AttemptSpans(kit.spans)


def capture(kit: Kit) -> Iterator[Extension]:
    if kit.config.telemetry.capture:
        from turnwheel.extensions.telemetry.capture import Capture

        yield Capture()


FEATURES: tuple[Feature, ...] = (
    turn_spans,
    deadline,
    harnesses,
    builtin_tools,
    mcp,
    code_mode,
    orchestrator,
    context,
    team,
    tool_choice,
    reminders,
    done_check,
    users_own,
    structured_output,
    hooks,
    permissions,
    pager,
    circles,
    attempts,
    budget,
    attempt_spans,
    capture,
)
"""Outermost first."""
