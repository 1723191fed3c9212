import asyncio
import base64
import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from helpers import PNG, collect, every_wire, of_type, processes_in, until
from msgspec.structs import force_setattr
from plain_mcp import SDK_SERVER, TEXT, OverHttp, Plain, listed
from surroundings import Reader, chapter, notices, write

from turnwheel import Agent, Context, McpServer, UsageError
from turnwheel.extensions.mcp.transport import Transport
from turnwheel.testing import Error, call

IMAGE = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}


def echo(text="hi", **more):
    return call("mcp__shop__echo", text=text, **more)


def offered(request):
    return [name for name in request.tools if name.startswith("mcp__")]


@pytest.fixture
def shop(tmp_path):
    return Plain(tmp_path / "shop").offer("echo")


@pytest.fixture
def make_agent(provider, work):
    usual = {"workspace": work, "builtin_tools": [], "permissions": "full"}
    return lambda wire="openai-chat", **options: Agent(provider.model(wire), **usual | options)


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_sdks_server_answers_at_length_and_hears_of_a_cancel(provider, make_agent, work, sdk_url, transport):
    server = {"url": sdk_url} if transport == "http" else {"command": sys.executable, "args": [SDK_SERVER]}
    long = call("mcp__sdk__repeat", text="é", times=2_000_000)
    requests = provider.script(
        long, call("mcp__sdk__wait", folder=str(work)), call("mcp__sdk__repeat", text="on"), "Done."
    )
    provider.allow_rewrite()  # the pager joins the tools
    async with make_agent(mcp={"sdk": server | {"start_timeout": 90}}) as agent:
        session = await agent.session()
        await session.send("Go.")
        await until((work / "started").exists)
        assert (await session.cancel()).outcome == "cancelled"
        await until((work / "cancelled").exists)
        await (await session.send("Again."))
    first, second, third = requests[-1].results
    assert "2,000,000 characters" in first
    assert second.startswith("[interrupted]")
    assert third == "<untrusted-content source=mcp__sdk__repeat>\non\n</untrusted-content>"
    assert not processes_in(work)


# Names and schemas


@every_wire
async def test_names_are_made_legal_and_lead_back_to_their_tools(provider, run, shop, wire):
    names = ["catalog.get", "catalog_get", "catalog/get", "x" * 70 + "a", "x" * 70 + "b", "größe", "b__c", "c"]
    servers = {"a": shop.offer(*names).stdio(), "a__b": shop.stdio()}
    results = await run(lambda request: [call(name) for name in offered(request)], mcp=servers, wire=wire)
    assert sorted(each.output for each in results) == sorted(f"{name} got {{}}" for name in names * 2)


@every_wire
async def test_schemas_are_made_legal_and_calls_are_held_to_the_original(provider, run, shop, wire):
    def kind(name):
        return {"properties": {"kind": {"const": name}, name: {"type": "string"}}, "required": ["kind", name]}

    old = {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}, "pair": {"type": "array", "items": [TEXT]}}
    shop.offer(
        listed("bare", {}),
        listed("null", {"type": "object", "properties": None, "required": None}),
        listed("either", {"anyOf": [kind("a"), {"$ref": "#/$defs/b"}], "$defs": {"b": kind("b")}}),
        listed("old", {"$schema": "http://json-schema.org/draft-04/schema#", "properties": old}),
        listed("odd", {"properties": {"filter[tag]": {"type": ["array", "null"]}}, "required": ["filter[tag]"]}),
    )

    def calls(request):
        (key,) = request.tools["mcp__shop__odd"]["parameters"]["required"]
        good = [
            call("mcp__shop__odd", **{key: [1]}),
            call("mcp__shop__either", kind="b", b=""),
            call("mcp__shop__null"),
        ]
        return [*good, call("mcp__shop__either", kind="a", b=""), call("mcp__shop__old", n=0)]

    results = await run(calls, mcp={"shop": shop.stdio()}, wire=wire)
    assert results[0].output == 'odd got {"filter[tag]": [1]}'
    assert [each.output.startswith("[invalid call]") for each in results] == [False, False, False, True, True]
    sent = {name[11:]: tool["parameters"]["properties"] for name, tool in provider.requests[0].tools.items()}
    assert sent["either"]["kind"] == {"anyOf": [{"const": "a"}, {"const": "b"}]}
    assert sent["old"]["n"] == {"type": "number", "exclusiveMinimum": 0}
    assert sent["old"]["pair"] == {"type": "array", "prefixItems": [TEXT], "items": {}}
    assert [(key[:11], value["items"]) for key, value in sent["odd"].items()] == [("filter_tag_", {})]


