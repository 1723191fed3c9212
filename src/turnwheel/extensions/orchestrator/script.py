"""One decision of an orchestrator: what it is shown, and what it may answer."""

from typing import Any

import msgspec
from msgspec import Struct

from turnwheel.core.context import TurnContext
from turnwheel.core.text import shorten
from turnwheel.tools.interpreter import AbortError, Host, Interpreter

SECONDS = 5
MEMORY_MB = 128
MAX_STATE_BYTES = 64 * 2**10
_ACTIONS = """
def ask_model(message="", tools=True):
    return {"type": "ask_model", "message": message, "tools": tools}
def call_tool(_name, **arguments):
    return {"type": "call_tool", "name": _name, "arguments": arguments}
def finish(answer=None):
    return {"type": "finish", "answer": answer}
"""


class Ask(Struct, frozen=True, tag="ask_model"):
    message: str
    tools: bool


class CallTool(Struct, frozen=True, tag="call_tool"):
    name: str
    arguments: dict[str, Any]


class Finish(Struct, frozen=True, tag="finish"):
    answer: str | None


Action = Ask | CallTool | Finish | None


class _Nothing(Host):
    def offers(self, name: str) -> bool:
        return False

    async def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise AssertionError(name)


async def decide(
    interpreter: Interpreter, source: str, turn: TurnContext, state: dict[str, Any], *, stopped: bool
) -> tuple[Action, dict[str, Any]]:
    """The action and the new state. Raises AbortError for any fault of the script's."""
    host = _Nothing(f"{turn.id} {turn.progress.steps}", turn.progress.last_at)
    names = await interpreter.open()
    try:
        await names.define(_ACTIONS, {"_turn": _shown(turn, stopped=stopped), "_state": state})
        for code in (source, "decide(_turn, _state), _state"):
            if (ran := await names.run(code, host)).traceback:
                raise AbortError(ran.traceback.rpartition("\n")[2])
    finally:
        await names.close()
    try:
        encoded = msgspec.json.encode(ran.value)
        if len(msgspec.json.encode(ran.value[1])) > MAX_STATE_BYTES:
            raise AbortError(f"Its state is over {MAX_STATE_BYTES >> 10} KB")
        return msgspec.json.decode(encoded, type=tuple[Action, dict[str, Any]])
    except (TypeError, ValueError, RecursionError) as error:
        wanted = "ask_model(), call_tool(), finish() or None, and keep in `state` only what JSON can hold"
        raise AbortError(f"decide must return {wanted} ({shorten(str(error), 200)})") from error


def _shown(turn: TurnContext, *, stopped: bool) -> dict[str, Any]:
    progress, step = turn.progress, turn.progress.step
    results = [call.result for call in step.calls.values() if call.result and call.parent_id is None] if step else []
    return {
        "goal": progress.goal,
        "steps": progress.steps,
        "steps_left": turn.limits.steps - progress.steps,
        "stopped": stopped,
        "reply": step.reply.text if step else "",
        "results": [{"name": each.name, "is_error": each.is_error, "output": each.output} for each in results],
        "new_input": [message.text for message in progress.unanswered if message.input_id],
        "files_changed": list(progress.files_changed),
    }
