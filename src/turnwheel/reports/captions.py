"""The line that stands for each part of a timeline, in a terminal and in Markdown alike."""

import time
from typing import Literal

import msgspec

from turnwheel.core.events import to_json
from turnwheel.reports.figures import counted, duration, joined, spent
from turnwheel.reports.timeline import Attempt, Call, Child, Timeline, Turn

_SHELL_TOOLS = ("exec_command", "write_stdin")
_SUBJECTS = ("cmd", "pattern", "path", "url", "query", "task", "question", "prompt", "code", "name")


def of_session(timeline: Timeline) -> str:
    turns = timeline.turns
    return joined(
        timeline.state,
        counted(len(turns), "turn"),
        counted(sum(len(turn.steps) for turn in turns), "step"),
        spent(timeline.usage, timeline.cost_usd),
        duration(sum(turn.seconds for turn in turns)),
    )


def of_turn(turn: Turn) -> str:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(turn.at, 0), 2**37)))
    return joined(f"Turn {turn.number}", began, turn.rewound and "rewound")


def of_ending(turn: Turn) -> str:
    if not (result := turn.result):
        return "unfinished"
    outcome = f"{result.outcome} ({result.cause})" if result.cause else result.outcome
    return joined(outcome, counted(result.steps, "step"), spent(result.usage, result.cost_usd), duration(turn.seconds))


def of_attempt(attempt: Attempt) -> str:
    name = f"request {attempt.number}" + f" for {attempt.purpose}" * (attempt.purpose != "step")
    if attempt.seconds is None:
        return joined(name, "unfinished")
    used = (attempt.usage.total_tokens or not attempt.error) and spent(attempt.usage, attempt.cost_usd)
    return joined(name, attempt.error, used, duration(attempt.seconds))


def of_call(call: Call) -> str:
    status, shell = call.status, _shell_result(call)
    if shell and shell.exit_code:
        status = f"exit {shell.exit_code}"
    elif shell and shell.status != "completed":
        status = shell.status
    return joined(status, call.seconds is not None and duration(call.seconds))


def output(call: Call) -> str:
    shell = _shell_result(call)
    return f"{(shell.output if shell else call.output).rstrip()}\n{call.advice}"


class _ShellResult(msgspec.Struct):
    status: Literal["running", "completed", "killed", "error"]
    output: str
    exit_code: int | None = None


def _shell_result(call: Call) -> _ShellResult | None:
    """The shell tools answer with one JSON object, which is easier to read taken apart."""
    try:
        return msgspec.json.decode(call.output, type=_ShellResult) if call.name in _SHELL_TOOLS else None
    except ValueError:
        return None


def of_child(child: Child) -> str:
    return joined(child.member, child.id, child.outcome or "unfinished")


def subject(call: Call) -> str:
    """The argument that says most, or else all of them."""
    if isinstance(call.arguments, str):
        return call.arguments
    telling = (value for key in _SUBJECTS if isinstance(value := call.arguments.get(key), str))
    return next(telling, to_json(call.arguments).decode() if call.arguments else "")
