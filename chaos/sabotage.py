"""Showing that the checks can fail: each promise is broken in a scratch copy of the source, and trials run on that."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from chaos import ledger, promises
from chaos.kills import KILLS_A_TRIAL

SOURCE = Path(__file__).parents[1] / "src/turnwheel"
MOST_TRIALS = 30


class Break(NamedTuple):
    what: str
    file: str
    old: str
    new: str


BREAKS = {
    promises.nothing_acknowledged_is_lost: Break(
        "a steer that waits when its process dies is dropped",
        "core/control.py",
        "consume=[mail for mail in inbox if isinstance(mail, Stop)]",
        "consume=[mail for mail in inbox if isinstance(mail, Stop) or getattr(mail, 'when', '') == 'steer']",
    ),
    promises.no_effect_runs_twice: Break(
        "a call that a kill cut short runs again", "core/calls.py", "if known.started and not", "if False and not"
    ),
    promises.every_request_is_valid: Break(
        "a call that a kill cut short is sent with no result",
        "models/wire/transcript.py",
        "self._add_result(item, loaded)",
        "item.status == 'unknown' or self._add_result(item, loaded)",
    ),
    promises.history_only_grows: Break(
        "the instructions differ in each process, with no entry",
        "core/context.py",
        "self.state.history, definition.instructions,",
        "self.state.history, f'{self._began} {definition.instructions}',",
    ),
    promises.limits_hold_before_the_money_is_spent: Break(
        "input is not counted",
        "core/meter.py",
        "self.usage.total_tokens + self.reserved_tokens",
        "self.usage.output_tokens",
    ),
    promises.one_gate: Break(
        "a script's calls are not judged",
        "core/gate.py",
        "for extension in judges:",
        "for extension in () if call.parent_id else judges:",
    ),
}


def run():
    """Returns how many breaks their own check missed."""
    missed = 0
    for number, (check, damage) in enumerate(BREAKS.items(), 1):
        with tempfile.TemporaryDirectory(prefix="chaos-sabotage-") as folder:
            file = shutil.copytree(SOURCE, Path(folder, "turnwheel")) / damage.file
            file.write_text(file.read_text().replace(damage.old, damage.new))
            verdict = _hunt(check.__name__, folder)
        print(f"Promise {number}, where {damage.what}: {verdict or 'MISSED'}", flush=True)
        missed += not verdict
    return missed


def _hunt(check, folder):
    path, environment = Path(folder, "ledger"), os.environ | {"PYTHONPATH": folder, "TMPDIR": folder}
    for seed in range(MOST_TRIALS):
        flags = ["--seed", str(seed), "--kills", str(KILLS_A_TRIAL), "--ledger", path, "--stop-early"]
        command = [sys.executable, "-m", "chaos", *flags]
        subprocess.run(command, cwd=SOURCE.parents[1], env=environment, stdout=subprocess.DEVNULL, check=False)
        lines = ledger.read([path.read_text().splitlines()])
        if found := next((each for line in lines for each in line.violations if each.startswith(check)), None):
            return f"caught within {sum(line.kills for line in lines)} kills, by {found[:160]}"
    return None