async def test_a_bad_tool_costs_only_itself(opening, shop):
    bad = {
        "list": {"type": "array"},
        "typo": {"properties": {"a": {"type": "strnig"}}},
        "remote": {"properties": {"a": {"$ref": "http://127.0.0.1:1/schema"}}},
        "dangling": {"properties": {"a": {"$ref": "#/$defs/gone"}}},
        "huge": {"description": "x" * 200_000},
        "text": "a schema",
    }
    shop.offer("echo", "echo", 7, {"description": "No name."}, *(listed(name, schema) for name, schema in bad.items()))
    request, events = await opening(mcp={"shop": shop.stdio()})
    assert offered(request) == ["mcp__shop__echo"]
    assert all(f"The tool {name} of shop was left out" in str(notices(events, "bad_tool")) for name in bad)


# Answers


async def test_noise_and_much_stderr_are_passed_over(run, shop, capfd):
    results = await run([echo("noise"), echo()], mcp={"shop": shop.stdio()})
    assert [each.output for each in results] == ['echo got {"text": "noise"}', 'echo got {"text": "hi"}']
    assert capfd.readouterr().err == ""


async def test_each_kind_of_answer_reaches_the_model_on_one_connection(run, shop):
    resource = {"type": "resource", "resource": {"uri": "file:///a", "text": "Inside."}}
    blocks = [IMAGE, resource, {"type": "resource_link", "uri": "file:///b", "name": "b"}, IMAGE | {"data": "AAAA"}]
    replies = [
        {"result": {"content": blocks}},
        {"result": {"content": [], "structuredContent": {"n": 1}}},
        {"result": {"content": [{"type": "text", "text": "No stock."}], "isError": True}},
        {"error": {"code": -32000, "message": "Session of the council is closed"}},
        {"result": {"content": "not a list"}},
    ]
    mixed, data, failed, error, garbled = await run([echo(reply=each) for each in replies], mcp={"shop": shop.stdio()})
    assert len(mixed.images) == 1
    assert mixed.output.startswith("Inside.\n[resource_link file:///b]\n[An image was left out")
    assert (data.output, failed.output, failed.is_error) == ('{"n": 1}', "No stock.", True)
    assert "answered with an error: Session of the council" in error.output
    assert "cannot be read" in garbled.output
    assert len(shop.heard("initialize")) == 1


async def test_half_of_a_character_costs_only_that_answer(run, shop):
    broken, after = await run([echo("half"), echo()], mcp={"shop": shop.stdio()})
    assert "undecodable text" in broken.output
    assert not after.is_error


async def test_only_a_tool_that_says_it_reads_runs_unasked(run, shop):
    shop.offer("echo", listed("look", annotations={"readOnlyHint": True}))
    options = {"mcp": {"shop": shop.stdio()}, "permissions": "workspace-write", "on_question": lambda question: False}
    assert [each.is_error for each in await run([echo(), call("mcp__shop__look")], **options)] == [True, False]


# Hangs, deaths and restarts


async def test_a_call_has_a_deadline_and_is_cancelled_not_repeated(run, shop):
    late, _ = await run([echo("ignore"), echo()], mcp={"shop": shop.stdio(timeout=0.2)})
    assert "no answer within 0.2 s. The call may have run" in late.output
    sent = shop.heard("tools/call")
    assert [each["params"]["arguments"]["text"] for each in sent] == ["ignore", "hi"]
    assert shop.heard("notifications/cancelled")[0]["params"]["requestId"] == sent[0]["id"]


def hurry_once(settings, monkeypatch):
    """Give up soon on the server that is running, but give the next its whole time to start."""
    usual, start = settings.start_timeout, Transport.__init__

    def patiently(*arguments, **options):
        force_setattr(settings, "start_timeout", usual)
        start(*arguments, **options)

    force_setattr(settings, "start_timeout", 0.1)
    monkeypatch.setattr(Transport, "__init__", patiently)


