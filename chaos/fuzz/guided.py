"""Running the targets under atheris, each in a process of its own, since libFuzzer ends the one that it runs in."""

import atexit
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click


def run(names, seconds, seed):
    """Returns how many failed. libFuzzer prints each failure, and keeps its input in the temporary folder."""
    from chaos.fuzz.targets import TARGETS

    if importlib.util.find_spec("atheris") is None:
        raise click.UsageError("Fuzzing needs atheris. Install it with: .venv/bin/uv pip install atheris")
    if unknown := set(names) - TARGETS.keys():
        raise click.UsageError(f"There is no target {min(unknown)!r}. There are {', '.join(TARGETS)}.")
    commands = ([sys.executable, "-m", __name__, name, str(seconds), str(seed)] for name in names or TARGETS)
    return sum(bool(subprocess.call(command, cwd=Path(__file__).parents[2])) for command in commands)


def _fuzz(name, seconds, seed):
    import atheris

    with atheris.instrument_imports(include=["turnwheel"]):
        from chaos.fuzz.choices import Choices
        from chaos.fuzz.targets import TARGETS
    began, runs = _cpu_seconds(), 0

    def test(data):
        nonlocal runs
        TARGETS[name](Choices(data))
        runs += 1
        if _cpu_seconds() - began > seconds:  # libFuzzer's own limit goes by the clock
            print(f"{name}: no failure in {runs:,} inputs", flush=True)
            atexit._run_exitfuncs()
            os._exit(0)

    kept = f"-artifact_prefix={tempfile.gettempdir()}/fuzz-{name}-"
    atheris.Setup([name, f"-seed={seed}", "-max_len=256", "-len_control=0", "-timeout=60", "-verbosity=0", kept], test)
    atheris.Fuzz()


def _cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])


if __name__ == "__main__":
    _fuzz(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
