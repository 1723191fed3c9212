"""Real servers on loopback: in the test's own event loop, or as a process."""

import asyncio
import contextlib
import json
import re

import httpx
import uvicorn.server
from helpers import wait_for

from turnwheel.serve import Server
from turnwheel.serve.listening import bind, listening

TOKENS = {name: f"the-token-of-{name}-0123456789" for name in ("alice", "bob", "admin")}


class _Hurried:
    """asyncio for uvicorn, which takes two pauses of 0.1 s to stop. They would be most of each test's time."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, seconds):
        return asyncio.sleep(seconds / 10)


uvicorn.server.asyncio = _Hurried()


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"}


class Client(httpx.AsyncClient):
    """Alice's, unless a request is given other headers."""

    def __init__(self, url, name="alice"):
        super().__init__(base_url=url, headers=bearer(name), timeout=30, verify=False, trust_env=False)
        self.url = url

    async def ok(self, method, path, status=None, *, by=None, **body):
        """The JSON that a request under /v1 gives. It must succeed, or have this status."""
        response = await self.request(method, f"/v1{path}", json=body or None, headers=by and bearer(by))
        assert response.status_code == status if status else response.is_success, (response, response.text)
        return response.json() if response.content else None

    async def new(self, by=None):
        """The path of a new session."""
        return f"/sessions/{(await self.ok('POST', '/sessions', 201, by=by))['id']}"

    @contextlib.asynccontextmanager
    async def watching(self, session, headers=None, **query):
        async with self.stream("GET", f"/v1{session}/events", params=query, headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            async with contextlib.aclosing(response.aiter_lines()) as lines:
                yield Stream(lines)

    async def events(self, session, after=0):
        """All of them, once the session is at rest."""
        async with self.watching(session, after=after, follow=False) as stream:
            return await stream.until(None)

    async def turn(self, session, text="Go.", **fields):
        """Send a prompt, and return the last result."""
        sent = await self.ok("POST", f"{session}/send", 202, text=text, **fields)
        return only(await self.events(session, sent["after"]), "result")[-1]


class Stream:
    def __init__(self, lines):
        self.lines, self.last_id = lines, None

    async def until(self, kind):
        """The events up to the next of this type, or with None up to the end of the stream."""
        events = []
        async for line in self.lines:
            if line.startswith("id: "):
                self.last_id = line.removeprefix("id: ")
            elif line.startswith("data: "):
                events.append(json.loads(line.removeprefix("data: ")))
                if events[-1]["type"] == kind:
                    return events
        assert kind is None, f"the stream ended with no {kind}: {events}"
        return events


def only(events, kind):
    return [event for event in events if event["type"] == kind]


@contextlib.asynccontextmanager
async def served(agent, **options):
    """Serve an agent to alice, bob and admin, and give a `Client` of it."""
    listener = bind("127.0.0.1", 0)
    server = Server(agent, **{"tokens": TOKENS, "admins": ["admin"]} | options)
    async with listening(server, listener), Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
        client.server = server
        yield client


def spawn_server(cli, monkeypatch, *flags):
    """The process of `turnwheel serve`, with the same callers, and its address."""
    monkeypatch.setenv("TURNWHEEL_TOKENS", ",".join(f"{name}={token}" for name, token in TOKENS.items()))
    process = cli.spawn("serve", "--port", 0, *cli.model(), *flags)
    return process, address_of(process)


def address_of(process):
    def announced():
        assert process.child.poll() is None, process.stderr
        return re.search(r"Serving on (\S+)/\n", process.stderr)

    return wait_for(announced, 60)[1]
