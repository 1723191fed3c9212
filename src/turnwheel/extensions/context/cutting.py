"""Where a history may be cut, and what must outlive the cut."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.history import Item, estimate_item

SKILL = "skill"
RESULT = "result"
"""The source of a message that holds the result of a call that was made in a reply's text."""


class Room(NamedTuple):
    """How many tokens each part of what is kept may take."""

    recent: int
    last_step: int
    pinned: int


class Cut(NamedTuple):
    dropped: list[Item]
    """Whole steps."""
    pinned: list[Item]
    """From before the cut, but kept word for word."""
    recent: list[Item]
    crowded_out: int
    """How many skills and steers would have been pinned, had there been room."""


def cut(items: Sequence[Item], turn_id: str, room: Room) -> Cut:
    start = _start_of_recent(items, room)
    inputs = [at for at, item in enumerate(items) if _is_input(item, turn_id)]
    skills = {text: at for at, item in enumerate(items) if (text := _skill_text(item))}  # the last load of each
    wanted = sorted(at for at in (*inputs, *skills.values()) if at < start)
    # The task and the latest steer always stay. If the others did too, they could fill the window for good.
    kept = {*inputs[:1], *inputs[-1:]}.intersection(wanted)
    left = room.pinned
    for at in reversed(wanted):
        if at not in kept and (size := estimate_item(items[at])) <= left:
            kept.add(at)
            left -= size
    dropped: list[Item] = []
    for at, item in enumerate(items[:start]):
        if at not in kept:
            dropped.append(item)
        elif isinstance(item, ToolFinished):  # its call is dropped, and needs a result there
            dropped.append(replace(item, output="(The skill is still loaded.)", details={}))
    return Cut(dropped, [items[at] for at in sorted(kept)], list(items[start:]), len(wanted) - len(kept))


def _start_of_recent(items: Sequence[Item], room: Room) -> int:
    start, size, limit = len(items), 0, max(room.last_step, room.recent)
    answers = list(_answering(items))
    for index in reversed(range(len(items))):
        item = items[index]
        size += estimate_item(item)
        if isinstance(item, ToolFinished) or answers[index]:
            continue  # a result is never parted from its call
        if item.source in ("summary", "seed", SKILL) or not item.seq or size > limit:
            break
        start = index
        if item.role == "assistant" or item.source == RESULT:
            limit = room.recent
    return start


def _answering(items: Sequence[Item]) -> Iterator[bool]:
    """For each item, whether it is a result of the reply before it, as a tool's or in text."""
    after_reply = False
    for item in items:
        is_result = isinstance(item, ToolFinished) or item.source == RESULT
        yield is_result and after_reply
        after_reply = (is_result and after_reply) or (isinstance(item, Message) and item.role == "assistant")


def _is_input(item: Item, turn_id: str) -> bool:
    return isinstance(item, Message) and bool(item.input_id) and item.turn_id == turn_id


def _skill_text(item: Item) -> str | None:
    if isinstance(item, Message):
        return item.text if item.source == SKILL else None
    return item.content if item.name == SKILL and item.details.get(SKILL) and not item.is_error else None
