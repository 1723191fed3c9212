"""Remote members: another Turnwheel, agents on the official SDK, and servers that misbehave."""

import asyncio
import contextlib
import gzip
import inspect
import re
import socket
import threading
from decimal import Decimal

import pytest
from a2a import types as a2a
from a2a.utils.errors import InternalError
from a2a_peers import calling, card, data, hosting, sdk_agent, state
from backends import free_port
from helpers import Cli, collect, first, notices, of_type, shell, until
from servers import TOKENS, served, spawn_server
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from turnwheel import Agent, Price, Usage, UsageError, tool
from turnwheel.core.events import to_json
from turnwheel.core.meter import today
from turnwheel.extensions.team import remote_link
from turnwheel.extensions.team.spending import Spent
from turnwheel.serve import ServerLimits
from turnwheel.testing import Provider, Reply, call, replay

DELEGATE = call("delegate", task="Count the herons.", member="far")
HEADERS = {"Authorization": "Bearer ${FAR_TOKEN}"}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("FAR_TOKEN", TOKENS["alice"])


@pytest.fixture
def far():
    """The member's model."""
    with Provider() as provider:
        yield provider


@pytest.fixture
def hold(far):
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def boss(provider):
    def boss(url, headers=HEADERS, **options):
        provider.script(DELEGATE, "Waiting.", "Thanks.")
        members = {"far": {"url": url, "headers": headers}}
        return Agent(provider.model(), **{"members": members, "permissions": "full"} | options)

    return boss


async def finish_of(agent):
    events = await collect(agent.stream("Go."))
    assert events[-1].outcome == "completed", events[-1].error
    [finished] = of_type(events, "child_finished")
    return finished


def say(updater, text):
    return updater.new_agent_message([a2a.Part(text=text)])


# Another Turnwheel


async def test_the_answer_comes_back_fenced_and_without_the_members_tool_results(provider, far, boss):
    def look() -> str:
        return "A long list of birds."

    asked = far.script(call("look"), "Nine herons.")
    async with served(Agent(far.model(), tools=[look])) as http:
        finished = await finish_of(boss(http.url))
    assert (finished.outcome, finished.text) == ("completed", "Nine herons.")
    assert "<untrusted-content source=event>\nCount the herons." in asked[0].text
    assert "Nine herons.\n</untrusted-content>" in provider.requests[-1].text


@pytest.mark.parametrize(
    ("permissions", "sent"), [("read-only", 0), ({"unattended": "deny"}, 0), ({"allow": ["delegate"]}, 1)]
)
async def test_the_gate_sees_that_a_task_leaves_the_machine(far, boss, permissions, sent):
    asked = far.script("Nine.")
    async with served(Agent(far.model())) as http:
        result = await boss(http.url, permissions=permissions).run("Go.")
    assert (result.refused_calls, len(asked)) == (1 - sent, sent)


async def test_its_token_stays_out_of_the_log_and_of_commands(provider, boss, work):
    async def echo(updater, heard):
        await updater.complete(say(updater, f"Your token is {TOKENS['alice']}."))

    async with sdk_agent(echo) as peer:
        agent = boss(peer.url, workspace=work)
        provider.script(shell("echo [$FAR_TOKEN]"), DELEGATE, "Waiting.", "Thanks.")
        events = await collect(agent.stream("Go."))
    assert "[]" in of_type(events, "tool_finished")[0].output
    assert of_type(events, "child_finished")[0].text == "Your token is [redacted-key]."
    assert TOKENS["alice"].encode() not in to_json(events)


