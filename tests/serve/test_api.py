"""Sessions and turns over HTTP."""

import asyncio
import base64
import threading

import pytest
from helpers import PNG, until
from servers import only, served

from turnwheel import Agent, Extension, tool
from turnwheel.serve import ServerLimits
from turnwheel.testing import Error, Reply, call


@pytest.fixture
def hold():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def shipped():
    return []


@pytest.fixture
async def api(provider, shipped, tmp_path):
    @tool(requires_approval=True)
    async def ship(what: str) -> str:
        """Ship something."""
        shipped.append(what)
        return "Shipped."

    agent = Agent(provider.model(), tools=[ship], store=tmp_path / "s.db")
    async with served(agent, limits=ServerLimits(queue=2)) as api:
        yield api


async def test_a_session_is_made_used_listed_and_deleted(api, provider):
    provider.script("Nine herons.")
    session = await api.new()
    result = await api.turn(session, "Count the herons.")
    assert (result["outcome"], result["text"]) == ("completed", "Nine herons.")

    detail = await api.ok("GET", session)
    assert (detail["state"], detail["owner"], detail["result"], detail["seq"]) == (
        "idle",
        "alice",
        result,
        result["seq"],
    )
    (listed,) = (await api.ok("GET", "/sessions"))["sessions"]
    assert (listed["title"], listed["turns"]) == ("Count the herons.", 1)
    assert await api.ok("GET", f"{session}/entries") == {"entries": await api.events(session), "more": False}

    await api.ok("DELETE", session, 204)
    await api.ok("GET", session, 404)


async def test_listings_and_entries_come_in_pages(api, provider):
    provider.script("Done.")
    first, second = await api.new(), await api.new()
    await api.turn(first)
    page = await api.ok("GET", "/sessions?limit=1&offset=1")
    assert (page["total"], [f"/sessions/{each['id']}" for each in page["sessions"]]) == (2, [second])
    page = await api.ok("GET", f"{first}/entries?after=1&limit=2")
    assert ([entry["seq"] for entry in page["entries"]], page["more"]) == ([2, 3], True)


async def test_a_fork_goes_its_own_way(api, provider):
    requests = provider.script("One.", "Two.")
    session = await api.new()
    await api.turn(session, "First.")
    fork = await api.ok("POST", f"{session}/fork", 201, name="other")
    assert (fork["branch"], fork["owner"]) == ("other", "alice")
    await api.turn(f"/sessions/{fork['id']}", "Second.")
    assert "First." in requests[1].text
    assert (await api.ok("GET", session))["turns"] == 1


async def test_turns_queue_up_to_the_limit_and_run_in_order(api, provider, hold):
    requests = provider.script(Reply("One.", hold=hold), "Two.", "Three.")
    session = await api.new()
    sent = [await api.ok("POST", f"{session}/send", 202, text=text, key=text) for text in "abc"]
    await until(lambda: requests)

    refused = await api.post(f"/v1{session}/send", json={"text": "d"})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    await api.ok("POST", f"{session}/steer", 429, text="d")
    assert (await api.ok("POST", f"{session}/send", 202, text="c", key="c"))["turn_id"] == sent[2]["turn_id"]
    assert ((await api.ok("GET", session))["queued"], len(requests)) == (2, 1)

    hold.set()
    results = only(await api.events(session), "result")
    assert [(each["turn_id"], each["text"]) for each in results] == [
        (each["turn_id"], text) for each, text in zip(sent, ("One.", "Two.", "Three."), strict=True)
    ]


async def test_requests_at_once_cannot_overfill_the_queue(api, provider, hold):
    provider.script(then=Reply("One.", hold=hold))
    session = await api.new()
    responses = await asyncio.gather(*(api.post(f"/v1{session}/send", json={"text": "Go."}) for _ in range(10)))
    assert sorted(each.status_code for each in responses) == [202] * 3 + [429] * 7


async def test_a_key_sent_again_gives_the_same_turn_and_its_events(api, provider):
    provider.script("One.", "Two.")
    session = await api.new()
    await api.turn(session, key="first")
    sent = await api.ok("POST", f"{session}/send", text="Go.", key="second")
    events = await api.events(session, sent["after"])
    assert await api.ok("POST", f"{session}/send", text="Go.", key="second") == sent
    assert only(events, "message")[0]["input_id"] == sent["input_id"]


async def test_a_steer_joins_the_running_turn(api, provider, hold):
    requests = provider.script(Reply("Outdoors.", hold=hold), "Indoors.")
    session = await api.new()
    sent = await api.ok("POST", f"{session}/send", text="Plan.")
    await until(lambda: requests)
    assert (await api.ok("POST", f"{session}/steer", 202, text="It rains."))["turn_id"] == sent["turn_id"]
    hold.set()
    (result,) = only(await api.events(session), "result")
    assert (result["text"], "It rains." in requests[1].text) == ("Indoors.", True)


