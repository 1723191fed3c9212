"""The API holds to its own description, whatever it is sent."""

import asyncio
import subprocess
import sys

import jsonschema_rs
from servers import bearer, served

from turnwheel import Agent, Price
from turnwheel.testing import call

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


async def test_schemathesis_finds_no_server_error(provider, work):
    provider.script(call("ask_user", question="Which?"), then="Done.")
    provider.allow_rewrite(float("inf"))
    agent = Agent(provider.model(price=Price(3, 15)), builtin_tools=["ask_user"], store=work / "s.db")
    async with served(agent) as api:
        await api.turn(session := await api.new())
        # Requests go to a session that exists. A stream that followed it would never end.
        parameters = f'"path.session_id" = "{session.rpartition("/")[2]}"\n"query.follow" = "false"'
        last = '[[operations]]\ninclude-operation-id = "delete_session"\nparameters = { "path.session_id" = "none" }'
        (work / "schemathesis.toml").write_text(f"[parameters]\n{parameters}\n{last}\n")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--seed", "1"]
        command += ["--checks", CHECKS, "--header", f"Authorization: {bearer('admin')['Authorization']}"]
        command += ["--phases", "examples,fuzzing", "--max-examples", "8"]
        command += ["--suppress-health-check", "all", "--request-timeout", "60"]  # a loaded machine is no fault
        done = await asyncio.to_thread(subprocess.run, command, cwd=work, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        assert (await api.ok("GET", session))["turns"] > 1, done.stdout


async def test_events_fit_their_schema(provider):
    provider.script(["Asking.", call("ask_user", question="Which?")])
    async with served(Agent(provider.model(price=Price(3, 15)), builtin_tools=["ask_user"])) as api:
        components = (await api.get("/openapi.json")).json()["components"]
        async with api.watching(session := await api.new()) as stream:
            await api.ok("POST", f"{session}/send", text="Go.")
            events = await stream.until("result")
    validator = jsonschema_rs.validator_for({"$ref": "#/components/schemas/Event", "components": components})
    assert [event for event in events if not validator.is_valid(event)] == []
    assert not validator.is_valid(events[-1] | {"cost_usd": "free"})