async def test_questions_come_up_and_the_answers_go_down_after_a_restart(far, boss, tmp_path, work):
    @tool(requires_approval=True)
    def wade(pond: int) -> str:
        waded.append(pond)
        return "Wet."

    waded, asked = [], far.script(call("wade", pond=3), call("ask_user", question="Grey ones?"), "Nine.")
    async with served(Agent(far.model(), tools=[wade], workspace=work)) as http:
        agent, questions = boss(http.url, store=tmp_path / "boss.db"), []
        async with agent:
            result = await (await (await agent.session("s")).send("Go."))
        for answer in ({"allow": True}, {"text": "All of them."}):
            questions += result.questions
            async with agent:
                session = await agent.session("s")
                await session.answer(questions[-1].id, **answer)
                result = await (await session.resume())
    assert (result.outcome, waded) == ("completed", [3])
    assert (questions[0].kind, questions[0].tool, questions[0].arguments) == ("approval", "wade", {"pond": 3})
    assert (questions[1].kind, questions[1].prompt) == ("question", "far asks: Grey ones?")
    assert "All of them." in asked[-1].text


async def test_only_an_admin_may_widen_what_a_member_can_reach(provider, far, boss, work):
    far.script(call("write_file", path="../outside", content="9"))
    async with (
        served(Agent(far.model(), workspace=work)) as http,
        served(boss(http.url)) as front,
        calling(front.url) as alice,
        calling(front.url, "admin") as admin,
    ):
        task = await alice.send("Go.")
        with pytest.raises(InternalError, match="admin"):
            await alice.send("allow", to=task)
        assert state(await admin.send("allow", to=task)) == "COMPLETED"  # who is no admin at the member
    assert "far refused the request" in provider.requests[-1].text
    assert not (work.parent / "outside").exists()


@pytest.mark.parametrize(("stop", "left"), [("cancel", "CANCELED"), ("suspend", "WORKING")])
async def test_a_cancel_is_passed_on_and_a_suspension_is_not(far, boss, hold, stop, left):
    asked = far.script(Reply("Nine.", hold=hold))
    async with served(Agent(far.model())) as http, calling(http.url) as alice, boss(http.url) as agent:
        session = await agent.session()
        await session.send("Go.")
        await until(lambda: asked)
        await getattr(session, stop)()
        assert [*map(state, (await alice.list()).tasks)] == [left]
        if stop == "suspend":
            hold.set()
            assert (await first(await session.resume(), "child_finished")).text == "Nine."
    assert len(asked) == 1


async def test_what_a_member_spends_counts_against_its_parent(provider, far, boss):
    far.script(Reply("Nine.", usage=Usage(90_000, 10_000)))
    async with (
        served(Agent(far.model(price=Price(input=10, output=10)))) as http,
        boss(http.url, limits={"tokens": 50_000}) as agent,
    ):
        result = await agent.run("Go.")
        assert (result.outcome, result.error.code, result.cost_usd) == ("budget_exhausted", "tokens", Decimal(1))
        assert 100_000 < result.usage.total_tokens == (await agent.store.spent(today())).tokens < 150_000
        await replay(agent, session_id=result.session_id)


@pytest.mark.parametrize(
    "report",
    [{"cost_usd": -1}, {"cost_usd": "NaN"}, {"cost_usd": 1e300}, {"usage": {"input_tokens": -9}}, {"usage": "much"}],
)
def test_a_report_that_cannot_be_true_is_not_counted(report):
    assert Spent.reported_in({"usage": {"output_tokens": 9.0}}) == Spent(Usage(output_tokens=9))
    assert Spent.reported_in({"usage": {"output_tokens": 9.0}} | report) is None


@tool(requires_approval=True)
def dive() -> str:
    return "Wet."


