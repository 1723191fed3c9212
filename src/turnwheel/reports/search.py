"""Finding a session by what was said or done in it."""

import re
from collections.abc import Iterator, Sequence

from turnwheel.core import events as e
from turnwheel.reports.recording import Recording

_BEFORE, _AFTER = 30, 70


def excerpt(recording: Recording, terms: Sequence[str]) -> str | None:
    """The text around the first term, if the session and its children hold every term in any case."""
    patterns = [re.compile(re.escape(term), re.IGNORECASE) for term in terms]
    texts = [text for each in recording.family() for text in _texts(each)]
    found = [next(filter(None, map(pattern.search, texts)), None) for pattern in patterns]
    if not (all(found) and (first := found[0])):
        return None
    start = max(0, first.start() - _BEFORE)
    return "…" * bool(start) + " ".join(first.string[start : first.end() + _AFTER].split())


def _texts(recording: Recording) -> Iterator[str]:
    for entry in recording.entries:
        match entry:
            case e.Message():
                yield entry.text
                yield from (f"{call.name} {call.arguments}" for call in entry.calls)
            case e.ToolStarted():
                yield from (value for value in entry.arguments.values() if isinstance(value, str))
            case e.ToolFinished():
                yield entry.output
            case e.Compacted():
                yield entry.summary
            case e.Concluded():
                yield entry.text
            case e.Result(error=e.Failure() as error):
                yield error.message
    yield from (recording.info.id, recording.info.branch or "")
