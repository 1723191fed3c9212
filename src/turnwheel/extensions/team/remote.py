"""A member that runs elsewhere, and is reached over A2A."""

import asyncio
import contextlib
import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.control import not_told
from turnwheel.core.definition import Definition
from turnwheel.core.ending import EndTurn
from turnwheel.core.errors import StoreError, UsageError, missing_extra
from turnwheel.core.log import Log
from turnwheel.core.secrets import Secrets
from turnwheel.core.state import Child
from turnwheel.core.text import stable_id
from turnwheel.core.threads import first_of
from turnwheel.core.tool import Effect
from turnwheel.core.topics import REMOTE_TASKS
from turnwheel.extensions.team import Member
from turnwheel.extensions.team.job import Job, Worker
from turnwheel.extensions.team.member_error import MemberError
from turnwheel.extensions.team.spending import Spent, charge
from turnwheel.models.placeholders import secrets_in

if TYPE_CHECKING:
    from turnwheel.extensions.team.remote_link import Link, Status

IDEMPOTENT = "urn:turnwheel:a2a:idempotent-messages:1"
"""The extension by which a card says that a message id starts only one task, however often it is sent."""
PATIENCE_SECONDS = 60.0
"""For a member that has the task to come back, as after a restart."""
_CANCEL_SECONDS = 3.0  # within the grace that a cancelled turn has
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0


class RemoteWorker(Worker):
    def __init__(self, member: Member, seconds: float) -> None:
        if importlib.util.find_spec("a2a") is None:
            raise UsageError(missing_extra("A remote member", "serve"))
        if not (member.url or "").lower().startswith(("http://", "https://", "${")):
            raise UsageError("A member's `url` starts with http:// or https://.")
        self.description = member.description
        self.effects = frozenset({Effect.WRITE_EXTERNAL, *([Effect.CREDENTIALED_NETWORK] if member.headers else [])})
        self._member = member
        self._seconds = seconds

    def secrets(self) -> Iterable[str | None]:
        return secrets_in(self._member.url or "", self._member.headers.items())

    async def _link(self, hidden: Secrets) -> "Link":
        for secret in self.secrets():  # a variable may have changed since the turn began
            hidden.add(secret)
        # The SDK takes a second to import, which other sessions must not wait for.
        module = await asyncio.to_thread(importlib.import_module, "turnwheel.extensions.team.remote_link")
        link: Link = module.Link(self._member)
        return link

    async def work(self, job: Job) -> e.Result:
        try:
            async with await self._link(job.turn.secrets) as link:
                return await _Errand(job, link, self._seconds).run()
        except MemberError as error:
            outcome: e.Outcome = "deadline" if error.code == "member_timeout" else "failed"
            return e.Result(outcome, error=e.Failure(error.code, f"{job.child.started.member} {error}"))

    async def cancel(self, parent: Definition, log: Log, child: Child) -> bool:
        stored = log.state.records.get(REMOTE_TASKS, {}).get(child.started.child_id)
        if not (stored and (kept := _Kept(**stored)).task_id):
            return False
        try:
            async with await self._link(log.secrets) as link, asyncio.timeout(_CANCEL_SECONDS):
                spent = await link.cancel(kept.task_id)
        except (MemberError, TimeoutError):
            return False
        if spent and not kept.is_paid:
            await charge(spent, child.started.member, log, (), kept.receipt(child.started.child_id))
        return True


class _Kept(NamedTuple):
    """What the parent's log has of a job, from just before its task is sent."""

    deadline: float
    """On the turn's own clock, which stops while the turn is parked or suspended."""
    task_id: str = ""
    is_paid: bool = False

    def receipt(self, child_id: str) -> e.Record:
        return e.Record.under(REMOTE_TASKS, child_id, self._replace(is_paid=True)._asdict())


