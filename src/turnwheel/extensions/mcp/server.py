"""What one server offers, as of the last time that it was asked."""

import asyncio
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import mcp_types

from turnwheel.core.calls import ToolContext
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.parts import ToolSpec
from turnwheel.core.secrets import Secrets
from turnwheel.core.tool import Output, Tool
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.mcp.adapter import McpTool
from turnwheel.extensions.mcp.connection import Connection
from turnwheel.extensions.mcp.resources import ListResources, ReadResource
from turnwheel.extensions.mcp.transport import Transport

BRIEF_WAIT_SECONDS = 1.0


class Server:
    def __init__(self, name: str, settings: McpServer, others: Collection[str], cwd: Path, secrets: Secrets) -> None:
        self.name = name
        self.problem: str | None = None
        """Why it is down, if it is."""
        self.faults: list[str] = []
        """Why some of its tools are left out."""
        self.told: set[str] = set()
        """The sessions that have heard of the problem."""
        self._prefix = f"mcp__{name}__"
        self._others_prefixes = tuple(f"mcp__{other}__" for other in others if len(other) > len(name))
        self.connection = Connection(name, settings, partial(Transport, settings, cwd, secrets))
        self._asking: asyncio.Task[None] | None = None
        self._listing: object = None
        self._tools: list[Tool] = []

    async def refresh(self) -> None:
        """A server that hung last time, or is busy with another session's call, does not hold this one up."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        slow = self.connection.hung or self.connection.running_calls
        await asyncio.wait([self._asking], timeout=BRIEF_WAIT_SECONDS if slow else None)

    def tools(self, offered_before: Iterable[ToolSpec]) -> list[Tool]:
        """While it is down they stay, for the cache's sake: as it last listed them, or else as the session has them."""
        if self._listing is None:
            return [_Unreachable(spec, self.problem) for spec in offered_before if self._owns(spec.name)]
        return self._tools

    async def aclose(self) -> None:
        if self._asking:
            self._asking.cancel()
        await self.connection.close()

    async def _ask(self) -> None:
        try:
            listed, unreadable = await self.connection.tools()
        except ToolError as error:
            self.problem = self.problem if self.connection.running_calls else str(error)
            return
        await self.connection.look_for_resources()
        self.problem, self.told = None, set()
        if (listing := (listed, unreadable, self.connection.has_resources)) != self._listing:
            self._listing = listing
            self._adopt(listed, unreadable)

    def _adopt(self, listed: list[mcp_types.Tool], unreadable: set[str]) -> None:
        tools: dict[str, Tool] = {}
        faults = dict.fromkeys(sorted(unreadable), "Its definition is not valid MCP.")
        for each in listed:
            name = self._prefix + each.name
            try:  # `a` with `b__c` must not take the name of `a__b` with `c`, and an illegal name gets a hash
                tool = McpTool(name if self._owns(name) else f"{name}!", self.connection, each)
            except UsageError as error:
                faults[each.name] = str(error)
            else:
                tools.setdefault(tool.name, tool)
        for kind in (ListResources, ReadResource) if self.connection.has_resources else ():
            tools.setdefault((added := kind(self._prefix, self.connection)).name, added)
        self._tools = list(tools.values())
        self.faults = [f"The tool {name} of {self.name} was left out. {why}" for name, why in faults.items()]

    def _owns(self, name: str) -> bool:
        return name.startswith(self._prefix) and not name.startswith(self._others_prefixes)


class _Unreachable(Tool):
    effects = frozenset()

    def __init__(self, spec: ToolSpec, problem: str | None) -> None:
        self._spec = spec
        self._problem = problem

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    def validate(self, arguments: dict[str, Any]) -> None:
        pass

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> Output:
        raise ToolError(f"{self._problem} Nothing ran.")
