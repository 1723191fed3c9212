"""`turnwheel demo`: a worker is killed in the middle of a tool, and another finishes its turn."""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turnwheel.agent import Agent
from turnwheel.cli.terminal import one_line, show
from turnwheel.core import events as e
from turnwheel.testing import ScriptedModel, Seen, call
from turnwheel.testing.script import Step

TASK = "Pay the three invoices, and record each in ledger.txt."
PAYMENTS = ["paid invoice 1", "paid invoice 2", "paid invoice 3"]
_WAIT_SECONDS = 30


def _model(seen: Seen) -> Step:
    """It goes by the history alone, as a real model does, so it carries on in any process."""
    match seen.results:
        case []:
            return call("exec_command", cmd=f"echo {PAYMENTS[0]} >> ledger.txt")
        case [_]:
            return call("exec_command", cmd=f"echo {PAYMENTS[1]} >> ledger.txt; sleep 60", yield_time_ms=30_000)
        case [_, second] if second.startswith("[outcome unknown]"):
            return [
                "I cannot tell whether the second payment went through, so I will look.",
                call("read_file", path="ledger.txt"),
            ]
        case [_, _, ledger] if PAYMENTS[1] in ledger:
            return call("exec_command", cmd=f"echo {PAYMENTS[2]} >> ledger.txt")
    return "All three invoices are paid."


async def _work(folder: Path, *, resuming: bool) -> None:
    agent = Agent(ScriptedModel(then=_model), workspace=folder / "work", store=folder / "demo.db", permissions="full")
    async with agent:
        session = await agent.session("demo")
        async for event in await (session.resume() if resuming else session.send(TASK)):
            match event:
                case e.Message(role="assistant") if event.text:
                    show(f"   model: {event.text}")
                case e.ToolStarted():
                    show(f"   → {event.name} {next(iter(event.arguments.values()))}")
                case e.ToolFinished(is_error=True):
                    show(f"   ✗ {one_line(event.output, 95)}")


def show_recovery() -> int:
    show("The model here is scripted. The tools, the store and the kill are real.\n")
    with tempfile.TemporaryDirectory(prefix="turnwheel-demo-") as name:
        ledger = Path(name, "work", "ledger.txt")
        ledger.parent.mkdir()
        ledger.touch()
        worker = [sys.executable, "-P", "-m", __name__, name]
        show(f"1. A worker starts on: {TASK}")
        with subprocess.Popen([*worker, "start"]) as first:
            give_up = time.monotonic() + _WAIT_SECONDS
            while PAYMENTS[1] not in ledger.read_text() and first.poll() is None and time.monotonic() < give_up:
                time.sleep(0.02)
            first.kill()
        show(f"\n2. kill -9 {first.pid}, in the middle of that command.\n\n3. A new worker resumes the session.")
        subprocess.run([*worker, "resume"], timeout=_WAIT_SECONDS, check=False)
        lines = ledger.read_text().splitlines()
    show("\n4. ledger.txt holds:\n" + "\n".join(f"   {line}" for line in lines))
    show("\nNothing was lost, and nothing was repeated." if lines == PAYMENTS else "\nThat is wrong. Please report it.")
    return int(lines != PAYMENTS)


if __name__ == "__main__":
    asyncio.run(_work(Path(sys.argv[1]), resuming=sys.argv[2] == "resume"))
