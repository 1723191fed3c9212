"""The ASGI application."""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from turnwheel.agent import Agent
from turnwheel.core.errors import TurnwheelError, UsageError
from turnwheel.extensions.telemetry import CHANNEL
from turnwheel.serve import page
from turnwheel.serve.a2a import routes as a2a
from turnwheel.serve.api import routes as api
from turnwheel.serve.callers import Authenticate, Caller, known_tokens
from turnwheel.serve.dispatch import Dispatcher
from turnwheel.serve.guard import Guard, Sites
from turnwheel.serve.limits import ServerLimits
from turnwheel.serve.responses import error_response, refusal
from turnwheel.serve.service import Service

__all__ = ["Caller", "Server", "ServerLimits"]


class Server:
    """An agent as an ASGI application. Mounted in another, it needs `lifespan` in that one's own.

    `tokens` has each caller's token under its name, or is a function from a token to its `Caller`. `deps` is a
    function from a caller's name to what tools get as `deps` in that caller's sessions. Either may be async.
    A2A tasks are fenced, but for those of admins and of the `trusted`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        tokens: Mapping[str, str] | Authenticate,
        admins: Collection[str] = (),
        trusted: Collection[str] = (),
        deps: Callable[[str], Any] | None = None,
        limits: ServerLimits | None = None,
        hosts: Collection[str] = (),
        origins: Collection[str] = (),
        dispatcher: Dispatcher | None = None,
    ) -> None:
        limits, sites = limits or ServerLimits(), Sites(hosts, origins)
        authenticate = _authenticator(agent, tokens, admins)
        self._service = Service(agent, limits=limits, deps=deps, dispatcher=dispatcher)
        self._started = False
        (api_public, api_private), (card, endpoint) = api.routes(self._service), a2a.routes(self._service, trusted)
        self._public, private = [*api_public, *card, page.ROUTE], [*api_private, *endpoint]
        handlers: dict[Any, Any] = {TurnwheelError: _refused, HTTPException: _no_such_route}
        self._routes = Starlette(routes=[*self._public, *private], exception_handlers=handlers, lifespan=self.lifespan)
        self._routes.router.redirect_slashes = False
        self._guarded: ASGIApp = Guard(
            self._routes, sites=sites, authenticate=authenticate, limits=limits, is_public=self._is_public
        )
        if sites.origins:
            self._guarded = CORSMiddleware(self._guarded, sites.origins, allow_methods=["*"], allow_headers=["*"])

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Open the agent and resume its unfinished turns; at the end, suspend those that are running."""
        CHANNEL.set("http")
        async with self._service.running():
            self._started = True
            yield

    async def stop(self) -> None:
        """Suspend the running turns and end the streams now, since web servers wait for streams before they stop."""
        await self._service.stop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._routes(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif self._started:
            CHANNEL.set("http")
            await self._guarded(scope, receive, send)
        else:
            message = (
                "This server was mounted but never started. Give the outer application `lifespan=server.lifespan`."
            )
            await error_response(503, "unavailable", message)(scope, receive, send)

    def _is_public(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] is not Match.NONE for route in self._public)


def _authenticator(agent: Agent, tokens: Mapping[str, str] | Authenticate, admins: Collection[str]) -> Authenticate:
    if callable(tokens) and not admins:
        return tokens
    if not isinstance(tokens, Mapping) or isinstance(admins, str):
        raise UsageError("Give `tokens` as {NAME: TOKEN} with a list of `admins`, or as a function alone.")
    authenticate = known_tokens(tokens, admins)
    for token in tokens.values():
        agent.definition.secrets.add(token)  # so that no caller gets another's from a command's environment
    return authenticate


async def _refused(request: Request, error: TurnwheelError) -> Response:
    return refusal(error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    code = error.detail.lower().replace(" ", "_")
    return error_response(error.status_code, code, f"{error.detail}. openapi.json lists the routes.", error.headers)
