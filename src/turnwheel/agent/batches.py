"""`run_many`: one session for each prompt, a few at a time, under one ceiling."""

import asyncio
import contextlib
import copy
import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence, Sized
from decimal import Decimal
from typing import Any, Protocol, TypeVar

from turnwheel.core.definition import Definition
from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, UsageError
from turnwheel.core.events import Result
from turnwheel.core.log import POLL_SECONDS, Log
from turnwheel.core.meter import Purse
from turnwheel.core.model import DEFAULT_MODEL, require_price
from turnwheel.core.parts import Attachment, Text
from turnwheel.core.prompts import Prompt, checked_input, parts_of
from turnwheel.core.secrets import Secrets
from turnwheel.core.session import Session
from turnwheel.core.settings import exact
from turnwheel.core.store import Store, blob_id
from turnwheel.core.text import stable_id
from turnwheel.core.turn import Turn

Progress = bool | Callable[[Result], object]
Job = TypeVar("Job")
Done = TypeVar("Done")


class AnyAgent(Protocol):
    definition: Definition

    async def session(self, id: str | None, *, deps: Any, keep_deps: bool) -> Session[Any, Any]: ...


@dataclasses.dataclass
class Batch:
    """Its turns may be those of several agents, which share its store."""

    store: Store
    at_once: int
    usd: float | None
    key: str | None
    deps: Any
    _purse: Purse | None = None
    _repeats: Counter[str] = dataclasses.field(default_factory=Counter)

    def check(self, agent: Definition, prompts: Iterable[Prompt] = ()) -> None:
        """All that can be known before any money is spent."""
        if isinstance(prompts, str | Attachment):
            raise UsageError("`run_many` takes a list of prompts. For one, use `run`.")
        if type(self.at_once) is not int or self.at_once < 1:
            raise UsageError(f"`at_once` must be a whole number above 0, not {self.at_once!r}.")
        if self.usd is not None and not (math.isfinite(self.usd) and self.usd >= 0):
            raise UsageError(f"`usd` must be a number of 0 or more, not {self.usd!r}.")
        for each in (agent, *agent.relatives.values()):
            require_price(each.models.default, each.limits, anyway=self.usd is not None)
        for index, prompt in enumerate(prompts) if isinstance(prompts, Sequence) else ():
            _check_prompt(agent, index, prompt)

    async def run(self, agent: AnyAgent, prompts: Iterable[Prompt], progress: Progress) -> list[Result]:
        async def run_one(numbered: tuple[int, Prompt]) -> Result:
            _check_prompt(agent.definition, *numbered)
            return await self.turn(agent, numbered[1], self._id_of(numbered[1]))

        total = len(prompts) if isinstance(prompts, Sized) else None
        with _reporting(progress, total) as report:
            return await self.each(enumerate(prompts), total, run_one, report)

    async def each(
        self,
        jobs: Iterable[Job],
        total: int | None,
        do: Callable[[Job], Awaitable[Done]],
        report: Callable[[Done], object],
    ) -> list[Done]:
        """Do the jobs, a few at a time. Each gets its turns from `turn`."""
        if self.usd is not None:
            self._purse = Purse(exact(self.usd), await self._spent_before())
        results: dict[int, Done] = {}
        numbered, faults = enumerate(jobs), list[Exception]()

        async def work() -> None:
            """After a fault no job is started, but those that have begun get to finish."""
            try:
                for index, job in numbered:
                    results[index] = await do(job)
                    if inspect.isawaitable(reporting := report(results[index])):
                        await reporting
                    if faults:
                        return
            except Exception as error:  # noqa: BLE001 - raised below
                faults.append(error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(self.at_once, total or self.at_once)):
                workers.create_task(work())
        if faults:
            raise faults[0]
        return [results[index] for index in range(len(results))]

    async def turn(self, agent: AnyAgent, prompt: Prompt, session_id: str | None) -> Result:
        """Under the ceiling. A session that has had its prompt is resumed, which costs nothing if it has finished."""
        lasts = session_id is not None and self.key is not None
        if session_id and lasts:
            await self.store.put_value(self._scope, session_id, True)
        if self._purse:
            agent = copy.copy(agent)
            agent.definition = agent.definition.replace(purse=self._purse)
        session = await agent.session(session_id, deps=self.deps, keep_deps=False)
        try:
            turn = await (_taken_up(session, prompt) if lasts else session.send(prompt))
            turn.reads_blobs = False
            return await turn
        except asyncio.CancelledError:
            with contextlib.suppress(SessionNotFoundError):
                await (session.suspend("caller") if lasts else session.cancel("caller"))  # for the next call
            raise

    @property
    def _scope(self) -> str:
        return f"batch:{self.key}"

    def _id_of(self, prompt: Prompt) -> str | None:
        """By what it says and not by its place, so that prompts can be added or removed between two calls."""
        if self.key is None or self.store.forgets:
            return None
        said = (each.text if isinstance(each, Text) else each.url or blob_id(each.data) for each in parts_of(prompt))
        self._repeats[digest := stable_id(*said, length=24)] += 1
        return stable_id(self.key, digest, str(self._repeats[digest]), length=20)

    async def _spent_before(self) -> Decimal:
        spent = exact(0)
        for session_id in await self.store.values(self._scope) if self.key is not None else ():
            with contextlib.suppress(SessionNotFoundError):
                await (log := Log(self.store, session_id, Secrets())).refresh()
                spent += log.state.meter.committed_usd
        return spent


def _check_prompt(agent: Definition, index: int, prompt: Prompt) -> None:
    try:
        checked_input(agent, DEFAULT_MODEL, prompt, (), None, None)
    except UsageError as error:
        raise UsageError(f"prompts[{index}]: {error}") from None


async def _taken_up(session: Session, prompt: Prompt) -> Turn:
    """Another call with the same key may have it; on PostgreSQL even a killed one, until its lease runs out."""
    while True:
        try:
            return await (session.resume() if (await session.info()).turns else session.send(prompt, key="batch"))
        except SessionBusyError:
            await asyncio.sleep(POLL_SECONDS)


@contextlib.contextmanager
def _reporting(progress: Progress, total: int | None) -> Iterator[Callable[[Result], object]]:
    if progress is not True:
        yield progress or (lambda result: None)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    unfinished, spent = 0, exact(0)
    with Bar(*Bar.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("Running", total=total)

        def advance(result: Result) -> None:
            nonlocal unfinished, spent
            unfinished, spent = unfinished + (result.outcome != "completed"), spent + (result.cost_usd or 0)
            facts = [f"${spent:,.2f}"] * bool(spent) + [f"{unfinished:,} not completed"] * bool(unfinished)
            bar.update(task, advance=1, description=", ".join(facts) or "Running")

        yield advance
