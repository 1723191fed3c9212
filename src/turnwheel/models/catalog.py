"""Prices and context windows, from the offline list in genai-prices. Its import is slow, so it waits until needed."""

import contextlib
import functools
import os
import re
import sys
import time
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from turnwheel.core.model import Price
from turnwheel.core.text import stable_id
from turnwheel.models.providers import PROVIDERS

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_SEARCHES = "web_searches_kcount"
_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", _SEARCHES)
_folder: Path | None = None


def keep_entries_in(folder: Path) -> None:
    """For short processes, a third of whose work the import would be. An entry is kept for the rest of its day."""
    global _folder  # noqa: PLW0603
    _folder = folder


class _Entry(msgspec.Struct, frozen=True):
    day: int
    window: int | None = None
    rates: dict[str, list[tuple[int, float]]] = {}
    """For each kind, the rate above each number of input tokens."""


class Listing:
    """One model's place in the list, if it has one."""

    def __init__(self, model_id: str, queries: list[tuple[str | None, str | None]]) -> None:
        self._model_id = model_id
        self._queries = queries

    @classmethod
    def of(cls, model_id: str, provider: str | None, url: str) -> Self | None:
        """None if there is nowhere to look, as for a local server's own model."""
        vendor = next(
            (each.catalog for each in PROVIDERS.values() if each.own_models and re.match(each.own_models, model_id)),
            None,
        )
        queries: list[tuple[str | None, str | None]] = [(provider, None)] if provider else []
        if not provider and url.startswith("https:"):
            queries.append((None, url))
        if vendor:
            queries.append((vendor, None))
        return cls(model_id, queries) if queries else None

    @property
    def at_hand(self) -> bool:
        return "genai_prices.data" in sys.modules or self._kept is not None

    def context_window(self) -> int | None:
        return self._now().window

    def price(self, input_tokens: int) -> Price | None:
        """A long request can move all of its tokens to a dearer tier."""
        if not (listed := self._now().rates):
            return None
        rates = {kind: [rate for start, rate in tiers if input_tokens > start][-1] for kind, tiers in listed.items()}
        if "input_mtok" not in rates or "output_mtok" not in rates:
            return None
        searches = rates.get(_SEARCHES)
        by_token = (
            rates["input_mtok"],
            rates["output_mtok"],
            rates.get("cache_read_mtok"),
            rates.get("cache_write_mtok"),
        )
        return _price(*by_token, searches and searches / 1000)

    def _now(self) -> _Entry:
        if self._kept and self._kept.day == _today():
            return self._kept
        if (info := self._info) is None:
            entry = _Entry(_today())
        else:
            listed = vars(info.get_prices(datetime.now(UTC)))
            rates = {kind: _tiers(listed[kind]) for kind in _RATES if listed.get(kind) is not None}
            entry = _Entry(_today(), info.context_window, rates)
        conditions = info.prices if info and isinstance(info.prices, list) else ()
        if not any(hasattr(each.constraint, "start_time") for each in conditions):  # it holds for the whole day
            self._kept = entry
            if file := self._file:
                with contextlib.suppress(OSError):
                    file.parent.mkdir(exist_ok=True)
                    file.write_bytes(msgspec.json.encode(entry))
        return entry

    @functools.cached_property
    def _file(self) -> Path | None:
        package = find_spec("genai_prices") if _folder else None
        if not (_folder and package and package.origin):
            return None
        installed = os.stat(package.origin).st_mtime_ns
        return _folder / f"{stable_id(self._model_id, str(self._queries), str(installed), length=16)}.json"

    @functools.cached_property
    def _kept(self) -> _Entry | None:
        with contextlib.suppress(OSError, ValueError):
            entry = msgspec.json.decode(self._file.read_bytes(), type=_Entry) if self._file else None
            return entry if entry and entry.day == _today() else None
        return None

    @functools.cached_property
    def _info(self) -> "ModelInfo | None":
        for provider, url in self._queries:
            from genai_prices.data_snapshot import get_snapshot

            try:
                return get_snapshot().find_provider_model(self._model_id, None, provider, url)[1]
            except LookupError:
                continue
        return None


_price = functools.lru_cache(maxsize=64)(Price)


def _tiers(listed: Any) -> list[tuple[int, float]]:
    higher = [(tier.start, float(tier.price)) for tier in getattr(listed, "tiers", ())]
    return [(-1, float(getattr(listed, "base", listed))), *higher]


def _today() -> int:
    return int(time.time()) // (24 * 3600)
