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
from turnwheel.core.parts import by_kind
from turnwheel.core.text import shorten
from turnwheel.core.tool import Access, Effect, Output, Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.mcp import McpServer
from turnwheel.tools.function import tool

if TYPE_CHECKING:
    from turnwheel.extensions.mcp.prompts import ServerPrompt
    from turnwheel.extensions.mcp.server import Server

FOUND_TOOLS = 8
_TOPIC = Topic("mcp", owner=TURNWHEEL)
_ANNOUNCED = (_TOPIC, "announced")


class Mcp(Extension):
    def __init__(self, servers: Mapping[str, McpServer], cwd: Path, *, each_step: bool, search_over: int) -> None:
        if not importlib.util.find_spec("mcp"):
            raise UsageError(missing_extra("MCP", "mcp"))
        self._settings = servers
        self._cwd = cwd
        self._each_step = each_step
        self._search_over = search_over
        self.servers: list[Server] = []
        self._finders: list[Tool] = [self.search_tools, self.use_tool]

    async def __aexit__(self, *exception: object) -> None:
        servers, self.servers = self.servers, []
        await asyncio.gather(*(server.aclose() for server in servers))

    async def prepare(self, turn: TurnContext) -> None:
        if self not in turn.scratch and turn.progress.started.resumed:
            for server in self.servers:
                server.told.discard(turn.session_id)
        tools = turn.scratch[self] = await self._refreshed(turn)
        for each in tools:
            each.listed = len(tools) <= self._search_over
        await self._log_unlisted(turn, sorted(each.name for each in tools if not each.listed))

    async def before_model(self, turn: TurnContext) -> None:
        if turn.progress.step and (self._each_step or turn.scratch.get(_ANNOUNCED) != self._announcements):
            now = await self._refreshed(turn)
            if [each.spec for each in now] != [each.spec for each in turn.scratch[self]]:
                await turn.configure("an MCP server's tools changed")

    @property
    def _announcements(self) -> int:
        return sum(server.connection.announcements for server in self.servers)

    async def prompts(self) -> list["ServerPrompt"]:
        """Of the servers that a turn has started."""
        from turnwheel.extensions.mcp.prompts import ServerPrompt

        connections = [server.connection for server in self.servers]
        listed = await asyncio.gather(*(each.prompts() for each in connections))
        return [ServerPrompt(by, each) for by, own in zip(connections, listed, strict=True) for each in own]

    async def _refreshed(self, turn: TurnContext) -> list[Tool]:
        from turnwheel.extensions.mcp.server import Server  # the SDK is slow to import

        secrets, stored = turn.secrets, turn.state.definition
        for settings in self._settings.values():
            for secret in settings.secrets():
                secrets.add(secret)
        self.servers = self.servers or [
            Server(name, settings, self._settings, self._cwd, secrets) for name, settings in self._settings.items()
        ]
        turn.scratch[_ANNOUNCED] = self._announcements
        await asyncio.gather(*(server.refresh() for server in self.servers))
        for server in self.servers:
            if server.problem and turn.session_id not in server.told:
                server.told.add(turn.session_id)
                await turn.notice(server.problem, "mcp_down")
            for fault in server.faults:
                await turn.notice_once(secrets.scrub(fault), "bad_tool")
        return [each for server in self.servers for each in server.tools(stored.tools if stored else ())]

    async def _log_unlisted(self, turn: TurnContext, names: list[str]) -> None:
        """A change in tools that are only searched for does not show in the stored definition."""
        if names == (before := turn.records(_TOPIC).get("unlisted", [])):
            return
        await turn.record(_TOPIC, "unlisted", names or None)
        if names and before:
            message = f"MCP tools changed. Added: {_only_in(names, before)}. Removed: {_only_in(before, names)}."
            await turn.notice(message, "tools_changed")

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        tools: list[Tool] = turn.scratch.get(self, [])
        return [*tools, *(self._finders if len(tools) > self._search_over else ())]

    def instructions(self, turn: TurnContext) -> str:
        said = {each.name: text for each in self.servers if (text := each.connection.instructions.strip())}
        notes = [f"The MCP server {name} says of its tools:\n{text}" for name, text in said.items()]
        if len(turn.scratch.get(self, ())) > self._search_over:
            notes.append(f"The tools of {', '.join(self._settings)} are not listed. Find them with search_tools.")
        return "\n\n".join(notes)

    @tool(effects=[Effect.READ_LOCAL], replay_safe=True)
    async def search_tools(self, context: ToolContext, query: str) -> str:
        """Find more tools by keywords. Returns their names and schemas, for use_tool."""
        words = {word.removesuffix("s") or word for word in re.findall(r"[^\W_]+", query[:1000].lower())}
        tools: list[Tool] = context.turn.scratch[self]
        scores = dict.fromkeys(tools, 0.0)
        for word in words:
            hits = {each: 3 * (word in each.name.lower()) + (word in each.spec.description.lower()) for each in tools}
            spread = sum(map(bool, hits.values())) or 1  # a word that few tools have says more
            scores = {each: score + hits[each] / spread for each, score in scores.items()}
        best = sorted(filter(scores.__getitem__, tools), key=scores.__getitem__, reverse=True)[:FOUND_TOOLS]
        found = (json.dumps(msgspec.to_builtins(each.spec), ensure_ascii=False) for each in best)
        return "\n".join(found) or "No tool matches."

    # Its effect makes its calls run in order. Only the call inside it is judged, which can wait for an approval since
    # this one is replay-safe.
    @tool(effects=[Effect.WRITE_EXTERNAL], replay_safe=True, access=lambda *_: Access(frozenset()), subject="name")
    async def use_tool(self, context: ToolContext, name: str, arguments: dict[str, Any]) -> Output:
        """Call a tool that search_tools found."""
        if all(each.name != name for each in context.turn.scratch[self]):
            raise ToolError(f"There is no tool {shorten(name, 80)!r} to use. Find its name with search_tools.")
        text, step = await context.call(name, **arguments), context.turn.progress.step
        inner = [each.result for each in step.calls.values() if each.parent_id == context.call_id] if step else []
        return Output(text, **by_kind(each for result in inner if result for each in result.attachments))


def _only_in(names: list[str], others: list[str]) -> str:
    return shorten(", ".join(sorted(set(names) - set(others))) or "none", 2000)
