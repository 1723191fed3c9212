"""The operations as routes."""

from collections import defaultdict
from functools import cache, partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from turnwheel.serve.api.openapi import Json, describe
from turnwheel.serve.api.operation import Operation
from turnwheel.serve.api.operations import OPERATIONS
from turnwheel.serve.responses import json_response
from turnwheel.serve.service import Service


def routes(service: Service) -> tuple[list[BaseRoute], list[BaseRoute]]:
    """Those that are public, and those that need a token."""
    by_path: defaultdict[tuple[str, bool], dict[str, Operation]] = defaultdict(dict)
    for operation in OPERATIONS:
        by_path[operation.path, operation.public][operation.method] = operation
    public: list[BaseRoute] = [Route("/openapi.json", _openapi)]
    private: list[BaseRoute] = []
    for (path, is_public), methods in by_path.items():
        route = Route(path, partial(_answer, service, methods), methods=list(methods))
        (public if is_public else private).append(route)
    return public, private


async def _answer(service: Service, methods: dict[str, Operation], request: Request) -> Response:
    return await methods["GET" if request.method == "HEAD" else request.method].answer(service, request)


async def _openapi(request: Request) -> Response:
    return json_response(_description() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


@cache
def _description() -> Json:
    return describe(OPERATIONS)
