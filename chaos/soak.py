"""One agent, open for many steps: first in many short sessions, then in one long one."""

import asyncio
import gc
import itertools
import multiprocessing
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from turnwheel import Agent, Model, RetryPolicy
from turnwheel.testing import Error, Provider, Reply, call

_WARM_UP_TURNS = 18  # more than the sessions and interpreters that an agent keeps at hand
_SPARE_BLOCKS, _SPARE_MB = 3000, 15  # for bounded caches that are still filling


class Held(NamedTuple):
    blocks: int
    """Of Python's allocator: about one for each object."""
    resident_mb: int
    descriptors: int
    tasks: int
    threads: int
    processes: int


def run(steps):
    """Returns the number of leaks."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    steps_a_turn = min(25, 8 + steps // 100)
    provider = context.Process(target=_serve, args=(theirs, steps_a_turn))  # so that what it holds is not counted
    provider.start()
    try:
        with tempfile.TemporaryDirectory(prefix="soak-") as folder:
            found = asyncio.run(_soak(ours.recv(), Path(folder), steps, _WARM_UP_TURNS * steps_a_turn))
    finally:
        ours.close()
        provider.join()
    print(*found, f"{len(found)} leaks", sep="\n")
    return len(found)


async def _soak(base_url, folder, steps, warm_up):
    (work := folder / "work").mkdir()
    (work / "notes.txt").write_text("A line of the notes.\n" * 20)
    model = Model("openai-chat:soak", base_url=base_url, context_window=16_000, retry=RetryPolicy(initial_delay=0))
    tools = ["read_file", "write_file", "exec_command", "delegate"]
    agent = Agent(
        model, store=folder / "store.db", workspace=work, permissions="full", builtin_tools=tools, code="tool"
    )
    outside = await _held("Before the agent opens")
    async with agent:
        await _work(agent, None, warm_up)
        warm = await _held("Warmed up")
        await _work(agent, None, steps)
        found = leaks(warm, await _held(f"After {steps:,} steps in short sessions"), steps)
        session = await agent.session()
        await _work(agent, session, steps)
        await _held(f"After {steps:,} steps in one session")
        del session
        for _ in range(_WARM_UP_TURNS):
            await agent.session()
        found += leaks(warm, await _held("With that session let go"), 2 * steps)
    closed = await _held("After the agent closes")
    return found + [
        f"{name} outlived the agent"
        for name in ("tasks", "processes")
        if getattr(closed, name) > getattr(outside, name)
    ]


async def _work(agent, session, steps):
    for number in itertools.count():
        if steps <= 0:
            return
        current = session or await agent.session()
        turn = await current.send("Do the job.")
        async for event in turn:
            if event.type == "child_started" and number % 4 == 3:
                await current.cancel()
            elif event.type == "retry":
                await current.send("Go on.", when="steer")
        result = await turn
        assert result.outcome in ("completed", "cancelled"), result.error
        steps -= result.steps


async def _held(when):
    await asyncio.sleep(0.2)  # for what has been told to end
    gc.collect()
    process = psutil.Process()
    held = Held(
        sys.getallocatedblocks(),
        process.memory_info().rss >> 20,
        process.num_fds(),
        len(asyncio.all_tasks()),
        threading.active_count(),
        len(process.children(recursive=True)),
    )
    print(f"{when}: {', '.join(f'{count:,} {name}' for name, count in held._asdict().items())}", flush=True)
    return held


def leaks(before, after, steps):
    """Pools of connections, threads and interpreters may grow by a few. A leak grows with the work."""
    allowed = Held(_SPARE_BLOCKS + steps // 2, _SPARE_MB + steps // 500, descriptors=3, tasks=0, threads=3, processes=1)
    return [
        f"{name} grew from {was:,} to {now:,}"
        for name, was, now, most in zip(Held._fields, before, after, allowed, strict=True)
        if now - was > most
    ]


def _serve(pipe, steps_a_turn):
    turn = itertools.cycle(
        [
            call("exec_command", cmd="echo ran"),
            call("write_file", path="out.txt", content="Written."),
            call("run_code", code="text = read_file(path='notes.txt')\nllm_query(text[:50])"),
            Error(500),
            Reply("This breaks off", end="cut"),
            call("delegate", task="Child task: look at the notes."),
            *[["Reading the notes.", call("read_file", path="notes.txt")]] * (steps_a_turn - 6),
            "Done.",
            "Done.",
        ]
    )

    def answer(seen):
        provider.requests.clear()
        return next(turn) if "delegate" in seen.tools else "A short answer."

    with Provider(then=answer) as provider:
        provider.allow_rewrite(float("inf"))
        pipe.send(provider.base_url())
        pipe.poll(None)
