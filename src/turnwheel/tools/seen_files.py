"""What each file held when the model last saw it, so that nobody's later work is written over."""

import hashlib

from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.workspace.disk import MAX_FILE_BYTES

_SEEN = Topic("files_seen", owner=TURNWHEEL)
_UNREAD = " unread"
"""After the digest of a file that the model has only edited."""


async def remember(turn: TurnContext, name: str, data: bytes | None, *, is_read: bool) -> None:
    seen = None if data is None else _digest(data) + ("" if is_read else _UNREAD)
    if turn.records(_SEEN).get(name) != seen:
        await turn.record(_SEEN, name, seen, rewinds=True)


def has_read(turn: TurnContext, name: str) -> bool:
    return not turn.records(_SEEN).get(name, _UNREAD).endswith(_UNREAD)


def require_unchanged(turn: TurnContext, name: str, data: bytes) -> None:
    if (seen := turn.records(_SEEN).get(name)) and seen.removesuffix(_UNREAD) != _digest(data):
        raise ToolError(f"{name} has changed since you read it, so it was left alone. Read it again first.")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data[:MAX_FILE_BYTES]).hexdigest()[:16]
