"""The SDK's JSON-RPC dispatcher, with a handler that has no task store and no executor of its own."""

import asyncio
import contextlib
import heapq
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, NoReturn

import msgspec
from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils import task as checks
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, VERSION_HEADER
from a2a.utils.proto_utils import validate_proto_required_fields
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnwheel.core.errors import TurnwheelError
from turnwheel.extensions.telemetry import CHANNEL
from turnwheel.serve.a2a.conversion import Shaper, incoming, nanoseconds, state_of
from turnwheel.serve.a2a.operations import Found, TaskOperations, WrongStateError
from turnwheel.serve.a2a.tasks import Task
from turnwheel.serve.a2a.updates import Update, Updates
from turnwheel.serve.errors import UnavailableError, status_and_code
from turnwheel.serve.guard import caller_of
from turnwheel.serve.responses import PRIVATE, disconnected, json_response
from turnwheel.serve.subscription import Subscription

_ERRORS = {400: errors.InvalidParamsError, 404: errors.TaskNotFoundError}
_NO_PUSH = "This agent sends no push notifications. Use SubscribeToTask."

logger = logging.getLogger("turnwheel.serve")


class Endpoint:
    def __init__(self, operations: TaskOperations) -> None:
        self._operations = operations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        CHANNEL.set("a2a")
        request = Request(_with_version(scope), receive)
        with contextlib.ExitStack() as subscriptions:  # the SDK does not close a stream that its client has left
            handler = _Handler(self._operations, request, subscriptions)
            response = await _unreadable(request) or await JsonRpcDispatcher(handler).handle_requests(request)
            response.status_code = handler.http_status
            response.headers.update(PRIVATE | ({"retry-after": "1"} if handler.http_status in (429, 503) else {}))
            await response(scope, receive, send)


def _with_version(scope: Scope) -> Scope:
    """A client may name its version in the query, and the SDK looks only at the header."""
    request = Request(scope)
    if VERSION_HEADER in request.headers or not (version := request.query_params.get(VERSION_HEADER)):
        return scope
    return {**scope, "headers": [*scope["headers"], (VERSION_HEADER.lower().encode(), version.encode())]}


async def _unreadable(request: Request) -> Response | None:
    """The SDK lets in NaN and halves of surrogate pairs, and then cannot write a response that holds them."""
    try:
        msgspec.json.decode(await request.body())
    except ValueError as error:
        return json_response(build_error_response(None, JSONParseError(message=f"The body is not JSON: {error}.")))
    return None


