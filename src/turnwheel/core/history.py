"""The conversation as a model sees it."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from turnwheel.core.events import Message, Strippable, ToolFinished
from turnwheel.core.parts import Attachment, Part, ProviderBlock, ToolCall, ToolSpec
from turnwheel.core.text import estimate_tokens

Item = Message | ToolFinished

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
        self.sent_from: dict[Strippable, int] = {}
        """Items before these indexes are sent without such parts."""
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
        self.sent_from = {kind: min(index, len(self.items)) for kind, index in self.sent_from.items()}
        self.continuation_from = min(self.continuation_from, len(self.items))

    def keeps(self, kind: Strippable, index: int) -> bool:
        """Whether the item at this index is sent with such parts."""
        return index >= self.sent_from.get(kind, 0)

    def sends(self, kind: Strippable) -> bool:
        """Whether any such part is still sent."""
        items = self.items[self.sent_from.get(kind, 0) :]
        parts = (part for item in items if isinstance(item, Message) for part in item.parts)
        if kind == "reasoning":
            return any(getattr(part, "extra", None) for part in parts)
        if kind == "provider_blocks":
            return any(isinstance(part, ProviderBlock) for part in parts)
        return any(each.kind == kind for item in items for each in item.attachments)

    def up_to(self, length: int) -> "History":
        earlier = History(self.items[:length])
        earlier.sent_from = {kind: min(index, length) for kind, index in self.sent_from.items()}
        earlier.mark_changed("reasoning")
        return earlier

    def without(self, *kinds: Strippable) -> "History":
        copy = self.up_to(len(self.items))
        copy.mark_changed(*kinds)
        return copy

    def mark_changed(self, *stripped: Strippable) -> None:
        """Note that the next request will not extend the last one, and what the items so far are to go without."""
        self.encodings.clear()
        self.continuation_from = len(self.items)
        self.sent_from |= dict.fromkeys(stripped, len(self.items))


def broken_pair(items: Sequence[Item]) -> str | None:
    """What is wrong, unless each call is made once and followed by its result, in order."""
    unanswered: list[str] = []
    seen: set[str] = set()
    for item in items:
        if isinstance(item, ToolFinished):
            if not unanswered or unanswered.pop(0) != item.call_id:
                return f"the result of call {item.call_id} does not follow its call"
            if item.call_id in seen:
                return f"the call {item.call_id} is there twice"
            seen.add(item.call_id)
        elif unanswered:
            break
        else:
            unanswered = [call.id for call in item.calls]
    return f"the call {unanswered[0]} has no result" if unanswered else None


def estimate_prompt(instructions: str, tools: Sequence[ToolSpec]) -> int:
    return estimate_tokens(instructions) + estimate_tokens(msgspec.json.encode(tools).decode())


def estimate_item(item: Item) -> int:
    tokens = _FRAMING_TOKENS if item.fence is None else _FRAMING_TOKENS + _FENCE_TOKENS
    if isinstance(item, Message):
        return tokens + sum(map(estimate_part, item.parts))
    tokens += estimate_tokens(item.output) + (estimate_tokens(item.advice) if item.advice else 0)
    return tokens + sum(map(estimate_part, item.attachments)) if item.images or item.documents else tokens


def estimate_part(part: Part) -> int:
    if isinstance(part, ToolCall):
        return _FRAMING_TOKENS + estimate_tokens(part.name) + estimate_tokens(part.arguments)
    if isinstance(part, ProviderBlock):
        return estimate_tokens(json.dumps(part.data))
    return part.tokens if isinstance(part, Attachment) else estimate_tokens(part.text)
