"""A session's log as text to read."""

from collections.abc import Iterable, Iterator

from turnwheel.core import events as e
from turnwheel.core.text import shorten

_RESULT_CHARS = 300


def transcript(entries: Iterable[e.Entry]) -> Iterator[str]:
    """What was said and done, compactions' summaries included. The text is raw, so clean it for a terminal."""
    for entry in entries:
        if text := _describe(entry):
            yield f"{entry.seq:>5}  " + text.replace("\n", "\n         ")


def _describe(entry: e.Entry) -> str:
    match entry:
        case e.Message() if entry.text:
            return f"{entry.source or entry.role}: {entry.text}"
        case e.ToolStarted():
            return f"→ {entry.name} {shorten(e.to_json(entry.arguments).decode(), _RESULT_CHARS)}"
        case e.ToolFinished():
            return f"{'✗' if entry.is_error else '←'} {entry.name}: {shorten(entry.output, _RESULT_CHARS)}"
        case e.Compacted():
            sizes = f"from {entry.tokens_before:,} to about {entry.tokens_after:,} tokens"
            return f"compacted {sizes} ({entry.trigger}, {entry.summarizer}):\n{entry.summary}"
        case e.Seeded():
            lines = (f"{message.role}: {message.text}" for message in entry.messages)
            return "\n".join([f"seed of {entry.proposed} {entry.outcome}", *lines])
        case e.Configured() if entry.added or entry.removed:
            return "tools: " + " ".join(
                [*(f"+{name}" for name in entry.added), *(f"-{name}" for name in entry.removed)]
            )
        case e.Notice():
            return f"notice: {entry.message}"
        case e.Rewound():
            return f"rewound to before {entry.before_seq}"
        case e.Result():
            return f"[{entry.outcome}] {entry.error.message if entry.error else ''}".rstrip()
    return ""
