"""Marking `logging` records with the turn that they were made in."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

CURRENT = ContextVar[Callable[[], Mapping[str, str]] | None]("turnwheel_turn", default=None)
"""Gives the running turn's attributes. Tasks and tools' threads inherit it."""


@functools.cache
def mark_records() -> None:
    """Once in a process. A filter would not do, since it sees only one logger's records or one handler's."""
    make = logging.getLogRecordFactory()

    def make_marked(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make(*arguments, **keywords)
        if attributes := CURRENT.get():
            vars(record).update(attributes())
        return record

    logging.setLogRecordFactory(make_marked)
