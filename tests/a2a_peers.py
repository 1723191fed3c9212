"""The official A2A client, and an agent that is written on the official SDK."""

import asyncio
import contextlib
import uuid

import httpx
import uvicorn
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.server.tasks.task_manager import append_artifact_to_task
from google.protobuf.json_format import ParseDict
from servers import bearer
from starlette.applications import Starlette

from turnwheel.serve.listening import bind


def state(task):
    return a2a.TaskState.Name(task.status.state).removeprefix("TASK_STATE_")


def words(holder):
    return "".join(part.text for part in holder.parts)


def answer(task):
    return words(next(artifact for artifact in task.artifacts if artifact.name == "answer"))


def data(**fields):
    return ParseDict({"data": fields}, a2a.Part())


def request(*parts, to=None, configuration=None, **fields):
    """`to` is the task that it is for."""
    parts = [a2a.Part(text=part) if isinstance(part, str) else part for part in parts]
    fields = {"message_id": str(uuid.uuid4()), "role": a2a.Role.ROLE_USER, "task_id": to and to.id} | fields
    return a2a.SendMessageRequest(message=a2a.Message(parts=parts, **fields), configuration=configuration)


def folded(updates):
    """The task that a client has after a stream, by the SDK's own rules."""
    task = a2a.Task()
    task.CopyFrom(updates[0].task)
    for update in updates[1:]:
        if update.HasField("artifact_update"):
            append_artifact_to_task(task, update.artifact_update)
        else:
            task.status.CopyFrom(update.status_update.status)
    return task


class Caller:
    def __init__(self, plain, streaming):
        self.plain, self.streaming = plain, streaming

    async def send(self, *parts, **fields):
        [response] = [each async for each in self.plain.send_message(request(*parts, **fields))]
        return response.task

    async def start(self, *parts, **fields):
        return await self.send(*parts, configuration={"return_immediately": True}, **fields)

    def stream(self, *parts, **fields):
        return self.streaming.send_message(request(*parts, **fields))

    def subscribe(self, task):
        return self.streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id))

    async def get(self, task, **fields):
        return await self.plain.get_task(a2a.GetTaskRequest(id=task.id, **fields))

    async def cancel(self, task):
        return await self.plain.cancel_task(a2a.CancelTaskRequest(id=task.id))

    async def list(self, **fields):
        return await self.plain.list_tasks(a2a.ListTasksRequest(**fields))

    async def until(self, wanted, task=None):
        """A task, or with None the latest, once it is in this state."""
        async with asyncio.timeout(60):
            while True:
                for found in [await self.get(task)] if task else (await self.list()).tasks[:1]:
                    if state(found) == wanted:
                        return found
                await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def calling(url, name="alice"):
    async with httpx.AsyncClient(headers=bearer(name), timeout=60, verify=False, trust_env=False) as http:
        configs = (ClientConfig(streaming=streams, httpx_client=http) for streams in (False, True))
        yield Caller(*[await create_client(url, config) for config in configs])


class _Executor(AgentExecutor):
    def __init__(self, work):
        self.work, self.heard, self.cancelled = work, [], []

    async def execute(self, context, event_queue):
        self.heard.append(context.get_user_input())
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        await self.work(TaskUpdater(event_queue, context.task_id, context.context_id), self.heard)

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class _Uvicorn(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def hosting(app):
    """Any ASGI application on loopback. Gives its address."""
    with bind("127.0.0.1", 0) as listener:
        server = _Uvicorn(uvicorn.Config(app, interface="asgi3", ws="none", lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


def card(binding="JSONRPC", *, streaming=False):
    """It names an address where nothing listens, as the cards of agents behind proxies do."""
    return {
        "name": "peer",
        "description": "A peer.",
        "version": "1",
        "supportedInterfaces": [
            {"url": "http://127.0.0.1:0/rpc", "protocolBinding": binding, "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": streaming},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "all", "name": "all", "description": "All.", "tags": ["all"]}],
    }


@contextlib.asynccontextmanager
async def sdk_agent(work, binding="JSONRPC", *, streaming=True):
    """`work(updater, heard)` does each message. What it gives has `url`, `heard` and `cancelled`."""
    executor, own_card = _Executor(work), ParseDict(card(binding, streaming=streaming), a2a.AgentCard())
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), own_card)
    routes = (
        create_jsonrpc_routes(handler, "/rpc")
        if binding == "JSONRPC"
        else create_rest_routes(handler, path_prefix="/rpc")
    )
    async with hosting(Starlette(routes=[*create_agent_card_routes(own_card), *routes])) as executor.url:
        try:
            yield executor
        finally:
            await handler.aclose()