class _Handler(RequestHandler):
    """Of one request."""

    def __init__(self, operations: TaskOperations, request: Request, subscriptions: contextlib.ExitStack) -> None:
        self._operations, self._request, self._subscriptions = operations, request, subscriptions
        self._caller = caller_of(request)
        self.http_status = 200

    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        with self._serving(params):
            history, found = _history(params.configuration), await self._accept(params)
            if not (params.configuration.return_immediately or _is_settled(found.task)):
                await self._until_settled(found)
            return await self._shaper(found.task).whole(history=history)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[a2a.Task | Update]:
        with self._serving(params):
            history = _history(params.configuration)
            async for each in self._stream(await self._accept(params), history, through_questions=False):
                yield each

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[a2a.Task | Update]:
        with self._serving(params):
            found = await self._operations.find(self._caller, params.id)
            if found.task.has_ended:
                raise WrongStateError(f"Task {params.id} has ended. Read it with GetTask.")
            async for each in self._stream(found, None, through_questions=True):
                yield each

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._serving(params):
            history, found = _history(params), await self._operations.find(self._caller, params.id)
            return await self._shaper(found.task).whole(history=history)

    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._serving(params, wrong_state=errors.TaskNotCancelableError):
            return await self._shaper(await self._operations.cancel(self._caller, params.id)).whole()

    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: ServerCallContext) -> a2a.ListTasksResponse:
        with self._serving(params):
            history, size, start = _history(params), _page_size(params), _page_start(params)
            page = a2a.ListTasksResponse(page_size=size)
            newest: list[tuple[tuple[int, str], Task]] = []  # a heap, with one more than a page to tell if it is last
            async for task in self._operations.tasks(self._caller, params.context_id):
                place = (nanoseconds(task), task.id)
                if params.status in (0, state_of(task)) and place[0] >= params.status_timestamp_after.ToNanoseconds():
                    page.total_size += 1
                    if start is None or place < start:
                        (heapq.heappush if len(newest) <= size else heapq.heappushpop)(newest, (place, task))
            newest.sort(reverse=True)
            for _, task in newest[:size]:
                page.tasks.append(await self._shaper(task).whole(history=history, artifacts=params.include_artifacts))
            if len(newest) > size:
                page.next_page_token = checks.encode_list_tasks_cursor(checks.ListTasksCursor(*newest[size - 1][0]))
            return page

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError(_NO_PUSH)

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has only its public card.")

    async def _accept(self, params: a2a.SendMessageRequest) -> Found:
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError(_NO_PUSH)
        return await self._operations.accept(self._caller, incoming(params.message))

    def _shaper(self, task: Task) -> Shaper:
        return Shaper(
            task, self._operations.context_id(self._caller, task.session_id), self._operations.service.agent.store
        )

    # Following a task

    async def _subscribe(self, found: Found) -> Subscription:
        service, context = self._operations.service, found.context
        subscription = await service.subscribe(self._caller, context.info.id, context.seq, replay_deltas=True)
        return self._subscriptions.enter_context(subscription)

    async def _until_settled(self, found: Found) -> None:
        async def end_if_left() -> None:
            await disconnected(self._request.receive)
            await subscription.end()

        subscription = await self._subscribe(found)
        self._subscriptions.callback(asyncio.create_task(end_if_left()).cancel)
        async for events in subscription:
            for event in events:
                if event.seq is not None:
                    found.context.apply(event)
                if _is_settled(found.task):
                    return
        await self._cut_short(found.task)

    async def _stream(
        self, found: Found, history: int | None, *, through_questions: bool
    ) -> AsyncIterator[a2a.Task | Update]:
        def is_over() -> bool:
            return task.has_ended if through_questions else _is_settled(task)

        task, shaper = found.task, self._shaper(found.task)
        subscription = None if is_over() else await self._subscribe(found)  # first, while a refusal can have its status
        yield await shaper.whole(history=history)
        if subscription is None:
            return
        updates = Updates(found.context, shaper)
        async for events in subscription:
            async for update in updates.of(events):
                yield update
                if isinstance(update, a2a.TaskStatusUpdateEvent) and is_over():
                    return
        await self._cut_short(task)

    async def _cut_short(self, task: Task) -> NoReturn:
        if self._operations.service.is_open:
            await self._operations.find(self._caller, task.id)  # which raises if its session was deleted
        raise UnavailableError(f"The server is stopping. Task {task.id} goes on once it is back: subscribe to it then.")

    @contextlib.contextmanager
    def _serving(
        self, params: Any, wrong_state: type[errors.A2AError] = errors.UnsupportedOperationError
    ) -> Iterator[None]:
        """A2A has no error for a busy or stopping server, so those keep their HTTP status."""
        if self._request.headers.get(VERSION_HEADER, "").split(".")[:2] != ["1", "0"]:  # the SDK compares only the 1
            raise errors.VersionNotSupportedError(f"This agent speaks A2A 1.0. Send `{VERSION_HEADER}: 1.0`.")
        validate_proto_required_fields(params)
        try:
            yield
        except errors.A2AError:
            raise
        except WrongStateError as error:
            raise wrong_state(str(error)) from error
        except TurnwheelError as error:
            status, code = status_and_code(error)
            self.http_status = 200 if status in _ERRORS else status
            raise _ERRORS.get(status, errors.InternalError)(str(error), {"code": code}) from error
        except Exception as error:
            logger.exception("An A2A request failed")
            raise errors.InternalError("The request failed. The server's log says why.") from error


def _is_settled(task: Task) -> bool:
    return task.has_ended or task.state == "input_required"


def _history(params: a2a.SendMessageConfiguration | a2a.GetTaskRequest | a2a.ListTasksRequest) -> int | None:
    checks.validate_history_length(params)
    return params.history_length if params.HasField("history_length") else None


def _page_size(params: a2a.ListTasksRequest) -> int:
    size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    checks.validate_page_size(size)
    return size


def _page_start(params: a2a.ListTasksRequest) -> tuple[int, str] | None:
    if not params.page_token:
        return None
    if (cursor := checks.decode_list_tasks_cursor(params.page_token)) is None:
        raise errors.InvalidParamsError("This server gave no such pageToken. Leave it out to start again.")
    return cursor.timestamp_ns or 0, cursor.task_id
