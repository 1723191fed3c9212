"""`Agent`: a definition, with the defaults put together."""

import asyncio
import contextlib
import copy
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, Unpack, overload

from turnwheel.agent.build import assemble
from turnwheel.agent.config import AgentTool, Config
from turnwheel.core.blocking import iterate, wait
from turnwheel.core.definition import Definition, Instruct, OnQuestion
from turnwheel.core.errors import UsageError
from turnwheel.core.events import Event, Result
from turnwheel.core.extension import Extension
from turnwheel.core.generics import ANY_DEPS, TEXT, Asked, Deps, Given, Out
from turnwheel.core.lifetime import Lifetime
from turnwheel.core.model import DEFAULT_MODEL, ModelClient
from turnwheel.core.parts import Image
from turnwheel.core.prompts import Prompt, checked_input
from turnwheel.core.session import Session
from turnwheel.core.settings import Limits
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.threads import on_loop
from turnwheel.core.tool import Tool
from turnwheel.core.turn import Turn
from turnwheel.extensions.code import Code, CodeMode
from turnwheel.extensions.context import Context
from turnwheel.extensions.finishing import DoneCheck, KeepWorking
from turnwheel.extensions.hooks import GivenHooks
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.orchestrator import Orchestrator
from turnwheel.extensions.packs import Packs
from turnwheel.extensions.permissions import Mode, Permissions
from turnwheel.extensions.team import Member, Team
from turnwheel.extensions.telemetry import Telemetry
from turnwheel.models.config import Model
from turnwheel.tools.shell_settings import ShellSettings

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from turnwheel.agent.copies import Extras
    from turnwheel.extensions.rewind.operation import Rewind
    from turnwheel.tools.memory import Memories

Table = Mapping[str, Any]
AnyModel = Model | ModelClient | str


class RunOptions(TypedDict, total=False):
    session_id: str
    owner: str
    images: Sequence[Image]
    key: str
    origin: Literal["user", "event"]
    variables: Mapping[str, Any]
    history: Sequence[Mapping[str, Any]]


