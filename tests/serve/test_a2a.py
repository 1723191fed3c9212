"""The server, as the official A2A client sees it."""

import asyncio
import contextlib
import subprocess
import sys
import threading

import pytest
from a2a import types as a2a
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a_peers import answer, calling, data, folded, hosting, state, words
from google.protobuf.json_format import MessageToDict, ParseDict
from helpers import HOLD, PNG, QUICK, collect, shell, until
from servers import TOKENS, served, spawn_server
from starlette.applications import Starlette
from starlette.routing import Mount

from turnwheel import Agent, Deny, Extension, Image, Limits, tool
from turnwheel.serve import Server, ServerLimits
from turnwheel.testing import Error, Reply, call

FENCE = "<untrusted-content source=event>\n"


@pytest.fixture
def serving(provider):
    @contextlib.asynccontextmanager
    async def serving(agent=None, **options):
        async with served(agent or Agent(provider.model()), **options) as http, calling(http.url) as alice:
            alice.http = http
            yield alice

    return serving


@pytest.fixture
def hold():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def deployer(provider):
    """An agent whose tool needs approval, and what that tool has done."""

    @tool(requires_approval=True)
    def deploy(to: str) -> str:
        deployed.append(to)
        return "Deployed."

    deployed = []
    return Agent(provider.model(), tools=[deploy]), deployed


async def test_the_card_is_public_complete_and_tells_no_secrets(provider, serving):
    agent = Agent(provider.model(), name="birds", version="2.1", description="Counts birds.", instructions="Hush.")
    async with serving(agent) as alice:
        response = await alice.http.get("/.well-known/agent-card.json", headers={"Authorization": ""})
        refused = await alice.http.post("/a2a", json={}, headers={"Authorization": "Bearer wrong"})
    validate_proto_required_fields(card := ParseDict(response.json(), a2a.AgentCard()))
    assert (card.name, card.version, card.description) == ("birds", "2.1", "Counts birds.")
    assert card.supported_interfaces[0].url == f"{alice.http.url}/a2a"
    assert "Hush" not in response.text
    assert refused.status_code == 401


async def test_it_can_be_mounted_under_a_prefix(provider):
    provider.script("Nine.")
    server = Server(Agent(provider.model()), tokens=TOKENS)
    outer = Starlette(routes=[Mount("/agents/birds", server)])
    async with server.lifespan(), hosting(outer) as url, calling(f"{url}/agents/birds") as alice:
        assert answer(await alice.send("Count.")) == "Nine."


