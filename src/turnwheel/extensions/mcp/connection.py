"""One server's connection. The SDK's contexts must be entered and left in one task, so each has its own."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx2
import mcp_types
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from turnwheel.core.errors import ToolError, describe
from turnwheel.core.text import shorten
from turnwheel.extensions.mcp.settings import McpServer, expanded

MAX_TOOLS = 5000
_KEPT_STDERR = 600

# Otherwise a stray line from a server is printed as a traceback.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    def __init__(self, name: str, settings: McpServer, cwd: Path) -> None:
        self.name = name
        self._settings = settings
        self._cwd = cwd
        self._ready: asyncio.Future[Client] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._stderr = b""

    async def tools(self) -> list[mcp_types.Tool]:
        """Connects if need be, and once more if the old connection turns out to be dead. Raises ToolError."""
        if self._keeper and not self._keeper.done():
            with contextlib.suppress(ToolError):
                return await self._list()
        return await self._list()

    async def _list(self) -> list[mcp_types.Tool]:
        client, tools, cursor = await self._client(), list[mcp_types.Tool](), None
        try:
            async with asyncio.timeout(self._settings.start_timeout):
                while len(tools) < MAX_TOOLS:
                    page = await client.list_tools(cursor=cursor, cache_mode="bypass")
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            await self.close()
            raise self._down(error) from error
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> mcp_types.CallToolResult:
        client = await self._client()
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await client.call_tool(name, arguments)
        except TimeoutError:
            problem = f"gave no answer within {self._settings.timeout:g} s"
        except Exception as error:
            if getattr(
                error, "code", mcp_types.CONNECTION_CLOSED
            ) != mcp_types.CONNECTION_CLOSED and "ession" not in str(error):
                raise ToolError(f"The server {self.name} refused the call: {error}") from error
            problem = f"was lost ({_cause(error)})"
            await self.close()
        raise ToolError(f"The server {self.name} {problem}. The call may have run, and was not repeated.")

    async def close(self) -> None:
        if keeper := self._keeper:
            self._closing.set()
            if self._ready and not self._ready.done():
                keeper.cancel()
            await asyncio.wait([keeper])

    async def _client(self) -> Client:
        if self._keeper is None or self._ready is None or self._keeper.done():
            self._closing, self._ready = asyncio.Event(), asyncio.get_running_loop().create_future()
            self._ready.add_done_callback(asyncio.Future.exception)  # a cancelled turn may never look at it
            self._keeper = asyncio.create_task(self._keep(self._ready))
        return await asyncio.shield(self._ready)

    async def _keep(self, ready: "asyncio.Future[Client]") -> None:
        failure: BaseException = ConnectionError("it was closed")
        try:
            async with (
                asyncio.timeout(self._settings.start_timeout) as starting,
                self._transport() as transport,
                Client(transport, validate_tool_results=False) as client,
            ):
                starting.reschedule(None)
                ready.set_result(client)
                await self._closing.wait()
        except Exception as error:  # noqa: BLE001 - a server costs only itself
            failure = error
        finally:
            if not ready.done():
                ready.set_exception(self._down(failure))

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        settings = self._settings
        if settings.url:
            headers = {name: expanded(value) for name, value in settings.headers.items()}
            async with httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=None)) as http:
                yield streamable_http_client(expanded(settings.url), http_client=http)
            return
        # The SDK passes on only a few harmless variables beside these.
        env = {name: expanded(value) for name, value in settings.env.items()} | {"PYTHONSAFEPATH": "1"}
        command, args = expanded(settings.command or ""), [expanded(each) for each in settings.args]
        ours, theirs = os.pipe()
        loop = asyncio.get_running_loop()
        loop.add_reader(ours, self._drain, ours)  # a server whose standard error fills up would hang
        try:
            with open(theirs, "w") as errors:  # noqa: ASYNC230 - a pipe
                yield stdio_client(StdioServerParameters(command=command, args=args, env=env, cwd=self._cwd), errors)
        finally:
            loop.remove_reader(ours)
            os.close(ours)

    def _drain(self, descriptor: int) -> None:
        self._stderr = (self._stderr + os.read(descriptor, 65536))[-_KEPT_STDERR:]

    def _down(self, error: BaseException) -> ToolError:
        said = " ".join(self._stderr.decode(errors="replace").split())
        return ToolError(
            f"The MCP server {self.name} does not answer ({_cause(error)})." + f" It said: {said}" * bool(said)
        )


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return shorten(describe(error), 300)
