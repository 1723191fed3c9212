"""What a session finds around it: a model with a small window, and files as people save them."""

import codecs
import itertools
import math
from pathlib import Path

import pytest

from turnwheel.testing import Error, call

TASK = "Read every chapter, and keep the codeword PERIWINKLE-7 in mind."
TOO_LONG = "prompt is too long: {tokens} tokens > {window} maximum"
SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "blank-lines": lambda text: f"\n{text}\n\n  \n".encode(),
}
however_saved = pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)


def chapter(number: int, lines: int = 30) -> str:
    """Read a chapter."""
    return f"In chapter {number} the quick brown fox jumps over the lazy dog.\n" * lines


class Reader:
    """A model that reads a chapter a step, and refuses what does not fit in its window."""

    def __init__(self, chapters, *, window=math.inf, summary="The gist is FOXES.", lines=30, overflow=TOO_LONG):
        self.steps, self.summaries, self.overflows = [], [], 0
        self._calls = (call("chapter", number=number, lines=lines) for number in range(chapters))
        self._window, self._summary, self._overflow = window, summary, overflow

    def first(self, *steps):
        self._calls = itertools.chain(steps, self._calls)
        return self

    def __call__(self, request):
        if request.tokens > self._window:
            self.overflows += 1
            return Error(400, self._overflow.format(tokens=request.tokens, window=self._window))
        if "source=transcript" in request.text:
            self.summaries.append(request)
            return self._summary
        self.steps.append(request)
        return next(self._calls, "Done.")


def write(path: Path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_skill(place, name, body="Follow the steps."):
    return write(place / name / "SKILL.md", f"---\nname: {name}\ndescription: About {name}.\n---\n{body}\n")


def notices(events, code):
    return [event.message for event in events if event.type == "notice" and event.code == code]
