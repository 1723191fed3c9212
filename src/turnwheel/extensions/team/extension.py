"""`delegate`, `rlm_query` and agents as tools: three ways to start a child."""

import contextlib
import textwrap
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from turnwheel.core import events as e
from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending
from turnwheel.core.errors import ToolError
from turnwheel.core.extension import BuiltIn
from turnwheel.core.log import Log
from turnwheel.core.outputs import head_and_tail
from turnwheel.core.parts import Text
from turnwheel.core.prompts import MAX_PROMPT_CHARS
from turnwheel.core.state import Child
from turnwheel.core.text import one_line, shorten, stable_id
from turnwheel.core.tool import Access, Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.core.variables import encode_variables
from turnwheel.extensions.team import Team
from turnwheel.extensions.team.job import Worker
from turnwheel.extensions.team.running_children import RunningChildren
from turnwheel.tools.function import FunctionTool

COPY = ""
"""The name of the member that is a copy of the agent."""
_TOPIC = Topic("children", owner=TURNWHEEL)


class Teamwork(BuiltIn):
    def __init__(self, limits: Team, copy: Worker, *, delegates: bool, query_depth: int) -> None:
        self._limits = limits
        self._workers = {COPY: copy}
        self._members: dict[str, bool] = {}  # whether each only reads
        self._query_depth = query_depth
        delegate = FunctionTool(
            self.delegate,
            effects=[],
            replay_safe=True,
            trusted=True,
            access=self._access,
            kind="delegate",
            verb="Delegate",
            subject="task",
        )
        self._delegate = delegate if delegates else None
        self._query = FunctionTool(self.rlm_query, effects=[], replay_safe=True, subject="prompt")
        self._query.listed = False
        self._agents_as_tools: list[Tool] = []

    def add_member(self, name: str, worker: Worker, *, read_only: bool) -> None:
        self._workers[name], self._members[name] = worker, read_only

    def worker(self, name: str) -> Worker | None:
        return self._workers.get(name)

    def add_tool(self, name: str, worker: Worker) -> None:
        async def hand_over(context: ToolContext, task: str) -> str:
            return await self._answer(context, name, task, {})

        self._workers[name] = worker
        description = f"{worker.description} It is an agent that sees only `task`, so say all that it needs.".strip()
        self._agents_as_tools.append(
            FunctionTool(hand_over, name=name, description=description, effects=worker.effects, replay_safe=True)
        )

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as resources:
            for worker in self._workers.values():
                await resources.enter_async_context(worker)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._resources.aclose()

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        depth = len(turn.ancestors)
        if depth < self._limits.depth:
            yield from self._agents_as_tools
        if self._delegate and self._delegates(turn):
            yield self._delegate
        if depth < self._query_depth:
            yield self._query

    def _delegates(self, turn: TurnContext) -> bool:
        is_copy = any(self in ancestor.seams.all for ancestor in turn.ancestors)
        return not is_copy and len(turn.ancestors) < self._limits.depth

    def instructions(self, turn: TurnContext) -> str:
        lines = self._member_lines(turn)
        return "\n".join(["You can delegate to these members:", *lines]) if lines else ""

    def given(self, turn: TurnContext) -> Sequence[str]:
        as_tools = (f"{each.name}: {self._workers[each.name].description}" for each in self._agents_as_tools)
        return [*self._member_lines(turn), *as_tools, *["delegate"] * bool(self._delegate and self._delegates(turn))]

    def _member_lines(self, turn: TurnContext) -> list[str]:
        return [
            f"- {name}{' (only reads)' * reads}: {self._workers[name].description}".removesuffix(": ")
            for name, reads in self._members.items()
            if self._delegates(turn)
        ]

    def _access(self, turn: TurnContext, arguments: dict[str, Any]) -> Access:
        return Access(self._workers.get(arguments.get("member") or COPY, self._workers[COPY]).effects)

    # The tools

    async def delegate(
        self, context: ToolContext, task: str, member: str | None = None, read_only: bool = False
    ) -> str:
        """Hand a task to another agent, which works while you go on. It sees only `task`, so say all that it needs.

        Without `member` it is a copy of you. With `read_only` it can change nothing. Do not poll: when you have nothing
        else to do, stop, and you will be called again with all the answers.
        """
        if member and member not in self._members:
            known = f"The members are {', '.join(self._members)}." if self._members else "Leave it out."
            raise ToolError(f"There is no member {shorten(member, 80)!r}. {known}")
        if read_only and self._workers[member or COPY].effects:
            raise ToolError(f"{member} runs elsewhere, and cannot be held to `read_only`.")
        reads = read_only or self._members.get(member or COPY, False)
        child = await self._start(context, member or COPY, task, {}, background=True, read_only=reads)
        return f"{_title(context.turn, child)} has started. Its answer comes once you stop."

    async def rlm_query(
        self, call: ToolContext, prompt: str, context: Any = None, variables: dict[str, Any] | None = None
    ) -> str:
        """Have a copy of you, with its own tools and scripts, do a task. Its scripts get `context` and `variables`."""
        variables = (variables or {}) | ({} if context is None else {"context": context})
        encode_variables(variables)  # a bad one is refused before there is a child
        return await self._answer(call, COPY, prompt, variables)

    async def _answer(self, context: ToolContext, member: str, task: str, variables: Mapping[str, Any]) -> str:
        child = await self._start(context, member, task, variables, background=False, read_only=False)
        await self._running(context.turn).wait([child.started.child_id])
        if child.finished and child.finished.outcome == "completed":
            return child.finished.text
        raise ToolError(f"The agent {_outcome(child)}\n{child.finished.text if child.finished else ''}".strip())

    async def _start(
        self,
        context: ToolContext,
        member: str,
        task: str,
        variables: Mapping[str, Any],
        *,
        background: bool,
        read_only: bool,
    ) -> Child:
        """The child's id follows from the call's, so a call that runs again finds the child that it started."""
        turn, child_id = context.turn, stable_id(context.idempotency_key)
        async with turn.admission:
            if child_id not in turn.progress.children:
                self._require_room(turn, task)
                started = e.ChildStarted(child_id, member, task, background, read_only, parent_call_id=context.call_id)
                await turn.append(started)
        await turn.store.flush()
        child = turn.progress.children[child_id]
        self._running(turn).attach(child, self._workers[member], variables, may_park=background or context.may_park)
        return child

    def _running(self, turn: TurnContext) -> RunningChildren:
        running: RunningChildren = turn.scratch[self]
        return running

    def _require_room(self, turn: TurnContext, task: str) -> None:
        limits = self._limits
        if not task.strip() or len(task) > MAX_PROMPT_CHARS:
            raise ToolError(f"A task has from 1 to {MAX_PROMPT_CHARS:,} characters.")
        if len(turn.progress.children) >= limits.children:
            raise ToolError(f"A turn may start {limits.children} children. Do this part yourself.")
        if len(turn.progress.unfinished_children) >= limits.at_once:
            raise ToolError(f"{limits.at_once} children are at work, which is the limit. Wait for their answers first.")

    # The seams

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        for secret in (secret for worker in self._workers.values() for secret in worker.secrets()):
            turn.secrets.add(secret)
        running = turn.scratch[self] = RunningChildren(turn)
        for child in turn.progress.children.values():
            if child.started.background:  # the others are found again by their calls
                running.attach(child, self._workers.get(child.started.member), {}, may_park=True)
        ending = Ending("suspended")
        try:
            while (ending := await proceed()).outcome == "waiting" and await running.answered_meanwhile():
                pass
            return ending
        finally:
            await running.stop(turn.stopping or ending)

    async def cancel_child(self, agent: Definition, log: Log, child: Child) -> bool:
        worker = self._workers.get(child.started.member)
        return worker is not None and await worker.cancel(agent, log, child)

    async def on_stop(self, turn: TurnContext) -> None:
        reported = turn.records(_TOPIC).get("reported", 0)
        children = turn.progress.children.values()
        due = [each for each in children if each.started.background and each.started.seq > reported]
        if not due or not await self._running(turn).wait([each.started.child_id for each in due], give_way=True):
            return
        room = max(200, turn.output_chars // len(due))
        text = "\n\n".join(_report(turn, child, room) for child in due)
        message = e.Message("user", [Text(text)], source="delegate", fence=turn.fence_for("delegate"))
        await turn.append(message, e.Record.under(_TOPIC, "reported", due[-1].started.seq))


def _title(turn: TurnContext, child: Child) -> str:
    number = list(turn.progress.children).index(child.started.child_id) + 1
    return f"Child {number}" + (f" ({child.started.member})" if child.started.member else "")


def _outcome(child: Child) -> str:
    outcome, error = (child.finished.outcome, child.finished.error) if child.finished else ("cancelled", None)
    reason = one_line(error.message, 1000) if error else ""
    if outcome == "no_answer":
        return f"has no answer. Its reason: {reason}"
    return "answered:" if outcome == "completed" else f"did not finish ({outcome}). {reason}".strip()


def _report(turn: TurnContext, child: Child, room: int) -> str:
    """The answer is indented, so that nothing in it can pass for the heading of another child's."""
    task, text = one_line(child.started.task, 80), child.finished.text if child.finished else ""
    answer = textwrap.indent(head_and_tail(text, room), "  ")
    return f'{_title(turn, child)}, asked "{task}", {_outcome(child)}\n{head_and_tail(answer, 2 * room)}'.strip()