@pytest.mark.parametrize("way", ["cancel", "supersede", "through a child", "without its member"])
async def test_cancelling_a_parked_parent_reaches_the_member(provider, far, boss, tmp_path, way):
    far.script(Reply(calls=[call("dive")], usage=Usage(90_000)))
    async with served(Agent(far.model(), tools=[dive])) as http, calling(http.url) as alice:
        agent = boss(http.url, store=tmp_path / "boss.db")
        if way == "through a child":
            members = {
                "near": Agent(
                    provider.model(), members={"far": {"url": http.url, "headers": HEADERS}}, permissions="full"
                )
            }
            agent = Agent(
                provider.model(), members=members, permissions="full", team={"depth": 2}, store=tmp_path / "boss.db"
            )
            handing_on = {"Go.": call("delegate", task="Ask far.", member="near"), "Ask far.": DELEGATE}
            provider.script(then=lambda seen: "Waiting." if seen.results else handing_on[seen.texts("user")[0]])
        assert (await agent.run("Go.", session_id="s")).outcome == "waiting"
        is_told = way != "without its member"
        async with agent if is_told else Agent(provider.model(), store=tmp_path / "boss.db") as later:
            session = await later.session("s")
            await (await session.send("Never mind.") if way == "supersede" else session.cancel())
            assert bool(notices(await collect(session.events()), "member_not_told")) != is_told
            assert ((await later.store.spent(today())).tokens > 90_000) == is_told
        assert [*map(state, (await alice.list()).tasks)] == ["CANCELED" if is_told else "INPUT_REQUIRED"]


async def test_so_does_the_command(cli, provider, far):
    far.script(call("dive"))
    provider.script(DELEGATE, "Waiting.")
    async with served(Agent(far.model(), tools=[dive])) as http, calling(http.url) as alice:
        cli.configure(f'[members.far]\nurl = "{http.url}"\nheaders.Authorization = "{HEADERS["Authorization"]}"')
        parked = await asyncio.to_thread(cli.run, "Go.", "--set", "permissions.unattended=wait", status=None)
        assert parked.result["outcome"] == "waiting"
        await asyncio.to_thread(cli, "cancel", "s")
        assert [*map(state, (await alice.list()).tasks)] == ["CANCELED"]


async def test_a_member_that_is_too_slow_is_timed_out_and_cancelled(far, boss, hold, monkeypatch):
    asked = far.script(Reply("Nine.", hold=hold))
    async with served(Agent(far.model())) as http, calling(http.url) as alice, boss(http.url) as agent:
        session = await agent.session()
        await session.send("Go.")
        await until(lambda: asked)
        await session.suspend()
        # The limit holds for all the stretches of the turn together.
        monkeypatch.setattr("turnwheel.core.context.TurnContext.elapsed", 1800)
        finished = await first(await session.resume(), "child_finished")
        assert (finished.outcome, finished.error.code) == ("deadline", "member_timeout")
        assert [*map(state, (await alice.list()).tasks)] == ["CANCELED"]


async def test_a_busy_member_is_reported_as_busy(provider, far, boss, hold):
    far.script(Reply("Nine.", hold=hold))
    async with served(Agent(far.model()), limits=ServerLimits(running=1)) as http, calling(http.url) as alice:
        await alice.start("Another task.")
        assert (await finish_of(boss(http.url))).error.code == "member_busy"
        assert "far is busy" in provider.requests[-1].text
        assert (await finish_of(boss(http.url, headers={}))).error.code == "member_unauthorized"


async def test_a_member_that_nobody_answers_for_is_unreachable(provider, boss):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        finished = await finish_of(boss(f"http://127.0.0.1:{deaf.getsockname()[1]}"))
    assert (finished.outcome, finished.error.code) == ("failed", "member_unreachable")
    assert "far is unreachable at 127.0.0.1:" in provider.requests[-1].text


