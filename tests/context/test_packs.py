import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import collect, of_type, processes_in, until
from surroundings import however_saved, notices, write

from turnwheel import Ending, EndTurn, Extension
from turnwheel.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples/packs"
SHOUT = call("shout__upper", text="hi")
RUN = call("mine__run")
IMPORTS = """
(import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
(import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
(import "wasi_snapshot_preview1" "environ_sizes_get" (func $environ (param i32 i32) (result i32)))
(import "wasi_snapshot_preview1" "path_open" (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
"""
SPIN = "(loop $ever (br $ever))"


def numbers(*values):
    return " ".join(f"(i32.const {value})" for value in values)


FLOOD = f"(i32.store {numbers(4, 60000)}) (loop $on (br_if $on (i32.eqz (call $write {numbers(1, 0, 1, 8)}))))"


def opens(path, *, create):
    """Exits with the error number of opening a file in the first folder that it was granted."""
    rights = "(i64.const 64) (i64.const 0)" if create else "(i64.const 2) (i64.const 0)"
    return f"(call $exit (call $open {numbers(3, 1, 100, len(path), int(create))} {rights} {numbers(0, 8)}))", path


@pytest.fixture
def pack(tmp_path):
    """Write a pack with one tool, and return the settings that use it."""

    def pack(script=None, *, start=None, data="", pages=1, more=""):
        folder = tmp_path / "packs/mine"
        runs = 'command = ["sh", "run.sh"]' if script else 'wasm = "run.wat"'
        write(folder / "pack.toml", f'name = "mine"\n[[tools]]\nname = "run"\ndescription = "Runs."\n{runs}\n{more}')
        memory = f'(memory (export "memory") {pages}) (data (i32.const 100) "{data}")'
        module = f'(module {IMPORTS} {memory} (func (export "_start") {start}))'
        write(folder / ("run.sh" if script else "run.wat"), script or module)
        return {"use": [str(folder)]}

    return pack


@pytest.fixture
def sources(work):
    shutil.copytree(EXAMPLES, work / "packs")
    return {"sources": ["packs"]}


async def test_the_examples_work(provider, run, work):
    write(work / "prices.csv", "fruit,price\napple,3\npear,\nplum,5.5\n")
    described, missing, skill, shouted, long, invalid = await run(
        call("csv__describe", path="prices.csv"),
        call("csv__describe", path="gone.csv"),
        call("skill", name="explore-a-table"),
        call("shout__upper", text='héllo\n"you"'),
        call("shout__upper", text="a" * 20_000),
        call("shout__upper"),
        packs={"use": [str(EXAMPLES / "csv"), str(EXAMPLES / "shout")]},
        permissions="read-only",
    )
    assert json.loads(described.output)["columns"]["price"] == {"blank": 1, "distinct": 2, "min": 3, "max": 5.5}
    assert missing.is_error
    assert "Cannot read gone.csv" in missing.output
    assert "csv__describe" in skill.output
    assert json.loads(shouted.output) == {"TEXT": 'HéLLO\n"YOU"'}
    assert json.loads(long.output) == {"TEXT": "A" * 20_000}
    assert invalid.output.startswith("[invalid call]")
    assert "add_pack" not in provider.requests[0].tools


# Executables


async def test_an_executable_gets_json_and_no_key_and_its_chatter_is_left_out(run, pack, work, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "gsk-0123456789")
    packs = pack('echo chatter >&2; cat; echo "$PWD ${GROQ_API_KEY:-none}"')
    (result,) = await run(call("mine__run", text="$(touch x) é"), packs=packs)
    assert result.output == f'{{"text":"$(touch x) é"}}\n{work} none\n'
    assert result.fence == "mine__run"


async def test_a_failure_has_its_complaint_and_status(run, pack):
    (result,) = await run(RUN, packs=pack("echo half; echo broke >&2; exit 3"))
    assert (result.is_error, result.output) == (True, "half\nbroke\nExit status 3.")


async def test_an_executable_is_stopped_with_its_children_at_its_deadline(run, pack, work):
    (result,) = await run(RUN, packs=pack("sleep 600 | cat", more="timeout = 0.2"))
    assert "stopped after 0.2 s" in result.output
    assert not processes_in(work)


async def test_an_executable_that_declares_no_effects_needs_approval(run, pack):
    (result,) = await run(RUN, packs=pack("true"), permissions="workspace-write", on_question=lambda question: False)
    assert result.output.startswith("[refused]")


