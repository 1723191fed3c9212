"""Where a history may be cut, and what must outlive the cut."""

from collections.abc import Sequence
from typing import NamedTuple

from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.history import Item, estimate_item

SKILL = "skill"


class Cut(NamedTuple):
    dropped: list[Item]
    pinned: list[Item]
    """From before the cut, but kept word for word."""
    recent: list[Item]


def pairs_are_whole(items: Sequence[Item]) -> bool:
    """Each call is followed by its result, in order, and no result stands alone."""
    unanswered: list[str] = []
    for item in items:
        if isinstance(item, ToolFinished):
            if not unanswered or unanswered.pop(0) != item.call_id:
                return False
        elif unanswered:
            return False
        else:
            unanswered = [call.id for call in item.calls]
    return not unanswered


def cut(items: Sequence[Item], turn_id: str, recent_tokens: int, room: int) -> Cut:
    """Keep the recent steps that fit in `recent_tokens`, and the last one in any case if it fits in `room`."""
    start, size = len(items), 0
    for index in reversed(range(len(items))):
        item = items[index]
        size += estimate_item(item)
        if isinstance(item, ToolFinished):
            continue  # a result is never parted from its call
        has_a_step = any(isinstance(kept, Message) and kept.role == "assistant" for kept in items[start:])
        if item.source in ("summary", "seed", SKILL) or size > (recent_tokens if has_a_step else room):
            break
        start = index
    skills = {_skill_text(item) for item in items[start:]}
    dropped, pinned = list[Item](), list[Item]()
    for item in items[:start]:
        is_task = isinstance(item, Message) and bool(item.input_id) and item.turn_id == turn_id
        is_skill = (text := _skill_text(item)) is not None and text not in skills
        skills.add(text)
        (pinned if is_task or is_skill else dropped).append(item)
    return Cut(dropped, pinned, list(items[start:]))


def _skill_text(item: Item) -> str | None:
    if isinstance(item, Message):
        return item.text if item.source == SKILL else None
    return item.content if item.details.get(SKILL) and not item.is_error else None