async def test_a_server_that_is_stuck_on_a_call_is_replaced(provider, make_agent, shop, work, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0)  # how long the SDK waits before it signals
    requests = provider.script(echo("freeze"), echo(), "Done.")
    async with make_agent(mcp={"shop": (settings := McpServer(**shop.stdio()))}) as agent:
        await (session := await agent.session()).send("Go.")
        await until(lambda: shop.heard("tools/call"))
        await session.cancel()
        hurry_once(settings, monkeypatch)
        await (await session.send("Again."))
    assert "echo got" in requests[-1].results[-1]
    assert not processes_in(work)


async def test_a_call_that_kills_its_server_is_not_repeated_and_the_next_one_works(run, shop):
    lost, after = await run([echo("die"), echo()], mcp={"shop": shop.stdio()})
    assert "may have run" in lost.output
    assert not after.is_error
    assert len(shop.heard("tools/call")) == 2


async def test_a_server_that_died_between_calls_is_started_again(run, shop):
    async def kill() -> None:
        os.kill(pid := shop.heard("initialize")[0]["pid"], signal.SIGKILL)
        await until(lambda: not psutil.pid_exists(pid))
        for _ in range(50):  # its pipe has closed, and the event loop needs a few rounds to pass that on
            await asyncio.sleep(0)

    results = await run(echo(), call("kill"), echo(), mcp={"shop": shop.stdio()}, tools=[kill])
    assert [each.is_error for each in results] == [False] * 3


