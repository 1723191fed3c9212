"""What an admin changes applies at the next call, and is logged."""

import asyncio
import logging

import pytest
from servers import only, served

from turnwheel import Agent, Effect, tool
from turnwheel.testing import call


class Paused:
    """A tool that holds its turn between two model calls."""

    def __init__(self):
        self.reached, self.release = asyncio.Event(), asyncio.Event()

    async def pause(self) -> None:
        """Wait."""
        self.reached.set()
        await self.release.wait()

    async def start(self, api):
        session = await api.new()
        await api.ok("POST", f"{session}/send", text="Go.")
        await self.reached.wait()
        return session

    async def finish(self, api, session):
        self.release.set()
        return await api.events(session)


@pytest.fixture
def paused(caplog):
    caplog.set_level(logging.INFO, "turnwheel.serve")
    return Paused()


async def test_the_model_and_the_cap_change_in_a_running_turn(provider, paused, caplog):
    requests = provider.script(call("pause"), "Done.")
    provider.allow_rewrite()
    agent = Agent(provider.model(), tools=[paused.pause], alternates={"fast": provider.model(name="quick")})
    async with served(agent) as api:
        session = await paused.start(api)
        await api.ok("POST", f"{session}/switch", 204, by="admin", model="fast", max_output_tokens=77)
        (switch,) = only(await paused.finish(api, session), "model_switched")
        assert (switch["model"], (await api.ok("GET", session))["max_output_tokens"]) == ("fast", 77)
    assert [each.body["model"] for each in requests] == ["test-model", "quick"]
    assert 77 in requests[1].body.values()
    assert "The admin 'admin' set the model to 'fast' and the output cap to 77" in caplog.text


async def test_a_switch_stays_with_the_providers_that_the_operator_chose(provider):
    async with served(Agent(provider.model())) as api:
        path = f"{await api.new()}/switch"
        for model in ("acp:true", "local", "anthropic:any", "unknown"):
            assert "default, openai-chat:NAME" in str(await api.ok("POST", path, 400, by="admin", model=model))
        await api.ok("POST", path, 400, by="admin")
        await api.ok("POST", path, 204, by="admin", model="openai-chat:another")


async def test_a_revoked_lease_refuses_the_next_call(provider, paused, caplog):
    @tool(effects=[Effect.WRITE_EXTERNAL])
    async def ship() -> str:
        """Ship it."""
        return "Shipped."

    provider.script(call("pause"), call("ship"), call("pause"), call("ship"), "Done.")
    async with served(Agent(provider.model(), tools=[paused.pause, ship])) as api:
        session = await paused.start(api)
        lease = (await api.ok("POST", f"{session}/leases", 201, by="admin", tools=["ship"], uses=5))["id"]
        first, paused.reached, paused.release = paused.release, asyncio.Event(), asyncio.Event()
        first.set()
        await paused.reached.wait()
        assert [(each["used"], each["holds"]) for each in (await api.ok("GET", session))["leases"]] == [(1, True)]
        await api.ok("DELETE", f"{session}/leases/{lease}", 204, by="admin")
        events = await paused.finish(api, session)
    outputs = [each["output"] for each in only(events, "tool_finished") if each["name"] == "ship"]
    assert (outputs[0], "was revoked" in outputs[1], len(only(events, "revoked"))) == ("Shipped.", True, 1)
    assert f"revoked the lease {lease}" in caplog.text


@pytest.mark.parametrize("source", ["api_key", "api_key_env", "api_key_file"])
async def test_a_rotated_key_is_sent_next_and_written_nowhere(provider, paused, caplog, tmp_path, monkeypatch, source):
    old, second, third = (f"sk-{source}-{word}-0123456789" for word in ("old", "second", "third"))
    monkeypatch.setenv("THE_KEY", old)
    (file := tmp_path / "key").write_text(old)
    model = provider.model(**{source: {"api_key": old, "api_key_env": "THE_KEY", "api_key_file": str(file)}[source]})
    requests = provider.script(call("pause"), f"It is {second}.", "Done.")
    async with served(Agent(model, tools=[paused.pause])) as api:
        session = await paused.start(api)
        await api.ok("POST", "/keys", 204, by="admin", key=second)
        events = await paused.finish(api, session)
        await api.ok("POST", "/keys", 204, by="admin", key=third)
        await api.turn(session)
    assert [each.headers["authorization"] for each in requests] == [f"Bearer {key}" for key in (old, second, third)]
    assert [each["value"] for each in only(events, "record") if each["topic"] == "key_rotated"] == [{"by": "admin"}]
    assert "rotated the key" in caplog.text
    assert second not in str(events) + caplog.text


async def test_a_key_that_cannot_be_rotated_is_explained(provider):
    async with served(Agent(provider.model(api_key=lambda: "from-a-function"))) as api:
        assert "no stored key" in str(await api.ok("POST", "/keys", 400, by="admin", key="new"))
        assert "odd character" in str(await api.ok("POST", "/keys", 400, by="admin", key="two\nlines"))
        assert "no model 'fast'" in str(await api.ok("POST", "/keys", 400, by="admin", key="new", model="fast"))
