"""The children that one stretch of a turn has running."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import StoreError, describe
from turnwheel.core.state import Child
from turnwheel.core.threads import first_of
from turnwheel.extensions.team.job import Job, Worker


class RunningChildren:
    def __init__(self, turn: TurnContext) -> None:
        self._turn = turn
        self._jobs: dict[str, tuple[Job, asyncio.Task[None]]] = {}

    def attach(self, child: Child, worker: Worker | None, variables: Mapping[str, Any], *, may_park: bool) -> None:
        """Start a child, or go on with one that the log has, unless it is running already."""
        if child.finished is None and child.started.child_id not in self._jobs:
            job = Job(self._turn, child, variables, may_park=may_park)
            task = asyncio.create_task(self._see_through(job, worker), name=f"turnwheel {job.id}")
            # A store's fault may come when nothing waits for the child, which is then resumed or cancelled later.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._jobs[job.id] = job, task

    async def _see_through(self, job: Job, worker: Worker | None) -> None:
        turn = self._turn
        try:
            if worker is None:
                raise LookupError(f"the agent no longer has the member {job.child.started.member!r}")
            result = await worker.work(job)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - one child's fault is not its parent's
            result = e.Result("failed", error=e.Failure("member_failed", describe(error)))
        if result.outcome == "suspended" and (job.stopping.done() or turn.stopping):
            return
        text = result.text if result.output is None else msgspec.json.encode(result.output).decode()
        finished = e.ChildFinished(job.id, result.outcome, text, result.error, result.files_changed)
        await turn.append(msgspec.structs.replace(finished, parent_call_id=job.child.started.parent_call_id))

    def _running(self, among: Collection[str]) -> list[Job]:
        for _, task in self._jobs.values():
            if task.done() and not task.cancelled():
                task.result()
        return [job for job, task in self._jobs.values() if job.id in among and not task.done()]

    async def _news(self) -> None:
        """Wait for mail, an entry, or a child that parks or ends. Nothing may be awaited between a look and this."""
        running = [(job, task) for job, task in self._jobs.values() if not task.done()]
        for job, _ in running:
            job.parking.clear()
        changes = (wait for job, task in running for wait in (job.parking.wait(), task))
        await first_of(self._turn.more_mail(), self._turn.changed(), *changes)

    async def wait(self, children: Collection[str], *, give_way: bool = False) -> bool:
        """Wait for these to finish, or park if only an answer can move them. False if it gave way to a steer."""
        while True:
            if await self._turn.take_mail() and give_way:
                return False
            if not (running := self._running(children)):
                return True
            if all(job.parked for job in running):
                raise EndTurn(Ending("waiting"))
            await self._news()

    async def answered_meanwhile(self) -> bool:
        """Before the turn parks, let the children that can still work do so. True if an answer comes by then."""
        progress = self._turn.progress
        asked = {question.id for question in progress.questions}
        while self._running(self._jobs):
            await self._turn.take_mail()
            if not progress.questions or asked - {question.id for question in progress.questions}:
                return True
            if all(job.parked for job in self._running(self._jobs)):
                break
            await self._news()
        return False

    async def stop(self, ending: Ending) -> None:
        """No child outlives the stretch. If the parent's turn can be resumed, so can theirs."""
        theirs = Ending("cancelled" if ending.is_final else "suspended", cause="parent")
        for job, _ in self._jobs.values():
            job.stopping.set_result(theirs)
        if not (tasks := [task for _, task in self._jobs.values()]):
            return
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError:
            if (late := self._turn.stopping) and not late.is_final:  # a final one goes on to cancel them
                await asyncio.wait(tasks)
            raise
