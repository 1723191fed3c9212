"""A reply as one wire streams it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from turnwheel.core.model import Channel, ModelError, Reply, Tally
from turnwheel.core.parts import Citation, Part, Text
from turnwheel.core.settings import exact
from turnwheel.core.text import one_line
from turnwheel.models.failures import cut_stream
from turnwheel.models.schemas import Json
from turnwheel.models.target import Target
from turnwheel.models.wire.think_tags import CLOSING, Sorter, with_thinking_apart

_CITED = (("url", "uri"), ("title", "document_title", "filename"), ("cited_text", "content", "snippet", "text"))
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)
_NUMBERS = (int, float)
_COST_FIELDS = frozenset({"cost", "cost_in_usd_ticks"})
_TICKS_A_DOLLAR = 10**10


class Reader(ABC):
    """Builds one reply from its events."""

    def __init__(self, target: Target, channel: Channel, tally: Tally) -> None:
        self.target = target
        self.channel = channel
        self.tally = tally
        self.finished = False
        """The model has said why it stopped."""
        self.ended = False
        """Nothing more will come."""
        self.say: Callable[[str], None] = self._say_first
        """Shows a piece of the text."""
        self._sorter: Sorter | None = None

    def _say_first(self, text: str) -> None:
        """Once it is plain that no reasoning opens the text, a delta goes straight to the channel."""
        if not self._sorter and text[:1].strip() not in ("", "<"):
            self.say = self.channel.text
            self.say(text)
            return
        self._sorter = self._sorter or Sorter(self.channel)
        if self._sorter.take(text):
            self.say = self.channel.text

    def take(self, events: list[Json]) -> bool:
        """False if they were mere keep-alives."""
        progress = False
        try:
            for event in events:
                if not (self.ended or ("type" in event and event["type"] in ("ping", "keepalive"))):
                    self.read(event)
                    progress = True
        except _WRONG_SHAPE as error:
            raise _misshapen(error) from error
        return progress

    def take_whole(self, body: Json) -> None:
        """The server answered with one JSON object, and no stream."""
        try:
            self.take(self.as_events(body))
        except _WRONG_SHAPE as error:
            raise _misshapen(error) from error

    def result(self) -> Reply:
        """Raises ModelError unless the reply is whole and usable."""
        if not self.finished:
            raise cut_stream()
        try:
            reply = self.reply()
        except _WRONG_SHAPE as error:
            raise _misshapen(error) from error
        finally:
            self.say = self.channel.text  # which also ends a cycle, so that the reader is freed at once
        if self._sorter or any(map(_closes_a_thought, reply.parts)):
            if parts := with_thinking_apart(reply):
                self.tally.notices["The server leaves reasoning in the text. It is taken as thinking."] = "repaired"
                reply = replace(reply, parts=parts)
            if self._sorter:
                self._sorter.end(reply.text)
        return reply

    def as_events(self, body: Json) -> list[Json]:
        return [body]

    @abstractmethod
    def read(self, event: Json) -> None: ...

    @abstractmethod
    def reply(self) -> Reply: ...


def _closes_a_thought(part: Part) -> bool:
    return isinstance(part, Text) and CLOSING in part.text


def _misshapen(error: Exception) -> ModelError:
    message = f"The server's reply has the wrong shape ({error!r}). Check the provider and `base_url`."
    return ModelError("bad_response", message, retryable=True)


def as_text(value: object) -> str:
    """A field that is text or missing. Anything else is a reply of the wrong shape."""
    if value and not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} in place of text")
    return value if isinstance(value, str) else ""


def count(fields: object, key: str) -> int:
    return tokens(fields.get(key)) if isinstance(fields, dict) else 0


def tokens(value: Any) -> int:
    """A count that may be missing, null or not a number."""
    return int(value) if value and type(value) in _NUMBERS and 0 < value < 2**40 else 0


def stated_cost(usage: Json) -> Decimal | None:
    """As OpenRouter, Perplexity or xAI states it. A bare `cost` from anyone else may be in any unit."""
    if _COST_FIELDS.isdisjoint(usage):
        return None
    cost = usage.get("cost")
    if isinstance(cost, dict):
        return _dollars(cost.get("total_cost"))
    if ("is_byok" in usage or "cost_details" in usage) and (charged := _dollars(cost)) is not None:
        on_own_key = usage.get("is_byok") and _dollars((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        return charged + (on_own_key or 0)
    return ticks / _TICKS_A_DOLLAR if (ticks := _dollars(usage.get("cost_in_usd_ticks"))) else None


def _dollars(value: Any) -> Decimal | None:
    return exact(value) if type(value) in _NUMBERS and 0 <= value < math.inf else None


def as_json_text(arguments: Any) -> str:
    """Some servers send a call's arguments as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def citations_in(given: Iterable[Json] | None) -> list[Citation]:
    """Providers name the three fields in a few ways, and Chat Completions nests them."""
    if not given:
        return []
    flat = (each.get("url_citation") or each for each in given)
    found = (Citation(*(as_text(next(filter(None, map(each.get, keys)), "")) for keys in _CITED)) for each in flat)
    return [each for each in dict.fromkeys(found) if each != Citation()]


def with_citations(parts: list[Part], citations: list[Citation]) -> list[Part]:
    """For a wire that gives them for the reply as a whole: on its last text."""
    for index in reversed(range(len(parts))) if citations else ():
        if isinstance(part := parts[index], Text) and part.text.strip():
            return [*parts[:index], replace(part, citations=[*dict.fromkeys(citations)]), *parts[index + 1 :]]
    return parts


def caption(tool: object, given: object) -> str:
    """Of one use of a provider's tool."""
    values = given.values() if isinstance(given, dict) else [given]
    flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
    words = ", ".join(dict.fromkeys(each[:400] for each in flat if isinstance(each, str) and each))
    return one_line(f"{tool}: {words}" if words else str(tool), 200)