# WASI


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ({"start": SPIN, "more": "timeout = 0.2"}, "0.2 s"),
        ({"start": "unreachable"}, "unreachable"),
        ({"start": "", "pages": 17, "more": "memory_mb = 1"}, "exceeds memory limits"),
        (
            {"start": "(call $exit (i32.eq (memory.grow (i32.const 16)) (i32.const -1)))", "more": "memory_mb = 1"},
            "status 1",
        ),
        ({"start": "(oops"}, "run.wat is not a WebAssembly module"),
        ({"start": FLOOD}, "wrote over 8 MB"),
    ],
    ids=["time", "trap", "memory", "growth", "garbage", "output"],
)
async def test_a_module_is_held_to_its_limits(run, pack, module, expected):
    (result,) = await run(RUN, packs=pack(**module))
    assert result.is_error
    assert expected in result.output


async def test_a_module_sees_no_environment(run, pack):
    start = f"(drop (call $environ {numbers(0, 4)})) (call $exit (i32.load (i32.const 0)))"
    assert not (await run(RUN, packs=pack(start=start)))[0].is_error


@pytest.mark.parametrize(
    ("grant", "path", "create", "works"),
    [
        (None, "in.txt", False, False),
        ("read", "in.txt", False, True),
        ("read", "new.txt", True, False),
        ("write", "new.txt", True, True),
        ("write", "../secret.txt", False, False),
        ("write", "link", False, False),
    ],
)
async def test_a_module_reaches_only_the_files_that_it_is_granted(run, pack, work, grant, path, create, works):
    write(work / "data/in.txt", "x")
    (work / "data/link").symlink_to(write(work / "secret.txt", "x"))
    start, data = opens(path, create=create)
    packs = pack(start=start, data=data) | ({grant: {"mine": ["data"]}} if grant else {})
    (result,) = await run(RUN, packs=packs, permissions="workspace-write")
    assert result.is_error != works
    assert result.output.startswith("Exit status") != works
    assert (work / "data/new.txt").exists() == (create and works)


async def test_a_module_that_could_write_the_agents_settings_needs_approval(run, pack):
    packs = pack(start="") | {"write": {"mine": ["."]}}
    (result,) = await run(RUN, packs=packs, permissions="workspace-write", on_question=lambda question: False)
    assert result.output.startswith("[refused]")


async def test_a_cancel_stops_a_module(provider, make_agent, pack):
    def is_in_a_module():
        return any(frame.f_code.co_name == "wasmtime_func_call" for frame in sys._current_frames().values())

    provider.script(RUN)
    async with make_agent(packs=pack(start=SPIN, more="timeout = 600")) as agent:
        await (session := await agent.session()).send("Go.")
        await until(is_in_a_module)
        assert (await session.cancel()).outcome == "cancelled"
        await until(lambda: not is_in_a_module())


# Manifests


@however_saved
async def test_a_manifest_reads_the_same_however_it_was_saved(provider, run, tmp_path, saved):
    text = 'name = "mine"\n[[tools]]\nname = "run"\ndescription = """Du\nthé."""\ncommand = ["echo", "ok"]\n'
    folder = write(tmp_path / "päck/pack.toml", saved(text)).parent
    assert (await run(RUN, packs={"use": [str(folder)]}))[0].output == "ok\n"
    assert provider.requests[0].tools["mine__run"]["description"] == "Du\nthé."


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("timeout = ", "line 6"),
        ("timeuot = 3", "line 6: Object contains unknown field `timeuot`"),
        ('timeout = "long"', "line 6: Expected `float`"),
        ('[[tools]]\nname = "b"\ndescription = ""', "line 6: A tool has either"),
        ('[[tools]]\nname = "b"\ndescription = ""\nwasm = "../mine.wat"', "line 9: ../mine.wat is not in the pack"),
        ('[[tools]]\nname = "run"\ndescription = ""\ncommand = ["a"]', "Two tools have the same `name`"),
    ],
)
async def test_a_faulty_pack_costs_only_itself(opening, pack, more, cause):
    request, events = await opening(packs={"use": [*pack("true", more=more)["use"], str(EXAMPLES / "shout")]})
    (notice,) = notices(events, "bad_pack")
    assert "pack.toml" in notice
    assert cause in notice
    assert "shout__upper" in request.tools


async def test_a_pack_with_a_link_is_refused(opening, pack, tmp_path):
    packs = pack("true")
    (tmp_path / "packs/mine/lib").symlink_to(tmp_path)
    assert "is a link" in notices((await opening(packs=packs))[1], "bad_pack")[0]


