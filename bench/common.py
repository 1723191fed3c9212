"""The model's stand-in as a process, and Markdown tables."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def model_server() -> Iterator[str]:
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20


def row(*cells: object) -> None:
    shown = (f"{c:,.{0 if c >= 100 else 1 if c >= 10 else 2}f}" if isinstance(c, float) else str(c) for c in cells)
    print("|", " | ".join(shown), "|", flush=True)


def table(title: str, *names: str) -> None:
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


class Report:
    def __init__(self) -> None:
        self._rows: list[tuple[str, float, str, bool]] = []

    def at_least(self, what: str, figure: float, target: float) -> None:
        self._rows.append((what, figure, f"at least {target}", figure >= target))

    def at_most(self, what: str, figure: float, target: float) -> None:
        self._rows.append((what, figure, f"at most {target}", figure <= target))

    def finish(self) -> int:
        table("targets", "what", "measured", "target", "met")
        for what, figure, target, met in self._rows:
            row(what, float(figure), target, "yes" if met else "NO")
        return int(not all(met for *_, met in self._rows))
