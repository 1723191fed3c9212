"""Keeping keys out of everything that is stored, shown or inherited."""

import os
import posix
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from turnwheel.core.text import valid_text

REDACTED = "[redacted-key]"
_TELLING_CHARS = 8
_OURS = {"TURNWHEEL_STORE", "TURNWHEEL_TOKEN", "TURNWHEEL_TOKENS"}  # each opens other sessions, whatever it looks like
_PLACEHOLDERS = {"sk-no-key-required", "no-key-required", "your-api-key", "YOUR_API_KEY"}

_encode = msgspec.json.Encoder().encode

S = TypeVar("S", bound=msgspec.Struct)


class Secrets:
    """Every key seen so far. A key that has been rotated out stays secret."""

    def __init__(self, variables: Iterable[str] = (), in_use: Callable[[], Iterable[str | None]] = tuple) -> None:
        """`variables` may hold keys, and `in_use` gives the keys that the agent's own models have now."""
        self._seen: set[str] = set()
        self._values: list[str] = []
        self._signs = [b"\\u0000"]  # in a record's JSON, of something to mend
        self._variables = frozenset(map(os.fsencode, variables))
        self._in_use = in_use
        self.refresh()

    def add(self, value: str | None) -> None:
        if not value or value in self._seen:
            return
        if _looks_like_a_key(value):
            self._values = sorted([*self._values, value], key=len, reverse=True)  # one key may contain another
            self._signs.append(msgspec.json.encode(valid_text(value[:_TELLING_CHARS]))[1:-1])
        self._seen.add(value)

    def refresh(self) -> None:
        for name in posix.environ.keys() & self._variables:  # `os.environ` wraps it, and raises twice for each miss
            self.add(os.fsdecode(posix.environ.get(name, b"")).strip())
        self.note_rotation()

    def note_rotation(self) -> None:
        for value in self._in_use():
            self.add(value)

    def scrub(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, REDACTED)
            if "…" in text and value[:_TELLING_CHARS] in text:  # a tool has shortened a line in the middle of it
                for length in range(len(value), _TELLING_CHARS - 1, -1):
                    text = text.replace(f"{value[:length]}…", f"{REDACTED}…")
        return text

    def clean(self, record: S) -> S:
        """A record with no key and no invalid text anywhere in it."""
        try:
            encoded = _encode(record)
            for sign in self._signs:
                if encoded.find(sign) >= 0:  # `in` first tries bytes as a number, and raises
                    break
            else:
                return record
        except UnicodeEncodeError:
            pass
        return msgspec.convert(self._clean_strings(msgspec.to_builtins(record)), type(record))

    def _clean_strings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.scrub(valid_text(value))
        if isinstance(value, dict):
            return {self._clean_strings(key): self._clean_strings(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._clean_strings(item) for item in value]
        return value

    def without_keys(self, environment: Mapping[str, str]) -> dict[str, str]:
        self.refresh()
        return {name: value for name, value in environment.items() if name not in _OURS and self.scrub(value) == value}

    def split_safe(self, text: str) -> tuple[str, str]:
        """Scrub a piece of a stream. Returns what can be shown now, and an end that may yet turn into a key."""
        if not self._values:
            return text, ""
        text = self.scrub(text)
        cut = min(_start_of_partial(value, text) for value in self._values)
        return text[:cut], text[cut:]


def _start_of_partial(key: str, text: str) -> int:
    start = text.find(key[0], max(0, len(text) - len(key)))
    while start >= 0 and not key.startswith(text[start:]):
        start = text.find(key[0], start + 1)
    return start if start >= 0 else len(text)


def _looks_like_a_key(value: str) -> bool:
    # Local servers are given words such as "none" or "anything"; redacting those would garble ordinary text.
    long_enough = len(value) >= 12 or (len(value) >= 8 and any(character.isdigit() for character in value))
    return long_enough and value not in _PLACEHOLDERS
