"""The conversation as a model sees it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.parts import Image, Part, ToolCall, ToolSpec
from turnwheel.core.text import estimate_tokens

Item = Message | ToolFinished

IMAGE_TOKENS = 1600
_FRAMING_TOKENS = 10  # a role, an id, punctuation
_FENCE_TOKENS = 20


class History:
    """Messages and results in the order that they are sent.

    Once an item has been sent it never changes, so a model client encodes it once and keeps the bytes in `encodings`.
    """

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.items: list[Item] = list(items)
        self.tokens = sum(map(estimate_item, self.items))
        self.encodings: dict[object, Any] = {}
        self.reasoning_from = 0
        """Items before this index are sent without their reasoning."""
        self.images_from = 0
        self.continuation_from = 0
        """No reply before this index may stand for the server's own copy of the history."""

    def append(self, item: Item) -> int:
        self.items.append(item)
        self.tokens += estimate_item(item)
        return len(self.items) - 1

    def replace(self, index: int, item: Item) -> None:
        self.tokens += estimate_item(item) - estimate_item(self.items[index])
        self.items[index] = item

    def remove_unsent(self, message: Message) -> None:
        del self.items[next(at for at in reversed(range(len(self.items))) if self.items[at] is message)]
        self.tokens -= estimate_item(message)
        self.encodings.clear()
        for mark in ("reasoning_from", "images_from", "continuation_from"):
            setattr(self, mark, min(getattr(self, mark), len(self.items)))

    def sends(self, parts: Literal["reasoning", "images"]) -> bool:
        """Whether any such part is still sent."""
        if parts == "images":
            return any(
                item.images if isinstance(item, ToolFinished) else any(isinstance(part, Image) for part in item.parts)
                for item in self.items[self.images_from :]
            )
        replies = (item for item in self.items[self.reasoning_from :] if isinstance(item, Message))
        return any(getattr(part, "extra", None) for reply in replies for part in reply.parts)

    def up_to(self, length: int) -> "History":
        earlier = History(self.items[:length])
        earlier.mark_changed(strip_reasoning=True)
        earlier.images_from = min(self.images_from, length)
        return earlier

    def mark_changed(self, *, strip_reasoning: bool = False, strip_images: bool = False) -> None:
        """Note that the next request will not extend the last one."""
        self.encodings.clear()
        self.continuation_from = len(self.items)
        if strip_reasoning:
            self.reasoning_from = len(self.items)
        if strip_images:
            self.images_from = len(self.items)


def estimate_prompt(instructions: str, tools: Sequence[ToolSpec]) -> int:
    return estimate_tokens(instructions) + estimate_tokens(msgspec.json.encode(tools).decode())


def estimate_item(item: Item) -> int:
    framing = _FRAMING_TOKENS + _FENCE_TOKENS * (item.fence is not None)
    if isinstance(item, Message):
        return framing + sum(map(estimate_part, item.parts))
    return framing + estimate_tokens(item.output) + estimate_tokens(item.advice) + IMAGE_TOKENS * len(item.images)


def estimate_part(part: Part) -> int:
    if isinstance(part, Image):
        return IMAGE_TOKENS
    if isinstance(part, ToolCall):
        return _FRAMING_TOKENS + estimate_tokens(part.name) + estimate_tokens(part.arguments)
    return estimate_tokens(part.text)
