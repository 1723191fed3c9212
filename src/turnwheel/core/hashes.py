"""Hashes of what a request holds, in no provider's shape. Each step hashes only what it added.

A replay holds them against those in the log, so the way that they are made is part of the stored format.
"""

import hashlib

import msgspec

from turnwheel.core.events import Hashes, ToolFinished
from turnwheel.core.history import Item
from turnwheel.core.model import Request
from turnwheel.core.parts import Attachment, Part, ProviderBlock, ToolCall

_DIGITS = 8


def hashes_of(request: Request) -> Hashes:
    kept = request.history.encodings
    rolling: _Rolling = kept.get(_Rolling) or kept.setdefault(_Rolling, _Rolling())
    return rolling.catch_up(request)


class _Rolling:
    def __init__(self) -> None:
        self._messages, self._count = hashlib.sha256(), 0
        self._prompt: tuple[object, object] = (None, None)
        self._prompt_hashes = ("", "")

    def catch_up(self, request: Request) -> Hashes:
        if self._prompt[0] is not request.instructions or self._prompt[1] is not request.tools:
            self._prompt = (request.instructions, request.tools)
            tools = msgspec.json.encode(request.tools)
            self._prompt_hashes = (_short(request.instructions.encode(errors="replace")), _short(tools))
        items = request.history.items
        for item in items[self._count :]:
            self._messages.update("\0".join(_content(item)).encode(errors="replace") + b"\0\0")
        self._count = len(items)
        return Hashes(*self._prompt_hashes, self._messages.hexdigest()[:_DIGITS], self._count)


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def _content(item: Item) -> list[str]:
    """Ids and times are left out, so that the same conversation has the same hash in any session."""
    if isinstance(item, ToolFinished):
        kind = "error" if item.is_error else "result"
        attached = map(_of_part, item.attachments) if item.images or item.documents else ()
        return [kind, item.fence or "", item.output, item.advice, *attached]
    return [item.role, item.fence or "", *map(_of_part, item.parts)]


def _of_part(part: Part) -> str:
    if isinstance(part, ToolCall):
        return f"{part.name}({part.arguments})"
    if isinstance(part, ProviderBlock):
        return part.kind
    return (part.blob or part.url or _short(part.data)) if isinstance(part, Attachment) else part.text
