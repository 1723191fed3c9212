"""An agent on the official SDK. A line of a prompt that starts with `do ` is a JSON list of the actions to take.

It writes what it was sent and answered to a journal, one JSON object a line, in the folder that its argument names.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import acp
import anyio.from_thread
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id=kind, name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_always", "reject_once")
]


class Scripted:
    def __init__(self, folder, *quirks, connection=None):
        self.folder, self.quirks, self.connection = Path(folder), quirks, connection
        self.cancelled = asyncio.Event()

    def note(self, **fields):
        with (self.folder / "journal").open("a") as journal:
            journal.write(json.dumps(fields) + "\n")

    def on_connect(self, client):
        self.client = client

    async def initialize(self, **_):
        self.note(started=True)
        able = schema.AgentCapabilities(
            load_session="no-load" not in self.quirks,
            prompt_capabilities=schema.PromptCapabilities(image="no-load" not in self.quirks),
        )
        return schema.InitializeResponse(protocol_version=1, agent_capabilities=able)

    async def new_session(self, mcp_servers, **_):
        self.id, self.servers = uuid.uuid4().hex, mcp_servers
        (self.folder / f"session-{self.id}").touch()
        self.note(new=self.id, servers=[server.model_dump() for server in mcp_servers])
        return schema.NewSessionResponse(session_id=self.id)

    async def load_session(self, session_id, mcp_servers, **_):
        if not (self.folder / f"session-{session_id}").exists():
            raise acp.RequestError.resource_not_found(session_id)
        self.id, self.servers = session_id, mcp_servers
        self.note(loaded=session_id)
        await self.say("An old reply, replayed.")

    async def cancel(self, **_):
        self.note(cancelled=True)
        self.cancelled.set()

    async def prompt(self, prompt, **_):
        self.cancelled.clear()
        texts = [getattr(block, "text", None) or f"<{block.mime_type}>" for block in prompt]
        self.note(prompt=texts)
        planned = self.folder / "next"  # for a prompt that the test does not write
        script = texts[-1][3:] if texts[-1].startswith("do ") else planned.read_text() if planned.exists() else "[]"
        for action, *arguments in json.loads(script) or [["say", "Done."]]:
            if isinstance(response := await getattr(self, action)(*arguments), schema.PromptResponse):
                return response
            if self.cancelled.is_set():
                return schema.PromptResponse(stop_reason="cancelled")
        return schema.PromptResponse(stop_reason="end_turn")

    # Actions

    async def update(self, update):
        parsed = schema.SessionNotification.model_validate({"sessionId": self.id, "update": update})
        await self.client.session_update(self.id, parsed.update)

    async def say(self, text, kind="agent_message_chunk"):
        await self.update({"sessionUpdate": kind, "content": {"type": "text", "text": text}})

    async def ask(self, call):
        asked = schema.ToolCallUpdate.model_validate({"toolCallId": uuid.uuid4().hex, **call})
        outcome = (await self.client.request_permission(self.id, asked, OPTIONS)).outcome
        self.note(permission=getattr(outcome, "option_id", "cancelled"))

    async def call(self, *calls):
        """Our tools, all at once."""
        from mcp import Client, StdioServerParameters, stdio_client

        (server,) = self.servers
        env = {each.name: each.value for each in server.env}
        parameters = StdioServerParameters(command=server.command, args=server.args, env=env)
        async with Client(stdio_client(parameters, subprocess.DEVNULL)) as mcp:
            self.note(tools=[tool.name for tool in (await mcp.list_tools()).tools])
            for result in await asyncio.gather(*(mcp.call_tool(name, arguments) for name, arguments in calls)):
                self.note(result=[getattr(each, "text", each.type) for each in result.content], failed=result.is_error)

    async def write(self, path, text):
        Path(path).write_text(text)

    async def wait_for(self, path):
        while not Path(path).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def until_cancelled(self):
        await self.cancelled.wait()

    async def hang(self):
        await self.say("Hanging.")
        await asyncio.Future()

    async def noise(self):
        os.write(1, b"not json\n[1]\n" + b"[" * 5000 + b"\n")
        sys.stderr.write("x" * 300_000)

    async def fail(self, code, message):
        raise acp.RequestError(code, message)

    async def hang_up(self):
        """Which ends the relay."""
        self.connection.close()
        await asyncio.Future()

    async def stop(self, response):
        return schema.PromptResponse.model_validate(response)


@contextlib.contextmanager
def hosted(folder):
    """The same agent on a thread, since importing the SDK takes a second. Yields the port for a relay to reach."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            quirks = (await reader.readline()).decode().split()
            await acp.run_agent(Scripted(folder, *quirks, connection=writer), writer, reader)

    with anyio.from_thread.start_blocking_portal() as portal:
        server = portal.call(asyncio.start_server, serve, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            portal.call(server.close)


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Scripted(*sys.argv[1:])))
