"""What has no peer to compare with: starting, opening a long session, the store's size, and a step's cost over time."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Report, model_server, row, table
from peers import ENV, HERE, interpreter
from run import WORKLOADS, sample

REPEAT = 15


def seconds(*command: object, **options: object) -> float:
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, **{"env": ENV} | options)
    return time.perf_counter() - began


def to_first_request(turnwheel: Path, folder: Path) -> float:
    """The real command, with its default tools and sandbox, in a workspace, with its store on disk."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        command = [turnwheel, "run", "go", "--model", "openai-chat:steps-1", "--base-url", url]
        environment, began = ENV | {"TURNWHEEL_HOME": str(folder / "home")}, time.perf_counter()
        with subprocess.Popen(command, cwd=folder / "work", env=environment, stderr=subprocess.DEVNULL) as process:
            with listener.accept()[0] as connection:
                connection.recv(1)
                elapsed = time.perf_counter() - began
            process.kill()
    return elapsed


def starts(url: str, folder: Path, report: Report) -> None:
    python = interpreter("turnwheel")
    turnwheel = python.with_name("turnwheel")
    (folder / "work").mkdir()
    takes = {
        "python -c pass": lambda: seconds(python, "-c", "pass"),
        "turnwheel --help": lambda: seconds(turnwheel, "--help"),
        "the floor's whole run": lambda: sample("floor", url, WORKLOADS["cold"])["cold_s"],
        "turnwheel run, to its first request": lambda: to_first_request(turnwheel, folder),
    }
    rounds = [[take() for take in takes.values()] for _ in range(REPEAT)]
    bare, helping, floor, running = medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    table("starting", "what", "ms")
    for name, median in zip(takes, medians, strict=True):
        row(name, 1000 * median)
    report.at_most("--help: times bare Python's start", helping / bare, 3)
    report.at_most("run to its first request: times the floor's whole run", running / floor, 4)


def long_sessions(url: str, folder: Path, report: Report) -> None:
    def inside(*arguments: object) -> dict[str, float]:
        command = [interpreter("turnwheel"), "-m", "drivers.long_session", *map(str, arguments)]
        return json.loads(subprocess.check_output(command, cwd=HERE, env=ENV))

    store = folder / "long.db"
    transcript = inside("fill", store, 10_000)["transcript_bytes"]
    opening = statistics.median(inside("open", store)["seconds"] for _ in range(5))
    runs = [inside("steps", folder / f"steps{number}.db", url) for number in range(3)]
    early, late = (statistics.median(each[key] for each in runs) for key in ("early", "late"))
    table("long sessions", "what", "figure")
    row("opening 10,000 steps, s", opening)
    row("their transcript, MB", transcript / 2**20)
    row("their store, MB", store.stat().st_size / 2**20)
    row("CPU ms a step around step 200, without sending", early)
    row("CPU ms a step around step 2,000, without sending", late)
    report.at_most("opening 10,000 steps: s", opening, 1)
    report.at_most("the store: times the transcript", store.stat().st_size / transcript, 2)
    report.at_most("CPU at step 2,000: times that at step 200", late / early, 1.25)


if __name__ == "__main__":
    with model_server() as server, tempfile.TemporaryDirectory() as scratch:
        starts(server, Path(scratch), results := Report())
        long_sessions(server, Path(scratch), results)
    sys.exit(results.finish())
