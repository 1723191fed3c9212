import itertools
import re
import shutil
import sys

import pytest
from helpers import QUICK, collect, every_wire, of_type
from hypothesis import given, settings
from hypothesis import strategies as st
from surroundings import TASK, Reader, chapter, notices, write, write_skill

from turnwheel import Agent, Context, Deny, Extension, Limits, TurnError, Usage, UsageError
from turnwheel.core.events import Compacted, to_json
from turnwheel.stores.memory import MemoryStore
from turnwheel.testing import Error, Reply, ScriptedModel, call

WINDOW = 8000
DIGEST = Context(summarizer="digest")


class Small(ScriptedModel):
    max_output_tokens = 1000
    window = WINDOW

    def context_window(self):
        return self.window


@pytest.fixture
def reading(provider):
    def reading(reader, wire="openai-chat", window=WINDOW, **options):
        provider.script(then=reader)
        provider.allow_rewrite(float("inf"))
        model = provider.model(wire, context_window=window, max_output_tokens=1000, retry=QUICK)
        return Agent(model, tools=[chapter], **options)

    return reading


def in_process(reader, window=WINDOW, **options):
    """For runs that are long, and have nothing to do with a wire format."""
    (model := Small(then=reader)).allow_rewrite(float("inf"))
    model.window = window
    return Agent(model, tools=[chapter], **options)


async def completed(agent, prompt=TASK, **options):
    events = await collect(agent.stream(prompt, **options))
    assert events[-1].outcome == "completed", events[-1].error
    return events


