"""What a request must pass before any route sees it: Host, Origin, token, and the limits on its body."""

import asyncio
import inspect
import ipaddress
import re
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnwheel.core.errors import TurnwheelError, UsageError
from turnwheel.core.text import shorten
from turnwheel.serve.callers import Authenticate, Caller
from turnwheel.serve.errors import ForbiddenError, TooLargeError, TooSlowError, UnauthorizedError
from turnwheel.serve.limits import ServerLimits
from turnwheel.serve.responses import refusal

_CALLER = "turnwheel.caller"
_HOST = re.compile(r"(?:([\w.-]+)|\[([\da-f:.]+)\])(?::\d{1,5})?", re.ASCII)
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_TO_BRACKETS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b"[]{}"))


def caller_of(request: HTTPConnection) -> Caller:
    """Every route but a public one has a caller."""
    caller: Caller = request.scope[_CALLER]
    return caller


class Sites:
    """The names that the server answers to, and the web pages that may call it."""

    def __init__(self, hosts: Collection[str], origins: Collection[str]) -> None:
        if isinstance(hosts, str) or isinstance(origins, str):
            raise UsageError("`hosts` and `origins` are lists of names, not single ones.")
        self._hosts = {"localhost", *map(_checked_host, hosts)}
        self.origins = [_checked_origin(origin) for origin in origins]

    def check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _name_in(host)
        # A hostile page can point a name of its own at this server, but it cannot do that with an address.
        if name not in self._hosts and not _is_address(name):
            raise ForbiddenError(f"This server does not answer to {shorten(host, 80)!r}. Add it with --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self.origins):
            raise ForbiddenError(f"Pages from {shorten(origin, 80)!r} may not call. Add it with --allow-origin.")


def _name_in(host: str) -> str:
    match = _HOST.fullmatch(host)
    return (match[1] or match[2]) if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _checked_host(host: str) -> str:
    if name := host if _is_address(host) else _name_in(host.lower()):
        return name
    raise UsageError(f"{host!r} is not a host's name. Write it like agents.example.com, with no scheme or wildcard.")


def _checked_origin(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    scheme, _, host = origin.partition("://")
    if not (scheme and _name_in(host)):
        raise UsageError(
            f"{origin!r} is not an origin. Write it like https://app.example.com, with no path or wildcard."
        )
    usual_port = {"http": 80, "https": 443}.get(scheme)  # which a browser leaves out
    return origin.removesuffix(f":{usual_port}")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        *,
        sites: Sites,
        authenticate: Authenticate,
        limits: ServerLimits,
        is_public: Callable[[Scope], bool],
    ) -> None:
        self._app = app
        self._sites = sites
        self._authenticate = authenticate
        self._limits = limits
        self._is_public = is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._sites.check(request.headers)
            if not self._is_public(scope):
                scope[_CALLER] = await self._caller(request.headers)
                receive = _replaying(await self._body(request), receive)
        except TurnwheelError as error:
            await refusal(error)(scope, receive, send)
        except ClientDisconnect:
            return
        else:
            await self._app(scope, receive, send)

    async def _caller(self, headers: Headers) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise UnauthorizedError("This needs a token. Send the header `Authorization: Bearer TOKEN`.")
        found = self._authenticate(token.strip())
        caller = await found if inspect.isawaitable(found) else found
        if caller is None:
            raise UnauthorizedError("This server does not know that token.")
        if not isinstance(caller, Caller) or not isinstance(caller.name, str) or not caller.name:
            raise TypeError("The `tokens` function must return a Caller that has a name, or None.")
        return caller

    async def _body(self, request: Request) -> bytes:
        limits, body = self._limits, bytearray()
        too_large = TooLargeError(f"The body is over {limits.body_bytes:,} bytes, which is the limit. Send less.")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limits.body_bytes):
            raise too_large
        try:
            async with asyncio.timeout(limits.body_seconds):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limits.body_bytes:
                        raise too_large
        except TimeoutError:
            raise TooSlowError(f"The body did not arrive within {limits.body_seconds} s. Send it again.") from None
        if _nested_deeper(data := bytes(body), limits.nesting):
            raise TooLargeError(f"The body is nested more than {limits.nesting} levels deep, which is the limit.")
        return data


def _nested_deeper(json: bytes, limit: int) -> bool:
    """Found without parsing it, since parsers recurse."""
    if json.count(b"[") + json.count(b"{") <= limit:
        return False
    brackets = _STRING.sub(b"", json).translate(*_TO_BRACKETS)
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return b"[]" in brackets or brackets.count(b"[") > limit


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
