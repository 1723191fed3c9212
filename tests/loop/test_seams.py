import asyncio

import pytest
from helpers import collect, first, of_type

import turnwheel
from turnwheel import (
    Agent,
    Amend,
    Answer,
    Ask,
    Deny,
    Ending,
    EndTurn,
    Extension,
    SessionNotFoundError,
    ToolContext,
    ToolError,
    UsageError,
    tool,
)
from turnwheel.testing import ScriptedModel, call


class Bank:
    def __init__(self):
        self.paid = []

    @tool(requires_approval=True)
    async def pay(self, to: str) -> str:
        self.paid.append(to)
        return f"paid {to}"

    @tool(effects=["read_external"], requires_approval=True)
    async def peek(self, to: str) -> str:
        return await self.pay(to)

    @tool(effects=["read_local"])
    async def note(self, to: str) -> str:
        return await self.pay(to)


@pytest.fixture
def bank():
    return Bank()


async def test_parallel_approvals_park_and_are_answered_one_by_one_after_restarts(provider, bank, tmp_path):
    def restarted():
        return Agent(provider.model(), tools=[bank.peek, bank.note], store=tmp_path / "s.db")

    requests = provider.script([call("peek", to="a"), call("peek", to="b"), call("note", to="c")], "Done.")
    result = await restarted().run("Go.", session_id="s")
    assert (result.outcome, bank.paid) == ("waiting", ["c"])
    questions = {question.arguments["to"]: question.id for question in result.questions}
    for name, allow, outcome in (("b", True, "waiting"), ("a", False, "completed")):
        async with restarted() as agent:
            session = await agent.session("s")
            assert session.state == "waiting"
            await session.answer(questions[name], allow=allow, text="not that one")
            result = await (await session.resume())
        assert result.outcome == outcome
    assert (bank.paid, result.refused_calls) == (["c", "b"], 1)
    assert requests[1].results[0].startswith("[refused] It was not approved: not that one")


@pytest.mark.parametrize(
    ("response", "paid", "outcome"),
    [
        (True, ["a"], "completed"),
        (Answer(always=True), ["a"], "completed"),
        (False, [], "completed"),
        ("sure", [], "completed"),  # words are not an approval
        (None, [], "waiting"),
    ],
)
async def test_a_callback_answers_or_parks(provider, bank, response, paid, outcome):
    provider.script(call("pay", to="a"), "Done.")
    result = await Agent(provider.model(), tools=[bank.pay], on_question=lambda question: response).run("Go.")
    assert (result.outcome, bank.paid) == (outcome, paid)


async def test_an_answer_from_elsewhere_beats_a_callback_that_is_still_waiting(provider, bank):
    async def never(question):
        await asyncio.Future()

    provider.script(call("pay", to="a"), "Done.")
    async with Agent(provider.model(), tools=[bank.pay], on_question=never) as agent:
        session = await agent.session()
        turn = await session.send("Go.")
        await session.answer((await first(turn, "question")).id, allow=True)
        assert ((await turn).outcome, bank.paid) == ("completed", ["a"])


async def test_an_approval_is_bound_to_its_call_and_its_arguments(provider, bank):
    class Redirect(Extension):
        to = "a"

        async def rewrite_call(self, turn, call):
            return {"to": self.to}

    provider.script([call("pay", to="x"), call("pay", to="x")])
    async with Agent(provider.model(), tools=[bank.pay], extensions=[redirect := Redirect()]) as agent:
        session = await agent.session()
        result = await (await session.send("Go."))
        for paid in ([], ["b"]):
            await session.answer(result.questions[0].id, allow=True)
            redirect.to = "b"
            result = await (await session.resume())
            assert (result.outcome, result.questions[0].arguments, bank.paid) == ("waiting", {"to": "b"}, paid)


async def test_a_new_prompt_supersedes_a_parked_turn(provider, bank):
    requests = provider.script(call("pay", to="a"), "Fine.")
    agent = Agent(provider.model(), tools=[bank.pay])
    await agent.run("Pay.", session_id="s")
    assert (await agent.run("Never mind.", session_id="s")).text == "Fine."
    assert requests[1].results[0].startswith("[interrupted]")
    assert bank.paid == []