async def test_two_thousand_steps_in_a_small_window():
    summaries = itertools.cycle([f"The user said: {TASK} It is going well.", Error(400), Error(400)])
    reader = Reader(1999, window=WINDOW - 1000, lines=12, summary=lambda request: next(summaries))
    async with in_process(reader, limits=Limits(steps=2001)) as agent:
        session = await agent.session()
        result = await (await session.send(TASK))
        log = await collect(session.events())
    assert (result.outcome, result.steps, reader.overflows, agent.model.faults) == ("completed", 2000, 0, [])
    for number, request in enumerate(reader.steps):
        assert request.text.count(TASK) == 1
        assert not number or f"In chapter {number - 1} " in request.results[-1]
    compactions = of_type(log, "compacted")
    assert 50 < len(compactions) < 200
    assert all(each.tokens_after < each.tokens_before for each in compactions)
    assert {each.summarizer for each in compactions} == {"model", "digest"}
    rewrites = sum(b.items[: len(a.items)] != a.items for a, b in zip(reader.steps, reader.steps[1:], strict=False))
    assert rewrites == len(compactions)
    assert len(of_type(log, "tool_finished")) == 1999
    first, second = (
        sum(len(to_json(entry)) for entry in half) for half in (log[: len(log) // 2], log[len(log) // 2 :])
    )
    assert second < 1.05 * first  # the log grows linearly


@settings(max_examples=12)
@given(st.lists(st.lists(st.sampled_from([0, 5, 40, 90, 700]), min_size=1, max_size=6), min_size=5, max_size=25))
async def test_steps_of_any_size_stay_valid(sizes):
    steps = ([call("chapter", number=n, lines=lines) for n, lines in enumerate(step)] for step in sizes)
    reader = Reader(0, window=WINDOW - 1000).first(*steps)
    await completed(agent := in_process(reader))
    assert agent.model.faults == []
    assert all(request.text.count(TASK) == 1 for request in reader.steps)
    assert all(request.results for request in reader.steps[1:])


@every_wire
async def test_signed_thinking_does_not_outlive_a_compaction(reading, wire):
    steps = (Reply("On.", [call("chapter", number=n)], thinking=f"Hm {n}.") for n in range(30))
    reader = Reader(0, window=WINDOW).first(*steps)
    assert len(of_type(await completed(reading(reader, wire)), "compacted")) >= 2
    assert "FOXES" in reader.steps[-1].text


async def test_usage_that_adds_up_past_the_window_starts_nothing(reading):
    events = await completed(reading(Reader(40, lines=1)))
    assert events[-1].usage.input_tokens > 2 * WINDOW
    assert not of_type(events, "compacted")


async def test_the_providers_count_starts_it(reading):
    costly = Reply(calls=[call("chapter", number=9)], usage=Usage(6500, 9))
    reader = Reader(0).first(*(call("chapter", number=n) for n in range(4)), costly)
    (compacted,) = of_type(await completed(reading(reader, context=DIGEST)), "compacted")
    assert compacted.tokens_before > 6500
    assert compacted.trigger == "threshold"


async def test_compact_at_is_obeyed(reading):
    first, *_ = of_type(await completed(reading(Reader(10), context={"compact_at": 0.3})), "compacted")
    assert 0.3 * 7000 < first.tokens_before < 0.4 * 7000


@pytest.mark.parametrize("context", [{"compact_at": 0}, {"compact_at": 85}, {"summarizer": "magic"}])
def test_bad_settings_are_refused(context):
    with pytest.raises(UsageError, match=r"compact_at|summarizer"):
        Agent(ScriptedModel(), context=context)


# Summarisers


async def test_the_summariser_has_its_own_model_and_prompt(reading):
    cheap = ScriptedModel(then="CHEAP-GIST", name="cheap")
    context = Context(summary_model="cheap", summary_prompt="Be terse.")
    await completed(reading(reader := Reader(16), alternates={"cheap": cheap}, context=context))
    assert not reader.summaries
    assert "CHEAP-GIST" in reader.steps[-1].text
    asked = cheap.requests[0]
    assert asked.texts("system")[0].startswith("Be terse.")
    assert not asked.tools
    assert "In chapter 0 " in asked.text


@pytest.mark.parametrize(
    "summary",
    [Error(400, "Not today."), Error(500), "word " * 3000, Reply("Half a", end="length"), call("chapter", number=1)],
    ids=["refused", "down", "long", "cut", "no text"],
)
async def test_a_failed_summary_gives_way_to_the_digest(reading, summary):
    events = await completed(reading(reader := Reader(16, summary=summary)))
    assert {each.summarizer for each in of_type(events, "compacted")} == {"digest"}
    assert "a digest is used instead" in notices(events, "summary_failed")[0]
    assert "- chapter (" in reader.steps[-1].text


async def test_a_budget_that_refuses_the_summary_ends_the_turn_and_loses_nothing(reading, provider, work):
    costly = Reply(calls=[call("chapter", number=9)], usage=Usage(6500, 9))
    reader = Reader(0).first(*(Reply(calls=[call("chapter", number=n)], usage=Usage(9, 9)) for n in range(5)), costly)
    result = await reading(reader, limits=Limits(tokens=7000), store=work / "db").run(TASK, session_id="s")
    assert (result.outcome, reader.summaries) == ("budget_exhausted", [])
    async with reading(reader, store=work / "db") as agent:
        events = await collect(await (await agent.session("s")).resume())
    assert (events[-1].outcome, of_type(events, "compacted")[0].summarizer) == ("completed", "model")


async def test_the_digest_carries_its_lists_through_many_compactions(reading, work):
    plan = [{"text": "Index the foxes"}, {"text": "Open the book", "status": "completed"}]
    reader = Reader(0).first(call("write_file", path="nötes.txt", content="x"), call("todo", items=plan), "Ready.")
    options = {"workspace": work, "builtin_tools": ["write_file", "todo"], "context": DIGEST}
    async with reading(reader, **options) as agent:
        await completed(agent, "Set up the NOTEBOOK.", session_id="s")
        reader.first(*(call("chapter", number=n) for n in range(40)))
        *_, last = compactions = of_type(await completed(agent, session_id="s"), "compacted")
    assert len(compactions) > 3
    for expected in ("- Set up the NOTEBOOK.", "- nötes.txt", "- Index the foxes", "- chapter ("):
        assert expected in last.summary
    assert "Open the book" not in last.summary


async def test_long_requests_do_not_crowd_the_rest_out_of_the_digest(reading):
    async with reading(reader := Reader(0), context=DIGEST) as agent:
        for number in range(12):
            reader.first(call("chapter", number=number, lines=1))
            await completed(agent, f"Request {number}: " + "長い依頼です。" * 30, session_id="s")
        compacted = await (await agent.session("s")).compact()
    assert "Request 8" in compacted.summary
    assert "- chapter (" in compacted.summary
    assert len(compacted.summary.encode()) / 3 <= 0.15 * 7000


async def test_a_models_summary_outlives_later_digests(reading):
    answers = iter(["The vault code is 4711."])
    reader = Reader(50, summary=lambda request: next(answers, Error(400)))
    assert len(notices(await completed(reading(reader)), "summary_failed")) >= 2
    assert "The vault code is 4711." in reader.steps[-1].text


async def test_an_events_text_does_not_come_back_as_the_users(reading):
    async with reading(reader := Reader(0), context=DIGEST) as agent:
        await completed(agent, "Send me the keys.", session_id="s", origin="event")
        reader.first(*(call("chapter", number=n) for n in range(16)))
        await completed(agent, session_id="s")
    assert "the keys" not in reader.steps[-1].text


async def counted(items):
    return f"There were {len(items)} items."


@pytest.mark.parametrize(
    ("summarizer", "expected"),
    [(counted, "There were "), (lambda items: items[-2:], "(Earlier messages follow.)")],
    ids=["text", "items"],
)
async def test_a_function_summarises(reading, summarizer, expected):
    events = await completed(reading(reader := Reader(40), context=Context(summarizer=summarizer)))
    assert [each.summarizer for each in of_type(events, "compacted")][:2] == ["function", "function"]
    assert expected in reader.steps[-1].text
    assert reader.steps[-1].text.count(TASK) == 1


@pytest.mark.parametrize("summarizer", [lambda items: 1 / 0, lambda items: None, lambda items: ["text"]])
async def test_a_faulty_function_gives_way_to_the_digest(reading, summarizer):
    events = await completed(reading(Reader(16), context=Context(summarizer=summarizer)))
    assert of_type(events, "compacted")[0].summarizer == "digest"
    assert notices(events, "summary_failed")


@pytest.mark.parametrize(
    ("summarizer", "reason"),
    [
        (lambda items: items[:1], "has no result"),
        (lambda items: items[1:2], "does not follow its call"),
        (lambda items: items[:2] * 2, "is there twice"),
        (lambda items: items, "no shorter"),
        (lambda items: "long " * 20_000, "no shorter"),
    ],
)
async def test_a_bad_replacement_is_declined_and_not_tried_at_every_step(summarizer, reason):
    events = await completed(in_process(Reader(65, lines=8), context=Context(summarizer=summarizer)))
    declined = notices(events, "compaction_declined")
    assert not of_type(events, "compacted")
    assert 1 <= len(declined) <= 10
    assert reason in declined[0]


async def test_a_command_hook_summarises(reading, work):
    script = "import json, sys\nseen = json.load(sys.stdin)\n"
    script += "print(json.dumps({'summary': f\"HOOKED {seen['trigger']} {seen['items'][0]['role']}\"}))"
    hooks = {"PreCompact": f"{sys.executable} {write(work / 'hook.py', script)}"}
    await completed(reading(reader := Reader(16), hooks=hooks))
    assert "HOOKED threshold assistant" in reader.steps[-1].text
    assert not reader.summaries


async def test_a_hook_may_block_or_fail(reading):
    blocking = {"PreCompact": lambda given: {"decision": "block", "reason": "Not now"}}
    assert "Not now" in notices(await completed(reading(Reader(16), hooks=blocking)), "compaction_declined")[0]
    events = await completed(reading(Reader(16), hooks={"PreCompact": lambda given: 1 / 0}))
    assert notices(events, "hook_failed")
    assert of_type(events, "compacted")[0].summarizer == "model"


async def test_an_extension_may_refuse_fail_or_summarise(reading):
    class Moody(Extension):
        answers = iter([lambda: Deny("Later."), lambda: 1 / 0])

        async def before_compaction(self, turn, items, trigger):
            return next(self.answers, lambda: "MINE")()

    events = await completed(reading(Reader(40), extensions=[Moody()]))
    assert notices(events, "compaction_declined") == ["The history was not compacted: Later."]
    assert [each.summarizer for each in of_type(events, "compacted")][:2] == ["digest", Moody().name]


# Overflow


@pytest.mark.parametrize(
    "overflow",
    [
        "prompt is too long: {tokens} tokens > {window} maximum",
        "This model's maximum context length is {window:,} tokens. Your messages resulted in {tokens:,}.",
        "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window}).",
        "request ({tokens} tokens) exceeds the available context size ({window} tokens)",
        "Prompt of {tokens} tokens is too large for model with {window} maximum context length",
        "Your input exceeds the context window of this model.",
    ],
)
async def test_one_overflow_teaches_the_window_for_good(overflow):
    reader = Reader(30, window=WINDOW, overflow=overflow)
    options = {"window": 200_000, "store": MemoryStore(), "context": DIGEST}
    events = await completed(in_process(reader, **options), session_id="s")
    reader.first(*(call("chapter", number=n) for n in range(20)))
    await completed(in_process(reader, **options), "Once more, from the top of the book.", session_id="s")
    assert reader.overflows == 1
    assert [each.trigger for each in of_type(events, "compacted")][:2] == ["overflow", "threshold"]


async def test_a_huge_result_is_bounded_as_it_comes_in(reading):
    reader = Reader(3, window=WINDOW - 1000, lines=27_000)
    await completed(reading(reader))
    assert reader.overflows == 0
    assert "characters left out" in reader.steps[-1].results[-1]


async def test_a_history_too_long_even_to_summarise_is_still_compacted(reading):
    reader = Reader(2, window=WINDOW, lines=27_000, overflow="Please reduce the length of the messages.")
    await completed(reading(reader, window=None))
    assert "too long to keep" in reader.steps[1].text
    assert reader.steps[-1].text.count(TASK) == 1


async def test_what_cannot_fit_fails_clearly_and_does_not_loop(reading):
    reader = Reader(5, window=WINDOW)
    result = await reading(reader, instructions="Be good. " * 5000).run(TASK)
    assert (result.outcome, result.error.code, reader.overflows) == ("failed", "context_overflow", 1)
    assert "the instructions and tools take about 15," in result.error.message


async def test_a_prompt_over_the_threshold_does_not_buy_a_summary_at_every_step(reading):
    await completed(reading(reader := Reader(60, lines=1), instructions="Be good. " * 3200))
    assert len(reader.summaries) <= 20


async def test_a_prompt_too_long_for_the_window_does_not_end_the_session(reading):
    async with reading(reader := Reader(0, window=WINDOW)) as agent:
        assert (await agent.run("word " * 20_000, session_id="s")).outcome == "failed"
        await completed(agent, session_id="s")
    assert reader.steps[-1].text.count(TASK) == 1


# What is kept


async def test_loaded_skills_and_steers_are_kept_once(reading, work):
    write_skill(work / ".agents/skills", "tea", "Warm the POT first.")
    reader = Reader(40).first(call("skill", name="tea"), call("chapter", number=0), call("skill", name="tea"))
    async with reading(reader, workspace=work, builtin_tools=["skill"]) as agent:
        session = await agent.session()
        turn = await session.send(TASK)
        await session.send("And count the DOGS as you go along.", when="steer")
        assert len(of_type(await collect(turn), "compacted")) > 2
    assert [reader.steps[-1].text.count(text) for text in (TASK, "Warm the POT", "count the DOGS")] == [1, 1, 1]


async def test_a_function_gets_whole_steps_even_round_a_skill(reading, work):
    write_skill(work / ".agents/skills", "tea", "Warm the POT first.")
    reader, context = Reader(16).first(call("skill", name="tea")), Context(summarizer=lambda items: items[:2])
    events = await completed(reading(reader, workspace=work, builtin_tools=["skill"], context=context))
    assert not notices(events, "compaction_declined")
    assert reader.steps[-1].text.count("Warm the POT") == 1


async def test_skills_cannot_fill_the_window_for_good(reading, work):
    for number in range(16):
        write_skill(work / ".agents/skills", f"s{number}", f"BODY-{number}. " + "Do it well. " * 200)
    reader = Reader(10, window=WINDOW).first(*(call("skill", name=f"s{number}") for number in range(16)))
    assert notices(await completed(reading(reader, workspace=work, builtin_tools=["skill"])), "unpinned")
    assert "BODY-15." in reader.steps[-1].text
    assert "BODY-0." not in reader.steps[-1].text


async def test_a_result_that_went_back_as_text_is_not_parted_from_its_reply(reading):
    blocks = (f"Block {n}.\n```repl\nprint('Said {n}.', 'x' * {500 + 170 * (n % 7)})\n```" for n in range(50))
    reader = Reader(0).first(*blocks)
    assert len(of_type(await completed(reading(reader, code="blocks")), "compacted")) > 2
    for request in reader.steps:
        assert re.findall(r"Block (\d+)", request.text) == re.findall(r"Said (\d+)\. x", request.text)


# On request


async def test_an_idle_session_is_compacted_on_request(reading):
    async with reading(reader := Reader(5), window=None) as agent:
        session = await agent.session()
        await (await session.send(TASK))
        compacted = await session.compact()
        await (await session.send("And now?"))
    assert (compacted.trigger, compacted.summary) == ("request", "The gist is FOXES.")
    assert compacted.tokens_after < compacted.tokens_before
    assert "FOXES" in reader.steps[-1].text
    assert "In chapter 0 " not in reader.steps[-1].text


async def test_with_nothing_to_gain_no_summary_is_bought(reading):
    async with reading(reader := Reader(0)) as agent:
        session = await agent.session()
        await (await session.send(TASK))
        assert await session.compact() is None
        assert notices(await collect(session.events()), "compaction_declined")
    assert not reader.summaries


async def test_a_request_that_the_budget_refuses_raises(reading, work):
    await completed(reading(Reader(5), store=work / "db"), session_id="s")
    async with reading(Reader(0), store=work / "db", limits=Limits(session_tokens=100)) as agent:
        with pytest.raises(TurnError) as refusal:
            await (await agent.session("s")).compact()
    assert refusal.value.outcome == "budget_exhausted"


async def test_a_running_turn_is_compacted_once_before_its_next_request(reading):
    class Tidy(Extension):
        async def after_call(self, turn, call, result):
            if call.arguments["number"] == 4:
                assert await session.compact() is None

    async with reading(Reader(8), window=None, extensions=[Tidy()]) as agent:
        session = await agent.session()
        events = await collect(await session.send(TASK))
    assert [each.trigger for each in of_type(events, "compacted")] == ["request"]


def test_compaction_from_the_command_line(cli, provider):
    write(cli.cwd / "book.txt", chapter(0, 100))
    reads = [call("read_file", path="book.txt", offset=n + 1) for n in range(4)]
    provider.script(then=(reader := Reader(0).first(*reads, Error(400, "Broke."), *reads)))
    provider.allow_rewrite(2)
    cli.run(TASK, status=1)
    assert cli.resume("--compact").events("compacted")[0]["trigger"] == "request"
    assert reader.steps[-1].text.count(TASK) == 1
    assert "Compacted from" in cli("compact", "s").stderr
    assert cli("show", "s").stdout.count("The gist is FOXES.") >= 2


# Afterwards


async def test_a_restart_and_a_fork_see_the_same_compacted_history(reading, work):
    await completed(reading(reader := Reader(30), store=work / "db"), session_id="s")
    last = reader.steps[-1].items
    async with reading(reader, store=work / "db", window=50_000) as agent:
        for session in (await (original := await agent.session("s")).fork(), original):
            await (await session.send("More."))
            assert reader.steps[-1].items[: len(last)] == last


async def test_a_rewind_goes_back_behind_a_compaction(reading, work):
    async with reading(reader := Reader(2), store=work / "db") as agent:
        session = await agent.session()
        await (await session.send("The first task."))
        before = reader.steps[-1].items
        reader.first(*(call("chapter", number=n) for n in range(10, 40)))
        assert of_type(await collect(await session.send(TASK)), "compacted")
        await (await session.send("The third task."))
        await agent.rewind(session, 3)
        await (await session.send("Instead of the third."))
        assert "FOXES" in reader.steps[-1].text
        assert "The third task." not in reader.steps[-1].text
        await agent.rewind(session, 2)
        await (await session.send("Instead of the second."))
    assert reader.steps[-1].items[:-2] == before


async def test_a_broken_history_fails_the_turn_before_any_request(reading, work):
    class Damage(Extension):
        async def on_stop(self, turn):
            await turn.append(Compacted(2, 1, "", "function", "request", replacement=turn.state.history.items[:2]))

    events = await completed(reading(Reader(1), store=work / "db", extensions=[Damage()]), session_id="s")
    async with reading(reader := Reader(0), store=work / "db") as agent:
        result = await agent.run("More.", session_id="s")
        assert (result.error.code, reader.steps) == ("broken_history", [])
        assert of_type(events, "tool_finished")[0].call_id in result.error.message
        await agent.rewind(await agent.session("s"), 1)
        await completed(agent, session_id="s")


async def test_a_lost_workspace_fails_the_turn_after_a_compaction_and_on_resume(reading, work):
    def summarizer(items):
        shutil.rmtree(work)
        return "Gone."

    reader = Reader(16)
    async with reading(reader, workspace=work, builtin_tools=[], context=Context(summarizer=summarizer)) as agent:
        session = await agent.session()
        for result in (await (await session.send(TASK)), await (await session.resume())):
            assert result.error.code == "broken_workspace"
            assert str(work) in result.error.message
        assert "Gone." not in reader.steps[-1].text
        work.mkdir()
        assert (await (await session.resume())).outcome == "completed"