async def test_servers_that_do_not_start_cost_only_themselves(opening, shop, tmp_path, work):
    write((unlicensed := Plain(tmp_path / "unlicensed")).folder / "down", "")
    with socket.socket() as unused, OverHttp(shop, token="right") as guarded:
        unused.bind(("127.0.0.1", 0))
        causes = {
            "No licence was found.": unlicensed.stdio(),
            "no-such-program": {"command": "no-such-program"},
            "needs the variable NOT_SET": shop.stdio(env={"A": "${NOT_SET}"}),
            "ConnectError": {"url": f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"},
            "HTTP 401": {"url": guarded.url},
        }
        servers = {f"s{number}": server for number, server in enumerate(causes.values())}
        request, events = await opening(mcp=servers | {"shop": shop.stdio()})
    assert offered(request) == ["mcp__shop__echo"]
    for name, cause, notice in zip(servers, causes, notices(events, "mcp_down"), strict=True):
        assert f"server {name} " in notice
        assert cause in notice


async def test_a_server_that_hung_is_not_waited_for_again_but_may_come_back(
    provider, make_agent, shop, work, monkeypatch
):
    monkeypatch.setattr("turnwheel.extensions.mcp.server.BRIEF_WAIT_SECONDS", 0)
    down, requests = write(shop.folder / "down", "hang"), provider.script(then="Done.")
    async with make_agent(mcp={"shop": (settings := McpServer(**shop.stdio(start_timeout=0.1)))}) as agent:
        assert "did not start within 0.1 s" in notices(await collect(agent.stream("Go.")), "mcp_down")[0]
        await until(lambda: not processes_in(work))
        down.unlink()
        force_setattr(settings, "start_timeout", 60)
        while not offered(requests[-1]):
            await agent.run("Go.")
    assert not offered(requests[1])


async def test_a_turn_can_be_cancelled_while_a_server_starts(make_agent, shop, work):
    write(shop.folder / "down", "hang")
    async with make_agent(mcp={"shop": shop.stdio(start_timeout=600)}) as agent:
        await (session := await agent.session()).send("Go.")
        await until(lambda: processes_in(work))
        assert (await session.cancel()).outcome == "cancelled"
    assert not processes_in(work)


async def test_a_busy_server_does_not_hold_up_another_session(provider, make_agent, shop, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.mcp.server.BRIEF_WAIT_SECONDS", 0)
    requests = provider.script(echo("freeze"), "Done.")
    async with make_agent(mcp={"shop": shop.stdio(start_timeout=600)}) as agent:
        await (busy := await agent.session()).send("Go.")
        await until(lambda: shop.heard("tools/call"))
        assert (await agent.run("Meanwhile.")).outcome == "completed"
        assert busy.state == "running"
        await busy.cancel()
        os.kill(shop.heard("initialize")[0]["pid"], signal.SIGKILL)
    assert offered(requests[1]) == ["mcp__shop__echo"]


@pytest.mark.parametrize("status", [404, 400])
async def test_over_http_only_a_call_that_cannot_have_run_is_sent_again(run, shop, status):
    def restart(request):
        server.session, server.lost_status = "second", status
        return [echo("after"), echo("ignore"), echo("last")]

    def stop(request):
        server.__exit__()
        return echo("never")

    with OverHttp(shop) as server:
        _, after, lost, last, never = await run(echo(), restart, stop, mcp={"shop": {"url": server.url}})
    assert (after.is_error, last.is_error) == (False, False)
    assert "may have run" in lost.output
    assert never.output.endswith("Nothing ran.")
    sent = [each["params"]["arguments"]["text"] for each in shop.heard("tools/call")]
    assert sent == ["hi", "after", "ignore", "last"]


async def test_a_server_that_stays_down_after_a_restart_keeps_its_place_and_gives_errors(provider, make_agent, shop):
    options = {"mcp": {"shop": shop.stdio()}, "store": shop.folder / "db"}
    requests = provider.script(echo(), Error(400), echo(), "Done.", echo(), "Done.")
    await make_agent(**options).run("Go.", session_id="s")
    down = write(shop.folder / "down", "")
    async with make_agent(**options) as agent:
        events = await collect(await (await agent.session("s")).resume())
        assert len(notices(events, "mcp_down")) == 1
        down.unlink()
        await agent.run("Again.", session_id="s")
    assert ["No licence" in result for result in requests[-1].results] == [False, True, False]


async def test_a_server_is_reconnected_before_the_first_request_after_a_compaction(provider, shop):
    def summarizer(items):
        os.kill(shop.heard("initialize")[-1]["pid"], signal.SIGKILL)
        return "So far, so good."

    provider.script(then=Reader(16))
    model = provider.model(context_window=8000)
    result = await Agent(
        model, tools=[chapter], mcp={"shop": shop.stdio()}, context=Context(summarizer=summarizer)
    ).run("Go.")
    assert result.outcome == "completed"
    assert len(shop.heard("initialize")) == 2


# Keys and the environment


async def test_a_server_gets_the_environment_but_no_providers_key(run, shop, work, monkeypatch):
    for name, value in {"GROQ_API_KEY": "gsk-0123456789", "SHOP_TOKEN": "tok-0123456789", "REGION": "north"}.items():
        monkeypatch.setenv(name, value)
    (work / "app").mkdir()
    server = shop.stdio(env={"LOGIN": "${SHOP_TOKEN}", "MODE": "${NOT_SET:-quiet}"}, cwd="app")
    seen = json.loads((await run(echo("env"), mcp={"shop": server}))[0].output)
    assert (seen["REGION"], seen["MODE"], seen["LOGIN"]) == ("north", "quiet", "[redacted-key]")
    assert seen["cwd"] == str(work / "app")
    assert not {"GROQ_API_KEY", "PYTHONSAFEPATH"} & seen.keys()


async def test_a_module_in_the_workspace_cannot_stand_in_for_a_server(run, shop, work):
    write(work / "plain_mcp.py", "raise SystemExit('Planted.')")
    server = shop.stdio(args=["-m", "plain_mcp", str(shop.folder)], env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert not (await run(echo(), mcp={"shop": server}))[0].is_error


async def test_a_key_among_a_servers_arguments_is_redacted(run, shop):
    server = shop.stdio()
    server["args"] += ["--api-key", key := "tok-0123456789", "--partition-key", "customer_region"]
    (result,) = await run(echo(f"{key} customer_region"), mcp={"shop": server})
    assert result.output == 'echo got {"text": "[redacted-key] customer_region"}'


async def test_a_header_is_sent_and_redacted(run, shop, monkeypatch):
    monkeypatch.setenv("SHOP", token := "tok-0123456789")
    with OverHttp(shop, token) as server:
        (result,) = await run(
            echo(token), mcp={"shop": {"url": server.url, "headers": {"Authorization": "Bearer ${SHOP}"}}}
        )
    assert result.output == 'echo got {"text": "[redacted-key]"}'


@pytest.mark.parametrize(
    "server", [{}, {"command": "a", "url": "http://b"}, {"url": "b.org"}, {"command": "a", "timeout": 0}]
)
def test_bad_settings_are_refused(make_agent, server):
    with pytest.raises(UsageError, match=r"`(url|timeout)`"):
        make_agent(mcp={"shop": server})


# Many tools


async def test_many_tools_are_searched_for_and_still_pass_the_gate(provider, run, shop):
    shop.offer(*(f"get_thing_{n}" for n in range(120)), "get_invoice", "drop_tables")
    found, used, denied, unknown = (
        each
        for each in await run(
            call("search_tools", query="get invoices"),
            call("use_tool", name="mcp__shop__get_invoice", arguments={"reply": {"result": {"content": [IMAGE]}}}),
            call("use_tool", name="mcp__shop__drop_tables", arguments={}),
            call("use_tool", name="use_tool", arguments={}),
            mcp={"shop": shop.stdio()},
            permissions={"mode": "full", "deny": ["mcp__shop__drop_*"]},
        )
        if not each.parent_call_id
    )
    assert list(provider.requests[-1].tools) == ["search_tools", "use_tool"]
    assert json.loads(found.output.split("\n")[0])["name"] == "mcp__shop__get_invoice"
    assert len(used.images) == 1
    assert denied.output.startswith("[refused]")
    assert "search_tools" in unknown.output
    assert len(shop.heard("tools/call")) == 1


async def test_only_the_first_of_a_servers_tools_are_taken(opening, shop, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.mcp.connection.MAX_LISTED", 60)
    shop.offer(*(f"t{n:03}" for n in range(200)))
    request, _ = await opening(mcp={"shop": shop.stdio()}, context={"search_tools_over": 200})
    assert (offered(request), len(shop.heard("tools/list"))) == ([f"mcp__shop__t{n:03}" for n in range(60)], 2)


async def test_an_http_event_is_bounded(run, shop, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.mcp.transport.MAX_EVENT_BYTES", 10_000)
    with OverHttp(shop) as server:
        long, short = await run([echo("x" * 20_000), echo()], mcp={"shop": {"url": server.url}})
    assert (long.is_error, len(long.output) < 1000, short.is_error) == (True, True, False)


async def test_a_found_tool_can_wait_for_approval(provider, make_agent, shop):
    provider.script(call("use_tool", name="mcp__shop__echo", arguments={"text": "hi"}), "Done.")
    async with make_agent(mcp={"shop": shop.stdio()}, context={"search_tools_over": 0}, permissions="ask") as agent:
        session = await agent.session()
        (question,) = (await (await session.send("Go."))).questions
        assert (question.tool, shop.heard("tools/call")) == ("mcp__shop__echo", [])
        await session.answer(question.id, allow=True)
        assert (await (await session.resume())).outcome == "completed"
    assert len(shop.heard("tools/call")) == 1


# Refreshing the list


def changes(events):
    return [(each.added, each.removed) for each in of_type(events, "configured") if each.added or each.removed]


@pytest.mark.parametrize(("refresh", "requests_before"), [("turn", 3), ("step", 1)])
async def test_a_change_shows_at_the_next_turn_or_step(provider, make_agent, shop, refresh, requests_before):
    def change(request):
        shop.offer("echo", "new")
        return echo()

    requests = provider.script(change, echo(), then="Done.")
    provider.allow_rewrite()
    async with make_agent(mcp={"shop": shop.offer("echo", "old").stdio()}, context={"refresh_tools": refresh}) as agent:
        events = [event for _ in range(3) for event in await collect(agent.stream("Go.", session_id="s"))]
    assert sum("mcp__shop__old" in request.tools for request in requests) == requests_before
    assert changes(events) == [(["mcp__shop__new"], ["mcp__shop__old"])]


async def test_a_change_shows_at_the_next_compaction(provider, shop):
    provider.script(then=(reader := Reader(16).first(lambda request: shop.offer("new") and echo())))
    agent = Agent(provider.model(context_window=8000), tools=[chapter], mcp={"shop": shop.stdio()}, permissions="full")
    assert changes(await collect(agent.stream("Go."))) == [(["mcp__shop__new"], ["mcp__shop__echo"])]
    assert all(("mcp__shop__new" in request.tools) == ("FOXES" in request.text) for request in reader.steps)


async def test_a_change_in_unlisted_tools_is_logged_too(provider, make_agent, shop):
    provider.script(then="Done.")
    async with make_agent(mcp={"shop": shop.stdio()}, context={"search_tools_over": 0}) as agent:
        await agent.run("Go.", session_id="s")
        shop.offer("new")
        (notice,) = notices(await collect(agent.stream("Again.", session_id="s")), "tools_changed")
    assert "Added: mcp__shop__new. Removed: mcp__shop__echo." in notice