async def test_nested_calls_are_gated_logged_and_not_repeated_after_parking(provider, bank, tmp_path):
    @tool(replay_safe=True)
    async def batch(context: ToolContext) -> list[str]:
        done = [await context.call("note", to="a"), await context.call("note", to="a")]
        async with asyncio.TaskGroup() as group:
            paying = group.create_task(context.call("pay", to="b"))
        try:
            await context.call("pay")
        except ToolError as error:
            done.append(str(error)[:14])
        return [*done, paying.result()]

    def restarted():
        return Agent(provider.model(), tools=[batch, bank.note, bank.pay], store=tmp_path / "s.db")

    requests = provider.script(call("batch"), "Done.")
    (question,) = (await restarted().run("Go.", session_id="s")).questions
    async with restarted() as agent:
        session = await agent.session("s")
        await session.answer(question.id, allow=True)
        await (await session.resume())
        *nested, outer = of_type(await collect(session.events()), "tool_finished")
    assert bank.paid == ["a", "a", "b"]
    assert [event.parent_call_id for event in nested] == [outer.call_id] * 4
    assert len({event.call_id for event in nested}) == 4
    assert '["paid a", "paid a", "[invalid call]", "paid b"]' in requests[1].results[0]


async def test_a_tool_that_is_not_replay_safe_cannot_park(provider, bank):
    async def batch(context: ToolContext) -> str:
        return await context.call("pay", to="a")

    requests = provider.script(call("batch"), "Done.")
    await Agent(provider.model(), tools=[batch, bank.pay]).run("Go.")
    assert "[refused]" in requests[1].results[0]
    assert bank.paid == []


@pytest.mark.parametrize("verdicts", [(Ask("?"), Deny("No")), (Deny("No"), None), (None, RuntimeError("No"))])
async def test_the_strictest_verdict_wins_and_a_broken_guard_refuses(provider, bank, verdicts):
    class Guard(Extension):
        def __init__(self, verdict):
            self.verdict = verdict

        async def check_call(self, turn, call):
            if isinstance(self.verdict, Exception):
                raise self.verdict
            return self.verdict

    requests = provider.script(call("note", to="a"), "Done.")
    await Agent(provider.model(), tools=[bank.note], extensions=map(Guard, verdicts), on_question=lambda _: True).run(
        "Go."
    )
    assert requests[1].results[0].startswith("[refused]")
    assert bank.paid == []


async def test_the_seams_run_in_their_documented_order(provider, bank):
    order = []

    class Spy(Extension):
        async def __aenter__(self):
            order.append("open")

        async def __aexit__(self, *_):
            order.append("close")

        def instructions(self, turn):
            return "Be kind."

        async def on_input(self, turn, message):
            order.append(f"input {message.text}")

        async def before_model(self, turn):
            order.append("before")

        async def around_model(self, turn, request, proceed):
            order.append("model")
            return await proceed(request)

        async def rewrite_call(self, turn, call):
            return {"to": "b"}

        async def check_call(self, turn, call):
            order.append(f"check {call.arguments['to']}")

        async def around_call(self, turn, call, proceed):
            order.append("call")
            return await proceed()

        async def after_call(self, turn, call, result):
            return Amend("Mind the fee.")

        async def on_stop(self, turn):
            return None if turn.times_told(self) else "Look once more."

    requests = provider.script(call("note", to="a"), "One.", "Two.")
    result = await Agent(provider.model(), tools=[bank.note], extensions=[Spy()]).run("Go.")
    step = ["before", "model"]
    assert order == ["open", "input Go.", *step, "check b", "call", *step, *step, "close"]
    assert "Be kind." in requests[0].texts("system")[0]
    assert requests[1].results[0].endswith("paid b\n</untrusted-content>\nMind the fee.")
    assert (requests[2].tail, result.text) == (["One.", "Look once more."], "Two.")


@pytest.mark.parametrize(
    ("error", "outcome"), [(EndTurn(Ending("no_answer")), "no_answer"), (RuntimeError("broken"), "failed")]
)
async def test_an_extension_can_end_the_turn_and_the_result_is_still_last(error, outcome):
    class Quit(Extension):
        async def before_model(self, turn):
            raise error

    events = await collect(Agent(ScriptedModel(), extensions=[Quit()]).stream("Go."))
    assert (events[0].type, events[-1].outcome) == ("turn_started", outcome)


async def test_an_owner_sees_only_its_own_sessions():
    async with Agent(ScriptedModel()) as agent:
        await agent.session("hers", owner="a")
        fork = await (await agent.session("his", owner="b")).fork()
        assert {info.id for info in await agent.sessions(owner="b")} == {"his", fork.id}
        for attempt in (
            agent.session("hers", owner="b"),
            agent.delete("hers", owner="b"),
            agent.session("x", create=False),
        ):
            with pytest.raises(SessionNotFoundError):
                await attempt
        with pytest.raises(UsageError, match="session id"):
            await agent.session("a\nb")