class _Errand:
    """One job, followed until its task ends, its time is up, or the parent stops it."""

    def __init__(self, job: Job, link: "Link", seconds: float) -> None:
        self._job, self._turn, self._link, self._seconds = job, job.turn, link, seconds
        stored = job.turn.records(REMOTE_TASKS).get(job.id)
        self._kept = _Kept(**stored) if stored else _Kept(job.turn.elapsed + seconds)
        self._may_have_it = stored is not None
        self._sending: asyncio.Task[Status] | None = None
        self._answered: set[str] = set()
        self._outage: tuple[float, MemberError] | None = None

    async def run(self) -> e.Result:
        job, following = self._job, asyncio.create_task(self._follow())
        try:
            await first_of(following, job.stopping, asyncio.sleep(self._kept.deadline - self._turn.elapsed))
            if following.done():
                result, spent = following.result()
                await self._pay(spent)
                return result
            following.cancel()
            await asyncio.wait([following], timeout=1)
            if not job.stopping.done():
                late = MemberError("member_timeout", f"timed out: it had not finished in {self._seconds:g} seconds.")
                raise self._outage[1] if self._outage else late
            pauses = job.stopping.result().pauses
            await self._leave(cancel=not pauses)
            return e.Result("suspended" if pauses else "cancelled")
        except StoreError:
            raise  # the turn can be resumed, and will find the task again
        except Exception:
            await self._leave(cancel=True)
            raise
        finally:
            for task in filter(None, (following, self._sending)):
                task.cancel()

    async def _leave(self, *, cancel: bool) -> None:
        """A task that is being sent is waited for, since it can be neither cancelled nor found again without its id."""
        may_work, spent = True, None
        with contextlib.suppress(MemberError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                with contextlib.suppress(MemberError):
                    await (self._sending or asyncio.sleep(0))
                if cancel and self._kept.task_id:
                    spent = await self._link.cancel(self._kept.task_id)
                may_work = self._may_have_it and not self._kept.task_id
        await self._pay(spent)
        if cancel and may_work:
            await self._turn.append(not_told(self._job.child.started.member))

    async def _pay(self, spent: Spent | None) -> None:
        turn, job = self._turn, self._job
        if spent and not (self._kept.is_paid or turn.closed):
            self._kept = self._kept._replace(is_paid=True)
            await charge(spent, job.child.started.member, turn, turn.ancestors, self._kept.receipt(job.id))
            if purse := (turn, *turn.ancestors)[-1].purse:
                purse.used += spent.cost_usd or 0

    async def _keep(self, kept: _Kept) -> None:
        self._kept = kept
        await self._turn.record(REMOTE_TASKS, self._job.id, kept._asdict())

    async def _send(self) -> "Status":
        await self._keep(self._kept)
        await self._turn.store.flush()
        status = await self._link.send(self._job.id, self._job.child.started.task)
        await self._keep(self._kept._replace(task_id=status.task_id))
        return status

    async def _follow(self) -> tuple[e.Result, Spent | None]:
        pause = _FIRST_PAUSE
        while True:
            try:
                status = await (self._link.status(self._kept.task_id) if self._kept.task_id else self._hand_over())
                self._outage = None
                if status.result:
                    return status.result, status.spent
                moved = await (self._pass_up(status) if status.question else self._link.changed(status.task_id))
            except MemberError as error:
                self._outage, moved = self._outage or (self._turn.elapsed, error), False
                is_worth_waiting = error.may_pass and (self._kept.task_id or self._may_have_it)
                if not is_worth_waiting or self._turn.elapsed > self._outage[0] + PATIENCE_SECONDS:
                    raise
            pause = _FIRST_PAUSE if moved else min(1.5 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _hand_over(self) -> "Status":
        await self._link.connect()
        if self._may_have_it and IDEMPOTENT not in self._link.extensions:
            message = "may or may not have got the task, whose sending was cut short. Check before you repeat it."
            raise MemberError("member_outcome_unknown", message)
        self._sending = asyncio.create_task(self._send())
        try:
            return await asyncio.shield(self._sending)
        except MemberError as error:
            self._may_have_it |= error.may_have_arrived
            raise

    async def _pass_up(self, status: "Status") -> bool:
        """An answer may be days in coming, so it is sent only once the task is seen to ask the same still."""
        job, asked, started = self._job, status.question, self._job.child.started
        assert asked
        question_id = stable_id(job.id, asked.id, asked.prompt, length=8)
        if question_id in self._answered:
            return False
        if question_id in job.child.answers:
            await self._link.answer(f"{job.id}-{question_id}", status, job.child.answers[question_id])
            self._answered.add(question_id)
            return True
        prompt, call_id = f"{started.member} asks: {asked.prompt}", started.parent_call_id or ""
        try:
            await job.ask(replace(asked, id=question_id, prompt=prompt, call_id=call_id))
        except EndTurn:  # the parent is stopping, and has yet to say whether for good
            await first_of(job.stopping)
        return True
