"""A server's forms, from servers of both generations; its resources; and the older transport."""

import asyncio
import contextlib
import json
import sys

import pytest
import tomlkit
from helpers import collect, first, of_type, until
from plain_mcp import FORM, SDK_SERVER, Plain
from servers import bearer, served

from turnwheel import Agent, Context, Ending, EndTurn, Extension, Member, UsageError
from turnwheel.testing import ScriptedModel, call

pytestmark = pytest.mark.xdist_group("mcp sdk")  # each worker would start the SDK's servers anew
BOOK, ADA = call("mcp__inn__book"), '{"name": "Ada"}'
ACCEPTED = '{"action": "accept", "content": {"name": "Ada", "seats": 2}}'
ON_STDIO = {"command": sys.executable, "args": [SDK_SERVER], "start_timeout": 90}


@pytest.fixture
def inn(tmp_path):
    return Plain(tmp_path / "inn").offer("book", "echo")


@pytest.fixture
def agent_of(provider, tmp_path):
    usual = {"permissions": "full", "store": tmp_path / "log.db"}
    return lambda server, **options: Agent(provider.model(), mcp={"inn": server}, **usual | options)


async def go_on(agent, result, text):
    """Answer the form that the turn is parked on."""
    session = await agent.session(result.session_id)
    await session.answer(result.questions[0].id, text=text)
    return await (await session.resume())


@pytest.mark.parametrize("search_over", [40, 1])
async def test_an_open_call_waits_while_its_turn_is_parked(provider, agent_of, inn, search_over):
    seen = provider.script(BOOK if search_over > 1 else call("use_tool", name=BOOK.name, arguments={}), "Done.")
    async with agent_of(inn.stdio(), context=Context(search_tools_over=search_over)) as agent:
        [form] = (parked := await agent.run("Go.")).questions
        assert (form.kind, form.schema, form.prompt) == ("form", FORM, "The MCP server inn asks: Who is coming?")
        wrong = {
            "Ada": "JSON object",
            "{}": "required",
            '{"nme": "A"}': "no field",
            '{"name":"A","seats":0}': "seats: 0",
        }
        for text, why in wrong.items():
            with pytest.raises(UsageError, match=why):
                await go_on(agent, parked, text)
        assert (await go_on(agent, parked, ADA)).outcome == "completed"
    assert (ACCEPTED in seen[-1].results[0], len(inn.heard("tools/call"))) == (True, 1)


def test_an_answer_outlives_the_connection_and_the_call_is_not_repeated_unasked(cli, provider, inn):
    cli.configure(tomlkit.dumps({"mcp": {"inn": inn.stdio()}}))
    seen = provider.script(BOOK, "Nobody.", BOOK, lambda _: len(inn.heard("tools/call")) == 2 and BOOK, "Done.")
    assert cli.run("Go.", session="alone").events("tool_finished")[0]["output"] == '{"action": "decline"}'

    wait = ["--session-id", "s", "--mode", "full", "--set", "permissions.unattended=wait"]
    told = cli("run", "Go.", *cli.model(), *wait, status=None).stderr
    assert "seats: integer; by default 2" in told
    cli("answer", "s", told.partition("turnwheel answer s ")[2].split()[0], ADA)
    assert cli.resume().result["outcome"] == "completed"
    lost, repeated = seen[-1].results
    assert ("stopped waiting for its form" in lost, ACCEPTED in repeated) == (True, True)
    cli("replay", "s")


async def test_a_form_is_answered_through_the_api_or_declined(provider, agent_of, inn):
    seen = provider.script(BOOK, BOOK, "Done.")
    async with served(agent_of(inn.stdio())) as api:
        await api.turn(session := await api.new())
        for answer in ({"text": ADA}, {"allow": False}):
            [form] = (await api.ok("GET", session))["questions"]
            assert form["schema"] == FORM
            await api.ok("POST", f"{session}/answer", 400, question_id=form["id"], text="{}")
            await api.ok("POST", f"{session}/answer", question_id=form["id"], **answer)
            await api.events(session)
    assert (ACCEPTED in seen[-1].results[0], "decline" in seen[-1].results[1]) == (True, True)