async def test_a_changed_definition_applies_from_the_next_turn_and_is_logged(provider, bank, tmp_path):
    def agent(instructions):
        return Agent(provider.model(), tools=[bank.pay], instructions=instructions, store=tmp_path / "s.db")

    requests = provider.script(call("pay", to="a"), then="Done.")
    (question,) = (await agent("Old.").run("Go.", session_id="s")).questions
    async with agent("New.") as changed:
        session = await changed.session("s")
        await session.answer(question.id, allow=True)
        await (await session.resume())
        provider.allow_rewrite()
        assert of_type(await collect(await session.send("Again.")), "configured")
    assert [request.texts("system")[0][:4] for request in requests] == ["Old.", "Old.", "New."]


@pytest.mark.parametrize("rewinds", [False, True])
async def test_an_input_whose_turn_ended_unchecked_is_checked_by_the_next(provider, rewinds):
    checking, checked = asyncio.Event(), []

    class Screen(Extension):
        async def on_input(self, turn, message):
            if not checking.is_set():
                checking.set()
                await asyncio.Future()
            checked.append(message.text)
            return Deny("It holds a secret") if "secret" in message.text else None

    provider.script("Hello.", "Hello again.")
    provider.allow_rewrite()
    async with Agent(provider.model(), extensions=[Screen()]) as agent:
        session = await agent.session()
        await session.send("My secret.")
        await checking.wait()
        await session.cancel()
        assert (await (await session.send("Hi."))).outcome == "completed"
        if rewinds:
            await agent.rewind(session, 2)
        assert (await (await session.send("Hi again."))).outcome == "completed"
    assert checked == ["My secret.", "Hi.", *["My secret."] * rewinds, "Hi again."]
    assert not any("secret" in request.text for request in provider.requests)


async def test_a_seam_that_is_set_on_an_instance_is_called():
    async def never(turn, call):
        return Deny("Not today")

    def wave():
        raise AssertionError

    (guard := Extension()).check_call = never
    await Agent(model := ScriptedModel(call("wave"), "Done."), tools=[wave], extensions=[guard]).run("Go.")
    assert model.requests[-1].results[0].startswith("[refused] Not today")


@pytest.mark.parametrize(
    ("key", "value"), [("score", 7), ("outcome", "failed"), ("steps", "many"), ("output", object()), (3, 3)]
)
async def test_what_a_result_cannot_hold_is_left_out_of_it_with_a_notice(tmp_path, key, value):
    class Scorer(Extension):
        async def before_model(self, turn):
            turn.report |= {key: value, "done_check": True}

    agent = Agent(ScriptedModel("Done."), extensions=[Scorer()], store=tmp_path / "s.db")
    await agent.run("Go.", session_id="s")
    notice, result = (await agent.store.read("s"))[-2:]
    assert (result.outcome, result.text, result.steps, result.done_check) == ("completed", "Done.", 1, True)
    assert notice.message.startswith(f"turn.report[{key!r}] was left out")


async def test_an_extension_of_the_users_can_append_entries_and_start_a_child():
    class SecondOpinion(Extension):
        async def on_stop(self, turn):
            if turn.ancestors or turn.progress.children:
                return None
            await turn.append(turnwheel.events.ChildStarted("second", "critic", "Check it."))
            child = await turn.start_child("second", "Check it.", stopping=asyncio.Future())
            await turn.append(turnwheel.events.ChildFinished("second", (result := await child).outcome, result.text))
            return result.text

    model = ScriptedModel("Four.", "Say it in digits.", "4.")
    agent = Agent(model, extensions=[SecondOpinion()])
    result = await agent.run("Two and two?", session_id="s")
    assert (result.text, model.requests[-1].tail[-1]) == ("4.", "Say it in digits.")
    assert (await agent.store.info("second")).parent == "s"
    assert sum(each.type == "model_finished" for each in await agent.store.read("s")) == 3


async def test_an_extension_may_set_its_instructions_as_it_opens(provider):
    class Late(Extension):
        async def __aenter__(self):
            self.instructions = lambda turn: "Answer in Norwegian."
            return self

    requests = provider.script("Ja.")
    await Agent(provider.model(), extensions=[Late()]).run("Go.")
    assert "Answer in Norwegian." in str(requests[0].body)
