"""One tidy row for each tool call, with as much of its output as is worth a glance."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType

from turnwheel.cli.chat import drawing
from turnwheel.cli.chat.drawing import Fitted, Hanging, excerpt, line, plain
from turnwheel.core import events as e
from turnwheel.reports.figures import counted

_VERBS = {
    "read_file": ("Read", "path"),
    "write_file": ("Write", "path"),
    "edit_file": ("Edit", "path"),
    "glob": ("Find", "pattern"),
    "grep": ("Search", "pattern"),
    "exec_command": ("Run", "cmd"),
    "write_stdin": ("Type", "chars"),
    "web_fetch": ("Fetch", "url"),
    "run_code": ("Script", "code"),
    "delegate": ("Delegate", "task"),
    "skill": ("Skill", "name"),
    "ask_user": ("Ask", "question"),
    "todo": ("Plan", ""),
}
_COUNTED = {"read_file": "line", "glob": "file", "grep": "result"}
_BOXES = {"completed": ("✓", "dim"), "in_progress": ("▸", "bold"), "pending": ("○", "")}
_NOT_RUN = re.compile(r"\[(refused|interrupted|outcome unknown|invalid call)\] (.*?)(?: Nothing ran[,.].*)?", re.DOTALL)
_KEPT_CHARS = 4000
_OUTPUT_ROWS, _FAILED_ROWS, _DIFF_ROWS = 3, 6, 24


@dataclass(slots=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    depth: int = 0
    started_at: float | None = None
    output: str = ""
    """The end of what it has printed so far."""
    was_shown: bool = False
    """In full, for an approval."""
    nested: int = 0

    def add_output(self, text: str) -> None:
        self.output = (self.output + text)[-_KEPT_CHARS:]

    def row(self, mark: str, style: str, facts: Sequence[str] = ()) -> RenderableType:
        verb, key = _VERBS.get(self.name, (self.name, None))
        subject = _summary(self.arguments) if key is None else str(self.arguments.get(key, ""))
        if self.name == "write_stdin" and not subject:
            verb, subject = "Wait", f"for command {self.arguments.get('session_id')}"
        if key == "pattern" and self.arguments.get("path", ".") != ".":
            subject += f" in {self.arguments['path']}"
        first, _, more = subject.strip().partition("\n")
        start = line("  " * self.depth, (f"{mark} ", style), (verb, "bold"), f" {first}".rstrip() + " …" * bool(more))
        return Fitted(start, line(*((f" · {fact}", "dim") for fact in facts if fact)))

    def running(self, spinner: str, now: float) -> Iterator[RenderableType]:
        yield self.row(spinner, "cyan", [self._took(now), counted(self.nested, "call") * bool(self.nested)])
        if rows := drawing.output_rows(self.output)[-5:]:
            yield self.indented(excerpt("\n".join(rows), len(rows)))

    def finished(self, result: e.ToolFinished, facts: Sequence[str] = ()) -> Iterator[RenderableType]:
        mark, style, own_facts, body = self._outcome(result)
        nested = counted(self.nested, "call") * bool(self.nested)
        yield self.row(mark, style, [*own_facts, *facts, nested, self._took(result.at)])
        if body:
            yield self.indented(body)

    def indented(self, body: RenderableType) -> RenderableType:
        return Hanging("  " * self.depth, body) if self.depth else body

    def _took(self, now: float) -> str:
        seconds = now - (self.started_at or now)
        return drawing.duration(seconds) if seconds >= 2 else ""

    def _outcome(self, result: e.ToolFinished) -> tuple[str, str, list[str], RenderableType | None]:
        text, shell = output_of(result), _shell_result(result)
        if result.is_error and not result.fence and (not_run := _NOT_RUN.fullmatch(text)):
            why = _why(not_run[2], "yellow") if not_run[1] != "interrupted" else _tail(self.output, _OUTPUT_ROWS)
            return "✗", "yellow", [not_run[1]], why
        if result.is_error:
            return "✗", "red", [], _tail(text, _FAILED_ROWS) if self.name == "run_code" else _why(text, "red")
        if shell.get("status") == "running":
            return "…", "cyan", [f"still running as command {shell.get('session_id')}"], _tail(text, _OUTPUT_ROWS)
        if code := shell.get("exit_code"):
            return "✗", "red", [f"exit {code}"], _tail(text, _FAILED_ROWS)
        if isinstance(diff := result.details.get("diff"), str):
            changes = drawing.coloured_diff(diff, _DIFF_ROWS) if diff and not self.was_shown else None
            return "✓", "green", [drawing.diff_size(diff)], changes
        if noun := _COUNTED.get(self.name):
            found = 0 if text in ("", "No matches.") else text.rstrip("\n").count("\n") + 1
            return "✓", "green", ["image" if result.images else counted(found, noun)], None
        shows_output = (shell or self.name == "run_code") and not self.depth
        return "✓", "green", [], _tail(text, _OUTPUT_ROWS) if shows_output else None


def _tail(text: str, rows: int) -> RenderableType | None:
    return excerpt(text, rows) if text.strip() else None


def _why(text: str, style: str) -> RenderableType:
    rows = text.strip()[:600].split("\n")
    return Hanging("  │ ", plain("\n".join(rows[:4]) + " …" * (len(rows) > 4), style), "dim", repeat=True)


def _summary(arguments: Mapping[str, Any]) -> str:
    if len(arguments) == 1 and isinstance(only := next(iter(arguments.values())), str):
        return only
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)[:200]}" for name, value in arguments.items())


def _shell_result(result: e.ToolFinished) -> dict[str, Any]:
    try:
        fields = json.loads(result.output) if result.name in ("exec_command", "write_stdin") else {}
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def output_of(result: e.ToolFinished) -> str:
    return str(_shell_result(result).get("output", result.output))


def plan_list(items: Sequence[Mapping[str, str]]) -> RenderableType:
    rows = ((*_BOXES.get(item["status"], _BOXES["pending"]), item["text"]) for item in items)
    return Group(*(Hanging(f"  {mark} ", plain(text, style), style) for mark, style, text in rows))
