"""One server's connection, made again whenever it is found dead."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import httpx2
import mcp_types
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from turnwheel.core.errors import ToolError, UsageError, describe
from turnwheel.core.text import one_line, shorten
from turnwheel.extensions.mcp import McpServer
from turnwheel.extensions.mcp.exchange import Exchange, Replies
from turnwheel.extensions.mcp.link import Link
from turnwheel.extensions.mcp.transport import Transport

MAX_LISTED = 5000
"""Of a server's tools, and of its prompts and resources."""
MAX_INSTRUCTION_CHARS = 4000
_MAY_HAVE_RUN = "The call may have run, and was not repeated."

Request = Callable[..., Awaitable[Any]]
"""Takes the SDK's session, and keywords for the method of it that it calls."""

# Otherwise a stray line from a server is printed as a traceback.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class RejectedError(ToolError):
    """The server turned a request away for its parameters."""


class Connection:
    def __init__(self, name: str, settings: McpServer, new_transport: Callable[..., Transport]) -> None:
        self.name = name
        self.hung = False
        """Its last attempt to start or list ran out of time."""
        self.running_calls = 0
        self._settings = settings
        self._new_transport = new_transport
        self._link: Link | None = None
        self._links: set[Link] = set()
        self._may_be_stuck = False
        self._is_older = False
        self._declares_resources = self.has_resources = False
        self._looked_at: object = None
        self.announcements = 0
        """How often it has said that what it offers has changed."""
        self.held: dict[str, Exchange] = {}
        """Requests that wait for a form while their turns are parked."""
        self.instructions = ""

    async def tools(self) -> tuple[list[mcp_types.Tool], set[str]]:
        """Its tools, and the names of those that cannot be read. Raises ToolError."""
        if self._link and self._link.ready.done() and not self._link.ended.is_set():
            with contextlib.suppress(ToolError):  # the old connection is dead, but a new one may work
                return await self._list()
        return await self._list()

    async def _list(self) -> tuple[list[mcp_types.Tool], set[str]]:
        link, client = await self._connected()
        link.listen(client)
        link.transport.unreadable_tools.clear()
        try:
            async with asyncio.timeout(self._settings.start_timeout):
                tools = await _pages(client.list_tools, "tools", MAX_LISTED) if client.server_capabilities.tools else []
        except Exception as error:
            if not self.running_calls:
                link.end()
            raise await self._down(link, error) from error
        self.hung = self._may_be_stuck = False
        return tools, set(link.transport.unreadable_tools)

    async def prompts(self) -> list[mcp_types.Prompt]:
        """Empty if it is down, which has been reported with its tools."""
        with contextlib.suppress(Exception):
            if self._link and not self._link.ended.is_set():
                async with asyncio.timeout(self._settings.start_timeout):
                    _, client = await self._connected()
                    return (
                        await _pages(client.list_prompts, "prompts", MAX_LISTED)
                        if client.server_capabilities.prompts
                        else []
                    )
        return []

    async def look_for_resources(self) -> None:
        """Most servers that declare resources have none, and two idle tools would weigh on every request."""
        if not self.has_resources and self._looked_at != (now := (self._link, self.announcements)):
            self._looked_at = now
            with contextlib.suppress(ToolError):
                self.has_resources = bool(await self.resources(most=1))

    def note_resource_link(self) -> None:
        """A result may link to a resource that is in no list."""
        if self._declares_resources and not self.has_resources:
            self.has_resources = True
            self._note_change()

    async def resources(self, most: int = MAX_LISTED) -> list[mcp_types.Resource | mcp_types.ResourceTemplate]:
        (link, client), found = await self._connected(), list[Any]()
        lists = {"resource_templates": client.list_resource_templates, "resources": client.list_resources}
        for key, fetch in lists.items() if self._declares_resources else ():
            try:
                async with asyncio.timeout(self._settings.start_timeout):
                    found += await _pages(fetch, key, most)
            except Exception as error:
                if not (isinstance(error, MCPError) and error.code == mcp_types.METHOD_NOT_FOUND):
                    problem = await self._refusal(link, error) or f"did not list its resources ({_cause(error)})."
                    raise ToolError(f"The MCP server {self.name} {problem}") from error
        return found

    async def prompt(self, name: str, arguments: dict[str, str]) -> mcp_types.GetPromptResult:
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await (await self._connected())[1].get_prompt(name, arguments)
        except Exception as error:
            raise UsageError(f"The MCP server {self.name} did not give its prompt {name}: {_cause(error)}.") from error

    def exchange(self, session_id: str, request: Request) -> Exchange:
        return Exchange(session_id, partial(self._call, request), self._settings.timeout)

    def hold(self, key: str, exchange: Exchange) -> None:
        """Until its turn resumes, which may never be."""
        self.held = {other: each for other, each in self.held.items() if not each.has_expired} | {key: exchange}

    async def _call(self, request: Request, exchange: Exchange, replies: Replies | None, state: str | None) -> Any:
        send = partial(request, input_responses=replies, request_state=state, allow_input_required=True)
        if self._may_be_stuck and not self.running_calls:  # on a call that we gave up
            await self.tools()
        try:
            return await self._send(send, exchange, is_last=False)
        except _UnreadError:
            await self.tools()  # from which the SDK learns the headers that a call needs
            return await self._send(send, exchange, is_last=True)

    async def _send(self, request: Request, exchange: Exchange, *, is_last: bool) -> Any:
        (link, client), failure = await self._connected(), ToolError
        self.running_calls += 1
        link.exchanges.append(exchange)
        try:
            async with asyncio.timeout(self._settings.timeout) as exchange.clock:
                return await request(client.session)
        except asyncio.CancelledError:
            self._may_be_stuck = True
            raise
        except TimeoutError:
            self._may_be_stuck = True
            problem = f"gave no answer within {self._settings.timeout:g} s. {_MAY_HAVE_RUN}"
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise ToolError(f"{await self._down(link, error.__cause__)} Nothing ran.") from error
            problem = f"was lost ({_cause(error)}). {_MAY_HAVE_RUN}{_last_words(link)}"
        except MCPError as error:
            if isinstance(error, SessionNotFoundError):
                link.end()
            if not is_last and (isinstance(error, SessionNotFoundError) or error.code == mcp_types.HEADER_MISMATCH):
                raise _UnreadError from error
            failure = RejectedError if error.code == mcp_types.INVALID_PARAMS else ToolError
            problem = f"answered with an error: {_cause(error)}.{_last_words(link) if self._settings.url else ''}"
        except OAuthError as error:
            problem = f"{await self._refusal(link, error)} Nothing ran."
        except Exception as error:  # noqa: BLE001 - a server costs only itself
            problem = f"gave an answer that cannot be read ({_cause(error)}). {_MAY_HAVE_RUN}"
        finally:
            self.running_calls -= 1
            link.exchanges.remove(exchange)
            exchange.clock = None
        raise failure(f"The MCP server {self.name} {problem}")

    async def close(self) -> None:
        await asyncio.gather(*(each.end() for each in self.held.values()))
        for link in self._links:
            link.end()
        await asyncio.gather(*(link.task for link in self._links))

    def _note_change(self) -> None:
        self.announcements += 1

    async def _connected(self) -> tuple[Link, Client]:
        if (link := self._link) is None or link.ended.is_set():
            transport = self._new_transport(self._note_change, is_older=self._is_older)
            link = self._link = Link(transport, self._settings.start_timeout)
            self._links = {link, *(each for each in self._links if not each.task.done())}
        if isinstance(client := await asyncio.shield(link.ready), Exception):
            if isinstance(client, TimeoutError) or not link.transport.may_be_older:
                self._is_older = False
                raise await self._down(link, client) from client
            self._is_older = True
            return await self._connected()
        self.instructions = shorten(client.instructions or "", MAX_INSTRUCTION_CHARS)
        self._declares_resources = client.server_capabilities.resources is not None
        return link, client

    async def _down(self, link: Link, error: BaseException) -> ToolError:
        self.hung = isinstance(error, TimeoutError)
        problem = await self._refusal(link, error) or f"does not answer ({_cause(error)}).{_last_words(link)}"
        return ToolError(f"The MCP server {self.name} {problem}")

    async def _refusal(self, link: Link, error: BaseException) -> str | None:
        """If it is about signing in."""
        if not (isinstance(error := _innermost(error), OAuthError) and link.transport.login):
            return None
        if not isinstance(error, AuthorizationRequiredError):
            return f"cannot be signed in to ({_cause(error)})."
        if error.challenge:
            await link.transport.login.remember(error.challenge)
        need = "more rights than the user has granted" if error.reason == "insufficient_scope" else "a login"
        return f"needs {need}. Run `turnwheel mcp login {self.name}`.{_last_words(link)}"


class _UnreadError(Exception):
    """The server has restarted, or wants other headers, and turned the request away unread."""


async def _pages(fetch: Callable[..., Awaitable[Any]], key: str, most: int) -> list[Any]:
    found, cursor = list[Any](), None
    while len(found) < most:
        page = await fetch(cursor=cursor, cache_mode="bypass")
        found += getattr(page, key)
        if page.next_cursor in (None, "", cursor):
            break
        cursor = page.next_cursor
    return found[:most]


def _last_words(link: Link) -> str:
    return f" It said: {said}" if (said := link.transport.last_words) else ""


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _cause(error: BaseException) -> str:
    error = _innermost(error)
    text = str(error) if isinstance(error, MCPError | OAuthError | TimeoutError) and str(error) else describe(error)
    return one_line(text, 300).rstrip(".")
