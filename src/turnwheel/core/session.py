"""The handle on one conversation."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.control import Control
from turnwheel.core.definition import Definition
from turnwheel.core.ending import EndTurn
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, TurnError, UsageError
from turnwheel.core.generics import Deps, Out
from turnwheel.core.history import Item
from turnwheel.core.inbox import Decision, Input, input_id_for
from turnwheel.core.log import Cursor
from turnwheel.core.model import DEFAULT_MODEL
from turnwheel.core.parts import Image, Usage
from turnwheel.core.prompts import Prompt, checked_input, parts_of
from turnwheel.core.runner import Runner
from turnwheel.core.state import Activity
from turnwheel.core.store import SessionInfo
from turnwheel.core.text import new_id
from turnwheel.core.threads import on_loop
from turnwheel.core.topics import COMPACTION
from turnwheel.core.turn import Turn
from turnwheel.core.variables import keep_variables

if TYPE_CHECKING:
    from turnwheel.core.runtime import Runtime

T = TypeVar("T")


class Session(Generic[Deps, Out]):
    """Get one from `agent.session`. Its methods may be awaited from any task, on any thread's event loop."""

    def __init__(self, runtime: "Runtime", agent: Definition, runner: Runner, deps: Deps) -> None:
        self.id = runner.log.id
        """Give it to `agent.session`, or as `session_id`, to come back to this conversation."""
        self._runtime = runtime
        self._agent = agent
        self._runner = runner
        self._deps = deps
        self._log = runner.log

    @property
    def state(self) -> Activity:
        """As of the last entry that this process has seen; `info` looks again."""
        return self._log.state.activity

    @property
    def usage(self) -> Usage:
        """Over all turns."""
        return self._log.state.meter.usage

    @property
    def model_name(self) -> str:
        """`default`, unless the session has been switched to another."""
        return self._log.state.model or DEFAULT_MODEL

    @property
    def questions(self) -> list[e.Question]:
        """Those that wait for an answer."""
        return self._log.state.turn.questions if self._log.state.turn else []

    async def info(self) -> SessionInfo:
        """The session as the store has it now."""
        return await self._at_home(self._info())

    async def send(
        self,
        prompt: Prompt,
        *,
        when: Literal["next", "steer"] = "next",
        images: Sequence[Image] = (),
        key: str | None = None,
        origin: Literal["user", "event"] = "user",
        variables: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] | None = None,
    ) -> Turn[Out]:
        """Store an input, and return the turn that will take it.

        `when="next"` starts a turn, after the running one if there is one. `when="steer"` joins the unfinished turn
        after its current step, or starts a turn if it is too late for that. Sending a `key` again adds nothing, and
        returns the same turn. `origin="event"` marks the input as untrusted. `variables` go to scripts, in code mode.
        The model gets `images` first, and then the parts of the prompt in their order. `history` opens a new session
        with earlier messages, as `result.history` gives them.
        """
        if when not in ("next", "steer") or origin not in ("user", "event"):
            raise UsageError(
                f"`when` is 'next' or 'steer' and `origin` is 'user' or 'event', not {when!r}, {origin!r}."
            )
        parts, encoded, earlier = checked_input(self._acting, self.model_name, prompt, images, variables, history)

        async def send() -> "Turn[Out]":
            self._log.secrets.refresh()
            if earlier:
                await self._open_with(earlier, key)
            kept, named = await self._log.keep(parts), await keep_variables(self._log, encoded) if encoded else {}
            input_id = new_id() if key is None else input_id_for(key)
            mail = self._log.secrets.clean(Input(kept, when, origin, input_id, variables=named))
            return self._turn(await self._runner.send(mail, self._deps, self._agent), mail)

        return await self._at_home(send())

    async def _open_with(self, earlier: list[Item], key: str | None) -> None:
        from turnwheel.core.plain_history import with_blobs_kept

        await self._log.refresh()
        if not (self._log.state.turn or self._log.state.seeded):
            await self._runner.post(
                Decision(e.Seeded("accepted", len(earlier), await with_blobs_kept(self._log, earlier)))
            )
        elif self._log.state.turn and (key is None or input_id_for(key) not in self._log.state.inputs):
            raise UsageError(f"`history` opens a new session, but {self.id!r} has one of its own. Leave one out.")

    def steer(self, prompt: Prompt) -> Future[Turn[Out]]:
        """Steer from a thread that has no event loop. The future is done once the steer is stored."""
        self._runtime.require_open()
        parts_of(prompt)
        return asyncio.run_coroutine_threadsafe(self.send(prompt, when="steer"), self._runtime.loop)

    async def resume(self, *, redefine: bool = False, compact: bool = False) -> Turn[Out]:
        """Run the unfinished turn again. With nothing to finish, the handle gives the last result.

        The turn keeps the instructions and tool list that it had, unless `redefine` asks for the agent's present ones.
        With `compact`, the history is compacted before the next request.
        """
        if compact:
            await self._at_home(self._runner.post(_compaction_wanted()))
        return self._turn(await self._at_home(self._runner.resume(self._deps, self._agent, redefine=redefine)))

    async def cancel(self, cause: str = "user") -> e.Result | None:
        """End the turn, wherever it runs. Inputs that it had not taken come back in the result's `undelivered`."""
        self._runner.caller = self._agent
        return await self._at_home(self._runner.stop("cancelled", cause))

    async def suspend(self, cause: str = "user") -> e.Result | None:
        """Stop the turn so that `resume` can finish it, here or in another process."""
        return await self._at_home(self._runner.stop("suspended", cause))

    async def answer(
        self,
        question_id: str,
        *,
        allow: bool | None = None,
        always: bool = False,
        text: str = "",
        arguments: dict[str, Any] | None = None,
        rule: str = "",
    ) -> None:
        """Store an answer; a parked turn goes on with `resume`. `arguments` replace those of an allowed call."""
        answer = e.Answer(allow=allow, always=always, text=text, arguments=arguments, rule=rule)
        await self._at_home(self._runner.answer(question_id, answer))

    async def switch_model(self, model: str | None = None, *, max_output_tokens: int | None = None) -> None:
        """From the next model call on, use an alternate, `default` or a `provider:model`; or another output cap."""
        switch = e.ModelSwitched("user", model, max_output_tokens)
        self._acting.check_switch(switch)
        await self._at_home(self._runner.post(Decision(switch)))

    async def compact(self) -> e.Compacted | None:
        """Compact an idle session now, or an unfinished turn before its next request. None unless it was done now."""
        return await self._at_home(self._compact())

    async def _compact(self) -> e.Compacted | None:
        log = self._log
        with contextlib.suppress(SessionBusyError):
            async with self._runner.exclusive():
                if log.state.turn and log.state.definition and log.state.activity == "idle":
                    try:
                        return await self._acting.compact(TurnContext(self._agent, log, self._deps), "request")
                    except EndTurn as end:
                        error = end.ending.error
                        reason, code = (error.message, error.code) if error else ("", None)
                        raise TurnError(f"Nothing was compacted. {reason}", end.ending.outcome, code) from None
        await self._runner.post(_compaction_wanted())
        return None

    async def lease(self, tools: Sequence[str], *, uses: int | None = None, seconds: float | None = None) -> str:
        """Let these tools run unasked, for so many calls or so long; after that they are refused. Returns its id."""
        return await self._at_home(self._runner.lease(tools, uses, seconds))

    async def revoke(self, lease_id: str) -> None:
        """End a lease. A call that has already started is not stopped."""
        await self._at_home(self._runner.revoke(lease_id))

    async def fork(self, name: str | None = None, at: int | None = None) -> "Session[Deps, Out]":
        """A new session with a copy of this one's log, up to the entry whose `seq` is `at`. `name` names the branch."""

        from turnwheel.core.copies import fork

        async def copy() -> Session[Deps, Out]:
            if self._log.store is not self._agent.store:
                raise UsageError("With `store=False` a session is forgotten after its turn. Leave that out to fork it.")
            child = await fork(self._log.store, await self._info(), name, at)
            return await self._runtime.session(
                self._agent, child, deps=self._deps, owner=None, create=False, keep_deps=False
            )

        return await self._at_home(copy())

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncIterator[e.Event]:
        """The entries after a `seq`, then live events until no turn is running, or with `follow` for ever."""
        await self._at_home(self._log.refresh())
        cursor: Cursor | None = Cursor.after(after)
        while cursor:
            events, cursor = await self._at_home(self._runner.next_events(cursor, follow=follow))
            for event in events:
                yield event

    async def between_turns(self, change: Callable[[Control], Coroutine[Any, Any, T]]) -> T:
        """Run an operation on the log, such as a rewind, on the event loop that the session lives on."""
        return await self._at_home(change(self._runner))

    async def _info(self) -> SessionInfo:
        await self._log.refresh()
        if info := await self._log.store.info(self.id):
            return info
        raise SessionNotFoundError(self.id)

    def _turn(self, start: tuple[Cursor, str], sent: Input | None = None) -> Turn[Out]:
        return Turn(self._runner, self._runtime.loop, start, self._agent.load_output, sent)

    @property
    def _acting(self) -> Definition:
        definition = self._log.state.definition
        return self._agent.relatives.get(definition.agent or "", self._agent) if definition else self._agent

    def _at_home(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        try:
            self._runtime.require_open()
        except UsageError:
            work.close()
            raise
        return on_loop(self._runtime.loop, work)


def _compaction_wanted() -> Decision:
    return Decision(e.Record.under(COMPACTION, "wanted", True))


async def carry_on(session: Session) -> None:
    """For a server, inside `between_turns`: as `resume`, but a turn that has failed is left so."""
    await session._runner.resume(session._deps, session._agent, redefine=False, retry=False)