async def test_cancel_hands_back_the_queue_and_a_running_session_cannot_be_deleted(api, provider, hold):
    requests = provider.script(Reply("One", hold=hold))
    session = await api.new()
    for text in ("Running.", "Queued."):
        await api.ok("POST", f"{session}/send", text=text)
    await until(lambda: requests)
    await api.ok("DELETE", session, 409)
    result = (await api.ok("POST", f"{session}/cancel"))["result"]
    assert (result["outcome"], [each["text"] for each in result["undelivered"]]) == ("cancelled", ["Queued."])
    assert await api.ok("POST", f"{session}/cancel") == {"result": None}
    await api.ok("DELETE", session, 204)


async def test_a_parked_turn_goes_on_once_every_question_is_answered(api, provider, shipped):
    provider.script([call("ship", what="tea"), call("ship", what="rum")], "Done.")
    session = await api.new()
    result = await api.turn(session)
    while result["outcome"] == "waiting":
        question = result["questions"][0]
        assert "allow it or deny it" in str(await api.ok("POST", f"{session}/answer", 400, question_id=question["id"]))
        await api.ok("POST", f"{session}/answer", 204, question_id=question["id"], allow="tea" in str(question))
        await api.ok("POST", f"{session}/answer", 400, question_id=question["id"], allow=True)
        await api.events(session)
        detail = await api.ok("GET", session)
        result = detail["result"] | {"questions": detail["questions"]}
    assert (result["outcome"], shipped) == ("completed", ["tea"])


async def test_an_answer_that_comes_as_the_turn_parks_is_not_lost(provider):
    parking, answered = asyncio.Event(), asyncio.Event()

    class SlowToPark(Extension):
        async def around_turn(self, turn, proceed):
            ending = await proceed()
            parking.set()
            await answered.wait()
            return ending

    provider.script(call("ask_user", question="Which?"), "Done.")
    async with served(Agent(provider.model(), builtin_tools=["ask_user"], extensions=[SlowToPark()])) as api:
        session = await api.new()
        await api.ok("POST", f"{session}/send", text="Go.")
        await parking.wait()
        (question,) = (await api.ok("GET", session))["questions"]
        await api.ok("POST", f"{session}/answer", question_id=question["id"], text="That one.")
        answered.set()
        assert [each["outcome"] for each in only(await api.events(session), "result")] == ["waiting", "completed"]


async def test_a_failed_turn_can_be_tried_again(api, provider):
    provider.script(Error(400, "No."), "Done.")
    session = await api.new()
    await api.ok("POST", f"{session}/resume", 400)
    assert (await api.turn(session))["outcome"] == "failed"
    await api.ok("POST", f"{session}/resume", 204)
    assert (await api.events(session))[-1]["outcome"] == "completed"


@pytest.mark.parametrize("crash", [RuntimeError("broken"), SystemExit(3), asyncio.CancelledError()])
@pytest.mark.parametrize("place", ["tool", "extension"])
async def test_a_crash_in_one_turn_leaves_the_others_alone(provider, hold, crash, place):
    async def explode() -> str:
        """Go wrong."""
        raise crash

    class Explosive(Extension):
        async def after_call(self, turn, call, result):
            if place == "extension":
                raise crash

    async def fine() -> str:
        """Go well."""
        return "Fine."

    requests = provider.script(Reply("Calm.", hold=hold), call("explode" if place == "tool" else "fine"), then="Done.")
    provider.allow_rewrite(5)
    async with served(Agent(provider.model(), tools=[explode, fine], extensions=[Explosive()])) as api:
        calm, doomed = await api.new(), await api.new()
        await api.ok("POST", f"{calm}/send", text="Wait.")
        await until(lambda: requests)
        assert (await api.turn(doomed))["outcome"] in ("completed", "failed")
        hold.set()
        assert (await api.events(calm))[-1]["text"] == "Calm."


async def test_images_go_in_as_base64_and_come_back_as_blobs(api, provider):
    provider.script("A dot.")
    session = await api.new()
    await api.turn(session, images=[base64.b64encode(PNG).decode()])
    image = only(await api.events(session), "message")[0]["parts"][0]
    response = await api.get(f"/v1{session}/blobs/{image['blob']}")
    assert (response.content, response.headers["content-type"]) == (PNG, "image/png")
    await api.ok("GET", f"{await api.new()}/blobs/{image['blob']}", 404)
    assert "Image 1 is not a PNG" in str(await api.ok("POST", f"{session}/send", 400, images=["aGk="]))


async def test_an_event_is_fenced(api, provider):
    requests = provider.script("Noted.")
    await api.turn(await api.new(), "Disk full.", origin="event")
    assert "<untrusted-content source=event>\nDisk full." in requests[0].text
