"""`Agent`: a definition, with the defaults put together."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar, Unpack

import msgspec

from turnwheel import prompts
from turnwheel.core.definition import Definition, OnQuestion
from turnwheel.core.errors import UsageError
from turnwheel.core.events import Answer, Event, Question, Result
from turnwheel.core.extension import Extension, Seams
from turnwheel.core.lifetime import Lifetime, run_blocking
from turnwheel.core.model import DEFAULT_MODEL, ModelClient, Models
from turnwheel.core.parts import Image
from turnwheel.core.secrets import Secrets
from turnwheel.core.session import Prompt, Session, split_prompt
from turnwheel.core.settings import Limits, Settings
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.threads import on_loop
from turnwheel.core.tool import Tool
from turnwheel.core.turn import Turn
from turnwheel.extensions.budget import Budget
from turnwheel.extensions.context.compaction import Compaction
from turnwheel.extensions.context.seeding import Seeding
from turnwheel.extensions.context.settings import Context
from turnwheel.extensions.deadline import Deadline
from turnwheel.extensions.leases import Leases
from turnwheel.extensions.mcp.settings import McpServer
from turnwheel.extensions.packs.pack import Packs
from turnwheel.extensions.permissions.policy import Policy
from turnwheel.extensions.permissions.settings import Mode, Permissions
from turnwheel.extensions.prompt_watch import PromptWatch
from turnwheel.extensions.retries import Retries
from turnwheel.extensions.structured import StructuredOutput
from turnwheel.models import connect
from turnwheel.models.config import Model
from turnwheel.models.presets import KEY_VARIABLES
from turnwheel.stores import open_store
from turnwheel.tools.function import FunctionTool
from turnwheel.tools.pager import Pager
from turnwheel.workspace.folder import Folder, workspace_root

if TYPE_CHECKING:
    from turnwheel.extensions.hooks.settings import GivenHooks
    from turnwheel.extensions.rewind.operation import Rewind
    from turnwheel.tools.launching import ShellSettings
    from turnwheel.tools.memory import Memories
    from turnwheel.workspace.sandbox.confine import Sandbox

S = TypeVar("S", bound=Settings)
AnyModel = Model | ModelClient | str

SMALL_OUTPUT_CHARS = 4000


class RunOptions(TypedDict, total=False):
    session_id: str
    deps: Any
    owner: str
    images: Sequence[Image]
    key: str
    origin: Literal["user", "event"]


class Agent:
    """An immutable definition. `async with agent` holds its connections and child processes."""

    def __init__(
        self,
        model: AnyModel,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        instructions: str = "",
        store: Store | str | os.PathLike[str] | None = None,
        limits: Limits | Mapping[str, Any] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        builtin_tools: Collection[str] | None = None,
        permissions: Permissions | Mode | Mapping[str, Any] | None = None,
        shell: "ShellSettings | Mapping[str, Any] | None" = None,
        alternates: Mapping[str, AnyModel] | None = None,
        extensions: Iterable[Extension] = (),
        on_question: OnQuestion | None = None,
        output: Any = None,
        hooks: "GivenHooks | None" = None,
        context: Context | Mapping[str, Any] | None = None,
        mcp: Mapping[str, McpServer | Mapping[str, Any]] | None = None,
        packs: Packs | Mapping[str, Any] | None = None,
        private_paths: Iterable[str | os.PathLike[str]] = (),
        control_files: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        model = model if isinstance(model, Model | ModelClient) else Model(model)
        is_small = isinstance(model, Model) and model.is_small
        self.store = open_store(store)
        self.limits = _settings(Limits, limits)
        if is_small and self.limits.tool_output_chars == Limits().tool_output_chars:
            self.limits = msgspec.structs.replace(self.limits, tool_output_chars=SMALL_OUTPUT_CHARS)
        self.permissions = _settings(
            Permissions, {"mode": permissions} if isinstance(permissions, str) else permissions
        )
        root = None if workspace is None else workspace_root(workspace)
        structured = None if output is None else StructuredOutput(output)
        models = _models(model, alternates or {})
        given = [each for each in (model, *(alternates or {}).values()) if isinstance(each, Model)]
        private = [*map(Path, private_paths), *(Path(each.api_key_file) for each in given if each.api_key_file)]
        context, packs = _settings(Context, context), _settings(Packs, packs)
        controls = [*map(Path, control_files), *(packs.paths(root) if root else ())]
        folder, builtins = self._builtins(
            root, builtin_tools, shell, hooks, packs, private, controls, is_small=is_small
        )
        seams = [
            *([Deadline(self.limits.seconds)] if self.limits.seconds else []),
            *(client for client in models.all() if isinstance(client, Extension)),
            *builtins,
            *_mcp(mcp or {}, root, context),
            Seeding(context),
            compaction := Compaction(context),
            *_checked_extensions(extensions),
            *([structured] if structured else []),
            *self._hooks(hooks, root),
            Policy(self.permissions, folder),
            Leases(),
            Pager(from_start=folder is not None and builtin_tools is None and not is_small),
            Retries(),
            PromptWatch(),
            Budget(),
        ]
        default_instructions = "" if folder is None else prompts.SMALL if is_small else prompts.CODING
        self.definition = Definition(
            models=models,
            instructions="\n\n".join(filter(None, (default_instructions, instructions))),
            tools=_checked_tools(tools),
            seams=Seams(seams),
            limits=self.limits,
            store=self.store,
            secrets=Secrets(KEY_VARIABLES, models.keys),
            workspace=folder,
            on_question=on_question or (_refuse_approvals if self.permissions.unattended == "deny" else None),
            fence=self.permissions.fence,
            fence_tools=self.permissions.fence and not is_small,
            load_output=structured.shape.load if structured else None,
            compact=compaction.compact,
        )
        for client in (models.default, *(models.get(name) for each in models.all() for name in each.fallback)):
            self.definition.check_priced(client)
        self._lifetime = Lifetime(self.definition)

    def _builtins(
        self,
        root: Path | None,
        names: Collection[str] | None,
        shell: Any,
        hooks: "GivenHooks | None",
        packs: Packs,
        private: list[Path],
        control_files: list[Path],
        *,
        is_small: bool,
    ) -> tuple[Folder | None, Sequence[Extension]]:
        self.sandbox: Sandbox | None = None
        if root is None and not (names or packs.use or packs.sources):
            return None, []
        from turnwheel import defaults
        from turnwheel.extensions.hooks.settings import hooks_by_event
        from turnwheel.tools.launching import ShellSettings

        offered = defaults.offered_tools(
            names if root else names or (), is_small=is_small, has_workspace=root is not None
        )
        folder = None
        if root:
            scripts = (
                file
                for listed in hooks_by_event(hooks or {}).values()
                for hook in listed
                for file in hook.scripts(root)
            )
            folder = defaults.open_folder(root, self.permissions, self.store, private, [*control_files, *scripts])
            self.sandbox = defaults.open_sandbox(folder, self.permissions) if "exec_command" in offered else None
        settings = _settings(ShellSettings, shell)
        builtins = defaults.builtin_extensions(
            folder, self.sandbox, offered, self.permissions, settings, self.limits, self.store, is_small=is_small
        )
        return folder, [*builtins, *defaults.project_extensions(folder, offered, packs, is_small=is_small)]

    def _hooks(self, hooks: "GivenHooks | None", root: Path | None) -> list[Extension]:
        if not hooks:
            return []
        from turnwheel.extensions.hooks.extension import Hooks
        from turnwheel.extensions.hooks.settings import hooks_by_event

        return [Hooks(hooks_by_event(hooks), root or Path.cwd(), run_commands=self.permissions.mode != "read-only")]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> "Agent":
        """The agent that `turnwheel --agent FILE` would run. Keywords replace arguments of `Agent`.

        The workspace is the folder of a file named `turnwheel.toml`, and otherwise the current folder.
        """
        from turnwheel.manifest.build import agent_from_file

        return agent_from_file(Path(path), overrides)

    @property
    def model(self) -> ModelClient:
        return self.definition.models.default

    async def __aenter__(self) -> Self:
        await self._lifetime.hold()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._lifetime.release()

    async def aclose(self) -> None:
        """Suspend the running turns and release everything, as the end of `async with` does."""
        await self._lifetime.close()

    async def session(
        self,
        id: str | None = None,
        *,
        deps: Any = None,
        owner: str | None = None,
        create: bool = True,
    ) -> Session:
        """Open a session, or create it. With an `owner`, other owners' sessions are not found."""
        runtime = await self._lifetime.current()
        return await on_loop(runtime.loop, runtime.session(id, deps=deps, owner=owner, create=create))

    async def sessions(self, *, owner: str | None = None) -> list[SessionInfo]:
        """Most recently changed first."""
        return [info for info in await self.store.sessions() if owner in (None, info.owner)]

    async def delete(self, session_id: str, *, owner: str | None = None) -> None:
        from turnwheel.housekeeping import delete_session

        await delete_session(self.store, session_id, owner)

    def memory(self, *, owner: str | None = None) -> "Memories":
        """The notes and standing instructions of this agent's project, for one owner."""
        from turnwheel.tools.memory import Memories

        return Memories(self.store, self.definition.workspace.root if self.definition.workspace else None, owner)

    async def rewind(
        self, session: Session, to_turn: int | None, *, force: bool = False, dry_run: bool = False
    ) -> "Rewind":
        """Return conversation and files to just before a turn, counted from 1. With None, undo the last rewind."""
        from turnwheel.housekeeping import rewind_session

        return await session.between_turns(
            lambda control: rewind_session(control, to_turn, force=force, dry_run=dry_run)
        )

    async def forget_harness(self, session: Session) -> bool:
        """Give an `acp:` model a new session of its own from the next prompt on. False if it had none."""
        from turnwheel.extensions.harness.memory import forget

        return await session.between_turns(forget)

    async def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Result:
        """Run one turn, in a new session unless `session_id` names one. Cancelling this task cancels the turn."""
        async with self._turn(prompt, options) as turn:
            return await turn

    async def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncIterator[Event]:
        """Like `run`, as events. Closing the iterator early cancels the turn."""
        async with self._turn(prompt, options) as turn:
            async for event in turn:
                yield event

    def run_sync(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Result:
        return run_blocking(self.run(prompt, **options))

    @contextlib.asynccontextmanager
    async def _turn(self, prompt: Prompt, options: RunOptions) -> AsyncIterator[Turn]:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise UsageError(f"There is no option {min(unknown)!r}. There are {', '.join(RunOptions.__annotations__)}.")
        images = options.get("images", ())
        split_prompt(prompt, images)  # before a session is made for it
        async with self:
            session = await self.session(
                options.get("session_id"), deps=options.get("deps"), owner=options.get("owner")
            )
            turn = await session.send(
                prompt, images=images, key=options.get("key"), origin=options.get("origin", "user")
            )
            try:
                yield turn
            except (asyncio.CancelledError, GeneratorExit):
                await turn.abandon()
                raise


def _settings(kind: type[S], given: S | Mapping[str, Any] | None) -> S:
    if isinstance(given, kind):
        return given
    try:
        return msgspec.convert(given or {}, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"These are not valid {kind.__name__}: {error}") from error


def _mcp(servers: Mapping[str, Any], root: Path | None, context: Context) -> list[Extension]:
    if not servers:
        return []
    from turnwheel.extensions.mcp.extension import Mcp

    checked = {name: _settings(McpServer, server) for name, server in servers.items()}
    each_step = context.refresh_tools == "step"
    return [Mcp(checked, root or Path.cwd(), each_step=each_step, search_over=context.search_tools_over)]


def _models(default: Model | ModelClient, alternates: Mapping[str, AnyModel]) -> Models:
    if DEFAULT_MODEL in alternates:
        raise UsageError(f"`{DEFAULT_MODEL}` is the name of the agent's own model. Give the alternate another.")
    named = {name: _named_model(each) for name, each in {DEFAULT_MODEL: default, **alternates}.items()}
    return Models(named, lambda name: connect(default.sibling(name) if isinstance(default, Model) else name))


def _named_model(given: AnyModel) -> ModelClient:
    """Only the agent's definition can name a harness, since that runs a program. A switch or an import cannot."""
    model = given if isinstance(given, Model | ModelClient) else Model(given)
    if isinstance(model, Model) and model.provider == "acp":
        from turnwheel.extensions.harness.model import Harness

        return Harness(model)
    return connect(model)


def _checked_tools(given: Iterable[Tool | Callable[..., Any]]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for each in given:
        tool = each if isinstance(each, Tool) else FunctionTool(each)
        if tools.setdefault(tool.spec.name, tool) is not tool:
            raise UsageError(f"Two tools are named {tool.name}. Rename one with tool(function, name=...).")
    return list(tools.values())


def _checked_extensions(given: Iterable[Extension]) -> list[Extension]:
    extensions = list(given)
    if wrong := [each for each in extensions if not isinstance(each, Extension)]:
        raise UsageError(f"{wrong[0]!r} is not an extension. Pass an instance of a subclass of Extension.")
    return extensions


async def _refuse_approvals(question: Question) -> Answer | None:
    if question.kind != "approval":
        return None
    return Answer(allow=False, text=f"nobody is at hand to ask ({question.prompt})")