def test_a_server_imports_the_sdk_only_for_a_call():
    code = (
        "import sys, turnwheel, turnwheel.serve as s; "
        "agent = turnwheel.Agent('openai:x', members={'far': {'url': 'http://127.0.0.1:1'}}); "
        "s.Server(agent, tokens={'a': 'b'}); assert 'a2a' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_context_is_a_session_and_a_task_is_a_turn(provider, serving):
    requests = provider.script("Nine.", "Four.")
    async with serving() as alice:
        herons = await alice.send("Herons?", message_id="m-1")
        egrets = await alice.send("Egrets?", context_id=herons.context_id)
        events = await alice.http.events(f"/sessions/{herons.context_id}")
        assert await alice.get(herons) == herons
        assert [words(each) for each in (await alice.get(herons, history_length=1)).history] == ["Nine."]
        assert not (await alice.get(herons, history_length=0)).history
    validate_proto_required_fields(herons)
    assert [(state(each), answer(each)) for each in (herons, egrets)] == [
        ("COMPLETED", "Nine."),
        ("COMPLETED", "Four."),
    ]
    assert [each.metadata["turn_id"] for each in (herons, egrets)] == list({each["turn_id"]: 0 for each in events})
    assert (herons.history[0].message_id, words(herons.history[0])) == ("m-1", "Herons?")
    assert "Nine." in requests[1].text


@pytest.mark.parametrize("context_id", ["", "my-own:1.0"])
async def test_a_message_id_is_an_idempotency_key(provider, serving, context_id):
    requests = provider.script("Nine.")
    async with serving() as alice:
        same = {"message_id": "m-1", "context_id": context_id}
        tasks = await asyncio.gather(*(alice.send("Count.", **same) for _ in range(4)))
        tasks.append(await alice.send("Count.", message_id="m-1", context_id=tasks[0].context_id))
        tasks.append(folded(await collect(alice.stream("Count.", **same))))
    assert all(task == tasks[0] for task in tasks)
    assert len(requests) == 1
    assert context_id in ("", tasks[0].context_id)


async def test_servers_of_two_folders_on_one_store_take_the_same_ids(provider, serving, tmp_path):
    provider.script(then="Done.")
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        async with serving(Agent(provider.model(), workspace=folder, store=tmp_path / "shared.db")) as alice:
            for context_id in ("", "c"):
                assert state(await alice.send("Go.", message_id="m", context_id=context_id)) == "COMPLETED"
    assert len(provider.requests) == 4


async def test_sending_a_queued_message_again_leaves_the_question_ahead_of_it_open(provider, serving, deployer, hold):
    requests = provider.script(Reply("Shipping.", [call("deploy", to="live")], hold=hold), "Shipped.", "Tidied.")
    async with serving(deployer[0]) as alice:
        asking = await alice.start("Ship.", context_id="c")
        await until(lambda: requests)
        queued = await alice.start("Tidy.", context_id="c", message_id="m")
        hold.set()
        await alice.until("INPUT_REQUIRED", asking)
        assert state(await alice.start("Tidy.", context_id="c", message_id="m")) == "SUBMITTED"
        assert answer(await alice.send("allow", to=asking)) == "Shipped."
        assert answer(await alice.until("COMPLETED", queued)) == "Tidied."


async def test_callers_have_only_their_own_tasks_and_contexts(provider, serving):
    requests = provider.script(then="Done.")
    async with serving() as alice, calling(alice.http.url, "bob") as bob, calling(alice.http.url, "admin") as admin:
        hers = await alice.send("A secret.", message_id="m", context_id="shared")
        for attempt in (bob.get(hers), bob.cancel(hers), collect(bob.subscribe(hers)), bob.send("Hi.", to=hers)):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        assert not (await bob.list(context_id=hers.metadata["session_id"])).tasks
        his = [await bob.send("Hi.", message_id="m", context_id=it) for it in ("shared", hers.metadata["session_id"])]
        assert {task.id for task in (await bob.list()).tasks} == {task.id for task in his}
        assert (await admin.list()).total_size == 3
        assert answer(await admin.get(hers)) == "Done."
    assert all("A secret." not in request.text for request in requests[1:])


@pytest.mark.parametrize(("name", "is_fenced"), [("alice", True), ("bob", False), ("admin", False)])
async def test_the_words_of_untrusted_callers_are_fenced(provider, serving, make_agent, name, is_fenced):
    requests = provider.script(call("ask_user", question="Which?"), "Done.")
    async with serving(make_agent(), trusted=["bob"]) as alice, calling(alice.http.url, name) as caller:
        task = await caller.send("Paint it.")
        assert state(await caller.send("Green.", to=task)) == "COMPLETED"
    assert [f"{FENCE}{said}" in requests[1].text for said in ("Paint it.", "Green.")] == [is_fenced] * 2


async def test_text_and_tool_results_stream_as_artifacts(provider, serving):
    def count(bird: str) -> dict:
        return {bird: 2**60 + 1}

    def photo() -> Image:
        return Image.from_bytes(PNG)

    provider.script(
        ["Let me look.", call("count", bird="heron"), call("photo"), call("missing")],
        Reply("Eight, I th", end="cut"),
        "Nine herons.",
    )
    async with serving(Agent(provider.model(retry=QUICK), tools=[count, photo])) as alice:
        updates = await collect(alice.stream("Count."))
        streamed, stored = folded(updates), await alice.get(updates[0].task)
    assert state(streamed) == state(stored) == "COMPLETED"
    assert updates[-1].HasField("status_update")
    assert updates[-2].artifact_update.last_chunk
    assert answer(streamed) == answer(stored) == "Nine herons."
    counted, picture, missing = stored.artifacts[1:]
    assert [each for each in streamed.artifacts if each.name != "answer"] == [counted, picture, missing]
    assert (counted.name, counted.parts[0].media_type) == ("count", "application/json")
    assert str(2**60 + 1) in words(counted)
    assert picture.parts[1].raw == PNG
    assert [each.metadata["is_error"] for each in (counted, missing)] == [False, True]


async def test_a_commands_output_streams_before_it_ends(provider, serving, make_agent, work):
    provider.script(shell(f"echo early; {HOLD}"), "Done.")
    async with serving(make_agent()) as alice:
        updates = []
        async for update in alice.stream("Go."):
            updates.append(update)
            if "early" in words(update.artifact_update.artifact):
                (work / "release").touch()
        assert folded(updates).artifacts[0] == (await alice.get(updates[0].task)).artifacts[1]


async def test_a_client_that_leaves_cancels_nothing_and_can_subscribe_again(provider, serving, hold):
    requests = provider.script(Reply("Nine herons.", hold=hold))
    async with serving(limits=ServerLimits(streams=1)) as alice:
        waiting = asyncio.create_task(alice.send("Count."))
        await until(lambda: requests)
        waiting.cancel()
        task, updates = await alice.until("WORKING"), []
        while not updates:
            with contextlib.suppress(errors.InternalError):  # until the server has let go of the first client
                async for update in alice.subscribe(task):
                    updates.append(update)
                    if answer_so_far := words(update.artifact_update.artifact):
                        assert answer_so_far in "Nine herons."
                        hold.set()
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await collect(alice.subscribe(task))
    assert (state(folded(updates)), answer(folded(updates))) == ("COMPLETED", "Nine herons.")


async def test_approvals_are_asked_one_at_a_time_and_a_retry_approves_no_other(provider, serving, deployer):
    agent, deployed = deployer
    requests = provider.script([call("deploy", to="test"), call("deploy", to="live")], "Half done.")
    async with serving(agent) as alice:
        task = folded(await collect(alice.stream("Ship.")))
        watcher = alice.subscribe(task)
        watched = [await anext(watcher)]
        asked = MessageToDict(task.status.message.parts[1].data)["question"]
        assert (state(task), asked["kind"], asked["arguments"]) == ("INPUT_REQUIRED", "approval", {"to": "test"})
        for unclear in ("Yes, but not today.", data(allow="true"), data(allow=True, question_id="another")):
            with pytest.raises(errors.InvalidParamsError):
                await alice.send(unclear, to=task)
        for retried in await asyncio.gather(*(alice.send("Allow", to=task, message_id="m-2") for _ in range(3))):
            assert state(retried) == "INPUT_REQUIRED"
        await alice.send("Allow", to=task, message_id="m-2")
        done = await alice.send("deny: it is Friday", to=task, context_id=task.context_id)
        assert state(folded(watched + await collect(watcher))) == "COMPLETED"
        assert await alice.send("Allow", to=task, message_id="m-2") == done
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await alice.send("More.", to=task)
    assert (done.id, answer(done), deployed) == (task.id, "Half done.", ["test"])
    assert f"{FENCE}it is Friday" in requests[1].text
    assert [words(each) for each in done.history][::2] == ["Ship.", "Allow", "deny: it is Friday"]


async def test_a_message_to_a_working_task_steers_it(provider, serving, hold):
    requests = provider.script(Reply("Red.", hold=hold), "Green.")
    async with serving() as alice:
        task = await alice.start("Paint.")
        await until(lambda: requests)
        with pytest.raises(errors.InvalidParamsError, match="another context"):
            await alice.start("Blue.", to=task, context_id="elsewhere")
        steered = await alice.start("Make it green.", to=task)
        assert (steered.id, words(steered.history[-1])) == (task.id, "Make it green.")
        hold.set()
        assert answer(await alice.until("COMPLETED", task)) == "Green."
        assert (await alice.list()).total_size == 1


async def test_cancel_ends_a_queued_task_alone_and_a_running_one_with_its_queue(provider, serving, hold):
    requests = provider.script(Reply("One", hold=hold))
    async with serving() as alice:
        running = await alice.start("First.", context_id="c")
        await until(lambda: requests)
        second, third = [await alice.start(text, context_id="c", message_id=text) for text in ("Second.", "Third.")]
        watchers = [alice.subscribe(each) for each in (second, third)]
        assert [state((await anext(each)).task) for each in watchers] == ["SUBMITTED"] * 2
        with pytest.raises(errors.UnsupportedOperationError, match="queued"):
            await alice.start("Also.", to=second)
        assert state(await alice.cancel(second)) == "CANCELED"
        assert [state(await alice.get(each)) for each in (running, third)] == ["WORKING", "SUBMITTED"]
        assert await alice.cancel(running) == await alice.cancel(running)
        assert [state((await collect(each))[-1].status_update) for each in watchers] == ["CANCELED"] * 2
        assert state(await alice.send("Third.", context_id="c", message_id="Third.")) == "CANCELED"
        assert (await alice.list(status=a2a.TaskState.TASK_STATE_CANCELED)).total_size == 3
    assert len(requests) == 1


async def test_cancelling_an_ended_task_leaves_the_next_alone(provider, serving, deployer):
    provider.script("Hello.", call("deploy", to="live"))
    async with serving(deployer[0]) as alice:
        ended, parked = [await alice.send(text, context_id="c") for text in ("Hi.", "Ship.")]
        with pytest.raises(errors.TaskNotCancelableError):
            await alice.cancel(ended)
        assert state(await alice.get(parked)) == "INPUT_REQUIRED"
        assert state(await alice.cancel(parked)) == "CANCELED"


async def test_a_list_is_newest_first_in_pages(provider, serving):
    provider.script(then="Done.")
    async with serving() as alice:
        sent = [(await alice.send("Go.", context_id=context)).id for context in "ababa"]
        pages = [await alice.list(page_size=2)]
        await alice.send("One that comes between pages.")
        while pages[-1].next_page_token:
            pages.append(await alice.list(page_size=2, page_token=pages[-1].next_page_token))
        listed = [task for page in pages for task in page.tasks]
        assert [task.id for task in listed] == sent[::-1]
        assert (len(pages), pages[0].total_size, any(task.artifacts for task in listed)) == (3, 5, False)
        assert [*map(answer, (await alice.list(context_id="b", include_artifacts=True)).tasks)] == ["Done."] * 2
        assert (await alice.list(status_timestamp_after=listed[1].status.timestamp)).total_size == 3
        for bad in ({"page_size": 101}, {"page_size": 0}, {"page_token": "x"}, {"history_length": -1}):
            with pytest.raises(errors.InvalidParamsError):
                await alice.list(**bad)


async def test_a_task_that_does_not_complete_says_why(provider, serving):
    class NoRudeness(Extension):
        async def on_input(self, turn, message):
            return Deny("Be polite") if "Oi" in message.text else None

    provider.script(Error(401, "Bad key."), then=call("missing"))
    async with serving(Agent(provider.model(), extensions=[NoRudeness()], limits=Limits(steps=1))) as alice:
        failed, limited, refused = [await alice.send(text) for text in ("Go.", "Go.", "Oi.")]
    assert [*map(state, (failed, limited, refused))] == ["FAILED", "FAILED", "REJECTED"]
    assert "Bad key." in words(failed.status.message)
    assert limited.metadata["outcome"] == "max_steps"
    assert "Be polite" in words(refused.status.message)


async def test_data_files_and_images_go_in_and_structured_output_comes_out(provider, serving):
    requests = provider.script('{"herons": 9}')
    async with serving(Agent(provider.model(), output=dict[str, int])) as alice:
        parts = [data(pond=3), a2a.Part(raw=b"a,b", filename="x.csv"), a2a.Part(url="s3://b/k"), a2a.Part(raw=PNG)]
        task = folded(await collect(alice.stream(*parts)))
    assert all(each in requests[0].text for each in ('{"pond":3', "x.csv:\na,b", "s3://b/k"))
    assert "image/png" in str(requests[0].body)
    assert [MessageToDict(part.data) for part in task.artifacts[0].parts] == [{"herons": 9}]


async def test_bad_messages_are_refused_and_leave_nothing_behind(serving):
    push = {"task_push_notification_config": {"url": "http://127.0.0.1:0"}}
    async with serving() as alice:
        for error, parts, fields in [
            (errors.InvalidParamsError, [], {}),
            (errors.InvalidParamsError, [" "], {}),
            (errors.InvalidParamsError, ["Go."], {"message_id": ""}),
            (errors.InvalidParamsError, ["Go."], {"message_id": "m" * 201}),
            (errors.InvalidParamsError, ["Go."], {"context_id": "a/b\0"}),
            (errors.InvalidParamsError, ["Go."], {"role": a2a.Role.ROLE_AGENT}),
            (errors.InvalidParamsError, ["Go."], {"configuration": {"history_length": -1}}),
            (errors.TaskNotFoundError, ["Go."], {"task_id": "no.such\0task"}),
            (errors.ContentTypeNotSupportedError, [a2a.Part(raw=b"\xff\0")], {}),
            (errors.PushNotificationNotSupportedError, ["Go."], {"configuration": push}),
        ]:
            for attempt in (alice.send(*parts, **fields), collect(alice.stream(*parts, **fields))):
                with pytest.raises(error):
                    await attempt
        for body in (b"", b"\xff", b'{"id": NaN}', b'{"id": 1e999}', rb'{"id": "\ud800"}'):
            assert (await alice.http.post("/a2a", content=body)).json()["error"]["code"] == -32700
        listing = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
        assert (await alice.http.post("/a2a", json=listing)).json()["error"]["code"] == -32009  # it named no version
        assert (await alice.http.post("/a2a?A2A-Version=1.0", json=listing)).json()["result"]["totalSize"] == 0
        with pytest.raises(errors.PushNotificationNotSupportedError):
            await alice.plain.get_task_push_notification_config(a2a.GetTaskPushNotificationConfigRequest(id="x"))
        assert not (await alice.http.ok("GET", "/sessions"))["sessions"]


async def test_a_full_server_says_429(provider, serving, hold):
    provider.script(Reply("One", hold=hold))
    async with serving(limits=ServerLimits(running=1)) as alice:
        await alice.start("First.")
        for attempt in (alice.send("Second."), collect(alice.stream("Second."))):
            with pytest.raises(errors.InternalError, match="its limit") as refused:
                await attempt
            assert refused.value.__cause__.response.status_code == 429


async def test_another_server_on_the_store_follows_answers_and_cancels(provider, serving, make_agent, tmp_path, hold):
    requests = provider.script(call("ask_user", question="Which?"), Reply("Painting", hold=hold))
    here, there = (make_agent(store=tmp_path / "shared.db") for _ in range(2))
    async with serving(here) as one, serving(there) as other:
        task = await one.send("Paint.")
        watcher = one.subscribe(task)
        await anext(watcher)
        await other.start("Green.", to=task)
        await until(lambda: len(requests) == 2)
        queued = await other.start("Next.", context_id=task.context_id)
        with pytest.raises(errors.TaskNotCancelableError, match="not running here"):
            await one.cancel(queued)
        assert state(await one.cancel(task)) == "CANCELED"
        assert state(folded([a2a.StreamResponse(task=task), *await collect(watcher)])) == "CANCELED"


async def test_tasks_outlive_the_server(cli, provider, monkeypatch, hold):
    requests = provider.script(call("ask_user", question="Which?"), Reply("Nin", hold=hold), "Nine.", "Painted.")
    process, url = spawn_server(cli, monkeypatch)
    async with calling(url) as alice:
        parked = await alice.send("Paint.")
        waiting = asyncio.create_task(alice.send("Count.", message_id="m"))
        await until(lambda: len(requests) == 2)
        watcher = alice.subscribe(parked)
        await anext(watcher)
        process.child.terminate()
        for cut_short in (waiting, collect(watcher)):
            with pytest.raises(errors.InternalError, match="stopping"):
                await cut_short
    process.wait(None)
    process, url = spawn_server(cli, monkeypatch)
    async with calling(url) as alice:
        assert answer(await alice.send("Count.", message_id="m")) == "Nine."
        assert await alice.get(parked) == parked
        assert answer(await alice.send("Green.", to=parked)) == "Painted."
        assert (await alice.list()).total_size == 2
