"""The limits of docs/limits.md that no test of their feature meets. The largest are lowered first."""

import os

import pytest
from helpers import PNG, shell
from wires import NO_RETRY, read_request, socket_server

from turnwheel import Agent, Image, Model, ToolContext, UsageError, tool
from turnwheel.core import outputs, variables
from turnwheel.core.files import read_settings_file
from turnwheel.reports import importing, jsonl
from turnwheel.stores import open_store
from turnwheel.testing import ScriptedModel, call
from turnwheel.tools import memory
from turnwheel.tools.outside_tool import OutsideTool

MB = 2**20


@pytest.mark.parametrize(
    ("prompt", "options", "refusal"),
    [
        (lambda: "x" * (16 * MB + 1), {}, "over 16,777,216 characters"),
        (lambda: Image.from_bytes(PNG + bytes(20 * MB)), {}, "over 20 MB"),
        (lambda: "Go.", {"session_id": "x" * 201}, "1 to 200 printable"),
        (lambda: "Go.", {"variables": {"big": "x" * MB}}, "big is over 1 MB"),
    ],
)
async def test_an_input_is_refused_before_a_turn_starts(monkeypatch, prompt, options, refusal):
    monkeypatch.setattr(variables, "MAX_VARIABLE_BYTES", MB)
    agent = Agent(ScriptedModel(), code="tool")
    with pytest.raises(UsageError, match=refusal):
        await agent.run(prompt(), **options)
    assert await agent.sessions() == []


@pytest.mark.parametrize("kind", ["large", "device", "fifo"])
@pytest.mark.parametrize(
    ("flags", "limit"),
    [("--agent {}", 4), ("--json-schema {}", 4), ("--set model.api_key_file='{}'", 4), ("--image {}", 20)],
)
def test_a_file_that_is_too_large_or_not_regular_is_refused(cli, tmp_path, flags, limit, kind):
    path = "/dev/zero" if kind == "device" else tmp_path / "file"
    if kind == "fifo":
        os.mkfifo(path)
    elif kind == "large":
        path.touch()
        os.truncate(path, (limit + 1) * MB)
    refusal = f"over {limit} MB" if kind == "large" else "not a regular file"
    assert refusal in cli.run("Go.", *(each.format(path) for each in flags.split()), status=2).stderr


def test_a_pipe_that_a_shell_hands_over_is_read():
    reading, writing = os.pipe()
    os.write(writing, b"steps = 3")
    os.close(writing)
    assert read_settings_file(f"/dev/fd/{reading}") == "steps = 3"
    os.close(reading)


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (lambda: bytes(3 * MB), "holds no session"),
        (lambda: b'{"type":"session","format":2,"id":"s"}' + (b" " * 1000 + b"\n") * 4000, "is over 3 MB"),
        (lambda: b'{"type":' + bytes(2 * MB), "a line of over 1 MB"),
        (lambda: b'{"type":"web log"}\n' * 20_000, "over 10,000 damaged lines"),
    ],
)
async def test_an_import_past_a_limit_is_refused_and_stores_nothing(monkeypatch, data, refusal):
    monkeypatch.setattr(jsonl, "MAX_EXPORT_BYTES", 3 * MB)
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", MB)
    with pytest.raises(UsageError, match=refusal):
        await importing.import_session(store := open_store(None), data(), "file")
    assert await store.sessions() == []


async def test_what_a_model_asks_too_much_of_is_an_error_that_it_can_read(run, work):
    (work / "large.png").write_bytes(PNG + bytes(17 * MB))
    (work / "wide.txt").write_text("x" * 200_001)
    refusals = {
        "at most 100 items": call("todo", items=[{"text": "A task.", "status": "pending"}] * 101),
        "1 to 1,000 characters": call("remember", note="x" * 1001),
        "too large to show": call("read_file", path="large.png"),
        "the line has 200,001 characters": call("read_file", path="wide.txt"),
        "1,048,576 characters": call("run_code", code="#" * (MB + 1)),
        "did not start": shell("#" * (3 * MB)),
    }
    tools = {each.name for each in refusals.values()}
    results = await run(list(refusals.values()), code="tool", builtin_tools=tools - {"run_code"})
    assert len(results) == len(refusals)
    assert [words for words in refusals if not any(words in result.output for result in results)] == []


async def test_calls_nest_eight_deep(run):
    @tool
    async def again(context: ToolContext) -> str:
        return await context.call("again")

    results = await run(call("again"), tools=[again])
    assert (len(results), results[-1].output) == (9, "Calls may be nested 8 deep at most.")


async def test_only_so_much_of_an_output_is_kept(run, monkeypatch, tmp_path):
    monkeypatch.setattr(outputs, "MAX_KEPT_CHARS", 50_000)
    store = tmp_path / "s.db"
    (result,) = await run(call("talk"), tools=[tool(lambda: "x" * MB, name="talk")], store=store)
    async with Agent(ScriptedModel(), store=store) as agent:
        assert 40_000 < len(await agent.store.get_blob(result.session_id, result.blob)) < 51_000


async def test_a_project_has_only_so_many_notes(monkeypatch):
    monkeypatch.setattr(memory, "MAX_NOTES", 1)
    notes = Agent(ScriptedModel()).memory()
    await notes.add("One.")
    with pytest.raises(UsageError, match="notes already"):
        await notes.add("Two.")


def test_an_outside_tools_schema_is_bounded():
    class Wordy(OutsideTool):
        async def perform(self, arguments, context):
            raise AssertionError

    with pytest.raises(UsageError, match="over 100,000 characters"):
        Wordy("wordy", "", {"type": "object", "description": "x" * 100_000})


async def test_headers_without_end_are_refused():
    async def ramble(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\n")
        while True:
            writer.write(b"x-more: " + b"x" * 1000 + b"\r\n")
            await writer.drain()

    async with socket_server(ramble) as port:
        result = await Agent(Model("openai-chat:m", base_url=f"http://127.0.0.1:{port}", retry=NO_RETRY)).run("Go.")
    assert (result.outcome, result.error.code) == ("failed", "stream_cut")


async def test_a_script_too_large_to_judge_is_not_run_unasked(run):
    permissions = {"mode": "full", "deny": ["exec_command(git push:*)"], "unattended": "deny"}
    results = await run([shell("#" * 200_001), shell("true; " * 5000)], permissions=permissions)
    assert [result.output.startswith("[refused]") for result in results] == [True, True]
