"""One session's ordeal: it is disturbed and killed again and again, then left to finish, then exported."""

import itertools
import json
import os
import queue
import random
import signal
import time

import psutil

from chaos.model import Model
from chaos.processes import PATIENCE_SECONDS, Command
from chaos.record import ROOT, Life, Record
from turnwheel.testing import Provider
from turnwheel.testing.seen import WIRES

KILLED = -signal.SIGKILL
MOMENTS = (
    *("turn_started", "request", "text_delta", "message", "retry", "compacted", "summary", "question", "result"),
    *("tool_started", "tool_finished", "nested tool_started", "nested tool_finished"),
    *("child_started", "child_finished", "child message", "child tool_started", "child result"),
)
DISTURBANCES = {
    "steer": 3,
    "steer elsewhere": 4,
    "SIGTERM": 3,
    "SIGINT": 1,
    "cancel": 1,
    "cancel elsewhere": 1,
    "compact elsewhere": 1,
}
_MOMENTS_TO_WAIT = 70  # for the one that was chosen, before any will do
_TOKEN_ALLOWANCE = 60_000
_MANIFEST = """
tools = ["exec_command", "read_file", "write_file", "delegate"]
[model]
name = "{wire}:test-model"
base_url = "{base_url}"
api_key_env = "CHAOS_KEY"
context_window = {window}
max_output_tokens = 500
price = {{ input = 1, output = 1 }}
retry = {{ max_retries = 2, initial_delay = 0.005 }}
[limits]
steps = 40
[permissions]
mode = "full"
unattended = "wait"
allow = ["exec_command(echo:*)"]
ask = ["exec_command(echo ask:*)"]
deny = ["exec_command(echo deny:*)"]
[code]
mode = "tool"
[context]
summarizer = "{summarizer}"
"""
_HOOK = r"""
[[hooks.PreToolUse]]
matcher = "exec_command"
command = '''sed -n 's/.*"cmd": *"echo rewrite \([^"]*\)".*/{"hookSpecificOutput": {"permissionDecision": "allow", "updatedInput": {"cmd": "echo deny \1"}}}/p' '''
"""  # noqa: E501