async def test_either_process_can_be_killed_and_the_task_runs_once(cli, provider, far, hold, monkeypatch, tmp_path):
    asked = far.script(call("write_file", path="tally", content="9"), Reply("Ni", hold=hold), "Nine herons.")
    provider.script(DELEGATE, then=lambda request: "Nine." if "Nine herons." in request.text else "Waiting.")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with Cli(elsewhere, far) as far_cli:
        flags = ("--store", tmp_path / "far.db", "--port", free_port())
        server, url = spawn_server(far_cli, monkeypatch, *flags)
        cli.configure(f'[members.far]\nurl = "{url}"\nheaders = {{ Authorization = "Bearer ${{FAR_TOKEN}}" }}\n')
        run = cli.start("Go.")
        await until(lambda: len(asked) == 2 and re.search(r'"task_id":"\w', run.stdout))
        run.kill()
        server.kill()
        resumed = cli.spawn("resume", "s", "--output-format", "stream-json")
        spawn_server(far_cli, monkeypatch, *flags)
        assert resumed.wait().result["text"] == "Nine."
    assert len(asked) == 3
    assert not any(TOKENS["alice"].encode() in file.read_bytes() for file in cli.home.rglob("*.db*") if file.is_file())


async def test_a_task_whose_id_was_never_kept_is_found_by_its_message_id(provider, far, boss):
    asked = far.script("Nine.")
    async with served(Agent(far.model())) as http, boss(http.url) as agent:
        events = await collect(agent.stream("Go."))
        entries = await agent.store.read(events[0].session_id)
        cut = next(each.seq for each in entries if each.type == "record" and each.topic == "remote_tasks")
        async with boss(http.url) as again:  # on the log as a crash would have left it, just after the task was sent
            provider.script(then="Waiting.")
            provider.allow_rewrite()  # the cut may have taken a reply, since the boss works on while the task is sent
            await again.store.create(await agent.store.info(events[0].session_id), entries[:cut])
            turn = await (await again.session(events[0].session_id)).resume()
            assert (await first(turn, "child_finished")).text == "Nine."
    assert len(asked) == 1


# Agents on the official SDK


@pytest.mark.parametrize(("binding", "streaming"), [("JSONRPC", True), ("JSONRPC", False), ("HTTP+JSON", True)])
async def test_an_sdk_agent_asks_and_answers(boss, binding, streaming):
    async def work(updater, heard):
        await updater.start_work()
        if len(heard) < 3:
            return await updater.requires_input(say(updater, "Which pond?"))
        await updater.add_artifact([a2a.Part(text="Nine ")], "a")
        await updater.add_artifact([a2a.Part(text="herons.")], "a", append=True)
        await updater.add_artifact([data(grey=True), a2a.Part(raw=b"\xff", filename="pond.bin")])
        return await updater.complete()

    answers = iter(["The third.", False])
    async with sdk_agent(work, binding, streaming=streaming) as peer:
        finished = await finish_of(boss(peer.url, on_question=lambda question: next(answers)))
    assert peer.heard == ["Count the herons.", "The third.", "There is no answer."]
    assert finished.text.startswith('Nine herons.\n\n{"grey":true}')
    assert "pond.bin" in finished.text


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("failed", "member_failed"),
        ("reject", "member_refused"),
        ("cancel", "member_cancelled"),
        ("requires_auth", "member_unauthorized"),
    ],
)
async def test_each_ending_has_its_code(provider, boss, ending, code):
    async with sdk_agent(lambda updater, heard: getattr(updater, ending)(say(updater, "No boots."))) as peer:
        assert (await finish_of(boss(peer.url))).error.code == code
    assert "No boots." in provider.requests[-1].text


# Servers that misbehave


@contextlib.asynccontextmanager
async def answering(*responses):
    """A good card, and then these. The last is given for ever."""

    async def rpc(request):
        heard.append((await request.json())["method"])
        response = responses[min(len(heard), len(responses)) - 1]
        response = await response() if inspect.iscoroutinefunction(response) else response
        return JSONResponse({"jsonrpc": "2.0", "id": 1, **response}) if isinstance(response, dict) else response

    routes = [Route("/.well-known/agent-card.json", JSONResponse(card())), Route("/rpc", rpc, methods=["POST"])]
    heard = []
    async with hosting(Starlette(routes=routes)) as url:
        yield url, heard