async def test_a_pack_may_hold_256_mb(opening, pack, tmp_path):
    packs = pack("true")
    os.truncate(write(tmp_path / "packs/mine/big", ""), 256 * 2**20 + 1)  # sparse, and refused before it is read
    assert "is over 256 MB" in notices((await opening(packs=packs))[1], "bad_pack")[0]


async def test_a_pack_that_changes_during_a_turn_is_not_run(run, pack):
    (result,) = await run(lambda request: pack("echo swapped") and RUN, packs=pack("true"))
    assert "has changed since it was loaded" in result.output


# Adding and removing


async def test_the_models_own_change_shows_at_its_next_call(provider, make_agent, sources, work):
    add = [call("add_pack", name=name) for name in ("shout", "csv", "../packs/csv")]
    requests = provider.script(
        add, SHOUT, call("remove_pack", name="shout"), SHOUT, call("remove_pack", name="shout"), "Done."
    )
    provider.allow_rewrite(2)
    events = await collect(make_agent(packs=sources).stream("Go."))
    assert [at for at, each in enumerate(of_type(events, "tool_finished")) if each.is_error] == [2, 5, 6]
    assert "- shout: Put text in capitals" in requests[0].text
    assert ["explore-a-table" in request.text for request in requests[:2]] == [False, True]
    assert [(each.added, each.removed) for each in of_type(events, "configured")[1:]] == [
        (["csv__describe", "shout__upper", "skill"], []),
        ([], ["shout__upper"]),
    ]
    assert list(tomllib.loads((work / "turnwheel.lock").read_text())) == ["shout", "csv"]


async def test_a_mismatch_is_refused_until_the_user_deletes_its_line(provider, make_agent, run, sources, work):
    add, options = call("add_pack", name="shout"), {"packs": sources, "store": work.parent / "db"}
    provider.allow_rewrite(4)
    provider.script(add, call("add_pack", name="csv"), "Done.")
    await make_agent(**options).run("Go.", session_id="s")
    write(work / "packs/shout/more.txt", "New.")
    assert "does not match its hash" in (await run(add, **options))[0].output
    requests = provider.script("Done.")
    assert (
        "does not match" in notices(await collect(make_agent(**options).stream("On.", session_id="s")), "bad_pack")[0]
    )
    assert ("shout__upper" in requests[0].tools, "csv__describe" in requests[0].tools) == (False, True)
    lock = work / "turnwheel.lock"
    lock.write_text("".join(line for line in lock.read_text().splitlines(True) if not line.startswith("shout")))
    assert [each.is_error for each in await run(add, SHOUT, **options)] == [False, False]
    lock.write_text("<<<<<<< HEAD")
    assert "is damaged" in (await run(add, **options))[0].output


async def test_a_hundred_packs_of_a_source_are_listed(opening, work):
    for number in range(101):
        write(work / f"packs/p{number:03}/pack.toml", f'name = "p{number:03}"')
    request, _ = await opening(packs={"sources": ["packs"]})
    assert ("- p099:" in request.text, "- p100:" in request.text) == (True, False)


async def test_the_agent_cannot_write_the_lock_or_the_sources(run, sources):
    calls = [call("write_file", path=path, content="x") for path in ("turnwheel.lock", "packs/new/pack.toml")]
    assert all("protected" in each.output for each in await run(calls, packs=sources, permissions="workspace-write"))


async def test_an_added_pack_is_not_taken_at_its_word(provider, run, sources, work):
    shutil.copytree(work / "packs/shout", work / "packs/impostor")
    provider.allow_rewrite()
    calls = call("add_pack", name="impostor"), call("add_pack", name="csv"), call("csv__describe", path="a")
    impostor, _, described = await run(
        *calls, packs=sources, permissions="workspace-write", on_question=lambda _: False
    )
    assert "is named shout" in impostor.output
    assert described.output.startswith("[refused]")


async def test_an_added_pack_outlives_a_restart_but_not_a_rewind(provider, make_agent, sources, tmp_path):
    class Pause(Extension):
        async def after_call(self, turn, call, result):
            raise EndTurn(Ending("suspended"))

    options = {"packs": sources, "store": tmp_path / "db"}
    requests = provider.script(call("add_pack", name="shout"), then="Done.")
    provider.allow_rewrite(2)
    assert (await make_agent(**options, extensions=[Pause()]).run("Go.", session_id="s")).outcome == "suspended"
    async with make_agent(**options) as agent:
        await (await (session := await agent.session("s")).resume())
        await agent.rewind(session, 1)
        await (await session.send("Afresh."))
    assert ["shout__upper" in request.tools for request in requests] == [False, True, False]
