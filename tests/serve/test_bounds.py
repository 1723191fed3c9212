"""A caller may approve a call, but not one that would take the agent past its bounds."""

import pytest
from helpers import shell
from servers import served

from turnwheel import Ask, Extension
from turnwheel.testing import call


class AsksFirst(Extension):
    async def check_call(self, turn, call):
        return Ask("Is this fine?")


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (call("write_file", path="../outside", content="x"), {}),
        (call("write_file", path="../outside", content="x"), {"ask": ["write_file"]}),
        (call("web_fetch", url="http://unlisted.test/"), {}),
        (shell("true", escalate="It needs more."), {}),
        (shell("true"), {"sandbox": "off", "mode": "ask", "ask": ["exec_command(true)"]}),
        (shell("$PROGRAM x"), {"mode": "full", "deny": ["exec_command(rm:*)"]}),
    ],
    ids=["path", "path-and-rule", "host", "escalation", "no-sandbox", "deny-rule"],
)
async def test_a_caller_can_only_deny_a_call_that_widens(provider, make_agent, step, settings):
    provider.script(step, "Done.")
    async with served(make_agent(permissions=settings, extensions=[AsksFirst()])) as api:
        (question,) = (await api.turn(session := await api.new()))["questions"]
        for yes in ({"allow": True}, {"always": True}):
            await api.ok("POST", f"{session}/answer", 403, question_id=question["id"], **yes)
        await api.ok("POST", f"{session}/answer", 204, question_id=question["id"], allow=False)
        assert (await api.events(session))[-1]["refused_calls"] == 1


@pytest.mark.parametrize(("path", "by"), [("inside", "alice"), ("../outside", "admin")])
async def test_a_caller_approves_within_the_bounds_and_an_admin_beyond(provider, make_agent, work, path, by):
    provider.script(call("write_file", path=path, content="x"), "Done.")
    async with served(make_agent(permissions="ask")) as api:
        (question,) = (await api.turn(session := await api.new()))["questions"]
        await api.ok("POST", f"{session}/answer", 204, by=by, question_id=question["id"], allow=True)
        await api.events(session)
    assert (work / path).read_text() == "x"
