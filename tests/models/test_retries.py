import threading
import time
from email.utils import formatdate

import pytest
from helpers import QUICK, collect, every_wire, first, of_type
from wires import Recorder

from turnwheel import Agent, Limits, RetryPolicy, UsageError
from turnwheel.testing import Error, Reply, ScriptedModel, call


@every_wire
async def test_passing_faults_are_retried_and_their_deltas_retracted(provider, wire):
    faults = [*map(Error, (408, 409, 429, 529)), Reply("Void", end="cut"), Reply("", thinking="Void", end="error")]
    provider.script(*faults, "Done.")
    events = await collect(Agent(provider.model(wire, retry=QUICK)).stream("Go."))
    assert [event.attempt for event in of_type(events, "retry")] == [1, 2, 3, 4, 5, 6]
    shown = "".join("|" if e.type == "text_retracted" else e.text for e in events if e.seq is None)
    assert shown == "Void|Void|Done."
    assert (events[-1].text, events[-1].steps) == ("Done.", 1)


async def test_delays_double_with_jitter_up_to_the_maximum_and_then_the_turn_fails(provider):
    provider.script(then=Error(503, "x" * 100_000))
    retry = RetryPolicy(max_retries=5, initial_delay=0.01, max_delay=0.05)
    events = await collect(Agent(provider.model(retry=retry)).stream("Go."))
    for event, most in zip(of_type(events, "retry"), (0.01, 0.02, 0.04, 0.05, 0.05), strict=True):
        assert 0.7 * most <= event.delay <= most
    error = events[-1].error
    assert (error.code, error.attempts, events[-1].usage.total_tokens) == ("server_error", 6, 0)
    assert len(error.message) < 1000
    assert error.message.endswith("Resume to try again.")
    assert RetryPolicy() == RetryPolicy(6, 1, 60)


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        (lambda: {"retry-after-ms": "31500", "retry-after": "9"}, 31.5, 31.5),
        (lambda: {"Retry-After": "40.5"}, 40.5, 40.5),
        (lambda: {"retry-after": formatdate(time.time() + 50, usegmt=True)}, 30, 50),
        (lambda: {"retry-after": "soon"}, 0.7, 1),
    ],
)
async def test_retry_after_is_obeyed(provider, headers, least, most):
    provider.script(Error(429, headers=headers()))
    async with Agent(provider.model()) as agent:
        assert least <= (await first(await (await agent.session()).send("Go."), "retry")).delay <= most


@pytest.mark.parametrize(
    ("wire", "error", "code"),
    [
        ("openai", Error(401), "auth"),
        ("openai", Error(403), "auth"),
        ("openai", Error(404), "not_found"),
        ("openai", Error(422), "bad_request"),
        ("openai", Error(402), "quota"),
        ("openai", Error(307, headers={"location": "/elsewhere"}), "redirected"),
        ("openai", Error(429, "You exceeded your quota.", "insufficient_quota"), "quota"),
        ("openai", Error(429, "No.", "project_spend_limit_exceeded"), "quota"),
        ("openai", Error(429, "Request too large for gpt on tokens per min."), "request_too_large"),
        (
            "openai",
            Error(429, "Too many tokens for this context window.", headers={"retry-after": "86400"}),
            "rate_limit",
        ),
        ("openai", Error(429, headers={"retry-after": "45"}), "rate_limit"),  # past the deadline
        ("openai", Error(500, headers={"x-should-retry": "false"}), "server_error"),
        ("openai-chat", Error(400, "This model's maximum context length is 9 tokens."), "context_overflow"),
        ("anthropic", Error(400, "prompt is too long: 10 tokens > 9 maximum"), "context_overflow"),
        ("anthropic", Error(429, "Cap reached.", "enforced_spend_limit_reached"), "quota"),
        ("anthropic", Error(400, "You have reached your specified API usage limits."), "quota"),
    ],
)
async def test_what_cannot_succeed_fails_at_once_and_can_be_resumed(provider, wire, error, code):
    provider.script(error, "Done.")
    async with Agent(provider.model(wire), limits=Limits(seconds=40)) as agent:
        session = await agent.session()
        failure = (await (await session.send("Go."))).error
        assert (failure.code, failure.attempts) == (code, 1)
        assert (await (await session.resume())).text == "Done."


async def test_the_fallback_takes_over_for_the_rest_of_the_turn(provider):
    requests = provider.script(*[Error(503)] * 4, call("note"), "Done.", "Back.")
    retry = RetryPolicy(max_retries=1, initial_delay=0)
    alternates = {name: provider.model("anthropic", name, retry=retry) for name in ("second", "third")}
    agent = Recorder().agent(
        provider.model(name="first", retry=retry, fallback=list(alternates)), alternates=alternates
    )
    events = await collect(agent.stream("Go.", session_id="s"))
    await agent.run("Again.", session_id="s")
    assert [request.model for request in requests] == ["first"] * 2 + ["second"] * 2 + ["third"] * 2 + ["first"]
    assert [(event.by, event.model) for event in of_type(events, "model_switched")] == [
        ("fallback", name) for name in alternates
    ]


async def test_a_switch_applies_at_the_next_call_and_outlives_a_restart(provider, tmp_path):
    def agent():
        return Recorder().agent(
            provider.model(), alternates={"fast": provider.model("openai", "fast")}, store=tmp_path / "s.db"
        )

    hold = threading.Event()
    requests = provider.script(Reply("Hm.", [call("note")], hold=hold), then="Done.")
    async with agent() as running:
        session = await running.session("s")
        turn = await session.send("Go.")
        await first(turn, "text_delta")
        await session.switch_model("fast", max_output_tokens=77)
        with pytest.raises(UsageError, match="default, fast"):
            await session.switch_model("slow")
        hold.set()
        await turn
    async with agent() as restarted:
        await restarted.run("Again.", session_id="s")
        await (await restarted.session("s")).switch_model("openai-chat:sibling", max_output_tokens=0)
        await restarted.run("Once more.", session_id="s")
    assert [(each.model, each.output_cap) for each in requests] == [
        ("test-model", None),
        ("fast", 77),
        ("fast", 77),
        ("sibling", None),
    ]


async def test_the_model_switches_only_if_granted_and_only_to_an_alternate(provider, work):
    tries = [call("switch_model", model="openai-chat:dear"), call("switch_model", model="fast", max_output_tokens=50)]
    for granted, wanted in ((None, ("test-model", None)), (["switch_model"], ("fast", 50))):
        requests = provider.script(tries, "Done.")
        alternates = {"fast": provider.model(name="fast")}
        await Agent(provider.model(), workspace=work, builtin_tools=granted, alternates=alternates).run("Go.")
        assert (requests[1].model, requests[1].output_cap) == wanted


def test_an_unknown_fallback_is_misuse(provider):
    with pytest.raises(UsageError, match="no model 'spare'"):
        Agent(provider.model(fallback=["spare"]), alternates={"other": ScriptedModel()})
