"""Saying in a few tokens what a stretch of history held."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeGuard

from turnwheel.core.context import TurnContext
from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.history import History, Item
from turnwheel.core.model import ModelError, Request
from turnwheel.core.outputs import head_and_tail
from turnwheel.core.parts import Text
from turnwheel.core.requests import model_path
from turnwheel.core.text import BYTES_PER_TOKEN, estimate_tokens, fenced, one_line, shorten
from turnwheel.core.threads import call_with
from turnwheel.core.topics import PLAN
from turnwheel.core.transitions import SUMMARY_HEADING
from turnwheel.extensions.context import Context

_ITEM_CHARS = 2000
_UNKNOWN_ROOM = 100_000  # tokens, for a summariser whose window is not known
_LEAST_ROOM = 200
_CAP_FOR_THINKING = 4  # a model's thinking counts against its output cap
_TITLES = _EARLIER, _REQUESTS, _FILES, _TOOLS, _TODOS, _SAID = (
    "Earlier summary:",
    "Earlier requests:",
    "Files touched:",
    "Tools used lately:",
    "Open todos:",
    "Last said:",
)


async def summarize(
    turn: TurnContext, settings: Context, items: list[Item], tokens: int, *, kept: Sequence[Item] = ()
) -> tuple[str | list[Item], str]:
    """What the chosen summariser makes of the items, and its name. A budget's refusal ends the turn."""
    summarizer = settings.summarizer
    if callable(summarizer):
        made = await call_with(summarizer, list(items))
        return checked(made), "function"
    if summarizer == "model":
        return await _by_model(turn, settings, items, kept, tokens), "model"
    return digest(turn, items, tokens), "digest"


def checked(made: object) -> str | list[Item]:
    if isinstance(made, str) or (isinstance(made, list) and all(isinstance(each, Item) for each in made)):
        return made
    raise TypeError(f"a summarizer returns text or a list of the items that it was given, not {type(made).__name__}")


async def _by_model(
    turn: TurnContext, settings: Context, items: Sequence[Item], kept: Sequence[Item], tokens: int
) -> str:
    model = turn.models.get(settings.summary_model) if settings.summary_model else turn.model
    cap = min(filter(None, (_CAP_FOR_THINKING * tokens, model.max_output_tokens)))
    prompt = f"{settings.summary_prompt} Use at most {tokens // 2} words."
    room = max(_LEAST_ROOM, (turn.input_budget(model, cap) or _UNKNOWN_ROOM) * 3 // 4 - estimate_tokens(prompt))
    tasks = (f"Current task: {one_line(each.text, _ITEM_CHARS)}" for each in kept if _is_request(each))
    transcript = "\n\n".join([*map(_as_text, items), *tasks])
    while estimate_tokens(transcript) > room:  # the request for a summary must not overflow too
        transcript = head_and_tail(transcript, min(len(transcript) * 3 // 4, room * BYTES_PER_TOKEN - 100))
    history = History([Message("user", [Text(f"{fenced(transcript, 'transcript')}\nNow write the summary.")])])
    reply = await model_path(turn)(Request(model, history, prompt, max_output_tokens=cap, purpose="summary"))
    if not reply.text.strip():
        raise ModelError("summary_unusable", "The model's summary was empty.")
    if reply.stop == "length" or estimate_tokens(reply.text) > 2 * tokens:
        raise ModelError("summary_unusable", "The model's summary was too long.")
    return reply.text


def _is_request(item: Item) -> TypeGuard[Message]:
    """An event's text is an outsider's, and must not come back as the user's wish."""
    return isinstance(item, Message) and item.role == "user" and item.source in ("user", "seed") and not item.fence


def _as_text(item: Item) -> str:
    if isinstance(item, ToolFinished):
        return f"Result of {item.name}: {head_and_tail(item.output, _ITEM_CHARS)}"
    speaker = item.role.title() if item.role == "assistant" or _is_request(item) else f"Message from {item.source}"
    text = item.text if item.source in ("summary", "user") else head_and_tail(item.text, _ITEM_CHARS)
    calls = (f"Call: {call.name} {shorten(call.arguments, _ITEM_CHARS // 4)}" for call in item.calls)
    return "\n".join([f"{speaker}: {text}", *calls])


def digest(turn: TurnContext, items: Sequence[Item], tokens: int) -> str:
    """A summary that needs no model. It carries on the lists of the digest before it."""
    messages = [item for item in items if isinstance(item, Message)]
    earlier = next((each.text.removeprefix(SUMMARY_HEADING) for each in messages if each.source == "summary"), "")
    prose = [] if earlier.startswith(_TITLES) else [one_line(earlier, tokens)]  # a model's holds what no list does
    calls = [call for message in messages for call in message.calls]
    paths = (path for call in calls if isinstance(path := call.parsed.get("path"), str))
    changed = (path for item in items if isinstance(item, ToolFinished) for path in item.files_changed)
    requests = (one_line(each.text, 200) for each in items if _is_request(each))
    uses = Counter(call.replayed_name for call in calls).most_common(12)
    sections = {
        _EARLIER: [*_listed(earlier, _EARLIER), *prose],
        _REQUESTS: [*_listed(earlier, _REQUESTS), *requests][-8:],
        _FILES: _latest([*_listed(earlier, _FILES), *(one_line(path, 100) for path in (*paths, *changed))], 30),
        _TOOLS: [f"{name} ({count})" for name, count in reversed(uses)],
        _TODOS: open_tasks(turn),
        _SAID: [one_line(each.text, 300) for each in messages if each.role == "assistant" and each.text.strip()][-1:],
    }
    return _fitted({title: list(filter(None, rows)) for title, rows in sections.items()}, tokens)


def open_tasks(turn: TurnContext) -> list[str]:
    return [task["text"] for task in turn.records(PLAN).get("items", ()) if task["status"] != "completed"]


def _fitted(sections: dict[str, list[str]], tokens: int) -> str:
    """The longest section gives way first, so that each keeps its share."""
    while True:
        text = "\n".join("\n- ".join([title, *rows]) for title, rows in sections.items() if rows)
        if estimate_tokens(text) <= tokens:
            return text or f"{_SAID}\n- (nothing)"
        title = max(sections, key=lambda title: estimate_tokens("\n- ".join(["", *sections[title]])))
        if len(rows := sections[title]) == 1 and len(rows[0]) > 40:
            rows[0] = shorten(rows[0], len(rows[0]) * 3 // 4)
        else:
            del rows[-1 if title == _TODOS else 0]


def _listed(summary: str, title: str) -> list[str]:
    rows = f"\n{summary}".partition(f"\n{title}\n")[2].split("\n") if summary.startswith(_TITLES) else ()
    return [row[2:] for row in takewhile(lambda row: row.startswith("- "), rows)]


def _latest(rows: list[str], count: int) -> list[str]:
    return list(dict.fromkeys(reversed(rows)))[:count][::-1]
