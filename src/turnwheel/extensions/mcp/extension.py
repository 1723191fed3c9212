"""Offering servers' tools, in a list that holds steady for the prompt cache."""

import asyncio
import importlib.util
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError, UsageError, missing_extra
from turnwheel.core.extension import Extension
from turnwheel.core.tool import Access, Effect, Tool
from turnwheel.extensions.mcp.settings import McpServer, expanded
from turnwheel.models.keys import is_secret_name
from turnwheel.tools.function import tool

if TYPE_CHECKING:
    from turnwheel.extensions.mcp.connection import Connection

FOUND_TOOLS = 8


class Mcp(Extension):
    def __init__(self, servers: Mapping[str, McpServer], cwd: Path, *, each_step: bool, search_over: int) -> None:
        if not importlib.util.find_spec("mcp"):
            raise UsageError(missing_extra("MCP", "mcp"))
        self._servers = servers
        self._cwd = cwd
        self._each_step = each_step
        self._search_over = search_over
        self._connections: dict[str, Connection] = {}
        self._known: dict[str, list[Tool]] = {}
        """Each server's tools as it last listed them. They stay while it is down, and calls to them get errors."""
        use_tool = self.use_tool
        use_tool.describe_access = lambda turn, arguments: Access(frozenset())  # the call inside it is what is judged
        self._finders: list[Tool] = [self.search_tools, use_tool]

    async def __aexit__(self, *exception: object) -> None:
        connections, self._connections, self._known = self._connections, {}, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))

    async def prepare(self, turn: TurnContext) -> None:
        await asyncio.gather(*(self._refresh(turn, name) for name in self._servers))
        tools = turn.scratch[self] = [each for name in self._servers for each in self._known.get(name, ())]
        for each in tools:
            each.listed = len(tools) <= self._search_over

    async def before_model(self, turn: TurnContext) -> None:
        if self._each_step and turn.progress.step:
            await turn.configure("an MCP server's tools changed")

    async def _refresh(self, turn: TurnContext, name: str) -> None:
        from turnwheel.extensions.mcp.adapter import McpTool
        from turnwheel.extensions.mcp.connection import Connection

        settings = self._servers[name]
        connection = self._connections.get(name) or self._connections.setdefault(
            name, Connection(name, settings, self._cwd)
        )
        try:
            for key, value in (settings.env | settings.headers).items():
                turn.log.secrets.add(expanded(value).rpartition(" ")[2] if is_secret_name(key) else None)
            listed = await connection.tools()
        except (ToolError, UsageError) as error:
            lead = "" if isinstance(error, ToolError) else f"The MCP server {name} was not started: "
            await turn.notice_once(turn.log.secrets.scrub(f"{lead}{error}"), "mcp_down")
            return
        tools: list[Tool] = []
        for each in listed:
            try:
                tools.append(McpTool(connection, each))
            except (UsageError, TypeError, AttributeError, RecursionError) as error:
                await turn.notice_once(f"The tool {each.name} of {name} was left out. {error}", "bad_tool")
        self._known[name] = tools

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        tools: list[Tool] = turn.scratch.get(self, [])
        return [*tools, *(self._finders if len(tools) > self._search_over else ())]

    def instructions(self, turn: TurnContext) -> str:
        if len(turn.scratch.get(self, ())) <= self._search_over:
            return ""
        return f"The tools of {', '.join(self._servers)} are not listed. Find them with search_tools."

    @tool(effects=[Effect.READ_LOCAL], replay_safe=True)
    async def search_tools(self, context: ToolContext, query: str) -> str:
        """Find more tools by keywords. Returns their names and schemas, for use_tool."""
        words = set(re.findall(r"[^\W_]+", query.lower()))

        def score(each: Tool) -> int:
            return sum(3 * (word in each.name.lower()) + (word in each.spec.description.lower()) for word in words)

        best = sorted(filter(score, context.turn.scratch[self]), key=score, reverse=True)[:FOUND_TOOLS]
        return "\n".join(json.dumps(msgspec.to_builtins(each.spec)) for each in best) or "No tool matches."

    @tool(
        effects=[Effect.WRITE_EXTERNAL], replay_safe=True
    )  # so that its calls run in order, and can wait for approval
    async def use_tool(self, context: ToolContext, name: str, arguments: dict[str, Any]) -> str:
        """Call a tool that search_tools found."""
        return await context.call(name, **arguments)
