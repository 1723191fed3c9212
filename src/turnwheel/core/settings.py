"""The base of the settings that are written both in Python and in a manifest."""

import functools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields

from turnwheel.core.errors import UsageError


class Key(Struct, frozen=True):
    """What a setting declares about itself, as in `code: Annotated[Code, Key(short="mode")]`."""

    short: str = ""
    """Text in the place of its table stands for this one key."""
    inherited: bool = False
    """A member's manifest is laid over its parent's value."""
    in_manifest: Any = True
    """False if only Python can give it; or its type there, if that is another."""
    harmless: bool | Callable[[Any, Any, Mapping[str, Any]], bool] = False
    """Whether a workspace that is not trusted may set it: always, or by a test of the value, the weaker layers' value
    or None, and all of those layers. A table that does not say is judged key by key, and any other key needs trust."""
    manifest_name: str = ""
    load: Callable[[Any], Any] | None = None
    """Checks and converts what Python gives, where its type does not say how."""


HARMLESS = Key(harmless=True)
HARMLESS_IF_EMPTY = Key(harmless=lambda value, granted, weaker: not value)
HARMLESS_IF_NO_HIGHER = Key(harmless=lambda value, granted, weaker: granted is None or value <= granted)
_UNDECLARED = Key()


class Declared(NamedTuple):
    type: Any
    key: Key

    @property
    def table(self) -> "type[Settings] | None":
        """The settings that it is, or that it holds by name or in a list."""
        options = (self.type, *get_args(self.type))
        return next((each for each in options if isinstance(each, type) and issubclass(each, Settings)), None)

    @property
    def holds_many(self) -> bool:
        return get_origin(self.type) in (dict, list)


@functools.cache
def keys_of(kind: "type[Settings]") -> dict[str, Declared]:
    def declared(hint: Any) -> Declared:
        return Declared(*get_args(hint)) if get_origin(hint) is Annotated else Declared(hint, _UNDECLARED)

    return {field.name: declared(field.type) for field in fields(kind)}


class Settings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    def require_positive(self, *names: str, zero: bool = False, whole: bool = False) -> None:
        """Check numbers that are set. A manifest's types are checked as it is read, but Python's are not."""
        for name in names:
            value = getattr(self, name)
            if value is None:
                continue
            numeric = isinstance(value, int if whole else int | float | Decimal) and not isinstance(value, bool)
            if not (numeric and _fits_a_float(value) and (value > 0 or (zero and value == 0))):
                kind = "a whole number" if whole else "a number"
                raise UsageError(f"`{name}` must be {kind} {'of 0 or more' if zero else 'above 0'}, not {value!r:.80}.")


def _fits_a_float(number: float | Decimal) -> bool:
    return number.bit_length() < 1000 if isinstance(number, int) else math.isfinite(number)


@functools.lru_cache(maxsize=256, typed=True)
def exact(amount: float | Decimal) -> Decimal:
    """The decimal number that was written, not the binary one nearest to it."""
    return Decimal(str(amount))


USUAL_OUTPUT_CHARS = int("40000")
"""An object that no literal is, so that the default can be told from the same number when a user gives it."""


class Limits(Settings, frozen=True, kw_only=True):
    """Ceilings that hold before anything is spent. Those with no prefix are for one turn."""

    steps: Annotated[int, HARMLESS_IF_NO_HIGHER] = 500
    """Model replies in a turn. The last is asked for text only."""
    seconds: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """A turn's running time, without time spent waiting for an answer or suspended."""
    tokens: Annotated[int | None, HARMLESS_IF_NO_HIGHER] = None
    """Input and output tokens in a turn."""
    usd: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """Dollars in a turn."""
    session_tokens: Annotated[int | None, HARMLESS_IF_NO_HIGHER] = None
    """Tokens in a session."""
    session_usd: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """Dollars in a session."""
    daily_tokens: Annotated[int | None, HARMLESS_IF_NO_HIGHER] = None
    """Tokens in a UTC day, over all sessions and processes on the store."""
    daily_usd: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """Dollars in a UTC day, over all sessions and processes on the store."""
    side_calls: Annotated[int, HARMLESS_IF_NO_HIGHER] = 200
    """Model attempts that tools and extensions make beside the turn's own steps."""
    tool_output_chars: Annotated[int, HARMLESS_IF_NO_HIGHER] = USUAL_OUTPUT_CHARS
    """How much of one tool result the model gets at once. Left out, a `small` model gets 4,000."""
    workspace_mb: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """The size that the workspace may grow to."""

    def __post_init__(self) -> None:
        self.require_positive("steps", "tool_output_chars", whole=True)
        self.require_positive("tokens", "session_tokens", "daily_tokens", "side_calls", whole=True, zero=True)
        self.require_positive("seconds", "workspace_mb")
        self.require_positive("usd", "session_usd", "daily_usd", zero=True)

    def output_chars_or(self, usual: int) -> int:
        return usual if self.tool_output_chars is USUAL_OUTPUT_CHARS else self.tool_output_chars

    @property
    def on_spend(self) -> bool:
        return self.in_dollars or (self.tokens, self.session_tokens, self.daily_tokens) != (None, None, None)

    @property
    def in_dollars(self) -> bool:
        return (self.usd, self.session_usd, self.daily_usd) != (None, None, None)
