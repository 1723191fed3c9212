"""Stopping a model from spending its budget on polls of a silent command. The command itself is never touched.

Once a command has been silent for `quiet_seconds`, the third empty read carries advice. Four more, and the rest of that
reply's polls are skipped and the model is shown the evidence. That opens an episode: four more replies that poll in
vain, or a fourth episode in one turn, end the turn.
"""

import json
import time
from dataclasses import dataclass
from typing import Any

from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.text import shorten
from turnwheel.workspace.commands import Command

READS_BEFORE_ADVICE = 3
POLLS_AFTER_ADVICE = 4
REPLIES_TO_RECOVER = 4
EPISODES_A_TURN = 3
FEEDBACK = "[runtime_progress_feedback_v1]"
ADVICE = (
    "This command has been silent for a while, and each poll costs a model call. Wait once with a long yield_time_ms, "
    "check on it some other way, do other work, or stop it with Ctrl-C."
)


@dataclass(slots=True)
class Quiet:
    """One command's run of empty reads."""

    command: Command
    quiet_seconds: float
    empty_reads: int = 0
    advised_reads: int = 0
    replies_left: int | None = None
    """Set during an episode."""
    polled_in_vain: bool = False

    def reset(self) -> None:
        self.empty_reads = self.advised_reads = 0
        self.replies_left, self.polled_in_vain = None, False

    def note_read(self, *, had_output: bool, is_poll: bool) -> None:
        if had_output:
            self.reset()
        elif is_poll:
            self.empty_reads += 1
            self.polled_in_vain = self.replies_left is not None
            silence = time.monotonic() - self.command.last_output_at
            self.advised_reads += self.empty_reads >= READS_BEFORE_ADVICE and silence >= self.quiet_seconds

    @property
    def has_news(self) -> bool:
        return self.command.has_unread or self.command.exit.done()

    @property
    def overdue(self) -> bool:
        """Polls are skipped from now until the model has been told."""
        return self.advised_reads > POLLS_AFTER_ADVICE and self.replies_left is None and not self.has_news

    def evidence(self) -> dict[str, Any]:
        now = time.monotonic()
        return {
            "elapsed_ms": round(1000 * (now - self.command.started_at)),
            "output_idle_ms": round(1000 * (now - self.command.last_output_at)),
            "consecutive_empty_readouts": self.empty_reads,
            "exit_observed": self.command.exit.done(),
        }


def review(commands: dict[int, tuple[str, Quiet]], episodes: int) -> str | None:
    """Before a request: the feedback that opens an episode, if one is due. Ends the turn if patience has run out."""
    for handle, (cmd, quiet) in commands.items():
        if quiet.has_news:
            quiet.reset()
        elif quiet.replies_left is not None and quiet.polled_in_vain:
            quiet.replies_left, quiet.polled_in_vain = quiet.replies_left - 1, False
        if quiet.replies_left == 0 or (quiet.overdue and episodes >= EPISODES_A_TURN):
            message = (
                f"The model kept polling a silent command, which is still running as {handle}: {shorten(cmd, 200)}"
            )
            raise EndTurn(Ending.because("stalled", "observation_progress_exhausted", message))
    overdue = {handle: (cmd, quiet) for handle, (cmd, quiet) in commands.items() if quiet.overdue}
    if not overdue:
        return None
    for _, quiet in overdue.values():
        quiet.replies_left = REPLIES_TO_RECOVER
    shown = [
        {"session_id": handle, "cmd": shorten(cmd, 40)} | quiet.evidence() for handle, (cmd, quiet) in overdue.items()
    ]
    evidence = {"commands": shown[:5], "requests_to_recover": REPLIES_TO_RECOVER, "advice": ADVICE}
    return f"{FEEDBACK} {json.dumps(evidence)}"