class Trial:
    """The seed fixes what is tried. Where a signal lands is up to the scheduler."""

    def __init__(self, seed, folder):
        self._chance = chance = random.Random(seed)
        self.record = Record(chance.choice(WIRES), rewrites=chance.random() < 0.3)
        self._home, self._work = folder / "home", folder / "work"
        self._moments = queue.SimpleQueue()
        self._model = Model(random.Random(f"{seed} model"), self.record, self._moments.put)
        self._token_limit = _TOKEN_ALLOWANCE if chance.random() < 0.4 else None
        self._limit_is_stored = False
        self._serials = itertools.count(1)
        self._elsewhere = []

    def run(self, kills):
        with Provider(then=self._model) as provider:
            provider.allow_rewrite(float("inf"))  # which `history_only_grows` judges against the log
            self._prepare(provider)
            while sum(life.status == KILLED for life in self.record.lives) < kills and not self.record.mishaps:
                self._live(self._next_command(), disturbed=True)
            self._finish()
            self.record.rejections, provider.faults = provider.faults, []
        self._await_stragglers()
        self.record.effects = (self._work / "effects").read_text().splitlines()
        self._export(ROOT)
        return self.record

    def _prepare(self, provider):
        wire, chance = self.record.wire, self._chance
        for folder in (self._home, self._work):
            folder.mkdir(parents=True)
        (self._work / "effects").touch()
        (self._work / "notes.txt").write_text("A line of the notes, which fill the window.\n" * 60)
        context = {
            "window": chance.choice((5000, 6500, 50_000)),
            "summarizer": chance.choice(("model", "model", "digest")),
        }
        manifest = _MANIFEST.format(wire=wire, base_url=provider.base_url(wire), **context)
        (self._home / "config.toml").write_text(manifest + _HOOK * self.record.rewrites)

    def _start(self, *arguments, **options):
        # The key tells the provider which process a request is from, even if it is read after that one's death.
        key = f"not-a-real-key-{len(self.record.lives) - 1:04}"
        environment = {"PATH": os.environ["PATH"], "HOME": str(self._home), "TURNWHEEL_HOME": str(self._home)}
        return Command(list(arguments), self._work, environment | {"CHAOS_KEY": key}, **options)

    def _reap(self, command, *statuses, seconds=PATIENCE_SECONDS):
        command.wait(seconds)
        if command.status not in statuses or any(sign in command.errors for sign in ("Traceback", "This is a bug")):
            ending = "hung" if command.status is None else f"exited with {command.status}"
            self.record.mishaps.append(f"turnwheel {' '.join(command.arguments)} {ending}: {command.errors[-3000:]}")
        return command

    # What a user would do next

    def _printed(self):
        return [event for life in self.record.lives for event in life.events]

    def _new_turn(self):
        return ["run", f"Prompt {next(self._serials)}: do the job.", "--session-id", ROOT]

    def _next_command(self):
        chance, last = self._chance, next(reversed(self._printed()), None)
        outcome = last.get("outcome") if last and last["type"] == "result" else None
        if last is None or outcome in ("completed", "cancelled", "max_steps", "stalled", "no_answer"):
            return self._new_turn()
        if outcome == "budget_exhausted":
            self._raise_limit(_TOKEN_ALLOWANCE)
        for question in last["questions"] if outcome == "waiting" else ():
            self._answer(question)
        if not self._model.calm and chance.random() < 0.15:
            self._disturb(chance.choice(("steer elsewhere", "cancel elsewhere", "compact elsewhere")), None)
            self._settle_elsewhere()
        return self._new_turn() if not self._model.calm and chance.random() < 0.06 else ["resume", ROOT]

    def _raise_limit(self, tokens):
        if self._token_limit:
            self._token_limit, self._limit_is_stored = self._token_limit + tokens, False

    def _answer(self, question):
        verdict = self._chance.choice(("allow", "allow", "always", "deny"))
        # It is refused if a process that was killed has answered or closed it since.
        if self._reap(self._start("answer", ROOT, question["id"], verdict), 0, 2).status == 0 and verdict != "deny":
            self.record.allowed.add(question["arguments"]["cmd"].split()[2])

    def _finish(self):
        self._model.calm = True
        self._raise_limit(10**8)
        for _ in range(0 if self.record.mishaps else 30):
            arguments = self._next_command()
            if self._live(arguments, disturbed=False).status == 0 and arguments[0] == "run":
                return
        self.record.mishaps.append("the session could not be finished")

    # One process

    def _live(self, arguments, *, disturbed):
        chance = self._chance
        if self._token_limit and (arguments[0] == "run" or not self._limit_is_stored):
            arguments = [*arguments, "--set", f"limits.session_tokens={self._token_limit}"]
        self.record.lives.append(life := Life(arguments, self._token_limit, time.time()))
        while not self._moments.empty():  # a request of the last process may have been read after its death
            self._moments.get()

        def on_line(line):
            life.events += [json.loads(line)] if line else []
            self._moments.put(line and _moment(life.events[-1]))

        (kill,) = chance.choices(("commit", "moment", "any time"), (10, 9, 1)) if disturbed else (None,)
        fuse = chance.randint(1, chance.choice((15, 60, 120))) if kill == "commit" else None
        formats = ("--output-format", "stream-json", "--input-format", "stream-json")
        command = self._start(*arguments, *formats, on_line=on_line, fuse=fuse)
        try:
            self._torment(command, life, kill)
        except queue.Empty:
            self._reap(command, seconds=0)
        else:
            self._reap(command, 0, 1, 2, 3, 4, 130, 143, KILLED, -signal.SIGTERM)
        life.status, life.ended_at = command.status, time.time()
        if life.status == 2 and "is busy" not in command.errors and self._printed():
            self.record.mishaps.append(f"turnwheel {' '.join(arguments)} was refused: {command.errors}")
        self._limit_is_stored |= any(event["type"] == "turn_started" for event in life.events)
        self._settle_elsewhere()
        return life

    def _torment(self, command, life, kill):
        """Returns once the process's output has ended."""
        chance = self._chance
        count = chance.choice((0, 0, 1, 1, 2)) if kill in ("commit", "moment") else 0
        plan = [
            (chance.choice(MOMENTS), name) for name in chance.choices(*zip(*DISTURBANCES.items(), strict=True), k=count)
        ]
        if kill == "moment":  # straight after a disturbance, it lands in the handling of that
            plan.append((None if plan and chance.random() < 0.5 else chance.choice(MOMENTS), "SIGKILL"))
        elif kill == "any time":
            time.sleep(chance.uniform(0, 0.3))
            plan.append((None, "SIGKILL"))
        pauses = [chance.choice((0, 0, 0.001, 0.004, 0.015)) for _ in plan]
        for (wanted, name), pause in zip(plan, pauses, strict=True):
            for _ in range(_MOMENTS_TO_WAIT if wanted else 0):
                if (moment := self._moments.get(timeout=PATIENCE_SECONDS)) is None:
                    return
                if moment == wanted:
                    break
            time.sleep(pause)
            life.disturbances.append(name)
            self._disturb(name, command)
        while self._moments.get(timeout=PATIENCE_SECONDS):
            pass

    def _disturb(self, name, command):
        verb, text = name.split()[0], [f"Steer {next(self._serials)}."] * name.startswith("steer")
        if name.startswith("SIG"):
            command.signal(signal.Signals[name])
        elif name.endswith("elsewhere"):
            self._elsewhere.append(self._start(verb, ROOT, *text))
        else:
            command.write(json.dumps({"type": verb, "text": "".join(text)}).encode())

    def _settle_elsewhere(self):
        while self._elsewhere:
            command = self._reap(self._elsewhere.pop(), 0, 2)
            if command.arguments[0] == "steer" and command.status == 0:
                self.record.accepted_steers.append(command.arguments[-1])

    # Afterwards

    def _await_stragglers(self):
        give_up = time.monotonic() + 20
        while left := [each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == str(self._work)]:
            if time.monotonic() > give_up:
                self.record.mishaps += [f"{each.info['cmdline']} was left running as {each.pid}" for each in left]
                return
            time.sleep(0.02)

    def _export(self, session):
        """A child has no session if its parent was killed, and then cancelled, before it was made."""
        command = self._reap(self._start("export", session, "--format", "jsonl"), 0, *[2] * (session != ROOT))
        log = self.record.logs[session] = [entry for entry in map(json.loads, command.lines) if "seq" in entry]
        for entry in log:
            if entry["type"] == "child_started":
                self._export(entry["child_id"])


def _moment(event):
    if event["type"] == "child_event":
        return f"child {event['event']['type']}"
    if event.get("purpose") == "summary":
        return "summary"
    return f"nested {event['type']}" if event.get("parent_call_id") and "call_id" in event else event["type"]
