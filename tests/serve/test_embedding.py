"""An agent in a user's own application: through the session API, or as a mounted server."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI
from helpers import Process, until
from servers import TOKENS, Client, Stream, bearer, only

from turnwheel import Agent
from turnwheel.serve import Server
from turnwheel.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start_shop(provider, work, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.base_url("anthropic"))
    monkeypatch.setenv("SHOP_TOKENS", json.dumps({token: name for name, token in TOKENS.items()}))
    command, processes = [sys.executable, "-m", "uvicorn", "fastapi_app:app", "--app-dir", EXAMPLES, "--port", "0"], []

    async def start():
        processes.append(process := Process(command, work))
        return process, Client((await until(lambda: re.search(r"running on (\S+) ", process.stderr)))[1])

    yield start
    for process in processes:
        process.kill()
        process.child.stdin.close()


async def streamed(shop, path, **body):
    async with shop.stream("POST", path, json=body) as response:
        return await Stream(response.aiter_lines()).until(None)


async def test_the_examples_approval_outlives_a_restart(start_shop, provider):
    provider.script(["One moment.", call("refund", order="teapot")], "It is refunded.")
    process, shop = await start_shop()
    async with shop:
        chat = f"/chats/{(await shop.post('/chats')).json()['id']}"
        events = await streamed(shop, f"{chat}/messages", text="Refund my teapot.")
    assert ("".join(each["text"] for each in only(events, "text_delta")), events[-1]["outcome"]) == (
        "One moment.",
        "waiting",
    )
    process.kill()

    async with (await start_shop())[1] as shop:
        (question,) = (await shop.get(f"{chat}/approvals")).json()
        approval = f"{chat}/approvals/{question['id']}"
        assert (await shop.post(approval, json={"allow": True}, headers=bearer("bob"))).status_code == 404
        events = await streamed(shop, approval, allow=True)
        assert (await shop.post(approval, json={"allow": True})).status_code == 400
    assert only(events, "tool_finished")[0]["output"] == "Refunded the teapot to alice."
    assert events[-1]["text"] == "It is refunded."


async def test_a_server_can_be_mounted_under_a_prefix(provider):
    provider.script("Done.")
    server = Server(Agent(provider.model()), tokens=TOKENS)
    app = FastAPI(lifespan=server.lifespan)
    app.mount("/agent", server)
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost/agent") as client:
        assert "lifespan=server.lifespan" in (await client.get("/health")).text
        async with app.router.lifespan_context(app):
            assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/agent"}]
            assert "<title>Turnwheel" in (await client.get("/")).text
            assert (await client.post("/v1/sessions")).status_code == 401
            client.headers.update(bearer("alice"))
            session = f"/v1/sessions/{(await client.post('/v1/sessions')).json()['id']}"
            await client.post(f"{session}/send", json={"text": "Go."})
            assert '"outcome":"completed"' in (await client.get(f"{session}/events?follow=false")).text


async def test_alone_it_speaks_the_lifespan_protocol(provider):
    server, given, taken = Server(Agent(provider.model()), tokens=TOKENS), asyncio.Queue(), asyncio.Queue()
    living = asyncio.create_task(server({"type": "lifespan"}, given.get, taken.put))
    for phase, status in (("startup", 200), ("shutdown", 503)):
        await given.put({"type": f"lifespan.{phase}"})
        assert await taken.get() == {"type": f"lifespan.{phase}.complete"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(server)) as client:
            assert (await client.get("http://localhost/health")).status_code == status
    await living


def test_without_the_extra_the_command_says_how_to_install_it(cli):
    code = "import sys; sys.modules['starlette'] = None; from turnwheel.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "serve", *cli.model()], capture_output=True, text=True, check=False
    )
    assert (done.returncode, "needs the `serve` extra" in done.stderr) == (2, True), done.stderr