class Agent(Generic[Deps, Out]):
    """An immutable definition. `async with agent`, or `with agent`, holds its connections and child processes.

    Its type follows from `deps_type` and `output`, as in `Agent[Shop, Ruling]`.
    """

    def __init__(
        self: "Agent[Given, Asked]",
        model: AnyModel,
        *,
        tools: Iterable[Tool | AgentTool | Callable[..., Any]] = (),
        instructions: str | Instruct | Sequence[str | Instruct] = "",
        store: Store | str | os.PathLike[str] | Literal[False] | None = None,
        limits: Limits | Table | None = None,
        workspace: str | os.PathLike[str] | None = None,
        builtin_tools: Collection[str] | None = None,
        permissions: Permissions | Mode | Table | None = None,
        shell: ShellSettings | Table | None = None,
        alternates: Mapping[str, AnyModel] | None = None,
        extensions: Iterable[Extension] = (),
        on_question: OnQuestion | None = None,
        deps_type: "TypeForm[Given] | None" = ANY_DEPS,
        output: "TypeForm[Asked] | dict[str, Asked | Any] | None" = TEXT,  # type: ignore[assignment]
        check_output: Callable[..., object] | None = None,
        handoffs: "Iterable[Agent]" = (),
        tool_choice: str | None = None,
        hooks: GivenHooks | None = None,
        context: Context | Table | None = None,
        mcp: Mapping[str, McpServer | Table] | None = None,
        packs: Packs | Table | None = None,
        code: Code | CodeMode | Table | None = None,
        orchestrator: Orchestrator | str | Table | None = None,
        nudge: bool = False,
        keep_working: KeepWorking | str | Table | None = None,
        done_check: DoneCheck | str | Table | None = None,
        members: "Mapping[str, Agent | Member | Table] | None" = None,
        team: Team | Table | None = None,
        telemetry: Telemetry | Table | None = None,
        name: str | None = None,
        version: str | None = None,
        description: str = "",
        private_paths: Iterable[str | os.PathLike[str]] = (),
        control_files: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        self._build(Config.of({key: value for key, value in locals().items() if key != "self"}))

    def _build(self, config: Config) -> None:
        self._original = assemble(config)
        self._lifetime = Lifetime(self._original.definition)
        self._define(config, self._original.definition, None)

    def _define(self, config: Config, definition: Definition, extras: "Extras | None") -> None:
        self._config, self.definition, self._extras = config, definition, extras
        self.name, self.version, self.description = config.name, config.version, config.description
        """As it was given."""
        self.store, self.permissions = config.store, config.permissions
        """The object that its argument stands for."""
        self.limits = definition.limits_under(definition.models.profile_of(self.model))
        """Those that hold with its own model."""

    @overload
    def replace(
        self, *, output: "TypeForm[Asked] | dict[str, Asked | Any] | None", **arguments: Any
    ) -> "Agent[Deps, Asked]": ...
    @overload
    def replace(self, **arguments: Any) -> Self: ...
    def replace(self, **arguments: Any) -> "Agent":
        """A cheap copy with these arguments of `Agent` changed. It shares the store and the connections."""
        from turnwheel.agent.copies import copy_of, moved

        config, other = self._config.changed(arguments), copy.copy(self)
        if self._config.workspace and config.workspace != self._config.workspace:
            config = moved(config, self._config.workspace, config.workspace)
        if config.store is self.store:
            other._define(config, *copy_of(self._original, config))
        else:
            other._build(config)
        return other

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> "Agent":
        """The agent that `turnwheel --agent FILE` would run. Keywords replace arguments of `Agent`.

        The workspace is the folder of a file named `turnwheel.toml`, and otherwise the current folder.
        """
        from turnwheel.manifest.build import arguments_from_file

        return Agent(**arguments_from_file(Path(path), overrides))

    @property
    def model(self) -> ModelClient:
        """The client of the agent's own model."""
        return self.definition.models.default

    def as_tool(self, name: str | None = None, description: str | None = None) -> AgentTool:
        """For another agent's `tools`. Each call runs this one as that agent's child, and returns its answer."""
        if not (name := name or self.name):
            raise UsageError("A tool needs a name. Give one to as_tool, or to the Agent.")
        return AgentTool(name, self.description if description is None else description, self._config)

    async def __aenter__(self) -> Self:
        runtime = await self._lifetime.hold()
        try:
            if self._extras:
                await on_loop(runtime.loop, self._extras.take())
        except BaseException:
            await self._lifetime.release()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._extras:
                await on_loop(self._lifetime.loop, self._extras.give_back())
        finally:
            await self._lifetime.release()

    def __enter__(self) -> Self:
        return wait(self.__aenter__())

    def __exit__(self, *exception: object) -> None:
        wait(self.__aexit__())

    async def aclose(self) -> None:
        """Suspend the running turns and release everything, as the end of `async with` does."""
        await self._lifetime.close()

    async def session(
        self,
        id: str | None = None,
        *,
        deps: Deps | None = None,
        owner: str | None = None,
        create: bool = True,
        keep_deps: bool = True,
    ) -> Session[Deps, Out]:
        """Open a session, or create it. With an `owner`, other owners' sessions are not found.

        With `keep_deps`, whoever opens it later without `deps` gets these, for as long as the agent stays open.
        """
        runtime = await self._lifetime.current()
        opening = runtime.session(self.definition, id, deps=deps, owner=owner, create=create, keep_deps=keep_deps)
        return await on_loop(runtime.loop, opening)

    async def sessions(self, *, owner: str | None = None) -> list[SessionInfo]:
        """Most recently changed first, without children."""
        return [info for info in await self.store.sessions() if owner in (None, info.owner) and not info.is_child]

    async def delete(self, session_id: str, *, owner: str | None = None) -> None:
        """Remove a session, with its children and all that only they use."""
        from turnwheel.agent.housekeeping import delete_session

        await delete_session(self.store, session_id, owner)
        self._lifetime.forget(session_id)

    def memory(self, *, owner: str | None = None) -> "Memories":
        """The notes and standing instructions of this agent's project, for one owner."""
        from turnwheel.tools.memory import Memories

        return Memories(self.store, self.definition.workspace.root if self.definition.workspace else None, owner)

    async def rewind(
        self, session: Session, to_turn: int | None, *, force: bool = False, dry_run: bool = False
    ) -> "Rewind":
        """Return conversation and files to just before a turn, counted from 1. With None, undo the last rewind."""
        from turnwheel.agent.snapshots import rewind_session

        return await session.between_turns(
            lambda control: rewind_session(control, to_turn, force=force, dry_run=dry_run)
        )

    async def forget_harness(self, session: Session) -> bool:
        """Give an `acp:` model a new session of its own from the next prompt on. False if it had none."""
        from turnwheel.extensions.harness.memory import forget

        return await session.between_turns(forget)

    async def run(self, prompt: Prompt, *, deps: Deps | None = None, **options: Unpack[RunOptions]) -> Result[Out]:
        """Run one turn, in a new session unless `session_id` names one. Cancelling this task cancels the turn."""
        async with self._turn(prompt, deps, options) as turn:
            return await turn

    async def stream(
        self, prompt: Prompt, *, deps: Deps | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """Like `run`, as events. Closing the iterator early cancels the turn."""
        async with self._turn(prompt, deps, options) as turn:
            async for event in turn:
                yield await turn if isinstance(event, Result) else event  # which adds its history

    def run_sync(self, prompt: Prompt, *, deps: Deps | None = None, **options: Unpack[RunOptions]) -> Result[Out]:
        """`run`, for code that has no event loop. Many threads may call it at once."""
        return wait(self.run(prompt, deps=deps, **options))

    def stream_sync(
        self, prompt: Prompt, *, deps: Deps | None = None, **options: Unpack[RunOptions]
    ) -> Iterator[Event]:
        """`stream`, for code that has no event loop."""
        return iterate(self.stream(prompt, deps=deps, **options))

    async def run_many(
        self,
        prompts: Iterable[Prompt],
        at_once: int = 16,
        usd: float | None = None,
        key: str | None = None,
        deps: Deps | None = None,
        *,
        progress: bool | Callable[[Result[Out]], object] = False,
    ) -> list[Result[Out]]:
        """Run each prompt in a new session, and return their results in order. One that fails or parks is a result too.

        `usd` is one ceiling for them all. With a `key` and a store, another call goes on where this one stopped, and
        makes no request for what has finished. `progress` shows a bar, or is a function that gets each result.
        """
        from turnwheel.agent.batches import Batch

        batch = Batch(self.store, at_once, usd, key, deps)
        batch.check(self.definition, prompts)
        async with self:
            return await on_loop(self._lifetime.loop, batch.run(self, prompts, progress))

    @contextlib.asynccontextmanager
    async def _turn(self, prompt: Prompt, deps: Deps | None, options: RunOptions) -> AsyncIterator[Turn[Out]]:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            known = ", ".join(["deps", *RunOptions.__annotations__])
            raise UsageError(f"There is no option {min(unknown)!r}. There are {known}.")
        images, variables, history = options.get("images", ()), options.get("variables"), options.get("history")
        session_id = options.get("session_id")  # such a session may have been switched to any model
        checked_input(self.definition, None if session_id else DEFAULT_MODEL, prompt, images, variables, history)
        await self._lifetime.hold()
        try:
            session = await self.session(session_id, deps=deps, owner=options.get("owner"), keep_deps=bool(session_id))
            origin, key = options.get("origin", "user"), options.get("key")
            turn = await session.send(
                prompt, images=images, key=key, origin=origin, variables=variables, history=history
            )
            try:
                yield turn
            except (asyncio.CancelledError, GeneratorExit):
                await turn.abandon()
                raise
        finally:
            await self._lifetime.release()


def with_extension(agent: Agent, extension: Extension) -> Agent:
    """A copy that has it after the agent's own."""
    return agent.replace(extensions=[*agent._config.extensions, extension])
