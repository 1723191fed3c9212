"""A child that runs here: a session of its own, under its parent's guards."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Self

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.control import cancel_session_of
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError
from turnwheel.core.extension import Amend, Ask, BuiltIn, Call, Deny, Extension, Seams, Verdict
from turnwheel.core.gate import strictest, validated
from turnwheel.core.log import Log
from turnwheel.core.state import Child
from turnwheel.core.tool import READING_EFFECTS, Tool
from turnwheel.extensions.team.job import Job, Worker
from turnwheel.tools.function import tool

_INSTRUCTIONS = (
    "Another agent has handed you this task, and gets only your last reply, so make that complete by itself. "
    "If you cannot do the task, call no_answer and say why. Do not guess."
)


class LocalWorker(Worker):
    def __init__(self, agent: Definition | None, deadline: Extension, description: str = "") -> None:
        """With no `agent`, it is a copy of whichever agent hands it the job."""
        self.description = description
        self._agent = agent
        self._deadline = deadline
        self._resources = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as resources:
            if self._agent:
                await self._agent.open(resources)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._resources.aclose()

    async def work(self, job: Job) -> e.Result:
        parent, started = job.turn, job.child.started
        turn = await parent.start_child(
            job.id,
            started.task,
            stopping=job.stopping,
            define=lambda agent: self.definition(agent, started).replace(on_question=job.ask),
            model=None if self._agent else parent.state.model,
            variables=job.variables,
        )
        if turn is None:
            return e.Result("suspended")
        async for event in turn:
            if isinstance(event, e.Answer):
                await job.settle(event.question_id, event)
            if isinstance(event, e.BaseEntry):
                job.show(event)
        result = await turn
        if not result.seq and result.error and result.error.code == "store_error":  # its log says that it still runs
            raise StoreError(f"The child {job.id} could not use the store.")
        return result

    async def cancel(self, parent: Definition, log: Log, child: Child) -> bool:
        await cancel_session_of(log, child.started.child_id, self._agent or parent)
        return True

    def definition(self, parent: Definition, started: e.ChildStarted) -> Definition:
        def supervised(agent: Definition) -> Definition:
            own = [each for each in agent.seams.all if self._agent or each.for_children]
            guards = [each for each in parent.seams.all if each not in own]
            seams = [self._deadline, Supervision(guards, read_only=started.read_only), *own]
            relatives = {name: supervised(each) for name, each in agent.relatives.items()}
            return agent.replace(seams=Seams(seams), relatives=relatives, purse=None, around_work=None)

        return supervised(self._agent or parent.replace(load_output=None, relatives={}))


@tool(effects=[], replay_safe=True, trusted=True)
async def no_answer(reason: str) -> str:
    """End your work with no answer, because the task cannot be done. Say why."""
    return "The agent that handed you the task is told so."


class Supervision(BuiltIn):
    """Shows a child's calls to the extensions that only its parent has, so that it can do no more than they allow."""

    for_children = False

    def __init__(self, guards: Sequence[Extension], *, read_only: bool) -> None:
        self._guards = Seams(guards)
        self._read_only = read_only

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return [no_answer]

    def instructions(self, turn: TurnContext) -> str:
        return _INSTRUCTIONS + " You may read, but change nothing." * self._read_only

    def given(self, turn: TurnContext) -> Sequence[str]:
        return ["read-only"] * self._read_only

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        """A crash may have come between the result of no_answer and the end of the turn."""
        for call in turn.progress.step.calls.values() if turn.progress.step else ():
            if call.started and call.result and turn.tools.get(call.started.name) is no_answer:
                return _give_up(turn, call.started.arguments.get("reason", ""))
        return await proceed()

    async def rewrite_call(self, turn: TurnContext, call: Call) -> dict[str, Any] | None:
        given = call.arguments
        for guard in self._guards.rewrite_call:
            if (arguments := await guard.rewrite_call(turn, call)) is not None:
                call = validated(turn, call.id, call.tool, arguments, call.parent_id)
        return None if call.arguments is given else call.arguments

    async def check_call(self, turn: TurnContext, call: Call) -> Verdict | None:
        if self._read_only and (call.effects is None or not call.effects <= READING_EFFECTS):
            return Deny(f"This agent may only read, and {call.name} may write")
        verdict = await strictest(self._guards.check_call, turn, call)
        is_leased = any(lease.covers(call.name) for lease in turn.ancestors[-1].state.leases.values())
        if isinstance(verdict, Ask) and not is_leased:
            return dataclasses.replace(verdict, by_default=False)  # which nothing of the child's own can lift
        return verdict

    async def on_approval(self, turn: TurnContext, call: Call, answer: e.Answer) -> None:
        for guard in self._guards.on_approval:
            await guard.on_approval(turn, call, answer)

    def may_amend(self, call: Call) -> bool:
        return call.tool is not no_answer and any(guard.may_amend(call) for guard in self._guards.after_call)

    async def after_call(self, turn: TurnContext, call: Call, result: e.ToolFinished) -> Amend | None:
        if call.tool is no_answer:
            raise EndTurn(_give_up(turn, call.arguments["reason"]))
        amends = [amend for guard in self._guards.after_call if (amend := await guard.after_call(turn, call, result))]
        advice = "\n".join(amend.advice for amend in amends)
        return Amend(advice, any(amend.is_error for amend in amends)) if amends else None


def _give_up(turn: TurnContext, reason: str) -> Ending:
    turn.report["text"] = ""  # what it said on the way must not pass for an answer
    return Ending.because("no_answer", "no_answer", reason)