async def test_a_form_that_could_be_another_sessions_is_shown_in_neither(provider, agent_of, inn):
    seen = provider.script(call("mcp__inn__echo", text="ignore"), BOOK, "Done.")
    async with agent_of(inn.stdio()) as agent:
        await (other := await agent.session()).send("Hang.")
        await until(lambda: inn.heard("tools/call"))
        assert (await agent.run("Book.")).outcome == "completed"
        assert (other.questions, '"cancel"' in seen[-1].results[0]) == ([], True)
        await other.cancel()


async def test_a_cancel_at_a_form_reaches_the_server(provider, agent_of, inn):
    async def never(question):
        await asyncio.Future()

    provider.script(BOOK)
    async with agent_of(inn.stdio(), on_question=never) as agent:
        await first(await (session := await agent.session()).send("Go."), "question")
        assert (await session.cancel()).outcome == "cancelled"
        await until(lambda: inn.heard("notifications/cancelled"))


async def test_a_newer_server_takes_each_answer_from_a_new_agent(provider, agent_of, sdk_url):
    seen = provider.script(call("mcp__inn__party"), "Done.")
    result = await agent_of({"url": sdk_url}).run("Go.")
    for text in (ADA, '{"cake": true}'):
        result = await go_on(agent_of({"url": sdk_url}), result, text)
    assert (result.outcome, "Ada, cake True" in seen[-1].results[0]) == ("completed", True)


async def test_a_newer_server_that_has_restarted_is_asked_from_the_start(provider, agent_of):
    seen = provider.script(BOOK, "Done.")
    await go_on(agent_of(ON_STDIO), await agent_of(ON_STDIO).run("Go."), ADA)
    assert "2 for Ada" in seen[-1].results[0]


async def test_a_call_that_stopped_after_its_answer_was_sent_does_not_run_again(provider, agent_of, sdk_url):
    class Crash(Extension):
        async def around_call(self, turn, call, proceed):
            await proceed()
            raise EndTurn(Ending("suspended"))

    seen = provider.script(BOOK, "Done.")
    stopped = await agent_of({"url": sdk_url}, on_question=lambda _: ADA, extensions=[Crash()]).run("Go.")
    async with agent_of({"url": sdk_url}) as agent:
        await (await (await agent.session(stopped.session_id)).resume())
    assert seen[-1].results[0].startswith("[outcome unknown]")


@pytest.mark.parametrize("named", [{}, {"transport": "sse"}])
async def test_the_older_transport_carries_calls_and_forms(run, sse_url, named):
    [result] = await run(BOOK, mcp={"inn": {"url": sse_url} | named}, on_question=lambda _: ADA)
    assert result.output == "2 for Ada"


async def test_resources_are_offered_once_a_newer_server_announces_some():
    read = [call("mcp__inn__read_resource", uri=f"menu://{each}") for each in ("today", "on/Friday", "none")]
    (model := ScriptedModel(call("mcp__inn__grow"), call("mcp__inn__list_resources"), *read, "Done.")).allow_rewrite()
    events = await collect(Agent(model, mcp={"inn": ON_STDIO}, permissions="full").stream("Go."))
    _, listed, today, friday, missing = of_type(events, "tool_finished")
    assert "mcp__inn__read_resource" not in model.requests[0].tools
    assert [json.loads(line)["name"] for line in listed.output.splitlines()] == ["dish", "soup"]
    assert (today.output, friday.output, missing.is_error) == ("Soup.", "Fish on Friday.", True)


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_members_form_is_passed_up(provider, agent_of, inn, is_remote):
    seen, task = provider.script(BOOK, "Booked."), call("delegate", task="Book.", member="host")
    host = agent_of(inn.stdio(), **({} if is_remote else {"store": None}))
    async with served(host) if is_remote else contextlib.nullcontext() as api:
        member = Member(url=api.url, headers=bearer("alice")) if api else Member(agent=host)
        async with Agent(ScriptedModel(task, then="Done."), members={"host": member}, permissions="full") as agent:
            assert (parked := await agent.run("Go.")).questions[0].schema == FORM
            assert (await go_on(agent, parked, ADA)).outcome == "completed"
    assert ACCEPTED in seen[-1].results[0]
