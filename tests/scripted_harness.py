"""An agent on the official SDK. A line of a prompt that starts with `do ` is a JSON list of the actions to take.

It writes what it was sent and answered to a journal, one JSON object a line, in the folder that its argument names.
"""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import acp
from acp import schema

FOLDER, QUIRKS = Path(sys.argv[1]), sys.argv[2:]
OPTIONS = [
    schema.PermissionOption(option_id=kind, name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_always", "reject_once")
]


def note(**fields):
    with (FOLDER / "journal").open("a") as journal:
        journal.write(json.dumps(fields) + "\n")


class Scripted:
    def __init__(self):
        self.cancelled = asyncio.Event()

    def on_connect(self, client):
        self.client = client

    async def initialize(self, **_):
        note(started=os.getpid(), env=dict(os.environ), cwd=os.getcwd())
        able = schema.AgentCapabilities(
            load_session="no-load" not in QUIRKS,
            prompt_capabilities=schema.PromptCapabilities(image="no-load" not in QUIRKS),
        )
        return schema.InitializeResponse(protocol_version=1, agent_capabilities=able)

    async def new_session(self, mcp_servers, **_):
        self.id, self.servers = uuid.uuid4().hex, mcp_servers
        (FOLDER / f"session-{self.id}").touch()
        note(new=self.id, servers=[server.model_dump() for server in mcp_servers])
        return schema.NewSessionResponse(session_id=self.id)

    async def load_session(self, session_id, mcp_servers, **_):
        if not (FOLDER / f"session-{session_id}").exists():
            raise acp.RequestError.resource_not_found(session_id)
        self.id, self.servers = session_id, mcp_servers
        note(loaded=session_id)
        await self.say("An old reply, replayed.")

    async def cancel(self, **_):
        note(cancelled=True)
        self.cancelled.set()

    async def prompt(self, prompt, **_):
        self.cancelled.clear()
        texts = [getattr(block, "text", None) or f"<{block.mime_type}>" for block in prompt]
        note(prompt=texts)
        planned = FOLDER / "next"  # for a prompt that the test does not write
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
        note(permission=getattr(outcome, "option_id", "cancelled"))

    async def call(self, *calls):
        """Our tools, all at once."""
        from mcp import Client, StdioServerParameters

        (server,) = self.servers
        env = {each.name: each.value for each in server.env}
        async with Client(StdioServerParameters(command=server.command, args=server.args, env=env)) as mcp:
            note(tools=[tool.name for tool in (await mcp.list_tools()).tools])
            for result in await asyncio.gather(*(mcp.call_tool(name, arguments) for name, arguments in calls)):
                note(result=[getattr(each, "text", each.type) for each in result.content], failed=result.is_error)

    async def write(self, path, text):
        Path(path).write_text(text)

    async def wait_for(self, path):
        while not Path(path).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def until_cancelled(self):
        await self.cancelled.wait()

    async def hang(self):
        subprocess.Popen(["sleep", "600"])  # noqa: ASYNC220
        await self.say("Hanging.")
        await asyncio.Future()

    async def noise(self):
        os.write(1, b"not json\n[1]\n" + b"[" * 5000 + b"\n")
        sys.stderr.write("x" * 300_000)

    async def fail(self, code, message):
        raise acp.RequestError(code, message)

    async def crash(self, words):
        print(words, file=sys.stderr, flush=True)
        os._exit(7)

    async def stop(self, response):
        return schema.PromptResponse.model_validate(response)


asyncio.run(acp.run_agent(Scripted()))
