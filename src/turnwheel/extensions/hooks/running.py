"""Running one hook, and reading what it says."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from turnwheel.core.errors import describe
from turnwheel.core.secrets import Secrets
from turnwheel.core.text import shorten
from turnwheel.core.threads import call_user_function, is_async_callable
from turnwheel.extensions.hooks import Hook
from turnwheel.workspace.commands import Commands
from turnwheel.workspace.output_buffer import KEPT_BYTES

MAX_FEEDBACK_CHARS = 10_000
_BLOCK = 2
_NO_REASON = "It gave no reason"


@dataclass(frozen=True, slots=True)
class Said:
    blocked: str | None = None
    failed: str | None = None
    decision: str | None = None
    reason: str = ""
    updated_input: dict[str, Any] | None = None
    context: str = ""
    printed: str = ""
    summary: str = ""
    messages: Sequence[tuple[str, str]] = ()


async def run_hook(hook: Hook, given: dict[str, Any], commands: Commands, secrets: Secrets) -> Said:
    """Whatever goes wrong is in the answer. Only the turn's own cancellation is raised."""
    text = json.dumps(given, default=str)
    try:
        async with asyncio.timeout(hook.timeout):
            if isinstance(hook.command, str):
                return await _run_command(hook.command, text, Path(given["cwd"]), commands, secrets)
            call = partial(hook.command, json.loads(text))
            return _read(await call_user_function(call, is_async=is_async_callable(hook.command)))
    except TimeoutError:
        problem = f"timed out after {hook.timeout:g} s"
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        problem = "was cancelled"
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a hook is the user's code
        problem = f"failed ({describe(error)})"
    return Said(failed=_feedback(f"The {given['hook_event_name']} hook {problem}"))


async def _run_command(line: str, given: str, cwd: Path, commands: Commands, secrets: Secrets) -> Said:
    with tempfile.NamedTemporaryFile(prefix="turnwheel-hook-") as errors:
        argv = ["/bin/sh", "-c", 'exec /bin/sh -c "$0" 2>"$1"', line, errors.name]
        # Otherwise a hook in Python would import whatever the agent, or a cloned repository, had put in its folder.
        env = secrets.without_keys(os.environ) | {"PYTHONSAFEPATH": "1", "CLAUDE_PROJECT_DIR": str(cwd)}
        command = commands.start(argv, cwd, env, "pipe", secrets)
        try:
            command.write(given + "\n", eof=True)
            status = await asyncio.shield(command.exit)
        except asyncio.CancelledError:
            command.kill()
            raise
        printed = command.take().excerpt(KEPT_BYTES, KEPT_BYTES).text.strip()
        complaint = errors.read(MAX_FEEDBACK_CHARS).decode(errors="replace").strip() or printed[:MAX_FEEDBACK_CHARS]
    if status == _BLOCK:
        return Said(blocked=complaint or _NO_REASON)
    if status:
        raise ChildProcessError(f"exit status {status}. {complaint}".strip())
    opening = re.search(r"^\{", printed, re.MULTILINE)  # a verdict must not be lost behind a line of chatter
    return _read(json.loads(printed[opening.start() :]) if opening else printed)


def _read(output: Any) -> Said:
    if output is None or isinstance(output, str):
        return Said(printed=_feedback(output))
    if not isinstance(output, dict):
        raise TypeError(f"it returned {type(output).__name__}, not a dict, text or None")
    fields = output | (output.get("hookSpecificOutput") or {})
    decision, updated = fields.get("permissionDecision"), fields.get("updatedInput")
    if decision not in (None, "allow", "ask", "deny") or not isinstance(updated, dict | None):
        raise ValueError("permissionDecision is allow, ask or deny, and updatedInput is an object")
    reason = _feedback(fields.get("permissionDecisionReason") or fields.get("reason") or fields.get("stopReason"))
    blocks = decision == "deny" or fields.get("decision") == "block" or fields.get("continue") is False
    return Said(
        blocked=(reason or _NO_REASON) if blocks else None,
        decision=decision,
        reason=reason,
        updated_input=updated,
        context=_feedback(fields.get("additionalContext")),
        summary=str(fields.get("summary") or ""),
        messages=[(each["role"], each["content"]) for each in fields.get("messages") or ()],
    )


def _feedback(value: object) -> str:
    return shorten(str(value or ""), MAX_FEEDBACK_CHARS)
