"""Turning a tool's output into an entry of bounded size."""

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.events import ToolFinished
from turnwheel.core.parts import ToolCall, by_kind
from turnwheel.core.status import tagged
from turnwheel.core.text import valid_text
from turnwheel.core.tool import Output

MAX_KEPT_CHARS = 64 * 2**20
PAGER = "read_output"


async def stored_result(
    turn: TurnContext, call: ToolCall, parent_id: str | None, output: Output, fence: str | None
) -> ToolFinished:
    """The result to store. What does not fit goes to a blob first."""
    log, limit = turn.log, turn.output_chars
    log.secrets.note_rotation()
    text, whole, advice, blob = tagged(output.status, output.text), output.whole, output.advice, ""
    if whole is None and len(text) > limit:
        whole = text
    if whole:
        whole = head_and_tail(log.secrets.scrub(valid_text(whole)), MAX_KEPT_CHARS)  # scrub before a cut splits a key
        blob = await log.store.put_blob(log.id, whole.encode())
        advice = f'{advice}\nThe output was shortened. {PAGER}(id="{blob}") pages through {len(whole):,} characters.'
        if output.whole is None:
            text = head_and_tail(whole, limit)
    result = ToolFinished(
        call.id,
        call.name,
        output.is_error,
        text,
        fence,
        advice.strip(),
        blob=blob,
        bounded_by_tool=bool(blob) and output.whole is not None,
        files_changed=list(output.files_changed),
        details=msgspec.to_builtins(output.details, enc_hook=str, str_keys=True) if output.details else {},
        is_json=output.is_json,
        shown_key=output.shown_key,
        status="error" if output.is_error and output.status == "ok" else output.status,
        parent_call_id=parent_id,
    )
    if output.images or output.documents:
        return msgspec.structs.replace(result, **by_kind(await log.keep(output.attachments)))
    return result


async def whole_output(turn: TurnContext, result: ToolFinished) -> str:
    cut = result.blob and not result.bounded_by_tool
    whole = await turn.store.get_blob(turn.session_id, result.blob) if cut else None
    return result.output if whole is None else whole.decode()


def head_and_tail(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head, tail = limit // 2, len(text) - limit // 2
    return f"{text[:head]}\n[... {tail - head:,} characters left out, from offset {head} ...]\n{text[tail:]}"
