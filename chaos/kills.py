"""Running trials until enough processes have been killed, and saying where the kills landed."""

import itertools
import json
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from chaos.promises import violations
from chaos.record import ROOT
from chaos.trial import KILLED, Trial

KILLS_A_SESSION = 10


def run(seed, kills):
    """Returns the number of violations. A session that has any is kept, with its record."""
    tallies, found, began = defaultdict(Counter), 0, time.monotonic()
    for number in itertools.count(seed):
        if (left := kills - tallies["Totals"]["kills"]) <= 0:
            break
        folder = Path(tempfile.mkdtemp(prefix=f"chaos-{number}-")).resolve()
        record = Trial(number, folder).run(min(left, KILLS_A_SESSION))
        _count(record, tallies)
        if broken := violations(record):
            (folder / "record.json").write_text(
                json.dumps(vars(record), default=lambda each: getattr(each, "__dict__", None) or list(each))
            )
            print(
                f"Seed {number}, kept in {folder}:",
                *(f"  {name}: {what}" for name, what in broken[:8]),
                sep="\n",
                flush=True,
            )
            found += len(broken)
        else:
            shutil.rmtree(folder)
        if record.mishaps and all(life.status != KILLED for life in record.lives):
            break  # nothing runs at all
    for title, tally in tallies.items():
        print(f"{title}: {', '.join(f'{count:,} {name}' for name, count in tally.most_common())}")
    print(f"{found} violations in {tallies['Totals']['kills']:,} kills and {time.monotonic() - began:.0f} s")
    return found


def _count(record, tallies):
    killed = [life for life in record.lives if life.status == KILLED]
    tallies["Totals"].update(
        kills=len(killed),
        sessions=1,
        processes=len(record.lives),
        requests=len(record.requests),
        effects=len(record.effects),
        children=len(record.logs) - 1,
        scripts=len({entry["call_id"] for entry in record.entries("tool_started") if entry["name"] == "run_code"}),
        compactions=len(record.entries("compacted")),
        approvals=len(record.allowed),
    )
    for life in killed:
        stored = [entry for entry in record.entries() if life.began_at < entry["at"] < life.ended_at]
        tallies["Last entry before a kill"][
            max(stored, key=lambda entry: entry["at"])["type"] if stored else "none"
        ] += 1
        tallies["Under way at a kill"].update(_under_way(record, life) if stored else ())
    tallies["Disturbances"].update(name for life in record.lives for name in life.disturbances if name != "SIGKILL")
    tallies["Provider faults"].update(record.faults)
    tallies["Outcomes"].update(entry["outcome"] for entry in record.logs[ROOT] if entry["type"] == "result")


def _under_way(record, life):
    """The kinds of work that the process had begun and not finished."""
    begun = {}
    for entry in (entry for entry in record.entries() if life.began_at < entry["at"] < life.ended_at):
        session = entry["session_id"]
        match entry["type"]:
            case "model_started" if entry.get("purpose") != "child":
                begun[session, entry["seq"]] = "summary" if entry.get("purpose") == "summary" else "request"
            case "tool_started":
                begun[session, entry["call_id"]] = {"run_code": "script", "exec_command": "command"}.get(
                    entry["name"], "other call"
                )
            case "turn_started" if session != ROOT:
                begun[session, "turn"] = "child"
            case "model_finished" | "tool_finished" | "result":
                begun.pop((session, entry.get("started_seq") or entry.get("call_id") or "turn"), None)
    if {"SIGTERM", "SIGINT", "cancel", "cancel elsewhere"} & set(life.disturbances):
        begun["stop"] = "cancel or suspension"
    return set(begun.values())
