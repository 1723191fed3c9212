"""A copy of an agent, which runs inside its original: in the same sessions, on the same connections."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace

from turnwheel.agent.build import assemble, credentials
from turnwheel.agent.config import AgentTool, Config
from turnwheel.agent.features import Built
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending
from turnwheel.core.model import Models


class Extras:
    """What a copy needs and its original lacks, held while the copy has a turn or is open itself."""

    def __init__(self, copy: Definition, original: Definition) -> None:
        self._copy, self._original = copy, original
        self._users = 0
        self._resources: AsyncExitStack | None = None
        self._lock: asyncio.Lock | None = None
        self._arrivals = 0

    async def take(self) -> None:
        self._arrivals += 1
        self._lock = self._lock or asyncio.Lock()
        try:
            async with self._lock:
                if self._resources is None:
                    async with AsyncExitStack() as resources:
                        await self._copy.open(resources, beside=self._original)
                        self._resources = resources.pop_all()
                self._users += 1
        except BaseException:
            self._leave()
            raise

    async def give_back(self) -> None:
        assert self._lock
        try:
            self._users -= 1
            async with self._lock:
                if not self._users and (resources := self._resources):
                    self._resources = None
                    await resources.aclose()
        finally:
            self._leave()

    def _leave(self) -> None:
        self._arrivals -= 1
        if not self._arrivals:  # the next user may be on another event loop
            self._lock = None

    async def around(self, work: Callable[[], Awaitable[Ending]]) -> Ending:
        await self.take()
        try:
            return await work()
        finally:
            await self.give_back()


def copy_of(original: Built, config: Config) -> tuple[Definition, Extras]:
    family: list[Models] = []
    definition, secrets = assemble(config, family, original).definition, original.definition.secrets
    for key in credentials(config.store, family):
        secrets.add(key)
    extras = Extras(definition, original.definition)
    return definition.replace(secrets=secrets, around_work=extras.around), extras


def moved(config: Config, old: Path, new: Path | None) -> Config:
    """Every agent under this one that works in `old` works in `new`."""

    def along(other: Config) -> Config:
        return moved(replace(other, workspace=new) if other.workspace == old else other, old, new)

    return replace(
        config,
        members={name: replace(each, agent=each.agent and along(each.agent)) for name, each in config.members.items()},
        tools=[
            AgentTool(each.name, each.description, along(each.config)) if isinstance(each, AgentTool) else each
            for each in config.tools
        ],
        handoffs=tuple(map(along, config.handoffs)),
    )