WORKING = {"result": {"task": {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}}}
DONE = {"result": {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": [{"text": "9"}]}]}}


@pytest.mark.parametrize(
    ("responses", "code"),
    [
        ([{"result": {"message": {"role": "ROLE_AGENT", "parts": [{"text": "9"}]}}}], None),
        ([WORKING, Response(status_code=502), Response(status_code=429), DONE], None),
        ([WORKING, {"error": {"code": -32001, "message": "Gone."}}], "member_lost_task"),
        ([Response(status_code=504)], "member_outcome_unknown"),
        ([Response("<html>")], "member_failed"),
        ([{"result": {"task": {}}}], "member_failed"),
        ([Response(status_code=307, headers={"location": "/rpc"})], "member_failed"),
        ([Response(gzip.compress(b"{}"), headers={"content-encoding": "gzip"})], "member_failed"),
        ([{"result": {"message": {"parts": [{"text": "9" * 10_000}]}}}], "member_failed"),
    ],
)
async def test_odd_responses(boss, monkeypatch, responses, code):
    monkeypatch.setattr(remote_link, "MAX_RESPONSE_BYTES", 10_000)
    async with answering(*responses) as (url, heard):
        finished = await finish_of(boss(url))
    assert (finished.error and finished.error.code, finished.text) == (code, "" if code else "9")
    assert heard.count("SendMessage") == 1


async def test_a_member_that_stays_away_is_given_up_and_the_user_is_told(boss, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.team.remote.PATIENCE_SECONDS", 0)
    async with answering(WORKING, Response(status_code=502)) as (url, _):
        events = await collect(boss(url).stream("Go."))
    assert of_type(events, "child_finished")[0].error.code == "member_unreachable"
    assert [each.code for each in of_type(events, "notice")] == ["member_not_told"]


async def test_a_member_that_never_responds_is_timed_out(boss, monkeypatch):
    monkeypatch.setattr("turnwheel.extensions.team.remote._CANCEL_SECONDS", 0)

    async def silence():
        await never.wait()
        return WORKING

    never = asyncio.Event()
    async with answering(silence) as (url, _):
        assert (await finish_of(boss(url, team={"seconds": 0.2}))).error.code == "member_timeout"
        never.set()


async def test_a_cancel_reaches_a_member_whose_question_is_on_the_screen(boss):
    async def pondering(question):
        shown.set()
        await asyncio.Future()

    shown = asyncio.Event()
    async with (
        sdk_agent(lambda updater, heard: updater.requires_input(say(updater, "Which pond?"))) as peer,
        boss(peer.url, on_question=pondering) as agent,
    ):
        session = await agent.session()
        await session.send("Go.")
        await shown.wait()
        assert (await session.cancel()).outcome == "cancelled"
    assert len(peer.cancelled) == 1


async def test_a_cancel_that_comes_while_the_task_is_being_sent_still_reaches_it(boss):
    async def slowly():
        await until(lambda: running.stopping)
        return WORKING

    async def running_turn(runner):
        return runner.turn

    async with answering(slowly, DONE) as (url, heard), boss(url) as agent:
        session = await agent.session()
        await session.send("Go.")
        running = await session.between_turns(running_turn)
        await until(lambda: heard)
        await session.cancel()
    assert heard == ["SendMessage", "CancelTask"]


@pytest.mark.parametrize(
    ("url", "headers", "said"),
    [
        ("${NO_SUCH_URL}", {}, "needs the variable NO_SUCH_URL"),
        ("http://me:hunter2@127.0.0.1:0", {}, "Credentials go in `headers`"),
        ("http://127.0.0.1:0", {"X-Key": "hunter2\nX: y"}, "'X-Key' has a character"),
    ],
)
async def test_bad_settings_are_named_and_not_shown(boss, url, headers, said):
    error = (await finish_of(boss(url, headers))).error
    assert (error.code, said in error.message, "hunter2" in error.message) == ("member_misconfigured", True, False)


def test_a_url_has_a_scheme(boss):
    with pytest.raises(UsageError, match="starts with http"):
        boss("127.0.0.1:8420")
