"""An exported session, damaged and imported."""

import asyncio
import functools
import json
import tempfile
from pathlib import Path

from chaos.fuzz.streams import NO_OPTIONS, transcript_for
from turnwheel import Agent, Image, UsageError, tool
from turnwheel.core import model as core
from turnwheel.core.parts import Text
from turnwheel.models.wire import messages
from turnwheel.reports.importing import import_session
from turnwheel.reports.jsonl import export_session
from turnwheel.stores import open_store
from turnwheel.testing import Reply, ScriptedModel, call
from turnwheel.testing.rules import read_body, read_request
from turnwheel.testing.seen import MESSAGES, check_pairs


@tool
async def act(size: int = 1) -> str:
    return "Acted. " * size


class Strict(ScriptedModel):
    """Judges each request as it would go over the wire, without the cost of a socket."""

    async def complete(self, request, channel):
        transcript = transcript_for("anthropic")
        await transcript.catch_up(request.history, channel)
        check_pairs(
            read_request(MESSAGES, dict(messages.WIRE.headers), read_body(transcript.body(request, NO_OPTIONS)))
        )
        return core.Reply([Text("Done.")])


def _agent(store, model):
    return Agent(model, tools=[act], store=store, context={"summarizer": "digest"})


async def _sample():
    working = Reply("Working. " * 40, [call("act", size=50), call("act")], thinking="Hm.")
    async with _agent(None, ScriptedModel(*[working, "Done."] * 3)) as agent:
        agent.model.allow_rewrite()
        session = await agent.session("s")
        await session.lease(["act"], uses=9)
        for prompt in (["First.", Image.from_bytes(b"GIF89a")], "Second.", "Third."):
            await (await session.send(prompt))
            await (session.compact() if prompt == "Second." else session.info())
        return [json.loads(line) async for line in export_session(agent.store, "s")]


@functools.cache
def _records():
    return asyncio.run(_sample())


async def _import(store, data):
    try:
        imported = await import_session(store, data, "the file")
    except UsageError:
        assert not await store.sessions()
        return
    finally:
        await store.close()
    async with _agent(store, Strict()) as agent:
        result = await agent.run("Go on.", session_id=imported.session_id)
        assert result.outcome == "completed", result.error
        again = b"".join([line async for line in export_session(store, imported.session_id)])
        assert b"This entry is damaged" not in again


def imports(choices):
    """A file is refused whole, or gives a session whose next request is valid."""
    data = bytearray("".join(f"{json.dumps(record)}\n" for record in choices.damaged(_records())).encode())
    for _ in range(choices.pick((0, 0, 1, 2))):
        at = choices.below(len(data) + 1)
        data[at : at + choices.pick((0, 1, 50, 5000))] = choices.bytes(choices.below(4))
    if choices.below(8) < 7:
        return asyncio.run(_import(open_store(None), bytes(data)))
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_import(open_store(Path(folder, "store.db")), bytes(data)))
