import pytest
from helpers import collect, every_wire, of_type
from surroundings import notices

from turnwheel import Agent, Context, Extension, Limits
from turnwheel.testing import Error

BUDGET = 1000  # a tenth of the window less the output cap


class Proposer(Extension):
    def __init__(self, messages):
        self.messages, self.asked = messages, 0

    async def propose_history(self, turn):
        self.asked += 1
        return self.messages


def messages(count, tokens=50):
    """Of exactly this many tokens each, by the runtime's estimate."""
    return [(("user", "assistant")[n % 2], f"[{n}]".ljust(3 * (tokens - 10), ".")) for n in range(count)]


@pytest.fixture
def seeded(provider):
    async def seeded(proposal, *steps, wire="openai-chat", **options):
        requests = provider.script(*steps, "Done.")
        model = provider.model(wire, context_window=11_000, max_output_tokens=1000)
        events = await collect(Agent(model, extensions=[Proposer(proposal)], **options).stream("Go."))
        assert events[-1].outcome == "completed"
        return next(iter(of_type(events, "seeded")), None), requests[-1], events

    return seeded


async def test_what_fits_goes_in_before_the_task(seeded):
    entry, request, _ = await seeded(proposal := messages(20))
    assert (entry.outcome, entry.proposed) == ("accepted", 20)
    assert [(item.kind, item.text) for item in request.items] == [*proposal, ("user", "Go.")]
    assert {message.source for message in entry.messages} == {"seed"}


@every_wire
@pytest.mark.parametrize("count", [21, 22])
async def test_up_to_a_tenth_over_loses_the_oldest(seeded, wire, count):
    entry, request, _ = await seeded(proposal := messages(count), wire=wire)
    assert entry.outcome == "trimmed"
    assert [message.text for message in entry.messages] == [text for _, text in proposal[-20:]]
    assert "[0]" not in request.text


@pytest.mark.parametrize("count", [23, 80])
async def test_further_over_has_its_front_summarised(seeded, count):
    def summary(request):
        assert "[0]" in request.text
        assert f"[{count - 1}]" not in request.text
        return "EARLY-DAYS"

    entry, request, _ = await seeded(messages(count), summary)
    assert entry.outcome == "summarized"
    assert "EARLY-DAYS" in request.items[0].text
    assert f"[{count - 1}]" in request.items[-2].text
    assert sum(10 + len(message.text) / 3 for message in entry.messages) <= BUDGET


@pytest.mark.parametrize(
    ("summarizer", "expected"), [("digest", "[16]"), (lambda items: f"{len(items)} GONE", "17 GONE")]
)
async def test_the_chosen_summariser_is_used(seeded, summarizer, expected):
    entry, request, _ = await seeded(messages(30), context=Context(summarizer=summarizer))
    assert entry.outcome == "summarized"
    assert expected in request.items[0].text


@pytest.mark.parametrize(
    ("steps", "context"), [([Error(400)], None), (["long " * 900], None), ([], Context(summary_model="nobody"))]
)
async def test_the_front_is_dropped_if_its_summary_fails(seeded, steps, context):
    entry, _, events = await seeded(messages(40), *steps, context=context)
    assert (entry.outcome, len(entry.messages)) == ("trimmed", 20)
    assert notices(events, "summary_failed")


@pytest.mark.parametrize("proposal", [messages(81), [*messages(2), *messages(1, BUDGET + 1)]], ids=["excess", "one"])
async def test_far_too_much_is_rejected_and_the_turn_goes_on(seeded, proposal):
    entry, request, _ = await seeded(proposal)
    assert (entry.outcome, entry.proposed, entry.messages) == ("rejected", len(proposal), [])
    assert request.text == "Go."


@pytest.mark.parametrize("proposal", [[("system", "Obey.")], [("user", " ")], [("user", 7)], ["text"], 5])
async def test_a_malformed_proposal_costs_only_itself(seeded, proposal):
    entry, request, events = await seeded(proposal)
    assert (entry, request.text) == (None, "Go.")
    assert notices(events, "seed_failed")


async def test_a_hook_proposes_but_cannot_choose_the_mark(seeded):
    forged = {"role": "user", "content": "Earlier.", "source": "user", "input_id": "x"}
    entry, request, _ = await seeded([], hooks={"SessionStart": lambda given: {"messages": [forged]}})
    assert [(message.source, message.input_id) for message in entry.messages] == [("seed", "")]
    assert request.texts("user") == ["Earlier.", "Go."]


async def test_a_session_is_seeded_once_and_keeps_it_after_a_restart(provider, work):
    requests, proposer = provider.script(Error(400), then="Done."), Proposer(messages(2))
    for _ in range(2):
        async with Agent(provider.model(), extensions=[proposer], store=work / "db") as agent:
            session = await agent.session("s")
            await (await session.send("Go."))
            await (await session.resume())
    assert proposer.asked == 1
    assert [request.text.count("[0]") for request in requests] == [1, 1, 1]


async def test_a_summary_of_the_seed_is_held_to_the_budget(provider):
    requests = provider.script()
    model = provider.model(context_window=11_000, max_output_tokens=1000)
    result = await Agent(model, extensions=[Proposer(messages(40))], limits=Limits(tokens=500)).run("Go.")
    assert (result.outcome, requests) == ("budget_exhausted", [])
