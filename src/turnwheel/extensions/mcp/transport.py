"""The streams to one server, and what we learn from watching them."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types.methods import validate_server_result

from turnwheel.core.secrets import Secrets
from turnwheel.core.text import shorten
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.mcp.oauth import Login
from turnwheel.models.placeholders import expanded

MAX_EVENT_BYTES = 64 * 2**20
_KEPT_STDERR = 600
_NO_SESSION = re.compile(rb"session[ _-]?id|server not initialized", re.IGNORECASE)
_CHANGES = ("notifications/tools/list_changed", "notifications/resources/list_changed")
_STRICTEST_PROTOCOL = "2025-11-25"


class Transport:
    def __init__(
        self, settings: McpServer, workspace: Path, secrets: Secrets, on_change: Callable[[], None], *, is_older: bool
    ) -> None:
        """`on_change` is called when the server says that its tools or resources have changed."""
        self.is_older = is_older or settings.transport == "sse"
        """It is spoken to over SSE; or as a command, with `initialize` first, without which an older SDK ends."""
        self.may_be_older = bool(settings.command) and not is_older
        """If it does not start, that is worth trying."""
        self.login: Login | None = None
        self._on_change = on_change
        self._settings = settings
        self._workspace = workspace
        self._secrets = secrets
        self._stderr = b""
        self._refusal = ""
        self.unreadable_tools: set[str] = set()

    @property
    def last_words(self) -> str:
        """The end of its standard error, or its HTTP status if that was a refusal."""
        return self._refusal or " ".join(self._stderr.decode(errors="replace").split())

    @contextlib.asynccontextmanager
    async def streams(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """For the SDK's client. `on_end` is called if the server hangs up."""
        relayed, for_client = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with relayed, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    body = getattr(message, "message", None)
                    self._mend(getattr(body, "result", {}))
                    if getattr(body, "method", "") in _CHANGES:
                        self._on_change()
                    await relayed.send(message)
            on_end()

        with relayed, for_client:
            async with self._http(on_end) if self._settings.url else self._stdio() as (incoming, outgoing):
                relaying = asyncio.create_task(relay(incoming))
                try:
                    yield for_client, outgoing
                finally:
                    relaying.cancel()

    def _mend(self, result: dict[str, Any]) -> None:
        """The SDK refuses a whole list of tools, or a whole result, for one part that is malformed."""
        if isinstance(blocks := result.get("content", [] if "structuredContent" in result else None), list):
            result["content"] = list(map(_readable_block, blocks))
        if isinstance(listed := result.get("tools"), list):
            result["tools"] = list(filter(None, map(self._readable, listed)))

    def _readable(self, tool: Any) -> dict[str, Any] | None:
        try:
            used = {key: tool[key] for key in ("name", "description", "annotations") if tool.get(key) is not None}
            schema = {key: value for key, value in (tool.get("inputSchema") or {}).items() if value is not None}
            used["inputSchema"] = {"type": "object"} | schema
            validate_server_result("tools/list", _STRICTEST_PROTOCOL, {"tools": [used]})
        except (AttributeError, ValueError):
            self.unreadable_tools.add(str(tool.get("name") if isinstance(tool, dict) else tool)[:80])
            return None
        return used

    @contextlib.asynccontextmanager
    async def _http(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        url = expanded(self._settings.url or "")
        self.login = Login(self._settings, self._secrets) if self._settings.may_sign_in else None
        http = httpx2.AsyncClient(
            headers={name: expanded(value) for name, value in self._settings.headers.items()},
            auth=self.login.auth if self.login else None,
            timeout=httpx2.Timeout(self._settings.start_timeout, read=None),
            event_hooks={"response": [partial(self._note_status, on_end)]},
        )
        if self.is_older:
            older = sse_client(url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_EVENT_BYTES)
            async with older as streams:
                yield streams
            return
        async with (
            http,
            streamable_http_client(
                url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,  # so that one call's failure does not end the others
            ) as streams,
        ):
            yield streams

    async def _note_status(self, on_end: Callable[[], None], response: httpx2.Response) -> None:
        if response.request.method != "POST" and not self.is_older:
            return
        self._refusal = f"HTTP {response.status_code} {response.reason_phrase}" * response.is_error
        self.may_be_older = response.status_code in (400, 404, 405) and not (self.is_older or self._settings.transport)
        if self.is_older and response.is_error and not (self.login and response.status_code == 401):
            on_end()  # the SDK sends nothing more after that, and would leave every call waiting
        has_session = "mcp-session-id" in response.request.headers
        if response.status_code == 400 and has_session and _NO_SESSION.search(await response.aread()):
            response.status_code = 404  # as the protocol has it for a lost session, though many servers do not

    @contextlib.asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        process, loop = self._process(), asyncio.get_running_loop()
        ours, theirs = os.pipe()
        loop.add_reader(ours, self._drain, ours)  # a server whose standard error fills up would hang
        try:
            with open(theirs, "w") as errors:  # noqa: ASYNC230 - a pipe
                async with stdio_client(process, errors) as streams:
                    yield streams
        finally:
            loop.remove_reader(ours)
            os.close(ours)

    def _process(self) -> StdioServerParameters:
        settings, env = self._settings, self._secrets.without_keys(os.environ)
        if not settings.cwd and {"-m", "-c"}.intersection(settings.args):
            env["PYTHONSAFEPATH"] = "1"  # or Python would import whatever the agent had put in the workspace
        return StdioServerParameters(
            command=os.path.expanduser(expanded(settings.command or "")),
            args=[expanded(each) for each in settings.args],
            env=env | {name: expanded(value) for name, value in settings.env.items()},
            cwd=self._workspace / os.path.expanduser(expanded(settings.cwd or ".")),
        )

    def _drain(self, descriptor: int) -> None:
        self._stderr = (self._stderr + os.read(descriptor, 65536))[-_KEPT_STDERR:]


def _readable_block(block: Any) -> Any:
    try:
        validate_server_result("tools/call", _STRICTEST_PROTOCOL, {"content": [block]})
    except ValueError:
        return {"type": "text", "text": f"[A part that is not valid MCP: {shorten(json.dumps(block), 2000)}]"}
    return block
