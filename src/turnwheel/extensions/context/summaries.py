"""Saying in a few tokens what a stretch of history held."""

from collections import Counter
from collections.abc import Sequence

from turnwheel.core.context import TurnContext
from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.history import History, Item
from turnwheel.core.model import ModelError, Request
from turnwheel.core.outputs import head_and_tail
from turnwheel.core.parts import Text
from turnwheel.core.requests import call_model
from turnwheel.core.text import BYTES_PER_TOKEN, estimate_tokens, fenced, shorten
from turnwheel.core.transitions import SUMMARY_HEADING
from turnwheel.extensions.context.settings import Context

_ITEM_CHARS = 2000
_UNKNOWN_ROOM = 100_000  # tokens, for a summariser whose window is not known
_REQUESTS = "Earlier requests:"
_FILES = "Files touched:"


async def by_model(turn: TurnContext, settings: Context, items: Sequence[Item], tokens: int) -> str:
    """Raises ModelError if it fails or says too much. A budget's refusal ends the turn."""
    model = turn.agent.models.get(settings.summary_model) if settings.summary_model else turn.model
    cap = min(tokens, model.max_output_tokens or tokens)
    room = (turn.input_budget(model, cap) or _UNKNOWN_ROOM) * 3 // 4 - estimate_tokens(settings.summary_prompt)
    transcript = "\n\n".join(map(_as_text, items))
    while estimate_tokens(transcript) > max(room, 200):  # the request for a summary must not overflow too
        transcript = head_and_tail(transcript, min(len(transcript) * 3 // 4, max(room, 200) * BYTES_PER_TOKEN))
    history = History([Message("user", [Text(fenced(transcript, "transcript"))])])
    reply = await call_model(
        turn, Request(model, history, settings.summary_prompt, max_output_tokens=cap, purpose="summary")
    )
    if reply.stop == "length" or not reply.text.strip() or estimate_tokens(reply.text) > 2 * tokens:
        raise ModelError("summary_unusable", "The summary was empty or too long.")
    return reply.text


def _as_text(item: Item) -> str:
    if isinstance(item, ToolFinished):
        return f"Result of {item.name}: {head_and_tail(item.output, _ITEM_CHARS)}"
    calls = (f"Call: {call.name} {shorten(call.arguments, _ITEM_CHARS // 4)}" for call in item.calls)
    whole = item.source == "summary" or bool(item.input_id)
    return "\n".join([f"{item.role.title()}: {item.text if whole else head_and_tail(item.text, _ITEM_CHARS)}", *calls])


def digest(turn: TurnContext, items: Sequence[Item], tokens: int) -> str:
    """A summary that needs no model. It carries on the lists of the digest before it."""
    messages = [item for item in items if isinstance(item, Message)]
    earlier = next((each.text.removeprefix(SUMMARY_HEADING) for each in messages if each.source == "summary"), "")
    requests = [
        *_listed(earlier, _REQUESTS),
        *(_line(each.text, 200) for each in messages if each.input_id and not each.fence),
    ]
    calls = [call for message in messages for call in message.calls]
    paths = (path for call in calls if isinstance(path := call.parsed.get("path"), str))
    changed = (path for item in items if isinstance(item, ToolFinished) for path in item.files_changed)
    files = [*_listed(earlier, _FILES), *(_line(path, 100) for path in (*paths, *changed))]
    plan = [task for task in turn.records("plan").get("items", ()) if task["status"] != "completed"]
    sections = {
        "Open todos:": [task["text"] for task in plan],
        _REQUESTS: requests[-8:],
        _FILES: list(dict.fromkeys(reversed(files)))[:30][::-1],
        "Tools used lately:": [
            f"{name} ({n})" for name, n in Counter(call.replayed_name for call in calls).most_common(12)
        ],
        "Last said:": [
            _line(message.text, 300) for message in messages if message.role == "assistant" and message.text
        ][-1:],
    }
    text = "\n".join(f"{title}\n" + "\n".join(f"- {row}" for row in rows) for title, rows in sections.items() if rows)
    if earlier and not any(title in earlier for title in sections):  # it was a model's, and holds what no list does
        text += f"\nBefore that: {earlier}"
    return shorten(text or "(Nothing of note.)", tokens * BYTES_PER_TOKEN)


def _listed(summary: str, title: str) -> list[str]:
    rows = summary.partition(f"{title}\n")[2].split("\n")
    return [row[2:] for row in rows[: next((at for at, row in enumerate(rows) if not row.startswith("- ")), len(rows))]]


def _line(text: str, limit: int) -> str:
    return shorten(" ".join(text[: 2 * limit].split()), limit)
